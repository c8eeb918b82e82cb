"""The TextScore interface, and the Model that evaluates one.

A score takes token ids in which REMOVED_ID marks the absent tokens. It runs each distinct sequence once, at its own
length, so padding neither costs time nor changes a value.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from hashlib import sha256
from math import ceil
from typing import Any, ClassVar, Self
from weakref import WeakValueDictionary

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, Tensors, count_rows, take_rows
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.core.game import ModelGame, RoundingNoise
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.parallel import parallel_map, report_progress
from synergy_cli.data.text.encoder import EncodedRow
from synergy_cli.data.text.model_inputs import REMOVED_ID, TextInputBuilder, create_empty_cache
from synergy_cli.data.text.tokenizer import TextTokenizer
from synergy_cli.model.analysis import model_cost
from synergy_cli.model.analysis.rounding_noise import find_machine_epsilon
from synergy_cli.model.graph import graphs, score_heads
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.links import Readout
from synergy_cli.model.loader import ModelFile
from synergy_cli.model.model import Model, match_scores
from synergy_cli.model.preparation import prepare_model
from synergy_cli.model.session import Session
from synergy_cli.spec.schema import Spec

BATCH_TOKENS = 512
"""Enough rows for an efficient matrix product, and few enough for the activations to stay in the cache."""
BLOCK_ELEMENTS = 2**21
"""The input elements of the coalitions that are deduplicated and batched together."""
TRIAL_SIZE = 16
NOISE_EPSILONS = 8
"""A transformer's rounding error, in machine epsilons of its largest output."""

_SESSIONS: WeakValueDictionary[tuple[bytes, tuple[str, ...]], Session] = WeakValueDictionary()
"""By graph and providers. An Explainer opens a dataset for each call, and must not load the weights again."""


class TextScore(ABC):
    unit: ClassVar[str]
    prefixes: ClassVar[tuple[str, ...]] = ("",)
    """For each sequence of a row, the prefix of its inputs' names."""
    proto: pb.ModelProto
    """The graph with this score's head. Subclasses set it."""

    def __init__(
        self, spec: Spec, file: ModelFile, output_name: str, builder: TextInputBuilder, tokenizer: TextTokenizer
    ) -> None:
        self.output_name, self.builder, self.providers = output_name, builder, spec.providers
        self.empty_cache = create_empty_cache(file.inputs, tokenizer.settings.model_config)
        # Dynamic quantisation takes its scale from the whole batch, so a row's output depends on the others.
        self.is_quantized = any(op_type.startswith("DynamicQuantize") for op_type in graphs.get_op_types(file.proto))
        self.is_batched = not self.is_quantized and not builder.inputs["ids"].batch_size

    def bind_probe(self, row: EncodedRow, tensors: Tensors, tokenizer: TextTokenizer) -> EncodedRow:
        """Like `bind_row`, for the validation text. Raise SynergyError if the model doesn't suit this score."""
        return row

    @abstractmethod
    def bind_row(self, row: EncodedRow, tensors: Tensors, tokenizer: TextTokenizer) -> EncodedRow:
        """Return `row` with what is scored in it. `tensors` holds its full text."""

    @abstractmethod
    def compute_scores(self, tensors: Tensors) -> Floats:
        """Return [point, 1]."""

    @abstractmethod
    def create_feeds(self, tensors: Tensors) -> Tensors:
        """Return the inputs of `proto`, except its cache, for the tensors of one sequence."""

    def measure_magnitude(self, probes: Tensors) -> float:
        """Return the size of the numbers that the score is computed from, which its rounding is relative to."""
        return 1.0

    def describe_settings(self) -> dict[str, Any]:
        return {"batched": self.is_batched}

    def list_fallbacks(self) -> list[Self]:
        """Return this score, and copies with ever fewer shortcuts. The last has none."""
        return [self, self.copy_with(is_batched=False)] if self.is_batched else [self]

    def copy_with(self, **attributes: Any) -> Self:
        other = copy(self)
        vars(other).update(attributes, session=self.session)
        return other

    def list_towers(self, inputs: InputBatch) -> list[Bools]:
        return []

    def create_game(self, game: ModelGame) -> ModelGame:
        return game

    def inline_cache(self) -> pb.ModelProto:
        """Return the graph of `proto`'s first output, with an empty cache in place of its cache inputs."""
        return score_heads.inline_inputs(self.proto, self.empty_cache, self.builder.ids_name)

    def join_sequences(self, proto: pb.ModelProto) -> pb.ModelProto:
        """Return the graph of the score, given that of one sequence."""
        return proto

    def split_sequences(self, tensors: Tensors) -> list[Tensors]:
        """Return the tensors of each sequence, under the names of `proto`."""
        return [tensors]

    @cached_property
    def session(self) -> Session:
        key = sha256(self.proto.SerializeToString()).digest(), tuple(self.providers)
        return _SESSIONS.get(key) or _SESSIONS.setdefault(key, Session(self.proto, self.providers))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "session"}

    def run_feeds(self, feeds: Tensors) -> list[Array]:
        """Run `proto`, with an empty cache unless `feeds` has one."""
        row_count = count_rows(feeds)
        cache = {name: array.repeat(row_count if array.ndim > 1 else 1, 0) for name, array in self.empty_cache.items()}
        feeds = {**cache, **feeds}
        return self.session.run_feeds({item.name: feeds[item.name] for item in self.session.inputs})

    def run_batch(self, tensors: Tensors) -> Array:
        """Return the first output of `proto` for sequences of one length."""
        report_progress(count_rows(tensors))
        return self.run_feeds(self.create_feeds(tensors))[0]

    def run_sequences(self, tensors: Tensors) -> Array:
        """Return the first output of `proto` for sequences of any lengths."""
        batches = list(self.iter_batches(tensors))
        outputs = parallel_map(lambda rows: self.run_batch(take_rows(tensors, rows)), batches)
        ordered: Array = np.concatenate(outputs)[np.argsort(np.concatenate(batches))]
        return ordered

    def iter_batches(self, tensors: Tensors) -> Iterator[Ints]:
        """Yield the row indices of each batch of equally long sequences, the longest first."""
        lengths = (tensors[self.builder.ids_name] != REMOVED_ID).sum(axis=1)
        for length in np.unique(lengths)[::-1].tolist():
            rows = np.flatnonzero(lengths == length)
            batch_size = self.get_batch_size(tensors, self.builder.fixed_length or length) if self.is_batched else 1
            yield from np.array_split(rows, ceil(len(rows) / batch_size))

    def get_batch_size(self, tensors: Tensors, length: int) -> int:
        return max(BATCH_TOKENS // max(length, 1), 1)

    def prepare_model(self, spec: Spec, probes: Tensors) -> ScoreModel:
        """Return the model with the most shortcuts that reproduces the plain scores of `probes`."""
        *candidates, plain = self.list_fallbacks()
        try:
            expected = plain.compute_scores(probes)
        except RowError as error:
            raise SynergyError(f"`score` fails on the output '{self.output_name}': {error}") from None
        epsilon = find_machine_epsilon(self.proto)
        noise = RoundingNoise(epsilon, NOISE_EPSILONS * epsilon * self.measure_magnitude(probes))
        if not match_scores(plain.compute_scores(take_rows(probes, slice(1))), expected[:1], noise).all():
            raise SynergyError("The model is random: two runs on one text differ. Export it in inference mode.")
        score = next((item for item in candidates if item.reproduces_scores(probes, expected, noise)), plain)
        cost = model_cost.estimate_cost(self.proto, probes)
        return ScoreModel(
            output_name=self.output_name,
            columns=_name_columns(spec),
            has_classes=False,
            scale="output",
            run=score.compute_scores,
            readout=Readout.create_identity(1),
            cost=replace(cost, batch_size=max(BLOCK_ELEMENTS // (cost.element_count or 1), 1)),
            noise=noise,
            output_unit=self.unit,
            score=score,
        )

    def prepare_differentiable_model(self, file: ModelFile, spec: Spec, probes: Tensors) -> Model:
        """Return the model of `file`, which is the graph from `join_sequences`."""
        model = prepare_model(file, spec.model_copy(update={"model_output": None, "scale": "output"}), probes)
        return replace(model, output_name=self.output_name, columns=_name_columns(spec), output_unit=self.unit)

    def reproduces_scores(self, probes: Tensors, expected: Floats, noise: RoundingNoise) -> bool:
        with suppress(RowError):
            return bool(match_scores(self.compute_scores(probes), expected, noise).all())
        return False


def _name_columns(spec: Spec) -> tuple[str]:
    """The dataset resolves `target` for each row, so the planner only has to find it among the columns."""
    return (spec.target or "predicted",)


def list_sequence_keys(ids: Ints) -> list[bytes]:
    """Return, for each row of `ids`, a key that is equal for equal sequences of present tokens."""
    return [row[row != REMOVED_ID].tobytes() for row in ids]


def find_distinct_rows(keys: Sequence[Any]) -> tuple[Ints, Ints]:
    """Return the index of each key's first occurrence, and for each row the index of its key among those."""
    first_rows: dict[Any, int] = {}
    rows = np.array([first_rows.setdefault(key, row) for row, key in enumerate(keys)])
    return np.unique(rows, return_inverse=True)


def add_prefix(prefix: str, tensors: Mapping[str, Array]) -> dict[str, Array]:
    return {prefix + name: tensor for name, tensor in tensors.items()}


@dataclass(frozen=True)
class ScoreModel(Model):
    score: TextScore = field(kw_only=True)

    def compute_scores(self, tensors: Tensors, targets: Sequence[int]) -> Floats:
        """The score batches the points itself."""
        return self.score.compute_scores(tensors)

    def create_game(self, batch: InputBatch, targets: Sequence[int]) -> ModelGame:
        return self.score.create_game(super().create_game(batch, targets))

    def create_trial(self, probes: Tensors) -> tuple[int, Callable[[], object]]:
        """`compute_scores` would run a repeated text once. This runs each in full, so the time is an upper bound."""
        sequences = self.score.split_sequences(take_rows(probes, np.full(TRIAL_SIZE, -1)))
        return TRIAL_SIZE, partial(TextScore.run_sequences, self.score, sequences[-1])

    def list_towers(self, inputs: InputBatch) -> list[Bools]:
        return self.score.list_towers(inputs)

    def find_mismatches(self, tensors: Tensors, targets: Sequence[int], scores: Floats) -> Bools:
        *candidates, plain = self.score.list_fallbacks()
        expected = plain.compute_scores(tensors) if candidates else scores
        mismatches: Bools = ~match_scores(scores, expected, self.noise).all(axis=1) & np.isfinite(scores).all(axis=1)
        return mismatches

    def get_reference_model(self) -> Model:
        plain = self.score.list_fallbacks()[-1]
        return replace(self, score=plain, run=plain.compute_scores)

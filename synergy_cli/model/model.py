"""A prepared model: one output, on one scale, callable on any number of rows."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, Tensors, count_rows, split_range, take_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.game import ModelGame, RoundingNoise
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.parallel import parallel_map, report_progress
from synergy_cli.model.analysis import model_cost, rounding_noise
from synergy_cli.model.analysis.classes import ColumnMetadata
from synergy_cli.model.analysis.margin import Margin, match_within_kernel_error
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.links import SCALE_UNITS, Readout, compute_sigmoid
from synergy_cli.model.scales import Transform
from synergy_cli.model.session import Session

MAX_COLUMNS = 2**13
MISMATCH_SIGMAS = 32
"""A different operation order changes a score by a few standard deviations of its rounding noise."""


@dataclass(frozen=True)
class Model:
    output_name: str
    columns: tuple[str, ...]
    """The name of each possible target: its class label, its index, or the output's name."""
    has_classes: bool
    scale: str
    run: Callable[[Tensors], Array]
    """One batch → raw scores [point, raw column]."""
    readout: Readout
    cost: model_cost.ModelCost
    noise: RoundingNoise
    proto: pb.ModelProto | None = None
    """The graph that `run` computes; its one output holds the raw scores. None for a Python function."""
    session: Session | None = None
    reference: Session | None = None
    """Computes the raw scores without the shortcuts of `run`. None if `run` has no shortcuts."""
    original: Session | None = None
    """Computes the unmodified output."""
    run_original: Callable[[Tensors], Array] | None = None
    """One batch → the unmodified output. None if `run` returns that."""
    original_tail: Session | None = None
    """The rest of the original graph after the output of `reference`, if the graph splits there."""
    margin: Margin | None = None
    """The scores before the final link, regardless of `scale`."""
    transform: Transform | None = None
    """Set where `run` ends in the logarithm or logit of the output."""
    column_metadata: ColumnMetadata = field(default_factory=ColumnMetadata)
    has_variable_width: bool = False
    """Whether the column count depends on the input length. `columns` then fits the validation inputs."""
    validation_inputs: Tensors = field(default_factory=dict)
    """Inputs that the graph accepts. The first is a baseline, unless the graph rejects that."""
    is_opaque: bool = False
    """Whether the analysis of the graph's structure is turned off."""
    analysis_cache: dict[object, tuple[object]] = field(default_factory=dict, init=False, repr=False)
    output_unit: str = "model output"

    def compute_scores(self, tensors: Tensors, targets: Sequence[int]) -> Floats:
        """Return the scores [point, target], in float64."""
        return self._map_batches(lambda batch: self.readout.read_scores(self.run(batch), targets), tensors)

    def create_game(self, batch: InputBatch, targets: Sequence[int]) -> ModelGame:
        batch_size = 1 if batch.is_unbatched else self.cost.scale_to_inputs(batch.rows).batch_size
        return ModelGame(batch, partial(self.compute_scores, targets=targets), len(targets), self.noise, batch_size)

    def create_trial(self, probes: Tensors) -> tuple[int, Callable[[], object]]:
        """Return the size of a typical batch of repeated `probes`, and a function that runs it."""
        points = take_rows(probes, np.arange(self.cost.batch_size) % count_rows(probes))
        return self.cost.batch_size, partial(self.compute_scores, points, (0,))

    def list_towers(self, inputs: InputBatch) -> list[Bools]:
        """Return the features [feature] of each part of a row that the model encodes on its own, if it has such."""
        return []

    def predict_output(self, tensors: Tensors) -> Array:
        """Return [row, column]: the original graph's output, regardless of `scale`."""
        return self._map_batches(self.run_original or self.get_reference_model().run, tensors)

    def predict_columns(self, tensors: Tensors) -> Ints:
        """Return [row]: the predicted class, taken from the label output if the graph has one."""
        if self.column_metadata.label_source:
            return self._map_batches(self.column_metadata.label_source.predict_columns, tensors)
        return self.compute_scores(tensors, range(len(self.columns))).argmax(axis=1)

    def find_mismatches(self, tensors: Tensors, targets: Sequence[int], scores: Floats) -> Bools:
        """Return [row]: whether `scores` [row, target] differ from the original graph's by more than rounding."""
        matches, outputs = np.ones(scores.shape, bool), None
        if self.reference and self.original_tail:  # One pass through the layers serves both comparisons.
            raw = self._map_batches(self.reference.run_first, tensors)
            matches &= match_scores(scores, self.readout.read_scores(raw, targets), self.noise)
            outputs = self.original_tail.run_first({self.original_tail.inputs[0].name: raw})
        elif self.reference:
            matches &= match_scores(scores, self.get_reference_model().compute_scores(tensors, targets), self.noise)
        if self.run_original and (self.transform or self.margin):
            expected = (self.predict_output(tensors) if outputs is None else outputs)[:, targets]
            matches &= match_within_kernel_error(self._convert_to_output(tensors, targets, scores), expected)
        mismatches: Bools = ~matches.all(axis=1) & np.isfinite(scores).all(axis=1)
        return mismatches

    def get_reference_model(self) -> Model:
        """Return the model without shortcuts: no rewriting, no terms, and no parsed trees."""
        model = replace(self, is_opaque=True, cost=replace(self.cost, tree_count=0), reference=None)
        if not (session := self.reference):
            return model
        return replace(model, run=session.run_first, proto=session.proto, session=session)

    def resize_columns(self, tensors: Tensors) -> Model:
        """Return the model with the columns that it has at the input length of `tensors`."""
        width = validate_width(self.run(take_rows(tensors, slice(1))))
        readout = Readout.create_identity(width, self.readout.weights[0])
        margin = self.margin and replace(
            self.margin, readout=Readout.create_identity(width, self.margin.readout.weights[0])
        )
        return replace(self, columns=tuple(map(str, range(width))), readout=readout, margin=margin)

    @property
    def unit(self) -> str:
        if self.scale == "margin" and self.margin is not None:
            return self.margin.unit
        return SCALE_UNITS.get(self.scale, self.output_unit)

    def _convert_to_output(self, tensors: Tensors, targets: Sequence[int], scores: Floats) -> Floats:
        if self.transform:
            return np.exp(scores) if self.scale == "log" else compute_sigmoid(scores)
        assert self.margin is not None
        if link := self.margin.elementwise_link:
            return link.function(scores)
        raw = self._map_batches(self.run, tensors)  # A softmax needs the other targets' margins too.
        return self.margin.compute_output(raw.astype(np.float64))[:, targets]

    def _map_batches(self, function: Callable[[Tensors], Array], tensors: Tensors) -> Array:
        row_count = count_rows(tensors)
        if row_count > (batch_size := self.cost.scale_to_inputs(tensors).batch_size):
            batches = [take_rows(tensors, row_slice) for row_slice in split_range(row_count, batch_size)]
            return np.concatenate(parallel_map(partial(self._map_batches, function), batches))
        report_progress(row_count)
        return function(tensors)


def match_scores(actual: Floats, expected: Floats, noise: RoundingNoise) -> Bools:
    tolerance = MISMATCH_SIGMAS * noise.compute_sigma(np.abs(expected))
    matches: Bools = (actual == expected) | (np.abs(actual - expected) <= tolerance)
    return matches


def calibrate_noise(model: Model, validation_inputs: Tensors) -> Model:
    compute_scores = partial(model.compute_scores, targets=range(len(model.columns)))
    noise = rounding_noise.measure_noise(compute_scores, validation_inputs, model.noise.relative, model.cost)
    return replace(model, noise=replace(model.noise, relative=noise.relative, floor=noise.floor))


def validate_width(outputs: Array) -> int:
    width: int = outputs.shape[1]
    if not 0 < width <= MAX_COLUMNS:
        raise SynergyError(
            f"The model's output has {width:,} columns, but must have 1 to {MAX_COLUMNS:,}. "
            "Export it with the score to explain as an output."
        )
    return width


def name_columns(output: str, width: int) -> tuple[str, ...]:
    return (output,) if width == 1 else tuple(str(column) for column in range(width))

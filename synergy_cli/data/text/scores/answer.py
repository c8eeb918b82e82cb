"""`score: answer`: the log-probability of a continuation under a causal language model."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Self

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Tensors, count_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.game import RoundingNoise
from synergy_cli.core.parallel import parallel_map, report_progress
from synergy_cli.data.text.encoder import EncodedRow
from synergy_cli.data.text.model_inputs import TextInputBuilder
from synergy_cli.data.text.scores.base import BATCH_TOKENS
from synergy_cli.data.text.scores.positions import MAX_SCORED_TOKENS, PositionScore
from synergy_cli.data.text.scores.prefix_tree import MIN_SAVED_TOKENS, Segment, build_prefix_trees
from synergy_cli.data.text.tokenizer import TextTokenizer
from synergy_cli.model.analysis.rounding_noise import find_machine_epsilon
from synergy_cli.model.batching import outputs_match
from synergy_cli.model.graph.score_heads import LABELS, POSITIONS, append_token_head
from synergy_cli.model.loader import ModelFile
from synergy_cli.model.signature import CACHE_PREFIX, CACHE_SWITCH
from synergy_cli.spec.schema import Spec

MAX_TREE_BYTES, MAX_BATCH_BYTES = 2**26, 2**25
"""The keys and values that one prefix tree stores, and that one batch reads."""
MAX_PADDING_TOKENS = 16
"""In one batch. More costs as much as another call."""


class AnswerScore(PositionScore):
    unit = "log-probability"

    def __init__(
        self, spec: Spec, file: ModelFile, output_name: str, builder: TextInputBuilder, tokenizer: TextTokenizer
    ) -> None:
        super().__init__(spec, file, output_name, builder, tokenizer)
        cache = {name: array for name, array in self.empty_cache.items() if name != CACHE_SWITCH}
        present_names = [name.replace(CACHE_PREFIX, "present") for name in cache]
        layouts = {(array.shape, array.dtype) for array in cache.values()}
        self.reuses_prefixes = (
            self.is_batched
            and "mask" in builder.inputs
            and set(present_names) <= {value.name for value in file.proto.graph.output}
            and [len(shape) == 4 and not shape[2] for shape, _ in layouts] == [True]
        )
        self.cache_names = list(cache) if self.reuses_prefixes else []
        self.min_saved_tokens = MIN_SAVED_TOKENS
        self.proto = append_token_head(file.proto, output_name, True, present_names if self.reuses_prefixes else ())

    def bind_probe(self, row: EncodedRow, tensors: Tensors, tokenizer: TextTokenizer) -> EncodedRow:
        positions, ids_name = np.zeros(1, np.int64), self.builder.ids_name
        logits = self.compute_probe_logits(tensors, positions)
        if logits.shape[1] < tokenizer.vocabulary_size:
            raise SynergyError(
                f"`score: answer` needs logits for all {tokenizer.vocabulary_size:,} tokens, but the output "
                f"'{self.output_name}' has {logits.shape[1]:,} at a position. Export it for text-generation."
            )
        changed_ids = tensors[ids_name].copy()
        changed_ids[0, 1 : len(row.ids)] = (row.ids[1:] + 1) % tokenizer.vocabulary_size
        changed_logits = self.compute_logits({**tensors, ids_name: changed_ids}, positions)
        if not self.is_quantized and not outputs_match(logits, changed_logits, find_machine_epsilon(self.proto)):
            raise SynergyError(
                "`score: answer` needs a causal language model, but this one's logits depend on later tokens. "
                "For a masked language model, set `score` to token."
            )
        return self._append_answer(row, row.ids[[-1, 0]])

    def bind_row(self, row: EncodedRow, tensors: Tensors, tokenizer: TextTokenizer) -> EncodedRow:
        answer_ids = row.answer_ids
        if not len(answer_ids):
            answer_ids = self.compute_logits(tensors, np.array([len(row.ids) - 1])).argmax(axis=1)
        target = tokenizer.decode_continuation(row.ids, answer_ids)
        return replace(self._append_answer(row, answer_ids), metadata={"target": target})

    def _append_answer(self, row: EncodedRow, answer_ids: Array) -> EncodedRow:
        """Each token is predicted at the position before it, so the answer's last token is no input."""
        positions = len(row.ids) - 1 + np.arange(len(answer_ids), dtype=np.int64)
        head_inputs = {POSITIONS: positions, LABELS: answer_ids.astype(np.int64)}
        return replace(row.append_tokens(answer_ids[:-1]), head_inputs=head_inputs)

    def describe_settings(self) -> dict[str, Any]:
        return super().describe_settings() | {"reuses_prefixes": self.reuses_prefixes}

    def list_fallbacks(self) -> list[Self]:
        if self.reuses_prefixes:
            return [self, *self.copy_with(reuses_prefixes=False).list_fallbacks()]
        return super().list_fallbacks()

    def reproduces_scores(self, probes: Tensors, expected: Floats, noise: RoundingNoise) -> bool:
        # The probes are short, so their prefixes would not be worth sharing.
        return PositionScore.reproduces_scores(self.copy_with(min_saved_tokens=1), probes, expected, noise)

    def run_sequences(self, tensors: Tensors) -> Array:
        if not self.reuses_prefixes:
            return super().run_sequences(tensors)
        feeds, scores = self.create_feeds(tensors), np.empty((count_rows(tensors), 1))
        ids, positions = feeds[self.builder.ids_name], feeds[POSITIONS]
        max_shared_tokens = max(MAX_TREE_BYTES // self._count_token_bytes(), 2 * ids.shape[1])
        trees = build_prefix_trees(ids, positions[:, -1] + 1, positions[:, 0], max_shared_tokens, self.min_saved_tokens)
        for tree in trees:
            caches: dict[Segment, Array] = {}

            def run_shared(segments: Sequence[Segment], caches: dict[Segment, Array] = caches) -> None:
                presents = self._run_segments(feeds, segments, caches, is_scored=False)[2:]
                past_length = max(segment.start for segment in segments)
                for index, segment in enumerate(segments):
                    tokens = slice(past_length, past_length + segment.end - segment.start)
                    caches[segment] = np.stack([present[index, :, tokens] for present in presents])

            def run_leaves(segments: Sequence[Segment], caches: dict[Segment, Array] = caches) -> None:
                outputs = self._run_segments(feeds, segments, caches, is_scored=True)
                scores[[segment.row for segment in segments]] = outputs[0]

            for level in tree.levels:
                parallel_map(run_shared, list(self._iter_segment_batches(level, BATCH_TOKENS)))
            max_rows = max(MAX_SCORED_TOKENS // positions.shape[1], 1)
            parallel_map(run_leaves, list(self._iter_segment_batches(tree.leaves, max_rows)))
        return scores

    def _count_token_bytes(self) -> int:
        empty = self.empty_cache[self.cache_names[0]]
        return int(len(self.cache_names) * empty.shape[1] * empty.shape[3] * empty.itemsize)

    def _iter_segment_batches(self, segments: Sequence[Segment], max_rows: int) -> Iterator[list[Segment]]:
        """Batch segments of similar lengths, the longest first."""
        max_cached_tokens, batch = MAX_BATCH_BYTES // self._count_token_bytes(), list[Segment]()
        width = padding = past_length = 0
        for segment in sorted(segments, key=lambda segment: (segment.start - segment.end, -segment.start)):
            row_count, length = len(batch) + 1, segment.end - segment.start
            padding, past_length = padding + width - length, max(past_length, segment.start)
            is_full = row_count * width > BATCH_TOKENS or row_count * (past_length + width) > max_cached_tokens
            if not batch or is_full or row_count > max_rows or padding > MAX_PADDING_TOKENS:
                yield from [batch] if batch else ()
                batch, width, padding, past_length = [], length, 0, segment.start
            batch.append(segment)
        yield batch

    def _run_segments(
        self, feeds: Tensors, segments: Sequence[Segment], caches: Mapping[Segment, Array], is_scored: bool
    ) -> list[Array]:
        """Pad the caches on the left and the tokens on the right, which keeps the distance between any two tokens."""
        report_progress(len(segments) if is_scored else 0)
        rows, starts, ends = np.array([(segment.row, segment.start, segment.end) for segment in segments]).T[..., None]
        past_length, width = int(starts.max()), int((ends - starts).max())
        columns = starts + np.arange(-past_length, width)
        token_columns = np.minimum(columns[:, past_length:], ends - 1)
        batch = {item.name: feeds[item.name][rows, token_columns] for item in self.builder.inputs.values()}
        mask = self.builder.inputs["mask"]
        batch[mask.name] = ((columns >= 0) & (columns < ends)).astype(mask.dtype)
        scored = slice(None if is_scored else 0)
        batch |= {POSITIONS: feeds[POSITIONS][rows[:, 0], scored] - starts, LABELS: feeds[LABELS][rows[:, 0], scored]}
        empty = self.empty_cache[self.cache_names[0]]
        past = np.zeros((len(self.cache_names), len(rows), empty.shape[1], past_length, empty.shape[3]), empty.dtype)
        for index, segment in enumerate(segments):
            shift = past_length - segment.start
            for ancestor in segment.list_path():
                past[:, index, :, shift + ancestor.start : shift + ancestor.end] = caches[ancestor]
        batch |= {CACHE_SWITCH: np.array([past_length > 0]), **dict(zip(self.cache_names, past, strict=True))}
        return self.run_feeds(batch)

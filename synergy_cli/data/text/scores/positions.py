"""Scores that sum the output at some positions of the sequence, each for one label."""

import numpy as np

from synergy_cli.core.arrays import Floats, Ints, Tensors, count_rows, take_rows
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.core.parallel import report_progress
from synergy_cli.data.text.model_inputs import REMOVED_ID
from synergy_cli.data.text.scores.base import TextScore, find_distinct_rows, list_sequence_keys
from synergy_cli.model.graph.score_heads import LABELS, POSITIONS

MAX_SCORED_TOKENS = 64
"""In one batch, as each has logits for the whole vocabulary."""


class PositionScore(TextScore):
    """A row's POSITIONS count its absent tokens too. One that is absent stands for the last present token before it."""

    def create_feeds(self, tensors: Tensors) -> Tensors:
        ids, positions = tensors[self.builder.ids_name].copy(), tensors[POSITIONS]
        present_counts = np.take_along_axis((ids != REMOVED_ID).cumsum(axis=1), positions, axis=1)
        is_empty = present_counts[:, 0] == 0
        ids[is_empty, 0] = self.builder.empty_id
        feeds = self.builder.drop_removed_tokens({**tensors, self.builder.ids_name: ids})
        return {**feeds, POSITIONS: present_counts + is_empty[:, None] - 1, LABELS: tensors[LABELS]}

    def compute_scores(self, tensors: Tensors) -> Floats:
        ids = tensors[self.builder.ids_name]
        present_counts = np.take_along_axis((ids != REMOVED_ID).cumsum(axis=1), tensors[POSITIONS], axis=1)
        extras = np.hstack([present_counts, tensors[LABELS]])
        keys = zip(list_sequence_keys(ids), self.list_type_keys(tensors), map(np.ndarray.tobytes, extras), strict=True)
        rows, inverse = find_distinct_rows(list(keys))
        report_progress(count_rows(tensors) - len(rows))
        return self.run_sequences(take_rows(tensors, rows)).astype(np.float64)[inverse]

    def list_type_keys(self, tensors: Tensors) -> list[bytes]:
        """Without a separator token, only the type ids tell which text of a pair a word is in."""
        ids = tensors[self.builder.ids_name]
        type_ids = tensors[self.builder.inputs["types"].name] if "types" in self.builder.inputs else np.zeros_like(ids)
        return list_sequence_keys(np.where(ids == REMOVED_ID, REMOVED_ID, type_ids))

    def get_batch_size(self, tensors: Tensors, length: int) -> int:
        return min(super().get_batch_size(tensors, length), max(MAX_SCORED_TOKENS // tensors[LABELS].shape[1], 1))

    def compute_logits(self, tensors: Tensors, positions: Ints) -> Floats:
        """Return [position, label] for the single row of `tensors`."""
        head_inputs = {POSITIONS: positions[None], LABELS: np.zeros((1, len(positions)), np.int64)}
        logits: Floats = self.run_feeds(self.create_feeds({**tensors, **head_inputs}))[1][0]
        return logits

    def compute_probe_logits(self, tensors: Tensors, positions: Ints) -> Floats:
        """Like `compute_logits`, on a text that any suitable model accepts."""
        try:
            return self.compute_logits(tensors, positions)
        except RowError as error:
            raise SynergyError(f"`score` needs an output for each token in '{self.output_name}', but {error}") from None

    def measure_magnitude(self, probes: Tensors) -> float:
        return float(abs(self.compute_logits(take_rows(probes, slice(-1, None)), probes[POSITIONS][-1])).max())

"""The paths of some trees, and the failure code of an input on each.

Each distinct feature on a path takes a *slot*. Bit i of a *failure code* is set if the input fails a test of slot i.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Array, Bools, Floats, Ints, split_range
from synergy_cli.core.forest import Forest

MAX_SLOTS = 64
"""The bits of the widest failure code."""
BLOCK_SETS = 2**20
BLOCK_TESTS = 2**16
UNUSED = -2
"""The feature of a slot past the end of a path."""


@dataclass(frozen=True)
class Terms:
    """Paths with values. A sum of trees is a constant plus each value where the input follows its path."""

    path: Ints
    value: Floats

    def select_entries(self, indices: Array | slice) -> Terms:
        return Terms(self.path[indices], self.value[indices])


class TreePaths:
    """Splits are numbered by level, a shared node once for each path to it. Path 2 · split + side ends at its child."""

    def __init__(self, forest: Forest, feature_index: Ints) -> None:
        """`feature_index` is [split of `forest`]. Every root must be a split."""
        self.forest = forest
        levels = [nodes for nodes, _ in forest.iter_levels()]
        self.end_node = np.concatenate(levels[1:])
        """[path]"""
        is_inner = self.end_node < forest.split_count
        self.incoming = np.concatenate([np.full(len(forest.roots), -1), np.flatnonzero(is_inner)])
        """[split]: the path that ends at it, or −1 at a root."""
        self.node = np.concatenate([forest.roots, self.end_node[is_inner]])
        stops = np.cumsum([len(nodes) // 2 for nodes in levels[1:]]).tolist()
        self.levels = [slice(start, stop) for start, stop in pairwise([0, *stops])]
        self._assign_slots(feature_index[self.node])
        self.code_dtype = np.min_scalar_type(2 ** min(self.features.shape[1], MAX_SLOTS) - 1)
        self.slot_bit = np.left_shift(1, self.slot.astype(self.code_dtype), dtype=self.code_dtype)[:, None]
        self._split_feature_index = forest.split_feature_index[self.node]
        self._threshold = forest.threshold[self.node, None]
        with np.errstate(all="ignore"):  # rounded down, it gives the same test on any float32 value
            rounded = self._threshold.astype(np.float32)
            self._single_threshold = np.where(rounded > self._threshold, np.nextafter(rounded, -np.inf), rounded)

    def _assign_slots(self, split_features: Ints) -> None:
        width = min(len(self.levels), len(np.unique(split_features)))
        features = np.full((len(self.node), width), UNUSED, np.int32)
        self.slot = np.zeros(len(self.node), np.int32)
        """[split]: the slot of its own feature."""
        self.slot_count = np.ones(len(self.node), np.int32)
        """[split]: the slots of its two paths."""
        self.is_new = np.ones(len(self.node), bool)
        """[split]: whether no ancestor tests its feature."""
        features[self.levels[0], 0] = split_features[self.levels[0]]
        for level in self.levels[1:]:
            parent, index = self.incoming[level] >> 1, np.arange(level.stop - level.start)
            features[level] = features.take(parent, axis=0)
            first_match = (features[level] == split_features[level, None]).argmax(axis=1)
            self.is_new[level] = features[level][index, first_match] != split_features[level]
            self.slot[level] = np.where(self.is_new[level], self.slot_count[parent], first_match)
            self.slot_count[level] = self.slot_count[parent] + self.is_new[level]
            features[level][index, self.slot[level]] = split_features[level]
        self.features = np.ascontiguousarray(features[:, : self.slot_count.max()])
        """[split, slot]"""

    def compute_codes(self, split_values: Floats) -> Array:
        """[split feature, input] → [path, input]"""
        threshold = self._threshold if split_values.dtype == float else self._single_threshold
        codes = np.empty((len(self.node), 2, split_values.shape[1]), self.code_dtype)
        by_path = codes.reshape(-1, split_values.shape[1])
        by_path[-1] = 0  # stands for the path to a root, until the last block overwrites it
        block_size = max(BLOCK_TESTS // split_values.shape[1], 1)
        for level in self.levels:
            for start in range(level.start, level.stop, block_size):
                block = slice(start, min(start + block_size, level.stop))
                is_above = split_values.take(self._split_feature_index[block], axis=0) > threshold[block]
                failed, parent = (
                    is_above.view(np.uint8) * self.slot_bit[block],
                    by_path.take(self.incoming[block], axis=0),
                )
                np.bitwise_or(parent, failed, out=codes[block, 0])
                failed ^= self.slot_bit[block]
                np.bitwise_or(parent, failed, out=codes[block, 1])
        return by_path

    def find_slots(self, features: Array | tuple[int, ...]) -> Array:
        """Return [split]: the bit mask of the slots that hold one of `features`."""
        bits = np.left_shift(1, np.arange(self.features.shape[1], dtype=self.code_dtype), dtype=self.code_dtype)
        masks: Array = (np.isin(self.features, features) * bits).sum(axis=1, dtype=self.code_dtype)
        return masks

    def list_leaf_terms(self) -> Terms:
        values = self.forest.values[self.end_node]
        return Terms(np.arange(len(values)), values).select_entries(values != 0)

    def list_delta_terms(self, baseline: Floats) -> Terms:
        """Return one term for each split: the change in value where the input leaves the side of `baseline`.

        Their paths are shorter than the leaves', and only the row can satisfy their last test.
        """
        is_above: Bools = baseline[self._split_feature_index] > self._threshold[:, 0]
        followed, values = 2 * np.arange(len(self.node)) + is_above, self.forest.values[self.end_node]
        for level in reversed(self.levels[1:]):
            values[self.incoming[level]] = values[followed[level]]
        deltas = values[followed ^ 1] - values[followed]
        return Terms(followed ^ 1, deltas).select_entries(deltas != 0)

    def iter_path_sets(self, is_listed: Bools, size: int) -> Iterator[Ints]:
        """Yield [set, size]: the feature of each split that `is_listed`, with every subset of the slots above it."""
        for slot_count in np.unique(self.slot_count[is_listed & (self.slot_count >= size)]).tolist():
            features = self.features[is_listed & (self.slot_count == slot_count)]
            others = subsets.list_subsets(slot_count - 1, size - 1)
            slots = np.column_stack([others, np.full(len(others), slot_count - 1)])
            for block in split_range(len(features), BLOCK_SETS // len(slots)):
                yield features[block].take(slots, axis=1).reshape(-1, size)


def transpose_split_values(split_values: Floats) -> Floats:
    """[input, split feature] → [split feature, input], as float32 if that is exact: it compares twice as fast."""
    with np.errstate(over="ignore"):
        single = split_values.astype(np.float32)
    return np.ascontiguousarray(
        (split_values if ((single < split_values) | (single > split_values)).any() else single).T
    )

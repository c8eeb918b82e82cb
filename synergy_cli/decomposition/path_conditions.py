"""The path to each node of a tree, as one condition for each feature on it. Each feature takes a *slot*.

Conditions are evaluated as packed bitsets over the rows, so that one logical operation handles 64 rows.
"""

from typing import NamedTuple

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints
from synergy_cli.core.forest import Forest

UNUSED = np.iinfo(np.int32).max
ALWAYS_TRUE = 1
"""The bitset index of an unused slot. The negation of bitset b is bitset b ^ 1."""
WORD_BITS = 64


class _Conjunctions(NamedTuple):
    """Bitsets for a feature that recurs on a path: its previous condition AND one side of the new split."""

    first_bitset: int
    path_bitsets: Ints
    split_bitsets: Ints


class PathConditions:
    """Arrays are [path] or [path, slot]. A shared node has several paths. Parents precede their children."""

    def __init__(self, forest: Forest, feature_index: Ints) -> None:
        """`feature_index` is [split]."""
        levels = list(forest.iter_levels())
        self.node = np.concatenate([nodes for nodes, _ in levels])
        is_split = self.node < forest.split_count
        self.split_paths = np.flatnonzero(is_split)
        self.first_child = len(forest.roots) + 2 * (np.cumsum(is_split) - 1)
        """Of a split. The second child has the next index."""
        self.test_bitset = np.zeros(len(self.node), np.intp)
        """Of a split: the bitset index of side 0."""
        self.test_bitset[self.split_paths] = self._index_tests(forest, self.node[self.split_paths])
        self._slot_count = np.zeros(len(self.node), np.intp)
        shape = len(self.node), min(len(levels), len(np.unique(feature_index)))
        self.features, self.bitset_index = np.full(shape, UNUSED, np.int32), np.full(shape, ALWAYS_TRUE, np.int32)
        self.bitset_count = 2 + 2 * len(self._thresholds)
        self._conjunctions: list[_Conjunctions] = []
        level_stops = np.cumsum([len(nodes) for nodes, _ in levels])
        self.levels = np.split(self.split_paths, np.searchsorted(self.split_paths, level_stops[:-2]))
        """The splits at each depth."""
        for parents in self.levels:
            self._extend_paths(parents, feature_index[self.node[parents]])

    def _index_tests(self, forest: Forest, nodes: Ints) -> Ints:
        split_feature, threshold = forest.split_feature_index[nodes], forest.threshold[nodes]
        thresholds, rank = np.unique(threshold, return_inverse=True)
        tests, test_index = np.unique(split_feature * len(thresholds) + rank, return_inverse=True)
        split_feature, rank = np.divmod(tests, max(len(thresholds), 1))
        self._thresholds = thresholds[rank, None]
        self._split_features, self._starts = np.unique(split_feature, return_index=True)
        return 2 + 2 * test_index

    def _extend_paths(self, parents: Ints, feature_index: Ints) -> None:
        matches = self.features[parents] == feature_index[:, None]
        is_repeated = matches.any(axis=1)
        slot = np.where(is_repeated, matches.argmax(axis=1), self._slot_count[parents])
        for side in (0, 1):
            children, condition = self.first_child[parents] + side, self.test_bitset[parents] + side
            path_bitsets = self.bitset_index[parents[is_repeated], slot[is_repeated]]
            self._conjunctions.append(_Conjunctions(self.bitset_count, path_bitsets, condition[is_repeated]))
            condition[is_repeated] = self.bitset_count + 2 * np.arange(len(path_bitsets)) + 1
            self.bitset_count += 2 * len(path_bitsets)
            self._slot_count[children] = self._slot_count[parents] + ~is_repeated
            self.features[children], self.bitset_index[children] = self.features[parents], self.bitset_index[parents]
            self.features[children, slot], self.bitset_index[children, slot] = feature_index, condition

    def evaluate(self, split_values: Floats) -> Array:
        """[row, split feature] → [bitset, word]. Bits past the last row are undefined."""
        by_feature = np.zeros((split_values.shape[1], -(-len(split_values) // WORD_BITS) * WORD_BITS))
        by_feature[:, : len(split_values)] = split_values.T
        bitsets = np.empty((self.bitset_count, by_feature.shape[1] // WORD_BITS), np.uint64)
        bitsets[0], bitsets[ALWAYS_TRUE] = 0, ~np.uint64(0)
        tests = bitsets[2 : 2 + 2 * len(self._thresholds)]
        above = tests[1::2].view(np.uint8)
        stops = [*self._starts[1:], len(above)]
        for split_feature, start, stop in zip(self._split_features, self._starts, stops, strict=False):
            above[start:stop] = np.packbits(by_feature[split_feature] > self._thresholds[start:stop], axis=1)
        tests[::2] = ~tests[1::2]
        for first, path_bitsets, split_bitsets in self._conjunctions:
            block = bitsets[first : first + 2 * len(path_bitsets)]
            block[1::2] = bitsets.take(path_bitsets, axis=0) & bitsets.take(split_bitsets, axis=0)
            block[::2] = ~block[1::2]
        return bitsets

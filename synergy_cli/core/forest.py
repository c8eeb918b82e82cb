"""Trees as flat arrays. Every split tests whether a *split feature* of the row is above a threshold."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints, split_range

MAX_FLOAT = np.finfo(np.float64).max
"""Replaces infinity in split values and thresholds, so that a threshold below it exists."""
MAX_SPLIT_VALUES = 2**22
TRAVERSAL_BLOCK_SIZE = 2**15
"""(row, node) pairs to advance at once: they fit in the cache, and amortize numpy's call overhead."""


@dataclass(frozen=True)
class CategoricalSplits:
    """The category sets that splits test one column against."""

    column: int
    values: Floats
    """[value], ascending."""
    membership: Bools
    """[value + 2, set]. The last two rows are for any other value, and for NaN."""

    def test_membership(self, columns: Floats) -> Bools:
        column_values = columns[:, self.column]
        index = np.searchsorted(self.values, column_values)
        is_unknown = np.append(self.values, np.nan)[index] != column_values
        is_member: Bools = self.membership[np.where(is_unknown, len(self.values) + np.isnan(column_values), index)]
        return is_member


@dataclass(frozen=True)
class SplitFeatures:
    """The quantities that splits test: a column, its negative, or its membership in a category set.

    NaN is above no threshold, so a split that routes NaN with the large values tests the negative.
    """

    columns: Ints
    signs: Floats
    categories: tuple[CategoricalSplits, ...] = ()

    def __call__(self, columns: Floats) -> Floats:
        """[row, column] → [row, split feature]"""
        signed = columns.take(self.columns, axis=1).astype(float, copy=False)
        signed *= self.signs
        signed.clip(-MAX_FLOAT, MAX_FLOAT, out=signed)
        if not self.categories:
            return signed
        return np.concatenate([signed, *(splits.test_membership(columns) for splits in self.categories)], axis=1)

    @property
    def max_batch_size(self) -> int:
        """The maximum number of rows whose split values are in memory at once."""
        return max(MAX_SPLIT_VALUES // max(len(self.source_columns), 1), 1)

    @cached_property
    def source_columns(self) -> Ints:
        """[split feature]: its column."""
        categorical_columns = [np.full(splits.membership.shape[1], splits.column) for splits in self.categories]
        return np.concatenate([self.columns, *categorical_columns])


@dataclass(frozen=True)
class Forest:
    """A sum of trees. Nodes are numbered with all the splits first, and then the leaves."""

    split_features: SplitFeatures
    split_feature_index: Ints
    """[split]"""
    threshold: Floats
    """[split]"""
    children: Ints
    """[split, side]: side 1 is for a split value above the threshold."""
    roots: Ints
    """[tree]"""
    values: Floats
    """[node]: 0 at a split."""

    @property
    def split_count(self) -> int:
        return len(self.split_feature_index)

    def iter_levels(self) -> Iterator[tuple[Ints, Ints]]:
        """Yield the nodes at each depth, and their trees. A shared node appears once for each path to it."""
        nodes, trees = self.roots, np.arange(len(self.roots))
        while len(nodes):
            yield nodes, trees
            is_split = nodes < self.split_count
            nodes, trees = self.children[nodes[is_split]].ravel(), trees[is_split].repeat(2)

    def iter_leaf_ids(self, columns: Floats) -> Iterator[tuple[slice, Ints]]:
        """Yield each block of rows, with the leaves that they reach as [row, tree]."""
        for rows in split_range(len(columns), min(self._block_size, self.split_features.max_batch_size)):
            yield rows, self._find_leaves(self.split_features(columns[rows]))

    def predict(self, split_values: Floats) -> Floats:
        """[row, split feature] → [row]"""
        blocks = split_range(len(split_values), self._block_size)
        return np.concatenate([self.values.take(self._find_leaves(split_values[rows])).sum(axis=1) for rows in blocks])

    @property
    def _block_size(self) -> int:
        return TRAVERSAL_BLOCK_SIZE // max(len(self.roots), 1)

    def _find_leaves(self, split_values: Floats) -> Ints:
        leaf_ids = np.tile(self.roots, len(split_values))
        active = np.flatnonzero(leaf_ids < self.split_count)
        node, offsets = leaf_ids[active], active // max(len(self.roots), 1) * split_values.shape[1]
        while len(node):
            side = split_values.take(offsets + self.split_feature_index.take(node)) > self.threshold.take(node)
            node = self.children.take(2 * node + side)
            if node.max() >= self.split_count:
                leaf_ids[active] = node
                unfinished = np.flatnonzero(node < self.split_count)
                node, offsets, active = node.take(unfinished), offsets.take(unfinished), active.take(unfinished)
        return leaf_ids.reshape(len(split_values), len(self.roots))

    def select_trees(self, trees: Ints) -> tuple[Forest, Ints]:
        """Return the forest of `trees` alone, and its nodes' indices in this one, in a time linear in its size."""
        roots = self.roots[trees]
        nodes = np.unique(np.concatenate([roots, *(level for level, _ in replace(self, roots=roots).iter_levels())]))
        splits, features = nodes[nodes < self.split_count], self.split_features
        tested, column_count = self.split_feature_index[splits], len(features.columns)
        retained = np.union1d(tested, np.arange(column_count, len(features.source_columns)))
        ordered = retained[retained < column_count]
        features = replace(features, columns=features.columns[ordered], signs=features.signs[ordered])
        tests = np.searchsorted(retained, tested), self.threshold[splits]
        children, roots = np.searchsorted(nodes, self.children[splits]), np.searchsorted(nodes, roots)
        return Forest(features, *tests, children, roots, self.values[nodes]), nodes

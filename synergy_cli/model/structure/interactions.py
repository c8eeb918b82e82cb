"""Which features a list of forms uses, and which of them can interact."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synergy_cli.core.arrays import Bools, Ints
from synergy_cli.model.structure.atoms import AtomTable
from synergy_cli.model.structure.feature_sets import EMPTY
from synergy_cli.model.structure.tree_paths import TreePaths


@dataclass(frozen=True)
class Interactions:
    """What the graph proves for every input on which the score is finite."""

    is_used: Bools
    """[feature]: False if the score never depends on it."""
    blocks: Sequence[tuple[Ints, Ints]]
    """Two features can be in one synergy only if some block has one of them on each side."""
    max_order: int

    @classmethod
    def from_groups(cls, feature_count: int, groups: Sequence[Ints]) -> Interactions:
        """Return the interactions of opaque functions, each of one of `groups`."""
        groups = list({id(group): group for group in groups}.values())
        is_used = np.isin(np.arange(feature_count), np.concatenate(groups))
        return cls(is_used, [(group, group) for group in groups], max(map(len, groups)))

    @cached_property
    def is_additive(self) -> Bools:
        """[feature]: whether it is used, and interacts with nothing."""
        is_additive = self.is_used.copy()
        for left, right in self._iter_sides():
            if len(right):
                is_additive[left if len(right) > 1 else left[left != right[0]]] = False
        return is_additive

    @cached_property
    def pairs(self) -> Ints:
        """[pair, 2], sorted: the pairs that can interact. It takes time and memory quadratic in the features."""
        features = np.flatnonzero(self.is_used & ~self.is_additive)
        can_interact = np.zeros((len(features), len(features)), bool)
        for sides in self._iter_sides():
            left, right = (np.intersect1d(features, side, return_indices=True)[1] for side in sides)
            can_interact[left[:, None], right] = True
        upper_triangle = np.triu(can_interact, 1)
        pairs: Ints = features[np.argwhere(upper_triangle)]
        return pairs

    def find_partners(self, feature: int) -> Ints:
        """Return the features that `feature` can interact with."""
        partners = [right for left, right in self._iter_sides() if feature in left]
        features: Ints = np.concatenate([[feature], *partners])
        return np.setdiff1d(features, feature)

    def _iter_sides(self) -> Iterator[tuple[Ints, Ints]]:
        for left, right in self.blocks:
            yield left, right
            if left is not right:
                yield right, left


def find_interactions(table: AtomTable, atoms: Ints) -> Interactions:
    """Return the interactions of a sum of `atoms`."""
    sets, partners, max_order = table.sets, defaultdict[int, set[int]](set), 0
    is_used = np.isin(np.arange(sets.feature_count), sets.get_members(sets.merge_all(table.supports[atoms])))
    is_summand = np.isin(np.arange(len(table)), atoms)
    is_needed = is_summand.copy()
    for block, start, stop in reversed(list(zip(table.blocks, table.starts, table.starts[1:], strict=False))):
        orders = table.orders[start:stop]
        units = np.flatnonzero(is_needed[start:stop] & (orders > 1))
        if block.trees and len(units):
            left, right, order = _find_path_pairs(block.trees, np.unique(units % block.trees.width), table)
            orders = np.minimum(orders, order)
        elif block.factors:
            left, right = block.factors.left[units], block.factors.right[units]
            for forms in block.factors.operands:
                is_needed[forms.take_forms(units).atoms] = True
        else:
            left = right = table.supports[start:stop][units]
        max_order = max(max_order, int(orders[is_summand[start:stop]].max(initial=0)))
        for first, second in set(zip(left.tolist(), right.tolist(), strict=True)):
            partners[first].add(second)
    blocks = [(sets.get_members(first), sets.get_members(sets.merge_all(others))) for first, others in partners.items()]
    return Interactions(is_used, blocks, max_order)


def _find_path_pairs(trees: TreePaths, columns: Ints, table: AtomTable) -> tuple[Ints, Ints, int]:
    """Return the pairs of feature sets that share a path, and the most features on one."""
    keys, max_order = [np.zeros(0, int)], 0
    # A path matters to an output column only if its last split does, so the columns' splits can be merged.
    is_effective = np.any([trees.find_effective_splits(column) for column in columns.tolist()], axis=0)
    for _, paths in trees.iter_paths(is_effective):
        paths = paths[paths[:, -1] != EMPTY].astype(int)
        path_keys: Ints = paths[:, -1:] << 32 | paths
        keys.append(np.unique(path_keys[paths != EMPTY]))
        max_order = max(max_order, int(table.sets.get_sizes(paths).sum(axis=1).max(initial=0)))
    distinct = np.unique(np.concatenate(keys))
    return distinct >> 32, distinct & 2**32 - 1, max_order

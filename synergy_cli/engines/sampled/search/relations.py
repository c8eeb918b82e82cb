"""Pairs of features that the data's kind makes likely to interact. They are a prior, and exclude no other pair."""

import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from itertools import combinations

import numpy as np

from synergy_cli.core.arrays import Ints
from synergy_cli.core.inputs import FIXED, InputBatch

MAX_GROUP_SIZE = 8
"""A word with more occurrences than this is a function word, and relates none of them."""
MAX_NEIGHBORS = 16
"""A feature with more, such as a background region, relates none of its neighbors to each other."""


@dataclass(frozen=True)
class Relation:
    pairs: Ints
    """[pair, 2], ascending."""
    variance_ratio: float
    """The prior variance of such a pair over that of any other. The fit revises it."""

    def select_players(self, players: Ints) -> Relation:
        """Keep the pairs within the ascending `players`, as indices into them."""
        pairs = self.pairs[np.isin(self.pairs, players).all(axis=1)]
        return Relation(np.searchsorted(players, pairs), self.variance_ratio)


def has_prior(inputs: InputBatch) -> bool:
    """Return False for a table, whose columns may have no order."""
    is_spatial = any(np.squeeze(inputs.baselines[name][0]).ndim > 1 for name in inputs.feature_index)
    return is_spatial or inputs.text_layout is not None


def find_relations(inputs: InputBatch) -> list[Relation]:
    """Return disjoint relations. Neighbors are features whose elements touch along some axis of a model input."""
    neighbors = _find_neighbors(inputs)
    if inputs.text_layout is None:
        # A flat input may still be a series.
        ranked = (
            [(neighbors, 30.0), (_find_second_neighbors(neighbors), 4.0)] if has_prior(inputs) else [(neighbors, 1.5)]
        )
    else:
        words = [re.sub(r"#\d+$", "", name).strip().casefold() for name in inputs.features]
        repeats, columns = _pair_equal_keys(words), inputs.text_layout.columns
        matches = {(first, second) for first, second in repeats if columns[first] != columns[second]}
        ranked = [(matches, 60.0), (neighbors, 10.0), (repeats, 5.0), (_find_second_neighbors(neighbors), 3.0)]
    relations, seen = [], set[tuple[int, int]]()
    for pairs, variance_ratio in ranked:
        relations.append(Relation(np.array(sorted(pairs - seen), int).reshape(-1, 2), variance_ratio))
        seen |= pairs
    return relations


def _find_neighbors(inputs: InputBatch) -> set[tuple[int, int]]:
    neighbors: set[tuple[int, int]] = set()
    for name, flat_index in inputs.feature_index.items():
        feature_index = flat_index.reshape(inputs.rows[name].shape[1:])
        for axis in range(feature_index.ndim):
            lines = np.moveaxis(feature_index, axis, 0)
            lower, upper = np.minimum(lines[:-1], lines[1:]), np.maximum(lines[:-1], lines[1:])
            is_boundary = (lower != upper) & (lower != FIXED)
            neighbors.update(zip(lower[is_boundary].tolist(), upper[is_boundary].tolist(), strict=True))
    return neighbors


def _find_second_neighbors(neighbors: set[tuple[int, int]]) -> set[tuple[int, int]]:
    adjacent = defaultdict(list)
    for first, second in sorted(neighbors):
        adjacent[first].append(second)
        adjacent[second].append(first)
    return {pair for group in adjacent.values() if len(group) <= MAX_NEIGHBORS for pair in combinations(group, 2)}


def _pair_equal_keys(keys: Iterable[Hashable]) -> set[tuple[int, int]]:
    groups = defaultdict(list)
    for index, key in enumerate(keys):
        groups[key].append(index)
    return {pair for group in groups.values() if len(group) <= MAX_GROUP_SIZE for pair in combinations(group, 2)}

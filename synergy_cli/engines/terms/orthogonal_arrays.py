"""Few coalitions of all features, among which each of many small groups of features takes all its states.

Each feature gets a vector over GF(2), such that those of a group are linearly independent. Coalition x holds the
features whose vector has an odd dot product with x. See Hedayat, Sloane and Stufken, Orthogonal Arrays, chapter 3.
"""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from synergy_cli.core.arrays import Bools, Ints


def assign_vectors(groups: Sequence[Sequence[int]], feature_count: int, max_bits: int) -> Ints | None:
    """Return [feature]: its vector as an integer, by a greedy search. Return None if one exceeds `max_bits`."""
    if max(map(len, groups)) > max_bits:
        return None
    feature_groups = defaultdict(list)
    for index, group in enumerate(groups):
        for feature in group:
            feature_groups[feature].append(index)
    vectors, spans = np.zeros(feature_count, np.int64), [np.zeros(1, np.int64)] * len(groups)
    for feature, indices in sorted(feature_groups.items(), key=lambda item: -len(item[1])):
        dependent = np.concatenate([spans[index] for index in indices])
        vectors[feature] = vector = np.bincount(dependent, minlength=dependent.max() + 2).argmin()
        if vector >> max_bits:
            return None
        for index in indices:
            spans[index] = np.concatenate([spans[index], spans[index] ^ vector])
    return vectors


def count_coalitions(vectors: Ints) -> int:
    return 1 << int(vectors.max()).bit_length()


def build_masks(vectors: Ints, coalitions: Ints) -> Bools:
    """Return [coalition, feature]."""
    return (np.bitwise_count(coalitions[:, None] & vectors) & 1).astype(bool)


def locate_states(vectors: Ints, groups: Ints) -> Ints:
    """Return [group, 2ᵐ]: a coalition for each state of `groups` [group, m], where bit j stands for member j."""
    states = np.zeros((len(groups), 1), np.int64)
    for bit in range(int(vectors.max()).bit_length()):
        flips = (vectors[groups] >> bit & 1) @ (1 << np.arange(groups.shape[1]))
        states = np.hstack([states, states ^ flips[:, None]])
    coalitions = np.empty((len(groups), 1 << groups.shape[1]), np.intp)
    np.put_along_axis(coalitions, states, np.arange(states.shape[1]), axis=1)
    return coalitions

"""The set axis: all non-empty sets of up to k of n features, by size, then in feature order.

Sets of a lower order come first, so one index means the same set at every order.
"""

from functools import lru_cache
from math import comb

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints


def count_subsets(n: int, order: int) -> int:
    return sum(comb(n, size) for size in range(1, min(order, n) + 1))


def get_size_slice(n: int, size: int) -> slice:
    """Return the range of the set axis that holds the sets of `size`."""
    start = count_subsets(n, size - 1)
    return slice(start, start + comb(n, size))


def list_sizes(n: int, order: int) -> Ints:
    """[set]: the size of each."""
    return np.repeat(np.arange(1, order + 1), [comb(n, size) for size in range(1, order + 1)])


@lru_cache(maxsize=256)
def list_subsets(n: int, size: int) -> Ints:
    """[set, size]: the features of each set of one size, ascending. Shared, so read-only."""
    if size == 0:
        return np.empty((1, 0), np.int32)
    prefixes = list_subsets(n, size - 1)
    first = prefixes[:, -1] + 1 if size > 1 else np.zeros(1, np.int32)
    extension_counts = n - first
    last = np.arange(extension_counts.sum()) - np.repeat(
        np.cumsum(extension_counts) - extension_counts - first, extension_counts
    )
    subsets = np.column_stack([np.repeat(prefixes, extension_counts, axis=0), last.astype(np.int32)])
    subsets.flags.writeable = False
    return subsets


def rank_subsets(sets: Ints, n: int) -> Ints:
    """[...]: the indices on the set axis of sets given as [..., size], ascending."""
    size = sets.shape[-1]
    ranks = np.full(sets.shape[:-1], get_size_slice(n, size).stop - 1)
    for index in range(size):
        ranks -= _count_subsets_above(n, size - index)[sets[..., index]]
    return ranks


def rank_player_subsets(players: Ints, order: int, feature_count: int) -> Ints:
    """Return [..., set of players]: each set's index on the features' axis, for `players` [..., player]."""
    player_count = players.shape[-1]
    by_size = [
        rank_subsets(players[..., list_subsets(player_count, size)], feature_count) for size in range(1, order + 1)
    ]
    return np.concatenate(by_size, axis=-1)


@lru_cache(maxsize=256)
def _count_subsets_above(n: int, size: int) -> Ints:
    """[feature]: the number of sets of `size` whose members are all greater."""
    return np.array([comb(n - 1 - feature, size) for feature in range(n)], np.int64)


def to_masks(sets: Ints, n: int) -> Bools:
    """[..., feature]: sets given as [..., size], as coalitions."""
    masks = np.zeros((*sets.shape[:-1], n), bool)
    np.put_along_axis(masks, sets, True, axis=-1)
    return masks


def sum_over_subsets(values: Floats, n: int, order: int, sign: int = 1) -> Floats:
    """[..., set]: Σ sign^(|T|−|W|) · values[W] over the non-empty W ⊆ T.

    With sign −1 this is the Möbius transform of a game that is 0 on the empty set.
    """
    summed = np.array(values, np.float64)
    for index in range(order):
        # Larger sets first, so that each reads its subsets before this round changes them.
        for size in range(min(order, n), max(index, 1), -1):
            subset_ranks = rank_subsets(np.delete(list_subsets(n, size), index, axis=1), n)
            summed[..., get_size_slice(n, size)] += sign * summed[..., subset_ranks]
    return summed

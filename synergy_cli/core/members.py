"""Sets as member arrays [..., width]: ascending feature indices, padded at the end with −1.

Unlike ranks on the set axis, these identify a set at any feature count and order.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Ints

PADDING = -1
KEY_BITS = 63


def to_members(sets: Iterable[Iterable[int]]) -> Ints:
    """Return [set, width] for sets of feature indices in any order."""
    rows = [sorted(features) for features in sets]
    width = max(map(len, rows), default=1)
    return np.array([row + [PADDING] * (width - len(row)) for row in rows], np.int32).reshape(-1, width)


@lru_cache(maxsize=8)
def list_members(feature_count: int, order: int) -> Ints:
    """Return [set, order] for the whole set axis. Shared, so read-only."""
    members = join_members([subsets.list_subsets(feature_count, size) for size in range(min(order, feature_count) + 1)])
    members.flags.writeable = False
    return members[1:]


def count_members(members: Ints) -> Ints:
    """Return [...]: the size of each set."""
    sizes = np.zeros(members.shape[:-1], np.int32)
    for column in np.moveaxis(members, -1, 0):  # several times faster than a reduction over a short axis
        sizes += column >= 0
    return sizes


def join_members(tables: Sequence[Ints], min_width: int = 1) -> Ints:
    """Concatenate `tables` [set, width] of any widths."""
    width = max(min_width, *(table.shape[1] for table in tables))
    joined, start = np.full((sum(map(len, tables)), width), PADDING, np.int32), 0
    for table in tables:
        joined[start : start + len(table), : table.shape[1]] = table
        start += len(table)
    return joined


def rank_members(members: Ints, feature_count: int) -> Ints:
    """Return [set]: the index of each on the set axis, which must fit an int64. The empty set has −1."""
    sizes, ranks = count_members(members), np.full(len(members), -1)
    for size in range(1, sizes.max(initial=0) + 1):
        ranks[sizes == size] = subsets.rank_subsets(members[sizes == size, :size], feature_count)
    return ranks


def compute_set_keys(members: Ints) -> Ints:
    """Return [set]: integers that are equal for equal sets, and sort by size, then in feature order.

    Keys of separate calls are not comparable.
    """
    keys, member_bits = count_members(members).astype(np.int64), (int(members.max(initial=0)) + 1).bit_length()
    for column in members.T[: keys.max(initial=0)]:
        if int(keys.max()).bit_length() + member_bits > KEY_BITS:
            keys = np.unique(keys, return_inverse=True)[1]
        keys = keys << member_bits | column + 1
    return keys


def deduplicate_sets(members: Ints) -> tuple[Ints, Ints]:
    """Return the distinct sets of `members` [set, width] in set axis order, and each set's index among them."""
    keys = compute_set_keys(members)
    if (keys[1:] > keys[:-1]).all():
        return members, np.arange(len(members))
    unique_keys, inverse = np.unique(keys, return_inverse=True)
    representatives = np.empty(len(unique_keys), np.intp)
    representatives[inverse] = np.arange(len(members))
    return members[representatives], inverse


def find_sets(members: Ints, table: Ints) -> Ints:
    """Return [set]: the index in `table` [set, width] of each of `members` [set, width], or −1."""
    distinct, inverse = deduplicate_sets(join_members([table, members]))
    table_indices = np.full(len(distinct), -1)
    table_indices[inverse[: len(table)]] = np.arange(len(table))
    indices: Ints = table_indices[inverse[len(table) :]]
    return indices


def expand_subsets(members: Ints) -> tuple[Ints, Ints]:
    """Return every non-empty subset of each of `members` [set, width], and the index of its superset."""
    sizes, tables, superset_indices = count_members(members), [members[:0]], [np.empty(0, np.intp)]
    for size in np.unique(sizes).tolist():
        indices = np.flatnonzero(sizes == size)
        for subset_size in range(1, size + 1):
            columns = subsets.list_subsets(size, subset_size)
            tables.append(members[indices][:, columns].reshape(-1, subset_size))
            superset_indices.append(indices.repeat(len(columns)))
    return join_members(tables), np.concatenate(superset_indices)

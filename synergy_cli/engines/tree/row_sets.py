"""The sets that one row reaches, for trees whose paths hold too many sets to list in advance."""

from collections.abc import Callable, Iterable

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints
from synergy_cli.core.errors import RowError
from synergy_cli.core.members import deduplicate_sets, join_members
from synergy_cli.core.selection import Selection

MAX_ROW_SETS = 2**23
MIN_PENDING_SETS = 2**20
BUCKET_BITS, CANDIDATE_BUCKETS = 21, 2**15

type Contributions = Iterable[tuple[Ints, Floats]]
"""Members [size, ...] and values [...]."""


def select_row_sets(
    iter_contributions: Callable[[], Contributions], selection: Selection, feature_keys: Array
) -> tuple[Ints, Floats, float, float]:
    """Return the selected sets and their values, a bound on the others, and the sum of all that match the filter.

    With `top`, a first pass adds up the contributions' magnitudes by hash bucket, which bounds every set in a bucket.
    Then only the largest buckets are resolved into sets, unless those fail to prove the top.
    """

    def find_buckets(members: Ints) -> Ints:
        buckets: Ints = (feature_keys.take(members).sum(axis=0) >> np.uint64(64 - BUCKET_BITS)).view(np.int64)
        return buckets

    def iter_candidates() -> Contributions:
        return (
            (members, values * (bounds.take(find_buckets(members)) > bound)) for members, values in iter_contributions()
        )

    if not (top := selection.top):
        members, values = sum_row_sets(iter_contributions(), selection)
        return members, values, 0.0, float(values.sum())
    bounds, total = np.zeros(2**BUCKET_BITS), 0.0
    for members, values in iter_contributions():
        if selection.involving is not None:
            values = values * np.isin(members, selection.involving).any(axis=0)
        np.add.at(bounds, find_buckets(members).ravel(), abs(values).ravel())
        total += float(values.sum())
    bound = float(np.partition(bounds, -CANDIDATE_BUCKETS)[-CANDIDATE_BUCKETS])
    members, values = sum_row_sets(iter_candidates(), selection)
    if bound and np.count_nonzero(abs(values) > bound) < top:
        (members, values), bound = sum_row_sets(iter_contributions(), selection), 0.0
    order = np.argsort(-abs(values), kind="stable")
    selected = np.sort(order[:top])
    return members[selected], values[selected], float(abs(values[order[top : top + 1]]).max(initial=bound)), total


def sum_row_sets(contributions: Contributions, selection: Selection) -> tuple[Ints, Floats]:
    """Add up `contributions` by set. Return the sets that match the filter, and their values."""
    tables: list[Ints] = [np.empty((0, 1), np.int32)]
    values: list[Floats] = [np.empty(0)]
    merged_count = 0
    for members, contribution in contributions:
        is_selected = contribution != 0
        if selection.involving is not None:
            is_selected &= np.isin(members, selection.involving).any(axis=0)
        tables.append(np.sort(members[:, is_selected].T))
        values.append(contribution[is_selected])
        if sum(map(len, values)) > merged_count + max(merged_count // 2, MIN_PENDING_SETS):
            table, value = _merge_sets(tables, values)
            tables, values, merged_count = [table], [value], len(value)
    return _merge_sets(tables, values)


def _merge_sets(tables: list[Ints], values: list[Floats]) -> tuple[Ints, Floats]:
    members, inverse = deduplicate_sets(join_members(tables))
    validate_set_count(len(members))
    return members, np.bincount(inverse, np.concatenate(values), len(members)).astype(float)


def validate_set_count(set_count: int) -> None:
    if set_count > MAX_ROW_SETS:
        raise RowError(
            f"At this order, the row reaches over {MAX_ROW_SETS:,} sets of features in the trees, past the limit. "
            "Lower `order`, use fewer baselines, or select sets with `sets`."
        )

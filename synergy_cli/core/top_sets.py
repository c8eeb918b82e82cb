"""Selecting the sets whose values have the largest magnitude."""

import numpy as np

from synergy_cli.core.arrays import Floats, Ints

MAX_FULL_SORT_SET_COUNT = 256
"""Up to this many sets, one sort of all rows is faster than a partial selection in each."""
GROUPS_PER_SELECTED_SET = 8


def select_top_sets(values: Floats, count: int | None = None) -> Ints:
    """Return the indices [..., count] of `values` [..., set], by descending magnitude.

    Ties keep their order, and NaN is last. With `count` None or above the number of sets, all are returned.
    """
    magnitudes, set_count = abs(values), values.shape[-1]
    if not count or count >= set_count or set_count <= MAX_FULL_SORT_SET_COUNT:
        return np.argsort(-magnitudes, kind="stable")[..., :count]
    # The count-th largest of some groups' maxima is a threshold that at least `count` values reach, and few more.
    rows, group_count = magnitudes.reshape(-1, set_count), min(set_count, GROUPS_PER_SELECTED_SET * count)
    maxima = rows[:, : set_count // group_count * group_count].reshape(len(rows), -1, group_count).max(axis=1)
    indices = np.empty((len(rows), count), np.intp)
    for selected, row, threshold in zip(indices, rows, np.sort(maxima)[:, -count], strict=True):
        candidates = np.flatnonzero(~(row < threshold))
        selected[:] = candidates[np.argsort(-row[candidates], kind="stable")[:count]]
    return indices.reshape(*values.shape[:-1], count)

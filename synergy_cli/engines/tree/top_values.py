"""Finding each row's strongest values in a large accumulator, with two passes over it."""

from math import isqrt

import numpy as np

from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.core.set_values import EMPTY_SLOT

MIN_SETS_PER_SELECTED = 16
"""With fewer, the runner's own selection is as fast."""


def select_top_values(sums: Floats, count: int) -> tuple[Floats, Ints, Floats]:
    """Return values and set indices [row, slot] of `sums` [set, row], and [row]: a bound on the other magnitudes.

    The slots hold at least the `count` largest non-zero magnitudes, in set order.
    """
    set_count, row_count = sums.shape
    group_size = isqrt(set_count // count)
    group_count = set_count // group_size
    groups, tail = sums[: group_size * group_count].reshape(group_size, -1), sums[group_size * group_count :]
    maxima = np.maximum(groups.max(axis=0), -groups.min(axis=0)).reshape(group_count, row_count)
    # At least count + 1 values reach this threshold, so the strongest value that is left out is known as well.
    threshold = np.partition(maxima.T, -count - 1)[:, -count - 1]
    min_magnitude = np.maximum(threshold, np.finfo(float).tiny)
    columns = np.flatnonzero(maxima >= min_magnitude)
    member, column = np.nonzero(abs(groups.take(columns, axis=1)) >= min_magnitude.take(columns % row_count))
    tail_indices = groups.size + np.flatnonzero(abs(tail) >= min_magnitude)
    set_index, row = np.divmod(np.append(member * groups.shape[1] + columns[column], tail_indices), row_count)
    order, counts = np.argsort(row, kind="stable"), np.bincount(row, minlength=row_count)
    is_occupied = np.arange(counts.max()) < counts[:, None]
    values, set_indices = np.zeros(is_occupied.shape), np.full(is_occupied.shape, EMPTY_SLOT)
    values[is_occupied], set_indices[is_occupied] = sums[set_index, row][order], set_index[order]
    return values, set_indices, threshold

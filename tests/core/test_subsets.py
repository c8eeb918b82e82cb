from itertools import combinations

import numpy as np
import pytest

from synergy_cli.core import subsets
from tests.support import brute_force

SHAPES = [(n, order) for n in range(1, 8) for order in range(1, n + 2)]


@pytest.mark.parametrize(("n", "order"), SHAPES)
def test_the_axis_runs_by_size_then_in_feature_order(n, order):
    axis = brute_force.list_subsets(range(n), order)[1:]
    assert subsets.count_subsets(n, order) == len(axis)
    assert subsets.list_sizes(n, order).tolist() == [len(members) for members in axis]
    for size in range(1, min(order, n) + 1):
        members = subsets.list_subsets(n, size)
        assert [*map(tuple, members)] == axis[subsets.get_size_slice(n, size)] == [*combinations(range(n), size)]
        assert [axis[index] for index in subsets.rank_subsets(members, n)] == axis[subsets.get_size_slice(n, size)]
        assert [tuple(np.flatnonzero(mask)) for mask in subsets.to_masks(members, n)] == axis[
            subsets.get_size_slice(n, size)
        ]


@pytest.mark.parametrize(("n", "order"), SHAPES)
@pytest.mark.parametrize("sign", [1, -1])
def test_sums_over_subsets(n, order, sign):
    axis = brute_force.list_subsets(range(n), order)[1:]
    values = np.random.default_rng(n).normal(size=(2, 3, len(axis)))
    matrix = np.array([[sign ** (len(t) - len(w)) * (set(w) <= set(t)) for t in axis] for w in axis])
    expected = values @ matrix
    assert np.allclose(subsets.sum_over_subsets(values, n, order, sign), expected)
    assert np.array_equal(values @ matrix, expected), "the argument was changed"


def test_ranks_past_32_bits():
    n = 100_000
    ends = np.array([[0, 1, 2], [n - 3, n - 2, n - 1]], np.int32)
    assert subsets.rank_subsets(ends, n).tolist() == [subsets.count_subsets(n, 2), subsets.count_subsets(n, 3) - 1]


def test_shared_members_cannot_be_changed():
    with pytest.raises(ValueError, match="read-only"):
        subsets.list_subsets(4, 2)[0, 0] = 1

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synergy_cli.core.members import deduplicate_sets, expand_subsets, find_sets, to_members
from synergy_cli.core.selection import MAX_SET_COUNT, Selection
from synergy_cli.core.set_values import EMPTY_SLOT, SetValues, sum_shared_contributions


def to_tuples(members):
    return [tuple(member for member in row if member >= 0) for row in members.tolist()]


@pytest.mark.parametrize(("feature_count", "order"), [(5, 3), (10_000, 5), (85, 85)])
def test_sets_are_identified_at_any_width_and_order(feature_count, order):
    rng = np.random.default_rng(0)
    base = np.sort(rng.permutation(feature_count)[:order])
    # Sets that differ in one member catch a key that loses bits.
    sets = [tuple(np.delete(base, rng.integers(order, size=rng.integers(3))).tolist()) for _ in range(500)]
    distinct, inverse = deduplicate_sets(to_members(sets))
    assert to_tuples(distinct) == sorted(set(sets), key=lambda members: (len(members), members))
    assert to_tuples(distinct[inverse]) == sets
    assert find_sets(distinct, distinct[1:]).tolist() == list(range(-1, len(distinct) - 1))


@given(st.none() | st.sets(st.integers(0, 6)).map(tuple), st.integers(1, 4), st.none() | st.integers(1, 30))
def test_a_selection_lists_and_counts_its_sets(involving, min_size, limit):
    sets = [members for size in range(min_size, 5) for members in combinations(range(7), size)]
    expected = [members for members in sets if involving is None or set(members) & set(involving)]
    selection = Selection(involving=involving, min_size=min_size)
    assert to_tuples(selection.list_sets(7, 4, limit)) == expected[:limit]
    assert selection.count_sets(7, 4) == len(expected)


def test_a_count_saturates():
    assert Selection(involving=(3,)).count_sets(10_000, 10_000) == MAX_SET_COUNT


def test_subsets_name_their_superset():
    members, superset_indices = expand_subsets(to_members([(4, 7), (2,)]))
    assert dict(zip(to_tuples(members), superset_indices, strict=True)) == {(2,): 1, (4,): 0, (7,): 0, (4, 7): 0}


def test_shared_contributions_add_up():
    values = np.array([[1.0, 2, 4], [8, 16, 32]])
    summed = sum_shared_contributions(to_members([(1, 2), (3,), (1, 2)]), values, values)
    assert (to_tuples(summed.members), summed.values.tolist()) == ([(3,), (1, 2)], [[2, 5], [16, 40]])


def test_selecting_keeps_the_sum_and_a_bound_of_the_omitted_sets():
    members = to_members([(0,), (0, 1), (1, 2), (), (0, 2)])[None]
    set_indices = np.where((members >= 0).any(axis=-1), np.arange(5), EMPTY_SLOT)
    values, errors = np.array([[9.0, 2, -4, 0, 1]]), np.array([[0, 0.5, 0, 0, 0]])
    computed = SetValues(values, errors, members=members[0], set_indices=set_indices)
    selected = computed.select_sets(Selection(top=1, min_size=2), 3, 2).sort_sets()
    assert (to_tuples(selected.members), selected.values.tolist()) == ([(1, 2)], [[-4]])
    assert (selected.omitted_sum.tolist(), selected.max_omitted.tolist()) == ([12], [2.5])

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synergy_cli import explain
from synergy_cli.core.selection import Selection
from tests.support import brute_force

RANDOM = np.random.default_rng(3)
WEIGHTS, ROWS, BACKGROUND = RANDOM.normal(0, 0.2, 60), RANDOM.normal(size=(2, 60)), RANDOM.normal(size=(3, 60))
ROWS[1, 7] = BACKGROUND[:, 7] = 0


def predict_scores(rows):
    return np.sin(rows @ WEIGHTS)


def compute_synergy(row, members):
    def evaluate_coalition(present):
        is_present = np.isin(np.arange(60), [members[index] for index in present])
        return predict_scores(np.where(is_present, row, BACKGROUND)).mean()

    return brute_force.compute_synergies(evaluate_coalition, len(members))[tuple(range(len(members)))]


@pytest.mark.parametrize(("method", "order"), [("synergy", 3), ("shapley-taylor", 4)])
def test_named_synergies_take_only_their_subsets(method, order):
    sets = [(4,), (1, 7), (1, 30, 59)]
    names = [[f"input[{index}]" for index in members] for members in sets]
    result = explain(predict_scores, ROWS, BACKGROUND, method=method, order=order, sets=names)
    for row, explanation in zip(ROWS, result, strict=True):
        assert explanation.values == pytest.approx([compute_synergy(row, members) for members in sets], abs=1e-12)
        assert (explanation.engine, explanation.model_calls) == ("exact", 3 * (2 + 10))
    assert result[1]["input[1]", "input[7]"] == 0
    assert result[0].residual is None if method == "synergy" else abs(result[0].residual) < 1e-12


def test_involving_cuts_the_work_only_where_all_sets_exceed_the_budget():
    keys = {"method": "synergy", "involving": "input[2]", "rows": 0}
    [cheap], [complete] = (explain(predict_scores, ROWS, "zeros", budget=budget, **keys) for budget in (200, 2000))
    assert (cheap.model_calls, cheap.residual) == (2 + 60 + 59, None)
    assert complete.residual is not None
    assert cheap.values == pytest.approx(complete.values, abs=1e-12)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(0, 2), min_size=1, max_size=6), st.integers(1, 4), st.integers(1, 3), st.booleans())
def test_sets_across_columns(columns, order, min_size, has_involving):
    n = len(columns)
    selection = Selection(involving=(0,) if has_involving else None, min_size=min_size, columns=tuple(columns))
    expected = [
        members
        for size in range(min_size, order + 1)
        for members in combinations(range(n), size)
        if len({columns[index] for index in members}) > 1 and (0 in members or not has_involving)
    ]
    assert [tuple(row[row >= 0]) for row in selection.list_sets(n, order)] == expected
    assert selection.count_sets(n, order) == len(expected)

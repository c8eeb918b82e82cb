"""`top`, `involving`, `min_size` and `sets`, with engines that hold every set and with one that holds only some."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synergy_cli import explain, read_result
from synergy_cli.core.members import list_members
from synergy_cli.core.set_values import join_set_values, sum_contributions
from synergy_cli.engines import planner
from synergy_cli.engines.exact import enumeration
from synergy_cli.engines.exact.engine import ExactEngine
from synergy_cli.engines.registry import ENGINES
from synergy_cli.methods.base import BinaryMethod
from synergy_cli.report import html_page
from tests.support import models
from tests.support.command import synergy
from tests.support.stored import index_by_set, run_as_json

NAMES = ["x1", "x2", "x3", "x4", "x5"]
TERMS = {(1, 0, 0, 0, 0): 2, (0, 1, 0, 0, 0): -3, (1, 0, 1, 0, 0): 5, (0, 1, 1, 1, 0): -7, (0, 0, 0, 1, 1): 11}
ROWS = np.array([[1, 2, 3, 4, 5], [0, 1, 2, 1, 0], [3, 0, 0, 2, 1], [0, 0, 0, 0, 0], [np.nan, 1, 1, 1, 1]])


class NonZeroEngine(ExactEngine):
    """Holds only the selected sets that are not zero, as two halves each and in reverse order."""

    name = "non-zero"
    max_omitted = 0.0

    def estimate(self, inputs, method_orders, targets):
        estimates = enumeration.compute_interactions(self.model.create_game(inputs, targets), method_orders)
        return [self._drop_zeros(inputs, e, item.order) for e, item in zip(estimates, method_orders, strict=True)]

    def _drop_zeros(self, inputs, estimate, order):
        members, blocks = list_members(inputs.feature_count, order)[::-1], []
        for values in estimate.values[..., ::-1]:
            targets, sets = (np.tile(indices, 2) for indices in np.nonzero(values))
            halves = values[targets, sets] / 2
            block = sum_contributions((1, len(values)), targets, members, sets, halves, 0 * halves)
            blocks.append(block.select_sets(self.get_selection(inputs), inputs.feature_count, order))
        joined = join_set_values(blocks)
        return replace(estimate, **vars(joined) | {"max_omitted": np.maximum(joined.max_omitted, self.max_omitted)})


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(ENGINES, "non-zero", (BinaryMethod, f"{__name__}:NonZeroEngine"))
        yield models.save_model(models.build_polynomial(TERMS), tmp_path_factory.mktemp("model") / "m.onnx")


def compute_synergy(row, names):
    powers = tuple(int(name in names) for name in NAMES)
    return TERMS.get(powers, 0) * np.prod(row**powers)


def list_subsets(names, order=5):
    return [subset for size in range(1, order + 1) for subset in combinations(names, size)]


name_lists = st.lists(st.sampled_from(NAMES), min_size=1, max_size=3, unique=True)


@pytest.mark.parametrize("engine", ["exact", "non-zero"])
@given(
    top=st.none() | st.integers(1, 7),
    involving=st.just([]) | name_lists,
    min_size=st.integers(1, 3),
    sets=st.just([]) | st.lists(name_lists, min_size=1, max_size=4),
    total=st.booleans(),
)
def test_the_keys_select_monomials(model, engine, top, involving, min_size, sets, total):
    matches = [
        names
        for names in list_subsets(NAMES, 3)
        if len(names) >= min_size and set(involving or NAMES) & set(names) and set(names) in map(set, sets or [names])
    ]
    if not matches:
        return
    keys = {"top": top, "involving": involving, "min_size": min_size, "sets": sets, "total": total}
    result = explain(model, ROWS, "zeros", method="synergy", order=3, engine=engine, jobs=1, **keys)
    assert result[4].status == "failed"
    for row, explanation in zip(ROWS[:4], result, strict=False):
        assert set(explanation.sets) <= set(matches)
        assert explanation.sets == sorted(set(explanation.sets), key=matches.index)
        assert explanation.values.tolist() == [compute_synergy(row, names) for names in explanation.sets]
        magnitudes = sorted((abs(compute_synergy(row, names)) for names in matches), reverse=True)
        assert sorted(abs(explanation.values), reverse=True) == magnitudes[:top]
        assert explanation.residual in (0, None)
        if total:
            totals = [sum(compute_synergy(row, subset) for subset in list_subsets(s)) for s in explanation.sets]
            assert explanation.totals.tolist() == totals


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl", "parquet"])
def test_a_large_selection_omits_zeros_and_says_so(model, tmp_path, monkeypatch, suffix):
    monkeypatch.setattr(planner, "MAX_ZERO_FILLED_SETS", 3)
    out = tmp_path / f"result.{suffix}"
    explain(model, ROWS, "zeros", method="synergy", order="all", engine="non-zero", involving="x3", out=out)
    result = read_result(out)
    assert [explanation.sets for explanation in result] == [
        [("x1", "x3"), ("x2", "x3", "x4")],
        [("x2", "x3", "x4")],
        [],
        [],
        [],
    ]
    assert result.run["details"] == {"omitted_sets": ["zero"]}
    assert (result[1]["x3", "x1"], result[0]["x3", "x1"]) == (0, 15)
    with pytest.raises(KeyError):
        result[0]["x1"]
    columns = [result.sets.index(names) for names in [("x1",), ("x3",), ("x1", "x3")]]
    np.testing.assert_array_equal(result.values[[0, 1, 4]][:, columns], [[np.nan, 0, 15], [np.nan, 0, 0], [np.nan] * 3])


def test_the_dry_run_counts_the_selected_values(model):
    report = synergy("run", model=model, inputs="1,2,3,4,5", baseline="zeros", min_size=2, dry_run=True, format="json")
    assert report.json["stages"][0]["most_values_per_row"] == 10


@pytest.mark.parametrize("method", ["integrated-hessian", "sum-of-powers"])
def test_a_gradient_method_is_selected_from(model, method):
    complete = explain(model, ROWS[:1], "zeros", method=method, total=True)[0]
    selected = explain(model, ROWS[:1], "zeros", method=method, total=True, sets=[["x4", "x5"], ["x2"]])[0]
    indices = [complete.sets.index(names) for names in selected.sets]
    assert (selected.sets, selected.residual) == ([("x2",), ("x4", "x5")], complete.residual)
    assert (selected.values.tolist(), selected.totals.tolist()) == (
        complete.values[indices].tolist(),
        complete.totals[indices].tolist(),
    )


def store_both(model, monkeypatch, **keys):
    """Write the same values to dense.parquet, and without their zeros to sparse.parquet."""
    keys |= {"method": "synergy", "order": 3, "engine": "non-zero"}
    explain(model, ROWS, "zeros", out="dense.parquet", **keys)
    monkeypatch.setattr(planner.Planner, "count_filled_sets", lambda *_: 0)
    explain(model, ROWS, "zeros", out="sparse.parquet", **keys)


@pytest.mark.parametrize("keys", [{}, {"min_size": 2}, {"sets": [["x1", "x3"], ["x5"]]}, {"involving": "x4"}])
def test_omitted_zeros_change_no_summary_or_diff(model, tmp_path, monkeypatch, keys):
    monkeypatch.chdir(tmp_path)
    store_both(model, monkeypatch, **keys)
    assert len(read_result("sparse.parquet").to_frame()) < len(read_result("dense.parquet").to_frame())
    dense, sparse = (run_as_json("summary", f"{name}.parquet")["summaries"][0] for name in ("dense", "sparse"))
    assert (sparse["shares"], sparse["shares"] is None) == (dense["shares"], bool(keys))
    for key in ("mean", "mean_abs", "spread"):
        assert index_by_set(sparse, key) == pytest.approx({k: v for k, v in index_by_set(dense, key).items() if v})
    for flags in ([], ["--by-row"]):
        diff = run_as_json("diff", "dense.parquet", "sparse.parquet", "--max-change", "0", *flags)
        assert {entry["verdict"] for entry in diff["comparisons"][0]["sets"]} == {"passed"}


@pytest.mark.parametrize(("max_omitted", "upper"), [(100.0, (15 + 3 * 100) / 4), (np.inf, None)])
def test_a_set_that_was_not_computed_is_never_read_as_zero(model, tmp_path, monkeypatch, max_omitted, upper):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(NonZeroEngine, "max_omitted", max_omitted)
    monkeypatch.setattr(html_page, "_load_vega_bundle", str)
    store_both(model, monkeypatch)
    result = read_result("sparse.parquet")
    assert np.isnan(result.values[1, result.sets.index(("x1", "x3"))])
    [summary] = run_as_json("summary", "sparse.parquet")["summaries"]
    assert (summary["shares"], index_by_set(summary, "mean")["x1 x3"]) == (None, None)
    assert index_by_set(summary, "mean_abs_range")["x1 x3"] == [15 / 4, upper]
    for flags in ([], ["--by-row"]):
        diff = synergy("diff", "dense.parquet", "sparse.parquet", *flags)
        assert (diff.code, "undecided" in diff.out) == (3, True)
    assert synergy("summary", "sparse.parquet").code == synergy("report", "sparse.parquet", out="r.html").code == 0


@pytest.mark.parametrize("keys", [{"min_size": 2}, {"sets": [["x1"]]}])
def test_results_of_different_selections_are_not_compared(model, tmp_path, monkeypatch, keys):
    monkeypatch.chdir(tmp_path)
    explain(model, ROWS, "zeros", out="old.csv")
    explain(model, ROWS, "zeros", out="new.csv", **keys)
    assert synergy("diff", "old.csv", "new.csv").assert_usage_error(f"`{next(iter(keys))}`")


def test_a_method_without_selected_sets_is_summarized(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(html_page, "_load_vega_bundle", str)
    explain(model, ROWS[:3], "zeros", method=["shapley", "k-sii"], min_size=2, out="r.jsonl")
    assert [len(summary["sets"]) for summary in run_as_json("summary", "r.jsonl")["summaries"]] == [0, 10]
    for command in (["summary"], ["diff", "r.jsonl"], ["diff", "--by-row", "r.jsonl"], ["report", "-o", "r.html"]):
        assert synergy(*command, "r.jsonl").code == 0


def run_checks(model, check, **flags):
    flags = {"method": "synergy", "order": 3, "engine": "non-zero", "format": "json", **flags}
    return synergy("run", model=model, inputs=ROWS[:3].tolist(), baseline="zeros", checks=[check], **flags)


@pytest.mark.parametrize("flags", [{}, {"top": 1}, {"involving": "x5"}, {"sets": "x2"}, {"min_size": 3}])
@pytest.mark.parametrize(
    ("check", "expected"),
    [
        ({"features": ["x3", "x1"], "max_abs": 14}, 15),
        ({"involving": "x1", "max_abs": 14}, 15),
        ({"size": 1, "max_abs": 5}, 6),
        ({"involving": "x1", "max_share": 0.01}, 15 / 411),
    ],
)
def test_a_check_reads_sets_that_the_selection_omits(model, check, expected, flags):
    [verdict] = run_checks(model, check, **flags).json["checks"]
    assert (verdict["status"], verdict["value"]) == ("failed", pytest.approx(expected))


@pytest.mark.parametrize(
    ("max_omitted", "status"), [(0, "passed"), (1, "passed"), (3, "undecided"), (np.inf, "undecided")]
)
def test_a_check_uses_the_bound_on_omitted_sets(model, monkeypatch, max_omitted, status):
    monkeypatch.setattr(NonZeroEngine, "max_omitted", max_omitted)
    [verdict] = run_checks(model, {"features": ["x1", "x2"], "max_abs": 2}).json["checks"]
    assert verdict["status"] == status


@pytest.mark.parametrize("flags", [["--sets", "[[x3, x1], [x2]]"], ["--sets", "x3,x1", "--sets", "x2"]])
def test_sets_as_flags(model, flags):
    table = synergy("run", *flags, model=model, inputs="1,2,3,0,0", baseline="zeros").table
    assert table["value"].to_list() == [0, -6, 15]


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ({"sets": "x1,x9"}, "Unknown feature 'x9'"),
        ({"sets": "x1,x1"}, "each once"),
        ({"sets": "x1,x2,x3"}, "raise `order`"),
        ({"sets": "x1,x2", "involving": "x3"}, "None of `sets`"),
        ({"min_size": 3}, "raise `order`"),
        ({"min_size": 2, "method": "shapley"}, "such as shapley-taylor"),
    ],
)
def test_a_selection_that_cannot_be_met_is_refused(model, flags, phrase):
    assert synergy("run", model=model, inputs="1,2,3,0,0", baseline="zeros", **flags).assert_usage_error(phrase)

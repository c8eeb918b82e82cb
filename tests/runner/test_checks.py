from xml.etree import ElementTree

import numpy as np
import pytest

from synergy_cli import explain
from tests.support import models
from tests.support.command import QUADRATIC, synergy

# On the quadratic, x1 × x3 is x1·x3: here 1, 2, …, 20. x1 is 2·x1, and x2 is null.
ROWS = [[x, 0, 1] for x in range(1, 21)]


def run_checks(*checks, inputs=ROWS, model=QUADRATIC, **flags):
    return synergy("run", model=model, inputs=inputs, baseline="zeros", checks=list(checks), **flags)


@pytest.mark.parametrize(
    ("selection", "measure"),
    [
        ({"features": ["x3", "x1"]}, 20),
        ({"features": ["x1", "x3"], "over": "mean"}, 10.5),
        ({"features": ["x1", "x3"], "over": "p95"}, 19.05),
        ({"involving": "x1"}, 20),
        ({"involving": "x1", "size": 1}, 40),
        ({"size": 2}, 20),
        ({}, 40),
    ],
)
def test_a_check_fails_once_its_limit_is_below_the_measure(selection, measure):
    assert run_checks(selection | {"max_abs": measure + 0.01}, top=1).code == 0
    assert run_checks(selection | {"max_abs": measure - 0.01}, top=1).code == 1


def test_a_share_is_of_the_rows_summed_absolute_values():
    assert run_checks({"size": 2, "max_share": 0.34}).code == 0
    assert run_checks({"size": 2, "max_share": 0.33}).code == 1


def test_statistics_are_merged_across_chunks():
    rows = np.random.default_rng(0).uniform(1, 2, (70_000, 3))
    checks = [{"features": ["x1", "x3"], "max_abs": 9, "over": over} for over in ("max", "mean", "p95")]
    pairs = rows[:, 0] * rows[:, 2]
    actual = [verdict["value"] for verdict in explain(QUADRATIC, rows, "zeros", checks=checks).checks]
    assert actual == pytest.approx([pairs.max(), pairs.mean(), np.percentile(pairs, 95)])


def test_a_failure_names_rows_and_sets_everywhere(tmp_path):
    checks = {"name": "<b>|x", "involving": "x3", "max_abs": 18.5}, {"size": 1, "max_abs": 99}
    completed = run_checks(*checks, junit=tmp_path / "r.xml", markdown=tmp_path / "r.md", format="json")
    assert (
        "row 19 of the inline inputs: x1 × x3 = 20" in completed.err
        and "row 18" in completed.err
        and "row 17" not in completed.err
    )
    assert [verdict["status"] for verdict in completed.json["checks"]] == ["failed", "passed"]
    suite = ElementTree.parse(tmp_path / "r.xml").find("testsuite")
    assert (suite.get("tests"), suite.get("failures"), suite[0].get("name")) == ("2", "1", "<b>|x")
    assert r"| failed | \<b\>\|x |" in (tmp_path / "r.md").read_text()


def test_no_check_passes_vacuously():
    assert run_checks({"involving": "x4", "max_abs": 1}).assert_usage_error("Unknown feature 'x4'")
    assert run_checks({"involving": "x2", "max_abs": 1}, fixed="x2").assert_usage_error("is fixed")
    assert run_checks({"size": 3, "max_abs": 1}).assert_usage_error("sets of 3")
    inactive = run_checks({"involving": "x2", "max_abs": 1})
    assert inactive.code == 2 and "tests nothing" in inactive.err
    assert run_checks({"features": ["x1", "x3"], "max_abs": 1}, inputs=[[1, 0, 0], [0, 0, 1]]).code == 2
    assert (
        run_checks({"features": ["x1", "x3"], "max_abs": 1}, inputs=[[1, 0, 0], [0, 0, 1]], method="banzhaf").code == 2
    )
    assert run_checks({"size": 2, "max_abs": 99}, inputs=[[1, 1, 1], [1, "bad", 1]]).code == 3


@pytest.fixture
def cubic(tmp_path):
    """x1 is only in a synergy of three, and x4 is additive."""
    terms = {(1, 1, 1, 0): 50.0, (0, 1, 1, 0): 0.5, (0, 0, 0, 1): 0.5}
    return {"model": models.save_model(models.build_polynomial(terms), tmp_path / "m.onnx"), "inputs": [[1, 1, 1, 1]]}


def test_dropped_synergies_count_against_a_check(cubic):
    flags = cubic | {"method": "synergy"}
    completed = run_checks({"involving": "x1", "max_abs": 49}, **flags)
    assert completed.code == 1 and "synergies above order 2 with x1 = 50" in completed.err
    assert run_checks({"involving": "x2", "max_abs": 50.1}, **flags).code == 0
    assert run_checks({"involving": "x4", "max_abs": 1e-6}, **flags).code == 0
    assert run_checks({"involving": "x1", "size": 2, "max_abs": 1e-6}, **flags).code == 0
    assert run_checks({"involving": "x1", "max_share": 0.9}, **flags).code == 1
    assert run_checks({"max_abs": 49}, **flags).code == 1


@pytest.mark.parametrize("method", ["shapley", "synergy", "integrated-gradients", "banzhaf,shapley-taylor"])
def test_any_order_is_independent_of_the_method(cubic, method):
    checks = [{"involving": name, "any_order": True, "max_abs": 1} for name in ("x2", "x4")]
    verdicts = explain(**cubic, baseline="zeros", method=method, order=1, checks=checks).checks
    assert [verdict["status"] for verdict in verdicts] == ["failed", "passed"]
    assert [verdict["value"] for verdict in verdicts] == pytest.approx([50.5, 0])


@pytest.mark.parametrize("target", ["predicted", "all"])
def test_any_order_equals_the_sum_of_the_synergies(tmp_path, target):
    network = models.build_network(models.draw_layers([4, 8, 3]), link="Softmax", names="abcd")
    rows, background = np.random.default_rng(0).normal(size=(2, 9, 4))
    rows[3, 0] = np.nan
    keys = {"model": models.save_model(network, tmp_path / "m.onnx"), "inputs": rows, "baseline": background}
    synergies = explain(**keys, target=target, method="synergy", order="all")
    sums = synergies.values[:, ["b" in names and len(names) > 1 for names in synergies.sets]].sum(axis=1)
    checks = [{"involving": "b", "any_order": True, "max_abs": 9, "over": "mean"}]
    verdicts = explain(**keys, target=target, checks=checks).checks
    expected = np.nanmean(abs(sums).reshape(9, -1), axis=0)
    assert [verdict["value"] for verdict in verdicts] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(
    "keys",
    [
        {"max_abs": 1},
        {"features": ["x1", "x3"], "max_abs": 1},
        {"involving": "x1", "size": 2, "max_abs": 1},
        {"involving": "x1", "max_share": 0.5},
    ],
)
def test_any_order_takes_only_involving_and_max_abs(keys):
    assert run_checks(keys | {"any_order": True}).assert_usage_error("`any_order` needs")


def test_a_measure_that_is_not_finite_is_undecided():
    def predict(x):
        return np.where((x == [0, 1, 1]).all(axis=1), np.nan, x.sum(axis=1))

    checks = [{"involving": "input[0]", "any_order": True, "max_abs": 1}]
    result = explain(predict, [[1, 1, 1]], "zeros", method="synergy", order=1, checks=checks)
    assert (result[0].status, result.checks[0]["status"]) == ("ok", "undecided")


@pytest.mark.parametrize("keys", [{"size": 2}, {"involving": "x1"}, {"involving": "x1", "any_order": True}])
def test_rows_that_differ_in_one_feature_test_no_interaction(keys):
    completed = run_checks(keys | {"max_abs": 1}, inputs=[[9, 0, 0], [0, 0, 9]])
    assert completed.code == 2 and "tests nothing" in completed.err


def test_a_set_must_differ_from_one_baseline_row_at_once():
    checks = [{"features": ["x1", "x3"], "max_abs": 1}]
    [verdict] = explain(QUADRATIC, [[1, 0, 1]], [[0, 0, 1], [1, 0, 0]], checks=checks).checks
    assert verdict["status"] == "error"


def test_a_limit_within_the_errors_is_undecided(tmp_path):
    linear = models.save_model(
        models.build_network([(np.float32([[1], [2], [3]]), np.float32([250]))]), tmp_path / "m.onnx"
    )
    completed = run_checks({"size": 2, "max_abs": 1e-7}, model=linear)
    assert completed.code == 3 and "undecided" in completed.err
    assert run_checks({"size": 2, "max_abs": 1e-2}, model=linear).code == 0

from dataclasses import replace
from fractions import Fraction

import numpy as np
import pytest

from synergy_cli.audit import model_rows
from synergy_cli.engines.exact.engine import ExactEngine
from synergy_cli.engines.sampled.engine import SampledEngine
from synergy_cli.engines.tree.engine import TreeEngine
from synergy_cli.methods.base import Axiom
from synergy_cli.methods.registry import METHODS
from tests.support import models
from tests.support.command import QUADRATIC, ROOT, synergy

BIKE = ROOT / "configs/bike.yaml"


def run_audit(*positional, code=0, **flags):
    result = synergy("audit", *positional, format="json", **flags)
    assert result.code == code, result.err + result.out
    assert result.json["passed"] == (code == 0)
    return result.json


def find_tests(status, report, scope):
    return {
        (item["method"], item["test"]) for item in report["findings"] if (item["status"], item["on"]) == (status, scope)
    }


def find_failed_tests(report, scope):
    return {test for _, test in find_tests("fails", report, scope)}


@pytest.fixture
def network(tmp_path):
    def create_flags(feature_count=5, activation="Tanh", row_count=2):
        model = models.save_model(
            models.build_network(models.draw_layers([feature_count, 8, 1]), activation), tmp_path / "model.onnx"
        )
        np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(row_count, feature_count)))
        return {"model": model, "inputs": tmp_path / "rows.npy", "baseline": "zeros"}

    return create_flags


def test_probes_reproduce_the_axiom_table():
    report = run_audit()
    lacking = {(name, axiom) for name, method in METHODS.items() for axiom in set(Axiom) - method.axioms}
    assert find_tests("lacks", report, "probes") == lacking
    assert {name for name, _ in find_tests("skipped", report, "probes")} == {"shapley", "integrated-gradients"}
    assert len(find_tests("holds", report, "probes")) == 14 * 7 + 4 - len(lacking) - 4
    for item in report["findings"]:
        if item["status"] != "skipped":
            assert item["allowed"] < 1e-4
            assert (item["residual"] > item["allowed"]) == (item["status"] == "lacks")


def test_the_table_has_residuals_and_counterexamples():
    result = synergy("audit", method="integrated-hessian", order=2)
    assert result.code == 0
    assert "x1²·x2, order 2: x1 gets 0.444444, not 0" in result.out
    assert "residual" in result.out and "No promised axiom fails" in result.out


@pytest.mark.parametrize(
    ("share", "expected_failures"),
    [
        (lambda s, t, k: Fraction(1, s) if t == k < s else Fraction(s == t), {"completeness"}),
        (METHODS["faith-shap"].share, {"interaction distribution"}),
        (METHODS["recursive-shapley"].share, {"baseline test", "interaction distribution"}),
    ],
)
def test_a_wrong_share_rule_fails(monkeypatch, network, share, expected_failures):
    monkeypatch.setitem(METHODS, "shapley-taylor", replace(METHODS["shapley-taylor"], share=share))
    assert find_failed_tests(run_audit(method="shapley-taylor", code=1), "probes") == expected_failures
    assert find_failed_tests(run_audit(**network(), code=1), "model") == expected_failures
    assert "FAILS" in synergy("audit", method="shapley-taylor").out


def test_a_wrong_share_rule_of_a_gradient_method_fails(monkeypatch):
    wrong = replace(METHODS["sum-of-powers"], share=METHODS["augmented-integrated-hessian"].share)
    monkeypatch.setitem(METHODS, "sum-of-powers", wrong)
    assert "share rule" in find_failed_tests(run_audit(method="sum-of-powers", order=2, code=1), "probes")


def inject_fault(monkeypatch, engine_class, transform):
    original = engine_class.estimate

    def estimate(*arguments):
        return [replace(result, values=transform(result.values.copy())) for result in original(*arguments)]

    monkeypatch.setattr(engine_class, "estimate", estimate)


def inflate_last_value(values):
    values[..., -1] += 0.01 * abs(values).max()
    return values


@pytest.mark.parametrize(
    ("transform", "expected_failures"),
    [
        (inflate_last_value, {"null feature", "symmetry", "completeness"}),
        (lambda values: values + 0.01 * abs(values), {"linearity"}),
    ],
)
def test_a_faulty_engine_fails(monkeypatch, transform, expected_failures):
    inject_fault(monkeypatch, ExactEngine, transform)
    assert find_failed_tests(run_audit(method="shapley-taylor", code=1), "probes") >= expected_failures


def test_tree_engine_fault_is_detected_on_the_model(monkeypatch):
    clean_report = run_audit(BIKE)
    assert len(find_tests("holds", clean_report, "model")) == 6
    assert {engine for item in clean_report["findings"] if item["on"] == "model" for engine in item["engines"]} == {
        "tree"
    }
    inject_fault(monkeypatch, TreeEngine, lambda values: 1.001 * values)
    report = run_audit(BIKE, count=1, code=1)
    assert not find_failed_tests(report, "probes")
    assert find_failed_tests(report, "model") == {
        "completeness",
        "linearity",
        "baseline test",
        "interaction distribution",
    }


def test_sampled_engine_fails_only_if_the_violation_recurs(monkeypatch, network):
    flags = network(12, "Relu", row_count=1) | {"engine": "sampled", "budget": 200, "method": "shapley"}
    outlier_factors = iter([100])
    inject_fault(monkeypatch, SampledEngine, lambda values: values * next(outlier_factors, 1))
    assert len(find_tests("holds", run_audit(**flags), "model")) == 4
    inject_fault(monkeypatch, SampledEngine, lambda values: values + abs(values).max())
    assert "null feature" in find_failed_tests(run_audit(**flags, code=1), "model")


def test_a_wide_linear_model_is_audited_exactly(network):
    report = run_audit(**network(40, "Identity", row_count=1))
    assert len(find_tests("holds", report, "model")) == 6
    assert {engine for item in report["findings"] for engine in item["engines"]} == {"exact"}


def test_gradient_methods_on_a_smoothed_model(network):
    report = run_audit(**network(4, "Relu", row_count=1), method="integrated-hessian", smooth=3)
    assert len(find_tests("holds", report, "model")) == 4
    assert len(find_tests("lacks", report, "model")) == 2
    assert find_tests("skipped", report, "model") == {("integrated-hessian", "Taylor approximation")}


def test_a_background_with_fixed_columns_and_every_class():
    wine = ROOT / "sample_models/wine/inputs.csv"
    flags = {"baseline": wine, "fixed": "*o*", "target": "all", "method": "shapley,k-sii", "count": 1}
    assert len(find_tests("holds", run_audit(ROOT / "configs/wine.yaml", **flags), "model")) == 9


def test_an_unsupported_method_is_skipped_with_its_reason():
    [skipped] = [
        item
        for item in run_audit(BIKE, method="banzhaf,integrated-gradients", count=1)["findings"]
        if (item["on"], item["status"]) == ("model", "skipped")
    ]
    assert "trees" in skipped["detail"]
    assert synergy("audit", BIKE, method="integrated-gradients").assert_usage_error("No row could be audited", "trees")


def test_the_cost_is_bounded_and_reported_in_the_notes(monkeypatch, network):
    flags = network(10, row_count=7)
    assert "row 4." in run_audit(**flags)["notes"][0]
    assert "row 0, as more" in run_audit(**flags, engine="sampled", budget=100, method="shapley")["notes"][0]
    monkeypatch.setattr(model_rows, "DEFAULT_FLOP_BUDGET", 1.0)
    narrowed, audited = run_audit(**flags)["notes"]
    assert "8 strongest features" in narrowed
    assert "row 0, as more would cost too much" in audited
    assert run_audit(**flags, count=6)["notes"][0].endswith("row 5.")


@pytest.mark.parametrize("order", ["1", "all"])
def test_the_lowest_and_highest_order(order):
    report = run_audit(model=QUADRATIC, inputs=[[0, 0, 0], [1, 2, 3]], baseline="zeros", method="synergy", order=order)
    assert (("synergy", "completeness") in find_tests("holds", report, "model")) == (order == "all")
    assert "on row 1." in report["notes"][-1]


def test_usage_errors():
    assert synergy("audit", model=QUADRATIC, inputs=[[0, 0, 0]], baseline="zeros").assert_usage_error(
        "nothing to audit"
    )
    assert synergy("audit", model=QUADRATIC).assert_usage_error("given")
    assert synergy("audit", engine="tree").assert_usage_error("no trees")
    assert synergy("audit", method="shap").assert_usage_error("Unknown method")

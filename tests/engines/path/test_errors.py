"""Errors and statuses on steep paths, at tight tolerances, and where more calls don't help."""

import re

import numpy as np
import pytest

from synergy_cli import explain
from tests.support import gradients, models
from tests.support.coverage import assert_coverage
from tests.support.models import make_tensor_info, node

IG, IH = "integrated-gradients", "integrated-hessian"
both_derivatives = pytest.mark.parametrize("derivatives", ["auto", "finite-difference"])


def save_graph(directory, nodes, feature_count, constants):
    inputs, outputs = [make_tensor_info("x", [None, feature_count])], [make_tensor_info("y", [None, 1])]
    constants = {name: np.array(value, "f4") for name, value in constants.items()}
    return models.save_model(models.build_model(nodes, inputs, outputs, constants), directory / "m.onnx")


STEPS = {
    "sigmoid": [node("Sigmoid", ["z"], ["s"])],
    "erf": [node("Erf", ["z"], ["e"]), node("Mul", ["e", "half"], ["s"])],
    "clip": [node("Clip", ["z", "zero", "one"], ["s"])],
    "softplus": [
        node("Sub", ["z", "one"], ["shifted"]),
        node("Softplus", ["z"], ["a"]),
        node("Softplus", ["shifted"], ["b"]),
        node("Sub", ["a", "b"], ["s"]),
    ],
    "second-layer": [
        node("Div", ["z", "thousand"], ["scaled"]),
        node("Tanh", ["scaled"], ["hidden"]),
        node("Mul", ["hidden", "thousand"], ["steep"]),
        node("Sigmoid", ["steep"], ["s"]),
    ],
    "rational": [
        node("Mul", ["z", "z"], ["square"]),
        node("Add", ["square", "one"], ["sum"]),
        node("Sqrt", ["sum"], ["root"]),
        node("Div", ["z", "root"], ["ratio"]),
        node("Mul", ["ratio", "half"], ["s"]),
    ],
}
"""Each rises by 1 around z = 0."""


def save_steps(directory, step, thresholds):
    nodes = [node("Sub", ["x", "thresholds"], ["z"]), *STEPS[step], node("MatMul", ["s", "signs"], ["y"])]
    constants = {
        "thresholds": thresholds,
        "signs": [[1], [-1]],
        "zero": 0,
        "half": 0.5,
        "one": 1,
        "thousand": 1e3,
    }
    return save_graph(directory, nodes, 2, constants)


@both_derivatives
@pytest.mark.parametrize("thresholds", [(300, 500), (310, 310)])
@pytest.mark.parametrize("step", STEPS)
def test_canceling_steps_are_detected(tmp_path, step, thresholds, derivatives):
    model = save_steps(tmp_path, step, thresholds)
    result = explain(model, np.full((1, 2), 1000), "zeros", method=IG, derivatives=derivatives)
    assert result.errors.max() < 3e-3
    np.testing.assert_allclose(result.values[0], [1, -1], atol=2e-3)


def test_coinciding_ramps_are_detected_without_activation_masks(tmp_path):
    first, bias = np.zeros((2, 5000), "f4"), np.full(5000, -1, "f4")
    first[:, :4], bias[:4] = [[1, 1, 0, 0], [0, 0, 1, 1]], [-310, -311, -310, -311]
    second = np.resize(np.array([1, -1, -1, 1], "f4"), (5000, 1))
    model = models.save_model(
        models.build_network([(first, bias), (second, np.zeros(1, "f4"))], "Relu"), tmp_path / "m.onnx"
    )
    result = explain(model, np.full((1, 2), 1000), "zeros", method=IG)
    np.testing.assert_allclose(result.values[0], [1, -1], atol=2e-3)


@pytest.mark.parametrize("method", [IG, IH])
def test_coinciding_steps_of_a_function_are_detected(method):
    def predict(x):
        return np.tanh(x[:, 0] - 310) - np.tanh(x[:, 2] - 310) + x[:, 1] / 1000

    result = explain(predict, np.full((1, 3), 1000.0), "zeros", method=method)
    np.testing.assert_allclose(result.values[0], [2, 1, -2, 0, 0, 0][: result.values.shape[1]], atol=1e-3)


def test_narrow_peak_near_the_path_is_detected(tmp_path):
    nodes = [
        node("Sub", ["x", "center"], ["offsets"]),
        node("Mul", ["offsets", "offsets"], ["squares"]),
        node("MatMul", ["squares", "signs"], ["z"]),
        node("Exp", ["z"], ["y"]),
    ]
    model = save_graph(tmp_path, nodes, 2, {"center": [300, 301], "signs": [[-1], [-1]]})
    result = explain(model, np.full((1, 2), 1000), "zeros", method=IG, scale="output")
    # ∫ −2(s − 300) · exp(−2(s − 300.5)² − ½) ds
    np.testing.assert_allclose(result.values[0], np.sqrt(np.pi / 2 / np.e) * np.array([-1, 1]), atol=1e-3)


@pytest.mark.parametrize("budget", [14, 60])
def test_steps_that_the_budget_cannot_resolve_are_not_ok(tmp_path, budget):
    model = save_steps(tmp_path, "sigmoid", (310, 310))
    [explanation] = explain(model, np.full((1, 2), 1000), "zeros", method=IG, budget=budget)
    assert explanation.status == "unconverged"
    assert explanation.model_calls <= budget
    assert "Raise `budget`" in explanation.message


@both_derivatives
@pytest.mark.parametrize("family", gradients.STEEP_FAMILIES)
@pytest.mark.parametrize(("method", "order", "feature_count"), [(IG, 1, 6), (IH, 2, 4)])
def test_errors_cover_true_values_on_steep_networks(tmp_path, method, order, feature_count, family, derivatives):
    layers, activation, rows, baseline = gradients.make_steep_family(family, feature_count, 4)
    model = models.save_model(models.build_network(layers, activation), tmp_path / "m.onnx")
    result = explain(model, rows, baseline[None], method=method, order=order, derivatives=derivatives)
    expected = gradients.integrate_network(layers, activation, rows, baseline, order)
    deviations = abs(result.values - expected)
    assert deviations.max() < 2e-3 * abs(expected).max()
    assert_coverage(deviations <= result.errors)


@both_derivatives
@pytest.mark.parametrize("slope", [3, 30, 3000])
def test_a_tighter_tolerance_or_a_larger_budget_is_never_worse(tmp_path, slope, derivatives):
    layers = [(np.full((2, 1), slope, "f4"), np.full(1, -0.7 * slope, "f4"))]
    model = models.save_model(models.build_network(layers, link="Tanh"), tmp_path / "m.onnx")
    expected = np.array([0.25, 0.75]) * (np.tanh(3.3 * slope) + np.tanh(0.7 * slope))
    tolerances = [{"tolerance": tolerance} for tolerance in (1e-2, 1e-4, 1e-5, 1e-7, 1e-12)]
    budgets = [{"budget": budget, "tolerance": 1e-12} for budget in (300, 3000, 30_000, 300_000)]
    for option_sequence in (tolerances, budgets):
        error_bound = np.inf
        for options in option_sequence:
            result = explain(model, np.array([[1, 3]]), "zeros", method=IG, derivatives=derivatives, **options)
            assert abs(result.values - expected).max() <= error_bound
            assert result.errors.max() <= 1.5 * error_bound
            error_bound = result.errors.max()


@pytest.mark.parametrize("method", [IG, IH, "augmented-integrated-hessian"])
def test_refinement_stops_when_calls_do_not_help(method):
    """The output has a deterministic ripple at every scale of the stencils, as an iterative solver's has."""

    def predict(x):
        return np.sin(x).prod(axis=1) + x.sum(axis=1) + 1e-4 * np.sin(1e9 * (x**2).sum(axis=1))

    [explanation] = explain(predict, np.ones((1, 4)), "zeros", method=method, tolerance=1e-9)
    assert explanation.status == "unconverged"
    assert explanation.model_calls < 100_000
    assert "won't help" in explanation.message
    assert "float64" not in explanation.message
    if method == IG:
        suggested_tolerance = float(re.search(r"`tolerance` to ([^,]+),", explanation.message)[1])
        assert (
            explain(predict, np.ones((1, 4)), "zeros", method=method, tolerance=suggested_tolerance)[0].status == "ok"
        )


def test_large_main_effects_do_not_hide_inaccurate_pairs():
    def predict(x):
        return 1e4 * x.sum(axis=1) + np.sin(9 * x[:, 0] * x[:, 1])

    options = {"method": IH, "tolerance": 1e-3}
    result = explain(predict, np.ones((1, 2)), "zeros", **options)
    assert result[0].status == "ok"
    assert result.errors[0, 2] <= 1e-3 * abs(result.values[0, 2])
    assert result.values[0, 2] == pytest.approx(np.sin(9) / 2, rel=1e-3)
    limited = explain(predict, np.ones((1, 2)), "zeros", budget=800, **options)
    assert limited.errors.max() < 1e-3 * abs(limited.values).max()
    assert limited[0].status == "unconverged"

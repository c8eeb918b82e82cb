"""The gradient methods against exact fractions, Cauchy's formula, and ReLU networks solved analytically."""

import numpy as np
import polars as pl
import pytest

from synergy_cli import explain
from synergy_cli.core import subsets
from synergy_cli.methods.registry import METHODS
from tests.support import gradients, models
from tests.support.coverage import assert_coverage

IG, IH, AUGMENTED, POWERS = (
    "integrated-gradients",
    "integrated-hessian",
    "augmented-integrated-hessian",
    "sum-of-powers",
)
METHOD_ORDERS = [(IG, 1), *((method, order) for method in (IH, AUGMENTED, POWERS) for order in (2, 3))]
POLYNOMIAL = {(1, 0, 0, 0): 2, (0, 2, 0, 0): -3, (1, 0, 3, 0): 1, (2, 1, 1, 0): 5, (1, 3, 2, 1): -7}
both_derivatives = pytest.mark.parametrize("derivatives", ["auto", "finite-difference"])


def sample_points(count, width, seed=1):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)


def assert_accurate(result, expected, rtol):
    absolute_errors, expected = abs(result.values - expected), np.atleast_2d(expected)
    assert {explanation.status for explanation in result} == {"ok"}
    assert (absolute_errors.max(axis=1) <= rtol * abs(expected).max(axis=1)).all()
    is_covered = absolute_errors <= result.errors + 1e-9 * abs(expected).max()
    if is_covered.size < 4:  # too few for a threshold
        assert is_covered.all()
    else:
        assert_coverage(is_covered)
    return absolute_errors


@both_derivatives
@pytest.mark.parametrize(("method", "order"), METHOD_ORDERS)
def test_polynomial(tmp_path, method, order, derivatives):
    model = models.save_model(models.build_polynomial(POLYNOMIAL), tmp_path / "m.onnx")
    result = explain(model, np.ones((1, 4)), "zeros", method=method, order=order, derivatives=derivatives)
    assert_accurate(result, gradients.attribute_polynomial(POLYNOMIAL, method, order), 1e-5)
    assert result[0].details["derivatives"].startswith("graph" if derivatives == "auto" else derivatives)


@pytest.mark.parametrize(("method", "order"), METHOD_ORDERS)
def test_python_function(method, order):
    def predict(x):
        return sum(coefficient * (x**powers).prod(axis=1) for powers, coefficient in POLYNOMIAL.items())

    result = explain(predict, np.ones((1, 4)), "zeros", method=method, order=order)
    assert_accurate(result, gradients.attribute_polynomial(POLYNOMIAL, method, order), 1e-5)


@pytest.mark.parametrize(("method", "order"), METHOD_ORDERS)
def test_multilinear_functions_match_the_binary_counterpart(tmp_path, method, order):
    rng = np.random.default_rng(order)
    terms = {tuple(rng.integers(0, 2, 5).tolist()): rng.normal() for _ in range(12)}
    model = models.save_model(models.build_polynomial(terms), tmp_path / "m.onnx")
    rows, baselines = sample_points(2, 5), sample_points(3, 5, seed=2)
    rows[0, 1] = baselines[0, 1]
    result = explain(model, rows, baselines, method=[method, METHODS[method].binary_counterpart.name], order=order)
    np.testing.assert_allclose(result.values[::2], result.values[1::2], atol=1e-7)


@both_derivatives
@pytest.mark.parametrize(("method", "order"), METHOD_ORDERS)
@pytest.mark.parametrize("activation", ["Tanh", "Softplus"])
def test_smooth_network(tmp_path, activation, method, order, derivatives):
    layers = models.draw_layers([4, 16, 8, 1], seed=5)
    model = models.save_model(models.build_network(layers, activation), tmp_path / "m.onnx")
    rows, baseline = 1.5 * sample_points(3, 4), sample_points(1, 4, seed=2)
    predict = gradients.build_network_function(layers, activation)
    expected = np.array([gradients.attribute_smooth_function(predict, row, baseline[0], method, order) for row in rows])
    result = explain(model, rows, baseline, method=method, order=order, derivatives=derivatives)
    rtol = (1e-3 if order == 3 else 1e-4) * (1 if derivatives == "auto" else 10)
    absolute_errors = assert_accurate(result, expected, rtol)
    for size_slice in (subsets.get_size_slice(4, size) for size in range(1, order + 1) if derivatives == "auto"):
        assert (
            absolute_errors[:, size_slice].max(axis=1) <= 20 * rtol * abs(expected[:, size_slice]).max(axis=1)
        ).all()


@both_derivatives
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("link", [None, "Sigmoid"])
def test_relu_network(tmp_path, link, order, derivatives):
    layers = models.draw_layers([5, 24, 12, 1], seed=7)
    model = models.save_model(models.build_network(layers, "Relu", link), tmp_path / "m.onnx")
    rows, baseline = sample_points(8, 5), sample_points(1, 5, seed=2)
    expected = np.array([gradients.integrate_relu_network(layers, row, baseline[0], order, bool(link)) for row in rows])
    result = explain(model, rows, baseline, method=IH, order=order, derivatives=derivatives, scale="output")
    absolute_errors = assert_accurate(result, expected, 1e-3 if order == 1 else 1e-2)
    above_rounding = absolute_errors > 2e-7 * abs(expected).max(axis=1, keepdims=True)
    assert np.median(result.errors[above_rounding] / absolute_errors[above_rounding]) < 30


@both_derivatives
@pytest.mark.parametrize("method", [IH, AUGMENTED, POWERS])
def test_additive_relu_network_with_coinciding_kinks(tmp_path, method, derivatives):
    layers = [
        (np.eye(3, dtype="f4"), np.full(3, -0.5, "f4")),
        (np.array([[1], [2], [-1]], "f4"), np.zeros(1, "f4")),
    ]
    model = models.save_model(models.build_network(layers, "Relu"), tmp_path / "m.onnx")
    result = explain(model, np.ones((1, 3)), "zeros", method=method, derivatives=derivatives)
    np.testing.assert_allclose(result.values[0], [0.5, 1, -0.5, 0, 0, 0], atol=2e-5)


@pytest.mark.parametrize("order", [1, 2])
def test_function_defined_only_between_baseline_and_row(order):
    def predict(x):
        assert ((x >= 0) & (x <= 1)).all() or len(x) < 64  # the model's noise is measured beside the baseline
        return abs(x[:, 0]) ** 1.5 * x[:, 1]

    result = explain(predict, np.ones((1, 2)), "zeros", method=IH, order=order)
    singles = np.array([0.6, 0.4]) ** order
    assert_accurate(result, [*singles, 1 - singles.sum()][: 2 if order == 1 else 3], 1e-3)


def test_errors_cover_and_are_tight_at_a_loose_tolerance(tmp_path):
    layers = models.draw_layers([6, 32, 32, 1], seed=3)
    model = models.save_model(models.build_network(layers, "Tanh"), tmp_path / "m.onnx")
    rows = 2.5 * sample_points(40, 6)
    expected = np.array(
        [
            gradients.attribute_smooth_function(
                gradients.build_network_function(layers, "Tanh"), row, np.zeros(6), IG, 1, 128
            )
            for row in rows
        ]
    )
    result = explain(model, rows, "zeros", method=IG, tolerance=0.01)
    absolute_errors = assert_accurate(result, expected, 0.02)
    above_rounding = absolute_errors > 1e-6 * abs(expected).max(axis=1, keepdims=True)
    assert np.median(result.errors[above_rounding] / absolute_errors[above_rounding]) < 30


def test_a_steep_network_gets_shorter_steps_and_not_just_more_nodes(tmp_path):
    layers = models.draw_layers([3, 16, 1], seed=3)
    layers[0] = 3 * layers[0][0], layers[0][1]
    model = models.save_model(models.build_network(layers, "Tanh"), tmp_path / "m.onnx")
    rows, [baseline] = 4 * sample_points(40, 3), 4 * sample_points(1, 3, seed=2)
    (first, bias), (second, _) = layers
    s, ds = np.polynomial.legendre.leggauss(2000)
    t, dt = ((s + 1) / 2) ** 2, (s + 1) / 2 * ds
    expected = []
    for displacements in (rows - baseline)[..., None] * first.astype(float):
        hidden = np.tanh(baseline @ first.astype(float) + bias + t[:, None] * displacements.sum(axis=0))
        curvatures = (-t * np.log(t) * dt) @ (-2 * hidden * (1 - hidden**2)) * second[:, 0]
        expected.append(2 * (displacements * curvatures @ displacements.T)[np.triu_indices(3, 1)])
    result = explain(model, rows, baseline[None], method=IH)
    assert (abs(result.values[:, 3:] - expected).max(axis=1) < 2e-4 * abs(result.values).max(axis=1)).all()
    assert result.heads["model_calls"].max() < 30_000


def test_sum_of_powers_is_sampled_past_the_budget(tmp_path):
    rng = np.random.default_rng(0)
    terms = {tuple((rng.integers(1, 3, 12) * (rng.random(12) < 0.3)).tolist()): rng.normal() for _ in range(20)}
    model = models.save_model(models.build_polynomial(terms), tmp_path / "m.onnx")
    result = explain(model, np.ones((1, 12)), "zeros", method=POWERS, budget=20_000)
    expected = gradients.attribute_polynomial(terms, POWERS, 2)
    assert result[0].model_calls <= 20_000
    assert abs(result.values - expected).max() < 0.1 * abs(expected).max()
    assert_coverage(abs(result.values - expected) <= result.errors + 1e-12)


@both_derivatives
@pytest.mark.parametrize("name", ["torch-mlp-gelu", "torch-mlp-softplus", "sklearn-mlp-regressor-relu"])
def test_real_exports_against_autograd(reference, name, derivatives):
    directory, autograd_values = reference / "zoo" / name, pl.read_csv(reference / "expected" / f"{name}.csv")
    for (method, order), entries in autograd_values.filter(pl.col("row") < 2).group_by("method", "order"):
        files = (directory / file for file in ("model.onnx", "inputs.csv", "baseline.csv"))
        result = explain(*files, rows="0:2", method=method, order=order, scale="output", derivatives=derivatives)
        rtol = (1e-3 if order == 3 else 1e-4) * (1 if derivatives == "auto" else 10)
        assert_accurate(
            result,
            entries["value"].to_numpy().reshape(2, -1),
            10.0 ** (order - 4) if "relu" in name else rtol,
        )


def test_errors_cover_true_values_for_features_far_from_zero(tmp_path):
    (first, bias), last = models.draw_layers([5, 16, 1], seed=3)
    layers = [(first, bias - 300 * first.sum(axis=0)), last]
    model = models.save_model(models.build_network(layers, "Tanh"), tmp_path / "m.onnx")
    baseline, *rows = 300 + sample_points(13, 5)
    predict = gradients.build_network_function(layers, "Tanh")
    expected = np.array(
        [gradients.attribute_smooth_function(predict, row.astype(float), baseline, IG, 1) for row in rows]
    )
    assert_accurate(explain(model, np.array(rows), baseline[None], method=IG), expected, 1e-3)


def test_a_probability_near_one_keeps_its_gradient(tmp_path):
    weights = np.array([[0, 1], [0, 2]], "f4"), np.array([0, 12], "f4")
    model = models.save_model(models.build_network([weights], link="Softmax"), tmp_path / "m.onnx")
    result = explain(model, np.ones((1, 2)), "zeros", method=IG, scale="output")
    change = 1 / (1 + np.exp(-15)) - 1 / (1 + np.exp(-12))
    assert_accurate(result, [change / 3, 2 * change / 3], 1e-3)

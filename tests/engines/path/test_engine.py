"""The models and rows that the path engine supports, its error messages, and its recorded details."""

import numpy as np
import pytest

from synergy_cli import explain
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.autodiff import lowering
from tests.support import gradients, models
from tests.support.models import make_tensor_info, node

IG, IH = "integrated-gradients", "integrated-hessian"
ROWS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
LAYERS = models.draw_layers([4, 12, 3])


@pytest.fixture
def save_model(tmp_path):
    return lambda model: models.save_model(model, tmp_path / "m.onnx")


def build_diagonal_kink_model():
    return models.build_network(
        [(np.array([[1], [-1]], "f4"), np.zeros(1, "f4")), (np.ones((1, 1), "f4"), np.zeros(1, "f4"))], "Relu"
    )


@pytest.mark.parametrize("derivatives", ["auto", "finite-difference"])
def test_tangent_kink_fails_only_its_row(save_model, derivatives):
    rows = np.array([[1, 1], [2, 1]])
    result = explain(save_model(build_diagonal_kink_model()), rows, "zeros", method=IH, derivatives=derivatives)
    assert [explanation.status for explanation in result] == ["failed", "ok"]
    assert "`smooth`" in result[0].message
    first_order = explain(save_model(build_diagonal_kink_model()), rows, "zeros", method=IG, derivatives=derivatives)
    np.testing.assert_allclose(first_order.values, [[0.5, -0.5], [2, -1]], atol=1e-4)


def test_tangent_kink_of_a_function_fails():
    result = explain(lambda x: np.maximum(x[:, 0] - x[:, 1], 0) + x[:, 0], np.ones((1, 2)), "zeros", method=IH)
    assert "along a kink" in result[0].message
    assert "sum-of-powers" in result[0].message and "`smooth`" not in result[0].message


def test_kinks_above_order_2_need_smooth(save_model):
    model = save_model(models.build_network(LAYERS, "Relu"))
    with pytest.raises(SynergyError, match="`smooth`"):
        explain(model, ROWS, "zeros", method=IH, order=3, target=2)
    beta = 4
    result = explain(model, ROWS[:2], "zeros", method=IH, order=3, target=2, smooth=beta)
    (first, bias), (second, last_bias) = LAYERS
    smoothed_function = gradients.build_network_function(
        [(first * beta, bias * beta), (second / beta, last_bias)], "Softplus"
    )
    expected = [gradients.attribute_smooth_function(smoothed_function, row, np.zeros(4), IH, 3) for row in ROWS[:2]]
    np.testing.assert_allclose(result.values, expected, atol=2e-4)
    shift = smoothed_function(ROWS[0]) - gradients.build_network_function(LAYERS, "Relu")(ROWS[0])
    assert result[0].details["smooth_shift"] == pytest.approx(shift, abs=1e-5)


def test_step_function_error_names_the_binary_counterpart():
    with pytest.raises(SynergyError, match="method: recursive-shapley"):
        explain(lambda x: np.floor(4 * x).sum(axis=1), ROWS, "zeros", method=IH)


@pytest.mark.parametrize("engine", ["auto", "path"])
def test_binary_method_hint_mentions_engine_only_if_set(engine):
    with pytest.raises(SynergyError, match="method: shapley") as error:
        explain(lambda x: np.floor(4 * x).sum(axis=1), ROWS, "zeros", method=IG, engine=engine)
    [failed] = explain(lambda x: np.nansum(x, axis=1), np.array([[np.nan, 3]]), "zeros", method=IG, engine=engine)
    for message in str(error.value), failed.message:
        assert ("and leave out `engine`" in message) == (engine == "path")


def test_a_jump_fails_only_the_rows_that_cross_it():
    rows = np.array([[1, 1], [0.5, 2], [1.5, 1], [3, 1.0]])
    result = explain(lambda x: x[:, 0] * x[:, 1] + (x[:, 0] > 2.5), rows, "zeros", method=IG)
    assert [explanation.status for explanation in result] == ["ok", "ok", "ok", "failed"]


@pytest.mark.parametrize("name", ["xgboost-bike", "torch-mlp-quantized-dynamic", "torch-transformer-tokens"])
def test_real_models_without_gradients_are_refused(reference, name):
    directory = reference / "zoo" / name
    with pytest.raises(SynergyError, match="method: shapley`"):
        explain(
            directory / "model.onnx", *directory.glob("inputs*"), *directory.glob("baseline*"), method=IG, target="all"
        )


def test_integer_inputs_must_be_fixed(save_model):
    nodes = [node("Cast", ["k"], ["f"], to=1), node("Mul", ["x", "x"], ["s"]), node("Mul", ["s", "f"], ["y"])]
    model = save_model(
        models.build_model(
            nodes,
            [make_tensor_info("x", [None, 1]), make_tensor_info("k", [None, 1], np.int64)],
            [make_tensor_info("y", [None, 1])],
        )
    )
    rows = {"x": np.array([[2.0], [1.0]], "f4"), "k": np.array([[3], [5]])}
    with pytest.raises(SynergyError, match="Integer and text features have no gradient: k"):
        explain(model, rows, "zeros", method=IG)
    np.testing.assert_allclose(explain(model, rows, "zeros", method=IG, fixed="k").values, [[12], [5]], rtol=1e-5)


def test_missing_value_fails_unless_missing_in_the_baseline_too():
    def predict(x):
        return np.nan_to_num(x[:, 0], nan=2) * x[:, 1]

    result = explain(predict, np.array([[np.nan, 3], [1, 3]]), np.array([[np.nan, 0]]), method=IG)
    np.testing.assert_allclose(result[0].values, [0, 6], atol=1e-8)
    assert "missing" in result[1].message


@pytest.mark.parametrize("derivatives", ["auto", "finite-difference"])
@pytest.mark.parametrize("activation", ["Tanh", "Relu"])
def test_groups_targets_and_baselines(save_model, activation, derivatives):
    model = save_model(models.build_network(LAYERS, activation, names="abcd"))
    options = {"method": IH, "target": "all", "derivatives": derivatives}
    ungrouped = np.mean([explain(model, ROWS[:2], ROWS[i : i + 1], **options).values for i in (4, 5)], axis=0)
    grouped = explain(model, ROWS[:2], ROWS[4:], groups={"ab": ["a", "b"]}, **options)
    a, b, c, d, ab, ac, ad, bc, bd, cd = ungrouped.T
    np.testing.assert_allclose(grouped.values.T, [a + b + ab, c, d, ac + bc, ad + bd, cd], atol=5e-4)


@pytest.mark.parametrize("activation", ["Tanh", "Relu"])
def test_values_do_not_depend_on_the_chunk(save_model, activation):
    model = save_model(models.build_network(LAYERS, activation))
    options = {"method": [IG, IH, "augmented-integrated-hessian", "sum-of-powers"], "target": 0}
    chunk_values, single_row_values = (
        explain(model, ROWS, "zeros", rows=rows, jobs=2, **options).values for rows in ("0:6", "5")
    )
    np.testing.assert_allclose(chunk_values[-4:], single_row_values, atol=2e-5)


@pytest.mark.parametrize("activation", ["Tanh", "Relu"])
@pytest.mark.parametrize("method", [IG, IH, "augmented-integrated-hessian", "sum-of-powers"])
def test_budget_is_respected_and_missed_tolerance_is_reported(save_model, activation, method):
    model, budget = save_model(models.build_network(LAYERS, activation)), 40 if method == IG else 2000
    result = explain(model, 4 * ROWS, "zeros", method=method, target=0, budget=budget, tolerance=1e-9)
    assert max(explanation.model_calls for explanation in result) <= budget
    assert {explanation.status for explanation in result} == {"unconverged"}
    with pytest.raises(SynergyError, match="raise `budget`"):
        explain(model, ROWS, "zeros", method=method, target=0, budget=5)


def test_an_op_without_a_rule_falls_back_to_differences(save_model):
    nodes = [node("Asinh", ["x"], ["s"]), node("ReduceProd", ["s", "axis"], ["y"])]
    model = save_model(
        models.build_model(nodes, [make_tensor_info("x", [None, 2])], [make_tensor_info("y", [None, 1])], {"axis": [1]})
    )
    result = explain(model, np.ones((1, 2)), "zeros", method=IG)
    np.testing.assert_allclose(result.values[0], np.arcsinh(1) ** 2 / 2, rtol=1e-3)
    assert result[0].details["derivatives"] == "finite-difference (float32)"
    with pytest.raises(SynergyError, match="Asinh"):
        explain(model, np.ones((1, 2)), "zeros", method=IG, derivatives="graph")


@pytest.mark.parametrize("pads", [(2, 0), (0, 2), (1, 1)])
def test_windows_gathered_from_a_padded_sequence(save_model, pads):
    windows, weights = np.arange(4)[:, None] + np.arange(3), np.arange(1, 13, dtype="f4")[:, None]
    nodes = [
        node("Pad", ["x", "pads"], ["padded"]),
        node("Gather", ["padded", "windows"], ["gathered"], axis=1),
        node("Flatten", ["gathered"], ["flat"]),
        node("MatMul", ["flat", "weights"], ["y"]),
    ]
    constants = {"pads": [0, pads[0], 0, 0, pads[1], 0], "windows": windows, "weights": weights}
    model = save_model(
        models.build_model(nodes, [make_tensor_info("x", [None, 4, 1])], [make_tensor_info("y", [None, 1])], constants)
    )
    result = explain(model, ROWS[..., None], "zeros", method=IG, derivatives="graph")
    expected = np.bincount(windows.ravel(), weights.ravel())[pads[0] :][:4] * ROWS
    np.testing.assert_allclose(result.values, expected, rtol=1e-5)


@pytest.mark.parametrize("marker", [0.0, 0.1])
def test_a_row_at_an_imputers_marker_fails(save_model, marker):
    imputer = node(
        "Imputer", ["x"], ["i"], imputed_value_floats=[9.0], replaced_value_float=marker, domain="ai.onnx.ml"
    )
    nodes = [imputer, node("MatMul", ["i", "w"], ["y"])]
    model = save_model(
        models.build_model(
            nodes, [make_tensor_info("x", [None, 2])], [make_tensor_info("y", [None, 1])], {"w": np.ones((2, 1), "f4")}
        )
    )
    result = explain(model, np.array([[1, 2], [3, 4], [2, 2], [marker, 3]]), np.array([[7.3, 5]]), method=IG)
    assert [explanation.status for explanation in result] == ["ok", "ok", "ok", "failed"]
    assert "jumps" in result[3].message


@pytest.mark.parametrize("derivatives", ["graph", "finite-difference"])
def test_the_tail_of_a_softplus_keeps_its_relative_precision(save_model, derivatives):
    nodes = [
        node("Softplus", ["x"], ["s"]),
        node("MatMul", ["s", "w"], ["total"]),
        node("Log", ["total"], ["y"]),
    ]
    model = save_model(
        models.build_model(
            nodes, [make_tensor_info("x", [None, 2])], [make_tensor_info("y", [None, 1])], {"w": np.ones((2, 1), "f4")}
        )
    )
    result = explain(model, np.full((1, 2), -30.0), "zeros", method=IG, derivatives=derivatives)
    assert result[0].details["derivatives"].startswith(derivatives)
    np.testing.assert_allclose(result.values[0], (-30 - np.log(np.log(2))) / 2, rtol=1e-4)


@pytest.fixture
def leaky_model_with_wrong_lowering(save_model, monkeypatch):
    """Its lowering is right only above −50."""
    lower = lowering.ACTIVATION_LOWERINGS["LeakyRelu"]
    monkeypatch.setitem(
        lowering.ACTIVATION_LOWERINGS, "LeakyRelu", lambda build, node: build("Max", lower(build, node), -25.0)
    )
    nodes = [node("LeakyRelu", ["x"], ["h"], alpha=0.5), node("MatMul", ["h", "w"], ["y"])]
    return save_model(
        models.build_model(
            nodes, [make_tensor_info("x", [None, 4])], [make_tensor_info("y", [None, 1])], {"w": np.ones((4, 1), "f4")}
        )
    )


def test_graph_mismatch_falls_back_for_that_row_only(leaky_model_with_wrong_lowering):
    model, rows = leaky_model_with_wrong_lowering, np.tile(ROWS, (8, 1))
    reference = explain(model, rows, "zeros", method=IG)
    rows[-1, 0] = -200
    result = explain(model, rows, "zeros", method=IG)
    np.testing.assert_allclose(result.values[-1], np.maximum(rows[-1], rows[-1] / 2), atol=0.02)
    assert result[-1].details["derivatives"] == "finite-difference (float32)"
    assert result[-2].details["derivatives"] == "graph (float32)"
    assert result.values[:-1].tobytes() == reference.values[:-1].tobytes()
    for options in ({"derivatives": "graph"}, {"smooth": 5}):
        failed_result = explain(model, rows, "zeros", method=IG, **options)
        assert [explanation.status for explanation in failed_result][-2:] == ["ok", "failed"]
        assert "differs from the model" in failed_result[-1].message

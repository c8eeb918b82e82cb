"""Unrolled recurrent layers against onnxruntime's own kernels."""

import numpy as np
import pytest

from synergy_cli import explain
from synergy_cli.model.autodiff import recurrent
from synergy_cli.model.autodiff.derivative_graphs import GradientGraph
from synergy_cli.runner.job import open_job
from synergy_cli.spec.schema import Spec
from tests.support.graphs import enumerate_synergies, run_each_row, save_graph
from tests.support.models import make_tensor_info, node

RNG = np.random.default_rng(0)
STEPS, WIDTH, HIDDEN = 4, 2, 3
ROWS = RNG.normal(size=(3, STEPS, WIDTH)).astype(np.float32)


def sample_weights(*shape):
    return RNG.normal(0, 0.7, shape).astype(np.float32)


def sample_layer(op, direction_count=1):
    size = recurrent.CELLS[op].gate_count * HIDDEN
    shapes = {"w": (size, WIDTH), "r": (size, HIDDEN), "bias": (2 * size,)}
    return {name: sample_weights(direction_count, *shape) for name, shape in shapes.items()}


def save_recurrent_model(directory, op, operands, **attributes):
    """The score has every output of the layer. Its initial state, if used, depends on the input."""
    direction_count = 1 + (attributes.get("direction") == "bidirectional")
    outputs = ["all", "hidden", "cell"][: 1 + recurrent.CELLS[op].state_count]
    nodes = [
        "steps = Transpose(x, perm=[1,0,2]); first = Gather(steps, zero); state = MatMul(first, encoder)",
        node(op, ["steps", "w", "r", *operands], outputs, hidden_size=HIDDEN, **attributes),
        *(f"{name}_4d = Unsqueeze({name}, zeros)" for name in outputs[1:]),
        node("Concat", ["all", *(f"{name}_4d" for name in outputs[1:])], ["joined"], axis=0),
        "by_row = Transpose(joined, perm=[2,0,1,3]); y = Flatten(by_row)",
    ]
    constants = sample_layer(op, direction_count) | {"zero": np.array(0), "zeros": np.array([0])}
    constants |= {"encoder": sample_weights(direction_count, WIDTH, HIDDEN)}
    inputs = [make_tensor_info("x", [None, STEPS, WIDTH])]
    inputs += [make_tensor_info("length", [None], np.int32)] if "length" in operands else []
    return save_graph(directory, nodes, constants, inputs)


@pytest.mark.parametrize("op", recurrent.CELLS)
@pytest.mark.parametrize(
    ("operands", "attributes"),
    [
        ([], {}),
        (["bias", "", "state"], {"direction": "reverse"}),
        (["bias", "length", "state"], {"direction": "bidirectional"}),
        (["bias"], {"linear_before_reset": 1}),
    ],
)
def test_the_gradient_equals_finite_differences(tmp_path, op, operands, attributes):
    attributes = {key: value for key, value in attributes.items() if op == "GRU" or key == "direction"}
    path = save_recurrent_model(tmp_path, op, operands, **attributes)
    rows = {"x": ROWS} | ({"length": np.int32([3, 4, 2])} if "length" in operands else {})
    baseline = {name: values[1:2] for name, values in rows.items()}
    model = open_job(Spec(model=path, inputs=rows, baseline=baseline, target="all")).planner.model
    targets, point, step = range(len(model.columns)), {name: values[:1] for name, values in rows.items()}, 1e-3
    actual = GradientGraph(model, rows, prefer_float64=True).build_evaluator(targets).gradient(point, None)["x"][0]
    points = {name: values.repeat(STEPS * WIDTH, axis=0) for name, values in point.items()}
    offsets = step * np.eye(STEPS * WIDTH, dtype=np.float32).reshape(-1, STEPS, WIDTH)
    above, below = (model.compute_scores(points | {"x": points["x"] + sign * offsets}, targets) for sign in (1, -1))
    np.testing.assert_allclose(actual, (above - below).T / (2 * step), atol=1e-3)


def test_a_layer_that_is_not_unrolled_takes_finite_differences(tmp_path, monkeypatch):
    keys = {"method": "integrated-hessian", "target": 9, "feature_axis": 0}
    path = save_recurrent_model(tmp_path, "LSTM", ["bias"])
    unrolled = explain(path, ROWS, "zeros", **keys)
    monkeypatch.setattr(recurrent, "MAX_UNROLLED_STEPS", STEPS - 1)
    fused = explain(path, ROWS, "zeros", **keys)
    assert unrolled.heads["derivatives"].str.starts_with("graph").all()
    assert fused.heads["derivatives"].str.starts_with("finite-difference").all()
    assert (abs(unrolled.values - fused.values) <= unrolled.errors + fused.errors + 1e-6).all()


def test_an_export_for_one_row_runs_in_batches(tmp_path):
    nodes = [
        "steps = Transpose(x, perm=[1,0,2])",
        node("LSTM", ["steps", "w", "r", "bias", "", "state", "state"], ["all"], hidden_size=HIDDEN),
        "moved = Transpose(all, perm=[0,2,1,3]); merged = Reshape(moved, shape); last = Gather(merged, end)",
        "y = MatMul(last, head)",
    ]
    constants = sample_layer("LSTM") | {"state": np.zeros((1, 1, HIDDEN), np.float32), "end": np.array(-1)}
    constants |= {"shape": np.array([STEPS, 1, HIDDEN]), "head": sample_weights(HIDDEN, 1)}
    path = save_graph(tmp_path, nodes, constants, [make_tensor_info("x", [1, STEPS, WIDTH])])
    assert not open_job(Spec(model=path, inputs=ROWS, baseline="zeros")).planner.model.session.is_row_by_row
    expected = enumerate_synergies(
        lambda points: run_each_row(path, points.reshape(-1, STEPS, WIDTH))[:, 0], ROWS.reshape(len(ROWS), -1)
    )
    np.testing.assert_allclose(explain(path, ROWS, "zeros", method="synergy").values, expected, atol=1e-6)

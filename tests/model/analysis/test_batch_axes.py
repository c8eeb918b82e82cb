"""The batch axis is found wherever it lies, and rows share a call only where the operators allow it."""

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from synergy_cli import SynergyError, explain
from synergy_cli.model.analysis.row_independence import never_combines_rows
from tests.support.command import synergy
from tests.support.graphs import enumerate_synergies, parse_nodes, run_each_row, save_graph
from tests.support.models import make_tensor_info

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(5, 6)).astype(np.float32)
LSTM_WEIGHTS = {
    "w": RNG.normal(size=(1, 8, 2)).astype(np.float32),
    "r": RNG.normal(size=(1, 8, 2)).astype(np.float32),
    "head": np.float32([[1], [-2]]),
    "first": np.array([0]),
}
LAST_STEP = "steps, last = LSTM(x, w, r, hidden_size=2); h = Squeeze(last, first); y = MatMul(h, head)"
EVERY_STEP = "steps = LSTM(x, w, r, hidden_size=2); y = MatMul(steps, head)"


def run_lstm(directory, points):
    """[point]: the last step's score, for points [point, 3 steps · 2 channels]."""
    directory.mkdir(exist_ok=True)
    path = save_graph(directory, LAST_STEP, LSTM_WEIGHTS, [make_tensor_info("x", [3, None, 2])])
    feeds = {"x": np.float32(points).reshape(-1, 3, 2).swapaxes(0, 1)}
    return ort.InferenceSession(path).run(None, feeds)[0][:, 0].astype(float)


@pytest.mark.parametrize("shape", [[3, "batch", 2], [3, None, 2], [3, 1, 2], [3, 4, 2], ["s0", "s1", 2], [None, 1, 2]])
@pytest.mark.parametrize(("nodes", "target"), [(LAST_STEP, None), (EVERY_STEP, "2")])
def test_a_time_major_lstm_receives_every_step(tmp_path, shape, nodes, target):
    path = save_graph(tmp_path, nodes, LSTM_WEIGHTS, [make_tensor_info("x", shape)])
    result = explain(path, ROWS.reshape(-1, 3, 2), "zeros", method="synergy", target=target)
    expected = enumerate_synergies(lambda points: run_lstm(tmp_path / "reference", points), ROWS)
    np.testing.assert_allclose(result.values, expected, atol=1e-5)


def test_an_initial_state_has_a_separate_batch_axis(tmp_path):
    nodes = LAST_STEP.replace("x, w, r,", "x, w, r, , , state,")
    inputs = [make_tensor_info("x", [3, "n", 2]), make_tensor_info("state", [1, "n", 2])]
    rows = {"x": ROWS.reshape(-1, 3, 2), "state": np.zeros((len(ROWS), 1, 2))}
    result = explain(save_graph(tmp_path, nodes, LSTM_WEIGHTS, inputs), rows, "zeros", fixed="state")
    np.testing.assert_allclose(result.predictions, run_lstm(tmp_path / "reference", ROWS), atol=1e-6)


@pytest.mark.parametrize(
    ("shape", "nodes"),
    [
        ([2, 3], "p = Mul(x, matrix); y = ReduceSum(p)"),
        ([6, None], "y = MatMul(vector, x)"),
        ([None, 6], "u = Unsqueeze(x, first); s = Squeeze(u); t = Transpose(s, perm=[1,0]); y = MatMul(vector, t)"),
    ],
    ids=["no batch axis", "batch last", "at least two rows"],
)
def test_other_layouts_give_the_linear_values(tmp_path, shape, nodes):
    coefficients = np.arange(1, 7, dtype=np.float32)
    constants = {"matrix": coefficients.reshape(2, 3), "vector": coefficients[None], "first": np.array([0])}
    result = explain(save_graph(tmp_path, nodes, constants, [make_tensor_info("x", shape)]), ROWS, "zeros", order=1)
    np.testing.assert_allclose(result.values, ROWS * coefficients, atol=1e-5)


@pytest.mark.parametrize(
    "nodes",
    [
        "top = ReduceMax(x); scale = Max(top, ten); z = Div(x, scale); y = MatMul(z, w)",
        "t = Transpose(x); top = ReduceMax(t, last); scale = Max(top, ten); d = Div(t, scale);"
        "z = Transpose(d); y = MatMul(z, w)",
        "over = Sub(x, ten); r = Relu(over); c = CumSum(r, zero); z = Add(x, c); y = MatMul(z, w)",
        "y = ms.DynamicQuantizeMatMul(x, quantized, ten)",
    ],
    ids=["global maximum", "transposed maximum", "cumulative sum", "fused quantization"],
)
def test_a_late_outlier_never_changes_the_other_rows(tmp_path, nodes):
    constants = {"w": np.float32([[1], [2], [3]]), "quantized": np.int8([[1], [2], [3]]), "ten": np.float32(10)}
    path = save_graph(tmp_path, nodes, constants | {"last": np.array([-1]), "zero": np.array(0)})
    rows = np.column_stack([np.ones(80), RNG.uniform(0, 1, (80, 2))])
    rows[70] = 500
    result = explain(path, rows, [1, 0.5, 0.5], method="synergy")
    expected = enumerate_synergies(lambda points: run_each_row(path, points)[:, 0], rows, [1, 0.5, 0.5])
    np.testing.assert_allclose(result.values, expected, rtol=1e-5, atol=1e-4)


def test_a_reduction_along_another_axis_stays_batched(tmp_path):
    nodes = "t = Transpose(x); top = ReduceMax(t, first); y = Transpose(top)"
    path = save_graph(tmp_path, nodes, {"first": np.array([0])})
    assert synergy("inspect", path, format="json").json["outputs"][0]["batched"]


def test_an_input_that_the_output_never_reads_is_not_required(tmp_path):
    inputs = [make_tensor_info(name, [None, 1]) for name in ("size", "Label", "age")]
    outputs = [make_tensor_info("Score", [None, 1]), make_tensor_info("LabelOut", [None, 1])]
    path = save_graph(tmp_path, "Score = Mul(size, age); LabelOut = Identity(Label)", None, inputs, outputs)
    for row, keys in [({}, {}), ({"Label": 1}, {}), ({"Label": 1}, {"fixed": "Label"})]:
        result = explain(path, [{"size": 2, "age": 3} | row], "zeros", model_output="Score", **keys)
        assert (result.features, result[0]["size", "age"]) == (("size", "age"), 6)


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        ("y = Reshape(x, shape)", "its Reshape node failed: The input tensor cannot be reshaped"),
        ("y = MatMul(x, matrix)", "Incompatible dimensions|its MatMul node failed: MatMul dimension mismatch"),
        ("y = ml.LinearRegressor(x)", "load the model: No attribute"),
    ],
)
def test_a_message_gives_the_reason_of_onnxruntime_without_its_signature(tmp_path, nodes, reason):
    constants = {"shape": np.array([5, 7]), "matrix": np.ones((5, 7), np.float32)}
    with pytest.raises(SynergyError, match=reason) as error:
        explain(save_graph(tmp_path, nodes, constants, [make_tensor_info("x", [None, None])]), ROWS, "zeros")
    assert "onnxruntime::" not in str(error.value) and ".cc:" not in str(error.value)


@pytest.mark.parametrize(("axis", "is_batched"), [(1, True), (0, False)])
def test_a_scan_stays_batched_unless_its_body_reduces_the_rows(tmp_path, axis, is_batched):
    """skl2onnx computes the distances of nearest neighbors and Gaussian processes in such a Scan."""
    nodes = parse_nodes("next = Identity(rows); d = Sub(rows, center); m = ReduceMax(d, axes); out = Add(d, m)")
    inputs, outputs = (
        [make_tensor_info(name, None) for name in names] for names in (("rows", "center"), ("next", "out"))
    )
    body = onnx.helper.make_graph(
        nodes, "body", inputs, outputs, [onnx.numpy_helper.from_array(np.array([axis]), "axes")]
    )
    scan = onnx.helper.make_node("Scan", ["x", "centers"], ["last", "all"], body=body, num_scan_inputs=1)
    constants = {"centers": np.float32([[1, 2, 3], [4, 5, 6]]), "first": np.array([0])}
    path = save_graph(tmp_path, [scan, "y = ReduceSum(all, first, keepdims=0)"], constants)
    assert never_combines_rows(onnx.load(path), {"x": np.ones((1, 3), np.float32)}) == is_batched

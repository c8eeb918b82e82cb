import gc
import pickle
from pathlib import Path

import numpy as np
import pytest

from synergy_cli import explain
from synergy_cli.model.analysis.model_cost import MAX_SPATIAL_BATCH_FLOATS, estimate_cost
from synergy_cli.model.loader import load_model
from synergy_cli.model.session import Session
from tests.support.models import build_model, build_network, draw_layers, make_tensor_info, node, save_model


def test_convolution_cost_accounts_for_strides():
    nodes = [
        node("Conv", ["x", "first"], ["a"], strides=[2, 2], pads=[1] * 4),
        node("MaxPool", ["a"], ["b"], kernel_shape=[2, 2], strides=[2, 2]),
        node("Conv", ["b", "second"], ["c"], pads=[1] * 4),
        node("GlobalAveragePool", ["c"], ["d"]),
        node("Flatten", ["d"], ["e"]),
        node("MatMul", ["e", "head"], ["y"]),
    ]
    weights = {"first": np.zeros((64, 3, 3, 3)), "second": np.zeros((128, 64, 3, 3)), "head": np.zeros((128, 999))}
    model = build_model(
        nodes, [make_tensor_info("x", [None, 3, 128, 128])], [make_tensor_info("y", [None, 999])], weights
    )
    cost = estimate_cost(model, {"x": np.zeros((1, 3, 128, 128))})
    assert cost.flops == pytest.approx(64**2 * 64 * 27 + 32**2 * 128 * 576 + 128 * 999, rel=0.05)
    assert cost.batch_size == MAX_SPATIAL_BATCH_FLOATS // (64 * 64**2)


def test_longer_texts_have_more_flops_and_smaller_batches():
    nodes = [node("Gather", ["table", "ids"], ["a"]), node("MatMul", ["a", "wide"], ["y"])]
    weights = {"table": np.zeros((10, 256)), "wide": np.zeros((256, 2048))}
    model = build_model(
        nodes, [make_tensor_info("ids", [None, None], np.int64)], [make_tensor_info("y", None)], weights
    )
    cost = estimate_cost(model, {"ids": np.zeros((1, 8), int)}).scale_to_inputs({"ids": np.zeros((1, 512), int)})
    assert cost.flops == pytest.approx(512 * 256 * 2048, rel=0.05)
    assert cost.batch_size == MAX_SPATIAL_BATCH_FLOATS // (512 * 2048)


def test_large_weights_are_shared_and_not_copied(tmp_path):
    layers = draw_layers([2, 400, 400, 1])
    path, x = save_model(build_network(layers), tmp_path / "m.onnx"), np.array([[0.3, -0.6]], np.float32)
    expected = np.tanh(np.tanh(x @ layers[0][0] + layers[0][1]) @ layers[1][0] + layers[1][1])
    expected = (expected @ layers[2][0] + layers[2][1]).item()

    file = load_model(Path(path))
    assert file.proto.ByteSize() < 400 * 400 // 10
    serialized = pickle.dumps(file)
    del file
    gc.collect()
    deserialized = pickle.loads(serialized)
    session = Session(deserialized.proto)
    del deserialized
    gc.collect()
    assert session.run({"x": x})[0].item() == pytest.approx(expected, abs=1e-5)

    result = explain(path, x, "zeros", method=["shapley", "integrated-hessian"])
    assert result.predictions == pytest.approx(expected, abs=1e-5)
    assert abs(result.residuals).max() < 1e-4

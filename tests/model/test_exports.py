"""Exporter-specific graph patterns, reproduced in small graphs."""

from hashlib import sha256

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from synergy_cli import SynergyError, explain
from tests.support import models
from tests.support.command import synergy
from tests.support.models import make_tensor_info, node

ROWS = np.random.default_rng(0).normal(size=(6, 4)).astype(np.float32)
WEIGHTS = np.random.default_rng(1).normal(size=(4, 3)).astype(np.float32)
ML = {"domain": "ai.onnx.ml"}
CUDA = "CUDAExecutionProvider"


@pytest.fixture
def build_model(tmp_path):
    def save_model(nodes, width=3, weights=(), batch=None, outputs=None):
        constants = {"w": WEIGHTS[:, :width], "one": np.float32(1), "last": np.array([-1]), **dict(weights)}
        graph = models.build_model(
            nodes, [make_tensor_info("x", [batch, 4])], outputs or [make_tensor_info("y", None)], constants
        )
        return models.save_model(graph, tmp_path / "model.onnx")

    return save_model


LOGITS = node("MatMul", ["x", "w"], ["z"])
BINARY, MULTI = ROWS * WEIGHTS[:, 0], ROWS * WEIGHTS[:, 1]
LINKS = {
    "sigmoid": (1, [node("Sigmoid", ["z"], ["y"])], None, BINARY),
    "both classes": (
        1,
        [node("Sigmoid", ["z"], ["p"]), node("Sub", ["one", "p"], ["q"]), node("Concat", ["q", "p"], ["y"], axis=1)],
        "0",
        -BINARY,
    ),
    "written out": (
        1,
        [
            node("Neg", ["z"], ["m"]),
            node("Exp", ["m"], ["e"]),
            node("Add", ["e", "one"], ["d"]),
            node("Div", ["one", "d"], ["y"]),
        ],
        None,
        BINARY,
    ),
    "softmax of two": (2, [node("Softmax", ["z"], ["y"])], None, MULTI - BINARY),
    "softmax": (3, [node("Softmax", ["z"], ["y"])], "1", MULTI),
    "log-softmax": (3, [node("LogSoftmax", ["z"], ["y"])], "1", MULTI),
    "softmax written out": (
        3,
        [node("Exp", ["z"], ["e"]), node("ReduceSum", ["e", "last"], ["s"]), node("Div", ["e", "s"], ["y"])],
        "1",
        MULTI,
    ),
}


@pytest.mark.parametrize("link", LINKS)
def test_a_linear_classifier_is_additive_by_default(build_model, link):
    width, tail, target, expected = LINKS[link]
    result = explain(build_model([LOGITS, *tail], width), ROWS, "zeros", target=target)
    assert result[0].scale == "margin"
    np.testing.assert_allclose(result.values[:, :4], expected, atol=1e-5)
    assert (abs(result.values[:, 4:]) <= result.errors[:, 4:]).all()


def test_the_margin_is_exact_when_the_probability_underflows(build_model):
    result = explain(build_model([LOGITS, node("Sigmoid", ["z"], ["y"])], 1), ROWS * 1000, "zeros", order=1)
    np.testing.assert_allclose(result.values, BINARY * 1000, atol=1e-2)


def test_zipmap_gives_the_labels_and_predicted_is_fixed_per_row(build_model):
    nodes = [
        LOGITS,
        node("Softmax", ["z"], ["p"]),
        node("ZipMap", ["p"], ["y"], classlabels_strings=["a", "no", "c"], **ML),
    ]
    model = build_model(nodes, outputs=[onnx.ValueInfoProto(name="y")])
    predicted_classes = (ROWS @ WEIGHTS).argmax(axis=1)
    result = explain(model, ROWS, "zeros", order=1)
    assert len(set(predicted_classes)) > 1
    assert result.heads["target"].to_list() == [["a", "no", "c"][index] for index in predicted_classes]
    np.testing.assert_allclose(result.values, ROWS * WEIGHTS.T[predicted_classes], atol=1e-5)
    all_targets = explain(model, ROWS, "zeros", order=1, target="all")
    assert all_targets.heads["model_calls"].max() == result.heads["model_calls"].max()
    np.testing.assert_allclose(all_targets.values[1::3], MULTI, atol=1e-5)


@pytest.mark.parametrize(
    ("tail", "keys", "cause"),
    [
        ([node("Identity", ["z"], ["y"])], {}, "aren't known to be classes"),
        ([node("Identity", ["z"], ["y"])], {"target": "7"}, "Unknown target"),
        ([node("Tanh", ["z"], ["y"])], {"target": "0", "scale": "margin"}, "has no margin"),
        ([node("Identity", ["z"], ["y"])], {"model_output": "z"}, "Unknown model_output"),
        ([node("RandomNormalLike", ["z"], ["r"]), node("Add", ["z", "r"], ["y"])], {}, "is random"),
        ([node("Softmax", ["z"], ["y"], axis=0)], {}, "relative to its batch"),
        ([node("Log", ["z"], ["y"])], {"target": "0"}, "at the baseline"),
        ([node("Identity", ["z"], ["y"])], {"providers": "NoSuchExecutionProvider"}, "not available"),
    ],
)
def test_an_unsupported_model_raises_an_error(build_model, tail, keys, cause):
    with pytest.raises(SynergyError, match=cause):
        explain(build_model([LOGITS, *tail]), ROWS, "zeros", **keys)


def test_a_provider_error_is_distinguished_from_a_model_error(build_model, monkeypatch):
    def create_session(model, options, providers, create_real_session=ort.InferenceSession, **kwargs):
        if providers[0][0] == CUDA:
            raise RuntimeError(
                f"cuda_call.cc:129 {'std::conditional_t<THRW, void, Status> ' * 20}"
                "CUDA failure 100: no CUDA-capable device is detected ; GPU=-1 ; hostname=laptop"
            )
        return create_real_session(model, options, providers, **kwargs)

    monkeypatch.setattr(ort, "InferenceSession", create_session)
    monkeypatch.setattr(ort, "get_available_providers", lambda: [CUDA, "CPUExecutionProvider"])
    with pytest.raises(SynergyError, match=r"start: CUDA failure 100: no CUDA-\w+ device is detected\. Check"):
        explain(build_model([node("MatMul", ["x", "w"], ["y"])], 1), ROWS, "zeros", providers=CUDA)
    with pytest.raises(SynergyError, match="can't load the model"):
        explain(build_model([node("NoSuchOperator", ["x"], ["y"])], 1), ROWS, "zeros", providers=CUDA)


@pytest.mark.parametrize("batch", [1, 4])
@pytest.mark.parametrize("can_be_dynamic", [True, False])
def test_a_fixed_batch_gives_the_same_values(build_model, batch, can_be_dynamic):
    shapes = {"first": np.array([batch, 2, 2] if can_be_dynamic else [2, batch, 2]), "back": np.array([batch, 4])}
    nodes = [
        node("Reshape", ["x", "first"], ["r"]),
        node("Reshape", ["r", "back"], ["f"]),
        node("MatMul", ["f", "w"], ["y"]),
    ]
    model = build_model(nodes, 1, shapes, batch)
    np.testing.assert_allclose(explain(model, ROWS, "zeros", order=1).values, BINARY, atol=1e-5)
    [output] = synergy("inspect", model, format="json").json["outputs"]
    assert output["batched"] == (can_be_dynamic or batch > 1)


def test_batch_dependent_rows_run_unbatched(build_model):
    nodes = [LOGITS, node("ReduceMax", ["z"], ["maximum"]), node("Add", ["z", "maximum"], ["y"])]
    np.testing.assert_allclose(explain(build_model(nodes, 1), ROWS, "zeros", order=1).values, 2 * BINARY, atol=1e-5)


def test_an_output_that_is_not_finite_fails_only_its_row(build_model):
    model = build_model(
        [node("Add", ["x", "one"], ["s"]), node("Log", ["s"], ["l"]), node("MatMul", ["l", "w"], ["y"])], 1
    )
    result = explain(model, [[1, 1, 1, 1], [1, -2, 1, 1], [1, 1, None, 1], [2, 2, 2, 2]], "zeros")
    assert result.heads["status"].to_list() == ["ok", "failed", "failed", "ok"]
    assert "x[2] is missing" in result[2].message


def test_external_weights_are_hashed_and_confined_to_the_model_directory(tmp_path):
    path = tmp_path / "inner/model.onnx"
    path.parent.mkdir()
    onnx.save(
        models.build_network([(WEIGHTS[:, :1], np.float32([0]))]),
        path,
        save_as_external_data=True,
        location="w.bin",
        size_threshold=0,
    )
    first = explain(path, ROWS, "zeros", order=1)
    np.testing.assert_allclose(first.values, BINARY, atol=1e-5)
    weights = path.with_name("w.bin")
    weights.write_bytes(np.float32(2).tobytes() + weights.read_bytes()[4:])
    assert explain(path, ROWS, "zeros").run["model_sha256"] != first.run["model_sha256"]

    weights.rename(tmp_path / "w.bin")
    with pytest.raises(SynergyError, match="needs its weights file"):
        explain(path, ROWS, "zeros")
    weights.symlink_to(tmp_path / "w.bin")
    with pytest.raises(SynergyError, match="outside its own directory"):
        explain(path, ROWS, "zeros")


def test_large_external_weights_bypass_the_graph_size_limit(tmp_path, monkeypatch):
    weights = np.random.default_rng(0).normal(size=(4, 2**15)).astype(np.float32)
    layers = [(weights, np.zeros(2**15, np.float32)), (np.ones((2**15, 1), np.float32) / 2**15, np.float32([0]))]
    path = tmp_path / "onnx/model.onnx"
    path.parent.mkdir()
    onnx.save(models.build_network(layers, "Tanh"), path, save_as_external_data=True, location="w.bin")
    monkeypatch.setattr("synergy_cli.model.loader.MAX_BYTES", weights.nbytes - 1)
    result = explain(tmp_path, ROWS, "zeros", order=1)
    assert result.predictions == pytest.approx(np.tanh(ROWS @ weights).mean(axis=1), abs=1e-5)
    assert result.run["model_sha256"] == sha256(path.read_bytes() + path.with_name("w.bin").read_bytes()).hexdigest()


@pytest.mark.parametrize(
    ("names", "message"),
    [([], "no model.onnx or onnx/model.onnx"), (["a.onnx", "b.onnx"], "one of its files: a.onnx, b.onnx")],
)
def test_a_directory_must_identify_one_model(tmp_path, names, message):
    for name in names:
        (tmp_path / name).touch()
    with pytest.raises(SynergyError, match=message):
        explain(tmp_path, ROWS, "zeros")


@pytest.mark.parametrize("target", [None, "predicted"])
def test_a_hidden_state_has_no_predicted_class(tmp_path, target):
    nodes, inputs = [node("Tanh", ["x"], ["pooler_output"])], [make_tensor_info("x", [None, 4])]
    graph = models.build_model(nodes, inputs, [make_tensor_info("pooler_output", [None, 4])], {})
    with pytest.raises(SynergyError, match="hidden units, not classes"):
        explain(models.save_model(graph, tmp_path / "m.onnx"), ROWS, "zeros", target=target)


def test_a_model_with_two_inputs_accepts_one_table(tmp_path):
    nodes = [node("Mul", ["user", "item"], ["both"]), node("ReduceSum", ["both", "last"], ["y"], keepdims=0)]
    graph = models.build_model(
        nodes,
        [make_tensor_info("user", [None, 2]), make_tensor_info("item", [None, 2])],
        [make_tensor_info("y", [None])],
        {"last": [1]},
    )
    model = models.save_model(graph, tmp_path / "towers.onnx")
    for inputs in (ROWS, {"item": ROWS[:, 2:], "user": ROWS[:, :2]}):
        result = explain(model, inputs, "zeros")
        assert [item["user[1]", "item[1]"] for item in result] == pytest.approx(ROWS[:, 1] * ROWS[:, 3], abs=1e-6)

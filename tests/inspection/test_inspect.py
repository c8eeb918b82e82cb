import numpy as np
import onnx
import pytest

from tests.support.command import synergy
from tests.support.graphs import ML, save_graph
from tests.support.models import build_model, make_tensor_info, node, save_model


@pytest.mark.parametrize("output_type", [np.float32, np.int64])
@pytest.mark.parametrize("format", ["table", "json"])
def test_a_model_that_onnxruntime_rejects_is_a_usage_error(tmp_path, output_type, format):
    nodes = [node("NoSuchOperator", ["x"], ["y"])]
    model = build_model(nodes, [make_tensor_info("x", [None, 2])], [make_tensor_info("y", [None, 1], output_type)])
    assert synergy("inspect", save_model(model, tmp_path / "model.onnx"), format=format).assert_usage_error(
        "NoSuchOperator"
    )


PAIRWISE_SVM = node(
    "SVMClassifier",
    ["x"],
    ["label", "y"],
    classlabels_strings=["a", "b", "c"],
    kernel_type="LINEAR",
    kernel_params=[0.0] * 3,
    support_vectors=np.eye(3).ravel().tolist(),
    vectors_per_class=[1] * 3,
    coefficients=[1.0, -1.0, -1.0, 1.0, 1.0, -1.0],
    rho=[0.0] * 3,
    **ML,
)


@pytest.mark.parametrize(
    ("nodes", "output", "expected_targets"),
    [
        ([PAIRWISE_SVM], make_tensor_info("y", None), ["a vs b", "a vs c", "b vs c"]),
        (
            "p = Sin(x); q = Cos(x); y = SequenceConstruct(p, q)",
            onnx.helper.make_tensor_sequence_value_info("y", onnx.TensorProto.FLOAT, None),
            ["0:0", "0:1", "0:2", "1:0", "1:1", "1:2"],
        ),
    ],
)
def test_an_output_without_a_predicted_column_is_described(tmp_path, nodes, output, expected_targets):
    path = save_graph(tmp_path, nodes, inputs=[make_tensor_info("x", [None, 3])], outputs=[output])
    [summary] = synergy("inspect", path, format="json").json["outputs"]
    assert "refusal" not in summary
    assert summary["targets"] == expected_targets
    assert not summary["has_classes"]
    assert summary["methods"]["shapley-taylor"] == "exact"

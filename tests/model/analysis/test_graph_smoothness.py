"""The smoothness classes admit a node by its operator, domain and attributes."""

import numpy as np
import pytest

from synergy_cli.model.analysis import graph_smoothness
from tests.support import models
from tests.support.models import make_tensor_info, node

ML = {"domain": "ai.onnx.ml"}
CONSTANTS = {"twenty": np.float32(20), "two": np.float32(2), "three": np.float32(3), "integer": np.int64(1)}


def build_graph(*nodes):
    return models.build_model(nodes, [make_tensor_info("x", [None, 2])], [make_tensor_info("y", None)], CONSTANTS)


def build_guarded_softplus(factor, divisor):
    return [
        node("Mul", ["x", factor], ["z"]),
        node("Greater", ["z", "twenty"], ["is_large"]),
        node("Softplus", ["z"], ["soft"]),
        node("Div", ["soft", divisor], ["scaled"]),
        node("Where", ["is_large", "x", "scaled"], ["y"]),
    ]


def build_nan_guard(op_type):
    return [node(op_type, ["x"], ["z"]), node("IsNaN", ["z"], ["is_nan"]), node("Where", ["is_nan", "two", "z"], ["y"])]


@pytest.mark.parametrize(
    ("continuous", "discontinuous"),
    [
        ([node("Tanh", ["x"], ["y"])], [node("Tanh", ["x"], ["y"], domain="custom")]),
        ([node("Relu", ["x"], ["y"])], [node("Relu", ["x"], ["y"], domain="custom")]),
        ([node("Relu", ["x"], ["y"])], [node("Relu", ["x"], ["y"], threshold=1.0)]),
        (
            [node("Imputer", ["x"], ["y"], replaced_value_float=np.nan, **ML)],
            [node("Imputer", ["x"], ["y"], replaced_value_float=-1.0, **ML)],
        ),
        ([node("SVMRegressor", ["x"], ["y"], **ML)], [node("SVMRegressor", ["x"], ["y"], one_class=1, **ML)]),
        (
            [node("LinearRegressor", ["x"], ["y"], post_transform="SOFTMAX", **ML)],
            [node("LinearRegressor", ["x"], ["y"], post_transform="SOFTMAX_ZERO", **ML)],
        ),
        ([node("LinearClassifier", ["x"], ["label", "y"], **ML)], [node("LinearClassifier", ["x"], ["y", "p"], **ML)]),
        ([node("MaxPool", ["x"], ["y", "indices"])], [node("MaxPool", ["x"], ["values", "y"])]),
        ([node("RNN", ["x"], ["y"])], [node("RNN", ["x"], ["y"], activations=["ThresholdedRelu"])]),
        ([node("CastLike", ["x", "two"], ["y"])], [node("CastLike", ["x", "integer"], ["y"])]),
        ([node("Resize", ["x", "", "two"], ["y"])], [node("Resize", ["two", "", "x"], ["y"])]),
        (build_nan_guard("Identity"), build_nan_guard("Sqrt")),
        (build_guarded_softplus("two", "two"), build_guarded_softplus("two", "three")),
    ],
)
def test_only_known_nodes_are_classified_as_continuous(continuous, discontinuous):
    assert not graph_smoothness.may_be_discontinuous(build_graph(*continuous))
    assert graph_smoothness.may_be_discontinuous(build_graph(*discontinuous))


@pytest.mark.parametrize(
    ("inputs", "equation", "expected"),
    [(["x"], "bi->b", True), (["two", "x", "two"], ",bi,->b", True), (["two", "x", "x"], ",bi,bi->b", False)],
)
def test_einsum_is_linear_in_one_operand(inputs, equation, expected):
    assert (
        graph_smoothness.is_piecewise_linear(build_graph(node("Einsum", inputs, ["y"], equation=equation))) == expected
    )

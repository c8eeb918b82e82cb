"""Small ONNX models, built from nodes."""

import json
from itertools import pairwise

import numpy as np
import onnx
from onnx import helper, numpy_helper

node = helper.make_node


def make_tensor_info(name, shape, dtype=np.float32):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(dtype)), shape)


def build_model(nodes, inputs, outputs, weights=None, names=None, opset=18, ml_opset=3):
    constants = [numpy_helper.from_array(np.asarray(array), name) for name, array in (weights or {}).items()]
    model = helper.make_model(
        helper.make_graph(nodes, "test", inputs, outputs, constants),
        opset_imports=[helper.make_opsetid("", opset), helper.make_opsetid("ai.onnx.ml", ml_opset)],
        ir_version=10,
    )
    if names:
        helper.set_model_props(model, {"feature_names": json.dumps(list(names))})
    return model


def save_model(model, path):
    onnx.save(model, path)
    return str(path)


def draw_layers(widths, seed=0, dtype=np.float32):
    """(weights [in, out], bias [out]) for each layer."""
    rng = np.random.default_rng(seed)
    return [
        (rng.normal(0, 1.5 / np.sqrt(a), (a, b)).astype(dtype), rng.normal(0, 0.3, b).astype(dtype))
        for a, b in pairwise(widths)
    ]


def build_network(layers, activation="Tanh", link=None, batch=None, names=None):
    """A dense network from `x` to `y`, with an optional last op such as Softmax."""
    nodes, weights, last = [], {}, "x"
    for depth, (matrix, bias) in enumerate(layers):
        weights |= {f"w{depth}": matrix, f"b{depth}": bias}
        nodes.append(node("Gemm", [last, f"w{depth}", f"b{depth}"], [f"z{depth}"]))
        op = activation if depth < len(layers) - 1 else link or "Identity"
        last = f"h{depth}" if depth < len(layers) - 1 else "y"
        nodes.append(node(op, [f"z{depth}"], [last]))
    first, final = layers[0][0], layers[-1][0]
    inputs = [make_tensor_info("x", [batch, first.shape[0]], first.dtype)]
    return build_model(nodes, inputs, [make_tensor_info("y", [batch, final.shape[1]], first.dtype)], weights, names)


def build_polynomial(terms, dtype=np.float64):
    """Σ coefficient · Π x_i^power, from {powers: coefficient}, with features x1, x2, …"""
    n = len(next(iter(terms)))
    weights = {
        "powers": np.array(list(terms), dtype),
        "coefficients": np.array(list(terms.values()), dtype)[:, None],
        "middle": np.array([1]),
        "last": np.array([2]),
    }
    nodes = [
        node("Unsqueeze", ["x", "middle"], ["spread"]),
        node("Pow", ["spread", "powers"], ["factors"]),
        node("ReduceProd", ["factors", "last"], ["monomials"], keepdims=0),
        node("MatMul", ["monomials", "coefficients"], ["y"]),
    ]
    names = [f"x{i + 1}" for i in range(n)]
    return build_model(
        nodes, [make_tensor_info("x", [None, n], dtype)], [make_tensor_info("y", [None, 1], dtype)], weights, names
    )

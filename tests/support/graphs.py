"""One-line ONNX graphs, and synergies by enumeration to compare with."""

import json
from itertools import combinations

import numpy as np
import onnx
import onnxruntime as ort

from tests.support import models

ML = {"domain": "ai.onnx.ml"}


def parse_nodes(text):
    """Parse statements such as "z = MatMul(x, w); y = Softmax(z, axis=1)". ml.Name is in ai.onnx.ml."""
    nodes = []
    for statement in text.split(";"):
        outputs, _, call = statement.partition(" = ")
        op_type, _, arguments = call.strip().rstrip(")").partition("(")
        operands = [argument.strip() for argument in arguments.split(", ")]
        settings = dict(operand.split("=") for operand in operands if "=" in operand)
        domain = {"ml": "ai.onnx.ml", "ms": "com.microsoft", "": ""}[op_type.rpartition(".")[0]]
        nodes.append(
            models.node(
                op_type.rpartition(".")[2],
                [operand for operand in operands if "=" not in operand],
                outputs.replace(",", " ").split(),
                domain=domain,
                **{name: json.loads(value) for name, value in settings.items()},
            )
        )
    return nodes


def save_graph(directory, nodes, constants=None, inputs=None, outputs=None, **settings):
    """Save a graph, by default from x [batch, 3] to y. `nodes` holds nodes and texts to parse."""
    parts = [nodes] if isinstance(nodes, str) else nodes
    parsed = [node for part in parts for node in (parse_nodes(part) if isinstance(part, str) else [part])]
    used = {name for node in parsed for name in node.input}
    constants = {name: value for name, value in (constants or {}).items() if name in used}
    inputs, outputs = (
        inputs or [models.make_tensor_info("x", [None, 3])],
        outputs or [models.make_tensor_info("y", None)],
    )
    proto = models.build_model(parsed, inputs, outputs, constants, **settings)
    proto.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return models.save_model(proto, directory / "model.onnx")


def run_each_row(path, rows):
    """[row, column]: the last output of plain onnxruntime, called with one row at a time."""
    session = ort.InferenceSession(path)
    return np.array([session.run(None, {"x": np.float32([row])})[-1].ravel() for row in rows], float)


def enumerate_synergies(function, rows, baseline=0.0):
    """[row, set]: the synergies of single features, then of pairs. `function` maps points to scores."""
    width = rows.shape[1]

    def evaluate(*features):
        return function(np.where(np.isin(np.arange(width), features), rows, baseline).astype(np.float64))

    singles = [evaluate(i) - evaluate() for i in range(width)]
    pairs = [evaluate(i, j) - evaluate(i) - evaluate(j) + evaluate() for i, j in combinations(range(width), 2)]
    return np.column_stack(singles + pairs)

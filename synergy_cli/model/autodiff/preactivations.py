"""Preactivations: the tensors that locate where a lowered graph makes a steep transition along a path."""

from collections.abc import Callable

import numpy as np

from synergy_cli.model.analysis.graph_smoothness import find_input_dependent_nodes, is_piecewise_multilinear
from synergy_cli.model.autodiff.support import is_supported
from synergy_cli.model.autodiff.vjp_nn import get_normalized_axes
from synergy_cli.model.graph.builder import GraphBuilder, UnsupportedOpError
from synergy_cli.model.graph.protos import get_attributes, pb

type Preactivation = tuple[str, float | None]
"""A tensor, and the half-width of the operator's transition around 0. None marks a singularity at 0."""

EXP_TRANSITION_WIDTH = 8.0
TRANSITION_WIDTHS = {"Tanh": 4.0, "Erf": 2.5, "Gelu": 3.5} | dict.fromkeys(
    ("Sigmoid", "Softplus", "Exp", "Sinh", "Cosh"), EXP_TRANSITION_WIDTH
)
"""At about this |z|, the operator's derivative is within a thousandth of its limit."""
WITHOUT_TRANSITION = frozenset({"ReduceProd", "ReduceSumSquare", "Sin", "Cos"})
"""Polynomials and oscillations vary all along a path, so any quadrature rule detects them."""
MAX_VISIBLE_POWER = 32
"""A higher power is almost 0 at the last of 8 Gauss nodes."""


def find_preactivations(builder: GraphBuilder) -> list[Preactivation]:
    """Append the nodes that compute the preactivations. Raise UnsupportedOpError for an unclassified operator."""
    dependent_names, nodes = find_input_dependent_nodes(builder.proto)
    if any(node.op_type in _NEEDS_RANK for node in nodes):
        builder.trace_shapes()
    preactivations: list[Preactivation] = []
    for node in nodes:
        if is_piecewise_multilinear(node, dependent_names):
            continue
        if not is_supported(node):
            raise UnsupportedOpError(node)
        if node.op_type in TRANSITION_WIDTHS:
            preactivations.append((node.input[0], TRANSITION_WIDTHS[node.op_type]))
        elif node.op_type in SINGULAR_ARGUMENTS:
            preactivations.append((SINGULAR_ARGUMENTS[node.op_type](builder, node), None))
        elif node.op_type == "Pow":
            preactivations += _find_power_preactivations(builder, node, dependent_names)
        elif node.op_type in ("Softmax", "LogSoftmax"):
            preactivations.append((builder("LogSoftmax", node.input[0], **get_attributes(node)), EXP_TRANSITION_WIDTH))
        elif node.op_type == "ReduceLogSumExp":
            total = builder("ReduceLogSumExp", node.input[0], builder.get_reduced_axes(node))
            preactivations.append((builder("Sub", node.input[0], total), EXP_TRANSITION_WIDTH))
        elif node.op_type not in WITHOUT_TRANSITION:
            raise UnsupportedOpError(node)
    return [(builder("Identity", name), scale) for name, scale in dict.fromkeys(preactivations)]


def _find_power_preactivations(
    builder: GraphBuilder, node: pb.NodeProto, dependent_names: set[str]
) -> list[Preactivation]:
    base, exponent = node.input
    powers, preactivations = builder.get_constant(exponent), list[Preactivation]()
    if exponent in dependent_names:
        log_power = builder("Mul", builder("Log", base), builder.cast_to_float(exponent))
        preactivations.append((log_power, EXP_TRANSITION_WIDTH))
    if base in dependent_names and (powers is None or (powers < 0).any() or (powers % 1).any()):
        preactivations.append((base, None))
    if powers is not None and (max_power := float(np.max(powers))) > MAX_VISIBLE_POWER:
        linearized_log_power = builder("Mul", builder("Sub", builder("Abs", base), 1.0), max_power)
        preactivations.append((linearized_log_power, EXP_TRANSITION_WIDTH))
    return preactivations


def _build_variance(builder: GraphBuilder, node: pb.NodeProto) -> str:
    x, axes = node.input[0], get_normalized_axes(builder, node)
    if node.op_type != "RMSNormalization":
        x = builder("Sub", x, builder("ReduceMean", x, axes))
    return builder("Add", builder("ReduceMean", builder("Mul", x, x), axes), get_attributes(node).get("epsilon", 1e-5))


def _build_square(builder: GraphBuilder, node: pb.NodeProto) -> str:
    return builder("Mul", node.input[0], node.input[0])


_NORMALIZATIONS = ("LayerNormalization", "RMSNormalization", "InstanceNormalization")
_NEEDS_RANK = {*_NORMALIZATIONS, "ReduceLogSumExp"}
SINGULAR_ARGUMENTS: dict[str, Callable[[GraphBuilder, pb.NodeProto], str]] = {
    **dict.fromkeys(("Log", "Sqrt", "Reciprocal"), lambda builder, node: node.input[0]),
    "Div": lambda builder, node: node.input[1],
    "ReduceL2": lambda builder, node: node.output[0],
    "Tan": lambda builder, node: builder("Cos", node.input[0]),
    **dict.fromkeys(("Atan", "Asinh"), lambda builder, node: builder("Add", _build_square(builder, node), 1.0)),
    **dict.fromkeys(
        ("Asin", "Acos", "Atanh", "Acosh"), lambda builder, node: builder("Sub", _build_square(builder, node), 1.0)
    ),
    **dict.fromkeys(_NORMALIZATIONS, _build_variance),
}
"""Operator → the tensor at whose zeros, real or complex, it is singular."""

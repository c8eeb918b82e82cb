"""Operator lowering: rewrite operators in simpler ones, so that every kink is a Relu, a binary Max or a ReduceMax."""

from collections.abc import Callable
from functools import partial, reduce
from math import prod
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Ints
from synergy_cli.model.analysis.graph_smoothness import find_input_dependent_nodes
from synergy_cli.model.autodiff import recurrent
from synergy_cli.model.graph.builder import GraphBuilder, Operand, UnsupportedOpError
from synergy_cli.model.graph.protos import get_attributes, pb

Lowering = Callable[[GraphBuilder, pb.NodeProto], str | list[str] | None]
MAX_POOL_PAD_VALUE = -1e30
"""A substitute for −∞ that stays finite when multiplied by β."""
POST_TRANSFORMS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}
SELU_ALPHA, SELU_GAMMA = 1.67326319217681884765625, 1.05070102214813232421875


def lower_graph(builder: GraphBuilder) -> None:
    """Lower the nodes that depend on a float input."""
    static_lowerings = POOL_LOWERINGS | dict.fromkeys(recurrent.CELLS, recurrent.unroll_recurrence)
    if any(node.op_type in static_lowerings for node in builder.proto.graph.node):
        builder.trace_shapes()
    lowerings = static_lowerings | ACTIVATION_LOWERINGS | OTHER_LOWERINGS
    builder.rewrite_nodes(lowerings, find_input_dependent_nodes(builder.proto)[0])


def _build_leaky_relu(builder: GraphBuilder, x: str, slope: Operand) -> str:
    positive = builder("Relu", x)
    return builder("Add", positive, builder("Mul", builder("Sub", x, positive), slope))


def _build_abs(builder: GraphBuilder, x: str) -> str:
    return _build_leaky_relu(builder, x, -1.0)


def _build_elu(builder: GraphBuilder, x: str, alpha: float, input_scale: float = 1.0) -> str:
    positive = builder("Relu", x)
    exponential = builder("Exp", builder("Div", builder("Sub", x, positive), input_scale))
    return builder("Add", positive, builder("Mul", builder("Sub", exponential, 1.0), alpha))


def _build_min(builder: GraphBuilder, first: Operand, second: Operand) -> str:
    return builder("Neg", builder("Max", builder("Neg", first), builder("Neg", second)))


def _lower_clip(builder: GraphBuilder, node: pb.NodeProto) -> str:
    x, low, high = [*node.input, "", ""][:3]
    x = builder("Max", x, low) if low else x
    return _build_min(builder, x, high) if high else x


def _build_hard_sigmoid(builder: GraphBuilder, x: str, alpha: float, beta: float) -> str:
    return _build_min(builder, builder("Relu", builder("Add", builder("Mul", x, alpha), beta)), 1.0)


def _get_attribute(node: pb.NodeProto, name: str, default: Any) -> Any:
    return get_attributes(node, name).get(name, default)


ACTIVATION_LOWERINGS: dict[str, Lowering] = {
    "LeakyRelu": lambda builder, node: _build_leaky_relu(builder, node.input[0], _get_attribute(node, "alpha", 0.01)),
    "PRelu": lambda builder, node: _build_leaky_relu(builder, *node.input),
    "Abs": lambda builder, node: _build_abs(builder, node.input[0]),
    "Elu": lambda builder, node: _build_elu(builder, node.input[0], _get_attribute(node, "alpha", 1.0)),
    "Celu": lambda builder, node: _build_elu(builder, node.input[0], *[_get_attribute(node, "alpha", 1.0)] * 2),
    "Selu": lambda builder, node: builder(
        "Mul",
        _build_elu(builder, node.input[0], _get_attribute(node, "alpha", SELU_ALPHA)),
        _get_attribute(node, "gamma", SELU_GAMMA),
    ),
    "Softsign": lambda builder, node: builder(
        "Div", node.input[0], builder("Add", _build_abs(builder, node.input[0]), 1.0)
    ),
    "Clip": _lower_clip,
    "HardSigmoid": lambda builder, node: _build_hard_sigmoid(
        builder, node.input[0], _get_attribute(node, "alpha", 0.2), _get_attribute(node, "beta", 0.5)
    ),
    "HardSwish": lambda builder, node: builder(
        "Mul", node.input[0], _build_hard_sigmoid(builder, node.input[0], 1 / 6, 0.5)
    ),
    "Mish": lambda builder, node: builder("Mul", node.input[0], builder("Tanh", builder("Softplus", node.input[0]))),
    "Swish": lambda builder, node: builder(
        "Mul", node.input[0], builder("Sigmoid", builder("Mul", node.input[0], _get_attribute(node, "alpha", 1.0)))
    ),
    "Max": lambda builder, node: reduce(partial(builder, "Max"), node.input),
    "Min": lambda builder, node: reduce(partial(_build_min, builder), node.input),
    "ReduceMin": lambda builder, node: builder(
        "Neg", builder("ReduceMax", builder("Neg", node.input[0]), *node.input[1:], **get_attributes(node))
    ),
    "ReduceL1": lambda builder, node: builder(
        "ReduceSum", _build_abs(builder, node.input[0]), *node.input[1:], **get_attributes(node)
    ),
}


def get_window_geometry(
    node: pb.NodeProto, kernel: Ints, input_size: Ints, output_size: Ints
) -> tuple[Ints, Ints, Ints]:
    """Return the strides, dilations and leading pads of a Conv or pooling node, each [spatial axis]."""
    attributes = get_attributes(node)
    strides, dilations = (attributes.get(name, np.ones(len(kernel), np.int64)) for name in ("strides", "dilations"))
    leading = attributes.get("pads", np.zeros(len(kernel), np.int64))[: len(kernel)]
    if attributes.get("auto_pad", "").startswith("SAME"):
        total = (output_size - 1) * strides + (kernel - 1) * dilations + 1 - input_size
        if (total < 0).any() or (dilations > 1).any():  # onnxruntime departs from the specification here
            raise UnsupportedOpError(node)
        leading = (total + (attributes["auto_pad"] == "SAME_LOWER")) // 2
    return strides, dilations, leading


def _lower_pool(builder: GraphBuilder, node: pb.NodeProto) -> str:
    """Reduce over gathered windows (im2col). With channels last, Gather copies contiguous blocks."""
    if any(node.output[1:]):
        raise UnsupportedOpError(node)
    x, attributes = node.input[0], get_attributes(node)
    input_size, output_size = (np.array(builder.get_static_shape(name)[2:]) for name in (x, node.output[0]))
    kernel = attributes["kernel_shape"]
    strides, dilations, leading = get_window_geometry(node, kernel, input_size, output_size)
    offsets, corners = (np.indices(tuple(size)).reshape(len(size), -1).T for size in (kernel, output_size))
    indices = offsets[:, None] * dilations + corners * strides - leading  # [offset, window, axis]
    is_inside = ((indices >= 0) & (indices < input_size)).all(axis=-1)
    flat_indices = np.ravel_multi_index(tuple(indices.T), input_size.tolist(), "clip").T
    windows = np.where(is_inside, flat_indices, prod(input_size))

    is_max = node.op_type == "MaxPool"
    flat = builder("Transpose", builder("Reshape", x, [0, 0, -1]), perm=[0, 2, 1])
    if not is_inside.all():
        flat = builder("Pad", flat, [0, 0, 0, 0, 1, 0], MAX_POOL_PAD_VALUE if is_max else 0.0)
        builder.padded_pool_inputs.add(flat)
    pooled = builder("ReduceMax" if is_max else "ReduceSum", builder("Gather", flat, windows, axis=1), [1], keepdims=0)
    if not is_max:
        if attributes.get("count_include_pad"):
            limits = input_size + attributes["pads"][len(input_size) :] if "pads" in attributes else np.inf
            is_inside = (indices < limits).all(axis=-1)
        pooled = builder("Div", pooled, is_inside.sum(axis=0)[:, None].astype(float))
    return builder("Reshape", builder("Transpose", pooled, perm=[0, 2, 1]), [0, 0, *output_size.tolist()])


POOL_LOWERINGS: dict[str, Lowering] = {
    "MaxPool": _lower_pool,
    "AveragePool": _lower_pool,
    "GlobalMaxPool": lambda builder, node: builder(
        "ReduceMax", node.input[0], list(range(2, len(builder.get_shape(node.input[0]))))
    ),
}


def _apply_post_transform(builder: GraphBuilder, node: pb.NodeProto, scores: str) -> str:
    link = POST_TRANSFORMS.get(_get_attribute(node, "post_transform", "NONE"))
    if link is None:
        raise UnsupportedOpError(node)
    return builder(link, scores)


def _lower_linear_model(builder: GraphBuilder, node: pb.NodeProto) -> str:
    attributes = get_attributes(node)
    intercepts = attributes.get("intercepts", np.zeros(attributes.get("targets", 1)))
    weights = attributes["coefficients"].reshape(len(intercepts), -1).T
    if node.op_type == "LinearClassifier" and len(intercepts) == 1:  # two classes, of opposite scores
        weights, intercepts = weights * [-1, 1], intercepts * [-1, 1]
    scores = builder("Gemm", builder.cast_to_float(node.input[0]), weights, intercepts)
    return _apply_post_transform(builder, node, scores)


def _lower_svm(builder: GraphBuilder, node: pb.NodeProto) -> str:
    attributes, x = get_attributes(node), builder.cast_to_float(node.input[0])
    weights, kernel_type = attributes["coefficients"][:, None], attributes.get("kernel_type", "LINEAR")
    if attributes.get("one_class"):
        raise UnsupportedOpError(node)
    if attributes.get("n_supports"):
        vectors = attributes["support_vectors"].reshape(len(weights), -1)
        gamma, shift, degree = attributes.get("kernel_params", np.zeros(3)).tolist()
        if kernel_type == "RBF":
            differences = builder("Sub", builder("Unsqueeze", x, [1]), vectors)
            x = builder("Exp", builder("Mul", builder("ReduceSumSquare", differences, [2], keepdims=0), -gamma))
        else:
            x = builder("MatMul", x, vectors.T)
            if kernel_type != "LINEAR":
                x = builder("Add", builder("Mul", x, gamma), shift)
                x = builder("Pow", x, degree) if kernel_type == "POLY" else builder("Tanh", x)
    return _apply_post_transform(builder, node, builder("Gemm", x, weights, attributes["rho"][:1]))


def _lower_normalizer(builder: GraphBuilder, node: pb.NodeProto) -> str:
    x, norm = builder.cast_to_float(node.input[0]), _get_attribute(node, "norm", "MAX")
    terms = _build_abs(builder, x) if norm == "L1" else x
    return builder("Div", x, builder({"L1": "ReduceSum", "L2": "ReduceL2", "MAX": "ReduceMax"}[norm], terms, [-1]))


def _lower_imputer(builder: GraphBuilder, node: pb.NodeProto) -> str:
    x, missing_value = node.input[0], _get_attribute(node, "replaced_value_float", 0.0)
    is_missing = builder("IsNaN", x) if np.isnan(missing_value) else builder("Equal", x, missing_value)
    return builder("Where", is_missing, get_attributes(node)["imputed_value_floats"], x)


OTHER_LOWERINGS: dict[str, Lowering] = {
    "Scaler": lambda builder, node: builder(
        "Mul",
        builder("Sub", builder.cast_to_float(node.input[0]), _get_attribute(node, "offset", 0.0)),
        _get_attribute(node, "scale", 1.0),
    ),
    "LinearRegressor": _lower_linear_model,
    "LinearClassifier": _lower_linear_model,
    "SVMRegressor": _lower_svm,
    "Normalizer": _lower_normalizer,
    "Imputer": _lower_imputer,
    "ArrayFeatureExtractor": lambda builder, node: builder(
        "Gather", node.input[0], builder("Reshape", node.input[1], [-1]), axis=-1
    ),
    "Sum": lambda builder, node: reduce(partial(builder, "Add"), node.input),
    "Mean": lambda builder, node: builder("Div", reduce(partial(builder, "Add"), node.input), len(node.input)),
    "ReduceLogSum": lambda builder, node: builder("Log", builder("ReduceSum", *node.input, **get_attributes(node))),
}


def _lower_softplus_fast(builder: GraphBuilder, node: pb.NodeProto) -> str:
    x = node.input[0]
    return builder("Sub", builder("Relu", x), builder("Log", builder("Sigmoid", builder("Abs", x))))


FAST_KERNELS: dict[str, Lowering] = {"Softplus": _lower_softplus_fast}
"""Applied after differentiation. onnxruntime's Softplus is ten times slower, and has no float64 kernel.

The absolute error is one machine epsilon.
"""


def _lower_softplus_precise(builder: GraphBuilder, node: pb.NodeProto) -> str:
    """relu(x) + log1p(e⁻ˡˣˡ). ONNX has no log1p, so the rounding error of the sum is added back."""
    x = node.input[0]
    exponential = builder("Exp", builder("Neg", builder("Abs", x)))
    total = builder("Add", exponential, 1.0)
    correction = builder("Div", builder("Sub", exponential, builder("Sub", total, 1.0)), total)
    return builder("Add", builder("Relu", x), builder("Add", builder("Log", total), correction))


PRECISE_KERNELS: dict[str, Lowering] = {"Softplus": _lower_softplus_precise}
"""Replaces FAST_KERNELS where the relative error must be small."""


def _lower_mask_step(builder: GraphBuilder, node: pb.NodeProto) -> str:
    alpha, beta = _get_attribute(node, "alpha", 0), _get_attribute(node, "beta", 0)
    return builder("Clip", builder("Add", builder("Mul", node.input[0], alpha), beta), 0, 1)


FLOAT64_MASK_KERNELS: dict[str, Lowering] = {"HardSigmoid": _lower_mask_step}
"""Activation masks use HardSigmoid, which has no float64 kernel."""


def _build_smooth_max(builder: GraphBuilder, node: pb.NodeProto, beta: float) -> str:
    """max(a, b) + softplus(−β|a − b|)/β, which is numerically stable for a large a or b."""
    gap = builder("Sub", *node.input)
    correction = builder("Softplus", builder("Mul", _build_abs(builder, gap), -beta))
    return builder("Add", builder("Max", *node.input), builder("Div", correction, beta))


def create_smooth_lowerings(beta: float) -> dict[str, Lowering]:
    def build_tempered(op_type: str, builder: GraphBuilder, node: pb.NodeProto) -> str:
        scaled = builder("Mul", node.input[0], beta)
        return builder("Div", builder(op_type, scaled, *node.input[1:], **get_attributes(node)), beta)

    return {
        "Relu": partial(build_tempered, "Softplus"),
        "ReduceMax": partial(build_tempered, "ReduceLogSumExp"),
        "Max": partial(_build_smooth_max, beta=beta),
    }

"""The matrix of each linear operator."""

from collections.abc import Sequence
from math import prod
from string import ascii_letters

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import get_attributes, pb
from synergy_cli.model.structure.affine_forms import MAX_ENTRIES, LinearMap
from synergy_cli.model.structure.tracing import Trace

MAX_PROBED_INPUTS, MAX_PROBED_ENTRIES = 2**10, 2**20
MIN_DEEP_LAYER_SIZE = 2**16
PROBE_STEP = 2.0**40
"""The input that measures a matrix column. It is large so that the operator's bias rounds to zero."""


def list_linear_operands(node: pb.NodeProto, trace: Trace) -> Sequence[str]:
    """Return the inputs that the last output of `node` is affine in, if all others are constant. Else empty."""
    traits, result = get_traits(node), trace.get_value(node.output[-1])
    varying = [name for name in trace.list_sources(node) if name in trace.varying]
    # Integers truncate in a division, and the short types wrap around.
    is_exact = result.dtype == np.int64 and node.op_type in ("Add", "Mul", "Neg", "ReduceSum", "Sub", "Sum")
    if result.dtype.kind != "f" and not is_exact:
        return ()
    if Trait.ADDITIVE in traits:
        return node.input
    if traits and node.op_type == "Where":
        return () if node.input[0] in trace.varying else node.input[1:]
    if traits & (Trait.BILINEAR | Trait.PRODUCT):
        return varying if len(varying) == 1 else ()
    if varying != node.input[:1] or trace.get_value(varying[0]).dtype.hasobject:
        return ()
    match node.op_type:
        case "Cast" | "CastLike":
            is_linear = result.dtype != np.float16 or trace.get_value(varying[0]).dtype.kind != "f"
        case "Dropout":
            is_linear = not np.any(trace.get_constant(node, 2))
        case _:
            is_linear = bool(traits & (Trait.LINEAR | Trait.CONDITIONALLY_LINEAR))
    return varying if traits and is_linear else ()


def build_linear_map(node: pb.NodeProto, operands: Sequence[str], trace: Trace) -> LinearMap | None:
    """Return the map from the concatenated `operands` to the last output, or None if it is not worth building."""
    shape, attributes = trace.get_value(node.output[-1]).shape, get_attributes(node)
    inputs = trace.get_indices(operands[0])
    bias: Array | float
    if Trait.ELEMENTWISE in get_traits(node):
        return _build_elementwise_map(node, operands, trace)
    match node.op_type:
        case "Gemm" | "MatMul" if _is_deep_dense_layer(node, inputs, trace):
            return None
        case "ReduceSum" | "ReduceMean":
            groups = group_by_axes(inputs, trace.get_axes(node))
            return build_row_sums(groups, 1 / max(groups.shape[1], 1) if node.op_type == "ReduceMean" else 1.0)
        case "BatchNormalization" if attributes.get("spatial", 1):
            scale, shift, mean, variance = (
                trace.get_value(name).astype(float).reshape(-1, *[1] * (len(shape) - 2)) for name in node.input[1:]
            )
            slope = scale / np.sqrt(variance + attributes.get("epsilon", 1e-5))
            return _broadcast_map([inputs], [slope], shift - mean * slope, shape)
        case "LinearRegressor" | "LinearClassifier":
            return _build_linear_model_map(inputs, attributes, shape)
        case "Gemm":
            matrix = trace.get_value(node.input[1]).astype(float) * attributes.get("alpha", 1.0)
            bias = attributes.get("beta", 1.0) * trace.get_value(node.input[2]) if any(node.input[2:]) else 0.0
            subscripts = "ki" if attributes.get("transA") else "ik", "jk" if attributes.get("transB") else "kj"
            return build_einsum_map([inputs, matrix], subscripts, "ij", 0, shape, bias)
        case "MatMul" | "Einsum":
            factors = [inputs if name == operands[0] else trace.get_value(name) for name in node.input]
            if equation := _parse_equation(attributes.get("equation"), [factor.ndim for factor in factors]):
                return build_einsum_map(factors, *equation, list(node.input).index(operands[0]), shape)
        case "Conv" if (
            prod((kernel := trace.get_value(node.input[1])).shape[2:]) == 1 and shape[2:] == inputs.shape[2:]
        ):
            if not np.any(attributes.get("pads", 0)):  # A neural additive model has one group for each feature.
                groups, positions = attributes.get("group", 1), prod(shape[2:])
                factors = [inputs.reshape(shape[0], groups, -1, positions), kernel.reshape(groups, -1, kernel.shape[1])]
                bias = trace.get_value(node.input[2]).reshape(groups, -1, 1) if any(node.input[2:]) else 0.0
                return build_einsum_map(
                    factors, ("ngcp", "goc"), "ngop", 0, (shape[0], *factors[1].shape[:2], positions), bias
                )
    return _probe_map(node, trace)


def _is_deep_dense_layer(node: pb.NodeProto, inputs: Ints, trace: Trace) -> bool:
    """Such a layer is slow to expand, and its units mix all inputs and end up in opaque terms anyway."""
    matrix = trace.get_constant(node, 1)
    if matrix is None or matrix.ndim != 2 or matrix.size < MIN_DEEP_LAYER_SIZE or inputs.size != inputs.shape[-1]:
        return False
    return trace.layer_counts[node.output[0]] > 2 and int(np.count_nonzero(matrix[:64])) > matrix[:64].size / 2


def group_by_axes(array: Array, axes: Sequence[int]) -> Array:
    """Return [index along the other axes, index along `axes`]."""
    group_size = prod(array.shape[axis] for axis in axes)
    group_count = prod(length for axis, length in enumerate(array.shape) if axis not in axes)
    return np.moveaxis(array, axes, range(array.ndim - len(axes), array.ndim)).reshape(group_count, group_size)


def build_row_sums(inputs: Ints, weight: float = 1.0) -> LinearMap:
    """Return the map that sums each row of `inputs` [output, summand]."""
    outputs = np.arange(len(inputs)).repeat(inputs.shape[1])
    return LinearMap(outputs, inputs.ravel(), np.full(inputs.size, weight), np.zeros(len(inputs)))


def build_matrix_map(inputs: Ints, matrix: Array, bias: Array | float) -> LinearMap | None:
    """Return the map inputs [row, column] @ `matrix`.T + `bias`."""
    return build_einsum_map([inputs, matrix], ("ik", "jk"), "ij", 0, (len(inputs), len(matrix)), bias)


def build_einsum_map(
    factors: Sequence[Array],
    subscripts: Sequence[str],
    result: str,
    position: int,
    shape: tuple[int, ...],
    bias: Array | float = 0.0,
) -> LinearMap | None:
    """Return the map of an einsum of `shape`, whose factor at `position` holds the input indices."""
    letters = "".join(dict.fromkeys(result + "".join(subscripts)))

    def align_axes(array: Array, axes: str) -> Array:
        ordered = np.einsum(f"{axes}->{''.join(letter for letter in letters if letter in axes)}", array)
        return np.expand_dims(ordered, [axis for axis, letter in enumerate(letters) if letter not in axes])

    aligned = list(map(align_axes, factors, subscripts, strict=True))
    full_shape = np.broadcast_shapes(*(item.shape for item in aligned))
    inputs = aligned.pop(position)
    if prod(full_shape) > 4 * MAX_ENTRIES:
        return None
    weights = np.broadcast_to(aligned[0] if len(aligned) == 1 else prod(aligned, start=np.ones(())), full_shape)
    is_entry = weights != 0
    if (entry_count := np.count_nonzero(is_entry)) > MAX_ENTRIES:
        return None
    outputs = align_axes(np.arange(prod(shape)).reshape(shape), result)
    outputs, inputs = (np.broadcast_to(item, full_shape)[is_entry] for item in (outputs, inputs))
    biases = np.broadcast_to(bias, shape).ravel().astype(float)
    return LinearMap(outputs, inputs, weights[is_entry].astype(float), biases, bool(entry_count < is_entry.size))


def _parse_equation(equation: str | None, ranks: list[int]) -> tuple[list[str], str] | None:
    """Return the subscripts of each factor and of the result, without ellipses. No `equation` stands for MatMul."""
    if equation is None:
        rows, columns = "i" if ranks[0] > 1 else "", "j" if ranks[1] > 1 else ""
        equation = f"...{rows}k,...k{columns}->...{rows}{columns}"
    left, arrow, result = equation.replace(" ", "").partition("->")
    unused = "".join(letter for letter in ascii_letters if letter not in equation)
    subscripts = left.split(",")
    lengths = [rank - len(item.replace("...", "")) for item, rank in zip(subscripts, ranks, strict=True)]
    batch = unused[: max(lengths)]
    subscripts = [item.replace("...", batch[len(batch) - n :]) for item, n in zip(subscripts, lengths, strict=True)]
    return (subscripts, result.replace("...", batch)) if arrow else None


def _build_linear_model_map(inputs: Ints, attributes: dict[str, Array], shape: tuple[int, ...]) -> LinearMap | None:
    rows = inputs.reshape(-1, inputs.shape[-1])
    matrix, bias = attributes["coefficients"].reshape(-1, rows.shape[1]), attributes.get("intercepts", np.zeros(1))
    # Two labels with one score have two columns, in a way that varies between runtimes.
    return build_matrix_map(rows, matrix, bias) if len(rows) * len(matrix) == prod(shape) else None


def _build_elementwise_map(node: pb.NodeProto, operands: Sequence[str], trace: Trace) -> LinearMap:
    inputs, shape = [trace.get_indices(name) for name in operands], trace.get_value(node.output[-1]).shape
    constants = [trace.get_value(name) for name in node.input if name and name not in operands]
    slopes: list[Floats | float] = [1.0] * len(operands)
    bias: Floats | float = 0.0
    match node.op_type:
        case "Neg" | "Sub":
            slopes[-1] = -1.0
        case "Mean":
            slopes = [1 / len(operands)] * len(operands)
        case "Mul":
            slopes = [constants[0].astype(float)]
        case "Div":
            slopes = [1 / constants[0].astype(float)]
        case "Where":
            slopes = [constants[0].astype(float), 1.0 - constants[0]]
        case "Scaler":
            attributes = get_attributes(node)
            slopes = [attributes["scale"].astype(float)]
            bias = -attributes["offset"] * slopes[0]
    return _broadcast_map(inputs, slopes, bias, shape)


def _broadcast_map(
    inputs: Sequence[Ints], slopes: Sequence[Floats | float], bias: Floats | float, shape: tuple[int, ...]
) -> LinearMap:
    starts = np.cumsum([0, *(item.size for item in inputs)])
    indices = np.stack([np.broadcast_to(item + start, shape) for item, start in zip(inputs, starts, strict=False)], -1)
    weights = np.stack([np.broadcast_to(slope, shape) for slope in slopes], axis=-1)
    outputs = np.arange(prod(shape)).repeat(len(inputs))
    return LinearMap(outputs, indices.ravel(), weights.ravel(), np.broadcast_to(bias, shape).ravel())


def _probe_map(node: pb.NodeProto, trace: Trace) -> LinearMap | None:
    """Measure the matrix of an operator that is affine in its first input, by running it on each unit vector."""
    feeds = {name: trace.get_value(name) for name in node.input if name}
    example, output_count = feeds[node.input[0]], trace.get_value(node.output[-1]).size
    is_small = example.size <= MAX_PROBED_INPUTS and example.size * output_count <= MAX_PROBED_ENTRIES
    if not is_small or example.dtype == np.float16 or not trace.varying.isdisjoint(node.input[1:]):
        return None
    session = trace.open_nodes([node], feeds, node.output[-1:])
    points = (PROBE_STEP * np.eye(example.size + 1, example.size)).astype(example.dtype).reshape(-1, *example.shape)
    results = np.array([session.run_feeds(feeds | {node.input[0]: point})[0].ravel() for point in points], float)
    matrix = (results[:-1] - results[-1]).T / PROBE_STEP
    return build_matrix_map(np.arange(example.size)[None], matrix, results[-1])

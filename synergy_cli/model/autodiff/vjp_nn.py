"""VJP rules of matrix products, convolutions, reductions and normalizations."""

import numpy as np

from synergy_cli.model.autodiff.lowering import get_window_geometry
from synergy_cli.model.autodiff.vjp_context import VjpContext, VjpRule
from synergy_cli.model.graph.builder import GraphBuilder, UnsupportedOpError
from synergy_cli.model.graph.protos import get_attributes, pb


def _gemm_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    attributes = ctx.attributes
    if input_index == 2:
        return ctx.sum_to_input_shape(b("Mul", ctx.g, attributes.get("beta", 1.0)), input_index)
    (left, right), alpha = ctx.node.input[:2], attributes.get("alpha", 1.0)
    transposes_left, transposes_right = attributes.get("transA", 0), attributes.get("transB", 0)
    if input_index == 0:
        gradient, is_transposed = b("Gemm", ctx.g, right, transB=1 - transposes_right, alpha=alpha), transposes_left
    else:
        gradient, is_transposed = b("Gemm", left, ctx.g, transA=1 - transposes_left, alpha=alpha), transposes_right
    return b("Transpose", gradient) if is_transposed else gradient


def _matmul_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    other = ctx.node.input[1 - input_index]
    input_shape, other_shape = b.get_shape(ctx.node.input[input_index]), b.get_shape(other)
    if len(input_shape) == 1:
        raise UnsupportedOpError(ctx.node)
    if len(other_shape) == 1:
        factors = b("Unsqueeze", ctx.g, [-1 - input_index]), b("Unsqueeze", other, [-1]) if input_index else other
        return b("Mul", *factors)
    rank = len(other_shape)
    if rank == 2 and not input_index:  # as a Gemm, which needs no transposed copy of the weights
        rows = b("Gemm", b("Flatten", ctx.g, axis=-1), other, transB=1)
        return b("Reshape", rows, b("Shape", ctx.x))
    transposed = b("Transpose", other, perm=[*range(rank - 2), rank - 1, rank - 2])
    gradient = b("MatMul", transposed, ctx.g) if input_index else b("MatMul", ctx.g, transposed)
    return ctx.sum_to_input_shape(gradient, input_index, b.get_shape(ctx.y)[:-2] + input_shape[-2:])


def _einsum_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    input_terms, arrow, output_term = ctx.attributes["equation"].replace(" ", "").partition("->")
    terms, operands = input_terms.split(","), list(ctx.node.input)
    input_term, terms[input_index], operands[input_index] = terms[input_index], output_term, ctx.g
    letters = input_term.replace(".", "")
    is_irreversible = not arrow or len(set(letters)) < len(letters) or not set(input_term) <= set("".join(terms))
    if is_irreversible or _is_broadcast(input_terms.split(","), [b.get_shape(name) for name in ctx.node.input]):
        raise UnsupportedOpError(ctx.node)
    return b("Einsum", *operands, equation=f"{','.join(terms)}->{input_term}")


def _is_broadcast(terms: list[str], shapes: list[tuple[int, ...]]) -> bool:
    """Whether some label of an Einsum, or its ellipsis, has different lengths in different operands."""
    lengths: set[tuple[str, int | tuple[int, ...]]] = set()
    for term, shape in zip(terms, shapes, strict=True):
        leading, ellipsis, trailing = term.partition("...")
        end = len(shape) - len(trailing)
        lengths.update(zip(leading + trailing, shape[: len(leading)] + shape[end:], strict=True))
        if ellipsis:
            lengths.add((ellipsis, shape[len(leading) : end]))
    return len(lengths) > len(dict(lengths))


def _conv_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    ctx.require_first_input(input_index)
    groups = ctx.attributes.get("group", 1)
    kernel, input_size, output_size = (np.array(b.get_shape(name)[2:]) for name in (ctx.node.input[1], ctx.x, ctx.y))
    strides, dilations, leading = get_window_geometry(ctx.node, kernel, input_size, output_size)
    b.is_static |= bool((strides > 1).any())
    kernel_extent = (kernel - 1) * dilations
    # `trailing` is negative if no window covers the last elements.
    trailing = (output_size - 1) * strides + kernel_extent + 1 - leading - input_size
    attributes = {"group": groups, "dilations": dilations.tolist()}
    weights = b.get_constant(ctx.node.input[1])
    if weights is not None and (strides == 1).all() and (np.maximum(leading, trailing) <= kernel_extent).all():
        # A plain Conv is several times faster than a ConvTranspose.
        flipped = weights.reshape(groups, -1, *weights.shape[1:]).swapaxes(1, 2)
        flipped = np.flip(flipped.reshape(-1, *flipped.shape[2:]), tuple(range(2, weights.ndim)))
        return b("Conv", ctx.g, flipped, pads=[*(kernel_extent - leading), *(kernel_extent - trailing)], **attributes)
    pads, output_padding = [*leading, *np.maximum(trailing, 0)], np.maximum(-trailing, 0).tolist()
    attributes |= {"strides": strides.tolist(), "pads": pads, "output_padding": output_padding}
    return b("ConvTranspose", ctx.g, ctx.node.input[1], **attributes)


def _conv_transpose_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    ctx.require_first_input(input_index)
    has_extra_window = np.any(ctx.attributes.get("output_padding", 0) >= ctx.attributes.get("strides", 1))
    if has_extra_window or ctx.attributes.get("auto_pad", "NOTSET").startswith("SAME"):
        raise UnsupportedOpError(ctx.node)
    attributes = {
        name: ctx.attributes[name] for name in ("group", "dilations", "strides", "pads") if name in ctx.attributes
    }
    return b("Conv", ctx.g, ctx.node.input[1], **attributes)


def _reduce_sum_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    g = ctx.keep_dims(ctx.g)
    if ctx.node.op_type != "ReduceSum":
        lengths = b("Gather", b("Shape", ctx.x), b.get_reduced_axes(ctx.node))
        g = b("Div", g, b.cast_to_float(b("ReduceProd", lengths, keepdims=0)))
    return b("Expand", g, b("Shape", ctx.x))


def _reduce_max_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    """Tied maxima share the gradient equally."""
    mask, g = ctx.mask, ctx.keep_dims(ctx.g)
    return b("Mul", mask, b("Div", g, b("ReduceSum", mask, b.get_reduced_axes(ctx.node))))


def _reduce_prod_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    """The derivative is the product of the other factors, which is computed without dividing by 0."""
    axes = b.get_reduced_axes(ctx.node)
    is_zero = b.cast_to_float(b("Equal", ctx.x, 0.0))
    nonzero = b("Add", ctx.x, is_zero)
    no_other_zero = b.cast_to_float(b("Equal", b("ReduceSum", is_zero, axes), is_zero))
    return b.multiply_all(b("Div", b("ReduceProd", nonzero, axes), nonzero), no_other_zero, ctx.keep_dims(ctx.g))


def _reduce_l2_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    norm = ctx.keep_dims(ctx.y)
    return b("Mul", ctx.x, b("Div", ctx.keep_dims(ctx.g), b("Max", norm, 1e-30)))


def _softmax_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    axes = [ctx.attributes.get("axis", -1)]
    if ctx.node.op_type == "LogSoftmax":
        return b("Sub", ctx.g, b("Mul", b("Exp", ctx.y), b("ReduceSum", ctx.g, axes)))
    centered = ctx.g
    for _ in range(2):  # the second pass corrects the cancellation in 1 − p
        centered = b("Sub", centered, b("ReduceSum", b("Mul", centered, ctx.y), axes))
    return b("Mul", ctx.y, centered)


def _reshape_per_channel(b: GraphBuilder, ctx: VjpContext, name: str) -> str:
    return b("Reshape", name, [-1] + [1] * (len(b.get_shape(ctx.x)) - 2))


def _batch_norm_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    ctx.require_first_input(input_index)
    if not ctx.attributes.get("spatial", 1):  # the statistics are per element
        raise UnsupportedOpError(ctx.node)
    _, scale, _, _, variance = ctx.node.input
    factor = b("Div", scale, b("Sqrt", b("Add", variance, ctx.attributes.get("epsilon", 1e-5))))
    return b("Mul", ctx.g, _reshape_per_channel(b, ctx, factor))


def get_normalized_axes(builder: GraphBuilder, node: pb.NodeProto) -> list[int]:
    rank = len(builder.get_shape(node.input[0]))
    first_axis = 2 if node.op_type == "InstanceNormalization" else get_attributes(node).get("axis", -1) % rank
    return list(range(first_axis, rank))


def _normalization_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    ctx.require_first_input(input_index)
    scale, op_type = ctx.node.input[1], ctx.node.op_type
    axes, is_per_channel = get_normalized_axes(b, ctx.node), op_type == "InstanceNormalization"
    g = b("Mul", ctx.g, _reshape_per_channel(b, ctx, scale) if is_per_channel else scale)
    x = ctx.x
    if op_type != "RMSNormalization":
        x, g = (b("Sub", name, b("ReduceMean", name, axes)) for name in (x, g))
    variance = b("Add", b("ReduceMean", b("Mul", x, x), axes), ctx.attributes.get("epsilon", 1e-5))
    projection = b("Div", b("ReduceMean", b("Mul", g, x), axes), variance)
    return b("Div", b("Sub", g, b("Mul", x, projection)), b("Sqrt", variance))


NN_RULES: dict[str, VjpRule] = {
    "Gemm": _gemm_vjp,
    "MatMul": _matmul_vjp,
    "Einsum": _einsum_vjp,
    "Conv": _conv_vjp,
    "ConvTranspose": _conv_transpose_vjp,
    **dict.fromkeys(("ReduceSum", "ReduceMean", "GlobalAveragePool"), _reduce_sum_vjp),
    "ReduceMax": _reduce_max_vjp,
    "ReduceProd": _reduce_prod_vjp,
    "ReduceL2": _reduce_l2_vjp,
    "ReduceSumSquare": lambda b, ctx, input_index: b("Mul", ctx.x, b("Mul", ctx.keep_dims(ctx.g), 2.0)),
    "ReduceLogSumExp": lambda b, ctx, input_index: b(
        "Mul", ctx.keep_dims(ctx.g), b("Exp", b("Sub", ctx.x, ctx.keep_dims(ctx.y)))
    ),
    **dict.fromkeys(("Softmax", "LogSoftmax"), _softmax_vjp),
    "BatchNormalization": _batch_norm_vjp,
    **dict.fromkeys(("LayerNormalization", "RMSNormalization", "InstanceNormalization"), _normalization_vjp),
}

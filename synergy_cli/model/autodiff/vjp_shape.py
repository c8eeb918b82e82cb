"""VJP rules of data movement operators."""

import numpy as np

from synergy_cli.model.autodiff.vjp_context import VjpContext, VjpRule
from synergy_cli.model.graph.builder import GraphBuilder

ONE = np.array(1, np.int64)


def _transpose_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    if "perm" not in ctx.attributes:
        return b("Transpose", ctx.g)
    return b("Transpose", ctx.g, perm=np.argsort(ctx.attributes["perm"]).tolist())


def _split_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    gradients = [ctx.adjoints.get(name) or b("Expand", 0.0, b("Shape", name)) for name in ctx.node.output]
    return b("Concat", *gradients, axis=ctx.attributes.get("axis", 0))


def data_movement_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    """Scatter-add `g` to the source of each output element, found by running the operator on 1-based indices."""
    ctx.require_first_input(input_index)
    other_inputs = list(ctx.node.input[1:])
    if ctx.node.op_type == "Pad" and len(other_inputs) > 1:
        other_inputs[1] = ""  # padding then gets the index 0, which no element has
    shape, count = b("Shape", ctx.x), b("Add", b("Size", ctx.x), ONE)
    indices = b("Reshape", b("Range", ONE, count, ONE), shape)
    sources = b("Reshape", b(ctx.node.op_type, indices, *other_inputs, **ctx.attributes), [-1])
    zeros = b("Expand", 0.0, b("Unsqueeze", count, [0]))
    summed = b("ScatterElements", zeros, sources, b("Reshape", ctx.g, [-1]), reduction="add")
    return b("Reshape", b("Slice", summed, [1], [np.iinfo(np.int64).max]), shape)


def _pad_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    if input_index or ctx.attributes.get("mode", "constant") != "constant":
        return data_movement_vjp(b, ctx, input_index)
    return b("Pad", ctx.g, b("Neg", ctx.node.input[1]), "", *ctx.node.input[3:])


def _gather_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    """For the windows of a lowered pool, gather by the inverse index, which is many times faster than scattering."""
    windows = b.get_constant(ctx.node.input[1])
    if windows is None or windows.ndim != 2 or ctx.attributes.get("axis") != 1 or len(b.get_shape(ctx.x)) != 3:
        return data_movement_vjp(b, ctx, input_index)
    length = b.get_static_shape(ctx.x)[1]
    flat_windows = windows.ravel() % length
    # Padding is read by many windows, and needs no gradient.
    read_indices = np.flatnonzero(flat_windows < (length - 1 if ctx.x in b.padded_pool_inputs else length))
    read_indices = read_indices[np.argsort(flat_windows[read_indices], kind="stable")]
    occurrence = np.arange(len(read_indices)) - np.searchsorted(flat_windows[read_indices], flat_windows[read_indices])
    inverse_index = np.full((occurrence.max(initial=0) + 1, length), windows.size)
    inverse_index[occurrence, flat_windows[read_indices]] = read_indices
    g = b("Reshape", ctx.g, [0, windows.size, -1])
    if (inverse_index == windows.size).any():
        g = b("Pad", g, [0, 0, 0, 0, 1, 0])
    return b("ReduceSum", b("Gather", g, inverse_index, axis=1), [1], keepdims=0)


def _cumsum_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    attributes = ctx.attributes | {"reverse": 1 - ctx.attributes.get("reverse", 0)}
    return b("CumSum", ctx.g, ctx.node.input[1], **attributes)


SHAPE_RULES: dict[str, VjpRule] = {
    **dict.fromkeys(
        ("Reshape", "Flatten", "Squeeze", "Unsqueeze"),
        lambda b, ctx, input_index: b("Reshape", ctx.g, b("Shape", ctx.x)),
    ),
    "Transpose": _transpose_vjp,
    "Concat": lambda b, ctx, input_index: ctx.concatenated_gradients[input_index],
    "Split": _split_vjp,
    "Trilu": data_movement_vjp,
    "Pad": _pad_vjp,
    "Gather": _gather_vjp,
    "CumSum": _cumsum_vjp,
}

"""Activation masks: tensors that indicate the active linear piece of each ReLU or maximum."""

from dataclasses import dataclass
from math import prod

import numpy as np

from synergy_cli.core.arrays import Ints
from synergy_cli.model.analysis.graph_smoothness import find_input_dependent_nodes
from synergy_cli.model.graph.builder import GraphBuilder
from synergy_cli.model.graph.protos import get_attributes, pb

STEP_SLOPE = 1e30


@dataclass(frozen=True)
class ActivationMask:
    name: str
    shape: tuple[int, ...]
    reduced_axes: tuple[int, ...] = ()
    """The axes of a ReduceMax. The elements along them form one unit, as they change together."""

    @property
    def size(self) -> int:
        """The element count per row."""
        return prod(self.shape[1:])


def build_activation_mask(builder: GraphBuilder, node: pb.NodeProto) -> ActivationMask:
    """Build a mask of 1 where the first operand of a Relu or Max is larger, and ½ at a tie (the smoothing limit).

    For a ReduceMax, it is 1 at every element that equals the maximum.
    """
    x, y = node.input[0], node.output[0]
    if node.op_type != "ReduceMax":
        z = builder("Sub", *node.input) if node.op_type == "Max" else x
        return ActivationMask(builder("HardSigmoid", z, alpha=STEP_SLOPE, beta=0.5), builder.get_shape(y))
    axes = builder.get_reduced_axes(node)
    gap = builder("Sub", x, builder("ReduceMax", x, axes))
    return ActivationMask(builder("HardSigmoid", gap, alpha=STEP_SLOPE, beta=1.0), builder.get_shape(x), tuple(axes))


def expose_activation_masks(builder: GraphBuilder) -> list[ActivationMask]:
    """Rewrite each kink as a product with its mask, so that feeding the masks fixes the activation pattern."""
    masks = []

    def apply_mask(builder: GraphBuilder, node: pb.NodeProto) -> str:
        masks.append(mask := build_activation_mask(builder, node))
        masked = builder("Mul", node.input[0], mask.name)
        if node.op_type == "Relu":
            return masked
        if node.op_type == "Max":
            return builder("Add", masked, builder("Mul", node.input[1], builder("Sub", 1.0, mask.name)))
        sums = (builder("ReduceSum", name, mask.reduced_axes, **get_attributes(node)) for name in (masked, mask.name))
        return builder("Div", *sums)

    builder.trace_shapes()
    lowerings = dict.fromkeys(("Relu", "Max", "ReduceMax"), apply_mask)
    builder.rewrite_nodes(lowerings, find_input_dependent_nodes(builder.proto)[0])
    return masks


def compute_unit_indices(masks: list[ActivationMask]) -> Ints:
    """Return the unit index of each element of one row's concatenated `masks`."""
    unit_indices, offset = [], 0
    for mask in masks:
        shape = [1 if axis in mask.reduced_axes else size for axis, size in enumerate(mask.shape)][1:]
        indices = offset + np.arange(prod(shape)).reshape(shape)
        unit_indices.append(np.broadcast_to(indices, mask.shape[1:]).ravel())
        offset += indices.size
    return np.concatenate(unit_indices)

"""The interface of vector-Jacobian product (VJP) rules. A rule adds its nodes by calling the GraphBuilder `b`."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from synergy_cli.model.autodiff.activation_masks import ActivationMask, build_activation_mask
from synergy_cli.model.graph.builder import GraphBuilder, UnsupportedOpError
from synergy_cli.model.graph.protos import get_attributes, pb


@dataclass
class VjpContext:
    """A node in the backward pass: its first input `x`, its first output `y`, and the adjoint `g` of `y`."""

    builder: GraphBuilder
    node: pb.NodeProto
    adjoints: dict[str, str]
    masks: list[ActivationMask]

    @property
    def x(self) -> str:
        return self.node.input[0]

    @property
    def y(self) -> str:
        return self.node.output[0]

    @property
    def g(self) -> str:
        return self.adjoints[self.y]

    @cached_property
    def attributes(self) -> dict[str, Any]:
        return get_attributes(self.node)

    def require_first_input(self, input_index: int) -> None:
        """Raise UnsupportedOpError for a gradient with respect to a weight, which is any input but the first."""
        if input_index:
            raise UnsupportedOpError(self.node)

    @cached_property
    def mask(self) -> str:
        self.masks.append(build_activation_mask(self.builder, self.node))
        return self.masks[-1].name

    @cached_property
    def concatenated_gradients(self) -> list[str]:
        """`g`, split into the inputs of this Concat."""
        b, axis = self.builder, self.attributes["axis"]
        lengths = b("Concat", *(b("Gather", b("Shape", name), [axis]) for name in self.node.input), axis=0)
        return b.split_tensor(self.g, len(self.node.input), axis, lengths)

    def keep_dims(self, name: str) -> str:
        """Restore the reduced axes, at length 1, of a tensor that has the shape of this reduction's output."""
        if self.attributes.get("keepdims", 1):
            return name
        return self.builder("Unsqueeze", name, self.builder.get_reduced_axes(self.node))

    def sum_to_input_shape(self, gradient: str, input_index: int, shape: tuple[int, ...] | None = None) -> str:
        """Undo broadcasting: sum `gradient`, of `shape` (default: that of `y`), to the shape of an input."""
        gradient_shape = self.builder.get_shape(self.y) if shape is None else shape
        input_shape = self.builder.get_shape(self.node.input[input_index])
        extra_rank = len(gradient_shape) - len(input_shape)
        if extra_rank:
            gradient = self.builder("ReduceSum", gradient, list(range(extra_rank)), keepdims=0)
        axes = [axis for axis, size in enumerate(input_shape) if size == 1 != gradient_shape[extra_rank + axis]]
        return self.builder("ReduceSum", gradient, axes) if axes else gradient


VjpRule = Callable[[GraphBuilder, VjpContext, int], str | None]
"""(b, ctx, input_index) → the gradient with respect to that input, in its shape, or None if it is zero."""

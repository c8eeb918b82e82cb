"""Reverse-mode automatic differentiation of a lowered graph."""

from synergy_cli.core.arrays import Floats, count_rows
from synergy_cli.model.analysis.graph_smoothness import find_input_dependent_nodes, is_piecewise_constant
from synergy_cli.model.analysis.linear_head import find_linear_head
from synergy_cli.model.autodiff.activation_masks import ActivationMask
from synergy_cli.model.autodiff.support import is_supported
from synergy_cli.model.autodiff.vjp_context import VjpContext
from synergy_cli.model.autodiff.vjp_elementwise import ELEMENTWISE_RULES
from synergy_cli.model.autodiff.vjp_nn import NN_RULES
from synergy_cli.model.autodiff.vjp_shape import SHAPE_RULES, data_movement_vjp
from synergy_cli.model.graph.builder import GraphBuilder, UnsupportedOpError
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import make_value_info
from synergy_cli.model.signature import get_graph_inputs

SEED_INPUT = "synergy/seed"
"""An additional input [point, raw column]: the adjoint of the raw scores, or of a wide last layer's input."""
VJP_RULES = ELEMENTWISE_RULES | NN_RULES | SHAPE_RULES


def build_backward_graph(builder: GraphBuilder) -> tuple[dict[str, str], list[ActivationMask], Floats | None]:
    """Append the gradient of the graph's output with respect to each of its float inputs.

    Return input name → the tensor of its gradient, the activation masks, and the weights [raw column, unit] of a wide
    last layer. The pass then starts before that layer, so that its cost doesn't depend on the number of columns.
    """
    graph = builder.proto.graph
    builder.trace_shapes()
    # The rules assume that an axis of length 1 in the example is broadcast.
    builder.is_static |= any(1 in tensor.shape[1:] for tensor in builder.example.values())
    dependent_names, nodes = find_input_dependent_nodes(builder.proto, stop=is_piecewise_constant)
    output, head_weights = find_linear_head(builder) or (graph.output[0].name, None)
    if output not in dependent_names:
        raise UnsupportedOpError(graph.node[-1])
    graph.input.append(make_value_info(SEED_INPUT, builder.dtype().dtype))
    shape = builder.get_shape(output)
    if len(shape) == 2 and shape[0] == count_rows(builder.example):
        adjoints = {output: SEED_INPUT}
    else:
        shape = builder.get_static_shape(output) if len(shape) > 1 else shape
        adjoints = {output: builder("Reshape", SEED_INPUT, [-1, *shape[1:]] if shape else [])}
    masks: list[ActivationMask] = []
    for node in reversed(nodes):
        if not adjoints.keys() & node.output:
            continue
        uses_other_outputs = node.op_type != "Split" and adjoints.keys() & node.output[1:]
        rule = VJP_RULES.get(node.op_type, data_movement_vjp if Trait.DATA_MOVEMENT in get_traits(node) else None)
        if rule is None or not is_supported(node) or uses_other_outputs:
            raise UnsupportedOpError(node)
        ctx = VjpContext(builder, node, adjoints, masks)
        for input_index, name in enumerate(node.input):
            if name in dependent_names and (gradient := rule(builder, ctx, input_index)):
                adjoints[name] = builder("Add", adjoints[name], gradient) if name in adjoints else gradient
    inputs = [item.name for item in get_graph_inputs(builder.proto) if item.name in adjoints]
    return {name: builder("Identity", adjoints[name]) for name in inputs}, masks[::-1], head_weights

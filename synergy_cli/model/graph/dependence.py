"""The tensors of a graph that depend on its inputs."""

from collections.abc import Callable, Iterable

from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.signature import get_graph_inputs


def list_value_sources(node: pb.NodeProto) -> list[str]:
    """Return the tensors whose values `node` reads, rather than only their shape or type."""
    if Trait.SHAPE_ONLY in get_traits(node):
        return []
    return node.input[:1] if node.op_type == "CastLike" else graphs.list_sources(node)


def find_varying_tensors(
    proto: pb.ModelProto,
    sources: Iterable[str] | None = None,
    list_sources: Callable[[pb.NodeProto], Iterable[str]] = list_value_sources,
    is_constant: Callable[[pb.NodeProto, set[str]], bool] = lambda node, varying: False,
) -> tuple[set[str], list[pb.NodeProto]]:
    """Return `sources` (by default the inputs) with the tensors that depend on them, and the nodes of those in order.

    `is_constant` may exclude a node that reads a varying tensor. It also gets the varying tensors so far.
    """
    varying = {item.name for item in get_graph_inputs(proto)} if sources is None else set(sources)
    nodes = []
    for node in proto.graph.node:
        if not varying.isdisjoint(list_sources(node)) and not is_constant(node, varying):
            varying.update(filter(None, node.output))
            nodes.append(node)
    return varying, nodes

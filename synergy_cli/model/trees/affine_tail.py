"""The affine nodes between tree operators and a later tensor."""

from synergy_cli.core.errors import SynergyError
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.dependence import find_varying_tensors
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.trees.operators import TREE_OPS


def find_summed_operators(proto: pb.ModelProto, tensor: str) -> list[pb.NodeProto]:
    """Return the tree operators that `tensor` is an affine function of. Raise SynergyError if it is not."""
    varying, _ = find_varying_tensors(proto, list_sources=graphs.list_sources)
    pending, operators = {tensor}, []
    for node in reversed(proto.graph.node):
        if not (needed := pending.intersection(node.output)):
            continue
        pending -= needed
        if node.op_type in TREE_OPS and needed == {node.output[-1]}:
            operators.append(node)
        elif is_affine(node, varying):
            pending |= varying.intersection(node.input)
        else:
            raise SynergyError(f"The output is not a sum of trees: it goes through {node.op_type}.")
    if pending or not operators:
        raise SynergyError("The output is not a sum of trees: it also uses the inputs directly.")
    return operators[::-1]


def is_affine(node: pb.NodeProto, varying: set[str]) -> bool:
    traits, is_varying = get_traits(node), [name in varying for name in node.input]
    return (
        Trait.ADDITIVE in traits
        or (Trait.BILINEAR in traits and sum(is_varying) == 1)
        or (Trait.LINEAR in traits and not any(is_varying[1:]) and node.op_type != "LinearClassifier")
    )

"""Substitution of faster subgraphs for the operators whose onnxruntime kernels are slow."""

from contextlib import suppress

import numpy as np

from synergy_cli.core.arrays import Tensors
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.batching import outputs_match
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.session import CPU_PROVIDERS, Session, open_subgraph

SLOW_OPS = {"Softplus", "Mish", "PRelu", "Scaler"}
LAYER_OPS = {"MatMul", "Gemm", "Conv"}


def substitute_slow_kernels(session: Session, validation_inputs: Tensors, epsilon: float) -> Session:
    """Return a faster session for the same graph if there is one, and else `session`."""
    proto = session.proto
    is_float32 = np.isclose(epsilon, np.finfo(np.float32).eps)
    ops = graphs.get_op_types(proto)
    is_batched_on_cpu = session.providers == CPU_PROVIDERS and not session.is_unbatched
    if not (is_float32 and ops & SLOW_OPS and ops & LAYER_OPS and is_batched_on_cpu):
        return session
    from synergy_cli.model.analysis import graph_smoothness
    from synergy_cli.model.autodiff import lowering
    from synergy_cli.model.graph.builder import GraphBuilder

    unguarded = graphs.extract_subgraph(graph_smoothness.remove_softplus_guards(proto))
    builder = GraphBuilder(unguarded, np.float32, validation_inputs)
    lowerings = lowering.ACTIVATION_LOWERINGS | lowering.OTHER_LOWERINGS
    with suppress(SynergyError):
        replacements = {op: lowerings[op] for op in ("Mish", "PRelu", "Scaler")}
        builder.rewrite_nodes(replacements, _find_error_tolerant_tensors(builder.proto))
        builder.rewrite_nodes(lowering.FAST_KERNELS, _find_error_tolerant_tensors(builder.proto))
        substituted = open_subgraph(builder.proto)
        if outputs_match(session.run_first(validation_inputs), substituted.run_first(validation_inputs), epsilon):
            return substituted
    return session


def _find_error_tolerant_tensors(proto: pb.ModelProto) -> set[str]:
    """Return the tensors that reach the output only through a layer, and only by Lipschitz operators.

    The substitutes have a small absolute error, but lose the relative precision of small values.
    """
    amplified, unsummed = set[str](), {value.name for value in proto.graph.output}
    lipschitz_traits = Trait.LIPSCHITZ | Trait.LINEAR | Trait.ADDITIVE | Trait.BILINEAR | Trait.SHAPE_ONLY
    for node in reversed(proto.graph.node):
        if not get_traits(node) & lipschitz_traits or amplified.intersection(node.output):
            amplified.update(graphs.list_sources(node))
        elif node.op_type == "Div":
            amplified.add(node.input[1])
        if node.op_type not in LAYER_OPS and unsummed.intersection(node.output):
            unsummed.update(node.input)
    return {name for node in proto.graph.node for name in node.output} - amplified - unsummed

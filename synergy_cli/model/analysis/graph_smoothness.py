"""Smoothness of a graph, derived from its operators."""

from collections.abc import Callable

import numpy as np

from synergy_cli.core.derivatives import Smoothness
from synergy_cli.model.autodiff.support import is_supported
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.dependence import find_varying_tensors, list_value_sources
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import get_attributes, make_node, pb
from synergy_cli.model.signature import get_graph_inputs

FINITENESS_TESTS = ("IsNaN", "IsInf")
SMOOTH_LINKS = frozenset({"NONE", "LOGISTIC", "SOFTMAX", "PROBIT"})
SMOOTH_RECURRENT_ACTIVATIONS = frozenset({"Tanh", "Sigmoid", "Softplus", "Affine", "ScaledTanh"})
SOFTPLUS_LINEAR_THRESHOLD = 15.0
"""From this value on, softplus(x) == x in float32."""
FLOATS = (pb.TensorProto.FLOAT, pb.TensorProto.DOUBLE, pb.TensorProto.FLOAT16)


def find_input_dependent_nodes(
    proto: pb.ModelProto, stop: Callable[[pb.NodeProto], bool] = lambda node: False
) -> tuple[set[str], list[pb.NodeProto]]:
    """Return the tensors that vary along a path and the nodes that compute them, excluding nodes matching `stop`."""
    maybe_undefined = set[str]()
    tests_finiteness = any(node.op_type in FINITENESS_TESTS for node in proto.graph.node)

    def is_constant(node: pb.NodeProto, varying_names: set[str]) -> bool:
        # A missing input stays missing along a path, but the result of a Sqrt can become NaN.
        has_defined_sources = not tests_finiteness or maybe_undefined.isdisjoint(list_value_sources(node))
        if stop(node) or (node.op_type in FINITENESS_TESTS and has_defined_sources):
            return True
        if tests_finiteness and not (has_defined_sources and _is_defined_everywhere(node, varying_names)):
            maybe_undefined.update(filter(None, node.output))
        return False

    float_inputs = (item.name for item in get_graph_inputs(proto) if item.dtype.kind == "f")
    return find_varying_tensors(proto, float_inputs, is_constant=is_constant)


def _is_defined_everywhere(node: pb.NodeProto, varying_names: set[str]) -> bool:
    if get_traits(node) & (Trait.BOUNDED_SLOPE | Trait.KINKED) or node.op_type in ("Imputer", "LayerNormalization"):
        return True
    return is_piecewise_multilinear(node, varying_names)


def is_piecewise_multilinear(node: pb.NodeProto, varying_names: set[str]) -> bool:
    """Return whether, between its kinks, `node` is affine in each input in `varying_names`."""
    traits = get_traits(node)
    if is_piecewise_constant(node):
        return False
    if traits & (Trait.PRODUCT | Trait.BIASED_PRODUCT | Trait.PIECEWISE_LINEAR | Trait.ADDITIVE):
        return True
    is_linear_in_first = bool(traits & (Trait.LINEAR | Trait.CONDITIONALLY_LINEAR))
    return is_linear_in_first and (node.op_type == "CastLike" or varying_names.isdisjoint(node.input[1:]))


def is_piecewise_constant(node: pb.NodeProto) -> bool:
    """Return whether the gradient of `node` is 0 wherever it exists."""
    is_integer_cast = node.op_type == "Cast" and get_attributes(node)["to"] not in FLOATS
    return is_integer_cast or Trait.PIECEWISE_CONSTANT in get_traits(node)


def remove_softplus_guards(proto: pb.ModelProto) -> pb.ModelProto:
    """Remove PyTorch's overflow guard `where(x > 20, x, softplus(x))`, which is numerically smooth."""
    producers = graphs.get_producers(proto)

    def is_guard(node: pb.NodeProto) -> bool:
        if node.op_type != "Where":
            return False
        comparison, softplus, divisor = producers.get(node.input[0]), producers.get(node.input[2]), None
        if softplus is not None and softplus.op_type == "Div":
            divisor = softplus.input[1]
            softplus = producers.get(softplus.input[0])
        if comparison is None or softplus is None or (comparison.op_type, softplus.op_type) != ("Greater", "Softplus"):
            return False
        threshold, argument = graphs.get_constant(proto, comparison.input[1]), softplus.input[0]
        if threshold is None or threshold.size != 1 or threshold.item() < SOFTPLUS_LINEAR_THRESHOLD:
            return False
        if comparison.input[0] != argument or not all(map(get_traits, (node, comparison, softplus))):
            return False
        if divisor is None:
            return node.input[1] == argument
        # With β, the branches are x and softplus(βx)/β.
        scaled = producers.get(argument)
        if scaled is None or scaled.op_type != "Mul" or node.input[1] not in scaled.input:
            return False
        factor = scaled.input[1] if scaled.input[0] == node.input[1] else scaled.input[0]
        first, second = graphs.get_constant(proto, factor), graphs.get_constant(proto, divisor)
        return factor == divisor or (first is not None and second is not None and np.array_equal(first, second))

    guards = {node.output[0] for node in proto.graph.node if is_guard(node)}
    if not guards:
        return proto
    rewritten = graphs.extract_subgraph(proto)
    for node in rewritten.graph.node:
        if node.output[0] in guards:
            node.CopyFrom(make_node("Identity", node.input[2:], node.output))
    return graphs.extract_subgraph(rewritten)


def describe_piecewise_constant(proto: pb.ModelProto) -> str | None:
    """Describe the model if it is piecewise constant, and so has no useful gradient."""
    used_tensors = _list_used_tensors(proto)
    for node in find_input_dependent_nodes(proto)[1]:
        if node.op_type.startswith("TreeEnsemble"):
            return "made of trees"
        if "Quant" in node.op_type:
            return "quantized"
        if node.op_type == "TopK" and node.output[1] in used_tensors:
            return "a choice of nearest neighbors, or of other top items"
    return None


def is_piecewise_linear(proto: pb.ModelProto) -> bool:
    """Return whether a lowered graph is linear between its kinks."""
    varying_names, nodes = find_input_dependent_nodes(proto)

    def is_linear_node(node: pb.NodeProto) -> bool:
        traits = get_traits(node)
        factors = node.input if Trait.PRODUCT in traits else node.input[:2] if Trait.BIASED_PRODUCT in traits else ()
        return is_piecewise_multilinear(node, varying_names) and sum(name in varying_names for name in factors) <= 1

    return all(map(is_linear_node, nodes))


def needs_softplus_tail(proto: pb.ModelProto) -> bool:
    """Return whether a Softplus feeds an operator, such as Log, that can amplify a small absolute error."""
    varying_names, nodes = find_input_dependent_nodes(proto)
    downstream = set[str]()
    for node in nodes:
        is_downstream = not downstream.isdisjoint(node.input)
        has_bounded_slope = Trait.BOUNDED_SLOPE in get_traits(node)
        if is_downstream and not (has_bounded_slope or is_piecewise_multilinear(node, varying_names)):
            return True
        if is_downstream or node.op_type == "Softplus":
            downstream.update(filter(None, node.output))
    return False


def has_kinks(proto: pb.ModelProto) -> bool:
    return any(Trait.KINKED in get_traits(node) for node in find_input_dependent_nodes(proto)[1])


def may_be_discontinuous(proto: pb.ModelProto) -> bool:
    """Return whether any input-dependent operator is not known to be continuous."""
    used_tensors = _list_used_tensors(proto)
    return not all(
        get_traits(node) & (Trait.KINKED | Trait.POSSIBLY_KINKED)
        and is_supported(node)
        and used_tensors.isdisjoint(node.output[1:])
        for node in _list_nonsmooth_nodes(proto)
    )


def classify_smoothness(proto: pb.ModelProto, is_smoothed: bool = False) -> Smoothness:
    if may_be_discontinuous(proto):
        return Smoothness.UNKNOWN
    if is_smoothed or not _list_nonsmooth_nodes(proto):
        return Smoothness.SMOOTH
    return Smoothness.KINKED if has_kinks(proto) else Smoothness.UNKNOWN


def _list_used_tensors(proto: pb.ModelProto) -> set[str]:
    source_names = (name for node in proto.graph.node for name in graphs.list_sources(node) if name)
    return {*source_names, *(value.name for value in proto.graph.output)}


def _list_nonsmooth_nodes(proto: pb.ModelProto) -> list[pb.NodeProto]:
    proto = remove_softplus_guards(proto)
    varying_names, nodes = find_input_dependent_nodes(proto)
    return [node for node in nodes if not _is_smooth(proto, node, varying_names)]


def _is_smooth(proto: pb.ModelProto, node: pb.NodeProto, varying_names: set[str]) -> bool:
    """Return whether `node` is on the allow-list of smooth operators and attributes."""
    traits = get_traits(node)
    if not traits or Trait.ANALYTIC in traits:
        return bool(traits)
    match node.op_type:
        case "Where" | "ReduceL2":
            return True
        case "CastLike":
            target = graphs.get_constant(proto, node.input[1])
            return node.input[1] in varying_names or (target is not None and target.dtype.kind == "f")
        case "Cast" | "Dropout" | "Pad" | "Resize":
            return is_piecewise_multilinear(node, varying_names)
        case "Imputer":  # any other marker is a value that a path can reach
            return bool(np.isnan(get_attributes(node).get("replaced_value_float", 0.0)))
        case "LinearRegressor" | "LinearClassifier" | "SVMRegressor":
            attributes = get_attributes(node, "post_transform", "one_class")
            uses_label = not _list_used_tensors(proto).isdisjoint(node.output[:-1])
            is_smooth_link = attributes.get("post_transform", "NONE") in SMOOTH_LINKS
            return is_smooth_link and not attributes.get("one_class") and not uses_label
        case "LSTM" | "GRU" | "RNN":
            attributes = get_attributes(node, "activations", "clip")
            return "clip" not in attributes and set(attributes.get("activations", ())) <= SMOOTH_RECURRENT_ACTIVATIONS
    return False

"""The link tail of a graph: from the arguments of its sigmoids, softmaxes or exponentials to its output.

A tail holds only analytic operators without weights. An analytic function that equals a link on random
margins equals it everywhere, so such a tail may be identified by running it.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import permutations

import numpy as np

from synergy_cli.core.arrays import Array, Floats
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.dependence import find_varying_tensors
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import get_attributes, make_node, make_tensor, pb
from synergy_cli.model.session import open_subgraph
from synergy_cli.model.trees.affine_tail import find_summed_operators
from synergy_cli.model.trees.operators import TREE_OPS

LINK_START_OPS = frozenset({"Exp", "LogSoftmax", "ReduceLogSumExp", "ReduceMax", "Sigmoid", "Softmax", "Tanh"})
"""A link starts with one of these. ReduceMax is the shift that keeps a softmax stable."""
TAIL_TRAITS = Trait.ELEMENTWISE | Trait.DATA_MOVEMENT | Trait.CONCATENATION | Trait.ALONG_AXES
POST_TRANSFORM_INTERPRETATIONS = (
    {"LOGISTIC": "both classes", "SOFTMAX": "Softmax", 1: "Sigmoid", 2: "Softmax"},
    {"LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax", 1: "Softmax", 2: "Sigmoid"},
)
"""onnxruntime 1.32 reads opset 5's integers as the first does, and the specification as the second."""


@dataclass(frozen=True)
class LinkTail:
    proto: pb.ModelProto
    """The complete graph."""
    arguments: tuple[str, ...]
    """The tensors that enter the tail."""
    tensors: frozenset[str]
    """The tensors that it computes from them."""
    tree_link_op: str | None = None
    """Its first operator, if that counts as a link only behind trees."""

    def build_margin_graph(self) -> pb.ModelProto:
        """Return the graph before the tail. Its only output is the concatenation of `arguments`."""
        margin_graph = graphs.extract_subgraph(self.proto, self.arguments)
        if len(self.arguments) == 1:
            return margin_graph
        flattened = [graphs.append_node(margin_graph, "Flatten", name) for name in self.arguments]
        return graphs.extract_subgraph(margin_graph, [graphs.append_node(margin_graph, "Concat", *flattened, axis=1)])

    def evaluate(self, examples: Sequence[Array], row_count: int, raw: Floats) -> Array:
        """Run the tail on `raw` [trial, raw column]. `examples` are its arguments on `row_count` rows."""
        dtypes = {name: item.dtype for name, item in zip(self.arguments, examples, strict=True)}
        session = open_subgraph(self.proto, new_inputs=dtypes, optimize=False)
        starts = np.cumsum([item.size // row_count for item in examples])[:-1]
        outputs = []
        for trial in raw:
            segments = zip(self.arguments, examples, np.split(trial, starts), strict=True)
            feeds = {name: np.resize(segment, item.shape).astype(item.dtype) for name, item, segment in segments}
            outputs.append(session.run_feeds(feeds)[0].reshape(row_count, -1)[0])
        return np.array(outputs)

    def promote_to_float64(self) -> pb.ModelProto:
        """Return `proto` with the tail in float64, so that a probability near 1 keeps its precision."""
        promoted = graphs.extract_subgraph(self.proto)
        nodes = list(promoted.graph.node)
        promoted.graph.ClearField("node")
        for node in nodes:
            if self.tensors.intersection(node.output):
                self._append_in_float64(promoted, node)
            else:
                promoted.graph.node.append(node)
        return promoted

    def _append_in_float64(self, proto: pb.ModelProto, node: pb.NodeProto) -> None:
        traits = get_traits(node)
        takes_only_floats = Trait.ANALYTIC in traits and traits & (Trait.ELEMENTWISE | Trait.CONCATENATION)
        for index, name in enumerate(node.input if takes_only_floats else node.input[:1]):
            if name not in self.tensors:
                node.input[index] = graphs.append_node(proto, "Cast", name, to=pb.TensorProto.DOUBLE)
        # onnxruntime has no float64 kernel for Normalizer or Mean.
        if node.op_type == "Normalizer":
            node = make_node("LpNormalization", node.input, node.output, axis=1, p=1)
        elif node.op_type == "Mean":
            total = graphs.append_node(proto, "Sum", *node.input)
            mean = graphs.append_node(proto, "Div", total, np.array(float(len(node.input))))
            node = make_node("Identity", [mean], node.output)
        elif node.op_type == "Cast" and Trait.LINEAR in traits:
            node = make_node("Cast", node.input, node.output, to=pb.TensorProto.DOUBLE)
        proto.graph.node.append(node)


def iter_tails(proto: pb.ModelProto) -> Iterator[LinkTail]:
    """Yield the candidate tails of a graph with one output, the longest first."""
    varying, _ = find_varying_tensors(proto, list_sources=graphs.list_sources)
    producers = graphs.get_producers(proto)
    required_tensors, nodes = {proto.graph.output[0].name}, list[pb.NodeProto]()
    for node in reversed(proto.graph.node):
        if required_tensors.intersection(varying, node.output) and _is_tail_node(node, producers):
            required_tensors.update(node.input)
            nodes.insert(0, node)
    for start in (index for index, node in enumerate(nodes) if node.op_type in LINK_START_OPS):
        tensors, arguments = set[str](), dict[str, None]()
        for node in nodes[start:]:
            if node.op_type in LINK_START_OPS and node.input[0] not in tensors:
                arguments[node.input[0]] = None
            if tensors.intersection(node.input) or arguments.keys() & node.input:
                tensors.update(node.output)
        upstream_tensors = graphs.find_upstream_tensors(proto, [proto.graph.output[0].name], arguments)
        if varying.intersection(upstream_tensors) <= tensors | arguments.keys():
            yield LinkTail(proto, tuple(arguments), frozenset(tensors))


def _is_tail_node(node: pb.NodeProto, producers: dict[str, pb.NodeProto]) -> bool:
    traits = get_traits(node)
    if (Trait.ANALYTIC in traits and traits & TAIL_TRAITS) or node.op_type in LINK_START_OPS:
        return True
    attributes = get_attributes(node, "norm", "p")
    if node.op_type in ("Normalizer", "LpNormalization"):
        return attributes in ({"norm": "L1"}, {"p": 1})
    return _is_zero_guard(node, producers)


def _is_zero_guard(node: pb.NodeProto, producers: dict[str, pb.NodeProto]) -> bool:
    """Return whether `node` is part of skl2onnx's test for a normalizing sum that has underflowed to 0."""
    source: pb.NodeProto | None = node
    while source is not None and source.op_type in ("Cast", "Equal", "Not", "Reshape"):
        if source.op_type == "Equal" and producers.get(source.input[0], source).op_type != "Cast":
            return False
        source = producers.get(source.input[0])
    return source is not None and source is not node and source.op_type == "ReduceSum"


def iter_tree_tails(proto: pb.ModelProto) -> Iterator[LinkTail]:
    """Yield the tail of an isolation forest, which starts with 2^z, or of one-versus-rest forests, a normalization."""
    if not any(node.op_type in TREE_OPS for node in proto.graph.node):
        return
    varying, _ = find_varying_tensors(proto, list_sources=graphs.list_sources)
    producers, tensors, name = graphs.get_producers(proto), set[str](), proto.graph.output[0].name
    while (node := producers.get(name)) and _is_tail_node(node, producers):
        sources = varying.intersection(node.input)
        total = producers.get(node.input[1], node) if node.op_type == "Div" else node
        is_fraction = node.op_type == "Div" and total.op_type == "ReduceSum" and total.input[0] == node.input[0]
        if len(sources := sources - {*total.output} if is_fraction else sources) != 1:
            return
        tensors.add(name)
        [name] = sources
        if node.op_type == "Pow" and name == node.input[1]:
            yield LinkTail(proto, (name,), frozenset(tensors), node.op_type)
        elif is_fraction or node.op_type in ("Normalizer", "LpNormalization"):
            with suppress(SynergyError):
                if not any(_get_post_transform(tree) not in (0, "NONE") for tree in find_summed_operators(proto, name)):
                    yield LinkTail(proto, (name,), frozenset(tensors), node.op_type)


def iter_unfused_graphs(proto: pb.ModelProto) -> Iterator[pb.ModelProto]:
    """Yield the graph with each `post_transform` as separate nodes, once for each interpretation."""
    proto = _move_factors_into_exp(proto)
    if not any(_get_post_transform(node) in POST_TRANSFORM_INTERPRETATIONS[0] for node in proto.graph.node):
        yield proto
        return
    for interpretation in POST_TRANSFORM_INTERPRETATIONS:
        unfused = graphs.extract_subgraph(proto)
        for index, node in reversed(list(enumerate(unfused.graph.node))):
            if link := interpretation.get(_get_post_transform(node)):
                for offset, new_node in enumerate(_unfuse_node(unfused, node, link), 1):
                    unfused.graph.node.insert(index + offset, new_node)
        yield unfused


def _move_factors_into_exp(proto: pb.ModelProto) -> pb.ModelProto:
    """Rewrite c · exp(z) as exp(z + log c). XGBoost's exporter writes its base score as such a factor."""
    producers = graphs.get_producers(proto)
    for index, node in enumerate(proto.graph.node):
        for first, second in permutations(node.input) if node.op_type == "Mul" else ():
            if first in producers and producers[first].op_type == "Exp":
                factor = graphs.get_constant(proto, second)
                if factor is not None and (factor > 0).all():
                    rewritten = graphs.extract_subgraph(proto)
                    later_nodes = list(rewritten.graph.node[index + 1 :])
                    del rewritten.graph.node[index:]
                    margin = graphs.append_node(rewritten, "Add", producers[first].input[0], np.log(factor))
                    rewritten.graph.node.extend([make_node("Exp", [margin], node.output), *later_nodes])
                    return _move_factors_into_exp(graphs.extract_subgraph(rewritten))
    return proto


def _get_post_transform(node: pb.NodeProto) -> str | int:
    # An SVM's scores are pairwise, or go through Platt scaling first.
    is_plain = node.domain == "ai.onnx.ml" and node.op_type != "SVMClassifier"
    transform: str | int = get_attributes(node, "post_transform").get("post_transform", 0) if is_plain else 0
    return transform


def _unfuse_node(proto: pb.ModelProto, node: pb.NodeProto, link: str) -> list[pb.NodeProto]:
    """Make `node` output its raw scores, and return the nodes that apply `link` to them."""
    output = node.output[-1]
    raw = node.output[-1] = f"{output}/raw"
    node.attribute.remove(next(item for item in node.attribute if item.name == "post_transform"))
    class_counts = [len(item.strings or item.ints) for item in node.attribute if "classlabels" in item.name]
    if link != "both classes" or max(class_counts, default=0) != 2:
        return [make_node("Softmax" if link == "Softmax" else "Sigmoid", [raw], [output])]
    # With two classes, only the second raw score s is reliable: the first is −s or 1 − s.
    index, one, score, second, first = (f"{output}/{name}" for name in ("index", "one", "score", "second", "first"))
    proto.graph.initializer.append(make_tensor(index, np.array([1], np.int64)))
    proto.graph.initializer.append(make_tensor(one, np.array(1, np.float32)))
    return [
        make_node("Gather", [raw, index], [score], axis=1),
        make_node("Sigmoid", [score], [second]),
        make_node("Sub", [one, second], [first]),
        make_node("Concat", [first, second], [output], axis=1),
    ]

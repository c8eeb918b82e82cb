"""One run of a graph on one row, which gives the shape of every tensor and the value of every constant."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from synergy_cli.core.arrays import Array, Ints, Tensors, take_rows
from synergy_cli.core.errors import RowError
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.dependence import find_varying_tensors, list_value_sources
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import get_attributes, make_node, make_value_info, pb, to_array
from synergy_cli.model.session import Session, open_subgraph
from synergy_cli.model.structure.tensor_elements import TracedGraph

RESHAPING_OPS = frozenset({"Flatten", "Identity", "Reshape", "Squeeze", "Unsqueeze"})
LOOKUP_OPS = frozenset({"ArrayFeatureExtractor", "Gather", "GatherElements", "GatherND"})
SHAPE_PARAMETER_OPS = frozenset({"AffineGrid", "Col2Im", "DFT", "OneHot", "Pad", "Resize", "STFT", "TopK", "Upsample"})
"""Besides data movement and reductions: a later input of these can decide the output's shape."""


class Trace:
    def __init__(self, proto: pb.ModelProto, row: Tensors, is_batched: bool = True) -> None:
        self.proto = proto
        self._initializers = {tensor.name: tensor for tensor in proto.graph.initializer}
        names = [*graphs.get_producers(proto), *(item.values.name for item in proto.graph.sparse_initializer)]
        session = open_subgraph(proto, [*names, *(item.name for item in proto.graph.output)], optimize=False)
        copy_count = session.fixed_batch_size or 1
        try:
            self._values = _run_copies(session, row, copy_count)
        except RowError:  # A Squeeze without axes removes a batch of one.
            self._values = _run_copies(session, row, copy_count := 2)
        shapes = {name: value.shape for name, value in self._values.items() if isinstance(value, np.ndarray)}
        self.graph = TracedGraph(proto, shapes, copy_count, is_batched and session.fixed_batch_size is None)
        self.varying, self.nodes = find_varying_tensors(proto)
        self.dynamic = self._find_dynamic_tensors()
        """The tensors whose shape may depend on the inputs' values."""
        if self.dynamic:
            self.varying, self.nodes = find_varying_tensors(proto, list_sources=self.list_sources)

    def list_sources(self, node: pb.NodeProto) -> list[str]:
        """Return the tensors that affect the values of `node`, by their values or by a dynamic shape."""
        return list_value_sources(node) if self.dynamic.isdisjoint(node.input) else graphs.list_sources(node)

    def get_value(self, name: str) -> Array:
        if name not in self._values:
            self._values[name] = to_array(self._initializers[name])
        return self._values[name]

    def get_constant(self, node: pb.NodeProto, index: int) -> Array | None:
        """Return the input `index` of `node`, or None if it is absent or varies."""
        name = node.input[index] if index < len(node.input) else ""
        return self.get_value(name) if name and name not in self.varying else None

    def get_indices(self, name: str) -> Ints:
        """Return the flat index of each element of the tensor, in its shape."""
        value = self.get_value(name)
        return np.arange(value.size).reshape(value.shape)

    def get_axes(self, node: pb.NodeProto) -> list[int]:
        """Return the axes of a reduction whose parameters are constant."""
        rank, attributes = self.get_value(node.input[0]).ndim, get_attributes(node)
        axes = attributes.get("axes", self.get_constant(node, 1))
        if axes is None or not axes.size:
            return [] if attributes.get("noop_with_empty_axes") else list(range(rank))
        return sorted({axis % rank for axis in axes.ravel().tolist()})

    def list_moved_inputs(self, node: pb.NodeProto) -> Sequence[str]:
        """Return the inputs that `node` only copies, to indices that don't vary. Empty for any other node."""
        traits = get_traits(node)
        if Trait.CONCATENATION in traits:
            return node.input
        is_movement = Trait.DATA_MOVEMENT in traits or (bool(traits) and node.op_type == "Identity")
        return node.input[:1] if is_movement and self.varying.isdisjoint(node.input[1:]) else ()

    @cached_property
    def layer_counts(self) -> dict[str, int]:
        """Tensor → the most matrix products on a path through it, from an input to an output."""
        before, after = defaultdict[str, int](int), defaultdict[str, int](int)
        for node in self.nodes:
            count = max(before[name] for name in self.list_sources(node)) + (Trait.CONTRACTION in get_traits(node))
            before |= dict.fromkeys(node.output, count)
        for node in reversed(self.nodes):
            count = max(after[name] for name in node.output) + (Trait.CONTRACTION in get_traits(node))
            after |= {name: max(after[name], count) for name in node.input}
        return {name: count + after[name] for name, count in before.items()}

    def get_origins(self, node: pb.NodeProto, output: str) -> Ints:
        """Return [element] of `output`: its index in the concatenation of the moved inputs, or −1 for padding."""
        if node.op_type == "Concat":
            numbers: Ints = np.concatenate(self._number_inputs(node), get_attributes(node)["axis"])
        else:
            numbers = self._moved_numbers[output].astype(int)
        return numbers.ravel() - 1

    def open_nodes(self, nodes: Sequence[pb.NodeProto], feeds: Mapping[str, Array], outputs: Sequence[str]) -> Session:
        """Open a session of only `nodes`, which takes `feeds` in any shape."""
        model = pb.ModelProto(ir_version=self.proto.ir_version, opset_import=self.proto.opset_import)
        model.graph.node.extend(nodes)
        return open_subgraph(model, outputs, {name: value.dtype for name, value in feeds.items()}, optimize=False)

    def _number_inputs(self, node: pb.NodeProto) -> list[Ints]:
        """Number the elements of the moved inputs from 1, as FeatureVectorizer pads with 0."""
        indices = [self.get_indices(name) for name in self.list_moved_inputs(node)]
        starts = np.cumsum([1, *(item.size for item in indices)])
        return [np.asarray(item + start) for item, start in zip(indices, starts, strict=False)]

    @cached_property
    def _moved_numbers(self) -> dict[str, Array]:
        """Run all data movement on numbered elements. One session is much faster than one for each node."""
        nodes, feeds = [], dict[str, Array]()
        for index, node in enumerate(self.nodes):
            is_needed = node.op_type not in (*RESHAPING_OPS, "Concat") and self.dynamic.isdisjoint(node.output)
            if is_needed and (numbers := self._number_inputs(node)):
                moved = {f"synergy/moved/{index}/{position}": item for position, item in enumerate(numbers)}
                parameters = node.input[len(moved) :]
                feeds |= moved | {name: self.get_value(name) for name in parameters if name}
                nodes.append(make_node(node.op_type, [*moved, *parameters], node.output, domain=node.domain))
                nodes[-1].attribute.extend(node.attribute)
        outputs = [name for node in nodes for name in node.output if name]
        return dict(zip(outputs, self.open_nodes(nodes, feeds, outputs).run_feeds(feeds), strict=True))

    def _find_dynamic_tensors(self) -> set[str]:
        sources = {name for node in self.nodes if self._may_have_dynamic_shape(node) for name in node.output if name}
        if not sources:
            return set()
        static_names = self._infer_static_tensors(find_varying_tensors(self.proto, sources, graphs.list_sources)[0])
        return find_varying_tensors(
            self.proto, sources - static_names, graphs.list_sources, lambda node, _: static_names >= set(node.output)
        )[0]

    def _may_have_dynamic_shape(self, node: pb.NodeProto) -> bool:
        traits = get_traits(node)
        if not traits or Trait.CONTROL_FLOW in traits or node.op_type in ("StringNormalizer", "Tokenizer"):
            return not is_distance_scan(node)
        is_movement = Trait.DATA_MOVEMENT in traits and node.op_type not in LOOKUP_OPS
        has_shape_parameters = is_movement or node.op_type in SHAPE_PARAMETER_OPS or node.op_type.startswith("Reduce")
        return has_shape_parameters and not self.varying.isdisjoint(node.input[1:])

    def _infer_static_tensors(self, candidates: set[str]) -> set[str]:
        """Return the tensors whose shapes onnx can infer from those of the tensors outside `candidates`."""
        model = graphs.extract_subgraph(self.proto)
        model.graph.ClearField("input")
        model.graph.ClearField("output")
        computed_names = graphs.get_producers(model)
        for name, shape in self.graph.shapes.items():
            if name not in candidates:
                values = model.graph.value_info if name in computed_names else model.graph.input
                values.append(make_value_info(name, self._values[name].dtype, shape))
        types = {item.name: item.type.tensor_type for item in pb.shape_inference.infer_shapes(model).graph.value_info}
        return {
            name
            for name, item in types.items()
            if item.HasField("shape")
            and tuple(dim.dim_value or -1 for dim in item.shape.dim) == self.graph.shapes.get(name)
        }


def _run_copies(session: Session, row: Tensors, copy_count: int) -> dict[str, Array]:
    tensors = take_rows(row, np.zeros(copy_count, int))
    inputs = {
        item.name: tensors[item.name][0, ...] if item.batch_size == 0 else tensors[item.name] for item in session.inputs
    }
    names = [item.name for item in session.proto.graph.output]
    return inputs | dict(zip(names, session.run_feeds(inputs), strict=True))


def is_distance_scan(node: pb.NodeProto) -> bool:
    """Return whether `node` is skl2onnx's loop for squared distances: [center, row] from the rows and the centers."""
    if node.op_type != "Scan" or len(node.input) != 2 or len(node.output) != 2:
        return False
    attributes, [body] = get_attributes(node), graphs.list_subgraphs(node)
    if attributes.keys() != {"body", "num_scan_inputs"} or attributes["num_scan_inputs"] != 1:
        return False
    model = pb.ModelProto(graph=body)
    producers = graphs.get_producers(model)

    def find_source(name: str) -> str:
        return find_source(producers[name].input[0]) if producers.get(name, node).op_type == "Identity" else name

    state, distances = (find_source(item.name) for item in body.output)
    reduction = producers.get(distances, node)
    if state != body.input[0].name or reduction.op_type != "ReduceSumSquare":
        return False
    difference, attributes = producers.get(reduction.input[0], node), get_attributes(reduction)
    axes = graphs.get_constant(model, reduction.input[1]) if reduction.input[1:] else attributes.get("axes")
    is_difference = difference.op_type == "Sub" and set(difference.input) == {item.name for item in body.input}
    return is_difference and attributes.get("keepdims") == 0 and axes is not None and axes.tolist() in ([1], [-1])

"""Structural checks that the rows of a batch are independent."""

from collections.abc import Iterator, Mapping
from math import prod

import numpy as np

from synergy_cli.core.arrays import Tensors, take_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.dependence import find_varying_tensors
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import get_attributes, pb
from synergy_cli.model.session import open_subgraph
from synergy_cli.model.signature import get_graph_inputs

TRACED_BATCH_SIZES = (2, 3)
Shapes = Mapping[str, tuple[int, ...]]


def keeps_batch_axis_first(proto: pb.ModelProto) -> bool:
    """Return whether no operator moves the first axis or combines along an axis. This needs no shapes."""
    varying, nodes = find_varying_tensors(proto)
    return all(_keeps_first_axis(proto, node, [name in varying for name in node.input]) for node in nodes)


def never_combines_rows(proto: pb.ModelProto, validation_inputs: Tensors) -> bool:
    """Return whether every operator is classified, and none works along the traced batch axis."""
    _, nodes = find_varying_tensors(proto)
    bodies = [body for node in nodes for body in _iter_bodies(proto, node)]
    inner_nodes = [node for body in bodies for node in body.graph.node if not node.op_type.startswith("Constant")]
    function_names = {function.name for function in proto.functions}
    if not all(get_traits(node) or node.op_type in function_names for node in nodes + inner_nodes):
        return False
    # Tensors inside a subgraph can't be traced, so there the batch is taken to be the first axis.
    for body in bodies:
        if any(Trait.ALONG_AXES in get_traits(node) and 0 in _get_axes(body, node) for node in body.graph.node):
            return False
    fixed_batch_size = max(item.batch_size or 0 for item in get_graph_inputs(proto))
    names = [item.name for item in get_graph_inputs(proto)]
    names += [name for node in nodes for name in node.output if name]
    try:
        batch_sizes = (fixed_batch_size,) if fixed_batch_size else TRACED_BATCH_SIZES
        traces = _trace_shapes(proto, names, validation_inputs, batch_sizes)
    except SynergyError:
        return False
    shapes = traces[0]
    if fixed_batch_size:
        batch_axes = {name: np.flatnonzero(np.equal(shapes[name], fixed_batch_size))[:1] for name in names}
        has_batch_axis = all(prod(shape) % fixed_batch_size == 0 for shape in shapes.values())
    else:
        batch_axes = {name: np.flatnonzero(np.not_equal(shapes[name], traces[1][name])) for name in names}
        has_batch_axis = all(len(axes) == 1 for axes in batch_axes.values())
    return has_batch_axis and not any(
        _combines_axis(proto, node, int(axis), len(shapes[node.input[0]]))
        for node in nodes
        for axis in batch_axes.get(node.input[0], ())
    )


def _iter_bodies(proto: pb.ModelProto, node: pb.NodeProto) -> Iterator[pb.ModelProto]:
    """Yield the subgraphs and function bodies that `node` runs, each as a model with its own constants."""
    functions = (pb.GraphProto(node=function.node) for function in proto.functions if function.name == node.op_type)
    for graph in (*graphs.list_subgraphs(node), *functions):
        yield pb.ModelProto(graph=graph)
        yield from (body for inner in graph.node for body in _iter_bodies(proto, inner))


def _keeps_first_axis(proto: pb.ModelProto, node: pb.NodeProto, is_varying: list[bool]) -> bool:
    traits, attributes = get_traits(node), get_attributes(node, "axis", "perm", "transA")
    if node.op_type == "Gather" and not is_varying[0]:
        return bool(attributes.get("axis", 0) == 0)
    if traits & (Trait.ELEMENTWISE | Trait.PER_ROW):
        return True
    if Trait.CONCATENATION in traits:
        return bool(attributes["axis"] != 0)
    if not traits or any(is_varying[1:]):
        return False
    match node.op_type:
        case "MatMul" | "Gemm":
            return not attributes.get("transA")
        case "Reshape":
            shape = graphs.get_constant(proto, node.input[1])
            return shape is not None and shape[:1].tolist() in ([-1], [0])
        case "Transpose":
            return bool(attributes.get("perm", [1])[0] == 0)
        case "Flatten":
            return bool(attributes.get("axis", 1) > 0)
        case "Gather" | "Slice" | "Split" | "Squeeze" | "Unsqueeze":
            return 0 not in _get_axes(proto, node)
    return False


def _get_axes(proto: pb.ModelProto, node: pb.NodeProto) -> list[int]:
    """Return the axes that `node` works along. [0] also stands for all axes, or for unknown ones."""
    attributes = get_attributes(node, "axis", "axes")
    if attributes:
        return list(np.ravel(*attributes.values())) or [0]
    if node.op_type.endswith(("Softmax", "Hardmax", "Normalization", "TopK")):
        return [0] if node.op_type == "MeanVarianceNormalization" else [-1]
    if node.op_type.startswith(("Reduce", "Cum", "Squeeze", "Unsqueeze", "Slice")):
        names = node.input[3:4] if node.op_type == "Slice" else node.input[1:2]
        axes = graphs.get_constant(proto, names[0]) if names else None
        return [0] if axes is None else list(axes.ravel()) or [0]
    return [0]


def _combines_axis(proto: pb.ModelProto, node: pb.NodeProto, axis: int, rank: int) -> bool:
    """Return whether `node` combines values along `axis` of its first input."""
    traits = get_traits(node)
    if Trait.RECURRENT in traits:
        return bool(axis != 1 - get_attributes(node, "layout").get("layout", 0))
    if Trait.ALONG_AXES in traits:
        return axis in (index % rank for index in _get_axes(proto, node))
    return Trait.PER_ROW in traits and axis != 0


def _trace_shapes(
    proto: pb.ModelProto, names: list[str], validation_inputs: Tensors, batch_sizes: tuple[int, ...]
) -> list[Shapes]:
    traced = graphs.extract_subgraph(proto, names)
    shape_names = [graphs.append_node(traced, "Shape", name) for name in names]
    session = open_subgraph(traced, shape_names, optimize=False)
    runs = (session.run_raw(take_rows(validation_inputs, np.zeros(size, int))) for size in batch_sizes)
    return [{name: tuple(shape) for name, shape in zip(names, shapes, strict=True)} for shapes in runs]

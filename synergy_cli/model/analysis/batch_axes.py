"""Finding the batch axis of a graph's inputs and outputs, and moving it to the front."""

import re
from collections.abc import Mapping
from contextlib import suppress

import numpy as np

from synergy_cli.core.arrays import Array, Tensors
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import DTYPES, make_node, make_tensor, pb
from synergy_cli.model.session import Session, open_subgraph
from synergy_cli.model.signature import CACHE_PREFIX

BATCH_NAME = re.compile(r".*batch.*|n|b|bs|bsz", re.IGNORECASE)
TRIAL_BATCH_SIZE = 3
TRIAL_LENGTH, TRIAL_IMAGE_SIZE = 8, 64
"""Lengths of the other dynamic axes of a trial input."""

Dimension = int | str
"""A fixed length, or the name of a dynamic axis, which may be empty."""
Shapes = Mapping[str, list[Dimension]]
BatchAxes = Mapping[str, int | None]
"""Input name → its batch axis, or None if the input has no batch axis."""


def move_batch_axes_first(proto: pb.ModelProto) -> None:
    """Declare every input with its batch axis first, and restore its layout inside the graph.

    If the declared shapes are ambiguous, an axis is the batch axis only if permuting it permutes the output.
    """
    weight_names = {tensor.name for tensor in proto.graph.initializer}
    inputs = [value for value in proto.graph.input if value.name not in weight_names]
    shapes = {value.name: _get_dimensions(value) for value in inputs}
    main_shape = max(shapes.values(), key=len, default=[])
    if len(main_shape) < 2 or not _is_ambiguous(proto, shapes, main_shape):
        return
    with suppress(SynergyError, KeyError):  # A graph that can't run on trial values keeps its layout.
        dtypes = {value.name: DTYPES[value.type.tensor_type.elem_type] for value in inputs}
        session = open_subgraph(proto, _list_tensor_outputs(proto), optimize=False)
        batch_axes = _choose_batch_axes(session, shapes, main_shape, dtypes)
        for value in inputs:
            if batch_axes[value.name] != 0 and len(shapes[value.name]) > 1:
                _redeclare_input(proto, value, batch_axes[value.name])


def find_permuted_axis(output: Array, rolled_output: Array, row_count: int) -> int | None:
    """Return the axis of `output` that was rolled by one when the `row_count` input rows were, if any."""
    finite = np.abs(output[np.isfinite(output)], dtype=float)
    tolerance = (1e-2 if output.dtype == np.float16 else 1e-4) * finite.max(initial=0)
    for axis, length in enumerate(output.shape):
        if length == row_count or (axis == 0 and length % row_count == 0):
            expected = np.roll(output, length // row_count, axis)
            if np.allclose(expected, rolled_output, rtol=0, atol=tolerance, equal_nan=True):
                return axis
    return None


def move_output_axis_first(proto: pb.ModelProto, axis: int, rank: int) -> pb.ModelProto:
    output = proto.graph.output[0].name
    subgraph = graphs.extract_subgraph(proto, [output])
    permutation = [axis, *(other for other in range(rank) if other != axis)]
    return graphs.extract_subgraph(subgraph, [graphs.append_node(subgraph, "Transpose", output, perm=permutation)])


def _get_dimensions(value: pb.ValueInfoProto) -> list[Dimension]:
    return [dim.dim_value if dim.dim_value > 0 else dim.dim_param for dim in value.type.tensor_type.shape.dim]


def _is_named_batch(dimension: Dimension) -> bool:
    return isinstance(dimension, str) and bool(BATCH_NAME.fullmatch(dimension))


def _is_ambiguous(proto: pb.ModelProto, shapes: Shapes, main_shape: list[Dimension]) -> bool:
    if any(name.startswith(CACHE_PREFIX) for name in shapes):  # Trial lengths would not match the attention mask's.
        return False
    if any(Trait.RECURRENT in get_traits(node) for node in graphs.iter_nodes(proto)):
        return True
    first_dimension, *other_dimensions = main_shape
    is_dynamic = [isinstance(dimension, str) for dimension in other_dimensions]
    if isinstance(first_dimension, int):
        return first_dimension > 1 or any(map(_is_named_batch, other_dimensions))
    if _is_named_batch(first_dimension):
        return any(shape and shape[0] != first_dimension and first_dimension in shape for shape in shapes.values())
    return any(is_dynamic) or (len(main_shape) == 3 and other_dimensions[0] == 1)


def _list_tensor_outputs(proto: pb.ModelProto) -> list[str]:
    """List the outputs, with each ZipMap or sequence replaced by its tensors."""
    producers = graphs.get_producers(proto)

    def unwrap_tensors(name: str) -> list[str]:
        node = producers.get(name)
        if node is None or node.op_type not in ("Identity", "ZipMap", "SequenceConstruct"):
            return [name]
        return [tensor for source in node.input for tensor in unwrap_tensors(source)]

    return [tensor for value in proto.graph.output for tensor in unwrap_tensors(value.name)]


def _choose_batch_axes(
    session: Session, shapes: Shapes, main_shape: list[Dimension], dtypes: Mapping[str, np.dtype]
) -> BatchAxes:
    """Try an axis that is named as the batch first, and then the others in order."""
    has_run = False
    for axis in sorted(range(len(main_shape)), key=lambda axis: not _is_named_batch(main_shape[axis])):
        batch_axes = {name: _match_axis(shape, axis, main_shape[axis]) for name, shape in shapes.items()}
        with suppress(RowError):
            if main_shape[axis] == 1 or _is_batch_axis(session, shapes, dtypes, batch_axes, main_shape[axis]):
                return batch_axes
            has_run = True
    if not has_run:
        raise RowError("the model rejects every trial input")
    return dict.fromkeys(shapes)


def _match_axis(shape: list[Dimension], axis: int, dimension: Dimension) -> int | None:
    """Return the axis of `shape` that corresponds to the main input's `axis`."""
    if shape[axis : axis + 1] == [dimension]:
        return axis
    if dimension in shape:
        return shape.index(dimension)
    # Exporters often give each input's batch axis a different name.
    dynamic_axes = [index for index, other in enumerate(shape) if isinstance(other, str)]
    if isinstance(dimension, int) or not dynamic_axes:
        return None
    return axis if axis in dynamic_axes else dynamic_axes[0]


def _is_batch_axis(
    session: Session, shapes: Shapes, dtypes: Mapping[str, np.dtype], batch_axes: BatchAxes, dimension: Dimension
) -> bool:
    rng = np.random.default_rng(0)
    row_count = dimension if isinstance(dimension, int) else TRIAL_BATCH_SIZE
    feeds, rolled_feeds = {}, {}
    for name, shape in shapes.items():
        batch_axis = batch_axes[name]
        other_length = TRIAL_IMAGE_SIZE if len(shape) > 3 else TRIAL_LENGTH
        lengths = [
            row_count if index == batch_axis else length if isinstance(length, int) else other_length
            for index, length in enumerate(shape)
        ]
        # 0 and 1 are valid ids, mask values and token types.
        values = rng.uniform(0.1, 1, lengths) if dtypes[name].kind == "f" else rng.random(lengths) < 0.6
        feeds[name] = np.asarray(values).astype(str if dtypes[name].hasobject else dtypes[name])
        rolled_feeds[name] = feeds[name] if batch_axis is None else np.roll(feeds[name], 1, batch_axis)
    pairs = zip(_compute_float_outputs(session, feeds), _compute_float_outputs(session, rolled_feeds), strict=True)
    return any(find_permuted_axis(output, rolled, row_count) is not None for output, rolled in pairs)


def _compute_float_outputs(session: Session, feeds: Tensors) -> list[Array]:
    outputs = session.run_feeds({item.name: feeds[item.name] for item in session.inputs})
    return [output for output in outputs if isinstance(output, np.ndarray) and output.dtype.kind == "f"]


def _redeclare_input(proto: pb.ModelProto, value: pb.ValueInfoProto, batch_axis: int | None) -> None:
    inner_name = f"{value.name}/original_layout"
    for node in graphs.iter_nodes(proto):
        node.input[:] = [inner_name if name == value.name else name for name in node.input]
    shape = value.type.tensor_type.shape
    dims = [pb.TensorShapeProto.Dimension.FromString(dim.SerializeToString()) for dim in shape.dim]
    if batch_axis is None:
        dims.insert(0, pb.TensorShapeProto.Dimension(dim_value=1))
        proto.graph.initializer.append(make_tensor(f"{inner_name}/index", np.array(0, np.int64)))
        restore_node = make_node("Gather", [value.name, f"{inner_name}/index"], [inner_name])
    else:
        permutation = list(range(1, len(dims)))
        permutation.insert(batch_axis, 0)
        dims.insert(0, dims.pop(batch_axis))
        restore_node = make_node("Transpose", [value.name], [inner_name], perm=permutation)
    shape.ClearField("dim")
    shape.dim.extend(dims)
    proto.graph.node.insert(0, restore_node)

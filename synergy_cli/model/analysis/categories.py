"""Detection of the input elements that a model treats as categories, and of their known values."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Ints, Tensors, flatten_rows, split_range
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.op_traits import VALUE_PRESERVING_OPS
from synergy_cli.model.graph.protos import get_attributes, pb
from synergy_cli.model.session import open_subgraph

ENCODER_OPS = ("OneHotEncoder", "LabelEncoder", "CategoryMapper", "OneHot")
EQUALITY_MODES = ("BRANCH_EQ", "BRANCH_NEQ", 4, 5, 6)
"""By name before opset 5 of ai.onnx.ml, and by number since; 6 tests for membership."""
MEMBERSHIP_MODE = 6
MAX_ELEMENTS = 2**12
KEY_ATTRIBUTES = ("cats_strings", "keys_strings", "cats_int64s", "keys_int64s", "keys_floats", "keys_tensor")


@dataclass
class KnownValues:
    """The values that the encoders of one input element accept."""

    categories: set[Any] = field(default_factory=set)
    code_count: int = 0
    """An embedding or OneHot takes the integers below this."""
    tested_codes: set[float] = field(default_factory=set)
    """The codes that trees test for equality. The training data may have had others."""


def find_known_values(proto: pb.ModelProto | None, example: Tensors) -> dict[int, KnownValues]:
    """Return element index, across all inputs → known values, for elements that reach an encoder unchanged."""
    if proto is None or sum(tensor.size for tensor in example.values()) > MAX_ELEMENTS:
        return {}
    known_values: dict[int, KnownValues] = defaultdict(KnownValues)
    producers = graphs.get_producers(proto)
    for tensor, columns in _iter_encoders(proto, producers):
        upstream_ops = {
            producers[name].op_type for name in graphs.find_upstream_tensors(proto, [tensor]) if name in producers
        }
        is_text = any(isinstance(value, str) for values in columns.values() for value in values.categories)
        # A string marker in the tensor proves the data flow. A numeric marker could also be a computed value.
        if is_text or upstream_ops <= VALUE_PRESERVING_OPS:
            for column, element in _trace_elements(proto, tensor, example, is_text).items():
                if values := columns.get(None) or columns.get(column):
                    known_values[element].categories |= values.categories
                    known_values[element].tested_codes |= values.tested_codes
                    known_values[element].code_count = max(known_values[element].code_count, values.code_count)
    return dict(known_values)


def _iter_encoders(
    proto: pb.ModelProto, producers: dict[str, pb.NodeProto]
) -> Iterator[tuple[str, dict[int | None, KnownValues]]]:
    """Yield each encoder's input tensor and its known values by column. The key None means all columns."""
    shapes = {tensor.name: tensor.dims for tensor in proto.graph.initializer}
    for node in proto.graph.node:
        if node.op_type in ("OneHotEncoder", "LabelEncoder", "CategoryMapper"):
            # CategoryMapper has both lists, and the input's type decides which one holds the keys.
            for keys in get_attributes(node, *KEY_ATTRIBUTES).values():
                yield node.input[0], {None: KnownValues(set(np.asarray(keys, object).ravel().tolist()))}
        elif node.op_type == "OneHot" and (depth := graphs.get_constant(proto, node.input[1])) is not None:
            yield node.input[0], {None: KnownValues(code_count=int(depth.item()))}
        elif node.op_type == "Gather" and node.input[0] in shapes and node.input[1] not in shapes:
            if node.input[1] not in producers or producers[node.input[1]].op_type != "Constant":
                code_count = shapes[node.input[0]][get_attributes(node).get("axis", 0)]
                yield node.input[1], {None: KnownValues(code_count=code_count)}
        elif node.op_type.startswith("TreeEnsemble") and (columns := _find_tested_codes(node)):
            yield node.input[0], columns


def _find_tested_codes(node: pb.NodeProto) -> dict[int | None, KnownValues]:
    """Return the tested codes of the columns that the trees only test for equality."""
    # Searching the bytes avoids decoding the modes of an ensemble without categorical splits.
    modes = next((item for item in node.attribute if item.name == "nodes_modes"), None)
    if modes is None or (modes.strings and not re.search(rb"BRANCH_N?EQ", modes.SerializeToString())):
        return {}
    threshold_names = ("nodes_splits", "nodes_values_as_tensor", "nodes_values")
    attributes = get_attributes(node, "nodes_modes", "nodes_featureids", "membership_values", *threshold_names)
    mode_array, columns = np.asarray(attributes["nodes_modes"]), attributes["nodes_featureids"]
    thresholds = next(attributes[name] for name in threshold_names if name in attributes)
    is_equality = np.array([mode in EQUALITY_MODES for mode in mode_array.tolist()], bool)
    is_leaf = mode_array.astype(str) == "LEAF"
    is_membership = mode_array.astype(str) == str(MEMBERSHIP_MODE)
    values_by_column: dict[int | None, KnownValues] = {
        column: KnownValues(tested_codes=set(thresholds[is_equality & ~is_membership & (columns == column)].tolist()))
        for column in np.setdiff1d(columns[is_equality], columns[~is_equality & ~is_leaf]).tolist()
    }
    members = attributes.get("membership_values", np.empty(0))  # one set for each node, ended by NaN
    member_sets = np.split(members, np.flatnonzero(np.isnan(members)))
    for column, codes in zip(columns[is_membership].tolist(), member_sets, strict=False):
        if column in values_by_column:
            values_by_column[column].tested_codes.update(codes[~np.isnan(codes)].tolist())
    return values_by_column


def _trace_elements(proto: pb.ModelProto, tensor: str, example: Tensors, is_text: bool) -> dict[int, int]:
    """Return column of `tensor` → the input element that it copies, by giving each element a unique marker."""
    marked_inputs, start = dict(example), 0
    element_by_marker: dict[Any, int] = {}
    for name, values in example.items():
        indices = range(start, start + values.size)
        start = indices.stop
        if values.dtype.kind in ("O" if is_text else "fiu"):
            markers: Array = np.array([f"Cell {index}" if is_text else index + 2 for index in indices])
            marked_inputs[name] = markers.astype(values.dtype).reshape(values.shape)
            element_by_marker |= dict(zip(markers.tolist(), indices, strict=True))
    with suppress(SynergyError):
        if tensor in marked_inputs:
            outputs = marked_inputs[tensor]
        else:
            session = open_subgraph(proto, [tensor], optimize=False)
            if any(item.name not in marked_inputs for item in session.inputs):
                return {}
            outputs = session.run(marked_inputs)[0]
        indexed_values = enumerate(outputs.ravel().tolist())
        return {column: element_by_marker[value] for column, value in indexed_values if value in element_by_marker}
    return {}


def find_categorical_elements(proto: pb.ModelProto | None, example: Tensors) -> Bools:
    """Return [element], across all inputs: whether it reaches an equality test or a lookup unchanged."""
    widths = [flatten_rows(tensor).shape[1] for tensor in example.values()]
    is_categorical = np.zeros(sum(widths), bool)
    if proto is None or len(is_categorical) > MAX_ELEMENTS or not (uses := _find_categorical_uses(proto)):
        return is_categorical
    # Set each numeric element to 0 and then 1. A column that copies it takes exactly those values.
    for tensor, columns in uses.items():
        with suppress(SynergyError):
            session = open_subgraph(proto, [tensor])
            start = 0
            for name, width in zip(example, widths, strict=True):
                if example[name].dtype.kind in "fiu" and name in {item.name for item in session.inputs}:
                    for element_slice in split_range(width, 256):
                        inputs = (_perturb_each_element(example, name, element_slice, value) for value in (0, 1))
                        at_zero, at_one = (session.run_first(points)[:, columns] for points in inputs)
                        is_categorical[start:][element_slice] |= ((at_zero == 0) & (at_one == 1)).any(axis=1)
                start += width
    return is_categorical


def _perturb_each_element(example: Tensors, name: str, element_slice: slice, value: int) -> Tensors:
    point_count = element_slice.stop - element_slice.start
    points = {key: tensor.repeat(point_count, axis=0) for key, tensor in example.items()}
    flatten_rows(points[name])[np.arange(point_count), np.arange(element_slice.start, element_slice.stop)] = value
    return points


def _find_categorical_uses(proto: pb.ModelProto) -> dict[str, Ints | slice]:
    """Return tensor name → its columns that are used as categories."""
    constants = {tensor.name for tensor in proto.graph.initializer}
    constants |= {node.output[0] for node in proto.graph.node if node.op_type == "Constant"}
    uses: dict[str, Ints | slice] = {}
    for node in proto.graph.node:
        variable_inputs = [name for name in node.input if name not in constants]
        if node.op_type.startswith("TreeEnsemble"):
            attributes = get_attributes(node, "nodes_modes", "nodes_featureids")
            is_equality = [mode in EQUALITY_MODES for mode in attributes.get("nodes_modes", ())]
            if any(is_equality):
                uses[node.input[0]] = np.unique(attributes["nodes_featureids"][is_equality])
        elif len(variable_inputs) == 1 and (
            node.op_type in (*ENCODER_OPS, "Equal")
            or (node.op_type == "Gather" and variable_inputs[0] == node.input[1])
        ):
            uses[variable_inputs[0]] = slice(None)
    return uses

"""Assembly of a graph from its inputs, category encoders, other converters' graphs and a link."""

import json
from collections.abc import Sequence
from typing import Any

import numpy as np

from synergy_cli.conversion.columns import MISSING_TEXT, Column, TableSchema
from synergy_cli.conversion.source_model import ConversionError
from synergy_cli.core.arrays import Array
from synergy_cli.model.graph.graphs import append_node, extract_subgraph, get_opsets
from synergy_cli.model.graph.protos import make_node, make_tensor, pb
from synergy_cli.model.links import Link, compute_normalized_sigmoids, compute_sigmoid, compute_softmax
from synergy_cli.version import __version__

IR_VERSION, OPSET = 9, 18
ML_DOMAIN, ML_OPSET = "ai.onnx.ml", 4
"""The first version in which LabelEncoder takes float64 keys."""
MARGIN_TENSOR = "synergy/margin"
LINK_OPS = {compute_sigmoid: "Sigmoid", compute_softmax: "Softmax", np.exp: "Exp"}


def create_graph(schema: TableSchema) -> pb.ModelProto:
    """Return a graph with the inputs and column names of `schema`, and no nodes."""
    proto = pb.ModelProto(ir_version=IR_VERSION, producer_name="synergy", producer_version=__version__)
    proto.opset_import.add(domain="", version=OPSET)
    proto.opset_import.add(domain=ML_DOMAIN, version=ML_OPSET)
    proto.graph.name = "converted"
    proto.graph.input.extend(_make_value_info(item.name, item.dtype, *item.shape) for item in schema.signature.inputs)
    if names := schema.signature.feature_names:
        proto.metadata_props.add(key="feature_names", value=json.dumps(names))
    return proto


def append_matrix(proto: pb.ModelProto, schema: TableSchema) -> str:
    """Return the float64 tensor [row, column] of all inputs, with each encoded column as its codes."""
    if not schema.is_columnar:
        return str(proto.graph.input[0].name)
    return append_node(proto, "Concat", *(_append_encoder(proto, column) for column in schema.columns), axis=1)


def _append_encoder(proto: pb.ModelProto, column: Column) -> str:
    if not column.is_encoded:
        if column.is_text:
            raise ConversionError(f"The column '{column.name}' is text, but the model stores no categories for it.")
        return column.name
    codes: dict[Any, float] = {value: code for code, value in enumerate(column.categories or ())}
    if column.is_text:  # Without its own key, a missing value would be read as a category such as "None".
        keys = {"keys_strings": list(codes := {MISSING_TEXT: np.nan} | {str(key): codes[key] for key in codes})}
    else:
        keys = {"keys_tensor": make_tensor("keys", np.array(list(codes), float))}  # type: ignore[dict-item]
    values, default = (
        make_tensor("codes", np.array(list(codes.values()), float)),
        make_tensor("nan", np.array([np.nan])),
    )
    return append_node(
        proto, "LabelEncoder", column.name, domain=ML_DOMAIN, values_tensor=values, default_tensor=default, **keys
    )


def append_cast(proto: pb.ModelProto, tensor: str, dtype: type[np.generic]) -> str:
    return append_node(proto, "Cast", tensor, to=pb.helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


def append_graph(proto: pb.ModelProto, other: pb.ModelProto, inputs: Sequence[str]) -> list[pb.ValueInfoProto]:
    """Append the nodes of `other`, fed by the tensors `inputs`. Return its outputs."""
    graph = pb.compose.add_prefix_graph(other.graph, f"synergy/{len(proto.graph.node)}/")
    for source, target in zip(inputs, graph.input, strict=True):
        proto.graph.node.append(make_node("Identity", [source], [target.name]))
    proto.graph.node.extend(graph.node)
    proto.graph.initializer.extend(graph.initializer)
    for domain, version in get_opsets(other).items():
        if domain not in get_opsets(proto):
            proto.opset_import.add(domain=domain, version=version)
    return list(graph.output)


def append_link(proto: pb.ModelProto, margin: str, width: int, link: Link | None, classes: Array | None) -> None:
    """Add the outputs for `margin` [row, `width`]: `prediction`, or `label` and `probabilities`."""
    proto.graph.node.append(make_node("Identity", [margin], [MARGIN_TENSOR]))
    scores = MARGIN_TENSOR
    if link and link.function is compute_normalized_sigmoids:
        scores = append_node(proto, "LpNormalization", append_node(proto, "Sigmoid", scores), axis=1, p=1)
    elif link:
        scores = append_node(proto, LINK_OPS[link.function], scores)
    if classes is None:
        add_output(proto, "prediction", scores, np.dtype(np.float32), width)
        return
    if width == 1:
        first = append_node(proto, "Sub", np.array(1 if link else 0, np.float32), scores)
        scores = append_node(proto, "Concat", first, scores, axis=1)
    labels = classes.astype(np.int64) if classes.dtype.kind in "iu" else classes.astype(str).astype(object)
    index = append_node(proto, "ArgMax", scores, axis=1, keepdims=0)
    add_output(proto, "label", append_node(proto, "Gather", labels, index), labels.dtype)
    add_output(proto, "probabilities", scores, np.dtype(np.float32), len(classes))


def add_output(proto: pb.ModelProto, name: str, tensor: str, dtype: np.dtype[Any], *shape: int | None) -> None:
    while any(item.name == name for item in proto.graph.input):  # a column may have the name
        name += "_"
    proto.graph.node.append(make_node("Identity", [tensor], [name]))
    proto.graph.output.append(_make_value_info(name, dtype, *shape))


def remove_unused_nodes(proto: pb.ModelProto) -> None:
    nodes = extract_subgraph(proto).graph.node
    proto.graph.ClearField("node")
    proto.graph.node.extend(nodes)


def _make_value_info(name: str, dtype: np.dtype[Any], *shape: int | None) -> pb.ValueInfoProto:
    return pb.helper.make_tensor_value_info(name, pb.helper.np_dtype_to_tensor_dtype(dtype), ["batch", *shape])

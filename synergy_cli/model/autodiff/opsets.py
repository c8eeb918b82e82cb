"""Convert a graph to one opset and one float type, so that each rule needs one variant."""

import numpy as np

from synergy_cli.model.analysis.graph_smoothness import FLOATS
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.builder import GraphBuilder, get_float_type
from synergy_cli.model.graph.protos import get_attributes, make_tensor, pb, to_array

OPSET = 18
REDUCTIONS = ["Mean", "Max", "Min", "Prod", "L1", "L2", "SumSquare", "LogSum", "LogSumExp"]
ATTRIBUTES_MOVED_TO_INPUTS = {
    "ReduceSum": ("axes",),
    "Squeeze": ("axes",),
    "Unsqueeze": ("axes",),
    "Split": ("split",),
    "Slice": ("starts", "ends", "axes"),
    "Pad": ("pads", "value"),
    "Clip": ("min", "max"),
    "Dropout": ("ratio",),
} | {f"Reduce{kind}": ("axes",) for kind in REDUCTIONS}
"""Operator → the attributes of older opsets that are now its inputs after the first."""


def upgrade_opset(builder: GraphBuilder) -> None:
    """Upgrade the builder's graph to OPSET, if it is older."""
    proto = builder.proto
    version = graphs.get_opsets(proto)[""]
    if version >= OPSET:
        return

    def move_attributes(builder: GraphBuilder, node: pb.NodeProto) -> None:
        names = ATTRIBUTES_MOVED_TO_INPUTS[node.op_type]
        if attributes := get_attributes(node, *names):
            node.input.extend(builder.add_constant(attributes[name]) if name in attributes else "" for name in names)
            remaining = [item for item in node.attribute if item.name not in names]
            node.ClearField("attribute")
            node.attribute.extend(remaining)
        if node.op_type == "Split" and len(node.input) == 1:
            node.attribute.add(name="num_outputs", type=pb.AttributeProto.INT, i=len(node.output))

    def lower_legacy_softmax(builder: GraphBuilder, node: pb.NodeProto) -> str:
        flat = builder("Flatten", node.input[0], axis=get_attributes(node).get("axis", 1))
        return builder("Reshape", builder(node.op_type, flat), builder("Shape", node.input[0]))

    legacy_lowerings = dict.fromkeys(("Softmax", "LogSoftmax"), lower_legacy_softmax) if version < 13 else {}
    builder.rewrite_nodes(dict.fromkeys(ATTRIBUTES_MOVED_TO_INPUTS, move_attributes) | legacy_lowerings)
    proto.ir_version = max(proto.ir_version, 8)
    for item in proto.opset_import:
        if item.domain == "":
            item.version = OPSET


def convert_float_type(proto: pb.ModelProto, dtype: type[np.floating]) -> None:
    """Convert every float tensor to `dtype`, in place."""
    type_code = get_float_type(dtype)
    for tensor in graphs.iter_tensors(proto):
        if tensor.data_type in FLOATS and tensor.data_type != type_code:
            tensor.CopyFrom(make_tensor(tensor.name, to_array(tensor).astype(dtype)))
    for value in proto.graph.input:
        if value.type.tensor_type.elem_type in FLOATS:
            value.type.tensor_type.elem_type = type_code
    for node in graphs.iter_nodes(proto):
        for item in node.attribute:
            if node.op_type == "Cast" and item.name == "to" and item.i in FLOATS:
                item.i = type_code
            elif node.op_type == "Constant" and item.name in ("value_float", "value_floats"):
                tensor = make_tensor("", np.array(get_attributes(node)[item.name], dtype))
                item.CopyFrom(pb.AttributeProto(name="value", type=pb.AttributeProto.TENSOR, t=tensor))

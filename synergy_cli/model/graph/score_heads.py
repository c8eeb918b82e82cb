"""Heads that reduce a text model's output for each token to what a score needs."""

from collections.abc import Mapping, Sequence

import numpy as np

from synergy_cli.core.arrays import Array
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.graphs import append_node
from synergy_cli.model.graph.protos import make_node, make_value_info, pb
from synergy_cli.model.signature import get_graph_inputs

POSITIONS, LABELS, POOLING_WEIGHTS = "synergy/positions", "synergy/labels", "synergy/pooling_weights"
SECOND_TOWER_PREFIX = "second/"
PROJECTION_OPS = ("MatMul", "MatMulNBits")
TOKEN_WISE_OPS = ("Add", "Cast", "Div", "Identity", "Mul", "Tanh", *PROJECTION_OPS)
"""With constants as their other operands, these compute each token's output from that token alone."""
MASKED_OFFSET = 1e9


def append_token_head(
    proto: pb.ModelProto, output: str, log_softmax: bool, extra_outputs: Sequence[str] = ()
) -> pb.ModelProto:
    """Return a graph that also takes POSITIONS and LABELS, both [row, scored token].

    Its outputs are the sum of the labels' scores [row, 1], the logits [row, scored token, label], and
    `extra_outputs`. The positions are gathered before the final projection, which is most of a short answer's work.
    """
    proto = graphs.extract_subgraph(proto, [output, *extra_outputs])
    for name in (POSITIONS, LABELS):
        _add_input(proto, name, np.int64)
    source, tail = _split_projection(proto, output)
    tokens = _append_reshape(proto, source, [0, 0, -1])
    shape = append_node(proto, "Shape", tokens)
    row_count, length, width = (append_node(proto, "Gather", shape, np.array(axis)) for axis in range(3))
    row_starts = append_node(proto, "Range", np.array(0), append_node(proto, "Mul", row_count, length), length)
    indices = append_node(proto, "Add", POSITIONS, _append_reshape(proto, row_starts, [-1, 1]))
    flat_shape = append_node(proto, "Concat", np.array([-1]), _append_reshape(proto, width, [1]), axis=0)
    logits = append_node(proto, "Gather", append_node(proto, "Reshape", tokens, flat_shape), indices)
    for node in tail:
        gathered = proto.graph.node.add()
        gathered.CopyFrom(node)
        gathered.input[list(node.input).index(source)] = logits
        source, logits = node.output[0], f"synergy/{node.output[0]}"
        gathered.name = gathered.output[0] = logits
    logits = append_node(proto, "Cast", logits, to=pb.TensorProto.FLOAT)
    scores = append_node(proto, "LogSoftmax", logits, axis=2) if log_softmax else logits
    scores = append_node(proto, "GatherElements", scores, _append_reshape(proto, LABELS, [0, 0, 1]), axis=2)
    total = _append_reduction(proto, "ReduceSum", scores)
    return graphs.extract_subgraph(proto, [total, logits, *extra_outputs])


def _split_projection(proto: pb.ModelProto, output: str) -> tuple[str, list[pb.NodeProto]]:
    """Return the input of the final projection and the nodes from it to `output`, or `output` and no nodes."""
    producers, input_names = graphs.get_producers(proto), {item.name for item in get_graph_inputs(proto)}
    source, tail = output, list[pb.NodeProto]()
    while (node := producers.get(source)) is not None and node.op_type in TOKEN_WISE_OPS:
        varying = [name for name in node.input if input_names & graphs.find_upstream_tensors(proto, [name])]
        if len(varying) != 1:
            break
        source, tail = varying[0], [node, *tail]
        if node.op_type in PROJECTION_OPS:
            return (source, tail) if source == node.input[0] else (output, [])
    return output, []


def append_pooling(proto: pb.ModelProto, output: str, mode: str | None) -> pb.ModelProto:
    """Return a graph whose output is one embedding [row, dimension]. `mode` is None if `output` is that already.

    Otherwise it also takes POOLING_WEIGHTS [row, token]: those of a sum, or for `max` the tokens' mask.
    """
    proto = graphs.extract_subgraph(proto, [output])
    embedding = append_node(proto, "Cast", output, to=pb.TensorProto.FLOAT)
    if mode:
        _add_input(proto, POOLING_WEIGHTS, np.float32)
    if mode == "max":
        is_masked = append_node(
            proto, "Sub", np.array(1, np.float32), _append_reshape(proto, POOLING_WEIGHTS, [0, -1, 1])
        )
        offsets = append_node(proto, "Mul", is_masked, np.array(MASKED_OFFSET, np.float32))
        embedding = _append_reduction(proto, "ReduceMax", append_node(proto, "Sub", embedding, offsets))
    elif mode:
        embedding = append_node(proto, "MatMul", _append_reshape(proto, POOLING_WEIGHTS, [0, 1, -1]), embedding)
    return graphs.extract_subgraph(proto, [_append_reshape(proto, embedding, [0, -1])])


def join_towers(tower: pb.ModelProto) -> pb.ModelProto:
    """Return the cosine [row, 1] of two copies of `tower`. The second's inputs have SECOND_TOWER_PREFIX."""
    proto, weight_names = graphs.extract_subgraph(tower), {tensor.name for tensor in tower.graph.initializer}
    second = graphs.extract_subgraph(tower)
    for node in graphs.iter_nodes(second):
        node.name = ""
        for names in (node.input, node.output):
            names[:] = [SECOND_TOWER_PREFIX + name if name and name not in weight_names else name for name in names]
    for value in (*second.graph.input, *second.graph.output):
        value.name = SECOND_TOWER_PREFIX + value.name
        for dim in value.type.tensor_type.shape.dim:
            if dim.dim_param:  # onnxruntime assumes that axes with one name have one length
                dim.ClearField("dim_param")
    proto.graph.node.extend(second.graph.node)
    proto.graph.input.extend(second.graph.input)

    def append_dot(first: str, second: str) -> str:
        return _append_reshape(
            proto, _append_reduction(proto, "ReduceSum", append_node(proto, "Mul", first, second)), [-1, 1]
        )

    left, right = proto.graph.output[0].name, second.graph.output[0].name
    norms = append_node(proto, "Sqrt", append_node(proto, "Mul", append_dot(left, left), append_dot(right, right)))
    return _extract_score(proto, append_node(proto, "Div", append_dot(left, right), norms))


def inline_inputs(proto: pb.ModelProto, values: Mapping[str, Array], batch_input: str) -> pb.ModelProto:
    """Return the graph of the first output, with one row of `values` as constants, repeated as `batch_input` is."""
    body = graphs.extract_subgraph(proto, [proto.graph.output[0].name])
    inlined = graphs.extract_subgraph(body)
    inlined.graph.ClearField("node")
    inlined.graph.ClearField("input")
    inlined.graph.input.extend(value for value in body.graph.input if value.name not in values)
    row_count = append_node(inlined, "Gather", append_node(inlined, "Shape", batch_input), np.array([0]))
    for name, value in values.items():
        shape = append_node(inlined, "Concat", row_count, np.array(value.shape[1:], np.int64), axis=0)
        repeated = append_node(inlined, "Expand", value, shape if value.ndim > 1 else np.array([1]))
        inlined.graph.node.append(make_node("Identity", [repeated], [name]))
    inlined.graph.node.extend(body.graph.node)
    return _extract_score(inlined, body.graph.output[0].name)


def _extract_score(proto: pb.ModelProto, name: str) -> pb.ModelProto:
    subgraph = graphs.extract_subgraph(proto, [name])
    subgraph.graph.output[0].CopyFrom(make_value_info(name, np.dtype(np.float32)))
    return subgraph


def _add_input(proto: pb.ModelProto, name: str, dtype: type[np.number]) -> None:
    value = make_value_info(name, np.dtype(dtype))
    value.type.tensor_type.shape.dim.extend([pb.TensorShapeProto.Dimension()] * 2)
    proto.graph.input.append(value)


def _append_reshape(proto: pb.ModelProto, name: str, shape: list[int]) -> str:
    return append_node(proto, "Reshape", name, np.array(shape, np.int64))


def _append_reduction(proto: pb.ModelProto, op_type: str, name: str) -> str:
    """Reduce axis 1. The axes are an attribute before opset 13 for ReduceSum, and before 18 for the others."""
    if graphs.get_opsets(proto)[""] >= (13 if op_type == "ReduceSum" else 18):
        return append_node(proto, op_type, name, np.array([1], np.int64), keepdims=0)
    return append_node(proto, op_type, name, axes=[1], keepdims=0)

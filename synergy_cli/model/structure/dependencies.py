"""Which input elements each output element reads, for the operators that are neither linear nor elementwise."""

from collections.abc import Sequence

from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.protos import get_attributes, pb
from synergy_cli.model.structure.tracing import Trace

type ReadAxes = tuple[str, Sequence[int], tuple[int, ...]]
"""The varying input, the axes that an output element reads whole, and a shape for its other axes that broadcasts
to the output's."""


def find_read_axes(node: pb.NodeProto, trace: Trace) -> ReadAxes | None:
    """Return None if the operator has no rule, or several varying inputs."""
    positions = [index for index, name in enumerate(node.input) if name in trace.varying]
    if len(positions) != 1:
        return None
    name, attributes = node.input[positions[0]], get_attributes(node, "axis", "batch_dims")
    shape, result = trace.graph.shapes[name], trace.get_value(node.output[0]).shape
    match node.op_type, positions[0]:
        case "Gather", 1:
            before = attributes.get("axis", 0) % trace.get_value(node.input[0]).ndim
            return name, (), _pad_shape(shape, before, len(result))
        case "GatherND", 1 if not attributes.get("batch_dims"):
            return name, [len(shape) - 1], _pad_shape(shape[:-1], 0, len(result))
        case "GatherElements", 1:
            return name, (), shape
        case "ArrayFeatureExtractor", 1:
            return name, (), result[-1:]
        case (("OneHotEncoder" | "QuantizeLinear" | "DequantizeLinear"), 0):
            return name, (), _pad_shape(shape, 0, len(result))
        case "OneHot", 0:
            axis = attributes.get("axis", -1) % len(result)
            return name, (), (*shape[:axis], 1, *shape[axis:])
        case _, 0 if shape and (axes := _get_combined_axes(node, trace, attributes.get("axis"))) is not None:
            keepdims_shape = tuple(1 if axis in axes else length for axis, length in enumerate(shape))
            return name, axes, keepdims_shape if len(result) == len(shape) else result
    return None


def _get_combined_axes(node: pb.NodeProto, trace: Trace, axis: int | None) -> Sequence[int] | None:
    rank = len(trace.graph.shapes[node.input[0]])
    if node.op_type.startswith("Reduce"):
        return trace.get_axes(node)
    match node.op_type:
        case "ArgMax" | "ArgMin":
            return [(axis or 0) % rank]
        case "Hardmax" | "LogSoftmax" | "Softmax" if graphs.get_opsets(trace.proto)[""] < 13:
            return range((1 if axis is None else axis) % rank, rank)
        case "Hardmax" | "LogSoftmax" | "LpNormalization" | "Softmax" | "TopK":
            return [(-1 if axis is None else axis) % rank]
        case "LayerNormalization" | "RMSNormalization":
            return range((-1 if axis is None else axis) % rank, rank)
    return None


def _pad_shape(shape: tuple[int, ...], leading_count: int, rank: int) -> tuple[int, ...]:
    return (1,) * leading_count + shape + (1,) * (rank - leading_count - len(shape))

"""The FLOPs and batch size of a model call. They are estimated from the graph, so they are deterministic."""

from dataclasses import dataclass
from math import prod

import numpy as np

from synergy_cli.core.arrays import Tensors
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.op_traits import WEIGHT_PRESERVING_OPS
from synergy_cli.model.graph.protos import get_attributes, pb

CACHE_FLOAT_COUNT = 2**18
MAX_BATCH_FLOATS = 2**24
MAX_SPATIAL_BATCH_FLOATS = 2**21
"""The bound for images and sequences, where each point already fills many rows of a matrix product."""
FLOPS_PER_TREE_STEP = 100
"""A step down a tree takes about as long as this many multiply-adds of a matrix product."""
FLOPS_PER_BIN_EDGE = 50
"""To find a value's bin by comparing it with every edge, as an EBM's export does."""
DENSE_OPS = ("MatMul", "Gemm", "QLinearMatMul", "LSTM", "GRU", "RNN")
CONVOLUTION_OPS = ("Conv", "ConvInteger", "ConvTranspose", "FusedConv", "QLinearConv")


@dataclass(frozen=True)
class ModelCost:
    flops: float
    """Multiply-adds for one point, or their equivalent in time. Accurate to a small factor."""
    batch_size: int
    """The number of points per call."""
    tree_count: int = 0
    element_count: int | None = None
    """The input elements per point that this estimate assumes."""

    def scale_to_inputs(self, tensors: Tensors) -> ModelCost:
        """Return the cost for the input size of `tensors`, which varies for texts."""
        element_count = _count_elements(tensors)
        if not self.element_count or element_count == self.element_count:
            return self
        size_ratio = element_count / self.element_count
        batch_size = max(int(self.batch_size / size_ratio), 1)
        return ModelCost(self.flops * size_ratio, batch_size, self.tree_count, element_count)


def _count_elements(tensors: Tensors) -> int:
    return sum(prod(tensor.shape[1:]) for tensor in tensors.values())


def estimate_cost(proto: pb.ModelProto, tensors: Tensors, output_width: int = 1) -> ModelCost:
    element_count = _count_elements(tensors)
    flops, total_tree_count = 20.0 * element_count, 0
    max_width, max_floats = max(element_count, output_width), MAX_BATCH_FLOATS
    tracker = _ShapeTracker(proto, tensors)
    for node in graphs.iter_nodes(proto):
        if node.op_type.startswith("TreeEnsemble"):
            attributes = get_attributes(node, "nodes_treeids", "tree_roots", "nodes_featureids")
            tree_count = len(attributes.get("tree_roots", np.unique(attributes.get("nodes_treeids", []))))
            depth = np.log2(2 + len(attributes.get("nodes_featureids", ())) / max(tree_count, 1))
            total_tree_count += tree_count
            flops += FLOPS_PER_TREE_STEP * tree_count * depth
        elif node.domain == "ai.onnx.ml":
            flops += 20 * sum(len(item.floats) for item in node.attribute)
        elif node.op_type.startswith(("Less", "Greater")):
            flops += FLOPS_PER_BIN_EDGE * max(prod(tracker.weight_shapes.get(name, (0,))) for name in node.input)
        elif layer := tracker.visit_node(node):
            position_count, weight_shape, width = layer
            flops += position_count * (prod(weight_shape) + 20 * min(width, *weight_shape[:2]))
            max_width = max(max_width, position_count * width)
            max_floats = MAX_SPATIAL_BATCH_FLOATS if position_count > 1 else max_floats
    # Small batches fit the cache, but an efficient matrix product needs a few hundred rows.
    batch_size = min(max(CACHE_FLOAT_COUNT // max_width, 256), max_floats // max_width, 4096)
    return ModelCost(float(flops), max(batch_size, 1), total_tree_count, element_count)


class _ShapeTracker:
    """Tracks the number of positions (pixels, patches or tokens) of each tensor, node by node."""

    def __init__(self, proto: pb.ModelProto, tensors: Tensors) -> None:
        self.element_count = _count_elements(tensors)
        ids = (tensor for tensor in tensors.values() if tensor.dtype.kind in "iu" and tensor.ndim == 2)
        self.token_count = max((tensor.shape[1] for tensor in ids), default=1)
        self.sequence_length = max(self.token_count, *(prod(tensor.shape[1:-1]) for tensor in tensors.values()))
        self.weight_shapes = {tensor.name: tuple(tensor.dims) for tensor in proto.graph.initializer}
        self.position_counts: dict[str, int] = {}
        """For the tensors after a convolution. The others have `sequence_length` positions."""
        self.channel_count = 0
        self.has_attention = False

    def visit_node(self, node: pb.NodeProto) -> tuple[int, tuple[int, ...], int] | None:
        """If `node` is a layer with weights, return its position count, weight shape and width."""
        op_type, layer = node.op_type, None
        shapes = (self.weight_shapes[name] for name in node.input if name in self.weight_shapes)
        weight_shape = max(shapes, key=prod, default=())
        position_count = max((self.position_counts.get(name, 0) for name in node.input), default=0)
        if op_type in WEIGHT_PRESERVING_OPS and weight_shape:
            self.weight_shapes[node.output[0]] = self.weight_shapes.get(node.input[0], ())
        elif op_type in CONVOLUTION_OPS and len(weight_shape) > 2:
            input_positions = position_count or max(self.element_count // weight_shape[1], self.token_count)
            position_count = _apply_strides(node, input_positions)
            self.channel_count = weight_shape[0]
            layer = position_count, weight_shape, self.channel_count
        elif op_type.startswith(DENSE_OPS) and weight_shape:
            is_flattened = position_count and 2 * max(weight_shape) >= position_count * self.channel_count
            # A Gemm has one row per point, unless a transformer has merged its token axis into the batch axis.
            if is_flattened or (op_type == "Gemm" and not self.has_attention):
                layer, position_count = (1, weight_shape, max(weight_shape)), min(position_count, 1)
            else:
                layer = position_count or self.sequence_length, weight_shape, max(weight_shape)
        elif op_type in ("MatMul", "Attention"):
            self.has_attention = True
        elif op_type.startswith(("Global", "Reduce", "Shape")):
            position_count = min(position_count, 1)
        elif op_type.endswith("Pool") and position_count:
            position_count = _apply_strides(node, position_count)
        if position_count:
            self.position_counts |= dict.fromkeys(node.output, position_count)
        return layer


def _apply_strides(node: pb.NodeProto, position_count: int) -> int:
    stride = max(int(np.prod(get_attributes(node, "strides").get("strides", 1))), 1)
    return position_count * stride if node.op_type == "ConvTranspose" else max(position_count // stride, 1)

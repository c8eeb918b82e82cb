"""A graph builder with access to traced tensor shapes."""

from collections.abc import Iterable, Sequence
from itertools import count
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Tensors
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.analysis.graph_smoothness import find_input_dependent_nodes
from synergy_cli.model.autodiff.support import is_supported
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.protos import get_attributes, make_node, make_tensor, pb
from synergy_cli.model.session import Session

Operand = str | float | Sequence[int] | Array
"""A tensor's name, or a constant: numbers and float arrays take the graph's type, lists are int64."""


class UnsupportedOpError(SynergyError):
    """The graph has an operator that can't be rewritten or differentiated."""

    def __init__(self, node: pb.NodeProto) -> None:
        super().__init__(f"its {node.op_type} is not supported.")


class GraphBuilder:
    """Modifies `proto` in place. `example` is one batch that the graph accepts."""

    def __init__(self, proto: pb.ModelProto, dtype: type[np.floating], example: Tensors) -> None:
        self.proto = proto
        self.dtype = dtype
        self.example = example
        self.is_static = False
        """Whether the graph accepts only rows of the example's shape, at any batch size."""
        self.is_piecewise_linear = False
        """Whether the model is linear between its kinks."""
        self.needs_softplus_tail = False
        """Whether Softplus and its derivative must keep their relative precision far below 0."""
        self.padded_pool_inputs: set[str] = set()
        """Tensors whose last entry on axis 1 is a pool's padding."""
        self._shapes: dict[str, tuple[int, ...]] = {}
        self._name_counter = count(len(proto.graph.node) + len(proto.graph.initializer))

    def __call__(self, op_type: str, *operands: Operand, **attributes: Any) -> str:
        """Append a node, and return the name of its output."""
        inputs = [operand if isinstance(operand, str) else self.add_constant(operand) for operand in operands]
        output = self._create_name(op_type)
        self.proto.graph.node.append(make_node(op_type, inputs, [output], **attributes))
        return output

    def split_tensor(self, name: str, count: int, axis: int, lengths: str = "") -> list[str]:
        """Append a Split into `count` parts, of equal length if `lengths` is empty."""
        outputs = [self._create_name("Split") for _ in range(count)]
        inputs = [name, lengths] if lengths else [name]
        attributes: dict[str, Any] = {} if lengths else {"num_outputs": count}
        self.proto.graph.node.append(make_node("Split", inputs, outputs, axis=axis, **attributes))
        return outputs

    def multiply_all(self, first: str, *others: Operand) -> str:
        for other in others:
            first = self("Mul", first, other)
        return first

    def cast_to_float(self, name: str) -> str:
        return self("Cast", name, to=get_float_type(self.dtype))

    def rewrite_nodes(self, replacements: dict[str, Any], output_names: Iterable[str] | None = None) -> None:
        """Replace the nodes of some op types by what `replacement(builder, node)` builds.

        A replacement returns the tensor for the node's last output, a list with one for each output, or None to keep
        the node. A node from another domain, or with an unknown attribute, is kept.
        """
        graph, selected_outputs = self.proto.graph, None if output_names is None else set(output_names)
        nodes = list(graph.node)
        if not any(node.op_type in replacements for node in nodes):
            return
        graph.ClearField("node")
        for node in nodes:
            is_selected = selected_outputs is None or not selected_outputs.isdisjoint(node.output)
            is_applicable = is_selected and node.op_type in replacements and is_supported(node)
            result = replacements[node.op_type](self, node) if is_applicable else None
            if result is None:
                graph.node.append(node)
            else:
                pairs = (
                    [(result, node.output[-1])] if isinstance(result, str) else zip(result, node.output, strict=False)
                )
                graph.node.extend(make_node("Identity", [source], [output]) for source, output in pairs if output)

    def get_constant(self, name: str) -> Array | None:
        """Return the value of `name`, or None if it is not a constant."""
        return graphs.get_constant(self.proto, name)

    def get_shape(self, name: str) -> tuple[int, ...]:
        """Return the shape on `example`. Only its rank and its axes of length 1 are valid for other inputs."""
        return self._shapes[name]

    def get_static_shape(self, name: str) -> tuple[int, ...]:
        self.is_static = True
        return self._shapes[name]

    def get_reduced_axes(self, node: pb.NodeProto) -> list[int]:
        rank = len(self.get_shape(node.input[0]))
        if node.op_type == "GlobalAveragePool":
            return list(range(2, rank))
        axes = self.get_constant(node.input[1]) if any(node.input[1:]) else np.zeros(0)
        if axes is None or (not axes.size and get_attributes(node).get("noop_with_empty_axes")):
            raise UnsupportedOpError(node)
        return sorted(int(axis) % rank for axis in axes.ravel().tolist() or range(rank))

    def trace_shapes(self) -> None:
        """Record the input and output shapes of each input-dependent node, by running the graph."""
        graph = self.proto.graph
        self._shapes |= {tensor.name: tuple(tensor.dims) for tensor in graph.initializer}
        _, varying_nodes = find_input_dependent_nodes(self.proto)
        adjacent_names = (name for node in varying_nodes for name in (*node.input, *node.output))
        names = [name for name in dict.fromkeys(adjacent_names) if name and name not in self._shapes]
        if names:
            node_count, output_count = len(graph.node), len(graph.output)
            graph.output.extend([pb.ValueInfoProto(name=self("Shape", name)) for name in names])
            session = Session(self.proto, optimize=False)
            shapes = session.run_raw(cast_inputs(session, self.example))[output_count:]
            self._shapes |= {name: tuple(shape.tolist()) for name, shape in zip(names, shapes, strict=True)}
            del graph.node[node_count:], graph.output[output_count:]

    def add_constant(self, value: float | Sequence[int] | Array) -> str:
        array = np.array(value, np.int64) if isinstance(value, Sequence) else np.asarray(value)
        if not isinstance(value, Sequence | np.ndarray) or array.dtype.kind == "f":
            array = array.astype(self.dtype)
        self.proto.graph.initializer.append(make_tensor(name := self._create_name("constant"), array))
        return name

    def _create_name(self, kind: str) -> str:
        return f"synergy/{kind}/{next(self._name_counter)}"


def get_float_type(dtype: type[np.floating]) -> int:
    return pb.TensorProto.DOUBLE if dtype is np.float64 else pb.TensorProto.FLOAT


def cast_inputs(session: Session, tensors: Tensors) -> Tensors:
    """Return the inputs of `session` from `tensors`, with floats cast to its dtypes."""
    return {
        item.name: tensors[item.name].astype(item.dtype, copy=False) if item.dtype.kind == "f" else tensors[item.name]
        for item in session.inputs
    }

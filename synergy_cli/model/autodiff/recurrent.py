"""Lowering of LSTM, GRU and RNN by unrolling, so that their gradient is backpropagation through time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from synergy_cli.model.graph.builder import GraphBuilder
from synergy_cli.model.graph.protos import get_attributes, pb

MAX_UNROLLED_STEPS = 2**10
"""The unrolled graph has about 50 nodes a step, and onnxruntime takes seconds to load a longer one."""
ACTIVATIONS = frozenset({"Sigmoid", "Tanh", "Relu"})


@dataclass
class _Direction:
    """One direction of a recurrent node. Its states are [batch, hidden]."""

    b: GraphBuilder
    node: pb.NodeProto
    attributes: dict[str, Any]
    index: int
    activations: Sequence[str]

    def get_operand(self, input_index: int) -> str:
        """Return this direction's part of an input, or "" if the node omits it."""
        name = "".join(self.node.input[input_index : input_index + 1])
        return name and self.b("Gather", name, np.array(self.index))

    @cached_property
    def recurrent_weights(self) -> str:
        return self.get_operand(2)

    @cached_property
    def biases(self) -> list[str]:
        """Those of the input and of the hidden state."""
        zeros = np.zeros(2 * CELLS[self.node.op_type].gate_count * self.attributes["hidden_size"])
        return self.b.split_tensor(self.get_operand(3) or self.b.add_constant(zeros), 2, axis=0)

    def project_hidden(self, hidden: str) -> str:
        return self.b("Gemm", hidden, self.recurrent_weights, self.biases[1], transB=1)


def _step_rnn(direction: _Direction, projected: str, hidden: str) -> list[str]:
    b = direction.b
    return [b(direction.activations[0], b("Add", projected, direction.project_hidden(hidden)))]


def _step_lstm(direction: _Direction, projected: str, hidden: str, cell: str) -> list[str]:
    b, (gate, candidate, output) = direction.b, direction.activations
    i, o, f, c = b.split_tensor(b("Add", projected, direction.project_hidden(hidden)), 4, axis=1)
    cell = b("Add", b("Mul", b(gate, f), cell), b("Mul", b(gate, i), b(candidate, c)))
    return [b("Mul", b(gate, o), b(output, cell)), cell]


def _step_gru(direction: _Direction, projected: str, hidden: str) -> list[str]:
    b, (gate, candidate) = direction.b, direction.activations
    from_input, from_hidden = (b.split_tensor(z, 3, axis=1) for z in (projected, direction.project_hidden(hidden)))
    update, reset = (b(gate, b("Add", from_input[index], from_hidden[index])) for index in (0, 1))
    if direction.attributes.get("linear_before_reset"):
        recurrent = b("Mul", reset, from_hidden[2])
    else:
        recurrent = b.split_tensor(direction.project_hidden(b("Mul", reset, hidden)), 3, axis=1)[2]
    proposal = b(candidate, b("Add", from_input[2], recurrent))
    return [b("Add", proposal, b("Mul", update, b("Sub", hidden, proposal)))]


@dataclass(frozen=True)
class _Cell:
    step: Callable[..., list[str]]
    """(direction, projected input, *states) → the next states, of which the first is the output."""
    gate_count: int
    state_count: int
    default_activations: tuple[str, ...]


CELLS = {
    "RNN": _Cell(_step_rnn, 1, 1, ("Tanh",)),
    "GRU": _Cell(_step_gru, 3, 1, ("Sigmoid", "Tanh")),
    "LSTM": _Cell(_step_lstm, 4, 2, ("Sigmoid", "Tanh", "Tanh")),
}


def unroll_recurrence(b: GraphBuilder, node: pb.NodeProto) -> list[str] | None:
    """Return the tensors for the outputs Y, Y_h and Y_c, or None for a variant that isn't covered."""
    attributes, cell = get_attributes(node), CELLS[node.op_type]
    is_reversed = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}[
        attributes.get("direction", "forward")
    ]
    activations = list(attributes.get("activations", cell.default_activations * 2))
    is_variant = attributes.get("layout") or attributes.get("input_forget") or any(node.input[7:])
    if is_variant or not ACTIVATIONS.issuperset(activations) or b.get_shape(node.input[0])[0] > MAX_UNROLLED_STEPS:
        return None
    count = len(cell.default_activations)
    outputs = [
        _unroll_direction(_Direction(b, node, attributes, index, activations[index * count :][:count]), reverses)
        for index, reverses in enumerate(is_reversed)
    ]
    sequences, *last_states = zip(*outputs, strict=True)
    return [_stack_tensors(b, sequences, axis=1), *(_stack_tensors(b, states, axis=0) for states in last_states)]


def _unroll_direction(direction: _Direction, is_reversed: bool) -> list[str]:
    """Return the outputs [step, batch, hidden], and each last state."""
    b, x, cell = direction.b, direction.node.input[0], CELLS[direction.node.op_type]
    step_count, hidden_size = b.get_static_shape(x)[0], direction.attributes["hidden_size"]
    projected = b("Gemm", b("Flatten", x, axis=2), direction.get_operand(1), direction.biases[0], transB=1)
    projected_steps = b.split_tensor(projected, step_count, axis=0)
    zeros = b("Expand", 0.0, b("Concat", b("Shape", x, start=1, end=2), [hidden_size], axis=0))
    states = [direction.get_operand(5 + index) or zeros for index in range(cell.state_count)]
    lengths = "".join(direction.node.input[4:5])
    outputs = [""] * step_count
    for step in reversed(range(step_count)) if is_reversed else range(step_count):
        updated = cell.step(direction, projected_steps[step], *states)
        outputs[step] = updated[0]
        if lengths:  # Past its length, a sequence keeps its state and outputs 0.
            is_inside = b("Greater", b("Unsqueeze", lengths, [1]), np.array(step, np.int32))
            outputs[step] = b("Where", is_inside, updated[0], 0.0)
            updated = [b("Where", is_inside, *pair) for pair in zip(updated, states, strict=True)]
        states = updated
    return [b("Reshape", b("Concat", *outputs, axis=0), [step_count, -1, hidden_size]), *states]


def _stack_tensors(b: GraphBuilder, names: Sequence[str], axis: int) -> str:
    return b("Concat", *(b("Unsqueeze", name, [axis]) for name in names), axis=axis)

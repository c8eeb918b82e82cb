"""The inputs that a graph declares."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Tensors
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.graph.protos import DTYPES, pb

CACHE_PREFIX, CACHE_SWITCH = "past_key_values", "use_cache_branch"
"""optimum's names for the inputs of a language model's attention cache, and for a merged decoder's choice of branch."""


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype[Any]
    shape: tuple[int | None, ...]
    """The shape of one row, with None for a dynamic axis."""
    batch_size: int | None = None
    """The required rows per call: None for any number, 0 if the input has no batch axis."""
    accepts_any_rank: bool = False


@dataclass(frozen=True)
class Signature:
    """The properties of a model that the data readers need."""

    inputs: tuple[InputSpec, ...]
    feature_names: list[str] | None = None
    vocabulary: frozenset[str] = frozenset()
    """The strings that the graph's encoders accept."""
    proto: pb.ModelProto | None = None
    categories: Mapping[int, frozenset[Any]] = field(default_factory=dict)
    """Without `proto`: the index of each categorical element → its values, if they are known."""
    discrete_elements: frozenset[int] = frozenset()
    """The float elements that stand for categories or integers, which validation inputs must not perturb."""
    is_verbatim: bool = False
    """Whether the model gets each text unchanged, as it does in the data frames that it was fitted on."""

    def restore_discrete(self, perturbed: Tensors, original: Tensors) -> Tensors:
        """Return `perturbed` with the discrete elements of `original`, which has as many rows or one."""
        restored, start = {}, 0
        for name, tensor in perturbed.items():
            elements = np.arange(start, start := start + tensor[0].size).reshape(tensor.shape[1:])
            restored[name] = np.where(np.isin(elements, list(self.discrete_elements)), original[name], tensor)
        return restored


def get_graph_inputs(proto: pb.ModelProto) -> tuple[InputSpec, ...]:
    weight_names = {tensor.name for tensor in proto.graph.initializer}
    inputs = [_parse_input(value) for value in proto.graph.input if value.name not in weight_names]
    # Beside an input with a fixed batch size, a vector of that length has one value for each row.
    vector_shapes = {(item.batch_size,) for item in inputs if item.batch_size}
    return tuple(
        InputSpec(item.name, item.dtype, (), item.shape[0])
        if item.batch_size == 0 and item.shape in vector_shapes
        else item
        for item in inputs
    )


def _parse_input(value: pb.ValueInfoProto) -> InputSpec:
    tensor_type = value.type.tensor_type
    if tensor_type.elem_type not in DTYPES:
        raise SynergyError(
            f"The model's input '{value.name}' is not a tensor of numbers, booleans or text. "
            "Export the model with plain tensor inputs."
        )
    dtype = DTYPES[tensor_type.elem_type]
    if not tensor_type.HasField("shape"):
        return InputSpec(value.name, dtype, (None,), accepts_any_rank=True)
    dims = [dim.dim_value if dim.dim_value > 0 else None for dim in tensor_type.shape.dim]
    if not dims or (len(dims) == 1 and (dims[0] or 1) > 1):
        return InputSpec(value.name, dtype, tuple(dims), batch_size=0)
    return InputSpec(value.name, dtype, tuple(dims[1:]), batch_size=dims[0])

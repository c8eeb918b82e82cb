"""Evaluation of chosen elements of a graph's intermediate tensors."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from math import prod

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, Tensors, count_rows, take_rows
from synergy_cli.core.errors import RowError
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.session import Session, open_subgraph


@dataclass(frozen=True)
class TracedGraph:
    """A graph, and the shapes of its tensors on one row."""

    proto: pb.ModelProto
    shapes: Mapping[str, tuple[int, ...]]
    copy_count: int = 1
    """How often that row is repeated, for a graph that doesn't accept a batch of one."""
    is_batched: bool = True
    _sessions: dict[tuple[str, ...], Session] = field(default_factory=dict, init=False)

    def get_session(self, names: tuple[str, ...]) -> Session:
        if names not in self._sessions:
            self._sessions[names] = open_subgraph(self.proto, names)
        return self._sessions[names]

    def compute_tensors(self, names: tuple[str, ...], tensors: Tensors) -> list[Array]:
        """Return each of the tensors `names` as [row, element], in the element order of `shapes`."""
        row_count = count_rows(tensors)
        if set(names) <= tensors.keys():
            return [np.tile(tensors[name].reshape(row_count, -1), self.copy_count) for name in names]
        session = self.get_session(names)
        if self.is_batched and self.copy_count == 1:
            outputs = zip(names, session.run_raw(tensors), strict=True)
            return [_move_rows_first(output, self.shapes[name], row_count) for name, output in outputs]
        rows = [session.run_raw(take_rows(tensors, np.full(self.copy_count, row))) for row in range(row_count)]
        return [np.stack(outputs).reshape(row_count, -1) for outputs in zip(*rows, strict=True)]


def _move_rows_first(output: Array, row_shape: tuple[int, ...], row_count: int) -> Array:
    """Reshape to [row, element]. The batch axis is the first whose length differs from `row_shape`."""
    if output.size != row_count * prod(row_shape):
        raise RowError(f"an intermediate tensor has {output.size} values for {row_count} rows")
    axis = 0
    if output.ndim == len(row_shape) and row_count > 1:
        axis = int(np.argmax(np.not_equal(output.shape, row_shape)))
    return output.reshape(prod(row_shape[:axis]), row_count, -1).swapaxes(0, 1).reshape(row_count, -1)


@dataclass(frozen=True)
class TensorElements:
    """A list of scalars that a graph computes. Only the nodes that they depend on are run."""

    graph: TracedGraph
    names: tuple[str, ...]
    tensor_indices: Ints
    """[scalar]: its tensor in `names`."""
    indices: Ints
    """[scalar]: its flat index in that tensor."""
    centers: Floats
    """[scalar]: NaN for the element itself. Otherwise the scalar is (element − center)², as in an RBF kernel."""

    def __len__(self) -> int:
        return len(self.indices)

    def select_scalars(self, scalars: Array) -> TensorElements:
        used, tensor_indices = np.unique(self.tensor_indices[scalars], return_inverse=True)
        names = tuple(self.names[index] for index in used.tolist())
        return TensorElements(self.graph, names, tensor_indices, self.indices[scalars], self.centers[scalars])

    def compute_values(self, tensors: Tensors) -> Floats:
        """Model inputs → [row, scalar], in float64."""
        if not len(self):
            return np.empty((count_rows(tensors), 0))
        elements = np.concatenate(self.graph.compute_tensors(self.names, tensors), axis=1, dtype=float)
        values: Floats = elements.take(self.flat_indices, axis=1)
        if (is_squared := self._is_squared) is not False:
            np.subtract(values, self.centers, out=values, where=is_squared)
            np.square(values, out=values, where=is_squared)
        return values

    @cached_property
    def flat_indices(self) -> Ints:
        """[scalar]: the index of its element in the concatenation of the tensors."""
        starts = np.cumsum([0, *(prod(self.graph.shapes[name]) for name in self.names)])
        indices: Ints = starts[self.tensor_indices] + self.indices
        return indices

    @cached_property
    def _is_squared(self) -> Bools | bool:
        """A single value if it holds for all scalars, as a mask makes numpy slower."""
        is_squared = ~np.isnan(self.centers)
        return bool(is_squared[0]) if (is_squared == is_squared[0]).all() else is_squared

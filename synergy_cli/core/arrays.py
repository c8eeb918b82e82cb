"""Array type aliases and row helpers. Axes are written [row, target, set]."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Floats = NDArray[np.floating[Any]]
Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]

Tensors = Mapping[str, Array]
"""One array for each model input, by name, with rows on the first axis."""


def count_rows(tensors: Tensors) -> int:
    return len(next(iter(tensors.values())))


def take_rows(tensors: Tensors, row_indices: Array | slice) -> Tensors:
    return {name: tensor[row_indices] for name, tensor in tensors.items()}


def join_rows(parts: Sequence[Tensors]) -> Tensors:
    return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}


def flatten_rows(tensor: Array) -> Array:
    """Reshape `tensor` to [row, element]."""
    return tensor.reshape(len(tensor), int(np.prod(tensor.shape[1:])))


def split_range(count: int, step: int) -> list[slice]:
    """Split range(`count`) into consecutive slices of at most `step` indices."""
    step = max(1, step)
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]

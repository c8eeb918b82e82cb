"""Sparse affine forms over atoms, in compressed rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints

MAX_ENTRIES = 2**23
"""For the forms of one tensor. A larger linear operator is treated as opaque."""


@dataclass(frozen=True)
class LinearMap:
    """result[output] = bias[output] + Σ weight · operand[input]. The others are [entry], sorted by output."""

    outputs: Ints
    inputs: Ints
    weights: Floats
    bias: Floats
    omits_zeros: bool = False
    """Whether the operator also multiplies inputs by zeros that have no entry."""


@dataclass(frozen=True)
class AffineForms:
    """form = constant + Σ coefficient · atom, over the entries from starts[form] to starts[form + 1]."""

    starts: Ints
    atoms: Ints
    coefficients: Floats
    constants: Floats

    @classmethod
    def from_atoms(cls, atoms: Ints) -> Self:
        return cls(np.arange(len(atoms) + 1), atoms, np.ones(len(atoms)), np.zeros(len(atoms)))

    @classmethod
    def from_constants(cls, values: Array) -> Self:
        """Strings become 0. They are only moved, as no linear operator takes them."""
        constants = np.zeros(values.size) if values.dtype.hasobject else values.astype(float).ravel()
        return cls(np.zeros(values.size + 1, int), np.zeros(0, int), np.zeros(0), constants)

    @classmethod
    def from_parts(cls, parts: Sequence[Self]) -> Self:
        if len(parts) == 1:
            return parts[0]
        starts = np.concatenate([[0], *(part.lengths for part in parts)]).cumsum()
        arrays = zip(*((part.atoms, part.coefficients, part.constants) for part in parts), strict=True)
        return cls(starts, *map(np.concatenate, arrays))

    def __len__(self) -> int:
        return len(self.constants)

    @property
    def lengths(self) -> Ints:
        return np.diff(self.starts)

    @property
    def entry_forms(self) -> Ints:
        """[entry]: its form."""
        return np.arange(len(self)).repeat(self.lengths)

    def count_entries(self, forms: Ints) -> int:
        return int((self.starts[forms + 1] - self.starts[forms]).sum())

    def take_forms(self, forms: Ints) -> AffineForms:
        lengths = self.starts[forms + 1] - self.starts[forms]
        starts = np.concatenate([[0], lengths.cumsum()])
        entries = np.arange(starts[-1]) + (self.starts[forms] - starts[:-1]).repeat(lengths)
        return AffineForms(starts, self.atoms[entries], self.coefficients[entries], self.constants[forms])

    def find_maxima(self, atom_values: Array) -> Array:
        """Return [form]: the largest of `atom_values` [atom] ≥ 0 in it, or 0."""
        maxima = np.zeros(len(self), atom_values.dtype)
        np.maximum.at(maxima, self.entry_forms, atom_values[self.atoms])
        return maxima

    def apply_map(self, linear_map: LinearMap) -> tuple[AffineForms, Ints]:
        """Return the mapped forms, and those in which an atom was multiplied by zero or has cancelled."""
        taken, count = self.take_forms(linear_map.inputs), len(linear_map.bias)
        lengths, atoms = taken.lengths, taken.atoms
        constants = linear_map.bias + np.bincount(linear_map.outputs, linear_map.weights * taken.constants, count)
        forms = linear_map.outputs.repeat(lengths)
        coefficients = taken.coefficients * linear_map.weights.repeat(lengths)
        keys = forms << 32 | atoms
        if (keys[1:] <= keys[:-1]).any():
            keys, inverse = np.unique(keys, return_inverse=True)
            forms, atoms, coefficients = keys >> 32, keys & 2**32 - 1, np.bincount(inverse, coefficients)
        if len(lossy_forms := forms[coefficients == 0]):
            is_nonzero = coefficients != 0
            forms, atoms, coefficients = forms[is_nonzero], atoms[is_nonzero], coefficients[is_nonzero]
        starts = np.searchsorted(forms, np.arange(count + 1))
        return AffineForms(starts, atoms, coefficients, constants), lossy_forms

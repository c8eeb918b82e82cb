"""Weighted sums of conjunctions of bitsets over rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints, split_range
from synergy_cli.core.parallel import report_progress
from synergy_cli.decomposition.path_conditions import ALWAYS_TRUE

SPAN_WORDS = 2**15
UNPACKED_WORDS = 2**13
"""Both keep the temporary arrays in the cache."""
OCTET = 8
MAX_TABLES = 256
"""Their entries have 16-bit indices."""
BYTE_BITS = (np.arange(256) >> np.arange(OCTET)[:, None] & 1).astype(np.float64)
TRANSPOSE_STEPS = ((4, 0x0F0F0F0F0F0F0F0F), (2, 0x3333333333333333), (1, 0x5555555555555555))


def intersect_bitsets(bitsets: Array, conditions: Ints) -> Array:
    """Return [item, word]: the conjunction of the `bitsets` at `conditions` [item, slot]."""
    conjunctions = bitsets.take(conditions[:, 0], axis=0)
    for column in conditions.T[1:][(conditions[:, 1:] != ALWAYS_TRUE).any(axis=0)]:
        conjunctions &= bitsets.take(column, axis=0)
    return conjunctions


def _transpose_octets(bitsets: Array) -> Array:
    """[term, word] → [octet of terms, byte]: each row's 8 bits in a byte. Row 8b + 7 − i is at i · byte count + b."""
    for shift, mask in TRANSPOSE_STEPS:
        low, high = bitsets.reshape(-1, 2, shift * bitsets.shape[1]).swapaxes(0, 1)
        swapped = ((low >> shift) ^ high) & mask
        high ^= swapped
        low ^= swapped << shift
    return bitsets.reshape(len(bitsets) // OCTET, -1).view(np.uint8)


def _iter_runs(indices: Ints) -> Iterator[tuple[int, slice]]:
    for start, stop in pairwise([0, *(np.flatnonzero(indices[1:] != indices[:-1]) + 1).tolist(), len(indices)]):
        yield int(indices[start]), slice(start, stop)


@dataclass(frozen=True)
class ConjunctionSums:
    """output = Σ coefficient · conjunction. Each output's terms are adjacent, and padded to whole octets."""

    outputs: Ints
    """[term]"""
    conditions: Ints
    """[term, slot]"""
    coefficients: Floats
    """[term]"""
    term_indices: Ints
    """[term before padding]: its index."""

    @classmethod
    def from_terms(cls, outputs: Ints, conditions: Ints, coefficients: Floats) -> ConjunctionSums:
        """`outputs` must be sorted."""
        distinct, counts = np.unique(outputs, return_counts=True)
        padding = -counts % OCTET
        indices = (np.arange(len(outputs)) + (padding.cumsum() - padding).repeat(counts)).astype(np.int32)
        conditions = np.sort(conditions, axis=1)[:, ::-1]  # ALWAYS_TRUE is the smallest index in use
        conditions = conditions[:, : max((conditions != ALWAYS_TRUE).any(axis=0).sum(), 1)]
        padded_outputs = distinct.astype(np.int32).repeat(counts + padding)
        padded = np.full((len(padded_outputs), conditions.shape[1]), ALWAYS_TRUE, np.int32)
        padded[indices] = conditions
        return cls(padded_outputs, padded, np.bincount(indices, coefficients, len(padded)), indices)

    def add_values(self, values: Floats, bitsets: Array) -> None:
        """Add to `values` [output, row]. One table lookup sums an octet of terms."""
        for span in split_range(
            len(self.outputs), int(np.clip(SPAN_WORDS // bitsets.shape[1] // OCTET, 1, MAX_TABLES)) * OCTET
        ):
            codes = _transpose_octets(intersect_bitsets(bitsets, self.conditions[span]))
            tables = self.coefficients[span].reshape(-1, OCTET) @ BYTE_BITS
            indices = codes + np.arange(0, tables.size, tables.shape[1], dtype=np.uint16)[:, None]
            for output, run in _iter_runs(self.outputs[span][::OCTET]):
                sums = np.ones(run.stop - run.start) @ tables.take(indices[run].astype(np.intp))
                values[output] += sums.reshape(OCTET, -1)[::-1].T.ravel()[: values.shape[1]]
        report_progress()

    def add_variants(self, values: Floats, bitsets: Array, coefficients: Floats) -> None:
        """Add to `values` [variant, output, row] the sums with other `coefficients` [variant, term before padding]."""
        outputs, conditions = self.outputs[self.term_indices], self.conditions[self.term_indices]
        for span in split_range(len(outputs), UNPACKED_WORDS // bitsets.shape[1]):
            conjunctions = intersect_bitsets(bitsets, conditions[span]).view(np.uint8)
            bits = np.unpackbits(conjunctions, axis=1).astype(coefficients.dtype)[:, : values.shape[2]]
            for output, run in _iter_runs(outputs[span]):
                values[:, output] += coefficients[:, span][:, run] @ bits[run]
        report_progress()

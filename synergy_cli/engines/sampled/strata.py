"""A method's weights on each stratum: the coalitions of one size s ≤ n/2, each with its complement.

A pair's two values are stored as *parity components*: half their sum (even) and half their difference (odd).
"""

from collections.abc import Sequence
from functools import lru_cache
from math import comb

import numpy as np

from synergy_cli.core.arrays import Floats
from synergy_cli.methods.base import MethodOrder
from synergy_cli.methods.coalition_weights import compute_coalition_weights

MAX_STRATUM_SIZE = 2**62
"""A stratum with more pairs than this is treated as infinite."""


def to_parity_components(coalition_values: Floats, complement_values: Floats) -> Floats:
    """Return [parity, ...]."""
    components: Floats = np.stack([coalition_values + complement_values, coalition_values - complement_values]) / 2
    return components


@lru_cache(maxsize=256)
def count_stratum_pairs(n: int) -> tuple[int, ...]:
    """Return [stratum]: its pair count, capped at MAX_STRATUM_SIZE."""
    counts = _list_binomials(n)[: n // 2 + 1]
    return tuple(min(count // 2 if 2 * s == n else count, MAX_STRATUM_SIZE) for s, count in enumerate(counts))


def list_estimated_sizes(method_order: MethodOrder, n: int) -> list[int]:
    """Return the set sizes whose values depend on large coalitions. The others are plain synergies."""
    return [size for size in range(1, min(method_order.order, n) + 1) if not method_order.is_synergy_at(size, n)]


def find_synergy_sizes(method_orders: Sequence[MethodOrder], n: int) -> set[int]:
    return {size for r in method_orders for size in range(1, min(r.order, n) + 1) if r.is_synergy_at(size, n)}


def get_last_enumerated_stratum(method_orders: Sequence[MethodOrder], n: int) -> int:
    """Return the last stratum that is always fully enumerated, so that plain synergies are exact."""
    return min(max(find_synergy_sizes(method_orders, n), default=1), n // 2)


@lru_cache(maxsize=256)
def compute_weights(method_order: MethodOrder, size: int, n: int) -> Floats:
    """Return [parity, stratum, m]: I_T sums, over parities and strata, the mean of weight(|S ∩ T|) · component(S)."""
    counts = _list_binomials(n)
    signed = np.zeros((n + 1, size + 1))
    for outside_count, weight in enumerate(compute_coalition_weights(method_order, size, n)):
        for m in range(size + 1):
            s = outside_count + m
            signed[s, m] = (-1) ** (size - m) * weight.numerator * counts[s] / weight.denominator
    components = 2 * to_parity_components(signed, signed[::-1, ::-1])[:, : n // 2 + 1]
    if n % 2 == 0:
        components[:, -1] /= 2  # this stratum contains its own complements
    return components


@lru_cache(maxsize=256)
def compute_overlap_probabilities(size: int, n: int, degree: int = 0) -> Floats:
    """Return [stratum, m]: the probability that |S ∩ T| = m.

    `degree` players of T and as many others are excluded from the count, and S contains a fixed half of those.
    """
    probabilities = np.zeros((n // 2 + 1, size - degree + 1))
    counts = _list_binomials(n)
    for outside_count, subset_count in enumerate(_list_binomials(n - size - degree)):
        for m in range(size - degree + 1):
            if (s := outside_count + m + degree) <= n // 2:
                probabilities[s, m] = comb(size - degree, m) * subset_count / counts[s]
    return probabilities


def compute_harmonic_gain(method_order: MethodOrder, size: int, n: int, degree: int) -> Floats:
    """Return [parity, stratum]: I_T ÷ Σ_{W⊆T} c_W, for a component Σ_{|W|=degree} c_W z_W on one stratum.

    c must be harmonic: it sums to 0 over the supersets of every smaller set.
    """
    differences = np.diff(compute_weights(method_order, size, n), degree, axis=-1)
    gain: Floats = (differences * compute_overlap_probabilities(size, n, degree)).sum(axis=-1)
    return gain


@lru_cache(maxsize=64)
def _list_binomials(n: int) -> tuple[int, ...]:
    row = [1] if n >= 0 else []
    for k in range(n):
        row.append(row[-1] * (n - k) // (k + 1))
    return tuple(row)

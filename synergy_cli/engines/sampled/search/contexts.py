"""A method as a signed distribution of contexts: I_T = Σ_s Q(s) · E[Δ_T v(S ∖ T) | |S| = s]."""

from dataclasses import dataclass
from functools import lru_cache
from math import isqrt, lcm

import numpy as np
from numpy.polynomial import chebyshev

from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.methods.base import MethodOrder

NODES_PER_ROOT_PLAYER = 8
"""Along the diagonal, a bounded game's coefficient of degree d is below exp(−d² / 2n), so 8√n nodes resolve it."""
MIN_WEIGHT, MIN_RELATIVE_WEIGHT = 1e-10, 1e-13
"""A smaller Q(s) is rounding. The second is relative to the largest quadrature weight."""
MIN_ATOM_MASS = 0.15
"""The sizes 0 and n have one context each. With more weight than this, each is a stratum of its own."""


@dataclass(frozen=True)
class ContextStratum:
    """Consecutive coalition sizes whose weights have one sign."""

    mass: float
    sizes: Ints
    cumulative_fractions: Floats
    is_random: bool

    def get_sizes(self, quantiles: Floats) -> Ints:
        return self.sizes[np.searchsorted(self.cumulative_fractions[:-1], quantiles)]


@lru_cache(maxsize=64)
def build_context_strata(method_order: MethodOrder, size: int, n: int) -> tuple[ContextStratum, ...]:
    """Return the strata for the sets of `size` among `n` players."""
    weights = compute_size_weights(method_order, size, n)
    is_atom = np.isin(np.arange(n + 1), [0, n]) & (abs(weights) > MIN_ATOM_MASS)
    boundaries = np.flatnonzero(np.diff(np.sign(weights) * (1 + is_atom))) + 1
    strata = []
    for sizes in np.split(np.arange(n + 1), boundaries):
        if mass := float(weights[sizes].sum()):
            strata.append(
                ContextStratum(mass, sizes, np.cumsum(weights[sizes]) / mass, sizes.tolist() not in ([0], [n]))
            )
    return tuple(strata)


@lru_cache(maxsize=64)
def compute_size_weights(method_order: MethodOrder, size: int, n: int) -> Floats:
    """Return Q(s) for s = 0..n, by a quadrature whose moments are the method's distribution weights.

    The exact table of `compute_coalition_weights` takes O(n³) bit operations, which is minutes at 10,000 players.
    """
    node_count = min(n + 1, NODES_PER_ROOT_PLAYER * (isqrt(n) + 1))
    fractions = method_order.list_weights(size, size + node_count - 1)[size:]
    denominator = lcm(*(fraction.denominator for fraction in fractions))
    # Entry j is the integral of xʲ · T_degree(2x − 1), as an integer to avoid cancellation.
    current = np.array([int(fraction * denominator) for fraction in fractions], object)
    previous, moments = 0 * current, np.empty(node_count)
    for degree in range(node_count):
        moments[degree] = current[0] / denominator
        previous, current = (
            current,
            (2 if degree else 1) * (2 * current[1:] - current[:-1]) - previous[: len(current) - 1],
        )
    nodes = chebyshev.chebpts1(node_count)
    node_weights = chebyshev.chebval(nodes, np.append(moments[0], 2 * moments[1:])) / node_count
    sizes, densities = np.arange(n + 1), (nodes[:, None] + 1) / 2
    log_binomials = np.append(0, np.cumsum(np.log(sizes[:0:-1] / sizes[1:])))
    probabilities = np.exp(log_binomials + sizes * np.log(densities) + (n - sizes) * np.log1p(-densities))
    weights: Floats = node_weights @ (probabilities / probabilities.sum(axis=1, keepdims=True))
    weights[abs(weights) < MIN_WEIGHT + MIN_RELATIVE_WEIGHT * abs(node_weights).max()] = 0
    weights[abs(weights).argmax()] += moments[0] - weights.sum()
    return weights

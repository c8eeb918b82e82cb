"""Distributing the synergies of a game that has none above a known size, its degree.

The model's rounding leaves a small residual. That counts as the synergy of all players,
so complete methods stay complete.
"""

from functools import cache, lru_cache
from math import comb, factorial, sqrt

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.core.estimate import COVERAGE_SIGMAS
from synergy_cli.methods.base import MethodOrder


def distribute_synergies(phi: Floats, residual: Floats, m: int, degree: int, method_order: MethodOrder) -> Floats:
    """φ as [..., set of up to `degree` of m players] → the method's values, [..., set]."""
    order = min(method_order.order, m)
    values = np.empty((*residual.shape, subsets.count_subsets(m, order)))
    for t in range(1, order + 1):
        values[..., subsets.get_size_slice(m, t)] = float(method_order.list_weights(t, m)[m]) * residual[..., None]
    for s in range(1, degree + 1):
        superset_sums = phi[..., subsets.get_size_slice(m, s)]
        for t in range(s, 0, -1):
            # Going down one size at a time reaches each subset in (s − t)! ways.
            superset_sums = superset_sums if t == s else superset_sums[..., _list_supersets(m, t)].sum(axis=-1)
            if t <= order:
                values[..., subsets.get_size_slice(m, t)] += (
                    float(method_order.list_weights(t, m)[s] / factorial(s - t)) * superset_sums
                )
    return values


@lru_cache(maxsize=64)
def _list_supersets(m: int, size: int) -> Ints:
    """[set of this size, m − size]: the sets with one more player, numbered within their own size."""
    larger = subsets.list_subsets(m, size + 1)
    subset_ranks = np.column_stack(
        [subsets.rank_subsets(np.delete(larger, index, axis=1), m) for index in range(size + 1)]
    )
    return np.argsort(subset_ranks, axis=None, kind="stable").reshape(-1, m - size) // (size + 1)


@cache
def compute_error_amplification(method_order: MethodOrder, t: int, m: int, degree: int) -> float:
    """As in `coalition_weights`, but each synergy with a weight for the set adds its own rounding."""
    weights = [abs(float(share)) for share in method_order.list_weights(t, m)]
    weighted_sum = sum(weights[s] * comb(m - t, s - t) * sqrt(2**s) for s in range(t, degree + 1))
    return COVERAGE_SIGMAS * (weighted_sum + weights[m] * (subsets.count_subsets(m, degree) + 1))

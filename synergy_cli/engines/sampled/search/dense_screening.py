"""Screening by the estimator of all sets, whose surrogates suit a game that isn't sparse."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Bools, Floats
from synergy_cli.core.selection import Selection
from synergy_cli.engines.sampled.model_selection import MAX_PLAYERS
from synergy_cli.engines.sampled.row_estimate import solve_sample
from synergy_cli.engines.sampled.sampler import CoalitionSample, CoalitionSampler, count_min_pairs
from synergy_cli.methods.base import MethodOrder

MAX_SET_COUNT, MAX_PAIR_COUNT = 2**21, 2**17
MAX_MINIMUM_FRACTION, RESERVED_COALITIONS = 0.7, 160
"""Of the budget, that the estimator's minimum sample may take together with a reserve for the density test."""
PROBE_CONTEXTS, PROBE_PAIRS = 4, 5
"""Random contexts, and the disjoint random pairs that are measured in each."""
TYPICAL_QUANTILE = 0.75


def can_estimate_all_sets(method_order: MethodOrder, n: int, coalition_count: int) -> bool:
    return (
        n <= MAX_PLAYERS
        and Selection().count_sets(n, method_order.order) <= MAX_SET_COUNT
        and 2 * count_min_pairs([method_order], n) + RESERVED_COALITIONS <= MAX_MINIMUM_FRACTION * coalition_count
    )


def measure_pair_energy(evaluate: Callable[[Bools], Floats], n: int, atol: float, rng: np.random.Generator) -> float:
    """Return the variance that pairs would add to the game, if all were as strong as a typical random one.

    It is 0 for a sparse game. A discrete derivative within `atol` is rounding.
    """
    pair_count, squares = min(PROBE_PAIRS, n // 2), []
    for context in rng.random((PROBE_CONTEXTS, n)) < 0.5:
        first, second = rng.permutation(n)[: 2 * pair_count].reshape(2, -1, 1) == np.arange(n)
        values = evaluate(context ^ np.vstack([np.zeros(n, bool), first, second, first | second]))
        differences = values[0] + np.array([-1, -1, 1]) @ values[1:].reshape(3, -1)
        squares.append((abs(differences) > atol) * differences**2)
    return float(np.quantile(squares, TYPICAL_QUANTILE)) * n * (n - 1) / 32


@dataclass(frozen=True)
class DenseEstimator:
    method_order: MethodOrder
    flop_budget: float

    def sample_coalitions(self, n: int, pair_count: int, rng: np.random.Generator) -> CoalitionSample:
        pair_count = max(min(pair_count, MAX_PAIR_COUNT, 2 ** (n - 1)), count_min_pairs([self.method_order], n))
        sampler = CoalitionSampler([self.method_order], n, pair_count, rng)
        return sampler.sample(pair_count)[sampler.get_fitting_order(pair_count)]

    def estimate_sets(
        self, sample: CoalitionSample, values: Floats, noise_std: float, rng: np.random.Generator
    ) -> tuple[Floats, Floats]:
        """Return the mean and the variance [set], from `values` [side, pair]."""
        n = sample.player_count
        [(means, _, variances)] = solve_sample(sample, values, [self.method_order], self.flop_budget, noise_std, rng)
        # `variances` are the debiased estimate's. Shrinkage lowers them where the sets outnumber the pairs.
        for size in range(1, min(self.method_order.order, n) + 1):
            size_variances = variances[subsets.get_size_slice(n, size)]
            size_variances *= len(sample) / (len(sample) + len(size_variances))
        return means, variances

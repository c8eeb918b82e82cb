"""One row: sample, fit and estimate the errors, until the tolerance or the budget is reached."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats
from synergy_cli.core.game import Game
from synergy_cli.engines.exact import enumeration
from synergy_cli.engines.sampled import background, strata
from synergy_cli.engines.sampled.background import BackgroundAveragedGame
from synergy_cli.engines.sampled.row_estimate import RowEstimate, solve_sample
from synergy_cli.engines.sampled.sampler import CoalitionSample, CoalitionSampler, count_min_pairs
from synergy_cli.methods.base import Axiom, MethodOrder
from synergy_cli.methods.coalition_weights import compute_error_amplification
from synergy_cli.methods.registry import SYNERGY

INITIAL_PAIRS_PER_PLAYER = 16
MAX_MASK_ELEMENTS, MAX_VALUE_ENTRIES = 2**28, 2**21
"""Of one sample. A larger budget goes to further samples, whose estimates are averaged."""
MAX_TABLE_ENTRIES = 2**26
PILOT_FRACTION, SYNERGY_FRACTION = 1 / 2, 1 / 3
"""The maximum fraction of the budget for pilot pairs, and for plain synergies, on all of a large background."""


@dataclass(frozen=True)
class StoppingCriteria:
    budget: int
    """The maximum model calls for a row, over all its baselines. At least `compute_min_budget`."""
    tolerance: float | None = None
    """Stop once every error is within this fraction of the largest value of its size."""
    stopping_tolerance: float = 0.0
    """Replaces a missing `tolerance` as the stopping criterion, but doesn't decide convergence."""
    fit_flop_budget: float = 2.0**35
    """The multiply-adds that fitting may take for a row, beyond one polynomial fit for each target."""
    retry_flop_budget: float = 0.0
    """If above `fit_flop_budget`, the multiply-adds for a second fit when `budget` ends short of the tolerance."""


class RowEstimator:
    def __init__(
        self,
        game: Game,
        row: int,
        method_orders: Sequence[MethodOrder],
        criteria: StoppingCriteria,
        seed: Sequence[int],
    ) -> None:
        self.method_orders, self.criteria, self.rng = method_orders, criteria, np.random.default_rng(list(seed))
        self.stopping_tolerance = criteria.tolerance or criteria.stopping_tolerance
        self.game = BackgroundAveragedGame(game, row)
        self.player_count, self.target_count = len(self.game.players), game.target_count
        self.endpoint_values: Floats = np.zeros((2, self.target_count))
        """Of the empty and the grand coalition, over the full background."""
        self.synergies: Floats = np.zeros((self.target_count, 0))
        """Of the smallest sets, over the full background, where the other values use a subsample."""

    def estimate(self) -> list[RowEstimate]:
        """Return one estimate for each of `method_orders`. Raises NonFiniteValueError."""
        n, budget = self.player_count, self.criteria.budget
        if n == 0:
            values = self.game.evaluate_coalitions(self.game.pair_indices[:1], np.zeros((1, 1, 0), bool))
            self.endpoint_values[:] = values[0, :, 0]
            return [RowEstimate(*np.zeros((4, self.target_count, 0))) for _ in self.method_orders]
        if not background.can_use_all_baselines(budget, self.method_orders, n, len(self.game.pair_indices)):
            self._subsample_baselines()
        coalition_count = (budget - self.game.call_count) // len(self.game.pair_indices)
        min_pairs = count_min_pairs(self.method_orders, n)
        max_table_size = max(MAX_TABLE_ENTRIES // self.game.target_count, 2 * min_pairs)
        if enumeration.count_calls(self.method_orders, n) <= min(coalition_count, max_table_size):
            return self._solve_exactly()
        max_pairs = max(min(MAX_MASK_ELEMENTS // n, MAX_VALUE_ENTRIES // self.game.target_count), 2 * min_pairs)
        sample_count = -(-(coalition_count // 2) // max_pairs)
        pair_count = min(coalition_count // 2 // sample_count, 2 ** (n - 1))
        sums, estimates = self._grow_sample(self._choose_initial_pair_count(pair_count), pair_count)
        for count in range(2, coalition_count // 2 // pair_count + 1):
            if self._compute_stopping_ratio(estimates) <= 1:
                break
            statistics, _ = self._grow_sample(pair_count, pair_count)
            sums = [total + addend for total, addend in zip(sums, statistics, strict=True)]
            estimates = self._build_estimates(sums, count)
        return estimates

    def list_size_slices(self, method_order: MethodOrder) -> list[slice]:
        """Return the slice of each set size in an estimate of `method_order`."""
        n = self.player_count
        return [subsets.get_size_slice(n, size) for size in range(1, min(method_order.order, n) + 1)]

    def _subsample_baselines(self) -> None:
        """Get the endpoint values, the influence and any cheap synergies from the full background first."""
        game, n, budget = self.game, self.player_count, self.criteria.budget
        weights = game.base_game.weights
        remaining_calls = budget - background.compute_min_calls(self.method_orders, n, len(weights))
        pilot_calls = min(int(PILOT_FRACTION * budget), remaining_calls)
        self.endpoint_values, influences = game.measure_influence(pilot_calls, self.rng)
        synergy = [MethodOrder(SYNERGY, max(strata.find_synergy_sizes(self.method_orders, n), default=0))]
        synergy_budget = min(SYNERGY_FRACTION * budget, remaining_calls - game.call_count)
        if synergy[0].order and enumeration.count_calls(synergy, n) * len(weights) <= synergy_budget:
            self.synergies = enumeration.compute_interactions(game, synergy)[0].values[0]
        count = background.choose_sample_size(budget - game.call_count, self.method_orders, n, weights, influences)
        game.subsample_baselines(count, influences, self.rng)

    def _solve_exactly(self) -> list[RowEstimate]:
        estimates = enumeration.compute_interactions(self.game, self.method_orders)
        if not self.game.is_subsampled:
            self.endpoint_values = np.concatenate([estimates[0].baseline_prediction, estimates[0].prediction])
        replicates = [exact.values.reshape(len(self.game.coefficients), self.target_count, -1) for exact in estimates]
        return self._build_estimates([np.stack([mean, mean, 0 * mean, *groups]) for mean, *groups in replicates])

    def _grow_sample(self, pair_count: int, max_pairs: int) -> tuple[list[Floats], list[RowEstimate]]:
        """Grow one sample from `pair_count` to at most `max_pairs`. Return its statistics and estimates."""
        sampler = CoalitionSampler(self.method_orders, self.player_count, max_pairs, self.rng)
        values = np.empty((2, self.game.target_count, 0))
        while True:
            sample = sampler.sample(pair_count)
            values = np.concatenate([values, self.game.evaluate_pairs(sample.masks[values.shape[-1] :])], axis=-1)
            if not self.game.is_subsampled:
                self.endpoint_values = values[..., 0]
            order = sampler.get_fitting_order(pair_count)
            flop_budget = self.criteria.fit_flop_budget * (pair_count / max_pairs) ** 0.5
            statistics = self._fit_sample(sample[order], values[..., order], flop_budget)
            estimates = self._build_estimates(statistics)
            if (ratio := self._compute_stopping_ratio(estimates)) <= 1:
                return statistics, estimates
            if pair_count == max_pairs:
                if self.criteria.retry_flop_budget > flop_budget:
                    statistics = self._fit_sample(sample[order], values[..., order], self.criteria.retry_flop_budget)
                    estimates = self._build_estimates(statistics)
                return statistics, estimates
            # Errors fall at least as the square root of the sample size, and faster while the fit improves.
            pair_count = int(pair_count * np.clip(1.4 * min(ratio, 100) ** 1.7, 1.5, 12))
            if pair_count > max_pairs / 2 or not self.stopping_tolerance:
                pair_count = max_pairs

    def _choose_initial_pair_count(self, max_pairs: int) -> int:
        n = self.player_count
        count = max(count_min_pairs(self.method_orders, n) + INITIAL_PAIRS_PER_PLAYER * n, min(max_pairs // 64, 2**13))
        # Without a tolerance, a first fit only detects a game that further calls can't improve.
        min_saving = 2 if self.stopping_tolerance else 16
        return count if count * min_saving <= max_pairs else max_pairs

    def _fit_sample(self, sample: CoalitionSample, values: Floats, flop_budget: float) -> list[Floats]:
        """Return [statistic, target, set] for each of `method_orders`.

        The statistics are the shrunk values, the debiased values, their variances, and then the debiased
        values of each random group of baselines.
        """
        replicates = values.reshape(2, -1, self.target_count, len(sample))
        by_target, target_flops = [], flop_budget / self.target_count
        for target, noise_std in enumerate(self.game.rounding_std.tolist()):
            mean, *groups = replicates[:, :, target].swapaxes(0, 1)
            statistics = solve_sample(sample, mean, self.method_orders, target_flops, noise_std, self.rng)
            by_group = [
                [result[1].copy() for result in solve_sample(sample, group, self.method_orders, 0, noise_std, self.rng)]
                for group in groups
            ]
            by_target.append([np.vstack(rows) for rows in zip(statistics, *by_group, strict=True)])
        return [np.stack(results, axis=1) for results in zip(*by_target, strict=True)]

    def _build_estimates(self, sums: list[Floats], sample_count: int = 1) -> list[RowEstimate]:
        """Combine the `sums` of what `_fit_sample` returned for `sample_count` samples."""
        estimates, n = [], self.player_count
        for method_order, total in zip(self.method_orders, sums, strict=True):
            means, size_slices = total / sample_count, self.list_size_slices(method_order)
            factors = [compute_error_amplification(method_order, size, n) for size in range(1, len(size_slices) + 1)]
            rounding = np.outer(self.game.rounding_std, np.take(factors, subsets.list_sizes(n, len(size_slices)) - 1))
            result = RowEstimate(means[0], means[1], means[2] / sample_count, rounding)
            for size_slice in size_slices:
                result.restore_outliers(size_slice)
            if self.game.is_subsampled:
                result.variances += background.compute_subsampling_variances(means[3:], size_slices)
            for size in strata.find_synergy_sizes([method_order], n) if self.synergies.size else ():
                size_slice = size_slices[size - 1]
                result.values[:, size_slice] = result.debiased[:, size_slice] = self.synergies[:, size_slice]
                result.variances[:, size_slice] = 0
            if Axiom.COMPLETENESS in method_order.method.axioms:
                result.enforce_efficiency(self.endpoint_values[1] - self.endpoint_values[0])
            estimates.append(result)
        return estimates

    def _compute_stopping_ratio(self, estimates: list[RowEstimate]) -> float:
        return max(
            result.compute_error_ratio(self.stopping_tolerance, self.list_size_slices(method_order))
            for method_order, result in zip(self.method_orders, estimates, strict=True)
        )

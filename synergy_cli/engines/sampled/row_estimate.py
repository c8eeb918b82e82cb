"""One row's values and errors for each method and order."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import log

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats
from synergy_cli.core.estimate import COVERAGE_SIGMAS
from synergy_cli.engines.sampled import strata
from synergy_cli.engines.sampled.model_selection import fit_surrogates
from synergy_cli.engines.sampled.residual_correction import estimate_values
from synergy_cli.engines.sampled.sampler import CoalitionSample
from synergy_cli.engines.sampled.surrogate import SurrogateEnsemble
from synergy_cli.methods.base import MethodOrder

ONE_SIDED_SIGMAS = 1.75
"""A biased value can miss on one side only. This exceeds the normal 1.64, as the variance is estimated."""
OUTLIER_THRESHOLD = 1.3
"""On the squared z-score, per log of the set count. Pure noise reaches 2, and then stays within its error."""
ROUNDING_MARGIN = 2
"""An error within this multiple of the model's rounding meets any tolerance: no call can reduce it."""


@dataclass
class RowEstimate:
    """All arrays are [target, set of players]."""

    values: Floats
    debiased: Floats
    """Estimates without the bias of shrinkage and of the surrogate. They center the confidence interval."""
    variances: Floats
    """Of `debiased`."""
    rounding_errors: Floats

    @property
    def errors(self) -> Floats:
        """The half-width around `values` that reaches the far confidence bound of `debiased`."""
        std = np.sqrt(self.variances)
        sampling = np.maximum(abs(self.values - self.debiased) + ONE_SIDED_SIGMAS * std, COVERAGE_SIGMAS * std)
        return np.hypot(sampling, self.rounding_errors)

    def compute_error_ratio(self, tolerance: float, size_slices: Sequence[slice]) -> float:
        """Return the largest error ÷ (`tolerance` · the largest value in the same one of `size_slices`)."""
        errors, ratio = self.errors, 0.0
        for size_slice in size_slices:
            atol = tolerance * abs(self.values[:, size_slice]).max(axis=1, keepdims=True)
            atol = np.maximum(atol, ROUNDING_MARGIN * self.rounding_errors[:, size_slice]).clip(1e-300)
            ratio = max(ratio, float((errors[:, size_slice] / atol).max()))
        return ratio

    def restore_outliers(self, size_slice: slice) -> None:
        """Undo the shrinkage in `size_slice` where it is significant, by continuous thresholding."""
        bias = self.debiased[:, size_slice] - self.values[:, size_slice]
        threshold = OUTLIER_THRESHOLD * log(1 + bias.shape[1]) * self.variances[:, size_slice]
        is_outlier = bias**2 > threshold
        bias = bias[is_outlier]
        self.values[:, size_slice][is_outlier] += bias * (1 - (threshold[is_outlier] / bias**2) ** 2)

    def enforce_efficiency(self, expected_sum: Floats) -> None:
        """Project both estimates onto the sum `expected_sum` [target], in proportion to `variances`."""
        total_variance = self.variances.sum(axis=1, keepdims=True)
        fractions = self.variances / np.where(total_variance > 0, total_variance, 1)
        for estimates in (self.values, self.debiased):
            estimates += fractions * (expected_sum[:, None] - estimates.sum(axis=1, keepdims=True))


def solve_sample(
    sample: CoalitionSample,
    coalition_values: Floats,
    method_orders: Sequence[MethodOrder],
    flop_budget: float,
    noise_std: float,
    rng: np.random.Generator,
) -> list[Floats]:
    """Estimate one game from its `coalition_values` [side, pair].

    Returns [3, set] for each of `method_orders`: shrunk values, debiased values and variances.
    """
    n = sample.player_count
    coalition_values = coalition_values - coalition_values[0, 0]
    scale = float(abs(coalition_values).max()) or 1.0  # the fits work partly in float32
    order = max(method_order.order for method_order in method_orders)
    components = strata.to_parity_components(*coalition_values / scale)
    empty = SurrogateEnsemble(sample, (), components, components)
    ensemble = fit_surrogates(empty, order, flop_budget, max(noise_std / scale / 2, 1e-14), rng)
    results: list[Floats] = []
    for method_order in method_orders:
        result = np.zeros((3, subsets.count_subsets(n, method_order.order)))
        for size in range(1, min(method_order.order, n) + 1):
            size_slice = subsets.get_size_slice(n, size)
            if method_order.is_synergy_at(size, n):
                result[:2, size_slice] = _compute_synergies(sample, coalition_values[0], size)
            else:
                result[:, size_slice] = estimate_values(ensemble, method_order, size) * [[scale], [scale], [scale**2]]
        results.append(result)
    return results


def _compute_synergies(sample: CoalitionSample, coalition_values: Floats, size: int) -> Floats:
    """Return [set of this size], from the fully enumerated strata. The empty set's value must be 0."""
    n = sample.player_count
    by_rank = np.empty(subsets.count_subsets(n, size))
    for stratum in range(1, size + 1):
        pairs = np.flatnonzero(sample.stratum == stratum)
        members = np.nonzero(sample.masks[pairs])[1].reshape(-1, stratum)
        by_rank[subsets.rank_subsets(members, n)] = coalition_values[pairs]
    return subsets.sum_over_subsets(by_rank, n, size, sign=-1)[subsets.get_size_slice(n, size)]

"""The reported values and errors. They come from fresh contexts, so choosing the sets doesn't bias them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import compress

import numpy as np

from synergy_cli.core.arrays import Floats
from synergy_cli.core.estimate import COVERAGE_SIGMAS
from synergy_cli.engines.sampled.row_estimate import ROUNDING_MARGIN
from synergy_cli.engines.sampled.search.differences import DifferenceSampler
from synergy_cli.engines.sampled.sparse import Term

MIN_REPLICATES = 2
MIN_AVERAGED_REPLICATES = 32
"""If this many fit the budget on the whole background, no baseline is sampled."""
FIRST_ROUND_REPLICATES, ROUND_GROWTH = 48, 4
EXACT_ROUND_REPLICATES = 8
"""The first round where the control variate predicted held-out coalitions exactly."""
PRIOR_DEGREES = 2
"""The weight of a pooled variance in each set's own. A few contexts can miss those in which a set differs."""
NORMAL_QUANTILE = 2.2


@dataclass(frozen=True)
class SetEstimates:
    sets: Sequence[Term]
    values: Floats
    errors: Floats
    rounding_errors: Floats

    def compute_error_ratio(self, tolerance: float) -> float:
        """Return the largest error ÷ (`tolerance` · the largest value of its size)."""
        sizes = np.array([len(members) for members in self.sets], int)
        largest = np.zeros(sizes.max(initial=0) + 1)
        np.maximum.at(largest, sizes, abs(self.values))
        atol = np.maximum(tolerance * largest[sizes], ROUNDING_MARGIN * self.rounding_errors).clip(1e-300)
        return float((self.errors / atol).max(initial=0))


def confirm_sets(
    sets: Sequence[Term],
    sampler: DifferenceSampler,
    prior_variances: Floats | None,
    max_call_count: int,
    tolerance: float,
) -> SetEstimates:
    """Measure `sets` until their errors meet `tolerance`, or the game's call count nears `max_call_count`.

    `prior_variances` [set] tell how far the screening leaves each value open. Without a screening, a rare context
    is assumed to differ by as much as the value itself.
    """
    game, sizes = sampler.game, [len(members) for members in sets]
    masses = np.array([sum(abs(stratum.mass) for stratum in sampler.get_strata(size)) for size in sizes])
    values, sampling_errors = sampler.get_control_values(sets), np.zeros(len(sets))

    def build_estimates() -> SetEstimates:
        rounding = COVERAGE_SIGMAS * np.sqrt(np.exp2(sizes)) * masses * game.rounding_std[sampler.target]
        return SetEstimates(sets, values, np.hypot(sampling_errors, rounding), rounding)

    averaging = replace(sampler, averages_baselines=True)
    is_sampled = np.array([sampler.has_random_contexts(size) for size in sizes], bool)
    if averaging.count_calls(sets, MIN_REPLICATES) > max_call_count - game.call_count and len(game.weights) > 1:
        is_sampled[:] = True
    if not is_sampled.all():
        values[~is_sampled] += averaging.measure_replicates(list(compress(sets, ~is_sampled)), np.zeros(1))[0]
    sampled_sets, controls = list(compress(sets, is_sampled)), values[is_sampled]
    if averaging.count_calls(sampled_sets, MIN_AVERAGED_REPLICATES) <= max_call_count - game.call_count:
        sampler = averaging
    is_exact = prior_variances is not None and (prior_variances <= build_estimates().rounding_errors ** 2).all()
    first_count = EXACT_ROUND_REPLICATES if is_exact else FIRST_ROUND_REPLICATES
    count, degrees, (sums, squares) = 0, float(PRIOR_DEGREES), np.zeros((2, len(sampled_sets)))
    while sampled_sets and (not count or build_estimates().compute_error_ratio(tolerance) > 1):
        max_count = sampler.count_replicates(sampled_sets, max_call_count - game.call_count)
        new_count = max(first_count, (ROUND_GROWTH - 1) * count)
        new_count = max_count if max_count < 2 * new_count else new_count
        if count and new_count < MIN_REPLICATES:
            break
        quantiles = (np.arange(new_count) + sampler.rng.random(new_count)) / new_count
        replicates = sampler.measure_replicates(sampled_sets, quantiles)
        # Successive differences leave out the trend over the context size, which the stratification removes.
        squares += np.mean(np.diff(replicates, axis=0) ** 2, axis=0) / 2 * new_count
        sums, count, degrees = sums + replicates.sum(axis=0), count + new_count, degrees + (new_count - 1) * 2 / 3
        sample_variances = squares / count
        priors = (sums / count) ** 2 if prior_variances is None else prior_variances[is_sampled]
        pooled = np.maximum((sample_variances / masses[is_sampled] ** 2).mean(), priors) * masses[is_sampled] ** 2
        variances = (sample_variances + (pooled - sample_variances).clip(0) * PRIOR_DEGREES / degrees) / count
        values[is_sampled] = controls + sums / count
        # The first terms of Student's quantile in 1 / degrees.
        sampling_errors[is_sampled] = NORMAL_QUANTILE * (1 + 1.35 / degrees + 2 / degrees**2) * np.sqrt(variances)
    return build_estimates()

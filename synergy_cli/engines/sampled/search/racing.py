"""Bayesian racing: measure the candidates whose membership in the top is most uncertain."""

from collections.abc import Callable
from math import erfc

import numpy as np

from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.core.top_sets import select_top_sets
from synergy_cli.engines.sampled.search.candidates import Candidates
from synergy_cli.engines.sampled.search.differences import DifferenceSampler, list_subsets
from synergy_cli.engines.sampled.sparse import Term

ROUND_COUNT = 10
GOLDEN_RATIO = (5**0.5 - 1) / 2
PRIOR_DEGREES = 3
"""The weight of the pooled context variance in each candidate's own, in replicates."""
ACTIVE_SCORE_FRACTION = 0.8
"""A round measures the best candidates that hold this fraction of the expected gain."""
MIN_RELATIVE_GAIN = 1e-4
"""Of the weakest finalist's magnitude. Below this expected gain, the race is decided."""
POOLED_DEGREES = 10
"""The weight of the assumption that a set varies over contexts by its own magnitude, in replicates."""


def select_finalists(candidates: Candidates, sampler: DifferenceSampler, top: int, max_call_count: int) -> Ints:
    """Return the indices of the `top` strongest `candidates`, once the game's call count nears `max_call_count`."""
    sets, game = candidates.sets, sampler.game
    if len(sets) <= top:
        return np.arange(len(sets))
    controls = sampler.get_control_values(sets)
    scales = (candidates.variances + (candidates.means - controls) ** 2).clip(1e-200)
    is_random = np.array([sampler.is_random(len(members)) for members in sets])
    counts, sums, squares = np.zeros((3, len(sets)))
    offset = sampler.rng.random()
    for remaining_rounds in range(ROUND_COUNT, -1, -1):
        deviations, degrees = (squares - sums**2 / counts.clip(1)).clip(0), (counts - 1).clip(0)
        pooled = scales * ((deviations / scales).sum() + POOLED_DEGREES) / (degrees @ is_random + POOLED_DEGREES)
        noise = is_random * (deviations + PRIOR_DEGREES * pooled) / (degrees + PRIOR_DEGREES)
        gains = np.where(counts, counts * candidates.variances / (counts * candidates.variances + noise + 1e-300), 0)
        means = candidates.means + gains * (controls + sums / counts.clip(1) - candidates.means)
        variances = candidates.variances * (1 - gains)
        ranking = select_top_sets(means, top + 1)
        boundary = abs(means[ranking[-2:]]).mean()
        scores = _compute_expected_gains(abs(means) - boundary, variances / np.sqrt(variances + noise / 4 + 1e-300))
        if not remaining_rounds or scores.sum() <= MIN_RELATIVE_GAIN * boundary + game.rounding_std[sampler.target]:
            break
        round_calls = (max_call_count - game.call_count) // remaining_rounds
        active = _choose_active(sets, scores, round_calls, sampler.count_calls_per_flip)
        if len(active):
            active_sets = [sets[index] for index in active]
            count = max(sampler.count_replicates(active_sets, round_calls), 1)
            quantiles = (np.arange(count) + (offset + remaining_rounds * GOLDEN_RATIO) % 1) / count
            replicates = sampler.measure_replicates(active_sets, quantiles)
            counts[active] += count
            sums[active] += replicates.sum(axis=0)
            squares[active] += (replicates**2).sum(axis=0)
    return ranking[:top]


def _compute_expected_gains(distances: Floats, stds: Floats) -> Floats:
    """The knowledge gradient: the expected overshoot of a boundary at `distances`, by a mean that moves by `stds`."""
    z = np.minimum(abs(distances) / stds.clip(1e-300), 30)
    gains: Floats = stds * (np.exp(-(z**2) / 2) / np.sqrt(2 * np.pi) - z * np.vectorize(erfc)(z / 2**0.5) / 2)
    return gains.clip(0)


def _choose_active(sets: list[Term], scores: Floats, max_calls: int, count_calls: Callable[[int], int]) -> Ints:
    """Return the indices of the best `sets` per call, for which one replicate takes at most `max_calls`."""
    rates = scores / [2 ** len(members) - 1 for members in sets]
    order = np.argsort(-rates, kind="stable")
    order = order[: np.searchsorted(np.cumsum(scores[order]), ACTIVE_SCORE_FRACTION * scores.sum()) + 1]
    flips: set[tuple[int, Term]] = set()
    for position, index in enumerate(order.tolist()):
        size = len(sets[index])
        new_flips = {(size, subset) for subset in list_subsets(sets[index])} - flips
        flips |= new_flips
        if (max_calls := max_calls - len(new_flips) * count_calls(size)) < 0:
            return order[:position]
    return order

"""Screening by gradients: flipping one player changes the gradient by about its interaction with each of the others.

A gradient is taken at a corner of the cube, and Δ_i spans an edge, so this only ranks the candidates.
"""

from collections.abc import Callable

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints, split_range
from synergy_cli.core.derivatives import ModelEvaluator
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.core.top_sets import select_top_sets
from synergy_cli.engines.sampled.search.candidates import MAX_PAIR_COUNT, Priors
from synergy_cli.engines.sampled.search.differences import DifferenceSampler, sample_coalitions

Slopes = Callable[[int, Bools], Floats]
"""A baseline and masks [mask, player] → [mask, player]: the derivative from each player's baseline to its value."""

CALLS_PER_GRADIENT = 3
PILOT_COUNT = 24
"""Gradients in random contexts. How much a player's slope varies over them tells how much it interacts."""
MIN_CONTEXTS, MAX_CONTEXTS = 4, 32
MAX_TABLE_ENTRIES = 2**21
RELATIVE_STD = 0.2
"""Of a pair's estimate, from taking slopes for differences."""
BLOCK_ELEMENTS = 2**20


def build_slopes(evaluator: ModelEvaluator, inputs: InputBatch, row: int, players: Ints) -> Slopes:
    """`evaluator` has one target."""

    def compute_slopes(baseline: int, masks: Bools) -> Floats:
        assert evaluator.gradient is not None
        pair_index = np.array([row * len(inputs.weights) + baseline])
        endpoints = {name: inputs.get_endpoints(name, pair_index) for name in inputs.feature_index}
        feature_masks, slopes = (np.zeros((len(masks), inputs.feature_count), dtype) for dtype in (bool, float))
        feature_masks[:, players] = masks
        for block in split_range(len(masks), BLOCK_ELEMENTS // sum(map(len, inputs.feature_index.values()))):
            points = {
                name: np.where(feature_masks[block][:, inputs.feature_index[name]], full, empty)
                for name, (empty, full) in endpoints.items()
            }
            for name, gradients in evaluator.gradient(inputs.to_model_inputs(points), None).items():
                (empty, full), feature_index = endpoints[name], inputs.feature_index[name]
                products = np.nan_to_num(gradients[:, 0] * (full - empty), posinf=0, neginf=0)
                np.add.at(slopes[block].T, feature_index[feature_index != FIXED], products.T[feature_index != FIXED])
        return slopes[:, players]

    return compute_slopes


def list_pair_priors(slopes: Slopes, sampler: DifferenceSampler, max_calls: int) -> Priors:
    """Return the strongest pairs by the gradients, or nothing if `max_calls` is too few."""
    game, rng, n = sampler.game, sampler.rng, sampler.game.player_count
    gradient_count = max_calls // CALLS_PER_GRADIENT - PILOT_COUNT
    player_count = min(gradient_count // MIN_CONTEXTS - 1, MAX_TABLE_ENTRIES // n, n)
    if player_count < 1:
        return {}
    baselines = game.sample_baselines(context_count := min(gradient_count // (player_count + 1), MAX_CONTEXTS), rng)
    game.call_count += CALLS_PER_GRADIENT * (PILOT_COUNT + context_count * (player_count + 1))
    pilot = slopes(baselines[0], rng.random((PILOT_COUNT, n)) < 0.5)
    players = np.sort(select_top_sets(pilot.std(axis=0), player_count))
    flips = np.vstack([np.zeros(n, bool), players[:, None] == np.arange(n)])
    stratum = max(sampler.get_strata(2), key=lambda stratum: abs(stratum.mass))
    sizes = stratum.get_sizes((np.arange(context_count) + 0.5) / context_count)
    sums, squares = np.zeros((2, player_count, n))
    for baseline, context in zip(baselines.tolist(), sample_coalitions(sizes, n, rng), strict=True):
        values = slopes(baseline, context ^ flips)
        differences = (values[1:] - values[0]) * np.where(context[players], -1, 1)[:, None]
        differences[:, players] = (differences[:, players] + differences[:, players].T) / 2
        sums += differences
        squares += differences**2
    means, squares = sums / context_count, squares / context_count
    means[:, players] = np.triu(means[:, players], 1)
    indices, partners = np.divmod(select_top_sets(means.ravel(), min(max_calls // 2, MAX_PAIR_COUNT)), n)
    means, squares = means[indices, partners], squares[indices, partners]
    variances: Floats = (squares - means**2).clip(0) / (context_count - 1) + RELATIVE_STD**2 * squares
    pairs = np.sort([players[indices], partners], axis=0).T.tolist()
    pair_means: Floats = means
    entries = zip(pairs, pair_means.tolist(), variances.tolist(), strict=True)
    return {tuple(pair): (mean, variance) for pair, mean, variance in entries if mean}

"""Model selection: which surrogates to fit, and to how much of the sample, within a FLOP budget.

FLOPs are multiply-adds. The thresholds were calibrated with `python -m benchmarks.accuracy tune`.
"""

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats
from synergy_cli.engines.sampled import gaussian_process, mlp
from synergy_cli.engines.sampled.moments import compute_moments
from synergy_cli.engines.sampled.polynomial import add_polynomials
from synergy_cli.engines.sampled.sampler import CoalitionSample
from synergy_cli.engines.sampled.sparse import SparseSurrogate
from synergy_cli.engines.sampled.stepwise import add_sparse_surrogate
from synergy_cli.engines.sampled.surrogate import SurrogateEnsemble

MAX_PLAYERS = 400
"""With more players, only a linear surrogate justifies its cost."""
EXACT_LOSS_RATIO = 4
"""A loss within this multiple of the rounding's variance leaves nothing to fit."""
MAX_REFINED_LOSS_RATIO = 2
"""A specialized surrogate with more than this multiple of the best loss can't win by being refined."""
ADDITIVE_PAIRS_PER_PLAYER = 50
"""Ample for the additive surrogate's one free coefficient."""

SEARCH_FLOP_FRACTION, GP_FLOP_FRACTION, MLP_FLOP_FRACTION = 1 / 2, 1 / 2, 1 / 8
"""Of the FLOP budget. Their sum may exceed 1, as few games run all three fits to their limit."""

SEARCH_OVERHEAD_PLAYERS = 30
"""The search's fixed work for each pair equals that of this many more players."""
SEARCH_COST, MIN_SEARCH_COST = 20_000, 8_000
"""FLOPs per pair and player: the value that sets a search's sample size, and its minimum budget."""
MIN_SEARCH_PAIRS_PER_PLAYER = 8
"""With fewer, no interaction reaches the search's significance threshold."""
DECISIVE_SEARCH_PAIRS_PER_PLAYER = 16
"""With this many, a search that trails the general surrogates rarely overtakes them."""
MAX_FIRST_SEARCH_PAIRS, MAX_SEARCH_PAIRS = 2**12, 2**14
"""A round costs in proportion to the pairs, so a search finds more by starting on few."""
MAX_SEARCH_FLOPS = 2.0**34
"""About a second. Past this, a repeated search gets the same FLOP budget as its predecessor."""
SEARCH_GROWTH = 3
"""Each repeated search multiplies the pair count and the FLOP budget by this."""
MIN_SEARCH_GAIN = 1.5
"""A search is repeated again only if its last repetition divided the loss by this."""
PROMISING_ADDITIVE_RATIO, PROMISING_RANGE = 0.4, (1.2, 3.0)
"""An indecisive search is repeated below this ratio to the additive loss, within this range of the best."""
DECISIVE_RATIO = 0.7
"""A decisive search is repeated below this ratio to the best loss."""

MAX_UNITS = 4
"""The network is for outputs that saturate along few directions, and costs the square of its width."""
MIN_PAIRS_PER_WEIGHT, MAX_PAIRS_PER_WEIGHT = 2, 20
"""With fewer the network overfits, and more hardly improve it."""
MLP_OVERHEAD_WEIGHTS = 60
"""A training step's fixed work for each pair equals that of this many more weights."""
MEAN_MASK_VARIANCE = 1 / 6
"""Of one player's presence, over uniformly distributed coalition sizes."""

MIN_GP_PAIRS, MAX_GP_PAIRS = 256, 2560
"""With fewer of a larger sample the polynomial predicts better. More take over 50 MB for each matrix."""
KERNEL_ENTRY_COST = 300
"""Of one kernel entry's exponential and division, beyond the product over the players."""


def fit_surrogates(
    empty: SurrogateEnsemble, order: int, flop_budget: float, noise_std: float, rng: np.random.Generator
) -> SurrogateEnsemble:
    """Fit the residual of the ensemble `empty`, whose rounding has the standard deviation `noise_std`."""
    n, pair_count = empty.sample.player_count, len(empty.sample)
    additive = empty.add_surrogate(_fit_additive(empty.sample, empty.residual), np.ones((2, 0)))
    if additive.loss <= n * noise_std**2 or n > MAX_PLAYERS:
        return add_polynomials(additive, 1)

    gp_pairs = _count_gp_pairs(n, pair_count, order, GP_FLOP_FRACTION * flop_budget)

    def refine_ensemble(ensemble: SurrogateEnsemble) -> SurrogateEnsemble:
        """Add the general surrogates of the residual."""
        ensemble = gaussian_process.add_gaussian_process(ensemble, gp_pairs) if gp_pairs else ensemble
        return ensemble if gp_pairs == pair_count else add_polynomials(ensemble, 2)

    if not flop_budget:
        return refine_ensemble(additive)
    exact_loss = EXACT_LOSS_RATIO * noise_std**2
    width = n + SEARCH_OVERHEAD_PLAYERS
    search_pairs = min(int(flop_budget / (SEARCH_COST * width)), MAX_FIRST_SEARCH_PAIRS)
    search_pairs = min(pair_count, max(search_pairs, MIN_SEARCH_PAIRS_PER_PLAYER * n))
    search_flops = max(SEARCH_FLOP_FRACTION * flop_budget, MIN_SEARCH_COST * search_pairs * width)
    sparse = add_sparse_surrogate(empty, search_pairs, search_flops, noise_std, rng)
    if sparse.loss <= exact_loss:
        return sparse
    best = refine_ensemble(additive)
    # A search with a low loss may be close to recovering every term, which justifies more FLOPs.
    if DECISIVE_SEARCH_PAIRS_PER_PLAYER * n <= search_pairs < pair_count:
        max_loss = DECISIVE_RATIO * best.loss
    else:
        low, high = (ratio * best.loss for ratio in PROMISING_RANGE)
        max_loss = min(max(PROMISING_ADDITIVE_RATIO * additive.loss, low), high)
    max_pairs = min(pair_count, MAX_SEARCH_PAIRS)
    while exact_loss < sparse.loss < max_loss and (search_flops < MAX_SEARCH_FLOPS or search_pairs < max_pairs):
        previous, max_loss = sparse.members[0][1], sparse.loss / MIN_SEARCH_GAIN
        assert isinstance(previous, SparseSurrogate)
        search_pairs = min(max_pairs, SEARCH_GROWTH * search_pairs)
        if search_flops < MAX_SEARCH_FLOPS:
            search_flops *= SEARCH_GROWTH
        sparse = add_sparse_surrogate(empty, search_pairs, search_flops, noise_std, rng, previous.terms)
    specialized = [sparse, *_fit_mlp(empty, MLP_FLOP_FRACTION * flop_budget, rng)]
    for ensemble in sorted(specialized, key=lambda ensemble: ensemble.loss):
        should_refine = exact_loss < ensemble.loss < MAX_REFINED_LOSS_RATIO * best.loss
        best = best.blend_with(refine_ensemble(ensemble) if should_refine else ensemble)
    return best


def _fit_mlp(empty: SurrogateEnsemble, flop_budget: float, rng: np.random.Generator) -> list[SurrogateEnsemble]:
    """Fit the widest network that `flop_budget` and the sample can train, if any."""
    sample = empty.sample
    for unit_count in range(MAX_UNITS, 0, -1):
        weight_count = sample.player_count * (unit_count + 1)
        max_pairs = int(flop_budget / mlp.TRAINING_STEPS / (weight_count + MLP_OVERHEAD_WEIGHTS) ** 2)
        pair_count = min(len(sample), MAX_PAIRS_PER_WEIGHT * weight_count, max_pairs)
        if pair_count >= MIN_PAIRS_PER_WEIGHT * weight_count:
            gradient = _estimate_gradient(sample[:pair_count], empty.residual[1, :pair_count])
            return [mlp.add_mlp(empty, pair_count, gradient, unit_count, rng)]
    return []


def _fit_additive(sample: CoalitionSample, components: Floats) -> SparseSurrogate:
    """Scale each player's mean effect at the two endpoints to fit `components`: exact for an additive game."""
    n = sample.player_count
    size_effects = components[0, 0] + components[1, 0] * np.linspace(1, -1, n + 1)
    effects = components[1, 1 : n + 1] - components[1, 1 : n + 1].mean()
    subsample = sample[: ADDITIVE_PAIRS_PER_PLAYER * n]
    predicted = subsample.masks @ effects
    target = components[1, : len(subsample)] - size_effects[subsample.stratum] + components[0, 0]
    scale = predicted @ target / (predicted @ predicted or 1)
    return SparseSurrogate(size_effects, [(player,) for player in range(n)], scale * effects)


def _estimate_gradient(sample: CoalitionSample, odd: Floats) -> Floats:
    """Return [player]: roughly the direction in which the game with the odd component `odd` increases."""
    centered = odd - (np.bincount(sample.stratum, odd) / sample.stratum_counts)[sample.stratum]
    covariances = compute_moments(sample.masks, centered[None], 1)[0] / len(sample)
    gradient: Floats = covariances / MEAN_MASK_VARIANCE - 2 * odd[0] / sample.player_count
    return gradient


def _count_gp_pairs(n: int, pair_count: int, order: int, flop_budget: float) -> int:
    """Return the maximum pair count of a Gaussian process within `flop_budget`, or 0 if too small to be useful."""
    pairs = np.arange(1, min(pair_count, MAX_GP_PAIRS) + 1.0)
    learning_flops = 8 * gaussian_process.LEARNING_STEPS * pairs.clip(0, gaussian_process.LEARNING_PAIRS) ** 3
    solve_flops = 2 * pairs**3
    prediction_flops = pairs * pair_count * (2 * n + KERNEL_ENTRY_COST)
    readout_flops = pairs * 4 * gaussian_process.QUADRATURE_NODE_COUNT * n * (1 + subsets.count_subsets(n, order - 1))
    max_pairs = int((learning_flops + solve_flops + prediction_flops + readout_flops <= flop_budget).sum())
    # On a subsample it must outperform the polynomial, which has about n² / 2 coefficients.
    return max_pairs if max_pairs >= min(pair_count, max(MIN_GP_PAIRS, n * n)) else 0

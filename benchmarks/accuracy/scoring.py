"""Run the sampled engine on one trial, and score it against the exact values."""

from functools import lru_cache

import numpy as np

from benchmarks.accuracy import games, models
from synergy_cli.core import subsets
from synergy_cli.core.game import Game, RoundingNoise
from synergy_cli.engines import sampled
from synergy_cli.engines.budgets import compute_full_fit_flops
from synergy_cli.engines.sampled.strata import list_estimated_sizes
from synergy_cli.methods.base import MethodOrder
from synergy_cli.methods.registry import METHODS
from synergy_cli.model.analysis.model_cost import ModelCost
from synergy_cli.model.function import ASSUMED_FLOPS

STRONGEST_COUNT = 20


class BlockGame(Game):
    weights, target_count, noise = np.ones(1), 1, RoundingNoise(float(np.finfo(np.float32).eps))

    def __init__(self, blocks, n):
        self.blocks, self.is_active = blocks, np.ones((1, 1, n), bool)

    def evaluate_coalitions(self, pair_indices, masks):
        return games.evaluate_coalitions(self.blocks, masks[0])[None, None]


def get_method_order(trial):
    return MethodOrder(METHODS[trial.method], trial.order)


@lru_cache(maxsize=1)
def load_game(trial):
    """Return the trial's game and its exact values [set]."""
    if trial.family in models.BUILDERS:
        model = models.build_model(trial.half, trial.family, trial.n)
        game = models.build_model_game(model.predict, model.row, model.background)
        return game, model.compute_values(get_method_order(trial))
    blocks = games.load_game(trial.game)
    return BlockGame(blocks, trial.n), models.compute_block_values(blocks, trial.n, get_method_order(trial))


def run_engine(trial, seed):
    """Return values and errors [set], with the fit that a small network would get."""
    game, _ = load_game(trial)
    fit_flops = compute_full_fit_flops(ModelCost(ASSUMED_FLOPS, 1), trial.budget)
    [result] = sampled.estimate_batch(
        game, [get_method_order(trial)], [sampled.StoppingCriteria(trial.budget, fit_flop_budget=fit_flops)], [[seed]]
    )
    return result.values[0, 0], result.errors[0, 0]


def compute_coverages(values, errors, expected):
    """Return the coverage of all values, of the truly strongest, and of the reported strongest."""
    is_covered = abs(values - expected) <= errors
    strongest = (np.argsort(-abs(ranking))[:STRONGEST_COUNT] for ranking in (expected, values))
    return [is_covered.mean(), *(is_covered[indices].mean() for indices in strongest)]


def score_trial(trial):
    """Only the estimated sizes count: we get the others exactly, and not every peer does."""
    _, expected = load_game(trial)
    spans = [subsets.get_size_slice(trial.n, size) for size in list_estimated_sizes(get_method_order(trial), trial.n)]
    runs = np.array([run_engine(trial, seed) for seed in range(games.SEEDS[trial.half])])
    deviations, errors = abs(runs[:, 0] - expected), runs[:, 1]
    coverages = [compute_coverages(*run[:, span], expected[span]) for run in runs for span in spans]
    # The ideal interval is the one width that covers exactly 95% of a size's values.
    widths = [np.median(errors[:, span]) / (np.quantile(deviations[:, span], 0.95) or np.nan) for span in spans]
    score = {"coverage": np.mean(coverages, axis=0).tolist(), "width": float(np.median(widths))}
    if trial.family not in models.BUILDERS:
        with np.load(games.DIRECTORY / f"{trial.name}.npz") as peers:
            peer_loss = min(np.mean((peers[name] - expected)[:, spans[0].start :] ** 2) for name in peers)
        score["gain"] = float(peer_loss / np.mean(deviations[:, spans[0].start :] ** 2))
    return score

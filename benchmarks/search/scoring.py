"""Runs the search on a benchmark game, and scores it."""

import numpy as np

from synergy_cli.core.game import Game, RoundingNoise
from synergy_cli.core.selection import Selection
from synergy_cli.engines.sampled.search.cached_game import CachedGame
from synergy_cli.engines.sampled.search.planning import compute_min_calls
from synergy_cli.engines.sampled.search.relations import find_relations
from synergy_cli.engines.sampled.search.row_search import RowSearch
from synergy_cli.methods.base import MethodOrder
from synergy_cli.methods.registry import METHODS

TOP = 10
SELECTION = Selection(TOP, min_size=2)
BUDGETS, NETWORK_BUDGETS = (350, 500, 700, 1000, 1400, 2000, 4000, 8000), (1024, 2048)
SEED_COUNT = 2
ENDPOINT_CALLS = 2


class FunctionGame(Game):
    def __init__(self, evaluate, n):
        self.evaluate, self.is_active, self.weights = evaluate, np.ones((1, 1, n), bool), np.ones(1)
        self.target_count, self.noise = 1, RoundingNoise(1e-7)

    def evaluate_coalitions(self, pair_indices, masks):
        return self.evaluate(masks[0])[None, None]


def compute_recall(sets, truth):
    """A set that ties with the last of the strongest counts as one of them."""
    threshold = sorted(abs(value) for value, _ in truth.values())[-TOP] - 1e-9
    return sum(abs(truth.get(members, (0, 0))[0]) >= threshold for members in sets) / TOP


def iter_search_scores(game, evaluate, truth):
    """Yield each budget from the search's minimum on, with its scores over the seeds."""
    method_order = MethodOrder(METHODS["shapley-taylor"], game.order)
    relations = find_relations(evaluate.inputs) if game.is_network else []
    for budget in NETWORK_BUDGETS if game.is_network else BUDGETS:
        if budget - ENDPOINT_CALLS < compute_min_calls(SELECTION, method_order, game.n):
            continue
        recalls, is_covered = [], []
        for seed in range(SEED_COUNT):
            search = RowSearch(CachedGame(FunctionGame(evaluate, game.n), 0), SELECTION, relations, 0, [seed, 0])
            estimate, _ = search.find_sets(
                method_order, 0, budget - ENDPOINT_CALLS, np.random.default_rng([seed, 0, 2, 0, 0])
            )
            assert search.game.call_count <= budget
            values, stds = np.reshape([truth.get(members, (0, 0)) for members in estimate.sets], (-1, 2)).T
            recalls.append(compute_recall(estimate.sets, truth))
            is_covered += list(abs(estimate.values - values) <= np.hypot(estimate.errors, 2 * stds))
        yield budget, {"recall": np.mean(recalls), "is_covered": is_covered}

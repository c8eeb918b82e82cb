"""Sampled estimates for a batch. Each row is a separate game, with its own seed."""

from collections.abc import Sequence
from math import ceil, floor, log10

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.errors import FEWER_FEATURES_HINT
from synergy_cli.core.estimate import InteractionEstimate
from synergy_cli.core.game import Game
from synergy_cli.core.parallel import parallel_map
from synergy_cli.engines.exact import enumeration
from synergy_cli.engines.sampled import background
from synergy_cli.engines.sampled.row_estimator import MAX_TABLE_ENTRIES, RowEstimator, StoppingCriteria
from synergy_cli.methods.base import MethodOrder

DEFAULT_TOLERANCE = 0.2
"""Decides the status where the user sets no `tolerance`. It only separates usable values from noise."""
MAX_SUGGESTED_BUDGET = 10**9


def compute_min_budget(method_orders: Sequence[MethodOrder], n: int, baseline_count: int = 1) -> int:
    """Return the fewest calls that give an estimate for a row with `n` active features."""
    exact_calls = enumeration.count_calls(method_orders, n) * baseline_count
    return min(exact_calls, background.compute_min_calls(method_orders, n, baseline_count)) if n > 1 else exact_calls


def estimate_batch(
    game: Game,
    method_orders: Sequence[MethodOrder],
    criteria: Sequence[StoppingCriteria],
    seeds: Sequence[Sequence[int]],
) -> list[InteractionEstimate]:
    """Estimate each of `method_orders` for each row of `game`. `criteria` and `seeds` have one entry per row."""
    row_count, baseline_count, n = game.is_active.shape
    endpoint_values = np.zeros((2, row_count, game.target_count))
    calls, baselines_used = np.zeros((2, row_count), np.int64)
    details = {"baselines_used": baselines_used[:, None]} if baseline_count > 1 else {}
    hints: list[dict[int, str]] = [{} for _ in method_orders]
    estimates = []
    empty, full = endpoint_values
    for method_order, row_hints in zip(method_orders, hints, strict=True):
        values, errors = np.zeros((2, row_count, game.target_count, subsets.count_subsets(n, method_order.order)))
        is_converged = np.ones(row_count, bool)
        estimates.append(
            InteractionEstimate(values, errors, full, empty, calls, is_converged, details=details, hints=row_hints)
        )

    def explain_row(index: int) -> None:
        estimator = RowEstimator(game, index, method_orders, criteria[index], seeds[index])
        try:
            row_estimates = estimator.estimate()
        except background.NonFiniteValueError:
            endpoint_values[:, index], calls[index] = np.nan, estimator.game.call_count
            for result in estimates:
                result.values[index] = np.nan
            return
        endpoint_values[:, index], calls[index] = estimator.endpoint_values, estimator.game.call_count
        baselines_used[index] = len(estimator.game.pair_indices)
        players, tolerance = estimator.game.players, criteria[index].tolerance or DEFAULT_TOLERANCE
        for method_order, row, result, row_hints in zip(method_orders, row_estimates, estimates, hints, strict=True):
            ranks = slice(None) if len(players) == n else subsets.rank_player_subsets(players, method_order.order, n)
            result.values[index][:, ranks], result.errors[index][:, ranks] = row.values, row.errors
            if (ratio := row.compute_error_ratio(tolerance, estimator.list_size_slices(method_order))) > 1:
                result.is_converged[index] = False
                row_hints[index] = format_hint(estimator, ratio, baseline_count)

    parallel_map(explain_row, range(row_count))
    return estimates


def format_hint(estimator: RowEstimator, error_ratio: float, baseline_count: int) -> str:
    """Return advice that would divide the errors by `error_ratio`. Errors scale as calls ** -0.5."""
    budget = estimator.criteria.budget * min(error_ratio, MAX_SUGGESTED_BUDGET) ** 2
    coalition_count = enumeration.count_calls(estimator.method_orders, estimator.player_count)
    exact_budget = coalition_count * baseline_count
    if coalition_count * estimator.target_count <= MAX_TABLE_ENTRIES and exact_budget <= budget:
        return f"A `budget` of {exact_budget} gives exact values."
    return format_budget_hint(budget)


def format_budget_hint(budget: float) -> str:
    if budget > MAX_SUGGESTED_BUDGET:
        return f"No practical `budget` is enough. Raise `tolerance`, lower `order`, or {FEWER_FEATURES_HINT}."
    unit = 10 ** floor(log10(budget))
    return f"Raise `budget` to about {ceil(budget / unit) * unit}."

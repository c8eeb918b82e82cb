"""Estimates of the selected sets alone. Each row is searched, or has all its sets estimated, as its plan says."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.core.derivatives import ModelEvaluator
from synergy_cli.core.estimate import InteractionEstimate
from synergy_cli.core.game import Game
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.members import PADDING, list_members, to_members
from synergy_cli.core.parallel import parallel_map
from synergy_cli.core.set_values import SetValues, join_set_values
from synergy_cli.engines.sampled.background import NonFiniteValueError
from synergy_cli.engines.sampled.batch_estimator import DEFAULT_TOLERANCE, format_budget_hint, format_hint
from synergy_cli.engines.sampled.row_estimator import RowEstimator, StoppingCriteria
from synergy_cli.engines.sampled.row_plan import RowRequest, plan_row
from synergy_cli.engines.sampled.search import planning
from synergy_cli.engines.sampled.search.cached_game import CachedGame
from synergy_cli.engines.sampled.search.confirmation import SetEstimates
from synergy_cli.engines.sampled.search.gradient_screening import Slopes, build_slopes
from synergy_cli.engines.sampled.search.relations import Relation, find_relations
from synergy_cli.engines.sampled.search.row_search import RowSearch
from synergy_cli.methods.base import Axiom

SETTLED_ERROR_FRACTION = 2 / 3
"""Of a value. The suggested budget aims below 1, as the value itself may turn out smaller."""
MAX_SETTLING_RATIO = 10
"""A value this many times smaller than its error is more likely zero than unconfirmed."""


@dataclass
class _RowResult:
    set_values: list[SetValues]
    """[method], each [1, target, slot] with the players' indices."""
    hints: list[str]
    """[method]: "" if it converged."""
    endpoint_values: Floats
    """[2, target]"""
    calls: int
    unexplained_fractions: Floats
    """[method, target]"""
    baselines_used: int


def estimate_selected_sets(
    game: Game,
    inputs: InputBatch,
    requests: Sequence[RowRequest],
    criteria: Sequence[StoppingCriteria],
    seeds: Sequence[Sequence[int]],
    evaluators: Sequence[ModelEvaluator] = (),
) -> list[InteractionEstimate]:
    """`requests`, `criteria` and `seeds` have one entry per row. `evaluators` [target] give gradients for screening."""
    method_count = len(requests[0].method_orders)
    relations = find_relations(inputs) if any(plan_row(request).is_search for request in requests) else []

    def explain_row(index: int) -> _RowResult:
        players, arguments = (
            np.flatnonzero(game.is_active[index].any(axis=0)),
            (requests[index], criteria[index], seeds[index]),
        )
        try:
            if plan_row(requests[index]).is_search:
                row_relations = [relation.select_players(players) for relation in relations]
                slopes = [build_slopes(evaluator, inputs, index, players) for evaluator in evaluators]
                result = _search_row(CachedGame(game, index), row_relations, slopes, *arguments)
            else:
                result = _estimate_row(game, index, *arguments)
        except NonFiniteValueError:
            empty = SetValues(*np.empty((2, 1, game.target_count, 0)), members=to_members([]))
            endpoint_values, fractions = (np.full((count, game.target_count), np.nan) for count in (2, method_count))
            return _RowResult([empty] * method_count, [""] * method_count, endpoint_values, 0, fractions, 0)
        return replace(result, set_values=[_to_features(item, players) for item in result.set_values])

    results = parallel_map(explain_row, range(len(requests)))
    empty, full = np.stack([result.endpoint_values for result in results], axis=1)
    calls, estimates = np.array([result.calls for result in results]), []
    for index in range(method_count):
        details = {}
        if len(game.weights) > 1:
            details["baselines_used"] = np.array([[result.baselines_used] for result in results])
        if np.isfinite(fractions := np.array([result.unexplained_fractions[index] for result in results])).any():
            details["unexplained_variance"] = fractions
        estimates.append(
            InteractionEstimate(
                **vars(join_set_values([result.set_values[index] for result in results])),
                prediction=full,
                baseline_prediction=empty,
                calls=calls,
                is_converged=np.array([not result.hints[index] for result in results]),
                details=details,
                hints={row: result.hints[index] for row, result in enumerate(results) if result.hints[index]},
            )
        )
    return estimates


def _estimate_row(
    game: Game, row: int, request: RowRequest, criteria: StoppingCriteria, seed: Sequence[int]
) -> _RowResult:
    estimator, set_values, hints = RowEstimator(game, row, request.method_orders, criteria, seed), [], []
    for method_order, estimate in zip(request.method_orders, estimator.estimate(), strict=True):
        members = list_members(request.player_count, method_order.order)
        computed = SetValues(estimate.values[None], estimate.errors[None], members=members)
        set_values.append(computed.select_sets(request.selection, request.player_count, method_order.order).sort_sets())
        ratio = estimate.compute_error_ratio(
            criteria.tolerance or DEFAULT_TOLERANCE, estimator.list_size_slices(method_order)
        )
        hints.append(format_hint(estimator, ratio, request.baseline_count) if ratio > 1 else "")
    fractions, used = np.full((len(hints), game.target_count), np.nan), len(estimator.game.pair_indices)
    return _RowResult(set_values, hints, estimator.endpoint_values, estimator.game.call_count, fractions, used)


def _search_row(
    game: CachedGame,
    relations: list[Relation],
    slopes: list[Slopes],
    request: RowRequest,
    criteria: StoppingCriteria,
    seed: Sequence[int],
) -> _RowResult:
    n, selection, target_count = game.player_count, request.selection, game.base_game.target_count
    empty = game.evaluate_mean(np.arange(len(game.weights)), game.weights, np.zeros((1, n), bool))[0]
    full = game.evaluate_coalitions(np.zeros(1, int), np.ones((1, 1, n), bool))[0, 0]
    tolerance = criteria.tolerance or criteria.stopping_tolerance
    fit_flops = max(criteria.fit_flop_budget, criteria.retry_flop_budget) / request.search_count
    search = RowSearch(game, selection, relations, tolerance, seed, slopes, fit_flops)
    budget = (criteria.budget - game.call_count) // (len(request.method_orders) * target_count)
    set_values, hints, fractions = [], [], np.empty((len(request.method_orders), target_count))
    for index, method_order in enumerate(request.method_orders):
        is_complete = Axiom.COMPLETENESS in method_order.method.axioms
        omits_sets = planning.count_reported_sets(selection, n, method_order.order) < selection.count_sets(
            n, method_order.order
        )
        by_target, estimates = [], []
        for target in range(target_count):
            rng = np.random.default_rng([*seed, 2, index, target])
            estimate, fractions[index, target] = search.find_sets(method_order, target, budget, rng)
            estimates.append(estimate)
            by_target.append(
                SetValues(
                    estimate.values[None, None],
                    estimate.errors[None, None],
                    members=to_members(estimate.sets),
                    omitted_sum=full[target] - empty[target] - estimate.values.sum() if is_complete else np.nan,
                    max_omitted=np.inf if omits_sets else 0.0,
                )
            )
        set_values.append(join_set_values(by_target, axis=1))
        hints.append(_format_search_hint(estimates, criteria))
    return _RowResult(set_values, hints, np.stack([empty, full]), game.call_count, fractions, len(game.used_baselines))


def _format_search_hint(estimates: Sequence[SetEstimates], criteria: StoppingCriteria) -> str:
    """Return "" if all `estimates` [target] meet the tolerance. Errors scale as calls ** -0.5."""
    ratio = max(item.compute_error_ratio(criteria.tolerance or DEFAULT_TOLERANCE) for item in estimates)
    if ratio <= 1:
        return ""
    magnitudes, errors = np.hstack([(abs(item.values), item.errors) for item in estimates])
    hint = format_budget_hint(criteria.budget * min(ratio, 1e9) ** 2)
    if not (is_unconfirmed := magnitudes <= errors).any():
        return hint
    settling_ratio = min(
        np.median(errors[is_unconfirmed]) / max(np.median(magnitudes[is_unconfirmed]), 1e-300), MAX_SETTLING_RATIO
    )
    hint = (
        format_budget_hint(criteria.budget * (settling_ratio / SETTLED_ERROR_FRACTION) ** 2)
        if not criteria.tolerance
        else hint
    )
    return f"Unconfirmed: {is_unconfirmed.sum()} of the {len(errors)} sets. {hint}"


def _to_features(set_values: SetValues, players: Ints) -> SetValues:
    assert set_values.members is not None
    return replace(set_values, members=np.append(players, PADDING).astype(np.int32)[set_values.members])

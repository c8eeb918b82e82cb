"""Whether a row's selected sets are searched for or estimated with all others, and with what budget."""

from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from synergy_cli.core.arrays import Ints
from synergy_cli.core.errors import FEWER_FEATURES_HINT
from synergy_cli.core.selection import Selection
from synergy_cli.engines import budgets
from synergy_cli.engines.exact import enumeration
from synergy_cli.engines.planner import MAX_VALUES
from synergy_cli.engines.sampled.background import GROUP_COUNT
from synergy_cli.engines.sampled.batch_estimator import compute_min_budget
from synergy_cli.engines.sampled.model_selection import MAX_PLAYERS
from synergy_cli.engines.sampled.search import planning
from synergy_cli.methods.base import MethodOrder
from synergy_cli.model.analysis.model_cost import ModelCost

DENSE_CALLS_PER_SET, SURROGATE_CALLS_PER_SET = 3, 1
"""With this many coalitions for each set, estimating all sets finds the strongest as well as a search does.
The second applies where that estimator has all its surrogates, and the search has no prior."""
MAX_SEPARATE_SEARCHES = 8
"""Each method and target takes a search. More than this many are better served by one shared sample."""
MIN_DIRECT_BUDGET_RATIO = 2
"""Of the budget to its minimum, from which measuring every selected set beats estimating all sets."""
MAX_REPORTED_SETS = 2**16


@dataclass(frozen=True)
class RowRequest:
    method_orders: tuple[MethodOrder, ...]
    selection: Selection
    """Of the row's players."""
    player_count: int
    baseline_count: int
    target_count: int
    budget: int | None
    model_cost: ModelCost
    has_prior: bool
    """Whether the features are words, or lie on a grid."""

    @property
    def order(self) -> int:
        return max(method_order.order for method_order in self.method_orders)

    @property
    def search_count(self) -> int:
        return len(self.method_orders) * self.target_count


@dataclass(frozen=True)
class RowPlan:
    is_search: bool
    budget: int
    unsupported_reason: str = ""
    warning: str = ""
    """Why the budget is unlikely to resolve the request."""


def select_players(selection: Selection, players: Ints) -> Selection:
    """Return `selection` in indices into the ascending `players`. Sets with other features are 0, and are dropped."""
    if selection.involving is None and selection.sets is None and selection.columns is None:
        return selection
    indices = {feature: index for index, feature in enumerate(players.tolist())}
    if selection.involving is not None:
        selection = replace(
            selection, involving=tuple(indices[item] for item in selection.involving if item in indices)
        )
    if selection.sets is not None:
        sets = (tuple(map(indices.__getitem__, item)) for item in selection.sets if indices.keys() >= set(item))
        selection = replace(selection, sets=tuple(sets))
    if selection.columns is not None:
        selection = replace(selection, columns=tuple(np.take(selection.columns, players).tolist()))
    return selection


@lru_cache(maxsize=1024)
def plan_row(request: RowRequest) -> RowPlan:
    dense, n = _plan_dense(request), request.player_count
    if not budgets.is_searchable(request.selection, request.order) or n < 2:
        return dense
    set_count = planning.count_reported_sets(request.selection, n, request.order)
    calls_per_set = DENSE_CALLS_PER_SET if request.has_prior or n > MAX_PLAYERS else SURROGATE_CALLS_PER_SET
    is_dense_possible = not dense.unsupported_reason and _count_sets(request) * request.target_count <= MAX_VALUES
    if is_dense_possible and (
        enumeration.count_calls(request.method_orders, n) * request.baseline_count <= _get_budget(request)
        or _count_coalitions(request, dense.budget) >= calls_per_set * _count_sets(request)
        or request.search_count > MAX_SEPARATE_SEARCHES
        or set_count > MAX_REPORTED_SETS
    ):
        return dense
    if n > budgets.MAX_SEARCHED_FEATURES:
        reason = f"A row has {n:,} active features, and the search takes {budgets.MAX_SEARCHED_FEATURES:,}."
        return RowPlan(True, 0, f"{reason} Choose a gradient method, or {FEWER_FEATURES_HINT}.")
    if set_count > MAX_REPORTED_SETS:
        reason = f"A row has {set_count:,} selected sets, and the search reports {MAX_REPORTED_SETS:,}."
        return RowPlan(True, 0, f"{reason} Set a lower `top`.")
    min_calls = max(planning.compute_min_calls(request.selection, item, n) for item in request.method_orders)
    min_budget, budget = request.baseline_count + 1 + request.search_count * min_calls, _get_budget(request)
    is_screened = planning.needs_screening(request.selection, n, request.order)
    useful_budget = min_budget if is_screened else MIN_DIRECT_BUDGET_RATIO * min_budget
    if is_dense_possible and max(budget, dense.budget) < useful_budget:
        return dense
    if not request.budget:
        return RowPlan(True, max(budget, 2 * min_budget, useful_budget))
    if budget < min_budget:
        return RowPlan(True, 0, _format_low_budget(request, min_budget))
    if is_screened:
        useful_budget = max(2 * min_budget, request.search_count * budgets.count_min_search_calls(n, request.order))
    warning = f"{budget:,} calls are unlikely to confirm the selected sets. Raise `budget` to {useful_budget}."
    return RowPlan(True, budget, warning=warning if budget < useful_budget else "")


def _plan_dense(request: RowRequest) -> RowPlan:
    n, baseline_count, method_orders = request.player_count, request.baseline_count, request.method_orders
    if n > budgets.MAX_SAMPLED_FEATURES:
        reason = f"A row has {n:,} active features, and sampling takes {budgets.MAX_SAMPLED_FEATURES:,}."
        hint = f"Set `top` to search for the strongest sets, choose a gradient method, or {FEWER_FEATURES_HINT}."
        return RowPlan(False, 0, f"{reason} {hint}")
    if _count_sets(request) > MAX_VALUES:
        return RowPlan(False, 0, f"A row has over {MAX_VALUES:,} sets. Lower `order`.")
    if request.budget and request.budget < (min_budget := compute_min_budget(method_orders, n, baseline_count)):
        return RowPlan(False, 0, _format_low_budget(request, min_budget))
    default_budgets = (
        budgets.compute_sampled_budget(request.model_cost, item, n, baseline_count) for item in method_orders
    )
    budget = request.budget or max(default_budgets)
    if _count_coalitions(request, budget) >= min(_count_sets(request), enumeration.count_calls(method_orders, n)):
        return RowPlan(False, budget)
    hint = "Raise `budget`" if request.selection.top else "Set `top` to search for the strongest, or raise `budget`"
    warning = f"{budget:,} calls can't resolve {_count_sets(request):,} sets: most will be 0 within their error."
    return RowPlan(False, budget, warning=f"{warning} {hint}.")


def _get_budget(request: RowRequest) -> int:
    """Return the search's budget, before its minimum is applied."""
    calls = budgets.compute_search_budget(
        request.model_cost, request.player_count, request.order, request.baseline_count
    )
    return request.budget or request.search_count * calls


def _count_sets(request: RowRequest) -> int:
    return Selection().count_sets(request.player_count, request.order)


def _count_coalitions(request: RowRequest, budget: int) -> int:
    return budget // min(request.baseline_count, GROUP_COUNT)


def _format_low_budget(request: RowRequest, min_budget: int) -> str:
    method_order, baseline_count = request.method_orders[0], request.baseline_count
    return (
        f"A budget of {request.budget:,} model calls is too small to estimate "
        f"{method_order.method.name} at order {method_order.order} on {request.player_count:,} active features"
        f"{f' and {baseline_count:,} baselines' if baseline_count > 1 else ''}. "
        f"Raise `budget` to at least {min_budget}, or leave it out."
    )

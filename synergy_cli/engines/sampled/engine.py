"""The sampled engine: supports any row whose budget is at least the minimum for an estimate."""

from collections.abc import Sequence
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np

from synergy_cli.core.arrays import Bools
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.core.estimate import InteractionEstimate
from synergy_cli.core.inputs import InputBatch
from synergy_cli.engines import budgets
from synergy_cli.engines.base import CostEstimate, Engine, EngineContext
from synergy_cli.engines.exact import enumeration
from synergy_cli.engines.sampled.batch_estimator import estimate_batch
from synergy_cli.engines.sampled.row_estimator import MAX_MASK_ELEMENTS, StoppingCriteria
from synergy_cli.engines.sampled.row_plan import RowRequest, plan_row, select_players
from synergy_cli.engines.sampled.search.planning import count_reported_sets
from synergy_cli.engines.sampled.search.relations import has_prior
from synergy_cli.methods.base import BinaryMethod, MethodOrder
from synergy_cli.methods.registry import METHODS

if TYPE_CHECKING:
    from synergy_cli.model.autodiff.derivative_graphs import GradientGraph

DEFAULT_STOPPING_TOLERANCE = 0.02


class SampledEngine(Engine):
    name = "sampled"
    reason = "it works at any width, and gives each value an error"

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        self._probes = context.probes

    def supports_rows(self, inputs: InputBatch, method_order: MethodOrder) -> Bools:
        requests = self._list_requests(inputs, self._add_other_methods(method_order))
        return np.array([not plan_row(request).unsupported_reason for request in requests])

    def get_unsupported_reason(self, row: InputBatch, method_order: MethodOrder) -> str:
        return plan_row(self._list_requests(row, self._add_other_methods(method_order))[0]).unsupported_reason

    def count_values(self, inputs: InputBatch, method_order: MethodOrder) -> int:
        selection = self.get_selection(inputs)
        if budgets.is_searchable(selection, method_order.order):
            return count_reported_sets(selection, inputs.feature_count, method_order.order)
        return super().count_values(inputs, method_order)

    def list_warnings(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> list[str]:
        plans = map(plan_row, self._list_requests(inputs, method_orders))
        return [plan.warning for plan in plans if plan.warning]

    def estimate_cost(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> CostEstimate:
        requests, model_flops = (
            self._list_requests(inputs, method_orders),
            self.model.cost.scale_to_inputs(inputs.rows).flops,
        )
        costs = {request: self._estimate_row_cost(request) for request in set(requests)}
        calls, flops, memory_bytes = np.array([costs[request] for request in requests]).reshape(-1, 3).T
        return CostEstimate(calls, flops + calls * model_flops, float(memory_bytes.max()))

    def estimate(
        self, inputs: InputBatch, method_orders: Sequence[MethodOrder], targets: Sequence[int]
    ) -> list[InteractionEstimate]:
        requests, game = self._list_requests(inputs, method_orders), self.model.create_game(inputs, targets)
        plans = list(map(plan_row, requests))
        if reason := next((plan.unsupported_reason for plan in plans if plan.unsupported_reason), ""):
            raise RowError(reason)
        criteria = [self._build_criteria(plan.budget, len(inputs.weights)) for plan in plans]
        seeds = [(self.spec.seed, position) for position in inputs.positions.tolist()]
        if not budgets.is_searchable(self.get_selection(inputs), requests[0].order):
            return estimate_batch(game, method_orders, criteria, seeds)
        from synergy_cli.engines.sampled.selected_estimator import estimate_selected_sets

        # On words and regions, a slope says little about removing the feature, and the relations guide the search.
        may_use_gradients = any(plan.is_search for plan in plans) and not (has_prior(inputs) or inputs.input_transform)
        graph = self._gradient_graph if may_use_gradients else None
        evaluators = [graph.build_evaluator([target]) for target in targets] if graph else []
        return estimate_selected_sets(game, inputs, requests, criteria, seeds, evaluators)

    @cached_property
    def _gradient_graph(self) -> GradientGraph | None:
        from synergy_cli.model.analysis.graph_smoothness import may_be_discontinuous
        from synergy_cli.model.autodiff.derivative_graphs import GradientGraph

        if (
            self.model.proto
            and self.spec.derivatives != "finite-difference"
            and not may_be_discontinuous(self.model.proto)
        ):
            with suppress(SynergyError):
                graph = GradientGraph(self.model, self._probes, prefer_float64=False)
                graph.validate_gradient(self._probes)
                return graph
        return None

    def _add_other_methods(self, method_order: MethodOrder) -> list[MethodOrder]:
        """Under `auto`, a method that would raise the shared sample's minimum is assigned to the exact engine."""
        methods = [METHODS[name] for name in self.spec.method if self.spec.engine == self.name]
        others = [MethodOrder(m, m.fixed_order or method_order.order) for m in methods if isinstance(m, BinaryMethod)]
        return list(dict.fromkeys([method_order, *others]))

    def _list_requests(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> list[RowRequest]:
        """Return [row]."""
        selection, target_count = (
            self.get_selection(inputs),
            len(self.model.columns) if self.spec.target == "all" else 1,
        )
        settings = len(inputs.weights), target_count, self.spec.budget, self.model.cost, has_prior(inputs)
        return [
            RowRequest(tuple(method_orders), select_players(selection, players), len(players), *settings)
            for players in map(np.flatnonzero, inputs.is_active.any(axis=1))
        ]

    def _estimate_row_cost(self, request: RowRequest) -> tuple[float, float, float]:
        """Return the model calls, the engine's own FLOPs and its bytes."""
        plan, n, method_orders = plan_row(request), request.player_count, request.method_orders
        if plan.is_search:
            fit_flops = request.search_count * min(budgets.SEARCH_FIT_FLOPS, plan.budget * 2**24)
            return plan.budget, plan.budget * budgets.estimate_search_flops(n) + fit_flops, 2**29
        criteria = self._build_criteria(plan.budget, request.baseline_count)
        calls = min(criteria.budget, enumeration.count_calls(method_orders, n) * request.baseline_count)
        coalition_count = calls / request.baseline_count
        flops = coalition_count * budgets.estimate_sampling_flops(method_orders, n, request.target_count)
        flops += min(criteria.fit_flop_budget + criteria.retry_flop_budget, coalition_count * 2**24)
        return calls, flops, 2**28 + min(coalition_count * (2 * n + 200 * request.target_count), 4 * MAX_MASK_ELEMENTS)

    def _build_criteria(self, budget: int, baseline_count: int) -> StoppingCriteria:
        cost, tolerance = self.model.cost, self.spec.tolerance
        fast_flops = budgets.compute_fast_fit_flops(cost, budget, max(budget // baseline_count, 1))
        # A run that ends at the user's `budget` gets the full fit, so a higher `budget` can't worsen the fit.
        full_flops = budgets.compute_full_fit_flops(cost, budget)
        if tolerance:
            return StoppingCriteria(budget, tolerance, fit_flop_budget=fast_flops, retry_flop_budget=full_flops)
        if self.spec.budget:
            return StoppingCriteria(budget, fit_flop_budget=full_flops)
        return StoppingCriteria(budget, stopping_tolerance=DEFAULT_STOPPING_TOLERANCE, fit_flop_budget=fast_flops)

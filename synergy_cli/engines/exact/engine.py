"""The exact engine's budget, memory limit and cost."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from synergy_cli.core.arrays import Array, Bools
from synergy_cli.core.estimate import InteractionEstimate
from synergy_cli.core.game import BUFFER_ELEMENTS, Game
from synergy_cli.core.inputs import InputBatch
from synergy_cli.engines import budgets
from synergy_cli.engines.base import CostEstimate, Engine, EngineContext
from synergy_cli.engines.exact import enumeration, selected_synergies
from synergy_cli.engines.exact.selected_synergies import SynergyPlan
from synergy_cli.methods.base import MethodOrder
from synergy_cli.methods.registry import SYNERGY
from synergy_cli.model.structure.degree import find_degree

DEFAULT_BUDGET = 2**26
"""When the user asks for this engine. Under `auto` the budget follows the model's size."""
MAX_TABLE_ENTRIES = 2**27
BYTES_PER_ENTRY = 32
BYTES_PER_ELEMENT = 16
BYTES_PER_PAIR, BYTES_PER_PAIR_ELEMENT = 48, 3
"""Index arrays, and the masks that compare a row with a baseline."""


class ExactEngine(Engine):
    name = "exact"
    reason = "every coalition that the method depends on fits the budget"

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        self.target_count = len(self.model.columns) if self.spec.target == "all" else 1

    def supports_rows(self, inputs: InputBatch, method_order: MethodOrder) -> Bools:
        return self._fits_limits(inputs, method_order, self._plan_synergies(inputs, [method_order]))

    def count_values(self, inputs: InputBatch, method_order: MethodOrder) -> int:
        plan = self._plan_synergies(inputs, [method_order])
        return len(plan.members) if plan else super().count_values(inputs, method_order)

    def get_unsupported_reason(self, row: InputBatch, method_order: MethodOrder) -> str:
        coalitions, calls = self._count_work(row, [method_order], self._plan_synergies(row, [method_order]))
        active_count, baseline_count = int(row.is_active.sum(axis=-1).max()), len(row.weights)
        budget = int(self._compute_budgets(row, method_order, calls.sum(axis=1))[0])
        max_calls = min(budget // baseline_count, MAX_TABLE_ENTRIES // self.target_count)
        max_entries = self._get_max_entries(row)
        exceeds_memory = coalitions.max() * self.target_count > max_entries
        limit = f"the limit of {max_entries:,} values in memory" if exceeds_memory else f"the budget of {budget:,}"
        hints = [] if exceeds_memory else [f"raise `budget` to {calls.sum():.0f}"]
        if max_calls > 1:
            hints.append(
                f"leave at most {max_calls.bit_length() - 1} features (by `groups` or `fixed` in a table, fewer "
                "`regions`, or a shorter text)"
            )
        if baseline_count > 1:
            hints.append("use fewer baselines")
        orders = [
            k
            for k in range(1, method_order.order + 1)
            if enumeration.count_calls([MethodOrder(SYNERGY, k)], active_count) <= max_calls
        ]
        if orders:
            hints.append(f"use `method: synergy` at order {orders[-1]}")
        total = f"{calls.sum():,.0f}" if calls.sum() < 1e15 else f"over 2^{min(active_count, 1000) - 1}"
        return (
            f"Exact {method_order.method.name} at order {method_order.order} on {active_count} active features"
            f"{f' and {baseline_count:,} baselines' if baseline_count > 1 else ''} takes {total} model calls, "
            f"past {limit}. To fit, {', or '.join(hints or ['use fewer features'])}."
        )

    def estimate_cost(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> CostEstimate:
        coalitions, calls = self._count_work(inputs, method_orders, self._plan_synergies(inputs, method_orders))
        engine_flops = budgets.FLOPS_PER_COALITION * self.target_count * len(method_orders)
        flops = calls * self.model.cost.scale_to_inputs(inputs.rows).flops + coalitions * engine_flops
        return CostEstimate(calls.sum(axis=1), flops.sum(axis=1), self._estimate_memory(inputs, coalitions))

    def estimate(
        self, inputs: InputBatch, method_orders: Sequence[MethodOrder], targets: Sequence[int]
    ) -> list[InteractionEstimate]:
        game = self.model.create_game(inputs, targets)
        estimates = self.solve_game(game, inputs, method_orders)
        return [replace(estimate, calls=game.count_calls(estimate.calls)) for estimate in estimates]

    def solve_game(
        self, game: Game, inputs: InputBatch, method_orders: Sequence[MethodOrder]
    ) -> list[InteractionEstimate]:
        """Evaluate only the coalitions of `game` that `supports_rows` counts for `inputs`."""
        if plan := self._plan_synergies(inputs, method_orders):
            return selected_synergies.compute_interactions(game, method_orders, plan)
        return enumeration.compute_interactions(game, method_orders, self._get_degree(inputs))

    def _plan_synergies(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> SynergyPlan | None:
        """Return a plan for only the selected sets, if their values are their synergies and that saves calls."""
        selection, order = self.get_selection(inputs), method_orders[0].order
        if not selection.has_filter or any(item.order != order for item in method_orders):
            return None
        all_sizes = range(selection.min_size, min(order, inputs.feature_count) + 1)
        sizes = all_sizes if selection.sets is None else set(map(len, selection.sets)).intersection(all_sizes)
        if not all(item.is_synergy_at(size, inputs.feature_count) for item in method_orders for size in sizes):
            return None
        # The residual of `synergy` needs all sets. `involving` and `min_size` keep it while those are affordable.
        if not (self.spec.sets or self.spec.across) and self._fits_limits(inputs, method_orders[0], None).all():
            return None
        plan = selected_synergies.plan_synergies(selection, inputs.feature_count, order)
        planned_calls, all_calls = (self._count_work(inputs, method_orders, item)[1] for item in (plan, None))
        return plan if planned_calls.sum(axis=1).max() < all_calls.sum(axis=1).max() else None

    def _fits_limits(self, inputs: InputBatch, method_order: MethodOrder, plan: SynergyPlan | None) -> Bools:
        coalitions, calls = self._count_work(inputs, [method_order], plan)
        fits: Bools = calls.sum(axis=1) <= self._compute_budgets(inputs, method_order, calls.sum(axis=1))
        fits_entries: Bools = coalitions.max(axis=1) * self.target_count <= self._get_max_entries(inputs)
        return fits & fits_entries

    def _get_max_entries(self, inputs: InputBatch) -> int:
        """With towers, the budget of calls doesn't bound the table."""
        return budgets.MAX_EXACT_CALLS if self.model.list_towers(inputs) else MAX_TABLE_ENTRIES

    def _estimate_memory(self, inputs: InputBatch, calls: Array) -> float:
        """Return the bytes of the tables that are transformed together, the input buffer and the pairs' arrays."""
        entries = max(calls.max() * self.target_count, min(calls.sum() * self.target_count, enumeration.TABLE_ENTRIES))
        elements = sum(map(len, inputs.feature_index.values()))
        points = min(entries, max(self.model.cost.scale_to_inputs(inputs.rows).batch_size, BUFFER_ELEMENTS / elements))
        return float(
            entries * BYTES_PER_ENTRY
            + points * elements * BYTES_PER_ELEMENT
            + calls.size * (BYTES_PER_PAIR + BYTES_PER_PAIR_ELEMENT * elements)
        )

    def _compute_budgets(self, inputs: InputBatch, method_order: MethodOrder, required_calls: Array) -> Array:
        """[row]. By default, sampling is used only where it saves most of the calls that are needed."""
        if self.spec.budget or self.spec.engine == self.name:
            return np.full(len(inputs), float(self.spec.budget or DEFAULT_BUDGET))
        row_budgets = np.full(len(inputs), float(budgets.compute_exact_budget(self.model.cost)))
        expensive_rows = np.flatnonzero(required_calls > row_budgets)
        for row, feature_count in zip(
            expensive_rows,
            budgets.count_active_features(inputs)[expensive_rows].tolist() if len(expensive_rows) else (),
            strict=True,
        ):
            sampled_budget = budgets.compute_sampled_budget(
                self.model.cost, method_order, feature_count, len(inputs.weights)
            )
            if self.spec.top and budgets.is_searchable(self.get_selection(inputs), method_order.order):
                arguments = self.model.cost, feature_count, method_order.order, len(inputs.weights)
                sampled_budget = min(sampled_budget, budgets.compute_search_budget(*arguments))
            row_budgets[row] = max(row_budgets[row], 2 * sampled_budget)
        return row_budgets

    def _get_degree(self, inputs: InputBatch) -> int | None:
        return find_degree(self.model, inputs)

    def _count_work(
        self, inputs: InputBatch, method_orders: Sequence[MethodOrder], plan: SynergyPlan | None
    ) -> tuple[Array, Array]:
        """Return the coalitions and the model calls. Each tower is called once for each of its own coalitions."""

        def count_coalitions(is_member: Bools | None) -> Array:
            """[row, baseline], as floats, since 2ⁿ overflows integers."""
            if plan:
                return np.full(inputs.is_active.shape[:2], float(plan.count_coalitions(is_member)))
            is_player = inputs.is_active if is_member is None else inputs.is_active & is_member
            counts, inverse = np.unique(is_player.sum(axis=-1), return_inverse=True)
            calls = [enumeration.count_calls(method_orders, m, self._get_degree(inputs)) for m in counts.tolist()]
            return np.array([float(min(count, 2**1000)) for count in calls])[inverse]

        coalitions, towers = count_coalitions(None), self.model.list_towers(inputs)
        return coalitions, np.sum(list(map(count_coalitions, towers)), axis=0) if towers else coalitions

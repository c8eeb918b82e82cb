"""The terms engine's plans, and when it is preferred to the engines that treat the model as a whole."""

from collections.abc import Sequence
from contextlib import suppress
from threading import Lock
from typing import TYPE_CHECKING, Any

import numpy as np

from synergy_cli.core.arrays import Array, Bools
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.estimate import InteractionEstimate
from synergy_cli.core.inputs import InputBatch
from synergy_cli.engines import budgets
from synergy_cli.engines.base import CostEstimate, Engine, EngineContext
from synergy_cli.engines.exact.engine import ExactEngine
from synergy_cli.engines.planner import MAX_VALUES
from synergy_cli.methods.base import MethodOrder
from synergy_cli.model.structure.analysis import analyze_structure
from synergy_cli.model.structure.terms import ModelTerms, OpaqueTerms
from synergy_cli.model.targets import choose_targets

if TYPE_CHECKING:
    from synergy_cli.engines.terms.plan import TermPlan

MIN_EXACT_FLOPS = 2**20
"""A row that the exact engine enumerates within this is not worth a plan."""
MIN_SPEEDUP = 2
MAX_FLOPS = 2.0**44
"""For one row: about a quarter of an hour."""
MIN_SAMPLED_TOLERANCE = 0.02
"""Sampling a wide model seldom reaches less."""
MAX_UNPLANNED_SETS = 2**12
MAX_CACHED_PLANS = 32


class TermsEngine(Engine):
    name = "terms"
    reason = "the score is a sum of terms, and each has its own algorithm"

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        self.context, self.exact_engine = context, ExactEngine(context)
        self.targets = list(choose_targets(self.model, self.spec.target) or range(len(self.model.columns)))
        self._plans: dict[tuple[Any, ...], TermPlan] = {}
        self._lock = Lock()

    def count_values(self, inputs: InputBatch, method_order: MethodOrder) -> int:
        count = super().count_values(inputs, method_order)
        if count > MAX_UNPLANNED_SETS and self._has_terms(inputs):
            with suppress(SynergyError):
                return self._get_plan(inputs, [method_order]).count_values(inputs, method_order)
        return count

    def supports_rows(self, inputs: InputBatch, method_order: MethodOrder) -> Bools:
        is_supported = np.ones(len(inputs), bool)
        for is_rejected in self._find_rejections(inputs, method_order).values():
            is_supported &= ~is_rejected
        return is_supported

    def get_unsupported_reason(self, row: InputBatch, method_order: MethodOrder) -> str:
        reason = next(
            reason for reason, is_rejected in self._find_rejections(row, method_order).items() if is_rejected[0]
        )
        return f"{reason} Set `engine` to auto." if self.spec.engine == self.name else reason

    def estimate_cost(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> CostEstimate:
        return self._get_plan(inputs, method_orders).estimate_cost(inputs)

    def describe_terms(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> list[dict[str, Any]]:
        return self._get_plan(inputs, method_orders).describe_parts(inputs)

    def list_warnings(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> list[str]:
        parts = self._get_plan(inputs, method_orders).delegated_parts
        return [warning for part in parts for warning in part.list_warnings(inputs)]

    def estimate(
        self, inputs: InputBatch, method_orders: Sequence[MethodOrder], targets: Sequence[int]
    ) -> list[InteractionEstimate]:
        plan, needs_exact = self._get_plan(inputs, method_orders), np.zeros(len(inputs), bool)
        if plan.is_refinable:
            needs_exact = np.all([self._estimate_exact_flops(inputs, item) < np.inf for item in method_orders], axis=0)
        return plan.estimate(inputs, targets, needs_exact)

    def _find_rejections(self, inputs: InputBatch, method_order: MethodOrder) -> dict[str, Bools]:
        """Map each reason against this engine to [row]: whether it applies."""
        all_rows, is_auto = np.ones(len(inputs), bool), self.spec.engine != self.name
        exact_flops = self._estimate_exact_flops(inputs, method_order) if is_auto else np.full(len(inputs), np.inf)
        slower_reason = "The exact engine is about as fast on the whole model."
        if (exact_flops <= MIN_EXACT_FLOPS).all():
            return {slower_reason: all_rows}
        if not self._has_terms(inputs):
            return {"The graph shows no sum of simpler terms.": all_rows}
        try:
            plan = self._get_plan(inputs, [method_order])
            cost, is_exact = plan.estimate_cost(inputs), plan.find_exact_rows(inputs)
            delegated_flops = sum(part.estimate_cost(inputs)[1] for part in plan.delegated_parts)
        except SynergyError as error:
            return {str(error): all_rows}
        rejections = {
            slower_reason: (exact_flops <= MIN_EXACT_FLOPS) | (exact_flops < MIN_SPEEDUP * cost.flops),
            "The exact engine fits its budget, and some terms would be approximated.": (exact_flops < np.inf)
            & ~is_exact,
            "The terms take more model calls than `budget`.": cost.calls > (self.spec.budget or np.inf),
            "The terms take too much work. Lower `order`, or use fewer baselines.": cost.flops - delegated_flops
            > MAX_FLOPS,
        }
        if is_auto and plan.settings.selection.top and plan.delegated_parts:
            is_undersampled = np.any([part.find_undersampled_rows(inputs) for part in plan.delegated_parts], axis=0)
            rejections["A search of the whole model finds the strongest sets in fewer calls."] = is_undersampled
        is_strict = (self.spec.tolerance or 1) < MIN_SAMPLED_TOLERANCE
        max_flops = budgets.TOLERANCE_FLOPS if is_strict else budgets.EXACT_FLOPS
        is_expensive = (cost.flops - delegated_flops > max_flops) & (exact_flops == np.inf)
        if is_auto and is_expensive.any():
            is_expensive &= cost.flops > MIN_SPEEDUP * self._estimate_fallback_flops(inputs, method_order)
            rejections["Sampling the whole model is faster. `engine: terms` is more accurate."] = is_expensive
        return rejections

    def _estimate_exact_flops(self, inputs: InputBatch, method_order: MethodOrder) -> Array:
        """Return [row]: the exact engine's FLOPs, or infinity if it doesn't support the row."""
        engine = self.exact_engine
        fits_memory = engine.count_values(inputs, method_order) * engine.target_count <= MAX_VALUES
        if fits_memory and (is_supported := engine.supports_rows(inputs, method_order)).any():
            return np.where(is_supported, engine.estimate_cost(inputs, [method_order]).flops, np.inf)
        return np.full(len(inputs), np.inf)

    def _estimate_fallback_flops(self, inputs: InputBatch, method_order: MethodOrder) -> Array:
        from synergy_cli.engines.terms.delegation import DelegatePlanner

        flops = np.full(len(inputs), np.inf)
        with suppress(SynergyError):
            for assignment in DelegatePlanner(self.context).assign_engines(inputs, None, [method_order]):
                rows = assignment.row_indices
                flops[rows] = assignment.engine.estimate_cost(inputs.take_rows(rows), [method_order]).flops
        return flops

    def _has_terms(self, inputs: InputBatch) -> bool:
        """Return whether the structure tells more than that the score is some function of all features."""
        return not all(
            isinstance(terms, ModelTerms | OpaqueTerms) and min(map(len, terms.features)) == inputs.feature_count
            for terms in analyze_structure(self.model, inputs).terms
        )

    def _get_plan(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> TermPlan:
        from synergy_cli.engines.terms.parts import PartSettings
        from synergy_cli.engines.terms.plan import TermPlan

        structure = analyze_structure(self.model, inputs)
        target_count = self.exact_engine.target_count
        settings = PartSettings(tuple(method_orders), self.get_selection(inputs), target_count, len(inputs.weights))
        with self._lock:
            if (key := (id(structure), settings)) not in self._plans:  # A plan keeps its structure alive.
                if len(self._plans) >= MAX_CACHED_PLANS:
                    self._plans.clear()
                self._plans[key] = TermPlan(self.context, structure, settings, inputs.feature_count, self.targets)
            return self._plans[key]

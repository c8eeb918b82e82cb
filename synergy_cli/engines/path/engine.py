"""The path engine: which rows it supports, their cost, and the fallback between derivative modes."""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Bools, Floats, Ints
from synergy_cli.core.derivatives import Smoothness
from synergy_cli.core.errors import FEWER_FEATURES_HINT, format_names
from synergy_cli.core.estimate import InteractionEstimate
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.engines.base import CostEstimate, Engine, EngineContext
from synergy_cli.engines.path import integrated_hessians, mesh, solver, sum_of_powers
from synergy_cli.engines.path.exit_states import ExitState
from synergy_cli.engines.path.integrand import MAX_FLOAT32_EPS, MAX_FLOAT64_EPS, PathIntegrand
from synergy_cli.engines.path.integrand_factory import MAX_DERIVATIVE_ORDER, DerivativeMode, IntegrandFactory
from synergy_cli.engines.path.messages import Messages
from synergy_cli.engines.path.solver import PathEstimate
from synergy_cli.engines.path.tolerances import IntegrationLimits, compute_limits
from synergy_cli.methods.base import MethodOrder
from synergy_cli.model.autodiff.lookups import split_at_lookups

MAX_SUM_OF_POWERS_VALUES = 2**25
FLOPS_PER_ELEMENT = 100
BLOCK_BYTES = 2**27
SUSPECT_ERROR_FRACTION = 0.01
"""An error above this fraction of the values, which calls don't reduce, may come from a wrong gradient."""


class PathEngine(Engine):
    name = "path"

    def __init__(self, context: EngineContext) -> None:
        # A text's dataset embeds its tokens itself, as their number varies.
        self._embedded = None if context.spec.tokenizer else split_at_lookups(context.model, context.probes)
        if self._embedded:
            probes = self._embedded.embed_tensors(self._embedded.validation_inputs)
            context = replace(context, model=self._embedded.model, probes=probes)
        super().__init__(context)
        self._messages = Messages(has_graph=self.model.proto is not None, is_engine_set=self.spec.engine == self.name)
        self.integrands = IntegrandFactory(context, self._messages)
        self._compute_mode_limits = partial(compute_limits, self.spec, self.model)
        self.reason = f"gradient methods integrate along a path, here {self.integrands.description}"

    def supports_rows(self, batch: InputBatch, method_order: MethodOrder) -> Bools:
        if self._get_unsupported_order_reason(batch.feature_count, method_order):
            return np.zeros(len(batch), bool)
        limits = self._compute_limits(batch, method_order)
        is_supported: Bools = (limits.min_calls <= limits.budget) & ~self._find_discrete_features(batch).any(axis=1)
        return is_supported & (self._count_sum_of_powers_values(batch, method_order) <= MAX_SUM_OF_POWERS_VALUES)

    def get_unsupported_reason(self, row: InputBatch, method_order: MethodOrder) -> str:
        if len(discrete := np.flatnonzero(self._find_discrete_features(row)[0])):
            counterpart = self._messages.format_counterparts([method_order.method])
            return (
                f"Integer and text features have no gradient: {format_names(row.features[i] for i in discrete)}. "
                f"Put them in `fixed` if they are a table's columns, or use {counterpart}."
            )
        if reason := self._get_unsupported_order_reason(row.feature_count, method_order):
            return reason
        active_count, limits = int(row.is_active.sum(axis=-1).max()), self._compute_limits(row, method_order)
        task = f"{method_order.method.name} at order {method_order.order} on {active_count:,} active features"
        hint = FEWER_FEATURES_HINT
        if method_order.order > 1:
            hint += ", or lower `order`"
        if len(row.weights) > 1:
            task += f" and {len(row.weights):,} baselines"
            hint += ", or use fewer baselines"
        if limits.min_calls[0] <= limits.budget[0]:
            return f"{task} needs more than {MAX_SUM_OF_POWERS_VALUES:,} values at once. To fit, {hint}."
        derivatives = "" if self.integrands.get_analytic_order(row) else f"{self.integrands.description}, "
        return (
            f"{task} takes at least {limits.min_calls[0]:,.0f} model calls, {derivatives}"
            f"above the budget of {limits.budget[0]:,.0f}. To fit, raise `budget`, or {hint}."
        )

    def estimate_cost(self, batch: InputBatch, method_orders: Sequence[MethodOrder]) -> CostEstimate:
        limits = [self._compute_limits(batch, method_order) for method_order in method_orders]
        calls, max_calls = np.sum([(item.expected_calls, item.budget) for item in limits], axis=0)
        element_count = sum(map(len, batch.feature_index.values()))
        flops = self.model.cost.scale_to_inputs(batch.rows).flops
        flops_per_call = flops * (1 + self.integrands.get_analytic_order(batch)) + FLOPS_PER_ELEMENT * element_count
        return CostEstimate(calls, calls * flops_per_call, BLOCK_BYTES, max_calls)

    def estimate(
        self, batch: InputBatch, method_orders: Sequence[MethodOrder], targets: Sequence[int]
    ) -> list[InteractionEstimate]:
        batch = self._embedded.embed_batch(batch) if self._embedded else batch
        with np.errstate(all="ignore"):  # values that aren't finite fail their row
            return [self._estimate_method(batch, method_order, targets) for method_order in method_orders]

    def _estimate_method(
        self, batch: InputBatch, method_order: MethodOrder, targets: Sequence[int]
    ) -> InteractionEstimate:
        modes = self.integrands.list_modes(batch)
        is_steep, calls = self._find_steep_rows(batch, method_order, targets, modes)
        estimates = []
        for is_member, group_modes in (~is_steep, modes), (is_steep, [*modes[1::-1], *modes[2:]]):
            if len(rows := np.flatnonzero(is_member)):
                group = batch.take_rows(rows)
                estimate = self._estimate_with_fallbacks(group, method_order, targets, group_modes, calls[rows])
                estimates.append((rows, estimate))
        result = _join_estimates(estimates)
        if self.spec.smooth:
            result.details["smooth_shift"] = result.prediction - self.model.compute_scores(batch.rows, targets)
            rows = np.flatnonzero(self.integrands.find_smoothing_mismatches(batch, targets))
            result.values[rows] = np.nan
            result.failures |= dict.fromkeys(rows.tolist(), self._messages.graph_mismatch)
        return result

    def _find_steep_rows(
        self, batch: InputBatch, method_order: MethodOrder, targets: Sequence[int], modes: Sequence[DerivativeMode]
    ) -> tuple[Bools, Ints]:
        """[row] twice: whether it starts with the second mode, in float64, and the calls of that test.

        Differences across a steep transition amplify float32 rounding, which takes many calls to average out.
        """
        is_steep, calls = np.zeros(len(batch), bool), np.zeros(len(batch), int)
        analytic_order, baseline_count = modes[0].analytic_order, len(batch.weights)
        has_differences = solver.select_strategy(method_order, batch.feature_count).derivative_order > analytic_order
        if not has_differences or modes[1:2] != [DerivativeMode(analytic_order, is_float64=True)]:
            return is_steep, calls
        integrand = self.integrands.build_integrand(batch, targets, modes[0])
        limits = self._compute_limits(batch, method_order)
        rows = np.flatnonzero(limits.min_calls + mesh.STEEPNESS_CALLS * baseline_count <= limits.budget)
        if len(rows) and integrand.preactivations and integrand.preactivations.unit_count:
            pair_indices = rows[:, None] * baseline_count + np.arange(baseline_count)
            paths = integrated_hessians.build_full_paths(integrand, pair_indices.ravel())
            is_steep[rows] = mesh.find_steep_paths(integrand, paths).reshape(len(rows), -1).any(axis=1)
            calls[rows] = mesh.STEEPNESS_CALLS * baseline_count
        if is_steep.any() and not self.integrands.build_integrand(batch, targets, modes[1]).is_float64:
            is_steep[:] = False
        return is_steep, calls

    def _estimate_with_fallbacks(
        self,
        batch: InputBatch,
        method_order: MethodOrder,
        targets: Sequence[int],
        modes: Sequence[DerivativeMode],
        spent_calls: Ints,
    ) -> InteractionEstimate:
        """A row that fails, or that more calls won't improve, falls back individually to the later `modes`."""
        integrand = self.integrands.build_integrand(batch, targets, modes[0])
        path_estimate = self._integrate_batch(integrand, method_order, spent_calls)
        path_estimate.estimate.calls += spent_calls
        result, tried_keys = path_estimate.estimate, {_identify_evaluator(integrand)}
        analytic_orders, eps = np.full(len(batch), integrand.analytic_order), np.full(len(batch), integrand.eps)
        for mode in modes[1:] if result.failures or not result.is_converged.all() else ():
            rows = _select_fallback_rows(path_estimate, mode, analytic_orders, eps, self._messages)
            if len(rows):
                group = batch.take_rows(rows)
                limits = self._compute_mode_limits(group, method_order, mode.analytic_order, integrand.smoothness)
                rows = rows[limits.min_calls <= limits.budget - result.calls[rows]]
            if not len(rows):
                continue
            integrand = self.integrands.build_integrand(batch.take_rows(rows), targets, mode)
            if integrand.analytic_order != mode.analytic_order or (mode.is_float64 and not integrand.is_float64):
                continue
            if (key := _identify_evaluator(integrand)) not in tried_keys:
                tried_keys.add(key)
                retried = self._integrate_batch(integrand, method_order, result.calls[rows])
                replaced = _merge_better_rows(path_estimate, rows, retried)
                analytic_orders[replaced], eps[replaced] = integrand.analytic_order, integrand.eps
        return result

    def _integrate_batch(self, integrand: PathIntegrand, method_order: MethodOrder, spent_calls: Ints) -> PathEstimate:
        batch, is_strict = integrand.game.inputs, self.spec.tolerance is not None

        def get_limits(smoothness: Smoothness) -> tuple[Floats, Floats]:
            limits = self._compute_mode_limits(batch, method_order, integrand.analytic_order, smoothness)
            return limits.tolerance, limits.budget - spent_calls

        result = solver.estimate(integrand, method_order, get_limits, is_strict, self._messages)
        result.estimate.details["derivatives"] = np.full((len(batch), 1), _format_derivatives(integrand), object)
        return result

    def _compute_limits(self, batch: InputBatch, method_order: MethodOrder) -> IntegrationLimits:
        analytic_order = self.integrands.get_analytic_order(batch)
        return self._compute_mode_limits(batch, method_order, analytic_order, self.integrands.smoothness)

    def _get_unsupported_order_reason(self, n: int, method_order: MethodOrder) -> str:
        """Return a reason that applies to every row, or an empty string."""
        derivative_order = solver.select_strategy(method_order, n).derivative_order
        if derivative_order > 2 and self.integrands.has_kinks:
            return self._messages.crosses_kinks
        if derivative_order > MAX_DERIVATIVE_ORDER:
            return (
                f"{method_order.method.name} at order {method_order.order} needs derivatives that rounding dominates. "
                f"Lower `order` to {MAX_DERIVATIVE_ORDER}, "
                f"or use {self._messages.format_counterparts([method_order.method])}."
            )
        return ""

    @staticmethod
    def _count_sum_of_powers_values(batch: InputBatch, method_order: MethodOrder) -> int:
        """Sum of Powers stores every set once for each feature."""
        if solver.select_strategy(method_order, batch.feature_count).integrate is not sum_of_powers.integrate_top_order:
            return 0
        m = int(batch.is_active.sum(axis=-1).max())
        return m * subsets.count_subsets(m, method_order.order)

    def _find_discrete_features(self, batch: InputBatch) -> Bools:
        """[row, feature]: whether one of its non-float elements differs from some baseline, and isn't embedded."""
        names = self._embedded.value_input_names if self._embedded else batch.rows
        feature_index = {
            name: index
            for name, index in batch.feature_index.items()
            if name in names and batch.rows[name].dtype.kind != "f"
        }
        if not any((indices != FIXED).any() for indices in feature_index.values()):
            return np.zeros((len(batch), 0), bool)
        discrete: Bools = np.logical_or.reduce(replace(batch, feature_index=feature_index).is_active, axis=1)
        return discrete


def _join_estimates(estimates: Sequence[tuple[Ints, InteractionEstimate]]) -> InteractionEstimate:
    """Join estimates of disjoint rows, each given with the indices of its rows in the chunk."""
    if len(estimates) == 1:
        return estimates[0][1]
    order = np.argsort(np.concatenate([rows for rows, _ in estimates]))
    array_names = "values", "errors", "prediction", "baseline_prediction", "calls", "is_converged"
    return InteractionEstimate(
        **{name: np.concatenate([getattr(part, name) for _, part in estimates])[order] for name in array_names},
        failures={int(rows[index]): text for rows, part in estimates for index, text in part.failures.items()},
        details={"derivatives": np.concatenate([part.details["derivatives"] for _, part in estimates])[order]},
        hints={int(rows[index]): text for rows, part in estimates for index, text in part.hints.items()},
    )


def _format_derivatives(integrand: PathIntegrand) -> str:
    precision = "float64" if integrand.is_float64 else "float32" if integrand.eps < MAX_FLOAT32_EPS else "float16"
    return f"{'graph' if integrand.analytic_order else 'finite-difference'} ({precision})"


def _identify_evaluator(integrand: PathIntegrand) -> tuple[int, float, bool]:
    return integrand.analytic_order, integrand.eps, integrand.evaluator is None


def _select_fallback_rows(
    path_estimate: PathEstimate, mode: DerivativeMode, analytic_orders: Ints, eps: Floats, messages: Messages
) -> Ints:
    """Select the rows that `mode` may improve. `analytic_orders` and `eps` [row] describe their current mode."""
    result = path_estimate.estimate
    is_stalled = ~result.is_converged & (path_estimate.exit_states & ExitState.BUDGET == 0)
    gains_precision = (analytic_orders == mode.analytic_order) & (eps > MAX_FLOAT64_EPS) & mode.is_float64
    has_large_error = result.errors.max(axis=(1, 2)) > SUSPECT_ERROR_FRACTION * abs(result.values).max(axis=(1, 2))
    is_selected = is_stalled & (gains_precision | ((analytic_orders > mode.analytic_order) & has_large_error))
    for row, reason in result.failures.items():
        # A gradient graph can meet 0·∞ where the model itself is finite.
        is_selected[row] = reason in (messages.non_finite, messages.graph_mismatch)
    return np.flatnonzero(is_selected)


def _merge_better_rows(path_estimate: PathEstimate, rows: Ints, retried: PathEstimate) -> Ints:
    """Take from `retried` each of `rows` that had failed or now has a smaller error. Returns those rows."""
    result, estimate = path_estimate.estimate, retried.estimate
    result.calls[rows] += estimate.calls
    hints, indices = dict(result.hints), []
    for index, row in enumerate(rows.tolist()):
        if index in estimate.failures:
            if row in result.failures:
                result.failures[row] = estimate.failures[index]
        elif result.failures.pop(row, None) or estimate.errors[index].max() < result.errors[row].max():
            indices.append(index)
            hints.pop(row, None)
            if index in estimate.hints:
                hints[row] = estimate.hints[index]
    replaced: Ints = rows[indices]
    result.values[replaced], result.errors[replaced] = estimate.values[indices], estimate.errors[indices]
    result.is_converged[replaced], result.hints = estimate.is_converged[indices], hints
    result.details["derivatives"][replaced] = estimate.details["derivatives"][indices]
    path_estimate.exit_states[replaced] = retried.exit_states[indices]
    return replaced

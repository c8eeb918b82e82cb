"""The path engine's default tolerances and budgets, from the graph's size and the spec alone."""

from dataclasses import dataclass
from functools import partial

import numpy as np

from synergy_cli.core.arrays import Floats
from synergy_cli.core.derivatives import Smoothness
from synergy_cli.core.inputs import InputBatch
from synergy_cli.engines.path import solver, sum_of_powers
from synergy_cli.engines.path.integrand import MAX_FLOAT64_EPS
from synergy_cli.engines.path.quadrature import DifferenceScheme
from synergy_cli.methods.base import MethodOrder
from synergy_cli.model.model import Model
from synergy_cli.spec.schema import Spec

GRAPH_TOLERANCES = (1e-4, 1e-4, 1e-3)
DIFFERENCE_TOLERANCES = (1e-3, 1e-3, 1e-2)
KINKED_TOLERANCES = (5e-4, 1e-2, 1e-2)
ROUGH_TOLERANCES = (1e-3, 3e-3, 1e-2)
FLOAT64_TOLERANCE = 1e-5
"""The tuples are indexed by derivative order. True errors are usually several times below the reported ones."""
LARGE_MODEL_FLOPS, LARGE_MODEL_TOLERANCE = 2.0**28, 1e-2
SAMPLED_TOLERANCE = 0.05
MIN_TOLERANCE_ULPS = 32

SMALL_NETWORK_FLOPS, SMALL_NETWORK_CALLS = 2**15, 2**21
BUDGET_COST_EXPONENT = 0.62
"""The default budget scales as flops ** -BUDGET_COST_EXPONENT: an expensive model gets fewer calls but more time."""
EXPECTED_CALL_FACTORS = {Smoothness.SMOOTH: 2, Smoothness.UNKNOWN: 4, Smoothness.KINKED: 24}
"""A row's typical calls, as a multiple of its minimum."""
SAMPLED_COALITIONS = 2**12
MAX_ROW_FLOPS, MAX_ROW_CALLS = 2.0**48, 2.0**27
"""A row whose coarsest rule takes more is refused, unless `budget` allows it."""


@dataclass(frozen=True)
class IntegrationLimits:
    """All fields are [row]."""

    min_calls: Floats
    """The calls of the coarsest rule."""
    expected_calls: Floats
    budget: Floats
    tolerance: Floats


def compute_limits(
    spec: Spec, model: Model, batch: InputBatch, method_order: MethodOrder, analytic_order: int, smoothness: Smoothness
) -> IntegrationLimits:
    strategy, baseline_count = solver.select_strategy(method_order, batch.feature_count), len(batch.weights)
    scheme = DifferenceScheme(method_order.order, analytic_order, smoothness)

    def count_min_pair_calls(m: int) -> float:
        calls = strategy.count_min_calls(scheme, m) if m else 0
        return float(min(strategy.count_fixed_calls(m, smoothness) + calls, 2**1000))  # fits in a float

    min_calls = solver.map_active_counts(count_min_pair_calls, batch.is_active).sum(axis=1)

    flops = model.cost.scale_to_inputs(batch.rows).flops
    pair_budget = SMALL_NETWORK_CALLS * min(1, (SMALL_NETWORK_FLOPS / flops) ** BUDGET_COST_EXPONENT)
    max_calls = min(MAX_ROW_FLOPS / flops, MAX_ROW_CALLS)
    budget: Floats = np.minimum(2 * min_calls, max_calls)
    budget = budget.clip(pair_budget * baseline_count**0.5)
    if spec.budget:
        budget[:] = spec.budget
    default_tolerance = _get_default_tolerance(model, strategy.derivative_order, analytic_order, smoothness)
    tolerance = np.full(len(batch), spec.tolerance or default_tolerance)

    expected_calls = EXPECTED_CALL_FACTORS[smoothness] * min_calls
    if flops > LARGE_MODEL_FLOPS and strategy.derivative_order > 1 and not spec.budget:
        expected_calls = budget  # A deep model's path is steep, and refinement seldom ends before the budget does.
    if strategy.integrate is sum_of_powers.integrate_top_order:
        exact_calls, path_calls = (
            solver.map_active_counts(partial(count_calls, scheme), batch.is_active).max(axis=1) * baseline_count
            for count_calls in (sum_of_powers.count_exact_calls, sum_of_powers.count_path_calls)
        )
        expected_calls, is_sampled = exact_calls, exact_calls + min_calls > budget
        if not (spec.budget or spec.tolerance):  # sampling spends its entire budget
            sample_budget = np.maximum(2 * min_calls, SAMPLED_COALITIONS * path_calls)
            budget[is_sampled] = np.minimum(budget, sample_budget)[is_sampled]
        tolerance[is_sampled & (exact_calls > budget)] = spec.tolerance or SAMPLED_TOLERANCE
    expected_calls = np.clip(expected_calls, min_calls, np.maximum(min_calls, budget))
    return IntegrationLimits(min_calls, expected_calls, budget, tolerance)


def _get_default_tolerance(model: Model, derivative_order: int, analytic_order: int, smoothness: Smoothness) -> float:
    if smoothness == Smoothness.SMOOTH and model.noise.relative < MAX_FLOAT64_EPS:
        return FLOAT64_TOLERANCE
    by_order = GRAPH_TOLERANCES if analytic_order else DIFFERENCE_TOLERANCES
    if smoothness == Smoothness.KINKED:
        by_order = KINKED_TOLERANCES
    elif smoothness == Smoothness.UNKNOWN and derivative_order > 1:
        by_order = ROUGH_TOLERANCES
    floor = LARGE_MODEL_TOLERANCE if model.cost.flops > LARGE_MODEL_FLOPS else 0
    return max(by_order[min(max(derivative_order, 1), 3) - 1], floor, MIN_TOLERANCE_ULPS * model.noise.relative)

"""One gradient method on one chunk: screening, integrating, and averaging over the baselines."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Array, Bools, Floats, Ints, split_range
from synergy_cli.core.derivatives import Smoothness
from synergy_cli.core.estimate import COVERAGE_SIGMAS, InteractionEstimate
from synergy_cli.engines.exact import enumeration
from synergy_cli.engines.path import adaptive_gauss, discontinuities, integrated_hessians, sum_of_powers
from synergy_cli.engines.path.adaptive_gauss import MAX_BLOCK_VALUES, NOISE_FLOOR_SIGMAS, IntegrationResult, Tolerances
from synergy_cli.engines.path.exit_states import ExitState
from synergy_cli.engines.path.integrand import MAX_FLOAT64_EPS, TINY, PathBatch, PathIntegrand
from synergy_cli.engines.path.messages import Messages
from synergy_cli.engines.path.quadrature import DifferenceScheme
from synergy_cli.methods.base import GradientMethod, MethodOrder, PathIntegral
from synergy_cli.methods.registry import SYNERGY

NOISY_VALUE_RATIO = 1e4
"""Values below this multiple of the score's rounding error have at least that error."""
SIZE_TOLERANCE_FACTOR, SIZE_TOLERANCE_RANGE = 10, (0.01, 0.1)
"""By default, a size's errors over its own largest value may be this many times the row's tolerance, within
this range. Weak sizes then keep one or two digits, and the usual row needs no second attempt."""
NEGLIGIBLE_FRACTION = 1e-7
"""Of the row's largest value: about one float32 rounding. A size with no interaction may have this error."""
FLOOR_FRACTION = 0.25
"""An integral's error below this fraction of the row's irreducible error is not refined further."""
MAX_TIGHTENING = 1e4
"""The largest divisor of the tolerance in a second attempt."""


@dataclass
class PathEstimate:
    """An estimate, and the exit states that decide whether another derivative mode could improve its rows."""

    estimate: InteractionEstimate
    exit_states: Ints
    """[row]"""


@dataclass(frozen=True)
class IntegrationStrategy:
    """A method at one order, decomposed into the synergies of its smaller sets plus path integrals."""

    synergy_order: int
    """Sets up to this size start from their synergy."""
    integrate: Callable[[PathIntegrand, PathBatch, int, Tolerances], IntegrationResult] | None
    count_min_calls: Callable[[DifferenceScheme, int], float]
    """For one pair with m active features."""
    derivative_order: int
    """The highest that the integrals need."""

    def count_fixed_calls(self, m: int, smoothness: Smoothness) -> int:
        """Count the calls for one pair that don't depend on the tolerance."""
        calls = 2 + discontinuities.count_calls(smoothness, self.derivative_order)
        if self.synergy_order:
            calls += enumeration.count_calls([MethodOrder(SYNERGY, self.synergy_order)], m)
        return min(calls, 2**62)  # fits in an int64


def select_strategy(method_order: MethodOrder, n: int) -> IntegrationStrategy:
    method, order = method_order.method, method_order.order
    assert isinstance(method, GradientMethod)
    match PathIntegral.HESSIAN if order == 1 else method.integral:  # at order 1, all are Integrated Gradients
        case PathIntegral.HESSIAN:
            return IntegrationStrategy(0, integrated_hessians.integrate_hessian, adaptive_gauss.count_min_calls, order)
        case _ if order >= n:
            return IntegrationStrategy(n, None, lambda scheme, m: 0, 0)
        case PathIntegral.HESSIAN_REMAINDER:
            return IntegrationStrategy(
                order, integrated_hessians.integrate_remainder, integrated_hessians.count_min_remainder_calls, order
            )
        case PathIntegral.COALITION_GRADIENTS:
            return IntegrationStrategy(
                order - 1, sum_of_powers.integrate_top_order, sum_of_powers.count_min_top_order_calls, 1
            )


def map_active_counts(function: Callable[[int], float], is_active: Bools) -> Array:
    """[row, baseline]: `function` of each pair's number of active features, called once for each distinct number."""
    counts, count_indices = np.unique(is_active.sum(axis=-1), return_inverse=True)
    return np.array([function(m) for m in counts.tolist()])[count_indices]


def estimate(
    integrand: PathIntegrand,
    method_order: MethodOrder,
    get_limits: Callable[[Smoothness], tuple[Floats, Floats]],
    is_strict: bool,
    messages: Messages,
) -> PathEstimate:
    """Compute one gradient method for every row of `integrand`.

    `get_limits` returns tolerance [row] and budget [row] for a smoothness class. Unless `is_strict`, an error of
    NOISE_FLOOR_SIGMAS times the score's rounding noise also counts as converged.
    """
    game, method, order = integrand.game, method_order.method, method_order.order
    row_count, baseline_count, n = game.is_active.shape
    strategy = select_strategy(method_order, n)
    paths = integrated_hessians.build_full_paths(integrand, np.arange(row_count * baseline_count))
    endpoint_values = integrand.compute_endpoint_values(paths)
    start, end = (game.weights @ values.reshape(row_count, baseline_count, -1) for values in endpoint_values)
    sigma = integrand.compute_endpoint_noise(start, end).max(axis=1)
    failures, smoothness = discontinuities.screen_paths(integrand, paths, method, strategy.derivative_order, messages)
    smoothness[list(failures)] = -1

    total = IntegrationResult.zeros(row_count, game.target_count, subsets.count_subsets(n, order))
    fixed_calls = map_active_counts(lambda m: strategy.count_fixed_calls(m, integrand.smoothness), game.is_active)
    total.calls += fixed_calls.sum(axis=1)
    if strategy.synergy_order:
        synergies = enumeration.compute_interactions(game, [MethodOrder(SYNERGY, strategy.synergy_order)])[0]
        count = synergies.values.shape[-1]
        total.values[..., :count], total.errors[..., :count] = synergies.values, synergies.errors

    error_ratios = np.zeros(row_count)
    for group_smoothness in Smoothness if strategy.integrate else ():
        if len(indices := np.flatnonzero(smoothness == group_smoothness)):
            tolerance, budget = (limit[indices] for limit in get_limits(group_smoothness))
            group_integrand, partial = integrand.with_smoothness(group_smoothness), total.take(indices)
            solver = _RowGroupSolver(group_integrand, strategy, order, indices, partial, sigma[indices], is_strict)
            group_result = solver.solve_rows(tolerance, budget)
            group_result.errors = np.maximum(group_result.errors, solver.compute_min_errors(group_result))
            total.put(indices, group_result)
            error_ratios[indices] = solver.compute_error_ratios(group_result, tolerance)

    has_finite_endpoints = np.isfinite(start + end).all(axis=1)
    is_defined = np.isfinite((total.values + total.errors).sum(axis=(1, 2))) | ~has_finite_endpoints
    failures = dict.fromkeys(np.flatnonzero(~is_defined).tolist(), messages.non_finite) | failures
    total.values[list(failures)] = np.nan
    is_converged = (error_ratios <= 1) & (total.exit_states & ExitState.UNCHECKED == 0)
    is_float64, hints = game.noise.relative < MAX_FLOAT64_EPS, {}
    for row in np.flatnonzero(~is_converged).tolist():
        if row not in failures:
            relative_error = _compute_relative_error(total.errors[row], total.values[row], _list_size_slices(n, order))
            hints[row] = messages.format_hint(total.exit_states[row], relative_error, method, is_float64)
    result = InteractionEstimate(
        total.values, total.errors, end, start, total.calls, is_converged, failures, hints=hints
    )
    return PathEstimate(result, total.exit_states)


def _list_size_slices(n: int, order: int) -> list[slice]:
    return [subsets.get_size_slice(n, size) for size in range(1, min(order, n) + 1)]


def _compute_relative_error(errors: Floats, values: Floats, size_slices: list[slice]) -> float:
    """The largest error over the largest value, in the set size where that ratio is largest."""
    return max(float(errors[:, sets].max() / (abs(values[:, sets]).max() + TINY)) for sets in size_slices)


@dataclass(frozen=True)
class _RowGroupSolver:
    """Integrates rows of one smoothness class, with at most one retry at a tighter tolerance."""

    integrand: PathIntegrand
    strategy: IntegrationStrategy
    order: int
    rows: Ints
    synergies: IntegrationResult
    """The rows' synergies, and the calls spent so far."""
    sigma: Floats
    """[row]: the rounding noise of the scores."""
    is_strict: bool
    """Whether the user set the tolerance."""

    @property
    def atol(self) -> Floats:
        """[row]"""
        return self.sigma * (0 if self.is_strict else NOISE_FLOOR_SIGMAS)

    def solve_rows(self, tolerance: Floats, budget: Floats) -> IntegrationResult:
        result = self._integrate_rows(np.arange(len(self.rows)), tolerance, budget - self.synergies.calls)
        # Paths that each met their tolerance can sum to smaller values, or to larger errors, and their tolerance
        # refers to the largest value of any size.
        error_ratios = self.compute_error_ratios(result, tolerance)
        relative_error = result.errors.max(axis=(1, 2)) / (abs(result.values).max(axis=(1, 2)) + TINY)
        is_retried = (error_ratios > 1) & (result.errors.max(axis=(1, 2)) > 2 * self.synergies.errors.max(axis=(1, 2)))
        if len(self.integrand.game.weights) == 1 and not self.strategy.synergy_order:
            is_retried &= relative_error <= tolerance  # otherwise the path can't be refined further
        result.exit_states[is_retried & (budget < 2 * result.calls) & (result.exit_states == 0)] |= ExitState.BUDGET
        if not len(indices := np.flatnonzero(is_retried & (budget >= 2 * result.calls))):
            return result
        tighter_tolerance = np.minimum(tolerance, relative_error) / 2 / np.minimum(error_ratios, MAX_TIGHTENING)
        retry = self._integrate_rows(indices, tighter_tolerance[indices], (budget - result.calls)[indices])
        retry.calls += (result.calls - self.synergies.calls)[indices]
        result.calls[indices] = retry.calls
        result.exit_states[indices] |= retry.exit_states & ExitState.BUDGET
        is_better = retry.errors.max(axis=(1, 2)) < result.errors[indices].max(axis=(1, 2))
        result.put(indices[is_better], retry.take(is_better))
        return result

    def compute_min_errors(self, result: IntegrationResult) -> Floats:
        """The score's rounding noise is the minimum error of analytic gradients, and of values near that noise."""
        floor, max_magnitude = COVERAGE_SIGMAS * self.sigma, abs(result.values).max(axis=(1, 2))
        has_noisy_gradient = bool(self.integrand.analytic_order) and not self._is_upcast
        is_noisy = has_noisy_gradient | (max_magnitude < NOISY_VALUE_RATIO * floor)
        min_errors: Floats = (floor * is_noisy)[:, None, None] * (result.errors > 0)
        return min_errors

    @property
    def _is_upcast(self) -> bool:
        """Whether the integrand is computed in a more precise float type than the model."""
        return self.integrand.eps < self.integrand.game.noise.relative

    def compute_error_ratios(self, result: IntegrationResult, tolerance: Floats) -> Floats:
        """[row]: the largest error over its tolerance, in the set size where that ratio is largest."""
        max_magnitude = abs(result.values).max(axis=(1, 2))
        error_tolerance = adaptive_gauss.compute_error_tolerance(max_magnitude, tolerance, self.sigma)
        error_tolerance = np.maximum(error_tolerance, self.atol + TINY)
        floor = np.maximum(NOISE_FLOOR_SIGMAS * self.sigma, NEGLIGIBLE_FRACTION * max_magnitude)
        size_rtol = tolerance if self.is_strict else np.clip(SIZE_TOLERANCE_FACTOR * tolerance, *SIZE_TOLERANCE_RANGE)
        ratios = np.zeros(len(max_magnitude))
        for sets in _list_size_slices(self.integrand.game.inputs.feature_count, self.order):
            size_tolerance = np.maximum(size_rtol * abs(result.values[..., sets]).max(axis=(1, 2)), floor)
            size_tolerance = np.maximum(size_tolerance, 2 * self.synergies.errors[..., sets].max(axis=(1, 2)))
            errors = result.errors[..., sets].max(axis=(1, 2))
            ratios = np.maximum(ratios, errors / np.minimum(error_tolerance, size_tolerance + TINY))
        return ratios

    def _integrate_rows(self, indices: Ints, tolerance: Floats, budget: Floats) -> IntegrationResult:
        """Return the synergies of the rows at `indices`, plus their integrals averaged over the baselines."""
        assert self.strategy.integrate is not None
        weights, synergies = self.integrand.game.weights, self.synergies.take(indices)
        total = IntegrationResult.zeros(*synergies.values.shape)
        squares = np.zeros_like(total.errors)
        atol = FLOOR_FRACTION * synergies.errors.max(axis=(1, 2))
        if not self._is_upcast:
            score_floor = FLOOR_FRACTION * COVERAGE_SIGMAS * self.sigma * self.integrand.analytic_order
            atol = np.maximum(atol, np.maximum(self.atol / 2, score_floor)[indices])
        for block in split_range(len(indices) * len(weights), MAX_BLOCK_VALUES // self.synergies.values[0].size):
            row_indices, baseline_indices = np.divmod(np.arange(block.start, block.stop), len(weights))
            pair_indices = self.rows[indices[row_indices]] * len(weights) + baseline_indices
            paths = integrated_hessians.build_full_paths(self.integrand, pair_indices)
            tolerances = Tolerances(tolerance[row_indices], atol[row_indices], budget[row_indices] / len(weights))
            result = self.strategy.integrate(self.integrand, paths, self.order, tolerances)
            if len(weights) == 1:
                total.put(block, result)
                continue
            weight, starts = weights[baseline_indices, None, None], np.flatnonzero(np.diff(row_indices, prepend=-1))
            total.values[row_indices[starts]] += np.add.reduceat(weight * result.values, starts)
            total.errors[row_indices[starts]] += np.add.reduceat(weight * result.errors, starts)
            squares[row_indices[starts]] += np.add.reduceat((weight * result.errors) ** 2, starts)
            np.add.at(total.calls, row_indices, result.calls)
            np.bitwise_or.at(total.exit_states, row_indices, result.exit_states)
        errors = total.errors if len(weights) == 1 else integrated_hessians.combine_errors(total.errors, squares)
        values, calls = synergies.values + total.values, synergies.calls + total.calls
        return IntegrationResult(values, synergies.errors + errors, calls, total.exit_states)

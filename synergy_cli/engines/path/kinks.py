"""Integrated Hessian of order 2 across kinks, in the limit of smoothing, as a sum of one term per kink.

A unit that switches at t, and so makes the gradient jump by J, adds −t ln t · JJᵀ/ΣJ to the matrix of
interactions. Units are switched one at a time, as one merged jump would give spurious interactions between
units whose kinks merely coincide.
"""

from dataclasses import dataclass, replace

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats, Ints, split_range
from synergy_cli.core.estimate import COVERAGE_SIGMAS
from synergy_cli.core.parallel import parallel_map
from synergy_cli.engines.path import gradient_integrals
from synergy_cli.engines.path.adaptive_gauss import IntegrationResult, Tolerances, count_min_calls, integrate_adaptively
from synergy_cli.engines.path.fixed_quadrature import COMPLETENESS_SIGMAS, MIN_ERROR_ULPS
from synergy_cli.engines.path.integrand import TINY, PathBatch, PathIntegrand
from synergy_cli.engines.path.kink_bisection import KINK_RESOLUTION, Brackets, count_grid_intervals, locate_kinks
from synergy_cli.engines.path.quadrature import DifferenceScheme

MAX_BLOCK_MASK_ELEMENTS = 2**23
MAX_KINKS_PER_ELEMENT, MAX_EXTRA_KINKS = 4, 64
"""A path with more mask changes runs along a kink, where rounding causes them."""
POSITION_ERROR = COVERAGE_SIGMAS * KINK_RESOLUTION / np.sqrt(12)


def integrate_second_order(integrand: PathIntegrand, paths: PathBatch, tolerances: Tolerances) -> IntegrationResult:
    """Paths with too many kinks for their budget are passed to `integrate_adaptively`, which averages over them."""
    assert integrand.activation_pattern is not None
    is_linear, mask_size, m = integrand.activation_pattern.is_linear, integrand.mask_size, paths.player_count
    point_calls = gradient_integrals.count_calls(integrand, m)
    remaining_budget = tolerances.budget - count_min_calls(DifferenceScheme.from_integrand(integrand, 2), m)
    remaining_budget = remaining_budget - count_grid_intervals(is_linear) - point_calls - 3
    max_kinks = remaining_budget / (2 * point_calls - np.log2(KINK_RESOLUTION)) / (1 if is_linear else 2)
    max_kinks = np.minimum(max_kinks, MAX_KINKS_PER_ELEMENT * mask_size + MAX_EXTRA_KINKS)

    result = IntegrationResult.for_paths(integrand, paths, 2)
    is_solved = max_kinks > 0
    candidates = np.flatnonzero(is_solved)

    def integrate_block(block: slice) -> None:
        indices = candidates[block]
        brackets, calls, is_solved[indices] = locate_kinks(integrand, paths.take(indices), max_kinks[indices])
        kinks = _measure_jumps(integrand, paths.take(indices), brackets)
        values, errors = _sum_kink_terms(integrand, kinks)
        if is_linear:
            _add_linear_segments(integrand, paths.take(indices), kinks, values, errors)
        errors += MIN_ERROR_ULPS * integrand.game.noise.relative * abs(values).max(axis=-1, keepdims=True)
        calls += 2 + point_calls * (2 * np.bincount(kinks.path_indices, minlength=len(indices)) + 1)
        result.put(indices, IntegrationResult(values, errors, calls, np.zeros_like(calls)))

    block_size = MAX_BLOCK_MASK_ELEMENTS // max(mask_size, 128) // max(mask_size, m * integrand.game.target_count)
    parallel_map(integrate_block, split_range(len(candidates), block_size))
    result.values[~is_solved] = result.errors[~is_solved] = 0
    between_kinks = replace(integrand, has_fixed_activations=True)
    for remainder_integrand, is_selected in (integrand, ~is_solved), (between_kinks, is_solved & (not is_linear)):
        indices = np.flatnonzero(is_selected)
        remaining = replace(tolerances, budget=tolerances.budget - result.calls).take(indices)
        remainder = integrate_adaptively(remainder_integrand, paths.take(indices), 2, remaining, result.values[indices])
        remainder.errors += result.errors[indices]
        remainder.calls += result.calls[indices]
        result.put(indices, remainder)
    return result


@dataclass(frozen=True)
class _Kinks:
    """The kinks of some paths, sorted. Arrays are [kink, target, player], or broadcast to that."""

    path_count: int
    path_indices: Ints
    t: Floats
    jumps: Floats
    jump_errors: Floats

    def group_by_path(self, by_kink: Floats) -> Floats:
        """[path, target, kink, player], padded with zeros."""
        kink_indices = np.arange(len(self.path_indices)) - np.searchsorted(self.path_indices, self.path_indices)
        padded = np.zeros((self.path_count, kink_indices.max(initial=0) + 1, *by_kink.shape[1:]))
        padded[self.path_indices, kink_indices] = by_kink
        return padded.swapaxes(1, 2)


def _measure_jumps(integrand: PathIntegrand, paths: PathBatch, brackets: Brackets) -> _Kinks:
    assert integrand.activation_pattern is not None
    units = integrand.activation_pattern.units
    interval, element = np.nonzero(brackets.before != brackets.after)
    interval, unit = np.divmod(np.unique(interval * len(units) + units[element]), len(units))
    path_indices, t = brackets.path_indices[interval], brackets.midpoints[interval]
    jumps = np.zeros((len(t), integrand.game.target_count, paths.player_count))
    noise = np.zeros((len(t), integrand.game.target_count, 1))
    for block in split_range(len(t), MAX_BLOCK_MASK_ELEMENTS // 4 // len(units)):
        for sign, is_switched in ((-1, units < unit[block, None]), (1, units <= unit[block, None])):
            masks = np.where(is_switched, brackets.after[interval[block]], brackets.before[interval[block]])
            gradients, noise[block] = gradient_integrals.compute_gradients(
                integrand, paths.take(path_indices[block]), t[block], masks / np.float32(2)
            )
            jumps[block] += sign * gradients
    return _Kinks(len(paths), path_indices, t[:, None, None], jumps, noise)


def _sum_kink_terms(integrand: PathIntegrand, kinks: _Kinks) -> tuple[Floats, Floats]:
    """[path, target, set] twice: the sum of the kinks' terms, and its error."""
    jumps, t, m = kinks.jumps, kinks.t, kinks.jumps.shape[-1]
    total, magnitude = jumps.sum(axis=-1, keepdims=True), abs(jumps).sum(axis=-1, keepdims=True)
    total_error = kinks.jump_errors * np.sqrt(m) + MIN_ERROR_ULPS * integrand.game.noise.relative * magnitude
    inverse = (magnitude > 2 * total_error) / np.copysign(np.maximum(abs(total), total_error / 4 + TINY), total)
    weight = -t * np.log(t) * inverse
    weight_error = abs(inverse) * (abs(weight) * total_error + POSITION_ERROR * abs(1 + np.log(t)))

    def sum_outer_products(left: Floats, right: Floats) -> Floats:
        product: Floats = kinks.group_by_path(left).swapaxes(2, 3) @ kinks.group_by_path(right)
        return product

    def flatten_to_sets(matrix: Floats) -> Floats:
        first, second = subsets.list_subsets(m, 2).T
        return np.concatenate([matrix.diagonal(0, 2, 3), 2 * matrix[..., first, second]], axis=-1)

    squares = sum_outer_products((weight_error * jumps) ** 2 + 2 * (weight * kinks.jump_errors) ** 2, jumps**2)
    errors = np.sqrt((squares + squares.swapaxes(2, 3)) / 2)
    return flatten_to_sets(sum_outer_products(weight * jumps, jumps)), flatten_to_sets(errors)


def _add_linear_segments(
    integrand: PathIntegrand, paths: PathBatch, kinks: _Kinks, values: Floats, errors: Floats
) -> None:
    """Add ∫ −ln t · ∇G dt for a piecewise linear network: the last gradient, minus each kink's weighted jump."""
    t, mass, last_t = kinks.t, kinks.t * (1 - np.log(kinks.t)), np.full(len(paths), 1 - KINK_RESOLUTION)
    last_gradient, noise = gradient_integrals.compute_gradients(integrand, paths, last_t)
    values[..., : paths.player_count] += last_gradient - kinks.group_by_path(mass * kinks.jumps).sum(axis=2)
    squares = kinks.group_by_path((POSITION_ERROR * np.log(t) * kinks.jumps) ** 2 + (mass * kinks.jump_errors) ** 2)
    errors[..., : paths.player_count] += np.sqrt(squares.sum(axis=2) + noise**2)

    # A completeness gap comes from undetected kinks, and may belong to any set.
    start, end = integrand.compute_endpoint_values(paths)
    rounding = errors.sum(axis=-1) + COMPLETENESS_SIGMAS * integrand.compute_endpoint_noise(start, end)
    errors += np.maximum(abs(end - start - values.sum(axis=-1)) - rounding, 0)[..., None]

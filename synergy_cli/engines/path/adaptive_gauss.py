"""Adaptive Gauss quadrature: refines each path's level (node count) and step until its tolerance or budget is reached.

The step is proportional to 2 ** -step_exponent. Each path is refined independently of the rest of its chunk.
"""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Array, Bools, Floats, Ints, split_range
from synergy_cli.core.derivatives import Smoothness
from synergy_cli.core.estimate import COVERAGE_SIGMAS
from synergy_cli.engines.path import fixed_quadrature, quadrature
from synergy_cli.engines.path.exit_states import ExitState
from synergy_cli.engines.path.fixed_quadrature import PathInvariants
from synergy_cli.engines.path.integrand import TINY, ArrayRecord, PathBatch, PathIntegrand
from synergy_cli.engines.path.mesh import STEEP_WIDTH, Mesh, build_mesh
from synergy_cli.engines.path.quadrature import NODE_COUNTS, DifferenceScheme, QuadratureRule

MAX_ATTEMPTS, MAX_STEP_EXPONENT = 14, 18
NOISE_FLOOR_SIGMAS = 16
"""A value below this multiple of the score's rounding noise can't be distinguished from 0."""
MAX_BLOCK_VALUES = 2**20
INITIAL_NODES = {Smoothness.SMOOTH: 12, Smoothness.UNKNOWN: 24, Smoothness.KINKED: 128}
PILOT_NODES, PILOT_DEGREES, PILOT_TAIL = 16, [5, 9, 13], 1e-3
"""The first attempt is one level higher for each of these degrees whose relative tail is above PILOT_TAIL."""
QUADRATURE_MARGIN = 16
"""On a smooth path extra digits are cheap, and the quadrature error estimate is the least reliable."""
NODES_PER_STEP = 0.5
"""A kink is a spike as wide as the stencil. With fewer nodes, it could fall between them undetected."""
MIN_PILOTED_CALLS = 8 * PILOT_NODES
"""The pilot pays only if the attempt that it may save costs several times as much."""
INITIAL_BUDGET_FRACTION = 1 / 8
"""The maximum for the first attempt. The remainder covers two more, each twice as large as the last."""
COMPOSITE_RULE_CALLS = 512
"""Building and applying a rule for one path takes as long as this many calls of a small network, or as one
batch of a large one."""
MAX_PATH_NODES = 2**17
"""Bounds the memory of a composite rule."""
STALL_ERROR_RATIO, STALL_CALL_RATIO = 0.6, 8
"""A path stalls if this many times the calls don't reduce its error to this ratio. Averaging, the slowest
way to converge, gives 0.35."""

STENCIL_ORDER, ROUGH_STENCIL_ORDER = 6, 2
"""Truncation falls with this power of the step, on a smooth path and across kinks."""
CURVATURE_SCALE = 1 / 3
"""The distance in t over which a typical network's gradient changes by its own size."""
KINKED_STEP_FRACTION = 1 / 4
"""Truncation falls more slowly across kinks, so the first step is shorter."""
MAX_INITIAL_STEP_EXPONENT = 5
"""The first step assumes CURVATURE_SCALE, so shorter ones wait for a measured truncation error."""
MIN_BALANCED_NOISE = 1e-16
"""The float64 rounding of the stencil's sum, which remains if the samples have no noise."""
LOG_EPSILON = 1e-9
"""Keeps a logarithm finite, and one that is an integer from being truncated to the integer below."""
MAX_STEP_EXPONENT_INCREASE = 2
"""Per attempt. A larger increase could pass the step at which rounding dominates."""
MAX_ERROR_RATIO = 1e9
"""Larger error components are scaled down together, which keeps their order and their squares finite."""
LARGE_COMPONENT_FRACTION = 1 / 3
"""Of three error components whose sum is above the tolerance, one is above this fraction of it."""
STEP_PRIORITY = 8
"""Truncation is reduced even when it is this many times below quadrature, as a halving adds no nodes."""
WIDENING_RATIO = 16
"""Doubling the step multiplies truncation by up to 2⁶, so rounding must be far larger for it to pay."""
FAST_GROWTH_ERROR_RATIO, FAST_GROWTH, SLOW_GROWTH = 30, 1.9, 1.3
"""On a smooth path the node count doubles above this quadrature error ratio, or else rises one level."""
MIN_ROUGH_GROWTH, MAX_GROWTH = 1.5, 8
"""Attempts share no samples, so a smaller growth wastes calls. A larger one overshoots the tolerance."""
NOISY_TAIL_FRACTION = 1 / 4
"""A quadrature error below this fraction of the rounding is itself rounding."""
MAX_AVERAGED_ERROR_RATIO = 8
"""Averaging out a larger rounding error takes over 64 times the nodes."""


@dataclass(frozen=True)
class Tolerances(ArrayRecord):
    """The stopping criteria of a PathBatch. All fields are [path]."""

    rtol: Floats
    """Relative to the path's largest absolute value."""
    atol: Floats
    budget: Floats


@dataclass
class IntegrationResult(ArrayRecord):
    values: Floats
    """[path, target, set]"""
    errors: Floats
    """[path, target, set]"""
    calls: Ints
    """[path]"""
    exit_states: Ints
    """[path]: its `ExitState` flags."""

    @classmethod
    def zeros(cls, path_count: int, target_count: int, set_count: int) -> IntegrationResult:
        shape = path_count, target_count, set_count
        return cls(np.zeros(shape), np.zeros(shape), np.zeros(path_count, np.int64), np.zeros(path_count, np.int64))

    @classmethod
    def for_paths(cls, integrand: PathIntegrand, paths: PathBatch, order: int) -> IntegrationResult:
        return cls.zeros(len(paths), integrand.game.target_count, subsets.count_subsets(paths.player_count, order))

    def put(self, indices: Array | slice, other: IntegrationResult) -> None:
        self.values[indices], self.errors[indices], self.calls[indices] = other.values, other.errors, other.calls
        self.exit_states[indices] = other.exit_states

    def put_sets(self, indices: Ints, set_indices: Ints, other: IntegrationResult) -> None:
        """As `put`, where `other` has only the sets at `set_indices` [path, set]."""
        entries = indices[:, None], slice(None), set_indices
        self.values[entries], self.errors[entries] = other.values.swapaxes(1, 2), other.errors.swapaxes(1, 2)
        self.calls[indices], self.exit_states[indices] = other.calls, other.exit_states


def count_min_calls(scheme: DifferenceScheme, m: int) -> int:
    """Count the model calls of the coarsest rule on one path of m players."""
    if m == 1 and scheme.difference_order:
        return 2
    return _count_overhead_calls(scheme) + fixed_quadrature.count_calls(scheme, m, 0)


def compute_error_tolerance(max_magnitude: Floats, rtol: Floats | float, score_noise: Floats) -> Floats:
    """Return `rtol` · `max_magnitude`, or the noise floor where all values are below it and so have no scale."""
    noise_floor = NOISE_FLOOR_SIGMAS * score_noise
    return np.where(max_magnitude <= noise_floor, noise_floor, rtol * max_magnitude)


def integrate_adaptively(
    integrand: PathIntegrand, paths: PathBatch, order: int, tolerances: Tolerances, known_values: Floats | None = None
) -> IntegrationResult:
    """Compute Integrated Hessian of `order` for the sets of the paths' players.

    `known_values` [path, target, set] is a term of the values that `integrand` omits. It is added to the result.
    """
    scheme = DifferenceScheme.from_integrand(integrand, order)
    result = IntegrationResult.for_paths(integrand, paths, order)
    if not result.values.size:
        return result
    for block in split_range(len(paths), MAX_BLOCK_VALUES // result.values[0].size):
        block_values = None if known_values is None else known_values[block]
        result.put(block, _integrate_block(integrand, paths.take(block), scheme, tolerances.take(block), block_values))
    return result


def _count_overhead_calls(scheme: DifferenceScheme) -> int:
    return 2 + (fixed_quadrature.NOISE_LINES * fixed_quadrature.NOISE_POINTS if scheme.difference_order else 0)


def _integrate_block(
    integrand: PathIntegrand,
    paths: PathBatch,
    scheme: DifferenceScheme,
    tolerances: Tolerances,
    known_values: Floats | None,
) -> IntegrationResult:
    m, (start, end) = paths.player_count, integrand.compute_endpoint_values(paths)
    score_noise = integrand.compute_endpoint_noise(start, end)
    expected_sum_error = np.sqrt(2) * COVERAGE_SIGMAS * score_noise
    result = IntegrationResult.for_paths(integrand, paths, scheme.order)
    if m == 1 and scheme.difference_order:  # completeness determines the value
        result.values[..., 0], result.errors[..., 0], result.calls[:] = end - start, expected_sum_error, 2
        return result

    costs = np.array([fixed_quadrature.count_calls(scheme, m, level) for level in range(len(NODE_COUNTS))], float)
    mesh = build_mesh(integrand, paths, tolerances.budget - count_min_calls(scheme, m), costs[0])
    result.calls += _count_overhead_calls(scheme) + mesh.calls
    sigma = fixed_quadrature.measure_noise(integrand, paths, mesh) if scheme.difference_order else np.zeros_like(start)
    expected_sum = end - start - (0 if known_values is None else known_values.sum(axis=-1))
    invariants = PathInvariants(sigma, expected_sum, expected_sum_error, mesh.min_widths < STEEP_WIDTH)
    controller = _create_controller(integrand, paths, scheme, invariants, mesh, costs, tolerances.budget, result.calls)
    is_smooth = scheme.smoothness == Smoothness.SMOOTH

    best_error, stall_detector = np.full(len(paths), np.inf), _StallDetector(len(paths))
    active, last_level, is_noise_limited = np.arange(len(paths)), np.full(len(paths), -1), np.zeros(len(paths), bool)
    for _ in range(MAX_ATTEMPTS):
        error_components, error_tolerance = np.zeros((3, len(paths))), np.zeros(len(paths))
        for indices, level, rule in controller.iter_rules(active, mesh):
            group, previous_error = paths.take(indices), best_error[indices]
            values, *components = fixed_quadrature.apply_rule(integrand, group, scheme, rule, invariants.take(indices))
            if known_values is not None:
                values += known_values[indices]
            errors = components[0] + components[1] + components[2]
            error_components[:, indices] = [component.max(axis=(1, 2)) for component in components]
            # A finer rule resolves more, so it is accepted even with a larger error estimate, unless rounding
            # dominates it or it confirms the earlier values.
            deviations = abs(values - result.values[indices])
            is_confirmed = (errors.max(axis=(1, 2)) > previous_error) & (deviations.max(axis=(1, 2)) <= previous_error)
            is_accepted = ~(error_components[2, indices] > previous_error) & ~is_confirmed
            if is_smooth:
                # A larger error from a shorter step on the same nodes implies more rounding than was measured.
                is_worse = error_components[1, indices] > previous_error
                is_noise_limited[indices] = (last_level[indices] == level) & is_worse
                is_accepted &= ~is_noise_limited[indices]
            if (is_widened := is_noise_limited[indices] | is_confirmed).any():
                result.errors[indices[is_widened]] = np.fmax(result.errors[indices], deviations)[is_widened]
            last_level[indices], accepted = level, indices[is_accepted]
            result.values[accepted], result.errors[accepted] = values[is_accepted], errors[is_accepted]
            best_error[accepted] = errors[is_accepted].max(axis=(1, 2))
            result.calls[indices] += int(costs[level]) * controller.interval_counts[indices]
            max_magnitude, max_noise = abs(values).max(axis=(1, 2)), score_noise[indices].max(axis=1)
            error_tolerance[indices] = compute_error_tolerance(max_magnitude, tolerances.rtol[indices], max_noise)
        error_tolerance = np.maximum(error_tolerance, tolerances.atol)
        if is_smooth and scheme.difference_order:
            error_components[0] *= QUADRATURE_MARGIN
        dominant_quadrature: Floats = np.where(error_components[0] > error_components[2], error_components[0], 0)
        is_unconverged: Bools = np.maximum(best_error, dominant_quadrature) > error_tolerance
        active = active[(is_unconverged & ~is_noise_limited)[active]]
        is_stalled = stall_detector.update(active, best_error[active], result.calls[active])
        result.exit_states[active[is_stalled]] |= ExitState.STALLED
        active = active[~is_stalled]
        max_level = _find_affordable_level(costs, (tolerances.budget - result.calls) / controller.interval_counts)
        error_ratios = error_components[:, active] / (error_tolerance[active] + TINY)
        is_continuing, is_over_budget = controller.select_next_rules(active, error_ratios, max_level[active])
        result.exit_states[active[is_over_budget]] |= ExitState.BUDGET
        if not len(active := active[is_continuing]):
            break
    result.errors += mesh.errors[..., None]
    result.exit_states |= mesh.exit_states
    return result


def _create_controller(
    integrand: PathIntegrand,
    paths: PathBatch,
    scheme: DifferenceScheme,
    invariants: PathInvariants,
    mesh: Mesh,
    costs: Floats,
    budget: Floats,
    calls: Ints,
) -> _RefinementController:
    """Select each path's initial rule, and add the pilot's calls to `calls`.

    A moderately steep path takes a shared rule that is as fine everywhere as its mesh is anywhere, so that
    it stays in a batch. A steeper one takes a composite rule on its own mesh.
    """
    interval_counts, uniform_nodes = mesh.count_intervals(), NODE_COUNTS[0] / mesh.min_widths
    composite_costs = 2 * interval_counts * costs[0] + min(COMPOSITE_RULE_CALLS, integrand.game.batch_size)
    is_uniform = costs[_find_level(uniform_nodes)] <= np.minimum(composite_costs, (budget - calls) / 2)
    is_uniform &= uniform_nodes <= NODE_COUNTS[-1]
    interval_counts[is_uniform] = 1
    min_level = np.where(is_uniform, _find_level(uniform_nodes), 0)
    min_step_exponent = np.where(is_uniform & (scheme.difference_order > 0), -np.log2(mesh.min_widths), 0).astype(int)

    max_level = _find_affordable_level(costs, (budget - calls) * INITIAL_BUDGET_FRACTION / interval_counts)
    level = np.full(len(paths), _find_level(INITIAL_NODES[scheme.smoothness]))
    if scheme.smoothness == Smoothness.SMOOTH and not scheme.difference_order:  # a second attempt is cheap
        level[:] = 0
    elif scheme.smoothness == Smoothness.SMOOTH and scheme.analytic_order and costs[0] > MIN_PILOTED_CALLS:
        piloted = np.flatnonzero((max_level > 0) & (interval_counts == 1))
        level[:] = 0
        level[piloted] = _predict_levels(integrand, paths.take(piloted))
        calls[piloted] += PILOT_NODES
    level = np.maximum(np.minimum(level, max_level), min_level)
    step_exponent = np.maximum(_estimate_step_exponent(scheme, invariants), min_step_exponent)
    step_exponent = np.minimum(step_exponent, _compute_max_step_exponent(scheme, level))
    return _RefinementController(scheme, level, step_exponent, np.zeros(len(paths), bool), interval_counts)


def _estimate_step_exponent(scheme: DifferenceScheme, invariants: PathInvariants) -> Ints:
    """[path]: the exponent of the step at which rounding and truncation balance."""
    scale = abs(invariants.expected_sum).max(axis=1) + invariants.expected_sum_error.max(axis=1) + TINY
    noise = np.nan_to_num(invariants.sigma.max(axis=1) / scale + MIN_BALANCED_NOISE)
    step = noise ** (1 / (STENCIL_ORDER + scheme.difference_order)) * CURVATURE_SCALE
    if scheme.smoothness == Smoothness.KINKED:
        step = step * KINKED_STEP_FRACTION
    max_exponent = MAX_INITIAL_STEP_EXPONENT if scheme.difference_order else 0
    exponent: Floats = np.log2(scheme.compute_step(0) / (step + LOG_EPSILON)).round().clip(0, max_exponent)
    return exponent.astype(int)


def _compute_max_step_exponent(scheme: DifferenceScheme, level: Ints) -> Ints:
    """[path]: the exponent of the shortest step that the level's nodes resolve."""
    if not scheme.has_spikes:
        return np.full(len(level), MAX_STEP_EXPONENT)
    max_exponent = np.log2(np.take(NODE_COUNTS, level) * scheme.compute_step(0) / NODES_PER_STEP) + LOG_EPSILON
    step_exponent: Ints = np.maximum(max_exponent, 0).astype(int)
    return step_exponent


def _predict_levels(integrand: PathIntegrand, paths: PathBatch) -> Ints:
    """[path]: the level likely to suffice, from the decay of the gradient's Legendre coefficients."""
    t, spectrum = quadrature.compute_gauss_rule(1, PILOT_NODES)
    levels = np.zeros(len(paths), int)
    for block in split_range(len(paths), integrand.block_size // PILOT_NODES):
        gradients = integrand.sample(paths.take(block), t.reshape(1, -1, 1))
        gradients = gradients.reshape(len(gradients), PILOT_NODES, -1)
        tails = np.cumsum(((spectrum[0] @ gradients) ** 2).sum(axis=-1)[:, ::-1], axis=1)[:, ::-1]
        levels[block] = (tails[:, PILOT_DEGREES] > PILOT_TAIL**2 * tails[:, :1]).sum(axis=1)
    return levels


def _find_affordable_level(costs: Floats, budget: Floats) -> Ints:
    """[path]: the highest level within the budget, or −1."""
    return np.searchsorted(costs, budget, side="right") - 1


def _find_level(nodes: Floats | float) -> Ints:
    level: Ints = np.minimum(np.searchsorted(NODE_COUNTS, nodes), len(NODE_COUNTS) - 1)
    return level


class _StallDetector:
    """Each path's error and calls when its error last changed by more than STALL_ERROR_RATIO."""

    def __init__(self, path_count: int) -> None:
        self.errors, self.calls = np.full(path_count, np.inf), np.zeros(path_count)

    def update(self, indices: Ints, errors: Floats, calls: Ints) -> Bools:
        """Return which of `indices` have stalled. A rising error counts as progress: a new transition was sampled."""
        ratios = errors / self.errors[indices]
        has_changed = (ratios < STALL_ERROR_RATIO) | (ratios > 1 / STALL_ERROR_RATIO)
        changed = indices[has_changed]
        self.errors[changed], self.calls[changed] = errors[has_changed], calls[has_changed]
        return calls > STALL_CALL_RATIO * self.calls[indices]


@dataclass
class _RefinementController:
    """The state that determines each path's next rule. Arrays are [path]."""

    scheme: DifferenceScheme
    level: Ints
    step_exponent: Ints
    has_narrowed: Bools
    """A step that was too long isn't tried again."""
    interval_counts: Ints
    """Above 1 for a composite rule, whose level and step apply to each interval of the path's mesh."""

    def iter_rules(self, indices: Ints, mesh: Mesh) -> Iterator[tuple[Ints, int, QuadratureRule]]:
        """Group the paths at `indices` by their next rule. Yield each group's indices, level and rule."""
        shared = indices[self.interval_counts[indices] == 1]
        rule_keys = self.level[shared] * (MAX_STEP_EXPONENT + 1) + self.step_exponent[shared]
        for rule_key in np.unique(rule_keys).tolist():
            level, step_exponent = divmod(rule_key, MAX_STEP_EXPONENT + 1)
            yield shared[rule_keys == rule_key], level, quadrature.build_rule(self.scheme, level, step_exponent)
        for index in indices[self.interval_counts[indices] > 1].tolist():
            level, step_exponent = int(self.level[index]), int(self.step_exponent[index])
            rule = quadrature.build_composite_rule(self.scheme, level, step_exponent, mesh.get_edges(index))
            yield np.array([index]), level, rule

    def select_next_rules(self, indices: Ints, error_ratios: Floats, max_level: Ints) -> tuple[Bools, Bools]:
        """Reduce the dominant components of `error_ratios` [3, path], which are relative to the error tolerance.

        Returns which paths continue, and which stop because their next level is above `max_level`.
        """
        error_ratios = error_ratios / np.maximum(error_ratios.max(axis=0) / MAX_ERROR_RATIO, 1)
        node_error, truncation, rounding = error_ratios
        threshold = np.maximum(error_ratios.max(axis=0), 1) * LARGE_COMPONENT_FRACTION
        has_large_node_error, has_large_truncation, has_large_rounding = error_ratios >= threshold
        level, step_exponent = self.level[indices], self.step_exponent[indices]

        if self.scheme.smoothness == Smoothness.SMOOTH:
            # Truncation also causes a completeness gap, which counts as quadrature error, so its margin is removed.
            is_comparable = truncation >= node_error / QUADRATURE_MARGIN / STEP_PRIORITY
            is_narrowing = np.where(has_large_node_error, is_comparable, has_large_truncation)
            truncation_order = STENCIL_ORDER
            growth = np.where(node_error > FAST_GROWTH_ERROR_RATIO, FAST_GROWTH, SLOW_GROWTH)
        else:  # the quadrature error falls in proportion to the nodes
            is_narrowing = has_large_truncation & (truncation > node_error / 2)
            truncation_order = ROUGH_STENCIL_ORDER
            growth = np.clip(SLOW_GROWTH * node_error, MIN_ROUGH_GROWTH, MAX_GROWTH)
        is_narrowing &= truncation > rounding
        is_widening = has_large_rounding & (rounding > WIDENING_RATIO * truncation)
        is_widening &= ~self.has_narrowed[indices] & (step_exponent > 0)
        increase = np.ceil(np.log2(2 * truncation + 1) / truncation_order).clip(1, MAX_STEP_EXPONENT_INCREASE)
        step_exponent = np.minimum(step_exponent + is_narrowing * increase.astype(int) - is_widening, MAX_STEP_EXPONENT)

        growth = np.where(has_large_node_error & (node_error > rounding * NOISY_TAIL_FRACTION), growth, 1)
        if self.scheme.difference_order:  # rounding error falls with the square root of the node count
            is_averaging = has_large_rounding & (rounding < MAX_AVERAGED_ERROR_RATIO) & ~is_widening & ~is_narrowing
            growth = np.maximum(growth, np.where(is_averaging, np.clip(2 * rounding**2, 2, MAX_GROWTH), 1))
        nodes = np.take(NODE_COUNTS, level) * growth
        if self.scheme.has_spikes:
            nodes = np.maximum(nodes, NODES_PER_STEP / self.scheme.compute_step(0) * 2.0**step_exponent)
        max_nodes = np.maximum(MAX_PATH_NODES / self.interval_counts[indices], np.take(NODE_COUNTS, level))
        requested_level = _find_level(np.minimum(nodes, max_nodes))
        is_requested = (requested_level > level) | (step_exponent != self.step_exponent[indices])
        level = np.minimum(requested_level, max_level)
        step_exponent = np.minimum(step_exponent, _compute_max_step_exponent(self.scheme, level))

        has_new_step = step_exponent != self.step_exponent[indices]
        is_continuing: Bools = (level > self.level[indices]) | ((level == self.level[indices]) & has_new_step)
        self.level[indices], self.step_exponent[indices] = level, step_exponent
        self.has_narrowed[indices] |= is_narrowing
        return is_continuing, ~is_continuing & is_requested & (requested_level > max_level)

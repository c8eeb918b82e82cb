"""Integrated Gradients across kinks, by the adaptive trapezoid rule with interval bisection.

Gauss nodes have no advantage on a discontinuous gradient. Here every sample is reused, and samples concentrate where
the gradient changes most, which for an image is just after the black baseline.
"""

from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints, split_range
from synergy_cli.core.parallel import parallel_map
from synergy_cli.engines.path import gradient_integrals
from synergy_cli.engines.path.adaptive_gauss import IntegrationResult, Tolerances, compute_error_tolerance
from synergy_cli.engines.path.exit_states import ExitState
from synergy_cli.engines.path.fixed_quadrature import COMPLETENESS_SIGMAS, MIN_ERROR_ULPS, NOISE_SIGMAS
from synergy_cli.engines.path.integrand import ArrayRecord, PathBatch, PathIntegrand
from synergy_cli.engines.path.kink_bisection import KINK_RESOLUTION, separate_kinks
from synergy_cli.engines.path.mesh import Mesh, build_mesh
from synergy_cli.engines.path.quadrature import GRADING_EXPONENT

INITIAL_INTERVALS, LOOSE_RTOL = 16, 0.01
"""A looser tolerance, the default for an expensive model, may be met from half as many intervals."""
MIN_ROUNDING_RATIO = 3
"""An error below this multiple of the gradients' rounding error isn't reduced by bisection."""
MIN_RELATIVE_PRIORITY = 0.99
"""Relative to the path's mean. Below 1, so that intervals of equal priority are all bisected."""
MAX_BLOCK_GRADIENTS, MAX_PATH_GRADIENTS = 2**14, 2**27
"""Gradient elements in memory: for one interval of each path of a block, and for all intervals of one path."""
MAX_BLOCK_PATHS, MAX_BLOCK_MASK_ELEMENTS = 256, 2**17
MESH_SUBDIVISIONS = 4
"""Intervals for each one of the mesh, so that it has as many samples as the coarsest Gauss rule."""


def integrate_gradients(integrand: PathIntegrand, paths: PathBatch, tolerances: Tolerances) -> IntegrationResult:
    result = IntegrationResult.for_paths(integrand, paths, 1)

    def integrate_block(block: slice) -> None:
        result.put(block, _integrate_block(integrand, paths.take(block), tolerances.take(block)))

    block_size = min(MAX_BLOCK_GRADIENTS // result.values[:1].size, MAX_BLOCK_PATHS)
    block_size = min(block_size, MAX_BLOCK_MASK_ELEMENTS // max(integrand.mask_size, 1))
    parallel_map(integrate_block, split_range(len(paths), block_size))
    return result


@dataclass(frozen=True)
class _Intervals(ArrayRecord):
    """Sorted by path and then by t."""

    path_indices: Ints
    start: Floats
    width: Floats
    samples: Floats
    """[interval, 3, target, player]: at the start, middle and end."""


def _integrate_block(integrand: PathIntegrand, paths: PathBatch, tolerances: Tolerances) -> IntegrationResult:
    start, end = integrand.compute_endpoint_values(paths)
    sigma = integrand.compute_endpoint_noise(start, end)
    point_calls = gradient_integrals.count_calls(integrand, paths.player_count)
    sums = _TrapezoidSums(*np.zeros((3, len(paths), integrand.game.target_count, paths.player_count)))
    max_initial_counts = np.where(tolerances.rtol < LOOSE_RTOL, INITIAL_INTERVALS, INITIAL_INTERVALS / 2)
    affordable_counts = _count_affordable_intervals(tolerances.budget - 2, point_calls)
    counts = np.clip(affordable_counts // 4, 3, max_initial_counts).astype(int)
    remaining_budget = tolerances.budget - 2 - (2 * counts + 1) * point_calls
    mesh = build_mesh(integrand, paths, remaining_budget, 2 * MESH_SUBDIVISIONS * point_calls)
    edges, calls = _choose_edges(integrand, paths, counts, mesh, remaining_budget - mesh.calls)
    calls += 2 + mesh.calls
    counts = np.array([len(row) - 1 for row in edges])
    affordable_counts = _count_affordable_intervals(tolerances.budget - calls, point_calls)
    max_counts = np.minimum(affordable_counts, MAX_PATH_GRADIENTS // 3 // sums.values[0].size)

    path_indices = np.arange(len(paths)).repeat(2 * counts + 1)
    sample_indices = np.arange(len(path_indices)) - np.searchsorted(path_indices, path_indices)
    first_edges, all_edges = (np.cumsum(counts + 1) - counts - 1)[path_indices], np.concatenate(edges)
    t = (all_edges[first_edges + sample_indices // 2] + all_edges[first_edges + (sample_indices + 1) // 2]) / 2
    samples, rounding = _sample_gradients(integrand, paths.take(path_indices), t)
    rounding = np.maximum.reduceat(rounding, np.flatnonzero(sample_indices == 0)) / 2  # it averages out
    middles = np.flatnonzero(sample_indices % 2)
    triples = np.column_stack([middles - 1, middles, middles + 1])
    intervals = _Intervals(path_indices[middles], t[middles - 1], t[middles + 1] - t[middles - 1], samples[triples])
    roughness, rounding_floor = sums.add(intervals, 1), MIN_ROUNDING_RATIO * rounding.max(axis=(1, 2))

    while True:
        values, errors = sums.values, sums.estimate_errors() + rounding
        max_magnitude = abs(values).max(axis=(1, 2))
        errors += MIN_ERROR_ULPS * integrand.game.noise.relative * max_magnitude[:, None, None]
        # A completeness gap above the errors comes from an undetected transition between two samples.
        completeness_gap = abs(end - start - values.sum(axis=-1)) - errors.sum(axis=-1)
        completeness_gap = np.maximum(completeness_gap - COMPLETENESS_SIGMAS * sigma, 0)
        errors += completeness_gap[..., None]
        error_tolerance = compute_error_tolerance(max_magnitude, tolerances.rtol, sigma.max(axis=1))
        error_tolerance = np.maximum(error_tolerance, tolerances.atol)
        is_unconverged = errors.max(axis=(1, 2)) > np.maximum(error_tolerance, rounding_floor)
        has_gap = completeness_gap.max(axis=1) > error_tolerance / 2
        priority = np.where(has_gap[intervals.path_indices], intervals.width, roughness)
        priority *= intervals.width > KINK_RESOLUTION
        is_selected = _select_intervals(intervals.path_indices, priority, (max_counts - counts) * is_unconverged)
        if not is_selected.any():
            exit_states = np.where(counts >= affordable_counts, ExitState.BUDGET, ExitState.STALLED) * is_unconverged
            calls += (2 * counts + 1) * point_calls
            return IntegrationResult(values, errors + mesh.errors[..., None], calls, exit_states | mesh.exit_states)
        parents = intervals.take(is_selected)
        children = _bisect_intervals(integrand, paths, parents)
        sums.add(parents, -1)
        counts += np.bincount(parents.path_indices, minlength=len(paths))
        indices = np.arange(len(is_selected)).repeat(is_unconverged[intervals.path_indices] + is_selected.astype(int))
        intervals, roughness, is_new = intervals.take(indices), roughness[indices], is_selected[indices]
        intervals.start[is_new], intervals.width[is_new] = children.start, children.width
        intervals.samples[is_new], roughness[is_new] = children.samples, sums.add(children, 1)


def _sample_gradients(integrand: PathIntegrand, paths: PathBatch, t: Floats) -> tuple[Floats, Floats]:
    return gradient_integrals.compute_gradients(integrand, paths, t.clip(KINK_RESOLUTION, 1 - KINK_RESOLUTION))


def _count_affordable_intervals(budget: Floats, point_calls: int) -> Floats:
    """[path]: the number of intervals whose ends and midpoints fit in `budget`."""
    return (budget // point_calls - 1) // 2


def _choose_edges(
    integrand: PathIntegrand, paths: PathBatch, counts: Ints, mesh: Mesh, remaining_budget: Floats
) -> tuple[list[Floats], Ints]:
    """Return each path's initial edges: `counts` graded intervals, split around steep transitions and between kinks.

    Also returns the calls [path] that the search took.
    """
    graded = {count: np.linspace(0, 1, count + 1) ** GRADING_EXPONENT for count in set(counts.tolist())}
    edges: list[Floats] = [graded[count] for count in counts.tolist()]
    calls = np.zeros(len(paths), np.int64)
    for index in np.unique(mesh.path_indices).tolist():
        coarse = mesh.get_edges(index)
        positions = np.arange((len(coarse) - 1) * MESH_SUBDIVISIONS) / MESH_SUBDIVISIONS
        edges[index] = np.union1d(edges[index], np.interp(positions, np.arange(len(coarse)), coarse))
    # Each call may add an interval. Half of the budget is left for refinement.
    interval_calls = 2 * gradient_integrals.count_calls(integrand, paths.player_count)
    edge_counts = np.array([len(row) for row in edges])
    max_calls = (remaining_budget - (edge_counts - 1 - counts) * interval_calls) / (1 + interval_calls) / 2
    if integrand.activation_pattern and len(indices := np.flatnonzero(max_calls > edge_counts)):
        path_indices, t, calls[indices] = separate_kinks(
            integrand, paths.take(indices), [edges[index] for index in indices], max_calls[indices]
        )
        for position, index in enumerate(indices.tolist()):
            edges[index] = np.sort(np.concatenate([edges[index], t[path_indices == position]]))
    return edges, calls


@dataclass(frozen=True)
class _TrapezoidSums:
    """Sums over each path's intervals. All fields are [path, target, player]."""

    values: Floats
    second_differences: Floats
    squares: Floats

    def add(self, intervals: _Intervals, sign: int) -> Floats:
        """Add `intervals` times `sign`. Returns each one's contribution to the squared errors, [interval]."""
        (first, middle, last), width = intervals.samples.swapaxes(0, 1), intervals.width[:, None, None]
        second_differences = (first + last - 2 * middle) * width.astype(middle.dtype)
        areas = middle * width + second_differences / 4
        starts = np.flatnonzero(np.diff(intervals.path_indices, prepend=-1))
        squares = second_differences**2
        totals = self.values, self.second_differences, self.squares
        for total, terms in zip(totals, (areas, second_differences, squares), strict=True):
            total[intervals.path_indices[starts]] += sign * np.add.reduceat(terms, starts, dtype=float)
        roughness: Floats = squares.sum(axis=(1, 2), dtype=float)
        return roughness

    def estimate_errors(self) -> Floats:
        """A jump J at a uniform position in an interval of width w has RMS error Jw/√48. Curvature adds a bias."""
        errors: Floats = np.hypot(NOISE_SIGMAS * np.sqrt(abs(self.squares) / 48), self.second_differences / 8)
        return errors


def _select_intervals(path_indices: Ints, priority: Floats, capacity: Floats) -> Bools:
    """[interval]: whether its `priority` is above its path's mean, for at most `capacity` [path] intervals."""
    order = np.lexsort((-priority, path_indices))
    rank = np.empty(len(path_indices), int)
    rank[order] = np.arange(len(path_indices)) - np.searchsorted(path_indices, path_indices)
    mean = np.bincount(path_indices, priority)[path_indices] / np.bincount(path_indices)[path_indices]
    is_selected: Bools = (priority > MIN_RELATIVE_PRIORITY * mean) & (rank < capacity[path_indices])
    return is_selected


def _bisect_intervals(integrand: PathIntegrand, paths: PathBatch, parents: _Intervals) -> _Intervals:
    path_indices, width = parents.path_indices.repeat(2), parents.width.repeat(2) / 2
    start = parents.start.repeat(2) + width * (np.arange(len(path_indices)) % 2)
    samples = parents.samples[:, [0, 0, 1, 1, 1, 2]].reshape(len(path_indices), *parents.samples.shape[1:])
    samples[:, 1] = _sample_gradients(integrand, paths.take(path_indices), start + width / 2)[0]
    return _Intervals(path_indices, start, width, samples)

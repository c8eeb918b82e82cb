"""Integrated Hessian of any order by one quadrature rule, with quadrature, truncation and rounding errors."""

from dataclasses import dataclass
from functools import lru_cache
from itertools import product

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Bools, Floats, split_range
from synergy_cli.core.derivatives import Smoothness
from synergy_cli.core.parallel import parallel_map
from synergy_cli.engines.path.integrand import ArrayRecord, PathBatch, PathIntegrand
from synergy_cli.engines.path.mesh import Mesh
from synergy_cli.engines.path.quadrature import (
    COARSE_GAP,
    FINE_GAP,
    MIDDLE,
    NODE_COUNTS,
    TAIL,
    VALUE,
    DifferenceScheme,
    QuadratureRule,
)

NOISE_LINES, NOISE_POINTS = 4, 6
MIN_RELATIVE_NOISE = 1e-14
"""The stencils' own weights are no more precise."""
NOISE_SIGMAS = 3.0
"""More than usual, as the deviation comes from few samples, and varies along the path."""
MIN_ERROR_ULPS = 4
"""The minimum error of a value, in units in the last place of the largest value."""
COMPLETENESS_SIGMAS = 4
"""A completeness gap below this multiple of the endpoints' rounding noise is rounding."""
MIN_GAP_DENOMINATOR, MIN_GAP_WEIGHT = 1e-3, 1e-3
"""The first keeps the sum of a geometric series finite. The second, times the rounding error, is the weight in a
completeness gap of a set that has no other error."""

# Calibrated against autograd on networks, so that the errors cover 96 to 100% of true values.
FIRST_ORDER_TAIL, SMOOTH_TAIL, ROUGH_TAIL = 1.6, 0.3, 2.5
SMOOTH_GAP, ROUGH_GAP = 6.0, 8.0


@dataclass(frozen=True)
class PathInvariants(ArrayRecord):
    """The properties of some paths that don't depend on the rule. Floats are [path, target]."""

    sigma: Floats
    """The rounding noise of the samples."""
    expected_sum: Floats
    """The sum of the values, by completeness."""
    expected_sum_error: Floats
    is_steep: Bools
    """[path]"""


def count_calls(scheme: DifferenceScheme, m: int, level: int) -> int:
    """Count the model calls of one rule on one path of m players."""
    return NODE_COUNTS[level] * scheme.stencil_size * max(subsets.count_subsets(m, scheme.difference_order), 1)


def measure_noise(integrand: PathIntegrand, paths: PathBatch, mesh: Mesh) -> Floats:
    """[path, target]: the rounding noise of `PathIntegrand.sample`, from third differences along very short lines.

    Measuring on the path itself counts the rounding of the points, which is large where a feature's change is
    small relative to its value. On a subdivided path the lines lie in the narrowest intervals, where it peaks.
    """
    offsets = (np.arange(NOISE_LINES) + 0.41) / NOISE_LINES
    centers, widths = np.tile(offsets, (len(paths), 1)), np.ones((len(paths), NOISE_LINES))
    for index in np.unique(mesh.path_indices).tolist():
        edges = mesh.get_edges(index)
        narrowest = np.resize(np.argsort(np.diff(edges), kind="stable"), NOISE_LINES)
        widths[index] = np.diff(edges)[narrowest]
        centers[index] = edges[narrowest] + offsets * widths[index]
    spacings = np.maximum(0.3 * np.sqrt(integrand.eps) * widths, 1.3 * integrand.eps * centers)
    t = centers[..., None] + np.arange(NOISE_POINTS) * spacings[..., None]

    def measure_block(block: slice) -> Floats:
        samples = integrand.sample(paths.take(block), t[block].reshape(-1, t[0].size, 1)).astype(np.float64)
        samples = samples.reshape(*t[block].shape, *samples.shape[2:])
        variances = np.sort((np.diff(samples, 3, axis=2) ** 2).mean(axis=(2, 4)) / 20, axis=1)
        if integrand.smoothness != Smoothness.SMOOTH:  # the roughest lines may cross a kink
            variances = 2 * variances[:, : NOISE_LINES // 2]
        floor = max(integrand.eps / 4, MIN_RELATIVE_NOISE) * np.sqrt((samples**2).mean(axis=(1, 2, 4)))
        sigma: Floats = np.maximum(np.sqrt(variances.mean(axis=1)), floor)
        return sigma

    return np.concatenate(parallel_map(measure_block, split_range(len(paths), integrand.block_size // t[0].size)))


def apply_rule(
    integrand: PathIntegrand,
    paths: PathBatch,
    scheme: DifferenceScheme,
    rule: QuadratureRule,
    invariants: PathInvariants,
) -> list[Floats]:
    """Return the values, then their errors from too few nodes, too long a step, and rounding: [path, target, set]."""
    values, fine, coarse, middle, tail = _evaluate_functionals(integrand, paths, scheme, rule)
    set_noise = invariants.sigma[..., None] * _compute_noise_amplification(scheme, paths.player_count)
    gains = rule.noise_gains

    def subtract_noise(square: Floats, gain: Floats) -> Floats:
        magnitude: Floats = np.sqrt(np.maximum(square - 4 * set_noise**2 * np.mean(gain**2), 0))
        return magnitude

    quadrature = subtract_noise(tail, gains[TAIL])
    if scheme.smoothness == Smoothness.SMOOTH:
        # The rule's error is a coefficient of twice the degree, and these fall geometrically.
        decay = _compute_norm_ratio(np.sqrt(tail), np.sqrt(middle))
        factor = FIRST_ORDER_TAIL * decay**1.5 if scheme.order == 1 else SMOOTH_TAIL * decay**2
        quadrature = factor * np.maximum(quadrature, decay * np.sqrt(middle) / 2)
    else:
        quadrature *= ROUGH_TAIL

    truncation = np.zeros_like(values)
    if scheme.difference_order:
        fine, coarse = subtract_noise(fine**2, gains[FINE_GAP]), subtract_noise(coarse**2, gains[COARSE_GAP])
        # A wider stencil reduces the error by a constant factor on a smooth path, and hardly at all across kinks.
        gain = _compute_norm_ratio(fine, coarse)
        factor = np.minimum(SMOOTH_GAP * gain / np.maximum(1 - 2 * gain, MIN_GAP_DENOMINATOR), ROUGH_GAP)
        truncation = np.maximum(fine, gain * coarse) * (ROUGH_GAP if scheme.smoothness == Smoothness.KINKED else factor)

    max_magnitude = abs(values[..., :-1]).max(axis=-1, keepdims=True)
    rounding = NOISE_SIGMAS * gains[VALUE] * set_noise + MIN_ERROR_ULPS * integrand.game.noise.relative * max_magnitude

    if scheme.order == 1 and invariants.is_steep.any():
        # A steep unit amplifies the rounding of its input. That noise doesn't decay with the degree.
        unmeasured = np.where(invariants.is_steep[:, None, None], NOISE_SIGMAS * np.sqrt(tail), 0)
        quadrature = np.maximum(quadrature, unmeasured - rounding)

    # Completeness gives the true error of the sum. Any part above the estimate is distributed proportionally.
    gap = abs(invariants.expected_sum - values[..., -1]) - rounding[..., -1] - invariants.expected_sum_error
    errors = quadrature + truncation + MIN_GAP_WEIGHT * rounding
    sum_error = np.maximum(errors[..., -1], np.linalg.norm(errors[..., :-1], axis=-1))[..., None]
    gap = np.maximum(2 * gap[..., None] - sum_error, 0)
    set_gaps = gap * np.divide(errors, sum_error, np.ones_like(errors), where=sum_error > 0)
    truncation_fraction = np.divide(truncation, errors, np.zeros_like(errors), where=errors > 0)
    quadrature += set_gaps * (1 - truncation_fraction)
    truncation += set_gaps * truncation_fraction
    return [part[..., :-1] for part in (values, quadrature, truncation, rounding)]


def _compute_norm_ratio(small: Floats, large: Floats) -> Floats:
    """[path, target, 1]: the ratio of their norms over all sets, at most 1."""
    small_norm, large_norm = (np.linalg.norm(part[..., :-1], axis=-1, keepdims=True) for part in (small, large))
    ratio: Floats = np.divide(small_norm, large_norm, np.ones_like(small_norm), where=large_norm > small_norm)
    return ratio


@lru_cache(maxsize=16)
def _compute_noise_amplification(scheme: DifferenceScheme, m: int) -> Floats:
    """[set, then their sum]: the square root of the number of stencils that contribute to each."""
    sizes = subsets.list_sizes(m, min(scheme.order, m))
    counts = sizes * 2.0 ** (sizes - 1) if scheme.analytic_order else 2.0**sizes - 1
    # In the sum, each direction counts once for each set that contains it.
    roots: Floats = np.sqrt(np.append(counts, counts.sum() * m ** max(scheme.difference_order - 1, 0)))
    return roots


def _evaluate_functionals(
    integrand: PathIntegrand, paths: PathBatch, scheme: DifferenceScheme, rule: QuadratureRule
) -> Floats:
    """[5, path, target, set, then their sum]: three functionals, and the mean squares of two bands."""
    panels, nodes, stencil_size = rule.stencil_points.shape
    directions = _list_directions(paths.player_count, scheme.difference_order)
    per_panel = nodes * stencil_size * len(directions)
    panel_blocks = split_range(panels, integrand.block_size // per_panel)
    path_blocks = split_range(len(paths), integrand.block_size // (per_panel * panels))

    def evaluate_block(block: tuple[slice, slice]) -> Floats:
        block_paths, panel_block = paths.take(block[0]), block[1]
        t, stencil_points = rule.t[panel_block, None, :, None, None], rule.stencil_points[panel_block, None, :, :, None]
        centers = None
        if integrand.has_fixed_activations:
            centers = integrand.compute_activation_masks(block_paths, t.reshape(1, -1))
            centers = centers.reshape(len(block_paths), *t.shape[:-1], -1)

        def evaluate_directions(direction_block: slice) -> Floats:
            u = np.where(directions[direction_block, None, None], stencil_points, t)
            masks = None
            if centers is not None:
                masks = np.broadcast_to(centers, (len(block_paths), *u.shape[:-1], centers.shape[-1]))
            samples = integrand.sample(block_paths, u.reshape(1, -1, u.shape[-1]), masks)
            samples = samples.reshape(len(block_paths), *u.shape[:-1], *samples.shape[2:])
            weights = rule.functionals[panel_block, None]
            if scheme.difference_order == 0:
                weights = weights * t.reshape(-1, 1, 1, nodes)
            elif scheme.analytic_order:
                samples = samples * u[..., None, :]
            summed: Floats = weights @ samples.reshape(*samples.shape[:3], nodes * stencil_size, -1)
            return summed

        direction_blocks = split_range(len(directions), integrand.block_size // (nodes * stencil_size))
        summed: Floats = np.concatenate(parallel_map(evaluate_directions, direction_blocks), axis=2)
        summed = np.moveaxis(summed.reshape(*summed.shape[:4], integrand.game.target_count, -1), 2, -1)
        by_set = _assemble_sets(summed, scheme, paths.player_count)  # [path, panel, functional, target, set]
        by_set = np.concatenate([by_set, by_set.sum(axis=-1, keepdims=True)], axis=-1)
        bands = [np.einsum("pqfts,pqfts->pts", band, band) / 3 for band in (by_set[:, :, MIDDLE], by_set[:, :, TAIL])]
        return np.stack([*by_set[:, :, : MIDDLE.start].sum(axis=1).swapaxes(0, 1), *bands])

    block_results = parallel_map(evaluate_block, list(product(path_blocks, panel_blocks)))
    by_paths = [sum(block_results[part]) for part in split_range(len(block_results), len(panel_blocks))]
    return np.concatenate(by_paths, axis=1)


@lru_cache(maxsize=16)
def _list_directions(m: int, difference_order: int) -> Bools:
    """[direction, player]: the sets W that a stencil moves together. With no difference to take, the path itself."""
    if difference_order == 0:
        return np.ones((1, 1), bool)
    sizes = range(1, min(difference_order, m) + 1)
    return np.concatenate([subsets.to_masks(subsets.list_subsets(m, size), m) for size in sizes])


def _assemble_sets(by_direction: Floats, scheme: DifferenceScheme, m: int) -> Floats:
    """Apply the Möbius transform: [..., component, direction] → [..., set]."""
    r = scheme.difference_order
    if r == 0:
        return by_direction[..., 0]
    # by_support[i, A] sums the sequences of r derivatives of component i that use just the features A.
    by_support = subsets.sum_over_subsets(by_direction, m, r, sign=-1)
    if scheme.analytic_order == 0:
        return by_support[..., 0, :]
    by_set = np.zeros((*by_support.shape[:-2], subsets.count_subsets(m, scheme.order)))
    for size in range(1, min(scheme.order, m) + 1):
        members, size_slice = subsets.list_subsets(m, size), subsets.get_size_slice(m, size)
        for position, first in enumerate(members.T):
            if size > 1:
                others = subsets.rank_subsets(np.delete(members, position, axis=1), m)
                by_set[..., size_slice] += by_support[..., first, others]
            if size <= r:
                by_set[..., size_slice] += by_support[..., first, np.arange(size_slice.start, size_slice.stop)]
    return by_set

"""The gradient at single points of the diagonal, from the gradient graph or by one central difference."""

import numpy as np

from synergy_cli.core.arrays import Floats, split_range
from synergy_cli.core.parallel import parallel_map
from synergy_cli.engines.path.fixed_quadrature import MIN_ERROR_ULPS
from synergy_cli.engines.path.integrand import MAX_BLOCK_ELEMENTS, PathBatch, PathIntegrand

UNMASKED_STEP = 1e-7
"""For float64 scores. It rarely crosses a kink."""


def has_pointwise_gradients(integrand: PathIntegrand) -> bool:
    """Whether the gradients are accurate next to a kink."""
    return bool(integrand.analytic_order or integrand.activation_pattern or integrand.is_float64)


def count_calls(integrand: PathIntegrand, m: int) -> int:
    """Count the model calls for the gradient at one point."""
    return 1 if integrand.analytic_order else 2 * m + bool(integrand.activation_pattern)


def compute_gradients(
    integrand: PathIntegrand, paths: PathBatch, t: Floats, masks: Floats | None = None
) -> tuple[Floats, Floats]:
    """Return the gradient [path, target, player] at `t` [path], and its rounding error [path, target, 1].

    `masks` [path, element] fixes the activation pattern.
    """
    m, target_count = paths.player_count, integrand.game.target_count
    mask_size = 0 if masks is None and integrand.analytic_order else integrand.mask_size
    block_size = min(integrand.block_size, MAX_BLOCK_ELEMENTS // (mask_size + 1)) // count_calls(integrand, m)
    differentiate = _compute_analytic_gradients if integrand.analytic_order else _compute_central_differences

    def compute_block(block: slice) -> tuple[Floats, Floats]:
        return differentiate(integrand, paths.take(block), t[block], None if masks is None else masks[block, None])

    empty = np.zeros((0, target_count, m), np.float32), np.zeros((0, target_count, 1))
    gradients, rounding = zip(empty, *parallel_map(compute_block, split_range(len(paths), block_size)), strict=True)
    return np.concatenate(gradients), np.concatenate(rounding)


def _compute_analytic_gradients(
    integrand: PathIntegrand, paths: PathBatch, t: Floats, masks: Floats | None
) -> tuple[Floats, Floats]:
    gradients = integrand.sample(paths, t[:, None, None], masks)[:, 0]
    return gradients, MIN_ERROR_ULPS * integrand.eps * abs(gradients).max(axis=-1, keepdims=True).astype(float)


def _compute_central_differences(
    integrand: PathIntegrand, paths: PathBatch, t: Floats, masks: Floats | None
) -> tuple[Floats, Floats]:
    step, m = UNMASKED_STEP, paths.player_count
    if integrand.activation_pattern:  # with fixed activation masks, the step crosses no kink
        step = 0.5 if integrand.activation_pattern.is_linear else integrand.eps ** (1 / 3)
        masks = integrand.compute_activation_masks(paths, t[:, None]) if masks is None else masks
        masks = masks.repeat(2 * m, axis=1)
    stencil_points = t.clip(step, 1 - step)[:, None, None, None] + step * np.array([-1, 1])[:, None, None]
    u = np.where(np.eye(m, dtype=bool), stencil_points, t[:, None, None, None]).reshape(len(t), 2 * m, m)
    scores = integrand.sample(paths, u, masks).reshape(len(t), 2, m, -1).swapaxes(2, 3)
    rounding = MIN_ERROR_ULPS * integrand.eps * abs(scores).max(axis=(1, 3))[..., None] / step
    return (scores[:, 1] - scores[:, 0]) / (2 * step), rounding

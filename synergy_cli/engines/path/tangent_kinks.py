"""Detects the paths that run along a kink on an interval, as the diagonal does in relu(u₁ − u₂).

Smoothing such a kink gives interactions that grow without limit.
"""

import numpy as np

from synergy_cli.core.arrays import Bools, Floats
from synergy_cli.engines.path.integrand import PathBatch, PathIntegrand

NODES = (np.arange(32) + 0.43) / 32
MIN_RUN_LENGTH = 3
"""A kink that is merely crossed shows at one node, or by chance at two."""
OFFSETS = np.array([0, 1, -1, 2, -2, 4, -4])
CALLS_PER_PATH = len(NODES) * len(OFFSETS)
GRADIENT_OFFSET = 2e-6
"""About 16 float32 roundings of u, so that the two sides stay distinct."""
MIN_RELATIVE_JUMP, NOISE_FLOOR_SIGMAS = 1e-3, 20
"""A smaller jump in the gradient is curvature, and a smaller second difference is rounding."""
GOLDEN_ANGLE = 2.399963
"""The cosines of its multiples form a direction that is unlikely to be parallel to a kink."""
MIN_STEP_EPS = 1e-12
"""The step is about √eps. This floor keeps it above 1e-6 in float64."""


def find_tangent_paths(integrand: PathIntegrand, paths: PathBatch) -> Bools:
    """[path]: whether MIN_RUN_LENGTH consecutive nodes lie on a kink."""
    detect = _detect_by_gradient if integrand.activation_pattern and integrand.analytic_order else _detect_by_scores
    is_flagged = detect(integrand, paths, np.cos(GOLDEN_ANGLE * np.arange(paths.player_count)))
    runs = np.lib.stride_tricks.sliding_window_view(is_flagged, MIN_RUN_LENGTH, axis=1)
    is_tangent: Bools = np.logical_or.reduce(runs.all(axis=-1), axis=1)
    return is_tangent


def _detect_by_gradient(integrand: PathIntegrand, paths: PathBatch, direction: Floats) -> Bools:
    """[path, node]: whether the gradient differs on the two sides of the path."""
    u = NODES[:, None, None] + np.array([[1], [-1]]) * GRADIENT_OFFSET * direction
    gradients = integrand.sample(paths, u.reshape(1, -1, paths.player_count)).reshape(len(paths), len(NODES), 2, -1)
    jumps = abs(gradients[:, :, 0] - gradients[:, :, 1]).max(axis=-1)
    is_flagged: Bools = jumps > MIN_RELATIVE_JUMP * abs(gradients).max(axis=(1, 2, 3))[:, None]
    return is_flagged


def _detect_by_scores(integrand: PathIntegrand, paths: PathBatch, direction: Floats) -> Bools:
    """[path, node]: whether a second difference across the path grows as its step, and not as the square."""
    noise = integrand.game.noise
    sample = integrand.compute_scores if integrand.analytic_order else integrand.sample
    eps = noise.relative if integrand.analytic_order else integrand.eps
    step = min(1.5 * np.sqrt(max(eps, MIN_STEP_EPS)), NODES[0] / 4)
    u = NODES[:, None, None] + step * OFFSETS[:, None] * direction
    scores = sample(paths, u.reshape(1, -1, paths.player_count)).reshape(len(paths), *u.shape[:2], -1)
    center = scores[:, :, 0]
    near, middle, far = np.moveaxis(scores[:, :, 1::2] + scores[:, :, 2::2], 2, 0) - 2 * center
    rounding = noise.compute_sigma(abs(center)) * eps / noise.relative
    floor = np.maximum(NOISE_FLOOR_SIGMAS * rounding, MIN_RELATIVE_JUMP * step * np.ptp(center, axis=1, keepdims=True))
    is_linear_growth = (abs(near) > floor) & (abs(middle - 2 * near) + abs(far / 2 - 2 * near) < abs(near) / 3)
    is_flagged: Bools = np.logical_or.reduce(is_linear_growth, axis=-1)
    return is_flagged

"""Screens each path before integration: whether the method is defined on it, and its smoothness class."""

from collections.abc import Callable
from enum import IntEnum

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Ints, flatten_rows, split_range
from synergy_cli.core.derivatives import Smoothness
from synergy_cli.core.inputs import FIXED
from synergy_cli.core.parallel import parallel_map
from synergy_cli.engines.path import tangent_kinks
from synergy_cli.engines.path.integrand import PathBatch, PathIntegrand
from synergy_cli.engines.path.messages import Messages
from synergy_cli.methods.base import Method

GRID_INTERVALS, ZOOM_FACTOR, ZOOM_COUNT = 64, 8, 4
ZOOM_CALLS = GRID_INTERVALS + 1 + ZOOM_COUNT * (3 * ZOOM_FACTOR + 1)
MIN_RELATIVE_JUMP, MIN_RELATIVE_FLAT_JUMP = 0.02, 0.001
"""Relative to the score range, where the score varies and where it is constant. Rounded inputs, and solvers that stop
early as that of a support vector machine does, cause smaller steps. Those are added to the error."""
NOISE_FLOOR_SIGMAS = 40
"""Rounding alone gives a third difference of √20 sigmas, and the noise estimate can be several times low."""
MIN_FLAT_FRACTION = 0.5
"""The score counts as constant around a step if it is unchanged on more than this fraction of the grid."""
MAX_KINK_DISTANCE = 0.499
"""From t = ½. A peak closer to an endpoint is a power law, such as √t."""


class PathSmoothness(IntEnum):
    """The lowest smoothness class along one path."""

    SMOOTH = Smoothness.SMOOTH
    UNKNOWN = Smoothness.UNKNOWN
    KINK = Smoothness.KINKED
    JUMP = KINK + 1


def count_calls(smoothness: Smoothness, derivative_order: int) -> int:
    """Count the model calls that screen one path."""
    calls = ZOOM_CALLS if smoothness == Smoothness.UNKNOWN and derivative_order else 0
    return calls + (tangent_kinks.CALLS_PER_PATH if smoothness != Smoothness.SMOOTH and derivative_order > 1 else 0)


def screen_paths(
    integrand: PathIntegrand, paths: PathBatch, method: Method, derivative_order: int, messages: Messages
) -> tuple[dict[int, str], Ints]:
    """Return the error message of each row where `method` is undefined, and smoothness [row]. `paths` has all pairs."""
    classes, checks = np.full(len(paths), integrand.smoothness), []
    if derivative_order:
        checks.append((_has_missing_endpoint(integrand), messages.missing_endpoint))
        checks.append((integrand.find_mismatches(), messages.graph_mismatch))
    if derivative_order and integrand.smoothness == Smoothness.UNKNOWN:
        classes = classify_paths(integrand, paths)
        checks.append((classes == PathSmoothness.JUMP, messages.format_discontinuity([method])))
        checks.append(((classes == PathSmoothness.KINK) & (derivative_order > 2), messages.crosses_kinks))
    if derivative_order > 1 and integrand.smoothness != Smoothness.SMOOTH:
        is_tangent = _map_blocks(tangent_kinks.find_tangent_paths, integrand, paths, tangent_kinks.CALLS_PER_PATH)
        checks.append((is_tangent, messages.tangent_kink))
    baseline_count, failures = len(integrand.game.weights), dict[int, str]()
    for is_failed, message in reversed(checks):  # the first check's message wins
        failures |= dict.fromkeys((np.flatnonzero(is_failed) // baseline_count).tolist(), message)
    return failures, classes.reshape(-1, baseline_count).max(axis=1)


def classify_paths(integrand: PathIntegrand, paths: PathBatch) -> Ints:
    """[path]: its `PathSmoothness`."""
    return _map_blocks(_classify_block, integrand, paths, GRID_INTERVALS)


def _map_blocks(
    function: Callable[[PathIntegrand, PathBatch], Array], integrand: PathIntegrand, paths: PathBatch, point_count: int
) -> Array:
    blocks = split_range(len(paths), integrand.block_size // point_count)
    return np.concatenate(parallel_map(lambda block: function(integrand, paths.take(block)), blocks))


def _classify_block(integrand: PathIntegrand, paths: PathBatch) -> Ints:
    """Refine a grid around each path's largest third difference.

    Each round divides that peak by 1 at a jump, by 8 at a kink, and by 512 where the score is smooth.
    """
    t = np.tile(np.linspace(0, 1, GRID_INTERVALS + 1), (len(paths), 1))
    peaks, end_scores = [], integrand.compute_endpoint_values(paths)[1]
    for zoom in range(ZOOM_COUNT + 1):
        # Interpolation can miss the row by a rounding, and so miss a jump at exactly the row's value.
        scores = np.where(t[..., None] == 1, end_scores[:, None], integrand.compute_scores(paths, t[..., None]))
        if zoom == 0:
            score_range = np.ptp(scores, axis=1).max(axis=-1)
            noise_floor = NOISE_FLOOR_SIGMAS * integrand.game.noise.compute_sigma(abs(scores).max(axis=(1, 2)))
        if zoom == 2:
            is_flat = (np.diff(scores, axis=1) == 0).all(axis=-1).mean(axis=1) > MIN_FLAT_FRACTION
        third_differences = np.nan_to_num(abs(np.diff(scores, 3, axis=1)).max(axis=-1))
        peaks.append(third_differences.max(axis=1))
        start = np.take_along_axis(t, third_differences.argmax(axis=1)[:, None], axis=1)
        t = np.minimum(start + np.arange(3 * ZOOM_FACTOR + 1) / GRID_INTERVALS / ZOOM_FACTOR ** (zoom + 1), 1)

    def has_persistent_peak(zoom: int, factor: float) -> Bools:
        is_persistent: Bools = (peaks[zoom] > peaks[zoom - 1] / factor) & (peaks[zoom] > noise_floor)
        return is_persistent

    # A jump's third difference is twice its height.
    min_jump = 2 * score_range * np.where(is_flat, MIN_RELATIVE_FLAT_JUMP, MIN_RELATIVE_JUMP)
    is_jump = (peaks[-1] > peaks[-3] / 4) & (peaks[-1] > np.maximum(min_jump, noise_floor))
    is_inside = abs(t[:, 0] - 0.5) < MAX_KINK_DISTANCE
    is_kink = has_persistent_peak(2, 4 * ZOOM_FACTOR) & ~has_persistent_peak(ZOOM_COUNT, 2) & is_inside
    is_rough = has_persistent_peak(1, 2 * ZOOM_FACTOR**2) | has_persistent_peak(2, 2 * ZOOM_FACTOR**2)
    classes = [PathSmoothness.JUMP, PathSmoothness.KINK, PathSmoothness.UNKNOWN]
    return np.select([is_jump, is_kink, is_rough], classes, PathSmoothness.SMOOTH)


def _has_missing_endpoint(integrand: PathIntegrand) -> Bools:
    """[pair]: whether an element differs between the row and the baseline, and is not finite in one of them."""
    batch = integrand.game.inputs
    is_missing = np.zeros((len(batch), len(batch.weights)), bool)
    for name, feature_index in batch.feature_index.items():
        row, baseline = flatten_rows(batch.rows[name])[:, None], flatten_rows(batch.baselines[name])
        if row.dtype.kind == "f" and not (np.isfinite(row).all() and np.isfinite(baseline).all()):
            differs = (row != baseline) & ((row == row) | (baseline == baseline)) & (feature_index != FIXED)
            is_missing |= (differs & ~(np.isfinite(row) & np.isfinite(baseline))).any(axis=-1)
    return is_missing.reshape(-1)

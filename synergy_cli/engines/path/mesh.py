"""Subdivides each path until no steep transition can lie between the nodes of a Gauss rule.

Completeness reveals a missed transition only if it changes the score. Transitions that cancel show in the
graph's pre-activations or, where those are unknown, in the score as a subset of the features changes.
"""

from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, split_range
from synergy_cli.core.derivatives import Smoothness
from synergy_cli.core.parallel import parallel_map
from synergy_cli.engines.path.exit_states import ExitState
from synergy_cli.engines.path.integrand import PathBatch, PathIntegrand

MAX_WARPED_RANGE = 2.5
"""Of asinh(z / scale) on one interval. It allows |z| ≤ 1.6 · scale, where 8 nodes sample every slope."""
MODERATE_MAGNITUDE = 0.88
"""If every |z| / scale is below this, no estimated range can exceed MAX_WARPED_RANGE. That is the usual case."""
SATURATION = 10.0
"""Beyond this many scales an activation is constant or linear in float64."""
MAX_MAGNITUDE_RATIO = 50.0
"""On one interval, for a z that is singular at 0. The outermost of 8 nodes lies 1/50 from the end."""
PREACTIVATION_POINTS = np.linspace(0, 1, 3)
PREACTIVATION_BLOCK = 2**19
"""Pre-activations per thread, so that they stay in the cache."""

LINE_POINTS = np.linspace(0, 1, 9)
MIN_STEP_FRACTION = 0.03
"""A fourth difference above this fraction of the scores' range is a step. It is 1 to 3 times the height."""
MIN_STEP_SIGMAS = 80.0
"""Rounding alone gives a fourth difference of √70 sigmas, and the noise estimate can be several times low."""
MIN_RAMP_TESTS = 128
"""A large network with kinks is searched for steps only if its budget covers this many intervals' tests."""

STEEP_WIDTH = 1 / 2
"""A path is steep if it needs narrower intervals. Its pre-activations then round at tens of ulps of 1."""
STEEPNESS_CALLS = round(len(PREACTIVATION_POINTS) / STEEP_WIDTH)

MAX_INTERVALS, MAX_DEPTH = 2**12, 48
MIN_WIDTH_ULPS = 64
"""An interval narrower than this many units in the last place of t has no distinct nodes."""


@dataclass(frozen=True)
class Mesh:
    """The interior breakpoints of some paths, sorted by path and then by t. Most paths have none."""

    path_indices: Ints
    breakpoints: Floats
    min_widths: Floats
    """[path]"""
    errors: Floats
    """[path, target]: the height of the steps in intervals that could not be resolved."""
    calls: Ints
    """[path]"""
    exit_states: Ints
    """[path]"""

    def count_intervals(self) -> Ints:
        """[path]"""
        return 1 + np.bincount(self.path_indices, minlength=len(self.calls))

    def get_edges(self, path_index: int) -> Floats:
        start, stop = np.searchsorted(self.path_indices, [path_index, path_index + 1])
        return np.concatenate([[0.0], self.breakpoints[start:stop], [1.0]])


def build_mesh(integrand: PathIntegrand, paths: PathBatch, remaining_budget: Floats, interval_calls: float) -> Mesh:
    """Bisect unresolved intervals.

    `remaining_budget` [path] is the budget beyond the coarsest rule, and `interval_calls` the cost of
    integrating one more interval. Half of the budget is left for refinement.
    """
    step_calls = len(LINE_POINTS) * len(_list_directions(paths.player_count))
    reads_preactivations = bool(integrand.preactivations and integrand.preactivations.unit_count)
    # Ramps show in no pre-activation. With an activation pattern, each kink is located separately.
    hides_ramps = integrand.smoothness == Smoothness.KINKED and not integrand.activation_pattern
    tests_ramps = hides_ramps & (remaining_budget >= MIN_RAMP_TESTS * step_calls)
    measures_steps = tests_ramps | (integrand.preactivations is None)
    test_calls = np.where(measures_steps, step_calls, 0) + (len(PREACTIVATION_POINTS) if reads_preactivations else 0)
    max_counts = np.minimum(remaining_budget / 2 / (interval_calls + 2 * test_calls), MAX_INTERVALS)
    counts, min_widths = np.ones(len(paths), int), np.ones(len(paths))
    errors, calls = np.zeros((len(paths), integrand.game.target_count)), np.zeros(len(paths), np.int64)
    exit_states = np.where(remaining_budget < test_calls, ExitState.BUDGET | ExitState.UNCHECKED, 0)
    score_ranges = np.zeros(len(paths))

    index = np.flatnonzero((remaining_budget >= test_calls) & (test_calls > 0))
    start, width = np.zeros(len(index)), 1.0
    splits, unresolved = [(index[:0], start[:0])], []
    for depth in range(MAX_DEPTH + 1):
        if not len(index):
            break
        np.add.at(calls, index, test_calls[index])
        is_steep = np.zeros(len(index), bool)
        if reads_preactivations:
            is_steep = _test_preactivations(integrand, paths.take(index), start, width)
        if (is_measured := measures_steps[index]).any():
            measured = index[is_measured]
            heights, ranges = _measure_steps(integrand, paths.take(measured), start[is_measured], width)
            np.maximum.at(score_ranges, measured, ranges)
            is_steep[is_measured] |= heights.max(axis=1) > MIN_STEP_FRACTION * score_ranges[measured]
        index, start = index[is_steep], start[is_steep]
        is_finest = (width <= MIN_WIDTH_ULPS * integrand.eps * (start + width)) | (depth == MAX_DEPTH)
        is_affordable = (counts + np.bincount(index, minlength=len(paths)) <= max_counts)[index]
        if not (is_split := is_affordable & ~is_finest).all():
            unresolved_states = np.where(is_finest, ExitState.STEP, ExitState.BUDGET)
            np.bitwise_or.at(exit_states, index[~is_split], unresolved_states[~is_split])
            unresolved.append((index[~is_split], start[~is_split], width))
        index, start, width = index[is_split], start[is_split], width / 2
        splits.append((index, start + width))
        np.add.at(counts, index, 1)
        min_widths[index] = width
        index, start = index.repeat(2), np.column_stack([start, start + width]).ravel()

    for index, start, width in unresolved:
        required = np.bincount(index, minlength=len(paths)) * step_calls
        is_affordable = required <= remaining_budget - calls - (counts - 1) * interval_calls
        exit_states[~is_affordable & (required > 0)] |= ExitState.UNCHECKED
        calls += np.where(is_affordable, required, 0)
        index, start = index[is_affordable[index]], start[is_affordable[index]]
        if len(index):
            np.add.at(errors, index, _measure_steps(integrand, paths.take(index), start, width)[0])
    path_indices, breakpoints = map(np.concatenate, zip(*splits, strict=True))
    order = np.lexsort((breakpoints, path_indices))
    return Mesh(path_indices[order], breakpoints[order], min_widths, errors, calls, exit_states)


def find_steep_paths(integrand: PathIntegrand, paths: PathBatch) -> Bools:
    """[path], by the pre-activations, in STEEPNESS_CALLS calls each."""
    is_steep = np.zeros(len(paths), bool)
    for start in np.arange(0, 1, STEEP_WIDTH):
        is_steep |= _test_preactivations(integrand, paths, np.full(len(paths), start), STEEP_WIDTH)
    return is_steep


def _test_preactivations(integrand: PathIntegrand, paths: PathBatch, start: Floats, width: float) -> Bools:
    """[interval]: whether some pre-activation changes too much on it."""
    preactivations, smoothness = integrand.preactivations, integrand.smoothness
    assert preactivations is not None

    def test_block(block: slice) -> Bools:
        t = start[block, None] + width * PREACTIVATION_POINTS
        is_steep = np.zeros(len(t), bool)
        for z, scale in zip(integrand.read_preactivations(paths.take(block), t), preactivations.scales, strict=True):
            is_steep |= _is_near_singularity(z, smoothness) if scale is None else _crosses_transition(z, scale)
        return is_steep

    point_count = min(integrand.block_size, PREACTIVATION_BLOCK // preactivations.unit_count)
    return np.concatenate(parallel_map(test_block, split_range(len(paths), point_count // len(PREACTIVATION_POINTS))))


def _estimate_range(z: Array) -> tuple[Array, Array]:
    """[interval, unit] twice, from z [interval, 3, unit]. It contains a parabola's vertex, and a V's."""
    first, middle, last = z.swapaxes(0, 1)
    curvature = (first + last) / 2 - middle
    low = np.minimum(np.minimum(first, last), middle) - np.maximum(curvature, 0)
    return low, np.maximum(np.maximum(first, last), middle) - np.minimum(curvature, 0)


def _crosses_transition(z: Array, scale: float) -> Bools:
    """asinh is the distance in which Gauss rules converge evenly, for poles on the imaginary axis."""
    limit = MODERATE_MAGNITUDE * scale
    candidates = np.flatnonzero(~((z.max(axis=(1, 2)) <= limit) & (z.min(axis=(1, 2)) >= -limit)))
    low, high = _estimate_range(z[candidates])
    # asinh contracts, so only the wide ranges need it.
    interval, unit = np.nonzero(high - low > MAX_WARPED_RANGE * scale)
    low, high = (np.arcsinh(np.clip(end[interval, unit] / scale, -SATURATION, SATURATION)) for end in (low, high))
    return np.bincount(candidates[interval[high - low > MAX_WARPED_RANGE]], minlength=len(z)) > 0


def _is_near_singularity(z: Array, smoothness: Smoothness) -> Bools:
    """An exact 0, as in √x from 0, gives a power law. That has no scale, so it affects every node."""
    low, high = _estimate_range(abs(z))
    if smoothness == Smoothness.SMOOTH:  # there is no V, and allowing for one splits the paths of normalized networks
        first, middle, last = (z * np.sign(z[:, 1:2])).swapaxes(0, 1)
        slope, curvature = (last - first) / 2, first + last - 2 * middle
        low = np.where(abs(slope) < curvature, middle - slope * (slope / curvature) / 2, np.minimum(first, last))
    is_near: Bools = np.logical_or.reduce((high > MAX_MAGNITUDE_RATIO * low) & (z != 0).all(axis=1), axis=1)
    return is_near


def _list_directions(player_count: int) -> Bools:
    """[direction, player]: all players, then one subset for each bit of their index.

    Any two players differ in some subset, so their steps can't cancel in all of them.
    """
    bits = np.arange(player_count) >> np.arange((player_count - 1).bit_length())[:, None] & 1
    return np.vstack([np.ones(player_count, bool), bits.astype(bool)])


def _measure_steps(integrand: PathIntegrand, paths: PathBatch, start: Floats, width: float) -> tuple[Floats, Floats]:
    """The largest fourth difference above rounding [interval, target], and the scores' range [interval].

    On each line, one subset of the players crosses the interval while the others stay at its midpoint.
    """
    directions = _list_directions(paths.player_count)
    offsets = np.where(directions[:, None], LINE_POINTS[:, None], 0.5).reshape(-1, paths.player_count)

    def measure_block(block: slice) -> tuple[Floats, Floats]:
        scores = integrand.compute_scores(paths.take(block), start[block, None, None] + width * offsets)
        scores = scores.reshape(len(scores), len(directions), len(LINE_POINTS), -1)
        scores = np.where(np.isfinite(scores).all(axis=2, keepdims=True), scores, 0)
        heights = abs(np.diff(scores, 4, axis=2)).max(axis=(1, 2))
        noise = MIN_STEP_SIGMAS * integrand.game.noise.compute_sigma(abs(scores).max(axis=(1, 2)))
        return np.where(heights > noise, heights, 0), np.ptp(scores, axis=2).max(axis=(1, 2))

    blocks = split_range(len(paths), integrand.block_size // len(offsets))
    heights, ranges = zip(*parallel_map(measure_block, blocks), strict=True)
    return np.concatenate(heights), np.concatenate(ranges)

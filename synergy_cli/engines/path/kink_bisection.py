"""Locates kinks, the positions on a path at which an activation mask changes, by bisection."""

from dataclasses import dataclass, replace

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints
from synergy_cli.engines.path.integrand import ArrayRecord, PathBatch, PathIntegrand

KINK_RESOLUTION = 2.0**-20
"""Kinks within this distance in t of an endpoint are ignored. The others are located to within it."""


@dataclass(frozen=True)
class Brackets(ArrayRecord):
    """Intervals of t in which some activation mask changes."""

    path_indices: Ints
    midpoints: Floats
    before: Array
    after: Array
    """[interval, mask element], doubled to integers."""

    def select_changed(self) -> Brackets:
        return self.take(np.flatnonzero((self.before != self.after).any(axis=1)))


def count_grid_intervals(is_linear: bool) -> int:
    """In a linear network a pre-activation changes direction only at an earlier layer's kink, which is bisected."""
    return 16 if is_linear else 128


def locate_kinks(integrand: PathIntegrand, paths: PathBatch, max_kinks: Floats) -> tuple[Brackets, Ints, Bools]:
    """Return sorted brackets no wider than KINK_RESOLUTION.

    Also returns each path's calls, and whether it has at most `max_kinks` [path] kinks. If not, it has no brackets.
    """
    assert integrand.activation_pattern is not None

    count = count_grid_intervals(integrand.activation_pattern.is_linear)
    t, width = np.linspace(KINK_RESOLUTION, 1 - KINK_RESOLUTION, count + 1, retstep=True)
    grid = _read_masks(integrand, paths, t[None])
    before, after = (part.reshape(len(paths) * count, -1) for part in (grid[:, :-1], grid[:, 1:]))
    path_indices, midpoints = np.arange(len(paths)).repeat(count), np.tile(t[1:] - width / 2, len(paths))
    brackets = Brackets(path_indices, midpoints, before, after).select_changed()
    is_within_limit = np.count_nonzero(grid[:, :-1] != grid[:, 1:], axis=(1, 2)) <= max_kinks
    calls = np.full(len(paths), count + 1)
    while True:
        # Along a kink, rounding changes a mask arbitrarily often.
        is_within_limit &= np.bincount(brackets.path_indices, minlength=len(paths)) <= max_kinks
        if not is_within_limit.all():
            brackets = brackets.take(is_within_limit[brackets.path_indices])
        if width <= KINK_RESOLUTION or not len(brackets.path_indices):
            return brackets.take(np.lexsort((brackets.midpoints, brackets.path_indices))), calls, is_within_limit
        calls += np.bincount(brackets.path_indices, minlength=len(paths))
        midpoint_masks = _read_masks(integrand, paths.take(brackets.path_indices), brackets.midpoints[:, None])[:, 0]
        width /= 2
        left = replace(brackets, midpoints=brackets.midpoints - width / 2, after=midpoint_masks)
        right = replace(brackets, midpoints=brackets.midpoints + width / 2, before=midpoint_masks)
        halves = (vars(half.select_changed()).values() for half in (left, right))
        brackets = Brackets(*map(np.concatenate, zip(*halves, strict=True)))


def separate_kinks(
    integrand: PathIntegrand, paths: PathBatch, edges: list[Floats], max_calls: Floats
) -> tuple[Ints, Floats, Ints]:
    """Bisect between each path's `edges` until at most one unit switches in each half of an interval.

    Two kinks between adjacent samples can cancel, as the ends of a steep ramp do. Returns the path index and
    the t of each new breakpoint, and the calls [path], which stay within `max_calls`.
    """
    assert integrand.activation_pattern is not None
    units = integrand.activation_pattern.units

    def read_masks(path_indices: Ints, t: Floats) -> Array:
        t = t.clip(KINK_RESOLUTION, 1 - KINK_RESOLUTION)
        return _read_masks(integrand, paths.take(path_indices), t[:, None])[:, 0]

    def has_several_kinks(before: Array, after: Array) -> Bools:
        interval, element = np.divmod(np.flatnonzero(before != after), len(units))
        is_other_unit = (np.diff(interval) == 0) & (np.diff(units[element]) != 0)
        return np.bincount(interval[1:][is_other_unit], minlength=len(before)) > 0

    calls = np.array([len(row) for row in edges])
    path_indices, t = np.arange(len(paths)).repeat(calls), np.concatenate(edges)
    masks = read_masks(path_indices, t)
    selected = np.flatnonzero((np.diff(path_indices) == 0) & has_several_kinks(masks[:-1], masks[1:]))
    path_indices, bounds = path_indices[selected], np.column_stack([t[selected], t[selected + 1]])
    before, after = masks[selected], masks[selected + 1]
    breakpoints = [(path_indices[:0], t[:0])]
    while True:
        is_affordable = calls + np.bincount(path_indices, minlength=len(paths)) <= max_calls
        selected = np.flatnonzero(is_affordable[path_indices] & (bounds[:, 1] - bounds[:, 0] > 2 * KINK_RESOLUTION))
        if not len(selected):
            path_indices, t = map(np.concatenate, zip(*breakpoints, strict=True))
            return path_indices, t, calls
        path_indices, bounds, before, after = (array[selected] for array in (path_indices, bounds, before, after))
        calls += np.bincount(path_indices, minlength=len(paths))
        midpoints = np.asarray(bounds.mean(axis=1))
        midpoint_masks = read_masks(path_indices, midpoints)
        left, right = has_several_kinks(before, midpoint_masks), has_several_kinks(midpoint_masks, after)
        breakpoints.append((path_indices[left | right], midpoints[left | right]))
        halves = np.column_stack([bounds[:, 0], midpoints, bounds[:, 1]])
        path_indices = np.concatenate([path_indices[left], path_indices[right]])
        bounds = np.vstack([halves[left, :2], halves[right, 1:]])
        before = np.vstack([before[left], midpoint_masks[right]])
        after = np.vstack([midpoint_masks[left], after[right]])


def _read_masks(integrand: PathIntegrand, paths: PathBatch, t: Floats) -> Array:
    """[path, point, mask element], doubled to integers."""
    masks = integrand.compute_activation_masks(paths, t)
    doubled: Array = np.add(masks, masks, out=masks).astype(np.int8)
    return doubled

"""φ_S on a grid. The model is called once for each grid point, and for each projection onto the baseline."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Floats, Tensors, count_rows, split_range, take_rows
from synergy_cli.core.estimate import COVERAGE_SIGMAS
from synergy_cli.core.parallel import parallel_map
from synergy_cli.methods.base import MethodOrder
from synergy_cli.methods.coalition_weights import compute_error_amplification
from synergy_cli.methods.registry import SYNERGY
from synergy_cli.model.model import Model
from synergy_cli.surface.column_statistics import ValueCombinations

MAX_BUFFERED_SCORES = 2**20


@dataclass(frozen=True)
class FixedValueDistribution:
    """The values of the fixed elements, over which the synergy is averaged."""

    combinations: ValueCombinations
    weights: Floats
    unsampled_fraction: float = 0.0
    """The finite population correction, if the combinations are a sample of the rows."""


@dataclass(frozen=True)
class SurfaceGrid:
    model: Model
    targets: Sequence[int]
    axes: Sequence[ValueCombinations]

    @property
    def shape(self) -> tuple[int, ...]:
        """Each axis has an extra last index, which keeps the baseline's value."""
        return tuple(len(axis) + 1 for axis in self.axes)

    def compute_synergy(
        self, baselines: Tensors, weights: Floats, fixed: FixedValueDistribution
    ) -> tuple[Floats, Floats]:
        """Return the values and their errors, both [target, level, ...], averaged over `baselines` and `fixed`."""
        mean, mean_square, sigma = np.zeros((3, *map(len, self.axes), len(self.targets)))
        batch_size = MAX_BUFFERED_SCORES // (math.prod(self.shape) * len(self.targets))
        for fixed_index, fixed_weight in enumerate(fixed.weights):
            synergy = np.zeros_like(mean)
            for batch_slice in split_range(len(weights), batch_size):
                batch = take_rows(baselines, np.arange(batch_slice.start, batch_slice.stop))
                fixed.combinations.write_into(batch, slice(None), fixed_index)
                differences, magnitudes = _compute_differences(self._evaluate_grid(batch))
                synergy += np.tensordot(weights[batch_slice], differences, 1)
                sigma += fixed_weight * np.tensordot(
                    weights[batch_slice], self.model.noise.compute_sigma(magnitudes), 1
                )
            mean += fixed_weight * synergy
            mean_square += fixed_weight * synergy**2
        size = len(self.axes)
        variance = (mean_square - mean**2).clip(0) * fixed.unsampled_fraction / max(len(fixed.weights) - 1, 1)
        amplification = compute_error_amplification(MethodOrder(SYNERGY, size), size, size)
        errors = np.hypot(amplification * sigma, COVERAGE_SIGMAS * variance**0.5)
        mean[~np.isfinite(mean)] = errors[~np.isfinite(mean)] = np.nan
        return np.moveaxis(mean + 0, -1, 0), np.moveaxis(errors, -1, 0)

    def _evaluate_grid(self, baselines: Tensors) -> Floats:
        """[baseline, level, ..., target]"""
        shape = (count_rows(baselines), *self.shape)

        def evaluate_points(point_slice: slice) -> Floats:
            baseline_indices, *level_indices = np.unravel_index(np.arange(point_slice.start, point_slice.stop), shape)
            points = take_rows(baselines, baseline_indices)
            for axis, levels in zip(self.axes, level_indices, strict=True):
                rows = np.flatnonzero(levels < len(axis))
                axis.write_into(points, rows, levels[rows])
            return self.model.compute_scores(points, self.targets)

        point_slices = split_range(math.prod(shape), self.model.cost.batch_size)
        return np.concatenate(parallel_map(evaluate_points, point_slices)).reshape(*shape, -1)


def _compute_differences(scores: Floats) -> tuple[Floats, Floats]:
    """Return the Möbius transform, taken one axis at a time, and the largest |score| that enters each result."""
    magnitudes = abs(scores)
    for axis in range(1, scores.ndim - 1):
        scores = np.subtract(*np.split(scores, [-1], axis))
        magnitudes = np.maximum(*np.split(magnitudes, [-1], axis))
    return scores, magnitudes

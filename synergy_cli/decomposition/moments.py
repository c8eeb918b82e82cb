"""The task of one chunk: sums over its rows that merge by addition, for all rows and without each group."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np

from synergy_cli.core.arrays import Floats, split_range
from synergy_cli.core.errors import RowError
from synergy_cli.core.inputs import InputBatch
from synergy_cli.decomposition.components import GROUP_COUNT, Components, Design
from synergy_cli.decomposition.evaluators import Strategy
from synergy_cli.decomposition.losses import Loss
from synergy_cli.engines.planner import Planner

BLOCK_VALUES = 2**18
SHIFT = "shift of "
"""The prefix for the change in a sum when the replicate's baselines are deleted too. It may cover fewer rows."""


class QuantityIndex:
    """The axis of the quantities whose variances are measured. It starts with the design's components."""

    def __init__(self, design: Design) -> None:
        family = design.family
        self.singles = family.slices[1]
        self.sets = slice(self.singles.stop, len(family))
        self.any_order = slice(len(family), design.component_count)
        self.unexplained = slice(self.any_order.stop, self.any_order.stop + family.order)
        """[size − 1]: the prediction less the components up to that size."""
        self.prediction = self.unexplained.stop
        self.partial_dependences = slice(self.prediction + 1, self.prediction + 1 + self.sets.stop - self.sets.start)
        """[set]"""
        self.removed = np.r_[1 : len(family), self.unexplained]
        """The quantities whose removal has a loss."""


@dataclass
class Moments:
    """Arrays are sums over rows. Their last axis is [replicate]: all rows, then without each group."""

    sums: dict[str, Floats] = field(default_factory=dict)
    samples: list[Floats] = field(default_factory=list)
    """[set, target, row]: the components of the first rows, for plots."""

    def add_sums(self, sums: Mapping[str, Floats], prefix: str = "") -> None:
        self.sums |= {prefix + name: self.sums.get(prefix + name, 0) + array for name, array in sums.items()}

    def add_moments(self, other: Moments) -> None:
        self.add_sums(other.sums)
        self.samples += other.samples

    def get_mean(self, name: str) -> Floats:
        """Return [..., replicate]."""
        prefixes = [prefix for prefix in ("", SHIFT) if prefix + name in self.sums]
        mean: Floats = np.sum(
            [self.sums[item + name] / np.maximum(self.sums[item + "count"], 1) for item in prefixes], axis=0
        )
        return mean


@dataclass(frozen=True)
class MomentTask:
    strategy: Strategy
    design: Design
    predictions: Floats
    """[target, row]"""
    mean_prediction: Floats
    """[target, 1]: subtracted before squaring, so that a large mean costs no precision."""
    has_deviations: bool
    sample_count: int = 0
    loss: Loss | None = None
    outcomes: Floats | None = None
    """[3, row]: see `Loss.compute_losses`."""
    centers: Floats | None = None
    """[quantity, target]: the means over all rows, from an earlier pass."""

    def __call__(self, planner: Planner, inputs: InputBatch) -> Moments:
        components = Components(self.design, len(self.predictions), len(inputs), self.has_deviations)
        moments = Moments()
        with np.errstate(all="ignore"):
            summands = self.strategy.get_summands(planner, inputs)
            components.values[0] += summands.offset[:, None]
            for evaluator in summands.evaluators:
                evaluator.add_components(components, self.design, inputs)
            if not np.isfinite(components.values.sum()):
                raise RowError(
                    "The model gives NaN or infinity where the features of two rows are mixed. List the features that "
                    "can't vary apart in `groups`, or set `scale` to output."
                )
            is_included = inputs.positions[:, None] % GROUP_COUNT != np.arange(-1, GROUP_COUNT)
            for rows in split_range(len(inputs), max(BLOCK_VALUES // components.values[..., 0].size, 64)):
                self._add_rows(moments, components, rows, is_included[rows].astype(np.float64))
        if self.sample_count > 0:
            moments.samples.append(
                components.values[: len(self.design.family), :, : self.sample_count].astype(np.float32)
            )
        return moments

    def _add_rows(self, moments: Moments, components: Components, rows: slice, is_included: Floats) -> None:
        values = components.values[..., rows]
        measured = corrected = self._measure_rows(values, rows)
        raw_squares = measured["square"]
        if components.half_differences is not None:
            # The jackknife over the two halves. For a square it gives their product, which is unbiased.
            differences = components.half_differences[..., rows]
            halves = self._measure_halves(values, differences, rows)
            corrected = {name: 2 * array - halves[name] for name, array in measured.items()}
            raw_squares = halves["square"]
            if self.loss and self.loss.is_curved:
                doubled = self._measure_halves(values, 2**0.5 * differences, rows)["loss_increase"]
                curvatures = doubled - 2 * halves["loss_increase"] + measured["loss_increase"]
                moments.add_sums({"loss_curvature": curvatures.sum(axis=-1, keepdims=True)})
        sums = {name: np.tensordot(array, is_included, 1) for name, array in corrected.items()}
        moments.add_sums(sums | {"raw_square": raw_squares.sum(axis=-1, keepdims=True)})
        if components.deviations is not None:
            shifts = {name: np.zeros_like(array) for name, array in sums.items()}
            for replicate, deviations in enumerate(components.deviations, 1):
                for name, array in self._measure_rows(values + deviations[..., rows], rows).items():
                    shifts[name][..., replicate] = (array - measured[name]) @ is_included[:, replicate]
            moments.add_sums(shifts | {"count": sums["count"]}, SHIFT)

    def _measure_halves(self, components: Floats, differences: Floats, rows: slice) -> dict[str, Floats]:
        first, second = (self._measure_rows(components + sign * differences, rows) for sign in (1, -1))
        return {name: (first[name] + second[name]) / 2 for name in first}

    def _measure_rows(self, components: Floats, rows: slice) -> dict[str, Floats]:
        """Return the terms of each sum, with [row] as the last axis."""
        family, index, predictions = self.design.family, QuantityIndex(self.design), self.predictions[:, rows]
        by_size = np.stack([components[span].sum(axis=0) for span in family.slices])
        dependences = components[: len(family)].copy()
        dependences[0] = 0
        family.sum_over_subsets(dependences)
        unexplained = predictions - by_size.cumsum(axis=0)[1:]
        values = np.concatenate([components, unexplained, predictions[None], dependences[index.sets]])
        values[[0, index.prediction]] -= self.mean_prediction
        measured = {
            "count": np.ones(values.shape[-1]),
            "value": values,
            "square": np.einsum("qtr,qtr->qr", values, values),
        }
        if self.loss and self.outcomes is not None and self.centers is not None:
            outcomes, removed = self.outcomes[:, rows], values[index.removed] - self.centers[index.removed, :, None]
            full_loss, weights = self.loss.compute_losses(predictions, outcomes), outcomes[1]
            increases = self.loss.compute_losses(predictions - removed, outcomes) - full_loss
            measured |= {"weight": weights, "loss": weights * full_loss, "loss_increase": weights * increases}
        return measured

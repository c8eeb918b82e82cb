"""The components of a chunk's rows, and the groups of rows and baselines that the jackknife deletes in turn."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.core.inputs import InputBatch
from synergy_cli.decomposition.set_family import SetFamily

GROUP_COUNT = 20
MIN_GROUP_SIZE = 3
"""A row that draws from its own group needs two baselines other than itself."""


def shuffle_indices(count: int, seed: int) -> Ints:
    """Return the index at each *rank*. Rank r is in group r % GROUP_COUNT.

    Rows and baselines are shuffled alike, so a row that is also a baseline is deleted in both roles at once.
    """
    return np.random.default_rng(seed).permutation(count)


@dataclass(frozen=True)
class Design:
    """What one pass over the rows computes, and from which baselines."""

    family: SetFamily
    baseline_count: int
    seed: int
    draw_count: int | None = None
    """The baselines on which the model is called for each row, an even number. None for all."""
    has_any_order: bool = True
    background: str = ""
    """Its name in caches. Each segment may have its own."""
    feature_draw_count: int | None = None
    """More baselines, for the single features alone. The noise of all their main effects adds up in `h2_total`."""

    @property
    def component_count(self) -> int:
        """The synergy of each set, then for each feature the sum of all its synergies with other features."""
        return len(self.family) + (self.family.feature_count if self.has_any_order else 0)

    @cached_property
    def groups(self) -> list[Ints]:
        """The indices of each group's baselines."""
        order = shuffle_indices(self.baseline_count, self.seed)
        return [order[group::GROUP_COUNT] for group in range(GROUP_COUNT)]

    @cached_property
    def group_weights(self) -> Floats:
        """[1 + deleted group, group]: turns sums over groups into the mean, and its change on deleting each group."""
        remaining_counts = self.baseline_count - np.array([[len(group)] for group in self.groups])
        changes = (1 - np.eye(GROUP_COUNT)) / np.maximum(remaining_counts, 1) - 1 / self.baseline_count
        return np.vstack([np.full(GROUP_COUNT, 1 / self.baseline_count), changes * (remaining_counts > 0)])

    def split_features(self) -> list[Design]:
        """Return the design of the sets and then that of the features, or only this one if they have the same draws."""
        if not self.feature_draw_count:
            return [self]
        features = replace(self, family=SetFamily(self.family.feature_count), draw_count=self.feature_draw_count)
        return [replace(self, has_any_order=False), features]

    def draw_baselines(self, ranks: Ints) -> Ints:
        """Return [row, draw]: two halves of distinct baselines from each row's own group, but not of its own rank.

        That makes the groups independent, so their variance also covers the background's sampling.
        """
        assert self.draw_count
        group_count = GROUP_COUNT if self.baseline_count >= MIN_GROUP_SIZE * GROUP_COUNT else 1
        index, group = np.divmod(ranks[:, None], group_count)
        group_size = (self.baseline_count - 1 - group) // group_count + 1
        stride = self.feature_draw_count or self.draw_count  # each half is a part of that of the features
        draws = (np.arange(self.draw_count // 2) + np.array([[0], [stride // 2]])).ravel()
        offsets = 1 + (index * stride + draws) % (group_size - 1)
        return shuffle_indices(self.baseline_count, self.seed)[(index + offsets) % group_size * group_count + group]


class Components:
    """Means over the baselines, not yet centered over the rows. Arrays are [component, target, row]."""

    def __init__(self, design: Design, target_count: int, row_count: int, has_deviations: bool) -> None:
        self.values = np.zeros((design.component_count, target_count, row_count))
        self.deviations = np.zeros((GROUP_COUNT, *self.values.shape), np.float32) if has_deviations else None
        """[group, ...]: the change in `values` when the group's baselines are deleted."""
        self.half_differences = np.zeros_like(self.values) if design.draw_count else None
        """The two halves of a row's drawn baselines give `values` plus and minus this."""

    def add_means(self, means: Floats, rows: slice = slice(None)) -> None:
        """Add `means` [component, target, row, 1 + group], whose last axis is that of `Design.group_weights`."""
        self.values[..., rows] += means[..., 0]
        if self.deviations is not None:
            self.deviations[..., rows] += np.moveaxis(means[..., 1:], -1, 0)


class Evaluator(ABC):
    """Computes the components of one summand of the model, against one background. Threads share it."""

    name: str
    magnitudes: Floats = np.zeros(1)
    """[target]: the typical magnitude of the values that the model rounds, if that may exceed the score's."""

    @abstractmethod
    def add_components(self, components: Components, design: Design, inputs: InputBatch) -> None:
        """Add the summand's components on the rows of `inputs`, whose positions are their ranks."""

    @abstractmethod
    def estimate_row_flops(self, design: Design) -> float:
        """Return the work for one row, in the units of `ModelCost.flops`."""

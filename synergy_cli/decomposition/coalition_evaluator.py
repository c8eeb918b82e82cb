"""Components from the values of coalitions, on the whole background or on a few baselines drawn for each row."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints, split_range, take_rows
from synergy_cli.core.inputs import InputBatch
from synergy_cli.decomposition.components import Components, Design, Evaluator
from synergy_cli.engines.budgets import FLOPS_PER_COALITION
from synergy_cli.model.model import Model

BLOCK_VALUES = 2**20
"""The coalition values in memory at once."""
MAX_DRAWING_ROWS = 32
"""A game pairs each of its rows with all of its baselines, so the rows that draw their own come in small blocks."""


@dataclass(frozen=True)
class Coalitions:
    """The distinct coalitions whose values give a design's components."""

    design: Design
    masks: Bools
    """[coalition, feature]"""
    set_indices: Ints
    """[set]: its coalition."""
    complement_indices: Ints
    """[1 + feature]: the grand coalition, and then that without the feature."""

    @classmethod
    def from_design(cls, design: Design, is_used: Bools) -> Coalitions:
        family, count = design.family, design.family.feature_count
        complements = ~np.eye(count + 1 if design.has_any_order else 0, count, -1, bool)
        masks = np.concatenate([family.build_masks(), complements]) & is_used
        _, first, inverse = np.unique(np.packbits(masks, axis=1), axis=0, return_index=True, return_inverse=True)
        return cls(design, masks[first], *np.split(inverse.ravel(), [len(family)]))

    def compute_components(self, values: Floats) -> Floats:
        """[coalition, ...] → [component, ...]"""
        family, synergies = self.design.family, values[self.set_indices]
        family.sum_over_subsets(synergies, -1)
        if not self.design.has_any_order:
            return synergies
        full, complements = np.split(values[self.complement_indices], [1])
        return np.concatenate([synergies, full - complements - synergies[family.slices[1]]])


class CoalitionEvaluator(Evaluator):
    """Its work grows with the coalitions, so the sets are screened, and baselines are drawn if all cost too much."""

    is_factorized = False
    """Whether the whole background costs the rows plus the baselines, rather than their product."""

    def __init__(self, target_count: int, is_used: Bools, flops_per_value: float) -> None:
        self.target_count, self.is_used, self.flops_per_value = target_count, is_used, flops_per_value

    def count_coalitions(self, design: Design) -> int:
        return len(Coalitions.from_design(design, self.is_used).masks)

    def count_row_values(self, design: Design) -> int:
        baseline_count = 1 if self.is_factorized else design.baseline_count
        return sum(
            self.count_coalitions(part) * (part.draw_count or baseline_count) for part in design.split_features()
        )

    def estimate_row_flops(self, design: Design) -> float:
        return self.count_row_values(design) * self.flops_per_value

    def add_components(self, components: Components, design: Design, inputs: InputBatch) -> None:
        if components.half_differences is None:
            self._add_exact_means(components, Coalitions.from_design(design, self.is_used), inputs)
            return
        halves = np.empty((*components.values.shape, 2))
        for part in design.split_features():
            coalitions, draws = Coalitions.from_design(part, self.is_used), part.draw_baselines(inputs.positions)
            indices = np.r_[
                : len(part.family), len(design.family) : len(design.family) + part.component_count - len(part.family)
            ]
            row_count = BLOCK_VALUES // (len(coalitions.masks) * self.target_count * draws.shape[1])
            for rows in split_range(len(inputs), min(row_count, MAX_DRAWING_ROWS)):
                values = self._evaluate_pairs(coalitions, inputs.take_rows(rows), draws[rows])
                halves[indices, :, rows] = coalitions.compute_components(
                    values.reshape(*values.shape[:3], 2, -1).mean(axis=-1)
                )
        components.values += halves.mean(axis=-1)
        components.half_differences += (halves[..., 0] - halves[..., 1]) / 2

    @abstractmethod
    def _evaluate_pairs(self, coalitions: Coalitions, inputs: InputBatch, draws: Ints) -> Floats:
        """Return [coalition, target, row, draw] for the baselines at `draws` [row, draw]."""

    @abstractmethod
    def _add_exact_means(self, components: Components, coalitions: Coalitions, inputs: InputBatch) -> None: ...


class CallEvaluator(CoalitionEvaluator):
    name = "calls"

    def __init__(self, model: Model, targets: Sequence[int], is_used: Bools) -> None:
        super().__init__(len(targets), is_used, model.cost.flops + FLOPS_PER_COALITION)
        self.model, self.targets = model, targets

    def _evaluate_pairs(self, coalitions: Coalitions, inputs: InputBatch, draws: Ints) -> Floats:
        pairs = np.arange(draws.size) + np.arange(draws.size) // draws.shape[1] * draws.size
        return self._call_model(coalitions, inputs, draws.ravel(), pairs)

    def _add_exact_means(self, components: Components, coalitions: Coalitions, inputs: InputBatch) -> None:
        design, pair_count = coalitions.design, BLOCK_VALUES // (len(coalitions.masks) * self.target_count)
        weights = np.empty((design.baseline_count, len(design.group_weights)))
        for members, group_weights in zip(design.groups, design.group_weights.T, strict=True):
            weights[members] = group_weights
        for rows in split_range(len(inputs), pair_count // design.baseline_count):
            block, means = inputs.take_rows(rows), np.zeros(())
            for span in split_range(design.baseline_count, pair_count):
                pairs = np.arange(len(block) * (span.stop - span.start))
                means = means + np.tensordot(self._call_model(coalitions, block, span, pairs), weights[span], 1)
            components.add_means(coalitions.compute_components(means), rows)

    def _call_model(self, coalitions: Coalitions, inputs: InputBatch, indices: Ints | slice, pairs: Ints) -> Floats:
        """Return [coalition, target, row, baseline] for `pairs` of the rows with the baselines at `indices`."""
        batch = replace(inputs, baselines=take_rows(inputs.baselines, indices), weights=inputs.weights[indices])
        values = self.model.create_game(batch, self.targets).evaluate_coalitions(pairs, coalitions.masks[None])
        return np.ascontiguousarray(values.T).reshape(len(coalitions.masks), len(self.targets), len(inputs), -1)

"""An audit's test case: one row of one function, and the variants of it that the axioms compare."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats, Ints, Tensors, count_rows
from synergy_cli.core.errors import RowError
from synergy_cli.core.estimate import EngineFallback
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.engines.base import EngineContext
from synergy_cli.engines.planner import Planner
from synergy_cli.methods.base import MethodOrder
from synergy_cli.model.model import Model

AUXILIARY_INPUT, AUXILIARY_WIDTH = "synergy audit auxiliary input", 6
"""An extra input that no model reads. Its elements are 0 at the baseline and 1 at the row.

A feature that has only such an element is null, and a function of this input can be added to any model.
"""


@dataclass(frozen=True)
class MethodValues:
    values: Floats
    """[target, set]"""
    errors: Floats
    engine: str
    is_sampled: bool
    """Whether the sampled engine estimated the model, or some of its terms."""


@dataclass(frozen=True)
class AuditCase:
    name: str
    planner: Planner
    model: Model
    """The function that the engines explain. Tests call it directly, bypassing the engines' fast paths."""
    batch: InputBatch
    targets: Sequence[int]

    @property
    def feature_count(self) -> int:
        return self.batch.feature_count

    @property
    def order(self) -> int:
        """The order of all methods, except those fixed at order 1."""
        return max(method_order.order for method_order in self.planner.list_method_orders(self.feature_count))

    @cached_property
    def estimates(self) -> dict[MethodOrder, MethodValues]:
        with np.errstate(all="ignore"):
            try:
                return self._compute_estimates(self.planner)
            except EngineFallback:
                return self._compute_estimates(self.planner.fallback)

    def _compute_estimates(self, planner: Planner) -> dict[MethodOrder, MethodValues]:
        results = {}
        for assignment in planner.assign_engines(self.batch):
            estimates = assignment.engine.estimate(self.batch, assignment.method_orders, self.targets)
            for method_order, estimate in zip(assignment.method_orders, estimates, strict=True):
                if estimate.failures or not np.isfinite(estimate.values + estimate.errors).all():
                    raise RowError(estimate.failures.get(0, "The model gives NaN or infinity."))
                dense = estimate.to_dense(self.feature_count, method_order.order)
                is_sampled = "sampled" in f"{assignment.engine.name} {estimate.details.get('term_engines')}"
                results[method_order] = MethodValues(
                    dense.values[0], dense.errors[0], assignment.engine.name, is_sampled
                )
        return results

    @cached_property
    def endpoint_values(self) -> Floats:
        """[target, 2]: the prediction at the baseline, and at the row."""
        masks = np.repeat([[[False], [True]]], self.feature_count, axis=2)
        game, weights = self.model.create_game(self.batch, self.targets), self.batch.weights
        values: Floats = np.tensordot(weights, game.evaluate_coalitions(np.arange(len(weights)), masks), 1)
        return values

    def select_top_features(self, count: int) -> Ints:
        """Select the `count` active features with the largest summed |value| at the top order, ascending."""
        method_order, estimate = max(self.estimates.items(), key=lambda item: item[0].order)
        feature_count, size = self.feature_count, min(method_order.order, self.feature_count)
        magnitudes = abs(estimate.values[:, subsets.get_size_slice(feature_count, size)]).sum(axis=0)
        scores = np.bincount(subsets.list_subsets(feature_count, size).ravel(), magnitudes.repeat(size), feature_count)
        scores[~self.batch.is_active[0].any(axis=0)] = -1
        return np.sort(np.argsort(-scores, kind="stable")[:count])

    def with_new_seed(self, attempt: int) -> AuditCase:
        """Seeds derive from a row's position, so use a position that no real row has."""
        return replace(self, batch=replace(self.batch, positions=self.batch.positions + (attempt << 48)))

    def select_features(self, features: Ints) -> AuditCase:
        return replace(self, batch=self.batch.select_features(features))

    def limit_features(self, max_count: int) -> AuditCase:
        if max_count >= self.feature_count:
            return self
        case = self.select_features(self.select_top_features(max_count))
        return replace(case, name=f"{self.name}, with only {', '.join(case.batch.features)} free")

    def bind_auxiliary_input(self, features: Ints) -> AuditCase:
        """Assign one element of the auxiliary input to each of `features`."""
        indices = np.append(features, np.full(AUXILIARY_WIDTH - len(features), FIXED))
        feature_index = {**self.batch.feature_index, AUXILIARY_INPUT: indices}
        return replace(self, batch=replace(self.batch, feature_index=feature_index))

    def add_null_feature(self) -> AuditCase:
        """Append a null feature that differs from its baseline, so that no engine can drop it as inactive."""
        batch = replace(self.batch, features=(*self.batch.features, "(null)"))
        return replace(self, batch=batch).bind_auxiliary_input(np.array([self.feature_count]))


def create_audit_planner(context: EngineContext) -> Planner:
    return Planner(replace(context, probes=_add_auxiliary_tensor(context.probes, 1)))


def add_auxiliary_input(batch: InputBatch) -> InputBatch:
    def transform_inputs(tensors: Tensors) -> Tensors:
        assert batch.input_transform is not None
        transformed = batch.input_transform({name: tensors[name] for name in batch.rows})
        return {**transformed, AUXILIARY_INPUT: tensors[AUXILIARY_INPUT]}

    return replace(
        batch,
        feature_index={**batch.feature_index, AUXILIARY_INPUT: np.full(AUXILIARY_WIDTH, FIXED)},
        rows=_add_auxiliary_tensor(batch.rows, 1),
        baselines=_add_auxiliary_tensor(batch.baselines, 0),
        input_transform=batch.input_transform and transform_inputs,
    )


def _add_auxiliary_tensor(tensors: Tensors, value: float) -> Tensors:
    return {**tensors, AUXILIARY_INPUT: np.full((count_rows(tensors), AUXILIARY_WIDTH), float(value))}

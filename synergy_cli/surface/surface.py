"""Computes the surface of one or two features of a job, within a budget of model calls."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Floats, count_rows, take_rows
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.core.inputs import FIXED
from synergy_cli.data.tabular.dataset import TabularDataset
from synergy_cli.engines.budgets import FLOPS_PER_COALITION
from synergy_cli.model.analysis.categories import find_categorical_elements
from synergy_cli.runner.job import Job, validate_feature
from synergy_cli.surface.axes import Axis, Feature
from synergy_cli.surface.column_statistics import DataProfile, ValueCombinations, ValueCounter, locate_elements
from synergy_cli.surface.grid import FixedValueDistribution, SurfaceGrid

DEFAULT_FLOP_BUDGET, MAX_FLOPS = 2.0**38, 2.0**43
"""About 15 seconds and 10 minutes of one core. The default grid is coarsened to fit the first."""
MIN_POINTS = 7
MIN_FIXED_SAMPLES, MAX_FIXED_SAMPLES = 32, 1024
MAX_TARGETS = 12
MAX_VALUES = 2**22


@dataclass(frozen=True)
class Surface:
    axes: Sequence[Axis]
    targets: Sequence[str]
    scale: str
    unit: str
    values: Floats
    """[target, level, ...]. NaN where the model's output is not finite."""
    errors: Floats
    model_calls: int
    notes: Sequence[str]

    @property
    def is_complete(self) -> bool:
        return not np.isnan(self.values).any()

    @property
    def significant_values(self) -> Floats:
        """The values, with 0 for those within their error."""
        return np.where(abs(self.values) <= self.errors, 0, self.values)


def compute_surface(
    job: Job, names: Sequence[str], ranges: Sequence[str], max_points: int, can_coarsen: bool
) -> Surface:
    """Compute φ_S for the features `names`. With `can_coarsen`, an axis may get fewer points to fit the budget."""
    dataset, model = job.dataset, job.planner.model
    if not isinstance(dataset, TabularDataset):
        raise SynergyError("A surface needs features that are columns. Give a table or an array as `inputs`.")
    features, targets = _resolve_features(dataset, names), _resolve_targets(job)
    fixed_counter = ValueCounter(locate_elements(dataset.layout, np.flatnonzero(dataset.feature_index == FIXED)))
    profile = DataProfile(dataset, [fixed_counter, *(feature.counter for feature in features)])
    baselines, weights = dataset.empty_batch.baselines, dataset.empty_batch.weights

    flops_per_call = model.cost.flops + FLOPS_PER_COALITION
    budget = job.spec.budget or DEFAULT_FLOP_BUDGET / flops_per_call
    min_fixed_count = min(len(fixed_counter.get_counts()[1]), MIN_FIXED_SAMPLES)
    points_in_budget = int((budget / len(weights) / min_fixed_count) ** (1 / len(features))) - 1
    point_count = min(max_points, max(points_in_budget, MIN_POINTS)) if can_coarsen else max_points
    axes = [
        feature.create_axis(profile, baselines, point_count, range_text)
        for feature, range_text in zip(features, ranges, strict=True)
    ]
    grid = SurfaceGrid(model, targets, [axis.levels for axis in axes])
    calls_per_grid = math.prod(grid.shape) * len(weights)
    max_fixed_count = int(np.clip(budget // calls_per_grid, MIN_FIXED_SAMPLES, MAX_FIXED_SAMPLES))
    fixed = _sample_fixed_values(fixed_counter, profile, max_fixed_count, job.spec.seed)
    call_count = calls_per_grid * len(fixed.weights)
    _validate_cost(grid, call_count, job.spec.budget or MAX_FLOPS / flops_per_call)
    with np.errstate(all="ignore"):
        values, errors = grid.compute_synergy(baselines, weights, fixed)
    if np.isnan(values).all():
        raise SynergyError("The model gives NaN or infinity at every grid point. Check `baseline` and --range.")

    notes = [axis.note for axis in axes if axis.note]
    if point_count < max_points:
        notes.append(f"To bound the cost, the grid has {point_count} points a side. --points N gives N.")
    if len(weights) > 1:
        notes.append(f"Averaged over {len(weights):,} different baselines.")
    if fixed_counter.elements:
        rows = f"{len(fixed.weights):,} random rows" if fixed.unsampled_fraction else "all rows"
        notes.append(f"Averaged over the fixed columns' values in {rows}.")
    if profile.unreadable_row_count:
        notes.append(f"The range leaves out rows that can't be read: {profile.unreadable_row_count:,}.")
    if nan_count := np.count_nonzero(np.isnan(values)):
        notes.append(f"The model gives NaN or infinity for {nan_count:,} of {values.size:,} values, left empty.")
    labels = [model.columns[target] for target in targets]
    return Surface(axes, labels, model.scale, model.unit, values, errors, call_count, notes)


def _resolve_features(dataset: TabularDataset, names: Sequence[str]) -> list[Feature]:
    layout, features = dataset.layout, []
    is_categorical = find_categorical_elements(dataset.signature.proto, take_rows(dataset.probes, slice(1)))
    for name in names:
        if name in layout.names and name not in (*dataset.features, *dataset.fixed):
            group = dataset.features[dataset.feature_index[layout.names.index(name)]]
            raise SynergyError(f"'{name}' is in the group '{group}', which is one feature. Pass the group to --of.")
        validate_feature("--of", name, dataset.features, dataset.fixed)
        indices = np.flatnonzero(dataset.feature_index == dataset.features.index(name))
        columns, counter = [layout.names[index] for index in indices], ValueCounter(locate_elements(layout, indices))
        features.append(Feature(name, columns, bool(is_categorical[indices].any()), counter))
    return features


def _resolve_targets(job: Job) -> Sequence[int]:
    """A surface belongs to no row, so `target: predicted` selects every class."""
    columns = job.planner.model.columns
    if job.planner.targets is None and len(columns) > MAX_TARGETS:
        raise SynergyError(
            f"A surface has no predicted class, and {len(columns)} classes exceed the limit of {MAX_TARGETS}. "
            f"Set `target` to one of: {format_names(columns)}."
        )
    return job.planner.targets or range(len(columns))


def _sample_fixed_values(
    counter: ValueCounter, profile: DataProfile, max_count: int, seed: int
) -> FixedValueDistribution:
    combinations, counts = counter.get_counts()
    if counter.is_complete and len(counts) <= max_count:
        return FixedValueDistribution(combinations, counts / counts.sum())
    rows = np.random.default_rng(seed).permutation(count_rows(profile.sample))[:max_count]
    combinations = ValueCombinations.from_tensors(profile.sample, counter.elements).select_rows(rows)
    return FixedValueDistribution(combinations, np.full(len(rows), 1 / len(rows)), 1 - len(rows) / profile.row_count)


def _validate_cost(grid: SurfaceGrid, call_count: int, budget: float) -> None:
    if (value_count := math.prod(map(len, grid.axes)) * len(grid.targets)) > MAX_VALUES:
        raise SynergyError(
            f"The surface has {value_count:,} values, past the limit of {MAX_VALUES:,}. "
            "Lower --points, or set one `target`."
        )
    if call_count > budget:
        raise SynergyError(
            f"The surface takes {call_count:,} model calls, past the budget of {budget:,.0f}. "
            f"Lower --points, use fewer baselines, or set --budget {call_count}."
        )

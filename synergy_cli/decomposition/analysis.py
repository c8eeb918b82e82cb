"""The passes over one population: screening, centering if there are labels, and measuring."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Floats, Ints, Tensors, count_rows, split_range
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.inputs import InputBatch
from synergy_cli.data.tabular.rows import RowKeys
from synergy_cli.decomposition.budget import SCREENING_FRACTION, CallBudget
from synergy_cli.decomposition.coalition_evaluator import CallEvaluator, CoalitionEvaluator
from synergy_cli.decomposition.components import GROUP_COUNT, MIN_GROUP_SIZE, Design, shuffle_indices
from synergy_cli.decomposition.estimates import Variances
from synergy_cli.decomposition.evaluators import Strategy
from synergy_cli.decomposition.losses import Loss
from synergy_cli.decomposition.moments import Moments, MomentTask
from synergy_cli.decomposition.population import Population
from synergy_cli.decomposition.screening import MAX_CANDIDATES, MAX_SETS, ScreenedSets
from synergy_cli.decomposition.set_family import FeatureSet, SetFamily
from synergy_cli.decomposition.tree_evaluator import TreeEvaluator
from synergy_cli.runner.chunk_runner import ChunkRunner
from synergy_cli.runner.chunking import CHUNK_FLOPS, PlannedChunk

EXACT_FLOPS = 2**40
"""Past this, exact evaluators take a sample of the rows."""
TREE_SET_VALUES, MIN_TREE_SETS = 2**25, 200
MAX_CHUNK_VALUES, MAX_CHUNK_ROWS = 2**23, 4096
MAX_DEVIATION_VALUES, MIN_DEVIATION_ROWS = 2**24, 128
"""Exact evaluators delete groups of baselines on the first rows only, as that costs GROUP_COUNT times as much."""
MAX_SAMPLE_VALUES, MAX_SAMPLE_ROWS = 2**23, 4096


@dataclass(frozen=True)
class Request:
    """The sets that the spec asks for, by feature index."""

    sets: list[FeatureSet]
    """The only sets to compute, if any."""
    required_sets: list[FeatureSet]
    preferred_features: frozenset[int]
    top: int


def build_chunk(inputs: InputBatch, rows: Tensors, ranks: Ints, task: Any, calls: float = 0) -> PlannedChunk:
    return PlannedChunk(
        RowKeys.from_positions("", ranks), replace(inputs, rows=rows, positions=ranks), calls=calls, task=task
    )


class Analysis:
    def __init__(
        self,
        runner: ChunkRunner,
        strategy: Strategy,
        population: Population,
        inputs: InputBatch,
        loss: Loss | None,
        name: str,
        budget_fraction: float,
    ) -> None:
        """`inputs` has the features and the background. `name` is the segment's, or empty."""
        self.runner, self.strategy, self.population, self.inputs = runner, strategy, population, inputs
        self.seed, self.loss, self.name = runner.job.spec.seed, loss, name
        self.baseline_count = count_rows(inputs.baselines)
        self.summands = strategy.get_summands(runner.job.planner, inputs)
        self.evaluators = self.summands.evaluators
        self.budget: CallBudget | None = None
        magnitudes = np.sqrt((population.predictions**2).mean(axis=1))
        for evaluator in self.evaluators:
            magnitudes = np.maximum(magnitudes, evaluator.magnitudes)
            if isinstance(evaluator, CoalitionEvaluator):
                counts = len(population), self.baseline_count
                self.budget = CallBudget(evaluator, *counts, bool(loss), runner.job.spec.budget, budget_fraction)
        self.calls_model = any(isinstance(evaluator, CallEvaluator) for evaluator in self.evaluators)
        self.rounding_variance = float((runner.job.planner.model.noise.compute_sigma(magnitudes) ** 2).sum())
        self.total_variance = float(population.predictions.var(axis=1).sum())
        self.target_count = len(strategy.targets)

    def choose_sets(self, request: Request) -> ScreenedSets:
        screened, sizes = ScreenedSets(request.preferred_features), range(2, self.strategy.order + 1)
        if request.sets:
            screened.sets, screened.omitted_shares = list(request.sets), dict.fromkeys(sizes, np.inf)
        elif self.budget:
            interactions = self.summands.interactions
            set_counts = [interactions.count_sets(size) for size in sizes]
            if self.strategy.engine == "exact" and sum(set_counts) > MAX_CANDIDATES:
                raise SynergyError(
                    f"`engine: exact` would compute more than the limit of {MAX_CANDIDATES:,} sets. "
                    "Lower `order`, name `sets`, or set `engine` to auto."
                )
            limits = self.budget.limit_sets(set_counts, request.top)
            if self.strategy.engine == "exact" or list(limits.values()) == set_counts:
                screened.sets = [members for size in sizes for members in interactions.list_sets(size)]
            else:
                measure, budget = partial(self._screen_sets, self.budget), SCREENING_FRACTION * self.budget.total
                screened.choose_by_sampling(
                    measure, self.inputs.feature_count, limits, budget, interactions.can_interact
                )
        else:
            affordable_count = min(TREE_SET_VALUES // len(self.population), MAX_SETS) // self.target_count
            limit = max(affordable_count, MIN_TREE_SETS, request.top)
            for trees in (evaluator for evaluator in self.evaluators if isinstance(evaluator, TreeEvaluator)):
                bounds = trees.iter_bounds(self.inputs.baselines, self.strategy.order, limit)
                screened.choose_by_bounds(bounds, limit, self.total_variance)
        screened.sets += request.required_sets
        return screened

    def _screen_sets(self, budget: CallBudget, family: SetFamily, pair_count: int, has_any_order: bool) -> Variances:
        draw_count = None
        if self.baseline_count >= MIN_GROUP_SIZE:
            draw_count = budget.limit_draws(pair_count / len(self.population), 2)
        # Each round has a different seed, so the final values don't favour the sets that were overestimated in one.
        design = Design(family, self.baseline_count, self.seed + 1 + budget.spent, draw_count, has_any_order, self.name)
        row_count = max(pair_count // (draw_count or self.baseline_count), GROUP_COUNT)
        return self.compute_variances(self._run_pass("Screening", design, min(row_count, len(self.population))), design)

    def plan_design(self, family: SetFamily) -> tuple[Design, int]:
        """Return the design of the final pass, and the number of its rows."""
        design = Design(family, self.baseline_count, self.seed, background=self.name)
        flops = sum(
            item.estimate_row_flops(design) for item in self.evaluators if not isinstance(item, CoalitionEvaluator)
        )
        row_count = min(len(self.population), max(int(EXACT_FLOPS / max(flops, 1)), MAX_CHUNK_ROWS))
        if self.budget and self.strategy.engine != "exact":
            return self.budget.fit_design(design, row_count)
        return design, row_count

    def measure_moments(self, design: Design, row_count: int) -> Moments:
        centers = self._run_pass("Centering", design, row_count).get_mean("value")[..., 0] if self.loss else None
        return self._run_pass("Decomposing", design, row_count, centers, is_final=True)

    def compute_variances(self, moments: Moments, design: Design) -> Variances:
        return Variances(moments, design, self.rounding_variance, self.calls_model)

    def _run_pass(
        self, stage: str, design: Design, row_count: int, centers: Floats | None = None, is_final: bool = False
    ) -> Moments:
        row_calls = 0
        if self.budget:
            row_calls = self.budget.evaluator.count_row_values(design)
            self.budget.spent += row_calls * row_count
        order, predictions = shuffle_indices(len(self.population), design.seed), self.population.predictions
        mean_prediction = predictions.mean(axis=1, keepdims=True)
        sample_count = min(MAX_SAMPLE_VALUES // (len(design.family) * self.target_count), MAX_SAMPLE_ROWS)

        def iter_chunks() -> Iterator[PlannedChunk]:
            for span, has_deviations in self._split_rows(design, row_count, row_calls, is_final):
                part = self.population.take_rows(order[span])
                task = MomentTask(self.strategy, design, part.predictions, mean_prediction, has_deviations)
                if is_final:
                    task = replace(
                        task,
                        sample_count=sample_count - span.start,
                        loss=self.loss,
                        outcomes=part.outcomes,
                        centers=centers,
                    )
                yield build_chunk(self.inputs, part.rows, np.arange(span.start, span.stop), task, row_calls * len(part))

        moments = Moments()
        for chunk_moments in self.runner.run_tasks(f"{stage} {self.name}".strip(), iter_chunks(), row_count):
            moments.add_moments(chunk_moments)
        return moments

    def _split_rows(
        self, design: Design, row_count: int, row_calls: int, is_final: bool
    ) -> Iterator[tuple[slice, bool]]:
        """Yield the ranks of each chunk, and whether it computes deviations. Neither depends on the cores."""
        row_values = design.component_count * self.target_count
        step = min(max(MAX_CHUNK_VALUES // row_values, 64), MAX_CHUNK_ROWS)
        if self.budget and (self.calls_model or design.draw_count):
            step = min(step, int(CHUNK_FLOPS / (row_calls * self.budget.evaluator.flops_per_value)))
        deviation_step = min(
            max(MAX_DEVIATION_VALUES // (GROUP_COUNT * row_values), MIN_DEVIATION_ROWS), MAX_CHUNK_ROWS
        )
        deviation_count = 0
        if is_final and not (design.draw_count and len(self.evaluators) == 1):
            deviation_count = (
                row_count if self.calls_model and not design.draw_count else min(row_count, deviation_step)
            )
        for span in split_range(deviation_count, min(step, deviation_step)):
            yield span, True
        for span in split_range(row_count - deviation_count, step):
            yield slice(deviation_count + span.start, deviation_count + span.stop), False

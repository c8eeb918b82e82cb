"""Spending a budget of coalition values, which are mostly model calls, on sets, rows and baselines."""

from dataclasses import dataclass, replace

from synergy_cli.core.errors import SynergyError
from synergy_cli.decomposition.coalition_evaluator import CoalitionEvaluator
from synergy_cli.decomposition.components import GROUP_COUNT, MIN_GROUP_SIZE, Design
from synergy_cli.decomposition.screening import MIN_LARGER_SETS, divide_coalitions
from synergy_cli.decomposition.set_family import SetFamily

DEFAULT_FLOPS = 2**38
"""About 16 s on one core."""
SCREENING_FRACTION = 0.3
MIN_ROWS, MIN_DEFAULT_ROWS = 2 * GROUP_COUNT, 5 * GROUP_COUNT
PLANNED_DRAWS = 2**15
"""The sets are limited so that the final pass can afford this many (row, baseline) pairs."""
MIN_DRAWS, MIN_LOSS_DRAWS = 4, 8
"""For a row. Four give a pair the least error per call, but halves remove only the quadratic part of a loss's bias."""
PREFERRED_FEATURE_DRAWS, MAX_DRAWS = 32, 128
MIN_EXACT_SETS = 100
"""Using all baselines is preferred to more sets, if it leaves the budget for this many, or for all pairs."""


@dataclass
class CallBudget:
    evaluator: CoalitionEvaluator
    row_count: int
    baseline_count: int
    has_loss: bool
    per_row: int | None
    """The spec's `budget`."""
    default_fraction: float
    spent: int = 0

    @property
    def total(self) -> float:
        if self.per_row:
            return self.per_row * self.row_count
        return self.default_fraction * DEFAULT_FLOPS / self.evaluator.flops_per_value

    @property
    def _pass_count(self) -> int:
        return 2 if self.has_loss else 1

    @property
    def _exact_cost(self) -> int:
        """The values of each coalition that all rows take against all baselines."""
        if self.evaluator.is_factorized:
            return self.row_count + self.baseline_count
        return self.row_count * self.baseline_count

    @property
    def _has_groups(self) -> bool:
        return self.baseline_count >= MIN_GROUP_SIZE * GROUP_COUNT

    def limit_sets(self, set_counts: list[int], top: int) -> dict[int, int]:
        """Return size → how many sets to compute, of the `set_counts` of each size from 2."""
        budget, feature_coalitions = self.total / self._pass_count, 2 * len(self.evaluator.is_used) + 2
        if sum(set_counts) + feature_coalitions > budget / self._exact_cost:
            budget *= 1 - SCREENING_FRACTION
        count = budget / self._exact_cost - feature_coalitions
        if count < min(MIN_EXACT_SETS, sum(set_counts), sum(set_counts[:1]) + MIN_LARGER_SETS):
            count = budget / min(self._exact_cost, PLANNED_DRAWS) - feature_coalitions
        return divide_coalitions(count, set_counts, top)

    def limit_draws(self, affordable_count: float, min_count: int) -> int:
        available_count = (self.baseline_count // GROUP_COUNT if self._has_groups else self.baseline_count) - 1
        return min(max(int(affordable_count), min_count), MAX_DRAWS, available_count) // 2 * 2

    def fit_design(self, design: Design, row_count: int) -> tuple[Design, int]:
        """Return the final pass's design, with draws if all baselines cost too much, and its number of rows."""
        budget = max(self.total - self.spent, 0) / self._pass_count
        if budget >= self._exact_cost * self.evaluator.count_coalitions(design):
            return design, row_count
        if self._has_groups:
            design = self._add_draws(design, budget, budget / row_count)
        row_cost = self.evaluator.count_row_values(design)
        affordable_count = max(int(budget / row_cost), 0 if self.per_row else MIN_DEFAULT_ROWS)
        if affordable_count < (min_count := min(row_count, MIN_ROWS)):
            required = (self.spent + min_count * row_cost * self._pass_count) / (1 - SCREENING_FRACTION)
            raise SynergyError(
                f"`budget` is {self.per_row:,} calls a row, too few for {design.family.feature_count:,} features. "
                f"Raise it to {int(required / self.row_count) + 1:,}, or remove it."
            )
        return design, min(row_count, affordable_count)

    def _add_draws(self, design: Design, budget: float, row_budget: float) -> Design:
        """Where the sets have most of the coalitions, the features get half of `budget` for separate draws."""
        feature_count, min_count = design.family.feature_count, MIN_LOSS_DRAWS if self.has_loss else MIN_DRAWS
        coalition_count = self.evaluator.count_coalitions(design)
        feature_coalitions = self.evaluator.count_coalitions(replace(design, family=SetFamily(feature_count)))
        # The noise of `h2_total` grows with the features. Draws lower it, but must leave many more rows than draws.
        balanced_count = int((budget / feature_coalitions) ** 0.5 / 4)
        min_feature_count = max(min(feature_count, PREFERRED_FEATURE_DRAWS, balanced_count), min_count)
        if coalition_count <= 2 * feature_coalitions:
            return replace(design, draw_count=self.limit_draws(row_budget / coalition_count, min_feature_count))
        draws = self.limit_draws(row_budget / 2 / coalition_count, min_count)
        affordable_count = (row_budget - draws * coalition_count) / feature_coalitions
        feature_draws = self.limit_draws(affordable_count, max(min_feature_count, draws))
        return replace(design, draw_count=draws, feature_draw_count=feature_draws if feature_draws > draws else None)

"""Exact components of additive terms and of products, in time linear in the rows plus the baselines."""

from collections.abc import Iterator, Sequence
from threading import Lock

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints, Tensors, count_rows, split_range, take_rows
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.parallel import parallel_map, report_progress
from synergy_cli.decomposition.coalition_evaluator import CoalitionEvaluator, Coalitions
from synergy_cli.decomposition.components import Components, Design, Evaluator
from synergy_cli.model.structure.terms import AdditiveTerms, ProductTerms

BLOCK_VALUES = 2**18
MAX_EXPONENTS = 2**22
"""[row, term, feature] values in memory at once."""
FLOPS_PER_EXPONENTIAL = 100
REFERENCE_ROWS = 64


class AdditiveEvaluator(Evaluator):
    """A feature's component is its terms less their mean over the background. No term may read a fixed column."""

    name = "additive"

    def __init__(self, terms: AdditiveTerms, targets: Sequence[int], feature_count: int) -> None:
        self.terms, self.weights, self.feature_count = terms, terms.weights[:, targets], feature_count
        self._components = np.array([1 + features[0] if len(features) else 0 for features in terms.features])
        self._means: tuple[object, Floats] = None, np.zeros(0)
        self._lock = Lock()

    def _compute_effects(self, tensors: Tensors) -> Floats:
        """Return [1 + feature, target, row]: the sum of each feature's terms, after that of the constant ones."""
        effects = np.zeros((1 + self.feature_count, self.weights.shape[1], count_rows(tensors)))
        for rows in split_range(count_rows(tensors), MAX_EXPONENTS // self.weights.size):
            values = self.terms.compute_values(take_rows(tensors, rows)).T
            np.add.at(effects[..., rows], self._components, self.weights[..., None] * values[:, None])
        return effects

    def add_components(self, components: Components, design: Design, inputs: InputBatch) -> None:
        with self._lock:
            if (key := (design.background, design.seed)) != self._means[0]:
                sums = [
                    self._compute_effects(take_rows(inputs.baselines, group)).sum(axis=-1) for group in design.groups
                ]
                self._means = key, np.tensordot(design.group_weights, np.array(sums), 1)[..., None]
            means = self._means[1]
        changes = -means
        changes[:, 0] += means.sum(axis=1)
        components.values[: 1 + self.feature_count] += self._compute_effects(inputs.rows) + changes[0]
        if components.deviations is not None:
            components.deviations[:, : 1 + self.feature_count] += changes[1:]

    def estimate_row_flops(self, design: Design) -> float:
        return FLOPS_PER_EXPONENTIAL * self.weights.size


class ProductEvaluator(CoalitionEvaluator):
    """Terms exp(Σ_j a_j(x_j)). Under a coalition, each is a factor from the row times one from the baseline."""

    name = "products"
    is_factorized = True

    def __init__(self, terms: ProductTerms, targets: Sequence[int], is_used: Bools, reference: Tensors) -> None:
        super().__init__(len(targets), is_used, FLOPS_PER_EXPONENTIAL * len(terms))
        self.forms = terms.forms
        self._shifts: Floats = np.zeros(1)
        # Each factor is scaled to at most about 1, so that none overflows where the product doesn't.
        self._shifts = self._compute_exponents(take_rows(reference, slice(REFERENCE_ROWS))).max(axis=1, keepdims=True)
        self.weights = terms.weights[:, targets] * np.exp(terms.forms.bias + self._shifts.sum(axis=(0, 1)))[:, None]
        self._means: tuple[object, Floats] = None, np.zeros(0)

    def _compute_exponents(self, tensors: Tensors) -> Floats:
        """Return [feature + 1, row, term]. The last is for the fixed columns."""
        exponents = np.zeros((len(self.is_used) + 1, count_rows(tensors), len(self.forms.bias)))
        exponents[self.forms.summand_features, :, self.forms.summand_terms] = self.forms.compute_summands(tensors).T
        exponents -= self._shifts
        return exponents

    def _iter_factors(self, tensors: Tensors, masks: Bools, reads_row: bool) -> Iterator[tuple[slice, slice, Floats]]:
        """Yield blocks of rows and of coalitions, with the factors [coalition, row, term] on one side."""
        selectors = np.column_stack([masks == reads_row, np.full(len(masks), reads_row)]).astype(np.float64)
        for rows in split_range(count_rows(tensors), min(MAX_EXPONENTS // self._shifts.size, REFERENCE_ROWS)):
            exponents = self._compute_exponents(take_rows(tensors, rows))
            for span in split_range(len(masks), max(BLOCK_VALUES // exponents[0].size, 16)):
                yield rows, span, np.exp(np.tensordot(selectors[span], exponents, 1))
            report_progress()

    def _evaluate_pairs(self, coalitions: Coalitions, inputs: InputBatch, draws: Ints) -> Floats:
        values = np.empty((len(coalitions.masks), self.target_count, *draws.shape))
        for draw, indices in enumerate(draws.T):
            sides = (
                self._iter_factors(inputs.rows, coalitions.masks, True),
                self._iter_factors(take_rows(inputs.baselines, indices), coalitions.masks, False),
            )
            for (rows, span, row_factors), (_, _, baseline_factors) in zip(*sides, strict=True):
                values[span, :, rows, draw] = (row_factors * baseline_factors @ self.weights).swapaxes(1, 2)
        return values

    def _add_exact_means(self, components: Components, coalitions: Coalitions, inputs: InputBatch) -> None:
        design, masks, term_count = coalitions.design, coalitions.masks, len(self.weights)
        key, (cached_key, means) = (design.background, design.seed, design.family.sets), self._means
        weights = design.group_weights[: 1 if components.deviations is None else None]
        if not (is_cached := key == cached_key and len(weights) == 1):
            means = np.empty((len(masks), term_count))
        values = np.empty((len(masks), self.target_count, len(inputs), len(weights)))

        def fill_block(block: slice) -> None:
            coefficients = means[block, :, None]
            if not is_cached:
                sums = np.zeros((len(design.groups), block.stop - block.start, term_count))
                for group_sums, group in zip(sums, design.groups, strict=True):
                    for _, span, factors in self._iter_factors(take_rows(inputs.baselines, group), masks[block], False):
                        group_sums[span] += factors.sum(axis=1)
                coefficients = np.moveaxis(sums, 0, -1) @ weights.T
                means[block] = coefficients[..., 0]
            for rows, span, factors in self._iter_factors(inputs.rows, masks[block], True):
                for target, term_weights in enumerate(self.weights.T):
                    values[block][span, target, rows] = factors @ (coefficients[span] * term_weights[:, None])

        parallel_map(fill_block, split_range(len(masks), max(BLOCK_VALUES // term_count, 64)))
        self._means = key, means
        components.add_means(coalitions.compute_components(values))

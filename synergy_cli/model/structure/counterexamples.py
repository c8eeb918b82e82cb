"""The search for a row and a baseline on which two features have a synergy."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

import numpy as np

from synergy_cli.core.arrays import Floats, Ints, Tensors, count_rows, flatten_rows, join_rows, split_range, take_rows
from synergy_cli.core.estimate import COVERAGE_SIGMAS
from synergy_cli.core.inputs import InputBatch
from synergy_cli.model.model import MISMATCH_SIGMAS, Model
from synergy_cli.model.structure.analysis import analyze_structure
from synergy_cli.model.structure.candidates import CandidatePool, evaluate_valid_points
from synergy_cli.model.structure.terms import TreeTerms
from synergy_cli.model.structure.threshold_search import ThresholdSearch

POOL_ROW_COUNT = 64
MAX_POOL_ELEMENTS = 2**14
"""In a wider input, such as an image, only observed values are combined."""
MIN_TRIALS, MAX_TRIALS = 8, 1024
MAX_TRIAL_ELEMENTS, MAX_TRIAL_FLOPS = 2**21, 2**32
"""The limits of one round of trials."""
MAX_REFINED_TRIALS = 4


@dataclass(frozen=True)
class Counterexample:
    """The two points differ only in the two features, so `synergy` is that of the pair. Each is [1, element]."""

    row: Tensors
    baseline: Tensors
    partner: int
    target: int
    synergy: float
    error: float


@dataclass(frozen=True)
class CounterexampleSearch:
    """Looks for a synergy of `feature` with one of `partners`. No point holds a value of a background's rows."""

    model: Model
    inputs: InputBatch
    """The run's first rows."""
    feature: int
    partners: Ints
    targets: Sequence[int]

    def search_rows(self, inputs: InputBatch) -> Counterexample | None:
        """Compare each row with the baseline, or under a background with the previous row."""
        rows = {name: flatten_rows(tensor) for name, tensor in inputs.rows.items()}
        if len(inputs.weights) > 1:
            return self._test_points(rows, take_rows(rows, np.arange(len(inputs)) - 1))
        baselines = {name: inputs.get_endpoints(name, np.arange(len(inputs)))[0] for name in rows}
        nearest = self._mix_points(rows, baselines, [self.feature, *self.partners])
        return self._test_points(nearest, baselines) or self._test_points(rows, baselines)

    def search_inputs(self) -> Counterexample | None:
        """Try inputs beyond the rows: first along the trees' paths, then at random."""
        with np.errstate(all="ignore"):
            results = (self._test_points(rows, baselines) for rows, baselines in self._iter_trials())
            return next(filter(None, results), None)

    @cached_property
    def _pool(self) -> CandidatePool:
        rows = take_rows(self.inputs.rows, slice(POOL_ROW_COUNT))
        return CandidatePool(rows, self.inputs.feature_index)

    def _iter_trials(self) -> Iterator[tuple[Tensors, Tensors]]:
        pool, rng, proto = self._pool, np.random.default_rng(0), self.model.proto
        element_count, sizes = len(pool.variables), [len(pool)]
        limit = min(MAX_TRIAL_ELEMENTS / element_count, MAX_TRIAL_FLOPS / self.model.cost.flops)
        count = int(np.clip(limit, MIN_TRIALS, MAX_TRIALS))
        # A Python function may raise on values unlike the data.
        if proto is not None and element_count <= MAX_POOL_ELEMENTS:
            for add_rows in (partial(pool.add_categories, proto), pool.add_multiples, pool.add_missing_values):
                add_rows()
                sizes.append(len(pool))
            searches = [ThresholdSearch(trees, pool, rng) for trees in analyze_structure(self.model, self.inputs).trees]
            values = pool.values
            # The first few paths nearly always suffice, and the cost is quadratic in their number.
            for path_count, search in product((MIN_TRIALS, count // max(len(searches), 2)), searches):
                rows, baselines = search.choose_points(self.feature, self.partners, max(path_count, MIN_TRIALS))
                yield pool.build_points(rows), pool.build_points(baselines)
                pool.values = values
        for size in dict.fromkeys(sizes):
            # Each trial draws its own fraction of the variables from the later rows, as one NaN may spoil a score.
            shape = (2, count, element_count)
            choices = rng.integers(np.where(rng.random(shape) < rng.random((count, 1)) ** 2, size, sizes[0]))
            yield pool.build_points(choices[0]), pool.build_points(choices[1])

    def _test_points(self, rows: Tensors, baselines: Tensors) -> Counterexample | None:
        baselines = self._mix_points(baselines, rows, [self.feature, *self.partners])
        for block in split_range(count_rows(rows), MAX_TRIAL_ELEMENTS // len(self._pool.variables)):
            synergies, sigmas = self._compute_synergies(self.model, take_rows(rows, block), take_rows(baselines, block))
            ratios = np.nan_to_num(abs(synergies) / sigmas, posinf=np.inf)
            for index in np.argsort(-ratios.max(axis=1), kind="stable")[:MAX_REFINED_TRIALS].tolist():
                point = slice(block.start + index, block.start + index + 1)
                if ratios[index].max() > MISMATCH_SIGMAS and (
                    counterexample := self._isolate_partner(take_rows(rows, point), take_rows(baselines, point))
                ):
                    return counterexample
        return None

    def _isolate_partner(self, row: Tensors, baseline: Tensors) -> Counterexample | None:
        """Bisect the partners in which the points differ, and confirm the last pair on the graph without shortcuts."""
        partners = self.partners
        while len(partners) > 1:
            # The synergy with all partners is the sum of those of these two pairs of points.
            halves = np.array_split(partners, 2)
            rows = join_rows([self._mix_points(baseline, row, halves[1]), row])
            baselines = join_rows([baseline, self._mix_points(row, baseline, halves[0])])
            half = int(np.nan_to_num(abs(self._compute_synergies(self.model, rows, baselines)[0])).max(axis=1).argmax())
            row, baseline = (take_rows(points, slice(half, half + 1)) for points in (rows, baselines))
            partners = halves[half]
        [synergies], [sigmas] = self._compute_synergies(self.model.get_reference_model(), row, baseline)
        index = int(np.nan_to_num(abs(synergies) / sigmas).argmax())
        if not abs(synergies[index]) > MISMATCH_SIGMAS * sigmas[index]:
            return None
        error = 2 * COVERAGE_SIGMAS * float(sigmas[index])  # Four values round independently.
        return Counterexample(row, baseline, int(partners[0]), self.targets[index], float(synergies[index]), error)

    def _compute_synergies(self, model: Model, rows: Tensors, baselines: Tensors) -> tuple[Floats, Floats]:
        """Return the synergy of the feature with all others together, and one score's rounding, as [point, target]."""
        mixed = [self._mix_points(*pair, [self.feature]) for pair in ((rows, baselines), (baselines, rows))]
        scores = self._compute_scores(model, join_rows([rows, baselines, *mixed])).reshape(4, count_rows(rows), -1)
        scores[~np.isfinite(scores)] = np.nan
        # Far from the data, large values may cancel, and round by more than the score shows.
        magnitudes = np.fmax(*(abs(self._pool.convert_to_numbers(points)) for points in (rows, baselines)))
        growth = np.nan_to_num(magnitudes * self._inverse_scales, posinf=0).max(axis=1, keepdims=True)
        sigmas = np.fmax(model.noise.compute_sigma(abs(scores).max(axis=0)), growth * self._typical_sigmas)
        return scores[0] + scores[1] - scores[2] - scores[3], sigmas

    def _compute_scores(self, model: Model, points: Tensors) -> Floats:
        def compute_scores(valid: Tensors) -> Floats:
            return model.compute_scores(self.inputs.to_model_inputs(valid), self.targets)

        return evaluate_valid_points(compute_scores, points, len(self.targets))

    @cached_property
    def _typical_sigmas(self) -> Floats:
        """[target]: the rounding on the first rows."""
        scores = self._compute_scores(
            self.model, take_rows(self._pool.values, slice(min(len(self.inputs), POOL_ROW_COUNT)))
        )
        return self.model.noise.compute_sigma(np.where(np.isfinite(scores), abs(scores), 0).max(axis=0))

    @cached_property
    def _inverse_scales(self) -> Floats:
        """[element]: 0 where only trees read it, as they compare it without arithmetic."""
        terms = [
            group for group in analyze_structure(self.model, self.inputs).terms if not isinstance(group, TreeTerms)
        ]
        features = {id(item): item for group in terms for item in group.features}.values()
        return np.isin(self._pool.features, np.concatenate([np.zeros(0, int), *features])) / self._pool.scales

    def _mix_points(self, source: Tensors, others: Tensors, features: Sequence[int] | Ints) -> Tensors:
        """Return points with `features` from `source`, and the other elements from `others`."""
        masks = {name: np.isin(index, features) for name, index in self.inputs.feature_index.items()}
        return {name: np.where(masks[name], source[name], others[name]) for name in source}

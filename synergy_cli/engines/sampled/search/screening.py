"""Screening: a growing random sample, group tests, and two models of the game that propose the candidates."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints
from synergy_cli.core.top_sets import select_top_sets
from synergy_cli.engines.sampled.model_selection import MIN_PAIRS_PER_WEIGHT
from synergy_cli.engines.sampled.search import group_testing
from synergy_cli.engines.sampled.search.cached_game import CachedGame
from synergy_cli.engines.sampled.search.dense_screening import DenseEstimator, measure_pair_energy
from synergy_cli.engines.sampled.search.pair_process import PairProcess
from synergy_cli.engines.sampled.search.paired_sample import PairedSample
from synergy_cli.engines.sampled.search.relations import Relation
from synergy_cli.engines.sampled.search.sparse_regression import Basis, SparseRegression
from synergy_cli.engines.sampled.search.synergy_model import SynergyModel
from synergy_cli.engines.sampled.sparse import Term
from synergy_cli.engines.sampled.strata import to_parity_components

PRIOR_DENSITIES, SPARSE_DENSITIES = ([0, 1], [0.15, 0.5]), ([0, 0.12, 1], [0, 0.45, 0.5])
"""Quantiles of a coalition's density. Terms are best recovered at ½, but a game may saturate there."""
FIRST_FRACTION, PRIOR_FRACTION, SPARSE_FRACTION = 0.3, 0.4, 0.7
"""Of the budget: the first sample, and all of a sparse screening, with a prior and without."""
DENSE_FRACTIONS = 0.7, 0.55
"""Of the budget: all of a dense screening, without a prior and with one."""
MAX_DENSE_FRACTION, MLP_PAIRS_PER_PLAYER = 0.8, 2 * MIN_PAIRS_PER_WEIGHT
"""A dense screening takes up to this much of the budget, if its sample then suffices for the network surrogate."""
WIDE_DENSE_FRACTION = 0.5
"""Of the budget: the sparse screening of a dense game that has no dense estimator."""
PILOT_PAIRS, MIN_DENSITY_TEST_BUDGET = 24, 2000
MIN_DENSE_ENERGY = 0.03
"""A game is dense if pairs of typical strength would make up this fraction of its even component's variance."""
SINGLES_FRACTION, OPTIONAL_SINGLES_FRACTION = 0.4, 0.1
"""Of the budget, that v({i}) of all players may take: if single features are asked for, and if not."""
MAX_FIRST_PAIRS, MAX_PAIRS, MAX_MASK_ELEMENTS = 256, 3072, 2**23
SAMPLE_GROWTH = 1.5
FIT_ROUNDS, TEST_FIT_ROUNDS = 10, 2
MAX_PROCESS_PAIRS, MAX_PROCESS_PLAYERS = 640, 400
MAX_FAILED_TESTS, MAX_TESTS = 2, 64
MIN_TEST_GAIN = 0.15
"""A group test fails unless its set's squared difference exceeds this multiple of the even residual's variance."""
MIN_FIT_GAIN = 0.02
"""A strong set that removes less of the residual variance is taken for part of a larger one."""
EMPTY_TEST_WEIGHT = 0.2
"""A test that finds no difference takes few calls, and counts as this much of a failure."""
EXACT_VARIANCE_RATIO = 30
"""A residual variance within this multiple of the rounding's leaves nothing to find."""
FINAL_THRESHOLD_FACTOR = 2.0
"""Doubtful terms help to reach an exact fit. Short of one, the process estimates them better."""
MIN_RELATIVE_IMPORTANCE = 0.3
"""Of a player outside the sparse model, to the mean."""
MAX_SPARSE_LOSS_RATIO = 0.3
"""With a prior, the sparse model is kept only below this ratio of its held-out loss to that of the process alone."""
STALLED_FRACTION = 0.4
"""A first regression that leaves more of the variance than this is followed by group tests."""


@dataclass(frozen=True)
class ScreenedGame:
    """One target's mean over some baselines. With an `anchor`, it is that player's marginal contribution instead."""

    game: CachedGame
    target: int
    baselines: Ints
    weights: Floats
    anchor: Term = ()

    @property
    def calls_per_value(self) -> int:
        return len(self.baselines) * (1 + len(self.anchor))

    @property
    def noise_std(self) -> float:
        return float(self.game.rounding_std[self.target] * (1 + len(self.anchor)))

    def evaluate(self, masks: Bools) -> Floats:
        if not self.anchor:
            return self.game.evaluate_mean(self.baselines, self.weights, masks)[:, self.target]
        is_anchor, plain = np.isin(np.arange(self.game.player_count), self.anchor), replace(self, anchor=())
        return plain.evaluate(masks | is_anchor) - plain.evaluate(masks & ~is_anchor)


class Screening:
    """Screenings with equal `sample_seed` share their samples' calls."""

    def __init__(
        self,
        game: ScreenedGame,
        relations: Sequence[Relation],
        max_calls: int,
        sample_seed: Sequence[int],
        rng: np.random.Generator,
        dense_estimator: DenseEstimator | None = None,
    ) -> None:
        self.dense_estimator = dense_estimator
        self.is_dense: bool | None = None
        """None if the density was not tested."""
        self.game, self.relations, self.rng, self.sample_rng = game, relations, rng, np.random.default_rng(sample_seed)
        self.player_count = n = game.game.player_count
        self.budget, self._first_call_count = max_calls // game.calls_per_value, game.game.call_count
        self.has_prior = any(relation.variance_ratio > 2 for relation in relations)
        self.sample = PairedSample(np.empty((0, n), bool), np.empty((2, 0)))
        self.proposals: dict[Term, float] = {}
        """Sets outside `model` that may interact, each with one of its discrete derivatives."""
        self.model, self._terms = SynergyModel(), list[Basis]()
        self.process: PairProcess | None = None
        """Of the game less `model`, on `process_players`. None if `model` is exact."""
        self.process_players = np.arange(n)
        self.dense_estimate: tuple[Floats, Floats] | None = None
        """The mean and the variance [set], if `dense_estimator` screened the game."""
        self.total_variances: Floats = np.ones(2)
        self.held_out_variances: Floats = np.ones(2)
        """[parity]: of the residual on unseen coalitions, and of the game. Both are net of the coalition's size."""

    @property
    def unexplained_fraction(self) -> float:
        return min(float(self.held_out_variances.sum() / self.total_variances.sum()), 1) if self.process else 0.0

    @property
    def unexplained_interaction_fraction(self) -> float:
        """Of one parity, as main effects dominate `unexplained_fraction`."""
        return self._compute_residual_fraction(self.held_out_variances) if self.process else 0.0

    def run(self, importances: Floats, needs_singles: bool, needs_pairs: bool) -> None:
        if self.dense_estimator or (self.budget >= MIN_DENSITY_TEST_BUDGET and not self.has_prior):
            self.is_dense = self._test_density()
        if self.dense_estimator and self.is_dense:
            self._screen_dense(self.dense_estimator, importances)
        else:
            self._screen_sparse(importances, needs_singles, needs_pairs)

    def _test_density(self) -> bool:
        """Return whether most pairs interact."""
        self._grow_sample(PILOT_PAIRS)
        if self._is_exact(self.total_variances[:1]):
            return False
        energy = measure_pair_energy(self.game.evaluate, self.player_count, 20 * self.game.noise_std, self.sample_rng)
        return bool(energy > MIN_DENSE_ENERGY * self.total_variances[0])

    def _screen_dense(self, estimator: DenseEstimator, importances: Floats) -> None:
        pair_count = int(self._count_remaining(DENSE_FRACTIONS[self.has_prior]) / 2)
        if (mlp_pairs := MLP_PAIRS_PER_PLAYER * self.player_count) <= self._count_remaining(MAX_DENSE_FRACTION) / 2:
            pair_count = max(pair_count, mlp_pairs)
        sample = estimator.sample_coalitions(self.player_count, pair_count, self.sample_rng)
        values = self._add_pairs(sample.masks)
        self.dense_estimate = estimator.estimate_sets(sample, values, self.game.noise_std, self.rng)
        indices = np.sort(self.sample_rng.permutation(len(self.sample))[:MAX_PROCESS_PAIRS])
        self.process = PairProcess(self.sample.take_pairs(indices), self.relations, importances)
        self.held_out_variances = self.process.compute_held_out_variances()

    def _screen_sparse(self, importances: Floats, needs_singles: bool, needs_pairs: bool) -> None:
        n, max_pairs = self.player_count, min(MAX_PAIRS, MAX_MASK_ELEMENTS // self.player_count)
        self._grow_sample(max(min(int(FIRST_FRACTION * self.budget / 2), MAX_FIRST_PAIRS) - len(self.sample), 1))
        even, odd = self._fit_regression(FIT_ROUNDS)
        max_singles = SINGLES_FRACTION if needs_singles else OPTIONAL_SINGLES_FRACTION if odd > 4 * even else 0
        if n < max_singles * self.budget:
            values = self.game.evaluate(np.eye(n + 1, n, -1, bool))
            self.sample = replace(self.sample, main_effects=values[1:] - values[0])
            self._fit_regression(FIT_ROUNDS)
        fraction = PRIOR_FRACTION if self.has_prior else WIDE_DENSE_FRACTION if self.is_dense else SPARSE_FRACTION
        is_last = False
        while not is_last:
            is_stalled = self._compute_residual_fraction(self.regression.variances) > STALLED_FRACTION
            if needs_pairs and (is_stalled or len(self.sample) > MAX_FIRST_PAIRS):
                self._run_group_tests(fraction)
            seen_count = len(self.sample)
            remaining_count = min(int(self._count_remaining(fraction) / 2), max_pairs - seen_count)
            new_count = int((SAMPLE_GROWTH - 1) * seen_count)
            is_last = remaining_count < 1.5 * new_count
            self._grow_sample(max(remaining_count if is_last else new_count, seen_count // 8))
            residual = self.sample.remove_trend(self.sample.subtract_model(self.model).components)
            self.held_out_variances = (residual[:, seen_count:] ** 2).mean(axis=1)
            self._fit_regression(FIT_ROUNDS)
            if self._is_exact(self.held_out_variances):
                return
        self._fit_process(importances)

    def _compute_residual_fraction(self, variances: Floats) -> float:
        parity = int(self._is_exact(self.total_variances[:1]))  # the even one, unless the game is odd
        return float(variances[parity] / (self.total_variances[parity] or 1))

    def _count_remaining(self, fraction: float) -> float:
        return fraction * self.budget - (self.game.game.call_count - self._first_call_count) / self.game.calls_per_value

    def _is_exact(self, variances: Floats) -> bool:
        atol = EXACT_VARIANCE_RATIO * self.game.noise_std**2 + 1e-14 * self.total_variances.sum()
        return bool(variances.max() <= atol)

    def _grow_sample(self, pair_count: int) -> None:
        uniforms = self.sample_rng.random((pair_count, 1 + self.player_count), np.float32)
        masks = uniforms[:, 1:] < np.interp(uniforms[:, :1], *PRIOR_DENSITIES if self.has_prior else SPARSE_DENSITIES)
        self._add_pairs(masks)

    def _add_pairs(self, masks: Bools) -> Floats:
        """Return the values [side, pair] of `masks` and their complements."""
        values = self.game.evaluate(np.concatenate([masks, ~masks])).reshape(2, -1)
        components = to_parity_components(*values)
        sample = PairedSample(
            np.concatenate([self.sample.masks, masks]), np.hstack([self.sample.components, components])
        )
        self.total_variances = (sample.remove_trend(sample.components) ** 2).mean(axis=1)
        self.sample = replace(sample, main_effects=self.sample.main_effects)
        return values

    def _fit_regression(self, round_count: int) -> Floats:
        """Return the residual's variances [parity]."""
        self.regression = SparseRegression(self.sample, self._terms, self.proposals, self.game.noise_std)
        self.regression.improve_terms(round_count, self.rng)
        self._terms, self.model = self.regression.terms, self.regression.build_model()
        return self.regression.variances

    def _run_group_tests(self, fraction: float) -> None:
        """Test the residual for as long as that finds strong sets."""
        n, failure_count, atol = self.player_count, 0.0, 20 * self.game.noise_std

        def evaluate_residual(masks: Bools) -> Floats:
            return self.game.evaluate(masks) - self.model.predict(masks)

        def can_afford(size: int) -> bool:
            return group_testing.count_test_calls(n, size) + len(self.sample) / 4 <= self._count_remaining(fraction)

        while failure_count < MAX_FAILED_TESTS and len(self.proposals) < MAX_TESTS and can_afford(2):
            if self._is_exact(variances := self.regression.variances):
                break
            detected = group_testing.find_pair(evaluate_residual, n, atol, self.rng)
            failure_count += 1 if detected else EMPTY_TEST_WEIGHT
            while detected:
                is_new, self.proposals[detected.members] = detected.members not in self.proposals, detected.difference
                is_explained = self._fit_regression(TEST_FIT_ROUNDS).prod() < (1 - MIN_FIT_GAIN) * variances.prod()
                is_strong = detected.difference**2 > MIN_TEST_GAIN * max(variances[0], 0.1 * self.total_variances[0])
                if is_new and is_strong:
                    failure_count = 0
                size = len(detected.members) + 1
                if is_explained or not is_strong or self.has_prior or size > min(4, n) or not can_afford(size):
                    break
                detected = group_testing.extend_set(evaluate_residual, detected, atol, self.rng)

    def _fit_process(self, importances: Floats) -> None:
        """Fit the process to the sparse model's residual, or to the game if that model is of little use."""
        self.proposals = self.model.synergies | self.proposals
        for _ in range(3):  # the residual variance, and so the thresholds, grow with each removal
            self.regression.remove_terms(FINAL_THRESHOLD_FACTOR)
        self.model = self.regression.build_model()
        sample, strengths = self.sample.take_pairs(slice(MAX_PROCESS_PAIRS)), np.zeros(self.player_count)
        for term, synergy in self.model.synergies.items():
            strengths[list(term)] += synergy**2
        effects = self.sample.main_effects
        if effects is None:
            effects = self.regression.residual[1] @ self.sample.centered_masks * 4 / len(self.sample)
        players = self.process_players = np.sort(
            select_top_sets((strengths + effects**2) * importances, MAX_PROCESS_PLAYERS)
        )
        relations = [relation.select_players(players) for relation in self.relations]

        def fit_process(sample: PairedSample, importances: Floats) -> PairProcess:
            return PairProcess(
                PairedSample(sample.masks[:, players], sample.components), relations, importances[players]
            )

        if self.has_prior or not self.model.synergies:
            self.process = fit_process(sample, importances)
            variances = self.process.compute_held_out_variances()
            if not self.model.synergies or self.held_out_variances[0] > MAX_SPARSE_LOSS_RATIO * variances[0]:
                self.model, self.held_out_variances = SynergyModel(), variances
                return
        magnitudes = np.sqrt(strengths)
        importances = importances * (magnitudes + MIN_RELATIVE_IMPORTANCE * magnitudes.mean())
        self.process = fit_process(sample.subtract_model(self.model), importances)

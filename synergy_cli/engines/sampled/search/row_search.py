"""One explanation: screen, race the candidates, and confirm the finalists."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.core.selection import Selection
from synergy_cli.engines import budgets
from synergy_cli.engines.sampled.search import planning
from synergy_cli.engines.sampled.search.cached_game import CachedGame
from synergy_cli.engines.sampled.search.candidates import Candidates, Priors, build_control, list_priors
from synergy_cli.engines.sampled.search.confirmation import MIN_REPLICATES, SetEstimates, confirm_sets
from synergy_cli.engines.sampled.search.dense_screening import DenseEstimator, can_estimate_all_sets
from synergy_cli.engines.sampled.search.differences import DifferenceSampler
from synergy_cli.engines.sampled.search.gradient_screening import Slopes, list_pair_priors
from synergy_cli.engines.sampled.search.racing import select_finalists
from synergy_cli.engines.sampled.search.relations import Relation
from synergy_cli.engines.sampled.search.screening import SPARSE_FRACTION, ScreenedGame, Screening
from synergy_cli.engines.sampled.search.synergy_model import SynergyModel
from synergy_cli.engines.sampled.sparse import Term
from synergy_cli.methods.base import MethodOrder

CONFIRM_FRACTION, SPARSE_CONFIRM_FRACTION, MAX_SPARSE_CONFIRM_FRACTION = 0.35, 0.1, 0.22
"""Of the budget. With an accurate sparse model as the control variate, few contexts suffice."""
DENSE_CONFIRM_FRACTION = 0.15
"""After a dense screening, whose finalists are stronger for each call that it gets."""
UNEXPLAINED_RANGE = 0.2, 1.0
"""Over these fractions of the interactions' variance, the confirmation grows from its sparse fraction."""
GRADIENT_FRACTION = 0.4
"""Of the budget. It comes out of the screening's part."""
NAMED_IMPORTANCE = 4.0
"""The prior importance of a player that `involving` names."""
CALLS_PER_SCREENED_BASELINE = 2000


@dataclass(frozen=True)
class RowSearch:
    """`selection` and `relations` index the players of `game`."""

    game: CachedGame
    selection: Selection
    relations: Sequence[Relation]
    tolerance: float
    seed: Sequence[int]
    slopes: Sequence[Slopes] = ()
    """[target], if the model's gradient suits the screening."""
    fit_flop_budget: float = budgets.FULL_FIT_FLOPS
    """Of the dense estimator, for each method and target."""

    def find_sets(
        self, method_order: MethodOrder, target: int, budget: int, rng: np.random.Generator
    ) -> tuple[SetEstimates, float]:
        """Return the estimates, and the unexplained fraction of the variance: NaN if there was no screening."""
        game, selection, n = self.game, self.selection, self.game.player_count
        end, top = game.call_count + budget, planning.count_reported_sets(selection, n, method_order.order)
        sampler, unexplained = DifferenceSampler(game, target, method_order, SynergyModel(), rng), np.nan
        fraction, reserve = CONFIRM_FRACTION, planning.count_confirmation_calls(selection, method_order, n)
        if planning.needs_screening(selection, n, method_order.order):
            priors, control, unexplained, fraction = self._screen_sets(
                method_order, target, min(budget, (budget - reserve) * 5 // 4), rng
            )
            sampler = DifferenceSampler(game, target, method_order, control, rng)
            if len(Candidates.from_priors(priors, selection).sets) < top:  # the others look alike, so any will do
                priors = dict.fromkeys(self._list_sets(method_order, top), (0.0, 0.0)) | priors
        else:
            sets = self._list_sets(method_order)
            priors = dict.fromkeys(sets, (0.0, 0.0)) if len(sets) <= top else _measure_priors(sets, sampler)
        candidates = Candidates.from_priors(priors, selection)
        finalists = select_finalists(candidates, sampler, top, end - max(int(fraction * budget), reserve))
        sets = [candidates.sets[index] for index in finalists]
        prior_variances = None if np.isnan(unexplained) else candidates.variances[finalists]
        return confirm_sets(sets, sampler, prior_variances, end, self.tolerance), unexplained

    def _list_sets(self, method_order: MethodOrder, limit: int | None = None) -> list[Term]:
        table = self.selection.list_sets(self.game.player_count, method_order.order, limit)
        return [tuple(members[members >= 0].tolist()) for members in table]

    def _screen_sets(
        self, method_order: MethodOrder, target: int, budget: int, rng: np.random.Generator
    ) -> tuple[Priors, SynergyModel, float, float]:
        """Return the priors, the control variate, the unexplained variance, and the confirmation's fraction."""
        game, n, anchors = self.game, self.game.player_count, planning.list_anchors(self.selection)
        budget //= len(anchors)
        baselines: Ints = np.arange(len(game.weights))
        weights = game.weights
        count = max(budget // (CALLS_PER_SCREENED_BASELINE + n), min(budget // planning.MIN_SCREENING_CALLS // 2, 4), 1)
        if is_subsampled := count < len(weights):
            baselines = game.sample_baselines(count, np.random.default_rng([*self.seed, 0]))
            weights = np.full(count, 1 / count)
        has_estimator = not anchors[0] and can_estimate_all_sets(method_order, n, budget // len(baselines))
        estimator = DenseEstimator(method_order, self.fit_flop_budget) if has_estimator else None
        uses_gradients = bool(self.slopes) and not (anchors[0] or estimator) and method_order.order > 1
        gradient_calls = int(GRADIENT_FRACTION * budget) if uses_gradients else 0
        priors: Priors = {}
        synergies: dict[Term, float] = {}
        fractions, confirm_fractions = [], []
        for anchor in anchors:
            screened = ScreenedGame(game, target, baselines, weights, anchor)
            max_calls = budget - int(gradient_calls / SPARSE_FRACTION)
            screening = Screening(screened, self.relations, max_calls, [*self.seed, 1], rng, estimator)
            needs_singles = self.selection.min_size == 1 and not anchor
            screening.run(self._list_importances(anchor), needs_singles, method_order.order > 1 + len(anchor))
            pair_priors: Priors = {}
            if gradient_calls and screening.process:
                sampler = DifferenceSampler(game, target, method_order, SynergyModel(), rng)
                pair_priors = list_pair_priors(self.slopes[target], sampler, gradient_calls)
            priors |= list_priors(screening, method_order, self.selection, pair_priors)
            synergies |= build_control(screening).synergies
            fractions.append(screening.unexplained_fraction)
            confirm_fractions.append(_choose_confirm_fraction(screening, bool(pair_priors)))
        if is_subsampled:
            priors = {members: (mean, variance + mean**2 / count) for members, (mean, variance) in priors.items()}
        if anchors[0] and self.selection.min_size == 1:
            priors |= _measure_priors(anchors, DifferenceSampler(game, target, method_order, SynergyModel(), rng))
        return priors, SynergyModel(synergies), max(fractions), max(confirm_fractions)

    def _list_importances(self, anchor: Term) -> Floats:
        """Return [player]: the prior importance."""
        importances = np.ones(self.game.player_count)
        if not anchor:
            importances[list(self.selection.involving or ())] = NAMED_IMPORTANCE
        for relation in self.relations if anchor else ():
            importances[relation.pairs[(relation.pairs == anchor).any(axis=1)]] += relation.variance_ratio
        return importances


def _choose_confirm_fraction(screening: Screening, has_gradients: bool) -> float:
    if screening.dense_estimate:
        return DENSE_CONFIRM_FRACTION
    if has_gradients or not screening.model.synergies:
        return CONFIRM_FRACTION
    if screening.is_dense is None:  # the budget is too small to take calls from the race
        return SPARSE_CONFIRM_FRACTION
    fractions = SPARSE_CONFIRM_FRACTION, MAX_SPARSE_CONFIRM_FRACTION
    return float(np.interp(screening.unexplained_interaction_fraction, UNEXPLAINED_RANGE, fractions))


def _measure_priors(sets: list[Term], sampler: DifferenceSampler) -> Priors:
    """Return priors from a few replicates, for sets that no screening ranks."""
    replicates = sampler.measure_replicates(sets, (np.arange(MIN_REPLICATES) + 0.5) / MIN_REPLICATES)
    means, squares = replicates.mean(axis=0), (replicates**2).mean(axis=0)
    return dict(zip(sets, zip(means, (squares + squares.mean()) / (2 * MIN_REPLICATES), strict=True), strict=True))

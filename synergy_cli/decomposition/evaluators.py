"""The choice of evaluators for a model, and the check of their shortcuts on the user's rows."""

from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from threading import Lock
from weakref import WeakKeyDictionary

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Tensors, count_rows, take_rows
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.decomposition.coalition_evaluator import CallEvaluator
from synergy_cli.decomposition.components import Evaluator
from synergy_cli.decomposition.set_family import InteractionGraph
from synergy_cli.decomposition.term_evaluators import AdditiveEvaluator, ProductEvaluator
from synergy_cli.decomposition.tree_evaluator import TreeEvaluator
from synergy_cli.engines.base import EngineContext
from synergy_cli.engines.planner import Planner
from synergy_cli.model.model import MISMATCH_SIGMAS
from synergy_cli.model.structure import term_models
from synergy_cli.model.structure.analysis import analyze_structure
from synergy_cli.model.structure.proofs import prove_interactions
from synergy_cli.model.structure.terms import AdditiveTerms, ProductTerms, Structure, Terms, TreeTerms

_cache: WeakKeyDictionary[Planner, dict[Strategy, Summands]] = WeakKeyDictionary()
_lock = Lock()


@dataclass(frozen=True)
class Strategy:
    """All that a worker needs to build the same evaluators."""

    targets: tuple[int, ...]
    order: int
    engine: str
    has_shortcuts: bool = True

    def get_summands(self, planner: Planner, inputs: InputBatch) -> Summands:
        with _lock:
            built = _cache.setdefault(planner, {})
            if self not in built:
                built[self] = Summands(self, (planner if self.has_shortcuts else planner.fallback).context, inputs)
            return built[self]

    def predict_rows(self, planner: Planner, inputs: InputBatch) -> tuple[Floats, Bools]:
        with np.errstate(all="ignore"):
            return self.get_summands(planner, inputs).predict_rows(inputs.rows)


class Summands:
    """The model as a sum, with one evaluator for each summand."""

    def __init__(self, strategy: Strategy, context: EngineContext, inputs: InputBatch) -> None:
        self.strategy, self.context, self.model = strategy, context, context.model
        self.feature_count, self.structure = inputs.feature_count, None
        self.evaluators: list[Evaluator] = []
        self.offset: Floats = np.zeros(len(strategy.targets))
        """[target]: the constant that no evaluator has."""
        if strategy.engine == "tree" or (strategy.engine == "auto" and self.model.cost.tree_count):
            try:
                self.evaluators = [TreeEvaluator(context, strategy.targets, inputs, strategy.order)]
            except SynergyError:
                if strategy.engine == "tree":
                    raise
        if strategy.engine == "auto" and not self.evaluators:
            self.structure = analyze_structure(self.model, inputs)
            self._proof = prove_interactions(self.model, inputs, strategy.targets)
            self._add_term_evaluators(self.structure, inputs)
        if not self.evaluators:
            self.evaluators = [CallEvaluator(self.model, strategy.targets, self._find_used_features())]

    def _find_used_features(self) -> Bools:
        if self.structure:
            return self._proof.is_used
        return np.ones(self.feature_count, bool)

    def _add_term_evaluators(self, structure: Structure, inputs: InputBatch) -> None:
        """Add none if no term has an exact evaluator, as the model is then the fastest way to evaluate them all."""
        targets, is_used = self.strategy.targets, self._find_used_features()
        has_fixed = any(FIXED in feature_index for feature_index in inputs.feature_index.values())
        others: list[Terms] = []
        may_add_trees = len(structure.terms) > 1  # trees alone have been tried
        for terms in structure.terms:
            evaluator: Evaluator | None = None
            if isinstance(terms, AdditiveTerms) and not has_fixed:
                evaluator = AdditiveEvaluator(terms, targets, self.feature_count)
            elif isinstance(terms, TreeTerms) and may_add_trees:
                may_add_trees = False
                with suppress(SynergyError):
                    context = replace(self.context, model=term_models.create_term_model(self.model, terms))
                    evaluator = TreeEvaluator(context, targets, inputs, self.strategy.order)
            self.evaluators += [evaluator] if evaluator else []
            others += [] if evaluator else [terms]
        if len(others) == 1 and isinstance(others[0], ProductTerms):
            self.evaluators.append(ProductEvaluator(others[0], targets, is_used, self.context.probes))
        elif others and self.evaluators:
            is_read = np.isin(
                np.arange(self.feature_count), np.concatenate([item for terms in others for item in terms.features])
            )
            self.evaluators.append(
                CallEvaluator(term_models.create_term_model(self.model, others), targets, is_used & is_read)
            )
        if self.evaluators:
            self.offset = structure.offset[list(targets)]

    @cached_property
    def interactions(self) -> InteractionGraph:
        is_adjacent = np.full((self.feature_count, self.feature_count), self.structure is None)
        if self.structure is None:
            return InteractionGraph(is_adjacent, self.feature_count)
        is_adjacent[*self._proof.pairs.T] = True
        return InteractionGraph(is_adjacent, self._proof.max_order)

    def predict_rows(self, tensors: Tensors) -> tuple[Floats, Bools]:
        """Return the scores [row, target], NaN where the model fails, and [row]: whether a shortcut is wrong there."""
        model, targets = self.model, self.strategy.targets
        try:
            scores = model.compute_scores(tensors, targets)
        except RowError:
            if (middle := count_rows(tensors) // 2) == 0:
                return np.full((1, len(targets)), np.nan), np.zeros(1, bool)
            halves = [self.predict_rows(take_rows(tensors, half)) for half in (slice(middle), slice(middle, None))]
            return np.concatenate([half[0] for half in halves]), np.concatenate([half[1] for half in halves])
        is_wrong = model.find_mismatches(tensors, targets, scores)
        if self.structure and self.evaluators[0].name != CallEvaluator.name:
            sums, magnitudes = self.structure.compute_sums(tensors, targets)
            tolerances = MISMATCH_SIGMAS * model.noise.compute_sigma(abs(scores).clip(magnitudes))
            is_wrong |= ~(abs(sums - scores) <= tolerances).all(axis=1)
        for trees in (item for item in self.evaluators if isinstance(item, TreeEvaluator)):
            expected = trees.model.compute_scores(tensors, targets) if self.structure else scores
            is_wrong |= trees.find_mismatches(tensors, expected)
        return scores, is_wrong & np.isfinite(scores).all(axis=1)

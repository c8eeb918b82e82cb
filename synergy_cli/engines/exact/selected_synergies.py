"""The synergies of selected sets, from the coalitions of their subsets alone."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints, split_range
from synergy_cli.core.estimate import COVERAGE_SIGMAS, InteractionEstimate
from synergy_cli.core.game import Game
from synergy_cli.core.members import PADDING, count_members, deduplicate_sets, expand_subsets
from synergy_cli.core.selection import Selection
from synergy_cli.engines.exact.enumeration import MASK_ELEMENTS, TABLE_ENTRIES
from synergy_cli.methods.base import Axiom, MethodOrder

MAX_TERMS = 2**22
"""Over all selected sets, the subsets that their synergies sum over."""


@dataclass(frozen=True)
class SynergyPlan:
    members: Ints
    """[set, width]"""
    coalitions: Ints
    """[coalition, width]: the distinct non-empty subsets of `members`."""
    term_coalitions: Ints
    """[term]. The terms of each set are adjacent, and start at its `term_starts`."""
    term_signs: Ints
    term_starts: Ints

    def count_coalitions(self, is_member: Bools | None = None) -> int:
        """Count the empty and the grand coalition too. With `is_member` [feature], only those features differ."""
        is_within = True if is_member is None else np.append(is_member, True)[self.coalitions].all(axis=1)
        return 2 + int(np.broadcast_to(is_within, len(self.coalitions)).sum())


@lru_cache(maxsize=8)
def plan_synergies(selection: Selection, feature_count: int, order: int) -> SynergyPlan | None:
    """Return None if `selection` has no set, or too many."""
    order = min(order, feature_count, max(map(len, selection.sets or ()), default=order))
    if not 0 < selection.count_sets(feature_count, order) << order <= MAX_TERMS:
        return None
    members = selection.list_sets(feature_count, order)
    terms, set_indices = expand_subsets(members)
    term_order = np.argsort(set_indices, kind="stable")
    terms, set_indices = terms[term_order], set_indices[term_order]
    coalitions, term_coalitions = deduplicate_sets(terms)
    signs = 1 - 2 * ((count_members(members)[set_indices] - count_members(terms)) % 2)
    return SynergyPlan(members, coalitions, term_coalitions, signs, np.searchsorted(set_indices, range(len(members))))


def compute_interactions(
    game: Game, method_orders: Sequence[MethodOrder], plan: SynergyPlan
) -> list[InteractionEstimate]:
    """Each of `method_orders` must give the planned sets their own synergies."""
    row_count, baseline_count, feature_count = game.is_active.shape
    is_active = np.pad(game.is_active.reshape(-1, feature_count), ((0, 0), (0, 1)), constant_values=True)
    values, errors = np.zeros((2, row_count, game.target_count, len(plan.members)))
    endpoints = np.zeros((row_count, game.target_count, 2))
    amplifications = COVERAGE_SIGMAS * np.sqrt(2.0 ** count_members(plan.members))
    for block in split_range(len(is_active), TABLE_ENTRIES // (len(plan.term_signs) * game.target_count)):
        pair_indices = np.arange(block.start, block.stop)
        rows, baselines = np.divmod(pair_indices, baseline_count)
        endpoint_values = game.evaluate_coalitions(pair_indices, np.repeat([[[False], [True]]], feature_count, axis=2))
        coalition_values = _evaluate_coalitions(game, pair_indices, plan.coalitions)
        terms = (coalition_values - endpoint_values[..., :1])[..., plan.term_coalitions] * plan.term_signs
        magnitude = np.maximum(abs(coalition_values).max(axis=-1), abs(endpoint_values[..., 0]))
        # A set with a null feature has exactly no synergy.
        weights = game.weights[baselines, None, None]
        set_weights = weights * is_active[block][:, plan.members].all(axis=-1)[:, None]
        np.add.at(values, rows, set_weights * np.add.reduceat(terms, plan.term_starts, axis=-1))
        np.add.at(errors, rows, set_weights * game.noise.compute_sigma(magnitude)[..., None] * amplifications)
        np.add.at(endpoints, rows, weights * endpoint_values)
    calls, is_converged = np.full(row_count, plan.count_coalitions() * baseline_count), np.ones(row_count, bool)
    prediction, baseline_prediction = endpoints[..., 1], endpoints[..., 0]
    estimate = InteractionEstimate(values, errors, prediction, baseline_prediction, calls, is_converged)
    gap = prediction - baseline_prediction - values.sum(axis=-1)
    omitted_sums = (gap if Axiom.COMPLETENESS in item.method.axioms else np.nan for item in method_orders)
    return [replace(estimate, members=plan.members, omitted_sum=omitted_sum) for omitted_sum in omitted_sums]


def _evaluate_coalitions(game: Game, pair_indices: Ints, coalitions: Ints) -> Floats:
    """Return [pair, target, coalition]."""
    feature_count, blocks = game.is_active.shape[-1], []
    for block in split_range(len(coalitions), MASK_ELEMENTS // feature_count):
        masks = np.zeros((block.stop - block.start, feature_count + 1), bool)
        np.put_along_axis(masks, coalitions[block], True, axis=1)
        blocks.append(game.evaluate_coalitions(pair_indices, masks[None, :, :PADDING]))
    return np.concatenate(blocks, axis=-1)

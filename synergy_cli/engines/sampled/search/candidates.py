"""Normal priors on the values of the sets that a screening proposes."""

from collections.abc import Mapping
from dataclasses import dataclass
from itertools import combinations, compress

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.core.members import PADDING, list_members, to_members
from synergy_cli.core.selection import Selection
from synergy_cli.core.top_sets import select_top_sets
from synergy_cli.engines.sampled.search.contexts import compute_size_weights
from synergy_cli.engines.sampled.search.differences import list_subsets
from synergy_cli.engines.sampled.search.screening import Screening
from synergy_cli.engines.sampled.search.synergy_model import SynergyModel
from synergy_cli.engines.sampled.sparse import Term
from synergy_cli.methods.base import MethodOrder

Priors = dict[Term, tuple[float, float]]
"""Set → mean and variance."""

MAX_PAIR_COUNT = 3000
JOINED_SET_COUNT = 24
"""Unions of this many strongest sets of each size are candidates of the next size."""
JOINED_VARIANCE_FRACTION = 0.25
"""Of the weaker set's second moment."""
PROCESS_RELATIVE_STD = 0.3
"""Of a mean. The process extrapolates from the sample's densities to the method's."""
PROCESS_WEIGHT = 0.4
"""Of the process in its mixture with the dense estimate."""
SPARSE_RELATIVE_VARIANCE = 0.2
"""Of a value's square, times the unexplained fraction: selected terms are overestimated."""


@dataclass(frozen=True)
class Candidates:
    sets: list[Term]
    means: Floats
    variances: Floats

    @classmethod
    def from_priors(cls, priors: Mapping[Term, tuple[float, float]], selection: Selection) -> Candidates:
        sets = list(compress(priors, selection.match_sets(to_members(priors))))
        return cls(sets, *np.array([priors[members] for members in sets], float).reshape(-1, 2).T)


def build_control(screening: Screening) -> SynergyModel:
    """Return the screening's sparse model as a model of the row's game."""
    anchor = screening.game.anchor
    return SynergyModel({_join_sets(term, anchor): value for term, value in screening.model.synergies.items()})


def list_priors(screening: Screening, method_order: MethodOrder, selection: Selection, pair_priors: Priors) -> Priors:
    """`pair_priors` come from gradients, and replace the screening's own."""
    anchor, order, sample = screening.game.anchor, method_order.order, screening.sample
    unexplained = screening.unexplained_fraction
    # The variance of one Fourier coefficient, if all the held-out residual were noise.
    coefficient_variance = screening.held_out_variances.min() / len(sample)
    priors = _predict_process(screening, method_order, selection)
    if screening.dense_estimate:
        priors = _mix_dense_estimate(priors, screening, method_order, selection)
    control = build_control(screening)
    if sample.main_effects is not None and not screening.process:
        singles = {_join_sets((player,), anchor): effect for player, effect in enumerate(sample.main_effects.tolist())}
        control = SynergyModel(control.synergies | singles)
    for members, value in control.compute_interactions(method_order).items():
        mean, variance = priors.get(members, (0, 0))
        variance += (
            4 ** (len(members) - len(anchor)) * coefficient_variance + SPARSE_RELATIVE_VARIANCE * unexplained * value**2
        )
        priors[members] = mean + value, variance
    for proposal, difference in screening.proposals.items() if screening.process else ():
        for members in list_subsets(full := _join_sets(proposal, anchor))[1:]:
            if len(members) <= order:
                priors.setdefault(members, (difference / 2 if members == full else 0, difference**2 / 4))
    priors |= pair_priors
    for size in range(3 + len(anchor), order + 1) if screening.process and not screening.dense_estimate else ():
        priors = _list_unions(priors, size) | priors
    if sample.main_effects is not None and method_order.is_synergy_at(1 + len(anchor), 2 * order):
        priors |= {
            _join_sets((player,), anchor): (effect, 0) for player, effect in enumerate(sample.main_effects.tolist())
        }
    return {members: prior for members, prior in priors.items() if len(members) <= order and {*anchor} < {*members}}


def _predict_process(screening: Screening, method_order: MethodOrder, selection: Selection) -> Priors:
    process, anchor, n = screening.process, screening.game.anchor, screening.player_count
    priors: Priors = {}
    for size in range(1 + len(anchor), min(2 + len(anchor), method_order.order, n) + 1) if process else ():
        assert process is not None
        players = screening.process_players
        moments = np.linspace(-1, 1, n + 1) ** np.arange(3)[:, None] @ compute_size_weights(method_order, size, n)
        if size == 1 + len(anchor):
            indices: Ints = np.arange(len(players))[:, None]
            means, variances = process.predict_mains(moments)
        else:
            count = min(screening.budget // 2, MAX_PAIR_COUNT)
            is_selected, pairs = np.ones((len(players),) * 2, bool), subsets.list_subsets(len(players), 2)
            if not anchor and selection.min_size <= 2:  # otherwise they are only steps towards larger sets
                is_selected[*pairs.T] = selection.match_sets(players[pairs])
            indices, means, variances = process.predict_pairs(moments, count, is_selected)
        for members, mean, variance in zip(players[indices].tolist(), means, variances, strict=True):
            if len(joined := _join_sets(tuple(members), anchor)) == size:
                priors[joined] = mean, variance + (PROCESS_RELATIVE_STD * mean) ** 2
    return priors


def _mix_dense_estimate(
    process_priors: Priors, screening: Screening, method_order: MethodOrder, selection: Selection
) -> Priors:
    """Return the dense estimate's strongest sets, and the process's, with the moments of their mixture."""
    assert screening.dense_estimate is not None
    (means, variances), n = screening.dense_estimate, screening.player_count
    table = list_members(n, method_order.order)
    scores = (abs(means) + np.sqrt(variances)) * selection.match_sets(table)
    is_candidate = np.zeros(len(table), bool)
    count = max(min(screening.budget // 2, MAX_PAIR_COUNT), 2 * (selection.top or 0))
    is_candidate[select_top_sets(scores, count)] = True
    for size in {len(members) for members in process_priors}:
        sized = np.array([members for members in process_priors if len(members) == size])
        is_candidate[subsets.rank_subsets(sized, n)] = True
    priors: Priors = {}
    for row, mean, variance in zip(table[is_candidate], means[is_candidate], variances[is_candidate], strict=True):
        members = tuple(row[row != PADDING].tolist())
        variance += (PROCESS_RELATIVE_STD * mean) ** 2
        process_mean, process_variance = process_priors.get(members, (0 if len(members) < 3 else mean, variance))
        difference = process_mean - mean
        variance += PROCESS_WEIGHT * (process_variance - variance + (1 - PROCESS_WEIGHT) * difference**2)
        is_exact = method_order.is_synergy_at(len(members), n)
        priors[members] = (mean, 0) if is_exact else (mean + PROCESS_WEIGHT * difference, variance)
    return priors


def _list_unions(priors: Priors, size: int) -> Priors:
    """Return the sets of `size` that are the union of two strong sets with one player fewer."""
    moments = {members: mean**2 + variance for members, (mean, variance) in priors.items() if len(members) == size - 1}
    strongest = sorted(moments, key=lambda members: -moments[members])[:JOINED_SET_COUNT]
    unions = ((_join_sets(first, second), second) for first, second in reversed(list(combinations(strongest, 2))))
    return {union: (0, JOINED_VARIANCE_FRACTION * moments[weaker]) for union, weaker in unions if len(union) == size}


def _join_sets(first: Term, second: Term) -> Term:
    return tuple(sorted({*first, *second}))

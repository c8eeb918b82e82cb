"""Stratified paired sampling: pairs of coalitions, drawn without replacement from each stratum.

Every prefix of the sequence is itself a well-allocated sample, so sampling can stop anywhere, and an expensive fit can
use only the first pairs. Pair 0 is the empty set, and pair 1 + i is player i alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, split_range
from synergy_cli.engines.sampled import strata
from synergy_cli.methods.base import MethodOrder

MIN_PAIRS_PER_STRATUM = 3
UNIFORM_FRACTION = 0.25
"""This fraction of the sample is allocated uniformly over the strata, for any method."""
BLOCK_PAIRS = 2**15


@dataclass(frozen=True)
class CoalitionSample:
    masks: Bools
    """[pair, player]: the smaller coalition of each pair."""
    stratum: Ints
    """[pair]"""

    def __len__(self) -> int:
        return len(self.stratum)

    def __getitem__(self, index: slice | Array) -> CoalitionSample:
        return CoalitionSample(self.masks[index], self.stratum[index])

    @property
    def player_count(self) -> int:
        return int(self.masks.shape[1])

    @cached_property
    def stratum_counts(self) -> Ints:
        """[stratum]"""
        return np.bincount(self.stratum, minlength=self.player_count // 2 + 1)

    @cached_property
    def sampled_fractions(self) -> Floats:
        """[stratum]: the fraction of its pairs that is in the sample."""
        fractions: Floats = self.stratum_counts / np.array(strata.count_stratum_pairs(self.player_count))
        return fractions


def count_min_pairs(method_orders: Sequence[MethodOrder], n: int) -> int:
    return sum(_list_min_counts(method_orders, n))


class CoalitionSampler:
    def __init__(self, method_orders: Sequence[MethodOrder], n: int, pair_count: int, rng: np.random.Generator) -> None:
        self.player_count, self.rng = n, rng
        self.stratum, sorted_index, self.arrival_times = _build_schedule(tuple(method_orders), n, pair_count)
        counts = np.bincount(self.stratum)
        drawn = [
            rng.choice(population, count, replace=False)
            for population, count in zip(strata.count_stratum_pairs(n), counts, strict=True)
        ]
        drawn[1].sort()
        self.ranks = np.concatenate(drawn)[sorted_index]
        self.masks = np.empty((len(self.stratum), n), bool)
        self.drawn_count = 0

    def sample(self, pair_count: int) -> CoalitionSample:
        n, start = self.player_count, self.drawn_count
        stratum, ranks, masks = (array[start:pair_count] for array in (self.stratum, self.ranks, self.masks))
        is_capped = np.array(strata.count_stratum_pairs(n)) == strata.MAX_STRATUM_SIZE
        # Stratum n/2 is halved, so it can be below the cap although the binomials that would rank it are not.
        is_unrankable = np.cumsum(is_capped) > 0
        for block in split_range(len(stratum), BLOCK_PAIRS):
            sizes, is_shuffled = stratum[block], is_unrankable[stratum[block]]
            masks[block][~is_shuffled] = _unrank_coalitions(ranks[block][~is_shuffled], sizes[~is_shuffled], n)
            masks[block][is_shuffled] = self.rng.permuted(np.arange(n) < sizes[is_shuffled, None], axis=1)
        self.drawn_count = pair_count
        return CoalitionSample(self.masks[:pair_count], self.stratum[:pair_count])

    def get_fitting_order(self, pair_count: int) -> Ints | slice:
        """Return a permutation of the first pairs that interleaves the strata enumerated only for plain synergies."""
        times = self.arrival_times[:pair_count]
        return slice(None) if (times[:-1] <= times[1:]).all() else np.argsort(times, kind="stable")


def _list_min_counts(method_orders: Sequence[MethodOrder], n: int) -> list[int]:
    last_enumerated = strata.get_last_enumerated_stratum(method_orders, n)
    return [
        population if s <= last_enumerated else min(population, MIN_PAIRS_PER_STRATUM)
        for s, population in enumerate(strata.count_stratum_pairs(n))
    ]


def _compute_allocation(method_orders: Sequence[MethodOrder], n: int) -> Floats:
    """Return [stratum]: Neyman allocation, for a residual that decays towards the fully enumerated strata."""
    fractions = np.arange(n // 2 + 1) / n
    is_sampled = np.arange(n // 2 + 1) > strata.get_last_enumerated_stratum(method_orders, n)
    rates = np.zeros(n // 2 + 1)
    for method_order in method_orders:
        for size in strata.list_estimated_sizes(method_order, n):
            # One pair's contribution to a value's variance, for parity components of unit variance.
            squares = strata.compute_weights(method_order, size, n) ** 2 * strata.compute_overlap_probabilities(size, n)
            variance = squares.sum(axis=-1).sum(axis=0) * is_sampled
            std = np.sqrt(variance * (fractions * (1 - fractions)) ** (size / 2))
            rates += std / (std.sum() or 1)
    return (1 - UNIFORM_FRACTION) * rates / (rates.sum() or 1) + UNIFORM_FRACTION / len(rates)


@lru_cache(maxsize=4)
def _build_schedule(method_orders: tuple[MethodOrder, ...], n: int, pair_count: int) -> tuple[Ints, Ints, Floats]:
    """Return three arrays [pair]: its stratum, its index if the pairs were sorted by stratum, and its arrival time."""
    min_counts, rates = np.array(_list_min_counts(method_orders, n)), _compute_allocation(method_orders, n)
    populations = np.array(strata.count_stratum_pairs(n), float)
    horizon = float(pair_count)
    while (counts := np.clip(np.ceil(horizon * rates), min_counts, populations).astype(int)).sum() < pair_count:
        horizon *= 1.5
    stratum = np.repeat(np.arange(len(counts), dtype=np.int16), counts)
    offsets = np.arange(len(stratum)) - (np.cumsum(counts) - counts)[stratum]
    arrival_times = np.where((offsets < MIN_PAIRS_PER_STRATUM) | (stratum == 1), 0, offsets / rates[stratum])
    selected = np.argsort(np.where(offsets < min_counts[stratum], 0, arrival_times), kind="stable")[:pair_count]
    stratum, counts = stratum[selected], np.bincount(stratum[selected])
    return stratum, (np.cumsum(counts) - counts)[stratum] + offsets[selected], arrival_times[selected]


def _unrank_coalitions(ranks: Ints, sizes: Ints, n: int) -> Bools:
    """Return [pair, player] by the combinatorial number system. The first half of stratum n/2 lacks the last player."""
    masks = np.empty((n, len(ranks)), bool)
    remaining = sizes.astype(np.intp)
    for player, binomials in reversed(list(enumerate(_build_binomial_table(n)))):
        skipped = binomials.take(remaining)
        np.greater_equal(ranks, skipped, out=masks[player])
        ranks = ranks - skipped * masks[player]
        remaining -= masks[player]
    return masks.T


@lru_cache(maxsize=16)
def _build_binomial_table(n: int) -> Ints:
    """Return [a, b]: C(a, b), capped at MAX_STRATUM_SIZE, for the sizes that are drawn by rank."""
    table = np.zeros((n, sum(count < strata.MAX_STRATUM_SIZE for count in strata.count_stratum_pairs(n))), np.uint64)
    table[:, 0] = 1
    for a in range(1, n):
        table[a, 1:] = np.minimum(table[a - 1, 1:] + table[a - 1, :-1], strata.MAX_STRATUM_SIZE)
    return table.astype(np.int64)

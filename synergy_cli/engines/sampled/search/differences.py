"""Unbiased estimates of given sets, from their own discrete derivatives Δ_T v in random contexts."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import combinations

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints, split_range
from synergy_cli.core.members import count_members, to_members
from synergy_cli.engines.sampled.background import BLOCK_ELEMENTS
from synergy_cli.engines.sampled.search.cached_game import CachedGame
from synergy_cli.engines.sampled.search.contexts import ContextStratum, build_context_strata
from synergy_cli.engines.sampled.search.synergy_model import SynergyModel
from synergy_cli.engines.sampled.sparse import Term
from synergy_cli.methods.base import MethodOrder

MAX_REPLICATE_VALUES = 2**22
"""Of one round of measurements."""


def list_subsets(members: Term) -> list[Term]:
    """Return all subsets by size, the empty one included."""
    return [subset for size in range(len(members) + 1) for subset in combinations(members, size)]


def sample_coalitions(sizes: Ints, n: int, rng: np.random.Generator) -> Bools:
    """Return [coalition, player], each uniform among the coalitions of its entry in `sizes`."""
    return rng.permuted(np.arange(n) < sizes[:, None], axis=1)


@dataclass(frozen=True)
class DifferenceSampler:
    """Measures one target under one method. Sets of one size share each context, and the flips of common subsets.

    A *replicate* is one context from each stratum, on one baseline. It gives one unbiased value of each set.
    """

    game: CachedGame
    target: int
    method_order: MethodOrder
    control: SynergyModel
    """A control variate. Replicates are of the game less this."""
    rng: np.random.Generator
    averages_baselines: bool = False
    """Whether a replicate takes the mean over the whole background instead."""

    def get_strata(self, size: int) -> tuple[ContextStratum, ...]:
        return build_context_strata(self.method_order, size, self.game.player_count)

    def has_random_contexts(self, size: int) -> bool:
        return any(stratum.is_random for stratum in self.get_strata(size))

    def is_random(self, size: int) -> bool:
        return len(self.game.weights) > 1 or self.has_random_contexts(size)

    def count_calls_per_flip(self, size: int) -> int:
        return len(self.get_strata(size))

    @cached_property
    def _control_values(self) -> dict[Term, float]:
        return self.control.compute_interactions(self.method_order)

    def get_control_values(self, sets: Sequence[Term]) -> Floats:
        return np.array([self._control_values.get(members, 0.0) for members in sets])

    def count_calls(self, sets: Sequence[Term], replicate_count: int) -> int:
        """Return a bound on the calls of `measure_replicates`."""
        baseline_count = len(self.game.weights)
        random_count = replicate_count * (baseline_count if self.averages_baselines else 1)
        return sum(
            len(flips) * (random_count if stratum.is_random else min(random_count, baseline_count))
            for size, _, flips, _ in _group_sets(tuple(sets))
            for stratum in self.get_strata(size)
        )

    def count_replicates(self, sets: Sequence[Term], max_calls: int) -> int:
        """Return how many replicates fit `max_calls`."""
        counts = range(1, min(max_calls, MAX_REPLICATE_VALUES // len(sets)) + 1)
        return bisect_right(counts, max_calls, key=lambda count: self.count_calls(sets, count))

    def measure_replicates(self, sets: Sequence[Term], quantiles: Floats) -> Floats:
        """Return [replicate, set], at the `quantiles` [replicate] of each stratum's sizes."""
        baselines = np.zeros(len(quantiles), int)
        if not self.averages_baselines:
            baselines = self.game.sample_baselines(len(quantiles), self.rng)
        replicates = np.zeros((len(quantiles), len(sets)))
        for size, indices, flips, table in _group_sets(tuple(sets)):
            for stratum in self.get_strata(size):
                distinct, inverse = baselines, np.arange(len(baselines))
                if not stratum.is_random:
                    distinct, inverse = np.unique(baselines, return_inverse=True)
                context_sizes = stratum.get_sizes(quantiles[: len(distinct)])
                differences = [
                    self._measure_differences(flips, table, context_sizes[block], distinct[block])
                    for block in split_range(len(distinct), BLOCK_ELEMENTS // (len(flips) * self.game.player_count))
                ]
                replicates[:, indices] += stratum.mass * np.concatenate(differences)[inverse]
        return replicates

    def _measure_differences(self, flips: Ints, table: Ints, context_sizes: Ints, baselines: Ints) -> Floats:
        """Return [context, set]."""
        n = self.game.player_count
        contexts = sample_coalitions(context_sizes, n, self.rng)
        values = np.empty((len(contexts), len(flips)))
        for block in split_range(len(flips), BLOCK_ELEMENTS // n):
            masks = contexts[:, None] ^ _to_masks(flips[block], n)
            flat_masks, game = masks.reshape(-1, n), self.game
            if self.averages_baselines:
                outputs = game.evaluate_mean(np.arange(len(game.weights)), game.weights, flat_masks)
            else:
                outputs = game.evaluate_coalitions(baselines, masks).reshape(len(flat_masks), -1)
            values[:, block] = (outputs[:, self.target] - self.control.predict(flat_masks)).reshape(len(contexts), -1)
        flip_signs, members = (-1) ** count_members(flips), flips[table[:, -1]]
        differences: Floats = (values * flip_signs)[:, table].sum(axis=-1)
        differences *= np.where(contexts[:, members], 1, -1).prod(axis=-1)
        return differences


@lru_cache(maxsize=8)
def _group_sets(sets: tuple[Term, ...]) -> list[tuple[int, list[int], Ints, Ints]]:
    """For each size: its sets' indices, their distinct subsets [flip, size], and each set's flips [set, subset]."""
    groups: list[tuple[int, list[int], Ints, Ints]] = []
    for size in sorted(set(map(len, sets))):
        indices = [index for index, members in enumerate(sets) if len(members) == size]
        flips: dict[Term, int] = {}
        table = [[flips.setdefault(subset, len(flips)) for subset in list_subsets(sets[index])] for index in indices]
        groups.append((size, indices, to_members(flips), np.array(table)))
    return groups


def _to_masks(members: Ints, n: int) -> Bools:
    masks = np.zeros((len(members), n + 1), bool)  # the last column takes the padding
    np.put_along_axis(masks, members, True, axis=1)
    return masks[:, :n]

"""Choosing the sets to compute, where there are too many to compute all."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from math import comb

import numpy as np

from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.decomposition.estimates import Variances, compute_errors
from synergy_cli.decomposition.set_family import FeatureSet, SetFamily

MAX_SETS = 2000
"""Of each size, unless `top` asks for more."""
MIN_PAIRS, MIN_LARGER_SETS = 40, 15
MAX_CANDIDATES = 2**15
MIN_DRAWS, MAX_FIRST_DRAWS = 64, 1024
"""The (row, baseline) pairs of a round."""
REDUCTION_FACTOR = 4
PLANNED_ROUNDS = 3

type Measure = Callable[[SetFamily, int, bool], Variances]
"""(family, (row, baseline) pairs to draw, whether with each feature's any-order sum) → their variances."""


@dataclass
class ScreenedSets:
    preferred_features: frozenset[int] = frozenset()
    """Sets with one of these go first."""
    sets: list[FeatureSet] = field(default_factory=list)
    omitted_shares: dict[int, float] = field(default_factory=lambda: defaultdict(float))
    """Size → an estimated bound on the variance share of each set that was not chosen."""

    def keep_strongest(self, bounds: Mapping[FeatureSet, float], count: int) -> list[FeatureSet]:
        """Return the `count` sets with the largest `bounds`, and record the largest bound of the others."""
        ranked = sorted(bounds, key=lambda members: (self.preferred_features.isdisjoint(members), -bounds[members]))
        if omitted := ranked[count:]:
            size = len(omitted[0])
            self.omitted_shares[size] = max(self.omitted_shares[size], *(bounds[members] for members in omitted))
        return ranked[:count]

    def choose_by_bounds(self, levels: Iterable[tuple[Ints, Floats]], count: int, total_variance: float) -> None:
        for members, bounds in levels:
            is_preferred = np.isin(members, list(self.preferred_features)).any(axis=1)
            # The set after the last one kept, and the strongest that isn't preferred, bound all others.
            indices = np.union1d(*(np.lexsort([-bounds, key])[: count + 1] for key in (~is_preferred, is_preferred)))
            shares = dict(
                zip(map(tuple, members[indices].tolist()), (bounds[indices] / total_variance).tolist(), strict=True)
            )
            self.sets += self.keep_strongest(shares, count)

    def choose_by_sampling(
        self,
        measure: Measure,
        feature_count: int,
        limits: Mapping[int, int],
        call_budget: float,
        can_interact: Callable[[FeatureSet], bool],
    ) -> None:
        """Successive halving (Karnin et al., 2013) among the sets of each size whose subsets are strongest."""
        round_budget = call_budget / (1 + PLANNED_ROUNDS * len(limits))
        draw_count = int(np.clip(round_budget / (2 * feature_count), MIN_DRAWS, MAX_FIRST_DRAWS))
        variances = measure(SetFamily(feature_count), draw_count, True)
        raw_shares = variances.raw_shares[variances.index.any_order].tolist()
        strengths: dict[FeatureSet, float] = {(feature,): share for feature, share in enumerate(raw_shares)}
        for size, limit in limits.items():
            capacity = int(np.clip(round_budget / MIN_DRAWS / (size - 1), limit, max(MAX_CANDIDATES, limit)))
            candidates = self.keep_strongest(self._extend_sets(strengths, size, can_interact), capacity)
            draw_count = int(
                np.clip(round_budget / (len(candidates) * (size - 1) + feature_count), MIN_DRAWS, MAX_FIRST_DRAWS)
            )
            strengths = {}
            while len(candidates) > limit or (candidates and not strengths and size < max(limits)):
                family = SetFamily(feature_count, candidates)
                variances, indices = measure(family, draw_count, False), [family.indices[item] for item in candidates]
                strengths |= zip(candidates, variances.raw_shares[indices].tolist(), strict=True)
                upper_bounds = np.maximum(variances.shares[indices, 0], 0) + compute_errors(variances.shares[indices])
                bounds = dict(zip(candidates, upper_bounds.tolist(), strict=True))
                candidates = self.keep_strongest(bounds, max(limit, len(candidates) // REDUCTION_FACTOR))
                growth = (len(bounds) + feature_count) / (len(candidates) + feature_count)
                draw_count = int(draw_count * growth)
            self.sets += candidates

    def _extend_sets(
        self, strengths: Mapping[FeatureSet, float], size: int, can_interact: Callable[[FeatureSet], bool]
    ) -> dict[FeatureSet, float]:
        """Return the sets of `size` that extend the strongest ones, each with its weakest subset's strength."""
        ranked = sorted(
            strengths, key=lambda members: (self.preferred_features.isdisjoint(members), -strengths[members])
        )
        count = MAX_SETS if size > 2 else 512
        # A set that is no candidate has a subset that is left out here, or that was never measured.
        self.omitted_shares[size] = max([0.0, *(strengths[members] for members in ranked[count:])])
        last_members = defaultdict(list)
        for members in ranked[:count]:
            last_members[members[:-1]].append(members[-1])
        sets = ((*prefix, *pair) for prefix, last in last_members.items() for pair in combinations(sorted(last), 2))
        subset_strengths = {
            members: [
                strengths.get(subset, self.omitted_shares[size - 1]) for subset in combinations(members, size - 1)
            ]
            for members in sets
            if can_interact(members)
        }
        # Of equal bounds, that with the stronger other subsets goes first.
        return {
            members: min(values) for members, values in sorted(subset_strengths.items(), key=lambda item: -sum(item[1]))
        }


def divide_coalitions(coalition_count: float, set_counts: Sequence[int], top: int) -> dict[int, int]:
    """Return size → how many sets to compute, of the `set_counts` of each size from 2."""
    limits = {}
    for size, count in enumerate(set_counts, 2):
        # A larger set also needs its subsets.
        affordable = (
            coalition_count
            if count <= coalition_count
            else coalition_count * (2 / 3 if size == 2 else 1 / comb(size, 2))
        )
        minimum = MIN_PAIRS if size == 2 else MIN_LARGER_SETS
        limits[size] = min(count, max(int(min(affordable, MAX_SETS)), minimum, top))
        coalition_count -= limits[size]
    return limits

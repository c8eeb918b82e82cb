"""Polynomials, whose values under any method follow from its distribution weights."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.methods.base import MethodOrder
from synergy_cli.methods.monomials import distribute_monomial


@dataclass(frozen=True)
class Polynomial:
    terms: Mapping[tuple[int, ...], float]
    """The power of each variable → the coefficient."""

    def __call__(self, points: Floats) -> Floats:
        """[point, variable] → [point]"""
        total = np.zeros(len(points))
        for powers, coefficient in self.terms.items():
            term = np.full(len(points), coefficient, float)
            for variable in np.repeat(np.arange(len(powers)), powers):  # much faster than **
                term *= points[:, variable]
            total += term
        return total

    def compute_interactions(
        self, method_order: MethodOrder, point: Sequence[float], features: Ints, feature_count: int
    ) -> Floats:
        """[set]: the values at `point` with baseline 0. `features` is each variable's feature index, ascending."""
        values = np.zeros(subsets.count_subsets(feature_count, method_order.order))
        for powers, coefficient in self.terms.items():
            support = features[np.flatnonzero(powers)]
            term = coefficient * np.prod(np.power(point, powers))
            for members, weight in distribute_monomial(method_order, [power for power in powers if power]).items():
                values[subsets.rank_subsets(support[list(members)], feature_count)] += term * float(weight)
        return values

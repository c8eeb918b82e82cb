"""A game with a sparse Möbius transform."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints, split_range
from synergy_cli.core.members import PADDING, to_members
from synergy_cli.engines.sampled.background import BLOCK_ELEMENTS
from synergy_cli.engines.sampled.sparse import Term
from synergy_cli.methods.base import MethodOrder


@dataclass(frozen=True)
class SynergyModel:
    synergies: dict[Term, float] = field(default_factory=dict)

    @cached_property
    def _members(self) -> Ints:
        members = to_members(self.synergies)
        return np.where(members == PADDING, members[:, :1], members)

    def predict(self, masks: Bools) -> Floats:
        """Return [mask] for `masks` [mask, player]."""
        weights = np.fromiter(self.synergies.values(), float)
        blocks = split_range(len(masks), BLOCK_ELEMENTS // max(self._members.size, 1))
        return np.concatenate([weights @ masks[block].T[self._members].all(axis=1) for block in blocks])

    def compute_interactions(self, method_order: MethodOrder) -> dict[Term, float]:
        values: dict[Term, float] = defaultdict(float)
        for term, synergy in self.synergies.items():
            for size in range(1, min(len(term), method_order.order) + 1):
                weight = float(method_order.list_weights(size, len(term))[-1])
                for members in combinations(term, size) if weight else ():
                    values[members] += weight * synergy
        return dict(values)

"""The surrogate for trees and other games with a sparse Möbius transform: synergies plus a function of the size."""

from collections import defaultdict
from dataclasses import dataclass
from math import comb

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Array, Bools, Floats
from synergy_cli.engines.sampled import strata
from synergy_cli.engines.sampled.sampler import CoalitionSample
from synergy_cli.methods.base import MethodOrder

Term = tuple[int, ...]
"""The players of one synergy, ascending."""


@dataclass(frozen=True)
class SparseSurrogate:
    size_effects: Floats
    """[0..n]: the value of a coalition of each size, excluding the synergies."""
    terms: list[Term]
    synergies: Floats

    @property
    def elements_per_pair(self) -> int:
        return len(self.terms) // 16 + 1

    def predict(self, sample: CoalitionSample) -> Floats:
        values = np.einsum("t,tp->p", self.synergies, DesignMatrix(sample.masks).build_columns(self.terms))
        return strata.to_parity_components(*values.reshape(2, -1)) + self._stratum_effects.take(sample.stratum, axis=1)

    def compute_interactions(self, method_order: MethodOrder, size: int) -> Floats:
        n = len(self.size_effects) - 1
        gain = strata.compute_harmonic_gain(method_order, size, n, 0)
        values = np.full(comb(n, size), np.vdot(gain, self._stratum_effects))
        by_length = defaultdict(list)
        for index, term in enumerate(self.terms):
            if len(term) >= size:
                by_length[len(term)].append(index)
        for length, term_indices in by_length.items():
            members = np.array([self.terms[index] for index in term_indices])[:, subsets.list_subsets(length, size)]
            contributions = float(method_order.list_weights(size, n)[length]) * self.synergies[term_indices, None]
            np.add.at(values, subsets.rank_subsets(members, n) - subsets.count_subsets(n, size - 1), contributions)
        return values

    @property
    def _stratum_effects(self) -> Floats:
        effects = self.size_effects
        return strata.to_parity_components(effects, effects[::-1])[:, : (len(effects) + 1) // 2]


class DesignMatrix:
    """Indicators of the coalitions that contain a term. The points are the masks, then their complements."""

    def __init__(self, masks: Bools) -> None:
        self.is_present = np.concatenate([masks, ~masks])
        packed = np.packbits(np.ascontiguousarray(self.is_present.T), axis=1)
        self._player_bitsets = np.vstack([packed, np.full_like(packed[:1], 255)])

    def build_columns(self, terms: list[Term]) -> Array:
        """Return [term, point], as 0 or 1."""
        max_size = max(map(len, terms), default=0) or 1
        padded = np.array([term + (-1,) * (max_size - len(term)) for term in terms], np.intp)
        packed = np.bitwise_and.reduce(self._player_bitsets[padded.reshape(-1, max_size).T], axis=0)
        return np.unpackbits(packed, axis=1, count=len(self.is_present))

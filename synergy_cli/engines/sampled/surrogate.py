"""A surrogate is a game that approximates the model's, and whose interaction values have a closed form."""

from dataclasses import dataclass
from typing import Protocol

import numpy as np

from synergy_cli.core.arrays import Floats
from synergy_cli.core.parallel import parallel_map, report_progress
from synergy_cli.engines.sampled.moments import split_blocks
from synergy_cli.engines.sampled.sampler import CoalitionSample
from synergy_cli.methods.base import MethodOrder


class Surrogate(Protocol):
    @property
    def elements_per_pair(self) -> int:
        """The array elements that `predict` allocates for each pair."""

    def predict(self, sample: CoalitionSample) -> Floats:
        """Return the parity components [parity, pair] on `sample`."""

    def compute_interactions(self, method_order: MethodOrder, size: int) -> Floats:
        """Return the values of `method_order` as [set of `size`]."""


@dataclass(frozen=True)
class SurrogateEnsemble:
    """A weighted sum of surrogates, and its residual on one target over `sample`."""

    sample: CoalitionSample
    members: tuple[tuple[float, Surrogate], ...]
    residual: Floats
    """[parity, pair]"""
    loo_residual: Floats
    """[parity, pair]: the leave-one-out residual."""

    def add_surrogate(self, surrogate: Surrogate, inflation: Floats) -> SurrogateEnsemble:
        """Add a surrogate of the residual. `inflation` [parity, training pair] is leave-one-out ÷ training residual."""

        def predict_block(block: slice) -> Floats:
            report_progress()
            return surrogate.predict(self.sample[block])

        blocks = split_blocks(len(self.sample), surrogate.elements_per_pair)
        residual = self.residual - np.concatenate(parallel_map(predict_block, blocks), axis=1)
        loo_residual = self.loo_residual - self.residual
        count = inflation.shape[1]
        loo_residual[:, :count] += residual[:, :count] * inflation
        loo_residual[:, count:] += residual[:, count:]
        return SurrogateEnsemble(self.sample, (*self.members, (1.0, surrogate)), residual, loo_residual)

    def blend_with(self, other: SurrogateEnsemble) -> SurrogateEnsemble:
        """Return the convex combination with `other` that minimizes the leave-one-out loss (stacking)."""
        difference = self.loo_residual - other.loo_residual
        fraction = float(np.clip(np.vdot(difference, self.loo_residual) / (np.vdot(difference, difference) or 1), 0, 1))
        members = [(weight * (1 - fraction), member) for weight, member in self.members if fraction < 1]
        members += [(weight * fraction, member) for weight, member in other.members if fraction > 0]
        residual = self.residual + fraction * (other.residual - self.residual)
        return SurrogateEnsemble(self.sample, tuple(members), residual, self.loo_residual - fraction * difference)

    def compute_interactions(self, method_order: MethodOrder, size: int) -> Floats | float:
        return sum(weight * member.compute_interactions(method_order, size) for weight, member in self.members)

    @property
    def loss(self) -> float:
        return float(np.mean(self.loo_residual**2))

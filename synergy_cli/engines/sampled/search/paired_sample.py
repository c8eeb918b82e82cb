"""Random coalitions with their complements. Main effects cancel in a pair's even component."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
from numpy.polynomial import legendre

from synergy_cli.core.arrays import Array, Bools, Floats, Ints
from synergy_cli.engines.sampled.search.synergy_model import SynergyModel
from synergy_cli.engines.sampled.strata import to_parity_components

TREND_DEGREE = 5


@dataclass(frozen=True)
class PairedSample:
    masks: Bools
    """[pair, player]"""
    components: Floats
    """[parity, pair]"""
    main_effects: Floats | None = None
    """[player]: v({i}) − v(∅), if they were evaluated."""

    def __len__(self) -> int:
        return len(self.masks)

    @cached_property
    def densities(self) -> Floats:
        """[pair]: the fraction of players that is present."""
        densities: Floats = self.masks.mean(axis=1)
        return densities

    @cached_property
    def centered_masks(self) -> Floats:
        """[pair, player]. A complement's are the negative."""
        return (self.masks - self.densities[:, None]).astype(np.float32)

    @cached_property
    def factors(self) -> Array:
        """[kind, player, coalition]: z and 1 − 2z, on the masks and then their complements. The last player is 1."""
        is_present = np.concatenate([self.masks, ~self.masks]).T.astype(np.int8, order="C")
        return np.pad([is_present, 1 - 2 * is_present], ((0, 0), (0, 1), (0, 0)), constant_values=1)

    @cached_property
    def trend_bases(self) -> list[Floats]:
        """For each parity, orthonormal columns [pair, column]: a polynomial in the size, and the known main effects."""
        polynomials = legendre.legvander(2 * self.densities - 1, TREND_DEGREE)
        even, odd = polynomials[:, ::2], polynomials[:, 1::2]
        if self.main_effects is not None:
            odd = np.column_stack([odd, self.centered_masks.astype(float) @ self.main_effects])
        return [np.linalg.qr(columns).Q for columns in (even, odd)]

    def remove_trend(self, components: Floats) -> Floats:
        """Project `trend_bases` out of `components` [parity, ..., pair]."""
        pairs = zip(components, self.trend_bases, strict=True)
        return np.stack([component - component @ basis @ basis.T for component, basis in pairs])

    def subtract_model(self, model: SynergyModel) -> PairedSample:
        predicted = to_parity_components(model.predict(self.masks), model.predict(~self.masks))
        return replace(self, components=self.components - predicted)

    def take_pairs(self, index: slice | Ints) -> PairedSample:
        return replace(self, masks=self.masks[index], components=self.components[:, index])

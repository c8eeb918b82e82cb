"""A method is a rule for distributing synergies. These records hold its weights and its axioms."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import StrEnum
from fractions import Fraction
from functools import cache

DistributionWeight = Callable[[int, int, int], Fraction]
"""w(s, t, k): the fraction of a synergy of s features that goes to each t of them, at order k."""

MonomialWeight = Callable[[Sequence[int], Sequence[int], int], Fraction]
"""(m, T, k): the fraction of the monomial with powers m that goes to the indices T, at order k."""


class Axiom(StrEnum):
    """The axioms on which methods differ. All are linear and symmetric, and ignore null features."""

    COMPLETENESS = "completeness"
    BASELINE_TEST = "baseline test"
    INTERACTION_DISTRIBUTION = "interaction distribution"


class PathIntegral(StrEnum):
    """What the path engine integrates for a gradient method."""

    HESSIAN = "hessian"
    """Derivatives up to the order, along the whole path."""
    HESSIAN_REMAINDER = "hessian remainder"
    """The same, of the model less its synergies up to the order."""
    COALITION_GRADIENTS = "coalition gradients"
    """First derivatives, along the path to each coalition."""


@dataclass(frozen=True, kw_only=True)
class Method:
    name: str
    summary: str
    citation: str
    axioms: frozenset[Axiom]
    """Those that hold at every order."""
    fixed_order: int | None = None
    cost: str = "2ⁿ"
    """How the model calls for one row grow with its n features, at order k, with no trees or sampling."""

    def satisfies_axiom(self, axiom: Axiom, order: int, n: int) -> bool:
        """At order n, a method that passes the baseline test gives just the synergies, which satisfy all axioms."""
        return axiom in self.axioms or (order >= n and Axiom.BASELINE_TEST in self.axioms)


@dataclass(frozen=True, kw_only=True)
class BinaryMethod(Method):
    """Needs the model only where each feature is at the row's or the baseline's value."""

    share: DistributionWeight
    shapiq_index: str | None = None


@dataclass(frozen=True, kw_only=True)
class GradientMethod(Method):
    """Integrates derivatives along the path from the baseline to the row."""

    share: MonomialWeight
    binary_counterpart: BinaryMethod
    """The binary method that it equals on multilinear functions."""
    integral: PathIntegral


@dataclass(frozen=True)
class MethodOrder:
    """A method at an order."""

    method: Method
    order: int

    def list_weights(self, size: int, n: int) -> tuple[Fraction, ...]:
        """w(s, size) of a binary method for s = 0..n, with 0 where s < size."""
        assert isinstance(self.method, BinaryMethod)
        return _compute_weights(self.method.share, size, self.order, n)

    def is_synergy_at(self, size: int, n: int) -> bool:
        """Whether a binary method gives the sets of this size just their own synergy."""
        return all(weight == (s == size) for s, weight in enumerate(self.list_weights(size, n)))


@cache
def _compute_weights(weight: DistributionWeight, t: int, k: int, n: int) -> tuple[Fraction, ...]:
    return tuple(weight(s, t, k) if s >= t else Fraction(0) for s in range(n + 1))

"""A binary method as weights of discrete derivatives, and how much it amplifies rounding."""

from fractions import Fraction
from functools import cache
from itertools import pairwise
from math import comb, lcm, sqrt

from synergy_cli.core.estimate import COVERAGE_SIGMAS
from synergy_cli.methods.base import MethodOrder


@cache
def compute_coalition_weights(method_order: MethodOrder, size: int, n: int) -> tuple[Fraction, ...]:
    """p(u) for u = 0..n − size, such that I_T = Σ_{U ⊆ N∖T} p(|U|) · Δ_T v(U)."""
    distribution_weights = method_order.list_weights(size, n)[size:]
    denominator = lcm(*(share.denominator for share in distribution_weights))
    # p(u) is the alternating binomial sum of the shares from size + u on: a table of differences.
    differences, weights = [int(share * denominator) for share in distribution_weights], []
    while differences:
        weights.append(Fraction(differences[-1], denominator))
        differences = [lower - upper for lower, upper in pairwise(differences)]
    return tuple(reversed(weights))


@cache
def compute_error_amplification(method_order: MethodOrder, size: int, n: int) -> float:
    """The error of a binary method's values of one size, per standard deviation of rounding in v.

    The 2ᵗ terms of Δ_T v(U) round independently. Different U share most of their arithmetic,
    so their errors are not trusted to cancel.
    """
    weights = [Fraction(1)] if method_order.is_synergy_at(size, n) else compute_coalition_weights(method_order, size, n)
    mass = sum(comb(n - size, u) * abs(weight) for u, weight in enumerate(weights))
    return COVERAGE_SIGMAS * sqrt(2**size) * float(mass)

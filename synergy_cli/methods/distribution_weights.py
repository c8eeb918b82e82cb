"""The distribution weights, as exact fractions. A synergy has s features, a set has t, and k is the order."""

from collections.abc import Sequence
from fractions import Fraction
from functools import cache
from itertools import combinations
from math import comb

from synergy_cli.methods.base import DistributionWeight, MonomialWeight


def compute_synergy_weight(s: int, t: int, k: int) -> Fraction:
    return Fraction(s == t)


def compute_shapley_taylor_weight(s: int, t: int, k: int) -> Fraction:
    return Fraction(1, comb(s, k)) if t == k else Fraction(s == t)


def compute_recursive_shapley_weight(s: int, t: int, k: int) -> Fraction:
    onto = sum((-1) ** (t - j) * comb(t, j) * j**k for j in range(t + 1))
    return Fraction(onto, s**k)


def compute_faith_shap_weight(s: int, t: int, k: int) -> Fraction:
    return Fraction((-1) ** (k - t) * t * comb(k, t) * comb(s - 1, k), (k + t) * comb(s + k - 1, k + t))


def compute_shapley_interaction_weight(s: int, t: int, k: int) -> Fraction:
    return Fraction(1, s - t + 1)


def compute_k_sii_weight(s: int, t: int, k: int) -> Fraction:
    terms = (compute_bernoulli_number(j - t) * comb(s - t, j - t) / (s - j + 1) for j in range(t, min(k, s) + 1))
    return sum(terms, Fraction(0))


def compute_banzhaf_weight(s: int, t: int, k: int) -> Fraction:
    return Fraction(1, 2 ** (s - t))


def compute_faith_banzhaf_weight(s: int, t: int, k: int) -> Fraction:
    return Fraction((-1) ** (k - t) * comb(s - t - 1, k - t), 2 ** (s - t))


def augment_weight(weight: DistributionWeight) -> DistributionWeight:
    """Keep each synergy of up to k features whole, and distribute only the larger ones."""
    return lambda s, t, k: Fraction(s == t) if s <= k else weight(s, t, k)


@cache
def compute_bernoulli_number(player_count: int) -> Fraction:
    """The Bernoulli numbers, with B₁ = −½."""
    return Fraction(player_count == 0) - sum(
        (comb(player_count + 1, j) * compute_bernoulli_number(j) for j in range(player_count)), Fraction(0)
    ) / (player_count + 1)


def compute_integrated_hessian_weight(powers: Sequence[int], members: Sequence[int], k: int) -> Fraction:
    t = len(members)
    terms = (
        (-1) ** (t - w) * sum(powers[i] for i in subset) ** k
        for w in range(t + 1)
        for subset in combinations(members, w)
    )
    return Fraction(sum(terms), sum(powers) ** k)


def compute_sum_of_powers_weight(powers: Sequence[int], members: Sequence[int], k: int) -> Fraction:
    if len(members) < k:
        return Fraction(0)
    return Fraction(sum(powers[i] for i in members), sum(powers) * comb(len(powers) - 1, k - 1))


def augment_monomial_weight(weight: MonomialWeight) -> MonomialWeight:
    """`augment_weight`, for monomials: every power is at least 1, so s = len(powers)."""
    return lambda powers, members, k: (
        Fraction(len(members) == len(powers)) if len(powers) <= k else weight(powers, members, k)
    )

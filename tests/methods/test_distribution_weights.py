"""The share rules against each method's own definition, in exact fractions."""

import csv
from collections import Counter
from fractions import Fraction
from itertools import permutations, product
from math import comb, factorial

import numpy as np
import pytest

from synergy_cli.core.errors import SynergyError
from synergy_cli.methods.base import GradientMethod, MethodOrder
from synergy_cli.methods.monomials import distribute_monomial, format_monomial, parse_monomial
from synergy_cli.methods.registry import METHODS
from tests.support.brute_force import compute_synergies, distribute_synergies, list_subsets
from tests.support.games import POLYNOMIAL

N = 5
FEATURES = tuple(range(N))
GRADIENT = [name for name, method in METHODS.items() if isinstance(method, GradientMethod)]
COALITION_VALUES = dict(
    zip(
        list_subsets(FEATURES),
        map(Fraction, np.random.default_rng(0).integers(-99, 99, 2**N).tolist()),
        strict=True,
    )
)


def evaluate_coalition(*parts):
    return COALITION_VALUES[tuple(sorted({feature for part in parts for feature in part}))]


def compute_discrete_derivative(members, present):
    return sum(
        (-1) ** (len(members) - len(subset)) * evaluate_coalition(subset, present) for subset in list_subsets(members)
    )


def list_other_coalitions(members):
    return list_subsets(feature for feature in FEATURES if feature not in members)


def distribute_by_weights(method, order):
    return dict(
        zip(
            list_subsets(FEATURES, order)[1:],
            distribute_synergies(compute_synergies(evaluate_coalition, N), method, order, N),
            strict=True,
        )
    )


def compute_shapley_interaction(members):
    rest = N - len(members)
    return sum(
        compute_discrete_derivative(members, present) / ((rest + 1) * comb(rest, len(present)))
        for present in list_other_coalitions(members)
    )


@pytest.mark.parametrize("order", range(1, N + 1))
class TestBinaryDefinitions:
    def test_shapley_taylor_averages_over_arrivals(self, order):
        for members, value in distribute_by_weights("shapley-taylor", order).items():
            earlier = Counter(
                frozenset(arrival[: min(map(arrival.index, members))]) for arrival in permutations(FEATURES)
            )
            average = sum(
                times * compute_discrete_derivative(members, present) for present, times in earlier.items()
            ) / factorial(N)
            assert value == (average if len(members) == order else compute_discrete_derivative(members, ()))

    def test_shapley_interaction_is_the_value_of_a_merged_player(self, order):
        for members, value in distribute_by_weights("shapley-interaction", order).items():
            assert value == compute_shapley_interaction(members)

    def test_banzhaf_averages_over_coalitions(self, order):
        for members, value in distribute_by_weights("banzhaf", order).items():
            assert value == sum(
                compute_discrete_derivative(members, present) for present in list_other_coalitions(members)
            ) / 2 ** (N - len(members))

    def test_k_sii_corrects_the_order_below_by_bernoulli_numbers(self, order):
        bernoulli = [1, Fraction(-1, 2), Fraction(1, 6), 0, Fraction(-1, 30)]
        values, below = distribute_by_weights("k-sii", order), distribute_by_weights("k-sii", order - 1)
        for members, value in values.items():
            largest = [top for top in values if len(top) == order and set(members) <= set(top)]
            correction = bernoulli[order - len(members)] * sum(map(compute_shapley_interaction, largest))
            assert value == below.get(members, 0) + correction

    @pytest.mark.parametrize("method", ["faith-shap", "faith-banzhaf"])
    def test_faith_methods_are_least_squares_fits(self, method, order):
        coalitions, terms = list_subsets(FEATURES), list_subsets(FEATURES, order)
        design = np.array([[set(term) <= set(present) for term in terms] for present in coalitions], float)
        kernel = [1 / (comb(N, s) * s * (N - s)) if 0 < s < N else 1e10 for s in map(len, coalitions)]
        root = np.sqrt(kernel if method == "faith-shap" else np.ones(2**N))
        fit = np.linalg.lstsq(design * root[:, None], root * [float(evaluate_coalition(one)) for one in coalitions])[0]
        assert np.allclose(np.array([*distribute_by_weights(method, order).values()], float), fit[1:], atol=1e-6)


def compute_shapley_game(game, feature):
    """The feature's Shapley value at each x_S, where the features outside S are null."""
    return {
        present: sum(
            (game[tuple(sorted((*before, feature)))] - game[before])
            / (len(present) * comb(len(present) - 1, len(before)))
            for before in list_subsets(other for other in present if other != feature)
        )
        if feature in present
        else Fraction(0)
        for present in game
    }


def compute_recursive_shapley(game, order):
    games = {(): game}
    for _ in range(order):
        games = {(*path, i): compute_shapley_game(last, i) for path, last in games.items() for i in FEATURES}
    totals = Counter()
    for path, last in games.items():
        totals[tuple(sorted(set(path)))] += last[FEATURES]
    return dict(totals)


@pytest.mark.parametrize("order", [1, 2, 3])
def test_recursive_shapley_is_repeated_shapley(order):
    assert distribute_by_weights("recursive-shapley", order) == compute_recursive_shapley(COALITION_VALUES, order)
    phi = compute_synergies(evaluate_coalition, N)
    beyond = {
        present: evaluate_coalition(present) - sum(phi[small] for small in list_subsets(present, order))
        for present in COALITION_VALUES
    }
    augmented = {members: phi[members] + value for members, value in compute_recursive_shapley(beyond, order).items()}
    assert distribute_by_weights("augmented-recursive-shapley", order) == augmented


@pytest.mark.parametrize("order", [1, 2, 3, 4])
def test_integrated_hessian_is_repeated_integrated_gradients(order):
    powers, totals = (3, 1, 100, 2), Counter()
    for path in product(range(4), repeat=order):  # each round scales a monomial by mᵢ/|m|
        totals[tuple(sorted(set(path)))] += np.prod([Fraction(powers[i], sum(powers)) for i in path])
    assert distribute_monomial(MethodOrder(METHODS["integrated-hessian"], order), powers) == totals


@pytest.mark.parametrize("name", GRADIENT)
def test_binary_counterparts_agree_on_products(name):
    method = METHODS[name]
    for order, size in product([1] if method.fixed_order else range(1, 5), range(1, 7)):
        ones = [1] * size
        assert distribute_monomial(MethodOrder(method, order), ones) == distribute_monomial(
            MethodOrder(method.binary_counterpart, order), ones
        )


def test_all_methods_give_the_reference_fractions(reference):
    with (reference / "expected/polynomial.csv").open() as stream:
        lines = list(csv.DictReader(stream))
    assert {line["method"] for line in lines} == set(METHODS)
    for line in lines:
        expected_members = {int(line[f"feature_{number}"][1:]) - 1 for number in (1, 2, 3) if line[f"feature_{number}"]}
        method_order, value = MethodOrder(METHODS[line["method"]], int(line["order"])), 0
        for powers, coefficient in POLYNOMIAL.items():
            support = np.flatnonzero(powers)
            shares = distribute_monomial(method_order, [power for power in powers if power])
            value += coefficient * sum(
                share for members, share in shares.items() if set(support[[*members]]) == expected_members
            )
        assert value == Fraction(line["fraction"]), line


@pytest.mark.parametrize("text", ["x1^100*x2", "x₁¹⁰⁰x₂", "100,1", "x1**99 x2 · x1", "x1¹⁰⁰·x2", "x1^100x2"])
def test_monomials_are_read_as_people_write_them(text):
    assert parse_monomial(text) == {"x1": 100, "x2": 1}
    assert format_monomial(parse_monomial(text)) == "x1¹⁰⁰·x2"


@pytest.mark.parametrize("text", ["", "x^0", "x^-1", "x^1.5", "x+y", "2x", "1,,2", "1,0", "x^" + "9" * 99, "^2"])
def test_what_is_no_monomial_is_refused(text):
    with pytest.raises(SynergyError, match="not a monomial"):
        parse_monomial(text)

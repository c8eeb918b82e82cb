"""Every cell of the axioms table, on random functions with synergies of every size.

Binary methods run on the exact engine, and gradient methods on their share rules.
"""

from collections import Counter

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synergy_cli.methods.base import Axiom
from synergy_cli.methods.monomials import distribute_monomial
from synergy_cli.methods.registry import METHODS
from tests.support.brute_force import list_subsets
from tests.support.games import BINARY_METHODS, compute_exact_values, make_method_order

# Completeness, baseline test, interaction distribution. Written out, so that it checks the records too.
TABLE = {
    "shapley": "yes yes yes",
    "integrated-gradients": "yes yes yes",
    "shapley-taylor": "yes yes yes",
    "sum-of-powers": "yes yes yes",
    "faith-shap": "yes yes no",
    "k-sii": "yes yes no",
    "augmented-recursive-shapley": "yes yes no",
    "augmented-integrated-hessian": "yes yes no",
    "recursive-shapley": "yes no no",
    "integrated-hessian": "yes no no",
    "synergy": "no yes yes",
    "faith-banzhaf": "no yes no",
    "shapley-interaction": "no no no",
    "banzhaf": "no no no",
}
ATOL = 1e-9

pytestmark = pytest.mark.parametrize("name", METHODS)
limit_examples = settings(max_examples=8)


@st.composite
def draw_settings(draw):
    """(random numbers, n, k) with 2 ≤ k < n."""
    n = draw(st.integers(3, 6))
    return np.random.default_rng(draw(st.integers(0, 2**32))), n, draw(st.integers(2, n - 1))


def draw_function(rng, n, supports=None):
    """{powers: coefficient}, with a monomial on each set of features."""
    return {
        tuple(int(rng.integers(1, 5)) * (feature in support) for feature in range(n)): rng.uniform(1, 2)
        * rng.choice([-1, 1])
        for support in supports or list_subsets(range(n))
    }


def compute_values(function, name, order):
    n = len(next(iter(function)))
    if name in BINARY_METHODS:
        phi = Counter()
        for powers, coefficient in function.items():
            phi[tuple(np.flatnonzero(powers))] += coefficient
        return compute_exact_values(phi, n, name, order)
    actual = dict.fromkeys(list_subsets(range(n), make_method_order(name, order).order)[1:], 0.0)
    for powers, coefficient in function.items():
        support = np.flatnonzero(powers)
        for members, share in distribute_monomial(
            make_method_order(name, order), [power for power in powers if power]
        ).items():
            actual[tuple(support[[*members]])] += coefficient * float(share)
    return actual


def compute_total_change(function):
    return sum(coefficient for powers, coefficient in function.items() if any(powers))


def is_expected(name, axiom):
    return dict(zip(Axiom, TABLE[name].split(), strict=True))[axiom] == "yes"


def compute_max_leak(rng, n, size, name, order):
    """The most that a pure synergy gives to a smaller set of under k features."""
    support = tuple(sorted(rng.permutation(n)[:size]))
    actual = compute_values(draw_function(rng, n, [support] * 3), name, order)
    below = min(size, make_method_order(name, order).order)
    return max((abs(value) for members, value in actual.items() if len(members) < below), default=0)


def test_the_record_says_what_the_table_does(name):
    assert METHODS[name].axioms == {axiom for axiom in Axiom if is_expected(name, axiom)}


@limit_examples
@given(draw_settings())
def test_completeness(name, setting):
    rng, n, order = setting
    function = draw_function(rng, n)
    residual = sum(compute_values(function, name, order).values()) - compute_total_change(function)
    # At order n − 1 the fit misses only the parity of all features, which for even n is equal at both ends.
    is_parity_case = name == "faith-banzhaf" and order == n - 1 and n % 2 == 0
    assert (abs(residual) < ATOL) == (is_expected(name, Axiom.COMPLETENESS) or is_parity_case)


@limit_examples
@given(draw_settings())
def test_baseline_test(name, setting):
    rng, n, order = setting
    worst = max(compute_max_leak(rng, n, size, name, order) for size in range(1, order + 1))
    assert (worst < ATOL) == is_expected(name, Axiom.BASELINE_TEST)


@limit_examples
@given(draw_settings())
def test_interaction_distribution(name, setting):
    rng, n, order = setting
    worst = max(compute_max_leak(rng, n, size, name, order) for size in range(1, n + 1))
    assert (worst < ATOL) == is_expected(name, Axiom.INTERACTION_DISTRIBUTION)


@limit_examples
@given(draw_settings())
def test_linearity(name, setting):
    rng, n, order = setting
    first, second, (a, b) = draw_function(rng, n), draw_function(rng, n), rng.normal(size=2)
    both = {powers: a * first.get(powers, 0) + b * second.get(powers, 0) for powers in first | second}
    one, other = compute_values(first, name, order), compute_values(second, name, order)
    assert compute_values(both, name, order) == pytest.approx(
        {key: a * one[key] + b * other[key] for key in one}, abs=ATOL
    )


@limit_examples
@given(draw_settings())
def test_symmetry(name, setting):
    rng, n, order = setting
    function, permutation = draw_function(rng, n), rng.permutation(n)
    permuted = compute_values(
        {tuple(np.array(powers)[permutation].tolist()): value for powers, value in function.items()}, name, order
    )
    restored = {tuple(sorted(permutation[[*members]])): value for members, value in permuted.items()}
    assert restored == pytest.approx(compute_values(function, name, order), abs=ATOL)


@limit_examples
@given(draw_settings())
def test_null_feature(name, setting):
    rng, n, order = setting
    null = rng.integers(n)
    actual = compute_values(draw_function(rng, n, list_subsets(set(range(n)) - {null})), name, order)
    assert max(abs(value) for members, value in actual.items() if null in members) < ATOL
    assert max(map(abs, actual.values())) > ATOL


def test_at_order_n_only_the_baseline_test_leaves_just_the_synergies(name):
    """The paper's first theorem, and so `synergy` is complete at k = n."""
    n, method = 4, METHODS[name]
    function = draw_function(np.random.default_rng(0), n)
    phi = {tuple(np.flatnonzero(powers)): value for powers, value in function.items() if any(powers)}
    is_synergy = compute_values(function, name, n) == pytest.approx(phi, abs=ATOL)
    assert is_synergy == (is_expected(name, Axiom.BASELINE_TEST) and not method.fixed_order)
    assert all(method.satisfies_axiom(axiom, n, n) for axiom in Axiom) == is_expected(name, Axiom.BASELINE_TEST)

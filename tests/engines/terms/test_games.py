"""Product games, Fourier series and orthogonal arrays, against enumeration."""

from itertools import combinations
from math import comb

import numpy as np
import pytest

from synergy_cli.core import subsets
from synergy_cli.engines.exact import moebius
from synergy_cli.engines.terms import orthogonal_arrays
from synergy_cli.engines.terms.affine_games import AffineGameSum
from synergy_cli.engines.terms.fourier_series import Activation
from synergy_cli.engines.terms.product_games import ProductGameSum
from synergy_cli.engines.terms.set_table import SetTable, get_complete_table
from tests.support.games import BINARY_METHODS, make_method_order

PLAYER_COUNT = 12
MASKS = np.arange(2**PLAYER_COUNT)[:, None] >> np.arange(PLAYER_COUNT) & 1
ACTIVATIONS = {
    "tanh": Activation(np.tanh, True, 1e-10, 2**16),
    "sine": Activation(np.sin, True, 1e-10, 2**16),
    "cube": Activation(lambda x: x**3, True, 1e-10, 2**16),
    "relu": Activation(lambda x: x.clip(0), False, 1e-10, 2**16),
    "clip": Activation(lambda x: x.clip(-0.3, 1.7), False, 1e-10, 2**16),
    "elu": Activation(lambda x: x.clip(0) + np.expm1(x.clip(max=0)), False, 1e-10, 2**16),
}


def enumerate_values(function, weights, base, steps, method_order, size):
    phi = moebius.compute_moebius_transform(weights @ function(base + MASKS @ steps).T)
    return moebius.distribute_synergies(phi, method_order)[:, subsets.get_size_slice(PLAYER_COUNT, size)]


def draw_units(seed, scale=0.5):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(2, 4)), rng.normal(size=4), rng.normal(0, scale, (PLAYER_COUNT, 4))


@pytest.mark.parametrize("name", BINARY_METHODS)
@pytest.mark.parametrize("atol", [1e-2, 1e-9])
def test_product_games_are_within_their_bound(name, atol):
    units, method_order = draw_units(0), make_method_order(name, 5)
    for function, games in ((np.exp, ProductGameSum.from_exponents), (np.cos, ProductGameSum.from_angles)):
        for size in range(1, method_order.order + 1):
            values, bound = games(*units).compute_interactions(
                method_order, get_complete_table(PLAYER_COUNT, size), atol
            )
            assert abs(values - enumerate_values(function, *units, method_order, size)).max() <= bound + 1e-11
            assert bound < max(3 * atol, 1e-6)


@pytest.mark.parametrize("name", BINARY_METHODS)
def test_factors_that_underflow_or_are_zero(name):
    weights, _, steps = draw_units(1)
    steps[:2, 0], steps[3, 1], steps[:, 2], steps[4:7, 3] = 900, -1e6, 800, -800
    base, method_order = -steps.clip(0).sum(axis=0), make_method_order(name, 3)
    half_turns = np.full(steps.shape, np.pi) * (steps > 0)
    for function, games, units in (
        (np.exp, ProductGameSum.from_exponents, (weights, base, steps)),
        (np.cos, ProductGameSum.from_angles, (weights, np.zeros(4), half_turns)),
    ):
        for size in range(1, method_order.order + 1):
            values, _ = games(*units).compute_interactions(method_order, get_complete_table(PLAYER_COUNT, size), 1e-10)
            assert values == pytest.approx(enumerate_values(function, *units, method_order, size), abs=1e-9)


def test_unanimity_of_a_thousand_players_is_split_equally():
    games = ProductGameSum.from_exponents(np.ones((1, 1)), np.array([-1e6]), np.full((1000, 1), 1e3))
    values, _ = games.compute_interactions(
        make_method_order("shapley-taylor", 2), SetTable(np.array([[3, 999]])), 1e-14
    )
    assert values[0, 0] == pytest.approx(1 / comb(1000, 2), rel=1e-7)


@pytest.mark.parametrize("activation_name", ACTIVATIONS)
@pytest.mark.parametrize("is_lattice", [False, True])
def test_series_errors_bound_every_value(activation_name, is_lattice):
    activation, (weights, base, steps) = ACTIVATIONS[activation_name], draw_units(2)
    if is_lattice:  # Equal units, whose coalitions land on the kink: high frequencies don't cancel.
        weights, base, steps = abs(weights), np.full(4, -3.0), np.full(steps.shape, 0.5)
    games = AffineGameSum(activation, weights, base, steps)
    for name in BINARY_METHODS if activation.is_smooth else ("shapley-taylor", "k-sii", "banzhaf"):
        method_order = make_method_order(name, 3)
        for size in range(1, method_order.order + 1):
            actual = games.compute_interactions(method_order, get_complete_table(PLAYER_COUNT, size), 1e-7, 500, [0])
            expected = enumerate_values(activation.function, weights, base, steps, method_order, size)
            assert (abs(actual.values - expected) <= actual.errors + 1e-11).all()
            assert actual.errors.max() < (1e-6 if activation.is_smooth else 0.1)


@pytest.mark.parametrize("name", ["synergy", "faith-shap"])
def test_selected_sets_have_the_values_of_the_complete_table(name):
    games, method_order = AffineGameSum(ACTIVATIONS["relu"], *draw_units(3)), make_method_order(name, 3)
    complete = get_complete_table(PLAYER_COUNT, 3)
    is_selected = (complete.sets == 5).any(axis=1) | (np.arange(len(complete)) % 50 == 0)
    expected, actual = (
        games.compute_interactions(method_order, table, 1e-9, 500, [0]).values
        for table in (complete, SetTable(complete.sets[is_selected]))
    )
    assert actual == pytest.approx(expected[:, is_selected], abs=1e-6)


@pytest.mark.parametrize("seed", range(5))
def test_orthogonal_array_gives_each_group_all_its_states(seed):
    rng = np.random.default_rng(seed)
    groups = np.sort([rng.choice(30, 4, replace=False) for _ in range(40)])
    vectors = orthogonal_arrays.assign_vectors(groups.tolist(), 30, max_bits=7)
    for group, coalitions in zip(groups, orthogonal_arrays.locate_states(vectors, groups), strict=True):
        assert (orthogonal_arrays.build_masks(vectors, coalitions)[:, group] == MASKS[:16, :4]).all()


def test_all_pairs_of_n_features_take_n_plus_one_coalitions():
    pairs = list(combinations(range(31), 2))
    assert orthogonal_arrays.count_coalitions(orthogonal_arrays.assign_vectors(pairs, 31, max_bits=5)) == 32
    assert orthogonal_arrays.assign_vectors(pairs, 31, max_bits=4) is None

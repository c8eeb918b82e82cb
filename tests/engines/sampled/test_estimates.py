"""The sampled estimator end to end: exact values, accuracy, and the coverage of its errors."""

import re
from itertools import combinations

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synergy_cli.core import subsets
from synergy_cli.core.game import ModelGame, RoundingNoise
from synergy_cli.core.inputs import InputBatch
from synergy_cli.engines import sampled
from synergy_cli.engines.exact import enumeration
from synergy_cli.engines.sampled import model_selection, row_estimator, strata
from synergy_cli.methods.base import Axiom
from tests.support import brute_force
from tests.support.coverage import assert_coverage, compute_min_coverage
from tests.support.games import BINARY_METHODS, SynergyGame, make_method_order

NO_FIT_FLOPS, FULL_FIT_FLOPS = 0, 2**34


def make_game(function, rows, baselines=None, weights=None, targets=1):
    n = rows.shape[1]
    baselines = np.zeros((1, n)) if baselines is None else baselines
    weights = np.full(len(baselines), 1 / len(baselines)) if weights is None else weights
    names = tuple(map(str, range(n)))
    batch = InputBatch(names, {"x": np.arange(n)}, {"x": rows}, np.arange(len(rows)), {"x": baselines}, weights)
    return ModelGame(batch, lambda points: function(points["x"]), targets, RoundingNoise(2.0**-52), 2**12)


def make_network(n, seed=0, targets=1, activation=np.tanh):
    rng = np.random.default_rng(seed)
    hidden_weights, bias, output_weights = (
        rng.normal(0, 1.2 / n**0.5, (n, 12)),
        rng.normal(size=12),
        rng.normal(size=(12, targets)),
    )
    return lambda x: activation(x @ hidden_weights + bias) @ output_weights


def make_points(count, n, seed=1):
    return np.random.default_rng(seed).normal(size=(count, n))


def run_sampled(game, method_orders, budget, flop_budget=NO_FIT_FLOPS, seed=0, **options):
    row_count = len(game.is_active)
    criteria = [sampled.StoppingCriteria(budget, fit_flop_budget=flop_budget, **options)] * row_count
    return sampled.estimate_batch(game, method_orders, criteria, [(seed, index) for index in range(row_count)])


def compute_absolute_errors(result, exact):
    return abs(result.values - exact.values)


@pytest.mark.parametrize(
    ("order", "flop_budget"), [(1, FULL_FIT_FLOPS), (2, NO_FIT_FLOPS), (3, NO_FIT_FLOPS), (3, FULL_FIT_FLOPS)]
)
def test_errors_cover_exact_values_and_are_tight_for_every_method(order, flop_budget):
    game = make_game(make_network(13, order, 2, lambda z: np.maximum(z, 0)), make_points(2, 13), targets=2)
    method_orders = [make_method_order(name, order) for name in BINARY_METHODS]
    budget, ratios = sampled.compute_min_budget(method_orders, 13) // 2 * 2 + 600, []
    for method_order, result, exact in zip(
        method_orders,
        run_sampled(game, method_orders, budget, flop_budget),
        enumeration.compute_interactions(game, method_orders),
        strict=True,
    ):
        assert (result.calls == budget).all()
        for size in range(1, method_order.order + 1):
            size_slice = ..., subsets.get_size_slice(13, size)
            if size in strata.list_estimated_sizes(method_order, 13):
                ratios.append((compute_absolute_errors(result, exact) / result.errors)[size_slice].ravel())
                assert_coverage(ratios[-1] <= 1)
            else:
                assert (
                    compute_absolute_errors(result, exact)[size_slice].max() < result.errors[size_slice].max() < 1e-12
                )
        if Axiom.COMPLETENESS in method_order.method.axioms:
            assert result.values.sum(axis=-1) == pytest.approx(exact.prediction - exact.baseline_prediction)
    assert np.quantile(np.concatenate(ratios), 0.95) > 0.35


def test_full_fit_reduces_mse_at_equal_budget():
    game, method_orders = make_game(make_network(14), make_points(2, 14)), [make_method_order("shapley-taylor", 2)]
    [exact] = enumeration.compute_interactions(game, method_orders)
    polynomial_mse, full_mse = (
        np.mean(compute_absolute_errors(run_sampled(game, method_orders, 800, flop_budget)[0], exact) ** 2)
        for flop_budget in (NO_FIT_FLOPS, FULL_FIT_FLOPS)
    )
    assert full_mse < polynomial_mse / 2


def test_saturated_sigmoid_is_fitted_from_few_calls():
    weights = make_points(1, 16)[0] * 2
    game = make_game(lambda x: 1 / (1 + np.exp(-x @ weights[:, None])), np.ones((1, 16)))
    method_orders = [make_method_order("faith-shap", 2)]
    [exact], [result] = (
        enumeration.compute_interactions(game, method_orders),
        run_sampled(game, method_orders, 600, FULL_FIT_FLOPS),
    )
    assert compute_absolute_errors(result, exact).max() < 1e-4 * abs(exact.values).max()
    assert_coverage(compute_absolute_errors(result, exact) <= result.errors)


def test_planted_synergies_are_recovered_among_many_players():
    rng = np.random.default_rng(0)
    synergies = {tuple(sorted(rng.choice(70, size, replace=False))): rng.normal() for size in [1, 2, 3, 4, 6] * 3}
    names = ["shapley-taylor", "k-sii", "faith-banzhaf"]
    for name, result in zip(
        names,
        run_sampled(SynergyGame(synergies, 70), [make_method_order(name, 2) for name in names], 2000, FULL_FIT_FLOPS),
        strict=True,
    ):
        expected = np.array(brute_force.distribute_synergies(synergies, name, 2, 70), float)
        assert result.values[0, 0] == pytest.approx(expected, abs=1e-5)
        assert_coverage(abs(result.values[0, 0] - expected) <= result.errors[0, 0] + 1e-12)


@given(st.integers(1, 7), st.sampled_from(BINARY_METHODS), st.integers(1, 8), st.integers(1, 3))
def test_a_budget_of_every_coalition_is_exact(n, name, order, baselines):
    game, method_orders = (
        make_game(make_network(n), make_points(1, n), make_points(baselines, n, 2)),
        [make_method_order(name, order)],
    )
    [result], [exact] = (
        run_sampled(game, method_orders, baselines * 2**n),
        enumeration.compute_interactions(game, method_orders),
    )
    assert compute_absolute_errors(result, exact).max() < 1e-12
    assert result.errors.max() < 1e-11


@settings(max_examples=15)
@given(
    st.integers(1, 11),
    st.sampled_from(BINARY_METHODS),
    st.integers(1, 5),
    st.sampled_from([1, 3, 20, 70]),
    st.floats(1, 3),
)
def test_any_budget_above_the_minimum_is_respected_and_covers(n, name, order, baselines, budget_ratio):
    game, method_order = (
        make_game(make_network(n), make_points(1, n), make_points(baselines, n, 2)),
        make_method_order(name, order),
    )
    budget = int(budget_ratio * sampled.compute_min_budget([method_order], n, baselines))
    [result], [exact] = (
        run_sampled(game, [method_order], budget, 2**30),
        enumeration.compute_interactions(game, [method_order]),
    )
    assert result.calls[0] <= budget
    assert result.baseline_prediction == pytest.approx(exact.baseline_prediction)
    assert result.prediction == pytest.approx(exact.prediction)
    is_covered = compute_absolute_errors(result, exact) <= result.errors + 1e-12
    assert is_covered.mean() >= compute_min_coverage(is_covered.size)


def test_null_features_have_zero_values_and_cost_no_calls():
    rows = make_points(3, 30)
    rows[0, 5:] = rows[1, ::2] = rows[2] = 0
    [result] = run_sampled(make_game(make_network(30), rows), [make_method_order("k-sii", 2)], 400)
    members = [subsets.list_subsets(30, size) for size in (1, 2)]
    is_active = np.concatenate([(rows != 0)[:, sets].all(axis=-1) for sets in members], axis=1)
    assert ((result.values[:, 0] != 0) == is_active).all()
    assert not result.errors[:, 0][~is_active].any()
    assert result.calls.tolist() == [32, 400, 1]


@pytest.mark.parametrize("stopping_tolerance", [0, 0.01])
def test_an_additive_game_stops_early_with_no_pairs(stopping_tolerance):
    game = make_game(lambda x: np.sin(x).sum(axis=1, keepdims=True), make_points(1, 40))
    [result] = run_sampled(
        game, [make_method_order("faith-shap", 2)], 10**5, FULL_FIT_FLOPS, stopping_tolerance=stopping_tolerance
    )
    assert result.calls[0] < 2000
    assert abs(result.values[0, 0, 40:]).max() < result.errors.max() < 1e-12


@pytest.mark.parametrize(("tolerance", "is_reachable"), [(0.05, True), (1e-5, False)])
def test_sampling_stops_at_tolerance_or_budget(tolerance, is_reachable):
    [result] = run_sampled(
        make_game(make_network(20), make_points(1, 20)), [make_method_order("k-sii", 2)], 60_000, tolerance=tolerance
    )
    size_slices = [(..., subsets.get_size_slice(20, size)) for size in (1, 2)]
    is_within = all(
        result.errors[size_slice].max() <= tolerance * abs(result.values[size_slice]).max()
        for size_slice in size_slices
    )
    assert result.is_converged[0] == is_reachable == is_within
    assert bool(result.hints) != is_reachable
    assert (result.calls[0] < 60_000) == is_reachable


def test_budget_above_memory_limit_averages_several_samples(monkeypatch):
    monkeypatch.setattr(row_estimator, "MAX_VALUE_ENTRIES", 1000)
    game, method_orders = make_game(make_network(16), make_points(1, 16)), [make_method_order("shapley-taylor", 2)]
    [single], [averaged], [exact] = (
        run_sampled(game, method_orders, 2000),
        run_sampled(game, method_orders, 18_000),
        enumeration.compute_interactions(game, method_orders),
    )
    assert averaged.calls[0] == 18_000
    assert np.median(averaged.errors) < np.median(single.errors) / 1.6
    assert_coverage(compute_absolute_errors(averaged, exact) <= averaged.errors)


@pytest.mark.parametrize(("name", "budget"), [("shapley-taylor", 5000), ("shapley-taylor", 12_000), ("k-sii", 40_000)])
def test_errors_include_baseline_subsampling_variance(name, budget):
    weights = np.random.default_rng(0).exponential(size=300)
    game = make_game(make_network(9), make_points(4, 9), make_points(300, 9, 2), weights / weights.sum())
    [result], [exact] = (
        run_sampled(game, [make_method_order(name, 2)], budget),
        enumeration.compute_interactions(game, [make_method_order(name, 2)]),
    )
    assert (result.calls <= budget).all()
    assert result.values.sum(axis=-1) == pytest.approx(exact.prediction - exact.baseline_prediction)
    assert_coverage(compute_absolute_errors(result, exact) <= result.errors)
    assert np.quantile(compute_absolute_errors(result, exact) / result.errors, 0.95) > 0.3
    assert (compute_absolute_errors(result, exact)[..., :9].max() < 1e-12) == (budget == 12_000)


def test_non_finite_coalition_value_fails_only_its_row():
    def predict(x):
        return np.where((x[:, :1] > 5) & (x[:, 1:2] == 0), np.inf, make_network(20)(x))

    rows = make_points(2, 20)
    rows[0, 0] = 6
    [result] = run_sampled(make_game(predict, rows), [make_method_order("shapley", 1)], 300)
    assert np.isfinite(result.values).all(axis=(1, 2)).tolist() == [False, True]


@pytest.mark.parametrize("scale", [0, 1e-60, 1e60])
def test_estimates_are_scale_equivariant(scale):
    method_orders = [make_method_order("faith-shap", 2)]
    [unscaled], [scaled] = (
        run_sampled(
            make_game(lambda x, k=k: k * make_network(12)(x), make_points(1, 12)), method_orders, 300, FULL_FIT_FLOPS
        )
        for k in (1, scale)
    )
    assert (abs(scaled.values - scale * unscaled.values) <= 0.1 * scale * unscaled.errors).all()
    assert scaled.is_converged.all()


def test_large_main_effects_do_not_hide_imprecise_pairs():
    game = make_game(lambda x: 1000 * x.sum(axis=1, keepdims=True) + make_network(40)(x), make_points(1, 40))
    [result] = run_sampled(game, [make_method_order("shapley-taylor", 2)], 400)
    assert result.errors.max() < 0.01 * abs(result.values).max()
    assert not result.is_converged[0]


@pytest.mark.parametrize(("tolerance", "phrase"), [(0.04, "Raise `budget`"), (1e-6, "gives exact values")])
def test_the_budget_in_the_hint_reaches_the_tolerance(tolerance, phrase):
    game, method_orders = make_game(make_network(16), make_points(1, 16)), [make_method_order("shapley-taylor", 2)]
    [hint] = run_sampled(game, method_orders, 1000, tolerance=tolerance)[0].hints.values()
    assert phrase in hint
    budget = int(re.findall(r"\d+", hint)[0])
    assert run_sampled(game, method_orders, budget, tolerance=tolerance)[0].is_converged[0]


def test_hint_suggests_no_impractical_budget():
    [result] = run_sampled(
        make_game(make_network(40), make_points(1, 40)), [make_method_order("k-sii", 2)], 400, tolerance=1e-9
    )
    assert "Raise `tolerance`" in result.hints[0]


@pytest.mark.parametrize(("name", "budget"), [("shapley-taylor", 16_000), ("faith-banzhaf", 20_000)])
def test_errors_cover_largest_pairs_of_wide_sparse_game(name, budget):
    n, rng = model_selection.MAX_PLAYERS + 20, np.random.default_rng(0)
    synergies = {tuple(sorted(rng.choice(n, size, replace=False))): rng.laplace() for size in [2, 2, 3] * 40}
    expected = np.zeros(subsets.count_subsets(n, 2))
    weights = make_method_order(name, 2).list_weights(2, 3)
    for players, synergy in synergies.items():
        expected[subsets.rank_subsets(np.array(list(combinations(players, 2))), n)] += (
            float(weights[len(players)]) * synergy
        )
    [result] = run_sampled(SynergyGame(synergies, n), [make_method_order(name, 2)], budget)
    values, errors, expected = result.values[0, 0, n:], result.errors[0, 0, n:], expected[n:]
    is_covered = abs(values - expected) <= errors
    for ranking in (expected, values):
        assert_coverage(is_covered[np.argsort(-abs(ranking))[:60]])
    strongest = abs(expected).argmax()
    assert values[strongest] == pytest.approx(expected[strongest], rel=0.35)

"""Subsampling a large background by influence, against the exact engine on all of it."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synergy_cli.engines.exact import enumeration
from synergy_cli.engines.sampled import background
from tests.engines.sampled.test_estimates import make_game, make_points, run_sampled
from tests.support.coverage import assert_coverage
from tests.support.games import make_method_order

FEATURE_COUNT, BASELINE_COUNT = 8, 2000


def build_heavy_tailed_game(rng):
    weights = rng.normal(0, 0.7, (FEATURE_COUNT, 3))
    baselines = rng.standard_t(4, (BASELINE_COUNT, FEATURE_COUNT))
    return make_game(lambda x: np.exp(x @ weights).sum(axis=1, keepdims=True), make_points(1, FEATURE_COUNT), baselines)


def build_hidden_outlier_game(rng):
    """The model is 0 on every baseline, so only the pilot pairs can find the few that matter."""
    baselines = np.zeros((BASELINE_COUNT, FEATURE_COUNT))
    baselines[rng.choice(BASELINE_COUNT, 16, replace=False), np.arange(16) % FEATURE_COUNT] = 1e4
    return make_game(
        lambda x: (x * np.roll(x, 1, axis=1)).sum(axis=1, keepdims=True), make_points(1, FEATURE_COUNT), baselines
    )


@pytest.mark.parametrize("build_game", [build_heavy_tailed_game, build_hidden_outlier_game])
def test_dominant_baselines_are_sampled(build_game):
    game, method_orders = build_game(np.random.default_rng(0)), [make_method_order("k-sii", 2)]
    [expected] = enumeration.compute_interactions(game, method_orders)
    results = [run_sampled(game, method_orders, 50_000, seed=seed)[0] for seed in range(5)]
    assert all(result.details["baselines_used"] < BASELINE_COUNT / 4 for result in results)
    deviations = np.array([abs(result.values - expected.values) for result in results])
    assert_coverage(deviations <= [result.errors + 1e-12 * abs(expected.values).max() for result in results])
    assert np.median(deviations.max(axis=-1)) < 0.02 * abs(expected.values).max()


@given(st.integers(0, 99), st.integers(1, 40), st.floats(0, 1))
def test_inclusion_probabilities_sum_to_the_count_and_exclude_no_baseline(seed, count, density):
    rng = np.random.default_rng(seed)
    influences = rng.lognormal(0, 5, (40, 2)) * (rng.random((40, 2)) < density)
    probabilities = background.compute_inclusion_probabilities(rng.dirichlet(np.ones(40)), influences, count)
    assert probabilities.sum() == pytest.approx(count)
    assert ((probabilities > 0) & (probabilities <= 1)).all()


def test_the_random_groups_give_the_variance_of_the_weighted_mean():
    rng = np.random.default_rng(0)
    values, weights = rng.lognormal(0, 1.5, 300), rng.dirichlet(np.full(300, 5))
    game = make_game(np.sin, make_points(1, 1), make_points(300, 1, 2), weights)
    influences = values[:, None] * rng.lognormal(0, 1, (300, 1))
    replicates = []
    for _ in range(1000):
        row_game = background.BackgroundAveragedGame(game, 0)
        row_game.subsample_baselines(100, influences, rng)
        replicates.append(row_game.coefficients @ values[row_game.pair_indices])
    means, *groups = np.transpose(replicates)
    assert abs(means.mean() - weights @ values) < 0.2 * means.std()
    # Systematic sampling in the order of influence does better than the groups assume.
    assert 0.9 < np.square(groups).sum(axis=0).mean() / means.var() < 2

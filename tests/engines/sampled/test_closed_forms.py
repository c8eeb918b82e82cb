"""Each component of the sampled engine, against enumeration."""

from itertools import combinations

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from synergy_cli.core import subsets
from synergy_cli.engines.exact import moebius
from synergy_cli.engines.sampled import (
    gaussian_process,
    linalg,
    mlp,
    moments,
    polynomial,
    residual_correction,
    stepwise,
    strata,
)
from synergy_cli.engines.sampled.sampler import CoalitionSampler, count_min_pairs
from synergy_cli.engines.sampled.surrogate import SurrogateEnsemble
from tests.support.games import BINARY_METHODS, make_method_order


def draw_sample(n, pair_count, name="k-sii", order=2, seed=0):
    return CoalitionSampler([make_method_order(name, order)], n, pair_count, np.random.default_rng(seed)).sample(
        pair_count
    )


def compute_exact_interactions(sample, components, method_order):
    """Return the exact engine's values for a game with `components` on all pairs."""
    table = np.empty(2**sample.player_count)
    index = sample.masks @ 2 ** np.arange(sample.player_count)
    table[index], table[-1 - index] = components[0] + components[1], components[0] - components[1]
    return moebius.distribute_synergies(moebius.compute_moebius_transform(table[None]), method_order)[0]


SURROGATE_FITTERS = {
    "sparse": lambda ensemble, rng: stepwise.add_sparse_surrogate(ensemble, 100, 1e9, 1e-9, rng),
    "mlp": lambda ensemble, rng: mlp.add_mlp(ensemble, 100, np.ones(ensemble.sample.player_count), 2, rng),
    "gaussian_process": lambda ensemble, rng: gaussian_process.add_gaussian_process(ensemble, 60),
    "polynomial": lambda ensemble, rng: polynomial.add_polynomials(ensemble, 2),
}


@pytest.mark.parametrize("n", [9, 10])
@pytest.mark.parametrize("kind", SURROGATE_FITTERS)
def test_closed_form_matches_enumeration_of_surrogate_predictions(kind, n):
    rng = np.random.default_rng(n)
    sample, weights = draw_sample(n, 2 ** (n - 1)), rng.normal(size=(n, 3))
    components = strata.to_parity_components(
        *(np.tanh(side @ weights).prod(axis=1) for side in (sample.masks, ~sample.masks))
    )
    ensemble = SURROGATE_FITTERS[kind](SurrogateEnsemble(sample, (), components, components), rng)
    assert np.mean(ensemble.residual**2) < 0.9 * components.var(axis=1).mean()
    for name in BINARY_METHODS:
        method_order = make_method_order(name, 4)
        expected = compute_exact_interactions(sample, components - ensemble.residual, method_order)
        for size in strata.list_estimated_sizes(method_order, n):
            actual = ensemble.compute_interactions(method_order, size)
            assert actual == pytest.approx(
                expected[subsets.get_size_slice(n, size)], abs=2e-3 if kind == "mlp" else 1e-5
            )


@given(st.integers(2, 8), st.sampled_from(BINARY_METHODS), st.integers(1, 8))
def test_exhaustive_sample_gives_exact_values_without_surrogate(n, name, order):
    method_order, sample = make_method_order(name, order), draw_sample(n, 2 ** (n - 1))
    components = np.random.default_rng(n).normal(size=(2, len(sample)))
    expected = compute_exact_interactions(sample, components, method_order)
    for size in range(1, min(method_order.order, n) + 1):
        shrunk, debiased, variances = residual_correction.estimate_values(
            SurrogateEnsemble(sample, (), components, components), method_order, size
        )
        assert shrunk == pytest.approx(expected[subsets.get_size_slice(n, size)], abs=1e-4)
        assert (debiased == shrunk).all()
        assert not variances.any()


@pytest.mark.parametrize(("n", "name", "order"), [(12, "banzhaf", 2), (13, "shapley-taylor", 3), (90, "k-sii", 2)])
def test_pairs_are_distinct_and_each_prefix_matches_a_smaller_sample(n, name, order):
    sample = draw_sample(n, 1500, name, order)
    assert (sample.masks.sum(axis=1) == sample.stratum).all()
    assert len(np.unique(np.concatenate([sample.masks, ~sample.masks]), axis=0)) == 3000
    assert (sample.masks[1 : n + 1] == np.eye(n)).all()
    for pair_count in (count_min_pairs([make_method_order(name, order)], n), 700):
        assert sample[:pair_count].stratum_counts.all()
        assert (sample[:pair_count].stratum == draw_sample(n, pair_count, name, order).stratum).all()


@pytest.mark.parametrize("n", [30, 80])
def test_players_are_sampled_uniformly(n):
    sample = draw_sample(n, 20_000)
    masks = sample.masks[sample.stratum < n // 2]
    assert abs(masks.mean(axis=0) - masks.mean()).max() < 4.5 * np.sqrt(0.25 / len(masks))


@given(st.integers(1, 5), st.integers(0, 9))
def test_sum_by_overlap_matches_brute_force(size, seed):
    rng = np.random.default_rng(seed)
    masks, table = rng.random((40, 7)) < 0.4, rng.normal(size=(2, size + 1, 40))
    expected = [
        table[:, masks[:, members].sum(axis=1), range(40)].sum(axis=1) for members in combinations(range(7), size)
    ]
    assert moments.sum_by_overlap(masks, table) == pytest.approx(np.transpose(expected), abs=1e-4)


def test_stepwise_selection_finds_the_columns_of_the_target():
    rng = np.random.default_rng(0)
    columns = (rng.random((150, 400)) < 0.3).astype(float)
    gram, correlations = columns @ columns.T, columns @ (columns[[3, 70, 90]].T @ [2, -1, 3])
    assert sorted(linalg.select_forward(gram, correlations, 1e-6, 150)) == [3, 70, 90]
    inverse_cholesky = linalg.invert_cholesky(gram)
    is_retained, inverse = linalg.eliminate_backward(
        inverse_cholesky.T @ inverse_cholesky, np.linalg.solve(gram, correlations), 1e-6, 1
    )
    assert np.flatnonzero(is_retained).tolist() == [0, 3, 70, 90]
    assert inverse == pytest.approx(np.linalg.inv(gram[np.ix_(is_retained, is_retained)]))

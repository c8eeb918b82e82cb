"""The search for the strongest sets, on functions of 0/1 features whose synergies are known."""

from collections import Counter
from itertools import combinations, product
from math import comb, prod

import numpy as np
import pytest

from synergy_cli import explain
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.inputs import InputBatch, TextLayout
from synergy_cli.engines.sampled.search.contexts import compute_size_weights
from synergy_cli.engines.sampled.search.relations import find_relations
from synergy_cli.methods.base import BinaryMethod
from tests.support import models
from tests.support.command import synergy
from tests.support.coverage import assert_coverage
from tests.support.games import BINARY_METHODS, make_method_order


def plant_synergies(n, sizes, seed=0):
    rng = np.random.default_rng(seed)
    terms = [tuple(sorted(rng.choice(n, size, replace=False).tolist())) for size in sizes]
    return {term: rng.choice([-1, 1]) * rng.uniform(0.5, 2) for term in terms}


def build_function(synergies, main_effects=0.0):
    def predict(x):
        return (x * main_effects).sum(axis=1) + sum(
            value * x[:, term].prod(axis=1) for term, value in synergies.items()
        )

    return predict


def distribute_synergies(synergies, name, order):
    method_order, values = make_method_order(name, order), Counter()
    assert isinstance(method_order.method, BinaryMethod)
    for term, value in synergies.items():
        for size in range(1, min(len(term), method_order.order) + 1):
            for members in combinations(term, size):
                values[members] += float(method_order.method.share(len(term), size, method_order.order)) * value
    return values


def run_search(function, n, baseline="zeros", rows=None, **keys):
    rows = np.ones((1, n)) if rows is None else rows
    result = explain(function, rows, baseline, engine="sampled", features=[f"x{index}" for index in range(n)], **keys)
    assert result.heads["model_calls"].max() <= keys["budget"]
    return result


def read_sets(result, **filters):
    """Return {members: (value, error)}."""
    frame = result.to_frame().filter(**filters) if filters else result.to_frame()
    return {
        tuple(int(name[1:]) for key, name in row.items() if key.startswith("feature_") and name): (
            row["value"],
            row["error"],
        )
        for row in frame.iter_rows(named=True)
        if row["size"]
    }


@pytest.mark.parametrize("name", BINARY_METHODS)
@pytest.mark.parametrize("n", [5, 150])
def test_size_weights_give_every_synergy_its_share(name, n):
    method_order = make_method_order(name, 4)
    for size in range(1, method_order.order + 1):
        weights = compute_size_weights(method_order, size, n)
        for extra in (0, 1, 3, n - 4):
            probabilities = [comb(s, extra) / comb(n, extra) for s in range(n + 1)]
            expected = method_order.method.share(size + extra, size, method_order.order)
            assert weights @ probabilities == pytest.approx(float(expected), rel=1e-6, abs=1e-6 * abs(weights).max())


@pytest.mark.parametrize("name", BINARY_METHODS)
def test_every_method_finds_its_strongest_sets(name):
    synergies = plant_synergies(500, [1, 1, 2, 2, 3, 3, 4, 5])
    expected = distribute_synergies(synergies, name, 3)
    reported = read_sets(run_search(build_function(synergies), 500, method=name, order=3, top=5, budget=1400))
    threshold = sorted(map(abs, expected.values()))[-5]
    assert len(reported) == 5
    for members, (value, error) in reported.items():
        assert abs(expected[members]) >= threshold - 1e-9
        assert abs(value - expected[members]) <= error + 1e-7 < 1e-3


def test_twenty_sets_among_1500_features_with_main_effects():
    synergies, effects = plant_synergies(1500, [2, 3] * 10), np.random.default_rng(1).laplace(0, 0.1, 1500)
    result = run_search(build_function(synergies, effects), 1500, order=3, top=20, min_size=2, budget=16_000)
    assert {members: value for members, (value, _) in read_sets(result).items()} == pytest.approx(synergies)


def test_order_4_on_10000_features():
    synergies = plant_synergies(10_000, [2, 3, 4])
    result = run_search(build_function(synergies), 10_000, order=4, top=3, budget=1200)
    assert {members: value for members, (value, _) in read_sets(result).items()} == pytest.approx(synergies)
    with pytest.raises(SynergyError, match="10,001 active features, and the search takes 10,000"):
        run_search(build_function(synergies), 10_001, top=3)


@pytest.mark.parametrize("size", [3, 4])
def test_finds_sets_whose_subsets_have_no_effect_at_any_density(size):
    """(a − b)(c − d)(e − f): each factor has mean 0, so no smaller set shows in any sample."""
    factors = np.random.default_rng(0).choice(600, (size, 2), replace=False)
    synergies = {
        tuple(sorted(factors[range(size), sides].tolist())): prod(1 - 2 * side for side in sides)
        for sides in product((0, 1), repeat=size)
    }
    reported = read_sets(run_search(build_function(synergies), 600, order=size, top=2**size, budget=4000))
    assert {members: value for members, (value, _) in reported.items()} == pytest.approx(synergies)


def test_errors_cover_and_selection_adds_no_bias():
    """Hundreds of nearly equal pairs, where ranking by noisy values would inflate the reported ones."""
    rng = np.random.default_rng(0)
    synergies = {term: value / 4 for term, value in plant_synergies(40, [4] * 500).items()}
    expected, deviations, errors = distribute_synergies(synergies, "shapley-interaction", 2), [], []
    terms, values = np.array(list(synergies)), np.array(list(synergies.values()))
    for seed in rng.integers(1000, size=7).tolist():
        keys = {"method": "shapley-interaction", "top": 10, "min_size": 2, "budget": 600, "seed": seed}
        for members, (value, error) in read_sets(
            run_search(lambda x: x[:, terms].prod(-1) @ values, 40, **keys)
        ).items():
            deviations.append((value - expected[members]) * np.sign(expected[members] or value))
            errors.append(error)
    assert_coverage(np.abs(deviations) <= errors)
    assert abs(np.mean(deviations)) < 3 * np.std(deviations) / np.sqrt(len(deviations))


def test_involving_and_sets_spend_the_calls_on_their_sets():
    synergies = plant_synergies(500, [2] * 200) | {(7, 400): 0.02, (7, 9, 30): -0.09, (7,): 0.001}
    function, expected = build_function(synergies), distribute_synergies(synergies, "shapley-taylor", 2)
    reported = read_sets(run_search(function, 500, involving=["x7"], top=4, budget=700))
    assert set(reported) == set(
        sorted((item for item in expected if 7 in item), key=lambda item: -abs(expected[item]))[:4]
    )
    rows = np.ones((1, 500)) * (np.arange(500) != 3)
    result = run_search(function, 500, rows=rows, sets=[["x9", "x7"], ["x7", "x400"], ["x3", "x7"]], budget=700)
    reported = read_sets(result)
    assert reported[3, 7] == (0, 0)
    assert reported[7, 400][0] == pytest.approx(0.02)
    assert abs(reported[7, 9][0] + 0.03) <= reported[7, 9][1] < 0.015
    assert set(read_sets(run_search(function, 500, sets=[["x9", "x7"], ["x1", "x2"]], top=1, budget=700))) == {(7, 9)}


@pytest.mark.parametrize("baseline_count", [3, 400])
def test_background_and_several_targets(baseline_count):
    n, background = 150, np.random.default_rng(0).uniform(0, 0.8, (baseline_count, 150))
    by_target = [plant_synergies(n, [2] * 6, seed) for seed in range(2)]
    functions = list(map(build_function, by_target))
    keys = {"top": 6, "min_size": 2, "target": "all", "budget": 12_000}
    result = run_search(lambda x: np.column_stack([function(x) for function in functions]), n, background, **keys)
    for target, synergies in zip(result.heads["target"], by_target, strict=True):
        reported = read_sets(result, target=target)
        assert set(reported) == set(synergies)
        for members, (value, error) in reported.items():
            expected = synergies[members] * (1 - background[:, members]).prod(axis=1).mean()
            assert abs(value - expected) <= error + 1e-9 < 0.3 * abs(expected)


@pytest.fixture(scope="module")
def network_keys(tmp_path_factory):
    directory = tmp_path_factory.mktemp("search")
    rows = np.random.default_rng(0).normal(size=(3, 80)).astype("f4")
    rows[1, 12:], rows[2, 0] = 0, np.nan
    np.save(directory / "rows.npy", rows)
    model = models.save_model(models.build_network(models.draw_layers([80, 16, 16, 1]), "Tanh"), directory / "m.onnx")
    return {"model": model, "inputs": directory / "rows.npy", "baseline": "zeros", "engine": "sampled", "budget": 600}


def test_rows_are_independent_and_follow_the_seed(network_keys):
    """Row 0 is searched, row 1 is narrow enough to have all its sets estimated, and row 2 fails."""
    keys = network_keys | {"top": 5, "min_size": 2}
    table = synergy("run", **keys, jobs=2).table
    assert table.filter(row=2)["status"].to_list() == ["failed"]
    assert table.filter(row=0)["value"].equals(synergy("run", **keys, rows=0, jobs=1).table["value"])
    assert not table.filter(row=0)["value"].equals(synergy("run", **keys, rows=0, seed=1).table["value"])
    every_set = synergy("run", **network_keys, rows=1).table.filter(size=2)
    assert sorted(table.filter(row=1, size=2)["value"].abs()) == sorted(every_set["value"].abs())[-5:]


def test_result_says_what_is_unconfirmed_and_what_may_be_missed(network_keys):
    keys = network_keys | {"top": 10, "min_size": 2, "rows": 0, "budget": 300}
    [explanation] = synergy("run", **keys, format="json").json["explanations"]
    assert explanation["status"] == "unconverged"
    assert explanation["message"].startswith("Unconfirmed: ")
    assert "Raise `budget` to about" in explanation["message"]
    assert explanation["omitted_sets"] == "unknown"
    assert 0 < explanation["unexplained_variance"] <= 1
    table = synergy("run", **keys, format="table").out
    assert table.count(" × ") == 10
    assert "unconfirmed:" in table
    assert "of the variance unexplained" in table


def test_budget_below_the_minimum_names_it(network_keys):
    keys = network_keys | {"top": 3, "rows": 0}
    message = synergy("run", **keys | {"budget": 20}).err
    minimum = int(message.split("at least ")[1].split(",")[0])
    assert synergy("run", **keys | {"budget": minimum}, format="json").json["explanations"][0]["model_calls"] <= minimum
    synergy("run", **keys | {"budget": minimum - 1}).assert_usage_error("too small")


def test_relations_of_a_grid_and_of_a_text():
    def list_pairs(features, feature_index, layout=None):
        tensors = {"x": np.zeros((1, *feature_index.shape))}
        inputs = InputBatch(
            features, {"x": feature_index.ravel()}, tensors, np.arange(1), tensors, np.ones(1), text_layout=layout
        )
        return [relation.pairs.tolist() for relation in find_relations(inputs)]

    grid = np.kron(np.arange(4).reshape(2, 2), np.ones((3, 2, 2), int))
    assert list_pairs(tuple("abcd"), grid) == [[[0, 1], [0, 2], [1, 3], [2, 3]], [[0, 3], [1, 2]]]
    layout = TextLayout(np.array([0, 0, 1, 1, 1]), np.array([0, 0, 1, 1, 1]), np.arange(5))
    matches, neighbors, repeats, _ = list_pairs(
        ("green", "tea", "a", "Tea", "a#2"), np.array([-1, 0, 1, -1, 2, 3, 3, 4]), layout
    )
    assert (matches, neighbors, repeats) == ([[1, 3]], [[0, 1], [2, 3], [3, 4]], [[2, 4]])


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, "600 calls can't resolve 3,240 sets"),
        ({"top": 5}, "Raise `budget` to 2048"),
        ({"top": 5, "budget": 2048}, None),
    ],
)
def test_dry_run_warns_of_a_budget_that_is_too_small(network_keys, keys, expected):
    [stage] = synergy("run", **network_keys | keys, rows=0, dry_run=True, format="json").json["stages"]
    assert expected in stage["warning"] if expected else stage["warning"] is None


def test_check_of_sets_that_the_search_omits_is_undecided(tmp_path):
    """The 36 million triples can't be estimated, and the five that are found don't bound the others."""
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(1, 600)).astype("f4"))
    model = models.save_model(models.build_network(models.draw_layers([600, 4, 4, 1]), "Tanh"), tmp_path / "m.onnx")
    keys = {"model": model, "inputs": tmp_path / "rows.npy", "baseline": "zeros", "engine": "sampled", "budget": 400}
    result = synergy("run", **keys, order=3, top=5, min_size=3, checks={"size": 3, "max_abs": 100})
    assert result.code == 3
    assert "undecided" in result.err


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (lambda x: x @ np.arange(200.0), 0),
        (lambda x: 0 * x[:, 0], 0),
        (lambda x: x.sum(axis=1) ** 2, 2),
        (lambda x: x[:, 20:29].max(axis=1), -2 / 9),
    ],
    ids=["additive", "constant", "symmetric", "saturated at half density"],
)
def test_games_without_distinct_strongest_sets(function, expected):
    reported = read_sets(run_search(function, 200, top=3, min_size=2, budget=2000))
    assert len(reported) == 3
    assert all(abs(value - expected) <= error + 1e-8 < 0.2 for value, error in reported.values())


def test_gradients_find_stronger_pairs_of_a_wide_network(tmp_path):
    layers, names = models.draw_layers([500, 16, 16, 1]), [f"x{index}" for index in range(500)]
    model = models.save_model(models.build_network(layers, "Relu", names=names), tmp_path / "m.onnx")
    keys = {"rows": np.random.default_rng(0).normal(size=(1, 500)), "top": 10, "min_size": 2, "budget": 3000}
    with_gradients, without = (
        sum(abs(value) for value, _ in read_sets(run_search(model, 500, **keys, derivatives=kind)).values())
        for kind in ("auto", "finite-difference")
    )
    assert with_gradients > 1.2 * without


def test_top_finds_and_confirms_pairs_of_a_dense_game_as_strong_as_estimating_all_sets_does():
    """For f = (w · x)², the synergy of (i, j) is 2 wᵢ wⱼ, and all 7,140 pairs interact."""
    searched_strength = estimated_strength = confirmed_count = 0
    for seed in range(3):
        weights, keys = np.random.default_rng(seed).normal(size=120), {"budget": 1400, "seed": seed, "min_size": 2}
        searched, estimated = (
            read_sets(run_search(lambda x, w=weights: (x @ w) ** 2, 120, **keys, top=top)) for top in (10, None)
        )
        strongest = sorted(estimated, key=lambda members: -abs(estimated[members][0]))[:10]
        searched_strength += abs(weights[list(searched)].prod(axis=1)).sum()
        estimated_strength += abs(weights[strongest].prod(axis=1)).sum()
        confirmed_count += sum(abs(value) > error for value, error in searched.values())
    assert searched_strength >= estimated_strength
    assert confirmed_count >= 27


@pytest.mark.parametrize("top", [3, None])
def test_66_features_where_only_the_middle_stratum_is_below_the_size_cap(top):
    reported = read_sets(run_search(lambda x: (x @ np.arange(1.0, 67)) ** 2, 66, top=top, min_size=2, budget=1500))
    (first, second), (value, error) = max(reported.items(), key=lambda item: item[1][0])
    assert abs(value - 2 * (first + 1) * (second + 1)) <= error + 1e-6

from math import comb, sin

import numpy as np
import polars as pl
import pytest

from synergy_cli import explain
from synergy_cli.core.game import ModelGame, RoundingNoise
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.engines.exact import enumeration
from tests.support import models
from tests.support.brute_force import compute_synergies, distribute_synergies, list_subsets
from tests.support.command import QUADRATIC, ROOT
from tests.support.games import BINARY_METHODS, POLYNOMIAL, SynergyGame, make_method_order


def test_the_papers_quadratic():
    [actual] = explain(QUADRATIC, [[1, 1, 1]], "zeros", engine="exact")
    assert actual.baseline_prediction == -15
    assert {members: value for members, value in zip(actual.sets, actual.values, strict=True) if value} == {
        ("x1",): 2,
        ("x2",): -3,
        ("x1", "x3"): 1,
    }


def test_the_papers_synergies():
    """1 + 2x₁² + 3 sin x₂ + 4x₁x₂²"""
    [actual] = explain(ROOT / "sample_models/sine.onnx", [[1.5, -2]], "zeros", method="synergy", engine="exact")
    assert actual.baseline_prediction == 1
    assert actual.values == pytest.approx([2 * 1.5**2, 3 * sin(-2), 4 * 1.5 * 4], rel=1e-6)


def iter_expected_values(reference, name):
    lines = pl.read_csv(reference / "expected" / name, infer_schema_length=None).filter(
        pl.col("method").is_in(BINARY_METHODS)
    )
    for (method, order), group in lines.group_by("method", "order"):
        features = group.select(pl.concat_list(pl.col("^feature_.*$").cast(str)).list.drop_nulls()).to_series()
        yield method, order, zip(group["row"], features.to_list(), group["value"], strict=True)


def test_the_reference_polynomial(reference, tmp_path):
    path, seen = models.save_model(models.build_polynomial(POLYNOMIAL), tmp_path / "polynomial.onnx"), set()
    for method, order, lines in iter_expected_values(reference, "polynomial.csv"):
        [actual] = explain(path, [[1, 1, 1, 1]], "zeros", method=method, order=order, engine="exact")
        for _, features, value in lines:
            assert actual[features] == pytest.approx(value, abs=1e-9), (method, order, features)
            seen.add(method)
    assert seen == set(BINARY_METHODS)


def test_shapiqs_values_on_boosted_trees(reference):
    directory, compared = reference / "zoo/xgboost-bike", 0
    files = [str(directory / name) for name in ("model.onnx", "inputs.csv", "baseline.csv")]
    for method, order, lines in iter_expected_values(reference, "xgboost-bike.csv"):
        actual = list(explain(*files, rows="0:3", method=method, order=order, engine="exact"))
        assert {explanation.engine for explanation in actual} == {"exact"}
        rounding = float(np.spacing(np.float32(max(abs(explanation.prediction) for explanation in actual))))
        for row, features, value in lines:
            assert actual[row][features] == pytest.approx(value, abs=4 * rounding), (method, row, features)
            compared += 1
    assert compared > 700


def compute_scores(tensors):
    """[point, target]: synergies of every size, and a missing value counts as 0.3."""
    x = np.nan_to_num(np.hstack([tensors["a"], tensors["b"].reshape(-1, 4)]), nan=0.3)
    return np.column_stack([np.sin(x @ np.arange(1, 9)), np.prod(1 + x, axis=1), x.max(axis=1)])


@pytest.fixture(scope="module")
def cases():
    """Five features over two inputs, with a group, fixed elements, and from none to all of them null."""
    rng = np.random.default_rng(1)
    feature_index = np.array([2, 0, FIXED, 4, 1, 2, FIXED, 3])
    baselines, rows = rng.normal(size=(3, 8)), rng.normal(size=(6, 8))
    baselines[0, 1] = baselines[1, 1] = np.nan
    for nulls, row in enumerate(rows):
        same = np.isin(feature_index, rng.permutation(5)[:nulls])
        row[same] = baselines[0, same]

    def split_inputs(flat):
        return {"a": flat[..., :4], "b": flat[..., 4:].reshape(-1, 2, 2)}

    by_input = {"a": feature_index[:4], "b": feature_index[4:]}
    inputs = InputBatch(
        tuple("vwxyz"), by_input, split_inputs(rows), np.arange(6), split_inputs(baselines), np.array([0.5, 0.2, 0.3])
    )

    def evaluate_coalition(row, present):
        points = np.where(np.isin(feature_index, (*present, FIXED)), row, baselines)
        return inputs.weights @ compute_scores(split_inputs(points))

    return inputs, [compute_synergies(lambda present, row=row: evaluate_coalition(row, present), 5) for row in rows]


@pytest.mark.parametrize("order", range(1, 7))
@pytest.mark.parametrize(
    ("names", "batch"), [(BINARY_METHODS, 1), (BINARY_METHODS, 6), (BINARY_METHODS, 4096), (["synergy"], 6)]
)
def test_against_brute_force(cases, order, names, batch):
    inputs, phis = cases
    method_orders = [make_method_order(name, order) for name in names]
    estimates = enumeration.compute_interactions(
        ModelGame(inputs, compute_scores, 3, RoundingNoise(0), batch), method_orders
    )
    for name, actual in zip(names, estimates, strict=True):
        expected = np.array([distribute_synergies(phi, name, order, 5) for phi in phis], float).swapaxes(1, 2)
        assert np.allclose(actual.values, expected, rtol=0, atol=1e-10), name
        assert np.allclose(actual.baseline_prediction, [phi[()] for phi in phis])
        assert np.allclose(actual.prediction, [sum(phi.values()) for phi in phis])


@pytest.mark.parametrize("names", [BINARY_METHODS, ["synergy"]])
def test_null_features_cost_nothing_and_methods_share_calls(cases, names):
    inputs, call_sizes = cases[0], []

    def count_and_score(tensors):
        call_sizes.append(len(tensors["a"]))
        return compute_scores(tensors)

    actual = enumeration.compute_interactions(
        ModelGame(inputs, count_and_score, 3, RoundingNoise(0), 64), [make_method_order(name, 2) for name in names]
    )
    active_counts = inputs.is_active.sum(axis=-1)
    assert active_counts[:, 0].tolist() == [5, 4, 3, 2, 1, 0]
    assert actual[0].calls.sum() == sum(call_sizes) <= (2**active_counts).sum()


def test_a_long_table_in_many_blocks():
    n, rng = 17, np.random.default_rng(2)
    phi = {tuple(sorted(rng.permutation(n)[:size])): rng.normal() for size in range(1, n + 1)}
    planted = SynergyGame(phi, n)
    inputs = InputBatch(
        ("x",) * n,
        {"x": np.arange(n)},
        {"x": np.ones((1, n))},
        np.arange(1),
        {"x": np.zeros((1, n))},
        np.ones(1),
    )
    game = ModelGame(
        inputs, lambda points: planted.evaluate_coalitions(None, points["x"][None] > 0)[0].T, 1, RoundingNoise(0), 512
    )
    for name, actual in zip(
        BINARY_METHODS,
        enumeration.compute_interactions(game, [make_method_order(name, 3) for name in BINARY_METHODS]),
        strict=True,
    ):
        assert np.allclose(actual.values[0, 0], distribute_synergies(phi, name, 3, n), rtol=0, atol=1e-9), name


@pytest.mark.parametrize("order", [1, 2, 3])
def test_synergy_is_exact_on_60_features(order):
    n, rng = 60, np.random.default_rng(order)
    phi = {tuple(sorted(rng.permutation(n)[:size])): rng.normal() for size in [1, 2, 3] * 5 + [4, 30, 60]}

    def compute_output(x):
        return 7 + sum(value * x[:, list(members)].prod(axis=1) for members, value in phi.items())

    [actual] = explain(compute_output, np.ones((1, n)), "zeros", method="synergy", order=order)
    assert actual.engine == "exact"
    assert actual.model_calls == sum(comb(n, size) for size in range(order + 1)) + 1
    assert np.allclose(
        actual.values, [phi.get(members, 0) for members in list_subsets(range(n), order)[1:]], atol=1e-12
    )
    assert actual.residual == pytest.approx(sum(value for members, value in phi.items() if len(members) > order))


@pytest.mark.parametrize("order", [2, 3])
def test_errors_cover_float32_rounding(tmp_path, order):
    layers, rows = models.draw_layers([8, 32, 1]), np.random.default_rng(0).normal(size=(20, 8)).astype("f")
    precise = [(matrix.astype(float), bias.astype(float)) for matrix, bias in layers]
    float32_result, float64_result = (
        explain(
            models.save_model(models.build_network(weights), tmp_path / f"{index}.onnx"),
            rows.astype(float),
            "zeros",
            method=BINARY_METHODS,
            order=order,
        )
        for index, weights in enumerate((layers, precise))
    )
    known = ~np.isnan(float64_result.values)
    assert (abs(float32_result.values - float64_result.values) <= float32_result.errors)[known].mean() >= 0.95
    assert float32_result.errors[known].max() < 1e-4

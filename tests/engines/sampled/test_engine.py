"""Default budgets, and the sampled engine through `explain()` and the command."""

from math import comb

import numpy as np
import pytest

from synergy_cli import explain
from synergy_cli.core.errors import SynergyError
from synergy_cli.engines import budgets
from synergy_cli.model.analysis.model_cost import ModelCost
from synergy_cli.runner.job import open_job
from synergy_cli.spec.loader import load_spec
from tests.support import models
from tests.support.command import synergy
from tests.support.coverage import assert_coverage
from tests.support.games import make_method_order


@pytest.fixture
def network(tmp_path):
    def create_spec_keys(*widths, rows=1):
        model = models.build_network(models.draw_layers(widths), "Relu")
        np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(rows, widths[0])).astype("f4"))
        return {
            "model": models.save_model(model, tmp_path / "m.onnx"),
            "inputs": tmp_path / "rows.npy",
            "baseline": "zeros",
        }

    return create_spec_keys


@pytest.mark.parametrize(
    ("widths", "keys", "engine"),
    [
        ((20, 128, 128, 1), {}, "exact"),
        ((24, 128, 128, 1), {}, "sampled"),
        ((24, 128, 128, 1), {"engine": "exact"}, "exact"),
        ((20, 1024, 1024, 1), {}, "sampled"),
        ((200, 1024, 1), {"method": "synergy"}, "exact"),
        ((12, 8, 8, 1), {"budget": 4095}, "sampled"),
        ((12, 8, 8, 1), {"budget": 4096}, "exact"),
    ],
)
def test_auto_selects_exact_engine_within_its_budget(network, widths, keys, engine):
    job = open_job(load_spec(None, network(*widths) | keys))
    [assignment] = job.planner.assign_engines(next(job.dataset.iter_chunks()).inputs)
    assert assignment.engine.name == engine


@pytest.mark.parametrize(("flops", "n"), [(2e9, 16), (6e8, 12)])
def test_expensive_model_gets_far_fewer_calls_than_enumeration(flops, n):
    cost = ModelCost(flops, 8)
    sampled_budget = budgets.compute_sampled_budget(cost, make_method_order("shapley-taylor", 2), n, 1)
    assert 500 < sampled_budget < 1500
    assert max(2 * sampled_budget, budgets.compute_exact_budget(cost)) < 2**n


def test_default_budget_converges_on_large_background():
    def predict(x):
        return np.tanh(x.sum(axis=1) / 10)

    rng = np.random.default_rng(0)
    [result] = explain(predict, rng.normal(size=(1, 40)), rng.normal(size=(5000, 40)), method="shapley")
    assert (result.engine, result.status) == ("sampled", "ok")
    assert 100 < result.details["baselines_used"] < 5000
    assert result.residual == pytest.approx(0, abs=1e-12)


@pytest.mark.parametrize("keys", [{}, {"order": 3}, {"engine": "sampled", "method": "synergy,k-sii"}])
def test_insufficient_budget_error_names_the_minimum(network, keys):
    keys = network(16, 8, 8, 1) | keys
    with pytest.raises(SynergyError, match="Raise `budget` to at least") as error:
        explain(**keys, budget=50)
    min_budget = int(str(error.value).split("at least ")[1].split(",")[0])
    assert explain(**keys, budget=min_budget)[0].model_calls == min_budget
    assert synergy("run", **keys, budget=min_budget - 1).assert_usage_error(f"at least {min_budget}")


def test_too_many_features_raise_before_sampling():
    with pytest.raises(SynergyError, match="5,000 active features"):
        explain(lambda x: x.sum(axis=1), np.ones((1, 5000)), "zeros", order=1)


def test_a_rows_values_depend_on_the_seed_but_not_on_other_rows_or_jobs(network):
    keys = network(14, 8, 8, 1, rows=3) | {"budget": 200}
    expected = explain(**keys, jobs=2).values
    assert (explain(**keys, jobs=1).values == expected).all()
    assert (explain(**keys, rows="2", jobs=2).values[0] == expected[2]).all()
    assert (explain(**keys, rows="2", seed=1).values[0] != expected[2]).any()


def test_unreachable_tolerance_is_reported(network):
    result = synergy("run", **network(14, 8, 8, 1), budget=200, tolerance=1e-6)
    assert result.code == 3
    assert set(result.table["status"]) == {"unconverged"}


@pytest.mark.parametrize("name", ["xgboost-breast-cancer-nan", "sklearn-random-forest-classifier"])
def test_real_trees_as_a_black_box_agree_with_the_tree_engine(reference, name):
    directory = reference / "zoo" / name
    keys = {"inputs": directory / "inputs.csv", "baseline": directory / "baseline.csv", "rows": "0:2"}
    expected, result = (explain(directory / "model.onnx", **keys, engine=engine) for engine in ("tree", "sampled"))
    absolute_errors = abs(result.values - expected.values)
    assert_coverage(absolute_errors <= result.errors + expected.errors)
    assert (absolute_errors[..., 30:].max(axis=-1) < 0.05 * abs(expected.values[..., 30:]).max(axis=-1)).all()


def test_additive_model_has_pairs_within_rounding_error(reference):
    directory = reference / "zoo/sklearn-logistic-zipmap"
    files = [directory / name for name in ("model.onnx", "inputs.csv", "baseline.csv")]
    for result in explain(*files, rows="0:5", engine="sampled"):
        assert result.status == "ok"
        assert (abs(result.values[30:]) <= result.errors[30:]).all()
        assert result.errors.max() < 1e-4


def test_a_larger_budget_or_an_unmet_tolerance_never_gets_a_worse_fit():
    rng = np.random.default_rng(0)
    terms = [(rng.choice(40, cost, replace=False), rng.normal()) for cost in rng.integers(2, 8, 70)]

    def predict(x):
        return sum(value * x[:, players].prod(axis=1) for players, value in terms).astype(np.float32)

    expected = np.zeros((40, 40))
    for players, value in terms:
        expected[np.ix_(players, players)] += value / comb(len(players), 2)

    def compute_max_error(**keys):
        [result] = explain(predict, np.ones((1, 40)), "zeros", method="shapley-taylor", **keys)
        return abs(result.values[40:] - expected[np.triu_indices(40, 1)]).max()

    # A fit that finds every term leaves only float32 rounding.
    for keys in ({"budget": 24_000}, {"budget": 24_000, "tolerance": 1e-4}):
        assert compute_max_error(**keys) < 1e-5

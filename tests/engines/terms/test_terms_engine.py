"""The terms engine through `explain()` and the command, against the exact engine."""

import json
from dataclasses import replace

import numpy as np
import pytest

from synergy_cli import SynergyError, explain
from synergy_cli.engines import budgets
from synergy_cli.engines.terms import engine, planning
from synergy_cli.runner.job import open_job
from synergy_cli.spec.loader import load_spec
from tests.support import models, trees
from tests.support.command import synergy
from tests.support.games import BINARY_METHODS
from tests.support.models import build_model, make_tensor_info, node
from tests.support.random_graphs import FEATURE_COUNT, RandomGraph


def draw_rows(count, width, seed=0):
    return np.random.default_rng(seed).normal(size=(count, width)).astype(np.float32)


def draw_sparse_layers(widths, fan_in):
    """Each first-layer unit reads `fan_in` features, and each later hidden unit one unit."""
    layers, rng = models.draw_layers(widths), np.random.default_rng(0)
    for depth, (matrix, _) in enumerate(layers[:-1]):
        count = 1 if depth else fan_in
        matrix *= (rng.random(matrix.shape).argsort(axis=0) < count) * np.sqrt(len(matrix) / count)
    return layers


def build_kernel_machine(width, vector_count=20):
    parameters = {"coefficients": draw_rows(1, vector_count, 1)[0].tolist(), "n_supports": vector_count, "rho": [0.3]}
    parameters |= {
        "support_vectors": draw_rows(vector_count, width, 2).ravel().tolist(),
        "kernel_params": [1 / width, 0, 3],
    }
    svm = node("SVMRegressor", ["x"], ["y"], domain="ai.onnx.ml", kernel_type="RBF", **parameters)
    return build_model([svm], [make_tensor_info("x", [None, width])], [make_tensor_info("y", [None, 1])])


def build_blend(width, network_width):
    """Trees, plus a linear model, plus a deep network of the first `network_width` features."""
    rng = np.random.default_rng(0)
    forest = [trees.make_random_tree(rng, width, 3, trees.MODES[:2], stop=0) for _ in range(5)]
    layers = models.draw_layers([width, 6, 6, 1])
    layers[0][0][network_width:] = 0
    model = models.build_network(layers)
    model.graph.node[-1].output[0] = "network"
    model.graph.node.extend(
        [
            trees.make_ensemble_node(forest, "x", "trees"),
            node("LinearRegressor", ["x"], ["linear"], domain="ai.onnx.ml", coefficients=[0.5] * width),
            node("Sum", ["network", "trees", "linear"], ["y"]),
        ]
    )
    return model


BUILDERS = {
    "product": build_kernel_machine,
    "glm": lambda width: models.build_network(models.draw_layers([width, 2]), link="Exp"),
    "logistic": lambda width: models.build_network(models.draw_layers([width, 2]), link="Sigmoid"),
    "tanh": lambda width: models.build_network(models.draw_layers([width, 5, 2]), "Tanh"),
    "relu": lambda width: models.build_network(models.draw_layers([width, 5, 2]), "Relu"),
    "sparse": lambda width: models.build_network(draw_sparse_layers([width, 12, 2], 4), "Relu"),
    "deep sparse": lambda width: models.build_network(draw_sparse_layers([width, 12, 12, 2], 4), "Relu"),
    "blend": lambda width: build_blend(width, 5),
}
ALGORITHMS = {
    "glm": "product",
    "logistic": "series",
    "tanh": "series",
    "relu": "series",
    "blend": "additive, exact, tree",
}
ALGORITHMS |= {"product": "product", "sparse": "enumeration", "deep sparse": "enumeration"}


@pytest.fixture
def create_job(tmp_path):
    def create_keys(model, width, row_count=1):
        proto = BUILDERS[model](width) if isinstance(model, str) else model
        np.save(tmp_path / "rows.npy", draw_rows(row_count, width))
        path = models.save_model(proto, tmp_path / "model.onnx")
        return {"model": path, "inputs": tmp_path / "rows.npy", "baseline": "zeros", "target": "all", "scale": "output"}

    return create_keys


@pytest.fixture
def layers_only(monkeypatch):
    """Narrow units take the algorithms of wide ones, so that the exact engine can check those."""
    monkeypatch.setattr(planning, "MAX_FORM_COALITIONS", 16)


def assert_matches_exact_engine(keys, engine="terms"):
    actual, expected = explain(**keys, engine=engine), explain(**keys, engine="exact")
    assert [item.status for item in actual] == [item.status for item in expected]
    assert not (abs(actual.values - expected.values) > actual.errors + expected.errors).any()
    assert (np.isnan(actual.values) == np.isnan(expected.values)).all()
    return actual


@pytest.mark.parametrize("seed", range(40))
def test_random_graphs_match_the_exact_engine(create_job, monkeypatch, seed):
    if seed % 2:
        monkeypatch.setattr(planning, "MAX_FORM_COALITIONS", 1)
    keys = create_job(RandomGraph(seed).build_proto(), FEATURE_COUNT, 2) | {"baseline": draw_rows(2, FEATURE_COUNT, 1)}
    keys |= {
        "method": [BINARY_METHODS[seed % 10], BINARY_METHODS[seed // 4]][: 1 + (seed % 10 != seed // 4)],
        "order": 1 + seed % 4,
    }
    try:
        assert_matches_exact_engine(keys)
    except SynergyError as error:
        assert "no sum of simpler terms" in str(error)


@pytest.mark.parametrize("name", BUILDERS)
def test_each_algorithm_with_groups_fixed_columns_and_weighted_baselines(create_job, layers_only, tmp_path, name):
    background, rows = draw_rows(3, 12, 1), draw_rows(2, 12)
    rows[0, 6:], background[:, 6:] = 0, 0
    header = ",".join(f"f{column}" for column in range(12))
    np.savetxt(tmp_path / "rows.csv", rows, delimiter=",", header=header, comments="")
    np.savetxt(tmp_path / "background.csv", background[[0, 1, 1, 2, 2, 2]], delimiter=",", header=header, comments="")
    keys = create_job(name, 12) | {"inputs": tmp_path / "rows.csv", "baseline": tmp_path / "background.csv"}
    methods = ["synergy", "shapley-taylor", "k-sii"] if name == "relu" else BINARY_METHODS
    keys |= {"groups": {"g": ["f1", "f7"]}, "fixed": ["f2"], "method": methods, "order": 3}
    result = assert_matches_exact_engine(keys)
    assert {item.engine for item in result} == {"terms"}
    assert set(result[0].details["term_engines"].split(", ")) - {"additive"} == set(ALGORITHMS[name].split(", ")) - {
        "additive"
    }
    assert np.nanmax(result.errors) < (0.02 if name == "relu" else 1e-3)
    inactive = [index for index, members in enumerate(result[0].sets) if "f9" in members]
    assert not result[0].values[inactive].any()
    assert not result[0].errors[inactive].any()


@pytest.mark.parametrize("name", ["product", "tanh", "sparse", "blend"])
@pytest.mark.parametrize(
    "selection",
    [
        {"top": 5, "min_size": 2},
        {"involving": ["x[3]"], "total": True},
        {"involving": ["x[3]"]},
        {"sets": [["x[1]", "x[4]", "x[9]"], ["x[2]"]]},
    ],
)
def test_selected_sets_keep_their_values(create_job, name, selection):
    keys = create_job(name, 48) | {"order": 3, "target": "0"}
    [complete], [selected] = explain(**keys), explain(**keys, **selection)
    expected = dict(zip(complete.sets, complete.values, strict=True))
    assert selected.engine == "terms"
    assert (abs(selected.values - [expected.get(members, 0) for members in selected.sets]) <= selected.errors).all()
    if "top" in selection:
        assert abs(selected.values).min() == pytest.approx(np.sort(abs(complete.values[48:]))[-5])


def test_wide_sparse_network_is_exact_past_the_limit_on_all_sets(create_job):
    keys = create_job(models.build_network(draw_sparse_layers([850, 50, 1], 5), "Relu"), 850)
    [result] = explain(**keys, order=4, top=10)
    assert (result.engine, result.status, len(result.values), result.model_calls) == ("terms", "ok", 10, 3)
    assert result.residual == pytest.approx(0, abs=1e-5)


@pytest.mark.parametrize(
    ("name", "width", "keys", "expected"),
    [
        ("tanh", 8, {}, "exact"),
        ("relu", 22, {}, "exact"),
        ("tanh", 22, {}, "terms"),
        ("relu", 40, {}, "terms"),
        ("product", 40, {"budget": 100}, "terms"),
        ("deep sparse", 40, {}, "terms"),
        ("product", 40, {"engine": "sampled"}, "sampled"),
        ("sparse", 16, {"engine": "exact"}, "exact"),
    ],
)
def test_auto_takes_the_terms_only_where_they_are_better(create_job, name, width, keys, expected):
    job = open_job(load_spec(None, create_job(name, width) | keys))
    [assignment] = job.planner.assign_engines(next(job.dataset.iter_chunks()).inputs)
    assert assignment.engine.name == expected


def test_a_blend_samples_only_its_network(create_job):
    keys = create_job(build_blend(18, 13), 18) | {"budget": 1500}
    [result], [expected] = explain(**keys), explain(**keys | {"budget": None}, engine="exact")
    is_in_network = np.array([all(int(name[2:-1]) < 13 for name in members) for members in result.sets])
    assert result.model_calls <= 1500
    assert result.errors[~is_in_network].max() < 1e-4 < result.errors[is_in_network].max()
    assert np.mean(abs(result.values - expected.values) <= result.errors + expected.errors) > 0.9


def test_dry_run_lists_the_terms_and_their_engines(create_job):
    keys = create_job(build_blend(40, 30), 40) | {"budget": 2000}
    [stage] = json.loads(synergy("run", "--dry-run", **keys, format="json").out)["stages"]
    assert {terms["kind"]: terms["engine"] for terms in stage["terms"]} == {
        "additive": "additive",
        "trees": "tree",
        "opaque": "sampled",
    }
    assert "6 opaque, of up to 30 features: sampled" in synergy("run", "--dry-run", **keys).out


def test_a_kinked_series_is_refined_to_the_tolerance(create_job, layers_only):
    keys = create_job("relu", 14)
    for tolerance in (None, 3e-4):
        result = assert_matches_exact_engine(keys | {"tolerance": tolerance})
        assert abs(result.residuals).max() < 1e-5
        assert (
            result.errors[..., 14:].max(axis=-1) <= (tolerance or 0.01) * abs(result.values[..., 14:]).max(axis=-1)
        ).all()


def test_an_unreachable_tolerance_is_reported(create_job, monkeypatch):
    monkeypatch.setattr(budgets, "TOLERANCE_FLOPS", 1)
    result = synergy("run", **create_job("relu", 30), tolerance=1e-5)
    assert result.code == 3
    assert set(result.table["status"]) == {"unconverged"}


def test_values_do_not_depend_on_jobs_or_other_rows(create_job):
    keys = create_job("relu", 30, 3)
    expected = explain(**keys, jobs=1).values
    assert (explain(**keys, jobs=2).values == expected).all()
    assert explain(**keys, rows="2").values == pytest.approx(expected[4:], abs=1e-7)


def test_a_mismatched_sum_falls_back_to_the_exact_engine(create_job, monkeypatch):
    analyze_structure, structures = engine.analyze_structure, {}

    def double_weights(model, inputs):
        structure = analyze_structure(model, inputs)
        terms = tuple(replace(terms, weights=2 * terms.weights) for terms in structure.terms)
        return structures.setdefault(id(structure), replace(structure, terms=terms))

    keys = create_job("sparse", 14)
    assert explain(**keys)[0].engine == "terms"
    monkeypatch.setattr(engine, "analyze_structure", double_weights)
    for name in ("auto", "terms"):
        assert assert_matches_exact_engine(keys, name)[0].engine == "exact"


@pytest.mark.parametrize("name", ["tanh", "sparse", "product"])
def test_rows_with_nan_or_infinity_match_the_exact_engine(create_job, layers_only, name):
    rows = draw_rows(3, 16)
    rows[0, :8], rows[1, 3] = np.nan, np.inf
    assert assert_matches_exact_engine(create_job(name, 16) | {"inputs": rows}, "auto")[-1].engine == "terms"


def test_an_opaque_model_is_refused_by_name(create_job):
    keys = create_job(models.build_network(models.draw_layers([8, 4, 4, 1])), 8)
    with pytest.raises(SynergyError, match=r"no sum of simpler terms\. Set `engine` to auto"):
        explain(**keys, engine="terms")


@pytest.mark.parametrize("name", ["product", "deep sparse"])
def test_audit_runs_every_test_on_the_terms(create_job, name):
    keys = create_job(name, 30) | {"method": "shapley-taylor", "count": 1}
    report = json.loads(synergy("audit", **keys, format="json").out)
    findings = [finding for finding in report["findings"] if finding["on"] == "model"]
    assert {finding["status"] for finding in findings} == {"holds"}
    assert all("terms" in finding["engines"] for finding in findings if finding["test"] != "linearity")


@pytest.mark.parametrize("name", BUILDERS)
def test_rows_with_few_or_no_active_features(create_job, layers_only, name):
    rows = draw_rows(4, 12) * (np.arange(12) < np.array([[0], [1], [5], [12]]))
    result = assert_matches_exact_engine(create_job(name, 12) | {"inputs": rows, "order": 3})
    assert not result.values[0].any()


def test_a_target_without_terms_is_zero(create_job):
    layers = models.draw_layers([30, 4, 2])
    layers[-1][0][:, 0] = 0
    for target in ("0", "all"):
        result = explain(**create_job(models.build_network(layers, "Relu"), 30) | {"target": target})[0]
        assert (result.engine, result.status, result.values.any()) == ("terms", "ok", False)


def test_lookup_tables_that_cancel_have_a_rounding_floor(create_job):
    nodes = [
        node("Less", ["x", "edge"], ["below"]),
        node("Cast", ["below"], ["bins"], to=1),
        node("MatMul", ["bins", "w"], ["y"]),
    ]
    shapes = [make_tensor_info("x", [None, 30])], [make_tensor_info("y", [None, 1])]
    keys = create_job(build_model(nodes, *shapes, {"edge": np.float32(0.5), "w": draw_rows(30, 1)}), 30, 8)
    assert 1e-8 < open_job(load_spec(None, keys)).planner.model.noise.floor < 1e-6

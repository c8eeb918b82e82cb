"""The tree engine against the exact engine, which evaluates every coalition with onnxruntime."""

import json
from dataclasses import replace

import numpy as np
import pytest

from synergy_cli import explain
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.inputs import FIXED
from synergy_cli.core.members import list_members
from synergy_cli.model.trees import ensemble
from tests.support import models, trees
from tests.support.models import make_tensor_info, node
from tests.support.trees import assert_equals_exact, make_random_rows, make_random_tree

ML = {"domain": "ai.onnx.ml"}


def make_forest(rng, n, count=6, depth=5, **options):
    return [make_random_tree(rng, n, depth, **options) for _ in range(count)]


def make_finite_rows(rng, count, n):
    return rng.normal(0.5, 1.5, (count, n)).astype(np.float32)


def list_auto_engines(proto, rows, baselines, **keys):
    """Return the engine that `auto` selects for each row."""
    planner, batch = trees.make_planner(proto, rows, baselines, method="shapley", **keys)
    engine_names = {
        row: assignment.engine.name for assignment in planner.assign_engines(batch) for row in assignment.row_indices
    }
    return [engine_names[row] for row in range(len(rows))]


@pytest.mark.parametrize("seed", range(24))
def test_random_ensembles(seed):
    """Every mode, values on thresholds, NaN, infinities, repeated features, stumps and single leaves."""
    rng = np.random.default_rng(seed)
    n, targets = int(rng.integers(1, 8)), 1 + seed % 3
    operator = trees.make_ensemble_node(
        make_forest(rng, n, depth=seed % 8),
        targets=targets,
        base_values=rng.normal(size=targets).tolist(),
        aggregate_function=["SUM", "AVERAGE"][seed % 2],
    )
    baselines = make_random_rows(rng, [1, 3, 9, 1, 70][seed % 5], n)
    assert_equals_exact(
        trees.make_tree_model([operator], n),
        make_random_rows(rng, 12, n),
        baselines,
        weights=rng.dirichlet(np.ones(len(baselines))),
        order=[1, 2, 3, "all"][seed % 4],
    )


@pytest.mark.parametrize("seed", range(8))
def test_opset_5(seed):
    rng, dtype = np.random.default_rng(seed), [np.float32, np.float64][seed % 2]
    operator = trees.make_opset5_ensemble_node(
        make_forest(rng, 5, depth=3, stop=0), 2, dtype, aggregate_function=seed // 4
    )
    rows, baselines = make_random_rows(rng, 12, 5, dtype), make_random_rows(rng, 2, 5, dtype)
    assert_equals_exact(trees.make_tree_model([operator], 5, dtype=dtype), rows, baselines, order=3)


@pytest.mark.parametrize("dtype", [np.float64, np.int64])
def test_other_input_types(dtype):
    rng = np.random.default_rng(0)
    rows = rng.choice([-1.5, 0, 0.1, np.float32(0.1), 1, 2, 3], (20, 4)).astype(dtype)
    operator = trees.make_ensemble_node(make_forest(rng, 4), targets=3, labels=range(3))
    assert_equals_exact(trees.make_tree_model([operator], 4, dtype=dtype), rows[1:], rows[:1])


def make_chain_tree(columns, rng):
    """A tree with one long path, which a row of ones follows to its end."""
    tree = 1.0
    for column in columns:
        tree = ("BRANCH_GT", int(column), [rng.random()], 0, tree, rng.normal())
    return tree


def test_depth_30():
    rng = np.random.default_rng(0)
    proto = trees.make_tree_model(
        [trees.make_ensemble_node([make_chain_tree(rng.integers(0, 11, 30), rng) for _ in range(3)])], 11
    )
    rows = np.where(rng.random((8, 11)) < 0.8, 1, rng.random((8, 11))).astype(np.float32)
    assert_equals_exact(proto, rows[2:], np.stack([rows[0], 0 * rows[1]]), order=4)


@pytest.mark.parametrize("depth", [30, 70])
def test_deep_leaf_keeps_full_precision(depth):
    """Half the features must come from the row and half from the baseline; the weights are known exactly."""
    tree, half = 1.0, depth // 2
    for column in range(depth):
        tree = ("BRANCH_GT" if column < half else "BRANCH_LT", column, [0.5], 0, tree, 0.0)
    ones = np.ones((1, depth), np.float32)
    (result,) = trees.compute_estimates(
        trees.make_tree_model([trees.make_ensemble_node([tree])], depth), ones, 0 * ones, method="shapley"
    )
    weight = 1 / (half * np.prod([(half + i) / i for i in range(1, half + 1)]))
    np.testing.assert_allclose(result.values[0, 0], np.repeat([weight, -weight], half), rtol=1e-12)


def test_wide_model_matches_its_used_features():
    """Five of 300 features get the values of the five-feature model, and no other set is held."""
    columns = np.array([3, 64, 129, 256, 299])
    operator = trees.make_ensemble_node(make_forest(np.random.default_rng(0), 5))
    narrow = trees.make_tree_model([operator], 5)
    wide = trees.make_tree_model(
        [node("Gather", ["x", "columns"], ["selected"], axis=1), operator], 300, {"columns": columns}
    )
    wide.graph.node[1].input[0] = "selected"
    rows = make_random_rows(np.random.default_rng(1), 5, 300)
    (result,) = trees.compute_estimates(wide, rows[1:], rows[:1], method="faith-shap")
    (narrow_result,) = trees.compute_estimates(
        narrow, rows[1:, columns], rows[:1, columns], "exact", method="faith-shap"
    )
    np.testing.assert_array_equal(result.members, np.append(columns, -1)[list_members(5, 2)])
    np.testing.assert_allclose(result.values, narrow_result.values, atol=1e-5)


@pytest.mark.parametrize("scale", ["margin", "output"])
@pytest.mark.parametrize("baselines", [1, 40])
def test_groups_and_fixed_columns(scale, baselines):
    rng = np.random.default_rng(3)
    operator = trees.make_ensemble_node(make_forest(rng, 8, 12), labels=[0, 1], post_transform="LOGISTIC")
    rows, background = make_random_rows(rng, 30, 8), make_random_rows(rng, baselines, 8)
    feature_index = [2, FIXED, 0, 1, 0, 3, FIXED, 2]
    assert_equals_exact(
        trees.make_tree_model([operator], 8), rows, background, feature_index=feature_index, scale=scale, order=3
    )


@pytest.mark.parametrize(
    ("classes", "leaf_class_count", "link"),
    [
        (2, 1, "LOGISTIC"),
        (2, 2, "SOFTMAX"),
        (2, 1, "NONE"),
        (3, 3, "SOFTMAX"),
        (3, 3, "NONE"),
        (3, 2, "SOFTMAX"),
    ],
)
@pytest.mark.parametrize("scale", [None, "output"])
def test_classifiers(classes, leaf_class_count, link, scale):
    rng = np.random.default_rng(classes)
    base = {"base_values": [0.3] * (1 if classes == 2 else classes)} if leaf_class_count != 2 or classes > 2 else {}
    operator = trees.make_ensemble_node(
        make_forest(rng, 5), targets=leaf_class_count, labels=range(classes), post_transform=link, **base
    )
    assert_equals_exact(
        trees.make_tree_model([operator], 5), make_random_rows(rng, 9, 5), make_random_rows(rng, 2, 5), scale=scale
    )


def test_link_enumerates_only_used_features_up_to_a_limit():
    rng = np.random.default_rng(0)
    rows = make_finite_rows(rng, 3, 60)

    def make_sigmoid_model(ensemble):
        return trees.make_tree_model(
            [trees.make_ensemble_node(ensemble, output="z"), node("Sigmoid", ["z"], ["y"])], 60
        )

    (result,) = trees.compute_estimates(
        make_sigmoid_model(make_forest(rng, 6)), rows[1:], rows[:1], scale="output", method="shapley"
    )
    np.testing.assert_allclose(result.values.sum(axis=-1), result.prediction - result.baseline_prediction, atol=1e-12)
    assert abs(result.values).max() > 1e-3
    assert result.calls.tolist() == [1, 1]
    wide = make_sigmoid_model(make_forest(rng, 60, 40))
    assert list_auto_engines(wide, rows[1:], rows[:1], scale="margin") == ["tree"] * 2
    with pytest.raises(SynergyError, match="only `scale: margin` is exact at any width"):
        trees.compute_estimates(wide, rows[1:], rows[:1], scale="output")


@pytest.mark.parametrize("order", [2, 3])
def test_link_evaluates_only_the_subsets_of_selected_sets(order):
    rng = np.random.default_rng(0)
    nodes = [trees.make_ensemble_node(make_forest(rng, 60, 40), output="z"), node("Sigmoid", ["z"], ["y"])]
    proto, rows = trees.make_tree_model(nodes, 60), make_finite_rows(rng, 3, 60)
    names = [f"x{index}" for index in range(60)]
    keys = {"features": names, "sets": [[name] for name in names], "order": order, "scale": "output"}
    actual, expected = (explain(proto, rows[1:], rows[:1], engine=engine, **keys) for engine in ("auto", "exact"))
    assert (actual[0].engine, actual[0].model_calls) == ("tree", 63) and abs(expected[0].values).max() > 1e-4
    np.testing.assert_allclose(actual.values, expected.values, atol=1e-6)


def test_several_operators_and_an_affine_tail():
    rng = np.random.default_rng(0)
    nodes = [
        node("Neg", ["x"], ["negative"]),
        trees.make_ensemble_node(make_forest(rng, 5), output="a", targets=2),
        trees.make_ensemble_node(make_forest(rng, 5), source="negative", output="b"),
        node("Concat", ["a", "b"], ["both"], axis=1),
        node("Gemm", ["both", "mix", "shift"], ["mixed"]),
        node("Sub", ["mixed", "b"], ["less"]),
        node("Div", ["less", "three"], ["y"]),
    ]
    weights = {"mix": make_finite_rows(rng, 3, 2), "shift": np.float32([100, -3]), "three": np.float32(3)}
    assert_equals_exact(
        trees.make_tree_model(nodes, 5, weights), make_random_rows(rng, 9, 5), make_random_rows(rng, 2, 5)
    )


def test_text_and_integer_inputs_through_encoders():
    rng = np.random.default_rng(0)
    nodes = [
        node("OneHotEncoder", ["color"], ["hot"], cats_strings=["red", "green", "blue"], **ML),
        node("Flatten", ["hot"], ["colors"]),
        node(
            "Imputer",
            ["size"],
            ["filled"],
            imputed_value_floats=[1.0, 2.0],
            replaced_value_float=np.nan,
            **ML,
        ),
        node("Scaler", ["count"], ["scaled"], offset=[1.0], scale=[0.5], **ML),
        node("Concat", ["filled", "colors", "scaled"], ["x"], axis=1),
        trees.make_ensemble_node(make_forest(rng, 6, 12)),
    ]
    inputs = [
        make_tensor_info("color", [None, 1], object),
        make_tensor_info("size", [None, 2]),
        make_tensor_info("count", [None, 1], np.int64),
    ]
    data = {
        "color": rng.choice(["red", "green", "blue", "other"], (14, 1)).astype(object),
        "size": make_random_rows(rng, 14, 2),
        "count": rng.integers(-3, 8, (14, 1)),
    }
    rows, baselines = ({name: data[name][row_slice] for name in data} for row_slice in (slice(12), slice(12, 14)))
    feature_index = {"color": np.array([0]), "size": np.array([3, 1]), "count": np.array([2])}
    assert_equals_exact(
        models.build_model(nodes, inputs, [make_tensor_info("y", [None, 1])]),
        rows,
        baselines,
        feature_index=feature_index,
    )


def test_a_column_from_two_features_needs_them_grouped():
    """The dependence shows only above 1000, where no test input would detect it."""
    rng = np.random.default_rng(0)
    nodes = [
        node("Gather", ["x", "partner"], ["other"], axis=1),
        node("Greater", ["other", "far"], ["is_far"]),
        node("Where", ["is_far", "other", "x"], ["derived"]),
        trees.make_ensemble_node(make_forest(rng, 4), source="derived"),
    ]
    proto = trees.make_tree_model(nodes, 4, {"partner": np.array([1, 1, 2, 3]), "far": np.float32(1000)})
    rows, baseline = make_finite_rows(rng, 3, 4), make_finite_rows(rng, 1, 4)
    assert list_auto_engines(proto, rows, baseline) == ["exact"] * 3
    assert list_auto_engines(proto, rows, baseline, feature_index=[0, FIXED, 1, 2]) == ["exact"] * 3
    with pytest.raises(SynergyError, match="several features"):
        trees.compute_estimates(proto, rows, baseline)
    assert_equals_exact(proto, rows, baseline, feature_index=[0, 0, 1, 2])


@pytest.mark.parametrize(
    ("tail", "attributes", "cause"),
    [
        (node("Max", ["z", "floor"], ["y"]), {}, "goes through Max"),
        (node("Mul", ["z", "z"], ["y"]), {}, "goes through Mul"),
        (node("Div", ["floor", "z"], ["y"]), {}, "goes through Div"),
        (node("Add", ["z", "x"], ["y"]), {}, "inputs directly"),
        (node("Identity", ["z"], ["y"]), {"aggregate_function": "MAX"}, "maximum"),
        (node("Identity", ["z"], ["y"]), {"post_transform": "PROBIT"}, "post_transform"),
    ],
)
def test_non_additive_ensemble_falls_back_to_another_engine(tail, attributes, cause):
    rng = np.random.default_rng(0)
    nodes = [trees.make_ensemble_node(make_forest(rng, 3), output="z", **attributes), tail]
    proto, rows = trees.make_tree_model(nodes, 3, {"floor": np.float32(-1e6)}), make_finite_rows(rng, 3, 3)
    assert list_auto_engines(proto, rows[1:], rows[:1]) == ["exact"] * 2
    with pytest.raises(SynergyError, match=cause):
        trees.compute_estimates(proto, rows[1:], rows[:1])


def test_model_without_trees_raises():
    rows = make_finite_rows(np.random.default_rng(0), 2, 3)
    with pytest.raises(SynergyError, match="no tree ensemble"):
        trees.compute_estimates(models.build_network(models.draw_layers([3, 4, 1])), rows[1:], rows[:1])


def test_misparsed_thresholds_are_detected(monkeypatch):
    read_node_table = ensemble.read_node_table

    def leq_as_lt(operator):
        nodes = read_node_table(operator)
        return replace(nodes, mode=np.maximum(nodes.mode, 1))

    monkeypatch.setattr(ensemble, "read_node_table", leq_as_lt)
    rng = np.random.default_rng(0)
    proto, rows = (
        trees.make_tree_model(
            [trees.make_ensemble_node([make_chain_tree(range(3), rng), ("BRANCH_LEQ", 0, [0.7], 0, 1.0, 2.0)])], 3
        ),
        make_finite_rows(rng, 3, 3),
    )
    assert list_auto_engines(proto, rows[1:], rows[:1]) == ["exact"] * 2
    with pytest.raises(SynergyError, match="near their thresholds"):
        trees.compute_estimates(proto, rows[1:], rows[:1])


def test_errors_cover_rounding_of_many_trees():
    """Large leaves that cancel make the rounding far larger than the predictions suggest."""
    rng = np.random.default_rng(0)
    ensemble = [1e3, *make_forest(rng, 6, 300, 3), -1e3]
    proto, rows = trees.make_tree_model([trees.make_ensemble_node(ensemble)], 6), make_finite_rows(rng, 20, 6)
    for actual, expected in zip(*assert_equals_exact(proto, rows[1:], rows[:1], 1e-3, order=3), strict=True):
        assert np.mean(abs(actual.values - expected.values) <= actual.errors) >= 0.95


def test_row_that_differs_from_onnxruntime_falls_back(tmp_path):
    """The parsed trees treat the largest float64 as infinity, and onnxruntime doesn't."""
    tree = ("BRANCH_LT", 0, [np.inf], 0, ("BRANCH_LT", 1, [0.5], 0, 1.0, 3.0), 10.0)
    path = models.save_model(
        trees.make_tree_model([trees.make_ensemble_node([tree])], 2, dtype=np.float64), tmp_path / "model.onnx"
    )
    rows, out = np.array([[1, 1], [np.finfo(float).max, 1], [np.inf, 1]]), tmp_path / "out.json"
    explain(path, rows, "zeros", method="shapley", out=out)
    result = json.loads(out.read_text())["explanations"]
    assert [row["engine"] for row in result] == ["tree", "exact", "tree"]
    assert [[entry["value"] for entry in row["interactions"][-2:]] for row in result] == [[0, 2], [0, 2], [8, 1]]
    forced = explain(path, rows, "zeros", engine="tree")
    assert forced.heads["status"].to_list() == ["ok", "failed", "ok"]
    assert "parsed trees and onnxruntime" in forced[1].message


def test_lookup_table_does_not_mix_features():
    rng = np.random.default_rng(0)
    nodes = [node("Gather", ["table", "x"], ["z"]), trees.make_ensemble_node(make_forest(rng, 4), source="z")]
    rows = rng.integers(0, 9, (8, 4))
    assert_equals_exact(
        trees.make_tree_model(nodes, 4, {"table": np.float32(trees.GRID)}, np.int64), rows[1:], rows[:1]
    )

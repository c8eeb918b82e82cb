"""Random tree ensembles as ONNX graphs, and helpers that explain arrays with one engine."""

from collections import defaultdict
from contextlib import contextmanager

import numpy as np
import pytest
from onnx import numpy_helper

from synergy_cli.core.inputs import InputBatch
from synergy_cli.engines.base import EngineContext
from synergy_cli.engines.planner import Planner
from synergy_cli.engines.tree import forest_explainer, pattern_join
from synergy_cli.model.loader import ModelFile
from synergy_cli.model.preparation import prepare_model
from synergy_cli.spec.schema import Spec
from tests.support.games import BINARY_METHODS
from tests.support.models import build_model, make_tensor_info, node

ALGORITHMS = ["traversal", "join", "deduplicated join", "tables"]
MODES = ["BRANCH_LEQ", "BRANCH_LT", "BRANCH_GTE", "BRANCH_GT", "BRANCH_EQ", "BRANCH_NEQ", "BRANCH_MEMBER"]
GRID = [-np.inf, -1.5, -0.1, 0, 0.1, 1, 2, 3, np.inf]
"""Thresholds and values come from one short list, so that many values lie on a threshold."""


def make_random_tree(rng, feature_count, depth, modes=MODES, stop=0.2):
    """Return a leaf's value, or (mode, column, thresholds, NaN is true, true child, false child)."""
    if depth == 0 or rng.random() < stop:
        return rng.normal()
    mode = rng.choice(modes)
    thresholds = rng.permutation(4)[:3].tolist() if mode == "BRANCH_MEMBER" else [rng.choice(GRID)]
    children = [make_random_tree(rng, feature_count, depth - 1, modes, stop) for _ in range(2)]
    return (mode, int(rng.integers(feature_count)), thresholds, int(rng.integers(2)), *children)


def make_random_rows(rng, count, feature_count, dtype=np.float32):
    return rng.choice([*GRID, np.nan, 0.5, -0.5], (count, feature_count)).astype(dtype)


def make_ensemble_node(trees, source="x", output="y", targets=1, labels=None, **attributes):
    """TreeEnsembleRegressor or, with labels, Classifier. Tree i contributes to target i % targets."""
    table, prefix = defaultdict(list), "class" if labels else "target"

    def add_node(index, tree):
        """Sets are written as LightGBM does: a chain of equality tests that share their true child."""
        is_leaf = not isinstance(tree, tuple)
        mode, column, thresholds, nan_is_true, *children = ("LEAF", 0, [0], 0) if is_leaf else tree
        first = len(table["nodes_nodeids"])
        for threshold in thresholds:
            row = {"treeids": index, "nodeids": len(table["nodes_nodeids"]), "featureids": column}
            row |= {"modes": mode.replace("MEMBER", "EQ"), "values": float(threshold), "truenodeids": 0}
            row |= {"falsenodeids": 0 if is_leaf else row["nodeids"] + 1, "missing_value_tracks_true": nan_is_true}
            for name, value in row.items():
                table[f"nodes_{name}"].append(value)
        if is_leaf:
            leaf_weight = {"treeids": index, "nodeids": first, "ids": index % targets, "weights": float(tree)}
            for name, value in leaf_weight.items():
                table[f"{prefix}_{name}"].append(value)
        else:
            last = first + len(thresholds) - 1
            table["nodes_truenodeids"][first : last + 1] = [add_node(index, children[0])] * len(thresholds)
            table["nodes_falsenodeids"][last] = add_node(index, children[1])
        return first

    for index, tree in enumerate(trees):
        add_node(index, tree)
    attributes |= table | {"domain": "ai.onnx.ml"}
    if labels:
        return node("TreeEnsembleClassifier", [source], ["label", output], classlabels_int64s=labels, **attributes)
    return node("TreeEnsembleRegressor", [source], [output], n_targets=targets, **attributes)


def make_opset5_ensemble_node(trees, targets=1, dtype=np.float32, **attributes):
    """Opset 5's TreeEnsemble, from x to y. Each tree needs a split."""
    splits, leaves, members = [], [], []

    def add_node(index, tree):
        if not isinstance(tree, tuple):
            leaves.append((index % targets, tree))
            return len(leaves) - 1, 1
        mode, column, thresholds, nan_is_true, if_true, if_false = tree
        members.extend([*thresholds, np.nan] if mode == "BRANCH_MEMBER" else [])
        split_index = len(splits)
        splits.append(None)
        children = *add_node(index, if_true), *add_node(index, if_false)
        splits[split_index] = (MODES.index(mode), thresholds[0], column, nan_is_true, *children)
        return split_index, 0

    roots = [add_node(index, tree)[0] for index, tree in enumerate(trees)]
    modes, thresholds, *lists = zip(*splits, strict=True)
    names = ["featureids", "missing_value_tracks_true", "truenodeids", "trueleafs", "falsenodeids", "falseleafs"]
    attributes |= {f"nodes_{name}": values for name, values in zip(names, lists, strict=True)}
    attributes["leaf_targetids"], weights = zip(*leaves, strict=True)
    arrays = {"nodes_splits": thresholds, "leaf_weights": weights, "membership_values": members}
    attributes |= {name: numpy_helper.from_array(np.array(a, dtype)) for name, a in arrays.items() if a}
    attributes["nodes_modes"] = numpy_helper.from_array(np.array(modes, np.uint8))
    return node("TreeEnsemble", ["x"], ["y"], domain="ai.onnx.ml", n_targets=targets, tree_roots=roots, **attributes)


def make_tree_model(nodes, feature_count, weights=None, dtype=np.float32):
    """Return a graph from x [row, feature_count] to y."""
    is_opset5 = any(item.op_type == "TreeEnsemble" for item in nodes)
    output = make_tensor_info("y", [None, None], dtype if is_opset5 else np.float32)
    return build_model(
        nodes, [make_tensor_info("x", [None, feature_count], dtype)], [output], weights, ml_opset=5 if is_opset5 else 3
    )


def make_planner(proto, rows, baselines, feature_index=None, weights=None, **spec_keys):
    """Return a Planner and an InputBatch for arrays, or for dicts of arrays by model input."""
    if not isinstance(rows, dict):
        name = proto.graph.input[0].name
        feature_index = {name: np.arange(rows.shape[1]) if feature_index is None else np.array(feature_index)}
        rows, baselines = {name: rows}, {name: baselines}
    spec = Spec(model="", inputs=[], baseline=[], **{"method": BINARY_METHODS, "target": "all"} | spec_keys)
    validation_inputs = {name: np.concatenate([baselines[name][:1], rows[name][:4]]) for name in rows}
    model = prepare_model(ModelFile("trees", proto, ""), spec, validation_inputs)
    row_count, baseline_count = (len(next(iter(tensors.values()))) for tensors in (rows, baselines))
    features = tuple(f"f{i}" for i in range(max(indices.max() for indices in feature_index.values()) + 1))
    weights = np.full(baseline_count, 1 / baseline_count) if weights is None else weights
    batch = InputBatch(features, feature_index, rows, np.arange(row_count), baselines, weights)
    return Planner(EngineContext(spec, model, validation_inputs)), batch


@contextmanager
def force_algorithm(name):
    """Override the cost model, so that it picks one of ALGORITHMS wherever that applies."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(forest_explainer.ForestExplainer, "_should_traverse", lambda *_: name == "traversal")
        patch.setattr(forest_explainer, "MIN_TABLE_PAIRS", 0 if name == "tables" else np.inf)
        patch.setattr(pattern_join, "FLOPS_PER_COMPARISON", 1e30)
        patch.setattr(pattern_join, "MAX_CODES_PER_MATCH", 2**12 if name == "deduplicated join" else 0)
        yield


def compute_estimates(proto, rows, baselines, engine="tree", **spec_keys):
    planner, batch = make_planner(proto, rows, baselines, engine=engine, **spec_keys)
    (assignment,) = planner.assign_engines(batch)
    return assignment.engine.estimate(batch, assignment.method_orders, planner.targets)


def assert_equals_exact(proto, rows, baselines, tolerance=2e-5, **spec_keys):
    """The exact engine evaluates every coalition with onnxruntime, so it is independent of the tree engine."""
    expected = compute_estimates(proto, rows, baselines, "exact", **spec_keys)
    for algorithm in ALGORITHMS:
        with force_algorithm(algorithm):
            actual = compute_estimates(proto, rows, baselines, **spec_keys)
        for actual_estimate, expected_estimate in zip(actual, expected, strict=True):
            scale = max(abs(expected_estimate.values).max(), abs(expected_estimate.prediction).max(), 1)
            for name in ("values", "prediction", "baseline_prediction"):
                arrays = getattr(actual_estimate, name), getattr(expected_estimate, name)
                np.testing.assert_allclose(*arrays, rtol=0, atol=tolerance * scale)
    return actual, expected

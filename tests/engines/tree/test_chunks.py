"""Rows share the work on a background, so the tree engine gets chunks of many rows."""

import numpy as np
import onnx

from synergy_cli import explain
from synergy_cli.core import inputs as inputs_module
from synergy_cli.data.tabular import dataset
from synergy_cli.engines.tree import engine
from tests.support import trees


def test_small_dataset_chunks_are_merged_without_changing_values(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    node = trees.make_ensemble_node([trees.make_random_tree(rng, 6, 4, stop=0) for _ in range(5)])
    onnx.save(trees.make_tree_model([node], 6), tmp_path / "model.onnx")
    rows, baselines = rng.normal(size=(50, 6)), rng.normal(size=(10, 6))
    lines = [",".join(map(str, row)) for row in rows]
    lines[7] = "1,2,3,text,5,6"
    (tmp_path / "rows.csv").write_text("\n".join(["a,b,c,d,e,f", *lines]))
    keys = {"inputs": tmp_path / "rows.csv", "baseline": baselines, "checks": [{"involving": "a", "max_abs": 99}]}
    expected = explain(tmp_path / "model.onnx", **keys)

    row_counts, estimate = [], engine.TreeEngine.estimate
    monkeypatch.setattr(engine.TreeEngine, "estimate", lambda *args: row_counts.append(len(args[1])) or estimate(*args))
    monkeypatch.setattr(dataset, "MAX_CHUNK_ELEMENTS", 4 * baselines.size)
    monkeypatch.setattr(inputs_module, "MAX_PAIR_ELEMENTS", 4 * baselines.size)
    monkeypatch.setattr(engine, "MAX_CHUNK_ROWS", 20)
    actual = explain(tmp_path / "model.onnx", **keys, jobs=1)
    assert row_counts == [19, 20, 10]
    np.testing.assert_allclose(actual.values, expected.values, rtol=0, atol=1e-12)
    assert actual.heads["status"].to_list() == ["ok"] * 7 + ["failed"] + ["ok"] * 42


def test_class_forest_excludes_other_classes_trees():
    rng, class_count = np.random.default_rng(0), 12
    nested_trees = [trees.make_random_tree(rng, 6, 3, trees.MODES[:4], stop=0) for _ in range(2 * class_count)]
    model = trees.make_tree_model([trees.make_ensemble_node(nested_trees, targets=class_count)], 6)
    rows = trees.make_random_rows(rng, 6, 6)
    trees.assert_equals_exact(model, rows[2:], rows[:2], method="k-sii")
    planner, batch = trees.make_planner(model, rows[2:], rows[:2], method="k-sii")
    (assignment,) = planner.assign_engines(batch)
    for sum_weights in np.eye(class_count):
        assert len(assignment.engine.ensemble.build_forest(sum_weights).values) == 2 * 15

"""Real exports against brute force through plain onnxruntime."""

import json

import numpy as np
import onnxruntime as ort
import pandas as pd
import pytest

from synergy_cli import explain
from tests.support import brute_force
from tests.support.command import synergy

GROUP_COUNT = 5
MODEL_INDICES = range(24)


@pytest.fixture
def entry(reference, request):
    entry = json.loads((reference / "zoo/index.json").read_text())[request.param]
    directory = reference / "zoo" / entry["name"]
    files = {stem: next(directory.glob(f"{stem}.*")) for stem in ("inputs", "baseline")}
    return entry | {"files": {"model": directory / "model.onnx", **files}}


def read_tensors(path, inputs):
    if path.suffix != ".csv":
        arrays = np.load(path) if path.suffix == ".npz" else {inputs[0]["name"]: np.load(path)}
    else:
        frame = pd.read_csv(path)
        arrays = {item["name"]: frame if len(inputs) == 1 else frame[[item["name"]]] for item in inputs}
    return {
        item["name"]: arrays[item["name"]].fillna("").to_numpy(object)
        if item["dtype"] == "string"
        else np.asarray(arrays[item["name"]], item["dtype"])
        for item in inputs
    }


@pytest.mark.parametrize("entry", MODEL_INDICES, indirect=True)
def test_every_class_matches_brute_force(entry):
    files, row = entry["files"], 3
    session = ort.InferenceSession(files["model"])
    row_tensors = {name: array[row] for name, array in read_tensors(files["inputs"], entry["inputs"]).items()}
    baseline_tensors = {
        name: array.reshape(row_tensors[name].shape)
        for name, array in read_tensors(files["baseline"], entry["inputs"]).items()
    }
    fixed = [name for name in row_tensors if name == "attention_mask"]
    names = explain(**files, method="synergy", order=1, rows=row, target="all", fixed=fixed).features
    group_count = min(GROUP_COUNT, len(names))

    def evaluate_coalition(coalition):
        point, start = {}, 0
        for name, elements in row_tensors.items():
            is_present = np.isin((start + np.arange(elements.size)) % group_count, coalition).reshape(elements.shape)
            point[name] = np.where(is_present | (name in fixed), elements, baseline_tensors[name])[None]
            start += elements.size
        [output] = session.run([entry["explain"]["output"]], point)[0]
        return np.array(list(output.values()) if isinstance(output, dict) else output, float).ravel()

    keys = {
        "rows": row,
        "target": "all",
        "fixed": fixed,
        "groups": {f"g{g}": names[g::group_count] for g in range(group_count)},
    }
    result = explain(**files, **keys, scale="output")
    expected = np.transpose(
        brute_force.distribute_synergies(
            brute_force.compute_synergies(evaluate_coalition, group_count), "shapley-taylor", 2, group_count
        )
    ).astype(float)
    assert (abs(result.values - expected) <= 4 * result.errors + 1e-12).all()
    assert (
        result.errors.max()
        < (2e-2 if "float16" in entry["name"] else 1e-3) * abs(evaluate_coalition(range(group_count))).max()
    )

    default = explain(**files, **keys)
    if default[0].scale == "margin":
        logits = default.predictions / (2 if len(default) == 2 else 1)
        np.testing.assert_allclose(
            np.exp(logits) / np.exp(logits).sum(), evaluate_coalition(range(group_count)), atol=1e-5
        )
    has_link = "probabilit" in entry["explain"]["output"] and not any(
        word in entry["name"] for word in ("forest", "svc")
    )
    assert (default[0].scale == "margin") == has_link


@pytest.mark.parametrize("entry", MODEL_INDICES, indirect=True)
def test_inspect_and_init(entry, tmp_path):
    files = entry["files"]
    outputs = {output["name"]: output for output in synergy("inspect", files["model"], format="json").json["outputs"]}
    has_trees = any(op.startswith("TreeEnsemble") for op in entry["op_types"])
    assert (outputs[entry["explain"]["output"]]["methods"]["shapley-taylor"] == "tree") == has_trees
    (tmp_path / "spec.yaml").write_text(synergy("init", files["model"], inputs=files["inputs"]).out)
    assert set(explain(spec=tmp_path / "spec.yaml", method="synergy", rows="0:3").heads["status"]) == {"ok"}

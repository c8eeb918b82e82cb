"""The command: columns beside the model's, segments, checks, output formats and executors."""

import json

import jsonschema
import numpy as np
import pandas as pd
import polars as pl
import pytest

from synergy_cli import SynergyError, decompose, read_decomposition
from tests.support.command import QUADRATIC, ROOT, synergy
from tests.support.models import build_network, draw_layers, save_model

BIKE = {"model": ROOT / "sample_models/bike/model.onnx", "inputs": ROOT / "sample_models/bike/inputs.csv"}
PAIR = ["x1", "x3"]


@pytest.fixture
def frame():
    """Rows for 2·x1 − 3·x2 + x1·x3 − 15. In `y` the pair is real, and in `flat` it is not."""
    rng = np.random.default_rng(0)
    x1, x2, x3, noise = rng.normal(size=(4, 400))
    x3 *= np.tile([0.2, 3], 200)
    flat = 2 * x1 - 3 * x2 - 15 + noise
    return pl.DataFrame(
        {"y": flat + x1 * x3, "x1": x1, "x2": x2, "x3": x3, "flat": flat, "region": ["a", "=b|<i>"] * 200}
    )


@pytest.fixture
def flags(frame, tmp_path):
    frame.write_csv(tmp_path / "rows.csv")
    return {"model": QUADRATIC, "inputs": tmp_path / "rows.csv"}


def test_json_has_the_documented_keys_and_equals_python(flags, frame):
    document = synergy("decompose", **flags, label="y", format="json").json
    assert (document["format"], document["version"], document["additive"]) == ("synergy-decomposition", 1, ["x2"])
    [entry] = document["sets"]
    assert entry["features"] == PAIR
    assert all(entry[f"{key}_error"] > 0 for key in ("variance_share", "h2", "loss_increase"))
    assert decompose(QUADRATIC, frame.drop("y"), label=frame["y"].to_numpy()).sets == document["sets"]


def test_the_loss_increase_has_the_sign_of_the_benefit(flags):
    helpful, harmful = (
        synergy("decompose", **flags, label=label, format="json").json["sets"][0] for label in ("y", "flat")
    )
    assert helpful["loss_increase"] > helpful["loss_increase_error"]
    assert harmful["loss_increase"] < -harmful["loss_increase_error"]
    assert "lower without: x1 × x3" in synergy("decompose", **flags, label="flat").out
    assert synergy("decompose", **flags, label="flat", format="ebm").json == []


def test_a_model_without_names_skips_the_other_columns(frame, tmp_path):
    path = save_model(build_network(draw_layers([3, 4, 1])), tmp_path / "model.onnx")
    rows = frame.drop("flat").head(60).with_columns(pl.col("x2").sign())
    expected = decompose(path, rows.select("x1", "x2", "x3"), label=rows["y"])
    assert decompose(path, rows, label="y", by="region").loss == expected.loss
    assert decompose(path, rows.drop("region"), label="y", by="x2").loss == expected.loss
    piped = synergy("decompose", stdin=rows.write_csv(), model=path, inputs="-", label="y", by="region", format="json")
    assert piped.json["loss"] == pytest.approx(expected.loss)


def test_each_segment_is_decomposed_separately(flags, frame):
    segments = synergy("decompose", **flags, by="region", label="y", format="json").json["segments"]
    assert [item["segment"] for item in segments] == ["=b|<i>", "a"]
    for item in segments:
        expected = decompose(QUADRATIC, frame.filter(region=item["segment"]), label="y")
        assert item["sets"] == expected.sets


def test_trees_use_each_segment_as_its_background():
    rows = pl.read_csv(BIKE["inputs"])
    segments = decompose(**BIKE, order=2, by="weather").segments
    assert segments[1]["h2_total"] == pytest.approx(decompose(BIKE["model"], rows.filter(weather=1), order=2).h2_total)
    assert segments[1]["unused"] == ["weather"]


@pytest.mark.parametrize(
    ("check", "code"),
    [
        ({"max_h2_total": 0.9}, 0),
        ({"max_h2_total": 0.01}, 1),
        ({"max_h2_total": 0.26}, 3),
        ({"involving": "x2", "max_h2": 0}, 0),
        ({"involving": "x1", "max_h2": 0.01}, 1),
        ({"features": ["x2", "x1"], "max_variance_share": 0}, 0),
        ({"features": PAIR, "max_h2": 0.01}, 1),
        ({"size": 3, "max_variance_share": 0}, 0),
        ({"involving": "x3", "max_variance_share": 0.01}, 1),
        ({"features": PAIR, "min_loss_increase": 0}, 0),
        ({"features": PAIR, "min_loss_increase": 50}, 1),
    ],
)
def test_checks_pass_fail_or_are_undecided(flags, check, code, tmp_path):
    result = synergy("decompose", **flags, label="y", checks=check, involving="x2", junit=tmp_path / "checks.xml")
    assert result.code == code, result.err
    assert ("<failure" in (tmp_path / "checks.xml").read_text()) == (code == 1)


def test_a_check_covers_each_segment_and_no_omitted_set(flags):
    result = synergy("decompose", **flags, by="region", checks={"max_h2_total": 0.1}, format="json")
    assert [check["status"] for check in result.json["checks"]] == ["undecided", "failed", "passed"]
    assert synergy("decompose", **flags, sets="x1,x2", checks={"max_variance_share": 0.01}).code == 3


def test_failed_rows_are_counted_and_left_out(flags, frame):
    lines = flags["inputs"].read_text().splitlines()
    flags["inputs"].write_text("\n".join([lines[0], "0,oops,1,1,0,a", "0,,1,1,0,a", *lines[1:]]))
    result = synergy("decompose", **flags, label="y", format="json")
    assert (result.code, result.json["run"]["failed_row_count"]) == (3, 2)
    assert result.json["sets"] == decompose(QUADRATIC, frame, label="y").sets


def test_user_text_stays_text_in_every_format(flags, tmp_path):
    flags |= {"by": "region", "label": "y"}
    table = synergy("decompose", **flags, format="csv").table
    assert table.filter(segment="'=b|<i>", size=2)["feature_1", "feature_2"].rows() == [tuple(PAIR)]
    assert r"=b\|\<i\>" in synergy("decompose", **flags, format="markdown").out
    assert synergy("decompose", **flags, out=tmp_path / "old.json").code == 0
    assert read_decomposition(tmp_path / "old.json").by == "region"
    synergy("decompose", **flags, rows="100:", out=tmp_path / "new.json")
    assert synergy("report", tmp_path / "old.json", tmp_path / "new.json", out=tmp_path / "page.html").code == 0
    page = (tmp_path / "page.html").read_text()
    assert "<i>" not in page and "=b|&lt;i&gt;" in page
    assert page.count("<img") == 10  # 6 rankings, 3 curves and 1 surface


def test_python_writes_the_page(flags, tmp_path):
    decompose(**flags, label="y", out=tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text()
    assert "x1 × x3" in page
    assert page.count("<img") == synergy("decompose", **flags, label="y", format="html").out.count("<img") > 0


def test_the_paragraph_says_when_it_skips_a_set_within_its_error(frame):
    result = decompose(lambda x: x[:, 0] * (x[:, 1] + x[:, 2]), frame.select("x1", "x2", "x3"))
    assert "\nThe strongest interactions are x1 × x3" in repr(result)
    result.sets[0]["variance_share_error"] = 2.0
    assert "exceed their error, the strongest interaction is x1 × x2" in repr(result)


def test_the_schema_validates_a_spec():
    schema = synergy("schema", "decompose").json
    spec = {"model": "model.onnx", "inputs": "rows.csv", "label": "y", "checks": [{"max_h2_total": 0.1}]}
    jsonschema.validate(spec, schema)
    with pytest.raises(jsonschema.ValidationError, match="hinge"):
        jsonschema.validate(spec | {"loss": "hinge"}, schema)


def test_summary_names_the_format_of_a_decomposition(flags, tmp_path):
    decompose(**flags, label="y", out=tmp_path / "shares.json")
    result = synergy("summary", tmp_path / "shares.json")
    assert result.code == 2 and "has the format synergy-decomposition" in result.err


def test_the_boosters_take_the_constraints():
    xgboost, lightgbm = pytest.importorskip("xgboost"), pytest.importorskip("lightgbm")
    rows, result = pd.read_csv(BIKE["inputs"]), decompose(**BIKE, order=2)
    labels = rows["hour"] * rows["workingday"] + rows["temperature"] * rows["wind"] / 20
    assert result.to_constraints("ebm", 1) == [[1, 3]]
    for booster in (
        xgboost.XGBRegressor(n_estimators=8, n_jobs=1, interaction_constraints=result.to_constraints("xgboost", 1)),
        lightgbm.LGBMRegressor(
            n_estimators=8, n_jobs=1, verbose=-1, interaction_constraints=result.to_constraints("lightgbm", 1)
        ),
    ):
        retrained = decompose(booster.fit(rows, labels), rows)
        assert [entry["features"] for entry in retrained.sets] == [["hour", "workingday"]]
        assert {"temperature", "wind"} <= set(retrained.additive)


def test_cores_and_dask_give_the_same_bytes(flags, monkeypatch):
    distributed = pytest.importorskip("distributed")
    monkeypatch.setattr("synergy_cli.decomposition.analysis.MAX_CHUNK_ROWS", 128)
    with distributed.LocalCluster(
        n_workers=1, processes=False, dashboard_address=None, protocol="tcp", host="127.0.0.1"
    ) as cluster:
        for keys in (BIKE | {"order": 2}, flags | {"label": "y", "budget": 200}):
            executors = ({"jobs": 1}, {"jobs": 2}, {"scheduler": cluster.scheduler_address})
            [output] = {synergy("decompose", **keys, **executor, format="json").out for executor in executors}
            assert json.loads(output)["h2_total"] > 0


def test_the_spec_of_a_run_works_and_its_result_is_not_overwritten(flags, tmp_path):
    spec = {
        "model": str(QUADRATIC),
        "inputs": "rows.csv",
        "baseline": "zeros",
        "out": "result.csv",
        "checks": [{"max_abs": 99}],
    }
    (path := tmp_path / "spec.yaml").write_text(json.dumps(spec))
    assert synergy("run", path).code == 0
    synergy("decompose", path).assert_usage_error("holds the result of `synergy run`")
    result = synergy("decompose", path, out="-", format="json")
    assert (result.code, result.json["sampling"]["baseline_count"]) == (0, 1)
    synergy("run", path, checks={"max_h2_total": 1}).assert_usage_error("`synergy decompose`")


@pytest.mark.parametrize(
    ("keys", "phrase"),
    [
        ({"label": "z"}, "Unknown label column 'z'"),
        ({"label": "x1"}, "input of the model"),
        ({"label": "region"}, "No row has both"),
        ({"label": "y", "loss": "poisson"}, "needs rates"),
        ({"label": "y", "weight": "x1"}, "`weight` has the value"),
        ({"loss": "log"}, "Set `label`"),
        ({"by": "y"}, "400 distinct values"),
        ({"shard": "1/2"}, "`shard` doesn't apply"),
        ({"rows": "0"}, "1 row"),
        ({"budget": 1}, "Raise it to"),
        ({"engine": "tree"}, "no tree ensemble"),
        ({"order": 2, "checks": {"size": 3, "max_variance_share": 1}}, "Raise `order`"),
        ({"checks": {"involving": "x9", "max_h2": 1}}, "Unknown feature 'x9'"),
        ({"checks": {"max_h3": 1}}, "Did you mean 'max_h2'"),
        ({"out": "result.parquet"}, "Cannot infer `format`"),
    ],
)
def test_bad_input_is_refused(flags, keys, phrase):
    synergy("decompose", **flags, **keys).assert_usage_error(phrase)


def test_bad_arrays_are_refused(frame):
    with pytest.raises(SynergyError, match="399 values, but the inputs have 400"):
        decompose(QUADRATIC, frame, label=frame["y"][1:])
    with pytest.raises(SynergyError, match="no variance"):
        decompose(lambda x: 0 * x[:, 0], frame.select("x1", "x2"))

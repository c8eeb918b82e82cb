"""Reason codes, input values in the terminal table, and `ids`, on 2·x1 − 3·x2 + 1.5·x1·x3."""

import json
from pathlib import Path

import polars as pl
import pytest

from synergy_cli import SynergyError, explain
from tests.support import models
from tests.support.command import synergy
from tests.support.stored import TERMS

ROWS = pl.DataFrame({"key": ["a7", "b8", "007"], "x1": [2.0, 0.1, 1.0], "x2": [3, 1, None], "x3": [-4, 1, 1]})
FLAGS = {"model": "model.onnx", "inputs": "rows.csv", "baseline": [1, 1, 1], "id": "key"}


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.write_csv("rows.csv")
    models.save_model(models.build_polynomial(TERMS), tmp_path / "model.onnx")


def test_sentences():
    output = synergy("run", **FLAGS, ids="a7", format="reasons", display_names={"x1": "Age"})
    assert output.out.splitlines() == [
        "Row 0 (a7): the prediction is -17, and 0.5 at the baseline.",
        "  Adverse:",
        "    1. Age is 2 rather than 1, which raises the prediction by 3.5.",
        "  Favourable:",
        "    1. x3 is -4 rather than 1, which lowers the prediction by 7.5.",
        "    2. Age is 2 rather than 1 and x3 is -4 rather than 1, "
        "which together lower the prediction by a further 7.5.",
        "    3. x2 is 3 rather than 1, which lowers the prediction by 6.",
        "",
    ]


def test_json_has_the_selected_direction_and_failed_rows():
    keys = {"adverse": "lower", "reasons": "adverse", "max_reasons": 1, "format": "reasons"}
    assert synergy("run", **FLAGS, **keys, out="reasons.json").code == 3
    first, second, failed = rows = json.loads(Path("reasons.json").read_text())["rows"]
    assert "favourable" not in first and [reason["value"] for reason in first["adverse"]] == [-7.5]
    assert second["adverse"][0]["features"] == [{"feature": "x1", "name": "x1", "value": 0.1, "baseline": 1}]
    assert (failed["id"], failed["status"], failed["adverse"]) == ("007", "failed", [])
    explain(**FLAGS, **keys, out="reasons.jsonl")
    assert list(map(json.loads, Path("reasons.jsonl").read_text().splitlines())) == rows


def test_categories_groups_and_backgrounds():
    frame = pl.DataFrame({"job": [None, "clerk"], "size_s": [0, 1], "size_m": [1, 0]})
    keys = {"groups": {"size": "size_*"}, "format": "reasons", "out": "reasons.txt", "order": 1, "rows": 0}
    explain(lambda x: x["job"].is_null() + 2 * x["size_m"], frame, frame[1:], **keys)
    assert "1. size is m rather than s, which" in Path("reasons.txt").read_text()
    assert "2. job is missing rather than clerk, which" in Path("reasons.txt").read_text()
    explain(lambda x: x["job"].is_null() + 2 * x["size_m"], frame, frame, **keys)
    assert "1. size is m, which raises the prediction by 1." in Path("reasons.txt").read_text()


def test_values_come_from_the_rows_file():
    ROWS.with_columns(pl.col("x1") * 10).write_csv("second.csv")
    flags = FLAGS | {"inputs": "rows.csv,second.csv"}
    rows = synergy("run", **flags, ids="a7", format="reasons-json").json["rows"]
    assert [(row["source"], row["adverse"][0]["features"][0]["value"]) for row in rows] == [
        ("rows.csv", 2),
        ("second.csv", 20),
    ]


def test_only_the_displayed_table_has_input_values():
    flags = FLAGS | {"ids": "a7", "format": "table", "display_names": {"x3": "Debt\x1b"}}
    table = synergy("run", **flags).out
    assert "x1 = 2 × Debt\\x1b = -4" in table and "baseline: Debt\\x1b = 1, x1 = 1, x2 = 1" in table
    for name in ("result.txt", "result.json", "result.csv"):
        synergy("run", **FLAGS, ids="b8", out=name)
        assert "x1" in Path(name).read_text() and "0.1," not in Path(name).read_text().replace(" ", ",")


def test_ids_select_rows_before_shards():
    assert explain(**FLAGS, ids=["007", "a7"]).heads["row"].to_list() == [0, 2]
    assert explain(**FLAGS, ids=["007", "b8"], shard="2/2").heads["id"].to_list() == ["007"]
    numbered = ROWS.with_columns(key=pl.Series([7, 8, 9]))
    assert explain(**FLAGS | {"inputs": numbered}, ids=8).heads["row"].to_list() == [1]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"ids": ["a7", "7"]}, "no selected row has 7 "),
        ({"ids": "a7", "rows": "1:"}, "no selected row has a7"),
        ({"ids": "a7", "id": None, "features": ["x1", "x2", "x3"]}, "set `id`"),
        ({"display_names": {"x4": "Age"}}, "Unknown feature 'x4'"),
    ],
)
def test_bad_keys(keys, message):
    with pytest.raises(SynergyError, match=message):
        explain(**FLAGS | keys)

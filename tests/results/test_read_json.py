import json
from pathlib import Path

import polars as pl
import pytest
from polars.testing import assert_frame_equal

from synergy_cli import read_result
from synergy_cli.results.formats import jsonl
from tests.support.stored import make_table, store_result


@pytest.mark.parametrize("out", ["r.json", "r.jsonl"])
def test_json_is_streamed_to_the_same_table(out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(jsonl, "READ_BATCH_BYTES", 2000)
    rows = make_table(9).with_columns(x2=pl.when(pl.int_range(9) > 0).then("x2"))
    expected = store_result(out, inputs=rows, total=True, method=["shapley", "faith-shap"]).to_frame()
    stored = read_result(out)
    assert_frame_equal(stored.table.collect(), expected)
    assert_frame_equal(stored.table.head(30).collect(), expected.head(30))
    assert_frame_equal(stored.table.filter(size=2).select("value").collect(), expected.filter(size=2)[["value"]])
    assert [failure["row"] for failure in stored.failures] == [0, 0]


def test_reformatted_json_reads_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = store_result("r.json", inputs=make_table(3)).to_frame()
    Path("r.json").write_text(json.dumps(json.loads(Path("r.json").read_text()), indent=1, sort_keys=True))
    assert_frame_equal(read_result("r.json").table.collect(), expected)


@pytest.mark.parametrize("names", [["a,b", "]", "},{:"], ['"],"value":', '},{"features":[', ',"interactions":[\\']])
@pytest.mark.parametrize("total", [False, True])
def test_names_that_look_like_json_are_read_back(names, total, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = (
        make_table(2).rename(dict(zip(["x1", "x2", "x3"], names, strict=True))).with_columns(key=pl.Series(names[1:]))
    )
    expected = store_result("r.jsonl", lambda x: x[:, 0] * x[:, 1], inputs=rows, total=total, order=3).to_frame()
    assert_frame_equal(read_result("r.jsonl").table.collect(), expected)


def test_interactions_with_another_key_read_the_same(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    expected = store_result("r.jsonl", inputs=make_table(3)).to_frame()
    Path("r.jsonl").write_text(Path("r.jsonl").read_text().replace(',"error":', ',"note":"x","error":'))
    assert_frame_equal(read_result("r.jsonl").table.collect(), expected)

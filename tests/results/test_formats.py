import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from synergy_cli import Result, SynergyError, explain, read_result
from synergy_cli.results.formats import registry
from synergy_cli.results.formats.base import OutputFormat
from synergy_cli.results.long_table import LongTableBuilder
from tests.support import models
from tests.support.command import QUADRATIC, synergy
from tests.support.media import save_text_model, save_tokenizer

FORMATS = ["csv", "json", "jsonl", "parquet"]
NAMES = ["=SUM(A1)", '[bold]a,"b"', "'+\x1b[2J"]
IDS = ["@cmd", "-5", "007", ""]
VERSION_1_DIRECTORY = Path(__file__).parent / "version-1"


@pytest.fixture
def keys(tmp_path):
    model = models.save_model(
        models.build_polynomial({(1, 0, 1): 1, (0, 2, 0): -3, (1, 1, 1): 0.1}), tmp_path / "m.onnx"
    )
    rows = [
        dict(zip([*NAMES, "key"], [1, 2, x, key], strict=True)) for x, key in zip([3, "bad", 1e-9, 0], IDS, strict=True)
    ]
    (tmp_path / "rows.json").write_text(json.dumps(rows))
    files = {"model": model, "inputs": tmp_path / "rows.json", "baseline": "zeros"}
    return files | {"features": NAMES, "id": "key", "total": True, "method": ["shapley", "faith-shap"]}


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_round_trips(keys, tmp_path, format):
    result = explain(**keys, out=tmp_path / f"out.{format}")
    stored = read_result(tmp_path / f"out.{format}")
    assert_frame_equal(stored.table.collect(), result.to_frame(), check_exact=True)
    assert (stored.run, stored.features) == (result.run, tuple(NAMES))
    assert [(failure["row"], failure["id"]) for failure in stored.failures] == [(1, "-5")] * 2
    assert stored.table.filter(feature_2=NAMES[2]).select(pl.len()).collect().item() == 6


def test_names_are_escaped_for_a_spreadsheet_and_a_terminal(keys, tmp_path):
    explain(**keys, out=tmp_path / "out.csv")
    table = pl.read_csv(tmp_path / "out.csv", infer_schema=False)
    assert set(table["feature_1"]) == {None, "'=SUM(A1)", NAMES[1], "'" + NAMES[2]}
    assert set(table["id"]) == {"'@cmd", "-5", "007", ""}
    (tmp_path / "spec.yaml").write_text(json.dumps(keys, default=str).replace("true", "yes"))
    output = synergy("run", tmp_path / "spec.yaml", format="table").out
    assert NAMES[1] in output and "\x1b" not in output


@pytest.mark.parametrize("format", FORMATS)
def test_an_empty_shard_is_a_valid_result(tmp_path, format):
    assert len(explain(QUADRATIC, [1, 1, 1], "zeros", shard="2/2", out=tmp_path / f"out.{format}")) == 0
    assert read_result(tmp_path / f"out.{format}").table.collect().is_empty()


@pytest.mark.parametrize("format", FORMATS)
def test_results_of_version_1_still_open(format):
    stored = read_result(VERSION_1_DIRECTORY / f"result.{format}")
    table = stored.table.collect()
    assert table.filter(id="first")["value"].to_list() == [-15, 2, -3, 0, 0, 1, 0]
    assert table.filter(id="first")["total"].to_list() == [0, 2, -3, 0, -1, 3, -3]
    assert table.filter(id="second")["status"].to_list() == ["failed"]
    assert "'oops' is not a number" in stored.failures[0]["message"]
    assert (stored.features, stored.run["baseline"]["data"]) == (("x1", "x2", "x3"), [[0, 0, 0]])


def test_files_that_are_not_results_are_rejected(tmp_path):
    for name, text in {
        "a.csv": "x,y\n1,2\n",
        "a.json": '{"x": 1}',
        "b.json": '{"format": "synergy-result", "version": 2}',
    }.items():
        (tmp_path / name).write_text(text)
        with pytest.raises(SynergyError, match="later synergy" if name == "b.json" else "not a result"):
            read_result(tmp_path / name)


def test_shapiq_gets_one_file_for_each_explanation(tmp_path):
    explain(QUADRATIC, [1, 1, 1], "zeros", format="shapiq", out=tmp_path / "one.json")
    document = json.loads((tmp_path / "one.json").read_text())
    assert document["data"] == {"Empty": -15, "0": 2, "1": -3, "2": 0, "0,1": 0, "0,2": 1, "1,2": 0}
    assert (document["metadata"]["index"], document["metadata"]["baseline_value"]) == ("STII", -15)
    with pytest.raises(SynergyError, match="directory"):
        explain(QUADRATIC, [[1, 1, 1]] * 2, "zeros", format="shapiq", out=tmp_path / "one.json")
    explain(QUADRATIC, [[1, 1, 1]] * 2, "zeros", format="shapiq", out=tmp_path / "all")
    assert sorted(path.name for path in (tmp_path / "all").iterdir()) == [
        f"{row}-shapley-taylor-y.json" for row in (0, 1)
    ]


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("selection", [{}, {"top": 2}, {"order": 3, "involving": [NAMES[2]]}])
def test_a_stored_result_has_the_same_type_and_attributes(keys, tmp_path, format, selection):
    expected = explain(**keys, **selection, out=tmp_path / f"out.{format}")
    actual = read_result(tmp_path / f"out.{format}")
    assert type(actual) is type(expected) is Result
    assert (len(actual), actual.sets, actual.failures) == (len(expected), expected.sets, expected.failures)
    for name in ("values", "errors", "totals", "predictions", "baseline_predictions"):
        np.testing.assert_array_equal(getattr(actual, name), getattr(expected, name))
    unstored = [] if "json" in format else ["engine", "residual", "model_calls"]
    assert_frame_equal(actual.heads, expected.heads.with_columns(pl.when(False).then(name) for name in unstored))
    assert [explanation.sets for explanation in actual] == [explanation.sets for explanation in expected]
    assert_frame_equal(expected.table.collect(), actual.to_frame())


@pytest.mark.parametrize("format", ["csv", "jsonl"])
def test_a_result_without_its_record_has_explanations_but_no_arrays(keys, tmp_path, format):
    expected = explain(**keys, out=tmp_path / f"out.{format}")
    next(tmp_path.glob("*.run.json")).unlink()
    actual = read_result(tmp_path / f"out.{format}")
    assert [(item.sets, item.values.tolist()) for item in actual] == [
        (item.sets, item.values.tolist()) for item in expected
    ]
    with pytest.raises(SynergyError, match=r"no \.run\.json"):
        _ = actual.values


def test_values_are_parsed_only_on_first_access(tmp_path):
    explain(QUADRATIC, [1, 1, 1], "zeros", out=tmp_path / "out.csv")
    with (tmp_path / "out.csv").open("a") as file:
        file.write("not a row number\n")
    result = read_result(tmp_path / "out.csv")
    assert "out.csv" in repr(result)
    with pytest.raises(SynergyError, match="is damaged"):
        _ = result.values


def test_a_format_is_one_registry_entry(tmp_path, monkeypatch):
    def write_arrow(batches, stream, schema, get_record):
        builder = LongTableBuilder(schema)
        pl.concat(map(builder.build_frame, batches)).cast({pl.Enum: pl.String}).write_ipc(stream)

    arrow = OutputFormat(
        (".arrow",),
        write_arrow,
        read=lambda path: Result.from_table(path, pl.scan_ipc(path), None),
        matches_file=lambda path, prefix: prefix.startswith(b"ARROW1"),
    )
    with pytest.raises(SynergyError, match="Unknown format 'arrow'"):
        explain(QUADRATIC, [1, 1, 1], "zeros", format="arrow")
    monkeypatch.setitem(registry.FORMATS, "arrow", arrow)
    for name, format in [("by_extension.arrow", None), ("by_name.bin", "arrow")]:
        expected = explain(QUADRATIC, [1, 1, 1], "zeros", out=tmp_path / name, format=format)
        assert_frame_equal(read_result(tmp_path / name).to_frame(), expected.to_frame())
        assert read_result(tmp_path / name)[0]["x1", "x3"] == 1


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("top", [None, 4])
def test_features_that_vary_by_row_are_restored(tmp_path, format, top):
    model, tokenizer = save_text_model(tmp_path / "m.onnx"), save_tokenizer(tmp_path / "tokenizer.json")
    texts, out = ["the unlikely film, the film", "film", ""], tmp_path / f"out.{format}"
    expected = explain(model, baseline="mask", tokenizer=tokenizer, text=texts, target=1, top=top, out=out)
    for actual_item, expected_item in zip(read_result(out), expected, strict=True):
        assert list(map(set, actual_item.sets)) == list(map(set, expected_item.sets))
        assert actual_item.values.tolist() == expected_item.values.tolist()
        assert actual_item.status == expected_item.status
        if "json" in format or (top is None and expected_item.status == "ok"):
            assert actual_item.features == expected_item.features

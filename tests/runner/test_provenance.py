"""A result and its page hold no background rows and no path that the user didn't write."""

import json
import shutil
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from synergy_cli import explain, read_result
from synergy_cli.comparison.result_set import open_result_set
from synergy_cli.comparison.source_rows import locate_inputs, read_inputs
from tests.support import models
from tests.support.command import QUADRATIC, synergy
from tests.support.models import make_tensor_info, node
from tests.support.stored import TERMS, make_table, run_as_json, store_result

SECRET = "7.125"
BACKGROUND = make_table(5, seed=1).drop("key").with_columns(x2=float(SECRET))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    make_table().write_csv("rows.csv")
    BACKGROUND.write_csv("background.csv")


def render_page(result):
    assert synergy("report", result, out="page.html").code == 0
    return Path("page.html").read_text()


def run_diff(*flags):
    return synergy("diff", "old.json", "new.json", *flags)


def convert_to_first_release(path):
    """That release stored every row, and no hash."""
    result = json.loads(Path(path).read_text())
    result["run"]["baseline"] = {"columns": BACKGROUND.columns, "data": BACKGROUND.rows()}
    del result["run"]["preparation"]
    Path(path).write_text(json.dumps(result))


@pytest.mark.parametrize(
    "baseline",
    ["background.csv", BACKGROUND.to_dicts(), json.dumps(BACKGROUND.to_dicts())],
    ids=["file", "inline", "flag"],
)
def test_a_backgrounds_rows_are_stored_only_on_request(baseline):
    store_result("old.json", baseline=baseline)
    assert SECRET not in json.dumps(read_result("old.json").run)
    store_result("new.json", baseline=baseline, embed_background=True)
    assert SECRET in json.dumps(read_result("new.json").run["baseline"])
    page = render_page("new.json")
    assert SECRET not in page[: page.index("</pre>")] and "5 rows" in page
    assert run_diff().code == 0


@pytest.mark.parametrize("is_first_release", [False, True])
def test_backgrounds_are_compared_by_their_hashes(is_first_release):
    store_result("old.json", baseline="background.csv", shard="1/2")
    store_result("new.json", baseline=BACKGROUND, shard="2/2")
    if is_first_release:
        convert_to_first_release("old.json")
    assert run_as_json("summary", "old.json", "new.json")["rows"] == 40
    store_result("new.json", baseline=BACKGROUND, shard="1/2")
    assert run_diff().code == 0
    store_result("new.json", baseline=BACKGROUND.with_columns(x2=7.0), shard="1/2")
    assert run_diff().assert_usage_error("the baseline")


def test_backgrounds_are_compared_on_the_columns_that_both_models_have():
    terms = {(*powers, 0): coefficient for powers, coefficient in TERMS.items()}
    make_table().with_columns(x4=1.0).write_csv("rows.csv")
    store_result("old.json", baseline="background.csv")
    BACKGROUND.with_columns(x4=2.0).write_parquet("wider.parquet")
    store_result("new.json", terms, baseline="wider.parquet")
    assert run_diff().code == 0
    BACKGROUND.with_columns(x2=7.0, x4=2.0).write_parquet("wider.parquet")
    assert run_diff().assert_usage_error("wider.parquet can't be found, or has changed")
    store_result("new.json", terms, baseline="wider.parquet")
    assert run_diff().assert_usage_error("differ in the baseline")


def test_text_columns_are_read_again_without_the_backgrounds_rows():
    encoder = {"keys_strings": ["a", "b"], "values_floats": [1.0, 3.0], "domain": "ai.onnx.ml"}
    nodes = [node("LabelEncoder", ["kind"], ["code"], **encoder), node("Mul", ["code", "size"], ["y"])]
    inputs = [make_tensor_info("size", [None, 1]), make_tensor_info("kind", [None, 1], object)]
    model = models.build_model(nodes, inputs, [make_tensor_info("y", [None, 1])])
    rows = pl.DataFrame({"kind": ["a", "b", "b"], "size": [1.0, 2.0, 4.0]})
    rows.write_csv("rows.csv")
    rows.write_parquet("same.parquet")
    rows.with_columns(kind=pl.lit("a")).write_parquet("other.parquet")
    store_result("old.json", model, "rows.csv", rows, id=None)
    for name, expected in (("same.parquet", 0), ("other.parquet", 2)):
        store_result("new.json", model, name, rows, id=None)
        assert run_diff().code == expected


@pytest.mark.parametrize("directory", ["", "~/"])
@pytest.mark.parametrize("out", ["out.csv", "out.parquet", "out.json", "{stem}.jsonl"])
def test_paths_are_recorded_as_the_spec_gives_them(tmp_path, monkeypatch, directory, out):
    data_directory = tmp_path / "private" / ("home" if directory else "")
    data_directory.mkdir(parents=True)
    monkeypatch.setenv("HOME", str(tmp_path / "private/home"))
    shutil.copy(QUADRATIC, data_directory / "m.onnx")
    BACKGROUND.write_csv(data_directory / "background.csv")
    make_table().write_csv(data_directory / "a.csv")
    make_table().drop("x3").write_csv(data_directory / "b.csv")
    paths = {"model": "m.onnx", "inputs": "?.csv", "baseline": "background.csv"}
    paths = {key: directory + name for key, name in paths.items()}
    spec = tmp_path / "private/spec.yaml"
    spec.write_text(json.dumps(paths | {"checks": [{"max_abs": 1}]}))
    assert synergy("run", spec, out=f"results/{out}", markdown="results/checks.md").code == 1
    for path in Path("results").iterdir():
        assert b"private" not in path.read_bytes(), path
    stored = read_result(f"results/{out.format(stem='a')}")
    assert stored.run["inputs"][0]["source"] == directory + "a.csv"
    assert stored.run["inputs"][0]["sha256"] and stored.run["spec"]["model"] == paths["model"]
    assert "private" not in str(stored.table.collect().rows())


def test_a_report_finds_the_inputs_of_a_spec_with_an_absolute_path():
    Path("configs").mkdir()
    spec = Path("configs/spec.yaml").absolute()
    spec.write_text(json.dumps({"model": str(QUADRATIC), "inputs": "../rows.csv", "baseline": "zeros"}))
    run = explain(spec=spec, out="out.csv").run
    assert (run["spec"]["model"], run["inputs"][0]["source"]) == (str(QUADRATIC), "configs/../rows.csv")
    assert synergy("report", "out.csv", out="pair.svg", plot="pair").code == 0


@pytest.mark.parametrize(
    ("content", "keys"),
    [
        (b"9,1,2,3\n8,4,5,6\n", {"features": [3, 1, 2], "header": False}),
        ("x1;x2;x3\n1.000;2;3\n4.000;5;6\n".encode("cp500"), {"decimal": "comma", "encoding": "cp500"}),
    ],
)
def test_inputs_are_read_again_as_the_run_read_them(content, keys):
    Path("rows.csv").write_bytes(content)
    result = store_result("out.csv", id=None, **keys)
    with open_result_set(["out.csv"]) as result_set:
        [frame] = read_inputs(result_set, locate_inputs(result_set), result.features[:1])
    assert (2 * frame["0"]).to_list() == result.values[:, 0].tolist()


def test_one_hot_groups_are_recorded():
    colors = np.eye(3)[np.arange(40) % 3]
    rows = pl.DataFrame(colors, ["color_red", "color_green", "color_blue"]).with_columns(size=make_table()["x1"])
    rows.write_csv("rows.csv")
    result = store_result("out.csv", lambda x: x[:, 0] * x[:, 3], baseline="median", id=None)
    assert result.run["spec"]["groups"] == {"color": rows.columns[:3]}
    assert synergy("report", "out.csv", out="pair.svg", plot="pair").code == 0


def test_inline_rows_are_recorded_whatever_their_names():
    rows = [{"inflation": 1, "finance": 2}]
    assert explain(lambda x: x.prod(axis=1), rows, "zeros").run["spec"]["inputs"] == rows
    assert explain(lambda x: x[:, 0], [[1, np.nan]], "zeros").run["spec"]["inputs"] == "<list>"

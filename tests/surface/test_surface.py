import json
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

from synergy_cli import explain
from tests.support import models
from tests.support.command import QUADRATIC, ROOT, synergy
from tests.support.models import build_model, make_tensor_info, node

SINE, BIKE, WINE = (ROOT / f"configs/{name}.yaml" for name in ("sine", "bike", "wine"))
SPECIAL_NAMES = ["</svg><script>", "=1+1", 'a"b\\', "plain"]


def run_surface(*positional, **flags):
    result = synergy("surface", *positional, **flags)
    assert result.code == 0, result.err
    return result


@pytest.fixture
def write_rows(tmp_path):
    def write(name="rows.csv", **columns):
        pl.DataFrame(columns).write_csv(tmp_path / name)
        return tmp_path / name

    return write


@pytest.fixture
def product_model(tmp_path):
    """x1·x2·x3 + x1·x4"""
    return models.save_model(models.build_polynomial({(1, 1, 1, 0): 1, (1, 0, 0, 1): 1}), tmp_path / "product.onnx")


@pytest.fixture
def lookup_model(tmp_path):
    """(price + bonus) · value, where the color's price and the grade's bonus are looked up."""
    nodes = [
        node(
            "LabelEncoder",
            ["color"],
            ["price"],
            domain="ai.onnx.ml",
            keys_strings=SPECIAL_NAMES,
            values_floats=[1.0, 2, 4, 8],
        ),
        node(
            "LabelEncoder",
            ["grade"],
            ["bonus"],
            domain="ai.onnx.ml",
            keys_floats=[1.0, 7, 30],
            values_floats=[0.0, 5, 3],
        ),
        node("Add", ["price", "bonus"], ["each"]),
        node("Mul", ["each", "value"], ["y"]),
    ]
    inputs = [
        make_tensor_info("color", [None, 1], object),
        make_tensor_info("grade", [None, 1]),
        make_tensor_info("value", [None, 1]),
    ]
    return models.save_model(build_model(nodes, inputs, [make_tensor_info("y", [None, 1])]), tmp_path / "lookup.onnx")


@pytest.mark.parametrize(
    ("of", "formula"),
    [
        ("x1", 2 * pl.col("x1") ** 2),
        ("x2", 3 * pl.col("x2").sin()),
        ("x2,x1", 4 * pl.col("x1") * pl.col("x2") ** 2),
    ],
)
def test_the_papers_example(of, formula):
    table = run_surface(SINE, of=of).table.with_columns(expected=formula)
    assert len(table) == 51 ** len(of.split(","))
    assert (table[of[:2]].min(), table[of[:2]].max()) == {"x1": (-2, 2), "x2": (-1, 2)}[of[:2]]
    assert np.allclose(table["value"], table["expected"], atol=1e-5)
    assert (abs(table["value"] - table["expected"]) <= table["error"]).mean() >= 0.95


def test_range_of_a_single_row_includes_the_baseline():
    table = run_surface(model=QUADRATIC, inputs=[[1, 1, 1]], baseline="zeros", of="x2", points=5).table
    assert table.select("x2", "value").rows() == [(x, -3 * x) for x in (0, 0.25, 0.5, 0.75, 1)]


def test_surface_matches_run_on_a_group_and_a_background():
    rows = pl.read_csv(ROOT / "sample_models/bike/inputs.csv")
    background = rows.head(4).to_dicts()
    table = run_surface(BIKE, of="hour,day", baseline=background).table
    explanations = explain(spec=BIKE, baseline=background, method="synergy", rows="10:30")
    by_level = {(hour, day): value for hour, day, value in table.select("hour", "day", "value").rows()}
    for row, explanation in zip(rows[10:30].to_dicts(), explanations, strict=True):
        value = by_level[row["hour"], "weekday={weekday}, workingday={workingday}".format_map(row)]
        assert value == pytest.approx(explanation["hour", "day"], abs=1e-3)
    assert table["value"].abs().max() > 50


def test_categories_as_text_and_as_numbers(lookup_model, write_rows, tmp_path):
    rows = write_rows(color=SPECIAL_NAMES * 6, grade=[1, 7, 30] * 8, value=np.linspace(0, 3, 24))
    flags = {
        "model": lookup_model,
        "inputs": rows,
        "baseline": {"color": "plain", "grade": 1, "value": 1},
        "points": 4,
    }
    document = run_surface(**flags, of="color,value", format="json").json
    assert document["levels"] == [sorted(SPECIAL_NAMES), [0, 1, 2, 3]]
    assert document["values"] == [[[(price - 8) * (value - 1) for value in range(4)] for price in (1, 2, 4, 8)]]
    assert run_surface(**flags, of="grade").table.select("grade", "value").rows() == [(1, 0), (7, 5), (30, 3)]
    assert synergy("surface", **flags, of="grade", range="0:5").assert_usage_error("no range")

    table = run_surface(**flags, of="color,value").table
    assert table.columns[:2] == ["color (feature)", "value (feature)"]
    assert "'=1+1" in table["color (feature)"]
    for of in ("color", "color,value", "color,grade"):
        run_surface(**flags, of=of, out=tmp_path / "plot.svg")
        assert set(SPECIAL_NAMES) <= {
            text for element in ElementTree.parse(tmp_path / "plot.svg").iter() for text in element.itertext()
        }


def test_many_categories_are_truncated_by_frequency(lookup_model, write_rows):
    rows = write_rows(color=[f"c{index}" for index in range(60)] + ["plain"] * 63, grade=[1] * 123, value=[2] * 123)
    result = run_surface(model=lookup_model, inputs=rows, baseline={"color": "c0", "grade": 1, "value": 1}, of="color")
    assert len(result.table) == 51 and "plain" in result.table["color"]
    assert "51 commonest of its 61" in result.err


def test_groups_that_are_one_hot_or_continuous(product_model, write_rows, tmp_path):
    flags = {"model": product_model, "baseline": [1, 0, 0, 0], "groups": {"g": ["x3", "x4"]}, "of": "g"}
    one_hot_rows = write_rows(x1=[1] * 30, x2=[1] * 30, x3=[1, 0, 0] * 10, x4=[0, 1, 0] * 10)
    assert run_surface(**flags, inputs=one_hot_rows).table.select("g", "value").rows() == [
        ("(none)", 0),
        ("x4", 1),
        ("x3", 0),
    ]
    line = np.arange(9000) / 2
    table = run_surface(**flags, inputs=write_rows(x1=line, x2=line, x3=line, x4=-line), points=3).table
    assert table.select("g", "value").rows()[::2] == [("x3=0, x4=-0", 0), ("x3=4499.5, x4=-4499.5", -4499.5)]
    assert synergy("surface", **flags | {"of": "x3"}, inputs=one_hot_rows).assert_usage_error("group 'g'")


def test_fixed_columns_are_averaged_over_the_rows(product_model, write_rows):
    rng, flags = np.random.default_rng(0), {"model": product_model, "baseline": "zeros", "fixed": "x3", "points": 2}
    for fixed_column, is_sampled in ((rng.choice([1.0, 5.0], 5000), False), (rng.normal(3, 1, 5000), True)):
        line = np.linspace(0, 1, 5000)
        flags["inputs"] = write_rows(x1=line, x2=line, x3=fixed_column, x4=line)
        result = run_surface(**flags, of="x1,x2")
        *_, value, error = result.table.row(-1)
        assert abs(value - fixed_column.mean()) <= error < (0.1 if is_sampled else 1e-12)
        assert ("random rows" in result.err) == is_sampled
    assert run_surface(**flags, of="x1,x2", rows=7, range="0:1,0:1").table["value"][-1] == fixed_column[7]
    assert synergy("surface", **flags, of="x3").assert_usage_error("is fixed")


def test_the_range_covers_every_readable_row(product_model, tmp_path):
    rows = np.random.default_rng(0).uniform(0, 1, (300_000, 4))
    rows[-1, 0], rows[5, 0] = 9, -np.inf
    np.save(tmp_path / "rows.npy", rows)
    flags = {"model": product_model, "inputs": tmp_path / "rows.npy", "baseline": "1", "of": "x1", "points": 2}
    assert run_surface(**flags).table["x1"].to_list() == [np.sort(rows[:, 0])[1], 9]
    assert run_surface(**flags, range="-3:90%").table["x1"].to_list() == pytest.approx([-3, 0.9], abs=0.02)
    assert run_surface(**flags, rows=":100").table["x1"].max() == rows[:100, 0].max()


def test_a_missing_value_is_a_level_and_a_non_finite_score_is_null(product_model, write_rows, tmp_path):
    rows = write_rows(x1=[1, None, 2], x2=[1] * 3, x3=[1] * 3, x4=["1", "1", "many"])
    flags = {"model": product_model, "inputs": rows, "baseline": "2", "of": "x1", "points": 2}
    result = synergy("surface", **flags)
    assert result.code == 3
    assert result.table.select("x1", "value").rows() == [(1, -6), (2, 0), (None, None)]
    assert "can't be read: 1" in result.err and "1 of 3 values" in result.err
    assert synergy("surface", **flags | {"of": "x1,x2"}, out=tmp_path / "plot.png").code == 3


def test_rounding_noise_is_shown_as_zero(tmp_path):
    model = models.save_model(models.build_network(models.draw_layers([3, 1])), tmp_path / "linear.onnx")
    flags = {"model": model, "inputs": [[900.1, 0.3, 5]], "baseline": "0.7", "of": "x[0],x[1]"}
    assert run_surface(**flags).table["value"].abs().max() > 0
    lines = run_surface(**flags, format="table").out.strip().splitlines()[2:]
    assert {cell for line in lines for cell in line.split()[1:]} == {"0"}


def test_each_class_in_each_format(tmp_path):
    for name in ("s.csv", "s.parquet", "s.json", "s.txt", "s.png"):
        run_surface(WINE, of="alcohol,proline", points=4, out=tmp_path / name)
    table, document = pl.read_csv(tmp_path / "s.csv"), json.loads((tmp_path / "s.json").read_text())
    assert table.equals(pl.read_parquet(tmp_path / "s.parquet"))
    assert np.ravel(document["values"]).tolist() == table["value"].to_list()
    assert (tmp_path / "s.txt").read_text().count("Synergy of") == len(document["targets"]) == 3
    assert (tmp_path / "s.png").read_bytes().startswith(b"\x89PNG")


def test_the_default_grid_is_coarsened_to_the_budget():
    result = run_surface(SINE, of="x1,x2", budget=121, format="json")
    assert result.json["model_calls"] == 121 and "10 points a side" in result.err
    assert synergy("surface", SINE, of="x1,x2", budget=121, points=11).assert_usage_error("144 model calls")


def test_usage_errors(write_rows):
    for of in ("x1,x1", "x1,x2,x3", ","):
        assert synergy("surface", SINE, of=of).assert_usage_error("one feature or two")
    assert synergy("surface", SINE, of="x3").assert_usage_error("Unknown feature")
    for range_text in ("3:1", "1", "a:b", "0:200%", "0:inf", "nan:1"):
        assert synergy("surface", SINE, of="x1", range=range_text).assert_usage_error("not a range")
    assert synergy("surface", SINE, of="x1,x2", range="0:1").assert_usage_error("each feature")
    assert synergy("surface", SINE, of="x1,x2", points=60_000).assert_usage_error("past the limit")
    assert synergy("surface", SINE, of="x1", out="s.gif").assert_usage_error("Cannot infer the format")
    rows = write_rows(x1=[1], x2=[2])
    assert synergy("surface", SINE, of="x1", inputs=rows, out=rows).assert_usage_error("are read")
    assert rows.read_text() == "x1,x2\n1,2\n"


@pytest.mark.parametrize("baseline", [0.3721, -5.0])
def test_the_baseline_is_on_the_grid(write_rows, baseline):
    inputs = write_rows(**dict(zip(("x1", "x2", "x3"), np.random.default_rng(0).random((3, 50)), strict=True)))
    table = run_surface(model=QUADRATIC, inputs=inputs, baseline=baseline, of="x1,x3", points=5).table
    assert len(table) == 25
    assert table.filter(x1=baseline)["value"].to_list() == table.filter(x3=baseline)["value"].to_list() == [0] * 5

"""Columns of several types, groups, fixed columns, and baselines computed from the data."""

import numpy as np
import polars as pl
import pytest

from synergy_cli import SynergyError, explain
from synergy_cli.results.background import hash_rows
from tests.support import models
from tests.support.command import synergy
from tests.support.models import make_tensor_info, node

TABLE = pl.DataFrame(
    {
        "size": [1.0, 2.0, None, 9.0, 4.0],
        "rooms": [1, 2, 2, 7, 1],
        "town": ["Ely", "Rye", "Rye", None, "no"],
        "zone": [3.0, 1.0, 3.0, 0.0, 2.0],
        "roof_flat": [0.0, 1.0, 0.0, 0.0, 0.0],
        "roof_tile": [1.0, 0.0, 1.0, 0.0, 1.0],
        "garden": [True, False, True, True, False],
    }
)
TYPES = [np.float32, np.int64, object, np.float32, np.float32, np.float32, bool]


@pytest.fixture
def house_model(tmp_path):
    """size·rooms + town's rate + zone's rate·garden + roof_flat + 2·roof_tile, with one input a column."""
    nodes = [
        node(
            "Imputer",
            ["size"],
            ["filled"],
            domain="ai.onnx.ml",
            imputed_value_floats=[5.0],
            replaced_value_float=np.nan,
        ),
        node("Cast", ["rooms"], ["count"], to=1),
        node("Mul", ["filled", "count"], ["space"]),
        node(
            "LabelEncoder",
            ["town"],
            ["rate"],
            domain="ai.onnx.ml",
            keys_strings=["Ely", "Rye", "no"],
            values_floats=[10.0, 20.0, 30.0],
            default_float=0.0,
        ),
        node("Cast", ["zone"], ["code"], to=7),
        node("Gather", ["rates", "code"], ["zone_rate"]),
        node("Cast", ["garden"], ["green"], to=1),
        node("Mul", ["zone_rate", "green"], ["outside"]),
        node("Sum", ["space", "rate", "outside", "roof_flat", "roof_tile", "roof_tile"], ["price"]),
    ]
    inputs = [make_tensor_info(name, [None, 1], dtype) for name, dtype in zip(TABLE.columns, TYPES, strict=True)]
    weights = {"rates": np.float32([100, 200, 300, 400])}
    TABLE.write_csv(tmp_path / "rows.csv")
    return models.save_model(
        models.build_model(nodes, inputs, [make_tensor_info("price", [None, 1])], weights), tmp_path / "house.onnx"
    )


@pytest.mark.parametrize(("kind", "size", "rooms"), [("mean", 4, 3), ("median", 3, 2)])
def test_baseline_statistics_respect_types_categories_and_one_hot_groups(house_model, tmp_path, kind, size, rooms):
    groups = {"roof": "roof_*"}
    result = explain(house_model, tmp_path / "rows.csv", kind, groups=groups, rows=0)
    assert result.run["baseline"]["data"] == [[size, rooms, "Rye", 3, 0, 1, True]]
    assert result.features == ("size", "rooms", "town", "zone", "roof", "garden")
    for suffix in (".csv", ".tsv", ".parquet", ".json", ".npz"):
        baseline_path = tmp_path / f"baseline{suffix}"
        assert (
            synergy(
                "baseline", tmp_path / "rows.csv", model=house_model, kind=kind, groups=groups, out=baseline_path
            ).code
            == 0
        )
        assert explain(house_model, TABLE, baseline_path).run["baseline"] == result.run["baseline"]
    assert explain(house_model, TABLE, result.run["baseline"]).run["baseline"] == result.run["baseline"]


def test_a_baseline_needs_no_model(tmp_path):
    assert synergy("baseline", "-", out=tmp_path / "b.csv", stdin=TABLE.write_csv()).code == 0
    assert pl.read_csv(tmp_path / "b.csv").row(0) == (4, 2.6, "Rye", 1.8, 0, 1, 0.6)


def test_a_sample_is_seeded_and_uniform(tmp_path):
    np.save(tmp_path / "rows.npy", np.arange(600_000.0).reshape(-1, 2))
    samples = []
    for seed in (0, 0, 1):
        synergy("baseline", tmp_path / "rows.npy", size=400, seed=seed, out=tmp_path / "b.npy")
        samples.append(np.load(tmp_path / "b.npy"))
    assert (samples[0] == samples[1]).all() and (samples[0] != samples[2]).any()
    assert len(np.unique(samples[0][:, 0])) == 400 and abs(samples[0].mean() / 600_000 - 0.5) < 0.05


@pytest.mark.parametrize("kind", ["mean", "median"])
def test_statistics_span_batches(kind):
    rows = np.random.default_rng(0).exponential(size=(400_001, 3))
    rows[1::7, 1], rows[:, 2] = np.nan, 0.1
    result = explain(lambda x: x.sum(axis=1), rows, kind, rows=0)
    np.testing.assert_allclose(result.run["baseline"]["data"][0], getattr(np, f"nan{kind}")(rows, axis=0), rtol=1e-10)
    assert result[0]["input[2]"] == 0


def test_a_background_is_averaged_over_all_its_rows(house_model):
    background = TABLE[[0, 1, 1, 4]]
    values_by_baseline = [explain(house_model, TABLE[3], background[row]).values for row in range(4)]
    np.testing.assert_allclose(
        explain(house_model, TABLE[3], background).values, np.mean(values_by_baseline, axis=0), atol=1e-9
    )


def test_a_background_is_recorded_as_a_hash_unless_embedded(house_model):
    record = explain(house_model, TABLE[3], TABLE).run["baseline"]
    embedded = explain(house_model, TABLE[3], TABLE, embed_background=True).run["baseline"]
    assert record == {"columns": TABLE.columns, "row_count": 5, "sha256": embedded["sha256"]}
    assert hash_rows(embedded["columns"], embedded["data"]) == record["sha256"]
    assert explain(house_model, TABLE[3], embedded).run["baseline"] == record
    changed = TABLE.with_columns(pl.col("size") + 0.001)
    assert explain(house_model, TABLE[3], changed).run["baseline"]["sha256"] != record["sha256"]
    with pytest.raises(SynergyError, match="embed_background"):
        explain(house_model, TABLE[3], record)


def test_the_background_hash_ignores_column_order_and_input_type():
    float32_third = float(str(np.float32(1 / 3)))
    expected = hash_rows(["a", "b"], [[1 / 3, 1], ["inf", 0], [None, 2]])
    assert hash_rows(["b", "a"], [[True, float32_third], [-0.0, "inf"], [2.0, None]]) == expected
    assert hash_rows(["b", "a"], [[1 / 3, 1], ["inf", 0], [None, 2]]) != expected


def test_a_fixed_column_keeps_the_rows_value_and_needs_no_baseline(house_model):
    result = explain(house_model, TABLE[3], TABLE[0].drop("rooms"), fixed="rooms")
    assert "rooms" not in result.features
    assert result[0]["size"] == (9 - 1) * 7


def test_categories_are_matched_in_any_case_and_no_stays_text(house_model, tmp_path):
    (tmp_path / "spec.yaml").write_text(
        f"model: {house_model}\nbaseline: zeros\ninputs:\n"
        + "".join(
            f"- {{size: 1e-3, rooms: 1, town: {town}, zone: 0, roof_flat: 0, roof_tile: 0, garden: true}}\n"
            for town in ("no", "RYE", "NA")
        )
    )
    assert [explanation["town"] for explanation in explain(spec=tmp_path / "spec.yaml")] == [30, 20, 0]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"rooms": 1.5}, "rooms: 1.5 doesn't fit"),
        ({"rooms": None}, "rooms: A missing"),
        ({"size": 1e39}, "float32"),
        ({"garden": 2}, "bool"),
        ({"zone": 9}, "onnxruntime could not run"),
    ],
)
def test_an_unrepresentable_value_fails_its_row(house_model, change, cause):
    rows = TABLE.to_dicts()
    rows[2] |= change
    result = explain(house_model, rows, "zeros")
    assert result.heads["status"].to_list() == ["ok", "ok", "failed", "ok", "ok"]
    assert cause in result[2].message


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"groups": {"a": ["size"], "b": ["s*"]}}, "in the groups 'a' and 'b'"),
        ({"groups": {"a": ["sise"]}}, "Did you mean 'size'"),
        ({"groups": {"size": ["roof_*"]}}, "name of a column outside"),
        ({"groups": {"a": ["size", "rooms"]}, "fixed": "size"}, "both fixed"),
        ({"fixed": "*"}, "Every column is fixed"),
        ({"fixed": "size", "involving": "size"}, "is fixed"),
        ({"baseline": 0.5}, "doesn't fit"),
        ({"rows": "7:"}, "row 7"),
        ({"inputs": TABLE[0], "baseline": "mean"}, "No row differs"),
    ],
)
def test_invalid_keys_are_rejected(house_model, keys, cause):
    with pytest.raises(SynergyError, match=cause):
        explain(**{"model": house_model, "inputs": TABLE, "baseline": "zeros"} | keys)


def test_init_groups_one_hot_columns_and_writes_a_runnable_spec(house_model, tmp_path):
    spec = tmp_path / "specs/first.yaml"
    assert synergy("init", house_model, inputs=tmp_path / "rows.csv", out=spec).code == 0
    assert "model: ../house.onnx" in spec.read_text()
    assert explain(spec=spec).features == ("size", "rooms", "town", "zone", "roof", "garden")
    assert synergy("init", house_model, inputs=tmp_path / "rows.csv", out=spec).assert_usage_error("exists")


def test_init_finds_unnamed_one_hot_columns(tmp_path):
    rng = np.random.default_rng(0)
    rows = np.hstack(
        [
            rng.normal(size=(60, 1)),
            np.eye(3)[rng.integers(3, size=60)],
            rng.integers(2, size=(60, 2)),
        ]
    )
    np.save(tmp_path / "rows.npy", rows)
    model = models.save_model(models.build_network(models.draw_layers([6, 4, 3])), tmp_path / "m.onnx")
    (tmp_path / "spec.yaml").write_text(synergy("init", model, inputs=tmp_path / "rows.npy").out)
    assert explain(spec=tmp_path / "spec.yaml").features == ("x[0]", "x[1]…x[3]", "x[4]", "x[5]")


def test_init_keeps_the_order_within_the_number_of_groups(house_model, tmp_path):
    groups = {"a": TABLE.columns[:4], "b": TABLE.columns[4:]}
    assert "order: 2\n" in synergy("init", house_model, inputs=tmp_path / "rows.csv", groups=groups).out


@pytest.mark.parametrize(
    ("keys", "is_grouped"),
    [
        ({}, True),
        ({"rows": 3}, True),
        ({"shard": "4/5"}, True),
        ({"groups": {"space": ["size", "rooms"]}}, True),
        ({"groups": "none"}, False),
        ({"groups": {"roof_flat": ["roof_flat"]}}, False),
        ({"fixed": "roof_flat"}, False),
    ],
)
def test_one_hot_columns_are_grouped_by_default(house_model, tmp_path, keys, is_grouped):
    result = explain(house_model, tmp_path / "rows.csv", "mean", **keys)
    assert ("roof" in result.features, "roof_tile" in result.features) == (is_grouped, not is_grouped)
    assert result.run["baseline"]["data"][0][4:6] == ([0, 1] if is_grouped else [0.2, 0.6])


@pytest.mark.parametrize(
    "rows",
    [
        {"x_1": [0.0], "x_2": [1.0], "x_3": [0.4]},
        {"is_new": [0.0, 1.0], "is_large": [1.0, 0.0]},
        {"tag_a": [1.0] + [0.0] * 600_000 + [1.0], "tag_b": [0.0] + [1.0] * 600_001},
    ],
    ids=["continuous siblings", "flags", "both hot in a later block"],
)
def test_other_binary_columns_are_not_grouped(rows):
    assert explain(lambda x: x.sum(axis=1), pl.DataFrame(rows), "zeros", rows=0).features == tuple(rows)


def test_an_input_name_is_not_a_one_hot_prefix(tmp_path):
    inputs, outputs = [make_tensor_info("float_input", [None, 2])], [make_tensor_info("y", [None, 1])]
    graph = models.build_model(
        [node("MatMul", ["float_input", "w"], ["y"])], inputs, outputs, {"w": np.ones((2, 1), "f")}
    )
    assert len(explain(models.save_model(graph, tmp_path / "m.onnx"), [[0, 1]], "zeros").features) == 2


def test_tensors_keep_their_shape(tmp_path):
    nodes = [node("ReduceProd", ["image", "axes"], ["y"], keepdims=0)]
    graph = models.build_model(
        nodes, [make_tensor_info("image", [None, 2, None])], [make_tensor_info("y", [None])], {"axes": [1, 2]}
    )
    model = models.save_model(graph, tmp_path / "m.onnx")
    result = explain(model, np.full((1, 2, 3), 2.0), 1, groups={"top": "image[0,*]"})
    assert result.features == ("top", "image[1,0]", "image[1,1]", "image[1,2]")
    assert result[0]["top"] == 7
    with pytest.raises(SynergyError, match=r"shape \[3, 2\]"):
        explain(model, np.ones((1, 3, 2)), "zeros")

import base64
import json
import re
import zlib
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

from synergy_cli.report import html_page, report_data
from synergy_cli.report.labels import LabelShortener
from tests.support import models
from tests.support.command import ROOT, synergy
from tests.support.stored import TERMS, make_classifier, make_table, store_result

ROWS = make_table(12)
X1, X2, X3 = (ROWS[name].to_numpy() for name in ("x1", "x2", "x3"))


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(html_page, "_load_vega_bundle", str)
    ROWS.write_csv("rows.csv")


def run_report(*arguments):
    """Return the HTML, its summary entries and its row entries."""
    process = synergy("report", *arguments, out="r.html")
    assert process.code == 0, process.err
    text = Path("r.html").read_text()
    encoded = re.search(r'id="packed"[^>]*>(.*?)<', text)[1]
    entries = list(map(json.loads, zlib.decompress(base64.b64decode(encoded)).splitlines()))
    return text, [entry for entry in entries if "row" not in entry], [entry for entry in entries if "row" in entry]


def get_figure(entry, name):
    [match] = [figure for figure in entry["figures"] if figure["name"] == name]
    return match


def get_chart_data(entry, name):
    return get_figure(entry, name)["chart"]["data"]["values"]


def get_pair_points(entry):
    return pl.DataFrame(entry["pairs"][0][1]["chart"]["layer"][1]["data"]["values"])


def test_plot_values_equal_the_monomials():
    store_result("r.parquet")
    _, [summary], rows = run_report("r.parquet")
    means = {"x1": abs(2 * X1).mean(), "x2": abs(3 * X2).mean(), "x1 × x3": abs(1.5 * X1 * X3).mean()}
    assert {bar["label"]: bar["value"] for bar in get_chart_data(summary, "strongest")} == pytest.approx(means)
    assert {cell["x"]: cell["value"] for cell in get_chart_data(summary, "heatmap")} == pytest.approx(
        dict.fromkeys(["x1", "x3"], means["x1 × x3"])
    )
    assert get_pair_points(summary)["y"].to_numpy() == pytest.approx(1.5 * X1 * X3, abs=1e-5)
    assert get_pair_points(summary).select("x", "shade").rows() == ROWS.select("x1", "x3").rows()
    assert rows[0]["row"] == "row {0} (k{0})".format(abs(X1 * X3).argmax())


@pytest.mark.parametrize("keys", [{}, {"top": 2}, {"involving": "x3"}, {"method": "banzhaf"}])
def test_the_waterfall_ends_at_the_prediction(keys):
    result = store_result("r.csv", make_classifier(), **keys)
    _, _, [row] = run_report("r.csv", "--id", "k3", "--top", 3)
    first, *steps, last = get_chart_data(row, "waterfall")
    assert [step["start"] for step in steps] == [record["end"] for record in (first, *steps[:-1])]
    assert (first["end"], last["end"]) == (result[3].baseline_prediction, result[3].prediction)
    assert steps[-1]["end"] == pytest.approx(last["end"], abs=1e-3)
    assert row["target"] == result[3].target


def test_rounding_noise_is_not_drawn():
    store_result("r.csv", models.build_network(models.draw_layers([3, 16, 1]), "Identity"), baseline="mean", order=3)
    _, [summary], rows = run_report("r.csv")
    assert [get_figure(summary, name)["chart"] for name in ("heatmap", "network", "upset")] == [None] * 3
    assert not any("×" in step["label"] for row in rows for step in get_chart_data(row, "waterfall"))


def test_methods_disagree_only_on_distributed_synergies():
    store_result("a.csv", TERMS | {(1, 1, 1): 3.0}, method=["shapley-taylor", "synergy"])
    _, summary, [row, _] = run_report("a.csv", "--row", 2)
    assert [entry["method"] for entry in summary] == ["shapley-taylor, order 2", "synergy, order 2"]
    spans = {record["label"]: record["high"] - record["low"] for record in get_chart_data(row, "methods")}
    assert spans == pytest.approx(dict.fromkeys(["x1 × x2", "x1 × x3", "x2 × x3"], abs(X1 * X2 * X3)[2]))


def test_shards_distinguish_rows_by_source():
    ROWS[:5].write_csv("a.csv")
    ROWS[5:].write_csv("b.csv")
    for shard in (1, 2):
        store_result(f"out/{shard}.jsonl", inputs=["a.csv", "b.csv"], shard=f"{shard}/2")
    _, [summary], [row] = run_report("out/*", "--row", "b.csv:1")
    assert row["row"] == "row 1 (k6) of b.csv"
    assert {step["label"]: step.get("value") for step in get_chart_data(row, "waterfall")}[
        f"x2 = {X2[6]:.6g}"
    ] == pytest.approx(-3 * X2[6])
    points = get_pair_points(summary)
    assert len(points) == 12
    assert points["y"].to_numpy() == pytest.approx(1.5 * (points["x"] * points["shade"]).to_numpy(), abs=1e-5)


def test_changed_inputs_are_not_plotted_without_the_inputs_flag():
    store_result("r.csv")
    Path("rows.csv").rename("moved.csv")
    ROWS.reverse().write_csv("rows.csv")
    [[_, pair]] = run_report("r.csv")[1][0]["pairs"]
    assert pair["chart"] is None
    assert "rows.csv can't be found, or has changed" in pair["caption"]
    assert synergy("report", "r.csv", out="r.html", inputs="rows.csv").assert_usage_error("hash")
    assert len(get_pair_points(run_report("r.csv", "--inputs", "moved.csv")[1][0])) == 12


def test_a_result_without_a_run_record_lacks_only_the_pair_plot():
    store_result("r.csv")
    Path("r.run.json").unlink()
    text, [summary], rows = run_report("r.csv")
    assert "no run record" in text
    assert (summary["pairs"][0][1]["chart"], len(get_chart_data(summary, "strongest")), len(rows)) == (None, 3, 12)


def test_a_one_hot_group_is_shown_by_its_hot_column():
    hot = np.arange(12) % 3
    ROWS.with_columns(x2=(hot == 0) * 1, x3=(hot == 1) * 1).write_csv("rows.csv")
    store_result("r.csv", groups={"kind": ["x2", "x3"]})
    points = get_pair_points(run_report("r.csv", "--pair", "kind,x1")[1][0])
    assert points["x"].to_list() == ["x2", "x3", "none"] * 4


def test_a_large_result_reports_its_omitted_rows(monkeypatch):
    monkeypatch.setattr(report_data, "MAX_ROWS", 4)
    monkeypatch.setattr(report_data, "MAX_POINTS_PER_PAIR", 5)
    store_result("r.csv")
    text, [summary], rows = run_report("r.csv")
    assert (len(rows), len(get_pair_points(summary))) == (4, 5)
    assert "4 of 12 can be looked at" in text
    assert "5 of 12" in summary["pairs"][0][1]["caption"]
    assert get_chart_data(summary, "strongest")[0]["value"] == pytest.approx(
        max(abs(3 * X2).mean(), abs(2 * X1).mean())
    )


def test_checks_and_failures_are_on_the_page():
    ROWS.with_columns(x2=pl.when(pl.col("key") != "k4").then("x2")).write_csv("rows.csv")
    store_result("r.json", checks=[{"name": "<i>no pairs", "size": 2, "max_abs": 0.01}])
    text, _, rows = run_report("r.json")
    assert all(
        text_fragment in text for text_fragment in ("1 failed", "&lt;i&gt;no pairs", "Row 4 (k4)", "x2 is missing")
    )
    assert len(rows) == 11


@pytest.mark.parametrize("plot", ["strongest", "shares", "heatmap", "network", "upset", "methods", "pair", "waterfall"])
def test_each_plot_is_valid_svg_with_names_as_text(plot):
    names = ["</svg><script>", "a\"'\\&\x1b", "__proto__"]
    model = models.build_network(models.draw_layers([3, 8, 1]), names=names)
    np.save("rows.npy", ROWS.drop("key").to_numpy())
    store_result("r.csv", model, "rows.npy", id=None, order=3, method=["faith-shap", "shapley"])
    assert synergy("report", "r.csv", out="p.svg", plot=plot).code == 0
    elements = list(ElementTree.parse("p.svg").iter())
    assert not any(element.tag.endswith("script") for element in elements)
    text = "".join(element.text or "" for element in elements)
    assert plot == "shares" or sum(name.replace("\x1b", "\\x1b") in text for name in names) >= 2


def test_a_png_is_written():
    store_result("r.csv")
    assert synergy("report", "r.csv", out="p.png", row=1).code == 0
    assert Path("p.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"out": "r.pdf"}, ".html"),
        ({"plot": "network"}, ".svg"),
        ({"out": "p.svg", "plot": "netwrk"}, "Did you mean 'network'"),
        ({"out": "p.svg", "plot": "upset"}, "higher `order`"),
        ({"out": "p.svg", "plot": "network", "row": 1}, "aggregates over all rows"),
        ({"row": 12}, "no such row"),
        ({"pair": "x1"}, "two features"),
        ({"pair": "x1,x9"}, "Unknown feature 'x9'"),
        ({"method": "banzhaf"}, "Unknown method"),
        ({"out": "linked.html"}, "one of the files that are read"),
    ],
)
def test_invalid_flags_are_usage_errors(flags, message):
    store_result("r.csv")
    Path("linked.html").symlink_to("rows.csv")
    assert synergy("report", "r.csv", **{"out": "r.html"} | flags).assert_usage_error(message)


def test_shortened_names_stay_distinct():
    names = [f"customer_rolling_average_{unit}_amount_over_{days}_days" for unit in ("eur", "usd") for days in (7, 30)]
    labels = LabelShortener([*names, "age"])
    assert all(len(labels[name]) <= 24 and name[25:28] in labels[name] for name in names)
    assert (len({labels[name] for name in names}), labels["age"]) == (4, "age")


@pytest.mark.parametrize("inputs", ["1,2,3", "[[1, 2, 3], [2, 1, 1]]"])
def test_inline_rows_are_read_from_the_record(tmp_path, inputs):
    synergy("run", ROOT / "configs/quadratic.yaml", inputs=inputs, out=tmp_path / "r.json")
    assert synergy("report", tmp_path / "r.json", pair="x1,x3", out=tmp_path / "pair.svg").code == 0
    assert "x3" in (tmp_path / "pair.svg").read_text()

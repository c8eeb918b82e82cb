"""A result's plots, summary and conversions, computed and stored, on 2·x1 − 3·x2 + 1.5·x1·x3."""

import subprocess
import sys
from types import SimpleNamespace
from xml.etree import ElementTree

import numpy as np
import polars as pl
import pytest

from synergy_cli import Result, SynergyError, explain, read_result
from synergy_cli.report import html_page
from tests.support.command import ROOT
from tests.support.stored import make_table

ROWS = make_table(12)["x1", "x2", "x3"]
X1, X2, X3 = (ROWS[name].to_numpy() for name in ("x1", "x2", "x3"))
SHAPLEY_VALUES = np.column_stack([2 * X1 + 0.75 * X1 * X3, -3 * X2, 0.75 * X1 * X3])


def compute_score(x):
    return 2 * x[:, 0] - 3 * x[:, 1] + 1.5 * x[:, 0] * x[:, 2]


@pytest.fixture(params=["memory", "parquet", "json"])
def result(request, tmp_path):
    if request.param == "memory":
        return explain(compute_score, ROWS, "zeros")
    ROWS.write_csv(tmp_path / "rows.csv")
    explain(compute_score, tmp_path / "rows.csv", "zeros", out=tmp_path / f"result.{request.param}")
    return read_result(tmp_path / f"result.{request.param}")


@pytest.fixture
def peers(monkeypatch):
    """Record the constructors' arguments. The `conversions` benchmark runs the real libraries."""

    def create_explanation(values, base_values, **fields):
        return SimpleNamespace(values=values, base_values=base_values, **fields)

    monkeypatch.setitem(sys.modules, "shap", SimpleNamespace(Explanation=create_explanation))
    monkeypatch.setitem(sys.modules, "shapiq", SimpleNamespace(InteractionValues=lambda values, **keys: (values, keys)))


def list_points(chart, layer):
    return sorted((point["x"], point.get("y", point.get("place"))) for point in chart["layer"][layer]["data"]["values"])


def test_plots_have_the_rows_values(result):
    assert isinstance(result, Result)
    waterfall = result.plot("waterfall", row=3).chart
    assert f"x2 = {X2[3]:.6g}" in [step["label"] for step in waterfall["data"]["values"]]
    assert "x2 = 0" in " ".join(waterfall["title"]["subtitle"])
    assert np.allclose(
        list_points(result.plot(pair=("x3", "x1")).chart, 1), sorted(zip(X3, 1.5 * X1 * X3, strict=True))
    )
    for layer in (1, 2):
        assert np.allclose(list_points(result.plot(feature="x2").chart, layer), sorted(zip(X2, -3 * X2, strict=True)))


def test_beeswarm_has_each_value_with_its_rank(result):
    chart = result.plot("beeswarm").chart
    index = [record["label"] for record in chart["data"]["values"]].index("x2")
    dots = sorted((dot["rank"], dot["x"]) for dot in chart["layer"][2]["data"]["values"] if dot["place"] == index)
    assert np.allclose(dots, np.column_stack([np.linspace(0, 1, 12), -3 * np.sort(X2)]), atol=0.01)
    assert np.allclose([x for x, _ in list_points(chart, 1)], np.sort(1.5 * X1 * X3), atol=0.01)


def test_summary_and_html(result):
    summary = result.summary().rows_by_key("set", named=True, unique=True)
    assert summary["x1 × x3"]["mean"] == pytest.approx(np.mean(1.5 * X1 * X3))
    assert summary["x2"]["spread"] == pytest.approx(3 * X2.std()) and not summary["x3"]["clear"]
    assert result.summary(top=1)["size"].sort().to_list() == [1, 2]
    cells = [cell.text for cell in ElementTree.fromstring(result._repr_html_()).iter("td")]
    assert cells[cells.index("x2") + 1] == f"{np.abs(3 * X2).mean():.3g}"


def test_conversions(result, peers):
    explanation = result.to_shap()
    assert np.allclose(explanation.values, SHAPLEY_VALUES) and np.allclose(explanation.data, ROWS.to_numpy())
    assert explanation.feature_names == ROWS.columns and not explanation.base_values.any()
    assert np.allclose(result.to_shap(interactions=True).values.sum(axis=2), SHAPLEY_VALUES)
    values, keys = result.to_shapiq(row=4)
    assert values[0, 2] == pytest.approx(1.5 * X1[4] * X3[4]) and len(values) == 7
    assert (keys["index"], keys["estimated"], len(result.to_shapiq())) == ("STII", False, 12)


@pytest.mark.parametrize("method", ["shapley", "k-sii", "faith-shap", "shapley-interaction", "recursive-shapley"])
def test_shap_gets_shapley_values(method, peers):
    def compute_outputs(x):
        return np.column_stack([x.prod(axis=1), compute_score(x)])

    values = explain(compute_outputs, ROWS, "zeros", method=method, target="all").to_shap().values
    assert np.allclose(values[..., 0], (X1 * X2 * X3 / 3)[:, None]) and np.allclose(values[..., 1], SHAPLEY_VALUES)


@pytest.mark.parametrize(("keys", "message"), [({"top": 2}, "only some sets"), ({"method": "synergy"}, "don't add up")])
def test_shap_gets_no_partial_values(keys, message, peers):
    with pytest.raises(SynergyError, match=message):
        explain(compute_score, ROWS, "zeros", **keys).to_shap()


def test_shap_gets_a_missing_category_as_text(peers):
    frame = pl.DataFrame({"city": ["Oslo", None, "Bern"], "age": [1, 2, 3]})
    result = explain(lambda table: table["city"].is_null() * table["age"], frame, frame[2:])
    assert np.unique(result.to_shap().data[:, 0]).tolist() == ["Bern", "Oslo", "missing"]


def test_stored_result_of_a_frame_needs_that_frame(tmp_path):
    explain(compute_score, ROWS, "zeros", out=tmp_path / "result.csv")
    stored = read_result(tmp_path / "result.csv")
    assert "x2" in [step["label"] for step in stored.plot(row=0).chart["data"]["values"]]
    with pytest.raises(SynergyError, match="`inputs` says where"):
        stored.plot("pair")
    with pytest.raises(SynergyError, match="matches an input hash"):
        stored.plot("pair", inputs=ROWS.reverse())
    assert len(list_points(stored.plot("pair", inputs=ROWS).chart, 1)) == 12


def test_text_stays_text_in_every_output(tmp_path, monkeypatch):
    monkeypatch.setattr(html_page, "_load_vega_bundle", str)
    frame = pl.DataFrame({"<b>": ["<i>", None, "a&b"], "n": [1, 2, None]})

    def score_frame(table):
        return table["<b>"].str.len_chars().fill_null(7) * table["n"].fill_null(5)

    result = explain(score_frame, frame, frame[2:])
    for name in ("waterfall", "beeswarm", "effect"):
        assert "&lt;b&gt;" in result.plot(name, feature="<b>" if name == "effect" else None)._repr_svg_()
    assert "&lt;b&gt; = missing" in explain(score_frame, frame, frame[2:], rows=1)._repr_html_()
    result.save_report(tmp_path / "report.html")
    result.plot().save(tmp_path / "plot.png")
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_errors(monkeypatch):
    result = explain(compute_score, ROWS, "zeros")
    monkeypatch.setitem(sys.modules, "shap", None)
    with pytest.raises(SynergyError, match="pip install shap"):
        result.to_shap()
    with pytest.raises(SynergyError, match="`row` 99"):
        result.plot("waterfall", row=99)
    with pytest.raises(SynergyError, match="Did you mean 'beeswarm'"):
        result.plot("beswarm")
    assert "Fill it in" in explain(compute_score, [[1, 2, None]], "zeros")._repr_html_()


def test_explain_imports_no_plotting_or_converter():
    code = (
        "import sys, synergy_cli; synergy_cli.explain(spec='configs/quadratic.yaml');"
        "assert not {'synergy_cli.report', 'synergy_cli.conversion', 'vl_convert', 'pandas'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)

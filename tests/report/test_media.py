import base64
import io

import numpy as np
import pytest
from PIL import Image

from synergy_cli import explain
from synergy_cli.comparison.result_set import open_result_set
from synergy_cli.report.figures import build_row_figures
from synergy_cli.report.media import build_overlay_figures
from synergy_cli.report.report_data import ReportData, ReportOptions
from tests.support.command import synergy
from tests.support.media import save_image_model, save_random_image, save_text_model, save_tokenizer


def build_overlay(path):
    with open_result_set([str(path)]) as result_set:
        [(_, [view])] = ReportData(result_set, ReportOptions()).iter_row_views()
    [figure] = build_overlay_figures(view)
    return figure


def get_layer_data(figure, mark):
    layer = next(layer for layer in figure.chart["layer"] if layer["mark"]["type"] == mark)
    return layer.get("data", figure.chart.get("data"))["values"]


def get_top_arc_endpoints(figure):
    points = [point for point in get_layer_data(figure, "line") if point["link"] == 0]
    return np.array([[point["x"], point["y"]] for point in (points[0], points[-1])])


def get_top_pair(explanation):
    return max((names for names in explanation.sets if len(names) == 2), key=lambda names: abs(explanation[names]))


@pytest.fixture
def image_keys(tmp_path):
    save_random_image(tmp_path / "a.png")
    model, out = save_image_model(tmp_path / "m.onnx"), tmp_path / "r.csv"
    keys = {"model": model, "inputs": tmp_path / "a.png", "out": out}
    return keys | {"baseline": "black", "preprocess": {"white": 1}, "target": 0}


@pytest.fixture
def text_keys(tmp_path):
    files = {"model": save_text_model(tmp_path / "m.onnx"), "tokenizer": save_tokenizer(tmp_path / "t.json")}
    return files | {"baseline": "mask", "target": 1, "out": tmp_path / "r.csv"}


def test_regions_are_tinted_by_sign_and_the_top_pair_has_an_arc(image_keys):
    [explanation] = explain(**image_keys, regions="2x3")
    figure = build_overlay(image_keys["out"])
    centers = {f"cell[{y},{x}]": (4 * x + 2, 4 * y + 2) for y in range(2) for x in range(3)}
    assert get_top_arc_endpoints(figure) == pytest.approx(
        np.array([centers[name] for name in get_top_pair(explanation)]), abs=0.5
    )
    overlay = Image.open(io.BytesIO(base64.b64decode(get_layer_data(figure, "image")[0]["url"].partition(",")[2])))
    red, _, blue = np.asarray(overlay.resize((3, 2), Image.Resampling.BOX), int).reshape(6, 3).T
    is_large = abs(explanation.values[:6]) > abs(explanation.values[:6]).max() / 10
    assert (np.sign(red - blue) == np.sign(explanation.values[:6]))[is_large].all()


@pytest.mark.parametrize(
    "keys", [{"regions": "superpixels:4"}, {"regions": "pixels", "method": "integrated-gradients"}]
)
def test_an_image_plot_is_saved(tmp_path, image_keys, keys):
    explain(**image_keys, **keys)
    assert synergy("report", image_keys["out"], plot="image", out=tmp_path / "p.svg").code == 0
    assert "data:image/jpeg" in (tmp_path / "p.svg").read_text()


def test_no_overlay_is_drawn_on_a_changed_image_or_mask(tmp_path, image_keys):
    np.save(tmp_path / "mask.npy", np.arange(96).reshape(8, 12) % 2)
    explain(**image_keys, regions=tmp_path / "mask.npy")
    assert build_overlay(image_keys["out"]).chart
    np.save(tmp_path / "mask.npy", np.arange(96).reshape(8, 12) // 48)
    assert "mask.npy has moved or changed" in build_overlay(image_keys["out"]).caption
    save_random_image(tmp_path / "a.png", seed=1)
    assert "image has moved or changed" in build_overlay(image_keys["out"]).caption


@pytest.mark.parametrize("top", [None, 8])
def test_words_are_in_order_and_the_top_pair_has_an_arc(tmp_path, text_keys, top):
    (tmp_path / "t.txt").write_text("\nbad film, not <b> bad\n")
    [explanation] = explain(**text_keys, inputs=tmp_path / "t.txt", top=top)
    figure = build_overlay(text_keys["out"])
    boxes = dict(zip(explanation.features, get_layer_data(figure, "rect"), strict=True))
    assert [box["word"] for box in boxes.values()] == ["bad", "film", ",", "not", "<", "b", ">", "bad"]
    assert get_top_arc_endpoints(figure)[:, 0] == pytest.approx(
        [boxes[name]["middle"] for name in get_top_pair(explanation)]
    )
    assert synergy("report", text_keys["out"], plot="text", out=tmp_path / "p.svg").code == 0
    assert ">&lt;</text>" in (tmp_path / "p.svg").read_text()


def test_pairs_in_a_wrapped_text_are_numbered_on_their_words(tmp_path, text_keys):
    (tmp_path / "t.csv").write_text("query,passage\nnot bad film,not good film not bad film not good film bad film\n")
    [explanation] = explain(**text_keys, inputs=tmp_path / "t.csv", text_column=["query", "passage"], method="synergy")
    figure = build_overlay(text_keys["out"])
    assert all(layer["mark"]["type"] != "line" for layer in figure.chart["layer"])
    boxes = {box["name"]: box for box in get_layer_data(figure, "rect")}
    badges = [badge for badge in get_layer_data(figure, "circle") if badge["number"] == 1 and "label" not in badge]
    for badge, name in zip(badges, get_top_pair(explanation), strict=True):
        assert (badge["x"], badge["y"]) == pytest.approx((boxes[name]["middle"], boxes[name]["y"]), abs=5)
    headings = next(layer for layer in figure.chart["layer"] if layer["mark"].get("align") == "left")["data"]["values"]
    assert [heading["word"] for heading in headings] == ["query", "passage"]
    assert [box["y"] > headings[1]["y"] for box in boxes.values()] == [False] * 3 + [True] * 11


def test_superpixels_carry_their_numbers(image_keys):
    [explanation] = explain(**image_keys, regions="superpixels:4")
    records = get_layer_data(build_overlay(image_keys["out"]), "text")
    assert [f"region[{record['number']}]" for record in records] == list(explanation.features)


def test_the_heat_map_of_a_sequence_keeps_its_order_and_one_row_comes_first(tmp_path):
    rows, out = np.arange(1.0, 41)[None], tmp_path / "r.json"
    result = explain(lambda x: x[:, 39] * x[:, 2], rows, "zeros", method="synergy", feature_axis=0, window=2, out=out)
    with open_result_set([str(out)]) as result_set:
        data = ReportData(result_set, ReportOptions())
        [(_, views)] = data.iter_row_views()
        figures = {figure.name: figure for figure in build_row_figures(views[0], views, data.plot_options)}
    assert figures["heatmap"].chart["encoding"]["y"]["scale"]["domain"] == list(result.features)
    assert synergy("report", out, out=tmp_path / "r.html").code == 0
    page = (tmp_path / "r.html").read_text()
    assert page.index('id="of-row"') < page.index('id="overall"')

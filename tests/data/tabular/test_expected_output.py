"""`expected_output` fails exactly the rows on which the model differs from its source."""

import numpy as np
import polars as pl
import pytest

from synergy_cli import SynergyError, explain
from tests.support import models

ROWS = np.random.default_rng(0).normal(size=(12, 2))
FRAME = pl.DataFrame(ROWS, schema=["a", "b"])
CLASSES = ["ash", "elm", "oak"]


def save_network(directory, width):
    """A linear model, and its output in float64."""
    layers = models.draw_layers([2, width])
    layers = [(layers[0][0], layers[0][1] + 2)]
    output = ROWS @ layers[0][0] + layers[0][1]
    if width > 1:
        output = np.exp(output) / np.exp(output).sum(axis=1, keepdims=True)
    return models.save_model(
        models.build_network(layers, link="Softmax" if width > 1 else None), directory / "m.onnx"
    ), output


def get_failed_rows(result):
    return result.heads.filter(status="failed")["row"].unique().sort().to_list()


@pytest.mark.parametrize("decimal_count", [3, 17])
@pytest.mark.parametrize("separator", [",", ";"])
def test_a_regression_value(tmp_path, decimal_count, separator):
    model, output = save_network(tmp_path, 1)
    expected = (output[:, 0] + 0.01 * (np.arange(12) == 4)).round(decimal_count).tolist()
    expected[7] = None
    frame = FRAME.select("a", pl.Series("source", expected), "b")
    frame.write_csv(tmp_path / "rows.csv", separator=separator, decimal_comma=separator == ";")
    result = explain(model, tmp_path / "rows.csv", tmp_path / "rows.csv", expected_output="source")
    assert result.features == ("a", "b")
    assert abs(output).max() > 1  # so that 1,234 occurs
    assert get_failed_rows(result) == [4, 7]
    assert f"predicts {output[4, 0]:.7g}"[:-3] in result[4].message
    assert f"has {expected[4]}"[:-2] in result[4].message.replace(",", ".")
    assert "empty" in result[7].message


@pytest.mark.parametrize(("width", "target", "column"), [(2, None, 1), (2, "0", 0), (2, "all", 1), (3, None, None)])
def test_a_probability_is_compared_on_the_output_scale(tmp_path, width, target, column):
    model, output = save_network(tmp_path, width)
    expected = output.max(axis=1) if column is None else output[:, column]
    expected[2] += 0.001
    result = explain(model, FRAME.with_columns(p=expected), "zeros", expected_output="p", target=target)
    assert get_failed_rows(result) == [2]


@pytest.mark.parametrize("class_values", [CLASSES, [0, 1, 2], [0.0, 1.0, 2.0]], ids=str)
def test_a_class_label(tmp_path, class_values):
    model, output = save_network(tmp_path, 3)
    classes = (output.argmax(axis=1) + (np.arange(12) == 5)) % 3
    frame = FRAME.with_columns(label=np.array(class_values)[classes])
    result = explain(model, frame, "zeros", expected_output="label", labels=CLASSES, target="elm")
    assert get_failed_rows(result) == [5]
    assert f"class '{CLASSES[output[5].argmax()]}'" in result[5].message


def test_a_function_and_a_column_index(tmp_path):
    (tmp_path / "rows.csv").write_text("6,2,3\n21,4,5\n")
    result = explain(lambda x: x.prod(axis=1), tmp_path / "rows.csv", "zeros", expected_output=0)
    assert get_failed_rows(result) == [1]


@pytest.mark.parametrize(("name", "cause"), [("a", "an input of the model"), ("c", "Unknown expected_output")])
def test_an_invalid_column_is_rejected(tmp_path, name, cause):
    with pytest.raises(SynergyError, match=cause):
        explain(save_network(tmp_path, 1)[0], FRAME, "zeros", features=["a", "b"], expected_output=name)

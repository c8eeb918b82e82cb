"""Seeded fuzzing of our own parsers: each input gives its value, or a refusal with a message.

`pytest tests/test_fuzz.py --hypothesis-profile long` tries 40 times as many.
runner/test_durability.py fuzzes the journal.
"""

import json
import shutil
from contextlib import suppress

import numpy as np
import onnx
import onnxruntime as ort
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synergy_cli import SynergyError, explain, read_result
from tests.support import models, trees
from tests.support.command import synergy
from tests.support.graphs import save_graph

MORE_EXAMPLES = settings(max_examples=settings().max_examples * 4)
RESULT_NAMES = ["r.csv", "r.json", "r.jsonl", "r.parquet"]
JSON_VALUES = st.sampled_from([None, True, -1, 0, 7, 10**30, 0.5, "", "x", [], [[]], ["x1"], [0], {}, {"x": 1}])


@pytest.fixture(scope="module")
def directory(tmp_path_factory):
    return tmp_path_factory.mktemp("fuzz")


def read_values(inputs, **keys):
    """Return [row, column] as the model receives them, with NaN in a row that fails."""
    return explain(lambda x: x.sum(axis=1), inputs, "zeros", method="synergy", order=1, **keys).values


@MORE_EXAMPLES
@given(st.text("0123456789.,-+eE_ %'x", min_size=1, max_size=7))
def test_a_field_is_refused_or_read_with_its_digits(directory, field):
    (directory / "field.csv").write_text(f'a,b\n1.25,1\n"{field}",1\n')
    with suppress(SynergyError):
        value = read_values(directory / "field.csv")[1, 0]
        if not np.isnan(value):
            plain = field.translate(str.maketrans("", "", "' %"))
            readings = (plain.replace(",", ""), plain.replace(".", "").replace(",", ".", 1).replace(",", ""))
            assert any(value * (100 if "%" in field else 1) == pytest.approx(float(text)) for text in readings)


@MORE_EXAMPLES
@given(
    st.lists(st.text("ab1 .é#'", min_size=1, max_size=3).filter(str.strip), min_size=2, max_size=2),
    st.sampled_from(",;\t"),
)
def test_any_header_keeps_the_rows_below_it(directory, names, separator):
    lines = [separator.join(fields) for fields in (names, "12", "34", "56")]
    (directory / "header.csv").write_text("\n".join(lines))
    with suppress(SynergyError):
        assert read_values(directory / "header.csv")[-3:].tolist() == [[1, 2], [3, 4], [5, 6]]


@MORE_EXAMPLES
@given(st.text("0149:,- ", max_size=6) | st.from_regex(r"\d?:\d{0,2}(,\d(:\d)?)?", fullmatch=True))
def test_a_row_range_selects_what_python_would(text):
    positions = range(12)
    with suppress(SynergyError):
        actual = explain(lambda x: x[:, 0], np.ones((len(positions), 2)), "zeros", rows=text).heads["row"].to_list()
        bounds = [
            [int(bound) if bound else None for bound in part.split(":")] for part in text.replace(" ", "").split(",")
        ]
        expected = {row for pair in bounds for row in (positions[slice(*pair)] if len(pair) == 2 else pair)}
        assert actual == sorted(expected)


@MORE_EXAMPLES
@given(st.lists(st.from_regex(r"\*|-?[0-4]|(-?[0-4])?:(-?[0-4])?|[:*-]{1,3}", fullmatch=True), min_size=1, max_size=3))
def test_a_slice_selects_what_numpy_would(directory, parts):
    nodes, constants = "flat = Flatten(x); y = MatMul(flat, w)", {"w": np.ones((12, 1), np.float32)}
    model = save_graph(directory, nodes, constants, [models.make_tensor_info("x", [None, 4, 3])])
    row = 2.0 ** np.arange(12).reshape(4, 3)
    with suppress(SynergyError):
        result = explain(model, row[None], "zeros", order=1, groups={"g": f"x[{','.join(parts)}]"})
        bounds = [[int(bound) if bound.strip("*") else None for bound in part.split(":")] for part in parts]
        index = tuple(slice(*pair) if len(pair) == 2 or pair == [None] else pair[0] for pair in bounds)
        assert result[0]["g",] == row[index].sum()


@pytest.fixture(scope="module")
def stored_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("stored")
    model = models.save_model(models.build_polynomial({(1, 0, 1): 2.0, (0, 1, 0): 1.0}), directory / "m.onnx")
    for name in RESULT_NAMES:
        explain(model, [[1, 2, 3], [2, 0, 1]], "zeros", out=directory / name.replace(".", "/r."))
        (directory / "r").rename(directory / name)
    return directory


def assert_read_or_refused(original, damaged):
    with suppress(SynergyError):
        result = read_result(damaged)
        assert len(list(result)) == len(result.heads) and result.to_frame() is not None
    for arguments in (("summary", damaged), ("diff", original, damaged)):
        completed = synergy(*arguments)
        assert completed.code in (0, 1, 3) or (completed.code == 2 and "Error: " in completed.err)


def copy_result(stored_directory, name):
    """Return the original result file, and the files of a copy, of which the result is first."""
    shutil.rmtree(copy := stored_directory / "copy", ignore_errors=True)
    shutil.copytree(stored_directory / name, copy)
    return stored_directory / name / name, [copy / name, *copy.glob("*.run.json")]


@given(st.sampled_from(RESULT_NAMES), st.data())
def test_a_result_with_damaged_bytes_is_read_or_refused(stored_directory, name, data):
    original, paths = copy_result(stored_directory, name)
    content = (path := data.draw(st.sampled_from(paths))).read_bytes()
    start, length = data.draw(st.integers(0, len(content))), data.draw(st.sampled_from([0, 1, 9, len(content)]))
    replacement = data.draw(st.sampled_from([b"", b"\0", b"\xff", b'"', b",", b"\n", b"9", b"-", b"x"]))
    path.write_bytes(content[:start] + replacement + content[start + length :])
    assert_read_or_refused(original, paths[0])


def list_json_fields(container):
    keys = range(len(container)) if isinstance(container, list) else container if isinstance(container, dict) else ()
    return [field for key in keys for field in [(container, key), *list_json_fields(container[key])]]


@given(st.sampled_from(RESULT_NAMES[:3]), st.randoms(use_true_random=False), JSON_VALUES, st.booleans())
def test_a_result_with_a_wrong_json_field_is_read_or_refused(stored_directory, name, rng, value, deletes):
    original, paths = copy_result(stored_directory, name)
    text = paths[-1].read_text()
    documents = list(map(json.loads, text.splitlines() if paths[-1].suffix == ".jsonl" else [text]))
    container, key = rng.choice(list_json_fields(documents))
    container[key] = value
    if deletes:
        del container[key]
    paths[-1].write_text("".join(json.dumps(document) + "\n" for document in documents))
    assert_read_or_refused(original, paths[0])


@MORE_EXAMPLES
@given(st.integers(0, 999), st.randoms(use_true_random=False))
def test_trees_with_a_damaged_attribute_are_refused_or_equal_onnxruntime(directory, seed, rng):
    generator = np.random.default_rng(seed)
    node = trees.make_ensemble_node([trees.make_random_tree(generator, 3, 2, stop=0) for _ in range(2)])
    attribute = rng.choice([item for item in node.attribute if item.ints or item.floats or item.strings])
    values = attribute.ints or attribute.floats or attribute.strings
    replacements = [b"LEAF", b"BRANCH_LT", b"x"] if attribute.strings else [-1, 0, 1, 2, 5, 40]
    index = rng.randrange(len(values))
    values[index : index + 1] = rng.choice([[], [rng.choice(replacements)], [rng.choice(replacements)], values[:1] * 2])
    onnx.save(trees.make_tree_model([node], 3), path := directory / "trees.onnx")
    rows = generator.choice([-1.0, 0.1, 1, 2.5], (4, 3)).astype(np.float32)
    with suppress(SynergyError):
        result = explain(path, rows, "zeros", method="synergy", order=1)
        session = ort.InferenceSession(path)
        points = np.vstack([np.zeros((1, 3), np.float32), *map(np.diag, rows)])
        scores = session.run(None, {"x": points})[0][:, 0]
        is_ok = (result.heads["status"] == "ok").to_numpy()
        np.testing.assert_allclose(result.values[is_ok], (scores[1:] - scores[0]).reshape(4, 3)[is_ok], atol=1e-4)

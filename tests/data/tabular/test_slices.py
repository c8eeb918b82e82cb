"""`feature_axis`, `window` and slices, compared with enumeration over the same elements."""

import numpy as np
import polars as pl
import pytest

from synergy_cli import SynergyError, explain, read_result
from tests.support.command import synergy
from tests.support.graphs import enumerate_synergies, save_graph
from tests.support.models import make_tensor_info

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(3, 5, 2)).astype(np.float32)
WEIGHTS = RNG.normal(size=(10, 1)).astype(np.float32)
STEPS, CHANNELS = np.indices((5, 2))
NODES = "flat = Flatten(x); z = MatMul(flat, w); y = Sin(z)"


@pytest.fixture
def model(tmp_path):
    return save_graph(tmp_path, NODES, {"w": WEIGHTS}, [make_tensor_info("x", [None, 5, 2])])


def enumerate_groups(feature_index):
    """[row, set], for `feature_index` [step, channel], where −1 is fixed."""

    def evaluate(masks):
        is_present = np.append(masks, np.ones((len(masks), 1)), axis=1)[:, feature_index]
        return np.sin((ROWS * is_present).reshape(len(ROWS), -1) @ WEIGHTS)[:, 0]

    return enumerate_synergies(evaluate, np.ones((len(ROWS), feature_index.max() + 1)))


@pytest.mark.parametrize(
    ("keys", "features", "feature_index"),
    [
        ({"feature_axis": 0}, [f"x[{step},*]" for step in range(5)], STEPS),
        ({"feature_axis": -1}, ["x[*,0]", "x[*,1]"], CHANNELS),
        ({"feature_axis": {"x": 0}, "window": 2}, ["x[0:2,*]", "x[2:4,*]", "x[4,*]"], STEPS // 2),
        ({"groups": {"early": "x[:3, *]", "late": "x[-2:]"}}, ["early", "late"], STEPS // 3),
        ({"feature_axis": 1, "fixed": "x[3:5,*]"}, ["x[*,0]", "x[*,1]"], np.where(STEPS < 3, CHANNELS, -1)),
        ({"feature_axis": 0, "groups": {"past": "x[0:4,*]"}}, ["past", "x[4,*]"], STEPS // 4),
    ],
)
@pytest.mark.parametrize("has_header", [False, True])
def test_the_features_cover_the_requested_elements(model, keys, features, feature_index, has_header):
    rows = pl.DataFrame(ROWS.reshape(3, -1), [f"lag_{index}" for index in range(10)]) if has_header else ROWS
    result = explain(model, rows, "zeros", method="synergy", **keys)
    assert list(result.features) == features
    np.testing.assert_allclose(result.values, enumerate_groups(feature_index), atol=1e-5)


def test_an_axis_number_leaves_static_inputs_apart(tmp_path):
    inputs = [make_tensor_info("x", [None, 5, 2]), make_tensor_info("s", [None, 2])]
    model = save_graph(tmp_path, NODES.replace("y = Sin(z)", "y = Mul(z, s)"), {"w": WEIGHTS}, inputs)
    result = explain(model, {"x": ROWS, "s": ROWS[:, 0]}, "zeros", feature_axis=0, window=3, target=0)
    assert list(result.features) == ["x[0:3,*]", "x[3:5,*]", "s[0]", "s[1]"]


def test_flags_do_not_split_a_slice_and_the_record_reproduces_the_run(model, tmp_path):
    np.save(rows := tmp_path / "rows.npy", ROWS)
    flags = {"model": model, "inputs": rows, "baseline": "zeros", "out": tmp_path / "out.json"}
    assert synergy("run", feature_axis=0, window=2, fixed="x[4:,*]", involving="x[0:2,*]", **flags).code == 0
    stored = read_result(tmp_path / "out.json")
    assert list(stored.features) == ["x[0:2,*]", "x[2:4,*]"]
    np.testing.assert_array_equal(explain(**stored.run["spec"]).values, stored.values)


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"feature_axis": 2}, r"is 2, but a row of 'x' has the shape \[5, 2\].*without the batch axis"),
        ({"feature_axis": {"y": 0}}, "`feature_axis`.*'y'"),
        ({"window": 2}, "Set `feature_axis`"),
        ({"feature_axis": 0, "groups": {"x[0,*]": "x[1,*]"}}, "Rename the group"),
        *(({"fixed": f"x[{text}]"}, "not a non-empty slice") for text in ("0:6", "3:3", "0:4:2", "*,0:2,*", ":,2")),
    ],
)
def test_an_invalid_axis_or_slice_is_refused(model, keys, message):
    with pytest.raises(SynergyError, match=message):
        explain(model, ROWS, "zeros", **keys)

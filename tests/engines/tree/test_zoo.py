"""The tree engine on real exports."""

import csv

import numpy as np
import pytest

from synergy_cli.core import subsets
from synergy_cli.model.loader import load_model
from tests.support import trees

ZOO = [
    "catboost-classifier",
    "lightgbm-categorical-bike",
    "lightgbm-multiclass-wine",
    "sklearn-column-transformer-adult",
    "sklearn-gradient-boosting-classifier",
    "sklearn-hist-gradient-boosting",
    "sklearn-random-forest-classifier",
    "sklearn-random-forest-regressor",
    "xgboost-bike",
    "xgboost-breast-cancer-nan",
]


def load_case(directory, row_count, feature_count):
    """Return the graph, `row_count` rows, the baseline, and a feature index with `feature_count` groups."""
    file = load_model(directory / "model.onnx")
    tensors = []
    for name in ("inputs.csv", "baseline.csv"):
        table = np.array(list(csv.reader((directory / name).read_text().splitlines()))[1 : row_count + 1], object)
        blocks = np.split(table, len(file.inputs), axis=1)
        tensors.append(
            {
                item.name: block
                if item.dtype == object
                else np.where(block == "", "nan", block).astype(float).astype(item.dtype)
                for item, block in zip(file.inputs, blocks, strict=True)
            }
        )
    feature_index = np.split(np.arange(table.shape[1]) % feature_count, len(file.inputs))
    return file.proto, *tensors, dict(zip(tensors[0], feature_index, strict=True))


@pytest.mark.parametrize("name", ZOO)
@pytest.mark.parametrize(("order", "scale"), [(1, None), (2, None), (3, None), (2, "output")])
def test_equals_the_exact_engine_within_its_errors(reference, name, order, scale):
    proto, rows, baseline, feature_index = load_case(reference / "zoo" / name, 4, 9)
    actual, expected = trees.assert_equals_exact(
        proto, rows, baseline, feature_index=feature_index, order=order, scale=scale
    )
    for actual_estimate, expected_estimate in zip(actual, expected, strict=True):
        assert np.mean(abs(actual_estimate.values - expected_estimate.values) <= actual_estimate.errors + 1e-12) >= 0.95
        assert actual_estimate.errors.max() < 1e-3 * abs(actual_estimate.values).max()


def test_equals_shapiq(reference):
    directory = reference / "zoo/xgboost-bike"
    names = (directory / "inputs.csv").read_text().partition("\n")[0].split(",")
    tables = {}
    for record in csv.DictReader((reference / "expected/xgboost-bike.csv").read_text().splitlines()):
        members = sorted(names.index(record[f"feature_{i}"]) for i in (1, 2, 3) if record[f"feature_{i}"])
        if members:
            table = tables.setdefault((record["method"], int(record["order"])), [])
            table.append((int(record["row"]), subsets.rank_subsets(np.array(members), 12), float(record["value"])))
    for (method, order), table in tables.items():
        row, set_index, value = map(np.array, zip(*table, strict=True))
        proto, rows, baseline, feature_index = load_case(directory, row.max() + 1, 12)
        (actual,) = trees.compute_estimates(
            proto, rows, baseline, feature_index=feature_index, method=method, order=order
        )
        np.testing.assert_allclose(actual.values[row, 0, set_index], value, atol=2e-3)
    assert len(tables) == 4

"""NAME: train a model of the `decomposition` suite on made-up data, and save it with rows that it wasn't trained on."""

import sys
from pathlib import Path

import numpy as np

SIZES = {"narrow": (20, 500), "wide": (300, 100_000), "network": (50, 2_000)}
TRAINING_ROWS = 10_000

name = sys.argv[1]
(width, row_count), rng = SIZES[name], np.random.default_rng(0)
x = rng.normal(size=(TRAINING_ROWS + row_count, width)).astype(np.float32)
x += 0.3 * rng.normal(size=(len(x), 1)).astype(np.float32)
# The strengths fall off, so that a few interactions are strong and many are weak.
terms = [rng.choice(width, rng.integers(1, 4), replace=False) for _ in range(2 * width)]
y = sum(
    np.tanh(2 * x[:TRAINING_ROWS, term] + rng.normal(0, 0.5, len(term))).prod(axis=1) / (1 + rank) ** 0.5
    for rank, term in enumerate(terms)
) + rng.normal(0, 0.3, TRAINING_ROWS)
directory = Path("decomposition", name)
directory.mkdir(parents=True, exist_ok=True)
np.save(directory / "inputs.npy", x[TRAINING_ROWS:])

if name == "network":
    from skl2onnx import to_onnx
    from sklearn.neural_network import MLPRegressor

    network = MLPRegressor(hidden_layer_sizes=(64, 64), learning_rate_init=3e-3, max_iter=40, random_state=0)
    exported = to_onnx(network.fit(x[:TRAINING_ROWS], y.astype(np.float32)), x[:1])
else:
    from onnxmltools import convert_xgboost
    from onnxmltools.convert.common.data_types import FloatTensorType
    from xgboost import XGBRegressor

    boosted = XGBRegressor(n_estimators=200, max_depth=6, learning_rate=0.1, max_bin=64, n_jobs=1)
    boosted.fit(x[:TRAINING_ROWS], y).save_model(directory / "model.json")
    exported = convert_xgboost(boosted, initial_types=[("input", FloatTensorType([None, width]))])
(directory / "model.onnx").write_bytes(exported.SerializeToString())

"""LIBRARY DEPTH FEATURES: train an ensemble of the `trees` suite on synthetic data, and save it as joblib and ONNX.

DEPTH 0 is unlimited.
"""

import sys
from pathlib import Path

import joblib
import numpy as np
from onnxmltools.convert.common.data_types import FloatTensorType

TREE_COUNT = 100
TRAINING_ROWS = 10_000
INPUT_ROWS = 20_000
BASELINE_COUNTS = (1, 10, 100, 1_000)


def draw_dataset(rng, count, n):
    """Correlated features, and a noisy response with many interactions of two to four of them."""
    x = rng.standard_normal((count, n), np.float32) + 0.5 * rng.standard_normal((count, 1), np.float32)
    terms = [rng.choice(n, rng.integers(1, 5), replace=False) for _ in range(3 * min(n, 200))]
    y = sum(rng.normal() * np.tanh(x[:, term] + rng.normal(size=len(term))).prod(axis=1) for term in terms)
    return x, y + rng.normal(0, 0.3, count)


def train_model(library, depth, x, y):
    """Return the estimator and its ONNX model. Boosters sample 100 columns for each tree, to bound training time."""
    types = [("input", FloatTensorType([None, x.shape[1]]))]
    options = {"n_estimators": TREE_COUNT, "random_state": 0, "n_jobs": 1}
    booster_options = options | {"learning_rate": 0.1, "colsample_bytree": min(1, 100 / x.shape[1]), "max_bin": 64}
    if library == "forest":
        from skl2onnx import to_onnx
        from sklearn.ensemble import RandomForestRegressor

        model = RandomForestRegressor(max_depth=depth or None, max_features="sqrt", **options).fit(x, y)
        return model, to_onnx(model, x[:1])
    if library == "xgboost":
        from onnxmltools import convert_xgboost
        from xgboost import XGBRegressor

        model = XGBRegressor(max_depth=depth, min_child_weight=1 if depth else 5, **booster_options).fit(x, y)
        return model, convert_xgboost(model, initial_types=types)
    from lightgbm import LGBMRegressor
    from onnxmltools import convert_lightgbm

    leaf_count = min(2 ** (depth or 8), 255)
    model = LGBMRegressor(max_depth=depth or -1, num_leaves=leaf_count, verbose=-1, **booster_options).fit(x, y)
    return model, convert_lightgbm(model, initial_types=types)


library, depth, feature_count = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
x, y = draw_dataset(np.random.default_rng(0), INPUT_ROWS + TRAINING_ROWS, feature_count)
directory = Path("trees", str(feature_count))
if not directory.exists():
    directory.mkdir(parents=True)
    np.save(directory / "inputs.npy", x[:INPUT_ROWS])
    for count in BASELINE_COUNTS:
        np.save(directory / f"baseline-{count}.npy", x[-count:] if count > 1 else np.median(x, axis=0)[None])
model, exported = train_model(library, depth, x[INPUT_ROWS:], y[INPUT_ROWS:])
joblib.dump(model, directory / f"{library}-{depth}.joblib")
(directory / f"{library}-{depth}.onnx").write_bytes(exported.SerializeToString())

"""Train and export the models of the suite `terms` into the current directory."""

import ebm2onnx
import numpy as np
import onnx
from interpret.glassbox import ExplainableBoostingRegressor
from skl2onnx import to_onnx
from sklearn.neural_network import MLPRegressor
from sklearn.svm import SVR

rng = np.random.default_rng(0)
rows = rng.normal(size=(1500, 100)).astype(np.float32)
narrow_rows = rows[:, :60]
labels = np.tanh(narrow_rows @ rng.normal(0, 0.2, (60, 8))) @ rng.normal(size=8) + rows[:, 0] * rows[:, 1]

for name, estimator in {
    "svr": SVR(C=3),
    "tanh": MLPRegressor(activation="tanh", random_state=0),
    "relu": MLPRegressor(random_state=0),
}.items():
    onnx.save(to_onnx(estimator.fit(narrow_rows, labels), narrow_rows[:1]), f"terms-{name}.onnx")

names, pairs = [f"x{column}" for column in range(100)], [(2 * pair, 2 * pair + 1) for pair in range(10)]
pairs += [(0, other) for other in range(20, 30)]
ebm = ExplainableBoostingRegressor(names, interactions=pairs, outer_bags=1, max_rounds=50, max_bins=64, n_jobs=1)
ebm.fit(rows, labels).classes_ = [0, 1]  # ebm2onnx reads this of a regressor too
onnx.save(ebm2onnx.to_onnx(ebm, dict.fromkeys(names, "double")), "terms-ebm.onnx")

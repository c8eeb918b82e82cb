"""DIRECTORY: trains and exports three small models there, and prints what captum makes of one."""

import json
import sys
from itertools import product
from pathlib import Path

import numpy as np
import torch
from captum import attr
from onnxmltools import convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from sklearn.datasets import load_wine
from sklearn.preprocessing import scale
from xgboost import XGBClassifier, XGBRegressor

N = 7
directory = Path(sys.argv[1])
torch.set_num_threads(1)
torch.manual_seed(0)
data, labels = load_wine(return_X_y=True)
data = scale(data[:, :N]).astype(np.float32)
arrays = {"rows": data[[3, 70, 160]], "baseline": data[[100]], "background": data[1::9]}
grid = np.array(list(product([0, 1], repeat=N)), np.float32)
for name, array in (arrays | {"grid": grid}).items():
    np.save(directory / f"{name}.npy", array)

# On a full grid the features are independent, so the trees' own counts are a background too.
fitted = {
    "trees": XGBClassifier(n_estimators=30, max_depth=4, n_jobs=1).fit(data, labels == 1),
    "grid-trees": XGBRegressor(n_estimators=30, max_depth=4, n_jobs=1).fit(grid, np.sin(grid @ np.arange(N))),
}
for name, model in fitted.items():
    model.save_model(directory / f"{name}.json")
    exported = convert_xgboost(model, initial_types=[("input", FloatTensorType([None, N]))])
    (directory / f"{name}.onnx").write_bytes(exported.SerializeToString())

layers = [torch.nn.Linear(N, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3)]
logits, network = torch.nn.Sequential(*layers), torch.nn.Sequential(*layers, torch.nn.Softmax(dim=1))
optimizer = torch.optim.Adam(logits.parameters(), 0.02)
for _ in range(60):
    optimizer.zero_grad()
    torch.nn.functional.cross_entropy(logits(torch.from_numpy(data)), torch.from_numpy(labels)).backward()
    optimizer.step()
rows, baseline, background = map(torch.from_numpy, arrays.values())
torch.onnx.export(network.eval(), (rows,), directory / "network.onnx", dynamic_shapes=[{0: "batch"}], verbose=False)

groups = torch.tensor([[0, 0, 1, 2, 3, 4, 5]])
attributions = {
    "IntegratedGradients": attr.IntegratedGradients(logits).attribute(rows, baseline, target=1),
    "IntegratedGradients, no baseline, softmax": attr.IntegratedGradients(network).attribute(rows, target=1),
    "GradientShap": attr.GradientShap(logits).attribute(rows, background, n_samples=50_000, target=1),
    "ShapleyValues": attr.ShapleyValues(logits).attribute(rows, baseline, 1, None, groups, 36),
    "FeatureAblation": attr.FeatureAblation(logits).attribute(rows[:1], baseline, target=1),
}
print(json.dumps({name: values.tolist() for name, values in attributions.items()}))

"""Prints the median seconds for one row, ours and shapiq's in turns, and those for 10,000 rows of a fitted booster."""

import json
import time
from itertools import product
from pathlib import Path

import numpy as np
import pandas as pd
from shapiq.tree.interventional.computer import InterventionalTreeSHAPIQ
from xgboost import XGBRegressor

from synergy_cli import Explainer
from synergy_cli.conversion.model_file import convert_file
from synergy_cli.spec.loader import load_spec

rng = np.random.default_rng(0)
rows = (rng.normal(size=(10_000, 16)) + 0.5 * rng.normal(size=(10_000, 1))).astype(np.float32)
terms = [rng.choice(16, rng.integers(1, 5), replace=False) for _ in range(48)]
label = sum(rng.normal() * np.tanh(rows[:, term] + rng.normal(size=len(term))).prod(axis=1) for term in terms)
baseline, model_path, converted_path = np.median(rows, axis=0)[None], Path("notebook.json"), Path("notebook.onnx")
model = XGBRegressor(n_estimators=200, max_depth=6, learning_rate=0.1, n_jobs=1).fit(rows, label)
model.save_model(model_path)
frame = pd.DataFrame(rows, columns=[f"x{index}" for index in range(rows.shape[1])])


def measure_medians(functions, count):
    """Each function takes the index of its repeat. They take turns in blocks, so that each runs with warm caches."""
    seconds = {name: [] for name in functions}
    for block, (name, function) in product(np.split(np.arange(count), 6), functions.items()):
        for index in block:
            start = time.perf_counter()
            function(index)
            seconds[name].append(time.perf_counter() - start)
    return {name: float(np.median(values[1:])) for name, values in seconds.items()}


keys = {"method": "shapley-interaction", "order": 2}
start = time.perf_counter()
fitted = Explainer(model, baseline, inputs=rows, **keys)
conversion_seconds = time.perf_counter() - start
convert_file(load_spec(None, {"model": model_path, "inputs": rows[:100], "baseline": "median"}), converted_path)
from_file, by_name = (Explainer(converted_path, baseline, inputs=table, **keys) for table in (rows, frame))
peer = InterventionalTreeSHAPIQ(model, baseline, max_order=2, index="SII")
frame_rows = [frame[index : index + 1] for index in range(300)]
assert np.isclose(peer.explain(rows[0])[0, 1], fitted.explain(rows[:1])[0]["input[0]", "input[1]"], atol=1e-5)

one_row = {
    "array": lambda index: fitted.explain(rows[index : index + 1]).values,
    "frame": lambda index: by_name.explain(frame_rows[index]).values,
    "shapiq": lambda index: peer.explain(rows[index]).values,
}
all_rows = {"fitted": lambda _: fitted.explain(rows).values, "file": lambda _: from_file.explain(rows).values}
print(json.dumps(measure_medians(one_row, 300) | measure_medians(all_rows, 6) | {"conversion": conversion_seconds}))

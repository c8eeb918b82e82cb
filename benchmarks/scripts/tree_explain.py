"""MODEL BASELINES ROWS ORDER: the CPU time of explain() with one job, after imports, and the first row's values.

A long job is timed on its first 500 to 4,000 rows, and scaled.
"""

import json
import sys
from pathlib import Path
from time import process_time

import numpy as np

from benchmarks.harness import ROOT
from benchmarks.scripts.tree_timing import extrapolate_seconds
from synergy_cli import explain

MAX_SECONDS = 20
MAX_DENSE_FEATURES = 16
TOP = 20

model_path = Path(sys.argv[1])
baseline_count, row_count, order = map(int, sys.argv[2:])
rows = np.load(model_path.with_name("inputs.npy"), mmap_mode="r")[:row_count].copy()
baselines = np.load(model_path.with_name(f"baseline-{baseline_count}.npy"))
keys = {"method": "shapley-interaction" if order > 1 else "shapley", "order": order, "jobs": 1}
keys |= {"top": TOP} if int(model_path.parent.name) > MAX_DENSE_FEATURES else {}
explain(ROOT / "sample_models/bike/model.onnx", ROOT / "sample_models/bike/inputs.csv", "median", top=1).to_frame()
timings, result = [], None
for count in [count for count in (1, 500, 1000, 4000) if count < row_count] + [row_count]:
    if len(timings) > 1 and extrapolate_seconds(timings, count) > MAX_SECONDS:
        break
    result, start = None, process_time()
    result = explain(model_path, rows[:count], baselines, **keys)
    timings.append((count, process_time() - start))
    if len(timings) == 1:
        table = result.to_frame().filter(row=0).select("value", r"^feature_\d+$")
        first = [[[result.features.index(name) for name in names if name], value] for value, *names in table.rows()]
seconds = extrapolate_seconds(timings, row_count)
print(json.dumps({"seconds": seconds, "sample": f"{timings[-1][0]:,} rows", "first": first}))

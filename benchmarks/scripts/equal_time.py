"""TOOL MODEL ROWS TRUTH METHOD SECONDS: the times and errors of ever more model calls, warm, on one core."""

import json
import os
import sys
import time
import warnings

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", LOKY_MAX_CPU_COUNT="1")

import numpy as np

tool, model, path, truth, method, seconds = sys.argv[1:]
row, true = np.load(path)[0], np.load(truth)


def build_product_runs():
    from synergy_cli import explain

    def run(step):
        # `budget` alone buys the full fit, which is no way to save time on a small network.
        keys = {
            "method": method,
            "engine": "sampled",
            "budget": 2**22,
            "tolerance": 0.1 / step**0.5,
            "jobs": 1,
        }
        [result] = explain(model, row[None], "zeros", **keys)
        return result.values, result.model_calls

    return {"ours": (run, 1)}


def build_shapiq_runs():
    import onnxruntime as ort

    from benchmarks.scripts.shapiq_estimators import list_estimators, run_estimator

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options)

    def evaluate_coalitions(masks):
        return session.run(None, {"x": masks * row})[0][:, -1].astype(float)

    def build_run(name, arguments):
        return lambda budget: (run_estimator(name, arguments, evaluate_coalitions, len(row), 2, budget, 0), budget)

    return {
        name: (build_run(name, arguments), 1000)
        for name, arguments in list_estimators(method, 2, len(row), 2000).items()
    }


warnings.simplefilter("ignore")
runs = []
for name, (run, step) in {"ours": build_product_runs, "shapiq": build_shapiq_runs}[tool]().items():
    run(step)
    while not runs or runs[-1]["name"] != name or runs[-1]["seconds"] < float(seconds) / 1.5:
        start = time.perf_counter()
        values, budget = run(step)
        pairs = (values - true)[len(row) :]
        runs.append({"name": name, "budget": budget, "seconds": time.perf_counter() - start, "mse": np.mean(pairs**2)})
        step *= 2
print(json.dumps({"runs": runs}))

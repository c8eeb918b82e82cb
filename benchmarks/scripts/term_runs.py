"""TOOL MODEL ROWS REFERENCE ARGUMENT: the time for a row and the error of its pairs, warm, on one core.

TOOL is an engine, with the keys of explain() as JSON, or shapiq, with its seconds.
"""

import json
import os
import sys
import time
import warnings

os.environ.update(OMP_NUM_THREADS="1", OPENBLAS_NUM_THREADS="1", LOKY_MAX_CPU_COUNT="1")

import numpy as np

tool, model, rows_path, reference_path, argument = sys.argv[1:]
rows, reference = np.load(rows_path), np.load(reference_path)
feature_count = rows.shape[1]
largest = abs(reference[feature_count:]).max()


def measure_engine():
    from synergy_cli import Explainer
    from synergy_cli.core import subsets

    explainer = Explainer(model, "zeros", engine=tool, jobs=1, **json.loads(argument))
    [first] = explainer.explain(rows[:1])
    start = time.perf_counter()
    explainer.explain(rows)
    seconds = (time.perf_counter() - start) / len(rows)
    indices = np.array([[first.features.index(name) for name in names] for names in first.sets if len(names) == 2])
    values, errors = (array[[len(names) == 2 for names in first.sets]] for array in (first.values, first.errors))
    gaps = abs(values - reference[subsets.rank_subsets(indices, feature_count)])
    figures = {"error": gaps.max() / largest, "stated": errors.max() / largest}
    return {"seconds": seconds, "name": first.engine} | figures


def measure_shapiq():
    """The estimator with the least error within the time. If none is that quick, the quickest."""
    import onnxruntime as ort

    from benchmarks.scripts.shapiq_estimators import list_estimators, run_estimator

    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options)
    names = [item.name for item in session.get_inputs()]
    outputs = [session.get_outputs()[0].name]

    def evaluate_coalitions(masks):
        points = masks * rows[0]
        return session.run(outputs, dict(zip(names, points.T.astype(float) if names[1:] else [points], strict=True)))[
            0
        ].ravel()

    runs, seconds = [], float(argument)
    for name, arguments in list_estimators("shapley-taylor", 2, feature_count, 0).items():
        if name != "ProxySHAP" and feature_count > 100:
            continue  # their conversions to pairs take too long
        for budget in (256, *(256 << step for step in range(12))):  # the first run only warms up
            start = time.perf_counter()
            values = run_estimator(name, arguments, evaluate_coalitions, feature_count, 2, budget, 0)
            error = abs(values - reference)[feature_count:].max() / largest
            runs.append({"name": name, "seconds": time.perf_counter() - start, "error": error})
            if runs[-1]["seconds"] > seconds and sum(run["name"] == name for run in runs) > 1:
                break
    timely_runs = [run for run in runs if run["seconds"] <= seconds]
    return min(timely_runs, key=lambda run: run["error"]) if timely_runs else min(runs, key=lambda run: run["seconds"])


warnings.simplefilter("ignore")
print(json.dumps(measure_shapiq() if tool == "shapiq" else measure_engine()))

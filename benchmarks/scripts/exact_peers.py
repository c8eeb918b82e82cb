"""TOOL MODEL ROWS COUNT: order-2 values of the first rows from zeros, warm, with a process a core."""

import itertools
import json
import multiprocessing
import os
import sys
import time

import numpy as np
import onnxruntime as ort


def build_bare_calls(predict, n):
    """Only the model calls, in the batch size that suits them best."""

    def time_batch_size(size):
        points = np.random.default_rng(0).normal(size=(size, n)).astype(np.float32)
        predict(points)
        start = time.perf_counter()
        for _ in range(2**16 // size):
            predict(points)
        return time.perf_counter() - start, points

    points = min((time_batch_size(size) for size in (256, 512, 1024, 2048, 4096)), key=lambda pair: pair[0])[1]
    turns = itertools.count()
    rows_per_call, calls_per_row = max(len(points) >> n, 1), max(2**n // len(points), 1)
    return lambda row: [predict(points) for _ in range(calls_per_row * (next(turns) % rows_per_call == 0))]


def build_shapiq_explainer(predict, n):
    import shapiq

    def explain(row):
        return shapiq.ExactComputer(lambda masks: predict(masks * row), n_players=n)("STII", order=2)

    return explain


def build_shap_explainer(predict, n):
    import shap

    explainer = shap.explainers.Exact(predict, shap.maskers.Independent(np.zeros((1, n), np.float32)))
    explainer(np.ones((1, n), np.float32), interactions=2, silent=True)
    return lambda row: explainer(row[None], interactions=2, silent=True)


def time_rows(tool, model, rows, barrier, times):
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options)

    def predict(points):
        return session.run(None, {"x": points.astype(np.float32, copy=False)})[0][:, -1]

    explain = {"bare": build_bare_calls, "shapiq": build_shapiq_explainer, "shap": build_shap_explainer}[tool](
        predict, rows.shape[1]
    )
    barrier.wait()
    start = time.perf_counter()
    for row in rows:
        explain(row)
    times.put(time.perf_counter() - start)


if __name__ == "__main__":
    tool, model, path, count = sys.argv[1:]
    rows, cores = np.load(path), os.process_cpu_count()
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    context = multiprocessing.get_context("spawn")
    barrier, times = context.Barrier(cores), context.Queue()
    parts = np.array_split(rows[: int(count)], cores)
    for process in (
        processes := [context.Process(target=time_rows, args=(tool, model, part, barrier, times)) for part in parts]
    ):
        process.start()
    for process in processes:
        process.join()
    print(json.dumps({"seconds": max(times.get(timeout=1) for _ in parts) * len(rows) / int(count)}))

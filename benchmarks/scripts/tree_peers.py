"""PEER MODEL BASELINES ROWS ORDER TIMEOUT: the CPU time of a peer's Shapley interaction values, after imports.

It prints the time, and the first row's strongest values. A long job is timed on a sample and scaled: shap and
shapiq are linear in rows, and WOODELF is linear in trees.
"""

import json
import os
import resource
import sys
import warnings
from pathlib import Path
from time import process_time

os.environ["OMP_NUM_THREADS"] = os.environ["OPENBLAS_NUM_THREADS"] = "1"

import joblib
import lightgbm  # noqa: F401
import numpy as np
import xgboost  # noqa: F401

from benchmarks.scripts.tree_timing import extrapolate_seconds

SAMPLE_SECONDS = 1.5
MAX_BYTES = 6 * 2**30


def time_rows(explain, rows):
    """Return the seconds for all `rows`, from batches that double in size, and the number of rows timed."""
    start, count = process_time(), 0
    while count < len(rows) and process_time() - start < SAMPLE_SECONDS:
        batch_start, batch = process_time(), rows[count : 2 * count + 4]
        explain(batch)
        count += len(batch)
    end = process_time()
    return end - start + (end - batch_start) / len(batch) * (len(rows) - count), count


def run_shap(rows, baselines, order, **options):
    import shap

    start = process_time()
    masker = shap.maskers.Independent(baselines, max_samples=len(baselines))
    explainer = shap.TreeExplainer(joblib.load(model_path), masker, feature_perturbation="interventional", **options)
    setup_seconds = process_time() - start
    seconds, count = time_rows(lambda batch: explainer.shap_values(batch, check_additivity=False), rows)
    first = explainer.shap_values(rows[:1], check_additivity=False)[0]
    return setup_seconds + seconds, f"{count:,} rows", {(index,): value for index, value in enumerate(first)}


def run_shapiq(rows, baselines, order):
    from shapiq.tree.interventional.computer import InterventionalTreeSHAPIQ

    start, index = process_time(), "SII" if order > 1 else "SV"
    explainer = InterventionalTreeSHAPIQ(joblib.load(model_path), baselines, max_order=order, index=index)
    setup_seconds = process_time() - start
    seconds, count = time_rows(lambda batch: [explainer.explain(row).n_players for row in batch], rows)
    return setup_seconds + seconds, f"{count:,} rows", explainer.explain(rows[0]).dict_values


def run_woodelf(rows, baselines, order):
    """Its values are reported only if all trees were timed."""
    import pandas as pd
    from woodelf.core.cube_metric import GeneralShapleyInteractionValues, ShapleyValues
    from woodelf.core.trees.decision_trees_ensemble import DecisionTreesEnsemble
    from woodelf.core.trees.parse_models import load_decision_tree_ensemble_model
    from woodelf.woodelf_sparse import hybrid_woodelf

    names = [f"f{index}" for index in range(rows.shape[1])]
    frames = [pd.DataFrame(table, columns=names) for table in (rows, baselines)]
    metric = ShapleyValues() if order == 1 else GeneralShapleyInteractionValues(1, order)
    start = process_time()
    trees = load_decision_tree_ensemble_model(joblib.load(model_path), names).trees
    setup_seconds = process_time() - start
    timings = []
    for stride in (100, 33, 10, 3, 1):
        start, sample = process_time(), DecisionTreesEnsemble(trees[stride // 2 :: stride])
        values = hybrid_woodelf(sample, *frames, metric, model_was_loaded=True, verbose=False)
        timings.append((len(sample.trees), process_time() - start))
        if len(timings) > 1 and timings[-1][1] > SAMPLE_SECONDS:
            break
    first = {tuple(sorted(int(name[1:]) for name in np.atleast_1d(key))): column[0] for key, column in values.items()}
    return (
        setup_seconds + extrapolate_seconds(timings, len(trees)),
        f"{len(sample.trees)} trees",
        first if stride == 1 else {},
    )


PEERS = {
    "shap": run_shap,
    "shap experimental": lambda *arguments: run_shap(*arguments, enable_experimental=True),
    "shapiq": run_shapiq,
    "WOODELF": run_woodelf,
}
warnings.simplefilter("ignore")
resource.setrlimit(resource.RLIMIT_DATA, (MAX_BYTES, MAX_BYTES))
peer, model_path = sys.argv[1], Path(sys.argv[2])
baseline_count, row_count, order, timeout = map(int, sys.argv[3:])
resource.setrlimit(resource.RLIMIT_CPU, (timeout, timeout))
rows = np.load(model_path.with_name("inputs.npy"), mmap_mode="r")[:row_count].copy()
seconds, sample, values = PEERS[peer](rows, np.load(model_path.with_name(f"baseline-{baseline_count}.npy")), order)
strongest = sorted((item for item in values.items() if item[0]), key=lambda item: -abs(item[1]))[:10]
first = [[list(map(int, members)), float(value)] for members, value in strongest]
print(json.dumps({"seconds": seconds, "sample": sample, "first": first}))

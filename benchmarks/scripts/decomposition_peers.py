"""PEER DIRECTORY COUNT: each pair's share of an XGBoost model's variance, against all rows as the background.

Brute force does the first COUNT pairs. WOODELF does the first COUNT rows, or a COUNT × COUNT grid for each pair.
"""

import json
import sys
import time
from itertools import combinations
from pathlib import Path

import numpy as np
import pandas as pd
from xgboost import XGBRegressor

peer, directory, count = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3])
rows, model = np.load(directory / "inputs.npy"), XGBRegressor()
model.load_model(directory / "model.json")


def compute_dependence(features):
    points = np.tile(rows, (len(rows), 1, 1))
    points[..., features] = rows[:, None, features]
    return model.get_booster().inplace_predict(points.reshape(-1, rows.shape[1])).reshape(len(rows), -1).mean(axis=1)


if peer == "brute force":
    pairs = list(combinations(range(rows.shape[1]), 2))[:count]
    start = time.perf_counter()
    singles = {feature: compute_dependence([feature]) for feature in set(np.ravel(pairs))}
    components = {(a, b): compute_dependence([a, b]) - singles[a] - singles[b] for a, b in pairs}
    output = {"dependence_count": len(singles) + len(pairs)}
else:
    from woodelf import pdp

    frame = pd.DataFrame(rows, columns=[f"f{feature}" for feature in range(rows.shape[1])])
    start, components, output = time.perf_counter(), {}, {}
    if peer == "WOODELF grid":
        pdp.woodelf_pdp_joint(model, frame, k=count, verbose=False)
    else:
        trees = pdp.load_decision_tree_ensemble_model(model, list(frame.columns))
        if peer == "WOODELF":
            values = pdp.woodelf_fast_pdp_iv(trees, frame[:count], frame, verbose=False)
        else:
            metric = pdp.PDIVOrder1Or2()
            values = pdp.woodelf_for_high_depth(
                trees, frame[:count], frame, metric, model_was_loaded=True, verbose=False
            )
        components = {tuple(sorted(int(name[1:]) for name in key)): values[key] for key in values if len(key) == 2}
variance = model.predict(rows[:count] if peer != "brute force" else rows).var()
shares = sorted(((float(values.var() / variance), list(pair)) for pair, values in components.items()), reverse=True)
print(json.dumps(output | {"work_seconds": time.perf_counter() - start, "strongest": shares[:5]}))

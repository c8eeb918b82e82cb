"""k-SII of order 2 on a pretrained model, which is called through plain onnxruntime.

table GAME                  saves the value of every coalition, and prints the true pairs
search GAME ERROR           prints the estimator and the least budget with which shapiq has that mean square
run GAME ESTIMATOR BUDGET   runs shapiq on the model itself
bare GAME BUDGET            only makes the calls
"""

import json
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from itertools import combinations
from math import factorial
from pathlib import Path

import numpy as np
import onnxruntime as ort

SEEDS = 3

command, name, *arguments = sys.argv[1:]
saved, table_path = dict(np.load(f"{name}.npz")), Path(f"{name}-table.npy")
n = int(saved["feature_index"].max()) + 1


def build_game():
    """A batch for each core is quicker than onnxruntime's own threads."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(str(saved["model"]), options)
    first, *masks = (item.name for item in session.get_inputs())
    row, baseline, feature_index, batch = (saved[key] for key in ("row", "baseline", "feature_index", "batch"))

    def run_batch(coalitions):
        points = np.where(coalitions[:, feature_index], row, baseline)
        return session.run(None, {first: points} | {mask: np.ones_like(points) for mask in masks})[0]

    def evaluate_coalitions(coalitions):
        with ThreadPoolExecutor(int(saved["cores"])) as pool:
            parts = pool.map(run_batch, np.split(coalitions, range(batch, len(coalitions), batch)))
            return np.concatenate([part[:, saved["target"]] for part in parts]).astype(float)

    return evaluate_coalitions


def compute_true_pairs():
    """By the definition of the Shapley interaction index, which k-SII is at size k."""
    every = np.arange(2**n)
    if not table_path.exists():
        np.save(table_path, build_game()((every[:, None] >> np.arange(n) & 1).astype(bool)))
    table = np.load(table_path)
    weights = np.array([factorial(s) * factorial(n - 2 - s) / factorial(n - 1) for s in range(n - 1)])
    pairs = []
    for a, b in combinations(1 << np.arange(n), 2):
        rest = every[every & (a | b) == 0]
        gains = table[rest | a | b] - table[rest | a] - table[rest | b] + table[rest]
        pairs.append(weights[np.bitwise_count(rest)] @ gains)
    return np.array(pairs)


def estimate(estimator, budget, game, seed=0):
    from benchmarks.scripts.shapiq_estimators import list_estimators, run_estimator

    settings = list_estimators("k-sii", 2, n, 2 * n * n)[estimator]
    return run_estimator(estimator, settings, game, n, 2, budget, seed)[n:]


def search_budget(target_error):
    from benchmarks.scripts.shapiq_estimators import list_estimators

    truth, table = compute_true_pairs(), np.load(table_path)

    def compute_error(estimator, budget):
        runs = [estimate(estimator, budget, lambda z: table[z @ (1 << np.arange(n))], s) for s in range(SEEDS)]
        return np.mean((np.array(runs) - truth) ** 2)

    def find_min_budget(estimators, budgets):
        for budget in budgets:
            errors = {estimator: compute_error(estimator, budget) for estimator in estimators}
            if reached := sorted((name for name in estimators if errors[name] <= target_error), key=errors.get):
                return reached, budget
        raise RuntimeError("no estimator reaches that error")

    # All estimators stay in until one gets there, as the best on few calls isn't the best on many.
    estimators, upper_budget = find_min_budget(
        list_estimators("k-sii", 2, n, 2 * n * n), [2**bits for bits in range(8, n + 1)]
    )
    estimators, budget = find_min_budget(estimators, [upper_budget * part // 16 for part in range(9, 17)])
    return {"estimator": estimators[0], "budget": budget}


warnings.simplefilter("ignore")
if command == "table":
    print(json.dumps({"pairs": compute_true_pairs().tolist()}))
elif command == "search":
    print(json.dumps(search_budget(float(arguments[0]))))
elif command == "run":
    estimate(arguments[0], int(arguments[1]), build_game())
else:
    build_game()(np.random.default_rng(0).random((int(arguments[0]), n)) < 0.5)

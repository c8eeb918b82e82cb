"""CASE: over 200 seeds, the `coverage` of a decomposition's errors, or unpaired diffs of random `halves`."""

import json
import sys
import tempfile
from collections import Counter
from pathlib import Path

import numpy as np
import polars as pl

from synergy_cli import decompose, explain
from synergy_cli.comparison.diff import ChangeThreshold
from synergy_cli.comparison.result_set import open_result_set
from synergy_cli.comparison.unpaired import compare_populations
from synergy_cli.decomposition.diff import compare_decompositions
from tests.support.sobol import estimate_known_values

SEEDS = range(200)
BIKE = Path(__file__).parents[2] / "sample_models/bike"
COVERAGE_CASES = [("ishigami", 100, None), ("ishigami", 500, 128), ("products", 100, None), ("products", 500, 128)]


def describe_coverage(name, row_count, budget):
    values, errors, expected = np.array(
        [estimate_known_values(name, seed, row_count, budget=budget) for seed in SEEDS]
    ).T
    coverage = (abs(values - expected) <= errors).mean(axis=1)
    baselines = "drawn" if budget else "all"
    return f"{name}, {row_count} rows, {baselines} baselines: {coverage.mean():.1%}, at least {coverage.min():.1%}"


def compare_halves(rows, seed, directory, is_shifted=False):
    """Return both verdicts, at a limit of 0. The shift keeps only working days in one half."""
    first, second = rows.sample(fraction=1, shuffle=True, seed=seed).iter_slices(len(rows) // 2)
    halves, threshold = (first, second.filter(workingday=1) if is_shifted else second), ChangeThreshold.parse("0")
    paths = [f"{directory}/{name}.parquet" for name in ("old", "new")]
    for half, path in zip(halves, paths, strict=True):
        explain(BIKE / "model.onnx", half, rows.head(1), out=path)
    with open_result_set(paths[:1]) as old, open_result_set(paths[1:]) as new:
        verdict = compare_populations(old, new, threshold).verdict
    return verdict, compare_decompositions(
        *(decompose(BIKE / "model.onnx", half, order=2) for half in halves), threshold
    ).verdict


if sys.argv[1] == "coverage":
    note = "; ".join(describe_coverage(*case) for case in COVERAGE_CASES)
else:
    rows = pl.read_csv(BIKE / "inputs.csv")
    with tempfile.TemporaryDirectory() as directory:
        counts = Counter(verdict for seed in SEEDS for verdict in compare_halves(rows, seed, directory))
        shifted = Counter(verdict for seed in range(10) for verdict in compare_halves(rows, seed, directory, True))
    note = f"{counts['failed']} of {counts.total()} diffs fail"
    note += f"; with a planted shift, {shifted['failed']} of {shifted.total()}"
print(json.dumps({"note": note}))

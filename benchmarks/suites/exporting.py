"""The manual's exports, explained with default settings, predict what their libraries do."""

import numpy as np
import polars as pl

from benchmarks.harness import WORK_DIRECTORY, ReportLine, run_script, run_synergy

BOOSTER_SUFFIXES = {"xgboost": ".ubj", "lightgbm": ".txt", "catboost": ".cbm"}


def run():
    for library, expected in run_script("torch", "exporting").output.items():
        if suffix := BOOSTER_SUFFIXES.get(library):
            run_synergy("convert", library + suffix, "--inputs", "rows.csv", "--out", f"{library}.onnx")
        product = run_synergy(
            "run",
            "-m",
            f"{library}.onnx",
            "-i",
            "rows.csv",
            "-b",
            "median",
            "--rows",
            "15:25",
            "-o",
            "out.csv",
        )
        log_odds = pl.read_csv(WORK_DIRECTORY / "out.csv").filter(size=0)["prediction"].to_numpy()
        gap = abs(1 / (1 + np.exp(-log_odds)) - expected).max()
        assert gap < 1e-4, library
        yield ReportLine(f"{library}, 10 rows of 30 features", product, note=f"probabilities within {gap:.0e}")

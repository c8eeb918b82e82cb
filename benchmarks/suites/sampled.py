"""The sampled engine in time and memory. `python -m benchmarks.accuracy` compares it at equal calls."""

import numpy as np
import polars as pl

from benchmarks import inputs
from benchmarks.harness import WORK_DIRECTORY, Measurement, ReportLine, run_script, run_synergy
from synergy_cli.core.formatting import format_count

SECONDS = 1.0


def compare_at_equal_time(widths, activation, method):
    """shapiq's least error within the time, against ours within the time that shapiq then took."""
    model, rows = inputs.save_network(widths, activation), inputs.save_rows(1, widths[0])
    truth = WORK_DIRECTORY / f"truth-{activation}-{widths[0]}-{method}.npy"
    if not truth.exists():
        job = ("-m", model, "-i", rows, "-b", "zeros", "--method", method, "--engine", "exact")
        run_synergy("run", *job, "-o", "out.parquet")
        np.save(truth, pl.read_parquet(WORK_DIRECTORY / "out.parquet")["value"][1:].to_numpy())
    product, peers = (
        run_script(python, "equal_time", tool, model, rows, truth, method, SECONDS)
        for python, tool in (("ours", "ours"), ("shap", "shapiq"))
    )
    peer = min(peers.output["runs"], key=lambda run: run["mse"])
    allowed = [run for run in product.output["runs"] if run["seconds"] <= peer["seconds"]]
    best = min(allowed or product.output["runs"][:1], key=lambda run: run["mse"])
    return ReportLine(
        f"{activation} {'-'.join(map(str, widths[:-1]))}, {method} pairs, in equal time on one core",
        Measurement(best["seconds"], product.peak_mb),
        f"shapiq {peer['name']}",
        Measurement(peer["seconds"], peers.peak_mb),
        note=f"our MSE is {peer['mse'] / best['mse']:.0f}x lower; {best['budget']:,} calls to {peer['budget']:,}",
    )


def measure_defaults(widths, activation, count, *flags):
    model, rows = inputs.save_network(widths, activation), inputs.save_rows(count, widths[0])
    run = run_synergy("run", "-m", model, "-i", rows, "-b", "zeros", "-o", "out.parquet", *flags)
    largest = pl.read_parquet(WORK_DIRECTORY / "out.parquet").filter(pl.col("size") == pl.col("size").max())
    shares = largest.select(pl.col("error") / pl.col("value").abs().max().over("row"))["error"]
    note = f"errors ÷ the largest value of their size: median {shares.median():.1%}, most {shares.max():.1%}"
    work = f"{activation} {'-'.join(map(str, widths[:-1]))}, {format_count(count, 'row')} {' '.join(flags)}"
    return ReportLine(work.strip(), run, note=note)


def run():
    yield compare_at_equal_time([24, 64, 64, 1], "Relu", "shapley-taylor")
    yield compare_at_equal_time([24, 64, 64, 1], "Tanh", "k-sii")
    yield measure_defaults([30, 128, 128, 1], "Relu", 8)
    yield measure_defaults([200, 128, 128, 1], "Relu", 1)
    yield measure_defaults([50, 128, 128, 1], "Relu", 1, "--order", "3")

"""The exact engine: Shapley-Taylor at order 2, with peers that call the same onnxruntime model."""

import json
from functools import partial

from benchmarks import inputs
from benchmarks.harness import PYTHONS, ROOT, ReportLine, measure_command, measure_interleaved, run_script, run_synergy

SHAP = "shap, warm"


def build_runs(widths, count, activation="Relu"):
    """Our command, explain(), and a function that makes a peer's run on so many of the rows."""
    model, rows = inputs.save_network(widths, activation), inputs.save_rows(count, widths[0])
    keys = {"model": model, "inputs": str(rows), "baseline": "zeros", "engine": "exact"}
    return (
        partial(run_synergy, "run", *(f"--{key}={value}" for key, value in keys.items()), "-o", "out.csv"),
        partial(run_script, "ours", "explain", json.dumps(keys)),
        lambda tool, row_count=count: partial(run_script, "shap", "exact_peers", tool, model, rows, row_count),
    )


def run():
    command, explain, peer = build_runs([14, 128, 128, 1], 400)
    product, called, bare, shap, shapiq = measure_interleaved(
        command, explain, peer("bare"), peer("shap"), peer("shapiq", 4)
    )
    work = "ReLU 14-128-128, 400 rows"
    yield ReportLine(work, product, "shapiq, warm", shapiq, bare.seconds, "peer: 4 rows, scaled")
    yield ReportLine(work, product, SHAP, shap, bare.seconds)
    yield ReportLine("the same by `explain()`", called, SHAP, shap, bare.seconds)

    command, _, peer = build_runs([20, 128, 128, 1], 20)
    product, bare = measure_interleaved(command, peer("bare"))
    yield ReportLine("ReLU 20-128-128, 20 rows", product, bare_seconds=bare.seconds)
    yield ReportLine("ReLU 24-128-128, 1 row", build_runs([24, 128, 128, 1], 1)[0]())

    for activation, widths, count in (
        ("Softplus", [12, 64, 64, 64, 1], 1000),
        ("Tanh", [8, 256, 1], 20_000),
        ("Sigmoid", [16, 512, 256, 1], 20),
    ):
        command, _, peer = build_runs(widths, count, activation)
        product, bare, shap = measure_interleaved(command, peer("bare", count // 5), peer("shap", count // 5), rounds=2)
        work = f"{activation} {'-'.join(map(str, widths[:-1]))}, {count:,} rows"
        yield ReportLine(work, product, SHAP, shap, bare.seconds, "peer: a fifth, scaled")

    product, importing = measure_interleaved(
        partial(run_synergy, "run", ROOT / "configs/quadratic.yaml"),
        partial(measure_command, PYTHONS["shap"], "-c", "import shapiq"),
    )
    yield ReportLine("the quadratic, start to finish", product, "`import shapiq`", importing)

"""The path engine on a 30-128-128 softplus classifier, beside captum and path_explain on PyTorch.

An error is the worst row's largest error over its largest value, against float64 autograd.
"""

import json
from dataclasses import replace

import numpy as np
import polars as pl

from benchmarks import inputs
from benchmarks.harness import WORK_DIRECTORY, ReportLine, run_script, run_synergy
from tests.support import models

WIDTHS = [30, 128, 128, 2]
CHECKED_ROWS = {1: 2000, 2: 20}
CAPTUM_DEFAULT, CAPTUM_ERROR = 50, 1e-4


def run():
    model, weights = inputs.save_network(WIDTHS, "Softplus", link="Softmax"), WORK_DIRECTORY / "softplus-weights.npz"
    np.savez(weights, *(part for layer in models.draw_layers(WIDTHS) for part in layer))
    rows = inputs.save_rows(20_000, WIDTHS[0])

    def run_peer(tool, count, *steps, repeats=1):
        return run_script("torch", "path_peers", tool, weights, rows, count, *steps, repeats=repeats)

    def compute_error(values, order):
        truth = np.load(WORK_DIRECTORY / f"autograd-{order}.npy")
        return (abs(values[: len(truth)] - truth).max(axis=1) / abs(truth).max(axis=1)).max()

    def run_product(method, order, count):
        keys = {
            "model": model,
            "inputs": str(rows),
            "baseline": "zeros",
            "method": method,
            "rows": f"0:{count}",
        }
        command = run_synergy(
            "run", *(f"--{key}={value}" for key, value in keys.items()), "-o", "out.parquet", repeats=3
        )
        values = pl.read_parquet(WORK_DIRECTORY / "out.parquet").filter(pl.col("size") > 0)["value"].to_numpy()
        return (
            command,
            run_script("ours", "explain", json.dumps(keys), repeats=3),
            compute_error(values.reshape(count, -1), order),
        )

    def iter_lines(work, product, name, peer, tool, order):
        peer_error = compute_error(np.load(WORK_DIRECTORY / f"{tool}.npy"), order)
        note = f"errors: ours {product[2]:.1e}, the peer's {peer_error:.1e}"
        yield ReportLine(f"{work}, whole command", product[0], name, peer, note=note)
        yield ReportLine(f"{work}, after imports", product[1], name, replace(peer, seconds=peer.output["computing"]))

    for order, count in CHECKED_ROWS.items():
        if not (WORK_DIRECTORY / f"autograd-{order}.npy").exists():
            run_peer(f"autograd-{order}", count)

    min_steps = 4
    while (
        run_peer("captum", CHECKED_ROWS[1], min_steps)
        and compute_error(np.load(WORK_DIRECTORY / "captum.npy"), 1) > CAPTUM_ERROR
    ):
        min_steps += 1
    product = run_product("integrated-gradients", 1, 20_000)
    for steps in (CAPTUM_DEFAULT, min_steps):
        peer = run_peer("captum", 20_000, steps, repeats=2 if steps == CAPTUM_DEFAULT else 3)
        yield from iter_lines("Integrated Gradients, 20,000 rows", product, f"captum, {steps} steps", peer, "captum", 1)

    product = run_product("integrated-hessian", 2, 500)
    for tool, name in (("path_explain", "path_explain"), ("path_explain-grid", "path_explain, no sampling")):
        yield from iter_lines("Integrated Hessian, 500 rows", product, name, run_peer(tool, 500, repeats=3), tool, 2)

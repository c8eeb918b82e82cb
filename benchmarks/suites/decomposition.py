"""`synergy decompose`: our whole command, with errors and each feature's H², beside peers that give neither."""

import json
from dataclasses import replace
from math import comb

import numpy as np

from benchmarks.harness import WORK_DIRECTORY, ReportLine, run_script, run_synergy
from synergy_cli.core.parallel import get_cpu_count

DIRECTORY = WORK_DIRECTORY / "decomposition"
BRUTE_FORCE_PAIRS, BRUTE_FORCE_ROWS = 8, 600
WOODELF_ROWS = (1_000, 11_000)
"""Its result for all rows of the wide model would take 6 GB, so its time is extrapolated from these."""


def run():
    for name in ("narrow", "wide", "network"):
        if not (DIRECTORY / name / "model.onnx").exists():
            run_script("torch", "decomposition_models", name)
    yield from compare_narrow()
    yield from compare_wide()
    yield from count_network_calls()
    for case in ("coverage", "halves"):
        measurement = run_script("ours", "decomposition_errors", case)
        yield ReportLine(f"{case}, 200 seeds", measurement, note=measurement.output["note"])


def run_decompose(name, *flags, repeats=1):
    files = {
        "model": DIRECTORY / name / "model.onnx",
        "inputs": DIRECTORY / name / "inputs.npy",
        "out": DIRECTORY / "result.json",
    }
    measurement = run_synergy("decompose", *(f"--{key}={path}" for key, path in files.items()), *flags, repeats=repeats)
    return replace(measurement, output=json.loads(files["out"].read_text()))


def run_peer(peer, name, count):
    return run_script("shap", "decomposition_peers", peer, DIRECTORY / name, count)


def describe_gap(product, peer):
    shares = {tuple(entry["features"]): entry["variance_share"] for entry in product.output["sets"]}
    gap = max(
        abs(shares[tuple(f"input[{index}]" for index in pair)] - share) for share, pair in peer.output["strongest"]
    )
    assert gap < 1e-6, "the peer computes other values, so the times cannot be compared"
    return f"shares differ by {gap:.0e}"


def describe_grid(name):
    return f"a 5 × 5 grid for each pair takes it {run_peer('WOODELF grid', name, 5).seconds:.3g} s"


def compare_narrow():
    work, product = "200 trees, 20 features, 500 rows, all pairs", run_decompose("narrow", "--order=2", repeats=5)
    peer = run_peer("brute force", "narrow", BRUTE_FORCE_PAIRS)
    scale = (20 + comb(20, 2)) / peer.output["dependence_count"]
    peer = replace(peer, seconds=peer.seconds + (scale - 1) * peer.output["work_seconds"])
    yield ReportLine(
        work, product, "brute force", peer, note=f"scaled from {BRUTE_FORCE_PAIRS} pairs; {describe_gap(product, peer)}"
    )
    peer = min((run_peer(name, "narrow", 500) for name in ("WOODELF", "WOODELF HD")), key=lambda run: run.seconds)
    note = f"{describe_gap(product, peer)}; {describe_grid('narrow')}"
    yield ReportLine(work, product, "WOODELF", peer, note=note)


def compare_wide():
    product = run_decompose("wide", "--order=2")
    few, many = (run_peer("WOODELF HD", "wide", count) for count in WOODELF_ROWS)
    # It runs on one core. The rows could be shared among all, so their time is divided by the cores.
    row_seconds = (many.seconds - few.seconds) / (WOODELF_ROWS[1] - WOODELF_ROWS[0])
    peer = replace(many, seconds=few.seconds + row_seconds * (100_000 / get_cpu_count() - WOODELF_ROWS[0]))
    note = f"scaled from {WOODELF_ROWS[1]:,} rows; {describe_grid('wide')}"
    yield ReportLine("200 trees, 300 features, 100,000 rows, pairs", product, "WOODELF", peer, note=note)


def count_network_calls():
    """Brute force on n rows takes n² calls for each feature and pair, and its error falls with √n."""
    products = [run_decompose("network", "--order=2", "--top=10", *flags) for flags in ([], ["--budget=1000"])]
    pairs = [entry["features"] for entry in products[0].output["sets"]]
    exact = run_decompose("network", "--engine=exact", f"--rows=:{BRUTE_FORCE_ROWS}", f"--sets={json.dumps(pairs)}")
    for product, budget in zip(products, ("the default budget", "budget 1,000"), strict=True):
        error, exact_error = (
            np.mean([entry["variance_share_error"] for entry in run.output["sets"]]) for run in (product, exact)
        )
        peer_rows = min(BRUTE_FORCE_ROWS * (exact_error / error) ** 2, product.output["sampling"]["row_count"])
        peer_calls = peer_rows**2 * (50 + comb(50, 2))
        calls, common_count = (
            product.output["sampling"]["model_calls"],
            sum(entry["features"] in pairs for entry in product.output["sets"]),
        )
        note = f"{calls:.2g} calls for a mean error of {error:.2g}; "
        note += f"brute force needs {peer_calls:.2g}, {peer_calls / calls:.0f}x as many"
        yield ReportLine(
            f"50-64-64-1 network, 2,000 rows, top 10 pairs, {budget}",
            product,
            note=f"{note}; {common_count} of the default's 10",
        )

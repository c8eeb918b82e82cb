"""Each equivalence in docs/migrating.md, run against the real peer. It checks values, and is no race."""

import json
import re
import shutil
from contextlib import chdir
from types import SimpleNamespace

import numpy as np

from benchmarks.harness import ROOT, WORK_DIRECTORY, ReportLine, run_script, run_synergy
from synergy_cli.methods.registry import METHODS

DIRECTORY = WORK_DIRECTORY / "conversions"
ROUNDING = 1e-4
NETWORK = {"model": "network.onnx", "inputs": "rows.npy", "baseline": "baseline.npy", "target": 1}
PROBABILITY = NETWORK | {"scale": "output"}
TREES = {"model": "trees.onnx", "inputs": "rows.npy", "baseline": "baseline.npy"}
GRID = {"model": "grid-trees.onnx", "inputs": "rows.npy", "baseline": "grid.npy"}
BACKGROUND = {"baseline": "background.npy"}
SHAPLEY, K_SII, GRADIENTS = ({"method": name} for name in ("shapley", "k-sii", "integrated-gradients"))


def get_values(explanation):
    return explanation.values


def get_baseline_prediction(explanation):
    return [explanation.baseline_prediction]


def load_documented_function(name):
    """A function of the page itself."""
    code = re.search(r"^```python\n(.*?)^```", (ROOT / "docs/migrating.md").read_text(), re.MULTILINE | re.DOTALL)
    with chdir(ROOT):
        exec(code[1], namespace := {})
    return namespace[name]


def iter_equivalences():
    """(peer, its case, our flags, the conversion, the largest difference allowed; None: they must differ)"""
    as_matrix = load_documented_function("as_matrix")
    yield from [
        ("shap", "Exact", PROBABILITY | BACKGROUND | SHAPLEY, get_values, ROUNDING),
        ("shap", "base_values", PROBABILITY | BACKGROUND | SHAPLEY, get_baseline_prediction, ROUNDING),
        ("shap", "Exact, interactions", PROBABILITY | BACKGROUND, as_matrix, ROUNDING),
        ("shap", "KernelExplainer", PROBABILITY | BACKGROUND | SHAPLEY, get_values, ROUNDING),
        ("shap", "KernelExplainer, logit", TREES | SHAPLEY, get_values, ROUNDING),
        ("shap", "KernelExplainer, logit, background", TREES | BACKGROUND | SHAPLEY, get_values, None),
        ("shap", "TreeExplainer", TREES | BACKGROUND | SHAPLEY, get_values, ROUNDING),
        ("shap", "TreeExplainer, interactions", GRID | K_SII, as_matrix, ROUNDING),
        (
            "shap",
            "TreeExplainer, probability",
            TREES | BACKGROUND | SHAPLEY | {"scale": "output"},
            get_values,
            None,
        ),
        ("shap", "TreeExplainer, no data", TREES | BACKGROUND | SHAPLEY, get_values, None),
        ("shapiq", "TabularExplainer, baseline", PROBABILITY | K_SII, get_values, ROUNDING),
        ("shapiq", "TabularExplainer, marginal", PROBABILITY | BACKGROUND | K_SII, get_values, ROUNDING),
    ]
    for name, method in METHODS.items():
        if index := getattr(method, "shapiq_index", None):
            flags = PROBABILITY | {"method": name, "order": 3}
            yield "shapiq", index, flags, get_values, ROUNDING
            has_fitted_intercept = index in ("SII", "BII", "FBII")
            yield (
                "shapiq",
                f"{index}, empty set",
                flags,
                get_baseline_prediction,
                None if has_fitted_intercept else ROUNDING,
            )
    swapped = {"inputs": "baseline.npy", "baseline": "first.npy", "method": "synergy", "order": 1}
    grouped = {"groups": "{pair: ['*[0]', '*[1]']}"}
    yield from [
        ("captum", "IntegratedGradients", NETWORK | GRADIENTS, get_values, ROUNDING),
        (
            "captum",
            "IntegratedGradients, no baseline, softmax",
            PROBABILITY | GRADIENTS | {"baseline": "zeros"},
            get_values,
            ROUNDING,
        ),
        ("captum", "GradientShap", NETWORK | BACKGROUND | GRADIENTS, get_values, 0.02),
        (
            "captum",
            "ShapleyValues",
            NETWORK | SHAPLEY | grouped,
            lambda one: one.values[[0, 0, 1, 2, 3, 4, 5]],
            ROUNDING,
        ),
        ("captum", "FeatureAblation", NETWORK | swapped, lambda one: -one.values, ROUNDING),
    ]


def run_product(flags):
    paths = {key: DIRECTORY / flags[key] for key in ("model", "inputs", "baseline", "out") if flags[key] != "zeros"}
    return run_synergy("run", *(f"--{key}={value}" for key, value in (flags | paths).items()), repeats=1)


def iter_explanations():
    result = json.loads((DIRECTORY / "ours.json").read_text())
    for one in result["explanations"]:
        values = np.array([item["value"] for item in one["interactions"]])
        yield SimpleNamespace(**one, features=result["features"], values=values)


def compare_values(peer, case, measured, converted, peer_values, tolerance):
    product_values, peer_values = np.concatenate([np.ravel(one) for one in converted]), np.ravel(peer_values)
    difference = abs(product_values - peer_values).max() / abs(peer_values).max()
    if not (difference > 10 * ROUNDING if tolerance is None else difference <= tolerance):
        raise AssertionError(f"{peer}, {case}: the page is wrong, as they differ by {difference:.1e}")
    verdict = "another quantity" if tolerance is None else "the same"
    return ReportLine(case, measured, peer, note=f"{verdict}: {difference:.0e} of the largest value apart")


def run():
    shutil.rmtree(DIRECTORY, ignore_errors=True)
    DIRECTORY.mkdir(parents=True)
    peer_values = run_script("torch", "conversions_torch", DIRECTORY).output
    np.save(DIRECTORY / "first.npy", np.load(DIRECTORY / "rows.npy")[:1])
    every = NETWORK | {"method": ",".join(sorted(METHODS)), "rows": 0, "out": "ours.json"}
    written = run_product(every | {"format": "shapiq", "out": "shapiq"})
    peer_values |= run_script("shap", "conversions_shap", DIRECTORY).output

    run_product(every)
    by_method = sorted(iter_explanations(), key=lambda one: f"{one.method}-1")
    saved = [[one.baseline_prediction, *one.values] for one in by_method]
    yield compare_values(
        "shapiq", "loads and plots the files of all methods", written, saved, peer_values["loaded"], 1e-12
    )
    last = None
    for peer, case, flags, convert, tolerance in iter_equivalences():
        if flags != last:
            measured, last = run_product(flags | {"out": "ours.json"}), flags
        yield compare_values(peer, case, measured, map(convert, iter_explanations()), peer_values[case], tolerance)

"""The table in docs/path-engine.md: default runs on float32 networks, against independent values.

Exits 1 if a coverage is below its target.
"""

import sys
from collections import defaultdict
from functools import cache

import numpy as np

from benchmarks.harness import WORK_DIRECTORY
from synergy_cli import explain
from synergy_cli.core import subsets
from tests.support import gradients, models

ROW_COUNT, STRONGEST_COUNT = 20, 20
FAMILY_TARGET, OVERALL_TARGET = 0.93, 0.95
ROUNDING = 2e-7
IG, IH = "integrated-gradients", "integrated-hessian"
FEATURE_COUNTS = {IG: 24, IH: 8, f"augmented-{IH}": 6, "sum-of-powers": 6}
"""The first two give more than STRONGEST_COUNT sets of the largest size."""
REQUESTS = [(IG, 1), (IH, 2)]
CASES = [
    *(("Tanh", *request) for request in [*REQUESTS, (IH, 3), (f"augmented-{IH}", 2), ("sum-of-powers", 2)]),
    *((family, *request) for family in ("Relu", *gradients.STEEP_FAMILIES) for request in REQUESTS),
]


@cache
def make_case(family, method, order):
    """Return the model's path, the rows, the baseline and the expected values."""
    feature_count = FEATURE_COUNTS[method]
    if family in gradients.STEEP_FAMILIES:
        layers, activation, rows, baseline = gradients.make_steep_family(family, feature_count, ROW_COUNT)
    else:
        layers, activation = models.draw_layers([feature_count, 32, 32, 1]), family
        points = np.random.default_rng(2).normal(size=(ROW_COUNT + 1, feature_count)).astype(np.float32)
        rows, baseline = points[1:], points[0]
    if family == "Tanh":
        function = gradients.build_network_function(layers, activation)
        expected = np.array(
            [gradients.attribute_smooth_function(function, row, baseline, method, order, 192) for row in rows]
        )
    else:
        expected = gradients.integrate_network(layers, activation, rows, baseline, order)
    path = models.save_model(
        models.build_network(layers, activation), WORK_DIRECTORY / f"path-{family}-{feature_count}.onnx"
    )
    return path, rows, baseline, expected


def select_strongest(is_covered, values, sizes):
    """`is_covered` at each row's STRONGEST_COUNT largest `values` of each size."""
    parts = []
    for size in np.unique(sizes):
        indices = np.argsort(-abs(values[:, sizes == size]), axis=1)[:, :STRONGEST_COUNT]
        parts.append(np.take_along_axis(is_covered[:, sizes == size], indices, axis=1).ravel())
    return np.concatenate(parts)


def pool_coverage(samples):
    return [np.concatenate(parts).mean() for parts in zip(*samples, strict=True)]


def main():
    WORK_DIRECTORY.mkdir(exist_ok=True)
    print(
        "| family | method | order | `derivatives` | worst error | all | true 20 | reported 20 "
        "| stated ÷ true | `ok` | calls a row |"
    )
    print("|---" * 11 + "|")
    samples_by_family = defaultdict(list)
    for family, method, order in CASES:
        path, rows, baseline, expected = make_case(family, method, order)
        for derivatives in ("auto", "finite-difference"):
            result = explain(path, rows, baseline[None], method=method, order=order, derivatives=derivatives)
            deviations, largest = abs(result.values - expected), abs(expected).max(axis=1, keepdims=True)
            is_covered, sizes = deviations <= result.errors, subsets.list_sizes(rows.shape[1], order)
            strongest = [select_strongest(is_covered, values, sizes) for values in (expected, result.values)]
            samples_by_family[family].append(samples := [is_covered.ravel(), *strongest])
            is_above = deviations > ROUNDING * largest
            ratio = f"{np.median(result.errors[is_above] / deviations[is_above]):.0f}" if is_above.any() else "–"
            columns = [family, method, order, derivatives, f"{(deviations / largest).max():.0e}"]
            columns += [*(f"{sample.mean():.0%}" for sample in samples), ratio]
            columns += [
                sum(item.status == "ok" for item in result),
                f"{result.heads['model_calls'].mean():,.0f}",
            ]
            print("|", " | ".join(map(str, columns)), "|", flush=True)

    coverages = {family: pool_coverage(samples) for family, samples in samples_by_family.items()}
    overall = pool_coverage([sample for samples in samples_by_family.values() for sample in samples])
    print("\n| family | all | true 20 | reported 20 |\n|---|---|---|---|")
    for family, fractions in (coverages | {"overall": overall}).items():
        print("|", " | ".join([family, *(f"{fraction:.1%}" for fraction in fractions)]), "|")
    return int(min(map(min, coverages.values())) < FAMILY_TARGET or min(overall) < OVERALL_TARGET)


if __name__ == "__main__":
    sys.exit(main())

"""The commands that read a stored result, each beside the run that made it."""

import numpy as np

from benchmarks import inputs
from benchmarks.harness import ROOT, WORK_DIRECTORY, ReportLine, run_synergy
from tests.support import models, trees


def save_trees(feature_count, seed):
    rng = np.random.default_rng(seed)
    ensemble = [trees.make_random_tree(rng, feature_count, 6, ["BRANCH_LT"], stop=0.05) for _ in range(100)]
    model = trees.make_tree_model([trees.make_ensemble_node(ensemble)], feature_count)
    return models.save_model(model, WORK_DIRECTORY / f"random-trees-{feature_count}-{seed}.onnx")


def list_tree_runs(feature_count, row_count, *flags):
    rows = inputs.save_rows(row_count, feature_count)
    return [("-m", save_trees(feature_count, seed), "-i", rows, "-b", "zeros", *flags) for seed in (0, 1)]


def list_shapes():
    """Return the description, the formats, and the arguments of the old and the new run for each shape."""
    bike = ROOT / "configs/bike.yaml", "-i", inputs.save_bike_rows(100_000)
    classifiers = (inputs.save_network([8, width, 1000], "Tanh", link="Softmax") for width in (32, 33))
    classes = [("-m", model, "-i", inputs.save_rows(20, 8), "-b", "zeros", "--target", "all") for model in classifiers]
    return [
        ("1,000 features, 20 rows", ("parquet",), list_tree_runs(1000, 20)),
        ("1,000 features, 5 rows", ("csv", "jsonl"), list_tree_runs(1000, 5)),
        ("2,000 features, 1 row", ("parquet",), list_tree_runs(2000, 1)),
        ("100 features, 50 rows, order 3", ("parquet",), list_tree_runs(100, 50, "-k", 3)),
        ("1,000 features, 10,000 rows, top 20", ("parquet",), list_tree_runs(1000, 10_000, "--top", 20)),
        (
            "85 features, 500 rows, all orders",
            ("parquet",),
            list_tree_runs(85, 500, "-k", "all", "--involving", "x[3]"),
        ),
        ("1,000 classes, 20 rows", ("parquet",), classes),
        ("7 features, 100,000 rows", ("parquet",), [bike, bike]),
    ]


def run():
    for description, suffixes, runs in list_shapes():
        for suffix in suffixes:
            old, new = paths = [WORK_DIRECTORY / f"report-{name}.{suffix}" for name in ("old", "new")]
            making = [run_synergy("run", *flags, "-o", path) for flags, path in zip(runs, paths, strict=True)]
            fastest_run = min(making, key=lambda run: run.seconds)
            commands = {
                "summary": ("summary", old),
                "diff": ("diff", old, new, "--max-change", 1e6),
                "diff --by-row": ("diff", old, new, "--max-change", 1e6, "--by-row"),
                "report": ("report", old, "-o", "report.html"),
            }
            for name, arguments in commands.items():
                product = run_synergy(*arguments)
                note = f"{product.seconds / fastest_run.seconds:.1f}x the run"
                yield ReportLine(f"`{name}`, {description}, {suffix}", product, "the run", fastest_run, note=note)
            for path in paths:
                path.unlink()

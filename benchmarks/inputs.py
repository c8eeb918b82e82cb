"""Random networks and rows to time on, made once in the work directory."""

import numpy as np
import polars as pl

from benchmarks.harness import ROOT, WORK_DIRECTORY
from tests.support import models


def save_network(widths, activation="Relu", **options):
    name = "-".join(map(str, [activation, *widths, *options.values()]))
    return models.save_model(
        models.build_network(models.draw_layers(widths), activation, **options), WORK_DIRECTORY / f"{name}.onnx"
    )


def save_rows(count, width, suffix="npy"):
    path = WORK_DIRECTORY / f"rows-{count}-{width}.{suffix}"
    if not path.exists():
        values = np.random.default_rng(1).normal(size=(count, width)).round(5)
        frame = pl.DataFrame(values, schema=[f"x{column}" for column in range(width)])
        writers = {"csv": frame.write_csv, "parquet": frame.write_parquet, "jsonl": frame.write_ndjson}
        writers |= {"json": frame.write_json, "xlsx": frame.write_excel}
        writers.get(suffix, lambda path: np.save(path, values.astype(np.float32)))(path)
    return path


def save_bike_rows(count):
    """Rows for the bicycle model."""
    path = WORK_DIRECTORY / f"hours-{count}.npy"
    if not path.exists():
        training_rows = np.loadtxt(ROOT / "sample_models/bike/training.csv", np.float32, delimiter=",", skiprows=1)
        np.save(path, training_rows[np.random.default_rng(0).integers(len(training_rows), size=count), :-1])
    return path


def build_engine_jobs():
    """Engine → the rows that keep one core busy for about 20 seconds, and the flags for so many rows."""

    def build_job(widths, activation, *flags):
        model = save_network(widths, activation)
        return lambda count: ("-m", model, "-i", save_rows(count, widths[0]), "-b", "zeros", *flags)

    return {
        "exact": (3000, build_job([14, 128, 128, 1], "Relu")),
        "tree": (1_500_000, lambda count: (ROOT / "configs/bike.yaml", "-i", save_bike_rows(count), "--top", 5)),
        "sampled": (80, build_job([30, 128, 128, 1], "Tanh")),
        "path": (5000, build_job([30, 128, 128, 1], "Tanh", "--method", "integrated-hessian")),
    }

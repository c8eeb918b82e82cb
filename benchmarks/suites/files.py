"""Reading, writing, and the quirks of exports."""

from functools import partial

import onnx

from benchmarks import inputs
from benchmarks.harness import WORK_DIRECTORY, ReportLine, measure_interleaved, run_script, run_synergy
from tests.support import models


def append_zipmap(path):
    model = onnx.load(path)
    model.graph.node.append(models.node("ZipMap", ["y"], ["map"], domain="ai.onnx.ml", classlabels_int64s=[0, 1]))
    model.graph.output[0].CopyFrom(onnx.ValueInfoProto(name="map"))
    return models.save_model(model, WORK_DIRECTORY / "zipmap.onnx")


def run():
    for suffix in ("csv", "parquet", "jsonl"):
        path = inputs.save_rows(1_000_000, 30, suffix)
        product, peer = measure_interleaved(
            *(partial(run_script, "ours", "reading", tool, path, 30) for tool in ("ours", "polars"))
        )
        yield ReportLine(f"read 1,000,000 × 30, {suffix}", product, "polars, whole file", peer)

    cheap = ("run", "-m", inputs.save_network([30, 1]), "-b", "zeros", "--method", "synergy")
    for suffix in ("npy", "json", "xlsx"):
        product = run_synergy(*cheap, "-i", inputs.save_rows(20_000, 30, suffix), "-k", 1, "-o", "out.parquet")
        yield ReportLine(f"a linear model on 20,000 × 30, from {suffix}", product)
    for suffix in ("parquet", "csv", "jsonl", "json"):
        product = run_synergy(*cheap, "-i", inputs.save_rows(10_000, 30), "-o", f"out.{suffix}", repeats=2)
        yield ReportLine(f"a linear model, 4.7 million values to {suffix}", product)

    def build_run(model):
        return partial(run_synergy, "run", "-m", model, "-i", inputs.save_rows(200, 14), "-b", "zeros", "-o", "out.csv")

    twin = partial(inputs.save_network, [14, 128, 128, 2], link="Softmax")
    plain, fixed, zipped = measure_interleaved(
        *map(build_run, (twin(), twin(batch=1), append_zipmap(twin()))), rounds=5
    )
    yield ReportLine("batch fixed at 1", fixed, "its dynamic twin", plain)
    yield ReportLine("ZipMap", zipped, "its plain twin", plain)

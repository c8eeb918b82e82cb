"""The exact engine's memory is bounded, and the dry run says how large it is."""

import threading
import tracemalloc
import weakref

import numpy as np
import pytest

from synergy_cli.core import parallel
from synergy_cli.runner.chunk_explainer import explain_chunk
from synergy_cli.runner.chunking import PlannedChunk, iter_planned_chunks
from synergy_cli.runner.dry_run import build_dry_run_report
from synergy_cli.runner.job import open_job
from synergy_cli.spec.loader import load_spec
from tests.support import models


@pytest.mark.parametrize(("feature_count", "baseline_count", "row_count"), [(10, 500, 1), (18, 1, 1), (4, 20_000, 4)])
def test_the_dry_run_bounds_the_peak(tmp_path, feature_count, baseline_count, row_count):
    model = models.save_model(models.build_network(models.draw_layers([feature_count, 8, 1])), tmp_path / "m.onnx")
    rows, background = np.split(
        np.random.default_rng(0).normal(size=(row_count + baseline_count, feature_count)), [row_count]
    )
    job = open_job(load_spec(None, {"model": model, "inputs": rows, "baseline": background, "engine": "exact"}))
    [usage], chunk = build_dry_run_report(job).engine_usages, next(iter_planned_chunks(job))
    tracemalloc.start()
    try:
        explain_chunk(job.planner, PlannedChunk(chunk.keys, chunk.inputs))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak_bytes < usage.memory_bytes < 4 * peak_bytes


def test_cancelled_helper_tasks_keep_no_array_alive():
    pool, is_released = parallel.ThreadPool(2), threading.Event()

    def count_referenced_arrays():
        references = []
        for _ in range(5):
            table = np.zeros(2)
            parallel.parallel_map(table.__getitem__, [0, 1])
            references.append(weakref.ref(table))
        del table
        return sum(reference() is not None for reference in references)

    try:
        pool.submit(is_released.wait)
        assert pool.submit(count_referenced_arrays).result() == 0
    finally:
        is_released.set()
        pool.stop()

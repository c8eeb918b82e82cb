"""Worker processes change no byte, and neither does their death."""

import os
import subprocess
import sys
import time
from dataclasses import replace

import numpy as np
import psutil
import pytest
from threadpoolctl import threadpool_limits

from synergy_cli import explain
from synergy_cli.core import parallel
from synergy_cli.runner.chunking import iter_planned_chunks
from synergy_cli.runner.executors import process_pool
from synergy_cli.runner.executors.worker_context import WorkerContext
from synergy_cli.runner.job import open_job
from synergy_cli.runner.task import process_chunk
from synergy_cli.spec.loader import load_spec
from tests.support import models
from tests.support.command import ROOT, start_process, synergy

needs_two_cores = pytest.mark.skipif(parallel.get_cpu_count() < 2, reason="it takes two cores")


@pytest.fixture
def keys(tmp_path):
    model = models.save_model(models.build_network(models.draw_layers([12, 32, 1])), tmp_path / "m.onnx")
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(80_000, 12)))
    return {"model": model, "inputs": str(tmp_path / "rows.npy"), "baseline": "mean"}


@pytest.fixture
def start_pool(keys):
    pools = []

    def create_pool(**overrides):
        job = open_job(load_spec(None, keys | {"rows": "0:2"} | overrides))
        chunk = next(iter_planned_chunks(job))
        pools.append(process_pool.ProcessPool(WorkerContext.from_job(job, chunk), 1))
        return pools[-1], job, chunk

    yield create_pool
    for pool in pools:
        pool.close()


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.01)
    return result


def list_workers(pid=None):
    return [
        child
        for child in psutil.Process(pid).children()
        if child.status() != psutil.STATUS_ZOMBIE and "--multiprocessing-fork" in child.cmdline()
    ]


@pytest.mark.parametrize(
    "overrides",
    [
        {},
        {"engine": "sampled", "budget": 200},
        {"method": "integrated-hessian"},
        {"model": ROOT / "sample_models/bike/model.onnx", "inputs": ROOT / "sample_models/bike/inputs.csv"},
    ],
    ids=["exact", "sampled", "path", "tree"],
)
def test_a_worker_gives_the_same_bytes(start_pool, overrides):
    pool, job, chunk = start_pool(**overrides)
    with threadpool_limits(1, "blas"):
        expected = process_chunk(job.planner, chunk).batch.entries["value"].tobytes()
    assert wait_until(lambda: pool.process_chunk(chunk)).batch.entries["value"].tobytes() == expected


def test_an_exception_in_a_worker_keeps_its_traceback(start_pool):
    pool, _, chunk = start_pool()
    with pytest.raises(AttributeError) as raised:
        wait_until(lambda: pool.process_chunk(replace(chunk, keys=None)))
    assert "explain_chunk" in str(raised.value.__cause__)


def test_a_worker_killed_while_it_sends_a_result_is_reported(start_pool, caplog):
    pool, _, chunk = start_pool()
    wait_until(lambda: pool.process_chunk(chunk))
    [worker] = list_workers()
    written_bytes = worker.io_counters().write_chars
    # A result of 100 MB takes long enough to send that the kill comes after its header.
    future = pool._executors[0].submit(bytes, 10**8)
    while worker.io_counters().write_chars == written_bytes:
        pass
    worker.kill()
    future.exception(timeout=60)
    assert pool.process_chunk(chunk) is None
    assert "worker process failed" in caplog.text


@needs_two_cores
def test_no_worker_outlives_a_killed_run(keys, tmp_path):
    assert synergy("run", "--dry-run", **keys, jobs=2, format="json").json["worker_processes"] == 1
    with start_process("run", **keys, out=tmp_path / "out.parquet", jobs=2) as process:
        [worker] = wait_until(lambda: list_workers(process.pid))
        process.kill()
    wait_until(lambda: not worker.is_running() or worker.status() == psutil.STATUS_ZOMBIE)


@needs_two_cores
def test_a_script_without_a_main_guard_runs_once(keys, tmp_path):
    script = f"""
print("started", flush=True)
import time
from synergy_cli import explain
from synergy_cli.runner.executors import local_executor, process_pool

def wait_for_worker(pool, chunk, process_chunk=process_pool.ProcessPool.process_chunk):
    while not (result := process_chunk(pool, chunk)):
        time.sleep(0.01)
    print("computed in a worker")
    return result

process_pool.ProcessPool.process_chunk = wait_for_worker
local_executor.MIN_PROCESS_FLOPS = 1
print(len(explain(**{keys!r}, rows="0:3", jobs=2)))
"""
    (tmp_path / "script.py").write_text(script)
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    completed = subprocess.run(
        [sys.executable, tmp_path / "script.py"], env=environment, capture_output=True, text=True, timeout=120
    )
    assert (completed.stdout, completed.stderr) == ("started\ncomputed in a worker\n3\n", "")


def test_a_short_run_starts_no_process(keys, monkeypatch):
    monkeypatch.setattr(process_pool, "ProcessPool", lambda *_: pytest.fail("a process was started"))
    assert len(explain(**keys, rows="0:20", jobs=2)) == 20

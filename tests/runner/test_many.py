"""Shards, cores, many files and a cluster all give the values of one process."""

import socket
import subprocess
import sys
import threading
import time

import numpy as np
import polars as pl
import pytest
from polars.testing import assert_frame_equal

from synergy_cli import explain, read_result
from synergy_cli.core import parallel
from tests.support import models
from tests.support.command import QUADRATIC, ROOT, start_process, synergy


@pytest.fixture
def keys(tmp_path):
    model = models.save_model(
        models.build_network(models.draw_layers([12, 32, 3]), link="Softmax"), tmp_path / "m.onnx"
    )
    np.save(tmp_path / "rows.npy", np.random.default_rng(0).normal(size=(600, 12)))
    return {"model": model, "inputs": tmp_path / "rows.npy", "baseline": "mean"}


@pytest.mark.parametrize("engine", [{}, {"engine": "sampled", "budget": 200, "rows": "0:9"}], ids=str)
def test_values_do_not_depend_on_shard_rows_or_jobs(keys, engine):
    expected = explain(**keys, **engine, jobs=1)
    assert_frame_equal(explain(**keys, **engine, jobs=2).to_frame(), expected.to_frame(), check_exact=True)
    for shard_index in range(3):
        shard = explain(**keys, **engine, shard=f"{shard_index + 1}/3")
        np.testing.assert_allclose(shard.values, expected.values[shard_index::3], atol=1e-4)
    np.testing.assert_allclose(
        explain(**keys, **engine | {"rows": "2,5:7"}).values, expected.values[[2, 5, 6]], atol=1e-4
    )


@pytest.mark.parametrize(
    ("files", "is_limited"),
    [
        ({"cpu.max": "50000 100000"}, True),
        ({"cpu.max": "max 100000"}, False),
        ({"cpu/cpu.cfs_quota_us": "100000", "cpu/cpu.cfs_period_us": "100000"}, True),
    ],
)
def test_a_containers_cpu_limit_is_respected(tmp_path, files, is_limited):
    (tmp_path / "cpu").mkdir()
    unlimited = parallel.get_cpu_count(tmp_path)
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert parallel.get_cpu_count(tmp_path) == (1 if is_limited else unlimited)


@pytest.fixture
def files(tmp_path):
    (tmp_path / "in").mkdir()
    texts = {"a": "x1,x2,x3\n1,1,1\n2,1,1\n", "b": "x1,x2\n1,1\n", "c": "x3,x2,x1\n1,1,3\n"}
    for name, text in texts.items():
        (tmp_path / f"in/{name}.csv").write_text(text)
    return {
        "model": QUADRATIC,
        "inputs": tmp_path / "in/*.csv",
        "baseline": "zeros",
        "order": 1,
        "method": "synergy",
    }


def test_a_bad_file_does_not_lose_the_others(files, tmp_path):
    completed = synergy("run", **files, out=tmp_path / "out.csv")
    assert completed.code == 3 and "b.csv has no column x3" in completed.err
    stored = read_result(tmp_path / "out.csv")
    table = stored.table.with_columns(pl.col("source").str.slice(-5)).collect()
    assert table.filter(feature_1="x1").select("source", "row", "value").rows() == [
        ("a.csv", 0, 2),
        ("a.csv", 1, 4),
        ("c.csv", 0, 6),
    ]
    assert table.filter(source="b.csv").select("row", "status").rows() == [(None, "failed")]
    assert "no column x3" in stored.failures[0]["message"]


def test_one_output_for_each_input(files, tmp_path):
    assert synergy("run", **files, out=tmp_path / "out/{stem}.json").code == 3
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["a.json", "b.json", "c.json"]
    stored = read_result(tmp_path / "out/c.json")
    assert stored.table.filter(feature_1="x1").collect()["value"].to_list() == [6]
    assert len(stored.run["inputs"]) == 1


def test_out_never_overwrites_an_input(files, tmp_path):
    (tmp_path / "spec.json").write_text('{"order": 1}')
    (tmp_path / "link.csv").symlink_to(tmp_path / "in/c.csv")
    (tmp_path / "b.run.json").write_text("[0, 0, 0]")
    for flags in (
        {"out": tmp_path / "in/../in/a.csv"},
        {"out": tmp_path / "link.csv"},
        {"out": tmp_path / "in/{stem}.csv"},
        {"out": tmp_path / "spec.json"},
        {"out": QUADRATIC, "format": "csv"},
        {"out": tmp_path / "b.csv", "baseline": tmp_path / "b.run.json"},
        {"junit": tmp_path / "in/a.csv"},
    ):
        assert synergy("run", tmp_path / "spec.json", **files | flags).assert_usage_error("files that are read")


@pytest.fixture
def dask_cluster(tmp_path, monkeypatch):
    """The address of a scheduler on loopback, and its process followed by those of two workers."""
    from distributed import Client

    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"tcp://127.0.0.1:{probe.getsockname()[1]}"
    directory = tmp_path / "elsewhere"
    directory.mkdir()

    def start_dask_program(program, *arguments):
        command = [sys.executable, "-m", f"distributed.cli.{program}", *arguments]
        command += ["--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
        return subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL)

    processes = [start_dask_program("dask_scheduler", "--host", address)]
    processes += [
        start_dask_program("dask_worker", address, "--host", "127.0.0.1", "--nthreads", "1", "--no-nanny")
        for _ in range(2)
    ]
    try:
        with Client(address, timeout=60, set_as_default=False) as client:
            client.wait_for_workers(2, timeout=60)
        yield address, processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


def test_a_dead_scheduler_gives_one_message_that_names_it(keys, dask_cluster, tmp_path):
    address, (scheduler, *_) = dask_cluster
    np.save(keys["inputs"], np.random.default_rng(0).normal(size=(50_000, 12)))
    journal = tmp_path / ".out.csv.journal"
    with start_process("run", **keys, scheduler=address, out=tmp_path / "out.csv") as process:
        while process.poll() is None and not (journal.exists() and journal.stat().st_size):
            time.sleep(0.01)
        scheduler.kill()
        [message] = process.communicate(timeout=120)[1].decode().splitlines()
    assert process.returncode == 2 and f"scheduler at {address} was lost" in message
    assert journal.exists() and not (tmp_path / "out.csv").exists()


def test_a_cluster_agrees_with_one_process_though_a_worker_dies(keys, dask_cluster, tmp_path, monkeypatch):
    monkeypatch.setattr("synergy_cli.runner.chunking.CHUNK_FLOPS", 2e7)
    address, processes = dask_cluster
    journal, killed_midway = tmp_path / ".dask.csv.journal", []

    def kill_a_worker():
        while not (journal.exists() and journal.stat().st_size > 50_000) and not (tmp_path / "dask.csv").exists():
            time.sleep(0.002)
        processes[1].kill()
        killed_midway.append(journal.exists())

    # Relative paths, which the workers can't open from their working directory.
    monkeypatch.chdir(tmp_path)
    keys |= {"model": "m.onnx", "inputs": "rows.npy"}
    threading.Thread(target=kill_a_worker, daemon=True).start()
    explain(**keys, scheduler=address, out="dask.csv")
    explain(**keys, out="local.csv")
    assert killed_midway == [True]
    assert (tmp_path / "dask.csv").read_bytes() == (tmp_path / "local.csv").read_bytes()

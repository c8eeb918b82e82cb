"""Whatever interrupts a run or damages its journal, the output is that of an uninterrupted run, or none."""

import os
import random
import signal
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from synergy_cli import explain
from synergy_cli.runner import runner
from synergy_cli.runner.executors import local_executor
from synergy_cli.runner.journal import Journal
from synergy_cli.runner.verification import RowMismatchError
from tests.support import models, trees
from tests.support.command import ROOT, synergy

ROW_COUNT = 400
SMALL_CHUNKS = {
    "synergy_cli.runner.chunking.CHUNK_FLOPS": 5e6,
    "synergy_cli.data.tabular.dataset.MAX_CHUNK_ELEMENTS": 300,
    "synergy_cli.engines.tree.engine.MAX_CHUNK_ROWS": 1,
}
KILLED_RUN = """
import os, signal, sys
from unittest.mock import patch
from synergy_cli.runner.journal import Journal
from synergy_cli.cli.main import main

def append_and_die(journal, *arguments, append=Journal.append_chunk_result, calls=[]):
    append(journal, *arguments)
    calls.append(None)
    if len(calls) == {chunk_count}:
        os.kill(os.getpid(), signal.SIGKILL)

Journal.append_chunk_result = append_and_die
for name, value in {constants!r}.items():
    patch(name, value).start()
main()
"""


@pytest.fixture(autouse=True)
def small_chunks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, value in SMALL_CHUNKS.items():
        monkeypatch.setattr(name, value)


def create_job(seed=0):
    """Trees, with rows that can't be parsed, and rows at the largest float64, which leave the tree engine."""
    rng = np.random.default_rng(seed)
    forest = [trees.make_random_tree(rng, 3, 4, ["BRANCH_LT"], stop=0) for _ in range(5)]
    forest.append(("BRANCH_LT", 0, [np.inf], 0, ("BRANCH_LT", 1, [0.5], 0, 1.0, 3.0), 10.0))
    model = trees.make_tree_model([trees.make_ensemble_node(forest)], 3, dtype=np.float64)
    rows = rng.normal(size=(ROW_COUNT, 3)).astype(str)
    rows[rng.choice(ROW_COUNT, 12), 0] = str(np.finfo(float).max)
    rows[rng.choice(ROW_COUNT, 12), 1] = "bad"
    for index, file_rows in enumerate(np.split(rows, [150])):
        pl.DataFrame(file_rows, ["a", "b", "c"]).write_csv(f"rows-{index}.csv")
    return {
        "model": models.save_model(model, "m.onnx"),
        "inputs": "rows-*.csv",
        "baseline": "zeros",
        "features": "a,b,c",
        "method": "shapley,shapley-taylor",
        "checks": "{size: 2, max_abs: 0.01, over: p95}",
    }


def read_directory(name):
    return {path.name: path.read_bytes() for path in Path(name).iterdir()}


def kill_run(chunk_count, **flags):
    script = KILLED_RUN.format(chunk_count=chunk_count, constants=SMALL_CHUNKS)
    arguments = [f"--{key}" if value is True else f"--{key}={value}" for key, value in flags.items()]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    completed = subprocess.run(
        [sys.executable, "-c", script, "run", *arguments], env=environment, capture_output=True, timeout=120
    )
    assert completed.returncode == -signal.SIGKILL, completed.stderr


def interrupt_run(chunk_count, **flags):
    append, calls = Journal.append_chunk_result, iter(range(chunk_count - 1))

    def append_and_interrupt(*arguments):
        append(*arguments)
        if next(calls, None) is None:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Journal, "append_chunk_result", append_and_interrupt)
        assert synergy("run", **flags).code == 130


def corrupt_journal(path, rng):
    content = bytearray(path.read_bytes())
    offset = rng.randrange(len(content) // 2, len(content))
    match rng.choice(["none", "truncate", "flip", "zero", "repeat"]):
        case "truncate":
            del content[offset:]
        case "flip":
            content[offset] ^= 1 << rng.randrange(8)
        case "zero":
            content[offset : offset + 512] = bytes(512)
        case "repeat":
            content += content[offset:]
    path.write_bytes(content)


@pytest.mark.parametrize("seed", range(6))
def test_any_mix_of_failures_ends_with_the_bytes_of_an_uninterrupted_run(seed):
    rng, keys = random.Random(seed), create_job(seed)
    name = f"out.{['json', 'csv', 'parquet', 'jsonl'][seed % 4]}"
    assert synergy("run", **keys, out=f"expected/{name}", jobs=1).code == 1
    assert b'"exact", "tree"' in b"".join(read_directory("expected").values())

    def draw_flags():
        return keys | {"out": f"actual/{name}", "jobs": rng.choice([1, 2])} | rng.choice([{}, {"resume": True}])

    for stop_run in rng.sample([kill_run, interrupt_run], 4, counts=[1, 3]):
        journal_path = Path(f"actual/.{name}.journal")
        if journal_path.exists():
            corrupt_journal(journal_path, rng)
        stop_run(rng.randint(2, 4), **draw_flags())
        assert not Path(f"actual/{name}").exists()
    completed = synergy("run", **draw_flags())
    assert completed.code == 1 and "Resuming after" in completed.err
    assert read_directory("actual") == read_directory("expected")


def test_a_resume_loses_no_row_where_the_chunk_boundaries_have_moved(monkeypatch):
    keys = create_job()
    interrupt_run(5, **keys, out="actual/out.csv")
    monkeypatch.setattr("synergy_cli.runner.chunking.CHUNK_FLOPS", 2e7)
    for directory in ("actual", "expected"):
        synergy("run", **keys, out=f"{directory}/out.csv", resume=True)
    assert read_directory("actual") == read_directory("expected")


def test_an_entry_computed_from_other_values_is_not_reused(monkeypatch):
    keys = create_job()
    with monkeypatch.context() as patch:
        # As if the file had been modified after it was hashed, and then restored.
        iter_chunks = runner.iter_planned_chunks

        def negate_rows(*arguments):
            for chunk in iter_chunks(*arguments):
                yield replace(chunk, inputs=replace(chunk.inputs, rows={"x": -chunk.inputs.rows["x"]}))

        patch.setattr(runner, "iter_planned_chunks", negate_rows)
        interrupt_run(5, **keys, out="actual/out.csv")
    for directory in ("actual", "expected"):
        synergy("run", **keys, out=f"{directory}/out.csv", resume=True)
    assert read_directory("actual") == read_directory("expected")


def test_another_runs_journal_is_discarded_only_with_a_warning_and_for_new_results():
    keys = create_job() | {"out": "out.csv"}
    interrupt_run(3, **keys)
    journal = Path(".out.csv.journal").read_bytes()
    assert synergy("run", **keys, rows=ROW_COUNT).assert_usage_error("`rows`")
    assert Path(".out.csv.journal").read_bytes() == journal
    errors = synergy("run", **keys, seed=1).err
    assert "Discarding the journal" in errors and "`seed`" in errors and "Resuming" not in errors


def test_a_journal_with_a_corrupt_header_is_replaced():
    keys = create_job()
    Path(".out.csv.journal").write_bytes(random.Random(0).randbytes(999))
    completed = synergy("run", **keys, out="out.csv", resume=True)
    assert completed.code == 1 and "is corrupt" in completed.err


@pytest.mark.parametrize(
    "select", [lambda c: c[:3] + c[4:], lambda c: c[:4] + c[3:], lambda c: c[:-1], lambda c: c + c[-1:]]
)
def test_a_lost_or_repeated_chunk_publishes_nothing(monkeypatch, select):
    iter_chunks = runner.iter_planned_chunks
    monkeypatch.setattr(runner, "iter_planned_chunks", lambda *arguments: select(list(iter_chunks(*arguments))))
    with pytest.raises(RowMismatchError):
        explain(**create_job() | {"checks": [], "features": None}, out="out.csv")
    assert not Path("out.csv").exists()


@pytest.mark.parametrize("select", [lambda i: i[1:], lambda i: np.append(0, i)])
def test_a_lost_or_repeated_explanation_publishes_nothing(monkeypatch, select):
    def corrupt_result(planner, chunk, process_chunk=local_executor.process_chunk):
        result = process_chunk(planner, chunk)
        return replace(result, batch=result.batch.take_explanations(select(np.arange(len(result.batch)))))

    monkeypatch.setattr(local_executor, "process_chunk", corrupt_result)
    with pytest.raises(RowMismatchError):
        explain(**create_job() | {"checks": [], "features": None}, out="out.csv")
    assert not Path("out.csv").exists()


def test_the_journal_and_the_output_are_synced_before_the_rename(monkeypatch):
    keys, synced_sizes, renames = create_job(), {}, []

    def record_sync(descriptor):
        status = os.fstat(descriptor)
        synced_sizes[status.st_ino] = status.st_size

    def check_rename(path, target, rename=Path.replace):
        statuses = [path.stat(), Path(".out.csv.journal").stat()]
        renames.append(all(synced_sizes.get(status.st_ino) == status.st_size for status in statuses))
        return rename(path, target)

    monkeypatch.setattr(os, "fsync", record_sync)
    monkeypatch.setattr(Path, "replace", check_rename)
    synergy("run", **keys, out="out.csv")
    assert renames == [True, True]


def test_the_closing_warning_gives_the_engines_hint(monkeypatch):
    def mark_unconverged(planner, chunk, process_chunk=local_executor.process_chunk):
        result = process_chunk(planner, chunk)
        metadata = result.batch.metadata.with_columns(status=pl.lit("unconverged"), message=pl.lit("Set `smooth`."))
        return replace(result, batch=replace(result.batch, metadata=metadata))

    monkeypatch.setattr(local_executor, "process_chunk", mark_unconverged)
    errors = synergy("run", **create_job()).err
    assert "still hold. Set `smooth`.\n" in errors and "Raise `budget`" not in errors

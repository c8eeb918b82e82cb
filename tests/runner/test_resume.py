"""An interrupted run, once resumed, writes the bytes of an uninterrupted one."""

import random
import resource
import signal
import time

import numpy as np
import pytest

from tests.support import models
from tests.support.command import start_process, synergy


@pytest.fixture(scope="module")
def keys(tmp_path_factory):
    directory = tmp_path_factory.mktemp("job")
    model = models.save_model(models.build_network(models.draw_layers([9, 64, 64, 1]), "Relu"), directory / "m.onnx")
    rows = np.random.default_rng(0).normal(size=(12_000, 9))
    rows[::999, 2] = np.nan
    np.save(directory / "rows.npy", rows)
    return {
        "model": model,
        "inputs": directory / "rows.npy",
        "baseline": "zeros",
        "top": 9,
        "checks": [{"size": 2, "max_abs": 0.1, "over": "p95"}],
    }


@pytest.fixture(scope="module")
def get_uninterrupted_outputs(keys, tmp_path_factory):
    directory = tmp_path_factory.mktemp("uninterrupted")

    def get_outputs(format):
        if not (directory / format).exists():
            assert synergy("run", **keys, out=directory / format / f"out.{format}").code == 1
        return read_directory(directory / format)

    return get_outputs


def read_directory(directory):
    return {path.name: path.read_bytes() for path in directory.iterdir()}


def start_and_wait_for_journal(keys, out, journal_bytes=400_000, **flags):
    """Start a run, and return its process once the journal has `journal_bytes` or the run has exited."""
    process, journal = start_process("run", **keys, out=out, **flags), out.with_name(f".{out.name}.journal")
    while process.poll() is None:
        try:
            if journal.stat().st_size >= journal_bytes:
                break
        except FileNotFoundError:
            pass
        time.sleep(0.001)
    return process


@pytest.mark.parametrize("format", ["csv", "json", "jsonl", "parquet"])
def test_repeated_kills_leave_the_output_unchanged(keys, get_uninterrupted_outputs, tmp_path, format):
    out, rng = tmp_path / f"out.{format}", random.Random(format)
    for size in sorted(rng.sample(range(800_000), 5)):
        with start_and_wait_for_journal(keys, out, size, resume=True) as process:
            time.sleep(rng.uniform(0, 0.01))
            process.kill()
        assert not out.exists() or out.read_bytes() == get_uninterrupted_outputs(format)[out.name]
    was_interrupted = not out.exists()
    completed = synergy("run", **keys, out=out, resume=True, jobs=1)
    assert completed.code == 1 and (not was_interrupted or "Resuming after" in completed.err)
    assert read_directory(tmp_path) == get_uninterrupted_outputs(format)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_exits_130_and_keeps_the_old_output(keys, get_uninterrupted_outputs, tmp_path, signal_number):
    out = tmp_path / "out.parquet"
    out.write_text("earlier")
    with start_and_wait_for_journal(keys, out) as process:
        process.send_signal(signal_number)
        assert process.wait(30) == 130
        assert b"--resume" in process.stderr.read()
    assert out.read_text() == "earlier"
    assert "Resuming after" in synergy("run", **keys, out=out, resume=True).err
    assert read_directory(tmp_path) == get_uninterrupted_outputs("parquet")


def test_repeated_interrupts_cannot_hang_the_run(keys, tmp_path):
    with start_and_wait_for_journal(keys, tmp_path / "out.parquet") as process:
        for _ in range(50):
            process.send_signal(signal.SIGINT)
            time.sleep(1e-4)
        try:
            assert process.wait(30) in (130, -signal.SIGINT)
        finally:
            process.kill()
    assert not (tmp_path / "out.parquet").exists()


@pytest.mark.parametrize("format", ["csv", "parquet"])
def test_a_run_resumes_after_a_full_disk(keys, get_uninterrupted_outputs, tmp_path, format):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (400_000, 400_000))

    out = tmp_path / f"out.{format}"
    with start_process("run", **keys, out=out, options={"preexec_fn": limit_file_size}) as process:
        assert process.wait(30) == 2
        assert b"Traceback" not in process.stderr.read()
    assert not out.exists()
    assert "Resuming after" in synergy("run", **keys, out=out, resume=True).err
    assert read_directory(tmp_path) == get_uninterrupted_outputs(format)


def test_a_second_run_and_a_changed_job_are_rejected(keys, tmp_path):
    out = tmp_path / "out.csv"
    rows = np.load(keys["inputs"])
    np.save(tmp_path / "rows.npy", rows)
    (tmp_path / "m.onnx").write_bytes(keys["inputs"].with_name("m.onnx").read_bytes())
    keys = keys | {"model": tmp_path / "m.onnx", "inputs": tmp_path / "rows.npy"}
    with start_and_wait_for_journal(keys, out) as process:
        process.send_signal(signal.SIGSTOP)
        second = synergy("run", **keys, out=out)
        process.kill()
    assert second.assert_usage_error("Another run")
    assert synergy("run", **keys, out=out, resume=True, order=3).assert_usage_error("`order`")
    np.save(tmp_path / "rows.npy", rows + 1)
    assert synergy("run", **keys, out=out, resume=True).assert_usage_error("the inputs")
    models.save_model(models.build_network(models.draw_layers([9, 8, 1])), tmp_path / "m.onnx")
    assert synergy("run", **keys, out=out, resume=True).assert_usage_error("the model")

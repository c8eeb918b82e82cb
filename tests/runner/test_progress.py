"""What a user at a terminal sees of a long run, and that Ctrl-C ends it."""

import os
import pty
import signal
import threading
from concurrent.futures import Future

import numpy as np
import pytest

from synergy_cli.core import parallel
from tests.support import models
from tests.support.command import start_process


def test_a_terminal_gets_a_bar_that_an_interrupt_removes(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    model = models.save_model(models.build_network(models.draw_layers([18, 64, 1])), tmp_path / "m.onnx")
    np.save(tmp_path / "rows.npy", np.ones((5000, 18)))
    keys = {"model": model, "inputs": tmp_path / "rows.npy", "baseline": "zeros", "out": tmp_path / "out.csv"}
    reader, terminal = pty.openpty()
    screen = b""
    with start_process("run", **keys, engine="exact", jobs=1, options={"stderr": terminal}) as process:
        os.close(terminal)
        while b"of 5,000 rows" not in screen:
            screen += os.read(reader, 2**16)
        process.send_signal(signal.SIGINT)
        while b"Interrupted." not in screen:
            screen += os.read(reader, 2**16)
    os.close(reader)
    show_cursor = b"\x1b[?25h"
    assert "━".encode() in screen and show_cursor in screen.rpartition(b"of 5,000 rows")[2]
    assert process.returncode == 130


def test_a_signal_ends_the_wait_for_a_chunk_although_it_restarts_system_calls():
    def raise_interrupt(*_):
        raise KeyboardInterrupt

    future = Future()
    previous_handler = signal.signal(signal.SIGUSR1, raise_interrupt)
    signal.siginterrupt(signal.SIGUSR1, False)
    timers = [
        threading.Timer(0.1, signal.pthread_kill, [threading.get_ident(), signal.SIGUSR1]),
        threading.Timer(30, future.set_result, [None]),
    ]
    try:
        with pytest.raises(KeyboardInterrupt):
            for timer in timers:
                timer.start()
            parallel.wait_for_result(future)
        assert not future.done()
    finally:
        timers[1].cancel()
        signal.signal(signal.SIGUSR1, previous_handler)

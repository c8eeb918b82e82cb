"""Timing whole processes side by side. Each suite is a module here whose `run()` yields ReportLines."""

import itertools
import json
import os
import re
import subprocess
import sys
import threading
import time
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
WORK_DIRECTORY = ROOT / "benchmarks" / "work"
PYTHONS = {
    "ours": sys.executable,
    # The peers are large and bound their dependencies, so they have environments of their own.
    "shap": os.environ.get("SHAP_PYTHON", ROOT / ".venv-shap/bin/python"),
    "torch": os.environ.get("TORCH_PYTHON", ROOT / ".venv-torch/bin/python"),
    "pretrained": os.environ.get("PRETRAINED_PYTHON", ROOT / ".venv-pretrained/bin/python"),
    "language": os.environ.get("LANGUAGE_PYTHON", ROOT / ".venv-language/bin/python"),
}


@dataclass
class Measurement:
    seconds: float
    peak_mb: float
    output: dict = field(default_factory=dict)
    """What a script printed as JSON on its last line."""


@dataclass
class ReportLine:
    description: str
    product: Measurement
    peer_name: str = ""
    peer: Measurement | None = None
    bare_seconds: float | None = None
    """The model calls alone, on the same cores."""
    note: str = ""


def measure_command(*command, repeats=1):
    """The quickest of some runs of a command."""
    return min((_measure_process([str(part) for part in command]) for _ in range(repeats)), key=lambda run: run.seconds)


def measure_interleaved(*runs, rounds=3):
    """The quickest of each, taken in turns so that a slow spell of the machine falls on all alike."""
    rounds_measured = [[run() for run in runs] for _ in range(rounds)]
    return [min(measurements, key=lambda run: run.seconds) for measurements in zip(*rounds_measured, strict=True)]


def run_synergy(*arguments, repeats=1):
    """Our whole command: start-up, reading and writing included."""
    return measure_command(sys.executable, "-m", "synergy_cli", *arguments, repeats=repeats)


def run_script(python, module, *arguments, repeats=1):
    """A module of `benchmarks.scripts` in one of PYTHONS. It may report its own `seconds`."""
    command = [str(part) for part in (PYTHONS[python], "-m", f"benchmarks.scripts.{module}", *arguments)]
    runs = [_measure_process(command) for _ in range(repeats)]
    timed = [Measurement(run.output.get("seconds", run.seconds), run.peak_mb, run.output) for run in runs]
    return min(timed, key=lambda run: run.seconds)


def _measure_process(command):
    WORK_DIRECTORY.mkdir(exist_ok=True)
    environment = os.environ | {"ORT_DISABLE_TELEMETRY": "1", "PYTHONPATH": str(ROOT)}
    ended, peaks, start = threading.Event(), {}, time.perf_counter()
    with subprocess.Popen(command, cwd=WORK_DIRECTORY, env=environment, stdout=subprocess.PIPE, text=True) as process:

        def poll_memory():
            for poll_number in itertools.count(1):
                if ended.wait(0.02):
                    break
                _record_peak_memory(process.pid, peaks, finds_children=poll_number % 25 == 0)

        threading.Thread(target=poll_memory, daemon=True).start()
        last = (process.stdout.read().splitlines() or [""])[-1]
    seconds = time.perf_counter() - start
    ended.set()
    if process.returncode:
        raise RuntimeError(f"{' '.join(command)} failed")
    return Measurement(seconds, sum(peaks.values()) / 1024, json.loads(last) if last.startswith('{"') else {})


def _record_peak_memory(pid, peaks, finds_children):
    """Of a process and all that it started. `getrusage` has only the largest, and counts our own memory."""
    import psutil  # the peers import this module too, and lack it

    with suppress(psutil.Error):
        children = psutil.Process(pid).children(recursive=True) if finds_children else []
        for member in {pid, *peaks, *(child.pid for child in children)}:
            with suppress(OSError, TypeError):
                peaks[member] = int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{member}/status").read_text())[1])

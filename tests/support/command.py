"""Runs the command, either in this process or as a subprocess."""

import io
import json
import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import polars as pl
from typer.testing import CliRunner

from synergy_cli.cli.main import create_app

ROOT = Path(__file__).resolve().parents[2]
QUADRATIC = ROOT / "sample_models/quadratic.onnx"


@dataclass
class CommandResult:
    code: int
    out: str
    err: str

    @property
    def table(self):
        return pl.read_csv(io.StringIO(self.out), infer_schema_length=None)

    @property
    def json(self):
        return json.loads(self.out)

    def assert_usage_error(self, *phrases):
        """Assert exit code 2 and a single error message that contains all `phrases`."""
        assert self.code == 2, self.err
        assert not self.out
        [message] = [line for line in self.err.splitlines() if line.startswith("Error")]
        assert "Traceback" not in self.err
        for phrase in phrases:
            assert phrase in message
        return True


def _build_arguments(positional, flags):
    arguments = [str(item) for item in positional]
    for key, value in flags.items():
        flag = "--" + key.replace("_", "-")
        text = json.dumps(value) if isinstance(value, dict | list) else str(value)
        arguments += [flag] if value is True else [flag, text]
    return arguments


def synergy(*positional, stdin=None, **flags):
    arguments = _build_arguments(positional, flags)
    result = CliRunner().invoke(create_app(arguments), arguments, input=stdin, catch_exceptions=False)
    assert result.exit_code != 70, result.stderr
    return CommandResult(result.exit_code, result.stdout, result.stderr)


def start_process(*positional, options=(), **flags):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    command = [sys.executable, "-m", "synergy_cli", *_build_arguments(positional, flags)]
    return subprocess.Popen(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, **(pipes | dict(options)))

"""Exit codes, and the one place where exceptions become messages."""

import logging
import os
import signal
import sys
import time
import traceback
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import wraps
from typing import Any

import typer

from synergy_cli.cli.display import print_stderr
from synergy_cli.core.errors import SynergyError

FORCE_EXIT_TIMEOUT_SECONDS = 2


class ExitCode(IntEnum):
    SUCCESS = 0
    FAILED = 1
    BAD_INPUT = 2
    INCOMPLETE = 3
    INTERNAL_ERROR = 70
    INTERRUPTED = 130


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_stderr(record.getMessage())


def handle_errors(command: Callable[..., ExitCode | None]) -> Callable[..., None]:
    """Wrap `command` so that its return value or exception becomes the exit code."""

    @wraps(command)
    def run(**options: Any) -> None:
        logger = logging.getLogger("synergy_cli")
        logger.addHandler(handler := _StderrHandler())
        try:
            exit_code = command(**options) or ExitCode.SUCCESS
            sys.stdout.flush()
        except SynergyError as error:
            print_stderr(f"Error: {error}")
            exit_code = ExitCode.BAD_INPUT
        except BrokenPipeError:
            discard_stdout()
            exit_code = ExitCode.SUCCESS
        except OSError as error:
            print_stderr(
                f"Error: {error.strerror or error}{f': {error.filename}' if error.filename else ''}. "
                "Check the path, its permissions and the free space, and run again."
            )
            exit_code = ExitCode.BAD_INPUT
        except MemoryError:
            print_stderr("Error: there is not enough memory. Use fewer rows or features, or lower `jobs` or `order`.")
            exit_code = ExitCode.BAD_INPUT
        except KeyboardInterrupt:
            print_stderr("Interrupted.")
            exit_code = ExitCode.INTERRUPTED
        except Exception:
            traceback.print_exc()
            print_stderr("This is a bug in synergy. Please report it with the traceback above.")
            exit_code = ExitCode.INTERNAL_ERROR
        finally:
            logger.removeHandler(handler)
        raise typer.Exit(exit_code)

    return run


def report_verdicts(verdicts: Sequence[dict[str, Any]], is_incomplete: bool) -> ExitCode:
    """Print the checks' verdicts, and return the exit code of the run."""
    for verdict in verdicts:
        first_line, *row_lines = verdict["message"].split("\n")
        print_stderr(f"Check {verdict['status']}: {verdict['name']} ({verdict['subject']}). {first_line}")
        for line in row_lines:
            print_stderr(f"  {line}")
    statuses = {verdict["status"] for verdict in verdicts}
    if statuses & {"error", "failed"}:
        return ExitCode.BAD_INPUT if "error" in statuses else ExitCode.FAILED
    return ExitCode.INCOMPLETE if is_incomplete or "undecided" in statuses else ExitCode.SUCCESS


def install_signal_handlers() -> None:
    """Raise KeyboardInterrupt on the first signal. Later ones would break cleanup, so they wait for a timeout."""
    signal_times: list[float] = []

    def handle_signal(*_: object) -> None:
        signal_times.append(time.monotonic())
        if len(signal_times) == 1:
            raise KeyboardInterrupt
        if signal_times[-1] - signal_times[0] > FORCE_EXIT_TIMEOUT_SECONDS:
            os._exit(ExitCode.INTERRUPTED)

    for signal_number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(signal_number) != signal.SIG_IGN:
            signal.signal(signal_number, handle_signal)


def discard_stdout() -> None:
    """Redirect a broken pipe to the null device, so that Python's final flush doesn't fail too."""
    os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())

"""Progress on standard error: a bar on a terminal, and one line per minute in a log."""

import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from synergy_cli.cli.display import create_console, format_duration, print_stderr
from synergy_cli.core.errors import SynergyError

if TYPE_CHECKING:
    from rich.progress import Progress

    from synergy_cli.results.block import ResultBatch
    from synergy_cli.runner.chunk_runner import ChunkRunner

BAR_DELAY_SECONDS = 0.9
"""A shorter run shows no bar, and doesn't import rich for one."""
BAR_INTERVAL_SECONDS = 0.2
LOG_INTERVAL_SECONDS = 60.0


class ProgressReporter:
    """Polls a runner from a background thread, so that a slow row doesn't block the updates."""

    def __init__(self, runner: ChunkRunner) -> None:
        self._runner = runner
        self._is_terminal = sys.stderr.isatty()
        self._is_finished = threading.Event()
        self._terminal_lock = threading.Lock()
        self._is_paused = False
        self._bar: Progress | None = None

    @contextmanager
    def show_progress(self) -> Iterator[None]:
        if not self._runner.job.dataset.is_streaming:
            threading.Thread(target=self._poll_runner, daemon=True).start()
        try:
            yield
        finally:
            self._is_finished.set()
            self._pause_bar()

    def pause_during(self, batches: Iterator[ResultBatch]) -> Iterator[ResultBatch]:
        """Yield `batches`, with the bar removed while the caller prints each to the same terminal."""
        for batch in batches:
            if sys.stdout.isatty():
                self._pause_bar()
            yield batch
            self._is_paused = False

    def _pause_bar(self) -> None:
        with self._terminal_lock:
            self._is_paused = True
            if self._bar:
                self._bar.stop()
                self._bar = None

    def _poll_runner(self) -> None:
        if self._is_finished.wait(BAR_DELAY_SECONDS if self._is_terminal else LOG_INTERVAL_SECONDS):
            return
        threading.Thread(target=self._count_rows, daemon=True).start()
        while not self._is_finished.wait(BAR_INTERVAL_SECONDS):
            if not self._is_terminal:
                print_stderr(self._format_status())
                self._is_finished.wait(LOG_INTERVAL_SECONDS)
                continue
            with self._terminal_lock:
                if not self._is_paused:
                    self._update_bar()

    def _count_rows(self) -> None:
        with suppress(SynergyError):  # the runner reports it
            self._runner.count_rows()

    def _update_bar(self) -> None:
        from rich.progress import BarColumn, Progress

        if self._bar is None:
            # rich redirects standard error, so that messages appear above the bar. Results bypass it.
            self._bar = Progress(
                BarColumn(30),
                "{task.description}",
                console=create_console(sys.stderr),
                auto_refresh=False,
                transient=True,
                redirect_stdout=False,
            )
            self._bar.add_task("", total=None)
            self._bar.start()
        self._bar.update(
            self._bar.task_ids[0],
            description=self._format_status(),
            completed=self._runner.progress,
            total=self._runner.total_row_count,
            refresh=True,
        )

    def _format_status(self) -> str:
        runner = self._runner
        total, elapsed = runner.total_row_count, time.monotonic() - runner.start_time
        if not total:
            return f"{runner.row_count:,} rows in {format_duration(elapsed)}"
        status = f"{runner.progress / total:.0%}, {runner.row_count:,} of {total:,} rows"
        if (computed_rows := runner.progress - runner.resumed_row_count) > 0:
            status += f", {format_duration(elapsed * (total - runner.progress) / computed_rows)} left"
        return f"{runner.stage}: {status}" if runner.stage else status

"""What every pass over chunks shares: the choice of executor, and the counts that show its progress."""

import time
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager
from itertools import islice
from typing import Any

from synergy_cli.core.parallel import map_ordered
from synergy_cli.runner.chunking import PlannedChunk
from synergy_cli.runner.executors.local_executor import open_local_executor
from synergy_cli.runner.job import Job
from synergy_cli.runner.task import ChunkExecutor

OVERRUN_FACTOR = 1.5


class ChunkRunner:
    """Its counts may be read from another thread."""

    def __init__(self, job: Job) -> None:
        self.job = job
        self._start_pass("", None)

    def _start_pass(self, stage: str, total_row_count: int | None) -> None:
        self.stage, self.total_row_count, self.start_time = stage, total_row_count, time.monotonic()
        self.row_count = self.resumed_row_count = 0
        self._pending_chunks: deque[PlannedChunk] = deque()
        self._pending_call_count = 0.0

    @property
    def progress(self) -> float:
        """The completed rows, plus a fraction of the pending rows that is estimated from their model calls."""
        pending = list(self._pending_chunks)
        # An adaptive engine that nears its expected calls may go on, as far as its budget.
        extrapolated_count = min(OVERRUN_FACTOR * self._pending_call_count, sum(chunk.max_calls for chunk in pending))
        expected_call_count = max(sum(chunk.calls for chunk in pending), extrapolated_count)
        fraction = self._pending_call_count / expected_call_count if expected_call_count else 0
        return self.row_count + sum(map(len, pending)) * min(fraction, 0.99)

    def count_rows(self) -> None:
        """Set `total_row_count`, where that takes a pass over the inputs."""

    def run_tasks(self, stage: str, chunks: Iterable[PlannedChunk], row_count: int) -> Iterator[Any]:
        """Yield the result of each chunk's `task`. The first runs alone, so that all threads share its precomputing."""
        self._start_pass(stage, row_count)
        pending = self._track_pending(chunks)
        with self._open_executor() as executor:
            for part in (islice(pending, 1), pending):
                for result in map_ordered(executor.submit, part, executor.max_pending):
                    self._complete_chunk()
                    yield result

    def _open_executor(self) -> AbstractContextManager[ChunkExecutor]:
        if self.job.spec.scheduler:
            from synergy_cli.runner.executors.dask_executor import open_dask_executor

            return open_dask_executor(self.job)
        return open_local_executor(self.job, self._count_calls)

    def _track_pending(self, chunks: Iterable[PlannedChunk]) -> Iterator[PlannedChunk]:
        for chunk in chunks:
            self._pending_chunks.append(chunk)
            yield chunk

    def _count_calls(self, call_count: int) -> None:
        self._pending_call_count += call_count

    def _complete_chunk(self) -> None:
        chunk = self._pending_chunks.popleft()
        self.row_count += len(chunk)
        self._pending_call_count = max(self._pending_call_count - chunk.calls, 0)

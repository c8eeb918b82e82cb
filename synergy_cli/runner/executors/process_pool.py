"""Worker processes for a long run on a small model, whose threads would contend for the interpreter lock.

Each worker is a ProcessPoolExecutor of its own, so that it gets the model once and can fail alone.
"""

import logging
import multiprocessing
import os
import signal
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from queue import Empty, SimpleQueue
from types import ModuleType

from synergy_cli.engines.planner import Planner
from synergy_cli.runner.chunking import PlannedChunk
from synergy_cli.runner.executors.worker_context import WorkerContext
from synergy_cli.runner.task import ChunkResult, process_chunk

log = logging.getLogger(__name__)
_main_module_lock = threading.Lock()
_worker_state: tuple[WorkerContext, Planner]


class ProcessPool:
    def __init__(self, context: WorkerContext, size: int) -> None:
        self._context = context
        self._executors: list[ProcessPoolExecutor] = []
        self._idle: SimpleQueue[ProcessPoolExecutor] = SimpleQueue()
        self._is_closed = False
        self._starter = threading.Thread(target=self._start_workers, args=(size,))
        self._starter.start()

    def process_chunk(self, chunk: PlannedChunk) -> ChunkResult | None:
        """Return None if no worker is idle, or if the worker dies. Raise any exception that it raises."""
        try:
            executor = self._idle.get_nowait()
        except Empty:
            return None
        try:
            result = executor.submit(_process_chunk, self._context.strip_baselines(chunk)).result()
        except BrokenProcessPool as error:
            self._warn_of_failure(error)
            return None
        self._idle.put(executor)
        return result

    def close(self) -> None:
        self._is_closed = True
        self._starter.join()
        for executor in self._executors:
            executor.kill_workers()

    def _start_workers(self, size: int) -> None:
        try:
            for _ in range(size):
                if self._is_closed:
                    return
                executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _exit_with_parent)
                self._executors.append(executor)
                # Workers inherit this thread's mask, so these reach only the parent, which kills them.
                signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT, signal.SIGTERM])
                with _hide_main_module_source():
                    load_future = executor.submit(_load_planner, self._context)
                # While this process holds the pipe's write end too, a worker that is killed in the middle
                # of sending a result leaves the executor blocked on the rest of it.
                executor._result_queue._writer.close()  # type: ignore[attr-defined]
                load_future.add_done_callback(partial(self._register_worker, executor))
        except (OSError, NotImplementedError) as error:  # for example, a system without POSIX semaphores
            self._warn_of_failure(error)

    def _register_worker(self, executor: ProcessPoolExecutor, load_future: Future[None]) -> None:
        if self._is_closed:
            return
        if error := load_future.exception():
            self._warn_of_failure(error)
        else:
            self._idle.put(executor)

    def _warn_of_failure(self, error: BaseException) -> None:
        if not self._is_closed:
            log.warning(f"A worker process failed, so a thread does its work. {type(error).__name__}: {error}")


@contextmanager
def _hide_main_module_source() -> Iterator[None]:
    """A spawned process runs the file of `__main__` again, which repeats a script that has no main guard."""
    with _main_module_lock:
        main_module, copy = sys.modules["__main__"], ModuleType("__main__")
        vars(copy).update(vars(main_module), __file__=None, __spec__=None)
        sys.modules["__main__"] = copy
        try:
            yield
        finally:
            sys.modules["__main__"] = main_module


def _exit_with_parent() -> None:
    """A worker would otherwise wait forever for the next task of a parent that was killed."""

    def wait_and_exit() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait_and_exit, daemon=True).start()


def _load_planner(context: WorkerContext) -> None:
    global _worker_state
    logging.disable()  # the parent has logged the same messages for its own Planner
    _worker_state = context, context.create_planner()


def _process_chunk(chunk: PlannedChunk) -> ChunkResult:
    context, planner = _worker_state
    result: ChunkResult = process_chunk(planner, context.restore_baselines(chunk))
    return result

"""Sharing work among threads. numpy, onnxruntime and polars all release the interpreter lock."""

import ctypes
import math
import os
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, wait
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path

SIGNAL_POLL_SECONDS = 0.2

_thread = threading.local()


def get_cpu_count(cgroup: Path = Path("/sys/fs/cgroup")) -> int:
    """Return the number of cores that this process may use, within a container's CPU limit."""
    count = os.process_cpu_count() or 1
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup 2, then 1
        with suppress(OSError, ValueError):
            quota, period = map(int, " ".join((cgroup / name).read_text() for name in files).split())
            if quota > 0:
                count = min(count, math.ceil(quota / period))
    return count


def release_free_memory() -> None:
    """Return the heap's free pages to the system, with glibc. It changes no setting of the allocator."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def tune_allocator() -> None:
    """Tune glibc's allocator once the model is loaded. Only for the command and for worker processes."""
    # What loading freed is of no use to other threads, and can be a third of the peak.
    release_free_memory()
    # Large arrays get fresh pages, whose faults take up to a third of a run, until a larger one has been
    # freed: see M_MMAP_THRESHOLD in mallopt(3). These zeros are never touched.
    bytes(2**25 - 2**16)


class ThreadPool:
    """Threads that run one chunk each. An idle thread takes items of another's `parallel_map`."""

    def __init__(self, size: int, on_calls: Callable[[int], None] = lambda calls: None) -> None:
        self.size = size
        self.on_calls = on_calls
        self.is_stopped = False
        self.executor = ThreadPoolExecutor(size, initializer=lambda: setattr(_thread, "pool", self))

    def submit[R](self, function: Callable[[], R], is_inline: bool = False) -> Future[R]:
        """A pool of size 1 runs `function` in the caller's thread, whose own settings a user's function may need."""
        if self.size > 1 and not is_inline:
            return self.executor.submit(function)
        future: Future[R] = Future()
        outer_pool, _thread.pool = getattr(_thread, "pool", None), self
        try:
            future.set_result(function())
        finally:
            _thread.pool = outer_pool
        return future

    def stop(self) -> None:
        self.is_stopped = True
        self.executor.shutdown(cancel_futures=True)


def map_ordered[T, R](submit: Callable[[T], Future[R]], items: Iterable[T], max_pending: int) -> Iterator[R]:
    """Yield the results of `items` in order, with at most `max_pending` pending, so memory stays bounded."""
    pending: deque[Future[R]] = deque()
    for item in items:
        pending.append(submit(item))
        if len(pending) > max_pending:
            yield wait_for_result(pending.popleft())
    while pending:
        yield wait_for_result(pending.popleft())


def wait_for_result[R](future: Future[R]) -> R:
    """polars sets SA_RESTART for SIGINT, so Ctrl-C doesn't interrupt a wait that has no timeout."""
    while isinstance(future, Future) and not future.done():
        wait([future], SIGNAL_POLL_SECONDS)
    return future.result()


def parallel_map[T, R](function: Callable[[T], R], items: Sequence[T]) -> list[R]:
    """Apply `function` to `items` on the calling thread and on idle pool threads. Preserve the order."""
    pool: ThreadPool | None = getattr(_thread, "pool", None)
    if pool is None or pool.size == 1 or len(items) < 2:
        return [function(item) for item in items]
    results: dict[int, R] = {}
    remaining = iter(range(len(items)))

    def process_items() -> None:
        for index in remaining:
            results[index] = function(items[index])

    # A cancelled task stays in the pool's queue until a thread is idle. Through a strong reference, it
    # would keep all of the caller's arrays alive until then.
    proxy = weakref.proxy(process_items)
    # The context holds numpy's error state.
    futures = [pool.executor.submit(copy_context().run, proxy) for _ in range(min(pool.size, len(items)) - 1)]
    try:
        process_items()
    finally:
        for future in futures:
            if not future.cancel():
                future.result()
    return [results[index] for index in range(len(items))]


def report_progress(calls: int = 0) -> None:
    """Report model calls for the progress bar, and raise CancelledError if the pool has stopped."""
    pool: ThreadPool | None = getattr(_thread, "pool", None)
    if pool is not None:
        if pool.is_stopped:
            raise CancelledError
        pool.on_calls(calls)

"""Runs chunks on this machine, in threads and optionally in worker processes."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager
from functools import lru_cache
from typing import TYPE_CHECKING

from threadpoolctl import ThreadpoolController

from synergy_cli.core import parallel
from synergy_cli.model.session import CPU_PROVIDERS
from synergy_cli.runner.chunking import CHUNK_FLOPS, PlannedChunk
from synergy_cli.runner.executors.worker_context import WorkerContext
from synergy_cli.runner.job import Job
from synergy_cli.runner.task import ChunkExecutor, ChunkResult, process_chunk

if TYPE_CHECKING:
    from synergy_cli.runner.executors.process_pool import ProcessPool

MIN_PROCESS_FLOPS = 1.5e11
"""About 3 s on one core. A worker process takes about 0.6 s to start, which a shorter run can't recover."""
MAX_PROCESS_COUNT = 15
PROCESS_BYTES = 150 * 2**20
"""The interpreter and the libraries of one worker process."""
MAX_MODEL_FLOPS = 2**18
"""A call of a larger network runs for milliseconds without the interpreter lock."""
MAX_MODEL_BYTES = 2**25
"""Each worker process holds a copy of the model."""
MAX_INLINE_FLOPS = 2e8
"""A first chunk below this runs in the calling thread. It may be the only one, and a thread takes long to start."""
LONG_CHUNK_FLOPS = 4 * CHUNK_FLOPS


def get_core_count(job: Job) -> int:
    """A Python function may not be thread-safe, so it gets one core unless `jobs` is set."""
    return min(job.spec.jobs or (1024 if job.file else 1), _get_cpu_count(os.process_cpu_count()))


@lru_cache(maxsize=1)
def _get_cpu_count(affinity_count: int | None) -> int:
    """Reading a container's limit would be a large part of one call of an Explainer."""
    return parallel.get_cpu_count()


@lru_cache(maxsize=1)
def _find_blas_libraries(module_count: int) -> ThreadpoolController:
    """The search takes milliseconds, so it is repeated only after an import, which may load another library."""
    return ThreadpoolController().select(user_api="blas")


def count_processes(job: Job, interpreter_flops: float) -> int:
    """Return the number of worker processes to start, given the planned work that holds the interpreter lock."""
    file, cost = job.file, job.planner.model.cost
    if (
        interpreter_flops < MIN_PROCESS_FLOPS
        or file is None
        or os.name != "posix"
        or tuple(job.spec.providers) != CPU_PROVIDERS
        or (cost.flops > MAX_MODEL_FLOPS and not cost.tree_count)
        or file.proto.ByteSize() + sum(array.nbytes for array in file.weights.values()) > MAX_MODEL_BYTES
    ):
        return 0
    from multiprocessing import current_process

    # A daemonic process, such as a worker of multiprocessing.Pool, may not have children.
    return 0 if current_process().daemon else min(get_core_count(job) - 1, MAX_PROCESS_COUNT)


@contextmanager
def open_local_executor(job: Job, on_calls: Callable[[int], None]) -> Iterator[ChunkExecutor]:
    """A thread passes its chunk to an idle worker process or computes it. Both give the same bytes."""
    thread_pool = parallel.ThreadPool(get_core_count(job), on_calls)
    process_pool: ProcessPool | None = None
    is_decided, is_first = False, True

    def dispatch_chunk(chunk: PlannedChunk) -> ChunkResult:
        # Idle threads can share the last long chunks, but only within this process.
        is_shared = chunk.flops > LONG_CHUNK_FLOPS and chunk.remaining_chunk_count < thread_pool.size // 2
        result = process_pool.process_chunk(chunk) if process_pool and not is_shared else None
        return result or process_chunk(job.planner, chunk)

    def submit(chunk: PlannedChunk) -> Future[ChunkResult]:
        nonlocal process_pool, is_decided, is_first
        if not is_decided and chunk.interpreter_flops >= MIN_PROCESS_FLOPS:
            is_decided = True
            if process_count := count_processes(job, chunk.interpreter_flops):
                from synergy_cli.runner.executors.process_pool import ProcessPool

                process_pool = ProcessPool(WorkerContext.from_job(job, chunk), process_count)
        is_inline, is_first = is_first and chunk.flops < MAX_INLINE_FLOPS, False
        return thread_pool.submit(lambda: dispatch_chunk(chunk), is_inline)

    # A Python function keeps its BLAS thread count if only one thread calls it.
    with _find_blas_libraries(len(sys.modules)).limit(limits=1 if job.file or thread_pool.size > 1 else None):
        try:
            yield ChunkExecutor(submit, 2 * thread_pool.size - 1 if thread_pool.size > 1 else 0)
        finally:
            thread_pool.is_stopped = True
            if process_pool:
                process_pool.close()
            thread_pool.stop()

"""Runs chunks on a Dask cluster. Workers receive the model once, through the scheduler."""

import asyncio
import logging
import threading
import uuid
from collections.abc import Iterator
from concurrent.futures import CancelledError
from contextlib import contextmanager, suppress
from types import SimpleNamespace
from typing import Any

from synergy_cli.core.errors import SynergyError, import_optional
from synergy_cli.engines.planner import Planner
from synergy_cli.runner.chunking import PlannedChunk
from synergy_cli.runner.executors.worker_context import WorkerContext
from synergy_cli.runner.job import Job
from synergy_cli.runner.task import ChunkExecutor, ChunkResult, process_chunk
from synergy_cli.version import __version__

CONNECT_TIMEOUT_SECONDS = 10
CHUNKS_PER_THREAD = 3
MAX_CACHED_PLANNERS = 4
CONNECTION_ERRORS = (OSError, CancelledError, asyncio.CancelledError)

log = logging.getLogger(__name__)
_planners: dict[str, Planner] = {}
_planner_lock = threading.Lock()


@contextmanager
def open_dask_executor(job: Job) -> Iterator[ChunkExecutor]:
    distributed, address = import_optional("distributed", "dask"), job.spec.scheduler
    token = uuid.uuid4().hex
    contexts: list[tuple[WorkerContext, Any]] = []

    @contextmanager
    def translate_errors() -> Iterator[None]:
        """Wrap only Dask's calls, since an OSError from the writer has a different cause."""
        try:
            yield
        except distributed.KilledWorker:
            raise SynergyError(
                f"The workers of the Dask scheduler at {address} died repeatedly on one chunk. "
                "Check their logs and memory limits, then run again with --resume."
            ) from None
        except (Exception, asyncio.CancelledError) as error:
            if client.status == "running" and not isinstance(error, CONNECTION_ERRORS):
                raise
            raise SynergyError(
                f"The connection to the Dask scheduler at {address} was lost, or it cancelled the tasks. "
                "Restart it, then run again with --resume."
            ) from None

    def submit(chunk: PlannedChunk) -> Any:
        with translate_errors():
            if not contexts:
                context = WorkerContext.from_job(job, chunk)
                # A task rather than scattered data, so that it outlives the worker that holds it.
                contexts.append((context, client.submit(_load_context, context, key=f"synergy-model-{token}")))
            context, context_future = contexts[0]
            wrapper = _OpaqueChunk(context.strip_baselines(chunk))
            future = client.submit(_process_chunk, token, context_future, wrapper, pure=False)
        return SimpleNamespace(result=translate_errors()(future.result))

    with _suppress_client_tracebacks():
        try:
            client = distributed.Client(address, timeout=CONNECT_TIMEOUT_SECONDS, set_as_default=False)
        except (OSError, ValueError) as error:
            raise SynergyError(
                f"No Dask scheduler answers at {address} ({error}). Start one, or correct `scheduler`."
            ) from None
        try:
            with translate_errors():
                thread_count = sum(client.nthreads().values())
            if not thread_count:
                log.warning(f"The scheduler at {address} has no workers yet. Waiting for one.")
            yield ChunkExecutor(submit, CHUNKS_PER_THREAD * max(thread_count, 2))
        finally:
            # The results have all arrived, or another exception is propagating.
            with suppress(*CONNECTION_ERRORS):
                client.close()


@contextmanager
def _suppress_client_tracebacks() -> Iterator[None]:
    """Dask's client logs each failed attempt to reconnect, in addition to the error that it raises."""

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno < logging.ERROR and not record.exc_info

    loggers = [logging.getLogger(f"distributed.{name}") for name in ("client", "batched", "core")]
    for logger in loggers:
        logger.addFilter(is_shown)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_shown)


class _OpaqueChunk:
    """Hides a chunk from Dask, which would traverse a dataclass's fields in search of futures."""

    def __init__(self, chunk: PlannedChunk) -> None:
        self.chunk = chunk


def _load_context(context: WorkerContext) -> WorkerContext:
    return context


def _process_chunk(token: str, context: WorkerContext, wrapper: _OpaqueChunk) -> ChunkResult:
    if context.version != __version__:
        raise SynergyError(f"A worker has synergy {__version__}, not {context.version}. Install one version.")
    with _planner_lock:
        if token not in _planners:
            for stale_token in list(_planners)[: 1 - MAX_CACHED_PLANNERS]:
                del _planners[stale_token]
            _planners[token] = context.create_planner()
        planner = _planners[token]
    result: ChunkResult = process_chunk(planner, context.restore_baselines(wrapper.chunk))
    return result

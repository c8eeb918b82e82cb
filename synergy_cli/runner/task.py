"""The task that an executor runs for each chunk."""

from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from synergy_cli.engines.planner import Planner
from synergy_cli.results.block import ResultBatch, assemble_batch
from synergy_cli.runner.checks import evaluation
from synergy_cli.runner.chunk_explainer import explain_chunk
from synergy_cli.runner.chunking import PlannedChunk


@dataclass(frozen=True)
class ChunkResult:
    batch: ResultBatch
    check_statistics: list[evaluation.CheckStatistics]
    """They cover each check's sets, whether or not the spec selects them."""


@dataclass(frozen=True)
class ChunkExecutor:
    submit: Callable[[PlannedChunk], Future[Any]]
    max_pending: int
    """The number of chunks to submit before awaiting the first."""


def process_chunk(planner: Planner, chunk: PlannedChunk) -> Any:
    """Return the result of the chunk's own `task`, or else a ChunkResult."""
    if chunk.task:
        return chunk.task(planner, chunk.inputs)
    groups = explain_chunk(planner, chunk)
    return ChunkResult(
        assemble_batch(chunk.inputs.features, groups), evaluation.collect_statistics(planner, chunk, groups)
    )

"""Splitting the rows into chunks of about equal FLOPs. The boundaries never depend on the cores or the clock."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Ints, join_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.inputs import InputBatch
from synergy_cli.data.dataset import Chunk
from synergy_cli.data.tabular.rows import RowKeys
from synergy_cli.engines.planner import Planner
from synergy_cli.runner.job import Job

CHUNK_FLOPS = 6e9
MAX_BUFFERED_CHUNKS = 64
MIN_ENGINE_FRACTION = 0.1
"""With less of its work outside the model, a thread seldom holds the interpreter lock."""


@dataclass(frozen=True)
class PlannedChunk(Chunk):
    engine_indices: Ints | None = None
    """[valid row, method]: see `Planner.choose_engines`."""
    calls: float = 0
    """The expected model calls."""
    max_calls: float = 0
    remaining_chunk_count: int = 0
    """How many more chunks have already been read."""
    flops: float = 0
    interpreter_flops: float = 0
    """Over all rows that have been read so far: the planned work that contends for the interpreter lock."""
    task: Callable[[Planner, InputBatch], Any] | None = None
    """What to compute in place of the explanations. It is pickled for Dask."""


def iter_planned_chunks(job: Job, dataset_chunks: Iterable[Chunk] | None = None) -> Iterator[PlannedChunk]:
    """Yield the chunks. Raise SynergyError if no row differs from the baseline, if possible before the first."""
    buffered: list[PlannedChunk] = []
    has_valid_row, has_active_feature = False, job.spec.shard is not None or job.dataset.allows_baseline_rows
    for chunk in _split_chunks(job, dataset_chunks or job.dataset.iter_chunks()):
        has_valid_row = has_valid_row or len(chunk.inputs) > 0
        has_active_feature = has_active_feature or chunk.inputs.has_active_feature()
        buffered.append(chunk)
        if has_active_feature or job.dataset.is_streaming or len(buffered) > MAX_BUFFERED_CHUNKS:
            yield from buffered
            buffered = []
    if has_valid_row and not has_active_feature:
        raise SynergyError(
            "No row differs from the baseline, so every value would be 0. Choose another `baseline`: "
            "the mean or median of a single row is that row."
        )
    yield from buffered


def _merge_chunks(job: Job, dataset_chunks: Iterable[Chunk]) -> Iterator[tuple[Chunk, int]]:
    """Concatenate consecutive chunks up to the engines' `count_chunk_rows`, and yield that count with each."""
    pending: list[Chunk] = []
    min_row_count, baselines = 1, None
    for chunk in dataset_chunks:
        if chunk.inputs.baselines is not baselines:
            if pending:
                yield _concatenate_chunks(pending), min_row_count
            pending, min_row_count = [], 1
            if len(chunk.inputs) and job.dataset.features is not None:
                min_row_count, baselines = _count_chunk_rows(job, chunk.inputs), chunk.inputs.baselines
        pending.append(chunk)
        if job.dataset.is_streaming or sum(map(len, pending)) >= min_row_count:
            yield _concatenate_chunks(pending), min_row_count
            pending = []
    if pending:
        yield _concatenate_chunks(pending), min_row_count


def _count_chunk_rows(job: Job, inputs: InputBatch) -> int:
    row = inputs.take_rows(slice(1))
    try:
        return min(item.engine.count_chunk_rows(row, item.method_orders) for item in job.planner.assign_engines(row))
    except SynergyError:  # reported when the chunk is planned
        return 1


def _concatenate_chunks(chunks: list[Chunk]) -> Chunk:
    if len(chunks) == 1:
        return chunks[0]
    keys = RowKeys.concatenate([chunk.keys for chunk in chunks])
    rows = join_rows([chunk.inputs.rows for chunk in chunks])
    return Chunk(keys, replace(chunks[0].inputs, rows=rows, positions=keys.positions[keys.is_valid]))


def _split_chunks(job: Job, dataset_chunks: Iterable[Chunk]) -> Iterator[PlannedChunk]:
    has_planned_chunk, interpreter_flops = False, 0.0
    for chunk, min_row_count in _merge_chunks(job, dataset_chunks):
        calls, flops, max_calls = costs = np.zeros((3, len(chunk)))
        flops += job.planner.metadata_flops
        engine_indices = None
        if len(chunk.inputs):
            is_valid = chunk.keys.is_valid
            try:
                engine_indices = job.planner.choose_engines(chunk.inputs)
                costs[:, is_valid] = job.planner.estimate_cost(chunk.inputs, engine_indices)
                has_planned_chunk = True
                interpreter_flops += _count_interpreter_flops(job, chunk.inputs, engine_indices, calls, flops[is_valid])
            except SynergyError as error:
                # A row with features of its own, such as a long text, may be the only one that is too expensive.
                if job.dataset.features is not None or not has_planned_chunk:
                    raise
                chunk.keys.error_messages[is_valid] = str(error)
                chunk = Chunk(chunk.keys, replace(chunk.inputs.take_rows(slice(0)), features=(), feature_index={}))
        cumulative_flops = np.cumsum(flops)
        count = min(max(len(chunk) // min_row_count, 1), int(np.ceil(cumulative_flops[-1] / CHUNK_FLOPS)))
        boundaries = np.searchsorted(cumulative_flops - flops / 2, np.arange(1, count) * cumulative_flops[-1] / count)
        spans = list(pairwise(np.unique([0, *boundaries, len(chunk)]).tolist()))
        valid_offsets = np.append(0, np.cumsum(chunk.keys.is_valid))
        for number, (start, stop) in enumerate(spans, 1):
            rows = slice(valid_offsets[start], valid_offsets[stop])
            yield PlannedChunk(
                chunk.keys.take_rows(slice(start, stop)),
                chunk.inputs if len(spans) == 1 else chunk.inputs.take_rows(rows),
                engine_indices=None if engine_indices is None else engine_indices[rows],
                calls=float(calls[start:stop].sum()),
                max_calls=float(max_calls[start:stop].sum()),
                remaining_chunk_count=len(spans) - number,
                flops=float(flops[start:stop].sum()),
                interpreter_flops=interpreter_flops,
            )


def _count_interpreter_flops(job: Job, inputs: InputBatch, engine_indices: Ints, calls: Array, flops: Array) -> float:
    """Return the engines' FLOPs, or 0 if the model or the writer limits the throughput."""
    writer_flops = float(job.planner.estimate_writing_flops(inputs, engine_indices).sum())
    engine_flops = float(flops.sum()) - writer_flops
    non_model_flops = engine_flops - calls.sum() * job.planner.model.cost.scale_to_inputs(inputs.rows).flops
    is_contended = non_model_flops > MIN_ENGINE_FRACTION * engine_flops
    return engine_flops if is_contended and engine_flops > writer_flops else 0

"""What a job would do and cost, for --dry-run. All inputs are read and validated."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from synergy_cli.runner.chunk_explainer import explain_chunk
from synergy_cli.runner.chunking import PlannedChunk, iter_planned_chunks
from synergy_cli.runner.job import Job

TRIAL_FLOPS = 2e10
"""A chunk up to this size is timed whole. Of a larger one, only a batch of model calls is."""


@dataclass
class EngineUsage:
    engine: str
    methods: list[str]
    reason: str
    rejected_engines: list[str]
    terms: list[dict[str, Any]]
    warning: str | None = None
    """That of the first row that has one."""
    row_count: int = 0
    model_calls: float = 0
    max_calls_per_row: float = 0
    memory_bytes: float = 0
    max_values_per_row: int = 0
    """Written, over the methods and targets."""


@dataclass
class DryRunReport:
    row_count: int = 0
    error_messages: list[str] = field(default_factory=list)
    """The first few."""
    unreadable_row_count: int = 0
    feature_count: int = 0
    engine_usages: list[EngineUsage] = field(default_factory=list)
    core_seconds: float = 0
    interpreter_flops: float = 0
    """See `PlannedChunk`."""

    def to_json(self) -> dict[str, Any]:
        """Return the fields of `--dry-run --format json`."""
        return {
            "rows": self.row_count,
            "faults": self.error_messages,
            "unreadable_rows": self.unreadable_row_count,
            "features": self.feature_count,
            "stages": [
                {
                    "engine": usage.engine,
                    "methods": usage.methods,
                    "reason": usage.reason,
                    "passed_over": usage.rejected_engines,
                    "terms": usage.terms,
                    "warning": usage.warning,
                    "rows": usage.row_count,
                    "model_calls": usage.model_calls,
                    "most_calls_per_row": usage.max_calls_per_row,
                    "most_values_per_row": usage.max_values_per_row,
                    "memory_bytes": usage.memory_bytes,
                }
                for usage in self.engine_usages
            ],
            "core_seconds": self.core_seconds,
        }


def build_dry_run_report(job: Job) -> DryRunReport:
    report, usages = DryRunReport(), dict[tuple[str, ...], EngineUsage]()
    flops, trial_flops, trial_chunk = 0.0, 0.0, None
    for chunk in iter_planned_chunks(job):
        report.row_count += len(chunk)
        report.interpreter_flops = chunk.interpreter_flops
        report.feature_count = max(report.feature_count, chunk.inputs.feature_count)
        unreadable = chunk.keys.take_rows(~chunk.keys.is_valid)
        report.unreadable_row_count += len(unreadable)
        report.error_messages += [
            f"Row {row}: {message}"
            for row, message in zip(unreadable.positions[:5], unreadable.error_messages, strict=False)
        ][: 5 - len(report.error_messages)]
        chunk_flops = 0.0
        for assignment in job.planner.assign_engines(chunk.inputs, chunk.engine_indices) if len(chunk.inputs) else ():
            inputs, engine = chunk.inputs.take_rows(assignment.row_indices), assignment.engine
            methods = [method_order.method.name for method_order in assignment.method_orders]
            if (key := (engine.name, *methods)) not in usages:
                rejected_engines = job.planner.list_rejected_engines(inputs.take_rows(slice(1)), assignment)
                terms = engine.describe_terms(inputs, assignment.method_orders)
                usages[key] = EngineUsage(engine.name, methods, engine.reason, rejected_engines, terms)
            usage, cost = usages[key], engine.estimate_cost(inputs, assignment.method_orders)
            usage.row_count += len(inputs)
            usage.warning = usage.warning or next(iter(engine.list_warnings(inputs, assignment.method_orders)), None)
            usage.model_calls += float(cost.calls.sum())
            usage.max_calls_per_row = max(usage.max_calls_per_row, float(cost.call_limits.max()))
            usage.memory_bytes = max(usage.memory_bytes, float(cost.memory_bytes))
            usage.max_values_per_row = max(
                usage.max_values_per_row, job.planner.count_row_values(inputs, assignment)[1]
            )
            chunk_flops += float(cost.flops.sum())
        flops += chunk_flops
        if not trial_chunk and chunk.inputs.has_active_feature():
            trial_chunk, trial_flops = chunk, chunk_flops
    report.engine_usages = list(usages.values())
    report.core_seconds = flops * _measure_seconds_per_flop(job, trial_chunk, trial_flops) if trial_chunk else 0.0
    return report


def _measure_seconds_per_flop(job: Job, chunk: PlannedChunk, flops: float) -> float:
    planner, model = job.planner, job.planner.model
    if flops <= TRIAL_FLOPS:
        return _measure_seconds(lambda: explain_chunk(planner, chunk)) / flops
    point_count, run_batch = model.create_trial(job.dataset.probes)
    return _measure_seconds(run_batch) / (point_count * model.cost.flops)


def _measure_seconds(function: Callable[[], object]) -> float:
    """Time the second call, as the first fills caches, unless the first takes over a second."""
    for _ in range(2):
        start = time.perf_counter()
        function()
        if (seconds := time.perf_counter() - start) > 1:
            break
    return seconds

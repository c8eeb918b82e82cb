"""One row of a tree model, without the chunking, executor and journal that would take longer than its explanation."""

from typing import Any

from synergy_cli.data.tabular.dataset import TabularDataset
from synergy_cli.engines.registry import ENGINES
from synergy_cli.runner.chunking import PlannedChunk
from synergy_cli.runner.job import Job

MAX_BASELINE_COUNT = 16
"""With more, one row is worth sharing among threads."""
MAX_FLAT_LENGTH = 2**12
TREE_ENGINE_INDEX = list(ENGINES).index("tree")


def plan_single_row(job: Job) -> PlannedChunk | None:
    """Return the job's only chunk, or None unless it is one readable row in memory that the tree engine explains."""
    spec, dataset = job.spec, job.dataset
    if not (isinstance(dataset, TabularDataset) and job.planner.model.cost.tree_count and is_one_row(spec.inputs)):
        return None
    if spec.rows or spec.ids or spec.shard or spec.expected_output or spec.out or spec.resume or spec.scheduler:
        return None
    [rows, *others] = dataset.reader.iter_batches(reopen=True)
    if others or len(rows) > 1 or rows.keys.error_messages[0] or len(dataset.empty_batch.weights) > MAX_BASELINE_COUNT:
        return None
    inputs = dataset.build_input_batch(rows)
    engine_indices = job.planner.choose_engines(inputs)
    return PlannedChunk(rows.keys, inputs, engine_indices) if (engine_indices == TREE_ENGINE_INDEX).all() else None


def is_one_row(inputs: Any) -> bool:
    """A quick test, which may also pass several rows of one column."""
    if shape := getattr(inputs, "shape", None):
        return bool(shape[0] == 1 or (len(shape) == 1 and shape[0] <= MAX_FLAT_LENGTH))
    if isinstance(inputs, list) and len(inputs) == 1 and isinstance(inputs[0], list | dict):
        return True
    values = inputs.values() if isinstance(inputs, dict) else inputs if isinstance(inputs, list) else ()
    return 0 < len(values) <= MAX_FLAT_LENGTH and any(isinstance(value, int | float) for value in values)

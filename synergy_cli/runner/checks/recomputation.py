"""Computing the sets that a check reads, where the spec's selection has let an engine omit them."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from synergy_cli.core.arrays import split_range
from synergy_cli.core.errors import SynergyError
from synergy_cli.data.dataset import Chunk
from synergy_cli.engines.planner import Planner
from synergy_cli.results.block import ExplanationGroup
from synergy_cli.runner.chunk_explainer import explain_chunk
from synergy_cli.runner.chunking import CHUNK_FLOPS, PlannedChunk


def is_complete(planner: Planner, group: ExplanationGroup) -> bool:
    """Return whether `group` holds every set that is not exactly zero."""
    spec = planner.spec
    has_filter = spec.involving or spec.sets or spec.across or spec.min_size > 1
    return group.computed.members is None or not (has_filter or np.any(group.computed.max_omitted))


def get_complete_groups(
    planner: Planner, chunk: Chunk, groups: Sequence[ExplanationGroup], **keys: Any
) -> tuple[Sequence[ExplanationGroup], bool]:
    """Return groups for the same rows that cover the selection `keys`, and True. If none can, `groups` and False."""
    if all(is_complete(planner, group) for group in groups):
        return groups, True
    planner, row_keys = planner.replace_selection(**keys), chunk.keys.take_rows(chunk.keys.is_valid)
    try:
        row_flops = planner.resize_for_inputs(chunk.inputs).estimate_cost(chunk.inputs)[1].max()
    except SynergyError:
        return groups, False
    recomputed = [
        group
        for rows in split_range(len(row_keys), int(CHUNK_FLOPS / row_flops))
        for group in explain_chunk(planner, PlannedChunk(row_keys.take_rows(rows), chunk.inputs.take_rows(rows)))
    ]
    return (recomputed, True) if _count_explained(recomputed) >= _count_explained(groups) else (groups, False)


def _count_explained(groups: Sequence[ExplanationGroup]) -> int:
    return sum(len(group.metadata) for group in groups if group.order > 0)

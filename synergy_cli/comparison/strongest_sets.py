"""The sets that a summary table shows. It is built for each of up to thousands of targets, so this avoids queries."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from synergy_cli.comparison.summary import GroupSummary

Entry = dict[str, Any]
"""A row of `GroupSummary.sets`."""


@dataclass(frozen=True)
class StrongestSets:
    by_size: dict[int, list[Entry]]
    """Ascending in size, and descending in `mean_abs`. Each entry is from the group in which that is largest."""
    entries_by_group: list[dict[int, Entry]]
    """Each group's entries of those sets, by `set`."""
    weaker_count: int
    insignificant_count: int


def select_strongest_sets(groups: Sequence[GroupSummary], top: int) -> StrongestSets:
    """Select the `top` sets of each size that are significant in any of `groups`."""
    hashes, sizes, magnitudes, is_significant = (
        np.concatenate([group.sets[name].to_numpy() for group in groups])
        for name in ("set", "size", "mean_abs", "is_significant")
    )
    ranked, set_count = np.flatnonzero(is_significant), len(hashes)
    if len(groups) > 1:  # a single group is already sorted, and lists each set once
        ranked, set_count = ranked[np.argsort(-magnitudes[ranked], kind="stable")], len(np.unique(hashes))
        ranked = ranked[np.sort(np.unique(hashes[ranked], return_index=True)[1])]
    selected = {size: ranked[sizes[ranked] == size][:top] for size in np.unique(sizes[ranked]).tolist()}
    shown = np.concatenate([ranked[:0], *selected.values()])
    indices = np.flatnonzero(np.isin(hashes, hashes[shown]))
    entries, entries_by_group, offset = dict[int, Entry](), [], 0
    for group in groups:
        group_indices = indices[(offset <= indices) & (indices < offset + len(group.sets))]
        rows = group.sets[group_indices - offset].to_dicts()
        entries |= zip(group_indices.tolist(), rows, strict=True)
        entries_by_group.append({row["set"]: row for row in rows})
        offset += len(group.sets)
    by_size = {size: [entries[index] for index in size_indices] for size, size_indices in selected.items()}
    return StrongestSets(by_size, entries_by_group, len(ranked) - len(shown), set_count - len(ranked))

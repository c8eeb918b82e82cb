"""The sets that can have a non-zero value: those whose features all lie on one path of one tree."""

from collections.abc import Callable, Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from math import comb

import numpy as np

from synergy_cli.core.arrays import Bools, Ints
from synergy_cli.core.members import deduplicate_sets, join_members
from synergy_cli.core.selection import Selection
from synergy_cli.engines.tree.set_index import SetIndex
from synergy_cli.engines.tree.tree_paths import TreePaths

MAX_SETS = 2**22
MAX_LISTED_MEMBERS = 2**25
"""The sets with their repeats, times the largest size: what listing them has to sort."""
MAX_PENDING_SETS = 2**20


def count_path_sets(split_counts: Iterable[int], sizes: Sequence[int]) -> int:
    """Return a bound on the sets of `sizes`, if `split_counts`[i] splits have i other features above them."""
    return sum(count * comb(above, size - 1) for above, count in enumerate(split_counts) for size in sizes)


@lru_cache(maxsize=4)
def index_selected_sets(selection: Selection, feature_count: int, order: int) -> SetIndex:
    """Return the index of every set that matches the filter. The forests of all targets share it."""
    return SetIndex(selection.list_sets(feature_count, order), feature_count)


def list_path_sets(
    iter_groups: Callable[[], Iterable[TreePaths]], selection: Selection, sizes: Sequence[int]
) -> Ints | None:
    """Return [set, width]: the sets of `sizes` that match the filter, or None above the limits."""

    def find_listed_splits(paths: TreePaths) -> Bools:
        is_involved = selection.involving is None or np.isin(paths.features, selection.involving).any(axis=1)
        is_listed: Bools = paths.is_new & is_involved
        return is_listed

    split_counts = (np.bincount(paths.slot_count[find_listed_splits(paths)] - 1).tolist() for paths in iter_groups())
    listed_counts = accumulate(count_path_sets(counts, sizes) for counts in split_counts)
    if any(count * max(sizes, default=0) > MAX_LISTED_MEMBERS for count in listed_counts):
        return None
    members: Ints = np.empty((0, 1), np.int32)
    pending: list[Ints] = []
    for paths in iter_groups():
        is_listed = find_listed_splits(paths)
        for size in sizes:
            for sets in paths.iter_path_sets(is_listed, size):
                sets.sort(axis=1)
                pending.append(sets[(sets[:, 0] >= 0) & selection.match_sets(sets)])
                if sum(map(len, pending)) > MAX_PENDING_SETS:
                    members, pending = deduplicate_sets(join_members([members, *pending]))[0], []
                    if len(members) > MAX_SETS:
                        return None
    return deduplicate_sets(join_members([members, *pending]))[0]

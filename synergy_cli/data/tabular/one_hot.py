"""Detects groups of one-hot encoded columns."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from synergy_cli.core.arrays import Bools, Ints, Tensors, count_rows
from synergy_cli.data.tabular.column_mapping import InputLayout
from synergy_cli.data.tabular.rows import concatenate_numbers

FLAG_PREFIXES = ("is", "has")
MIN_ROWS_WITHOUT_NAMES = 20
"""In fewer rows, unrelated columns look one-hot by chance."""
PREFIX_END = re.compile(r"(?<=[^\W_])[_=:.\- ]")


def find_one_hot_groups(layout: InputLayout, batches: Iterable[Tensors]) -> dict[str, list[int]]:
    """Return group name → element indices, in column order.

    A group is binary columns that share a prefix and are never 1 together, or that are adjacent and sum to 1.
    """
    names = layout.names
    binary_elements, is_hot = _read_binary_columns(len(names), batches)
    if len(binary_elements) < 2:
        return {}
    hot_by_element = dict(zip(binary_elements.tolist(), is_hot.T, strict=True))
    groups = dict(_group_by_prefix(names, hot_by_element, len(is_hot))) if layout.has_names else {}
    if len(is_hot) >= MIN_ROWS_WITHOUT_NAMES:
        is_ungrouped = ~np.isin(binary_elements, [element for members in groups.values() for element in members])
        for members in _group_adjacent(binary_elements[is_ungrouped], is_hot[:, is_ungrouped]):
            groups[f"{names[members[0]]}…{names[members[-1]]}"] = members
    reserved_names = {*names, *layout.spans}
    ordered = sorted(groups.items(), key=lambda group: group[1][0])
    return {f"{name} (one-hot)" if name in reserved_names else name: members for name, members in ordered}


def _read_binary_columns(element_count: int, batches: Iterable[Tensors]) -> tuple[Ints, Bools]:
    """Return the elements that are always 0, 1 or missing, and a mask [row, binary element] of the ones."""
    candidates: Ints = np.arange(element_count)
    hot_batches: list[Bools] = []
    has_value = np.zeros(element_count, bool)
    for batch in filter(count_rows, batches):
        numbers = concatenate_numbers(batch, np.inf)
        is_missing, is_hot = np.isnan(numbers), numbers == 1
        has_value |= ~is_missing.all(axis=0)
        is_binary = (is_missing | is_hot | (numbers == 0)).all(axis=0)[candidates]
        candidates = candidates[is_binary]
        if len(candidates) < 2:
            break
        hot_batches = [*(hot[:, is_binary] for hot in hot_batches), is_hot[:, candidates]]
    if len(candidates) < 2 or not hot_batches:
        return candidates[:0], np.zeros((0, 0), bool)
    return candidates[has_value[candidates]], np.concatenate(hot_batches)[:, has_value[candidates]]


def _group_by_prefix(
    names: Sequence[str], hot_by_element: dict[int, Bools], row_count: int
) -> Iterator[tuple[str, list[int]]]:
    by_prefix = defaultdict(list)
    for element, name in enumerate(names):
        for match in PREFIX_END.finditer(name):
            by_prefix[name[: match.start()]].append(element)
    ungrouped = set(hot_by_element)
    for prefix, siblings in sorted(by_prefix.items(), key=lambda item: len(item[0])):
        members = [element for element in siblings if element in hot_by_element]
        if len(members) < 2 or not ungrouped.issuperset(members) or prefix.casefold() in FLAG_PREFIXES:
            continue
        if len(members) < len(siblings) and row_count < MIN_ROWS_WITHOUT_NAMES:
            continue  # such as feature_3 and feature_7 among continuous feature_*
        if np.sum([hot_by_element[element] for element in members], axis=0).max() == 1:
            ungrouped.difference_update(members)
            prefixes = (names[members[0]][: match.start()] for match in PREFIX_END.finditer(names[members[0]]))
            yield max((other for other in prefixes if set(members) <= set(by_prefix[other])), key=len), members


def _group_adjacent(binary_elements: Ints, is_hot: Bools) -> Iterator[list[int]]:
    hot_counts = is_hot.sum(axis=0)
    totals = np.append(0, hot_counts.cumsum())
    start = 0
    while start < len(binary_elements):
        # A one-hot code has as many ones as there are rows.
        stop = int(np.searchsorted(totals, totals[start] + len(is_hot)))
        is_one_hot = (
            stop < len(totals)
            and totals[stop] - totals[start] == len(is_hot)
            and binary_elements[stop - 1] - binary_elements[start] == stop - 1 - start
            and np.count_nonzero(hot_counts[start:stop]) > 1
            and is_hot[:, start:stop].any(axis=1).all()
        )
        if is_one_hot:
            yield binary_elements[start:stop].tolist()
        start = stop if is_one_hot else start + 1

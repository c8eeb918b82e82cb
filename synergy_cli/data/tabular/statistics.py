"""Baselines computed from the data: a mean, a median, or a sample. Memory use is independent of the row count."""

import tempfile
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import closing
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, Tensors, count_rows, join_rows, split_range, take_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.data.tabular.column_mapping import InputLayout
from synergy_cli.data.tabular.rows import concatenate_numbers, create_zero_tensors, list_columns

MEDIAN_BLOCK_ELEMENTS = 2**20


def compute_statistic_row(
    kind: str, batches: Iterable[Tensors], layout: InputLayout, is_categorical: Bools, groups: Sequence[Ints]
) -> Tensors:
    """Return the mean or median (`kind`) of each element, but the mode of a category or a one-hot group."""
    mode_elements = np.flatnonzero(is_categorical | np.array([dtype.kind in "Ob" for dtype in layout.dtypes]))
    value_counts: dict[int, Counter[Any]] = {element: Counter() for element in mode_elements.tolist()}
    pattern_counts = {index: np.zeros(len(group) + 1) for index, group in enumerate(groups)}
    row_count = 0
    with closing(_MedianAccumulator() if kind == "median" else _MeanAccumulator()) as accumulator:
        for tensors in filter(count_rows, batches):
            row_count += count_rows(tensors)
            numbers = concatenate_numbers(tensors, np.nan).astype(np.float64)
            numbers[np.isinf(numbers)] = np.nan
            accumulator.add(numbers)
            columns = list_columns(tensors) if value_counts else []
            for element, counter in value_counts.items():
                counter.update(value for value in columns[element].tolist() if value == value and value != "")
            for index in list(pattern_counts):
                if (counts := _count_patterns(numbers[:, groups[index]])) is None:
                    del pattern_counts[index]
                else:
                    pattern_counts[index] += counts
        if not row_count:
            raise SynergyError(f"No row of the inputs can be read, so they have no {kind}. Correct them.")
        row = accumulator.compute_result().astype(object)
    for element, dtype in enumerate(layout.dtypes):
        if element in value_counts:
            ranked = sorted(value_counts[element].items(), key=lambda item: (-item[1], item[0]))
            row[element] = ranked[0][0] if ranked else "" if dtype.hasobject else np.nan
        elif dtype.kind in "iu":
            row[element] = round(row[element])
    for index, counts in pattern_counts.items():
        row[groups[index]] = np.arange(len(groups[index])) == counts.argmax()
    baseline = create_zero_tensors(layout, 1)
    for name, span in layout.spans.items():
        baseline[name].reshape(-1)[:] = row[span]
    return baseline


def _count_patterns(group: Floats) -> Array | None:
    """Count the rows in which each column is 1, then the all-zero rows. Return None unless `group` is one-hot."""
    complete_rows = group[~np.isnan(group).any(axis=1)]
    if not len(complete_rows) or not np.isin(complete_rows, (0, 1)).all() or complete_rows.sum(axis=1).max() > 1:
        return None
    return np.append(complete_rows.sum(axis=0), len(complete_rows) - complete_rows.sum())


class _MeanAccumulator:
    def __init__(self) -> None:
        self.sums: Any = 0.0
        self.counts: Any = 0
        self.offset: Floats | None = None

    def add(self, numbers: Floats) -> None:
        # Summed as differences from the first row, so that a constant column stays exactly constant.
        self.offset = np.nan_to_num(numbers[0]) if self.offset is None else self.offset
        self.sums += np.nansum(numbers - self.offset, axis=0)
        self.counts += (~np.isnan(numbers)).sum(axis=0)

    def compute_result(self) -> Floats:
        mean: Floats = self.offset + self.sums / np.where(self.counts, self.counts, np.nan)
        return mean

    def close(self) -> None:
        pass


class _MedianAccumulator:
    """Spools the batches to disk in column-major order, and reads back a few columns at a time."""

    def __init__(self) -> None:
        self.file = tempfile.TemporaryFile()  # noqa: SIM115
        self.batches: list[tuple[int, int]] = []
        """The file offset and row count of each."""
        self.width = 0

    def add(self, numbers: Floats) -> None:
        self.batches.append((self.file.tell(), len(numbers)))
        self.width = numbers.shape[1]
        self.file.write(numbers.T.tobytes())

    def compute_result(self) -> Floats:
        medians = np.empty(self.width)
        for span in split_range(self.width, MEDIAN_BLOCK_ELEMENTS // sum(count for _, count in self.batches)):
            columns = np.concatenate([self._read_columns(*batch, span) for batch in self.batches], axis=1)
            columns.sort(axis=1)
            value_counts = (~np.isnan(columns)).sum(axis=1, keepdims=True)
            middle_indices = np.hstack([(value_counts - 1) // 2, value_counts // 2])
            medians[span] = np.take_along_axis(columns, middle_indices, 1).mean(axis=1)
        return medians

    def _read_columns(self, offset: int, row_count: int, span: slice) -> Floats:
        self.file.seek(offset + 8 * row_count * span.start)
        return np.frombuffer(self.file.read(8 * row_count * (span.stop - span.start))).reshape(-1, row_count)

    def close(self) -> None:
        self.file.close()


def sample_rows(batches: Iterable[Tensors], size: int, seed: int) -> Tensors:
    """Draw up to `size` rows uniformly, in input order, by reservoir sampling with random sort keys."""
    rng = np.random.default_rng(seed)
    reservoir: list[Tensors] = []
    sort_keys: Floats = np.empty(0)
    for batch in batches:
        sort_keys = np.append(sort_keys, rng.random(count_rows(batch)))
        selected = np.sort(np.argsort(sort_keys)[:size])
        reservoir, sort_keys = [take_rows(join_rows([*reservoir, batch]), selected)], sort_keys[selected]
    if not len(sort_keys):
        raise SynergyError("No row of the inputs can be read, so there is nothing to sample. Correct them.")
    return reservoir[0]

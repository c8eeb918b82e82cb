"""One pass over the inputs in bounded memory: value counts of selected input elements, and a sample of rows."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Array, Ints, Tensors, count_rows, flatten_rows
from synergy_cli.data.tabular.column_mapping import InputLayout
from synergy_cli.data.tabular.dataset import TabularDataset
from synergy_cli.data.tabular.rows import RowSelector
from synergy_cli.data.tabular.statistics import sample_rows

MAX_COMBINATIONS = 2**12
MAX_SAMPLE_ROWS, MAX_SAMPLE_ELEMENTS = 10_000, 2**22

InputElement = tuple[str, int]
"""The name of a model input, and an index into its flattened row."""


def locate_elements(layout: InputLayout, indices: Ints) -> list[InputElement]:
    """Convert ascending `indices` into the concatenation of all inputs to the elements of each input."""
    return [
        (name, index - span.start)
        for name, span in layout.spans.items()
        for index in indices[(span.start <= indices) & (indices < span.stop)].tolist()
    ]


@dataclass(frozen=True)
class ValueCombinations:
    """A table of the values that `elements` take together."""

    elements: Sequence[InputElement]
    columns: Sequence[Array]
    """For each element, [combination], in the model's dtype."""

    @classmethod
    def from_tensors(cls, tensors: Tensors, elements: Sequence[InputElement]) -> ValueCombinations:
        return cls(elements, [flatten_rows(tensors[name])[:, index] for name, index in elements])

    def __len__(self) -> int:
        return len(self.columns[0]) if self.columns else 1

    def select_rows(self, indices: Array | slice) -> ValueCombinations:
        return ValueCombinations(self.elements, [column[indices] for column in self.columns])

    def write_into(self, tensors: Tensors, rows: Array | slice, combination_indices: Ints | int) -> None:
        for (name, index), column in zip(self.elements, self.columns, strict=True):
            flatten_rows(tensors[name])[rows, index] = column[combination_indices]


class ValueCounter:
    """Counts the value combinations of `elements` up to MAX_COMBINATIONS, and tracks a single element's range."""

    def __init__(self, elements: Sequence[InputElement]) -> None:
        self.elements = elements
        self.is_complete = True
        """Whether every row is counted."""
        self.low, self.high, self.has_missing = np.inf, -np.inf, False
        self._counts: list[pl.DataFrame] = []
        self._dtypes: list[np.dtype[np.generic]] = []

    def add(self, tensors: Tensors) -> None:
        columns = ValueCombinations.from_tensors(tensors, self.elements).columns
        if len(columns) == 1 and columns[0].dtype.kind in "fiu":
            finite = columns[0][np.isfinite(columns[0])]
            self.has_missing |= bool(np.isnan(columns[0]).any())
            if len(finite):
                self.low, self.high = min(self.low, finite.min()), max(self.high, finite.max())
        if self.is_complete and columns:
            self._dtypes = [column.dtype for column in columns]
            frame = pl.DataFrame({str(index): _to_series(column) for index, column in enumerate(columns)})
            counts = pl.concat([*self._counts, frame.with_columns(count=pl.lit(1, pl.Int64))])
            self._counts = [counts.group_by(frame.columns).sum()]
            self.is_complete = len(self._counts[0]) <= MAX_COMBINATIONS

    def get_counts(self) -> tuple[ValueCombinations, Ints]:
        """Return the combinations in ascending order, and the row count of each."""
        if not self.elements:
            return ValueCombinations([], []), np.ones(1, int)
        *series, counts = self._counts[0].sort(pl.exclude("count"))
        columns = [column.to_numpy().astype(dtype) for column, dtype in zip(series, self._dtypes, strict=True)]
        return ValueCombinations(self.elements, columns), counts.to_numpy()


def _to_series(column: Array) -> pl.Series:
    if column.dtype.hasobject:
        return pl.Series(column.tolist(), dtype=pl.String)
    return pl.Series(column.astype(np.float64) if column.dtype.kind == "f" else column)


class DataProfile:
    """Reads `dataset` once, updating `counters` and drawing a seeded sample of its rows."""

    def __init__(self, dataset: TabularDataset, counters: Sequence[ValueCounter]) -> None:
        self.row_count = self.unreadable_row_count = 0
        sample_size = int(np.clip(MAX_SAMPLE_ELEMENTS // len(dataset.feature_index), 2, MAX_SAMPLE_ROWS))
        self.sample = sample_rows(self._scan_rows(dataset, counters), sample_size, dataset.spec.seed)

    def _scan_rows(self, dataset: TabularDataset, counters: Sequence[ValueCounter]) -> Iterator[Tensors]:
        selector, max_length = RowSelector(dataset.spec.rows, None), 0
        for batch in dataset.reader.iter_batches(selector.end):
            max_length = max(max_length, int(batch.keys.positions[-1]) + 1)
            selected = batch.take_rows(selector.select_rows(batch.keys.positions)) if dataset.spec.rows else batch
            tensors = selected.get_valid_tensors()
            self.row_count += count_rows(tensors)
            self.unreadable_row_count += len(selected) - count_rows(tensors)
            if count_rows(tensors):
                for counter in counters:
                    counter.add(tensors)
                yield tensors
        selector.validate_ranges(max_length)

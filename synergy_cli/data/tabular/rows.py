"""Batches of rows in the model's dtypes, and row selection by `rows`, `ids` and `shard`."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import compress
from typing import Any

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Array, Bools, Ints, Tensors, flatten_rows, join_rows, take_rows
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.data.formats.number_parsing import Notation, apply_notation
from synergy_cli.data.formats.raw_table import FileError, RawBatch, RawTable
from synergy_cli.data.tabular.column_mapping import ColumnBinding, InputLayout
from synergy_cli.data.tabular.conversion import CategoryNormalizer, cast_numbers, convert_matrix, to_matrix

FILE_ERROR_POSITION = -1
"""The position of the placeholder row for an unreadable file."""
MAX_POSITION = 2**62
MAX_STACKED_ROWS = 256


@dataclass(frozen=True)
class RowKeys:
    """Each row's identity in a result, and its error message or None. All fields have shape [row]."""

    sources: Array
    positions: Ints
    ids: Array
    error_messages: Array
    expected_outputs: Array
    """The text in the `expected_output` column."""

    @classmethod
    def from_positions(cls, source: str, positions: Ints) -> RowKeys:
        return cls(np.full(len(positions), source, object), positions, *np.full((3, len(positions)), None))

    @classmethod
    def concatenate(cls, parts: Sequence[RowKeys]) -> RowKeys:
        return cls(*map(np.concatenate, zip(*(vars(keys).values() for keys in parts), strict=True)))

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def is_valid(self) -> Bools:
        is_valid: Bools = np.equal(self.error_messages, np.array(None))
        return is_valid

    def take_rows(self, rows: Array | slice) -> RowKeys:
        return RowKeys(*(column[rows] for column in vars(self).values()))


@dataclass(frozen=True)
class RowBatch:
    keys: RowKeys
    tensors: Tensors
    """The values of invalid rows are undefined."""

    def __len__(self) -> int:
        return len(self.keys)

    def take_rows(self, rows: Array | slice) -> RowBatch:
        return RowBatch(self.keys.take_rows(rows), take_rows(self.tensors, rows))

    def get_valid_tensors(self) -> Tensors:
        is_valid = self.keys.is_valid
        return self.tensors if is_valid.all() else take_rows(self.tensors, is_valid)

    @staticmethod
    def concatenate_batches(batches: Sequence[RowBatch]) -> RowBatch:
        if len(batches) == 1:
            return batches[0]
        keys = RowKeys.concatenate([batch.keys for batch in batches])
        return RowBatch(keys, join_rows([batch.tensors for batch in batches]))


def create_zero_tensors(layout: InputLayout, row_count: int) -> dict[str, Array]:
    """Text inputs are filled with empty strings."""
    return {
        item.name: np.full(
            (row_count, *(length or 0 for length in item.shape)), "" if item.dtype.hasobject else 0, item.dtype
        )
        for item in layout.inputs
    }


def list_columns(tensors: Tensors) -> list[Array]:
    """Return one array of shape [row] per element."""
    return [column for tensor in tensors.values() for column in flatten_rows(tensor).T]


def concatenate_numbers(tensors: Tensors, text_value: float) -> Array:
    """Return all inputs as one matrix [row, element], with `text_value` for text elements."""
    matrices = [
        np.full(flat.shape, text_value) if flat.dtype.hasobject else flat
        for flat in map(flatten_rows, tensors.values())
    ]
    return matrices[0] if len(matrices) == 1 else np.concatenate(matrices, axis=1)


def read_rows(
    table: RawTable,
    layout: InputLayout,
    bindings: list[ColumnBinding],
    normalizers: Sequence[CategoryNormalizer],
    id_column: int | None = None,
    expected_column: int | None = None,
) -> Iterator[RowBatch]:
    dtypes = {binding.column: layout.dtypes[binding.first_element] for binding in bindings}
    numeric_columns = [column for column, dtype in dtypes.items() if not dtype.hasobject]
    column_types = {column: dtype.kind == "f" for column, dtype in dtypes.items()}
    column_types |= {column: False for column in (id_column, expected_column) if column is not None}
    start = 0
    for batch in table.read_batches(column_types):
        if batch.row_count:
            keys = RowKeys.from_positions(table.name, np.arange(start, start + batch.row_count))
            notation = _detect_notation(table, batch, numeric_columns)
            if id_column is not None:
                keys.ids[:] = _get_texts(batch, id_column).to_list()
            if expected_column is not None:
                keys.expected_outputs[:] = apply_notation(_get_texts(batch, expected_column), notation).to_list()
            tensors = _convert_batch(batch, layout, bindings, normalizers, notation)
            keys.error_messages[list(batch.error_messages)] = list(batch.error_messages.values())
            yield RowBatch(keys, tensors)
            start += batch.row_count
    if not start:
        raise FileError(f"{table.name} has no rows. Give a table with at least one.")


def _get_texts(batch: RawBatch, column: int) -> pl.Series:
    return pl.Series(to_matrix(batch.columns[column], 1, numeric=False)[0]).str.strip_chars()


def _detect_notation(table: RawTable, batch: RawBatch, numeric_columns: list[int]) -> Notation:
    columns = (batch.columns[column] for column in numeric_columns)
    if texts := [column for column in columns if isinstance(column, pl.Series) and column.dtype == pl.String]:
        table.detector.observe_numbers(joined := pl.concat(texts))
        table.detector.record_assumption(joined)
    return table.detector.notation


def _convert_batch(
    batch: RawBatch,
    layout: InputLayout,
    bindings: list[ColumnBinding],
    normalizers: Sequence[CategoryNormalizer],
    notation: Notation,
) -> Tensors:
    """Convert `batch` to model inputs, and add conversion errors to `batch.error_messages`."""
    tensors = create_zero_tensors(layout, batch.row_count)
    if len(tensors) == 1 and (numbers := _stack_numbers(batch, bindings, len(layout.names))) is not None:
        [(name, tensor)] = tensors.items()
        if tensor.dtype.kind == "f" and not (cast := cast_numbers(numbers, tensor.dtype))[1]:
            return {name: cast[0].reshape(tensor.shape)}
    for item, span in zip(layout.inputs, layout.spans.values(), strict=True):
        flat = tensors[item.name].reshape(batch.row_count, -1)
        for binding in bindings:
            offset, width = binding.first_element, binding.width
            if offset >= span.stop or offset + width <= span.start:
                continue
            matrix, width_errors = to_matrix(batch.columns[binding.column], width, not item.dtype.hasobject)
            for row, message in width_errors.items():
                batch.error_messages.setdefault(row, message)
            start, stop = max(span.start, offset), min(span.stop, offset + width)
            if stop - start < width:  # the column spans several inputs
                elements = np.arange(start, stop) - offset
                flat_indices = (np.arange(batch.row_count)[:, None] * width + elements).ravel()
                matrix = matrix[flat_indices] if isinstance(matrix, pl.Series) else matrix[:, elements]
            values, errors = convert_matrix(matrix, item.dtype, normalizers[start:stop], notation)
            flat[:, start - span.start : stop - span.start] = values
            for row, (element, message) in errors.items():
                batch.error_messages.setdefault(row, f"{layout.names[start + element]}: {message}.")
    return tensors


def _stack_numbers(batch: RawBatch, bindings: list[ColumnBinding], element_count: int) -> Array | None:
    """Return [row, element] if each element has its own array of numbers, as converting each one has a fixed cost."""
    columns: list[Any] = [batch.columns[binding.column] for binding in bindings]
    is_stackable = len(columns) == element_count and batch.row_count <= MAX_STACKED_ROWS
    if is_stackable and all(
        isinstance(item, np.ndarray) and item.ndim == 1 and item.dtype.kind in "fiub" for item in columns
    ):
        return np.ascontiguousarray(np.array(columns).T)
    return None


def coalesce_batches(batches: Iterable[RowBatch], min_row_count: int) -> Iterator[RowBatch]:
    """Concatenate consecutive batches until they have `min_row_count` rows. The last result may have fewer."""
    pending: list[RowBatch] = []
    row_count = 0
    for batch in batches:
        pending.append(batch)
        row_count += len(batch)
        if row_count >= min_row_count:
            yield RowBatch.concatenate_batches(pending)
            pending, row_count = [], 0
    if pending:
        yield RowBatch.concatenate_batches(pending)


class RowSelector:
    """`rows` selects positions within each file, and `ids` among those. `shard` then partitions them round-robin."""

    def __init__(self, rows: str | None, shard: str | None, ids: Iterable[str] = ()) -> None:
        self._is_matched = dict.fromkeys(map(str.strip, ids), False)
        self.ranges = [_parse_range(text) for text in (rows or ":").split(",")]
        self.end = max(stop for _, stop in self.ranges)
        self.shard_number, self.shard_count = map(int, (shard or "1/1").split("/"))
        self.selected_count = 0

    def select_rows(self, positions: Ints, ids: Sequence[str | None] | Array = ()) -> Bools:
        is_selected = positions == FILE_ERROR_POSITION
        for start, stop in self.ranges:
            is_selected |= (start <= positions) & (positions < stop)
        if self._is_matched:
            is_selected &= np.fromiter(map(self._is_matched.__contains__, ids), bool) | (
                positions == FILE_ERROR_POSITION
            )
            self._is_matched |= {name: True for name in compress(ids, is_selected) if name is not None}
        ranks = self.selected_count + np.cumsum(is_selected) - 1
        self.selected_count += int(is_selected.sum())
        is_in_shard: Bools = is_selected & (ranks % self.shard_count == self.shard_number - 1)
        return is_in_shard

    def validate_ranges(self, max_row_count: int) -> None:
        """Raise SynergyError if a range starts past the end of the longest file, or no row had one of `ids`."""
        if absent := [name for name, is_matched in self._is_matched.items() if not is_matched]:
            raise SynergyError(
                f"`ids`: no selected row has {format_names(absent, 5)} in the column that `id` names. "
                "Correct `ids`, or set `id`."
            )
        for start, _ in self.ranges:
            if start >= max_row_count > 0:
                raise SynergyError(
                    f"`rows` asks for row {start:,}, but the inputs have {max_row_count:,}, counted from 0. Correct it."
                )


def _parse_range(text: str) -> tuple[int, int]:
    start_text, colon, stop_text = text.partition(":")
    start = int(start_text or 0)
    stop = int(stop_text or MAX_POSITION) if colon else start + 1
    if stop <= start:
        raise SynergyError(f"`rows`: the range {text} selects no row, as the end is excluded. Increase the end.")
    return min(start, MAX_POSITION), min(stop, MAX_POSITION)

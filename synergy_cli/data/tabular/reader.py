"""Reads one or more tables or arrays as model inputs."""

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from copy import copy
from dataclasses import replace
from itertools import chain, islice
from math import prod

import numpy as np

from synergy_cli.core.arrays import Tensors
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.data.formats.raw_table import BLOCK_ELEMENTS, FileError, ParseHints, RawTable, normalize_name
from synergy_cli.data.formats.sources import DataSource, FileSource, expand_paths
from synergy_cli.data.tabular.column_mapping import (
    InputLayout,
    find_columns,
    find_key_column,
    get_model_column_names,
    resolve_layout,
)
from synergy_cli.data.tabular.encoders import CategoryEncoders
from synergy_cli.data.tabular.rows import (
    FILE_ERROR_POSITION,
    RowBatch,
    RowKeys,
    coalesce_batches,
    create_zero_tensors,
    read_rows,
)
from synergy_cli.model.signature import Signature
from synergy_cli.spec.loader import is_table_name

MIN_SAMPLE_ROWS = 1000
SAMPLE_BATCH_COUNT = 8

log = logging.getLogger(__name__)


class TableReader:
    """The first readable source determines `layout`, and all other sources must match it."""

    layout: InputLayout
    encoders: CategoryEncoders
    _headerless_source: str | None
    skipped_row_count = 0

    def __init__(
        self,
        sources: Sequence[DataSource],
        signature: Signature,
        features: list[str] | None,
        id_name: str | None,
        expected_name: str | None = None,
        side_columns: Mapping[str, str] = {},
    ) -> None:
        """`side_columns` maps spec keys, such as `label`, to columns that are read apart from the model's."""
        self.sources, self.id_name, self.expected_name = sources, id_name, expected_name
        model_names = get_model_column_names(signature.inputs, signature.feature_names)
        names = [*(features or model_names or ()), *filter(None, (id_name, expected_name)), *side_columns.values()]
        self.side_columns = dict(side_columns)
        categories = frozenset(map(normalize_name, signature.vocabulary))
        self.hints = ParseHints(signature.inputs, frozenset(map(normalize_name, names)), categories=categories)

        def initialize_layout(table: RawTable) -> None:
            if not _has_extra_columns(
                signature, table, {*self._find_reserved(table), *self._find_side_columns(table, "by")}
            ):
                self.side_columns.pop("by", None)  # it is one of the model's columns
            reserved = [*self._find_reserved(table), *self._find_side_columns(table)]
            self.layout = resolve_layout(signature.inputs, model_names, features, table, reserved)
            self.encoders = CategoryEncoders(signature, self.layout)
            is_positional = not (table.has_names or table.shapes or self.layout.column_indices)
            self._headerless_source = table.name if is_positional and source.path else None
            if table.units:
                log.warning(f"Skipped the units under the header of {table.name}: {format_names(table.units, 6)}.")

        errors = []
        for source in sources:
            batches = self._read_source(source, initialize_layout)
            try:
                self.first_batch = next(batches)
            except FileError as error:
                errors.append(error)
            else:
                self._open_iterators = {source: chain([self.first_batch], batches)}
                return
        raise errors[0]

    def with_sources(self, sources: Sequence[DataSource]) -> TableReader:
        """Return a reader of other sources with the same `layout`."""
        reader = copy(self)
        reader.sources, reader._open_iterators = sources, {}
        return reader

    def warn_column_order(self) -> None:
        if self._headerless_source:
            log.warning(f"{self._headerless_source} has no column names, so its columns are taken by position.")
        if self.layout.order_source:
            log.warning(
                f"The model doesn't name its columns, so they are taken in the order of {self.layout.order_source}: "
                f"{format_names(self.layout.names, 6)}. Set `features` to specify the order."
            )

    def iter_batches(self, end: int | None = None, reopen: bool = False) -> Iterator[RowBatch]:
        """Yield each source's batches until one reaches position `end`.

        An unreadable source yields one row with the error message, unless it is the only source.
        """
        for source in self.sources:
            try:
                for batch in (None if reopen else self._open_iterators.pop(source, None)) or self._read_source(source):
                    yield batch
                    if end is not None and batch.keys.positions[-1] + 1 >= end:
                        break
                source.verify_unchanged()
            except FileError as error:
                if len(self.sources) == 1:
                    raise
                keys = RowKeys.from_positions(source.name, np.array([FILE_ERROR_POSITION]))
                keys.error_messages[0] = str(error)
                yield RowBatch(keys, create_zero_tensors(self.layout, 1))

    def iter_sample(self) -> Iterator[Tensors]:
        """Yield the valid rows of the first batches (one batch of a pipe), regardless of `rows` and `shard`."""
        yield self.first_batch.get_valid_tensors()
        if not any(source.is_single_pass for source in self.sources):
            batches = (item for item in self.iter_batches(reopen=True) if item.keys.positions[0] != FILE_ERROR_POSITION)
            yield from map(RowBatch.get_valid_tensors, islice(batches, 1, SAMPLE_BATCH_COUNT))

    def iter_valid_tensors(self) -> Iterator[Tensors]:
        """Yield all valid rows in a separate pass, for computing a baseline."""
        self.skipped_row_count, example = 0, ""
        for batch in self.iter_batches(reopen=True):
            invalid = batch.keys.take_rows(~batch.keys.is_valid)
            if len(invalid) and not example:
                example = f"row {invalid.positions[0]} of {invalid.sources[0]}. {invalid.error_messages[0]}"
            self.skipped_row_count += len(invalid)
            yield batch.get_valid_tensors()
        if example:
            log.warning(f"The baseline leaves out the unreadable rows ({self.skipped_row_count:,}), such as {example}")

    def read_baseline(self, source: DataSource, optional: frozenset[int]) -> Iterator[RowBatch]:
        """A baseline needs no columns for `id`, `expected_output` or the `optional` elements."""
        hints = replace(self.hints, names=self.hints.names | set(map(normalize_name, self.layout.names)))
        with source.open(hints) as table:
            names = [
                name
                for name in (self.id_name, self.expected_name, *self.side_columns.values())
                if name and name not in self.layout.names
            ]
            reserved, columns = find_columns(replace(table, skipped_columns=frozenset()), names), table.data_columns
            if not table.has_names and not table.shapes and len(columns) > len(self.layout.names):
                reserved = [column for index, column in enumerate(columns) if str(index) in names]
            bindings = self.layout.bind_columns(table, reserved, optional)
            batches = read_rows(table, self.layout, bindings, self.encoders.normalizers)
            yield from self._validate_categories(source, batches, optional)

    def _find_reserved(self, table: RawTable) -> tuple[int | None, int | None]:
        return find_key_column(table, "id", self.id_name), find_key_column(table, "expected_output", self.expected_name)

    def _find_side_columns(self, table: RawTable, skipped_key: str = "") -> list[int | None]:
        return [find_key_column(table, key, name) for key, name in self.side_columns.items() if key != skipped_key]

    def _read_source(self, source: DataSource, on_open: Callable[[RawTable], None] | None = None) -> Iterator[RowBatch]:
        with source.open(self.hints) as table:
            if on_open:
                on_open(table)
            id_column, expected_column = self._find_reserved(table)
            bindings = self.layout.bind_columns(table, (id_column, expected_column, *self._find_side_columns(table)))
            if any(binding.column == expected_column for binding in bindings):
                raise SynergyError(
                    f"`expected_output` is '{self.expected_name}', which is an input of the model. "
                    "Set it to the column of the source model's predictions."
                )
            batches = read_rows(table, self.layout, bindings, self.encoders.normalizers, id_column, expected_column)
            yield from self._validate_categories(source, batches)

    def _validate_categories(
        self, source: DataSource, batches: Iterator[RowBatch], optional: frozenset[int] = frozenset()
    ) -> Iterator[RowBatch]:
        """Yield `batches`, with the first ones coalesced into a sample whose categories are validated."""
        row_count = 1 if source.is_streaming else min(MIN_SAMPLE_ROWS, BLOCK_ELEMENTS // len(self.layout.names))
        sample = next(coalesce_batches(batches, row_count))
        if self.expected_name is None:  # `expected_output` validates every row's prediction instead
            self.encoders.validate_categories(source.name, sample.get_valid_tensors(), optional)
        yield sample
        yield from batches


def _has_extra_columns(signature: Signature, table: RawTable, reserved: set[int | None]) -> bool:
    """Whether the model has a fixed width, and `table` has more columns than that besides `reserved`."""
    shapes = [item.shape for item in signature.inputs]
    width = sum(prod(length or 0 for length in shape) for shape in shapes)
    return not any(None in shape for shape in shapes) and len(set(table.data_columns) - reserved) > width


def get_features_file(features: list[str] | None) -> FileSource | None:
    if features and len(features) == 1 and is_table_name(features[0]):
        return FileSource(expand_paths("features", features[0])[0])
    return None


def read_features(features: list[str] | None, *reserved_names: str | None) -> list[str] | None:
    """Return `features`, or the column names in the file that it refers to."""
    if (file := get_features_file(features)) is None:
        return features
    with file.open(ParseHints()) as table:
        names = [table.header[column] for column in table.data_columns]
        if len(names) == 1:  # a JSON list, or one name per line
            for batch in table.read_batches({0: False}):
                names += np.ravel(np.array(list(batch.columns[0]), object)).tolist()
    names = [str(name) for name in names if name and name not in reserved_names]
    if not names:
        raise SynergyError(f"`features`: {file.name} has no header. Add the column names to it.")
    return names

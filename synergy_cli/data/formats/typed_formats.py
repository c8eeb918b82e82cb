"""Formats with typed columns: Parquet, arrays and data frames."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Array, split_range
from synergy_cli.data.formats.raw_table import (
    BLOCK_ELEMENTS,
    ColumnTypes,
    FileError,
    ParseHints,
    RawBatch,
    RawTable,
    create_raw_table,
    get_batch_size,
)

MAX_BOXED_ROWS = 64


def open_frame(name: str, frame: pl.DataFrame | pl.LazyFrame) -> RawTable:
    schema = frame.collect_schema()
    names = schema.names()
    nested_columns = [column for column, dtype in enumerate(schema.dtypes()) if dtype in (pl.List, pl.Array)]
    first_row = frame.lazy().select(pl.nth(nested_columns)).head(1).collect()
    shapes = {names.index(column.name): np.shape(np.array(column.to_list(), object))[1:] for column in first_row}

    def read_batches(column_types: ColumnTypes) -> Iterator[RawBatch]:
        size, subset = get_batch_size(shapes, column_types), frame.select(pl.nth(list(column_types)))
        batches = (
            subset.iter_slices(size) if isinstance(subset, pl.DataFrame) else subset.collect_batches(chunk_size=size)
        )
        for batch in batches:
            yield RawBatch(len(batch), dict(zip(column_types, batch.get_columns(), strict=True)))

    default_names = [f"column_{index}" for index in range(len(names))]
    header = [""] * len(names) if names == default_names else names
    return replace(create_raw_table(name, header, read_batches), shapes=shapes)


def open_parquet(name: str, path: Path) -> RawTable:
    return open_frame(name, pl.scan_parquet(path.resolve(), glob=False, hive_partitioning=False, low_memory=True))


def read_pandas(frame: Any, id_column: str | None) -> tuple[list[str], list[Array]]:
    """Return the header and the columns."""
    if frame.ndim == 1:  # one row, such as frame.mean()
        frame = frame.to_frame().T
    if id_column is not None and id_column in frame.index.names and id_column not in frame.columns:
        frame = frame.reset_index(id_column)
    header, dtypes = list(map(str, frame.columns.tolist())), frame.dtypes.tolist()
    is_plain = [isinstance(dtype, np.dtype) and dtype.kind in "fiub" for dtype in dtypes]
    # pandas takes 20 µs to return each column, so a frame of one dtype or of few rows is converted as a whole.
    if all(is_plain) and len(set(dtypes)) == 1:
        return header, list(frame.to_numpy().T)
    matrix = frame.to_numpy(object) if len(frame) <= MAX_BOXED_ROWS else None
    return header, [
        (frame.iloc[:, index].to_numpy() if matrix is None else matrix[:, index].astype(dtypes[index]))
        if is_plain[index]
        else frame.iloc[:, index].to_numpy(object, na_value=None)
        for index in range(len(header))
    ]


def open_arrays(name: str, load: Callable[[], Mapping[str, Array]], hints: ParseHints) -> RawTable:
    """Open named arrays, or one named "". `load` runs for each batch, so that a memory map releases its pages."""
    shapes = {key: array.shape for key, array in load().items()}
    is_row = any(hints.is_single_row(key, shape) for key, shape in shapes.items())
    return open_columns(name, list(shapes), lambda: [array[None] if is_row else array for array in load().values()])


def open_columns(name: str, header: list[str], load: Callable[[], list[Array]]) -> RawTable:
    arrays = load()
    if len(lengths := sorted({len(array) for array in arrays})) != 1:
        raise FileError(f"{name} needs one or more arrays, all with the same number of rows. Row counts: {lengths}.")
    shapes = {column: array.shape[1:] for column, array in enumerate(arrays) if array.ndim > 1}
    width = sum(array[:1].size for array in arrays)

    def read_batches(column_types: ColumnTypes) -> Iterator[RawBatch]:
        for rows in split_range(lengths[0], BLOCK_ELEMENTS // max(width, 1)):
            loaded = load()
            yield RawBatch(rows.stop - rows.start, {column: np.array(loaded[column][rows]) for column in column_types})

    return replace(create_raw_table(name, header, read_batches), shapes=shapes)


def open_npy(name: str, path: Path, hints: ParseHints) -> RawTable:
    def load_arrays() -> dict[str, Array]:
        array = np.load(path, mmap_mode="r", allow_pickle=False)
        return {field: array[field] for field in array.dtype.names} if array.dtype.names else {"": array}

    return open_arrays(name, load_arrays, hints)


def open_npz(name: str, path: Path, hints: ParseHints) -> RawTable:
    with np.load(path, allow_pickle=False) as archive:
        arrays = dict(archive)
    if len(arrays) == 1 and len(hints.inputs) < 2 and (array := next(iter(arrays.values()))).ndim > 1:
        arrays = {"": array}
    return open_arrays(name, lambda: arrays, hints)

"""JSON, JSON Lines, and values inline in a spec."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import polars as pl

from synergy_cli.core.arrays import split_range
from synergy_cli.data.formats.raw_table import (
    BLOCK_BYTES,
    ColumnTypes,
    FileError,
    ParseHints,
    RawBatch,
    RawTable,
    Shape,
    create_raw_table,
    get_batch_size,
    normalize_name,
)

SMALL_BLOCK_LINES = 64
"""Up to this many lines, the json module is faster than polars."""
VERBATIM_VALUE = rb'\s*:\s*(?:"|(?:0|-?[1-9]\d{0,17})\s*[,}])'


@dataclass(frozen=True)
class _InvalidRecord:
    error_message: str


def open_values(name: str, value: Any, hints: ParseHints) -> RawTable:
    records = _to_records(value, hints)
    table, keys = _infer_table(name, records)
    slices = split_range(len(records), get_batch_size(table.shapes, range(len(table.header))))
    return replace(table, read_batches=lambda types: (_build_batch(records[rows], keys, types) for rows in slices))


def open_json(name: str, stream: io.BufferedReader, hints: ParseHints, size: int, max_size: int) -> RawTable:
    """Read `stream` as JSON Lines, unless its first line is invalid and it is one JSON document.

    `size` is the stream's length in bytes, or 0 if that is unknown.
    """
    start = b""
    while not start.strip() and (line := stream.readline(max_size)):
        start = line.removeprefix(b"\xef\xbb\xbf")
    first = _parse_line(start, hints)
    if first and isinstance(first[0], _InvalidRecord) and not name.endswith((".jsonl", ".ndjson")):
        if size > max_size or len(start := start + stream.read(max_size + 1 - len(start))) > max_size:
            raise FileError(f"{name} is over {max_size >> 30} GiB, too large for JSON. Save it as JSON Lines.")
        try:
            return open_values(name, json.loads(start), hints)
        except (json.JSONDecodeError, RecursionError) as error:
            if not start.startswith(b'{"'):
                raise FileError(f"{name} is not valid JSON. Correct it: {error}") from None
    blocks = _iter_line_blocks(start, stream)
    first_blocks: list[bytes] = []
    sample: list[Any] = []
    while all(isinstance(record, _InvalidRecord) for record in sample) and (block := next(blocks, b"")):
        first_blocks.append(block)
        sample = _parse_lines(block.split(b"\n", SMALL_BLOCK_LINES)[:SMALL_BLOCK_LINES], hints)
    table, keys = _infer_table(name, sample)

    def read_batches(column_types: ColumnTypes) -> Iterator[RawBatch]:
        for block in chain(first_blocks, blocks):
            batch = None if keys is None or table.shapes else _parse_with_polars(block, keys, column_types)
            yield batch or _build_batch(_parse_lines(block.splitlines(), hints), keys, column_types)

    return replace(table, read_batches=read_batches)


def _parse_with_polars(block: bytes, keys: list[str], column_types: ColumnTypes) -> RawBatch | None:
    """Return None if `block` is small, or if the result could differ from the json module's."""
    line_count = block.count(b"\n") + (not block.endswith(b"\n"))
    # polars reformats 1.0 and true in a text column, so its values must be strings or integers.
    patterns = (_get_key_pattern(keys[column]) for column, is_float in column_types.items() if not is_float)
    if line_count > SMALL_BLOCK_LINES and all(len(re.findall(pattern, block)) == line_count for pattern in patterns):
        with suppress(pl.exceptions.PolarsError):
            schema = {keys[column]: pl.Float64 if is_float else pl.String for column, is_float in column_types.items()}
            frame = pl.read_ndjson(block, schema=schema)
            if len(frame) == line_count and not any(frame.null_count().row(0)):
                return RawBatch(line_count, {column: frame[keys[column]] for column in column_types})
    return None


def _get_key_pattern(key: str) -> bytes:
    encodings = {json.dumps(key, ensure_ascii=is_escaped).encode(errors="replace") for is_escaped in (True, False)}
    return b"(?:%s)%s" % (b"|".join(map(re.escape, encodings)), VERBATIM_VALUE)


def _iter_line_blocks(start: bytes, stream: io.BufferedReader) -> Iterator[bytes]:
    """Yield blocks of complete lines as soon as they are available."""
    yield start
    # `readline` would leave bytes in the stream's small buffer, and `read1` would then return only those.
    partial_line: list[bytes] = []
    while block := stream.read1(BLOCK_BYTES):
        if end := block.rfind(b"\n") + 1:
            yield b"".join([*partial_line, block[:end]])
            partial_line = []
        partial_line.append(block[end:])
    if any(partial_line):
        yield b"".join(partial_line)


def _parse_lines(lines: Iterable[bytes], hints: ParseHints) -> list[Any]:
    return [record for line in lines for record in _parse_line(line, hints)]


def _parse_line(line: bytes, hints: ParseHints) -> list[Any]:
    try:
        return _to_records(json.loads(line), hints) if line.strip() else []
    except (ValueError, RecursionError) as error:
        return [_InvalidRecord(f"The line is not valid JSON. Correct it: {error}")]


def _to_records(value: Any, hints: ParseHints) -> list[Any]:
    """Convert any common JSON table orientation to a list of rows, each a mapping or a list."""
    if not isinstance(value, dict):
        if isinstance(value, list) and (not value or any(isinstance(item, dict) for item in value[:2])):
            return value
        return [value] if hints.is_single_row("", _get_shape(value)) else value
    if isinstance(value.get("columns"), list) and isinstance(value.get("data"), list):
        names = [str(column) for column in value["columns"]]
        return [_zip_record(names, row) for row in value["data"]]
    if not any(isinstance(item, list | dict) for item in value.values()):
        return [value]
    tables = [item for item in value.values() if isinstance(item, list) and item and isinstance(item[0], dict)]
    if len(tables) == 1 and not any(normalize_name(key) in hints.names for key in value):
        return tables[0]
    if all(isinstance(item, dict) for item in value.values()):  # pandas' default: column → index → value
        index = dict.fromkeys(chain.from_iterable(value.values()))
        return [{key: column[row] for key, column in value.items() if row in column} for row in index]
    if any(hints.is_single_row(key, _get_shape(item)) for key, item in value.items()):
        return [value]
    if len(lengths := {len(column) for column in value.values()}) > 1:
        return [_InvalidRecord(f"The columns differ in length, from {min(lengths)} to {max(lengths)}. Correct them.")]
    return [dict(zip(value, row, strict=True)) for row in zip(*value.values(), strict=True)]


def _zip_record(names: list[str], row: Any) -> Any:
    is_valid = isinstance(row, list) and len(row) == len(names)
    return dict(zip(names, row, strict=True)) if is_valid else _InvalidRecord(f"The row needs {len(names)} values.")


def _get_shape(value: Any) -> Shape:
    shape = []
    while isinstance(value, list):
        shape.append(len(value))
        value = value[0] if value else None
    return tuple(shape)


def _infer_table(name: str, records: list[Any]) -> tuple[RawTable, list[str] | None]:
    """Return the table, whose `read_batches` the caller replaces, and the keys, or None if `records` are lists."""
    first = next((record for record in records if not isinstance(record, _InvalidRecord)), None)
    if not first and first != 0:
        if records and isinstance(records[0], _InvalidRecord):
            raise FileError(f"{name} has no rows: {records[0].error_message}")
        raise FileError(f"{name} has no rows. Give at least one.")
    if not isinstance(first, dict):
        return RawTable(name, [""], lambda _: iter(()), {0: _get_shape(first)}), None
    first_names = {normalize_name(str(key)) for key in first}
    later_keys = (key for record in records[1:SMALL_BLOCK_LINES] if isinstance(record, dict) for key in record)
    keys = [*first, *dict.fromkeys(key for key in later_keys if normalize_name(str(key)) not in first_names)]
    shapes = {column: shape for column, key in enumerate(keys) if (shape := _get_shape(first.get(key)))}
    return replace(create_raw_table(name, [str(key) for key in keys], lambda _: iter(())), shapes=shapes), keys


def _build_batch(records: list[Any], keys: list[str] | None, column_types: ColumnTypes) -> RawBatch:
    errors = {row: record.error_message for row, record in enumerate(records) if isinstance(record, _InvalidRecord)}
    if keys is None:
        return RawBatch(len(records), {0: records}, errors)

    def find_by_normalized_key(row: int, key: str) -> Any:
        record = records[row] if isinstance(records[row], dict) else {}
        for candidate, value in record.items():
            if normalize_name(str(candidate)) == normalize_name(str(key)):
                return value
        errors.setdefault(row, f"The row has no '{key}'. Give it a value, or null if it is missing.")
        return None

    def get_column(key: str) -> list[Any]:
        return [
            record[key] if isinstance(record, dict) and key in record else find_by_normalized_key(row, key)
            for row, record in enumerate(records)
        ]

    return RawBatch(len(records), {column: get_column(keys[column]) for column in column_types}, errors)

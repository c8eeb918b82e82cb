"""CSV and TSV, in blocks. polars parses regular blocks, and the csv module parses the others."""

import csv
import io
import re
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from itertools import chain, islice
from typing import IO, Any

import polars as pl

from synergy_cli.data.formats.header import MAX_SAMPLE_ROWS, find_header, find_modal_width, get_unpadded_width
from synergy_cli.data.formats.number_parsing import NotationDetector, parse_number
from synergy_cli.data.formats.raw_table import (
    BLOCK_BYTES,
    ColumnTypes,
    Dialect,
    FileError,
    ParseHints,
    RawBatch,
    RawTable,
    create_raw_table,
)

SEPARATORS = "\t;|,"
"""In order of precedence. The comma is last because it also occurs in numbers."""
MIN_SAMPLE_LINES = 12
SAMPLE_CHARACTERS = 2**16
DETECTION_ROWS = 40
MAX_LINE_LENGTH = 2**26
MAX_LINES_IN_QUOTES = 1000
FIELD_LIMIT_LOCK = threading.Lock()


def open_delimited(name: str, first_block: str, text: IO[str], hints: ParseHints, dialect: Dialect) -> RawTable:
    blocks = _iter_blocks(name, first_block, text)
    buffer = io.StringIO(next(blocks, ""))
    first_lines: list[str] = []
    for line in islice(buffer, MAX_SAMPLE_ROWS):
        first_lines.append(line)
        if len(first_lines) >= MIN_SAMPLE_LINES and buffer.tell() >= SAMPLE_CHARACTERS:
            break
    if hints.is_prose:  # sentences contain every separator, so only the header is evidence
        separator = "\t" if ".tsv" in name.lower() else _detect_separator(first_lines[:1])
    else:
        separator = _detect_separator(first_lines)
    rows, line_offsets = [], [0]
    with _open_csv_reader(first_lines, separator) as reader:
        for row in reader:
            rows.append(row)
            line_offsets.append(reader.line_num)
    header = find_header(name, rows, hints, dialect)
    names, start = header.names, header.data_start
    sample = rows[start : start + DETECTION_ROWS]
    detector = _create_detector(name, separator, sample, dialect)
    padded_width = max(len(names), len(rows[start - 1])) if any(names) else len(names)
    parser = _BlockParser(name, separator, len(names), padded_width)
    remainder = "".join(first_lines[line_offsets[start] :]) + buffer.read()

    def read_batches(column_types: ColumnTypes) -> Iterator[RawBatch]:
        numbers = [field for row in sample for column, field in enumerate(row) if column_types.get(column)]
        detector.observe_numbers(pl.Series(numbers, dtype=pl.String))
        for block in chain([remainder], blocks):
            # polars would parse 12.500 as 12.5, and it can't parse decimal commas.
            mark = detector.decimal_mark
            can_parse_floats = mark == "." or (mark is None and not re.search(r"\.\d{3}", block))
            yield parser.parse_block(block, column_types if can_parse_floats else dict.fromkeys(column_types, False))

    return replace(create_raw_table(name, names, read_batches), detector=detector, units=header.units)


@contextmanager
def _open_csv_reader(lines: Iterable[str], separator: str, strict: bool = False) -> Iterator[Any]:
    """Yield a `csv.reader` that accepts long fields. The field size limit is process-wide, so it is restored."""
    with FIELD_LIMIT_LOCK:
        previous_limit = csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_LENGTH))
        try:
            yield csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        finally:
            csv.field_size_limit(previous_limit)


def _create_detector(name: str, separator: str, rows: list[list[str]], dialect: Dialect) -> NotationDetector:
    # Unused columns may contain versions, addresses or lists, so they determine only the default mark.
    all_columns = NotationDetector(name, None)
    all_columns.observe_numbers(pl.Series([field for field in chain(*rows) if field.count(".") < 2], dtype=pl.String))
    # Spreadsheets export semicolons exactly in the locales whose decimal mark is the comma.
    default_mark = all_columns.decimal_mark or ("," if separator == ";" else ".")
    overrides_dialect = not dialect.is_binding and (separator == "," or all_columns.decimal_mark)
    return NotationDetector(name, default_mark, None if overrides_dialect else dialect.decimal_mark)


def _iter_blocks(name: str, block: str, text: IO[str]) -> Iterator[str]:
    """Yield blocks of text that end at a row boundary."""
    while block:
        parts = [block, text.readline(MAX_LINE_LENGTH)]
        if len(block) - block.rfind("\n") + len(parts[1]) > MAX_LINE_LENGTH:
            raise FileError(f"{name} has a line of over {MAX_LINE_LENGTH >> 20} MiB. Save the table as .npy.")
        quote_count = sum(part.count('"') for part in parts if '"' in part)
        while quote_count % 2 and parts[-1] and len(parts) < MAX_LINES_IN_QUOTES:
            parts.append(text.readline(MAX_LINE_LENGTH))
            quote_count += parts[-1].count('"')
        yield "".join(parts)
        block = text.read(BLOCK_BYTES)


def _detect_separator(lines: list[str]) -> str:
    def count_full_rows(separator: str) -> int:
        with _open_csv_reader(lines, separator) as reader:
            rows = list(islice(reader, DETECTION_ROWS))
        width = find_modal_width(rows)
        return sum(len(row) >= width for row in rows) if width > 1 else 0

    counts = {mark: count_full_rows(mark) for mark in SEPARATORS if any(mark in line for line in lines)}
    if max_count := max(counts.values(), default=0):
        # A title may contain a comma, so an earlier separator needs only two thirds of the highest count.
        return next(mark for mark, count in counts.items() if count == max_count or count >= max(2, 2 * max_count / 3))
    fields = lines[-1].split() if lines else []
    return " " if len(fields) > 1 and all(parse_number(field) is not None for field in fields) else ","


@dataclass(frozen=True)
class _BlockParser:
    name: str
    separator: str
    width: int
    padded_width: int
    """`width` plus the header's trailing empty fields."""

    def parse_block(self, block: str, column_types: ColumnTypes) -> RawBatch:
        has_quotes = '"' in block
        if not (has_quotes and f'{self.separator} "' in block):
            for attempted_types in (column_types, {}):
                with suppress(pl.exceptions.PolarsError):
                    frame = self._parse_with_polars(block, attempted_types)
                    if self._is_regular(block, frame, has_quotes):
                        return RawBatch(len(frame), {column: frame.to_series(column) for column in column_types})
                    break
        return self._parse_with_csv(block, column_types)

    def _parse_with_polars(self, block: str, is_float: ColumnTypes) -> pl.DataFrame:
        schema = {str(column): pl.Float64 if is_float.get(column) else pl.String for column in range(self.padded_width)}
        return pl.read_csv(block.encode(), has_header=False, separator=self.separator, schema=schema)

    def _is_regular(self, block: str, frame: pl.DataFrame, has_quotes: bool) -> bool:
        """polars pads short and blank rows with nulls, which are indistinguishable from missing values."""
        line_count = block.count("\n") + (not block.endswith("\n")) if has_quotes else len(frame)
        if self.separator == " " or len(frame) != line_count:
            return False
        first, last = frame.to_series(0), frame.to_series(-1)
        if not last.has_nulls() and not (last.dtype == pl.String and (last.str.strip_chars() == "").any()):
            return self.width == self.padded_width
        is_blank = pl.all().cast(pl.String).fill_null("").str.strip_chars() == ""
        if frame.filter(first.cast(pl.String).fill_null("").str.strip_chars() == "").filter(is_blank).height:
            return False
        is_padding = all(column.null_count() == len(frame) for column in frame.get_columns()[self.width :])
        return is_padding and not has_quotes and block.count(self.separator) == len(frame) * (self.padded_width - 1)

    def _parse_with_csv(self, block: str, column_types: ColumnTypes) -> RawBatch:
        try:
            with _open_csv_reader(io.StringIO(block), self.separator, strict=True) as reader:
                rows = [row for row in reader if get_unpadded_width(row)]
        except csv.Error as error:
            raise FileError(f"{self.name} has an unmatched quote ({error}). Close it or remove it.") from None
        errors = {}
        for index, row in enumerate(rows):
            if len(row) != self.width and (len(row) < self.width or get_unpadded_width(row) > self.width):
                errors[index] = f"The row has {len(row)} cells and the table has {self.width}. Correct it."
                rows[index] = [*row, *[""] * self.width]
        columns = {column: pl.Series([row[column] or None for row in rows], dtype=pl.String) for column in column_types}
        return RawBatch(len(rows), columns, errors)

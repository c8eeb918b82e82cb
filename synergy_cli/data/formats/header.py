"""Detects titles, the header and a row of units in the first rows of a sheet or a delimited file."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from synergy_cli.data.formats.number_parsing import parse_number
from synergy_cli.data.formats.raw_table import Dialect, FileError, ParseHints, normalize_name

MAX_SAMPLE_ROWS = 200
MIN_UNAMBIGUOUS_RANGE_LENGTH = 8
"""From this length on, a first row 0, 1, 2, … is always interpreted as pandas' default column labels."""
DIMENSIONLESS = frozenset("-–—")
BRACKETED = re.compile(r"\[.*\]|\(.*\)")
UNIT = re.compile(r"(?!#)\D{0,24}|[^\d#].{0,8}|1/.{1,8}|\[.*\]|\(.*\)")

Row = Sequence[str]


@dataclass(frozen=True)
class Header:
    names: list[str]
    """All empty if the table has no header."""
    data_start: int
    """The index of the first data row."""
    units: Row = ()
    """The row of units under the names, which is skipped."""


def get_unpadded_width(row: Row) -> int:
    """Return the length of `row` without its trailing empty cells."""
    return next((end for end in range(len(row), 0, -1) if row[end - 1].strip()), 0)


def find_modal_width(rows: Sequence[Row]) -> int:
    """Return the most frequent unpadded width. Titles have width 1, which counts only if no row is wider."""
    counts = Counter(get_unpadded_width(row) for row in rows)
    widths = (width for width in counts if width > 1)
    return max(widths, key=lambda width: (counts[width], width), default=min(counts[1], 1))


def find_header(name: str, rows: Sequence[Row], hints: ParseHints, dialect: Dialect) -> Header:
    indices = [index for index, row in enumerate(rows) if get_unpadded_width(row)]
    if not indices:
        raise FileError(f"{name} is empty. Give a table with a header and at least one row.")
    nonblank, width = [rows[index] for index in indices], find_modal_width(rows)
    title_count = next(
        index for index, row in enumerate(nonblank) if get_unpadded_width(row) >= width or not _has_words(row)
    )
    first, body = nonblank[title_count], nonblank[title_count + 1 :]
    if dialect.header is not None and dialect.is_binding:
        has_header = dialect.header
    else:
        has_header = _has_known_names(first, hints) or (
            dialect.header is not False and _is_header(name, first, body, hints)
        )
    if has_header:
        names = [cell.strip() for cell in first[: get_unpadded_width(first)]]
        names[0] = names[0].removeprefix("# ")  # numpy writes its header as a comment
        if body and _is_units_row(body[0], body[1:], hints):
            return Header(names, indices[title_count + 1] + 1, body[0])
        return Header(names, indices[title_count] + 1)
    # A data row whose last values are missing is as short as a title.
    while title_count and len(row := nonblank[title_count - 1]) == len(first):
        if dialect.header is None and any(map(_is_word, _select_numeric(row, [first, *body]))):
            break
        title_count -= 1
    if title_count and (count := get_unpadded_width(nonblank[title_count - 1])) >= max(2, width / 2):
        raise FileError(
            f"The header of {name} has {count} names, but its rows have {width} cells. "
            "Give every column a name. "
            "If numbers have decimal commas, separate the columns with semicolons."
        )
    column_count = max(get_unpadded_width(row) for row in nonblank[title_count:] if len(row) == len(first))
    return Header([""] * column_count, indices[title_count])


def _is_word(cell: str) -> bool:
    return parse_number(cell) is None


def _is_number(cell: str) -> bool:
    value = parse_number(cell)
    return value is not None and value == value


def _has_words(row: Row) -> bool:
    return any(map(_is_word, row))


def _get_column(rows: Sequence[Row], index: int) -> list[str]:
    return [row[index].strip() for row in rows if index < len(row)]


def _select_numeric(row: Row, body: Sequence[Row]) -> list[str]:
    """Return the cells of `row` above columns that contain more numbers than words."""
    columns = (_get_column(body[:8], index) for index in range(len(row)))
    return [
        cell.strip()
        for cell, column in zip(row, columns, strict=True)
        if sum(map(_is_number, column)) > sum(map(_is_word, column))
    ]


def _count_categories(row: Row, body: Sequence[Row], hints: ParseHints) -> int:
    """Count the words of `row` that are categories of the model, or that recur in their own column."""
    return sum(
        _is_word(cell) and (normalize_name(cell) in hints.categories or cell.strip() in _get_column(body, index))
        for index, cell in enumerate(row)
    )


def _has_known_names(row: Row, hints: ParseHints) -> bool:
    names = [cell.strip() for cell in row if cell.strip()]
    # `features` and `id` may contain column indices, which are no evidence of a header.
    expected_names = hints.names - {str(index) for index in range(len(row))}
    return 2 * sum(normalize_name(name) in expected_names for name in names) > min(len(names), len(expected_names))


def _is_header(name: str, row: Row, body: Sequence[Row], hints: ParseHints) -> bool:
    """Raise FileError if `row` is ambiguous, as a misclassification would drop a data row."""
    names = [cell.strip() for cell in row if cell.strip()]
    ambiguity_error = FileError(
        f"The first row of {name} ({', '.join(names):.60}) could be column names or data. "
        "Set `header` to true or false (--header or --no-header)."
    )
    if body and len(names) > 1 and names == [str(index) for index in range(len(names))]:
        # These are pandas' default column labels.
        if len(names) >= MIN_UNAMBIGUOUS_RANGE_LENGTH or not row[0].strip():
            return True
        columns = (_get_column(body, index) for index in range(len(row)))
        if sum(len(column) for column in columns if all(re.search(r"\d[.,]\d", cell) for cell in column)) > 1:
            return True
        raise ambiguity_error
    if not _has_words(row):
        return False
    numbers = [parse_number(cell) or 0.0 for cell in names if cell[-1].isdigit() and _is_number(cell)]
    word_count = sum(map(_is_word, _select_numeric(row, body)))
    if word_count:
        # Numeric names, such as years, ascend. Otherwise this may be a data row with one invalid cell.
        if len(numbers) > word_count and not all(low < high for low, high in pairwise(numbers)):
            raise ambiguity_error
        return True
    if numbers:
        return False
    return hints.is_prose or not _count_categories(row, [other for other in body if other != row], hints)


def _is_units_row(row: Row, body: Sequence[Row], hints: ParseHints) -> bool:
    """Whether `row` has only units above the numeric columns, and no value in any other."""
    if hints.is_prose or any(map(_is_number, row)) or not all(UNIT.fullmatch(cell.strip()) for cell in row):
        return False
    units = _select_numeric(row, body)
    words = [cell for cell in row if _is_word(cell)]
    is_bracketed = bool(words) and all(BRACKETED.fullmatch(word.strip()) for word in words)
    is_dimensionless = not words and DIMENSIONLESS.issuperset(units)
    is_unbracketed = len(units) > 1 and (is_dimensionless or any(map(_is_word, units)))
    return (is_bracketed or is_unbracketed) and not _count_categories(row, body, hints)

"""Read texts from the lines of a file, or from a column of a table."""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import batched

from synergy_cli.core.errors import SynergyError, format_names, format_unknown_name
from synergy_cli.data.formats.raw_table import Dialect, FileError, ParseHints, RawTable, normalize_name
from synergy_cli.data.formats.sources import (
    SEEKABLE_FORMAT_MAGIC,
    DataSource,
    FileSource,
    MemorySource,
    resolve_sources,
    spool_pipes,
)
from synergy_cli.data.tabular.column_mapping import find_columns, find_key_column
from synergy_cli.data.tabular.conversion import to_matrix
from synergy_cli.data.tabular.rows import FILE_ERROR_POSITION
from synergy_cli.spec.schema import Spec

TABLE_NAME = re.compile(r"\.(csv|tsv|json|jsonl|ndjson)(\.gz)?$", re.IGNORECASE)
SENTENCE = re.compile(r"(?=.* )(?!\s*[\[{]|.*\.\w+$)[^*]+")
"""Matches prose, as opposed to a path, a glob or JSON."""
SURROGATE = re.compile("[\ud800-\udfff]")
"""Python decodes an invalid byte in a command-line argument to a lone surrogate."""
DEFAULT_COLUMNS = ("text", "sentence")
MAX_LINE_LENGTH = 2**26


@dataclass(frozen=True)
class TextRow:
    row_index: int
    segments: tuple[str, ...] = ()
    """The text of each column."""
    id: str | None = None
    error_message: str | None = None


def find_text_sources(spec: Spec) -> list[DataSource]:
    for key, texts in (("text", spec.text), ("template", spec.template), ("answer", [spec.answer or ""])):
        if any(map(SURROGATE.search, texts or ())):
            raise SynergyError(f"`{key}` has bytes that are invalid in the locale's encoding. Give it in a file.")
    if spec.text:
        columns = spec.text_column or ["text"]
        if len(spec.text) % len(columns):
            raise SynergyError(
                f"Each row has {len(columns)} texts ({format_names(columns)}), but `text` has {len(spec.text)}. "
                "Give one for each, or a table in `inputs`."
            )
        rows = [dict(zip(columns, texts, strict=True)) for texts in batched(spec.text, len(columns), strict=True)]
        return [MemorySource("`text`", rows, None)]
    for name in spec.inputs if isinstance(spec.inputs, list | tuple) else [spec.inputs]:
        if isinstance(name, str) and SENTENCE.fullmatch(name) and not os.path.exists(name):  # noqa: PTH110
            raise SynergyError(f"`inputs`: there is no file '{name:.80}'. Give a text itself as `text`.")
    return spool_pipes(resolve_sources("inputs", spec.inputs, spec.id, Dialect(spec.header, encoding=spec.encoding)))


def read_texts(
    source: DataSource, columns: list[str] | None, id_name: str | None, raise_errors: bool
) -> Iterator[TextRow]:
    """Yield the rows of `source`. If it is unreadable, yield an error row, or raise FileError if `raise_errors`."""
    try:
        if isinstance(source, FileSource) and not (columns or id_name or _is_table(source)):
            texts = _read_lines(source)
        else:
            texts = _read_columns(source, columns, id_name)
        if (first := next(texts, None)) is None:
            raise FileError(f"{source.name} contains no text. Give a file with at least one.")
        yield first
        yield from texts
        source.verify_unchanged()
    except FileError as error:
        if raise_errors:
            raise
        yield TextRow(FILE_ERROR_POSITION, error_message=str(error))


def list_columns(source: DataSource, excluded_names: Sequence[str | None], known_names: Sequence[str]) -> list[str]:
    """Return the header of a table without `excluded_names`. It is empty for lines of text, or an unreadable file."""
    excluded = [name for name in excluded_names if name]
    names = frozenset(map(normalize_name, [*excluded, *known_names, *DEFAULT_COLUMNS]))
    with suppress(FileError):
        if excluded or not isinstance(source, FileSource) or _is_table(source):
            with source.open(ParseHints(names=names, is_prose=True)) as table:
                skipped = find_columns(table, excluded)
                return [table.header[column] for column in table.data_columns if column not in skipped]
    return []


def _is_table(file: FileSource) -> bool:
    if TABLE_NAME.search(file.name):
        return True
    try:
        with file.path.open("rb") as stream:
            return stream.read(8).startswith((*SEEKABLE_FORMAT_MAGIC, b'{"', b'[{"'))
    except OSError as error:
        raise FileError(f"{file.name} can't be read: {error.strerror}. Check it.") from None


def _read_lines(file: FileSource) -> Iterator[TextRow]:
    """Blank lines are skipped, but advance the row index."""
    with file.open_text() as stream:
        for row_index, line in enumerate(iter(lambda: stream.readline(MAX_LINE_LENGTH), "")):
            if len(line) == MAX_LINE_LENGTH or "\0" in line:
                raise FileError(f"{file.name} is not a text file with one text per line. Save it as one.")
            if line.strip():
                yield TextRow(row_index, (line.rstrip("\n"),))


def _read_columns(source: DataSource, names: list[str] | None, id_name: str | None) -> Iterator[TextRow]:
    known_names = [*(names or DEFAULT_COLUMNS), *filter(None, [id_name])]
    with source.open(ParseHints(names=frozenset(map(normalize_name, known_names)), is_prose=True)) as table:
        id_column = find_key_column(table, "id", id_name)
        columns = _find_text_columns(table, names, id_column)
        column_types = dict.fromkeys(columns if id_column is None else [*columns, id_column], False)
        start = 0
        for batch in table.read_batches(column_types):
            texts = {column: list(to_matrix(batch.columns[column], 1, numeric=False)[0]) for column in column_types}
            for row in range(batch.row_count):
                row_id = None if id_column is None else texts[id_column][row]
                segments = tuple(texts[column][row] or "" for column in columns)
                yield TextRow(start + row, segments, row_id and row_id.strip(), batch.error_messages.get(row))
            start += batch.row_count


def _find_text_columns(table: RawTable, names: list[str] | None, id_column: int | None) -> list[int]:
    matches = find_columns(table, names or DEFAULT_COLUMNS)
    for name in (name for name, column in zip(names or (), matches, strict=False) if column is None):
        raise FileError(f"{table.name}: " + format_unknown_name("column", name, filter(None, table.header)))
    columns = [column for column in matches if column is not None]
    columns = columns or [column for column in table.data_columns if column != id_column]
    if len(columns) != len(names or [None]):
        raise FileError(f"{table.name} has the columns {format_names(table.header)}. Choose one with `text_column`.")
    if not names and " " in (name := table.header[columns[0]]):
        raise FileError(
            f"{table.name} begins with '{name:.60}', which may be a text or a header. "
            "Name it in `text_column` if it is a header, and else add the header `text`."
        )
    return columns

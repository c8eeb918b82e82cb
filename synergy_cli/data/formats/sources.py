"""Data sources: files, pipes and in-memory values. A file's format is detected from its first bytes."""

import csv
import gzip
import hashlib
import io
import json
import os
import re
import sys
import tempfile
import threading
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import IO, Any

import numpy as np
import polars as pl
from polars.exceptions import PolarsError

from synergy_cli.core.errors import SynergyError
from synergy_cli.core.files import expand_pattern, spool_stream
from synergy_cli.data.formats import json_formats, typed_formats
from synergy_cli.data.formats.decoding import decode_stream, iter_utf8, join_blocks
from synergy_cli.data.formats.delimited import open_delimited
from synergy_cli.data.formats.integrity import FileSnapshot
from synergy_cli.data.formats.number_parsing import parse_number
from synergy_cli.data.formats.raw_table import ColumnTypes, Dialect, FileError, ParseHints, RawBatch, RawTable

MAX_UNSTREAMED_BYTES = 2**31
"""JSON, xlsx and .npz files are loaded into memory entirely."""
INLINE_SOURCE_NAME = "the inline {}"
"""The source name of rows that are the value of a spec key."""
SNAPSHOT_LOCK = threading.Lock()
"""The progress bar counts rows on a separate thread."""
GZIP_MAGIC = b"\x1f\x8b"
SEEKABLE_FORMAT_MAGIC = (b"PAR1", b"\x93NUMPY", b"PK\x03\x04")
JSON_START = re.compile(rb'(\xef\xbb\xbf)?\s*(\{\s*("|\}|$)|\[\s*([\[\]{"\d-]|true|false|null|NaN|$))')


class DataSource(ABC):
    name: str
    path: Path | None = None
    is_single_pass = False
    """Whether it can be opened only once."""
    is_streaming = False
    """Whether it is a pipe of JSON, whose lines are processed as they arrive."""
    dialect = Dialect()

    @abstractmethod
    @contextmanager
    def open(self, hints: ParseHints) -> Iterator[RawTable]: ...

    @property
    @abstractmethod
    def sha256(self) -> str | None: ...

    def verify_unchanged(self) -> None:  # noqa: B027
        """Raise InputChangedError if the content changed since it was first read."""


class FileSource(DataSource):
    path: Path
    _snapshot: FileSnapshot | None = None

    def __init__(self, name: str, dialect: Dialect = DataSource.dialect) -> None:
        self.name, self.path, self.dialect = name, Path(name), dialect

    @contextmanager
    def open(self, hints: ParseHints) -> Iterator[RawTable]:
        with self._open_bytes() as (stream, size):
            if not (size and stream.peek(8).startswith(SEEKABLE_FORMAT_MAGIC)):
                yield _open_text(self.name, stream, hints, self.dialect, size)
                return
            # Libraries read these formats by path, so the file is verified before and after each batch.
            table = _open_binary(self.name, self.path, stream.read(8), hints, self.dialect)

            def read_batches(column_types: ColumnTypes) -> Iterator[RawBatch]:
                for batch in table.read_batches(column_types):
                    self.verify_unchanged()
                    yield batch
                    self.verify_unchanged()

            yield replace(table, read_batches=read_batches)

    @contextmanager
    def open_text(self) -> Iterator[IO[str]]:
        """Yield the decompressed and decoded content, with universal newlines."""
        with self._open_bytes() as (stream, _):
            yield io.TextIOWrapper(join_blocks(iter_utf8(*decode_stream(stream, self.dialect))), "utf-8")

    @contextmanager
    def _open_bytes(self) -> Iterator[tuple[io.BufferedReader[Any], int]]:
        """Yield the decompressed content and its size in bytes, which is 0 if unknown."""
        try:
            with _translate_read_errors(self.name), self._get_snapshot().open() as stream:
                if stream.peek(2).startswith(GZIP_MAGIC):
                    yield io.BufferedReader(gzip.open(stream)), 0  # noqa: SIM115
                else:
                    yield stream, self.path.stat().st_size
        except FileError:
            self.verify_unchanged()  # truncation during the read also causes parse errors
            raise

    def _get_snapshot(self) -> FileSnapshot:
        with SNAPSHOT_LOCK:
            self._snapshot = self._snapshot or FileSnapshot(self.name, self.path)
            return self._snapshot

    @property
    def sha256(self) -> str | None:
        with suppress(OSError):
            return self._get_snapshot().get_sha256()
        return None

    def verify_unchanged(self) -> None:
        if self._snapshot:
            self._snapshot.verify_unchanged()


class PipeSource(DataSource):
    is_single_pass = True

    def __init__(self, name: str, stream: IO[bytes], dialect: Dialect) -> None:
        self.name, self.dialect = name, dialect
        self._hashing_reader = _HashingReader(stream)
        self._stream = io.BufferedReader(self._hashing_reader)
        self.is_streaming = bool(JSON_START.match(self._stream.peek(64)))

    @contextmanager
    def open(self, hints: ParseHints) -> Iterator[RawTable]:
        with _translate_read_errors(self.name):
            yield _open_text(self.name, self._stream, hints, self.dialect)

    @property
    def sha256(self) -> str | None:
        return self._hashing_reader.digest.hexdigest() if self._hashing_reader.is_at_end else None

    @property
    def is_text(self) -> bool:
        return not self._stream.peek(8).startswith((*SEEKABLE_FORMAT_MAGIC, GZIP_MAGIC))

    def spool_to_file(self) -> FileSource:
        return _SpooledSource(self.name, self._stream, self.dialect)


class _SpooledSource(FileSource):
    def __init__(self, name: str, stream: IO[bytes], dialect: Dialect) -> None:
        self._directory = tempfile.TemporaryDirectory(prefix="synergy-")
        self.name, self.path, self.dialect = name, spool_stream(stream, Path(self._directory.name) / "input"), dialect


class _HashingReader(io.RawIOBase):
    def __init__(self, stream: Any) -> None:
        self.stream, self.digest, self.is_at_end = stream, hashlib.sha256(), False

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        count: int = self.stream.readinto1(buffer)
        self.digest.update(buffer[:count])
        self.is_at_end = not count
        return count


class MemorySource(DataSource):
    def __init__(self, name: str, value: Any, id_column: str | None) -> None:
        self.name, self.value, self.id_column = name, value, id_column

    @contextmanager
    def open(self, hints: ParseHints) -> Iterator[RawTable]:
        value = self.value
        if isinstance(value, pl.DataFrame | pl.LazyFrame):
            yield typed_formats.open_frame(self.name, value)
        elif hasattr(value, "iloc"):
            header, columns = self._pandas_columns
            yield typed_formats.open_columns(self.name, header, lambda: columns)
        elif is_json_value(value):
            yield json_formats.open_values(self.name, value, hints)
        else:
            values_by_name = value if isinstance(value, Mapping) else {"": value}
            with _translate_read_errors(self.name):
                arrays = {str(key): np.asarray(array) for key, array in values_by_name.items()}
            yield typed_formats.open_arrays(self.name, lambda: arrays, hints)

    @cached_property
    def _pandas_columns(self) -> tuple[list[str], list[Any]]:
        return typed_formats.read_pandas(self.value, self.id_column)

    @cached_property
    def sha256(self) -> str:
        if is_json_value(self.value):
            return hashlib.sha256(repr(self.value).encode()).hexdigest()
        with self.open(ParseHints()) as table:
            digest = hashlib.sha256(repr(table.header).encode())
            for batch in table.read_batches(dict.fromkeys(range(len(table.header)), False)):
                for column in map(np.asarray, batch.columns.values()):
                    digest.update(repr(column.tolist()).encode() if column.dtype.hasobject else column.tobytes())
        return digest.hexdigest()


def is_json_value(value: object, depth: int = 0) -> bool:
    if isinstance(value, dict | list):
        items = value.values() if isinstance(value, dict) else value
        return depth < 64 and all(is_json_value(item, depth + 1) for item in items)
    return value is None or isinstance(value, str | int | float)


def resolve_sources(
    key: str, value: Any, id_column: str | None = None, dialect: Dialect = DataSource.dialect
) -> list[DataSource]:
    """Return the files, pipe or inline values that `value`, the value of the spec key `key`, refers to."""
    names = value if isinstance(value, list | tuple) else [value]
    inline_name = INLINE_SOURCE_NAME.format(key)
    are_paths = names and all(isinstance(name, str | os.PathLike) for name in names)
    if not are_paths or any(isinstance(name, str) and name != "-" and _is_number(name) for name in names):
        return [MemorySource(inline_name, list(value) if isinstance(value, tuple) else value, id_column)]
    if len(names) == 1 and JSON_START.match(os.fsencode(names[0])) and not os.path.exists(names[0]):  # noqa: PTH110
        try:
            return [MemorySource(inline_name, json.loads(str(names[0])), id_column)]
        except (ValueError, RecursionError) as error:
            raise SynergyError(f"`{key}` is neither a file nor valid JSON. Correct it: {error}") from None
    paths = dict.fromkeys(path for name in names for path in expand_paths(key, str(name)))
    return [_create_source(path, dialect) for path in paths]


def spool_pipes(sources: list[DataSource]) -> list[DataSource]:
    return [source.spool_to_file() if isinstance(source, PipeSource) else source for source in sources]


def _is_number(text: str) -> bool:
    return parse_number(text) is not None and not Path(text).is_file()


def expand_paths(key: str, pattern: str) -> list[str]:
    if pattern == "-":
        return [pattern]
    if Path(pattern).is_dir():
        raise SynergyError(f"`{key}` is the directory {pattern}. Give its files as a glob, such as '{pattern}/*.csv'.")
    if not (paths := expand_pattern(pattern)):
        choices = ", or zeros, mean or median" if key == "baseline" else ""
        raise SynergyError(f"`{key}`: there is no file {pattern}. Give the path of a table{choices}.")
    return paths


def _create_source(name: str, dialect: Dialect) -> DataSource:
    if name != "-" and Path(name).is_file():
        return FileSource(name, dialect)
    if name == "-" and sys.stdin.isatty():
        raise SynergyError("Standard input is a terminal. Pipe rows into it, or give a file.")
    stream = sys.stdin.buffer if name == "-" else Path(name).open("rb")  # noqa: SIM115
    pipe = PipeSource("standard input" if name == "-" else name, stream, dialect)
    return pipe if pipe.is_text else pipe.spool_to_file()


def _open_text(
    name: str, stream: io.BufferedReader[Any], hints: ParseHints, dialect: Dialect, size: int = 0
) -> RawTable:
    may_be_json = not name.lower().endswith((".csv", ".tsv"))
    # A pipe of JSON Lines is processed line by line, so no encoding sample is read. JSON defaults to UTF-8.
    if may_be_json and not size and not dialect.encoding and JSON_START.match(stream.peek(64)):
        return json_formats.open_json(name, stream, hints, size, MAX_UNSTREAMED_BYTES)
    first_block, text = decode_stream(stream, dialect)
    if may_be_json and JSON_START.match(first_block[:4096].encode()):
        stream = join_blocks(iter_utf8(first_block, text))
        return json_formats.open_json(name, stream, hints, size, MAX_UNSTREAMED_BYTES)
    return open_delimited(name, first_block, text, hints, dialect)


def _open_binary(name: str, path: Path, magic: bytes, hints: ParseHints, dialect: Dialect) -> RawTable:
    if magic.startswith(b"PAR1"):
        return typed_formats.open_parquet(name, path)
    if magic.startswith(b"\x93NUMPY"):
        return typed_formats.open_npy(name, path, hints)
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
    if sum(member.file_size for member in members) > MAX_UNSTREAMED_BYTES:
        raise FileError(f"{name} unpacks to over {MAX_UNSTREAMED_BYTES >> 30} GiB. Save it as Parquet or .npy.")
    if all(member.filename.endswith(".npy") for member in members):
        return typed_formats.open_npz(name, path, hints)
    from synergy_cli.data.formats.workbook import open_workbook

    return open_workbook(name, path, hints, dialect)


@contextmanager
def _translate_read_errors(name: str) -> Iterator[None]:
    try:
        yield
    except SynergyError:
        raise
    except UnicodeDecodeError as error:
        raise FileError(
            f"{name} is not {error.encoding} text: it has the byte {error.object[error.start]:#04x}. "
            "Set `encoding`, such as cp1252, or save the file as UTF-8."
        ) from None
    except (OSError, EOFError, ValueError, csv.Error, zlib.error, zipfile.BadZipFile, PolarsError) as error:
        cause = str(error).partition("\n")[0].rstrip(".")
        raise FileError(f"{name} can't be read: {cause}. Check it, or save it again.") from None

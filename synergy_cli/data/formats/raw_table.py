"""The interface of every input format: a header, then batches of unconverted columns."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import polars as pl

from synergy_cli.core.arrays import Array
from synergy_cli.core.errors import SynergyError
from synergy_cli.data.formats.number_parsing import NotationDetector
from synergy_cli.model.signature import InputSpec

BLOCK_BYTES = 2**22
BLOCK_ELEMENTS = 2**19
PANDAS_INDEX_NAME = re.compile(r"|Unnamed: \d+(\.\d+)?|__index_level_\d+__")

Column = pl.Series | Array | list[Any]
Shape = tuple[int, ...]
ColumnTypes = Mapping[int, bool]
"""The columns to read: column index → whether floats are expected."""


class FileError(SynergyError):
    """One input can't be read. Any other inputs are still processed."""


@dataclass
class RawBatch:
    row_count: int
    columns: Mapping[int, Column]
    error_messages: dict[int, str] = field(default_factory=dict)
    """By row index within the batch."""


@dataclass
class RawTable:
    """An open input, which can be read once."""

    name: str
    header: list[str]
    """One name per column. All are empty if the columns are positional."""
    read_batches: Callable[[ColumnTypes], Iterator[RawBatch]]
    shapes: Mapping[int, Shape] = field(default_factory=dict)
    """Column index → shape, for the columns that contain one tensor per row."""
    skipped_columns: frozenset[int] = frozenset()
    """The columns without data, such as the index that pandas writes."""
    detector: NotationDetector = field(default_factory=lambda: NotationDetector("", None, "."))
    units: Sequence[str] = ()
    """The row of units that was skipped under the header."""

    @property
    def data_columns(self) -> list[int]:
        return [column for column in range(len(self.header)) if column not in self.skipped_columns]

    @property
    def has_names(self) -> bool:
        return any(self.header[column] for column in self.data_columns)


@dataclass(frozen=True)
class Dialect:
    """The spec's `header`, `decimal` and `encoding`. None means that the value is detected from the file."""

    header: bool | None = None
    decimal_mark: str | None = None
    encoding: str | None = None
    is_binding: bool = True
    """False for a baseline, which another program may have written: detection takes precedence there."""

    @classmethod
    def from_keys(cls, keys: Mapping[str, Any]) -> Dialect:
        """`keys` is `vars(spec)`, or the spec in a run record."""
        decimal_mark = {"point": ".", "comma": ",", None: None}[keys.get("decimal")]
        return cls(keys.get("header"), decimal_mark, keys.get("encoding"))


@dataclass(frozen=True)
class ParseHints:
    """Model properties that resolve ambiguities in a file."""

    inputs: tuple[InputSpec, ...] = ()
    names: frozenset[str] = frozenset()
    """Expected column names, normalized."""
    is_prose: bool = False
    categories: frozenset[str] = frozenset()
    """The categories of the model's encoders, normalized."""

    def is_single_row(self, name: str, shape: Shape) -> bool:
        """Whether an array of `shape` for the input `name` (all inputs if empty) lacks the batch axis."""
        inputs = [item for item in self.inputs if not name or normalize_name(item.name) == normalize_name(name)]
        if len(inputs) != 1:
            return not shape or (not name and len(shape) == 1)
        expected = inputs[0].shape
        if all(length == 1 for length in expected):
            return not shape
        if len(shape) != len(expected) or len(shape) < 2:
            return len(shape) < 2
        return all(length in (None, actual) for length, actual in zip(expected, shape, strict=True))


def normalize_name(name: str) -> str:
    """Remove the differences that exporters introduce: case, whitespace and punctuation."""
    return re.sub(r"[\W_]+", "_", name.strip().casefold())


def get_batch_size(shapes: Mapping[int, Shape], columns: Iterable[int]) -> int:
    return max(1, BLOCK_ELEMENTS // sum(prod(shapes.get(column, ())) or 1 for column in columns))


def create_raw_table(name: str, header: list[str], read: Callable[[ColumnTypes], Iterator[RawBatch]]) -> RawTable:
    """Skip pandas' index columns, and discard its default labels 0, 1, 2, …."""
    skipped = [column for column, text in enumerate(header) if PANDAS_INDEX_NAME.fullmatch(text)] if any(header) else []
    table = RawTable(name, header, read, skipped_columns=frozenset(skipped))
    if all(header[column] == str(index) for index, column in enumerate(table.data_columns)):
        table.header = [""] * len(header)
    return table

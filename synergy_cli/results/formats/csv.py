"""The long table as CSV, with spreadsheet formulas escaped. The record is a sidecar file."""

import re
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import IO

import polars as pl

from synergy_cli.results.block import ResultBatch, ResultSchema
from synergy_cli.results.formats.base import OutputFormat, RecordGetter, read_sidecar_record, write_unquoted
from synergy_cli.results.long_table import (
    VALUE_COLUMNS,
    build_long_schema,
    cache_set_frame,
    infer_result_schema,
    join_entries,
)
from synergy_cli.results.result import Result

_FORMULA = re.compile(r"^'*[=+\-@\t\r]")
_NUMBER = re.compile(r"[+-]?\d+(\.\d+)?([eE][+-]?\d+)?", re.ASCII)
_NEEDS_QUOTES = re.compile(r'^$|[",\r\n]')


def write_csv(batches: Iterable[ResultBatch], stream: IO[bytes], schema: ResultSchema, _: RecordGetter) -> None:
    """Format each explanation's metadata and each set once and gather them, which halves the time."""
    names = build_long_schema(schema).names()
    header = (",".join(names) + "\n").encode()
    metadata_columns = {"prefix": names[: names.index("size")], "suffix": names[names.index("prediction") :]}
    value_columns = [name for name in names if name in VALUE_COLUMNS]

    def format_sets(sets: pl.DataFrame) -> pl.DataFrame:
        return (_format_rows(sets, "members") + "," * (1 + schema.order - sets.width)).to_frame()

    get_set_frame = cache_set_frame(schema.order, pl.String(), format_sets)
    for batch in batches:
        stream.write(header)
        header = b""
        metadata = [_format_rows(batch.metadata[columns], name) for name, columns in metadata_columns.items()]
        frame = join_entries(batch, metadata, get_set_frame(batch))
        write_unquoted(stream, frame.select("prefix", "members", *value_columns, "suffix"))
    stream.write(header)


def read_csv(path: Path) -> Result:
    columns = pl.scan_csv(path.resolve(), glob=False, infer_schema=False).collect_schema().names()
    dtypes = build_long_schema(infer_result_schema(columns))
    if dtypes.names() != columns:
        raise ValueError("unexpected columns")
    escaped = [pl.col(name) for name in columns if name in ("source", "id", "target") or name.startswith("feature_")]
    table = pl.scan_csv(path.resolve(), glob=False, schema=dtypes).with_columns(
        pl.when(text.str.contains(_FORMULA.pattern)).then(text.str.strip_prefix("'")).otherwise(text)
        for text in escaped
    )
    return Result.from_table(path, table, read_sidecar_record(path, _get_record_path(path)))


def escape_formulas(frame: pl.DataFrame) -> pl.DataFrame:
    """Prefix an apostrophe to each column name and string that a spreadsheet would evaluate."""
    return pl.DataFrame({_escape_formula(column.name): _map_strings(column, _escape_formula) for column in frame})


def _escape_formula(text: str) -> str:
    return f"'{text}" if _FORMULA.match(text) and not _NUMBER.fullmatch(text) else text


def _format_field(text: str) -> str:
    text = _escape_formula(text)
    return '"' + text.replace('"', '""') + '"' if _NEEDS_QUOTES.search(text) else text


def _map_strings(column: pl.Series, function: Callable[[str], str]) -> pl.Series:
    texts = set(column.to_list()) - {None} if column.dtype == pl.String else set()
    replacements = {text: mapped for text in texts if (mapped := function(text)) != text}
    return column.replace(replacements) if replacements else column


def _format_rows(frame: pl.DataFrame, name: str) -> pl.Series:
    fields = pl.DataFrame([_map_strings(column, _format_field) for column in frame])
    return fields.select(pl.concat_str(pl.all().cast(pl.String).fill_null(""), separator=",").alias(name)).to_series()


def _get_record_path(path: Path) -> Path:
    return path.with_name(f"{path.stem}.run.json")


FORMAT = OutputFormat((".csv",), write_csv, get_record_path=_get_record_path, read=read_csv)

"""JSON Lines: one explanation per line. The record is a sidecar file."""

import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import IO

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Array
from synergy_cli.results.block import KEY_COLUMNS, METADATA_SCHEMA, ResultBatch, ResultSchema
from synergy_cli.results.formats.base import (
    BOM,
    OutputFormat,
    RecordGetter,
    dump_json,
    read_sidecar_record,
    write_unquoted,
)
from synergy_cli.results.long_table import VALUE_COLUMNS, build_long_schema, get_feature_columns
from synergy_cli.results.result import Record, Result

READ_BATCH_BYTES = 2**23
EXPLANATION_PREFIXES = (b'{"row"', b'{"source')
DELIMITER = "\x01"
"""JSON has no raw control characters."""
INTERACTIONS_START, ENTRY_START = b',"interactions":[', b'{"features":['


def write_jsonl(batches: Iterable[ResultBatch], stream: IO[bytes], schema: ResultSchema, _: RecordGetter) -> None:
    for batch in batches:
        write_explanations(stream, batch, schema, pl.lit(""), "\n")


def write_explanations(
    stream: IO[bytes], batch: ResultBatch, schema: ResultSchema, prefix: pl.Expr, suffix: str
) -> None:
    """Write each explanation as a JSON object between `prefix` and `suffix`.

    Each entry becomes one string. The empty set's opens the object, and the last one's closes it.
    """
    required = [*schema.key_columns, *(name for name in METADATA_SCHEMA if name not in (*KEY_COLUMNS, "message"))]
    optional = [name for name in batch.metadata.columns if name not in (*KEY_COLUMNS, *required)]
    row_features = "" if schema.features else f',"features":{dump_json(batch.features)}'
    encoded_metadata = pl.concat_str(
        prefix,
        pl.struct(required).struct.json_encode().str.strip_suffix("}"),
        *(
            pl.when(pl.col(name).is_not_null()).then(
                "," + pl.struct(name).struct.json_encode().str.slice(1).str.strip_suffix("}")
            )
            for name in optional
        ),
        pl.lit(row_features + ',"interactions":['),
        ignore_nulls=True,
    )
    offsets, entry_count = batch.entry_offsets, len(batch.entries["set"])
    headers = pl.repeat(None, entry_count, dtype=pl.String, eager=True)
    headers.scatter(offsets, batch.metadata.select(encoded_metadata).to_series())
    names = pl.Series([*map(dump_json, batch.features), None], dtype=pl.String)
    members = batch.get_members(schema.order)[batch.entries["set"]]
    features = dict(zip(get_feature_columns(members.shape[1]), map(names.gather, members.T), strict=True))
    is_last = np.zeros(entry_count, bool)
    is_last[offsets + batch.entry_counts - 1] = True
    values = {name: column for name, column in batch.entries.items() if name != "set"}
    frame = pl.DataFrame({"header": headers, "is_last": is_last, **features, **values})
    interaction = pl.concat_str(
        pl.lit('{"features":['),
        pl.concat_str(list(features), separator=",", ignore_nulls=True),
        pl.lit("]"),
        *(token for name in values for token in (pl.lit(f',"{name}":'), pl.col(name))),
        pl.when("is_last").then(pl.lit("}]}" + suffix)).otherwise(pl.lit("},")),
    )
    header = pl.when("is_last").then(pl.col("header") + "]}" + suffix).otherwise("header")
    write_unquoted(stream, frame.select(pl.coalesce(header, interaction)), line_terminator="")


def read_jsonl(path: Path) -> Result:
    return scan_explanations(path, partial(iter_lines, path), read_sidecar_record(path, _get_record_path(path)))


def iter_lines(path: Path) -> Iterator[bytes]:
    with path.open("rb", buffering=2**20) as file:
        yield from (line.removeprefix(BOM) for line in file if not line.isspace())


def scan_explanations(path: Path, open_lines: Callable[[], Iterator[bytes]], record: Record | None) -> Result:
    """Return a result that streams from `open_lines()`, which yields one JSON explanation at a time."""
    schema = _infer_schema(map(_split_line, open_lines()), record)

    def iter_frames(
        columns: list[str] | None, predicate: pl.Expr | None, limit: int | None, _: int | None
    ) -> Iterator[pl.DataFrame]:
        lines = open_lines()
        while limit != 0 and (batch := _take_next_lines(lines)):
            try:
                frame = _to_long_table(batch, schema).slice(0, limit)
            except ValueError, pl.exceptions.PolarsError:  # another program may have rewritten the entries
                frame = _to_long_table(list(map(_normalize_line, batch)), schema).slice(0, limit)
            limit = limit and limit - len(frame)
            yield (frame if predicate is None else frame.filter(predicate)).select(columns or pl.all())

    def read_metadata() -> pl.DataFrame:
        rows = [json.loads(_split_line(line)[0]) for line in open_lines()]
        return pl.DataFrame(rows, infer_schema_length=None) if rows else METADATA_SCHEMA.to_frame()

    table = pl.io.plugins.register_io_source(iter_frames, schema=build_long_schema(schema))
    return Result.from_table(path, table, record, read_metadata)


def _take_next_lines(lines: Iterator[bytes]) -> list[bytes]:
    batch, byte_count = [], 0
    while byte_count < READ_BATCH_BYTES and (line := next(lines, None)):
        batch.append(line)
        byte_count += len(line)
    return batch


def _split_line(line: bytes) -> tuple[bytes, memoryview]:
    """Return an explanation's other keys as a JSON object, and the text of its interactions without the brackets."""
    start, end = line.find(INTERACTIONS_START), line.rfind(b"]")
    entries = memoryview(line)[start + len(INTERACTIONS_START) : end]
    has_entries = entries[: len(ENTRY_START)] == ENTRY_START and bytes(entries[-1:]) == b"}"
    if start < 0 or line[end:].rstrip() != b"]}" or (entries and not has_entries):
        return _split_line(_normalize_line(line))
    return line[:start] + b"}", entries


def _normalize_line(line: bytes) -> bytes:
    """Rewrite an explanation with the writer's key order and spacing."""
    explanation = json.loads(line)
    interactions = [
        {"features": list(item["features"])} | {name: item[name] for name in VALUE_COLUMNS if name in item}
        for item in explanation.pop("interactions")
    ]
    return json.dumps({"row": None} | explanation | {"interactions": interactions}, separators=(",", ":")).encode()


def _infer_schema(lines: Iterator[tuple[bytes, memoryview]], record: Record | None) -> ResultSchema:
    """Read up to the first row with values, which has every method and shows whether there are totals."""
    keys, order, has_totals = {"row"}, 1, bool(record and record["run"]["spec"].get("total"))
    explanations = (
        json.loads(metadata) | {"has_total": b',"total":' in bytes(entries[-100:])} for metadata, entries in lines
    )
    for _, group in groupby(explanations, lambda item: (item.get("source"), item["row"])):
        items = list(group)
        keys.update(*items)
        order = max(order, *(item["order"] for item in items))
        has_totals = has_totals or any(item["has_total"] for item in items)
        if any(item["status"] != "failed" for item in items):
            break
    if record and record["features"]:
        order = min(order, len(record["features"]))
    return ResultSchema(None, order, tuple(key for key in KEY_COLUMNS if key in keys), has_totals)


def _to_long_table(lines: list[bytes], schema: ResultSchema) -> pl.DataFrame:
    objects, texts = zip(*map(_split_line, lines), strict=True)
    value_columns = [name for name in VALUE_COLUMNS if name != "total" or schema.has_totals]
    empty_set = json.dumps({"features": []} | dict.fromkeys(value_columns, 0), separators=(",", ":")).encode()
    text = bytearray(b",").join(part for text in texts for part in (empty_set, text) if part)
    entries = _parse_entries(text, value_columns, schema.order)
    is_empty_set, columns = pl.col("size") == 0, build_long_schema(schema).names()
    starts = (entries["size"] == 0).arg_true()
    metadata = pl.read_ndjson(b"\n".join(objects), schema=METADATA_SCHEMA)
    if len(starts) != len(metadata) or (entries["size"] > schema.order).any():
        raise ValueError("an empty set, or runs of different orders in one file")
    metadata = metadata.select("baseline_prediction", *(name for name in columns if name in METADATA_SCHEMA))
    repeated = metadata[np.repeat(np.arange(len(starts), dtype=np.uint32), np.diff(starts, append=len(entries)))]
    table = repeated.hstack(entries).with_columns(
        pl.when(pl.col("status") != "failed").then(pl.col("^(error|total)$")),
        value=pl.when(is_empty_set).then("baseline_prediction").otherwise("value"),
    )
    return table.select(columns)


def _parse_entries(text: bytearray, value_columns: list[str], order: int) -> pl.DataFrame:
    """Parse comma-separated interactions as CSV, which is five times faster than as JSON. Overwrites `text`.

    Only a key ends in a letter, a quote and a colon: a quote follows a backslash within a string, and a bracket or
    a comma before one. Delimiters replace the colon after each key and the comma before it.
    """
    characters, keys = np.frombuffer(text, np.uint8), ["features", *value_columns]
    colons: Array = np.flatnonzero(characters == ord(":"))
    colons = colons[(characters[colons - 1] == ord('"')) & (characters[colons - 2] >= ord("a"))].reshape(-1, len(keys))
    if (characters[colons - 2] != [ord(key[-1]) for key in keys]).any():
        raise ValueError(f"an interaction has other keys than {keys}")
    characters[colons] = characters[colons[:, 1:] - [len(f',"{key}"') for key in value_columns]] = ord(DELIMITER)
    characters[colons[1:, 0] - len('},{"features"')] = characters[-1] = ord("\n")
    dtypes = {field: pl.Float64 if field in VALUE_COLUMNS else pl.String for key in keys for field in (f"_{key}", key)}
    scan = pl.scan_csv(bytes(text), has_header=False, separator=DELIMITER, quote_char=None, schema=dtypes)
    table = scan.select(keys).collect()
    names = table.drop_in_place("features")
    if b"\\" in text:
        features = names.str.json_decode(pl.List(pl.String))
        sizes, indices = features.list.len(), range(order)
    else:  # every second part is a name
        features = names.str.split('"')
        sizes, indices = features.list.len() // 2, range(1, 2 * order, 2)
    feature_columns = [features.list.get(index, null_on_oob=True) for index in indices]
    return table.with_columns(
        size=sizes.cast(pl.Int32), **dict(zip(get_feature_columns(order), feature_columns, strict=True))
    )


def _get_record_path(path: Path) -> Path:
    return path.with_name(f"{path.name}.run.json")


FORMAT = OutputFormat(
    (".jsonl", ".ndjson"),
    write_jsonl,
    get_record_path=_get_record_path,
    read=read_jsonl,
    matches_file=lambda path, prefix: prefix.startswith(EXPLANATION_PREFIXES) or path.suffix == ".jsonl",
)

"""One JSON document with the explanations and the record. Each explanation is a line, so that it can be streamed."""

import json
import mmap
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO

import polars as pl

from synergy_cli.results.block import ResultBatch, ResultSchema
from synergy_cli.results.formats.base import FORMAT_HEADER, OutputFormat, RecordGetter, dump_json, parse_record
from synergy_cli.results.formats.jsonl import EXPLANATION_PREFIXES, iter_lines, scan_explanations, write_explanations
from synergy_cli.results.result import Result, collect_failures

ARRAY_START = b'"explanations": [\n'
MAX_HEADER_BYTES = 2**26


def write_json(
    batches: Iterable[ResultBatch], stream: IO[bytes], schema: ResultSchema, get_record: RecordGetter
) -> None:
    header = (dump_json(FORMAT_HEADER | {"features": schema.features})[:-1] + ', "explanations": [').encode()
    for batch in batches:
        stream.write(header)
        is_first = (pl.int_range(pl.len()) == 0) & bool(header)
        write_explanations(stream, batch, schema, pl.when(is_first).then(pl.lit("\n")).otherwise(pl.lit(",\n")), "")
        header = b""
    footer = {key: value for key, value in get_record().items() if key not in ("features", "failures")}
    stream.write(header + f"\n], {dump_json(footer)[1:]}\n".encode())


def read_json(path: Path) -> Result:
    """Stream a file that has the writer's line breaks. Load a reformatted one into memory."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as text:
        start, end = text.find(ARRAY_START, 0, MAX_HEADER_BYTES) + len(ARRAY_START), text.rfind(b"\n], ")
        is_streamable = len(ARRAY_START) <= start <= end and text[start : start + 8].startswith(EXPLANATION_PREFIXES)
        record = parse_record(path, text[:start] + text[end:] if is_streamable else text[:])

    def open_lines() -> Iterator[bytes]:
        yield from (json.dumps(item, separators=(",", ":")).encode() for item in record["explanations"])
        if is_streamable:
            yield from (line.rstrip(b",\r\n") for line in iter_lines(path) if line.startswith(EXPLANATION_PREFIXES))

    record["failures"] = collect_failures(json.loads(line) for line in open_lines() if b'"status":"failed"' in line)
    return scan_explanations(path, open_lines, record)


FORMAT = OutputFormat(
    (".json",), write_json, read=read_json, matches_file=lambda _, prefix: prefix.lstrip().startswith(b"{")
)

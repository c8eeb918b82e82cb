"""The interface of an output format, and helpers that formats share."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO, Any

import polars as pl

from synergy_cli.core.errors import SynergyError
from synergy_cli.results.block import ResultBatch, ResultSchema
from synergy_cli.results.result import Record, Result

FORMAT_HEADER = {"format": "synergy-result", "version": 1}
MAX_BUFFERED_ROWS = 2**18
BOM = b"\xef\xbb\xbf"

RecordGetter = Callable[[], Record]
"""Valid only after the last batch has been consumed."""
Writer = Callable[[Iterable[ResultBatch], IO[bytes], ResultSchema, RecordGetter], None]


@dataclass(frozen=True)
class OutputFormat:
    extensions: tuple[str, ...] = ()
    """The suffixes of `out` that select the format."""
    write: Writer | None = None
    """Writes all batches to one stream, as they arrive."""
    iter_documents: Callable[[ResultBatch], Iterator[tuple[dict[str, Any], str]]] | None = None
    """Replaces `write` if each explanation is a JSON file. Yields the metadata and the text of each."""
    get_record_path: Callable[[Path], Path] | None = None
    """The path of the sidecar file for the record, if the format can't embed it."""
    is_binary: bool = False
    read: Callable[[Path], Result] | None = None
    """Opens a file lazily. KeyError, TypeError, ValueError and polars errors are reported as a damaged file."""
    matches_file: Callable[[Path, bytes], bool] = lambda path, prefix: False
    """Whether `read` applies to a file, by its path and first 64 bytes."""


def dump_json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def write_unquoted(stream: IO[bytes], frame: pl.DataFrame, line_terminator: str = "\n") -> None:
    """Write comma-separated rows through a buffer, so that a full disk or a closed pipe raises Python's OSError."""
    for rows in frame.iter_slices(MAX_BUFFERED_ROWS):
        buffer = io.BytesIO()
        rows.write_csv(buffer, include_header=False, quote_style="never", line_terminator=line_terminator)
        stream.write(buffer.getbuffer())
    stream.flush()


def parse_record(path: Path, text: str | bytes) -> Record:
    """Parse the record of the result at `path`, and validate its format version."""
    record: Record = json.loads(text)
    if record["format"] != FORMAT_HEADER["format"]:
        if record["format"] in ("synergy-decomposition", "synergy-reasons", "synergy-surface"):
            raise SynergyError(
                f"{path} has the format {record['format']}, but a result of `synergy run` is required. "
                "Give a file that it wrote with `format` csv, json, jsonl or parquet."
            )
        raise ValueError("unknown format")
    if record["version"] != FORMAT_HEADER["version"]:
        raise SynergyError(f"{path} is in result format {record['version']}, from a later synergy. Upgrade.")
    from synergy_cli.results.record_validation import validate_record  # only readers pay for building it

    validate_record(record)
    return record


def read_sidecar_record(path: Path, record_path: Path) -> Record | None:
    return parse_record(path, record_path.read_bytes()) if record_path.is_file() else None

"""The long table as Parquet, with the record in the file's metadata."""

import io
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from queue import Empty, Full, Queue
from typing import IO

import polars as pl

from synergy_cli.results.block import ResultBatch, ResultSchema
from synergy_cli.results.formats.base import FORMAT_HEADER, OutputFormat, RecordGetter, dump_json, parse_record
from synergy_cli.results.long_table import LongTableBuilder, build_long_schema
from synergy_cli.results.result import Result

METADATA_KEY = "synergy"
ROW_GROUP_SIZE = 2**18
POLL_SECONDS = 0.1


def write_parquet(
    batches: Iterable[ResultBatch], stream: IO[bytes], schema: ResultSchema, get_record: RecordGetter
) -> None:
    builder = LongTableBuilder(schema)
    frames: Queue[pl.DataFrame | None] = Queue(1)
    # The Arrow schema declares strings, since other programs would read enums as categoricals.
    empty_file = io.BytesIO()
    build_long_schema(schema).to_frame().write_parquet(empty_file)
    metadata = pl.read_parquet_metadata(io.BytesIO(empty_file.getvalue()))
    is_closed = False

    def iter_frames(*_: object) -> Iterator[pl.DataFrame]:
        while not is_closed:
            with suppress(Empty):
                if (frame := frames.get(timeout=POLL_SECONDS)) is None:
                    return
                yield frame

    def sink_frames() -> None:
        pl.io.plugins.register_io_source(iter_frames, schema=builder.schema).sink_parquet(
            stream, compression="snappy", statistics=False, row_group_size=ROW_GROUP_SIZE, metadata=lambda _: metadata
        )

    def enqueue_frame(frame: pl.DataFrame | None) -> None:
        while not future.done():
            with suppress(Full):
                return frames.put(frame, timeout=POLL_SECONDS)
        future.result()
        return None

    # polars pulls its input, and would block this thread uninterruptibly.
    with ThreadPoolExecutor(1) as pool:
        future = pool.submit(sink_frames)
        try:
            for batch in batches:
                enqueue_frame(builder.build_frame(batch))
            metadata[METADATA_KEY] = dump_json(FORMAT_HEADER | get_record())
            enqueue_frame(None)
            future.result()
        finally:
            is_closed = True  # not a call, which a second interrupt could abort and leave polars blocked


def read_parquet(path: Path) -> Result:
    record = parse_record(path, pl.read_parquet_metadata(path.resolve())[METADATA_KEY])
    return Result.from_table(path, pl.scan_parquet(path.resolve(), glob=False, hive_partitioning=False), record)


FORMAT = OutputFormat(
    (".parquet",),
    write_parquet,
    is_binary=True,
    read=read_parquet,
    matches_file=lambda _, prefix: prefix.startswith(b"PAR1"),
)

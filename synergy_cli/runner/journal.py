"""The journal of a run that writes a file: a write-ahead log of chunk results, from which a rerun resumes.

It is a series of frames, each a length, a CRC-32 and a payload. The first frame is the run's fingerprint.
Each entry after it is four frames: JSON with the chunk's row range, the explanations' metadata, the values, and
the members of their sets.
"""

import io
import json
import logging
import os
import struct
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.core.files import get_sidecar_path, sync_directory
from synergy_cli.data.dataset import Chunk
from synergy_cli.results.block import ResultBatch
from synergy_cli.runner.task import ChunkResult

FRAME_HEADER = struct.Struct("<QI")
ENTRY_COUNT_COLUMN = "entry_count"
SYNC_INTERVAL_SECONDS = 5.0
"""Bounds the work that a power failure can lose. A killed process loses no written entry."""

log = logging.getLogger(__name__)


class _InvalidFrameError(Exception):
    """The file has ended, or the frame is truncated or corrupt."""


class Journal:
    def __init__(self, file: io.FileIO, path: Path, fingerprint: dict[str, Any]) -> None:
        self._file, self._path = file, path
        self._fingerprint = json.loads(json.dumps(fingerprint))
        self._row_count = 0
        self._last_sync_time = time.monotonic()
        self._is_appending = False
        self.changed_keys = self._compare_fingerprint()
        """The fingerprint's keys that differ from the file's. None if the file has no valid first frame."""
        self._valid_size = file.tell() if self.changed_keys == [] else 0

    @property
    def has_entries(self) -> bool:
        """Whether any run could resume from the file."""
        self._file.seek(0)
        with suppress(_InvalidFrameError):
            return bool(self._read_frame() and self._read_frame())
        return False

    def read_chunk_result(self, chunk: Chunk) -> ChunkResult | None:
        """Return the next entry, if it is intact and was computed from exactly the rows of `chunk`."""
        if not self._valid_size or self._is_appending:
            return None
        self._file.seek(self._valid_size)
        try:
            entry = json.loads(self._read_frame())
            if entry["chunk"] != self._describe_chunk(chunk):
                return None
            metadata, entries, sets = (pl.read_ipc_stream(self._read_frame()) for _ in range(3))
        except _InvalidFrameError:
            return None
        self._valid_size = self._file.tell()
        self._row_count += len(chunk)
        counts = metadata.drop_in_place(ENTRY_COUNT_COLUMN).to_numpy()
        arrays = {column.name: column.to_numpy() for column in entries}
        batch = ResultBatch(tuple(entry["features"]), metadata, counts, arrays, sets.to_numpy() if len(sets) else None)
        return ChunkResult(batch, entry["check_statistics"])

    def append_chunk_result(self, chunk: Chunk, result: ChunkResult) -> None:
        if not self._is_appending:
            self._truncate_invalid_frames()
        batch = result.batch
        entry = {"chunk": self._describe_chunk(chunk), "features": batch.features}
        self._write_frame(json.dumps(entry | {"check_statistics": result.check_statistics}).encode())
        metadata = batch.metadata.hstack([pl.Series(ENTRY_COUNT_COLUMN, batch.entry_counts)])
        for table in (metadata, pl.DataFrame(dict(batch.entries)), pl.DataFrame(batch.members, orient="row")):
            self._write_frame(table.write_ipc_stream(None, compression="lz4").getbuffer())
        self._row_count += len(chunk)
        if time.monotonic() - self._last_sync_time > SYNC_INTERVAL_SECONDS:
            self.sync_to_disk()

    def sync_to_disk(self) -> None:
        os.fsync(self._file.fileno())
        sync_directory(self._path.parent)
        self._last_sync_time = time.monotonic()

    def _compare_fingerprint(self) -> list[str] | None:
        try:
            stored = json.loads(self._read_frame())
        except _InvalidFrameError:
            return None
        return [key for key in self._fingerprint | stored if self._fingerprint.get(key) != stored.get(key)]

    def _truncate_invalid_frames(self) -> None:
        """Deferred to the first new entry, so that a run which fails before it leaves the file unchanged."""
        if self.changed_keys:
            log.warning(
                f"Discarding the journal of an interrupted run that differs in {format_names(self.changed_keys)}."
            )
        elif self.changed_keys is None and os.fstat(self._file.fileno()).st_size:
            log.warning(f"The journal {self._path.name} is corrupt. Starting from the first row.")
        self._file.seek(self._valid_size)
        self._file.truncate()
        self._is_appending = True
        if not self._valid_size:
            self._write_frame(json.dumps(self._fingerprint).encode())

    def _describe_chunk(self, chunk: Chunk) -> dict[str, int]:
        """Return the range among the selected rows. The checksum rejects rows read while the input was modified."""
        checksum = 0
        for array in (chunk.keys.positions, chunk.keys.ids, chunk.keys.error_messages, *chunk.inputs.rows.values()):
            content = repr(array.tolist()).encode() if array.dtype.hasobject else np.ascontiguousarray(array)
            checksum = zlib.crc32(content, checksum)
        return {"start": self._row_count, "stop": self._row_count + len(chunk), "crc32": checksum}

    def _read_frame(self) -> bytes:
        length, checksum = FRAME_HEADER.unpack(self._file.read(FRAME_HEADER.size).ljust(FRAME_HEADER.size, b"\0"))
        if not 0 < length <= os.fstat(self._file.fileno()).st_size - self._file.tell():
            raise _InvalidFrameError
        payload = self._file.read(length)
        if zlib.crc32(payload) != checksum:
            raise _InvalidFrameError
        return payload

    def _write_frame(self, payload: bytes | memoryview) -> None:
        for remaining in (memoryview(FRAME_HEADER.pack(len(payload), zlib.crc32(payload))), memoryview(payload)):
            while remaining:
                remaining = remaining[self._file.write(remaining) :]


@contextmanager
def lock_output(out: Path) -> Iterator[None]:
    """Hold the lock on `out`. Raise SynergyError if another run holds it."""
    from filelock import FileLock, Timeout

    resolved = out.resolve()
    resolved.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(get_sidecar_path(resolved, "lock"), blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise SynergyError(f"Another run is writing {out}. Wait for it, or choose another `out`.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()


@contextmanager
def open_journal(out: Path, fingerprint: dict[str, Any], resume: bool) -> Iterator[Journal]:
    """Open the journal of `out`, whose lock the caller holds. It is deleted once the run has succeeded.

    A journal with this `fingerprint` is always reused. With `resume`, one with another fingerprint is an error.
    """
    path = get_sidecar_path(out.resolve(), "journal")
    with io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600), "r+") as file:
        journal = Journal(file, path, fingerprint)
        if resume and journal.changed_keys:
            raise SynergyError(
                "The interrupted run can't be resumed, as this has changed since: "
                f"{format_names(journal.changed_keys)}. Undo that, or leave out --resume to start again."
            )
        is_complete = False
        try:
            yield journal
            is_complete = True
        finally:
            if is_complete or not journal.has_entries:
                file.close()
                path.unlink()

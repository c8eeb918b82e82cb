"""Writing files so that each is replaced atomically, and no input is overwritten."""

import glob
import io
import os
import shutil
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from threading import Event
from typing import IO, cast

from synergy_cli.core.errors import SynergyError
from synergy_cli.core.streams import TerminalBuffer

SYNC_POLL_SECONDS = 0.05
MIN_BACKGROUND_SYNC_BYTES = 2**24


def expand_pattern(pattern: str) -> list[str]:
    """Return `pattern` if that path exists, and else the sorted files that it matches as a glob."""
    if os.path.exists(pattern):  # noqa: PTH110 (Path raises on a pattern that is too long for a name)
        return [pattern]
    return sorted(name for name in glob.glob(pattern, recursive=True) if not Path(name).is_dir())  # noqa: PTH207


def spool_stream(stream: IO[bytes], path: Path) -> Path:
    """Copy `stream` to `path`, so that it can be read more than once."""
    with path.open("wb") as copy:
        shutil.copyfileobj(stream, copy)
    return path


def is_device(path: Path) -> bool:
    """Whether it is a pipe, /dev/stdout or the like, which can only be written in place."""
    return path.is_fifo() or path.is_char_device() or path.parts[:3] in (("/", "dev", "stdout"), ("/", "dev", "fd"))


@contextmanager
def open_atomic(path: Path, tag: str = "") -> Iterator[IO[bytes]]:
    """A stream whose content replaces the file when the block ends without an error.

    A caller that holds a lock passes a fixed `tag`, so that a killed run's temporary file is reused.
    """
    if is_device(path):
        with path.open("ab") as stream:
            if stream.isatty():
                with io.TextIOWrapper(stream, errors="backslashreplace") as terminal:
                    yield cast(IO[bytes], TerminalBuffer(terminal))
            else:
                yield stream
        return
    path = path.resolve()
    if path.is_dir():
        raise SynergyError(f"{path} is a directory. Give the path of a file in it.")
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = get_sidecar_path(path, f"{tag or os.getpid()}.partial")
    try:
        partial.unlink(missing_ok=True)
        with partial.open("xb") as stream:
            with suppress(FileNotFoundError):
                shutil.copymode(path, partial)
            with _sync_in_background(stream.fileno()):
                yield stream
            sync_file(stream)
        partial.replace(path)
        sync_directory(path.parent)
    finally:
        partial.unlink(missing_ok=True)


def sync_file(stream: IO[bytes]) -> None:
    """Without this, a power failure after a rename can leave the new name on an empty file."""
    stream.flush()
    os.fsync(stream.fileno())


@contextmanager
def _sync_in_background(descriptor: int) -> Iterator[None]:
    """Sync a growing file during the block. Otherwise the last sync waits for the disk to write all of it."""
    is_done = Event()

    def sync_growth() -> None:
        synced_size = 0
        while not is_done.wait(SYNC_POLL_SECONDS):
            if (size := os.fstat(descriptor).st_size) - synced_size > MIN_BACKGROUND_SYNC_BYTES:
                os.fsync(descriptor)
                synced_size = size

    with ThreadPoolExecutor(1) as pool:
        try:
            future = pool.submit(sync_growth)
            yield
        finally:
            is_done.set()
        future.result()  # the kernel reports a write error to only one sync


def sync_directory(path: Path) -> None:
    """Persist the directory's entries. Windows and some network file systems don't support that."""
    with suppress(OSError):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def write_text(path: Path, text: str) -> None:
    with open_atomic(path) as stream:
        stream.write(text.encode())


def get_sidecar_path(path: Path, suffix: str) -> Path:
    return path.with_name(f".{path.name}.{suffix}")


def validate_output_paths(input_paths: Iterable[Path | None], output_paths: Iterable[Path | None]) -> None:
    """Raise SynergyError if an output path aliases an input path or another output path."""
    inputs = {_get_file_identity(path) for path in input_paths if path}
    outputs = set()
    for path in (path for path in output_paths if path and not is_device(path)):
        if _get_file_identity(path) in inputs:
            raise SynergyError(
                f"{path} is one of the files that are read, so it can't be written. Choose another name."
            )
        if _get_file_identity(path) in outputs:
            raise SynergyError(f"Two outputs would both be {path}. Give each a name of its own.")
        outputs.add(_get_file_identity(path))


def _get_file_identity(path: Path) -> object:
    try:
        status = path.stat()
    except OSError:
        return path.resolve()
    return status.st_dev, status.st_ino

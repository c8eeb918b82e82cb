"""Detects an input file that changes while it is being read, or between two passes over it."""

import hashlib
import io
import os
from collections import deque
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager, suppress
from itertools import count
from pathlib import Path
from typing import Any

from synergy_cli.core.errors import SynergyError
from synergy_cli.data.formats.decoding import join_blocks

HASH_BLOCK_BYTES = 2**20


class InputChangedError(SynergyError):
    """Aborts the run, as rows of the old content may have been explained already."""

    def __init__(self, name: str) -> None:
        super().__init__(
            f"{name} changed while it was being read, so the result would be incomplete or mixed. "
            "Run again when no process writes to it."
        )


class FileSnapshot:
    """The hashes of a file as first read. Every later pass must read the same bytes."""

    def __init__(self, name: str, path: Path) -> None:
        self.name, self.path = name, path
        self._version = _get_version(path.stat())
        self._prefix_hashes: dict[int, str] = {}
        """Block index → SHA-256 of the file up to that block's end."""
        self._sha256: str | None = None

    @contextmanager
    def open(self) -> Iterator[io.BufferedReader[Any]]:
        with closing(self._iter_verified_blocks()) as blocks:
            yield join_blocks(blocks)

    def get_sha256(self) -> str | None:
        self.verify_unchanged()
        return self._sha256 or self._hash_file()

    def verify_unchanged(self) -> None:
        """Raise InputChangedError unless the file is unmodified, or provably has the same content."""
        with suppress(OSError):
            version = _get_version(self.path.stat())
            if version == self._version or (self._sha256 and self._hash_file()):
                self._version = version
                return
        raise InputChangedError(self.name)

    def _hash_file(self) -> str | None:
        deque(self._iter_verified_blocks(), maxlen=0)
        return self._sha256

    def _iter_verified_blocks(self) -> Generator[bytes]:
        """Verify each block before yielding it, and store the file's hash at the last one."""
        digest = hashlib.sha256()
        with self.path.open("rb") as file:
            for index in count():
                digest.update(block := file.read(HASH_BLOCK_BYTES))
                prefix_hash, version = digest.hexdigest(), _get_version(os.fstat(file.fileno()))
                is_unverifiable = index not in self._prefix_hashes and version != self._version
                if is_unverifiable or self._prefix_hashes.setdefault(index, prefix_hash) != prefix_hash:
                    raise InputChangedError(self.name)
                if len(block) < HASH_BLOCK_BYTES:
                    break
                yield block
        self._sha256 = prefix_hash
        yield block


def _get_version(status: os.stat_result) -> tuple[int, ...]:
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns

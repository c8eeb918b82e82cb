"""Character encoding detection and decoding."""

import io
from collections.abc import Iterator
from itertools import chain
from typing import IO, Any

from synergy_cli.data.formats.raw_table import BLOCK_BYTES, Dialect

UNICODE_ENCODINGS = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32")


def decode_stream(stream: IO[bytes], dialect: Dialect) -> tuple[str, io.TextIOWrapper[Any]]:
    """Return the first block of text, without a byte-order mark, and a stream of the remaining text."""
    sample = stream.read(BLOCK_BYTES + 1)
    encoding = dialect.encoding
    if encoding is None or not dialect.is_binding:
        import chardet

        # Legacy code pages are indistinguishable in short files, so only one is a candidate.
        detected = chardet.detect(
            sample,
            max_bytes=BLOCK_BYTES,
            include_encodings=(*UNICODE_ENCODINGS, encoding or "cp1252"),
            no_match_encoding="utf-8",
            compat_names=False,
        )["encoding"]
        encoding = "utf-8" if detected in (None, "ascii") else detected
    text = io.TextIOWrapper(join_blocks(chain([sample], iter(lambda: stream.read(BLOCK_BYTES), b""))), encoding)
    return text.read(BLOCK_BYTES).removeprefix("\ufeff"), text


def iter_utf8(first_block: str, text: IO[str]) -> Iterator[bytes]:
    return (block.encode() for block in chain([first_block], iter(lambda: text.read(BLOCK_BYTES), "")))


def join_blocks(blocks: Iterator[bytes]) -> io.BufferedReader[Any]:
    return io.BufferedReader(_BlockReader(blocks))


class _BlockReader(io.RawIOBase):
    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._pending = blocks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._pending.readinto(buffer):
            return count
        self._pending = io.BytesIO(next(self._blocks, b""))
        return self._pending.readinto(buffer)

"""Standard output that works under any locale, and passes no control characters from data to a terminal."""

import codecs
import io
import re
import sys
from collections.abc import Buffer
from typing import TextIO

CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
"""C0, DEL and C1, except tab and line feed."""


class TerminalBuffer(io.BufferedIOBase):
    """Takes UTF-8, and writes it in the terminal's encoding with control characters as JSON escapes."""

    def __init__(self, terminal: TextIO) -> None:
        self._terminal = terminal
        self._decoder = codecs.getincrementaldecoder("utf-8")("backslashreplace")
        self.allows_styles = False
        """Set for a writer that emits color codes, and so escapes users' text itself."""

    def write(self, data: Buffer) -> int:
        text = self._decoder.decode(bytes(data))
        if not self.allows_styles:
            text = CONTROL_CHARACTER.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
        self._terminal.write(text)
        self._terminal.flush()
        return memoryview(data).nbytes

    def writable(self) -> bool:
        return True

    def isatty(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._terminal.fileno()


def configure_stdout() -> None:
    """UTF-8 in a file or a pipe. A terminal keeps its encoding, and shows other characters as escapes."""
    if not isinstance(sys.stdout, io.TextIOWrapper):
        return
    if sys.stdout.isatty():
        sys.stdout.reconfigure(errors="backslashreplace")
        sys.stdout = io.TextIOWrapper(
            TerminalBuffer(sys.stdout), "utf-8", "backslashreplace", newline="\n", write_through=True
        )
    else:
        sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")

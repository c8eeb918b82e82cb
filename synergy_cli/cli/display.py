"""Printing tables, lines and JSON. User text is never interpreted as markup or as a control code."""

import json
import math
import os
import re
import sys
from collections.abc import Callable, Iterable, Sequence
from itertools import zip_longest
from typing import IO, TYPE_CHECKING, Any

from synergy_cli.core.errors import escape_control_characters
from synergy_cli.core.streams import TerminalBuffer

if TYPE_CHECKING:
    from rich.console import Console

REDIRECTED_WIDTH = 200
JSON_BATCH_SIZE = 2**15


def create_console(file: IO[str] | None = None) -> Console:
    """Create a console whose styles reach a terminal unescaped. The caller must escape user text."""
    from rich.console import Console

    if isinstance(buffer := getattr(file or sys.stdout, "buffer", None), TerminalBuffer):
        buffer.allows_styles = True
    width = None if (file or sys.stdout).isatty() else REDIRECTED_WIDTH
    return Console(file=file, markup=False, emoji=False, highlight=False, width=width)


def print_stderr(message: str) -> None:
    print(escape_control_characters(message), file=sys.stderr, flush=True)


def print_lines(*lines: str) -> None:
    for line in lines:
        print(escape_control_characters(line))


def print_json(value: Any) -> None:
    """A polars frame in `value` is printed as an array with a row on each line, several times faster than dicts."""
    frames: list[Any] = []
    placeholder = os.urandom(16).hex()

    def defer_frame(frame: Any) -> str:
        frames.append(frame)
        return placeholder

    *texts, last_text = json.dumps(value, indent=2, default=defer_frame).split(json.dumps(placeholder))
    for text, frame in zip(texts, frames, strict=True):
        line = text.rpartition("\n")[2]
        newline = "\n" + line[: len(line) - len(line.lstrip())]
        sys.stdout.write(f"{text}[")
        for index, rows in enumerate(frame.iter_slices(JSON_BATCH_SIZE)):
            lines = rows.write_ndjson()[:-1].replace("\n", f",{newline}  ")
            if not lines.isascii() or "\x7f" in lines:
                lines = re.sub(r"[^\0-~]+", lambda match: json.dumps(match[0])[1:-1], lines)
            sys.stdout.write(f"{',' if index else ''}{newline}  {lines}")
        sys.stdout.write(f"{newline}]" if len(frame) else "]")
    print(last_text)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]], right_aligned: Sequence[str] = ()) -> None:
    """Print `rows` in aligned columns. A `header` of empty strings is omitted."""
    lines = [["\n".join(map(escape_control_characters, str(cell).split("\n"))) for cell in row] for row in rows]
    if not sys.stdout.isatty() and (text := _pad_cells(header, lines, right_aligned)):
        print(text)
        return
    from rich.table import Column, Table

    columns = (
        Column(
            escape_control_characters(name),
            justify="right" if name in right_aligned else "left",
            overflow="fold",
            no_wrap=name in right_aligned,
        )
        for name in header
    )
    table = Table(*columns, box=None, pad_edge=False, show_header=any(header), header_style="bold")
    for line in lines:
        table.add_row(*line)
    console = create_console()
    with console.capture() as captured:
        console.print(table)
    print("\n".join(line.rstrip() for line in captured.get().splitlines()))


def _pad_cells(header: Sequence[str], lines: list[list[str]], right_aligned: Sequence[str]) -> str | None:
    """Lay out a redirected table, or return None if it must wrap. rich takes 10 ms for each of a result's targets."""
    from rich.cells import cell_len

    lines = [list(map(escape_control_characters, header)), *lines] if any(header) else lines
    columns = list(zip_longest(*lines, fillvalue=""))
    widths = [max(1, *map(cell_len, column)) for column in columns]
    if sum(widths) + 2 * len(widths) > REDIRECTED_WIDTH or any("\n" in cell for line in lines for cell in line):
        return None

    def pad_cell(cell: str, name: str, width: int) -> str:
        padding = " " * (width - cell_len(cell))
        return padding + cell if name in right_aligned else cell + padding

    return "\n".join("  ".join(map(pad_cell, line, header, widths, strict=False)).rstrip() for line in lines)


def count_decimals(max_magnitude: float) -> int:
    """Count the decimals that give `max_magnitude` four significant digits. Negative from 10,000."""
    return 3 - math.floor(math.log10(max_magnitude or 1))


def create_number_formatter(max_magnitude: float) -> Callable[..., str]:
    """Return format(number, flags="z"), which aligns the decimal points of numbers up to `max_magnitude`."""
    decimals = count_decimals(max_magnitude)
    style = f".{max(decimals, 0)}f" if -9 < decimals < 9 else ".3e"
    return lambda number, flags="z": f"{number:{flags}{style}}"


def format_duration(seconds: float) -> str:
    for unit, unit_seconds in (("days", 86400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * unit_seconds:
            return f"{seconds / unit_seconds:,.0f} {unit}"
    return f"{seconds:.0f} seconds" if seconds >= 2 else "a second or so"

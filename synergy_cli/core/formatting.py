"""Text formats that messages, tables and plots share."""

from typing import Any


def format_count(count: float, noun: str) -> str:
    return f"{count:,.0f} {noun}" if count == 1 else f"{count:,.0f} {noun}s"


def format_row_label(row: int | None, row_id: str | None = None, source: str | None = None) -> str:
    """Return a label such as "Row 3 (a7) of rows.csv". `row` is None for a file that can't be read."""
    label = "File" if row is None else f"Row {row} ({row_id})" if row_id else f"Row {row}"
    return f"{label} of {source}" if source else label


def format_set_size(size: int) -> str:
    return {1: "single features", 2: "pairs", 3: "triples"}.get(size, f"sets of {size}")


def is_imprecise(share: dict[str, Any]) -> bool:
    """`share` is a set size's fraction in a summary. Many noisy values sum to a share even where the true one is 0."""
    return bool(share["high"] - share["low"] > 0.02)


def format_percentage(share: dict[str, Any]) -> str:
    return f"{share['low']:.0%} to {share['high']:.0%}" if is_imprecise(share) else f"{share['share']:.1%}"


def format_share(share: dict[str, Any]) -> str:
    return f"{format_set_size(share['size'])} {format_percentage(share)}"

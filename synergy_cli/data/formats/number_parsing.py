"""Locale-dependent number parsing: decimal marks, thousands separators and missing-value tokens."""

import math
import re
from collections.abc import Mapping
from unicodedata import normalize

import polars as pl

from synergy_cli.core.errors import SynergyError

MISSING_TEXT = frozenset({"", "na", "n/a", "#n/a", "#na", "nan", "-nan", "null", "none", "<na>"})
MISSING_NUMBER = MISSING_TEXT | {"?", "-", "--", "–", "—", ".", "n.a.", "nil", "missing", "\\n"}
BOOLEAN_VALUES = {"true": 1.0, "false": 0.0}
THREE_DIGITS = r"^[+-]?[1-9]\d{0,2}%s\d{3}$"
"""A mark before exactly three digits is ambiguous: a decimal mark or a thousands separator."""
OTHER_MARK = {".": ",", ",": "."}

Notation = Mapping[str, str]
"""Mark → its replacement in a THREE_DIGITS number: "." for decimals, "" for thousands, none if unknown."""
POINT_NOTATION: Notation = {".": ".", ",": ""}

_PLAIN = re.compile(r"[+-]?((\d+\.?\d*|\.\d+)(e[+-]?\d+)?|inf|infinity)", re.ASCII)
_GROUPED = re.compile(r"([+-]?[1-9]\d{0,2})((?P<mark>[,. '’])\d{3}(?:(?P=mark)\d{3})*)(?!(?P=mark))([.,]\d+)?")
_AMBIGUOUS = re.compile(THREE_DIGITS % "([.,])")
_UNSIGNED = pl.col("text").str.strip_chars().str.strip_chars_start("+-−")
_MARK_EVIDENCE = [
    (_UNSIGNED.str.contains(pattern) & ~_UNSIGNED.str.contains(THREE_DIGITS % "[.,]")).any().alias(f"{kind} {mark}")
    for mark, other in OTHER_MARK.items()
    for kind, pattern in (
        ("grouped", rf"^[1-9]\d{{0,2}}([{other}]\d{{3}})+([{mark}]\d+)?$"),
        ("plain", rf"^[\d '’\u00a0\u202f]*[{mark}]\d+$"),
    )
]
"""Whether an unambiguous number shows each decimal mark. One query is several times faster on a small file."""


def parse_number(text: str, notation: Notation = POINT_NOTATION) -> float | None:
    """Return NaN for a missing value, and None if `text` is not a number or is ambiguous under `notation`."""
    text = _normalize_number(text)
    if text in MISSING_NUMBER:
        return math.nan
    if ambiguous := _AMBIGUOUS.match(text):
        return float(text.replace(ambiguous[1], notation[ambiguous[1]])) if ambiguous[1] in notation else None
    if grouped := _GROUPED.fullmatch(text):
        text = grouped[1] + grouped[2].replace(grouped["mark"], "") + (grouped[4] or "")
    text = text.replace(",", ".")
    return float(text) if _PLAIN.fullmatch(text) else BOOLEAN_VALUES.get(text)


def apply_notation(texts: pl.Series, notation: Notation) -> pl.Series:
    """Convert the THREE_DIGITS numbers in `texts` from `notation` to POINT_NOTATION."""
    converted = texts
    for mark, replacement in notation.items():
        is_ambiguous = texts.str.contains(THREE_DIGITS % f"[{mark}]").fill_null(False)
        converted = texts.str.replace(mark, replacement, literal=True).zip_with(is_ambiguous, converted)
    return converted


def _normalize_number(text: str) -> str:
    return " ".join(normalize("NFKC", text).split()).lower().replace("−", "-")


def describe_parse_error(text: str) -> str:
    if _AMBIGUOUS.match(_normalize_number(text)):
        return "could have decimals or thousands. Set `decimal` to point or comma"
    return "is not a number. Correct it, or leave it empty if it is missing"


class NotationDetector:
    """Infers one file's decimal mark from its unambiguous numbers, block by block."""

    def __init__(self, name: str, default_mark: str | None, declared_mark: str | None = None) -> None:
        """`default_mark` is assumed until a number determines the mark. `declared_mark` overrides both."""
        self._name, self._default_mark, self._declared_mark = name, default_mark, declared_mark
        self._decimal_marks: set[str] = set()
        self._has_thousands_points = False
        self._ambiguous_example: str | None = None
        """An ambiguous number that was read with `default_mark`."""

    @property
    def decimal_mark(self) -> str | None:
        """The declared mark, or the only one that has been observed."""
        return self._declared_mark or (min(self._decimal_marks) if len(self._decimal_marks) == 1 else None)

    @property
    def notation(self) -> Notation:
        if self._declared_mark:
            return {self._declared_mark: ".", OTHER_MARK[self._declared_mark]: ""}
        if self._decimal_marks == {","}:
            return {",": ".", ".": ""} if self._has_thousands_points else {",": "."}
        if self._decimal_marks:
            return POINT_NOTATION if self._decimal_marks == {"."} else {}
        return {self._default_mark: "."} if self._default_mark else {}

    def observe_numbers(self, texts: pl.Series) -> None:
        """Raise SynergyError if `texts` contradict the mark that was assumed for an earlier block."""
        # Only a mark that hasn't been observed yet can change the notation.
        new_marks = "".join(OTHER_MARK.keys() - self._decimal_marks)
        if self._declared_mark or not new_marks:
            return
        if not len(texts := texts.filter(texts.str.contains(f"[{new_marks}]"))):
            return
        evidence = texts.to_frame("text").select(_MARK_EVIDENCE).row(0, named=True)
        self._has_thousands_points |= evidence["grouped ,"]
        self._decimal_marks |= {mark for mark in OTHER_MARK if evidence[f"grouped {mark}"] or evidence[f"plain {mark}"]}
        if self._ambiguous_example and self._decimal_marks - {self._default_mark}:
            raise SynergyError(
                f"{self._name} has numbers such as {self._ambiguous_example}, which were read as decimals, and "
                "later ones with the other decimal mark. Set `decimal` to point or comma."
            )

    def record_assumption(self, texts: pl.Series) -> None:
        """Record the first number in `texts` whose value depends on `default_mark`."""
        if self._default_mark and not (self._declared_mark or self._decimal_marks or self._ambiguous_example):
            is_ambiguous = texts.str.strip_chars().str.contains(THREE_DIGITS % f"[{self._default_mark}]")
            self._ambiguous_example = next(iter(texts.filter(is_ambiguous)), None)

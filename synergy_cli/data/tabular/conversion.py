"""Converts raw columns to the model's dtypes. A value that can't be converted fails its row with a message."""

import logging
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any
from unicodedata import normalize

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Array, Bools, flatten_rows
from synergy_cli.data.formats.number_parsing import (
    MISSING_TEXT,
    THREE_DIGITS,
    Notation,
    describe_parse_error,
    parse_number,
)
from synergy_cli.data.formats.raw_table import Column

MAX_UNKNOWN_WARNINGS = 5
MISSING_CATEGORIES = ("", "nan", "NaN", "<NA>", "None")
"""Exporters' names for the missing category, by precedence: "None" may also be a regular category."""

log = logging.getLogger(__name__)

RowErrors = dict[int, tuple[int, str]]
"""Row index → its first invalid element, and the error message."""


class CategoryNormalizer:
    """Maps variants such as `male ` and `MALE` to the model's category `Male`."""

    def __init__(self, categories: Iterable[str] = (), has_one_column: bool = False) -> None:
        """The missing category is known only if `categories` are those of one column."""
        self.categories = frozenset(categories)
        candidates = MISSING_CATEGORIES if has_one_column else ()
        self.missing_category = next((text for text in candidates if text in self.categories), "")
        self._warned: set[str] = set()
        canonical_forms = {text: _canonicalize_text(text) for text in self.categories}
        counts = Counter(canonical_forms.values())
        self._by_canonical_form = {form: text for text, form in canonical_forms.items() if counts[form] == 1}

    def normalize_category(self, text: str | None) -> str:
        if text is None:
            return self.missing_category
        if text in self.categories:
            return text
        if text.strip() in self.categories:
            return text.strip()
        if text.startswith("'") and text[1:] in self.categories:  # the formula escape in an exported baseline
            return text[1:]
        if (form := _canonicalize_text(text)) in self._by_canonical_form or form in MISSING_TEXT:
            return self._by_canonical_form.get(form, self.missing_category)
        if self.categories and text not in self._warned and len(self._warned) < MAX_UNKNOWN_WARNINGS:
            self._warned.add(text)
            log.warning(f"The model knows no category {text!r:.60}. It is passed to the model unchanged.")
        return text.strip()


class VerbatimNormalizer(CategoryNormalizer):
    def normalize_category(self, text: str | None) -> str:
        return text or ""


def _canonicalize_text(text: str) -> str:
    # pandas writes the integers of a column with missing values as 1.0.
    return re.sub(r"(?<=\d)\.0$|\.$", "", " ".join(normalize("NFKC", text).split()).casefold())


def to_matrix(column: Column, width: int, numeric: bool) -> tuple[Array | pl.Series, dict[int, str]]:
    """Return numbers [row, element] or a flat text series, and errors for the rows without `width` elements."""
    if isinstance(column, pl.Series):
        if column.dtype == pl.Boolean and numeric:
            column = column.cast(pl.Int8)
        if column.dtype.is_nested() or column.dtype == pl.Object:
            column = column.to_numpy() if column.dtype == pl.Array else column.to_list()
        elif numeric and column.dtype.is_numeric():
            return (column.cast(pl.Float64) if column.dtype.is_decimal() else column).to_numpy()[:, None], {}
        else:
            return column.cast(pl.String), {}
    errors: dict[int, str] = {}
    if isinstance(column, list):
        column, errors = _stack_rows(column, width, numeric)
    if numeric and column.dtype.kind in "fiub":
        return flatten_rows(column), errors
    return pl.Series([_to_text(value) for value in column.ravel().tolist()], dtype=pl.String), errors


def _stack_rows(values: list[Any], width: int, numeric: bool) -> tuple[Array, dict[int, str]]:
    with suppress(ValueError):
        array = np.array(values)
        if numeric and array.dtype.kind in "fiub" and array.size == len(values) * width:
            return array, {}
    stacked, errors = np.full((len(values), width), None), {}
    for row, value in enumerate(values):
        flat = np.array(value, object).ravel()
        if len(flat) == width:
            stacked[row] = flat
        else:
            errors[row] = f"The row has {len(flat):,} values where the model takes {width:,}. Correct it."
    return stacked, errors


def _to_text(value: object) -> str | None:
    if value is None or (isinstance(value, float) and value != value):
        return None
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)


def _parse_numbers(texts: pl.Series, width: int, is_integer: bool, notation: Notation) -> tuple[Array, RowErrors]:
    """Return numbers [row, element]. polars parses the common formats, and `parse_number` the others."""
    stripped = texts.str.strip_chars()
    if is_integer and not (integers := stripped.cast(pl.Int64, strict=False)).has_nulls():
        return integers.to_numpy().reshape(-1, width), {}
    for mark in ".,":
        if notation.get(mark) != ".":
            stripped = stripped.set(stripped.str.contains(THREE_DIGITS % f"[{mark}]").fill_null(False), None)
    stripped = stripped.str.replace(",", ".", literal=True)
    parsed = stripped.cast(pl.Float64, strict=False)
    numbers = parsed.to_numpy(writable=True)
    errors: RowErrors = {}
    unparsed = (parsed.is_null() & texts.is_not_null()).arg_true()
    values = {text: parse_number(text, notation) for text in texts.gather(unparsed).unique()}
    for index, text in zip(unparsed, texts.gather(unparsed), strict=True):
        if values[text] is None:
            errors.setdefault(index // width, (index % width, f"{text!r:.60} {describe_parse_error(text)}"))
        else:
            numbers[index] = values[text]
    return numbers.reshape(-1, width), errors


def cast_numbers(numbers: Array, dtype: np.dtype[Any]) -> tuple[Array, RowErrors]:
    """Cast `numbers` [row, element] to `dtype`. Any change of value other than float rounding is an error."""
    with np.errstate(all="ignore"):
        result = numbers.astype(dtype)
    is_invalid: Bools
    if dtype.kind == "f":
        if not np.isinf(result).any():
            return result, {}
        is_invalid = np.isinf(result) & np.isfinite(numbers)
    else:
        is_invalid = (result != numbers) | (numbers.dtype.kind == "f" and abs(numbers) > np.float64(2**53))
    errors: RowErrors = {}
    for row in np.flatnonzero(is_invalid.any(axis=1)).tolist():
        element = int(is_invalid[row].argmax())
        value = "A missing value" if np.isnan(numbers[row, element]) else f"{numbers[row, element]}"
        errors[row] = element, f"{value} doesn't fit the model's {dtype.name} input. Correct it"
    return result, errors


def convert_matrix(
    matrix: Array | pl.Series, dtype: np.dtype[Any], normalizers: Sequence[CategoryNormalizer], notation: Notation
) -> tuple[Array, RowErrors]:
    """Convert the output of `to_matrix` to [row, element] of `dtype`. `normalizers` has one entry per element."""
    if not isinstance(matrix, pl.Series):
        return cast_numbers(matrix, dtype)
    width = len(normalizers)
    if dtype.hasobject:
        categories = np.empty((len(matrix) // width, width), object)
        for index, normalizer in enumerate(normalizers):
            texts = matrix.gather_every(width, index)
            normalized = {text: normalizer.normalize_category(text) for text in texts.unique(maintain_order=True)}
            categories[:, index] = [normalized[text] for text in texts]
        return categories, {}
    numbers, parse_errors = _parse_numbers(matrix, width, dtype.kind != "f", notation)
    numbers, cast_errors = cast_numbers(numbers, dtype)
    return numbers, cast_errors | parse_errors

"""The hash that identifies a background's rows in a run record."""

import hashlib
import json
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array

NON_FINITE_VALUES = {None: np.nan, "inf": np.inf, "-inf": -np.inf}
"""The encoding in a record's `data` of the floats that JSON can't represent."""


def hash_columns(names: Sequence[str], columns: Iterable[Array | Sequence[Any]]) -> str:
    """Return the SHA-256 of a table, independent of its column order.

    Numbers are rounded to float32, so that models of different input types agree on one background.
    """
    digests = {name: _hash_column(column) for name, column in zip(names, columns, strict=True)}
    return hashlib.sha256(json.dumps(digests, sort_keys=True).encode()).hexdigest()


def hash_rows(names: Sequence[str], data: Sequence[Sequence[Any]]) -> str:
    """`hash_columns` for the `columns` and `data` of a stored record."""
    return hash_columns(names, zip(*data, strict=True))


def _hash_column(column: Array | Sequence[Any]) -> str:
    if not isinstance(column, np.ndarray) or column.dtype.hasobject:
        values = [NON_FINITE_VALUES.get(value, value) for value in column]
        if any(isinstance(value, str) for value in values):
            return hashlib.sha256(json.dumps(list(column)).encode()).hexdigest()
        column = np.array(values, np.float64)
    elif column.dtype == np.float16:  # `data` holds the shortest decimal, not the exact value
        column = column.astype(str).astype(np.float64)
    with np.errstate(over="ignore"):
        numbers = column.astype(np.float64).astype(np.float32) + np.float32(0)  # -0.0 + 0 is 0.0
    numbers[np.isnan(numbers)] = np.nan
    return hashlib.sha256(numbers.astype("<f4").tobytes()).hexdigest()

"""Significance tests with Bonferroni correction. Of thousands of values, dozens exceed their errors by chance."""

from collections.abc import Mapping
from statistics import NormalDist

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Array, Floats, Ints
from synergy_cli.core.estimate import COVERAGE_SIGMAS

SIGNIFICANCE_LEVEL = 1e-3
DIFF_SIGNIFICANCE_LEVEL = 1e-4
"""The family-wise probability that noise alone fails a diff."""
VERDICTS = pl.Enum(["failed", "undecided", "passed"])
FAILED, UNDECIDED, PASSED = np.arange(3, dtype=np.uint8)
CHANGE_COLUMNS = ("old", "distance", "error", "error_new", "truncation_error", "limit", "trusts_equality")


def compute_bonferroni_factor(test_count: int, alpha: float = SIGNIFICANCE_LEVEL) -> float:
    """Return the multiple of its error that any of `test_count` values exceeds with probability at most `alpha`."""
    return -NormalDist().inv_cdf(alpha / (2 * max(test_count, 1))) / COVERAGE_SIGMAS


def classify_changes(changes: pl.DataFrame, test_count: int) -> pl.DataFrame:
    """Add `change`, `is_significant` and `verdict` to CHANGE_COLUMNS and `new`, and combine the errors in `error`."""
    columns = {name: changes[name].to_numpy() for name in CHANGE_COLUMNS}
    return changes.with_columns(
        change=pl.col("new") - pl.col("old"),
        error=_combine_errors(columns),
        is_significant=_compute_min_distances(columns, test_count) > 0,
        verdict=VERDICTS.categories.cast(VERDICTS).gather(compute_verdicts(columns, test_count)),
    )


def compute_verdicts(changes: Mapping[str, Array], test_count: int) -> Ints:
    """Return the index in VERDICTS for each entry of CHANGE_COLUMNS.

    `limit` bounds `distance`. Where `trusts_equality` is true, equal values pass at any error.
    A failure must be significant among `test_count` values, so its errors are Bonferroni-corrected.
    A pass needs no correction, as it requires every value to be within `limit`.
    """
    distances, limits = changes["distance"], changes["limit"]
    verdicts = np.full(len(distances), PASSED)
    suspects = np.flatnonzero(distances + _combine_errors(changes) > limits)
    columns = {name: changes[name][suspects] for name in CHANGE_COLUMNS}
    is_same = (columns["distance"] <= 1e-12 * abs(columns["old"])) & (columns["truncation_error"] == 0)
    is_failed = _compute_min_distances(columns, test_count) > columns["limit"]
    verdicts[suspects] = np.select([is_same & columns["trusts_equality"], is_failed], [PASSED, FAILED], UNDECIDED)
    return verdicts


def _combine_errors(changes: Mapping[str, Array]) -> Floats:
    combined: Floats = np.sqrt(changes["error"] ** 2 + changes["error_new"] ** 2) + changes["truncation_error"]
    return combined


def _compute_min_distances(changes: Mapping[str, Array], test_count: int) -> Floats:
    errors = compute_bonferroni_factor(test_count, DIFF_SIGNIFICANCE_LEVEL) * (changes["error"] + changes["error_new"])
    min_distances: Floats = changes["distance"] - errors - changes["truncation_error"]
    return min_distances

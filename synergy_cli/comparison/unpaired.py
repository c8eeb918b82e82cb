"""Comparing two populations of rows, whose sampling counts as noise."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import polars as pl

from synergy_cli.comparison.alignment import validate_same_config
from synergy_cli.comparison.diff import ChangeThreshold, list_exclusive_features
from synergy_cli.comparison.result_set import ResultSet
from synergy_cli.comparison.significance import DIFF_SIGNIFICANCE_LEVEL, VERDICTS, compute_bonferroni_factor
from synergy_cli.comparison.summary import HAS_VALUES, GroupSummary, get_midpoint, summarize_results
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.estimate import COVERAGE_SIGMAS
from synergy_cli.core.formatting import format_count

MIN_ROWS = 3


@dataclass(frozen=True)
class Comparison:
    title: str
    keys: dict[str, Any]
    """What identifies it in JSON."""
    limit: float
    changes: pl.DataFrame
    """See `classify_estimates`."""


@dataclass(frozen=True)
class UnpairedDiff:
    unit: str
    added_features: list[str]
    removed_features: list[str]
    comparisons: list[Comparison]
    notes: list[str]
    is_incomplete: bool
    """Whether rows, targets or segments could not be compared."""

    def count_verdicts(self, verdict: str) -> int:
        return sum(int((item.changes["verdict"] == verdict).sum()) for item in self.comparisons)

    @property
    def verdict(self) -> str:
        if self.count_verdicts("failed"):
            return "failed"
        return "undecided" if self.count_verdicts("undecided") or self.is_incomplete else "passed"


def classify_estimates(estimates: pl.DataFrame, limit: float, test_count: int, is_same_sample: bool) -> pl.DataFrame:
    """Return `features`, `statistic`, `old`, `new`, `change`, `error`, `is_significant` and `verdict`, worst first.

    `estimates` has the first four, and of their difference the `variance` from sampling, its `degrees_of_freedom`,
    and a `bound` on all other error. On one sample, equal values pass.
    """
    change, degrees = pl.col("new") - pl.col("old"), pl.col("degrees_of_freedom").fill_nan(1).clip(1)

    def compute_error(sigmas: float) -> pl.Expr:
        # An upper bound on Student's quantile at the level of the normal quantile `sigmas` (Wallace, 1959).
        return (degrees * ((sigmas**2 / (degrees - 0.5)).exp() - 1) * pl.col("variance")).sqrt() + pl.col("bound")

    error = compute_error(COVERAGE_SIGMAS)
    excess = change.abs() - compute_error(
        COVERAGE_SIGMAS * compute_bonferroni_factor(test_count, DIFF_SIGNIFICANCE_LEVEL)
    )
    is_passed = (change.abs() + error <= limit) | ((change == 0) & is_same_sample)
    verdict = (
        pl.when(excess > limit)
        .then(pl.lit("failed"))
        .when(is_passed)
        .then(pl.lit("passed"))
        .otherwise(pl.lit("undecided"))
    )
    changes = estimates.select(
        "features",
        "statistic",
        "old",
        "new",
        change=change,
        error=error,
        is_significant=excess > 0,
        verdict=verdict.cast(VERDICTS),
    )
    return changes.sort("verdict", -pl.col("change").abs(), pl.col("features").list.join("\0"), "statistic")


def combine_variances(variances: Sequence[pl.Expr], degrees: Sequence[float]) -> dict[str, pl.Expr]:
    """Return the variance of the difference of two estimates, with Welch and Satterthwaite's degrees of freedom."""
    total = variances[0] + variances[1]
    return {
        "variance": total,
        "degrees_of_freedom": total**2 / (variances[0] ** 2 / degrees[0] + variances[1] ** 2 / degrees[1]),
    }


def compare_populations(old_results: ResultSet, new_results: ResultSet, threshold: ChangeThreshold) -> UnpairedDiff:
    """Compare each set's mean absolute value and signed mean."""
    if old_results.has_per_row_features or new_results.has_per_row_features:
        raise SynergyError("Each row has its own features, so two populations share no sets. Remove --unpaired.")
    try:
        validate_same_config(old_results, new_results)
    except SynergyError as error:
        hint = " The mean or median of each file is another baseline: write one with `synergy baseline`."
        raise SynergyError(f"{error}{hint if old_results.spec.get('baseline') in ('mean', 'median') else ''}") from None
    old, new = summarize_results(old_results), summarize_results(new_results)
    if old.scale != new.scale:
        raise SynergyError(
            f"OLD and NEW differ in the scale ({old.scale} and {new.scale}). Run both with the same spec."
        )
    methods, notes = {group.method for group in old.groups} & {group.method for group in new.groups}, []
    sides = [{group.group_key: group for group in side.groups if group.method in methods} for side in (old, new)]
    keys = [key for key in sides[0] if key in sides[1] and min(side[key].rows for side in sides) >= MIN_ROWS]
    if not keys:
        raise SynergyError(
            f"OLD and NEW have no method, order and target in common with {MIN_ROWS} or more rows each. "
            "Run both with the same spec, on more rows."
        )
    skipped_targets = {group.target for side in sides for key, group in side.items() if key not in keys}
    if skipped_targets:
        notes.append(f"Targets with under {MIN_ROWS} rows in OLD or NEW aren't compared: {len(skipped_targets):,}.")
    if failed_count := old.count_rows(~HAS_VALUES) + new.count_rows(~HAS_VALUES):
        notes.append(f"Failed rows are left out: {failed_count:,}.")
    estimates = {key: _estimate_means(sides[0][key], sides[1][key]) for key in keys}
    samples = [
        ([source.sha256 for source in side.sources], side.spec.get("rows")) for side in (old_results, new_results)
    ]
    is_same_sample = bool(old_results.run) and samples[0] == samples[1]
    comparisons = []
    for key in keys:
        group, new_row_count, limit = sides[0][key], sides[1][key].rows, threshold.resolve_for(sides[0][key])
        title = f"Target {group.target}, {group.label}: {group.rows:,} and {format_count(new_row_count, 'row')}"
        identity = {
            "method": group.method,
            "order": group.order,
            "target": group.target,
            "rows": group.rows,
            "rows_new": new_row_count,
        }
        changes = classify_estimates(estimates[key], limit, sum(map(len, estimates.values())), is_same_sample)
        comparisons.append(Comparison(title, identity, limit, changes))
    added, removed = list_exclusive_features(new, old), list_exclusive_features(old, new)
    return UnpairedDiff(old.unit, added, removed, comparisons, notes, bool(skipped_targets or failed_count))


def _estimate_means(old: GroupSummary, new: GroupSummary) -> pl.DataFrame:
    """Return the input of `classify_estimates`. Empty `features` stand for the sets that both results omit."""
    columns, suffixes = ("mean", "mean_abs", "std", "error", "truncation_error"), ("", "_new")
    joined = old.sets.select("set", "features", *columns).join(
        new.sets.select("set", "features", *columns), on="set", how="full", coalesce=True, suffix="_new"
    )
    if old.max_omitted_value or new.max_omitted_value:
        joined = pl.concat([joined, pl.DataFrame({"features": [[]]}, {"features": pl.List(pl.String)})], how="diagonal")
    joined = joined.with_columns(
        pl.coalesce("features", "features_new"),
        pl.col("truncation_error").fill_null(old.max_omitted_value),
        pl.col("truncation_error_new").fill_null(new.max_omitted_value),
    ).fill_null(0.0)
    frames = []
    for statistic in ("mean_abs", "mean"):
        values = [get_midpoint(suffix) if statistic == "mean_abs" else pl.col(f"mean{suffix}") for suffix in suffixes]
        spreads = [
            (pl.col(f"std{s}") ** 2 + pl.col(f"mean{s}") ** 2 - pl.col(statistic + s) ** 2).clip(0) for s in suffixes
        ]
        welch = combine_variances(
            [spreads[0] / (old.rows - 1), spreads[1] / (new.rows - 1)], [old.rows - 1, new.rows - 1]
        )
        # A small sample often lacks the rare large values, and with them its variance. The pooled variance has them.
        pooled = (
            (spreads[0] * old.rows + spreads[1] * new.rows) / (old.rows + new.rows - 2) * (1 / old.rows + 1 / new.rows)
        )
        welch["variance"] = pl.max_horizontal(welch["variance"], pooled)
        bound = pl.sum_horizontal("^.*error(_new)?$")
        frames.append(
            joined.select("features", statistic=pl.lit(statistic), old=values[0], new=values[1], bound=bound, **welch)
        )
    return pl.concat(frames)

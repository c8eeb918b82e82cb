"""The change of each set between two results, tested against a threshold and against the errors."""

import math
import tempfile
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from pathlib import Path

import numpy as np
import polars as pl

from synergy_cli.comparison.alignment import RowAlignment, align_rows, validate_same_config
from synergy_cli.comparison.result_set import ResultSet
from synergy_cli.comparison.row_diff import (
    SUFFIXES,
    ValueSpill,
    compute_row_changes,
    sum_absolute_changes,
)
from synergy_cli.comparison.scan import ROW_COLUMNS
from synergy_cli.comparison.set_sums import KeyIndex, SetTable, sort_sets
from synergy_cli.comparison.significance import classify_changes
from synergy_cli.comparison.summary import HAS_VALUES, GroupSummary, Summary, get_midpoint, summarize_results
from synergy_cli.core.arrays import Array, Floats, Ints
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.methods.registry import SYNERGY

GROUP_CONSTANTS = ("row_count", "limit", "trusts_equality")


@dataclass(frozen=True)
class ChangeThreshold:
    amount: float
    is_relative: bool
    """Whether `amount` is a fraction of the largest mean absolute value in the old result."""

    @classmethod
    def parse(cls, text: str) -> ChangeThreshold:
        try:
            amount = float(text.removesuffix("%"))
        except ValueError:
            amount = math.nan
        if not 0 <= amount < math.inf:
            raise SynergyError(
                f"--max-change: '{text}' is not a valid limit. Expected a finite number ≥ 0 in the values' unit, "
                "such as 0.1, or a percentage of the largest mean |value|, such as 5%."
            )
        return cls(amount / 100, True) if text.endswith("%") else cls(amount, False)

    def resolve_for(self, group: GroupSummary) -> float:
        return self.amount * (max(group.sets["mean_abs"].head(1), default=0.0) if self.is_relative else 1)


@dataclass(frozen=True)
class GroupDiff:
    """The changes of one (method, order, target) group."""

    group: GroupSummary
    limit: float
    changes: pl.DataFrame
    """One row per set, worst first: `features`, `old`, `new`, `change`, `distance`, `error`, `is_significant`,
    `verdict`.

    `old` and `new` are means of |value|, and `distance`, which `limit` bounds, is the mean of |new − old|.
    With `by_row`, all refer to the set's worst row, identified by `source`, `row` and `id`, and `rows_failed`
    counts the rows above `limit`. Empty `features` denote the residual if `is_residual`, and else all
    the selected sets that both results lack.
    """


@dataclass(frozen=True)
class DiffResult:
    old: Summary
    added_features: list[str]
    removed_features: list[str]
    group_diffs: list[GroupDiff]
    skipped_row_count: int
    notes: list[str]

    @cached_property
    def verdict(self) -> str:
        verdicts = {verdict for group_diff in self.group_diffs for verdict in group_diff.changes["verdict"].unique()}
        if "failed" in verdicts:
            return "failed"
        return "undecided" if "undecided" in verdicts or self.skipped_row_count else "passed"


def compare_results(
    old_results: ResultSet, new_results: ResultSet, threshold: ChangeThreshold, by_row: bool, trust_inputs: bool
) -> DiffResult:
    validate_same_config(old_results, new_results)
    model_hashes = [result_set.run and result_set.run["model_sha256"] for result_set in (old_results, new_results)]
    is_same_model = bool(model_hashes[0]) and model_hashes[0] == model_hashes[1]
    with tempfile.TemporaryDirectory(prefix="synergy-") as directory:
        spills = [ValueSpill(Path(directory, name), has_errors=by_row) for name in ("old", "new")]
        table = SetTable()
        old = summarize_results(old_results, None, spills[0].write_batch, table)
        new = summarize_results(new_results, None, spills[1].write_batch, table)
        alignment = align_rows(old, new, trust_inputs)
        added, removed = list_exclusive_features(new, old), list_exclusive_features(old, new)
        old, new = _restrict_to_paired(old, alignment.old, table), _restrict_to_paired(new, alignment.new, table)
        groups, residuals = _join_groups(old, new, threshold, is_same_model), _average_residuals(alignment)
        sets = _join_sets(table, old, new, groups, residuals, added, removed)
        if by_row:
            changes = compute_row_changes(spills, alignment, sets)
        else:
            changes = _compute_mean_changes(sets, sum_absolute_changes(spills, alignment, sets))
    notes, residual_keys = alignment.notes, set(residuals["group_key"])
    for order in {
        group.order for group in old.groups if group.method == SYNERGY.name and group.group_key not in residual_keys
    }:
        notes.append(
            f"Synergies above order {order} aren't compared, as sets were left out. "
            "Run without `top`, `involving`, `min_size` and `sets`, or use a method that distributes them."
        )
    if is_same_model:
        notes.append("OLD and NEW were computed from the same model file and weights.")
    if missing_shards := old_results.list_missing_shards():
        notes.append(f"Only the given shards are compared. Missing: {format_names(missing_shards)}.")
    if old_results.unrecorded_names or new_results.unrecorded_names:
        notes.append("Without run records, the inputs and the baseline are taken to be the same.")
    if any(group.max_omitted_value for group in (*old.groups, *new.groups)):
        notes.append("What `top` left out counts as error. Run without it for a sharper diff.")
    changes = changes.select(
        *("features", "old", "new", "change", "distance", "error", "is_significant", "verdict", "is_residual"),
        *((*ROW_COLUMNS, "rows_failed") if by_row else ()),
    )
    group_indices = sets["group"].to_numpy()
    listed: Ints = np.flatnonzero(sets["is_listed"].to_numpy())
    keys = group_indices, changes["verdict"].to_physical().to_numpy(), -changes["distance"].to_numpy()
    listed = sort_sets(changes, listed, *keys)
    changes, offsets = changes[listed], np.searchsorted(group_indices[listed], np.arange(len(groups) + 1)).tolist()
    group_diffs = [
        GroupDiff(group, limit, changes[start:stop])
        for group, limit, (start, stop) in zip(old.groups, groups["limit"], pairwise(offsets), strict=True)
    ]
    return DiffResult(old, added, removed, group_diffs, alignment.skipped_row_count, notes)


def list_exclusive_features(summary: Summary, other: Summary) -> list[str]:
    """List the features of `summary` that the model of `other` is known to lack."""
    has_all_sets = all(group.shares is not None for group in other.groups)
    is_known = other.result_set.features or (not other.result_set.run and has_all_sets)
    other_features = set(other.features)
    return [name for name in summary.features if name not in other_features] if is_known else []


def _restrict_to_paired(summary: Summary, paired: pl.DataFrame, table: SetTable) -> Summary:
    if len(paired) == len(summary.metadata.filter(HAS_VALUES)):
        return summary
    key = pl.struct(*ROW_COLUMNS, "group_key").hash()
    index = KeyIndex()
    index.add_keys(paired.select(key).to_series().to_numpy())

    def get_segments(metadata: pl.DataFrame) -> pl.Series:
        is_paired = index.find_keys(metadata.select(key).to_series().to_numpy()) >= 0
        return pl.select(pl.when(pl.Series(is_paired)).then(0)).to_series()

    return summarize_results(summary.result_set, get_segments, table=table)


def _join_groups(old: Summary, new: Summary, threshold: ChangeThreshold, is_same_model: bool) -> pl.DataFrame:
    new_groups = {group.group_key: group for group in new.groups}
    records = [
        {
            "group_key": group.group_key,
            "row_count": group.rows,
            "limit": threshold.resolve_for(group),
            # Two models' unconverged estimates can be equal, such as 0 ± 1, although the true values differ.
            "trusts_equality": is_same_model or not (group.unconverged or new_groups[group.group_key].unconverged),
            "max_omitted": group.max_omitted_value,
            "max_omitted_new": new_groups[group.group_key].max_omitted_value,
        }
        for group in old.groups
    ]
    return pl.DataFrame(records, schema_overrides={"group_key": pl.UInt64})


def _join_sets(
    table: SetTable,
    old: Summary,
    new: Summary,
    groups: pl.DataFrame,
    residuals: pl.DataFrame,
    added: list[str],
    removed: list[str],
) -> pl.DataFrame:
    """Return a row for each slot of `table`, and one for each group's residual. Only those `is_listed` are reported.

    A set with a feature that a model lacks is exactly 0 for that model.
    """
    residual_rows = groups.select("group_key", size=pl.lit(0, pl.Int32), features=pl.lit([], pl.List(pl.String)))
    sets, group_index = pl.concat([table.get_frame().drop("set"), residual_rows], how="diagonal"), KeyIndex()
    group_index.add_keys(groups["group_key"].to_numpy())
    group_indices, is_residual = group_index.find_keys(sets["group_key"].to_numpy()), np.arange(len(sets)) >= len(table)
    residual_slots = len(table) + group_index.find_keys(residuals["group_key"].to_numpy())
    columns: dict[str, Array] = {name: groups[name].to_numpy()[group_indices] for name in GROUP_CONSTANTS}
    is_listed, is_unnamed = np.zeros(len(sets), bool), sets["size"].to_numpy() == 0
    is_listed[residual_slots] = True
    for suffix, summary, absent_features in zip(SUFFIXES, (old, new), (added, removed), strict=True):
        slots, max_omitted = summary.sets["slot"].to_numpy(), groups[f"max_omitted{suffix}"].to_numpy()[group_indices]
        max_omitted[is_residual | (group_indices < 0)] = 0
        if absent_features:
            max_omitted[sets["features"].list.eval(pl.element().is_in(absent_features)).list.any().to_numpy()] = 0
        is_listed[slots] = True
        is_listed |= is_unnamed & (max_omitted > 0)
        columns[f"is_truncated{suffix}"] = max_omitted > 0
        for name in ("mean_abs", "error", "truncation_error"):
            column = columns[name + suffix] = max_omitted if name == "truncation_error" else np.zeros(len(sets))
            column[slots] = summary.sets[name].to_numpy()
            column[residual_slots] = residuals.get_column(name + suffix, default=0)
    return sets.with_columns(**columns, group=group_indices, is_listed=is_listed, is_residual=is_residual)


def _average_residuals(alignment: RowAlignment) -> pl.DataFrame:
    """Return `mean_abs` and `error` of the synergies above `order`, for each group in which their sum is known."""
    columns = {"group_key": alignment.old["group_key"]}
    for suffix, metadata in zip(SUFFIXES, (alignment.old, alignment.new), strict=True):
        columns |= {f"mean_abs{suffix}": metadata["residual"].abs(), f"error{suffix}": metadata["residual_error"]}
    return pl.DataFrame(columns).group_by("group_key").agg(pl.all().fill_null(math.nan).mean()).drop_nans()


def _compute_mean_changes(sets: pl.DataFrame, distance_sums: Floats) -> pl.DataFrame:
    changes = sets.with_columns(
        old=get_midpoint(),
        new=get_midpoint("_new"),
        truncation_error=pl.col("truncation_error") + pl.col("truncation_error_new"),
        distance=pl.Series(distance_sums) / pl.col("row_count"),
    )
    return classify_changes(changes, int(sets["is_listed"].sum()))

"""Each set's mean, mean absolute value and standard deviation over all rows, and the share of each set size."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import pairwise

import numpy as np
import polars as pl

from synergy_cli.comparison.result_set import ResultSet
from synergy_cli.comparison.scan import GROUP_COLUMNS, StoredBatch, iter_batches
from synergy_cli.comparison.set_sums import SetSums, SetTable
from synergy_cli.comparison.significance import compute_bonferroni_factor
from synergy_cli.comparison.validation import check_completeness, validate_features, validate_mergeable
from synergy_cli.core.arrays import Ints
from synergy_cli.core.errors import SynergyError, format_names

HAS_VALUES = pl.col("status") != "failed"


@dataclass(frozen=True)
class GroupSummary:
    """Statistics of one (method, order, target) group, over the rows that didn't fail."""

    group_key: int
    method: str
    order: int
    target: str
    rows: int
    unconverged: int
    sets: pl.DataFrame
    """`set`, `features`, `size`, `rows`, `mean`, `mean_abs`, `std`, `error`, `truncation_error` and `is_significant`.

    Sorted by descending `mean_abs`. A set counts as 0 in the rows that lack it. `truncation_error` bounds what those
    add, and may be infinite: the true mean is within it of `mean`, and the true mean |value| exceeds `mean_abs` by at
    most that. `error` is the mean of the errors, which is valid under any correlation.
    """
    max_omitted_value: float
    """An upper bound on the mean absolute value of a selected set that every row lacks. It may be infinite."""
    shares: pl.DataFrame | None
    """`size`, its `share` of the summed absolute values, and the bounds `low` and `high`. None if sets were omitted."""
    segment: int = 0

    @property
    def label(self) -> str:
        return f"{self.method}, order {self.order}"

    @cached_property
    def significant_sets(self) -> pl.DataFrame:
        return self.sets.filter(self.sets["is_significant"])


@dataclass(frozen=True)
class Summary:
    result_set: ResultSet
    metadata: pl.DataFrame
    """`StoredBatch.metadata` of all explanations."""
    groups: list[GroupSummary]
    sets: pl.DataFrame
    """The `sets` of all groups, in their order, with `group_key`."""

    @property
    def scale(self) -> str:
        return str(self.metadata["scale"][0])

    @property
    def unit(self) -> str:
        return str(self.result_set.run["unit"]) if self.result_set.run else f"model {self.scale}"

    @cached_property
    def features(self) -> list[str]:
        """The recorded features, or else those that occur in any set."""
        return list(self.result_set.features or self.sets["features"].explode().drop_nulls().unique().sort())

    def count_rows(self, *conditions: pl.Expr) -> int:
        return self.metadata.select("source", "row", "id", "status").filter(True, *conditions).drop("status").n_unique()

    def list_notes(self) -> list[str]:
        """List the caveats that apply to the statistics."""
        result_set, notes = self.result_set, []
        if failed_count := self.count_rows(~HAS_VALUES):
            notes.append(f"{failed_count:,} of {self.count_rows():,} rows failed, and are left out.")
        if unconverged := sum(group.unconverged for group in self.groups):
            notes.append(f"Unconverged explanations are included, with their errors: {unconverged:,}.")
        if missing := result_set.list_missing_shards():
            notes.append(f"Not all shards were given. Missing: {format_names(missing)}.")
        if result_set.unrecorded_names:
            notes.append(
                f"There is no run record for {format_names(result_set.unrecorded_names, 3)}, "
                "so the model, inputs and baseline are unknown. `synergy run --out` keeps one."
            )
        if result_set.has_per_row_features:
            notes.append("Each row has its own features. A set counts as 0 in the rows that lack it.")
        if (max_omitted := max(group.max_omitted_value for group in self.groups)) == math.inf:
            notes.append(
                "Rows hold only the sets that a search found, with no bound on the others. Where a set is missing "
                "from some, its mean absolute value is a lower bound, and its mean and spread are unknown."
            )
        elif max_omitted:
            notes.append(
                "Rows kept only their largest sets (`top`). Where a set is missing from some, its mean and "
                "spread are unknown and its mean absolute value is a range. One that no row kept has at most "
                f"{max_omitted:.3g}. The share of each size is unknown. Run without `top` for all of these."
            )
        elif any(group.shares is None for group in self.groups):
            notes.append("The run selected only some sets, so the share of each size is unknown.")
        return notes


def get_midpoint(suffix: str = "") -> pl.Expr:
    """Return the middle of the range of the mean |value|, or its lower end if it has no upper one."""
    return pl.col(f"mean_abs{suffix}") + pl.col(f"truncation_error{suffix}").replace(math.inf, 0) / 2


def summarize_results(
    result_set: ResultSet,
    get_segments: Callable[[pl.DataFrame], pl.Series] | None = None,
    observe_batch: Callable[[StoredBatch, Ints], None] | None = None,
    table: SetTable | None = None,
) -> Summary:
    """Aggregate in one pass.

    `get_segments` maps a batch's metadata to an integer for each explanation, or to null to exclude it. Each segment
    has groups of its own; those of segment 0 keep their `group_key`. `observe_batch` receives each batch, and the
    slot in `table` of each of its entries.
    """
    metadata_frames, set_sums = [], SetSums(SetTable() if table is None else table)
    for batch in iter_batches(result_set):
        if get_segments:
            batch = _split_segments(batch, get_segments(batch.metadata))
        slots = set_sums.add_batch(batch)
        metadata_frames.append(batch.metadata)
        if observe_batch:
            observe_batch(batch, slots)
    metadata = pl.concat(metadata_frames or [pl.DataFrame(schema={"status": pl.String})])
    if (succeeded := metadata.filter(HAS_VALUES)).is_empty():
        raise SynergyError(
            f"No row of {format_names(result_set.names, 3)} has values. Fix the run's errors and rerun it."
        )
    validate_mergeable(result_set, succeeded)
    return Summary(result_set, metadata, *_summarize_groups(result_set, succeeded, set_sums))


def _split_segments(batch: StoredBatch, segments: pl.Series) -> StoredBatch:
    segment = pl.col("segment")
    group_key = pl.when(segment == 0).then("group_key").otherwise(pl.struct("group_key", "segment").hash())
    metadata = batch.metadata.with_columns(segment=segments.cast(pl.Int64)).with_columns(group_key)
    return replace(batch, metadata=metadata).filter_explanations(segments.is_not_null())


def _summarize_groups(
    result_set: ResultSet, metadata: pl.DataFrame, set_sums: SetSums
) -> tuple[list[GroupSummary], pl.DataFrame]:
    """Return the groups in order of appearance, and all their sets. There may be thousands, so they share queries."""
    groups = metadata.group_by("group_key", maintain_order=True).agg(
        pl.col(*GROUP_COLUMNS, "^segment$").first(),
        pl.col("threshold").mean(),
        rows=pl.len(),
        unconverged=(pl.col("status") == "unconverged").sum(),
        result_indices=pl.col("result_index").unique(),
        counts=pl.struct("set_count", "singleton_count").unique(),
    )
    sums = set_sums.build_frame(groups["group_key"])
    validate_features(result_set, sums["features"])
    offsets = np.searchsorted(sums["group"].to_numpy(), np.arange(len(groups) + 1)).tolist()
    spans, records = [slice(*span) for span in pairwise(offsets)], groups.to_dicts()
    checked = sums["rows", "features"]
    is_complete, thresholds = zip(
        *(check_completeness(result_set, record, checked[span]) for record, span in zip(records, spans, strict=True)),
        strict=True,
    )
    factors = [compute_bonferroni_factor(span.stop - span.start) for span in spans]
    constants = pl.DataFrame({"row_count": groups["rows"], "mean_threshold": thresholds, "factor": factors})
    sets = _compute_statistics(sums.hstack(constants[sums["group"]]))
    shares = _compute_size_shares(sums).partition_by("group", as_dict=True, include_key=False)
    no_shares = _compute_size_shares(sums.clear()).drop("group")
    summaries = [
        GroupSummary(
            **{name: value for name, value in record.items() if name in GroupSummary.__dataclass_fields__},
            sets=sets[spans[index]],
            max_omitted_value=thresholds[index],
            shares=shares.get((index,), no_shares) if is_complete[index] else None,
        )
        for index, record in enumerate(records)
    ]
    return summaries, sets


def _compute_statistics(sums: pl.DataFrame) -> pl.DataFrame:
    rows, value, row_count = pl.col("rows"), pl.col("value"), pl.col("row_count")
    truncation_error = (pl.col("mean_threshold") - pl.col("threshold") / row_count).clip(0)
    return sums.select(
        "group_key",
        "slot",
        "set",
        "features",
        "size",
        "rows",
        mean=value / row_count,
        mean_abs=pl.col("magnitude") / row_count,
        std=((pl.col("squares") + value**2 * (1 / rows - 1 / row_count)) / row_count).sqrt(),
        error=pl.col("error") / row_count,
        truncation_error=pl.when((rows < row_count) & (pl.col("mean_threshold") > 0))
        .then(truncation_error)
        .otherwise(0.0),
        # Noise averages out over rows, so the Bonferroni correction decays with their square root.
        is_significant=pl.col("magnitude") > pl.col("error") * (1 + (pl.col("factor") - 1) / rows.sqrt()),
    )


def _compute_size_shares(sums: pl.DataFrame) -> pl.DataFrame:
    size_count = sums["size"].to_numpy().max(initial=0) + 1
    bins = sums["group"].to_numpy() * size_count + sums["size"].to_numpy()
    used = np.flatnonzero(np.bincount(bins))
    columns = {name: np.bincount(bins, sums[name].to_numpy())[used] for name in ("magnitude", "min_magnitude", "error")}
    by_size = pl.DataFrame({"group": used // size_count, "size": used % size_count, **columns})
    estimate, lower, upper = pl.col("magnitude"), pl.col("min_magnitude"), pl.col("magnitude") + pl.col("error")

    def compute_share(total: pl.Expr, other_totals: pl.Expr) -> pl.Expr:
        denominator = total + (other_totals.sum().over("group") - other_totals)
        return pl.when(denominator > 0).then(total / denominator).otherwise(0.0)

    return by_size.select(
        "group",
        "size",
        share=compute_share(estimate, estimate),
        low=compute_share(lower, upper),
        high=compute_share(upper, lower),
    )

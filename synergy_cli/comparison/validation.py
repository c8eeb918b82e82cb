"""Preconditions for aggregating stored results."""

from typing import Any

import polars as pl

from synergy_cli.comparison.omitted_sets import OmittedSets, has_all_sets
from synergy_cli.comparison.result_set import ResultSet
from synergy_cli.comparison.scan import ROW_COLUMNS
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.core.selection import Selection


def validate_mergeable(result_set: ResultSet, metadata: pl.DataFrame) -> None:
    """Raise SynergyError if the explanations in `metadata` differ in scale or baseline, or contain a duplicate."""
    if len(scales := metadata["scale"].unique(maintain_order=True)) > 1:
        raise SynergyError(f"The results differ in the scale ({format_names(scales)}). Pass them separately.")
    key = [*ROW_COLUMNS, "group_key"]
    if metadata.select(pl.struct(key).hash()).n_unique() < len(metadata):
        duplicates = metadata.filter(pl.struct(key).is_duplicated())
        duplicates = duplicates.join(duplicates.head(1), on=key, how="semi", nulls_equal=True)
        first, second = (result_set.names[index] for index in duplicates["result_index"][:2])
        duplicate = duplicates.row(0, named=True)
        hint = " If they explain different files, keep their run records (`synergy run --out`)."
        raise SynergyError(
            f"{first} and {second} both contain {result_set.describe_row(duplicate)} for method {duplicate['method']}, "
            f"so it would count twice. Pass each row once.{hint if result_set.unrecorded_names else ''}"
        )
    if result_set.unrecorded_names and not _baseline_predictions_match(metadata):
        raise SynergyError(
            "The results differ in their prediction at the baseline, so they come from different models "
            "or baselines, and can't be aggregated. Pass them separately."
        )


def _baseline_predictions_match(metadata: pl.DataFrame) -> bool:
    """The baseline prediction is constant for a model and target, unless `fixed` columns make it vary by row."""
    prediction, low = pl.col("baseline_prediction"), pl.col("low")
    ranges = metadata.group_by("result_index", "target").agg(
        low=prediction.min(), high=prediction.max(), rows=pl.col("row").n_unique()
    )
    constant = ranges.filter(low.is_close(pl.col("high"), rel_tol=1e-5), pl.col("rows") > 1)
    is_close = low.is_close(low.first().over("target"), rel_tol=1e-3, abs_tol=1e-5)
    return bool(constant.select(is_close.all()).item())


def validate_features(result_set: ResultSet, features: pl.Series) -> None:
    """Raise SynergyError if the lists `features` have a name that the run record lacks."""
    if result_set.features and not features.explode().drop_nulls().is_in(result_set.features).all():
        raise SynergyError(
            f"{format_names(result_set.names, 3)} has features that aren't in its run record, so the record belongs to "
            "another run. Remove the .run.json file, or rerun with --out."
        )


def check_completeness(result_set: ResultSet, group: dict[str, Any], sets: pl.DataFrame) -> tuple[bool, float]:
    """Return whether a group's `sets` are all that are not zero, and the mean over its rows of `threshold`.

    `group` has `order`, `rows`, `threshold`, and the distinct `result_indices` and `counts` of its explanations.
    """
    order, threshold, is_uniform = (
        group["order"],
        group["threshold"],
        bool((sets["rows"].to_numpy() == group["rows"]).all()),
    )
    feature_count = len(result_set.features or sets["features"].explode().drop_nulls().unique())
    if is_uniform and len(sets) == Selection().count_sets(feature_count, order) and not result_set.has_per_row_features:
        return True, 0.0
    results = [result_set.results[index] for index in group["result_indices"]]
    counts = pl.DataFrame(group["counts"])
    if all(result.run for result in results):
        omitted = [OmittedSets.from_run(result.run) for result in results]
        has_filter, may_vary = omitted[0].has_filter, any(item.top or item.is_sparse for item in omitted)
        if may_vary or result_set.has_per_row_features or (is_uniform and has_filter):
            return not threshold and not has_filter, threshold
    elif counts["set_count"].n_unique() == 1:  # consistent with any selection
        return False, threshold
    elif has_all_sets(*counts["set_count", "singleton_count"].with_columns(order=order).to_numpy().T).all():
        return True, 0.0  # each row has all the sets of its own features
    hint = ", with the run record that `--out` keeps" if result_set.unrecorded_names else ""
    raise SynergyError(
        f"Some rows of {format_names(result_set.names, 3)} lack sets, so it was filtered or cut short, "
        f"and the means would be wrong. Pass the unmodified output of `synergy run`{hint}."
    )

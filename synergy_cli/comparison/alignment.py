"""Checking that two results are comparable, and pairing their explanations."""

import re
from dataclasses import dataclass

import polars as pl

from synergy_cli.comparison.result_set import InputFile, ResultSet, find_config_mismatch
from synergy_cli.comparison.scan import ROW_COLUMNS
from synergy_cli.comparison.summary import HAS_VALUES, Summary
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.results.baseline_record import compare_baselines, get_background_hashes, get_column_names


@dataclass(frozen=True)
class RowAlignment:
    old: pl.DataFrame
    """The metadata of the explanations that have a counterpart, which is at the same index in `new`.

    `entry_offset` is the number of entries that precede the explanation in a scan.
    """
    new: pl.DataFrame
    skipped_row_count: int
    """Rows with an unpaired explanation: they failed, or their predicted class changed."""
    notes: list[str]


def validate_same_config(old: ResultSet, new: ResultSet) -> None:
    """Raise SynergyError if the run records show that the results aren't comparable. Reads no values."""
    if not (old.run and new.run):
        return
    if mismatch := find_config_mismatch(old.run, new.run):
        raise _build_mismatch_error(mismatch)
    is_same_baseline = compare_baselines(old.run["baseline"], new.run["baseline"])
    if not (_compare_background_files(old, new) if is_same_baseline is None else is_same_baseline):
        raise _build_mismatch_error("the baseline")
    old_groups, new_groups = old.run["spec"]["groups"], new.run["spec"]["groups"]
    if old.has_per_row_features != new.has_per_row_features:
        raise _build_mismatch_error("the kind of inputs")
    common = set(old.features or ()) & set(new.features or ())
    if regrouped := [name for name in common if old_groups.get(name) != new_groups.get(name)]:
        raise _build_mismatch_error(f"the columns of the group {format_names(sorted(regrouped))}")
    changed = set(old.features or ()) ^ set(new.features or ())
    if changed and (not common or any(re.search(r"\[[\d,]+\]$", name) for name in changed)):
        raise SynergyError(
            "The features of OLD and NEW can't be matched by name. Set the same `features` in both runs."
        )


def _list_common_columns(old: ResultSet, new: ResultSet) -> list[str]:
    names = [set(get_column_names(result_set.run and result_set.run["baseline"])) for result_set in (old, new)]
    return sorted(names[0] & names[1])


def _compare_background_files(old: ResultSet, new: ResultSet) -> bool:
    """A record's hash covers all its columns, so the columns common to both models are re-read and hashed."""
    from synergy_cli.comparison.source_rows import hash_background

    file_hashes = [get_background_hashes(result_set.run) for result_set in (old, new) if result_set.run]
    if file_hashes[0] and file_hashes[0] == file_hashes[1]:
        return True
    columns = _list_common_columns(old, new)
    try:
        return hash_background(old, columns) == hash_background(new, columns)
    except SynergyError as error:
        raise SynergyError(
            f"The backgrounds of OLD and NEW have different columns, and can't be compared: {error}. "
            "Run both on one background file, or with `embed_background`."
        ) from None


def _build_mismatch_error(mismatch: str) -> SynergyError:
    return SynergyError(
        f"OLD and NEW differ in {mismatch}, so a change can't be attributed to the model. Run both with the same spec."
    )


def align_rows(old: Summary, new: Summary, trust_inputs: bool) -> RowAlignment:
    """Pair explanations by group and row. Rows match by id if the input files differ, and else by position."""
    if old.scale != new.scale:
        raise _build_mismatch_error(f"the scale ({old.scale} and {new.scale})")
    methods, notes = _find_common_methods(old, new)
    rows = [side.metadata.select(ROW_COLUMNS).unique(maintain_order=True) for side in (old, new)]
    hashes = [sorted((source.sha256 for source in side.result_set.sources), key=str) for side in (old, new)]
    has_same_files = hashes[0] == hashes[1] and bool(hashes[0]) and None not in hashes[0]
    has_ids = all(not side["id"].has_nulls() and side["id"].is_unique().all() for side in rows)
    keys = [_build_row_key(side.result_set.sources, has_ids, has_same_files) for side in (old, new)]
    keyed_rows = [side.with_columns(key) for side, key in zip(rows, keys, strict=True)]
    _validate_same_rows(old, new, *keyed_rows)
    if not has_same_files and old.result_set.run and new.result_set.run:
        if trust_inputs:
            notes.append("The input files differ, and are taken to hold the same rows.")
        else:
            _validate_same_inputs(old, new, *keyed_rows)
    entry_count = pl.col("set_count").cast(pl.Int64) + 1
    frames = [
        side.metadata.with_columns(entry_offset=entry_count.cum_sum() - entry_count)
        .filter(HAS_VALUES, pl.col("method").is_in(methods))
        .select(*ROW_COLUMNS, "group_key", "target", "set_count", "entry_offset", "threshold", "^residual.*$")
        .with_columns(key)
        for side, key in zip((old, new), keys, strict=True)
    ]
    on = ["key", "group_key"]
    pairs = frames[0].select(on).join(frames[1].select(on), on=on, maintain_order="left")
    _validate_same_targets(old, new, frames, pairs)
    unpaired = pl.concat(side.join(pairs, on=on, how="anti")["key"] for side in frames)
    skipped_count = pl.concat([unpaired, keyed_rows[0].join(pairs, on="key", how="anti")["key"]]).n_unique()
    if skipped_count:
        notes.append(
            f"{skipped_count:,} of {len(keyed_rows[0]):,} rows can't be compared, since they failed or their "
            "predicted class changed. Correct failed rows, and set `target` to a class or to all."
        )
    old_paired, new_paired = (pairs.join(frame, on=on, maintain_order="left") for frame in frames)
    return RowAlignment(old_paired, new_paired, skipped_count, notes)


def _build_row_key(sources: list[InputFile], has_ids: bool, has_same_files: bool) -> pl.Expr:
    """Hash a row's identity, such that the other result computes the same key for it."""
    sort_keys = [(source.sha256 if has_same_files else "", source.name) for source in sources]
    order = sorted(range(len(sources)), key=lambda index: sort_keys[index])
    rank = pl.col("source").replace_strict(order, range(len(order)), return_dtype=pl.UInt32)
    return (pl.col("id") if has_ids and not has_same_files else pl.struct(rank, "row")).hash().alias("key")


def _find_common_methods(old: Summary, new: Summary) -> tuple[list[str], list[str]]:
    labels = [{(group.method, group.order): group.label for group in side.groups} for side in (old, new)]
    methods = {method for method, _ in labels[0]} & {method for method, _ in labels[1]}
    common = labels[0].keys() & labels[1].keys()
    unmatched = {key: label for key, label in (labels[0] | labels[1]).items() if key not in common}
    if not methods or any(method in methods for method, _ in unmatched):
        raise _build_mismatch_error(f"the method or order ({'; '.join(unmatched.values())})")
    return sorted(methods), [f"Only one result has {label}, so it isn't compared." for label in unmatched.values()]


def _validate_same_rows(old: Summary, new: Summary, old_rows: pl.DataFrame, new_rows: pl.DataFrame) -> None:
    for name, side, rows, other_rows in (("OLD", old, old_rows, new_rows), ("NEW", new, new_rows, old_rows)):
        if len(unmatched := rows.join(other_rows, on="key", how="anti", maintain_order="left")):
            raise SynergyError(
                f"OLD and NEW differ in the inputs: {len(unmatched):,} of {len(rows):,} rows are only in {name}, "
                f"such as {side.result_set.describe_row(unmatched.row(0, named=True))}. "
                "Explain the same rows, and pass all shards."
            )


def _validate_same_targets(old: Summary, new: Summary, frames: list[pl.DataFrame], pairs: pl.DataFrame) -> None:
    sides = (old.result_set.results, new.result_set.results)
    is_predicted = [{result.run["spec"]["target"] == "predicted" for result in side if result.run} for side in sides]
    targets = [sorted(frame["target"].drop_nulls().unique().to_list()) for frame in frames]
    # Without a record, a class that varies by row shows as more targets than any one row has.
    is_per_row = any(len(frame) < frame["key"].n_unique() * frame["group_key"].n_unique() for frame in frames)
    is_per_row = is_per_row or any(map(any, is_predicted))
    has_different_modes = all(is_predicted) and is_predicted[0] != is_predicted[1]
    if has_different_modes or pairs.is_empty() or (targets[0] != targets[1] and not is_per_row):
        labels = ["predicted" if any(is_predicted[side]) else format_names(targets[side], 4) for side in (0, 1)]
        raise _build_mismatch_error(f"the target ({labels[0]} and {labels[1]})")


def _validate_same_inputs(old: Summary, new: Summary, old_rows: pl.DataFrame, new_rows: pl.DataFrame) -> None:
    """Compare values, as files with different hashes may differ only in row order, format or extra columns."""
    from synergy_cli.comparison.source_rows import locate_inputs, read_inputs

    common = _list_common_columns(old.result_set, new.result_set)
    values = pl.struct(pl.exclude("source", "row")).hash()

    def join_value_hashes(rows: pl.DataFrame, result_set: ResultSet) -> pl.DataFrame:
        frames = read_inputs(result_set, locate_inputs(result_set), common)
        hashes = (frame.cast({pl.Float64: pl.Float32}).select("source", "row", values=values) for frame in frames)
        return rows.join(pl.concat(hashes), on=["source", "row"], maintain_order="left")

    try:
        old_rows, new_rows = join_value_hashes(old_rows, old.result_set), join_value_hashes(new_rows, new.result_set)
    except SynergyError as error:
        raise SynergyError(
            "OLD and NEW differ in their input files, and the rows can't be compared: "
            f"{str(error).rstrip('.')}. Run both on one file, or add --trust-inputs if the rows are the same."
        ) from None
    if len(changed := old_rows.join(new_rows, on=["key", "values"], how="anti", maintain_order="left")):
        example = old.result_set.describe_row(changed.row(0, named=True))
        raise _build_mismatch_error(f"the inputs ({len(changed):,} of {len(old_rows):,} rows, such as {example})")

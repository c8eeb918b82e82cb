"""Comparing two results value by value. The values are read back from temporary files, so any row order will do."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import polars as pl

from synergy_cli.comparison.alignment import RowAlignment
from synergy_cli.comparison.scan import ROW_COLUMNS, StoredBatch
from synergy_cli.comparison.significance import FAILED, classify_changes, compute_verdicts
from synergy_cli.core.arrays import Array, Floats, Ints

JOIN_BLOCK_SIZE = 2**17
MAX_MAPPED_ENTRIES = 2**22
SPILL_DTYPES: dict[str, np.dtype] = {"slot": np.dtype("uint32"), "value": np.dtype(float), "error": np.dtype(float)}
SUFFIXES = ("", "_new")


class ValueSpill:
    """The entries of one result, as files in `directory`, in the order of the scan."""

    def __init__(self, directory: Path, has_errors: bool) -> None:
        directory.mkdir()
        self.paths = {name: directory / name for name in SPILL_DTYPES if has_errors or name != "error"}

    def write_batch(self, batch: StoredBatch, slots: Ints) -> None:
        columns = {"slot": slots.astype(np.uint32), "value": batch.values, "error": batch.errors}
        for name, path in self.paths.items():
            with path.open("ab") as file:
                file.write(columns[name].data)

    def read_entries(self, offsets: Ints, counts: Ints) -> dict[str, Array]:
        """Return the entries of the explanations that start at `offsets`."""
        shifts = offsets - (np.cumsum(counts) - counts)
        if (shifts == shifts[0]).all():
            return {
                name: np.fromfile(path, dtype, counts.sum(), offset=int(shifts[0]) * dtype.itemsize)
                for name, path in self.paths.items()
                for dtype in [SPILL_DTYPES[name]]
            }
        indices = shifts.repeat(counts) + np.arange(counts.sum())
        columns: dict[str, Array] = {name: np.empty(len(indices), SPILL_DTYPES[name]) for name in self.paths}
        windows = indices // MAX_MAPPED_ENTRIES  # a map counts as resident memory until it is closed
        for window in np.unique(windows):
            selected = np.flatnonzero(windows == window)
            for name, path in self.paths.items():
                columns[name][selected] = np.memmap(path, SPILL_DTYPES[name], "r")[indices[selected]]
        return columns


@dataclass(frozen=True)
class _JoinedBlock:
    """Both results' entries of some pairs. All arrays are [entry]; a value that a result lacks is NaN."""

    pairs: Ints
    set_indices: Ints
    """Into `sets`, which has a row for each slot, followed by one for each group's residual."""
    columns: dict[str, Floats]
    """`value` and, if it was spilled, `error`, with each of SUFFIXES."""


def sum_absolute_changes(spills: list[ValueSpill], alignment: RowAlignment, sets: pl.DataFrame) -> Floats:
    """Return the sum over the rows of |new − old| for each of `sets`. A missing value is 0."""
    sums = np.zeros(len(sets))
    for block in _join_values(spills, alignment, sets):
        old, new = (_fill_zeros(block.columns[f"value{suffix}"]) for suffix in SUFFIXES)
        np.add.at(sums, block.set_indices, abs(new - old))
    return sums


def compute_row_changes(spills: list[ValueSpill], alignment: RowAlignment, sets: pl.DataFrame) -> pl.DataFrame:
    """Return the worst row of each of `sets`: by verdict, then by the change, then the first."""
    test_count = sum(int(side["set_count"].cast(pl.Int64).sum()) for side in (alignment.old, alignment.new)) + 1
    names: tuple[str, ...] = ("limit", "trusts_equality", "is_truncated", "is_truncated_new")
    set_columns = {name: sets[name].to_numpy() for name in names}
    thresholds = [side["threshold"].to_numpy() for side in (alignment.old, alignment.new)]
    names = ("old", "new", "distance", "error", "error_new", "truncation_error", "pair")
    worst = {name: np.zeros(len(sets)) for name in names} | {"verdict": np.full(len(sets), np.inf)}
    failed_counts = np.zeros(len(sets), np.int64)
    for block in _join_values(spills, alignment, sets):
        indices, values = block.set_indices, [block.columns[f"value{suffix}"] for suffix in SUFFIXES]
        entries: dict[str, Array] = {"pair": block.pairs, "truncation_error": np.zeros(len(indices))}
        for name, suffix, side_values, side_thresholds in zip(
            ("old", "new"), SUFFIXES, values, thresholds, strict=True
        ):
            entries |= {name: _fill_zeros(side_values), f"error{suffix}": _fill_zeros(block.columns[f"error{suffix}"])}
            missing = np.flatnonzero(np.isnan(side_values))
            missing_sets = indices[missing]
            is_truncated = set_columns[f"is_truncated{suffix}"][missing_sets]
            truncated = missing[is_truncated]
            truncated_pairs = block.pairs[truncated]
            entries["truncation_error"][truncated] += side_thresholds[truncated_pairs]
        entries["distance"] = abs(entries["new"] - entries["old"])
        limits = {name: set_columns[name].take(indices) for name in ("limit", "trusts_equality")}
        entries["verdict"] = compute_verdicts(entries | limits, test_count)
        np.add.at(failed_counts, indices[entries["verdict"] == FAILED], 1)
        _update_worst_rows(worst, indices, entries)
    changes = sets.select("features", "is_residual", "limit", "trusts_equality").with_columns(
        **worst, rows_failed=failed_counts
    )
    rows = alignment.old[worst["pair"].astype(np.uint32)].select(ROW_COLUMNS)
    return classify_changes(changes, test_count).hstack(rows)


def _update_worst_rows(worst: dict[str, Floats], set_indices: Ints, entries: dict[str, Array]) -> None:
    verdicts, worst_verdicts = entries["verdict"], worst["verdict"].take(set_indices)
    is_larger = entries["distance"] > worst["distance"].take(set_indices)
    candidates = np.flatnonzero((verdicts < worst_verdicts) | ((verdicts == worst_verdicts) & is_larger))
    for name, sign in (("verdict", 1.0), ("distance", -1.0), ("pair", 1.0)):
        indices, ranks = set_indices[candidates], sign * entries[name][candidates]
        min_ranks = worst[name]  # as scratch space: each of `indices` is overwritten below
        min_ranks[indices] = np.inf
        np.minimum.at(min_ranks, indices, ranks)
        candidates = candidates[ranks == min_ranks[indices]]
    for name, column in worst.items():
        column[set_indices[candidates]] = entries[name][candidates]


def _fill_zeros(values: Floats) -> Floats:
    return np.where(np.isnan(values), 0, values)


def _join_values(spills: list[ValueSpill], alignment: RowAlignment, sets: pl.DataFrame) -> Iterator[_JoinedBlock]:
    """Yield the pairs in order. An empty set has no values, and stands for the sets that both results omit."""
    sides = alignment.old, alignment.new
    offsets = [side["entry_offset"].to_numpy() for side in sides]
    counts = [side["set_count"].to_numpy().astype(np.int64) + 1 for side in sides]
    blocks = np.cumsum(np.maximum(*counts)) // JOIN_BLOCK_SIZE
    for pairs in np.split(np.arange(len(blocks)), np.flatnonzero(np.diff(blocks)) + 1):
        parts = []
        for side, suffix in enumerate(SUFFIXES):
            side_counts = counts[side][pairs]
            columns = spills[side].read_entries(offsets[side][pairs], side_counts)
            set_indices = columns.pop("slot").astype(np.intp)
            for column in columns.values():
                column[np.cumsum(side_counts) - side_counts] = np.nan
            renamed = {name + suffix: column for name, column in columns.items()}
            parts.append(_JoinedBlock(pairs.repeat(side_counts), set_indices, renamed))
        yield _join_blocks(parts[0], parts[1], len(sets))
    residuals = {
        name + suffix: side[column].to_numpy()
        for suffix, side in zip(SUFFIXES, sides, strict=True)
        for name, column in (("value", "residual"), ("error", "residual_error"))
    }
    residual_rows = sets.select("group_key", "is_residual").with_row_index().filter("is_residual")
    indices = alignment.old["group_key"].replace_strict(residual_rows["group_key"], residual_rows["index"])
    yield _JoinedBlock(np.arange(len(blocks)), indices.to_numpy(), residuals)


def _join_blocks(old: _JoinedBlock, new: _JoinedBlock, set_count: int) -> _JoinedBlock:
    """Return the outer join on pair and set."""
    if np.array_equal(old.set_indices, new.set_indices) and np.array_equal(old.pairs, new.pairs):
        return _JoinedBlock(old.pairs, old.set_indices, old.columns | new.columns)
    keys = np.concatenate([block.pairs * set_count + block.set_indices for block in (old, new)])
    keys, inverse = np.unique(keys, return_inverse=True)
    columns = {}
    for block, positions in zip((old, new), np.split(inverse, [len(old.pairs)]), strict=True):
        for name, column in block.columns.items():
            columns[name] = np.full(len(keys), np.nan)
            columns[name][positions] = column
    return _JoinedBlock(keys // set_count, keys % set_count, columns)

"""A single pass over stored results, in batches of complete explanations, so that memory stays bounded."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce

import numpy as np
import polars as pl

from synergy_cli.comparison.omitted_sets import OmittedSets, has_all_sets
from synergy_cli.comparison.result_set import ResultSet
from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.core.errors import SynergyError
from synergy_cli.methods.registry import SYNERGY
from synergy_cli.results.long_table import get_feature_columns
from synergy_cli.results.result import translate_read_errors

BATCH_SIZE = 2**18
GROUP_COLUMNS = ("method", "order", "target")
"""Values are aggregated only within a group."""
ROW_COLUMNS = ["source", "row", "id"]
ORDER_COLUMNS = ("row", "method", "target")
"""Constant within an explanation, unless the lines were reordered."""
FEATURE_COLUMNS = pl.col(r"^feature_\d+$")


@dataclass(frozen=True)
class StoredBatch:
    metadata: pl.DataFrame
    """One row per explanation, including failed ones.

    `group_key` hashes GROUP_COLUMNS, and `source` indexes `ResultSet.sources`. `threshold` bounds the magnitude of
    any selected set that it lacks, and may be infinite.
    `interaction` sums max(|value| − error, 0) over the sets of size 2 or more.
    `residual` and `residual_error` are null unless the method is `synergy` and no set was omitted.
    """
    entries: pl.DataFrame
    """One row per set: `set` from `hash_feature_sets`, `size` and the features. An explanation's empty set is first."""
    values: Floats
    """[entry], with 0 for an empty set."""
    errors: Floats

    @cached_property
    def entry_counts(self) -> Ints:
        counts: Ints = self.metadata["set_count"].to_numpy().astype(np.intp) + 1
        return counts

    @property
    def entry_offsets(self) -> Ints:
        offsets: Ints = np.cumsum(self.entry_counts) - self.entry_counts
        return offsets

    def filter_explanations(self, is_included: pl.Series) -> StoredBatch:
        mask = is_included.to_numpy().repeat(self.entry_counts)
        return StoredBatch(
            self.metadata.filter(is_included), self.entries.filter(mask), self.values[mask], self.errors[mask]
        )


def iter_batches(result_set: ResultSet) -> Iterator[StoredBatch]:
    for result_index, (result, name) in enumerate(zip(result_set.results, result_set.names, strict=True)):
        with translate_read_errors(name):
            buffered, buffered_count = list[pl.DataFrame](), 0
            for frame in result.compact_table.collect_batches(chunk_size=BATCH_SIZE):
                starts = np.flatnonzero(frame["size"].to_numpy() == 0)
                if len(starts) and buffered_count + starts[-1] >= BATCH_SIZE // 2:
                    yield _build_batch(
                        result_set, result_index, reduce(pl.DataFrame.vstack, [*buffered, frame[: starts[-1]]])
                    )
                    frame, buffered, buffered_count = frame[starts[-1] :], [], 0
                buffered.append(frame)
                buffered_count += len(frame)
            if buffered_count:
                yield _build_batch(result_set, result_index, reduce(pl.DataFrame.vstack, buffered))


def list_features(columns: list[str]) -> pl.Expr:
    """Return `features`: the first `size` of the feature names among `columns`."""
    names = get_feature_columns(sum(name.startswith("feature_") for name in columns))
    return pl.concat_list(names).list.head("size").alias("features")


def hash_feature_sets(frame: pl.DataFrame) -> pl.Series:
    """Return `set`: a hash of each row's feature names, whatever their order and the number of null columns."""
    hashes = np.zeros(len(frame), np.uint64)
    null_hash = pl.Series([None], dtype=pl.String).hash().to_numpy()
    for column in frame.select(FEATURE_COLUMNS):
        hashes ^= column.hash().to_numpy()
        hashes ^= null_hash
    return pl.Series("set", hashes)


def _build_batch(result_set: ResultSet, result_index: int, frame: pl.DataFrame) -> StoredBatch:
    sizes = frame["size"].to_numpy()
    starts = np.flatnonzero(sizes == 0)
    counts = np.diff(starts, append=len(frame))
    metadata = frame[starts]
    if sizes[0] or any(sizes[frame[name].rle().struct[0].cum_sum().to_numpy()[:-1]].any() for name in ORDER_COLUMNS):
        raise SynergyError(
            f"The lines of {result_set.names[result_index]} were sorted or filtered, so they can't be grouped "
            "into explanations. Pass the unmodified output of `synergy run`."
        )
    entries = frame["size", *get_feature_columns(max(sizes.max(), 1))]
    entries = entries.hstack([hash_feature_sets(entries)])
    values, errors = (frame[name].to_numpy(writable=True) for name in ("value", "error"))
    values[starts] = errors[starts] = 0
    value_sums, error_sums = np.add.reduceat(values, starts), np.add.reduceat(errors, starts)
    if not np.isfinite(value_sums + error_sums).all():
        raise ValueError("a set has a non-finite value or error")
    result, magnitudes = result_set.results[result_index], abs(values)
    omitted = OmittedSets.from_run(result.run)
    thresholds = np.full(len(starts), omitted.max_magnitude)
    if (may_be_truncated := counts - 1 == omitted.top if result.run else counts > 1).any():
        magnitudes[starts] = np.inf
        bounds = np.minimum.reduceat(magnitudes, starts) + np.maximum.reduceat(errors, starts)
        thresholds = np.maximum(thresholds, np.where(may_be_truncated, bounds, 0))
    magnitudes -= errors
    singletons = np.flatnonzero(sizes == 1)
    magnitudes[starts] = magnitudes[singletons] = 0
    interactions = np.add.reduceat(magnitudes.clip(0, out=magnitudes), starts)
    names = metadata["source"] if "source" in metadata.columns else pl.Series([None] * len(metadata), dtype=pl.String)
    sources = {name: result_set.get_source_index(result_index, name) for name in names.unique(maintain_order=True)}
    singleton_counts = np.diff(np.searchsorted(singletons, starts), append=len(singletons))
    has_residual = (metadata["method"] == SYNERGY.name).to_numpy()
    has_residual = has_residual & (not (omitted.top or omitted.has_filter or omitted.max_magnitude))
    if has_residual.any() and not omitted.is_sparse:
        feature_counts = np.full(len(starts), len(result.features)) if result.features else singleton_counts
        has_residual &= has_all_sets(counts - 1, feature_counts, metadata["order"].to_numpy())
    columns: dict[str, pl.Expr | pl.Series] = {
        "result_index": pl.lit(result_index, pl.UInt32),
        "source": names.replace_strict(sources, return_dtype=pl.UInt32),
        "row": pl.col("row"),
        "id": pl.col("id") if "id" in metadata.columns else pl.lit(None, pl.String),
        "group_key": pl.struct(GROUP_COLUMNS).hash(),
        "order": pl.col("order"),
        **{name: pl.col(name).cast(pl.Categorical) for name in ("method", "target", "scale", "status")},
        "prediction": pl.col("prediction"),
        "baseline_prediction": pl.col("value"),
        "set_count": pl.Series(counts - 1, dtype=pl.UInt32),
        "singleton_count": pl.Series(singleton_counts, dtype=pl.UInt32),
        "threshold": pl.Series(thresholds),
        "interaction": pl.Series(interactions, dtype=pl.Float32),
        "residual": pl.when(pl.Series(has_residual)).then(
            pl.col("prediction") - pl.col("value") - pl.Series(value_sums)
        ),
        "residual_error": pl.when(pl.Series(has_residual)).then(pl.Series(error_sums)),
    }
    return StoredBatch(metadata.select(**columns), entries, values, errors)

"""The long table, which has one row for each explanation and set, and its conversion to and from batches."""

from collections.abc import Callable, Collection, Sequence

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Ints
from synergy_cli.core.members import PADDING, count_members, deduplicate_sets
from synergy_cli.results.block import KEY_COLUMNS, METADATA_SCHEMA, ResultBatch, ResultSchema

VALUE_COLUMNS = ("value", "error", "total")


def get_feature_columns(order: int) -> list[str]:
    return [f"feature_{index + 1}" for index in range(order)]


def build_long_schema(schema: ResultSchema) -> pl.Schema:
    metadata = {name: METADATA_SCHEMA[name] for name in (*schema.key_columns, "method", "order", "target", "scale")}
    sets = {"size": pl.Int32()} | dict.fromkeys(get_feature_columns(schema.order), pl.String())
    values = {name: pl.Float64() for name in VALUE_COLUMNS if name != "total" or schema.has_totals}
    return pl.Schema(metadata | sets | values | {"prediction": pl.Float64(), "status": pl.String()})


def infer_result_schema(columns: Collection[str], features: tuple[str, ...] | None = None) -> ResultSchema:
    """Invert `build_long_schema`."""
    order = sum(name.startswith("feature_") for name in columns)
    return ResultSchema(features, order, tuple(key for key in KEY_COLUMNS if key in columns), "total" in columns)


class LongTableBuilder:
    """Converts the batches of one result to frames. Categorical columns are enums, which are far faster to write."""

    def __init__(self, schema: ResultSchema) -> None:
        categories = dict(schema.categories)
        if schema.features is not None:
            categories |= dict.fromkeys(get_feature_columns(schema.order), schema.features)
        dtypes = build_long_schema(schema)
        enums = {name: pl.Enum(list(dict.fromkeys(categories[name]))) for name in dtypes if name in categories}
        self.schema = pl.Schema(dtypes | enums)
        self._get_set_frame = cache_set_frame(schema.order, self.schema["feature_1"])

    def build_frame(self, batch: ResultBatch) -> pl.DataFrame:
        metadata = [column.cast(self.schema[column.name]) for column in batch.metadata if column.name in self.schema]
        frame = join_entries(batch, metadata, self._get_set_frame(batch))
        columns = {column.name: column for column in frame}
        nulls = pl.Series([None], dtype=self.schema["feature_1"]).new_from_index(0, len(frame)).rechunk()
        # The feature columns that no set uses share one buffer.
        return pl.DataFrame({name: columns.get(name, nulls) for name in self.schema})


def cache_set_frame(
    order: int, dtype: pl.DataType, format_frame: Callable[[pl.DataFrame], pl.DataFrame] = lambda frame: frame
) -> Callable[[ResultBatch], pl.DataFrame]:
    """Return a function that builds the frame of a batch's sets, once for consecutive batches that list every set."""
    frames: dict[tuple[str, ...] | None, pl.DataFrame] = {}

    def get_set_frame(batch: ResultBatch) -> pl.DataFrame:
        key = batch.features if batch.members is None else None
        if key is None or key not in frames:
            frames.clear()
            frames[key] = format_frame(_build_set_frame(batch.features, batch.get_members(order), dtype))
        return frames[key]

    return get_set_frame


def _build_set_frame(features: tuple[str, ...], members: Ints, dtype: pl.DataType) -> pl.DataFrame:
    """Return the `size` of each of `members`, and a feature column for each of their columns."""
    names = pl.Series([*features, None], dtype=dtype)
    columns = zip(get_feature_columns(members.shape[1]), map(names.gather, members.T), strict=True)
    return pl.DataFrame({"size": count_members(members), **dict(columns)})


def join_entries(batch: ResultBatch, metadata: list[pl.Series], sets: pl.DataFrame) -> pl.DataFrame:
    """Return each entry's values, with its explanation's row of `metadata` and its row of `sets`."""
    repeated = pl.DataFrame(metadata)[np.repeat(np.arange(len(batch), dtype=np.uint32), batch.entry_counts)]
    has_failed = bool((batch.metadata["status"] == "failed").any())
    values = [pl.Series(name, column, nan_to_null=has_failed) for name, column in batch.entries.items()]
    return pl.DataFrame([*repeated, *sets[batch.entries["set"].view(np.uint32)], *values])


def split_long_table(table: pl.DataFrame, metadata: pl.DataFrame, schema: ResultSchema) -> list[ResultBatch]:
    """Invert `LongTableBuilder`. If the features vary by row, each explanation is a batch, and has the
    `features` of its `metadata`, or else those that its sets name."""
    if schema.features is not None:
        return [_build_batch(table, metadata, schema.features, schema.order)]
    batches = []
    for index, (_, entries) in enumerate(table.group_by((pl.col("size") == 0).cum_sum(), maintain_order=True)):
        if "features" in metadata:
            features = metadata["features"][index]
        else:
            features = entries.select(pl.concat_list(get_feature_columns(schema.order))).to_series().explode()
        names = tuple(features.drop_nulls().unique(maintain_order=True))
        batches.append(_build_batch(entries, metadata[index].drop("features", strict=False), names, schema.order))
    return batches


def _build_batch(table: pl.DataFrame, metadata: pl.DataFrame, features: Sequence[str], order: int) -> ResultBatch:
    sizes = table["size"].to_numpy()
    feature_indices = pl.col(get_feature_columns(min(order, sizes.max(initial=1)))).cast(pl.Enum(features))
    members = table.select(feature_indices.to_physical().cast(pl.Int32).fill_null(PADDING)).to_numpy(order="c")
    members, set_indices = deduplicate_sets(np.sort(members.view(np.uint32)).view(np.int32))  # PADDING sorts last
    values = {name: table[name].to_numpy() for name in VALUE_COLUMNS if name in table}
    counts = np.diff(np.flatnonzero(sizes == 0), append=len(table))
    return ResultBatch(tuple(features), metadata, counts, {"set": set_indices.astype(np.int32), **values}, members)

"""The type that `explain()` and `read_result()` return."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
import polars as pl
from pydantic import Field

from synergy_cli.core.arrays import Array, Bools, Floats, Ints
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.members import count_members, deduplicate_sets, find_sets, join_members, list_members, to_members
from synergy_cli.core.selection import Selection
from synergy_cli.results.block import (
    KEY_COLUMNS,
    METADATA_SCHEMA,
    ExplanationMetadata,
    ResultBatch,
    ResultSchema,
    to_set_names,
)
from synergy_cli.results.long_table import (
    LongTableBuilder,
    build_long_schema,
    get_feature_columns,
    infer_result_schema,
    split_long_table,
)

SELECTION_KEYS = ("involving", "min_size", "sets")
MAX_UNCHECKED_ORDER = 8
MAX_PADDED_SET_COUNT = 2**16
"""Up to this many sets, the arrays have a column for each, whether or not it is selected."""

Record = dict[str, Any]
"""`features`, `run`, `failures` and optionally `checks`."""


class Explanation(ExplanationMetadata, frozen=True, arbitrary_types_allowed=True):
    """One row, by one method, for one target. `explanation["a", "b"]` is the value of a set.

    A set that was not computed raises KeyError.
    """

    details: dict[str, Any]
    features: tuple[str, ...]
    sets: list[tuple[str, ...]]
    values: Floats
    errors: Floats
    totals: Floats | None
    zero_sets: Selection | None = Field(None, repr=False, exclude=True)
    """If given, a set that matches this and is not in `sets` is exactly 0."""

    def __getitem__(self, features: str | tuple[str, ...]) -> float:
        names = frozenset([features] if isinstance(features, str) else features)
        return 0.0 if names not in self._values_by_set and self._is_zero(names) else self._values_by_set[names]

    def _is_zero(self, names: frozenset[str]) -> bool:
        if self.zero_sets is None or len(names) > self.order or not names <= set(self.features):
            return False
        return bool(self.zero_sets.match_sets(to_members([map(self.features.index, names)]))[0])

    @cached_property
    def _values_by_set(self) -> dict[frozenset[str], float]:
        return dict(zip(map(frozenset, self.sets), self.values.tolist(), strict=True))


class Result:
    """Explanations in order of row, method and target. Index it for one, or access all as arrays.

    Of a stored result, `table` streams the file. The first access to an explanation or an array loads it.
    """

    def __init__(
        self,
        schema: ResultSchema,
        record: Record | Callable[[], Record] | None,
        load_batches: Callable[[], Sequence[ResultBatch]],
        table: pl.LazyFrame | None = None,
        path: Path | None = None,
    ) -> None:
        self._schema, self._load_batches, self._stored_table = schema, load_batches, table
        self.path = path
        """The file that was read, if any."""
        self.features = schema.features
        """None if the features vary by row, or there is no record."""
        self._record = record

    @cached_property
    def run(self) -> dict[str, Any] | None:
        """None for a CSV or JSON Lines file without its .run.json."""
        return self._get_record().get("run")

    @cached_property
    def failures(self) -> list[dict[str, Any]]:
        return list(self._get_record().get("failures", ()))

    @cached_property
    def checks(self) -> list[dict[str, Any]]:
        return list(self._get_record().get("checks", ()))

    def _get_record(self) -> Record:
        if callable(self._record):
            self._record = self._record()
        return self._record or {}

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_record": self._get_record()}  # a pending record refers to the whole job

    @classmethod
    def from_table(
        cls,
        path: Path,
        table: pl.LazyFrame,
        record: Record | None,
        read_metadata: Callable[[], pl.DataFrame] | None = None,
    ) -> Self:
        """Wrap the long table of a file. A format that stores more metadata than that passes `read_metadata`."""
        features = tuple(record["features"]) if record and record["features"] is not None else None
        schema = infer_result_schema(table.collect_schema(), features)

        def load_batches() -> list[ResultBatch]:
            with translate_read_errors(path):
                frame = table.collect()
                metadata = read_metadata() if read_metadata else _extract_metadata(frame, record)
                if len(metadata) != (frame["size"] == 0).sum():
                    raise ValueError("each explanation must have one empty set")
                if "source" not in metadata and record:
                    metadata = metadata.with_columns(source=pl.lit(record["run"]["inputs"][0]["source"]))
                metadata = pl.concat([METADATA_SCHEMA.to_frame(), metadata], how="diagonal_relaxed")
                return split_long_table(frame, metadata.cast(METADATA_SCHEMA), schema)

        return cls(schema, record, load_batches, table, path)

    def __len__(self) -> int:
        return int(self._batch_offsets[-1])

    def __repr__(self) -> str:
        contents = self.path or f"{len(self):,} explanations"
        return f"<Result of {contents}" + (f" by {', '.join(self.run['spec']['method'])}>" if self.run else ">")

    def __iter__(self) -> Iterator[Explanation]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: int) -> Explanation:
        index = range(len(self))[index]
        batch_index = int(np.searchsorted(self._batch_offsets, index, side="right")) - 1
        batch, position = self._batches[batch_index], int(index - self._batch_offsets[batch_index])
        metadata, start = batch.metadata.row(position, named=True), batch.entry_counts[:position].sum()
        span = slice(start + 1, start + batch.entry_counts[position])
        entries = {name: column[span].copy() for name, column in batch.entries.items()}
        return Explanation.model_construct(
            **{name: metadata.pop(name) for name in METADATA_SCHEMA},
            details={name: value for name, value in metadata.items() if value is not None},
            features=batch.features,
            sets=batch.get_set_names(self._schema.order, entries["set"]),
            values=entries["value"],
            errors=entries["error"],
            totals=entries.get("total"),
            zero_sets=self._resolve_selection(batch.features) if self._omits_only_zeros(batch)[0] else None,
        )

    @cached_property
    def heads(self) -> pl.DataFrame:
        """The metadata of each explanation: its row, method, target, prediction, status and so on."""
        frames = [METADATA_SCHEMA.to_frame(), *(batch.metadata for batch in self._batches)]
        return pl.concat(frames, how="diagonal_relaxed")

    @cached_property
    def sets(self) -> list[tuple[str, ...]]:
        """The last axis of `values`: by size, then in feature order. Of over 65,536 sets, only those with a value."""
        return to_set_names(self._get_shared_features(), self._members)

    @cached_property
    def values(self) -> Floats:
        """[explanation, set]. NaN if the row failed, or the set exceeds the method's order or was not selected."""
        return self._to_dense("value")

    @cached_property
    def errors(self) -> Floats:
        return self._to_dense("error")

    @cached_property
    def totals(self) -> Floats | None:
        return self._to_dense("total") if self._schema.has_totals else None

    @property
    def predictions(self) -> Array:
        return self.heads["prediction"].to_numpy()

    @property
    def baseline_predictions(self) -> Array:
        return self.heads["baseline_prediction"].to_numpy()

    @property
    def residuals(self) -> Array:
        return self.heads["residual"].to_numpy()

    @property
    def table(self) -> pl.LazyFrame:
        """The long table, with the same columns for every format."""
        if self._stored_table is not None:
            return self._stored_table
        builder, dtypes = LongTableBuilder(self._schema), build_long_schema(self._schema)
        frames = (builder.build_frame(batch).cast(dtypes) for batch in self._batches)
        return pl.concat([dtypes.to_frame(), *frames]).lazy()

    @cached_property
    def compact_table(self) -> pl.LazyFrame:
        """`table` without the feature columns that no set uses: most of them, for a sparse result of a high order."""
        if self._schema.order <= MAX_UNCHECKED_ORDER:
            return self.table
        max_size = self.table.select(pl.col("size").max()).collect(engine="streaming").item() or 1
        return self.table.drop(get_feature_columns(self._schema.order)[max_size:])

    def cache_table(self, path: Path) -> None:
        """Copy `table` to the Parquet file `path`, and scan that from now on, so that text is parsed only once."""
        self.table.sink_parquet(path, compression="lz4", statistics=False)
        self._stored_table = pl.scan_parquet(path, glob=False, hive_partitioning=False)

    def to_frame(self) -> pl.DataFrame:
        """Collect `table`."""
        with translate_read_errors(self.path):
            return self.table.collect()

    @cached_property
    def _batches(self) -> Sequence[ResultBatch]:
        return self._load_batches()

    @cached_property
    def _batch_offsets(self) -> Array:
        return np.cumsum([0, *map(len, self._batches)])

    def _get_shared_features(self) -> tuple[str, ...]:
        if self.features is None:
            cause = "Each row has its own features" if self.run else f"{self.path} has no .run.json with its features"
            raise SynergyError(f"{cause}, so there is no single array. Use result[i].values.")
        return self.features

    @cached_property
    def _members(self) -> Ints:
        """[set, width]: the last axis of the arrays."""
        feature_count, order = len(self._get_shared_features()), self._schema.order
        tables = [batch.members[1:] for batch in self._batches if batch.members is not None]
        if Selection().count_sets(feature_count, order) <= MAX_PADDED_SET_COUNT or not tables:
            return list_members(feature_count, order)
        if listed := [batch.entries["set"].max() for batch in self._batches if batch.members is None]:
            tables += [list_members(feature_count, order)[: max(listed)]] if max(listed) else []
        return deduplicate_sets(join_members(tables))[0]

    def _resolve_selection(self, features: Sequence[str]) -> Selection:
        spec = self.run["spec"] if self.run else {}
        return Selection.from_names(features, **{key: spec[key] for key in SELECTION_KEYS if key in spec})

    def _omits_only_zeros(self, batch: ResultBatch) -> Bools:
        """Return [explanation]: whether the record shows that each selected set which it lacks is exactly 0."""
        spec, details = (
            (self.run["spec"], self.run.get("details", {})) if batch.members is not None and self.run else ({}, {})
        )
        if details.get("omitted_sets") != ["zero"] or spec.get("across"):
            return np.zeros(len(batch), bool)
        is_sparse: Bools = (batch.metadata["status"] != "failed").to_numpy() & (batch.entry_counts - 1 != spec["top"])
        return is_sparse

    def _to_dense(self, column: str) -> Floats:
        dense = np.full((len(self), 1 + len(self._members)), np.nan)
        for batch, offset in zip(self._batches, self._batch_offsets, strict=False):
            view, values, columns = dense[offset : offset + len(batch)], batch.entries[column], batch.entries["set"]
            if view.size == len(values) and batch.members is None:
                view[:] = values.reshape(view.shape)
                continue
            if column != "total" and (is_sparse := self._omits_only_zeros(batch)).any():
                is_zero = count_members(self._members) <= batch.metadata["order"].to_numpy()[:, None]
                is_zero &= self._resolve_selection(batch.features).match_sets(self._members)
                view[:, 1:][is_zero & is_sparse[:, None]] = 0
            if batch.members is not None:
                columns = 1 + find_sets(batch.members, self._members)[columns]
            view[np.repeat(np.arange(len(batch)), batch.entry_counts), columns] = values
        return dense[:, 1:]


@contextmanager
def translate_read_errors(name: Path | str | None) -> Iterator[None]:
    """Report a parse error as a SynergyError. Tables are lazy, so one may occur only when they are collected."""
    try:
        yield
    except SynergyError:
        raise
    except (
        AttributeError,
        LookupError,
        TypeError,
        ValueError,
        RecursionError,
        pl.exceptions.PolarsError,
        pl.exceptions.PanicException,
    ):
        raise SynergyError(
            f"{name} is not a result, or is damaged. Give a CSV, JSON, JSON Lines or Parquet file as "
            "`synergy run` wrote it."
        ) from None


def collect_failures(explanations: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the record's `failures` for these failed explanations: one for each row and method."""
    keys = (*KEY_COLUMNS, "method", "message")
    failures = dict.fromkeys(tuple((key, item[key]) for key in keys if key in item) for item in explanations)
    return [dict(failure) for failure in failures]


def _extract_metadata(table: pl.DataFrame, record: Record | None) -> pl.DataFrame:
    metadata = table.filter(size=0).select(*(name for name in METADATA_SCHEMA if name in table), "value")
    keys = [name for name in ("source", "row", "method") if name in table]
    failures = pl.DataFrame(
        record["failures"] if record else [], {name: METADATA_SCHEMA[name] for name in (*keys, "message")}
    )
    return metadata.rename({"value": "baseline_prediction"}).join(
        failures.unique(keys, keep="first"), keys, "left", nulls_equal=True, maintain_order="left"
    )

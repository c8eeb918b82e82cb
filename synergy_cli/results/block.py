"""A chunk's results as arrays: a row of metadata for each explanation, and an entry for each of its sets."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import lru_cache
from typing import Any, Literal, get_args

import numpy as np
import polars as pl
from pydantic import BaseModel, Field

from synergy_cli.core.arrays import Array, Floats, Ints
from synergy_cli.core.members import PADDING, join_members, list_members
from synergy_cli.core.set_values import EMPTY_SLOT, SetValues
from synergy_cli.results.input_values import InputRows

Status = Literal["ok", "unconverged", "failed"]
STATUSES = get_args(Status)
KEY_COLUMNS = ("source", "row", "id")


class ExplanationMetadata(BaseModel, frozen=True, defer_build=True):
    """The scalar fields of an explanation. The Python type, the JSON Schema and the columns derive from these."""

    source: str | None = Field(None, description="The row's file, where there are several.")
    row: int | None = Field(description="The position in its file, from 0. null for an unreadable file.")
    id: str | None = None
    method: str
    order: int
    target: str | None
    scale: Literal["output", "margin", "log", "logit"]
    engine: str | None = Field(description="A name that the spec's `engine` takes. null for a failed row.")
    prediction: float | None
    baseline_prediction: float | None
    residual: float | None = Field(
        description="prediction − baseline_prediction − the sum of all values, selected or not. null if that sum "
        "was not computed."
    )
    model_calls: int | None
    status: Status
    message: str | None = Field(None, description="Why it failed, or what would help it converge.")


def _get_dtype(annotation: Any) -> pl.DataType:
    types = (annotation, *get_args(annotation))
    return pl.Float64() if float in types else pl.Int64() if int in types else pl.String()


METADATA_SCHEMA = pl.Schema(
    {name: _get_dtype(info.annotation) for name, info in ExplanationMetadata.model_fields.items()}
    | {"order": pl.Int32()}
)
"""An engine's details follow in further columns."""


@dataclass(frozen=True)
class DisplayOptions:
    """The spec's keys of the same names."""

    display_names: Mapping[str, str] = field(default_factory=dict)
    adverse: str = "higher"
    reasons: str = "both"
    max_reasons: int = 4


@dataclass(frozen=True)
class ResultSchema:
    """The properties that all batches of a result share. They are known before the first batch."""

    features: tuple[str, ...] | None
    """None if the features vary by row."""
    order: int
    key_columns: tuple[str, ...]
    """The KEY_COLUMNS that are written."""
    has_totals: bool
    categories: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The possible values of each string column of the metadata, if known."""
    unit: str = "model output"
    display: DisplayOptions = field(default_factory=DisplayOptions)


@dataclass(frozen=True)
class ExplanationGroup:
    """Explanations of one method by one engine. Failed explanations have order 0."""

    metadata: pl.DataFrame
    sort_keys: Ints
    """[explanation]: sorts the chunk's explanations by row, method and target."""
    order: int
    computed: SetValues
    """[explanation, slot]: all that the engine computed."""
    written: SetValues
    """[explanation, slot]: the selected sets, in set axis order."""
    totals: Floats | None
    """[explanation, slot of `written`]"""


@dataclass(frozen=True)
class ResultBatch:
    """Explanations in result order, with their selected sets in compressed sparse row layout."""

    features: tuple[str, ...]
    metadata: pl.DataFrame
    entry_counts: Ints
    """[explanation]. The first entry of each is the empty set, whose value is the baseline prediction."""
    entries: Mapping[str, Array]
    """[entry] arrays: `set` (an index into `get_members`), `value`, `error` and optionally `total`."""
    members: Ints | None = None
    """[set, width], the empty set first. None stands for that and the whole set axis, which batches then share."""
    inputs: InputRows | None = None
    """The values of tabular rows. The runner adds them after the journal."""

    def __len__(self) -> int:
        return len(self.entry_counts)

    @property
    def entry_offsets(self) -> Ints:
        offsets: Ints = np.cumsum(self.entry_counts) - self.entry_counts
        return offsets

    def get_members(self, order: int) -> Ints:
        """Return the table that the entries' `set` indexes. `order` is at least that of each explanation."""
        return _list_all_members(len(self.features), order) if self.members is None else self.members

    def get_set_names(self, order: int, set_indices: Ints) -> list[tuple[str, ...]]:
        return to_set_names(self.features, self.get_members(order)[set_indices])

    def take_explanations(self, indices: Ints) -> ResultBatch:
        counts = self.entry_counts[indices]
        shifts = self.entry_offsets[indices] - (np.cumsum(counts) - counts)
        entry_indices = np.arange(counts.sum()) + np.repeat(shifts, counts)
        entries = {name: column[entry_indices] for name, column in self.entries.items()}
        return replace(self, metadata=self.metadata[indices], entry_counts=counts, entries=entries)


@lru_cache(maxsize=8)
def _list_all_members(feature_count: int, order: int) -> Ints:
    return _prepend_empty_set([list_members(feature_count, order)])


def _prepend_empty_set(tables: Sequence[Ints]) -> Ints:
    return join_members([np.array([[PADDING]]), *tables])


def to_set_names(features: Sequence[str], members: Ints) -> list[tuple[str, ...]]:
    return [tuple(features[member] for member in row if member >= 0) for row in members.tolist()]


def assemble_batch(features: tuple[str, ...], groups: Sequence[ExplanationGroup]) -> ResultBatch:
    """Merge the written sets of `groups` in result order."""
    members, set_offsets = None, [0] * len(groups)
    if any(group.written.members is not None for group in groups):
        tables = [group.written.get_members(len(features), group.order) for group in groups]
        members, set_offsets = _prepend_empty_set(tables), np.cumsum([0, *map(len, tables[:-1])]).tolist()
    counts, parts = zip(*map(_build_entries, groups, set_offsets, strict=True), strict=True)
    entries = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]} if parts[1:] else parts[0]
    metadata = (
        pl.concat([group.metadata for group in groups], how="diagonal_relaxed") if groups[1:] else groups[0].metadata
    )
    batch = ResultBatch(features, metadata, np.concatenate(counts), entries, members)
    sort_keys = np.concatenate([group.sort_keys for group in groups])
    return batch if (np.diff(sort_keys) > 0).all() else batch.take_explanations(np.argsort(sort_keys))


def _build_entries(group: ExplanationGroup, set_offset: int) -> tuple[Ints, dict[str, Array]]:
    """Return the entry counts and the entries. `set_offset` is where the group's sets start in the batch's table."""
    written = group.written
    columns: dict[str, Array] = {"set": written.get_set_indices(), "value": written.values, "error": written.errors}
    if group.totals is not None:
        columns["total"] = group.totals
    baseline_predictions = group.metadata["baseline_prediction"].to_numpy()
    zero_or_nan = np.where(np.isnan(baseline_predictions), np.nan, 0.0)
    empty_set = {"set": 0, "value": baseline_predictions, "error": zero_or_nan, "total": zero_or_nan}
    entries, shape = {}, (len(written.values), written.values.shape[1] + 1)
    for name, column in columns.items():
        entries[name] = np.empty(shape, np.int32 if name == "set" else np.float64)
        entries[name][:, 0] = empty_set[name]
        offset, out = 1 + set_offset if name == "set" else 0, entries[name][:, 1:]
        np.add(column, offset, out=out)  # also turns −0 into 0
    if written.set_indices is None:
        return np.full(*shape), {name: column.ravel() for name, column in entries.items()}
    is_occupied = np.insert(written.set_indices != EMPTY_SLOT, 0, True, axis=1)
    return is_occupied.sum(axis=1), {name: column[is_occupied] for name, column in entries.items()}

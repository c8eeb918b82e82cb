"""The explained rows' own values, for tables, reason codes and plots. No result format stores them."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Array, Ints, Tensors, flatten_rows
from synergy_cli.core.inputs import FIXED

MAX_LISTED_COLUMNS = 3
"""A larger group that is not one-hot has no value."""
MISSING_VALUE = "missing"


class FeatureValue(NamedTuple):
    feature: str
    name: str
    """Its display name."""
    values: Mapping[str, Any]
    """`value`, and `baseline` unless that is a background. Empty if the feature has no value; None is a missing one."""

    def format_label(self, key: str = "value") -> str:
        return f"{self.name} = {format_input(self.values[key])}" if key in self.values else self.name


class FeatureDescriber(NamedTuple):
    columns: Mapping[str, Sequence[str]]
    """Each feature's input columns. Empty unless the inputs are tabular."""
    baseline: Mapping[str, Any]
    """Each column's value. Empty for a background."""
    display_names: Mapping[str, str]

    def describe_feature(self, feature: str, row: Mapping[str, Any]) -> FeatureValue:
        """`row` maps columns to values, and is empty if they are unknown."""
        columns, values = self.columns.get(feature, ()), {}
        for key, source in (("value", row), ("baseline", self.baseline)) if row and columns else ():
            if all(column in source for column in columns):
                values[key] = _merge_columns(columns, [_to_json(source[name]) for name in columns])
        known = {key: value for key, value in values.items() if value != []}
        return FeatureValue(feature, self.display_names.get(feature, feature), known if "value" in known else {})

    def format_baseline(self, features: Sequence[FeatureValue]) -> list[str]:
        """Return "name = baseline value" for each distinct one of `features` that has such a value."""
        return list(dict.fromkeys(item.format_label("baseline") for item in features if "baseline" in item.values))


@dataclass(frozen=True)
class InputRows:
    """The readable rows of one chunk."""

    describer: FeatureDescriber
    names: Sequence[str]
    tensors: Tensors
    positions: Ints
    sources: Array | None
    """[row], as in the result. None if there is only one source."""

    def get_row(self, metadata: Mapping[str, Any]) -> dict[str, Any]:
        """Return column → value for the row of an explanation."""
        index = self._indices[metadata["source"] if self.sources is not None else None, metadata["row"]]
        return dict(
            zip(self.names, (value for item in self.tensors.values() for value in item[index].flat), strict=True)
        )

    def to_frame(self, columns: Sequence[str]) -> pl.DataFrame:
        """Return `source`, `row` and one column for each of `columns`, named by its index there."""
        sources = pl.Series(None if self.sources is None else self.sources.tolist(), dtype=pl.String)
        frame = build_input_frame(self.names, self.tensors, self.positions, columns)
        return frame.with_columns(source=sources if len(sources) else pl.lit(None, pl.String))

    @cached_property
    def _indices(self) -> dict[tuple[str | None, int], int]:
        sources = [None] * len(self.positions) if self.sources is None else self.sources.tolist()
        return {key: index for index, key in enumerate(zip(sources, self.positions.tolist(), strict=True))}


def map_feature_columns(names: Sequence[str], features: Sequence[str], feature_index: Ints) -> dict[str, list[str]]:
    columns: dict[str, list[str]] = {feature: [] for feature in features}
    for name, index in zip(names, feature_index.tolist(), strict=True):
        if index != FIXED:
            columns[features[index]].append(name)
    return columns


def build_input_frame(names: Sequence[str], tensors: Tensors, positions: Ints, columns: Sequence[str]) -> pl.DataFrame:
    """Return `row` and each of `columns`, named by its index there. `names` are those of all elements."""
    arrays = dict(zip(names, (column for item in tensors.values() for column in flatten_rows(item).T), strict=True))
    series = [
        pl.Series(str(index), array.tolist(), pl.String)
        if array.dtype.hasobject
        else pl.Series(str(index), _to_float64(array))
        for index, array in enumerate(map(arrays.__getitem__, columns))
    ]
    return pl.DataFrame([pl.Series("row", positions), *series])


def format_input(value: Any) -> str:
    if isinstance(value, list):
        return f"({', '.join(map(format_input, value))})"
    if isinstance(value, float):
        return f"{value:,.0f}" if 1e5 <= abs(value) < 1e15 else f"{value:z.6g}"
    return MISSING_VALUE if value is None else str(value)


def _to_float64(numbers: Array) -> Array:
    """Return float64. A float32 0.1 becomes 0.1, as in its file."""
    is_narrow = numbers.dtype.kind == "f" and numbers.dtype.itemsize < 8
    return pl.Series(numbers).cast(pl.String).cast(pl.Float64).to_numpy() if is_narrow else numbers.astype(float)


def _to_json(value: Any) -> Any:
    if isinstance(value, np.generic):
        value = float(str(value)) if isinstance(value, np.floating) else value.item()
    if isinstance(value, float) and np.isinf(value):
        return str(value)
    return None if value == "" or value != value else value


def _merge_columns(columns: Sequence[str], values: list[Any]) -> Any:
    """Return a group's value: the level of one-hot columns, a short list, or an empty one."""
    if len(values) == 1:
        return values[0]
    if all(value in (0, 1) for value in values) and sum(values) <= 1 and not columns[0].endswith("]"):
        prefixes = (match.end() for match in re.finditer(r"[_=:. ]", columns[0]))
        prefix_length = max(
            (end for end in prefixes if all(name[:end] == columns[0][:end] for name in columns)), default=0
        )
        return columns[values.index(1)][prefix_length:] if sum(values) else "other"
    return values if len(values) <= MAX_LISTED_COLUMNS else []

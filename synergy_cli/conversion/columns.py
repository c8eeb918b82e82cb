"""The columns that a Python model takes, and the conversion of model inputs back to its data frames."""

from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from numbers import Real
from typing import Any, Literal

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Array, Tensors
from synergy_cli.core.errors import import_optional
from synergy_cli.data.formats.raw_table import ParseHints
from synergy_cli.data.formats.sources import DataSource
from synergy_cli.data.tabular.baseline_export import infer_dtype
from synergy_cli.data.tabular.conversion import to_matrix
from synergy_cli.data.tabular.rows import list_columns
from synergy_cli.model.signature import InputSpec, Signature

MISSING_TEXT = ""
MAX_EXACT_INTEGER = 2**53
"""A larger integer doesn't fit a float64, so it is passed as text."""
SAMPLE_ROW_COUNT = 1000

FrameLibrary = Literal["pandas", "polars"]


@dataclass(frozen=True)
class Column:
    name: str
    is_text: bool = False
    dtype: Any = None
    """Its pandas or polars dtype, if the inputs are a data frame."""
    values: tuple[Any, ...] = ()
    """The distinct values of the inputs, or of their first rows."""
    missing_value: Any = np.nan
    """Of an object column. scikit-learn treats None and NaN as different values."""
    categories: tuple[Any, ...] | None = None
    """None unless it is categorical. Empty if the model doesn't store its categories."""
    is_encoded: bool = False
    """Whether the model takes each value's index in `categories`, and NaN for any other value."""

    @property
    def has_category_dtype(self) -> bool:
        return hasattr(self.dtype, "ordered") or self.dtype in (pl.Categorical, pl.Enum)

    @property
    def is_discrete(self) -> bool:
        is_integer = (
            self.dtype.is_integer() if isinstance(self.dtype, pl.DataType) else getattr(self.dtype, "kind", "f") in "iu"
        )
        return is_integer or self.categories is not None

    def with_encoding(self, categories: Iterable[Any]) -> Column:
        categories = tuple(categories)
        return replace(self, is_text=not _are_numbers(categories), categories=categories, is_encoded=True)

    @cached_property
    def _values_by_text(self) -> dict[str, Any]:
        known = {str(value): value for value in (*self.values, *(self.categories or ()))}
        return {MISSING_TEXT: self.missing_value} | known

    def to_pandas(self, values: Array) -> Any:
        pd = import_optional("pandas", "convert")
        is_category = self.is_encoded or hasattr(self.dtype, "ordered")
        if not (self.is_text or is_category):
            return _cast_losslessly(pd.Series(values, copy=True), self.dtype)
        codes, distinct = pd.factorize(values, use_na_sentinel=False)
        distinct = pd.Index(
            [self._values_by_text.get(text, text) for text in distinct] if self.is_text else distinct, object
        )
        if not is_category:
            return pd.Series(distinct, dtype=self.dtype if _is_pandas_dtype(self.dtype) else None).array.take(codes)
        categories = pd.Index(self.categories) if self.is_encoded else self.dtype.categories
        if not self.is_encoded and len(new_values := distinct.dropna().difference(categories, sort=False)):
            categories = categories.append(new_values.infer_objects())
        indices = categories.astype(object).get_indexer(distinct)[codes]
        return pd.Categorical.from_codes(indices, categories, getattr(self.dtype, "ordered", False))

    def to_polars(self, values: Array) -> pl.Series:
        if self.is_text:
            texts = pl.Series(values.tolist(), dtype=pl.String).replace(MISSING_TEXT, None)
            dtype: Any = self.dtype or pl.String()
            return texts.str.strptime(dtype) if dtype in (pl.Date, pl.Datetime, pl.Time) else texts.cast(dtype)
        numbers = pl.Series(values, nan_to_null=True)
        cast = numbers.cast(self.dtype or pl.Float64, strict=False)
        return cast if cast.dtype.is_float() or cast.cast(pl.Float64).equals(numbers) else numbers


@dataclass(frozen=True)
class TableSchema:
    columns: tuple[Column, ...]
    """Empty if the model doesn't store its column count."""
    has_names: bool
    library: FrameLibrary | None
    """That of the data frames that the model takes. None if it takes arrays."""
    is_columnar: bool
    """Whether each column is a model input. Otherwise the only input is a float64 matrix."""
    is_verbatim: bool = False
    """See `Signature.is_verbatim`."""

    @cached_property
    def signature(self) -> Signature:
        inputs: Sequence[InputSpec] = [InputSpec("input", np.dtype(np.float64), (len(self.columns) or None,))]
        if self.is_columnar:
            inputs = [InputSpec(item.name, np.dtype(object if item.is_text else float), (1,)) for item in self.columns]
        categories = {
            index: frozenset((MISSING_TEXT, *map(str, item.categories)) if item.is_text else item.categories)
            for index, item in enumerate(self.columns)
            if item.categories is not None
        }
        return Signature(
            tuple(inputs),
            [column.name for column in self.columns] if self.has_names else None,
            frozenset(value for values in categories.values() for value in values if value and isinstance(value, str)),
            categories=categories,
            discrete_elements=frozenset(index for index, item in enumerate(self.columns) if item.is_discrete),
            is_verbatim=self.is_verbatim,
        )

    def build_table(self, tensors: Tensors, names: Sequence[str] | None = None) -> Any:
        """Return the data frame or array [row, column] of `tensors`. `names` replace the columns' own."""
        if self.library is None:
            return np.hstack(list(tensors.values()))
        names = names or [column.name for column in self.columns]
        items = zip(names, self.columns, list_columns(tensors), strict=True)
        if self.library == "polars":
            return pl.DataFrame({name: column.to_polars(values) for name, column, values in items})
        pd = import_optional("pandas", "convert")
        series = {name: column.to_pandas(values) for name, column, values in items}
        # The constructor would infer the string dtype for an object column, and so replace None by NaN.
        return pd.DataFrame({name: pd.Series(item, dtype=item.dtype) for name, item in series.items()}, copy=False)


def get_frame_library(value: Any) -> FrameLibrary | None:
    if isinstance(value, pl.DataFrame | pl.LazyFrame):
        return "polars"
    return "pandas" if hasattr(value, "iloc") and value.ndim == 2 else None


def describe_frame(frame: Any) -> list[Column]:
    if get_frame_library(frame) == "polars":
        return list(map(_describe_polars_series, frame.lazy().head(SAMPLE_ROW_COUNT).collect()))
    return [_describe_series(str(name), series) for name, series in frame.items()]


def describe_source(source: DataSource, names: Collection[str]) -> list[Column]:
    """Return the named columns of a file or an inline value. `names` are the expected ones, normalized."""
    with source.open(ParseHints(names=frozenset(names))) as table:
        indices = [index for index in table.data_columns if index not in table.shapes and table.header[index]]
        batch = next(iter(table.read_batches(dict.fromkeys(indices, False))), None) if indices else None
        return [
            Column(table.header[index], infer_dtype(values).hasobject, values=_list_texts(values))
            for index, values in (batch.columns.items() if batch else ())
        ]


def _list_texts(values: Any) -> tuple[str, ...]:
    return tuple(pl.Series(to_matrix(values, 1, numeric=False)[0]).drop_nulls().unique(maintain_order=True))


def _describe_polars_series(series: pl.Series) -> Column:
    dtype, is_boolean = series.dtype, series.dtype == pl.Boolean
    values = () if dtype.is_nested() else tuple(series.drop_nulls().unique(maintain_order=True))
    return Column(
        series.name, not (dtype.is_numeric() or is_boolean), dtype, values, categories=() if is_boolean else None
    )


def _describe_series(name: str, series: Any) -> Column:
    dtype = series.dtype
    if hasattr(dtype, "ordered"):
        values = tuple(dtype.categories)
        return Column(name, not _are_numbers(values), dtype, values, categories=())
    if dtype.kind in "fb" or (dtype.kind in "iu" and not (series.abs() > MAX_EXACT_INTEGER).any()):
        values = tuple(series.head(SAMPLE_ROW_COUNT).dropna().unique())
        return Column(name, False, dtype, values, categories=() if dtype.kind == "b" else None)
    values, missing = tuple(series.dropna().unique()), series[series.isna()]
    is_text = dtype.name != "object" or not values or not _are_numbers(values)
    return Column(name, is_text, dtype, values, missing.iloc[0] if len(missing) else np.nan)


def _are_numbers(values: Iterable[Any]) -> bool:
    return all(
        isinstance(value, float | np.bool_) or (isinstance(value, Real) and abs(float(value)) <= MAX_EXACT_INTEGER)
        for value in values
    )


def _is_pandas_dtype(dtype: Any) -> bool:
    return hasattr(dtype, "kind")


def _cast_losslessly(numbers: Any, dtype: Any) -> Any:
    """Cast to `dtype`, unless that changes a value by more than float rounding, as for the mean of integers."""
    if _is_pandas_dtype(dtype) and dtype != numbers.dtype:
        with suppress(TypeError, ValueError), np.errstate(invalid="ignore"):
            cast = numbers.astype(dtype)
            if dtype.kind == "f" or np.array_equal(cast.to_numpy(float, na_value=np.nan), numbers, equal_nan=True):
                return cast
    return numbers

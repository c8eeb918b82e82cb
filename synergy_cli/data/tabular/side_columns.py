"""Columns beside the model's, such as labels and segments."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Array
from synergy_cli.core.errors import SynergyError
from synergy_cli.data.formats.raw_table import ParseHints
from synergy_cli.data.formats.sources import DataSource
from synergy_cli.data.tabular.column_mapping import ColumnBinding, InputLayout, find_key_column
from synergy_cli.data.tabular.encoders import CategoryEncoders
from synergy_cli.data.tabular.rows import read_rows
from synergy_cli.model.signature import InputSpec, Signature
from synergy_cli.spec.schema import Spec

COLUMN_KEYS = ("label", "weight", "exposure", "by")
MAX_SEGMENTS = 50
MISSING_SEGMENT = "(missing)"


def get_side_columns(spec: Spec) -> dict[str, str]:
    """Map those keys of a decomposition's spec that name a column to its name."""
    return {key: name for key in COLUMN_KEYS if isinstance(name := getattr(spec, key, None), str)}


def read_column(source: DataSource, hints: ParseHints, key: str, name: str, is_numeric: bool) -> Array:
    """Return [position]: the column `name` of the spec key `key`. A missing or unreadable value is NaN or ""."""
    signature = Signature((InputSpec(key, np.dtype(np.float64 if is_numeric else object), (1,)),))
    layout = InputLayout(signature.inputs, (name,))
    with source.open(hints) as table:
        column = find_key_column(table, key, name)
        assert column is not None
        batches = read_rows(table, layout, [ColumnBinding(column, 0)], CategoryEncoders(signature, layout).normalizers)
        missing = np.nan if is_numeric else ""
        return np.concatenate([np.where(batch.keys.is_valid, batch.tensors[key][:, 0], missing) for batch in batches])


def convert_values(key: str, values: Any, is_numeric: bool) -> Array:
    """Return the array, list or series `values` as `read_column` would."""
    array = np.asarray(values)
    if array.ndim == 0 or array.size != len(array):
        raise SynergyError(f"`{key}` has the shape {array.shape}. Give a column's name, or one value for each row.")
    if is_numeric and array.dtype.kind in "fiub":
        return array.ravel().astype(np.float64)
    texts = ["" if str(value) in ("None", "nan", "<NA>", "NaT") else str(value) for value in array.ravel().tolist()]
    return pl.Series(texts).cast(pl.Float64, strict=False).to_numpy() if is_numeric else np.array(texts, object)


def encode_segments(name: str, texts: Sequence[str] | Array) -> tuple[list[str], Array]:
    """Return the distinct values of the column `name`, numbers in numeric order, and [row]: the index of each."""
    series = pl.Series("text", list(texts), pl.String).str.strip_chars().str.replace(r"^(-?\d+)\.0$", "$1")
    series = series.replace("", MISSING_SEGMENT)
    distinct = series.unique().to_frame().sort(pl.col("text").cast(pl.Float64, strict=False), "text", nulls_last=True)
    if len(distinct) > MAX_SEGMENTS:
        raise SynergyError(
            f"`by`: {name} has {len(distinct):,} distinct values, past the limit of {MAX_SEGMENTS}. "
            "Add a column that bins them, and name that."
        )
    segments = distinct["text"].to_list()
    return segments, series.cast(pl.Enum(segments)).to_physical().to_numpy()

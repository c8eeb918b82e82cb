"""Serializes a baseline to a file, for reuse across runs."""

import io
import json
from pathlib import Path

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Tensors, flatten_rows
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.data.formats.number_parsing import parse_number
from synergy_cli.data.formats.raw_table import Column, ParseHints, normalize_name
from synergy_cli.data.formats.sources import DataSource
from synergy_cli.data.tabular.column_mapping import InputLayout
from synergy_cli.data.tabular.conversion import to_matrix
from synergy_cli.data.tabular.dataset import to_json_rows
from synergy_cli.data.tabular.rows import list_columns
from synergy_cli.model.signature import InputSpec, Signature
from synergy_cli.results.formats.csv import escape_formulas

SUFFIXES = (".csv", ".tsv", ".parquet", ".json", ".npy", ".npz")
DTYPE_SAMPLE_SIZE = 200


def infer_signature(source: DataSource, features: list[str] | None, id_name: str | None) -> Signature:
    """Without a model, assume one input per column, of text type if most of its values are not numbers."""
    with source.open(ParseHints()) as table:
        if not table.has_names and not table.shapes:
            return Signature((InputSpec("input", np.dtype(np.float64), (None,)),))
        names = {normalize_name(name): name for name in features or ()}
        columns = [
            column
            for column in table.data_columns
            if table.header[column] != id_name and (not features or normalize_name(table.header[column]) in names)
        ]
        batch = next(iter(table.read_batches(dict.fromkeys(columns, False))), None)
        inputs = [
            InputSpec(
                names.get(normalize_name(table.header[column]), table.header[column] or "input"),
                infer_dtype(batch.columns[column]) if batch else np.dtype(np.float64),
                table.shapes.get(column, ()),
            )
            for column in columns
        ]
    return Signature(tuple(inputs))


def infer_dtype(column: Column) -> np.dtype[np.generic]:
    if isinstance(column, np.ndarray) and column.dtype.kind in "fiub":
        return column.dtype
    texts = to_matrix(column[:DTYPE_SAMPLE_SIZE], 1, numeric=False)[0]
    values = [parse_number(text) for text in texts if text is not None]
    number_count = sum(value == value for value in values if value is not None)
    return np.dtype(object if values.count(None) > number_count else np.float64)


def validate_suffix(path: Path) -> None:
    if path.suffix.lower() not in SUFFIXES:
        raise SynergyError(f"`out`: the extension of {path} matches no format. Use one of {format_names(SUFFIXES)}.")


def serialize_baseline(tensors: Tensors, layout: InputLayout, suffix: str) -> bytes:
    buffer = io.BytesIO()
    arrays = {name: tensor.astype(str) if tensor.dtype.hasobject else tensor for name, tensor in tensors.items()}
    has_names = layout.has_names or len(tensors) > 1 or bool(layout.column_indices)
    names = layout.names if has_names else [str(index) for index in range(len(layout.names))]
    if suffix == ".json":
        return json.dumps([dict(zip(names, row, strict=True)) for row in to_json_rows(tensors)]).encode() + b"\n"
    if suffix == ".npz":
        np.savez(buffer, allow_pickle=False, **arrays)
    elif suffix == ".npy":
        if any(tensor.dtype.hasobject for tensor in tensors.values()):
            raise SynergyError("A .npy file can't store both text and numbers. Use .csv, .parquet or .npz.")
        matrices = [*arrays.values()] if len(arrays) == 1 else [flatten_rows(array) for array in arrays.values()]
        np.save(buffer, np.concatenate(matrices, axis=1), allow_pickle=False)
    else:
        frame = pl.DataFrame(list(map(pl.Series, names, list_columns(arrays), strict=True)))
        if suffix == ".parquet":
            frame.write_parquet(buffer)
        else:
            escape_formulas(frame).write_csv(
                buffer, separator="\t" if suffix == ".tsv" else ",", include_header=has_names
            )
    return buffer.getvalue()

"""Writers of a surface: a long table with a column for each feature, or JSON with its axes and arrays."""

from typing import IO, Any

import numpy as np
import polars as pl

from synergy_cli.results.formats.base import dump_json
from synergy_cli.results.formats.csv import escape_formulas
from synergy_cli.surface.axes import Axis
from synergy_cli.surface.surface import Surface

FORMAT_HEADER = {"format": "synergy-surface", "version": 1}
RESERVED_COLUMNS = ("target", "scale", "value", "error")


def to_frame(surface: Surface) -> pl.DataFrame:
    target_indices, *level_indices = np.indices(surface.values.shape).reshape(surface.values.ndim, -1)
    names = [axis.name for axis in surface.axes]
    if set(names) & set(RESERVED_COLUMNS):
        names = [f"{name} (feature)" for name in names]
    columns = [
        *(
            _get_levels(axis).gather(indices).alias(name)
            for axis, indices, name in zip(surface.axes, level_indices, names, strict=True)
        ),
        pl.Series("target", surface.targets).gather(target_indices),
        pl.repeat(surface.scale, len(target_indices), eager=True).alias("scale"),
        pl.Series("value", surface.values.ravel(), nan_to_null=True),
        pl.Series("error", surface.errors.ravel(), nan_to_null=True),
    ]
    return pl.DataFrame(columns)


def _get_levels(axis: Axis) -> pl.Series:
    return pl.Series(axis.labels) if axis.numbers is None else pl.Series(axis.numbers, nan_to_null=True)


def write_csv(surface: Surface, stream: IO[bytes]) -> None:
    stream.write(escape_formulas(to_frame(surface)).write_csv().encode())


def write_parquet(surface: Surface, stream: IO[bytes]) -> None:
    to_frame(surface).write_parquet(stream)


def write_json(surface: Surface, stream: IO[bytes]) -> None:
    values, errors = (np.where(np.isnan(array), np.array(None), array) for array in (surface.values, surface.errors))
    document: dict[str, Any] = {
        **FORMAT_HEADER,
        "features": [axis.name for axis in surface.axes],
        "levels": [_get_levels(axis).to_list() for axis in surface.axes],
        "targets": surface.targets,
        "scale": surface.scale,
        "values": values.tolist(),
        "errors": errors.tolist(),
        "model_calls": surface.model_calls,
        "notes": surface.notes,
    }
    stream.write(f"{dump_json(document)}\n".encode())


WRITERS = {"csv": write_csv, "json": write_json, "parquet": write_parquet}

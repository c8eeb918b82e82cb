"""Splitting a result's rows by a column of its inputs."""

from collections.abc import Callable, Sequence

import numpy as np
import polars as pl

from synergy_cli.comparison.result_set import ResultSet
from synergy_cli.comparison.source_rows import locate_inputs
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.data.formats.raw_table import ParseHints, normalize_name
from synergy_cli.data.tabular.side_columns import encode_segments, read_column
from synergy_cli.results.baseline_record import get_column_names


def read_segments(
    result_set: ResultSet, column: str, patterns: Sequence[str]
) -> tuple[list[str], Callable[[pl.DataFrame], pl.Series]]:
    """Return the segments' names, and the function from explanations' metadata to their segments' indices."""
    if not result_set.run:
        raise SynergyError("--by reads the inputs that the run record names, and there is none. Run again with --out.")
    sources = locate_inputs(result_set, patterns)
    missing = [source.name for index, source in enumerate(result_set.sources) if source.sha256 and index not in sources]
    if missing or not sources:
        raise SynergyError(
            f"--by reads the inputs, but {format_names(missing or ['the input'], 3)} can't be found, or has changed "
            "since the run. Give the explained files with --inputs."
        )
    hints = ParseHints(names=frozenset(map(normalize_name, [column, *get_column_names(result_set.run["baseline"])])))
    texts = {index: read_column(source, hints, "by", column, False) for index, source in sources.items()}
    names, codes = encode_segments(column, np.concatenate(list(texts.values())))
    starts = dict(zip(texts, np.cumsum([0, *map(len, texts.values())]).tolist(), strict=False))

    def get_segments(metadata: pl.DataFrame) -> pl.Series:
        # An unreadable file has no row. It counts as failed in the first segment.
        indices = metadata["source"].replace_strict(starts, default=None, return_dtype=pl.Int64) + metadata["row"]
        return pl.Series(codes).gather(indices).fill_null(0)

    return names, get_segments

"""Re-reading the explained rows from the input files that a run record names."""

import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from synergy_cli.comparison.result_set import ResultSet
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.core.files import expand_pattern
from synergy_cli.data.formats.raw_table import Dialect
from synergy_cli.data.formats.sources import INLINE_SOURCE_NAME, DataSource, FileSource, expand_paths, resolve_sources
from synergy_cli.data.tabular.column_mapping import InputLayout
from synergy_cli.data.tabular.grouping import build_features
from synergy_cli.data.tabular.reader import TableReader
from synergy_cli.model.signature import InputSpec, Signature
from synergy_cli.results.background import hash_columns
from synergy_cli.results.baseline_record import get_background_hashes, get_column_names, get_columns, is_background
from synergy_cli.results.input_values import FeatureDescriber, InputRows, build_input_frame, map_feature_columns


def locate_inputs(result_set: ResultSet, inputs: Any = None) -> dict[int, DataSource]:
    """Map each source index to a file with the recorded hash, omitting those that aren't found.

    `inputs` is file patterns or rows in memory, matched by hash. Without it, each recorded path is searched for.
    """
    patterns = [] if inputs is None else inputs if isinstance(inputs, list | tuple) else [inputs]
    if not all(isinstance(pattern, str | Path) for pattern in patterns):
        [memory_source] = resolve_sources("inputs", inputs, result_set.spec.get("id"))
        return {
            index: memory_source for index, item in enumerate(result_set.sources) if item.sha256 == memory_source.sha256
        }
    dialect, inline = Dialect.from_keys(result_set.spec), result_set.spec.get("inputs")
    names = [name for pattern in patterns for name in expand_paths("--inputs", str(pattern)) if Path(name).is_file()]
    has_inline_source = [source.name for source in result_set.sources] == [INLINE_SOURCE_NAME.format("inputs")]
    # For an array or a frame, the record has only the type name, in angle brackets.
    is_inline = has_inline_source and inline is not None and not str(inline).startswith("<")
    candidates = resolve_sources("inputs", inline) if is_inline else [FileSource(name, dialect) for name in names]
    by_hash: dict[str | None, DataSource] = {candidate.sha256: candidate for candidate in candidates}
    data_sources = {}
    for index, source in enumerate(result_set.sources):
        paths = list_candidate_paths(result_set, source.name)
        files = (FileSource(str(path), dialect) for path in dict.fromkeys(paths) if not patterns and path.is_file())
        data_source = by_hash.get(source.sha256) or next((file for file in files if file.sha256 == source.sha256), None)
        if source.sha256 and data_source:
            data_sources[index] = data_source
    return data_sources


def list_candidate_paths(result_set: ResultSet, name: str) -> list[Path]:
    """Resolve a recorded path against the working directory, the result's directory and its parent."""
    result_path = result_set.results[0].path or Path()
    directory, path = result_path.parent, Path(os.path.expanduser(name))  # noqa: PTH111
    return [path, directory / path, directory / ".." / path, directory / path.name]


def hash_background(result_set: ResultSet, columns: Sequence[str]) -> str:
    """Hash `columns` of the background, from the record's embedded rows or else from the files that it names."""
    assert result_set.run
    if embedded := get_columns(result_set.run["baseline"]):
        return hash_columns(columns, [embedded[name] for name in columns])
    baseline = result_set.spec["baseline"]
    patterns = [str(name) for name in (baseline if isinstance(baseline, list) else [baseline])]
    paths = (str(path) for pattern in patterns for path in list_candidate_paths(result_set, pattern))
    names = (name for path in paths for name in expand_pattern(path))
    dialect = replace(Dialect.from_keys(result_set.spec), is_binding=False)
    files = (FileSource(name, dialect) for name in dict.fromkeys(names) if Path(name).is_file())
    by_hash = {file.sha256: file for file in files}
    file_hashes = get_background_hashes(result_set.run)
    if not file_hashes or not all(file_hash in by_hash for file_hash in file_hashes):
        raise SynergyError(f"{format_names(patterns, 3)} can't be found, or has changed since the run")
    layout = _build_layout(result_set)
    table = pl.concat(frame for key in file_hashes for frame in _read_columns(layout, by_hash[key], columns, {}))
    return hash_columns(columns, [column.to_numpy() for column in table.drop("row")])


def get_feature_columns(result_set: ResultSet) -> dict[str, list[str]]:
    """Map each feature to its input columns."""
    layout, spec = _build_layout(result_set), result_set.spec
    return map_feature_columns(layout.names, *build_features(layout, spec["groups"], spec["fixed"]))


class InputReader:
    """Reads the values of explained rows: from a computed result's own memory, or else from its inputs."""

    def __init__(self, result_set: ResultSet, inputs: Any = None, input_rows: Sequence[InputRows] = ()) -> None:
        self._result_set, self._input_rows = result_set, input_rows
        self.data_sources = locate_inputs(result_set, inputs)
        if inputs is not None and not self.data_sources:
            raise SynergyError(
                "Nothing in --inputs matches an input hash in the run record. Pass the unmodified inputs and "
                "a result from `synergy run --out`, or remove --inputs."
            )

    @cached_property
    def describer(self) -> FeatureDescriber:
        """Raise SynergyError unless the inputs are tabular."""
        columns, baseline = get_feature_columns(self._result_set), (self._result_set.run or {})["baseline"]
        values = {} if is_background(baseline) else {name: item for name, (item,) in get_columns(baseline).items()}
        return FeatureDescriber(columns, values, self._result_set.spec.get("display_names", {}))

    def read_rows(self, keys: pl.DataFrame, features: Iterable[str]) -> pl.DataFrame:
        """Return `source` and `row` of `keys`, with a struct `inputs` of the columns of `features`."""
        columns = [column for feature in dict.fromkeys(features) for column in self.describer.columns[feature]]
        frames: Iterable[pl.DataFrame] = (self._index_sources(rows.to_frame(columns)) for rows in self._input_rows)
        if not self._input_rows:
            frames = read_inputs(self._result_set, self.data_sources, columns)
        selected = pl.concat(frame.join(keys, on=["source", "row"], how="semi") for frame in frames)
        inputs = pl.struct(pl.col(str(index)).alias(name) for index, name in enumerate(columns))
        return selected.select("source", "row", inputs=inputs)

    def _index_sources(self, frame: pl.DataFrame) -> pl.DataFrame:
        indices = {name: self._result_set.get_source_index(0, name) for name in frame["source"].unique()}
        return frame.with_columns(pl.col("source").replace_strict(indices, return_dtype=pl.UInt32))


def read_inputs(
    result_set: ResultSet, data_sources: dict[int, DataSource], columns: Sequence[str]
) -> Iterator[pl.DataFrame]:
    """Yield frames of `source`, `row` and one column for each of `columns`, named by its index there."""
    layout, sources = _build_layout(result_set), result_set.sources
    missing = [source.name for index, source in enumerate(sources) if source.sha256 and index not in data_sources]
    if missing or not data_sources:
        raise SynergyError(f"{format_names(missing or ['the input'], 3)} can't be found, or has changed since the run")
    for index, data_source in data_sources.items():
        for frame in _read_columns(layout, data_source, columns, result_set.spec):
            yield frame.with_columns(source=pl.lit(index, pl.UInt32))


def _read_columns(
    layout: InputLayout, data_source: DataSource, columns: Sequence[str], spec: Mapping[str, Any]
) -> Iterator[pl.DataFrame]:
    features = spec.get("features")
    if not (features and all(map(str.isdecimal, features))):  # indices are kept as they are
        features = list(layout.names)
    reader = TableReader([data_source], Signature(layout.inputs), features, spec.get("id"), spec.get("expected_output"))
    for batch in reader.iter_batches():
        yield build_input_frame(layout.names, batch.tensors, batch.keys.positions, columns)


def _build_layout(result_set: ResultSet) -> InputLayout:
    """Build the layout from the record's column names and types, so that the model isn't needed."""
    if not result_set.run or not (names := get_column_names(result_set.run["baseline"])):
        raise SynergyError("the inputs aren't tabular" if result_set.run else "no run record names the inputs")
    text_columns = set(result_set.run.get("text_columns", ()))
    embedded = get_columns(result_set.run["baseline"])
    text_columns |= {name for name, values in embedded.items() if any(isinstance(value, str) for value in values)}
    runs = groupby(name in text_columns for name in names)
    inputs = tuple(
        InputSpec(f"run {index}", np.dtype(object if is_text else np.float64), (len(list(run)),))
        for index, (is_text, run) in enumerate(runs)
    )
    return InputLayout(inputs, tuple(names))

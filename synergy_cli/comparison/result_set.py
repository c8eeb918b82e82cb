"""A set of stored results that are read together: shards, per-file outputs and runs of other methods."""

import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.core.files import expand_pattern, spool_stream
from synergy_cli.core.formatting import format_row_label
from synergy_cli.results.baseline_record import compare_baselines
from synergy_cli.results.formats.registry import read_result
from synergy_cli.results.result import Result, translate_read_errors

MIN_CACHED_BYTES = 2**24

RunRecord = dict[str, Any]


@dataclass(frozen=True)
class InputFile:
    """An entry of a run record's `inputs`."""

    name: str
    sha256: str | None = None


class ResultSet:
    """Results that share a model, baseline and scale. A source index is a position in `sources`."""

    def __init__(self, results: Sequence[Result], names: Sequence[str]) -> None:
        self.results, self.names = results, names
        recorded = [(result, name) for result, name in zip(results, names, strict=True) if result.run]
        self.run: RunRecord | None = recorded[0][0].run if recorded else None
        self.spec: dict[str, Any] = self.run.get("spec", {}) if self.run else {}
        self.features = recorded[0][0].features if recorded else None
        self.unrecorded_names = [name for result, name in zip(results, names, strict=True) if not result.run]
        self.sources: list[InputFile] = []
        self._source_indices: dict[tuple[str | None, str], int] = {}
        self._indices_by_name: list[dict[str | None, int]] = []
        for result, name in zip(results, names, strict=True):
            with translate_read_errors(name):
                self._indices_by_name.append(self._index_sources(result.run) if result.run else {})
                if result.run and (mismatch := _find_mismatch(recorded[0][0], result)):
                    raise SynergyError(
                        f"{recorded[0][1]} and {name} differ in {mismatch}, so their values can't be aggregated. "
                        + MISMATCH_HINTS.get(mismatch, "Pass them separately.")
                    )

    @property
    def has_per_row_features(self) -> bool:
        """Whether the run record shows that features vary by row, as for texts."""
        return self.run is not None and self.features is None

    def _index_sources(self, run: RunRecord) -> dict[str | None, int]:
        """Map source names to indices. A file is identified by its hash and base name, not its directory."""
        indices: dict[str | None, int] = {}
        keys = set()
        for source in (InputFile(item["source"], item["sha256"]) for item in run["inputs"]):
            key = (source.sha256, Path(source.name).name)
            key = (source.sha256, source.name) if key in keys or not source.sha256 else key
            keys.add(key)
            indices[source.name] = self._register_source(key, source)
        return indices | ({None: next(iter(indices.values()))} if len(indices) == 1 else {})

    def _register_source(self, key: tuple[str | None, str], source: InputFile) -> int:
        if key not in self._source_indices:
            self._source_indices[key] = len(self.sources)
            self.sources.append(source)
        return self._source_indices[key]

    def get_source_index(self, result_index: int, name: str | None) -> int:
        """Return the index of a value of a result's `source` column. `name` is None if it has no such column."""
        indices = self._indices_by_name[result_index]
        if name not in indices:
            matches = (i for i, source in enumerate(self.sources) if source.name == name)
            index = 0 if name is None and len(self.sources) == 1 else next(matches, None)
            if index is None:
                index = self._register_source((None, name or ""), InputFile(name or ""))
            indices[name] = index
        return indices[name]

    def get_source_indices(self, result_index: int) -> dict[str, int]:
        """Map the possible values of a result's `source` column to indices. Complete only after a scan."""
        return {name: index for name, index in self._indices_by_name[result_index].items() if name is not None}

    def describe_row(self, metadata: dict[str, Any]) -> str:
        source = self.sources[metadata["source"]].name if len(self.sources) > 1 else ""
        return "r" + format_row_label(metadata["row"], metadata["id"], source).removeprefix("R")

    def list_missing_shards(self) -> list[str]:
        shards = {result.run["spec"].get("shard") for result in self.results if result.run} - {None}
        counts = {int(shard.split("/")[1]) for shard in shards}
        all_shards = (f"{index}/{count}" for count in counts for index in range(1, min(count, 10**6) + 1))
        return [shard for shard in all_shards if shard not in shards] if len(counts) == 1 else []


MISMATCH_HINTS = {
    "the model": "Pass them separately, or compare them with `synergy diff`.",
    "the baseline": "Use one baseline in all runs, such as a file from `synergy baseline`.",
}


def _find_mismatch(first: Result, second: Result) -> str | None:
    assert first.run and second.run
    if first.run["model_sha256"] != second.run["model_sha256"]:
        return "the model"
    if first.features != second.features:
        return "the features"
    if _get_preparation(first.run) != _get_preparation(second.run):
        return "the preprocessing or the tokenizer"
    for key in ("model_output", "smooth", "groups"):
        if first.run["spec"].get(key) != second.run["spec"].get(key):
            return f"`{key}`"
    is_same_baseline = compare_baselines(first.run["baseline"], second.run["baseline"])
    return find_config_mismatch(first.run, second.run) or (None if is_same_baseline else "the baseline")


def _get_preparation(run: RunRecord) -> tuple[Any, ...]:
    preparation = run.get("preparation", {})
    return preparation.get("image"), [file["sha256"] for file in preparation.get("tokenizer", ())]


def find_config_mismatch(first: RunRecord, second: RunRecord) -> str | None:
    """Name the first setting, other than model, rows and baseline, that makes two runs incomparable."""
    if (first["spec"]["scale"], first["unit"]) != (second["spec"]["scale"], second["unit"]):
        return f"the scale ({first['unit']} and {second['unit']})"
    for key in ("fixed", "involving"):
        if sorted(first["spec"].get(key) or ()) != sorted(second["spec"].get(key) or ()):
            return f"`{key}`"
    if first["spec"].get("across", False) != second["spec"].get("across", False):
        return "`across`"
    if first["spec"].get("min_size", 1) != second["spec"].get("min_size", 1):
        return "`min_size`"
    if set(map(frozenset, first["spec"].get("sets", ()))) != set(map(frozenset, second["spec"].get("sets", ()))):
        return "`sets`"
    for key in ("regions", "split", "text_column", "template", "answer", "answer_column"):
        if first["spec"].get(key) != second["spec"].get(key):
            return f"`{key}`"
    return None


@contextmanager
def open_result_set(patterns: Sequence[str], is_rescanned: bool = False) -> Iterator[ResultSet]:
    """Open the results in files, globs or pipes. The pattern "-" is standard input.

    Pass `is_rescanned` if the tables will be read several times.
    """
    names = [name for pattern in patterns for name in _expand_results(pattern)]
    result_names = [name for name in names if not name.endswith(".run.json")]
    if not result_names:
        raise SynergyError(f"{format_names(names, 3)} is a run record. Pass the result file that it describes.")
    with tempfile.TemporaryDirectory(prefix="synergy-") as directory:
        paths = [_get_seekable_path(name, Path(directory, str(index))) for index, name in enumerate(result_names)]
        display_names = ["standard input" if name == "-" else name for name in result_names]
        results = list(map(read_result, paths, display_names, strict=True))
        for index, (result, path, name) in enumerate(zip(results, paths, display_names, strict=True)):
            if is_rescanned and path.suffix != ".parquet" and path.stat().st_size >= MIN_CACHED_BYTES:
                with translate_read_errors(name):
                    result.cache_table(Path(directory, f"{index}.parquet"))
        yield ResultSet(results, display_names)


def _expand_results(pattern: str) -> list[str]:
    if Path(pattern).is_dir():
        raise SynergyError(f"{pattern} is a directory. Pass its results as a glob, such as '{pattern}/*.csv'.")
    return expand_pattern(pattern) or [pattern]


def _get_seekable_path(name: str, spool_path: Path) -> Path:
    """Spool a pipe to `spool_path`, as results are scanned more than once."""
    if name != "-" and not Path(name).is_fifo():
        return Path(name)
    if name == "-" and sys.stdin.isatty():
        raise SynergyError("Standard input is a terminal. Pipe a result into it, or pass a file path.")
    with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as stream:
        return spool_stream(stream, spool_path)

"""The run record: everything needed to reproduce a run. It has no timestamps, so that outputs are deterministic."""

import json
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from itertools import compress
from pathlib import Path
from typing import Any

import polars as pl

from synergy_cli.core.arrays import flatten_rows
from synergy_cli.data.formats.sources import is_json_value
from synergy_cli.model.function import TableFunction
from synergy_cli.results.baseline_record import is_background, omit_inline_rows
from synergy_cli.results.block import METADATA_SCHEMA, ResultBatch
from synergy_cli.results.result import collect_failures
from synergy_cli.runner.job import Job
from synergy_cli.runner.paths import PathAliases
from synergy_cli.spec.loader import INPUT_FILE_KEYS
from synergy_cli.spec.schema import NO_EFFECT_ON_VALUES
from synergy_cli.version import __version__

MAX_INLINE_CHARACTERS = 10_000


class RunMetadata:
    """The part of the record that is known before the first row."""

    def __init__(self, job: Job, aliases: PathAliases) -> None:
        self.job, self.aliases = job, aliases
        self._conversion = job.spec.model.conversion if isinstance(job.spec.model, TableFunction) else None
        self._dataset_sources = {aliases.restore_paths(source): source for source in job.dataset.sources}
        self.sources = list(self._dataset_sources)
        """The input paths as the user wrote them."""
        schema = job.result_schema
        self.result_schema = replace(schema, categories={**schema.categories, "source": self.sources})

    @cached_property
    def spec(self) -> dict[str, Any]:
        spec, model = self.job.spec, self.job.planner.model
        data_keys, targets = ("model", "inputs", "baseline"), self.job.planner.targets
        record = {key: _to_json_value(getattr(spec, key)) for key in data_keys}
        if isinstance(spec.model, TableFunction):
            record["model"] = _to_json_value(spec.model.function)
        record |= spec.model_dump(mode="json", exclude={*NO_EFFECT_ON_VALUES, *data_keys})
        target = "predicted" if targets is None else "all" if len(targets) > 1 else model.columns[targets[0]]
        record |= {"scale": model.scale, "target": target}
        if self.job.file:
            record["model_output"] = model.output_name
        record |= self.job.dataset.resolved_keys
        if is_background(self.baseline) and not spec.embed_background:
            record["baseline"] = omit_inline_rows(record["baseline"])
        paths = {key: record[key] for key in INPUT_FILE_KEYS if key in record}
        return record | dict(self.aliases.restore_paths(paths))

    @cached_property
    def baseline(self) -> Any:
        return self.aliases.restore_paths(self.job.dataset.build_baseline_record())

    @cached_property
    def text_columns(self) -> list[str]:
        """A background's string columns. The record has no baseline row from which a reader could infer them."""
        if not is_background(self.baseline):
            return []
        tensors = map(flatten_rows, self.job.dataset.probes.values())
        is_text = (tensor.dtype.hasobject for tensor in tensors for _ in range(tensor.shape[1]))
        return list(compress(self.baseline["columns"], is_text))

    def build_run_record(self, sources: Sequence[str]) -> dict[str, Any]:
        libraries = {name: sys.modules[name].__version__ for name in ("numpy", "onnxruntime", "polars")}
        is_subset = len(sources) < len(self.job.dataset.sources)
        preparation = self.aliases.restore_paths(dict(self.job.dataset.preparation))
        return {
            "spec": self.spec | ({"inputs": list(sources)} if is_subset else {}),
            "model_sha256": self.job.file.sha256 if self.job.file else None,
            **({"conversion": self._conversion} if self._conversion else {}),
            "inputs": [
                {"source": source, "sha256": self.job.dataset.get_sha256(self._dataset_sources[source])}
                for source in sources
            ],
            "baseline": self.baseline,
            **({"text_columns": self.text_columns} if self.text_columns else {}),
            **({"preparation": preparation} if preparation else {}),
            "unit": self.job.planner.model.unit,
            "versions": {"synergy": __version__, **libraries},
        }

    def get_fingerprint(self) -> dict[str, Any]:
        """Return the values that must be unchanged for a run to resume, keyed by their names in messages."""
        run = self.build_run_record(self.sources)
        keys = {f"`{key}`": value for key, value in self.spec.items()}
        keys["`checks`"] = [check.model_dump() for check in self.job.spec.checks]
        files = {
            "the model": run["model_sha256"],
            "the inputs": run["inputs"],
            "the baseline": run["baseline"],
            "the labels, tokenizer, masks or preprocessing": run.get("preparation"),
        }
        return files | keys | {"the features": self.job.dataset.features, "the software": run["versions"]}


def _to_json_value(value: Any) -> Any:
    """Return paths as strings, small inline data unchanged, and otherwise the type's name."""
    if isinstance(value, str | Path):
        return str(value)
    if isinstance(value, list | tuple) and all(isinstance(item, str | Path) for item in value):
        return [str(item) for item in value]
    with suppress(TypeError, ValueError):  # a key, NaN or infinity that JSON can't represent
        if is_json_value(value) and len(json.dumps(value, allow_nan=False)) < MAX_INLINE_CHARACTERS:
            return value
    return f"<{type(value).__name__}>"


class RunRecordBuilder:
    """Accumulates the failures, engines and engine details of one output's batches."""

    def __init__(
        self,
        run_metadata: RunMetadata,
        sources: Sequence[str],
        key_columns: Sequence[str],
        get_verdicts: Callable[[], list[Any]],
    ) -> None:
        self.run_metadata, self.sources = run_metadata, sources
        self.key_columns, self.get_verdicts = key_columns, get_verdicts
        self.failures: list[dict[str, Any]] = []
        self.engines: dict[str, set[str]] = {}
        self.details: dict[str, list[Any]] = {}

    def observe_batches(self, batches: Iterable[ResultBatch]) -> Iterator[ResultBatch]:
        for batch in batches:
            metadata = batch.metadata
            if metadata["engine"].has_nulls():
                failed = metadata.filter(pl.col("status") == "failed").select(*self.key_columns, "method", "message")
                self.failures += collect_failures(failed.iter_rows(named=True))
            for method, engine in set(zip(metadata["method"].to_list(), metadata["engine"].to_list(), strict=True)):
                if engine is not None:
                    self.engines.setdefault(method, set()).add(engine)
            for column in metadata.get_columns()[len(METADATA_SCHEMA) :]:
                values = sorted({*self.details.get(column.name, ()), *column.drop_nulls().unique()})
                self.details[column.name] = values[:1] + values[-1:] if column.dtype.is_numeric() else values
            yield batch

    def build_record(self, unobserved_batches: Iterable[ResultBatch] = ()) -> dict[str, Any]:
        list(self.observe_batches(unobserved_batches))
        engines = {method: sorted(self.engines[method]) for method in sorted(self.engines)}
        details = dict(sorted(self.details.items()))
        run = self.run_metadata.build_run_record(self.sources) | {"engines": engines, "details": details}
        checks = {"checks": verdicts} if (verdicts := self.get_verdicts()) else {}
        return {"features": self.run_metadata.job.dataset.features, "run": run, "failures": self.failures, **checks}

"""The destination of results: standard output, one file, or a file for each input or explanation."""

import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from itertools import chain, groupby, islice
from pathlib import Path
from typing import Any

import numpy as np

from synergy_cli.core.errors import SynergyError
from synergy_cli.core.files import is_device, open_atomic, sync_file, validate_output_paths, write_text
from synergy_cli.results.block import ResultBatch, ResultSchema
from synergy_cli.results.formats.base import FORMAT_HEADER, Writer, dump_json
from synergy_cli.results.formats.registry import get_format, infer_format_name
from synergy_cli.runner.job import Job
from synergy_cli.runner.provenance import RunMetadata, RunRecordBuilder

STEM_PLACEHOLDER = "{stem}"


class OutputSink:
    """Validates `out` and `format` on construction, before any row is explained."""

    def __init__(self, job: Job, spec_file: Path | None = None, table_writer: Writer | None = None) -> None:
        spec = job.spec
        self.path = None if spec.out is None or str(spec.out) == "-" else spec.out
        self._is_per_source = STEM_PLACEHOLDER in str(self.path)
        self._format_name = spec.format or self._infer_format_name()
        if self._format_name == "reasons" and self.path and self.path.suffix.lower() in (".json", ".jsonl"):
            self._format_name = f"reasons-{self.path.suffix.lower()[1:]}"
        self._format = get_format(self._format_name)
        self._writer = self._format.write or table_writer
        if not self._writer and not self._format.iter_documents:
            raise SynergyError(f"`format: {self._format_name}` is available only in the CLI. Choose another `format`.")
        if self._format.is_binary and self.path is None and sys.stdout.isatty():
            raise SynergyError(f"`format: {self._format_name}` can't be shown in a terminal. Give a file with --out.")
        if self._is_per_source and self._format.iter_documents:
            raise SynergyError(
                f"The names of {self._format_name} files already include their source. "
                f"Set `out` to a directory without {STEM_PLACEHOLDER}."
            )
        paths = list(map(self._get_output_path, job.dataset.sources)) if self._is_per_source else [self.path]
        for path in paths:
            if path and path.is_dir() and not self._format.iter_documents:
                raise SynergyError(
                    f"`out` is the directory {path}. Name a file, or one for each input: {path}/{STEM_PLACEHOLDER}.csv."
                )
        self._input_paths = [spec_file, *job.dataset.paths, *(job.file.paths if job.file else ())]
        record_paths = map(self._get_record_path, paths)
        validate_output_paths(self._input_paths, [*paths, *record_paths, spec.junit, spec.markdown])

    @property
    def journal_path(self) -> Path | None:
        """The path from which the names of the journal and the lock derive. None unless the output is a file."""
        if self.path is None or is_device(self.path):
            return None
        if not self._is_per_source:
            return self.path
        parts = self.path.parts
        depth = next(index for index, part in enumerate(parts) if STEM_PLACEHOLDER in part)
        return Path(*parts[:depth], "-".join(parts[depth:]))

    def write(
        self, batches: Iterable[ResultBatch], run_metadata: RunMetadata, get_verdicts: Callable[[], list[Any]]
    ) -> None:
        schema, sources = run_metadata.result_schema, run_metadata.sources
        if self._format.iter_documents:
            self._write_documents(chain.from_iterable(map(self._format.iter_documents, batches)), sources)
        elif self._is_per_source:
            schema = replace(schema, key_columns=tuple(key for key in schema.key_columns if key != "source"))
            for source, group in groupby(_split_by_source(batches), lambda batch: batch.metadata["source"][0]):
                builder = RunRecordBuilder(run_metadata, [source], schema.key_columns, list)
                self._write_file(self._get_output_path(source), group, schema, builder)
        else:
            builder = RunRecordBuilder(run_metadata, sources, schema.key_columns, get_verdicts)
            self._write_file(self.path, batches, schema, builder)

    def _infer_format_name(self) -> str:
        if self.path is None:
            return "table" if sys.stdout.isatty() else "csv"
        return "csv" if is_device(self.path) and not self.path.suffix else infer_format_name(self.path)

    def _get_output_path(self, source: str) -> Path:
        return Path(str(self.path).replace(STEM_PLACEHOLDER, _get_stem(source)))

    def _get_record_path(self, path: Path | None) -> Path | None:
        get_path = self._format.get_record_path
        return get_path(path) if get_path and path and not is_device(path) else None

    def _write_file(
        self, path: Path | None, batches: Iterable[ResultBatch], schema: ResultSchema, builder: RunRecordBuilder
    ) -> None:
        assert self._writer
        if path is None:
            self._writer(builder.observe_batches(batches), sys.stdout.buffer, schema, builder.build_record)
            sys.stdout.buffer.flush()
            return
        with open_atomic(path, "" if self._is_per_source else "run") as stream:
            self._writer(builder.observe_batches(batches), stream, schema, builder.build_record)
            if record_path := self._get_record_path(path):
                sync_file(stream)  # first, so that no sync separates the two renames
                with open_atomic(record_path, "" if self._is_per_source else path.suffix[1:]) as record_stream:
                    record_stream.write((dump_json(FORMAT_HEADER | builder.build_record()) + "\n").encode())

    def _write_documents(self, documents: Iterator[tuple[dict[str, Any], str]], sources: list[str]) -> None:
        if self.path is None or self.path.suffix == ".json":
            texts = [text for _, text in islice(documents, 2)]
            if len(texts) > 1:
                raise SynergyError(
                    f"A {self._format_name} file holds one explanation, and this run has more. "
                    "Set `out` to a directory, or choose one row, method and target."
                )
            if self.path is None:
                sys.stdout.buffer.write("".join(texts).encode())
            elif texts:
                write_text(self.path, texts[0])
            return
        prefixes = {source: f"{index}-{_get_stem(source)}-" for index, source in enumerate(sources)}
        for metadata, text in documents:
            prefix = prefixes[metadata["source"]] if len(sources) > 1 else ""
            name = prefix + "{row}-{method}-{target}".format_map(metadata)
            path = self.path / (re.sub(r"[^\w.=-]", lambda match: f"%{ord(match[0]):02X}", name) + ".json")
            validate_output_paths(self._input_paths if path.exists() else (), [path])
            write_text(path, text)


def _get_stem(source: str) -> str:
    return Path(source.removesuffix(".gz")).stem


def _split_by_source(batches: Iterable[ResultBatch]) -> Iterator[ResultBatch]:
    for batch in batches:
        boundaries = np.flatnonzero(np.diff(batch.metadata["source"].rle_id().to_numpy())) + 1
        yield from map(batch.take_explanations, np.split(np.arange(len(batch)), boundaries))

"""The destination of a decomposition, in the format that `format` or the extension of `out` selects."""

import json
import sys
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from synergy_cli.core.errors import SynergyError, format_names, import_optional
from synergy_cli.core.files import validate_output_paths, write_text
from synergy_cli.decomposition.decomposer import Decomposer
from synergy_cli.decomposition.presentation import DEFAULT_TOP
from synergy_cli.decomposition.result import CONSTRAINT_FORMATS, Decomposition
from synergy_cli.results.formats.base import dump_json
from synergy_cli.results.formats.csv import escape_formulas
from synergy_cli.results.formats.registry import read_result
from synergy_cli.runner.checks.reporters import write_reports

type Renderer = Callable[[Decomposition, int], str]
"""(decomposition, the number of sets to show) → the text."""

EXTENSIONS = {".json": "json", ".csv": "csv", ".md": "markdown", ".html": "html", ".txt": "table"}


def _create_constraint_renderer(library: str) -> Renderer:
    return lambda result, top: dump_json(result.to_constraints(library, top)) + "\n"


RENDERERS: dict[str, Renderer] = {
    "json": lambda result, _: json.dumps(result.to_dict(), ensure_ascii=False, allow_nan=False) + "\n",
    "csv": lambda result, _: escape_formulas(result.to_frame()).write_csv(),
    "markdown": Decomposition.to_markdown,
    **{library: _create_constraint_renderer(library) for library in CONSTRAINT_FORMATS},
}


class DecompositionSink:
    """Validates `out` and `format` on construction, before any work. Without either, only the CLI writes."""

    def __init__(self, decomposer: Decomposer, spec_file: Path | None, extra_renderers: Mapping[str, Renderer]) -> None:
        """`extra_renderers` are those of higher layers. Only the CLI has one for `table`."""
        self.spec, spec, job = decomposer.spec, decomposer.spec, decomposer.job
        self.path = None if spec.out is None or str(spec.out) == "-" else spec.out
        name = spec.format or (EXTENSIONS.get(self.path.suffix.lower()) if self.path else "table")
        if name is None:
            raise SynergyError(
                f"Cannot infer `format` from the extension of out={self.path}. "
                f"Use one of {format_names(EXTENSIONS)}, or set `format`."
            )
        self.is_written = bool(spec.out) or "table" in extra_renderers
        self.renderer = {**RENDERERS, **extra_renderers}.get(name)
        if self.is_written and not self.renderer:
            raise SynergyError(f"`format: {name}` is available only in the CLI. Choose another `format`.")
        if self.is_written and name == "html":
            import_optional("vl_convert", "report")
        if self.path and self.path.is_dir():
            raise SynergyError(f"`out` is the directory {self.path}. Name a file.")
        if self.path and spec_file and _is_run_result(self.path):
            raise SynergyError(f"{self.path} holds the result of `synergy run`. Give another file with --out.")
        input_paths = [spec_file, *job.dataset.paths, *(job.file.paths if job.file else ())]
        validate_output_paths(input_paths, [self.path, spec.junit, spec.markdown])

    def write(self, result: Decomposition) -> None:
        write_reports(self.spec, result.get("checks", []))
        if self.is_written and self.renderer:
            text = self.renderer(result, self.spec.top or DEFAULT_TOP)
            write_text(self.path, text) if self.path else sys.stdout.write(text)


def _is_run_result(path: Path) -> bool:
    with suppress(SynergyError):
        return read_result(path) is not None
    return False

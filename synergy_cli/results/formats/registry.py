"""The output formats by name, and the selection of one by name, extension or content."""

from pathlib import Path

from synergy_cli.core.errors import SynergyError, format_names, format_unknown_name
from synergy_cli.results.formats import csv, json, jsonl, parquet, reasons, shapiq
from synergy_cli.results.formats.base import BOM, OutputFormat
from synergy_cli.results.result import Result, translate_read_errors

FORMATS: dict[str, OutputFormat] = {
    "parquet": parquet.FORMAT,
    "jsonl": jsonl.FORMAT,
    "json": json.FORMAT,
    "csv": csv.FORMAT,
    "shapiq": shapiq.FORMAT,
    "reasons": reasons.SENTENCE_FORMAT,
    "reasons-json": reasons.JSON_FORMAT,
    "reasons-jsonl": reasons.JSONL_FORMAT,
    "table": OutputFormat(extensions=(".txt",)),  # its writer needs rich, so the CLI supplies it
}
"""`read_result` uses the first format that matches a file, and CSV if none does."""


def get_format(name: str) -> OutputFormat:
    if name not in FORMATS:
        raise SynergyError(f"`format`: {format_unknown_name('format', name, sorted(FORMATS))}")
    return FORMATS[name]


def infer_format_name(path: Path) -> str:
    names = {extension: name for name, format in FORMATS.items() for extension in format.extensions}
    if path.suffix.lower() not in names:
        raise SynergyError(
            f"Cannot infer `format` from the extension of out={path}. "
            f"Use one of {format_names(sorted(names))}, or set `format`."
        )
    return names[path.suffix.lower()]


def read_result(path: Path | str, name: str | None = None) -> Result:
    """Open a stored result lazily. Error messages call the file `name`, or else by its path."""
    path = Path(path)
    if not path.is_file():
        raise SynergyError(f"There is no result {path}. Give a file that `synergy run --out` wrote.")
    with path.open("rb") as file:
        prefix = file.read(64).removeprefix(BOM)
    readers = (format.read for format in FORMATS.values() if format.read and format.matches_file(path, prefix))
    with translate_read_errors(name or path):
        return next(readers, csv.read_csv)(path)

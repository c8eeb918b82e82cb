"""The report as one self-contained HTML file."""

import base64
import json
import zlib
from collections.abc import Iterable
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import Any

from synergy_cli.comparison.summary import HAS_VALUES
from synergy_cli.core.errors import escape_control_characters, format_names, import_optional
from synergy_cli.core.files import write_text
from synergy_cli.core.formatting import format_count
from synergy_cli.report import figures
from synergy_cli.report.report_data import ReportData
from synergy_cli.report.style import VEGA_CONFIG
from synergy_cli.results.baseline_record import count_baseline_rows, get_columns, omit_background_rows

MAX_COMPRESSED_BYTES = 5 * 2**20
"""No row is added beyond this size. After base64 and with the scripts, the page stays under 10 MB."""
MAX_LISTED_ITEMS = 50
"""Applies to checks, failures and engines."""
MAX_RECORD_VALUE_LENGTH = 50_000


class CompressedJsonWriter:
    """Incrementally deflated JSON Lines. Base64 ensures that no user text can close the enclosing script element."""

    def __init__(self) -> None:
        self._compressor, self._bytes = zlib.compressobj(), bytearray()

    def __len__(self) -> int:
        return len(self._bytes)

    def add(self, **entry: Any) -> None:
        line = json.dumps(entry, default=vars, allow_nan=False, separators=(",", ":")) + "\n"
        self._bytes += self._compressor.compress(line.encode())

    def to_base64(self) -> str:
        return base64.b64encode(self._bytes + self._compressor.flush()).decode()


def write_page(data: ReportData, title: str | None, path: Path) -> None:
    result_set, writer = data.result_set, CompressedJsonWriter()
    for group in data.groups:
        strongest, *others = figures.build_summary_figures(data, group)
        writer.add(
            method=group.label,
            target=escape_control_characters(group.target),
            figures=[strongest, *figures.build_beeswarm(data, group), *others],
            effects=figures.build_effect_figures(data, group),
            pairs=list(figures.build_pair_figures(data, group).items()),
        )
    included_count = 0
    for name, views in data.iter_row_views():
        if included_count and len(writer) > MAX_COMPRESSED_BYTES:
            break
        included_count += 1
        for view in views:
            row_figures = figures.build_row_figures(view, views, data.plot_options)
            row, target = escape_control_characters(name), escape_control_characters(view.target)
            writer.add(row=row, method=view.label, target=target, figures=row_figures)
    named_results = zip(result_set.results, result_set.names, strict=True)
    checks = [check | {"result": name} for result, name in named_results for check in result.checks]
    failures = [failure for result in result_set.results for failure in result.failures]
    package_files = files(__package__)
    jinja = import_optional("jinja2", "report")
    template = jinja.Template(package_files.joinpath("page.html").read_text("utf-8"), autoescape=True, trim_blocks=True)
    has_model_file = result_set.run and result_set.run["model_sha256"] and not result_set.spec["model"].startswith("<")
    source_path = Path(result_set.spec["model"] if has_model_file else result_set.names[0])
    if not (has_model_file or result_set.results[0].path):
        source_path = Path(result_set.spec["model"].strip("<>"))
    page = template.render(
        title=title or f"Interactions in {Path(source_path.parent.name, source_path.name)}",
        subtitle=_format_subtitle(data),
        notes=data.notes + list(_iter_coverage_notes(data, included_count)),
        checks=sorted(checks, key=lambda check: check["status"] == "passed"),
        has_multiple_results=len(result_set.results) > 1,
        is_single_row=data.summary.count_rows() == 1,
        failures=failures,
        max_items=MAX_LISTED_ITEMS,
        run_details=_describe_run(data),
        record=_format_run_record(data),
        compressed_data=writer.to_base64(),
        config=VEGA_CONFIG,
        style=package_files.joinpath("page.css").read_text("utf-8"),
        script=package_files.joinpath("page.js").read_text("utf-8"),
        library=_load_vega_bundle(),
    )
    write_text(path, page)


def _load_vega_bundle() -> str:
    """Return Vega and Vega-Lite as one script. Bundling takes longer than most reports, so it is cached."""
    vl_convert, platformdirs = import_optional("vl_convert", "report"), import_optional("platformdirs", "report")
    path: Path = platformdirs.user_cache_path("synergy") / f"vega-{vl_convert.__version__}.js"
    with suppress(OSError):
        return path.read_text("utf-8")
    script: str = vl_convert.javascript_bundle()
    with suppress(OSError):
        write_text(path, script)
    return script


def _format_subtitle(data: ReportData) -> str:
    summary = data.summary
    features = "" if data.result_set.has_per_row_features else f" and {format_count(len(summary.features), 'feature')}"
    row_count = format_count(summary.count_rows(), "row")
    return f"{row_count}{features}. Values are changes in the {summary.unit} from the baseline."


def _iter_coverage_notes(data: ReportData, included_count: int) -> Iterable[str]:
    row_count = data.summary.count_rows(HAS_VALUES)
    if included_count < row_count:
        selection = "those with the strongest interactions, and a random sample"
        if data.options.rows or data.options.ids:
            selection = "those that were asked for"
        yield (
            f"The plots over all rows summarise every row that has values. {included_count:,} of {row_count:,} "
            f"can be looked at one by one: {selection}. --row and --id choose others."
        )
    if data.inputs_error is None:
        yield "The plots hold input values of the rows that they show."


def _describe_run(data: ReportData) -> dict[str, str]:
    result_set, run = data.result_set, data.result_set.run
    details = {"Results": format_names(result_set.names)}
    if not run:
        return details
    row_count = count_baseline_rows(run["baseline"])
    columns = get_columns(run["baseline"]) if row_count == 1 else {}
    baseline_text = format_names((f"{name} = {values[0]}" for name, values in columns.items()))
    if len(set(columns.values())) == 1 < len(columns):
        baseline_text = f"{next(iter(columns.values()))[0]} in every column"
    if row_count != 1:
        baseline_text = f"{row_count:,} rows" if row_count else str(run["baseline"])[:500]
    engines = {
        f"{method}: {engine}"
        for result in result_set.results
        for method, engines in (result.run or {}).get("engines", {}).items()
        for engine in engines
    }
    return details | {
        "Model": f"{run['spec'].get('model')}, SHA-256 {run['model_sha256'] or 'unknown'}",
        "Inputs": format_names(f"{source.name}, SHA-256 {source.sha256 or 'unknown'}" for source in result_set.sources),
        "Baseline": baseline_text,
        "Scale": f"{run['spec']['scale']} ({run['unit']})",
        "Engines": format_names(sorted(engines), MAX_LISTED_ITEMS),
        "Versions": format_names(f"{name} {version}" for name, version in run.get("versions", {}).items()),
    }


def _format_run_record(data: ReportData) -> str:
    """Format the first result's record as JSON, without background rows and long values."""
    run = omit_background_rows(data.result_set.run) if data.result_set.run else {}
    truncated = {
        key: value if len(json.dumps(value)) < MAX_RECORD_VALUE_LENGTH else "(too long: see the result's own record)"
        for key, value in run.items()
    }
    return json.dumps(truncated, indent=2, ensure_ascii=False) if run else ""

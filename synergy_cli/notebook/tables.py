"""A result's summary as a data frame, and the table that a notebook shows."""

import logging
from html import escape
from typing import TYPE_CHECKING

import polars as pl

from synergy_cli.comparison.summary import Summary, summarize_results
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.formatting import format_count
from synergy_cli.notebook.plot import open_report_data, open_result_set
from synergy_cli.report.bars import INTERACTION_COLOR, SINGLETON_COLOR, select_displayed_sets
from synergy_cli.report.marks import format_value, format_with_error
from synergy_cli.report.report_data import ReportData
from synergy_cli.report.style import NEGATIVE_COLOR, POSITIVE_COLOR

if TYPE_CHECKING:
    from synergy_cli.notebook.result import Result

MAX_SETS, MAX_TABLES = 12, 3
BAR_WIDTH = 120
LEFT = 'style="text-align:left"'

log = logging.getLogger(__name__)


def build_summary_frame(result: Result, top: int | None) -> pl.DataFrame:
    """The columns are named as in `synergy summary --format json`."""
    summary = summarize_results(open_result_set(result))
    for note in summary.list_notes():
        log.warning(note)
    is_complete = pl.col("truncation_error") == 0
    sets = _join_groups(summary).filter(pl.int_range(pl.len()).over("group_key", "size") < top if top else True)
    return sets.select(
        pl.col("features").list.join(" × ").alias("set"),
        "size",
        "mean_abs",
        pl.when(is_complete).then("mean"),
        pl.when(is_complete).then("std").alias("spread"),
        "error",
        pl.col("is_significant").alias("clear"),
        (pl.col("mean_abs") + pl.col("truncation_error")).alias("mean_abs_max"),
        *("rows", "method", "order", "target", "features"),
    )


def _join_groups(summary: Summary) -> pl.DataFrame:
    records = [(group.group_key, group.method, group.order, group.target) for group in summary.groups]
    schema = {"group_key": pl.UInt64, "method": pl.String, "order": pl.Int32, "target": pl.String}
    return summary.sets.join(pl.DataFrame(records, schema, orient="row"), "group_key", maintain_order="left")


def render_html(result: Result) -> str:
    """Show one row's signed values, or the strongest sets over several rows."""
    try:
        data = open_report_data(result)
        tables = _render_row(data) if data.summary.count_rows() == 1 else _render_groups(data)
    except SynergyError as error:
        messages = [str(error), *(failure["message"] for failure in result.failures[:1])]
        return f"<p>{escape(repr(result))}: {escape(' '.join(messages))}</p>"
    notes = data.summary.list_notes() + [f"Check {check['status']}: {check['name']}." for check in result.checks]
    if len(data.summary.groups) > MAX_TABLES:
        notes.append(f"The first {MAX_TABLES} of {len(data.summary.groups):,} methods and targets. summary() has all.")
    return (
        f"<div>{''.join(tables[:MAX_TABLES])}{''.join(f'<p><small>{escape(note)}</small></p>' for note in notes)}</div>"
    )


def _render_row(data: ReportData) -> list[str]:
    label, views = next(data.iter_row_views())
    tables = []
    for view in views[:MAX_TABLES]:
        sets = select_displayed_sets(view.significant_sets, MAX_SETS).select("features", "value", "error").rows()
        rows = [
            (
                [
                    " × ".join(item.format_label() for item in view.describe_set(features)),
                    format_with_error(value, error, "+"),
                ],
                abs(value),
                NEGATIVE_COLOR if value < 0 else POSITIVE_COLOR,
            )
            for features, value, error in sets
        ]
        scores = f"{format_value(view.baseline_prediction)} at the baseline, {format_value(view.prediction)} here"
        heading = f"R{label[1:]}: {view.label}. Target {view.target} ({view.unit}): {scores}."
        tables.append(_render_table(heading, ["set", "value"], rows, len(view.sets)))
    return tables


def _render_groups(data: ReportData) -> list[str]:
    tables = []
    for group in data.summary.groups[:MAX_TABLES]:
        rows = []
        for record in select_displayed_sets(group.significant_sets, MAX_SETS).to_dicts():
            cells = [format_with_error(record["mean_abs"], record["error"]), format_value(record["mean"], "+")]
            cells = [f"≥ {cells[0]}", "?"] if record["truncation_error"] else cells
            color = INTERACTION_COLOR if record["size"] > 1 else SINGLETON_COLOR
            rows.append(([" × ".join(record["features"]), *cells], record["mean_abs"], color))
        heading = f"{group.label}, on {format_count(group.rows, 'row')}. Target {group.target} ({data.summary.unit})."
        tables.append(_render_table(heading, ["set", "mean |value|", "mean"], rows, len(group.sets)))
    return tables


def _render_table(heading: str, header: list[str], rows: list[tuple[list[str], float, str]], set_count: int) -> str:
    """Each of `rows` is its cells, and the length and color of its bar. A table keeps a notebook's own styles."""
    max_length = max((length for _, length, _ in rows), default=1)
    lines = [f"<tr><th {LEFT}>{header[0]}</th>{''.join(f'<th>{name}</th>' for name in header[1:])}<th></th></tr>"]
    for (name, *numbers), length, color in rows:
        bar = f'<div style="height:10px;width:{BAR_WIDTH * length / max_length:.0f}px;background:{color}"></div>'
        # MathJax would typeset the text between two dollar signs.
        cells = f'<td {LEFT} class="tex2jax_ignore mathjax_ignore">{escape(name)}</td>'
        lines.append(f"<tr>{cells}{''.join(f'<td>{number}</td>' for number in numbers)}<td>{bar}</td></tr>")
    footer = f"The strongest {len(rows)} of {format_count(set_count, 'set')}." if rows else "No set exceeds its error."
    return f"<p><b>{escape(heading)}</b></p><table>{''.join(lines)}</table><p><small>{footer}</small></p>"

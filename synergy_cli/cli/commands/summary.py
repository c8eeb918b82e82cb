import math
from collections import Counter, defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any

import typer

from synergy_cli.cli.display import create_console, create_number_formatter, print_json, print_lines, print_table
from synergy_cli.cli.options import DEFAULT_TOP, FormatOption, ResultsArgument, TopOption
from synergy_cli.core.formatting import format_count, format_set_size, format_share
from synergy_cli.core.parallel import tune_allocator

if TYPE_CHECKING:
    from synergy_cli.comparison.summary import GroupSummary, Summary

MIN_LABEL_WIDTH = 32
"""A longer set name wraps before the methods are split into several tables."""


By = Annotated[
    str | None, typer.Option(metavar="COLUMN", help="A column of the inputs. Each of its values gets a summary.")
]
Inputs = Annotated[
    list[str] | None, typer.Option(metavar="FILE", help="For --by: the explained files, if they have moved.")
]


def run_command(
    results: ResultsArgument,
    by: By = None,
    inputs: Inputs = None,
    top: TopOption = None,
    format: FormatOption = "table",
) -> None:
    """Show the strongest sets over all rows, with methods side by side.

    Example: synergy summary 'shards/*.parquet' --top 5
    """
    from synergy_cli.comparison.result_set import open_result_set
    from synergy_cli.comparison.summary import summarize_results

    tune_allocator()
    with open_result_set(results) as result_set:
        segments: list[str] = []
        get_segments = None
        if by is not None:
            from synergy_cli.comparison.segments import read_segments

            segments, get_segments = read_segments(result_set, by, inputs or ())
        summary = summarize_results(result_set, get_segments)
    if format == "json":
        print_json(({"by": by} if segments else {}) | _to_json(summary, top, segments))
        return
    sections: dict[tuple[int, str], list[GroupSummary]] = defaultdict(list)
    for group in sorted(summary.groups, key=lambda group: group.segment):
        sections[group.segment, group.target].append(group)
    for index, ((segment, target), groups) in enumerate(sections.items()):
        if index:
            print()
        title = f"Target {target} ({summary.unit})" + (f", where {by} = {segments[segment]}" if segments else "")
        print_lines(title, *map(_format_heading, groups), "")
        _print_sets(groups, top or DEFAULT_TOP)
    if notes := summary.list_notes():
        print_lines("", *notes)


def _format_heading(group: GroupSummary) -> str:
    shares = group.shares.rows(named=True) if group.shares is not None and group.sets["is_significant"].any() else []
    heading = f"{group.label}, on {format_count(group.rows, 'row')}"
    return (
        f"{heading}. Of the summed |values|, not of variance: {', '.join(map(format_share, shares))}"
        if shares
        else heading
    )


def _print_sets(groups: list[GroupSummary], top: int) -> None:
    from synergy_cli.comparison.strongest_sets import select_strongest_sets

    strongest = select_strongest_sets(groups, top)
    has_one_row = all(group.rows == 1 for group in groups)
    statistics = ["value"] if has_one_row else ["mean |value|", "mean", "spread"][: 3 if len(groups) < 3 else 1]
    labels: list[str] = []
    cells_by_group: list[list[list[str]]] = [[] for _ in groups]
    for size, entries in strongest.by_size.items():
        labels += [format_set_size(size).capitalize(), *("  " + " × ".join(entry["features"]) for entry in entries)]
        format_number = create_number_formatter(entries[0]["mean_abs"])
        for cells, group_entries in zip(cells_by_group, strongest.entries_by_group, strict=True):
            cells.append([""] * len(statistics))
            cells += (
                _format_statistics(group_entries.get(entry["set"]), format_number, has_one_row)[: len(statistics)]
                for entry in entries
            )
    if len(groups) > 1:
        method_counts = Counter(group.method for group in groups)
        for group, cells in zip(groups, cells_by_group, strict=True):
            name = group.method if method_counts[group.method] == 1 else group.label
            cells[:0] = [[name, *[" "] * (len(statistics) - 1)], statistics]
    else:
        cells_by_group[0].insert(0, statistics)
    if labels:
        _print_side_by_side([""] * min(len(groups), 2) + labels, cells_by_group)
    omitted = []
    if omitted_count := strongest.weaker_count:
        omitted.append(f"{format_count(omitted_count, 'weaker set')} (--top N shows N of each size)")
    if insignificant_count := strongest.insignificant_count:
        omitted.append(f"{format_count(insignificant_count, 'set')} at 0 within the error")
    if omitted:
        print_lines(f"Not shown: {'; '.join(omitted)}.")


def _print_side_by_side(labels: list[str], cells_by_group: list[list[list[str]]]) -> None:
    """Start another table where the next group's [line, column] cells don't fit, so that none is broken."""
    free_width = create_console().width - min(max(map(len, labels)), MIN_LABEL_WIDTH)
    tables, used_width = [[[label] for label in labels]], 0
    for cells in cells_by_group:
        width = sum(2 + max(map(len, column)) for column in zip(*cells, strict=True))
        if used_width and used_width + width > free_width:
            tables.append([[label] for label in labels])
            used_width = 0
        used_width += width
        for line, group_cells in zip(tables[-1], cells, strict=True):
            line += group_cells
    for index, (header, *lines) in enumerate(tables):
        if index:
            print()
        print_table(header, lines, right_aligned=header[1:])


def _format_statistics(entry: dict[str, Any] | None, format_number: Callable[..., str], is_signed: bool) -> list[str]:
    if entry is None or not (entry["is_significant"] or entry["truncation_error"]):
        return ["" if entry is None else "≈ 0", "", ""]
    mean_abs, error = format_number(entry["mean_abs"]), format_number(entry["error"])
    if is_signed:
        return [format_number(entry["mean"], "+z") + (f" ± {error}" if float(error) else "")]
    if entry["truncation_error"] == math.inf:
        return [f"≥ {mean_abs}", "?", "?"]
    if entry["truncation_error"]:
        return [f"{mean_abs} to {format_number(entry['mean_abs'] + entry['truncation_error'])}", "?", "?"]
    magnitude = f"{mean_abs} ± {error}" if float(error) else mean_abs
    return [magnitude, format_number(entry["mean"], "+z"), format_number(entry["std"])]


def _to_json(summary: Summary, top: int | None, segments: list[str]) -> dict[str, Any]:
    import polars as pl

    columns: list[str | pl.Expr] = [
        "features",
        "rows",
        pl.when(pl.col("truncation_error") == 0).then(pl.col("mean", "mean_abs")),
        pl.when(pl.col("truncation_error") == 0).then("std").alias("spread"),
        "error",
        pl.concat_list("mean_abs", pl.col("mean_abs") + pl.col("truncation_error")).alias("mean_abs_range"),
        pl.col("is_significant").alias("clear"),
    ]
    is_significant = pl.col("is_significant")
    is_selected = is_significant & (is_significant.cum_sum().over("group_key", "size") <= top) if top else True
    sets = summary.sets.filter(is_selected).select("group_key", *columns)
    sets_by_group = sets.partition_by("group_key", as_dict=True)
    return {
        "scale": summary.scale,
        "unit": summary.unit,
        "rows": summary.count_rows(),
        "failed_rows": summary.count_rows(pl.col("status") == "failed"),
        "notes": summary.list_notes(),
        "summaries": [
            {
                **({"segment": segments[group.segment]} if segments else {}),
                "method": group.method,
                "order": group.order,
                "target": group.target,
                "rows": group.rows,
                "unconverged": group.unconverged,
                "shares": None if group.shares is None else group.shares,
                "sets": sets_by_group.get((group.group_key,), sets[:0]).drop("group_key"),
            }
            for group in sorted(summary.groups, key=lambda group: group.segment)
        ],
    }

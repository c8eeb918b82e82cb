import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from synergy_cli.cli.display import create_number_formatter, print_json, print_lines, print_stderr, print_table
from synergy_cli.cli.exit_codes import ExitCode, discard_stdout
from synergy_cli.cli.options import DEFAULT_TOP, FormatOption, TopOption
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.core.formatting import format_count
from synergy_cli.core.parallel import tune_allocator

if TYPE_CHECKING:
    from synergy_cli.comparison.diff import DiffResult, GroupDiff

EXIT_CODES = {"passed": ExitCode.SUCCESS, "failed": ExitCode.FAILED, "undecided": ExitCode.INCOMPLETE}

Old = Annotated[str, typer.Argument(metavar="OLD", help="A result, a quoted glob of its shards, or a decomposition.")]
New = Annotated[str, typer.Argument(metavar="NEW", help="The same rows, explained with the new model.")]
MaxChange = Annotated[
    str,
    typer.Option(
        metavar="LIMIT",
        help="The largest change that passes: a number in the values' unit, or a percentage of the mean "
        "absolute value of OLD's strongest set.",
    ),
]
ByRow = Annotated[bool, typer.Option("--by-row", help="Bound each row's change, not each set's mean absolute change.")]
TrustInputs = Annotated[
    bool, typer.Option("--trust-inputs", help="Assume that input files that differ contain the same rows.")
]
Unpaired = Annotated[
    bool, typer.Option("--unpaired", help="Compare two populations of rows, and count their sampling as noise.")
]


def run_command(
    old: Old,
    new: New,
    max_change: MaxChange = "5%",
    by_row: ByRow = False,
    trust_inputs: TrustInputs = False,
    unpaired: Unpaired = False,
    top: TopOption = None,
    format: FormatOption = "table",
) -> ExitCode:
    """Show what changed between two results. Exit 1 beyond --max-change, and 3 if that can't be decided.

    Example: synergy diff old.parquet new.parquet --max-change 10%
    """
    from synergy_cli.comparison.diff import ChangeThreshold, compare_results
    from synergy_cli.comparison.result_set import open_result_set
    from synergy_cli.decomposition.result import is_decomposition

    threshold = ChangeThreshold.parse(max_change)
    if unpaired or is_decomposition(Path(old)) or is_decomposition(Path(new)):
        from synergy_cli.cli import unpaired_diff

        if by_row or trust_inputs:
            raise SynergyError("--by-row and --trust-inputs are for results of the same rows. Remove them.")
        changes = unpaired_diff.compare_files(old, new, threshold)
        _print_output(
            lambda: (
                print_json(unpaired_diff.to_json(changes, top))
                if format == "json"
                else unpaired_diff.print_diff(changes, top or DEFAULT_TOP)
            )
        )
        print_stderr(unpaired_diff.format_verdict(changes))
        return EXIT_CODES[changes.verdict]
    tune_allocator()
    with open_result_set([old]) as old_results, open_result_set([new]) as new_results:
        diff = compare_results(old_results, new_results, threshold, by_row, trust_inputs)
    _print_output(
        lambda: (
            print_json(_to_json(diff, by_row, top))
            if format == "json"
            else _print_diff(diff, by_row, top or DEFAULT_TOP)
        )
    )
    print_stderr(_format_verdict(diff))
    return EXIT_CODES[diff.verdict]


def _print_output(print_changes: Callable[[], None]) -> None:
    try:
        print_changes()
        print(end="", flush=True)
    except BrokenPipeError:  # a closed pipe must not turn a failed diff into exit code 0
        discard_stdout()


def _format_verdict(diff: DiffResult) -> str:
    verdict = diff.verdict
    set_count = sum(int((group_diff.changes["verdict"] == verdict).sum()) for group_diff in diff.group_diffs)
    if verdict == "passed":
        return "Passed: no set changed by more than --max-change."
    if verdict == "failed":
        return f"Failed: {format_count(set_count, 'set')} changed by more than --max-change."
    if not set_count:
        return f"Undecided: {format_count(diff.skipped_row_count, 'row')} can't be compared. The others pass."
    return (
        f"Undecided: for {format_count(set_count, 'set')} the error interval contains --max-change. "
        "Raise it, or run both again with a lower `tolerance` or a larger `budget`, and without `top`."
    )


def _print_diff(diff: DiffResult, by_row: bool, top: int) -> None:
    for action, names in (("Added", diff.added_features), ("Removed", diff.removed_features)):
        if names:
            print_lines(f"{action} features: {format_names(names, 40)}")
    measure = "each set's largest change in" if by_row else "mean |value| and mean |new − old| over"
    for index, group_diff in enumerate(diff.group_diffs):
        group = group_diff.group
        if index or diff.added_features or diff.removed_features:
            print()
        print_lines(
            f"Target {group.target} ({diff.old.unit})",
            f"{group.label}: {measure} {format_count(group.rows, 'row')}, limit {group_diff.limit:.4g}",
        )
        _print_changes(diff, group_diff, by_row, top)
    if diff.notes:
        print_lines("", *diff.notes)


def _print_changes(diff: DiffResult, group_diff: GroupDiff, by_row: bool, top: int) -> None:
    changes = group_diff.changes
    significant = changes.filter(changes["is_significant"] | (changes["verdict"] != "passed"))
    entries = significant.head(top).to_dicts()
    magnitudes = (abs(entry[key]) for entry in entries for key in ("old", "new", "error"))
    max_magnitude = max(filter(math.isfinite, magnitudes), default=0)
    format_number = create_number_formatter(max_magnitude)
    rows = [
        [
            " × ".join(entry["features"]) or ("(residual)" if entry["is_residual"] else "(sets that `top` left out)"),
            format_number(entry["old"]),
            format_number(entry["new"]),
            (format_number(entry["change"], "+z") if by_row else format_number(entry["distance"]))
            + (f" ± {error}" if float(error := format_number(entry["error"])) else ""),
            "" if entry["verdict"] == "passed" else entry["verdict"],
            *([diff.old.result_set.describe_row(entry), f"{entry['rows_failed']:,}"] if by_row else []),
        ]
        for entry in entries
    ]
    if rows:
        print()
        header = ["set", "old", "new", "change", "", *(["worst row", "rows past"] if by_row else [])]
        print_table(header, rows, right_aligned=("old", "new", "change", "rows past"))
    omitted = []
    if omitted_count := len(significant) - len(rows):
        omitted.append(f"{format_count(omitted_count, 'more set')} (--top N shows N)")
    if unchanged_count := len(changes) - len(significant):
        omitted.append(f"{format_count(unchanged_count, 'set')} unchanged within the error")
    if omitted:
        print_lines(f"Not shown: {'; '.join(omitted)}.")


def _to_json(diff: DiffResult, by_row: bool, top: int | None) -> dict[str, Any]:
    import polars as pl

    sources = pl.Series([source.name for source in diff.old.result_set.sources], dtype=pl.String)
    columns = ["features", "old", "new", "change", "error", "verdict", "is_residual"]
    columns += ["source", "row", "id", "rows_failed"] if by_row else ["mean_abs_change"]

    def describe_group(group_diff: GroupDiff) -> dict[str, Any]:
        group = group_diff.group
        entries = group_diff.changes[:top].rename({"distance": "mean_abs_change"}).select(columns)
        return {
            "method": group.method,
            "order": group.order,
            "target": group.target,
            "rows": group.rows,
            "limit": group_diff.limit,
            "sets": entries.with_columns(source=sources.gather(entries["source"])) if by_row else entries,
        }

    return {
        "verdict": diff.verdict,
        "by_row": by_row,
        "unit": diff.old.unit,
        "added_features": diff.added_features,
        "removed_features": diff.removed_features,
        "rows_left_out": diff.skipped_row_count,
        "notes": diff.notes,
        "comparisons": list(map(describe_group, diff.group_diffs)),
    }

"""What `synergy diff` does with two populations of rows, or with two decompositions."""

import math
from pathlib import Path
from typing import Any

from synergy_cli.cli.display import create_number_formatter, print_lines, print_table
from synergy_cli.comparison.diff import ChangeThreshold
from synergy_cli.comparison.result_set import open_result_set
from synergy_cli.comparison.unpaired import UnpairedDiff, compare_populations
from synergy_cli.core.errors import format_names
from synergy_cli.core.formatting import format_count
from synergy_cli.decomposition.result import is_decomposition, read_decomposition

STATISTIC_NAMES = {"mean_abs": "mean |value|", "variance_share": "variance share", "h2": "H²", "h2_total": "H²"}


def compare_files(old: str, new: str, threshold: ChangeThreshold) -> UnpairedDiff:
    if is_decomposition(Path(old)) or is_decomposition(Path(new)):
        from synergy_cli.decomposition.diff import compare_decompositions

        return compare_decompositions(read_decomposition(old), read_decomposition(new), threshold)
    with open_result_set([old]) as old_results, open_result_set([new]) as new_results:
        return compare_populations(old_results, new_results, threshold)


def format_verdict(diff: UnpairedDiff) -> str:
    verdict = diff.verdict
    count = format_count(diff.count_verdicts(verdict), "statistic")
    if verdict == "passed":
        return "Passed: nothing changed by more than --max-change."
    if verdict == "failed":
        return f"Failed: {count} changed by more than --max-change, beyond what the sampling of rows explains."
    if not diff.count_verdicts(verdict):
        return "Undecided: not everything can be compared. The rest passes."
    return f"Undecided: for {count} the error interval contains --max-change. Raise it, or use more rows."


def print_diff(diff: UnpairedDiff, top: int) -> None:
    for action, names in (("Added", diff.added_features), ("Removed", diff.removed_features)):
        if names:
            print_lines(f"{action} features: {format_names(names, 40)}")
    for index, comparison in enumerate(diff.comparisons):
        changes = comparison.changes
        entries = changes.filter(changes["is_significant"] | (changes["verdict"] != "passed")).head(top).to_dicts()
        magnitudes = (abs(entry[key]) for entry in entries for key in ("old", "new", "error"))
        format_number = create_number_formatter(max(filter(math.isfinite, magnitudes), default=0))
        print_lines(*([""] if index else []), f"{comparison.title}, limit {comparison.limit:.4g} ({diff.unit})", "")
        rows = [
            [
                " × ".join(entry["features"])
                or ("(the model)" if entry["statistic"] == "h2_total" else "(omitted sets)"),
                STATISTIC_NAMES.get(entry["statistic"], entry["statistic"]),
                format_number(entry["old"]),
                format_number(entry["new"]),
                f"{format_number(entry['change'], '+z')} ± {format_number(entry['error'])}",
                "" if entry["verdict"] == "passed" else entry["verdict"],
            ]
            for entry in entries
        ]
        if rows:
            print_table(["set", "statistic", "old", "new", "change", ""], rows, right_aligned=("old", "new", "change"))
        if omitted_count := len(changes) - len(rows):
            print_lines(f"Not shown: {format_count(omitted_count, 'statistic')}. --format json lists all.")
    if diff.notes:
        print_lines("", *diff.notes)


def to_json(diff: UnpairedDiff, top: int | None) -> dict[str, Any]:
    return {
        "verdict": diff.verdict,
        "unpaired": True,
        "unit": diff.unit,
        "added_features": diff.added_features,
        "removed_features": diff.removed_features,
        "notes": diff.notes,
        "comparisons": [
            item.keys | {"limit": item.limit, "sets": item.changes[:top].drop("is_significant")}
            for item in diff.comparisons
        ],
    }

"""A decomposition in sentences and tables, which the terminal, Markdown and the report page share."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from synergy_cli.core.errors import format_names
from synergy_cli.core.formatting import format_count, format_set_size
from synergy_cli.runner.checks import reporters

DEFAULT_TOP = 10
NAMED_SET_COUNT = 3
LOSS_NAMES = {"squared": "mean squared error", "log": "log loss", "poisson": "mean Poisson deviance"}

type Document = Mapping[str, Any]


@dataclass(frozen=True)
class Table:
    title: str
    header: list[str]
    rows: list[list[str]]
    """The first column is a name, and the others are right-aligned."""


def format_estimate(entry: Document, key: str, is_share: bool = True) -> str:
    """Return the value with its error, to the error's second digit."""
    factor, unit = (100, "%") if is_share else (1, "")
    value, error = factor * entry[key], factor * entry[f"{key}_error"]
    if not value and not error:
        return f"0{unit}"
    decimals = max(1 - math.floor(math.log10(error or abs(value) / 100)), 0)
    decimals = min(decimals, 3) if is_share else decimals
    style = f"z,.{decimals}f" if decimals < 9 else "z.1e"
    return f"{value:{style}}{unit} ± {error:{style}}"


def format_set(entry: Document) -> str:
    return " × ".join(entry["features"])


def judge_loss_increase(entry: Document) -> str:
    increase = entry["loss_increase"]
    return "unclear" if abs(increase) <= entry["loss_increase_error"] else "helps" if increase > 0 else "harms"


def list_sentences(document: Document) -> list[str]:
    """Return the paragraph for a validation report."""
    run, sampling = document["run"], document["sampling"]
    target = "all targets together" if run["spec"]["target"] == "all" else f"'{run['spec']['target']}'"
    sentences = [
        f"Over {format_count(sampling['row_count'], 'row')}, {format_estimate(document, 'h2_total')} of the variance "
        f"of {target} ({run['unit']}) is not additive."
    ]
    significant = [entry for entry in document["sets"] if entry["variance_share"] > entry["variance_share_error"]]
    if strongest := [
        f"{format_set(item)} ({format_estimate(item, 'variance_share')})" for item in significant[:NAMED_SET_COUNT]
    ]:
        # A set with a larger share may lie within its error.
        is_prefix = significant[: len(strongest)] == document["sets"][: len(strongest)]
        sentences.append(
            f"{'The' if is_prefix else 'Of the sets that exceed their error, the'} strongest "
            f"{'interactions are' if strongest[1:] else 'interaction is'} {', '.join(strongest)}."
        )
    for key, text in (("additive", "Additive"), ("unused", "Unused")):
        if document[key]:
            sentences.append(f"{text} on these rows: {format_names(document[key])}.")
    if loss := document.get("loss"):
        sentences.append(
            f"The {LOSS_NAMES[loss['name']]} is {format_estimate(loss, 'full', False)}. It changes by "
            f"{format_estimate(loss, 'main_effects_increase', False)} with main effects only, and by "
            f"{format_estimate(loss, 'pairs_increase', False)} with pairs too."
        )
        if harmful := [format_set(entry) for entry in significant if judge_loss_increase(entry) == "harms"]:
            sentences.append(f"The loss is lower without: {format_names(harmful, NAMED_SET_COUNT)}.")
    if not document["shares_add_up"]:
        sentences.append(
            "The shares don't add up to 100%, as the features are dependent, or the background differs from the rows: "
            f"the covariances make up {format_estimate(document, 'covariance_share')}."
        )
    if sampling["rows_used"] < sampling["row_count"]:
        sentences.append(f"A random sample of {sampling['rows_used']:,} rows was used.")
    if sampling["baselines_per_row"] < sampling["baseline_count"]:
        counts = " to ".join(dict.fromkeys(str(sampling[f"{prefix}baselines_per_row"]) for prefix in ("", "feature_")))
        sentences.append(f"For each row, {counts} of the {sampling['baseline_count']:,} baselines were drawn.")
    for item in document["orders"]:
        if bound := item["max_omitted_share"]:
            sentences.append(f"Unlisted {format_set_size(item['size'])} have at most about {100 * bound:.2g}% each.")
    return sentences


def list_parts(document: Document) -> list[tuple[str, Document, str]]:
    """Return the name, entry and key of each part of the variance."""
    names = {1: "main effects"}
    parts = [
        (names.get(item["size"]) or format_set_size(item["size"]), item, "variance_share")
        for item in document["orders"]
    ]
    others = {
        "fixed_share": "fixed columns",
        "remainder_share": "other interactions",
        "covariance_share": "covariances",
    }
    return parts + [(name, document, key) for key, name in others.items() if key in document]


def rank_features(document: Document) -> list[Document]:
    return sorted(document["features"], key=lambda entry: (-entry["h2"], -entry["variance_share"]))


def list_tables(document: Document, top: int) -> list[Table]:
    loss_header = ["loss increase", "effect"] if "loss" in document else []

    def format_loss(entry: Document) -> list[str]:
        return [format_estimate(entry, "loss_increase", False), judge_loss_increase(entry)] if loss_header else []

    def format_rows(entries: Iterable[Document], keys: tuple[str, str]) -> list[list[str]]:
        return [
            [
                entry.get("name") or format_set(entry),
                *(format_estimate(entry, key) for key in keys),
                *format_loss(entry),
            ]
            for entry in entries
        ]

    parts = [[name, format_estimate(entry, key)] for name, entry, key in list_parts(document)]
    features = format_rows(rank_features(document)[:top], ("h2", "variance_share"))
    tables = [
        Table("Variance by order", ["part", "variance share"], parts),
        Table("Features", ["feature", "H² at any order", "main effect", *loss_header], features),
    ]
    for size in range(2, len(document["orders"]) + 1):
        if entries := [entry for entry in document["sets"] if len(entry["features"]) == size][:top]:
            name = format_set_size(size)
            rows = format_rows(entries, ("variance_share", "h2"))
            tables.append(Table(f"Strongest {name}", [name, "variance share", "H²", *loss_header], rows))
    if "segments" in document:
        header = [document["by"], "rows", "not additive", "strongest interaction", "variance share"]
        header += ["loss", "increase with main effects only"] if loss_header else []
        rows = [_format_segment(segment) for segment in document["segments"]]
        tables.append(Table("Segments", header, [row + [""] * (len(header) - len(row)) for row in rows]))
    return tables


def _format_segment(segment: Document) -> list[str]:
    if "skipped" in segment:
        return [segment["segment"], "", "", segment["skipped"]]
    row = [segment["segment"], f"{segment['sampling']['row_count']:,}", format_estimate(segment, "h2_total")]
    row += [format_set(sets[0]), format_estimate(sets[0], "variance_share")] if (sets := segment["sets"]) else ["", ""]
    return row + [
        format_estimate(segment["loss"], key, False) for key in ("full", "main_effects_increase") if "loss" in segment
    ]


def render_markdown(document: Document, top: int) -> str:
    blocks = [reporters.escape_markdown(" ".join(list_sentences(document)))]
    for table in list_tables(document, top):
        lines = [" | ".join(map(reporters.escape_markdown, row)) for row in (table.header, *table.rows)]
        lines.insert(1, " | ".join(["---", *["---:"] * (len(table.header) - 1)]))
        blocks += [f"### {table.title}", "\n".join(f"| {line} |" for line in lines)]
    if "checks" in document:
        blocks += ["### Checks", reporters.render_markdown(document["checks"]).rstrip()]
    return "\n\n".join(blocks) + "\n"

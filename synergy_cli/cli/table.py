"""Explanations as a table for the terminal: sets by descending magnitude, with signed bars."""

import io
from collections.abc import Iterable
from typing import IO, Any

import numpy as np
from rich.cells import cell_len
from rich.text import Text

from synergy_cli.cli.display import count_decimals, create_console, create_number_formatter
from synergy_cli.core.arrays import Array, Ints
from synergy_cli.core.errors import escape_control_characters
from synergy_cli.core.formatting import format_count, format_row_label
from synergy_cli.core.members import count_members
from synergy_cli.core.top_sets import select_top_sets
from synergy_cli.results.block import ResultBatch, ResultSchema
from synergy_cli.results.formats.base import RecordGetter
from synergy_cli.results.input_values import FeatureDescriber

LOG_UNIT = "log"
"""Values in this unit multiply the output, so each is also shown as a factor."""
MAX_DISPLAYED_SETS = 15
MIN_DISPLAYED_INTERACTIONS = 6
"""This many sets of two or more features are shown even if single features have larger values."""
MAX_BAR_WIDTH = 12
MAX_BASELINE_WIDTH = 100
OMITTED_SETS_NOTES = {
    "zero": "the other selected sets are exactly 0",
    "bounded": "the other selected sets are within ±{max_omitted:.2g}",
    "unknown": "other sets were not estimated",
}
POSITIVE_COLOR, NEGATIVE_COLOR = "dark_orange", "dodger_blue2"


def write_table(
    batches: Iterable[ResultBatch],
    stream: IO[bytes],
    schema: ResultSchema,
    get_record: RecordGetter,
    show_all: bool,
    shows_inputs: bool,
) -> None:
    text = io.TextIOWrapper(stream, "utf-8")
    try:
        console = create_console(text)
        for batch in batches:
            explanations = zip(
                batch.metadata.iter_rows(named=True), batch.entry_offsets, batch.entry_counts, strict=True
            )
            for metadata, offset, count in explanations:
                entries = {name: column[offset + 1 : offset + count] for name, column in batch.entries.items()}
                body = _format_body(metadata, entries, batch, schema, show_all, shows_inputs, console.width)
                with console.capture() as captured:
                    console.print(Text("\n").join([_format_title(metadata, schema), *body, Text()]), soft_wrap=True)
                text.write(captured.get())
            text.flush()
    finally:
        text.detach()


def _format_title(metadata: dict[str, Any], schema: ResultSchema) -> Text:
    source = metadata["source"] if "source" in schema.key_columns else None
    label = escape_control_characters(format_row_label(metadata["row"], metadata["id"], source))
    engine = f", {metadata['engine']} engine" if metadata["engine"] else ""
    return Text.assemble((label, "bold"), f": {metadata['method']}, order {metadata['order']}{engine}")


def _format_body(
    metadata: dict[str, Any],
    entries: dict[str, Array],
    batch: ResultBatch,
    schema: ResultSchema,
    show_all: bool,
    shows_inputs: bool,
    width: int,
) -> list[Text]:
    if metadata["status"] == "failed":
        return [Text(escape_control_characters(f"  Failed. {metadata['message']}"))]
    significant = np.flatnonzero(abs(entries["value"]) > entries["error"])
    displayed = _select_displayed_sets(entries, significant, batch.get_members(schema.order), show_all)
    unconfirmed: Ints = np.empty(0, np.intp)
    if show_all and metadata["engine"] == "sampled" and metadata["status"] == "unconverged":
        ranked = select_top_sets(entries["value"])
        unconfirmed = ranked[~np.isin(ranked, significant) & (entries["value"][ranked] != 0)]
        displayed = np.append(displayed, unconfirmed)
    quantity = f"{schema.unit} of {metadata['target']}".replace("model output of", "output")
    if "target" not in schema.categories:  # Each text has its own, such as an answer.
        token = f" ({metadata['token']})" if metadata.get("token") else ""
        quantity = schema.unit if metadata["target"] == "cosine" else f"{schema.unit} of '{metadata['target']}'{token}"
    elif len(schema.categories["target"]) > 1:
        quantity = f"{schema.unit} for {metadata['target']}"
    baseline, prediction = (
        f"{score:.6g} ({_format_factor(score)})" if schema.unit == LOG_UNIT else f"{score:.6g}"
        for score in (metadata["baseline_prediction"], metadata["prediction"])
    )
    body = [Text(escape_control_characters(f"  {quantity}: {baseline} at the baseline, {prediction} here"))]
    if len(displayed):
        describer = batch.inputs.describer if batch.inputs else FeatureDescriber({}, {}, schema.display.display_names)
        row = batch.inputs.get_row(metadata) if batch.inputs and shows_inputs else {}
        set_names = batch.get_set_names(schema.order, entries["set"][displayed])
        sets = [[describer.describe_feature(name, row) for name in names] for names in set_names]
        body += _format_bars(
            [escape_control_characters(" × ".join(item.format_label() for item in features)) for features in sets],
            {name: column[displayed] for name, column in entries.items()},
            width,
            shows_factors=schema.unit == LOG_UNIT,
        )
        if len(unconfirmed):
            body.insert(-len(unconfirmed), Text("  unconfirmed:", "dim"))
        body += _wrap_baseline(describer.format_baseline([item for features in sets for item in features]), width)
    notes = [] if metadata["residual"] is None else [f"residual {metadata['residual']:.2g}"]
    if omitted_count := len(significant) + len(unconfirmed) - len(displayed):
        notes.append(f"{format_count(omitted_count, 'weaker set')} (--top N shows N)")
    if insignificant_count := len(entries["value"]) - len(significant) - len(unconfirmed):
        notes.append(f"{format_count(insignificant_count, 'set')} at 0 within the error")
    if omitted_sets := metadata.get("omitted_sets"):
        notes.append(OMITTED_SETS_NOTES[omitted_sets].format_map(metadata))
    if (unexplained := metadata.get("unexplained_variance")) is not None:
        notes.append(f"the search leaves {unexplained:.0%} of the variance unexplained")
    if metadata["status"] == "unconverged":
        notes.append("unconverged")
    return [*body, Text("  " + "; ".join(notes), "dim")] if notes else body


def _wrap_baseline(labels: list[str], width: int) -> list[Text]:
    """Break lines only between labels."""
    lines = ["  baseline:"]
    for label in map(escape_control_characters, labels):
        if cell_len(lines[-1]) + cell_len(label) + 2 > min(width, MAX_BASELINE_WIDTH):
            lines.append("   ")
        lines[-1] += f" {label},"
    return [Text("\n".join(lines).removesuffix(","), "dim")] if labels else []


def _format_factor(log_value: float) -> str:
    with np.errstate(over="ignore"):
        return f"{np.exp(log_value):#.4g}"


def _select_displayed_sets(entries: dict[str, Array], significant: Ints, members: Ints, show_all: bool) -> Ints:
    ranked = significant[select_top_sets(entries["value"][significant])]
    is_interaction = count_members(members[entries["set"][ranked]]) > 1
    is_reserved = is_interaction & (np.cumsum(is_interaction) <= MIN_DISPLAYED_INTERACTIONS)
    fits = np.cumsum(~is_reserved) <= MAX_DISPLAYED_SETS - is_reserved.sum()
    displayed: Ints = ranked[show_all | is_reserved | fits]
    return displayed


def _format_bars(names: list[str], entries: dict[str, Array], width: int, shows_factors: bool) -> list[Text]:
    max_magnitude = float(abs(entries["value"]).max())
    format_number = create_number_formatter(max_magnitude)
    columns = [[format_number(value, "+") for value in entries["value"]]]
    if entries["error"].max() >= 10.0 ** -count_decimals(max_magnitude) / 2:
        columns.append([f"± {format_number(error)}" for error in entries["error"]])
    if shows_factors:
        columns.append([f" ×{_format_factor(value)}" for value in entries["value"]])
    if "total" in entries:
        columns.append([f" total {format_number(total, '+')}" for total in entries["total"]])
    numbers = [
        " ".join(cell.rjust(max(map(len, column))) for cell, column in zip(row, columns, strict=True))
        for row in zip(*columns, strict=True)
    ]
    free_width = width - len(numbers[0]) - 7
    name_width = min(max(map(cell_len, names)), max(free_width - 8, 10))
    bar_width = int(np.clip((free_width - name_width) // 2, 2, MAX_BAR_WIDTH))
    lines = []
    for name, number, value in zip(names, numbers, entries["value"], strict=True):
        full_blocks, half_blocks = divmod(max(round(2 * bar_width * abs(value) / max_magnitude), 1), 2)
        negative = ("▐" * half_blocks + "█" * full_blocks if value < 0 else "").rjust(bar_width)
        positive = "" if value < 0 else "█" * full_blocks + "▌" * half_blocks
        padding = " " * (name_width - cell_len(name)) if cell_len(name) <= name_width else "\n  " + " " * name_width
        bar = (negative, NEGATIVE_COLOR), ("│", "dim"), (positive, POSITIVE_COLOR)
        lines.append(Text.assemble(f"  {name}{padding}  {number}  ", *bar))
    return lines

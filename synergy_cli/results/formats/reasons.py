"""Reason codes: each explanation's strongest adverse and favourable sets, as sentences or as JSON."""

from collections.abc import Iterable, Iterator, Mapping
from typing import IO, Any

import numpy as np

from synergy_cli.core.errors import escape_control_characters
from synergy_cli.core.formatting import format_row_label
from synergy_cli.core.top_sets import select_top_sets
from synergy_cli.results.block import ResultBatch, ResultSchema
from synergy_cli.results.formats.base import OutputFormat, RecordGetter, dump_json
from synergy_cli.results.input_values import FeatureDescriber, FeatureValue, format_input

DIRECTIONS = ("adverse", "favourable")
DOCUMENT_HEADER = {"format": "synergy-reasons", "version": 1}
SCORE_NAMES = {"model output": "prediction", "log": "log of the prediction"}
METADATA_KEYS = ("method", "order", "target", "prediction", "baseline_prediction", "status", "message")


def iter_reasons(batches: Iterable[ResultBatch], schema: ResultSchema) -> Iterator[dict[str, Any]]:
    """Yield the JSON object of each explanation."""
    options = schema.display
    for batch in batches:
        describer = batch.inputs.describer if batch.inputs else FeatureDescriber({}, {}, options.display_names)
        explanations = zip(batch.metadata.iter_rows(named=True), batch.entry_offsets, batch.entry_counts, strict=True)
        for metadata, offset, count in explanations:
            document = {key: metadata[key] for key in (*schema.key_columns, *METADATA_KEYS)} | {"unit": schema.unit}
            entries = {name: column[offset + 1 : offset + count] for name, column in batch.entries.items()}
            row = batch.inputs.get_row(metadata) if batch.inputs and count > 1 else {}
            adverse_values = entries["value"] if options.adverse == "higher" else -entries["value"]
            for direction, values in zip(DIRECTIONS, (adverse_values, -adverse_values), strict=True):
                if options.reasons in (direction, "both"):
                    significant = np.flatnonzero(values > entries["error"])
                    selected = significant[select_top_sets(values[significant])[: options.max_reasons]]
                    document[direction] = [
                        _build_reason([describer.describe_feature(name, row) for name in names], value, error, document)
                        for names, value, error in zip(
                            batch.get_set_names(schema.order, entries["set"][selected]),
                            entries["value"][selected].tolist(),
                            entries["error"][selected].tolist(),
                            strict=True,
                        )
                    ]
            yield document


def _build_reason(
    features: list[FeatureValue], value: float, error: float, document: Mapping[str, Any]
) -> dict[str, Any]:
    *others, last = map(_format_clause, features)
    clauses = f"{', '.join(others)} and {last}" if others else last
    link = ", which" if features[-1].values else ""
    verb = ("raise" if value > 0 else "lower") + ("" if others else "s")
    amount = _format_number(abs(value)) + (f" ± {error:.2g}" if error > abs(value) / 100 else "")
    effect = f"together {verb} {_name_score(document)} by a further" if others else f"{verb} {_name_score(document)} by"
    return {
        "features": [{"feature": item.feature, "name": item.name, **item.values} for item in features],
        "value": value,
        "error": error,
        "sentence": f"{clauses}{link} {effect} {amount}.",
    }


def _format_clause(feature: FeatureValue) -> str:
    if not feature.values:
        return f"'{feature.name}'"
    baseline = f" rather than {format_input(feature.values['baseline'])}" if "baseline" in feature.values else ""
    return f"{feature.name} is {format_input(feature.values['value'])}{baseline}"


def _name_score(document: Mapping[str, Any]) -> str:
    return "the " + SCORE_NAMES.get(document["unit"], str(document["unit"]))


def _format_number(number: float) -> str:
    return f"{number:,.0f}" if 1000 <= abs(number) < 1e15 else f"{number:z.3g}"


def write_sentences(batches: Iterable[ResultBatch], stream: IO[bytes], schema: ResultSchema, _: RecordGetter) -> None:
    for batch in batches:
        lines = (line for document in iter_reasons([batch], schema) for line in _iter_lines(document, schema))
        stream.write("".join(f"{escape_control_characters(line)}\n" for line in lines).encode())
        stream.flush()


def _iter_lines(document: Mapping[str, Any], schema: ResultSchema) -> Iterator[str]:
    label = format_row_label(document["row"], document.get("id"), document.get("source"))
    label += f", by {document['method']}" if len(schema.categories["method"]) > 1 else ""
    if document["status"] == "failed":
        yield from (f"{label} failed. {document['message']}", "")
        return
    has_targets = len(schema.categories.get("target", "any")) > 1 and document["target"] != "cosine"
    target = f" for {document['target']}" if has_targets else ""
    prediction, baseline = (_format_number(document[key]) for key in ("prediction", "baseline_prediction"))
    yield f"{label}: {_name_score(document)}{target} is {prediction}, and {baseline} at the baseline."
    for direction in (direction for direction in DIRECTIONS if direction in document):
        yield f"  {direction.capitalize()}:" + ("" if document[direction] else " none.")
        yield from (f"    {rank}. {reason['sentence']}" for rank, reason in enumerate(document[direction], 1))
    yield ""


def write_document(batches: Iterable[ResultBatch], stream: IO[bytes], schema: ResultSchema, _: RecordGetter) -> None:
    stream.write(dump_json(DOCUMENT_HEADER | {"adverse": schema.display.adverse})[:-1].encode() + b', "rows": [')
    for index, document in enumerate(iter_reasons(batches, schema)):
        stream.write(f"{',' if index else ''}\n{dump_json(document)}".encode())
    stream.write(b"\n]}\n")


def write_lines(batches: Iterable[ResultBatch], stream: IO[bytes], schema: ResultSchema, _: RecordGetter) -> None:
    for batch in batches:
        stream.write("".join(f"{dump_json(document)}\n" for document in iter_reasons([batch], schema)).encode())
        stream.flush()


SENTENCE_FORMAT, JSON_FORMAT, JSONL_FORMAT = (
    OutputFormat(write=write) for write in (write_sentences, write_document, write_lines)
)

from collections.abc import Iterator
from math import comb
from pathlib import Path
from typing import Annotated, Any

import typer

from synergy_cli.cli.display import print_json, print_table
from synergy_cli.cli.options import FormatOption
from synergy_cli.core.errors import format_names
from synergy_cli.core.formatting import format_count


def run_command(
    model: Annotated[Path, typer.Argument(help="The ONNX file, or its directory.")], format: FormatOption = "table"
) -> None:
    """Show a model's inputs and outputs, which engines apply to it, and which features can interact.

    Example: synergy inspect model.onnx
    """
    from synergy_cli.inspection.model_summary import summarize_model
    from synergy_cli.inspection.text_model import apply_directory_labels
    from synergy_cli.model.loader import load_model

    summary = summarize_model(apply_directory_labels(load_model(model), model))
    if format == "json":
        print_json(summary)
    else:
        print_table(["", ""], _iter_rows(summary))


def _iter_rows(summary: dict[str, Any]) -> Iterator[tuple[str, str]]:
    from synergy_cli.model.signature import CACHE_PREFIX

    if summary["kind"]:
        yield from _iter_text_rows(summary["kind"], summary["score"], summary["text"])
    cache_count = sum(item["name"].startswith(CACHE_PREFIX) for item in summary["inputs"])
    for item in (item for item in summary["inputs"] if not item["name"].startswith(CACHE_PREFIX)):
        batch_axis = [] if item["batch"] == 0 else [item["batch"] or "rows"]
        shape = [*batch_axis, *(length or "any" for length in item["shape"])]
        yield "input", f"{item['name']}: {item['type']} [{format_names(shape)}]"
    if cache_count:
        yield "cache", f"{cache_count} inputs, and their outputs"
    if not summary["score"]:
        feature_names = format_names(summary["feature_names"] or [], 40)
        yield "features", feature_names or "not named; a file's columns are taken in its order"
    for output in (
        output for output in summary["outputs"] if not (cache_count and output["name"].startswith("present"))
    ):
        note = ": a hidden state, which has no classes" if output["is_hidden_state"] else ""
        yield "output", output["name"] + (note if output["is_scores"] else ": no scores, so it can't be explained")
        if "refusal" in output:
            yield "  trial", f"On made-up rows: {output['refusal']}"
        elif "targets" in output:
            yield from _iter_output_rows(output)
            if output["structure"]:
                yield from _iter_structure_rows(output["structure"])


def _iter_text_rows(kind: str, score: str | None, text: dict[str, Any]) -> Iterator[tuple[str, str]]:
    yield "kind", kind
    yield "tokenizer", text["tokenizer"] or "none beside the model; set `tokenizer`"
    if score:
        yield "score", f"{score}, from the output {text['output']}; run it with --score {score}"
    if "refusal" in text:
        yield "  trial", f"On a made-up text: {text['refusal']}"
    for key in ("baseline", "pooling", "labels", "max_tokens"):
        if value := text.get(key):
            yield f"  {key}", format_names(value) if key == "labels" else str(value)
    if text.get("batched") is False:
        yield "  speed", "It is run one text at a time, as a batch would change its scores."
    elif "reuses_prefixes" in text:
        slow = "Each coalition runs in full. An export with a cache and position ids is several times faster."
        yield "  speed", "Coalitions share their prefixes through the cache." if text["reuses_prefixes"] else slow


def _iter_output_rows(output: dict[str, Any]) -> Iterator[tuple[str, str]]:
    if len(output["targets"]) > 1:
        yield "  classes" if output["has_classes"] else "  columns", format_names(output["targets"])
    yield "  scales", f"margin ({output['unit']}, the default), output" if "margin" in output["scales"] else "output"
    if output["takes_text"]:
        yield "  texts", "It takes token ids. Gradient methods need `tokenizer`, and move the embeddings."
    if not output["batched"]:
        yield "  speed", "It must be run one row at a time, which is slow."
    for engine, unsupported_reason in sorted(output["engines"].items(), key=lambda item: item[1] is not None):
        methods = [name for name, default_engine in output["methods"].items() if default_engine == engine]
        usage = f"the default for {', '.join(methods)}" if methods else "applies"
        yield f"  {engine} engine", f"no. {unsupported_reason}" if unsupported_reason else usage


def _iter_structure_rows(structure: dict[str, Any]) -> Iterator[tuple[str, str]]:
    terms = (
        f"{item['count']:,} {item['kind']} in {format_count(item['feature_count'], 'feature')}"
        for item in structure["terms"]
    )
    yield "  terms", f"{', '.join(terms) or 'none'}, on scale {structure['scale']}"
    yield "  unused", format_names(structure["unused"], 40) or "none"
    yield "  additive", format_names(structure["additive"], 40) or "none"
    count, possible_count = structure["pair_count"], comb(structure["feature_count"], 2)
    if count is None:
        pairs = "too many to list"
    elif 0 < count < possible_count:
        names = format_names(map(" × ".join, structure["pairs"] or ()))
        pairs = f"{count:,} of {possible_count:,}: {names or 'too many to list'}"
    else:
        pairs = f"all {format_count(count, 'pair')}" if count else "no pair"
    yield "  can interact", pairs
    yield "  largest order", f"at most {structure['max_order']:,}"

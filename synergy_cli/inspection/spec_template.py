"""A spec template for a model and its rows, which states each default that affects the values."""

import json
import os
import re
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

from synergy_cli.core.arrays import count_rows
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.data.model_directory import TOKENIZER, resolve_model_directory
from synergy_cli.data.tabular.dataset import TabularDataset
from synergy_cli.data.text.model_kind import QUESTION_ANSWERING_MODEL
from synergy_cli.inspection.text_model import open_proposed_job
from synergy_cli.model.directory import find_sidecar_file
from synergy_cli.model.loader import ModelFile, load_model
from synergy_cli.model.outputs import list_outputs
from synergy_cli.runner.job import open_job
from synergy_cli.spec.schema import BASELINE_NAMES, Spec

MASK_INPUTS = ("attention_mask", "token_type_ids", "position_ids")
SUGGESTED_ROWS = 10
HEADER = "# Run it with `synergy run`. Paths are relative to this file. `synergy run -h` has all keys."
SCORE_COMMENTS = {
    "answer": "The log-probability of `answer` or `answer_column`, or else of the model's own next token.",
    "cosine": "The similarity of the two texts' embeddings.",
    "token": "The logit at the predicted position. `target` may name a word, a token index, a label or WORD:LABEL.",
}


def render_spec_template(spec: Spec, output_directory: Path | None) -> str:
    """Render the YAML. Paths are relative to `output_directory`, or absolute if it is None."""
    file = load_model(Path(spec.model))
    if resolve_model_directory(spec).tokenizer or (spec.inputs is None and find_sidecar_file(file.paths[0], TOKENIZER)):
        return "\n".join(_iter_text_lines(spec, file, output_directory)) + "\n"
    if spec.inputs is None:
        raise SynergyError("No inputs were given. Set --inputs to a table of rows, or --tokenizer for a text model.")
    score_outputs = [output.name for output in list_outputs(file.proto) if output.is_scores]
    fixed = spec.fixed or [item.name for item in file.inputs if item.name in MASK_INPUTS]
    output_name = spec.model_output or next(iter(score_outputs), None)
    spec = spec.model_copy(update={"baseline": "median"} if spec.baseline is None else {})
    job = open_job(spec.model_copy(update={"model_output": output_name, "fixed": fixed, "target": "all", "order": 1}))
    dataset, model = job.dataset, job.planner.model
    if not isinstance(dataset, TabularDataset) or dataset.is_single_pass:
        raise SynergyError("init needs `inputs` to be tables or arrays in files. Save the rows, and pass the file.")
    groups, layout = dataset.groups, dataset.layout
    is_single_row = sum(map(count_rows, islice(dataset.reader.iter_sample(), 2))) < 2 and spec.baseline == "median"

    def iter_lines() -> Iterator[str]:
        yield HEADER
        yield f"model: {_format_yaml(_relocate_path(spec.model, output_directory))}"
        yield f"inputs: {_format_yaml(_relocate_path(spec.inputs, output_directory))}"
        yield f"# rows: 0:{SUGGESTED_ROWS}"
        for key in ("id", "expected_output", "decimal", "encoding"):
            if value := getattr(spec, key):
                yield f"{key}: {_format_yaml(value)}"
        if spec.header is not None:
            yield f"header: {json.dumps(spec.header)}"
        yield "\n# What each row is compared with: zeros, mean, median, or a file with one or more rows."
        yield f"baseline: {_format_yaml('zeros' if is_single_row else _relocate_path(spec.baseline, output_directory))}"
        if layout.column_indices:
            yield f"\n# The model's columns, by index from 0.\nfeatures: {list(layout.column_indices)}"
        elif layout.has_names:
            warning = " The model doesn't name them, so check that." if layout.order_source else ""
            yield f"\n# The model's columns, in the order that it was trained on.{warning}\nfeatures:"
            yield from (f"  - {_format_yaml(name)}" for name in layout.names)
        if groups:
            yield "\n# Columns that act as one feature, such as those of a one-hot code.\ngroups:"
            yield from (f"  {_format_yaml(name)}: {_format_yaml(columns)}" for name, columns in groups.items())
        elif not spec.groups_one_hot:
            yield "\ngroups: none"
        if fixed:
            yield f"\n# These keep the row's value, and are no features.\nfixed: {_format_yaml(fixed)}"
        if len(score_outputs) > 1:
            yield f"\n# One of: {_format_choices(score_outputs)}.\nmodel_output: {_format_yaml(model.output_name)}"
        if model.column_metadata.no_prediction_reason:
            yield f"\n# all, or one of: {_format_choices(model.columns)}.\ntarget: all"
        elif len(model.columns) > 1:
            target = model.columns[1] if model.has_classes and len(model.columns) == 2 else "predicted"
            yield f"\n# predicted (each row's largest), all, or one of: {_format_choices(model.columns)}."
            yield f"target: {_format_yaml(target)}"
        scales = f"margin is the {model.unit}; output is after the sigmoid, softmax or exponential."
        yield f"\n# {scales if model.margin else 'The model has no margin. The scales are output, log and logit.'}"
        yield f"scale: {model.scale}"
        yield "\n# `synergy methods` lists the others. The order is the size of the largest sets."
        yield f"method: shapley-taylor\norder: {min(len(dataset.features), 2)}"

    return "\n".join(iter_lines()) + "\n"


def _iter_text_lines(spec: Spec, file: ModelFile, output_directory: Path | None) -> Iterator[str]:
    job, dataset = open_proposed_job(spec, file)
    resolved, model = dataset.spec, job.planner.model

    def iter_keys(*keys: str) -> Iterator[str]:
        yield from (f"{key}: {_format_yaml(value)}" for key in keys if (value := getattr(resolved, key)))

    yield HEADER
    yield f"model: {_format_yaml(_relocate_path(spec.model, output_directory))}  # {dataset.model_kind.name}"
    for key, value in (("tokenizer", spec.tokenizer and str(spec.tokenizer)), ("inputs", spec.inputs)):
        if value:
            yield f"{key}: {_format_yaml(_relocate_path(value, output_directory))}"
    yield from iter_keys("text", "text_column", "id", "encoding", "template", "fixed")
    if spec.header is not None:
        yield f"header: {json.dumps(spec.header)}"
    if spec.groups:
        yield f"groups: {json.dumps(spec.groups)}"
    if resolved.score:
        yield f"\n# {SCORE_COMMENTS[resolved.score]}"
        yield from iter_keys("score", "answer", "answer_column", "pooling")
    elif len(model.columns) > 1:
        yield f"\n# predicted (each row's largest), all, or one of: {_format_choices(model.columns)}."
        yield f"target: {_format_yaml(model.columns[1] if len(model.columns) == 2 else 'predicted')}"
    if spec.model_output or dataset.model_kind is QUESTION_ANSWERING_MODEL:
        yield f"model_output: {_format_yaml(dataset.output_name)}"
    yield f"\n# The features: words, tokens, sentences or lines.\nsplit: {spec.split or 'words'}"
    yield "\n# What happens to an absent feature: remove, or the tokenizer's mask, pad or unk token in its place."
    yield f"baseline: {resolved.baseline}"
    yield "\n# `synergy methods` lists the others. The order is the size of the largest sets."
    yield "method: shapley-taylor\norder: 2"


def _relocate_path(value: Any, output_directory: Path | None) -> Any:
    if isinstance(value, list):
        return [_relocate_path(item, output_directory) for item in value]
    if value in BASELINE_NAMES or not (Path(value).exists() or "*" in str(value)):
        return value
    return os.path.relpath(value, output_directory) if output_directory else str(Path(value).absolute())


def _format_yaml(value: Any) -> str:
    if isinstance(value, list):
        return f"[{', '.join(map(_format_yaml, value))}]"
    is_plain = re.fullmatch(r"[A-Za-z_./][\w./ -]*(?<! )", value) and value != "null"
    return str(value) if is_plain else json.dumps(value, ensure_ascii=not value.isprintable())


def _format_choices(names: Sequence[str]) -> str:
    return format_names(map(_format_yaml, names))

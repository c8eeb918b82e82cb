"""A model's inputs and outputs, and the engines and methods that support it, determined without any data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Tensors, flatten_rows, join_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.data.tabular.column_mapping import get_model_column_names, list_element_names
from synergy_cli.data.text.model_inputs import Padding, TextInputBuilder, assign_roles
from synergy_cli.engines.planner import Planner
from synergy_cli.inspection.structure_summary import summarize_structure
from synergy_cli.inspection.text_model import summarize_text_model
from synergy_cli.methods.base import GradientMethod
from synergy_cli.methods.registry import METHODS
from synergy_cli.model.analysis import embeddings
from synergy_cli.model.loader import ModelFile
from synergy_cli.model.outputs import list_outputs
from synergy_cli.model.session import Session
from synergy_cli.model.signature import InputSpec
from synergy_cli.runner.job import create_planner
from synergy_cli.spec.schema import Spec

VALIDATION_ROW_COUNT = 8
DEFAULT_SEQUENCE_LENGTH, DEFAULT_IMAGE_SIDE = 8, 224
"""The lengths assumed for dynamic axes."""

type UnsupportedReasons = dict[str, dict[str, str | None]]
"""Method → engine → the reason that the engine doesn't support it, or None."""


def summarize_model(file: ModelFile) -> dict[str, Any]:
    """Return the document of `inspect --format json`."""
    inputs = [
        {
            "name": item.name,
            "type": "string" if item.dtype.hasobject else item.dtype.name,
            "shape": item.shape,
            "batch": item.batch_size,
        }
        for item in file.inputs
    ]
    text = summarize_text_model(file) if _find_text_input_builder(file) else {"kind": None, "score": None}
    outputs = [
        {"name": output.name, "is_scores": output.is_scores, "is_hidden_state": output.is_hidden_state}
        | (
            _summarize_output(file, output.name)
            if output.is_scores and not (text["score"] or output.is_hidden_state)
            else {}
        )
        for output in list_outputs(file.proto)
    ]
    if not any("targets" in output for output in outputs) and "batched" not in text:
        Session(file.proto, optimize=False)  # raises if the cause is that onnxruntime can't load the model
    names = get_model_column_names(file.inputs, file.feature_names)
    structure = next((output["structure"] for output in outputs if output.get("structure")), None)
    return {
        "model": file.name,
        "sha256": file.sha256,
        "kind": text.pop("kind"),
        "score": text.pop("score"),
        "text": text or None,
        "inputs": inputs,
        "feature_names": names,
        "outputs": outputs,
        "structure": structure,
    }


def _summarize_output(file: ModelFile, output_name: str) -> dict[str, Any]:
    tensors: Tensors = {item.name: _create_validation_input(item, sorted(file.vocabulary)) for item in file.inputs}
    if text_builder := _find_text_input_builder(file):
        token_ids = tensors[text_builder.ids_name]
        tensors = join_rows([text_builder.build_row(ids, np.zeros(len(ids), int)) for ids in token_ids])
    spec = Spec(model=file.name, inputs="-", baseline="zeros", model_output=output_name, method=[*METHODS])
    try:
        planner = _create_single_target_planner(spec, file, tensors)
    except SynergyError as error:
        return {"refusal": str(error)}
    model = planner.model
    reasons = _list_unsupported_reasons(planner, text_builder.ids_name if text_builder else None)
    if text_builder:
        reasons |= _list_embedding_reasons(spec, file, text_builder.ids_name, tensors)
    return {
        "takes_text": text_builder is not None,
        "targets": model.columns,
        "has_classes": model.has_classes,
        "scales": ["margin", "output"] if model.margin else ["output"],
        "unit": model.unit,
        "batched": not (model.session and model.session.is_row_by_row),
        "engines": reasons["integrated-gradients"] | reasons["shapley-taylor"],
        "methods": {
            method: next((engine for engine, reason in by_engine.items() if reason is None), None)
            for method, by_engine in reasons.items()
        },
        "structure": None
        if text_builder
        else summarize_structure(model, _create_active_row(tensors, None), _name_elements(file, tensors)),
    }


def _name_elements(file: ModelFile, tensors: Tensors) -> Sequence[str]:
    """Return the model's own column names, or else those that a run gives to an array's columns."""
    generated = list_element_names(tuple(replace(item, shape=tensors[item.name].shape[1:]) for item in file.inputs))
    names = get_model_column_names(file.inputs, file.feature_names)
    return names if names and len(names) == len(generated) else generated


def _create_single_target_planner(spec: Spec, file: ModelFile, tensors: Tensors) -> Planner:
    """Every output accepts `target: all`, but the engines' limits shrink with the number of targets."""
    context = create_planner(spec.model_copy(update={"target": "all"}), file, tensors).context
    target = context.model.columns[0] if context.model.column_metadata.no_prediction_reason else "predicted"
    return Planner(replace(context, spec=spec.model_copy(update={"target": target})))


def _find_text_input_builder(file: ModelFile) -> TextInputBuilder | None:
    """Return None unless the inputs are token ids, optionally with a mask, type ids and positions."""
    try:
        inputs_by_role = assign_roles(file.inputs)
    except SynergyError:
        return None
    ids_name = inputs_by_role["ids"].name
    is_text = ids_name == "input_ids" or embeddings.find_table_shape(file.proto, ids_name)
    return TextInputBuilder(inputs_by_role, Padding()) if is_text else None


def _list_unsupported_reasons(planner: Planner, token_input: str | None) -> UnsupportedReasons:
    row = _create_active_row(planner.context.probes, token_input)
    method_orders = planner.list_method_orders(row.feature_count)
    return {item.method.name: planner.get_unsupported_reasons(row, item) for item in method_orders}


def _list_embedding_reasons(spec: Spec, file: ModelFile, ids_name: str, tensors: Tensors) -> UnsupportedReasons:
    """List the reasons for the gradient methods, which run on the subgraph after the embedding lookup."""
    methods = [name for name, method in METHODS.items() if isinstance(method, GradientMethod)]
    spec = spec.model_copy(update={"method": methods})
    try:
        split = embeddings.split_at_embedding(file.proto, ids_name)
        planner = _create_single_target_planner(spec, replace(file, proto=split.proto), split.embed_tokens(tensors))
    except SynergyError as error:
        return {name: {"path": str(error)} for name in methods}
    return _list_unsupported_reasons(planner, split.embedding_name)


def _create_validation_input(input_spec: InputSpec, vocabulary: list[str]) -> Array:
    """Create synthetic rows. The first is all zeros, and the second differs from it in every element."""
    default_length = DEFAULT_IMAGE_SIDE if len(input_spec.shape) > 2 else DEFAULT_SEQUENCE_LENGTH
    shape = (VALIDATION_ROW_COUNT, *(length or default_length for length in input_spec.shape))
    dtype, rng = input_spec.dtype, np.random.default_rng(0)
    if dtype.hasobject:
        values = rng.choice(np.array([text for text in vocabulary if text] or ["a"], object), shape)
    else:
        values = rng.uniform(0.1, 1, shape) if dtype.kind == "f" else np.ones(shape)
    values[0] = "" if dtype.hasobject else 0
    return values.astype(dtype)


def _create_active_row(tensors: Tensors, token_input: str | None) -> InputBatch:
    """Pair row 1 of `tensors` with baseline row 0. The features are all elements, or `token_input`'s first tokens."""
    offsets = np.cumsum([flatten_rows(tensor).shape[1] for tensor in tensors.values()])
    feature_count = int(offsets[-1])
    feature_index = dict(zip(tensors, np.split(np.arange(feature_count), offsets[:-1]), strict=True))
    if token_input:
        tokens = np.arange(tensors[token_input].shape[1])
        feature_count = min(len(tokens), DEFAULT_SEQUENCE_LENGTH)
        feature_index = {name: np.full(len(indices), FIXED) for name, indices in feature_index.items()}
        token_width = len(feature_index[token_input]) // len(tokens)
        feature_index[token_input] = np.where(tokens < feature_count, tokens, FIXED).repeat(token_width)
    features = tuple(map(str, range(feature_count)))
    batch = InputBatch(features, feature_index, tensors, np.arange(VALIDATION_ROW_COUNT), {}, np.ones(1))
    return replace(batch.take_rows(slice(1, 2)), baselines=batch.take_rows(slice(1)).rows)

"""Recognise the kind of a text model from its outputs and its config.json."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from synergy_cli.data.text.model_inputs import assign_roles
from synergy_cli.model.analysis import embeddings
from synergy_cli.model.loader import ModelFile
from synergy_cli.model.outputs import choose_output, drop_unread_inputs, list_outputs
from synergy_cli.model.signature import InputSpec
from synergy_cli.spec.schema import Spec

MIN_HIDDEN_SIZE = 32
"""A narrower output without a token axis may have the embeddings' width by coincidence."""
DEFAULT_OUTPUTS = ("start_logits", "sentence_embedding", "text_embeds", "last_hidden_state", "token_embeddings")
"""In order of preference. A pooler's output is trained for next-sentence prediction, not for similarity."""


@dataclass(frozen=True)
class ModelKind:
    name: str
    score: str | None
    """The value of `score` that explains it."""


UNKNOWN = ModelKind("text model", None)
CLASSIFIER = ModelKind("classifier", None)
EMBEDDING_MODEL = ModelKind("embedding model", "cosine")
LANGUAGE_MODEL = ModelKind("language model", "answer")
MASKED_LANGUAGE_MODEL = ModelKind("masked language model", "token")
QUESTION_ANSWERING_MODEL = ModelKind("question answering model", "token")
TAGGER = ModelKind("tagger", "token")


def recognize_model(file: ModelFile | None, spec: Spec, config: Mapping[str, Any]) -> tuple[ModelKind, str]:
    """Return the model's kind, and the name of the output to explain."""
    if file is None:
        return UNKNOWN, "output"
    output_name = _choose_text_output(file, spec.model_output, spec.score)
    ids = assign_roles(drop_unread_inputs(file, output_name, ()).inputs)["ids"]
    return _detect_model_kind(file, ids, output_name, config), output_name


def _choose_text_output(file: ModelFile, name: str | None, score: str | None) -> str:
    """Return the output `name`, or the one that `score` or the model's kind calls for."""
    outputs = [output for output in list_outputs(file.proto) if output.is_scores]
    hidden_names = [output.name for output in outputs if output.is_hidden_state]
    head_names = [output.name for output in outputs if not output.is_hidden_state]
    names = (hidden_names if score == "cosine" else head_names) or hidden_names
    return choose_output(file.proto, name or next((item for item in DEFAULT_OUTPUTS if item in names), None)).name


def _detect_model_kind(file: ModelFile, ids: InputSpec, output_name: str, config: Mapping[str, Any]) -> ModelKind:
    if output_name in ("start_logits", "end_logits"):
        return QUESTION_ANSWERING_MODEL
    if choose_output(file.proto, output_name).is_hidden_state:
        return EMBEDDING_MODEL
    architecture, shape = get_architecture(config), _get_output_shape(file, output_name)
    table_shape = embeddings.find_table_shape(file.proto, ids.name)
    vocabulary_size, hidden_size = table_shape or (config.get("vocab_size"), config.get("hidden_size"))
    is_per_token, width = len(shape) == 3 and shape[1] == ids.shape[0], shape[-1] if shape else None
    has_logits = "logit" in output_name or "Classification" in architecture
    if not has_logits and width and width == hidden_size and (is_per_token or width >= MIN_HIDDEN_SIZE):
        return EMBEDDING_MODEL
    if is_per_token or not shape:
        if architecture.endswith("ForMaskedLM"):
            return MASKED_LANGUAGE_MODEL
        if architecture.endswith(("ForCausalLM", "LMHeadModel")) or (width and width == vocabulary_size):
            return LANGUAGE_MODEL
        if architecture.endswith("ForTokenClassification") or (is_per_token and has_logits):
            return TAGGER
    is_classifier = has_logits and len(shape) == 2 and width and width != ids.shape[0]
    return CLASSIFIER if is_classifier or "ForSequenceClassification" in architecture else UNKNOWN


def get_architecture(config: Mapping[str, Any]) -> str:
    """Return the class that transformers saved the model from, or ""."""
    names = config.get("architectures")
    return str(names[0]) if isinstance(names, list) and names else ""


def has_token_axis(file: ModelFile, output_name: str, default: bool) -> bool:
    """`default` decides for an output with neither a declared shape nor a usual name."""
    shape = _get_output_shape(file, output_name)
    return len(shape) == 3 if shape else default or output_name in ("last_hidden_state", "token_embeddings")


def _get_output_shape(file: ModelFile, name: str) -> list[int | None]:
    """Return the declared shape, with None for a dynamic axis. It is empty if there is none."""
    values = (value for value in file.proto.graph.output if value.name == name)
    return [dim.dim_value or None for value in values for dim in value.type.tensor_type.shape.dim]

"""What `inspect` and `init` say about a text model: its kind, and the keys that explain it."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

from synergy_cli.core.errors import SynergyError
from synergy_cli.data import sidecar_files
from synergy_cli.data.model_directory import TOKENIZER, find_labels, resolve_model_directory
from synergy_cli.data.registry import open_dataset
from synergy_cli.data.text import model_kind
from synergy_cli.data.text.model_kind import ModelKind
from synergy_cli.data.text.template import list_placeholders
from synergy_cli.model.directory import find_sidecar_file
from synergy_cli.model.loader import ModelFile
from synergy_cli.runner.job import Job, plan_job
from synergy_cli.spec.schema import Spec

if TYPE_CHECKING:
    from synergy_cli.data.text.dataset import TextDataset

EXAMPLE_TEXTS = {
    model_kind.EMBEDDING_MODEL: ["capital of France", "Paris is in France"],
    model_kind.LANGUAGE_MODEL: ["The Eiffel Tower is in the city of"],
    model_kind.QUESTION_ANSWERING_MODEL: ["Who won?", "Spain beat Italy."],
    model_kind.TAGGER: ["Washington flew to Paris"],
}
DEFAULT_EXAMPLE_TEXT = "the film was not bad"


def recognize_file(file: ModelFile, spec: Spec) -> tuple[ModelKind, str]:
    """Return the kind and the output of a model that takes token ids. This needs no tokenizer."""
    path = find_sidecar_file(file.paths[0], "config.json") if file.paths else None
    config = sidecar_files.read_json("model", path) if path else {}
    return model_kind.recognize_model(file, spec, config if isinstance(config, dict) else {})


def open_proposed_job(spec: Spec, file: ModelFile) -> tuple[Job, TextDataset]:
    """Open `spec` with the model's own `score`, and where it has none, with a baseline and an example text."""
    kind, _ = recognize_file(file, spec)
    score = spec.score or kind.score
    keys: dict[str, Any] = {"score": score, "baseline": spec.baseline or "remove"}
    if spec.inputs is None and spec.text is None:
        examples = EXAMPLE_TEXTS.get(kind, [DEFAULT_EXAMPLE_TEXT])
        count = len(spec.text_column or list_placeholders(spec.template or []) or examples)
        keys["text"] = (examples * count)[:count]
    proposal = resolve_model_directory(spec.model_copy(update=keys))
    dataset = cast("TextDataset", open_dataset(proposal, file))
    # Only encoders that were trained to fill in masks have a mask token. Embedding models are tuned without it.
    mask = dataset.tokenizer.find_special_token("mask") if score != "cosine" else None
    if mask and not spec.baseline:
        if kind is model_kind.MASKED_LANGUAGE_MODEL and "text" in keys:
            keys["text"] = [f"Paris is the {mask[0]} of France."]
        else:
            keys["baseline"] = "mask"
        proposal = proposal.model_copy(update=keys)
        dataset = cast("TextDataset", open_dataset(proposal, file))
    return plan_job(proposal, dataset.adapt_model(file), dataset), dataset


def summarize_text_model(file: ModelFile) -> dict[str, Any]:
    """Return the entry `text` of `inspect`. A score is tried on an example, if the tokenizer is there."""
    path = file.paths[0] if file.paths else Path()
    spec = Spec(model=path, baseline=None, tokenizer=find_sidecar_file(path, TOKENIZER) if file.paths else None)
    try:
        kind, output_name = recognize_file(file, spec)
    except SynergyError:  # It has several outputs with scores, which are each described.
        return {"kind": model_kind.UNKNOWN.name, "score": None, "output": None, "tokenizer": None}
    summary = {"kind": kind.name, "score": kind.score, "output": output_name}
    summary["tokenizer"] = str(spec.tokenizer) if spec.tokenizer else None
    if not (spec.tokenizer and kind.score):
        return summary
    from synergy_cli.data.text.scores.base import ScoreModel

    try:
        job, dataset = open_proposed_job(spec, file)
    except SynergyError as error:
        return summary | {"refusal": str(error)}
    assert isinstance(job.planner.model, ScoreModel)
    keys = {"baseline": job.spec.baseline, "max_tokens": dataset.max_tokens}
    return summary | keys | job.planner.model.score.describe_settings()


def apply_directory_labels(file: ModelFile, path: Path) -> ModelFile:
    """Return `file` with the class names that `run` would read from the directory `path`."""
    labels = find_labels(path) if path.is_dir() else None
    return replace(file, labels=sidecar_files.resolve_labels(labels)) if labels else file

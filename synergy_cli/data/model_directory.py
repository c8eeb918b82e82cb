"""Fill in the keys that a model's directory specifies: its tokenizer and its labels."""

from pathlib import Path

from synergy_cli.core.errors import SynergyError
from synergy_cli.data import sidecar_files
from synergy_cli.model.directory import find_sidecar_file
from synergy_cli.spec.schema import TEXT_BASELINES, Spec

TOKENIZER = "tokenizer.json"
TEXT_KEYS = ("text", "text_column", "template", "split", "score", "answer", "answer_column")


def resolve_model_directory(spec: Spec) -> Spec:
    """For an ONNX file, only a spec that asks for texts and names no tokenizer uses the files beside it."""
    if not isinstance(spec.model, str | Path) or not (path := Path(spec.model)).exists():
        return spec
    has_text_keys = any(getattr(spec, key) is not None for key in TEXT_KEYS) or (
        isinstance(spec.baseline, str) and spec.baseline.lower() in TEXT_BASELINES
    )
    keys: dict[str, object] = {}
    if not spec.tokenizer and (
        has_text_keys or (path.is_dir() and not find_sidecar_file(path, "preprocessor_config.json"))
    ):
        if tokenizer := find_sidecar_file(path, TOKENIZER):
            keys["tokenizer"] = tokenizer
        elif has_text_keys and path.is_dir():
            raise SynergyError(
                f"{path} has no tokenizer.json. Set `tokenizer` to one; in transformers, save_pretrained() writes it."
            )
    if not spec.labels and (path.is_dir() or keys or spec.score):
        keys["labels"] = find_labels(path)
    return spec.model_copy(update=keys)


def find_labels(model_path: Path) -> list[str] | None:
    """Return `labels`. transformers saves id2label for any model, but it names classes only for a classifier."""
    path = find_sidecar_file(model_path, "config.json")
    config = sidecar_files.read_json("model", path) if path else {}
    config = config if isinstance(config, dict) else {}
    architectures = str(config.get("architectures") or "Classification")
    labels = config.get("id2label") or config.get("label_names")
    if "Classification" in architectures and isinstance(labels, dict | list):
        return [str(path)] if len(labels) > 1 else None
    if "ForSequenceClassification" in architectures or "ForImageClassification" in architectures:
        return ["LABEL_0", "LABEL_1"]  # transformers' default, which it doesn't save
    path = find_sidecar_file(model_path, "labels.txt")
    return [str(path)] if path else None

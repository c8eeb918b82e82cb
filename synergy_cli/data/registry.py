"""The kinds of input, and which of them a spec names."""

from collections.abc import Callable
from dataclasses import dataclass
from pkgutil import resolve_name

from synergy_cli.core.errors import SynergyError, import_optional
from synergy_cli.data.dataset import Dataset
from synergy_cli.data.image.discovery import list_image_paths
from synergy_cli.data.model_directory import TEXT_KEYS
from synergy_cli.model.loader import ModelFile
from synergy_cli.spec.schema import Spec


@dataclass(frozen=True)
class InputKind:
    name: str
    package: str
    """Its module `dataset` has `open_dataset(spec, file)`, which is imported only when needed."""
    matches: Callable[[Spec], bool]
    keys: tuple[str, ...]
    """The spec keys that it takes, of those that some other kind doesn't."""
    hint: str
    """How to choose it."""
    extra: tuple[str, str] | None = None
    """The module that it needs, and the extra that installs it."""


TABLE_KEYS = ("features", "feature_axis", "window", "decimal", "expected_output")
INPUT_KINDS = [
    InputKind(
        "texts",
        "synergy_cli.data.text",
        lambda spec: spec.tokenizer is not None,
        (
            *TEXT_KEYS,
            "tokenizer",
            "pooling",
            "across",
            "max_tokens",
            "truncate",
            "id",
            "ids",
            "groups",
            "fixed",
            "header",
            "encoding",
        ),
        "Set `tokenizer` to a tokenizer.json",
        ("tokenizers", "text"),
    ),
    InputKind(
        "images",
        "synergy_cli.data.image",
        lambda spec: bool(list_image_paths(spec.inputs)),
        ("preprocess", "regions", "groups", "fixed"),
        "Name PNG or JPEG files in `inputs`",
        ("PIL", "image"),
    ),
    InputKind(
        "tables",
        "synergy_cli.data.tabular",
        lambda spec: True,
        (*TABLE_KEYS, "id", "ids", "groups", "fixed", "header", "encoding"),
        "Name a table in `inputs`",
    ),
]
"""The first that matches a spec is used."""


def open_dataset(spec: Spec, file: ModelFile | None) -> Dataset:
    """Open the inputs of `spec` for the model `file`, which is None for a Python function."""
    kind = next(kind for kind in INPUT_KINDS if kind.matches(spec))
    for other in reversed(INPUT_KINDS):
        foreign_keys = (key for key in other.keys if key not in kind.keys)
        for key in (key for key in foreign_keys if getattr(spec, key) != Spec.model_fields[key].default):
            hint = f"{other.hint}, or remove it." if kind is INPUT_KINDS[-1] else "Remove it."
            raise SynergyError(f"`{key}` is for {other.name}, and the inputs are {kind.name}. {hint}")
    if kind.extra:
        import_optional(*kind.extra)
    dataset: Dataset = resolve_name(f"{kind.package}.dataset:open_dataset")(spec, file)
    return dataset

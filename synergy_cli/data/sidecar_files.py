"""Read the sidecar files of a model: class labels, tokenizer and preprocessing configuration."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

from synergy_cli.core.errors import SynergyError
from synergy_cli.data.formats.sources import FileSource

MAX_BYTES = 2**27


def read_text(key: str, path: Path) -> str:
    if not path.is_file():
        raise SynergyError(f"`{key}`: there is no file {path}. Correct the path.")
    if path.stat().st_size > MAX_BYTES:
        raise SynergyError(f"`{key}`: {path} is over {MAX_BYTES >> 20} MiB. Check that it is the right file.")
    try:
        return path.read_text("utf-8-sig")
    except UnicodeDecodeError:
        raise SynergyError(f"`{key}`: {path} is not UTF-8 text. Check that it is the right file.") from None


def read_json(key: str, path: Path) -> Any:
    text = read_text(key, path)
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:
        raise SynergyError(f"`{key}`: {path} is not valid JSON. Correct it: {error}") from None


def describe_file(path: Path | str) -> dict[str, str | None]:
    """Return the run record's entry for `path`."""
    return {"source": str(path), "sha256": FileSource(str(path)).sha256}


def read_labels(path: Path) -> list[str]:
    """Read one label per line, or JSON: a list, a mapping from column indices, or a config.json with either."""
    if path.suffix.lower() != ".json":
        return [line.strip() for line in read_text("labels", path).strip().split("\n")]
    labels = read_json("labels", path)
    if isinstance(labels, dict):
        labels = labels.get("id2label") or labels.get("label_names") or labels
    if isinstance(labels, dict):
        labels = [labels.get(str(column)) for column in range(len(labels))]
    if isinstance(labels, list):  # ImageNet's index pairs each name with a WordNet id
        labels = [label[-1] if isinstance(label, list) and label else label for label in labels]
    if not (isinstance(labels, list) and labels and all(isinstance(label, str | int) for label in labels)):
        raise SynergyError(
            f'`labels`: {path} contains no class names. Give a list, or a mapping such as {{"0": "cat", …}}.'
        )
    return [str(label) for label in labels]


def resolve_labels(labels: list[str]) -> tuple[str, ...]:
    """Return the names of the spec's `labels`, in which a single entry is a file.

    An empty or repeated name, such as ImageNet's "crane", gets its column index appended.
    """
    labels = read_labels(Path(labels[0])) if len(labels) == 1 else labels
    counts = Counter(labels)
    return tuple(
        label if label and counts[label] == 1 else f"{label} #{column}".lstrip() for column, label in enumerate(labels)
    )

"""Load YAML as plain data, without tag construction or implicit typing.

PyYAML's implicit typing would turn the category `no` into false and the rows `10:20` into 620.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import yaml

from synergy_cli.core.errors import SynergyError

MAX_BYTES = 2**20
MAX_VALUES = 200_000
MAX_DEPTH = 32

KeyPath = tuple[str | int, ...]


def read_yaml(path: Path) -> tuple[dict[str, Any], dict[KeyPath, int]]:
    """Return the file's top-level mapping, and the line number of each key path."""
    try:
        with path.open("rb") as file:
            text = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise SynergyError(f"The spec {path} can't be read: {error.strerror}. Give a YAML file.") from None
    if len(text) > MAX_BYTES:
        raise SynergyError(f"{path} is over {MAX_BYTES >> 20} MiB, too large for a spec. Put rows in a file.")
    data, lines = parse_yaml(text, str(path))
    if not isinstance(data, dict):
        raise SynergyError(f"{path} is not a spec. Write one `key: value` a line, such as `model: m.onnx`.")
    return data, lines


def parse_yaml(text: bytes, path: str) -> tuple[Any, dict[KeyPath, int]]:
    converter = _NodeConverter(path)
    try:
        root = yaml.compose(text, yaml.BaseLoader)
    except yaml.YAMLError as error:
        detail = " ".join(str(error).replace('in "<byte string>", ', "at ").split())
        raise SynergyError(f"{path} is not valid YAML. Correct it: {detail}") from None
    except RecursionError:
        raise converter.create_depth_error() from None
    return root and converter.convert_node(root, ()), converter.lines


class _NodeConverter:
    def __init__(self, path: str) -> None:
        self.path = path
        self.lines: dict[KeyPath, int] = {}
        self.value_count = 0

    def convert_node(self, node: yaml.Node, key_path: KeyPath) -> Any:
        self.value_count += 1
        if self.value_count > MAX_VALUES:
            raise SynergyError(
                f"{self.path} has over {MAX_VALUES:,} values with its aliases expanded. Put rows in a file."
            )
        if len(key_path) > MAX_DEPTH:
            raise self.create_depth_error()
        if not node.tag.startswith("tag:yaml.org,2002:") or "python" in node.tag:
            raise self.create_error(node, f"The tag {node.tag} is not allowed: a spec is only data. Remove it.")
        if isinstance(node, yaml.SequenceNode):
            return [self.convert_node(item, (*key_path, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.ScalarNode):
            return node.value if node.style else _parse_plain_scalar(node.value)
        mapping: dict[str, Any] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.create_error(key, "A key must be a name. Put quotes around text that has { or [.")
            if key.value in mapping:
                raise self.create_error(key, f"The key '{key.value}' is given twice. Remove one of them.")
            if len(key_path) < 3:
                self.lines[(*key_path, key.value)] = key.start_mark.line + 1
            mapping[key.value] = self.convert_node(value, (*key_path, key.value))
        return mapping

    def create_error(self, node: yaml.Node, message: str) -> SynergyError:
        return SynergyError(f"{self.path}, line {node.start_mark.line + 1}: {message}")

    def create_depth_error(self) -> SynergyError:
        return SynergyError(f"{self.path} is nested over {MAX_DEPTH} levels deep. Flatten it.")


def _parse_plain_scalar(text: str) -> str | float | None:
    """Return a number only if it round-trips to `text`, so that `007` and `1.10` remain strings."""
    if text in ("", "~", "null"):
        return None
    for number_type in (int, float):
        with suppress(ValueError):
            if str(number_type(text)) == text and text[-1].isdigit():
                return number_type(text)
    return text

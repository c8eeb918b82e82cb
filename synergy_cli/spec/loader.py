"""Build a validated Spec from a YAML file and overrides, and report the first error with its line."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, cast, get_args

from pydantic import BaseModel, ValidationError

from synergy_cli.core.errors import SynergyError, format_unknown_name
from synergy_cli.spec.schema import (
    BASELINE_NAMES,
    IMAGE_BASELINE,
    NAMED_REGIONS,
    NO_EFFECT_ON_VALUES,
    TEXT_BASELINES,
    Check,
    Preprocess,
    Spec,
)

FILE_KEYS = (
    *("model", "inputs", "baseline", "out", "junit", "markdown"),
    *("labels", "preprocess", "regions", "tokenizer"),
)
INPUT_FILE_KEYS = (*(key for key in FILE_KEYS if key not in NO_EFFECT_ON_VALUES), "features")
MISSING_KEY_MESSAGES = {
    "model": "No model was given. Set `model` or --model to an ONNX file.",
    "baseline": "No baseline was given, and every value is measured against it. Set `baseline` or --baseline "
    "to zeros, mean, median, a file with one or more rows, or values inline. For images there are black, "
    "white, blur and mean, and for texts mask, pad, unk and remove.",
}
NUMBER = re.compile(r"[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?", re.IGNORECASE)
NESTED_KEYS: dict[str | int, type[BaseModel]] = {"checks": Check, "preprocess": Preprocess}
DECOMPOSITION_KEYS = re.compile(r"label|weight|exposure|loss|by|(max|min)_(h2|h2_total|variance_share|loss_increase)")


def load_spec[S: Spec = Spec](
    path: Path | None, overrides: Mapping[str, Any], schema: type[S] | None = None, requires_inputs: bool = True
) -> S:
    """Load the spec at `path`, if any, and apply the `overrides` that are not None."""
    schema = schema or cast(type[S], Spec)
    overrides = {key: value for key, value in overrides.items() if value is not None}
    from_file: dict[str, Any] = {}
    lines: dict[tuple[str | int, ...], int] = {}
    if path is not None:
        from synergy_cli.spec.yaml_loader import read_yaml

        data, lines = read_yaml(path)
        from_file = {
            key: _resolve_path(_get_spec_directory(path), key, value)
            for key, value in data.items()
            if value is not None or key not in schema.model_fields
        }
    if overrides.keys() & {"inputs", "text"}:  # overriding either replaces both
        from_file = {key: value for key, value in from_file.items() if key not in ("inputs", "text")}
    try:
        spec = schema.model_validate(from_file | overrides)
    except ValidationError as error:
        # A misspelled key causes the missing one, so report it first.
        detail = min(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
        key_path = detail["loc"]
        line = next((lines[key_path[:end]] for end in range(len(key_path), 0, -1) if key_path[:end] in lines), None)
        location = f"{path}, line {line}: " if line and key_path[0] not in overrides else ""
        raise SynergyError(location + _format_validation_error(detail, schema)) from None
    if requires_inputs and spec.inputs is None and spec.text is None:
        raise SynergyError("No inputs were given. Set `inputs` or --inputs to a table of rows to explain.")
    if spec.inputs is not None and spec.text is not None:
        raise SynergyError("`text` and `inputs` are mutually exclusive, and both were given. Remove one.")
    return spec


def update_spec(spec: Spec, overrides: Mapping[str, Any]) -> Spec:
    """Return `spec` with the validated `overrides`. None resets a key."""
    values = {key: Spec.model_fields[key].default for key, value in overrides.items() if value is None}
    if keys := [key for key in overrides if key not in values and key != "inputs"]:
        validated = load_spec(None, {"model": "", "baseline": ""} | dict(overrides), requires_inputs=False)
        values |= {key: getattr(validated, key) for key in keys}
    return spec.model_copy(update=dict(overrides) | values)


def find_added_prefixes(path: Path | None, overrides: Mapping[str, Any]) -> dict[str, str]:
    """Map each absolute prefix that `load_spec` adds to the file's paths to the text that it replaces.

    A prefix is omitted if the user wrote it in the path of an input, as that path is recorded unchanged.
    """
    if path is None or not path.is_file():
        return {}
    from synergy_cli.spec.yaml_loader import read_yaml

    data = read_yaml(path)[0] | {key: value for key, value in overrides.items() if value is not None}
    values = (data.get(key) for key in INPUT_FILE_KEYS)
    user_paths = [
        str(item)
        for value in values
        for item in (value if isinstance(value, list | tuple) else [value])
        if isinstance(item, str | Path)
    ]
    directories = {_get_spec_directory(path): ""}
    for home in {Path(text).parts[0] for text in user_paths if text.startswith("~")}:
        directories[Path(os.path.expanduser(home))] = home + os.sep  # noqa: PTH111
    prefixes = {
        str(directory).rstrip(os.sep) + os.sep: alias
        for directory, alias in directories.items()
        if directory.is_absolute()
    }
    return {
        prefix: alias for prefix, alias in prefixes.items() if not any(text.startswith(prefix) for text in user_paths)
    }


def _get_spec_directory(path: Path) -> Path:
    """Return the parent of `path`, relative to the working directory if inside it, to keep recorded paths usable."""
    directory = path.parent
    is_inside = directory.is_absolute() and directory.is_relative_to(Path.cwd())
    return directory.relative_to(Path.cwd()) if is_inside else directory


def is_table_name(text: str) -> bool:
    """Whether `features` names a file and not a column."""
    return bool(re.search(r"\.(csv|tsv|txt|parquet|xlsx|json|jsonl)$", text, re.IGNORECASE))


def _resolve_path(directory: Path, key: str, value: Any) -> Any:
    """Resolve `value` against `directory` if it is a path, and else return it unchanged."""
    if key in ("inputs", "baseline") and isinstance(value, list) and all(map(_is_file_name, value)):
        return [_resolve_path(directory, key, item) for item in value]
    if not isinstance(value, str) or value == "-" or is_keyword(key, value):
        return value
    if key in FILE_KEYS or (key == "features" and is_table_name(value)):
        return str(directory / Path(value).expanduser())
    return value


def is_keyword(key: str, text: str) -> bool:
    if key == "baseline":
        is_name = text.lower() in (*BASELINE_NAMES, *TEXT_BASELINES)
        return is_name or bool(IMAGE_BASELINE.fullmatch(text) or NUMBER.fullmatch(text))
    return bool(NAMED_REGIONS.fullmatch(text)) if key == "regions" else (key, text) == ("preprocess", "imagenet")


def _is_file_name(value: object) -> bool:
    return isinstance(value, str) and bool(re.search(r"\.[A-Za-z]\w*$|[*/]", value))


def _format_validation_error(detail: Mapping[str, Any], schema: type[Spec]) -> str:
    key_path = detail["loc"]
    key = ".".join(str(part) for part in key_path)
    if detail["type"] == "extra_forbidden":
        name, fields = str(key_path[-1]), schema.model_fields
        if schema is Spec and DECOMPOSITION_KEYS.fullmatch(name):
            return f"`{name}` is a key of `synergy decompose` only. Remove it, or use that command."
        if len(key_path) > 1 and key_path[0] in NESTED_KEYS:  # a subclass of Spec may have other checks
            fields = get_args(fields[key_path[0]].annotation)[0].model_fields
        return format_unknown_name("key", name, fields)
    if detail["type"] == "missing":
        return MISSING_KEY_MESSAGES.get(key, f"`{key}` is missing. Add it.")
    if detail["type"] == "value_error":
        return f"{key}: {detail['ctx']['error']}"
    return f"{key}: {detail['input']!r:.60} is not allowed. {detail['msg']}."

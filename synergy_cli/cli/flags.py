"""Command-line flags generated from the fields of `Spec`."""

import inspect
import os
import re
from collections.abc import Callable, Collection, Mapping
from functools import wraps
from pathlib import Path
from typing import Annotated, Any, get_args, get_origin

import typer
from pydantic import BaseModel
from pydantic.fields import FieldInfo

from synergy_cli.core import parallel
from synergy_cli.core.errors import SynergyError
from synergy_cli.spec.loader import is_table_name, load_spec
from synergy_cli.spec.schema import Spec

DATA_KEYS = ("inputs", "baseline")
DIALECT_KEYS = ("header", "decimal", "encoding")
SHORT_FLAGS = {"model": "-m", "inputs": "-i", "baseline": "-b", "order": "-k", "out": "-o", "jobs": "-j"}

SpecFile = Annotated[Path | None, typer.Argument(metavar="[SPEC]", help="A YAML spec. Flags override it.")]
Flags = Mapping[str, Any]
Command = Callable[..., Any]


def add_spec_flags(
    keys: Collection[str] = tuple(Spec.model_fields), schema: type[Spec] = Spec
) -> Callable[[Command], Command]:
    """Add a flag for each of `keys` to a command. Its parameter `flags` receives those that were set."""

    fields = {key: schema.model_fields[key] for key in keys}

    def decorate_command(command: Command) -> Command:
        @wraps(command)
        def run_with_flags(**options: Any) -> Any:
            values = {key: options.pop(key) for key in keys}
            flags = {
                key: _parse_flag(key, fields[key], value) for key, value in values.items() if value not in (None, [])
            }
            return command(flags=flags, **options)

        declared = [item for item in inspect.signature(command).parameters.values() if item.name != "flags"]
        parameters = [
            *(item.replace(kind=item.KEYWORD_ONLY) for item in declared),
            *map(_create_parameter, fields, fields.values(), strict=True),
        ]
        run_with_flags.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        run_with_flags.__annotations__ = {item.name: item.annotation for item in parameters}
        return run_with_flags

    return decorate_command


def read_spec[S: Spec = Spec](path: Path | None, flags: Flags, schema: type[S] | None = None) -> S:
    if path and (path.suffix in (".onnx", ".npy") or (is_table_name(path.name) and path.suffix != ".json")):
        raise SynergyError(f"{path} is not a spec. Use --model and --inputs, and put quotes around a glob.")
    spec = load_spec(path, flags, schema)
    os.environ.setdefault("POLARS_MAX_THREADS", str(min(spec.jobs or 1024, parallel.get_cpu_count())))
    return spec


def _get_flag_kind(field: FieldInfo) -> str:
    types = [field.annotation, *get_args(field.annotation)]
    types += [get_args(item)[0] for item in types if get_origin(item) is Annotated]
    is_nested = any(isinstance(item, type) and issubclass(item, BaseModel) for item in types)
    if is_nested or any(get_origin(item) is dict for item in types):
        return "YAML"
    if any(get_origin(item) is list for item in types):
        return "LIST"
    return "FLAG" if bool in types else "VALUE"


def _create_parameter(key: str, field: FieldInfo) -> inspect.Parameter:
    flag = "--" + key.replace("_", "-")
    kind = _get_flag_kind(field)
    default = ",".join(field.default) if isinstance(field.default, list) else field.default
    has_default = not field.is_required() and (default or default == 0) and kind != "FLAG"
    option = typer.Option(
        f"{flag}/--no-{flag[2:]}" if kind == "FLAG" else flag,
        *[SHORT_FLAGS[key]] if key in SHORT_FLAGS else [],
        help=f"{field.description} Default: {default}." if has_default else field.description,
        metavar=None if kind == "FLAG" else kind,
    )
    is_repeatable = kind == "LIST" or key in (*DATA_KEYS, "rows")
    annotation: Any = bool | None if kind == "FLAG" else list[str] | None if is_repeatable else str | None
    return inspect.Parameter(
        key, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=Annotated[annotation, option]
    )


def _parse_flag(key: str, field: FieldInfo, value: Any) -> Any:
    if _get_flag_kind(field) == "YAML":
        parsed = _parse_yaml_flag(key, value)
        return [parsed] if key == "checks" and isinstance(parsed, dict) else parsed
    if key == "sets":  # each value is a YAML list of sets, or one set
        parsed = [_parse_yaml_flag(key, text) if text.lstrip().startswith("[") else split_list(text) for text in value]
        return [item for items in parsed for item in (items if any(isinstance(i, list) for i in items) else [items])]
    if not isinstance(value, list) or key in ("text", "template"):
        return value
    items: list[str] = []
    for text in value:
        is_json_or_path = key in DATA_KEYS and (text.lstrip()[:1] in "[{" or os.path.exists(text))  # noqa: PTH110
        items += [text] if is_json_or_path else split_list(text)
    return items[0] if key in DATA_KEYS and len(items) == 1 else items


def _parse_yaml_flag(key: str, text: str) -> Any:
    from synergy_cli.spec.yaml_loader import parse_yaml

    return parse_yaml(text.encode(), f"--{key}")[0]


def split_list(*texts: str) -> list[str]:
    """Split `texts` at commas, except those in double quotes or in brackets, as in x[0:24,*]."""
    items = (item.strip() for text in texts for item in re.findall(r'(?:"[^"]*"|\[[\d,:*\s-]*\]|[^,])+', text))
    return [item[1:-1] if len(item) > 1 and item[0] == item[-1] == '"' else item for item in items if item]

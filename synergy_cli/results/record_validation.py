"""Validation of the fields of a stored run record that readers depend on. Other fields are ignored."""

from typing import Annotated, Any, Literal, NotRequired, TypedDict

from pydantic import Field, TypeAdapter

from synergy_cli.results.baseline_record import count_baseline_rows, get_columns


class _Spec(TypedDict):
    model: str
    baseline: Any
    method: list[str]
    order: int | Literal["all"]
    target: str
    scale: str
    groups: dict[str, list[str]]
    fixed: list[str]
    involving: list[str]
    top: int | None
    shard: Annotated[str, Field(pattern=r"^\d+/\d+$")] | None
    display_names: NotRequired[dict[str, str]]
    min_size: NotRequired[int]
    sets: NotRequired[list[list[str]]]


class _Input(TypedDict):
    source: str
    sha256: str | None


class _Details(TypedDict, total=False):
    omitted_sets: list[str]
    max_omitted: Annotated[list[float], Field(min_length=1)]


class _Run(TypedDict):
    spec: _Spec
    model_sha256: str | None
    inputs: Annotated[list[_Input], Field(min_length=1)]
    baseline: Any
    preparation: NotRequired[dict[str, Any]]
    unit: str
    versions: dict[str, str]
    engines: dict[str, list[str]]
    details: _Details


class _Failure(TypedDict):
    row: int | None
    method: str
    message: str


class _Verdict(TypedDict):
    name: str
    status: str
    subject: str
    message: str


class _Record(TypedDict):
    features: list[str] | None
    run: _Run
    failures: NotRequired[list[_Failure]]
    checks: NotRequired[list[_Verdict]]


_ADAPTER = TypeAdapter(_Record)


def validate_record(record: dict[str, Any]) -> None:
    """Raise ValueError, KeyError or TypeError if `record` is damaged."""
    _ADAPTER.validate_python(record, strict=True)
    count_baseline_rows(record["run"]["baseline"])
    get_columns(record["run"]["baseline"])

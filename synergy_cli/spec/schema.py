"""The spec's schema. The CLI flags, the JSON Schema and docs/spec.md are generated from Spec."""

import re
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from synergy_cli.core.errors import format_unknown_name
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.selection import Selection
from synergy_cli.engines.registry import ENGINES
from synergy_cli.methods.registry import METHODS

BASELINE_NAMES = ("zeros", "mean", "median")
IMAGE_BASELINE = re.compile(r"black|white|mean|zeros|blur(:\d+(\.\d+)?)?", re.IGNORECASE | re.ASCII)
TEXT_BASELINES = ("mask", "pad", "unk", "remove")
NAMED_REGIONS = re.compile(r"pixels|superpixels(:\d+)?|(grid:)?\d+[x×]\d+|grid", re.IGNORECASE | re.ASCII)
NO_EFFECT_ON_VALUES = frozenset(
    {"jobs", "resume", "scheduler", "out", "format", "checks", "junit", "markdown", "adverse", "reasons", "max_reasons"}
)
REASON_FORMATS = ("reasons", "reasons-json", "reasons-jsonl")
NO_SELECTION: dict[str, Any] = {
    "total": False,
    "involving": [],
    "min_size": 1,
    "sets": [],
    "across": False,
    "top": None,
}
"""The keys that choose the sets and columns to write, at their defaults."""


def _as_list(value: object) -> object:
    if isinstance(value, str | int | float | Path):
        return [value]
    return list(value) if hasattr(value, "__iter__") and not isinstance(value, dict) else value


def _split_commas(value: object) -> object:
    return [part.strip() for part in value.split(",")] if isinstance(value, str) else _as_list(value)


def _normalize_methods(names: list[str]) -> list[str]:
    normalized = [name.lower().replace("_", "-") for name in names]
    for name in normalized:
        if name not in METHODS:
            raise ValueError(format_unknown_name("method", name, METHODS))
    return list(dict.fromkeys(normalized))


def _validate_engine(name: str) -> str:
    if name != "auto" and name not in ENGINES:
        raise ValueError(format_unknown_name("engine", name, ["auto", *ENGINES]))
    return name


def _parse_order(value: object) -> object:
    if value == "all" or (str(value).isdecimal() and int(str(value)) > 0):
        return value if value == "all" else int(str(value))
    raise ValueError(f"'{value}' is not an order. Give a whole number from 1 up, or 'all'.")


def _parse_rows(value: object) -> object:
    if value is None:
        return None
    if isinstance(value, range | slice) and value.step in (None, 1):
        return f"{value.start or 0}:{'' if value.stop is None else value.stop}"
    parts = _as_list(value)
    text = ",".join(map(str, parts)).replace(" ", "") if isinstance(parts, list) else str(value)
    if not re.fullmatch(r"(\d+|\d*:\d*)(,(\d+|\d*:\d*))*", text, re.ASCII):
        raise ValueError(f"'{text}' is not a row selection. Give indices from 0, such as 0:100,250.")
    return text


def _validate_shard(text: str) -> str:
    match = re.fullmatch(r"(\d{1,9})/(\d{1,9})", text, re.ASCII)
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise ValueError(f"'{text}' is not a shard. Give INDEX/COUNT, with INDEX counted from 1, such as 2/8.")
    return text


def _parse_decimal(value: object) -> object:
    return {".": "point", ",": "comma"}.get(value, value) if isinstance(value, str) else value


def _validate_encoding(name: str) -> str:
    try:
        b"\0\0\0\0".decode(name)
    except LookupError, ValueError:
        raise ValueError(f"'{name}' is not a text encoding. Give one such as utf-8, utf-16 or cp1252.") from None
    return name


def _parse_groups(value: object) -> object:
    return {} if isinstance(value, str) and value.lower() == "none" else value


def _parse_sets(value: object) -> object:
    sets = _as_list(value)
    if isinstance(sets, list) and len(sets) > 1 and all(isinstance(item, str) for item in sets):
        raise ValueError("Give a list of sets: [[a, b]] for one pair, or [[a], [b]] for two single features.")
    return sets


def _validate_set(names: list[str]) -> list[str]:
    if not names or len(set(names)) < len(names):
        raise ValueError(f"[{', '.join(names)}] is not a set. Name one or more features, each once.")
    return names


Names = Annotated[list[str], BeforeValidator(_as_list, json_schema_input_type=str | list[str])]
CommaSeparatedList = Annotated[list[str], BeforeValidator(_split_commas, json_schema_input_type=str | list[str])]
Scalar = float | str | bool | None
Inline = dict[str, Any] | list[dict[str, Any]] | list[list[Any]] | list[Scalar]
Data = Annotated[Any, BeforeValidator(lambda value: value, json_schema_input_type=str | Inline)]
"""Files, inline values, arrays or a data frame. The `data` package distinguishes them."""
Format = Annotated[
    str, Field(json_schema_extra={"enum": ["table", "csv", "json", "jsonl", "parquet", "shapiq", *REASON_FORMATS]})
]
"""The names are for editors only. The registry in `results/formats/` validates the value."""


class SpecModel(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, coerce_numbers_to_str=True, allow_inf_nan=False, protected_namespaces=()
    )


class Check(SpecModel):
    """An assertion about the values, which fails the run when it doesn't hold."""

    name: str | None = Field(None, description="What to call the check in messages.")
    features: Names | None = Field(None, min_length=1, description="One set of features.")
    involving: Names | None = Field(None, min_length=1, description="All sets with one of these features.")
    size: int | None = Field(None, ge=1, description="Only the sets of this size.")
    any_order: bool = Field(
        False,
        description="With involving: the sum of all synergies of two or more features that contain the "
        "feature, whatever method and order are.",
    )
    max_abs: float | None = Field(None, ge=0, description="The largest absolute value allowed.")
    max_share: float | None = Field(
        None, ge=0, le=1, description="The largest share allowed of a row's summed absolute values."
    )
    over: Literal["max", "mean", "p95"] = Field("max", description="How rows are combined.")
    never_interacts: Names | None = Field(
        None,
        description="One feature or two: the graph must prove, for every input, that it interacts with no other "
        "feature, or the two not with each other.",
    )

    @property
    def limit(self) -> float:
        return self.max_abs or self.max_share or 0.0

    @model_validator(mode="after")
    def _validate_exclusive_keys(self) -> Self:
        if (names := self.never_interacts) is not None:
            if not 1 <= len(set(names)) == len(names) <= 2:
                raise ValueError("never_interacts takes one feature, or two different ones. Add a check for each.")
            if self.model_dump(exclude={"name", "never_interacts"}, exclude_defaults=True):
                raise ValueError("never_interacts is about every input, so it takes no other key but name.")
        elif (self.max_abs is None) == (self.max_share is None):
            raise ValueError("A check needs exactly one of max_abs and max_share, or never_interacts.")
        if self.features and (self.involving or self.size):
            raise ValueError("features names one set, so leave out involving and size.")
        return self


def _parse_size(value: object) -> object:
    return re.split("[x×]", value) if isinstance(value, str) and re.search("[x×]", value) else value


SideLength = Annotated[int, Field(ge=1, le=2**13)]
ImageSize = Annotated[
    SideLength | tuple[SideLength, SideLength],
    BeforeValidator(_parse_size, json_schema_input_type=int | str | tuple[int, int]),
]
PerChannel = Annotated[
    list[float],
    BeforeValidator(_as_list, json_schema_input_type=float | list[float]),
    Field(min_length=1, max_length=3),
]
Resample = Literal["nearest", "lanczos", "bilinear", "bicubic", "box", "hamming"]
"""In the order of Pillow's `Resampling` values."""


class Preprocess(SpecModel):
    """From an image file to the model's input: resize, crop, and then (value − mean) / std."""

    resize: ImageSize | None = Field(
        None, description="The shorter side, or [height, width]. Default: to the model's size, if no crop."
    )
    crop: ImageSize | None = Field(
        None, description="The centre to keep: a side, or [height, width]. Default: the model's size."
    )
    resample: Resample = Field("bilinear", description="The filter that resizes.")
    centring: Literal["round", "floor"] = Field(
        "round", description="How an odd margin is halved: as torchvision does, or as transformers does."
    )
    white: float = Field(1, gt=0, description="The value of white before normalising, such as 1 or 255.")
    mean: PerChannel = Field([0], description="One number, or one for each of the model's channels.")
    std: PerChannel = Field([1], description="One number, or one for each of the model's channels.")
    channels: Literal["rgb", "bgr", "grey"] | None = Field(
        None, description="The model's channels. Default: rgb, or grey if it has one."
    )
    layout: Literal["chw", "hwc", "hw"] | None = Field(
        None, description="The axes of one image. Default: read from the model."
    )
    transparent: Literal["white", "black", "ignore"] = Field(
        "white", description="What shows through transparent pixels. ignore drops the alpha channel."
    )

    @model_validator(mode="after")
    def _validate_std(self) -> Self:
        if not all(self.std):
            raise ValueError("std can't be 0, as pixels are divided by it.")
        return self


def _parse_preprocess(value: object) -> object:
    """Select the union's member here, since pydantic would report an error for each member."""
    if value is None or isinstance(value, str | Path):
        return value and str(value)
    return Preprocess.model_validate(value)


def _path_to_str(value: object) -> object:
    return str(value) if isinstance(value, Path) else value


class Spec(SpecModel):
    """What to explain, and how."""

    model: Annotated[Any, BeforeValidator(lambda value: value, json_schema_input_type=str)] = Field(
        description="The ONNX file, or a directory with model.onnx or onnx/model.onnx."
    )
    inputs: Data = Field(
        None,
        description="The rows to explain: CSV, TSV, Parquet, JSON, JSON Lines, xlsx, .npy or .npz files, "
        "images or directories of them, .txt files of texts, a glob, - for standard input, or rows inline.",
    )
    baseline: Data = Field(
        description="What rows are compared with: zeros, mean, median, a file, or values inline. "
        "Several rows are a background, and values are averaged over all of them. "
        "For images: black, white, blur, mean or images. For texts: mask, pad, unk or remove."
    )
    embed_background: bool = Field(
        False, description="Store a background's rows in the result. Default: its path, row count and hash."
    )
    method: Annotated[CommaSeparatedList, AfterValidator(_normalize_methods)] = Field(
        ["shapley-taylor"], min_length=1, description="One or more methods; `synergy methods` lists them."
    )
    order: Annotated[Annotated[int, Field(ge=1)] | Literal["all"], BeforeValidator(_parse_order)] = Field(
        2, description="The size of the largest sets, or all."
    )
    rows: Annotated[str | None, BeforeValidator(_parse_rows, json_schema_input_type=str | int | list[str | int])] = (
        Field(None, description="Positions from 0, such as 0:100,250; the end is excluded. Default: all.")
    )
    id: str | None = Field(None, description="The column that names each row.")
    ids: Names = Field([], description="Explain only the rows with these values of the id column. Default: all.")
    header: bool | None = Field(
        None, description="Whether a table's first row holds column names. Default: from the file."
    )
    decimal: Annotated[
        Literal["point", "comma"] | None,
        BeforeValidator(_parse_decimal, json_schema_input_type=Literal["point", "comma", ".", ","] | None),
    ] = Field(
        None,
        description="The decimal mark, point or comma; the other marks thousands. Default: from the file.",
    )
    encoding: Annotated[str, AfterValidator(_validate_encoding)] | None = Field(
        None,
        description="The text encoding of the files, such as cp1250. Default: UTF-8, UTF-16 or Windows-1252.",
    )
    features: Names | None = Field(
        None,
        min_length=1,
        description="The columns that the model takes, in its order, by name or by index from 0, or a file "
        "whose header lists them. Default: the model's own names, else every column but id.",
    )
    groups: Annotated[
        dict[str, Names],
        BeforeValidator(_parse_groups, json_schema_input_type=dict[str, Names] | Literal["none"]),
    ] = Field(
        {},
        description="Name → the columns, patterns such as colour_*, or slices such as x[0:24,*], that act as one "
        "feature. "
        "One-hot columns that it doesn't list are grouped too, unless it is none. For texts: phrases or columns.",
    )
    fixed: Names = Field([], description="Columns or model inputs that keep the row's value, or phrases of a text.")
    feature_axis: int | dict[str, int] | None = Field(
        None,
        description="The axis whose indices are the features, such as time steps, or input name → axis. "
        "Axes count from 0 within one row, as in x[3,1]. Default: each element is a feature.",
    )
    window: int = Field(1, ge=1, description="How many adjacent indices of feature_axis form one feature.")
    model_output: str | None = Field(None, description="The output to explain. Default: the scores.")
    expected_output: str | None = Field(
        None,
        description="A column with the source model's own prediction: a value, the target's probability, "
        "or a class label. A row on which the ONNX model differs fails.",
    )
    target: str | None = Field(
        None,
        description="A class label, a column number if the model has no labels, predicted, or all. "
        "Default: the second of two classes, else predicted. For `score: token`: a word, a token index, a label, "
        "or WORD:LABEL.",
    )
    labels: Annotated[Names | None, BeforeValidator(_path_to_str)] = Field(
        None,
        min_length=1,
        description="The names of the output's classes: a list, a file with one a line, a JSON file, "
        "or a Hugging Face config.json.",
    )
    preprocess: Annotated[Preprocess | str | None, BeforeValidator(_parse_preprocess)] = Field(
        None,
        description="How images become model inputs: imagenet, a preprocessor_config.json, timm's "
        "config.json, or steps such as {resize: 256, crop: 224, mean: 0.5, std: 0.5}.",
    )
    regions: Annotated[str | None, BeforeValidator(_path_to_str)] = Field(
        None,
        description="The features of an image: a grid such as 3x5, pixels, superpixels, superpixels:N, or "
        "a mask file, where {stem} stands for the image's name. Default: 4x4.",
    )
    tokenizer: Path | None = Field(
        None,
        description="A tokenizer.json, or its directory. With it, the inputs are texts. Default: the model's own.",
    )
    text: Names | None = Field(
        None, min_length=1, description="Texts to explain, in place of inputs: one a row, or one for each column."
    )
    text_column: Names | None = Field(
        None,
        min_length=1,
        description="The column of texts, two for a pair, or those of the template. "
        "Default: the only one, or the one called text.",
    )
    template: Names | None = Field(
        None,
        min_length=1,
        max_length=2,
        description="Fixed text around the columns, such as 'Q: {question} A:'. For a pair, one for each text.",
    )
    split: Literal["words", "tokens", "sentences", "lines"] | None = Field(
        None, description="The features of a text: words, tokens, sentences or lines. Default: words."
    )
    score: Literal["answer", "cosine", "token"] | None = Field(
        None,
        description="For a text model. answer: the log-probability of a continuation; cosine: the similarity of two "
        "texts; token: the logit at one position. Default: its class scores.",
    )
    answer: str | None = Field(
        None, description="The continuation to score, with its leading space. Default: the model's own next token."
    )
    answer_column: str | None = Field(None, description="The column with each row's continuation.")
    pooling: Literal["mean", "cls", "max", "lasttoken", "weightedmean"] | None = Field(
        None, description="For a cosine: mean, cls, max, lasttoken or weightedmean. Default: from the model's files."
    )
    max_tokens: int | None = Field(
        None, ge=1, description="The longest text that the model takes. Default: read from its files."
    )
    truncate: bool = Field(False, description="Explain the start of a longer text, instead of failing it.")
    scale: Literal["output", "margin", "log", "logit"] | None = Field(
        None,
        description="output; margin: before the final sigmoid, softmax or exp; log or logit: of the output. "
        "Default: margin where the model has one, logit for a mean of sigmoids or softmaxes, else output.",
    )
    engine: Annotated[str, AfterValidator(_validate_engine)] = Field(
        "auto",
        description=f"auto, or one of: {', '.join(ENGINES)}. auto is exact wherever that is affordable.",
        json_schema_extra={"enum": ["auto", *ENGINES]},
    )
    budget: int | None = Field(
        None, ge=1, description="The most model evaluations per explanation. Default: from the model's size."
    )
    tolerance: float | None = Field(
        None,
        gt=0,
        description="The error to reach, relative to the largest value of each set size. Default: per engine.",
    )
    derivatives: Literal["auto", "finite-difference", "graph"] = Field(
        "auto", description="How gradient methods differentiate: auto, finite-difference or graph."
    )
    smooth: float | None = Field(
        None,
        ge=1e-6,
        le=1e6,
        description="β: explain the model with softplus and smooth max in place of ReLU and max.",
    )
    seed: int = Field(0, ge=0, description="The seed for sampling.")
    total: bool = Field(False, description="Also write each set's total: the sum over its subsets.")
    involving: Names = Field([], description="Keep only the sets that contain one of these features.")
    across: bool = Field(False, description="Keep only the sets that join the words of different text columns.")
    min_size: int = Field(1, ge=1, description="Keep only the sets of at least this many features.")
    sets: Annotated[list[Annotated[Names, AfterValidator(_validate_set)]], BeforeValidator(_parse_sets)] = Field(
        [], description="Compute only these sets, such as [[a, b], [a, c, d]]. As a flag, also --sets a,b --sets a,c,d."
    )
    top: int | None = Field(
        None, ge=1, description="Keep each explanation's N largest sets, of those that the keys above select."
    )
    out: Path | None = Field(
        None,
        description="The file to write; {stem} in it makes one per input file. Default: standard output.",
    )
    format: Format | None = Field(
        None,
        description="table, csv, json, jsonl, parquet, shapiq, or reasons: sentences, or JSON with an out that ends in "
        ".json or .jsonl (also reasons-json and reasons-jsonl). "
        "Default: by extension; without out, a table on a terminal and CSV in a pipe.",
    )
    display_names: dict[str, str] = Field(
        {}, description="Feature → its name in the terminal table, in reason codes and in a waterfall."
    )
    adverse: Literal["higher", "lower"] = Field(
        "higher", description="For reason codes: whether a higher or a lower score of the target is adverse."
    )
    reasons: Literal["adverse", "favourable", "both"] = Field("both", description="The reason codes to list.")
    max_reasons: int = Field(4, ge=1, description="The most reason codes of each direction for a row.")
    checks: list[Check] = Field([], description="Assertions about the values; one that fails gives exit 1.")
    junit: Path | None = Field(None, description="A file for the checks' results as JUnit XML.")
    markdown: Path | None = Field(None, description="A file for the checks' results as Markdown.")
    jobs: int | None = Field(None, ge=1, le=1024, description="How many cores to use. Default: all.")
    shard: Annotated[str, AfterValidator(_validate_shard)] | None = Field(
        None, description="Explain one part of the rows, such as 2/8, counted from 1."
    )
    resume: bool = Field(False, description="Go on from where an interrupted run with this out stopped.")
    scheduler: str | None = Field(None, description="The address of a Dask scheduler to run on.")
    providers: CommaSeparatedList = Field(
        ["CPUExecutionProvider"], min_length=1, description="The onnxruntime execution providers to use."
    )

    def resolve_selection(self, inputs: InputBatch) -> Selection:
        selection = Selection.from_names(inputs.features, self.top, self.involving, self.min_size, self.sets)
        layout = inputs.text_layout if self.across else None
        return replace(selection, columns=tuple(layout.columns.tolist())) if layout else selection

    @property
    def groups_one_hot(self) -> bool:
        """False for `groups: none`, which is stored as an explicit empty mapping."""
        return bool(self.groups) or "groups" not in self.model_fields_set

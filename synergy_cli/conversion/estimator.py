"""A fitted estimator or a function of data frames, as a model of tensors."""

import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib.util import find_spec
from typing import Any

import numpy as np
import polars as pl

from synergy_cli.conversion import verification
from synergy_cli.conversion.booster import Booster
from synergy_cli.conversion.columns import (
    Column,
    FrameLibrary,
    TableSchema,
    describe_frame,
    describe_source,
    get_frame_library,
)
from synergy_cli.conversion.libraries import find_booster, format_error
from synergy_cli.conversion.sklearn_model import SklearnModel
from synergy_cli.conversion.source_model import ConversionError, SourceModel
from synergy_cli.core.arrays import Array, Tensors, count_rows, flatten_rows, take_rows
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.data.formats.raw_table import Dialect, create_raw_table, normalize_name
from synergy_cli.data.formats.sources import DataSource, resolve_sources
from synergy_cli.data.tabular.column_mapping import find_columns
from synergy_cli.data.tabular.dataset import TabularDataset
from synergy_cli.data.tabular.reader import read_features
from synergy_cli.data.tabular.side_columns import get_side_columns
from synergy_cli.model.function import TableFunction
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.links import LOG_ODDS, Link
from synergy_cli.model.loader import ModelFile, load_proto
from synergy_cli.spec.schema import Spec

LINK_ROW_COUNT = 64
PIPE_MESSAGE = "A fitted estimator is verified on the inputs first, so they can't be a pipe. Give a file."

log = logging.getLogger(__name__)


class FrameFunction(TableFunction):
    """A user's function, called on data frames with the dtypes of the inputs."""

    def __init__(self, function: Callable[[Any], Any], columns: Sequence[Column], frame: Any) -> None:
        self.function = function
        self.schema = TableSchema(tuple(columns), True, get_frame_library(frame), True, is_verbatim=True)
        self.signature = self.schema.signature

    def compute_output(self, tensors: Tensors) -> Any:
        return self.function(self.schema.build_table(tensors))


class Estimator(TableFunction):
    """Calls the library. `convert_to_onnx` returns a graph with the same inputs, which replaces those calls."""

    def __init__(self, estimator: Any, spec: Spec, source: DataSource | None = None) -> None:
        """`source` is the first of the inputs, if it is already open."""
        self.function = estimator
        self.model: SourceModel = find_booster(estimator) or SklearnModel(estimator)
        columns = _match_columns(self.model, _describe_inputs(spec, self.model.feature_names or (), source), spec)
        library_names = dict(zip((column.name for column in columns), self.model.feature_names or (), strict=False))
        self.schema = _build_schema(self.model, columns, spec)
        self._library_names = [library_names[column.name] for column in self.schema.columns if library_names]
        self.signature = self.schema.signature
        self.verifier: verification.GraphVerifier | None = None
        self._verified_row_count = 0
        self.name = f"{type(estimator).__module__.partition('.')[0]}.{type(estimator).__name__}"

    def compute_output(self, tensors: Tensors) -> Array:
        return self.model.to_class_columns(self._call_library(self.model.predict_output, tensors), True)

    def compute_margin(self, tensors: Tensors) -> Array:
        return self.model.to_class_columns(self._call_library(self.model.predict_margin, tensors), False)

    def _call_library(self, predict: Callable[[Any], Any], tensors: Tensors) -> Any:
        try:
            return predict(self.schema.build_table(tensors, self._library_names))
        except SynergyError:
            raise
        except Exception as error:  # the libraries' errors share no narrower base
            raise RowError(f"{self.name} can't predict: {format_error(error)}") from error

    def convert_to_onnx(self, dataset: TabularDataset) -> ModelFile | None:
        try:
            proto = self.build_graph(dataset)
        except ConversionError as error:
            self._discard_graph(error)
            return None
        self.conversion = {"estimator": self.name, "converted": True, "reason": None}
        return replace(load_proto(proto, self.name), labels=self.labels)

    def build_graph(self, dataset: TabularDataset) -> pb.ModelProto:
        """Return a graph that equals the library on the selected rows and around them, or raise ConversionError."""
        baselines, sample = dataset.empty_batch.baselines, dataset.reader.first_batch.get_valid_tensors()
        sample = sample if count_rows(sample) else baselines
        link = self._identify_link(verification.mix_rows(take_rows(sample, slice(LINK_ROW_COUNT)), baselines))
        # A booster's graph may be saved, or get new rows unverified, so it must also be right for any missing value.
        probes = verification.build_probes(self.schema, sample, baselines, isinstance(self.model, Booster))
        errors: list[Exception] = []
        try:
            for proto in self.model.iter_graphs(self.schema, link):
                try:
                    self.verifier = verification.GraphVerifier(proto)
                    self._verify_points(probes, "mixtures of rows, baselines, categories and missing values")
                    self._verify_rows(dataset.iter_selected_tensors(), baselines)
                    return proto
                except SynergyError as error:
                    errors.append(error)
        except Exception as error:  # the converters' errors share no narrower base
            errors.append(error)
        reason = (
            errors[0] if isinstance(errors[0], SynergyError) else f"The converter failed: {format_error(errors[0])}"
        )
        raise ConversionError(str(reason)) from errors[0]

    def verify_new_rows(self, dataset: TabularDataset) -> bool:
        if self.verifier is None or (self._is_trusted and isinstance(self.model, Booster)):
            return self.verifier is not None
        if dataset.is_single_pass:
            raise SynergyError(PIPE_MESSAGE)
        batches = dataset.iter_selected_tensors()
        if self._is_trusted:  # except for missing values, whose handling `convert_to_onnx` may not have seen
            batches = (tensors for tensors in batches if any(np.isnan(item).any() for item in tensors.values()))
        try:
            self._verify_rows(batches, dataset.empty_batch.baselines)
        except (ConversionError, RowError) as error:
            self._discard_graph(error)
        return self.verifier is not None

    def _discard_graph(self, error: SynergyError) -> None:
        log.warning(f"{self.name} is not converted to ONNX, so it is called directly, which is slower. {error}")
        self.verifier, self.conversion = None, {"estimator": self.name, "converted": False, "reason": str(error)}

    def _verify_rows(self, batches: Iterable[Tensors], baselines: Tensors) -> None:
        for rows in filter(count_rows, batches):
            self._verify_points(rows, "rows")
            if not self._is_trusted:
                self._verify_points(verification.mix_rows(rows, baselines), "mixtures of rows and baselines")
            self._verified_row_count += count_rows(rows)

    @property
    def _is_trusted(self) -> bool:
        """Whether new rows need no verification. The only row so far may have been the baseline itself."""
        return self.model.is_exact and self._verified_row_count > 1

    def _verify_points(self, tensors: Tensors, label: str) -> None:
        assert self.verifier is not None
        self.verifier.verify_points(tensors, (self.compute_output, self.compute_margin), label)

    def _identify_link(self, tensors: Tensors) -> Link | None:
        """Also set `labels` and `margin_unit`."""
        outputs, classes = self.compute_output(tensors), self.model.classes
        if classes is not None and len(classes) == outputs.shape[1]:
            self.labels = tuple(map(str, classes.tolist()))
        if (margins := self._call_library(self.model.predict_margin, tensors)) is None:
            return None
        margins = flatten_rows(np.asarray(margins))
        link = verification.identify_link(margins, outputs[:, -margins.shape[1] :])
        # The margin of a two-class softmax is the difference of its scores, which only the graph's analysis takes.
        if link and not (link.is_softmax and margins.shape[1] == 2):
            self.margin_unit = LOG_ODDS if margins.shape[1] < outputs.shape[1] else link.unit
        return link


def adapt_model(spec: Spec) -> Any:
    """Return `spec.model` as a TableFunction if it is an estimator or takes data frames, and else unchanged."""
    model = spec.model
    if isinstance(model, type):
        raise SynergyError(f"`model` is the class {model.__name__}. Give a fitted instance of it.")
    if not callable(model):
        if not any(hasattr(model, name) for name in ("predict", "predict_proba", "decision_function")):
            raise SynergyError(
                f"`model` is a {type(model).__name__}, which has no `predict`. Give a fitted estimator or pipeline, "
                "an ONNX file's path, an onnx.ModelProto or a function."
            )
        return Estimator(model, spec)
    if get_frame_library(spec.inputs) and spec.tokenizer is None:
        columns = _select_features(describe_frame(spec.inputs), spec)
        is_nested = any(isinstance(column.dtype, pl.List | pl.Array) for column in columns)  # these become arrays
        if not is_nested and any(column.is_text or column.has_category_dtype for column in columns):
            return FrameFunction(model, columns, spec.inputs)
    return model


def _describe_inputs(spec: Spec, names: Iterable[str], source: DataSource | None) -> list[Column]:
    if get_frame_library(spec.inputs):
        return describe_frame(spec.inputs)
    source = source or resolve_sources("inputs", spec.inputs, spec.id, Dialect.from_keys(vars(spec)))[0]
    if source.is_single_pass:
        raise SynergyError(PIPE_MESSAGE)
    return describe_source(source, list(map(normalize_name, names)))


def _find_columns(columns: Sequence[Column], names: Sequence[str]) -> list[Column | None]:
    table = create_raw_table("the inputs", [column.name for column in columns], lambda _: iter(()))
    return [None if index is None else columns[index] for index in find_columns(table, names)]


def _select_features(columns: Sequence[Column], spec: Spec) -> list[Column]:
    """Return the columns that `features` lists, or else all that no other key names, such as `id`."""
    reserved = (spec.id, spec.expected_output, *(name for key, name in get_side_columns(spec).items() if key != "by"))
    if not (names := read_features(spec.features, *reserved)):
        return [column for column in columns if column.name not in reserved]
    return [column or Column(name) for name, column in zip(names, _find_columns(columns, names), strict=True)]


def _match_columns(model: SourceModel, columns: Sequence[Column], spec: Spec) -> list[Column]:
    """Return one column for each of the model's, named as in the inputs: LightGBM stores `a b` as `a_b`."""
    if names := model.feature_names:
        return [column or Column(name) for name, column in zip(names, _find_columns(columns, names), strict=True)]
    selected = _select_features(columns, spec)
    if model.feature_count in (None, len(selected)):
        return selected
    return [Column(f"input[{index}]") for index in range(model.feature_count or 0)]


def _build_schema(model: SourceModel, columns: Sequence[Column], spec: Spec) -> TableSchema:
    columns, input_library = model.resolve_columns(columns), get_frame_library(spec.inputs)
    is_encoded = any(column.is_encoded for column in columns)
    is_columnar = model.needs_column_inputs or is_encoded or any(column.is_text for column in columns)
    library: FrameLibrary | None = None
    if model.feature_names or is_encoded or (model.feature_count is None and input_library):
        is_pandas = is_encoded or (find_spec("pandas") and (input_library != "polars" or isinstance(model, Booster)))
        library = "pandas" if is_pandas else "polars"
    has_names = bool(model.feature_names) or is_columnar
    return TableSchema(tuple(columns), has_names, library, is_columnar, is_verbatim=input_library is not None)

"""scikit-learn's estimators and pipelines, and any other object with their methods."""

import warnings
from collections.abc import Iterator, Sequence
from copy import copy
from dataclasses import replace
from typing import Any

import numpy as np

from synergy_cli.conversion import graph_assembly
from synergy_cli.conversion.booster import Booster
from synergy_cli.conversion.columns import MISSING_TEXT, Column, TableSchema
from synergy_cli.conversion.libraries import find_booster
from synergy_cli.conversion.source_model import ConversionError, SourceModel
from synergy_cli.core.errors import SynergyError, import_optional
from synergy_cli.model.graph.graphs import append_node
from synergy_cli.model.graph.protos import DTYPES, pb
from synergy_cli.model.links import Link

SCORE_METHODS = ("predict_proba", "decision_function", "predict")
FLOAT32_TREE_CLASSES = frozenset({"BaseDecisionTree", "BaseForest", "BaseGradientBoosting"})
"""These round their input to float32, as their graph does."""
MISSING_TEXT_ENCODER: dict[str, Any] = {"keys_strings": [MISSING_TEXT], "values_int64s": [1], "default_int64": 0}
TARGET_OPSETS = {"": graph_assembly.OPSET, graph_assembly.ML_DOMAIN: 3}


class SklearnModel(SourceModel):
    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        if hasattr(estimator, "__sklearn_tags__"):
            _validate_fitted(estimator)
        *self._transformers, self._final = _list_steps(estimator)
        self._method = next(name for name in SCORE_METHODS if hasattr(estimator, name))
        first = (self._transformers or [self._final])[0]
        if (names := getattr(first, "feature_names_in_", None)) is not None:
            self.feature_names = list(names)
        self.feature_count = getattr(first, "n_features_in_", None)
        classes = getattr(self._final, "classes_", None)
        if isinstance(classes, list) and self._method == "predict_proba":
            raise SynergyError(
                f"The {type(self._final).__name__} has {len(classes)} outputs with classes of their own. "
                "Pass a function that returns one of them, such as `lambda x: model.predict_proba(x)[0]`."
            )
        self._booster: Booster | None = find_booster(self._final)
        if self._booster:
            self.classes = self._booster.classes
        elif classes is not None and self._method != "predict":
            self.classes = np.asarray(classes)
        class_names = {cls.__name__ for cls in type(estimator).__mro__}
        self.is_exact = type(estimator).__module__.startswith("sklearn.") and bool(class_names & FLOAT32_TREE_CLASSES)
        self.needs_column_inputs = bool(self.feature_names) and hasattr(first, "transformers_")
        self._is_sparse = False
        self._missing_categories: dict[str, str] = {}
        """Column name → skl2onnx's text for the category of its missing values."""

    def resolve_columns(self, columns: Sequence[Column]) -> list[Column]:
        self._columns = list(columns)
        for index, categories in _iter_categories(self.estimator, range(len(columns))):
            known = tuple(value for value in categories if value is not None and value == value)
            is_text = columns[index].is_text or any(isinstance(value, str) for value in known)
            self._columns[index] = replace(columns[index], is_text=is_text, categories=known)
            if is_text and len(known) < len(categories):
                self._missing_categories[columns[index].name] = str(categories[-1])
        if self._booster and not self._transformers:  # as in a parameter search
            self._columns = self._booster.resolve_columns(columns)
        if not self.needs_column_inputs:
            return self._columns
        # A ColumnTransformer that selects by name doesn't need the columns that it drops.
        used = {index for _, indices in _iter_branches(self._transformers[0]) for index in indices}
        return [column for index, column in enumerate(self._columns) if index in used]

    def predict_output(self, table: Any) -> Any:
        scores = getattr(self.estimator, self._method)(table)
        return self.to_class_columns(scores, False) if self._method == "decision_function" else scores

    def predict_margin(self, table: Any) -> Any:
        if self._booster:
            for transformer in self._transformers:
                table = transformer.transform(table)
            self._is_sparse = hasattr(table, "tocsr")
            return self._booster.predict_margin(table)
        if self._method == "predict_proba" and hasattr(self.estimator, "decision_function"):
            return self.estimator.decision_function(table)
        return None

    def iter_graphs(self, schema: TableSchema, link: Link | None) -> Iterator[pb.ModelProto]:
        """Transformers run in float64 if they can, as a value that rounds differently may cross a tree's threshold."""
        if not schema.columns:
            raise ConversionError("It is not a scikit-learn estimator: it has no `n_features_in_`.")
        for dtype in (np.float64, np.float32) if self._transformers else (np.float32,):
            proto = graph_assembly.create_graph(schema)
            try:
                self._append_steps(proto, self._append_transformers(proto, schema, dtype), link)
            except Exception:  # the converters' errors share no narrower base
                if dtype is np.float32:
                    raise
            else:
                graph_assembly.remove_unused_nodes(proto)
                yield proto

    def _append_transformers(self, proto: pb.ModelProto, schema: TableSchema, dtype: type[np.floating]) -> str:
        if not self._transformers:
            return graph_assembly.append_matrix(proto, schema)
        inputs = {"input": (dtype, len(schema.columns))}
        if schema.is_columnar:
            inputs = {column.name: (np.object_ if column.is_text else dtype, 1) for column in self._columns}  # type: ignore[misc]
        tensors = [self._append_input(proto, name, kind) for name, (kind, _) in inputs.items()]
        names = self.feature_names if schema.is_columnar and self.feature_names else list(inputs)
        pipeline = import_optional("sklearn.pipeline", "convert").make_pipeline(*self._transformers)
        converted = _run_skl2onnx(pipeline, dict(zip(names, inputs.values(), strict=True)))
        [output] = graph_assembly.append_graph(proto, converted, tensors)
        return str(output.name)

    def _append_input(self, proto: pb.ModelProto, name: str, dtype: type[np.generic]) -> str:
        if name not in self._missing_categories:
            return name if dtype is np.object_ else graph_assembly.append_cast(proto, name, dtype)
        flags = append_node(proto, "LabelEncoder", name, domain=graph_assembly.ML_DOMAIN, **MISSING_TEXT_ENCODER)
        is_missing = graph_assembly.append_cast(proto, flags, np.bool_)
        return append_node(proto, "Where", is_missing, np.array([self._missing_categories[name]], object), name)

    def _append_steps(self, proto: pb.ModelProto, matrix: str, link: Link | None) -> None:
        if self._booster:
            booster = copy(self._booster)
            if self._is_sparse and type(self._final).__module__.startswith("xgboost"):
                booster.missing_value = 0.0  # XGBoost reads an absent entry as missing.
            booster.append_trees(proto, matrix, link)
            return
        converted = _run_skl2onnx(self._final, {"input": (np.float32, self._final.n_features_in_)})
        outputs = graph_assembly.append_graph(proto, converted, [graph_assembly.append_cast(proto, matrix, np.float32)])
        for output in outputs:
            dtype = DTYPES[output.type.tensor_type.elem_type]
            if dtype.kind != "f":
                graph_assembly.add_output(proto, "label", output.name, dtype)
            else:
                scores, name = output.name, "prediction" if self.classes is None else "probabilities"
                if _is_linear_svc(self._final) and len(self._final.classes_) == 2:  # it has only the second score
                    scores = append_node(proto, "Concat", append_node(proto, "Neg", scores), scores, axis=1)
                graph_assembly.add_output(proto, name, scores, dtype, None)


def _validate_fitted(estimator: Any) -> None:
    try:
        import_optional("sklearn.utils.validation", "convert").check_is_fitted(estimator)
    except import_optional("sklearn.exceptions", "convert").NotFittedError:
        raise SynergyError(f"The {type(estimator).__name__} is not fitted. Call its `fit` first.") from None


def _is_linear_svc(estimator: Any) -> bool:
    return type(estimator).__name__ == "LinearSVC"


def _list_steps(estimator: Any) -> list[Any]:
    """Flatten pipelines and parameter searches, without the steps that do nothing at prediction time."""
    if hasattr(estimator, "best_estimator_"):
        return _list_steps(estimator.best_estimator_)
    if hasattr(estimator, "named_steps"):
        return [step for _, item in estimator.steps for step in _list_steps(item)]
    return [] if estimator is None or isinstance(estimator, str) or hasattr(estimator, "fit_resample") else [estimator]


def _iter_branches(column_transformer: Any) -> Iterator[tuple[Any, list[int]]]:
    """Yield each transformer that is not `drop`, with the indices of its columns."""
    for name, transformer, _ in column_transformer.transformers_:
        if transformer != "drop" and (indices := column_transformer._transformer_to_input_indices[name]):
            yield transformer, indices


def _iter_categories(estimator: Any, indices: Sequence[int]) -> Iterator[tuple[int, Sequence[Any]]]:
    """Yield the index and categories of each column that reaches an encoder through imputers alone."""
    step = next((step for step in _list_steps(estimator) if not hasattr(step, "statistics_")), None)
    if hasattr(step, "transformers_"):
        for transformer, branch_indices in _iter_branches(step):
            yield from _iter_categories(transformer, [indices[index] for index in branch_indices])
    elif len(categories := getattr(step, "categories_", ())) == len(indices):
        yield from zip(indices, categories, strict=True)


def _run_skl2onnx(estimator: Any, inputs: dict[str, tuple[Any, int]]) -> pb.ModelProto:
    """`inputs` maps each name to its numpy type and its column count."""
    with warnings.catch_warnings(action="ignore"):
        skl2onnx = import_optional("skl2onnx", "convert")
        types = skl2onnx.common.data_types
        tensor_types = {np.float32: types.FloatTensorType, np.float64: types.DoubleTensorType}
        initial_types = [
            (name, tensor_types.get(kind, types.StringTensorType)([None, width]))
            for name, (kind, width) in inputs.items()
        ]
        has_zipmap = hasattr(estimator, "classes_") and not _is_linear_svc(estimator)
        proto: pb.ModelProto = skl2onnx.convert_sklearn(
            estimator,
            initial_types=initial_types,
            target_opset=TARGET_OPSETS,
            options={"zipmap": False} if has_zipmap else None,
            custom_conversion_functions={import_optional("sklearn.impute", "convert").SimpleImputer: _convert_imputer},
        )
    return proto


def _convert_imputer(scope: Any, operator: Any, container: Any) -> None:
    """skl2onnx's own converter rejects NaN as the missing value of text, and rounds numbers to float32."""
    imputer, output = operator.raw_operator, operator.outputs[0].full_name
    if imputer.add_indicator:
        raise ConversionError("skl2onnx doesn't convert a SimpleImputer with `add_indicator`.")

    def add_node(op_type: str, *inputs: str, **attributes: Any) -> str:
        container.add_node(op_type, list(inputs), [name := scope.get_unique_variable_name(op_type)], **attributes)
        return str(name)

    values = add_node("Concat", *operator.input_full_names, axis=1)
    element_type = operator.inputs[0].type._get_element_onnx_type()
    if element_type == pb.TensorProto.STRING:
        statistics = [str(value).encode() for value in imputer.statistics_]
        flags = add_node(
            "LabelEncoder", values, op_domain=graph_assembly.ML_DOMAIN, op_version=2, **MISSING_TEXT_ENCODER
        )
        is_missing = add_node("Cast", flags, to=pb.TensorProto.BOOL)
    else:
        statistics, is_missing = imputer.statistics_.astype(float).tolist(), add_node("IsNaN", values)
    container.add_initializer(
        fill := scope.get_unique_variable_name("fill"), element_type, [len(statistics)], statistics
    )
    container.add_node("Where", [is_missing, fill, values], [output])

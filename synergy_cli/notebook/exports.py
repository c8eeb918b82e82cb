"""Conversion of a result to the types of shap and shapiq."""

from importlib import import_module
from types import ModuleType
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl

from synergy_cli.comparison.omitted_sets import OmittedSets
from synergy_cli.comparison.source_rows import InputReader
from synergy_cli.core.arrays import Array, Floats
from synergy_cli.core.errors import SynergyError, format_unknown_name
from synergy_cli.core.selection import Selection
from synergy_cli.methods.base import Axiom
from synergy_cli.methods.registry import METHODS
from synergy_cli.notebook.plot import open_result_set
from synergy_cli.results.formats.shapiq import build_header
from synergy_cli.results.input_values import format_input
from synergy_cli.results.result import Explanation

if TYPE_CHECKING:
    from synergy_cli.notebook.result import Result

SHAPLEY_SINGLETON_METHODS = ("shapley-interaction",)
"""These aren't complete, but their single features have the Shapley values."""


def convert_to_shapiq(result: Result, row: int | None, method: str | None, target: Any) -> Any:
    shapiq, heads = _import_library("shapiq"), _select_explanations(result, row, method, target)
    if row is not None and len(heads) > 1:
        raise SynergyError(f"Row {row} has {len(heads)} explanations. Choose one with `method` and `target`.")
    converted = []
    for explanation in map(result.__getitem__, heads["index"]):
        if explanation.status == "failed":
            raise SynergyError(f"Row {explanation.row} failed, so it has no values. {explanation.message}")
        indices = {name: index for index, name in enumerate(explanation.features)}
        keys = [tuple(sorted(map(indices.__getitem__, names))) for names in explanation.sets]
        values = {(): explanation.baseline_prediction} | dict(zip(keys, explanation.values.tolist(), strict=True))
        # CSV and Parquet store only the run's engines.
        engines = (
            [explanation.engine]
            if explanation.engine
            else (result.run or {}).get("engines", {}).get(explanation.method, ())
        )
        converted.append(
            shapiq.InteractionValues(
                values, **build_header(vars(explanation) | explanation.details, len(indices), engines)
            )
        )
    return converted if row is None else converted[0]


def convert_to_shap(
    result: Result, row: int | None, method: str | None, target: Any, has_interactions: bool, inputs: Any
) -> Any:
    shap, heads = _import_library("shap"), _select_explanations(result, row, method, target)
    heads = heads.filter(method=heads["method"][0])
    rows = heads.select("source", "row").unique(maintain_order=True)
    if result.features is None and len(rows) > 1:
        raise SynergyError("Each row has its own features, so there is no single array. Choose one with `row`.")
    features = result.features or result[heads["index"][0]].features
    _validate_complete(result, len(features), heads["order"][0])
    explanations = list(map(result.__getitem__, heads["index"]))
    compute_values = _build_matrix if has_interactions else _split_values
    values = np.stack([compute_values(explanation, features) for explanation in explanations])
    base_values, targets = heads["baseline_prediction"].to_numpy(), heads["target"].unique(maintain_order=True)
    output_names = None
    if len(heads) > len(rows):  # shap has the outputs on the last axis
        values = np.moveaxis(values.reshape(len(rows), len(targets), *values.shape[1:]), 1, -1)
        base_values, output_names = base_values.reshape(len(rows), -1), targets.to_list()
    display_names = result.run["spec"].get("display_names", {}) if result.run else {}
    converted = shap.Explanation(
        values,
        base_values,
        data=_read_data(result, rows, features, inputs),
        feature_names=[display_names.get(name, name) for name in features],
        output_names=output_names,
    )
    return converted if row is None else converted[0]


def _import_library(name: str) -> ModuleType:
    try:
        return import_module(name)
    except ModuleNotFoundError as error:
        raise SynergyError(
            f"`to_{name}` needs {name}, and {error.name} is not installed. Run: pip install {name}"
        ) from error


def _select_explanations(result: Result, row: int | None, method: str | None, target: Any) -> pl.DataFrame:
    """Return the matching rows of `heads`, with their `index`."""
    heads = result.heads.with_row_index()
    for key, value in {"method": method, "target": target, "row": row}.items():
        known = heads[key].drop_nulls().cast(pl.String)
        if value is not None and str(value) not in known:
            raise SynergyError(format_unknown_name(key, str(value), known.unique(maintain_order=True)))
        heads = heads if value is None else heads.filter(pl.col(key).cast(pl.String) == str(value))
    if row is not None and heads["source"].n_unique() > 1:
        raise SynergyError(f"Several files have a row {row}. Convert all rows, and index the return value.")
    return heads


def _validate_complete(result: Result, feature_count: int, order: int) -> None:
    omitted = OmittedSets.from_run(result.run)
    is_truncated = omitted.top is not None and omitted.top < Selection().count_sets(feature_count, order)
    if is_truncated or omitted.has_filter or omitted.max_magnitude:
        raise SynergyError(
            "shap needs each feature's whole value, and the result has only some sets. Explain without `top`, "
            "`involving`, `min_size` and `sets`, or with `method='shapley'`."
        )


def _split_values(explanation: Explanation, features: tuple[str, ...]) -> Floats:
    """Return [feature]: its equal share of each set that contains it."""
    method, indices = METHODS[explanation.method], {name: index for index, name in enumerate(features)}
    max_size = 1 if method.name in SHAPLEY_SINGLETON_METHODS else explanation.order
    if max_size > 1 and not method.satisfies_axiom(Axiom.COMPLETENESS, explanation.order, len(features)):
        raise SynergyError(
            f"The values of {method.name} at order {explanation.order} don't add up to the prediction, as shap's "
            "must. Use a `method` such as shapley or shapley-taylor, or `to_shapiq`."
        )
    values = np.full(len(features), np.nan if explanation.status == "failed" else 0.0)
    for names, value in zip(explanation.sets, explanation.values.tolist(), strict=True):
        for name in names if len(names) <= max_size else ():
            values[indices[name]] += value / len(names)
    return values


def _build_matrix(explanation: Explanation, features: tuple[str, ...]) -> Floats:
    if explanation.order != 2:
        raise SynergyError(f"`interactions` needs order 2, and {explanation.method} has order {explanation.order}.")
    indices = {name: index for index, name in enumerate(features)}
    matrix = np.full((len(features),) * 2, np.nan if explanation.status == "failed" else 0.0)
    for names, value in zip(explanation.sets, explanation.values.tolist(), strict=True):
        first, second = indices[names[0]], indices[names[-1]]
        matrix[first, second] = matrix[second, first] = value / len(names)
    return matrix


def _read_data(result: Result, rows: pl.DataFrame, features: tuple[str, ...], inputs: Any) -> Array | None:
    """Return the values [row, feature] of `rows`, or None if the inputs are not at hand."""
    result_set = open_result_set(result)
    reader = InputReader(result_set, inputs, result.list_input_rows())
    sources = {name: result_set.get_source_index(0, name) for name in rows["source"].unique()}
    keys = rows.with_columns(pl.col("source").replace_strict(sources, return_dtype=pl.UInt32))
    try:
        describer, frame = reader.describer, reader.read_rows(keys, features)
    except SynergyError:
        return None
    aligned = keys.join(frame, ["source", "row"], "left", maintain_order="left")["inputs"].struct.unnest()
    columns = []
    for feature in features:
        named = pl.DataFrame(map(aligned.get_column, describer.columns[feature]))
        if named.width == 1 and named.dtypes[0].is_numeric():
            columns.append(named.to_series().to_numpy())
        else:
            # A missing value becomes text too, as shap's scatter plot sorts the column.
            entries = (describer.describe_feature(feature, item).values for item in named.iter_rows(named=True))
            columns.append(np.array([format_input(entry["value"]) if entry else np.nan for entry in entries], object))
    return np.column_stack(columns)

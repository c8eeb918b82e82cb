"""LightGBM's Booster and its scikit-learn estimators."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import lightgbm
import numpy as np

from synergy_cli.conversion.booster import Booster, Trees, run_onnxmltools
from synergy_cli.conversion.columns import Column
from synergy_cli.conversion.source_model import ConversionError
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.data.formats.number_parsing import parse_number

SPLITS = re.compile(r"^threshold=(.*)\ndecision_type=(.*)$", re.MULTILINE)
CATEGORICAL_BIT = 1
"""Of `decision_type`. The threshold of such a split is the index of its set of categories."""
MAX_ASSIGNMENTS = 1000


class LightGBMModel(Booster):
    feature_count: int
    input_dtype = np.float64

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self._booster = booster = getattr(estimator, "booster_", estimator)
        self.feature_count, names = booster.num_feature(), booster.feature_name()
        if names != [f"Column_{index}" for index in range(self.feature_count)]:
            self.feature_names = names
        text = booster.model_to_string()  # up to `best_iteration`, like `predict`
        self._text, _, parameters = text.partition("\nend of trees")
        self._header = dict(line.partition("=")[::2] for line in text.partition("\n\n")[0].split("\n"))
        self._width = int(self._header["num_tree_per_iteration"])
        objective = self._header.get("objective", "")
        if objective.startswith(("binary", "multiclass")):
            self.classes = getattr(estimator, "classes_", np.arange(max(self._width, 2)))
        self._margin_factor = float(match[1]) if (match := re.search(r"sigmoid:(\S+)", objective)) else 1.0
        if "average_output" in self._header:
            self._margin_factor /= self._text.count("\nTree=") / self._width
        if "[zero_as_missing: 1]" in parameters:
            self.missing_value = 0.0

    def resolve_columns(self, columns: Sequence[Column]) -> list[Column]:
        """A `feature_infos` entry is [min:max] for a numeric column, the codes for a categorical one, or none."""
        infos = self._header["feature_infos"].split()
        resolved = [
            replace(column, categories=()) if info[0] not in "[n" else column
            for column, info in zip(columns, infos, strict=True)
        ]
        category_lists = self._booster.pandas_categorical or []
        for index, categories in zip(_locate_categories(category_lists, columns, infos), category_lists, strict=True):
            resolved[index] = columns[index].with_encoding(categories)
        return resolved

    def predict_output(self, table: Any) -> Any:
        return self._booster.predict(table)

    def predict_margin(self, table: Any) -> Any:
        return self._booster.predict(table, raw_score=True) * self._margin_factor

    def export_trees(self) -> Trees:
        if "\nis_linear=1" in self._text:
            raise ConversionError("onnxmltools doesn't convert trees with linear leaves (`linear_tree`).")
        # onnxmltools rounds thresholds to float32, so it gets their ranks, with 0 at 0 to keep their signs.
        thresholds = np.unique([0.0, *(float(text) for line, _ in SPLITS.findall(self._text) for text in line.split())])
        zero_rank = np.searchsorted(thresholds, 0)

        def replace_by_ranks(match: re.Match[str]) -> str:
            values, kinds = np.array(match[1].split(), float), np.array(match[2].split(), int)
            ranks = np.where(kinds & CATEGORICAL_BIT, values, np.searchsorted(thresholds, values) - zero_rank)
            return f"threshold={' '.join(map(str, ranks.astype(int).tolist()))}\ndecision_type={match[2]}"

        header = self._header | {"num_class": "1", "num_tree_per_iteration": "1", "objective": "regression"}
        lines = [
            f"{key}={value}" for key, value in header.items() if key not in ("tree", "tree_sizes", "average_output")
        ]
        trees = SPLITS.sub(replace_by_ranks, self._text.partition("\n\n")[2])
        regressor = lightgbm.Booster(model_str="\n".join(["tree", *lines, "", trees, "end of trees", ""]))
        attributes = run_onnxmltools("lightgbm", regressor, self.feature_count)
        values, is_ranked = (
            attributes["nodes_values"].astype(float),
            np.array(attributes["nodes_modes"]) == "BRANCH_LEQ",
        )
        values[is_ranked] = thresholds[values[is_ranked].astype(int) + zero_rank]
        attributes["nodes_values"] = values
        attributes["target_ids"] = attributes["target_treeids"] % self._width
        attributes["target_weights"] = attributes["target_weights"].astype(float) * self._margin_factor
        return Trees(attributes, np.zeros(self._width))


def _locate_categories(category_lists: list[list[Any]], columns: Sequence[Column], infos: list[str]) -> Sequence[int]:
    """Return the column of each list. LightGBM stores the lists in column order, but not their columns."""
    typed = [index for index, column in enumerate(columns) if column.has_category_dtype]
    if len(typed) == len(category_lists) or not category_lists:
        return typed[: len(category_lists)]
    candidates = [
        [index for index, column in enumerate(columns) if _may_hold(column, infos[index], categories)]
        for categories in category_lists
    ]
    # An ordered category is numeric to LightGBM, so a column that it lists as categorical is only the likelier one.
    declared = [[index for index in indices if infos[index][0] not in "[n"] or indices for indices in candidates]
    required = {index for indices in candidates for index in indices if _exceeds_range(columns[index], infos[index])}
    for choices in (declared, candidates):
        assignments = list(filter(required.issubset, islice(_iter_increasing(choices, 0), MAX_ASSIGNMENTS)))
        effects = {
            tuple((index, tuple(values)) for index, values in zip(indices, category_lists, strict=True)
            if values != list(range(len(values))) and infos[index] != "none")
            for indices in assignments
        }  # fmt: skip
        if len(effects) == 1:
            return assignments[0]
    unresolved = min(zip(candidates, category_lists, strict=True), key=lambda item: (len(item[0]) == 1, len(item[0])))
    names = format_names(columns[index].name for index in unresolved[0]) or "no column of the inputs"
    raise SynergyError(
        f"The model doesn't store which column has the categories {format_names(unresolved[1], 6)}, and they fit "
        f"{names}. Give the values of the training data, not their codes, or a data frame with its category dtypes."
    )


def _may_hold(column: Column, info: str, categories: list[Any]) -> bool:
    """Return whether the training codes in `info` and the column's values both fit `categories`."""
    if not all(code.is_integer() and -1 <= code < len(categories) for code in _parse_info(info)):
        return False
    if column.with_encoding(categories).is_text:
        texts = {str(category).strip() for category in categories}
        return not column.values or any(str(value).strip() in texts for value in column.values)
    numbers = _list_numbers(column)
    return not column.is_text and (not numbers or 2 * len(numbers.intersection(categories)) > len(numbers))


def _exceeds_range(column: Column, info: str) -> bool:
    """Return whether the column has a value above all those that the trees were trained on."""
    return info != "none" and max(_list_numbers(column), default=-np.inf) > max(_parse_info(info))


def _parse_info(info: str) -> list[float]:
    return [] if info == "none" else [float(code) for code in info.strip("[]").split(":")]


def _list_numbers(column: Column) -> set[float]:
    numbers = (parse_number(str(value)) for value in column.values)
    return {number for number in numbers if number is not None and number == number}


def _iter_increasing(choices: Sequence[Sequence[int]], start: int) -> Iterator[tuple[int, ...]]:
    if not choices:
        yield ()
        return
    for index in (index for index in choices[0] if index >= start):
        rests = _iter_increasing(choices[1:], index + 1)
        if (first := next(rests, None)) is None:
            return  # a later index leaves even fewer choices
        yield (index, *first)
        yield from ((index, *rest) for rest in rests)


def load_file(path: Path) -> Any:
    return lightgbm.Booster(model_str=path.read_text("utf-8"))

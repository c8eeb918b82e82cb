"""The input values that a counterexample search combines."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from synergy_cli.core.arrays import (
    Array,
    Floats,
    Ints,
    Tensors,
    count_rows,
    flatten_rows,
    join_rows,
    split_range,
    take_rows,
)
from synergy_cli.core.errors import RowError
from synergy_cli.core.inputs import FIXED
from synergy_cli.model.analysis.categories import find_known_values
from synergy_cli.model.graph.protos import pb

MAX_CATEGORIES = 256
MULTIPLES = np.array([0, *np.outer([0.01, 0.1, 0.5, 1, 2, 5, 10, 100, 1000], [1, -1]).ravel()])
"""Of an element's largest observed magnitude."""
UNKNOWN_CATEGORY = "?"


def evaluate_valid_points(function: Callable[[Tensors], Array], points: Tensors, width: int) -> Floats:
    """Return `function` as [point, width], with NaN for each point that makes it raise RowError."""
    if (count := count_rows(points)) > 0:
        with suppress(RowError):
            return function(points).astype(float)
    if count < 2:
        return np.full((count, width), np.nan)
    halves = (take_rows(points, half) for half in split_range(count, (count + 1) // 2))
    return np.concatenate([evaluate_valid_points(function, half, width) for half in halves])


class CandidatePool:
    """Rows of values. A point takes each *variable* from any row: an element, or a one-hot group of them.

    Later rows are less like the data. A row has the first row's value for a variable that it adds nothing to.
    """

    def __init__(self, observed: Tensors, feature_index: Mapping[str, Ints]) -> None:
        self.shapes = {name: tensor.shape[1:] for name, tensor in observed.items()}
        self.values: Tensors = {name: flatten_rows(tensor) for name, tensor in observed.items()}
        self.dtypes = [tensor.dtype for tensor in self.values.values() for _ in range(tensor.shape[1])]
        self.features = np.concatenate([feature_index[name] for name in observed])
        numbers = self.convert_to_numbers(self.values)
        magnitudes = np.where(np.isfinite(numbers), abs(numbers), 0).max(axis=0)
        self.scales: Floats = np.where(magnitudes > 0, magnitudes, 1)
        self.variables = np.arange(len(self.features))
        """[element]: the first element of its variable."""
        self.is_numeric = np.array([dtype.kind in "fiu" for dtype in self.dtypes])
        """[element]: whether it may take any number."""
        self._one_hot_values: dict[int, Sequence[Any]] = {}
        for feature in np.flatnonzero(np.bincount(self.features[self.features != FIXED]) > 1):
            group = np.flatnonzero(self.features == feature)
            if np.isin(numbers[:, group], (0, 1)).all() and (numbers[:, group].sum(axis=1) <= 1).all():
                self.variables[group], self.is_numeric[group] = group[0], False
                self._one_hot_values |= dict(
                    zip(group.tolist(), np.eye(len(group), MAX_CATEGORIES)[:, : len(group)], strict=True)
                )

    def __len__(self) -> int:
        return count_rows(self.values)

    @staticmethod
    def convert_to_numbers(points: Tensors) -> Floats:
        """Return [point, element], with NaN for strings."""
        parts = [np.full(item.shape, np.nan) if item.dtype.hasobject else item for item in points.values()]
        return np.concatenate(parts, axis=1, dtype=float)

    def split_elements(self, array: Array) -> dict[str, Array]:
        """Split the last axis, [element], by model input."""
        starts = np.cumsum([tensor.shape[1] for tensor in self.values.values()])[:-1]
        return dict(zip(self.values, np.split(array, starts, axis=-1), strict=True))

    def to_model_inputs(self, points: Tensors) -> Tensors:
        return {name: tensor.reshape(-1, *self.shapes[name]) for name, tensor in points.items()}

    def build_points(self, choices: Ints) -> Tensors:
        """`choices` [point, element] holds a row of the pool for each variable."""
        rows = self.split_elements(choices[:, self.variables])
        return {name: np.take_along_axis(tensor, rows[name], axis=0) for name, tensor in self.values.items()}

    def build_rows(self, values: Mapping[int, Sequence[Any] | Array]) -> Tensors:
        """Return rows that hold the `values` of each element in order."""
        rows = take_rows(self.values, np.zeros(max(map(len, values.values()), default=0), int))
        columns = [column for tensor in rows.values() for column in tensor.T]
        for element, items in values.items():
            if (dtype := self.dtypes[element]).kind in "iu":
                limits = max(np.iinfo(dtype).min, -(2**53)), min(np.iinfo(dtype).max, 2**53)
                columns[element][: len(items)] = np.round(np.array(items, float)).clip(*limits)
            else:
                columns[element][: len(items)] = items
        return rows

    def add_values(self, values: Mapping[int, Sequence[Any] | Array]) -> None:
        self.values = join_rows([self.values, self.build_rows(values)])

    def add_categories(self, proto: pb.ModelProto) -> None:
        """Add the values that the graph's encoders know, and every column of a one-hot group."""
        values: dict[int, Sequence[Any]] = {
            element: [False, True] for element, dtype in enumerate(self.dtypes) if dtype.kind == "b"
        }
        for element, known in find_known_values(proto, self.to_model_inputs(take_rows(self.values, slice(1)))).items():
            is_text = self.dtypes[element].hasobject
            items = {*known.categories, *known.tested_codes, *range(min(known.code_count, MAX_CATEGORIES))}
            values[element] = sorted(item for item in items if isinstance(item, str) == is_text and item == item)
            self.is_numeric[element] &= not known.code_count  # A lookup fails on other numbers.
        self.add_values(values | self._one_hot_values)

    def add_multiples(self) -> None:
        elements = np.flatnonzero(self.is_numeric).tolist()
        self.add_values({element: MULTIPLES * self.scales[element] for element in elements})

    def add_missing_values(self) -> None:
        """Add NaN, infinities and an unknown category, which trees and encoders route separately."""
        is_float = self.is_numeric & [dtype.kind == "f" for dtype in self.dtypes]
        texts = {element: [UNKNOWN_CATEGORY] for element, dtype in enumerate(self.dtypes) if dtype.hasobject}
        self.add_values({**dict.fromkeys(np.flatnonzero(is_float).tolist(), (np.nan, np.inf, -np.inf)), **texts})

"""The interface of a fitted model from another library."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from synergy_cli.conversion.columns import Column, TableSchema
from synergy_cli.core.arrays import Array, flatten_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.links import Link


class ConversionError(SynergyError):
    """The model has no ONNX graph that equals it."""


class SourceModel(ABC):
    """`table` is a data frame or an array [row, column], as the library takes it."""

    feature_names: Sequence[str] | None = None
    feature_count: int | None = None
    classes: Array | None = None
    """A classifier's label for each output column."""
    is_exact = False
    """Whether its graph makes the same comparisons as the library, so that new rows need no verification."""
    needs_column_inputs = False

    def __init__(self, estimator: Any) -> None:
        self.estimator = estimator

    def resolve_columns(self, columns: Sequence[Column]) -> list[Column]:
        """Given one column for each of the model's, return those that it reads, with their categories."""
        return list(columns)

    @abstractmethod
    def predict_output(self, table: Any) -> Any:
        """Return the probabilities or predictions."""

    @abstractmethod
    def predict_margin(self, table: Any) -> Any:
        """Return the scores before the link, or None if the library doesn't give them."""

    @abstractmethod
    def iter_graphs(self, schema: TableSchema, link: Link | None) -> Iterator[pb.ModelProto]:
        """Yield unverified graphs with the inputs of `schema`, the most precise first."""

    def to_class_columns(self, scores: Any, is_probability: bool) -> Array:
        """Return [row, column]. A binary classifier's only score becomes one column for each class."""
        matrix = flatten_rows(np.asarray(scores))
        if self.classes is not None and len(self.classes) == 2 and matrix.shape[1] == 1:
            return np.hstack([1 - matrix if is_probability else -matrix, matrix])
        return matrix

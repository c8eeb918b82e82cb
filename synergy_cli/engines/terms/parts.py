"""The interface of a part: some terms of a sum, and the algorithm that explains them."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import ClassVar

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints, Tensors, take_rows
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.selection import Selection
from synergy_cli.core.set_values import SetValues
from synergy_cli.methods.base import MethodOrder
from synergy_cli.model.structure.terms import Terms


@dataclass(frozen=True)
class Request:
    """Rows whose FIXED elements are equal, so that they share their baselines."""

    inputs: InputBatch
    baselines: Tensors
    """The model inputs at the empty coalition."""
    targets: Sequence[int]
    rounding_errors: list[Floats]
    """For each method, [row, target, size − 1]: what the model's own rounding adds to a value's error."""
    work_factor: float = 1.0
    """Scales the work of an approximation."""

    def take_rows(self, rows: slice) -> Request:
        errors = [errors[rows] for errors in self.rounding_errors]
        return replace(self, inputs=self.inputs.take_rows(rows), rounding_errors=errors)

    def get_baselines(self, block: slice) -> tuple[Tensors, Floats]:
        return take_rows(self.baselines, block), self.inputs.weights[block]


@dataclass(frozen=True)
class PartResult:
    estimates: Sequence[SetValues]
    """For each method, [row, target, slot], with `members`. The errors leave out the model's rounding."""
    calls: Ints | int = 0
    hints: dict[int, str] = field(default_factory=dict)


@dataclass(frozen=True)
class PartSettings:
    """What all parts of a plan depend on."""

    method_orders: tuple[MethodOrder, ...]
    selection: Selection
    target_count: int
    baseline_count: int

    @property
    def order(self) -> int:
        return max(method_order.order for method_order in self.method_orders)

    def find_max_coalition_size(self, player_count: int) -> int:
        """Return the size of the largest coalitions that the values depend on."""
        is_synergy = self.order < player_count and all(
            method_order.is_synergy_at(size, player_count)
            for method_order in self.method_orders
            for size in range(1, method_order.order + 1)
        )
        return self.order if is_synergy else player_count


class Part(ABC):
    algorithm: ClassVar[str]
    is_refinable: ClassVar[bool] = False
    """Whether its errors fall as `Request.work_factor` grows."""
    is_exact = True
    """Whether its errors are expected to be below the model's rounding."""

    def __init__(self, terms: Sequence[Terms], settings: PartSettings) -> None:
        self.groups, self.settings = terms, settings

    def get_algorithm(self, inputs: InputBatch) -> str:
        return self.algorithm

    @abstractmethod
    def count_values(self, inputs: InputBatch, method_order: MethodOrder) -> int:
        """Return a bound on the values of one row and target."""

    @abstractmethod
    def estimate_cost(self, inputs: InputBatch) -> tuple[Array | float, Array | float]:
        """Return the model calls and the FLOPs of each row."""

    @abstractmethod
    def explain_rows(self, request: Request) -> PartResult: ...


def group_by_features(terms: Terms) -> dict[tuple[int, ...], Ints]:
    """Map each distinct set of features to its terms."""
    groups: dict[tuple[int, ...], list[int]] = {}
    for index, features in enumerate(terms.features):
        groups.setdefault(tuple(features.tolist()), []).append(index)
    return {features: np.array(indices) for features, indices in groups.items()}

"""The Engine interface: an algorithm bound to one model, with its limits and its cost."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from synergy_cli.core.arrays import Array, Bools, Tensors
from synergy_cli.core.estimate import InteractionEstimate
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.selection import Selection
from synergy_cli.methods.base import MethodOrder
from synergy_cli.model.model import Model
from synergy_cli.spec.schema import Spec


@dataclass(frozen=True)
class EngineContext:
    """Everything that planning may depend on, so that every shard and worker plans alike."""

    spec: Spec
    model: Model
    probes: Tensors
    """Valid model inputs for validating shortcuts. The first is a baseline."""


@dataclass(frozen=True)
class CostEstimate:
    calls: Array
    """[row]: the model evaluations expected."""
    flops: Array
    """[row]: all the work, in the units of `ModelCost.flops`. Chunks are split by it."""
    memory_bytes: float
    """Bytes that one core needs, beyond the model and the values."""
    max_calls: Array | None = None
    """[row]: the bound on the model evaluations, if they may exceed `calls`."""

    @property
    def call_limits(self) -> Array:
        return self.calls if self.max_calls is None else self.max_calls


class Engine(ABC):
    """Created once for a run, and then used by several threads at once.

    The constructor raises a SynergyError that says why, if the engine can't be used on the model.
    """

    name: ClassVar[str]
    reason: str
    """Why it is a good choice, for --dry-run."""

    def __init__(self, context: EngineContext) -> None:
        self.spec = context.spec
        self.model = context.model

    def get_selection(self, inputs: InputBatch) -> Selection:
        """Return the sets that `estimate` must hold, unless they are zero. The runner drops any others."""
        selection = self.spec.resolve_selection(inputs)
        return selection.add_subsets() if self.spec.total else selection

    def count_values(self, inputs: InputBatch, method_order: MethodOrder) -> int:
        """Return a bound on the values that `estimate` holds for one row and target: by default, every set.

        The planner calls this before `supports_rows`, and skips an engine that would exceed its limit.
        """
        return Selection().count_sets(inputs.feature_count, method_order.order)

    def describe_terms(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> list[dict[str, Any]]:
        """Return the terms that it explains separately, for --dry-run."""
        return []

    def list_warnings(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> list[str]:
        """Return why the budget is unlikely to resolve what is asked for some rows, for --dry-run."""
        return []

    def count_chunk_rows(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> int:
        """Return how many rows a chunk should have at least, as they share work that depends on the baselines.

        Above 1, the engine must support all rows with these baselines, and not allocate [row, baseline, feature].
        """
        return 1

    @abstractmethod
    def supports_rows(self, inputs: InputBatch, method_order: MethodOrder) -> Bools:
        """Return [row]: whether the engine can compute `method_order` for each row within its limits."""

    @abstractmethod
    def get_unsupported_reason(self, row: InputBatch, method_order: MethodOrder) -> str:
        """Return why the single `row` is not supported, and which setting would fit."""

    @abstractmethod
    def estimate_cost(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> CostEstimate:
        """Return the cost of `estimate`, from the inputs and the graph alone, never from a clock."""

    @abstractmethod
    def estimate(
        self, inputs: InputBatch, method_orders: Sequence[MethodOrder], targets: Sequence[int]
    ) -> list[InteractionEstimate]:
        """Compute the interactions of `targets`, one estimate for each of `method_orders`.

        A RowError fails only the rows that cause it, and an EngineFallback reruns its rows without shortcuts.
        """

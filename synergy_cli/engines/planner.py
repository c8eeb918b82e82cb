"""The planner assigns each row and method to the first engine that supports it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pkgutil import resolve_name
from threading import Lock
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Ints, join_rows, take_rows
from synergy_cli.core.errors import FEWER_FEATURES_HINT, SynergyError
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.selection import MAX_SET_COUNT, Selection
from synergy_cli.engines.base import Engine, EngineContext
from synergy_cli.engines.budgets import MAX_SEARCHED_ORDER
from synergy_cli.engines.registry import ENGINES
from synergy_cli.methods.base import Method, MethodOrder
from synergy_cli.methods.registry import METHODS
from synergy_cli.model.targets import choose_targets
from synergy_cli.spec.schema import NO_SELECTION

MAX_VALUES = 2**25
"""In the estimates of one row, over all methods and targets."""
MAX_ZERO_FILLED_SETS = 2**16
"""A larger selection lists only the sets that its engine holds."""
FLOPS_PER_VALUE = 9_000
VALUES_PER_METADATA_ROW = 16


@dataclass(frozen=True)
class EngineAssignment:
    """Rows of a chunk, and the methods that one engine computes for them with shared model calls."""

    engine: Engine
    method_orders: list[MethodOrder]
    row_indices: Ints


class Planner:
    def __init__(self, context: EngineContext) -> None:
        self.context = context
        self.spec = context.spec
        self.model = context.model
        self.methods = [METHODS[name] for name in self.spec.method]
        self.targets = choose_targets(self.model, self.spec.target)
        """None stands for each row's predicted class."""
        self._engine_names = {method: self._list_engine_names(method) for method in self.methods}
        self._engines: dict[str, Engine | SynergyError] = {}
        self._selection_planners: dict[str, Planner] = {}
        self._lock = Lock()

    @cached_property
    def fallback(self) -> Planner:
        """The planner for the rows on which a shortcut fails. Without shortcuts, a model has no terms."""
        spec = self.spec.model_copy(update={"engine": "auto"}) if self.spec.engine == "terms" else self.spec
        return Planner(replace(self.context, spec=spec, model=self.model.get_reference_model()))

    def replace_selection(self, **keys: Any) -> Planner:
        """Return the planner that selects sets by the spec's `keys` alone."""
        if (cache_key := repr(keys)) not in self._selection_planners:
            spec = self.spec.model_copy(update=NO_SELECTION | keys)
            self._selection_planners.setdefault(cache_key, Planner(replace(self.context, spec=spec)))
        return self._selection_planners[cache_key]

    def resize_for_inputs(self, inputs: InputBatch) -> Planner:
        """Return the planner for `inputs`, which differs if the output's width follows their length."""
        if not self.model.has_variable_width or not len(inputs):
            return self
        if inputs.input_transform:
            raise SynergyError(
                f"The output '{self.model.output_name}' has a column for each position, and removing words shifts "
                "the positions. Set `baseline` to mask, pad or unk."
            )
        if all(tensor.shape[1:] == self.context.probes[name].shape[1:] for name, tensor in inputs.rows.items()):
            return self
        probes = join_rows([take_rows(inputs.baselines, slice(1)), inputs.rows])
        return Planner(EngineContext(self.spec, self.model.resize_columns(probes), probes))

    def list_method_orders(self, feature_count: int) -> list[MethodOrder]:
        order = feature_count if self.spec.order == "all" else self.spec.order
        return [MethodOrder(method, method.fixed_order or order) for method in self.methods]

    def count_filled_sets(self, inputs: InputBatch, method_order: MethodOrder) -> int:
        """Return how many sets an explanation lists even if they are zero: all that are selected, or 0 if too many."""
        selection = self.spec.resolve_selection(inputs)
        counts = {
            item: min(selection.count_sets(inputs.feature_count, item.order), selection.top or MAX_SET_COUNT)
            for item in (method_order, *self.list_method_orders(inputs.feature_count))
        }
        max_count = MAX_VALUES if selection == Selection() else MAX_ZERO_FILLED_SETS
        is_filled = counts[method_order] <= max_count and sum(counts.values()) * self._count_targets() <= MAX_VALUES
        return counts[method_order] if is_filled else 0

    def count_row_values(self, rows: InputBatch, assignment: EngineAssignment) -> tuple[int, int]:
        """Return bounds on the values that are computed and written for each of `rows`, over all targets."""
        selection, computed_count, written_count = self.spec.resolve_selection(rows), 0, 0
        for method_order in assignment.method_orders:
            count = max(assignment.engine.count_values(rows, method_order), self.count_filled_sets(rows, method_order))
            computed_count += count
            written_count += min(
                count, selection.count_sets(rows.feature_count, method_order.order), selection.top or count
            )
        return computed_count * self._count_targets(), written_count * self._count_targets()

    def choose_engines(self, inputs: InputBatch, method_orders: list[MethodOrder] | None = None) -> Ints:
        """Return [row, method]: the index in ENGINES of the first engine that supports each."""
        return np.column_stack(
            [
                self._choose_engine(inputs, method_order)
                for method_order in method_orders or self.list_method_orders(inputs.feature_count)
            ]
        )

    def assign_engines(
        self, inputs: InputBatch, engine_indices: Ints | None = None, method_orders: list[MethodOrder] | None = None
    ) -> Iterator[EngineAssignment]:
        method_orders = method_orders or self.list_method_orders(inputs.feature_count)
        engine_names = list(ENGINES)
        engine_indices = self.choose_engines(inputs, method_orders) if engine_indices is None else engine_indices
        for pattern in (
            np.unique(engine_indices, axis=0) if (engine_indices != engine_indices[0]).any() else engine_indices[:1]
        ):
            row_indices = np.flatnonzero((engine_indices == pattern).all(axis=1))
            for engine_index in np.unique(pattern):
                engine = self._get_engine(engine_names[engine_index])
                assert isinstance(engine, Engine)
                yield EngineAssignment(
                    engine, [method_orders[index] for index in np.flatnonzero(pattern == engine_index)], row_indices
                )

    def estimate_cost(self, inputs: InputBatch, engine_indices: Ints | None = None) -> tuple[Array, Array, Array]:
        """Return the expected model calls, the FLOPs with writing, and the most calls, each as [row]."""
        calls, flops, max_calls = np.zeros((3, len(inputs)))
        flops += self.estimate_writing_flops(inputs, engine_indices)
        for assignment in self.assign_engines(inputs, engine_indices):
            cost = assignment.engine.estimate_cost(inputs.take_rows(assignment.row_indices), assignment.method_orders)
            calls[assignment.row_indices] += cost.calls
            flops[assignment.row_indices] += cost.flops
            max_calls[assignment.row_indices] += cost.call_limits
        return calls, flops, max_calls

    @property
    def metadata_flops(self) -> float:
        """The FLOPs to write one row that has no values."""
        return FLOPS_PER_VALUE * VALUES_PER_METADATA_ROW * len(self.methods)

    def estimate_writing_flops(self, inputs: InputBatch, engine_indices: Ints | None = None) -> Array:
        """Return [row]: the FLOPs to store and write the values. Raise SynergyError above MAX_VALUES."""
        counts = np.zeros((len(inputs), 2))
        for assignment in self.assign_engines(inputs, engine_indices):
            counts[assignment.row_indices] += self.count_row_values(
                inputs.take_rows(assignment.row_indices), assignment
            )
        computed_counts, written_counts = counts.T
        if (count := int(computed_counts.max())) > MAX_VALUES:
            raise SynergyError(
                f"The {len(self.methods)} methods give {count:,} values a row, past the limit of {MAX_VALUES:,}. "
                f"Run them separately, lower `order`, or {FEWER_FEATURES_HINT}."
            )
        # A value that is not selected is only stored and compared.
        value_counts: Array = written_counts + (computed_counts - written_counts) / 4
        flops: Array = FLOPS_PER_VALUE * value_counts + self.metadata_flops
        return flops

    def list_rejected_engines(self, row: InputBatch, assignment: EngineAssignment) -> list[str]:
        """Return why each engine that is preferred to the assigned one doesn't support `row`."""
        engine_names = self._engine_names[assignment.method_orders[0].method]
        preferred_names = engine_names[: engine_names.index(assignment.engine.name)]
        return [
            f"Not {name}: {self._get_unsupported_reason(name, row, assignment.method_orders[0])}"
            for name in preferred_names
        ]

    def get_unsupported_reasons(self, row: InputBatch, method_order: MethodOrder) -> dict[str, str | None]:
        """Map each engine of the method, preferred first, to why it doesn't support `row`, or to None."""
        reasons = {}
        for name in self._engine_names[method_order.method]:
            is_supported = self._find_supported_rows(name, row, method_order).all()
            reasons[name] = None if is_supported else self._get_unsupported_reason(name, row, method_order)
        return reasons

    def _choose_engine(self, inputs: InputBatch, method_order: MethodOrder) -> Ints:
        """Return [row]: the engine's index in ENGINES."""
        engine_indices = np.full(len(inputs), -1)
        for name in self._engine_names[method_order.method]:
            is_supported = self._find_supported_rows(name, inputs, method_order)
            engine_indices[(engine_indices < 0) & is_supported] = list(ENGINES).index(name)
            if (engine_indices >= 0).all():
                return engine_indices
        raise SynergyError(
            self._get_unsupported_reason(name, inputs.take_rows(np.flatnonzero(engine_indices < 0)[:1]), method_order)
        )

    def _find_supported_rows(self, name: str, inputs: InputBatch, method_order: MethodOrder) -> Bools:
        engine = self._get_engine(name)
        if not isinstance(engine, Engine) or self._count_values(engine, inputs, method_order) > MAX_VALUES:
            return np.zeros(len(inputs), bool)
        return engine.supports_rows(inputs, method_order)

    def _get_unsupported_reason(self, name: str, row: InputBatch, method_order: MethodOrder) -> str:
        engine = self._get_engine(name)
        if not isinstance(engine, Engine):
            return str(engine)
        if self._count_values(engine, row, method_order) <= MAX_VALUES:
            return engine.get_unsupported_reason(row, method_order)
        for order in range(1, method_order.order + 1):
            if (count := self._count_values(engine, row, replace(method_order, order=order))) > MAX_VALUES:
                break
        hint = f"Lower `order` to {order - 1}, or {FEWER_FEATURES_HINT}" if order > 1 else FEWER_FEATURES_HINT
        if name == "sampled" and method_order.order <= MAX_SEARCHED_ORDER and not self.spec.top:
            hint += ". With `top`, the strongest sets are searched for instead"
        return (
            f"Order {method_order.order} on {row.feature_count:,} features gives "
            f"{'over ' if order < method_order.order else ''}{count:,} values a row, "
            f"past the limit of {MAX_VALUES:,}. {hint[0].upper()}{hint[1:]}."
        )

    def _count_values(self, engine: Engine, inputs: InputBatch, method_order: MethodOrder) -> int:
        return engine.count_values(inputs, method_order) * self._count_targets()

    def _count_targets(self) -> int:
        return len(self.targets or (0,))

    def _list_engine_names(self, method: Method) -> list[str]:
        """`spec.engine` applies to the methods that it computes. Other methods of the run keep their own engines."""
        engine = self.spec.engine
        supporting_names = [name for name, (family, _) in ENGINES.items() if isinstance(method, family)]
        if engine != "auto" and not any(isinstance(other, ENGINES[engine][0]) for other in self.methods):
            raise SynergyError(
                f"The {engine} engine doesn't compute {method.name}. "
                f"Set `engine` to auto or {' or '.join(supporting_names)}."
            )
        return [engine] if engine in supporting_names else supporting_names

    def _get_engine(self, name: str) -> Engine | SynergyError:
        with self._lock:
            if name not in self._engines:
                engine_class = resolve_name(ENGINES[name][1])
                try:
                    self._engines[name] = engine_class(self.context)
                except SynergyError as error:
                    self._engines[name] = error
            return self._engines[name]

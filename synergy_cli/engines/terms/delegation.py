"""Terms that other engines explain as a model of their own: trees, and large opaque terms."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Ints
from synergy_cli.core.estimate import EngineFallback
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.members import PADDING
from synergy_cli.core.set_values import SetValues, join_set_values
from synergy_cli.engines.base import EngineContext
from synergy_cli.engines.planner import EngineAssignment, Planner
from synergy_cli.engines.terms.parts import Part, PartResult, PartSettings, Request
from synergy_cli.methods.base import Method, MethodOrder
from synergy_cli.model.structure.term_models import create_term_model
from synergy_cli.model.structure.terms import Terms, TreeTerms
from synergy_cli.spec.schema import NO_SELECTION

EXACT_ENGINES = ("tree", "exact")
MIN_CALLS_PER_SET = 3


class DelegatePlanner(Planner):
    """Chooses among the engines that treat a model as a whole."""

    def __init__(self, context: EngineContext) -> None:
        super().__init__(replace(context, spec=context.spec.model_copy(update={"engine": "auto"})))

    def _list_engine_names(self, method: Method) -> list[str]:
        return [name for name in super()._list_engine_names(method) if name != "terms"]


class DelegatedPart(Part):
    """Its methods raise SynergyError if no engine supports a row."""

    def __init__(
        self, terms: Sequence[Terms], settings: PartSettings, context: EngineContext, feature_count: int
    ) -> None:
        super().__init__(terms, settings)
        self.features = np.unique(np.concatenate([features for group in terms for features in group.features]))
        # The tree engine skips unused features itself.
        self.is_renumbered = len(self.features) < feature_count and not isinstance(terms[0], TreeTerms)
        # The largest values of a sum need not be the largest of its terms.
        keys = {"top": None, "target": "all" if context.spec.target == "all" else context.model.columns[0]}
        spec = context.spec.model_copy(update=keys | (NO_SELECTION if self.is_renumbered else {}))
        self.planner = DelegatePlanner(EngineContext(spec, create_term_model(context.model, terms), context.probes))

    def get_algorithm(self, inputs: InputBatch) -> str:
        return ", ".join(dict.fromkeys(assignment.engine.name for assignment, _ in self._assign_engines(inputs)))

    def find_exact_rows(self, inputs: InputBatch) -> Bools:
        is_exact = np.ones(len(inputs), bool)
        for assignment, _ in self._assign_engines(inputs):
            is_exact[assignment.row_indices] &= assignment.engine.name in EXACT_ENGINES
        return is_exact

    def find_undersampled_rows(self, inputs: InputBatch) -> Bools:
        """Return [row]: whether it is sampled with too few calls to rank all its sets."""
        set_count = max(self.count_values(inputs, method_order) for method_order in self.settings.method_orders)
        return ~self.find_exact_rows(inputs) & (self.estimate_cost(inputs)[0] < MIN_CALLS_PER_SET * set_count)

    def list_warnings(self, inputs: InputBatch) -> list[str]:
        assignments = self._assign_engines(inputs)
        return [text for item, rows in assignments for text in item.engine.list_warnings(rows, item.method_orders)]

    def count_values(self, inputs: InputBatch, method_order: MethodOrder) -> int:
        return max(
            assignment.engine.count_values(rows, method_order) for assignment, rows in self._assign_engines(inputs)
        )

    def estimate_cost(self, inputs: InputBatch) -> tuple[Array, Array]:
        calls, flops = np.zeros((2, len(inputs)))
        for assignment, rows in self._assign_engines(inputs):
            cost = assignment.engine.estimate_cost(rows, assignment.method_orders)
            calls[assignment.row_indices] += cost.calls
            flops[assignment.row_indices] += cost.flops
        return calls, flops

    def explain_rows(self, request: Request) -> PartResult:
        calls, hints = np.zeros(len(request.inputs), np.int64), dict[int, str]()
        blocks: dict[MethodOrder, list[tuple[Ints, SetValues]]] = {item: [] for item in self.settings.method_orders}
        for assignment, rows in self._assign_engines(request.inputs):
            try:
                estimates = assignment.engine.estimate(rows, assignment.method_orders, request.targets)
                if any(np.any(estimate.max_omitted) for estimate in estimates):
                    raise EngineFallback("A term's estimate omits sets that the sum needs.", np.ones(len(rows), bool))
            except EngineFallback as fallback:
                is_rejected = np.isin(request.inputs.positions, rows.positions[fallback.is_rejected])
                raise EngineFallback(str(fallback), is_rejected) from None
            calls[assignment.row_indices] += estimates[0].calls
            for method_order, estimate in zip(assignment.method_orders, estimates, strict=True):
                estimate.values[list(estimate.failures)] = np.nan
                hints |= {int(assignment.row_indices[row]): hint for row, hint in estimate.hints.items()}
                members = estimate.get_members(rows.feature_count, method_order.order)
                if self.is_renumbered:
                    members = np.append(self.features.astype(np.int32), np.int32(PADDING))[members]
                blocks[method_order].append((assignment.row_indices, replace(estimate, members=members)))
        return PartResult(list(map(_merge_rows, blocks.values())), calls, hints)

    def _assign_engines(self, inputs: InputBatch) -> Iterator[tuple[EngineAssignment, InputBatch]]:
        inputs = inputs.select_features(self.features) if self.is_renumbered else inputs
        for assignment in self.planner.assign_engines(inputs, None, list(self.settings.method_orders)):
            yield (
                assignment,
                inputs if len(assignment.row_indices) == len(inputs) else inputs.take_rows(assignment.row_indices),
            )


def _merge_rows(blocks: Sequence[tuple[Ints, SetValues]]) -> SetValues:
    """Join blocks with the given row indices, in row order."""
    joined = join_set_values([values for _, values in blocks])
    order = np.argsort(np.concatenate([rows for rows, _ in blocks]))
    arrays = {name: array[order] for name, array in vars(joined).items() if name != "members" and array is not None}
    return replace(joined, **arrays)

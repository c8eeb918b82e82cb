"""The tree engine: binds the parsed ensemble to the model, and validates it against onnxruntime."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from threading import RLock

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, Tensors, count_rows, take_rows
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.core.estimate import COVERAGE_SIGMAS, EngineFallback, InteractionEstimate
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.core.selection import Selection
from synergy_cli.core.set_values import SetValues, join_set_values
from synergy_cli.engines.base import CostEstimate, Engine, EngineContext
from synergy_cli.engines.budgets import FLOPS_PER_COALITION
from synergy_cli.engines.exact.engine import ExactEngine
from synergy_cli.engines.tree.forest_explainer import CACHE_BYTES, ForestExplainer, ForestValues
from synergy_cli.engines.tree.linked_game import LinkedGame
from synergy_cli.methods.base import MethodOrder
from synergy_cli.model.links import LOG
from synergy_cli.model.model import Model, match_scores
from synergy_cli.model.structure.element_features import MIXED
from synergy_cli.model.targets import choose_targets
from synergy_cli.model.trees.ensemble import TreeEnsemble

WORKING_MEMORY_BYTES = 2**28
MAX_CHUNK_ROWS, MAX_CHUNK_VALUES = 2048, 2**22
MAX_CHUNK_FLOPS = 1.5e11
"""A chunk is the unit of worker processes and of `--resume`, so it takes about 10 s."""
MIN_CHUNK_ROWS, CHUNK_ROWS_PER_BASELINE = 1000, 16
"""With a large background, fewer rows than this take several times longer each, so chunks may exceed that time."""


@dataclass
class _BackgroundCache:
    """State that depends only on the features and the baselines, shared by the chunks of a table."""

    inputs: InputBatch
    feature_index: Ints
    """[column of the trees]"""
    used_features: tuple[int, ...]
    """The features that some split depends on."""
    baseline_columns: Floats
    """[baseline, column]"""
    unsupported_reason: str | None
    explainers: dict[int, ForestExplainer] = field(default_factory=dict)
    """By target, or behind a link by tree sum."""


class TreeEngine(Engine):
    name = "tree"
    reason = "the output is a sum of trees, whose values are exact at any width"

    def __init__(self, context: EngineContext) -> None:
        super().__init__(context)
        self._hint = " Set `engine` to auto." if self.spec.engine == self.name else ""
        session = self.model.session
        if not self.model.cost.tree_count or session is None:
            raise SynergyError(f"The model has no tree ensemble.{self._hint}")
        self.link = _get_link(self.model)
        if self.link:
            self.reason = "the margin is a sum of trees, which gives every coalition with no model call"
            session = self.model.margin.session if self.model.margin else self.model.original
            assert session is not None
        try:
            self.ensemble = TreeEnsemble(session.proto, session, context.probes)
        except SynergyError as error:
            raise SynergyError(f"{error}{self._hint}") from None
        self.target_count = len(self.model.columns) if self.spec.target == "all" else 1
        self._planned_target = (choose_targets(self.model, self.spec.target) or [len(self.model.columns) - 1])[-1]
        self.exact_engine = _build_exact_engine(context, len(self.ensemble.coefficients))
        self._background_cache: _BackgroundCache | None = None
        self._lock = RLock()

    def count_values(self, inputs: InputBatch, method_order: MethodOrder) -> int:
        if self.link:
            return self.exact_engine.count_values(self._drop_unused_features(inputs), method_order)
        if self._get_background(inputs).unsupported_reason:
            return 0
        return self._get_planned_explainer(inputs).count_values(method_order, self.get_selection(inputs))

    def count_chunk_rows(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> int:
        if self.link:
            return 1
        value_count = sum(self.count_values(inputs, method_order) for method_order in method_orders) * self.target_count
        element_count = (
            sum(map(len, inputs.feature_index.values())) + self._get_background(inputs).baseline_columns.shape[1]
        )
        limits = MAX_CHUNK_VALUES // max(value_count, element_count), MAX_CHUNK_ROWS
        long_chunk_rows = int(MAX_CHUNK_FLOPS / self.estimate_cost(inputs, method_orders).flops[0])
        if self._get_planned_explainer(inputs).count_block_rows(method_orders[0], self.get_selection(inputs)) == 1:
            return 1
        min_row_count = min(MIN_CHUNK_ROWS, CHUNK_ROWS_PER_BASELINE * len(inputs.weights))
        return max(min(*limits, max(long_chunk_rows, min_row_count)), 1)

    def supports_rows(self, inputs: InputBatch, method_order: MethodOrder) -> Bools:
        if self._get_background(inputs).unsupported_reason:
            return np.zeros(len(inputs), bool)
        if self.link:
            return self.exact_engine.supports_rows(self._drop_unused_features(inputs), method_order)
        return np.ones(len(inputs), bool)

    def get_unsupported_reason(self, row: InputBatch, method_order: MethodOrder) -> str:
        if reason := self._get_background(row).unsupported_reason:
            return f"{reason}{self._hint}"
        exact_scale = "margin" if self.model.margin else "output"
        return (
            f"On `scale: {self.model.scale}` the trees are enumerated; only `scale: {exact_scale}` is exact "
            f"at any width. {self.exact_engine.get_unsupported_reason(self._drop_unused_features(row), method_order)}"
        )

    def estimate_cost(self, inputs: InputBatch, method_orders: Sequence[MethodOrder]) -> CostEstimate:
        calls = np.ones(len(inputs))
        if self.link:
            exact_cost = self.exact_engine.estimate_cost(self._drop_unused_features(inputs), method_orders)
            flops = sum(explainer.estimate_traversal_flops() for explainer in self._get_sum_explainers(inputs))
            return CostEstimate(calls, flops + exact_cost.flops, WORKING_MEMORY_BYTES + exact_cost.memory_bytes)
        explainer, selection = self._get_planned_explainer(inputs), self.get_selection(inputs)
        row_flops = sum(explainer.estimate_flops(method_order, selection) for method_order in method_orders)
        return CostEstimate(
            calls, calls * (row_flops * self.target_count + self.model.cost.flops), WORKING_MEMORY_BYTES
        )

    def estimate(
        self, inputs: InputBatch, method_orders: Sequence[MethodOrder], targets: Sequence[int]
    ) -> list[InteractionEstimate]:
        columns = self.ensemble.compute_columns(inputs.rows)
        if self.link:
            return self._estimate_through_link(inputs, columns, method_orders, targets, self.link)
        selection, background = self.get_selection(inputs), self._get_background(inputs)
        prediction = self.model.compute_scores(inputs.rows, targets)
        explainers = [self._get_explainer(background, target) for target in targets]
        by_method = [
            [explainer.explain(columns, item, selection) for explainer in explainers] for item in method_orders
        ]
        offset = self.model.readout.read_scores(self.ensemble.offset[None], targets)
        empty = np.array([values.baseline_prediction for values in by_method[0]]).T + offset
        full = np.array([values.prediction for values in by_method[0]]).T + offset
        endpoint_magnitude: Floats = np.abs([empty, full]).max(axis=0)
        magnitude = endpoint_magnitude.clip(self._magnitudes[list(targets)])
        sigma = self.model.noise.compute_sigma(magnitude)
        is_rejected = ~(abs(prediction - full) <= COVERAGE_SIGMAS * sigma).all(axis=1)
        if is_rejected.any():
            is_rejected[np.flatnonzero(is_rejected)] = ~self._matches_runtime(take_rows(inputs.rows, is_rejected))
        self._reject_rows(is_rejected)
        dense_counts = [Selection().count_sets(inputs.feature_count, item.order) for item in method_orders]
        return [
            InteractionEstimate(
                **vars(_join_targets(by_target, sigma, dense_count)),
                prediction=prediction,
                baseline_prediction=empty,
                calls=np.ones(len(inputs), np.int64),
                is_converged=np.ones(len(inputs), bool),
            )
            for by_target, dense_count in zip(by_method, dense_counts, strict=True)
        ]

    def _estimate_through_link(
        self,
        inputs: InputBatch,
        columns: Floats,
        method_orders: Sequence[MethodOrder],
        targets: Sequence[int],
        link: Callable[[Floats], Floats],
    ) -> list[InteractionEstimate]:
        # The margin's rounding propagates through the link, however small the probability is.
        noise = self.model.noise
        margin_noise = noise.relative * max(1.0, float(self.ensemble.magnitude.max()))
        if self.model.scale == "output" and self.model.margin and self.model.margin.unit == LOG:
            noise = replace(noise, relative=margin_noise)
        else:
            noise = replace(noise, floor=margin_noise / 4 if self.model.scale == "output" else margin_noise)
        model, used_inputs = replace(self.model, noise=noise), self._drop_unused_features(inputs)
        game = LinkedGame(
            model.create_game(used_inputs, targets),
            [explainer.traversal for explainer in self._get_sum_explainers(inputs)],
            columns,
            self._get_background(inputs).baseline_columns,
            lambda sums: link(self.ensemble.offset + sums @ self.ensemble.coefficients)[:, targets],
        )
        estimates = self.exact_engine.solve_game(game, used_inputs, method_orders)
        prediction = estimates[0].prediction
        is_rejected = ~match_scores(prediction, model.compute_scores(inputs.rows, targets), noise).all(axis=1)
        self._reject_rows(is_rejected & np.isfinite(prediction).all(axis=1))
        return [replace(estimate, calls=game.call_counts) for estimate in estimates]

    def _reject_rows(self, is_rejected: Bools) -> None:
        if is_rejected.any():
            message = f"The parsed trees and onnxruntime give different scores on this row.{self._hint}"
            raise EngineFallback(message, is_rejected)

    def _matches_runtime(self, rows: Tensors) -> Bools:
        """Return [row]. Rows on which the model raises RowError pass, and fail later with that error."""
        try:
            columns = self.ensemble.compute_columns(rows)
            return self.ensemble.matches_runtime(columns, self.ensemble.session.run(rows)[0])
        except RowError:
            return np.ones(count_rows(rows), bool)

    def _drop_unused_features(self, inputs: InputBatch) -> InputBatch:
        """Return `inputs` with the features that no tree uses marked FIXED: they are null players."""
        used = self._get_background(inputs).used_features
        feature_index = {name: np.where(np.isin(i, used), i, FIXED) for name, i in inputs.feature_index.items()}
        return replace(inputs, feature_index=feature_index)

    @cached_property
    def _magnitudes(self) -> Floats:
        """[target]: the typical magnitude of the values that the model rounds."""
        readout, magnitude = self.model.readout, np.append(self.ensemble.magnitude, 0)
        magnitudes: Floats = abs(readout.weights) * (magnitude[readout.columns] + magnitude[readout.references])
        return magnitudes

    def _get_sum_explainers(self, inputs: InputBatch) -> list[ForestExplainer]:
        background = self._get_background(inputs)
        return [self._get_explainer(background, index) for index in range(len(self.ensemble.coefficients))]

    def _get_planned_explainer(self, inputs: InputBatch) -> ForestExplainer:
        """Return the explainer of one target, which stands for all in planning."""
        return self._get_explainer(self._get_background(inputs), self._planned_target)

    def _get_explainer(self, background: _BackgroundCache, index: int) -> ForestExplainer:
        with self._lock:
            if index not in background.explainers:
                coefficients, class_count = self.ensemble.coefficients, len(self.model.columns)
                if self.link:
                    sum_weights: Floats = np.eye(1, len(coefficients), index)[0]
                else:
                    sum_weights = self.model.readout.read_scores(coefficients, [index])[:, 0]
                background.explainers[index] = ForestExplainer(
                    self.ensemble.build_forest(sum_weights),
                    background.feature_index,
                    background.inputs.feature_count,
                    background.baseline_columns,
                    background.inputs.weights,
                    CACHE_BYTES / (class_count if class_count > 2 else self.target_count),
                )
            return background.explainers[index]

    def _get_background(self, inputs: InputBatch) -> _BackgroundCache:
        with self._lock:
            if self._background_cache is None or not _has_same_background(inputs, self._background_cache.inputs):
                self._background_cache = self._build_background(inputs.take_rows(slice(1)))
            return self._background_cache

    def _build_background(self, row: InputBatch) -> _BackgroundCache:
        pair_indices = np.arange(len(row.weights))
        baselines = row.to_model_inputs({name: row.get_endpoints(name, pair_indices)[0] for name in row.feature_index})
        feature_index = self.ensemble.trace_column_features(row.feature_index)
        used_features = np.unique(feature_index[self.ensemble.used_columns])
        reason = None
        if row.input_transform or MIXED in used_features:
            reason = "The trees read a column computed from several features. In a table, `groups` can merge them."
        elif not self._matches_runtime(baselines).all():
            reason = "The parsed trees and onnxruntime give different scores on a baseline."
        columns = self.ensemble.compute_columns(baselines)
        return _BackgroundCache(
            row,
            feature_index,
            tuple(used_features[used_features >= 0].tolist()),
            columns,
            reason,
        )


def _get_link(model: Model) -> Callable[[Floats], Floats] | None:
    """Return the function from the trees' sums to the scores, unless those are the sums themselves."""
    margin, transform = model.margin, model.transform
    if transform:
        return lambda raw: transform.transform_output(margin.compute_output(raw) if margin else raw)
    return margin.compute_output if margin and model.scale == "output" else None


def _build_exact_engine(context: EngineContext, sum_count: int) -> ExactEngine:
    """Return an exact engine for its limits and costs: with no model calls, and one extra table for each tree sum."""
    model, spec = context.model, context.spec
    table_model = replace(model, cost=replace(model.cost, flops=FLOPS_PER_COALITION))
    exact_spec = spec.model_copy(update={"engine": "exact"}) if spec.engine == "tree" else spec
    exact_engine = ExactEngine(replace(context, model=table_model, spec=exact_spec))
    exact_engine.target_count += sum_count
    return exact_engine


def _join_targets(by_target: Sequence[ForestValues], sigma: Floats, dense_count: int) -> SetValues:
    """Return [row, target, slot], for a rounding with the standard deviation `sigma` [row, target]."""
    parts = []
    for values, target_sigma in zip(by_target, sigma.T, strict=True):
        arrays = vars(values.scale_errors(target_sigma))
        per_row = {name: array[:, None] for name, array in arrays.items() if name != "members" and np.ndim(array)}
        parts.append(SetValues(**arrays | per_row))
    joined = join_set_values(parts, axis=1) if len(parts) > 1 else parts[0]
    if joined.set_indices is None and joined.values.shape[-1] == dense_count:
        joined.members = None  # the whole set axis, which the runner then needn't look up
    return joined


def _has_same_background(first: InputBatch, second: InputBatch) -> bool:
    if all(getattr(first, name) is getattr(second, name) for name in ("baselines", "weights", "feature_index")):
        return True
    pairs: list[tuple[Array, Array]] = [(first.weights, second.weights)]
    pairs += [(first.feature_index[name], second.feature_index[name]) for name in first.feature_index]
    pairs += [(first.baselines[name], second.baselines[name]) for name in first.feature_index]
    return first.feature_count == second.feature_count and all(
        a is b or np.array_equal(a, b, equal_nan=a.dtype.kind == "f") for a, b in pairs
    )

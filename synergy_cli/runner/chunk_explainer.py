"""Explaining one chunk. An error in a row fails only that row."""

from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, flatten_rows
from synergy_cli.core.errors import RowError, SynergyError, format_names
from synergy_cli.core.estimate import EngineFallback, InteractionEstimate
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.core.selection import MAX_SET_COUNT
from synergy_cli.core.set_values import SetValues
from synergy_cli.data.tabular.rows import FILE_ERROR_POSITION
from synergy_cli.engines.planner import EngineAssignment, Planner
from synergy_cli.methods.base import GradientMethod, MethodOrder
from synergy_cli.results.block import METADATA_SCHEMA, ExplanationGroup
from synergy_cli.results.selected_sets import compute_totals, count_slots, select_written_sets
from synergy_cli.runner.chunking import PlannedChunk


def explain_chunk(planner: Planner, chunk: PlannedChunk) -> list[ExplanationGroup]:
    with np.errstate(all="ignore"):
        return list(_ChunkExplainer(planner, chunk).iter_results())


class _ChunkExplainer:
    """`rows` index the chunk's valid rows, as its inputs do. `chunk_indices` index all its rows."""

    def __init__(self, planner: Planner, chunk: PlannedChunk, is_fallback: bool = False) -> None:
        self.planner, self.chunk, self.is_fallback = planner, chunk, is_fallback
        self.keys, self.inputs = chunk.keys, chunk.inputs
        self.chunk_indices = np.flatnonzero(chunk.keys.is_valid)
        self.selection = planner.spec.resolve_selection(chunk.inputs)
        self.method_orders = planner.list_method_orders(chunk.inputs.feature_count)

    def iter_results(self) -> Iterator[ExplanationGroup]:
        unreadable = np.flatnonzero(~self.keys.is_valid)
        for method_order in self.method_orders if len(unreadable) else ():
            yield self._build_failure(unreadable, method_order, self.keys.error_messages[unreadable].tolist())
        if not len(self.inputs):
            return
        try:
            resized = self.planner.resize_for_inputs(self.inputs)
            engine_indices = self.chunk.engine_indices if resized is self.planner else None
            assignments = list(resized.assign_engines(self.inputs, engine_indices))
            self.planner = resized
        except SynergyError as error:  # The row is too short for `target`, or too long for `all`.
            if not self.planner.model.has_variable_width:
                raise
            yield from self._fail_rows(np.arange(len(self.inputs)), self.method_orders, str(error))
            return
        for assignment in assignments:
            yield from self._run_assignment(assignment, assignment.row_indices)

    def _run_assignment(self, assignment: EngineAssignment, rows: Ints) -> list[ExplanationGroup]:
        try:
            groups = self._group_by_target(rows)
            return [result for group, targets in groups for result in self._explain_rows(assignment, group, targets)]
        except RowError as error:
            if len(rows) > 1:
                return [result for half in np.array_split(rows, 2) for result in self._run_assignment(assignment, half)]
            return self._fail_rows(rows, assignment.method_orders, str(error))

    def _explain_rows(self, assignment: EngineAssignment, rows: Ints, targets: Sequence[int]) -> list[ExplanationGroup]:
        inputs = self._take_rows(rows)
        try:
            estimates = assignment.engine.estimate(inputs, assignment.method_orders, targets)
            self._validate_predictions(assignment, inputs, targets, estimates[0].prediction)
        except EngineFallback as fallback:
            accepted = rows[~fallback.is_rejected]
            results = self._explain_rows(assignment, accepted, targets) if len(accepted) else []
            rejected = rows[fallback.is_rejected]
            for block in self._take_rows(rejected).list_row_blocks():
                results += self._fall_back(assignment, rejected[block], str(fallback))
            return results
        return [
            result
            for method_order, estimate in zip(assignment.method_orders, estimates, strict=True)
            for result in self._convert_estimate(rows, method_order, targets, assignment.engine.name, estimate)
        ]

    def _validate_predictions(
        self, assignment: EngineAssignment, inputs: InputBatch, targets: Sequence[int], scores: Floats
    ) -> None:
        model, tensors = self.planner.model, inputs.to_model_inputs(inputs.rows)
        if self.planner.spec.smooth and isinstance(assignment.method_orders[0].method, GradientMethod):
            scores = model.compute_scores(tensors, targets)  # The smoothed model differs on purpose.
        if (is_rejected := model.find_mismatches(tensors, targets, scores)).any():
            reason = f"The score on `scale: {model.scale}` doesn't give the model's output on this row."
            raise EngineFallback(f"{reason} Set `scale` to output.", is_rejected)

    def _fall_back(self, assignment: EngineAssignment, rows: Ints, reason: str) -> list[ExplanationGroup]:
        if self.is_fallback or self.planner.spec.engine == assignment.engine.name == "tree":
            return self._fail_rows(rows, assignment.method_orders, reason)
        explainer = _ChunkExplainer(self.planner.fallback, self.chunk, is_fallback=True)
        try:
            assignments = list(explainer.planner.assign_engines(self._take_rows(rows), None, assignment.method_orders))
        except SynergyError as error:
            if len(rows) > 1:
                halves = np.array_split(rows, 2)
                return [result for half in halves for result in self._fall_back(assignment, half, reason)]
            return self._fail_rows(rows, assignment.method_orders, f"A shortcut fails on this row. Without it: {error}")
        return [result for other in assignments for result in explainer._run_assignment(other, rows[other.row_indices])]

    def _fail_rows(self, rows: Ints, method_orders: Sequence[MethodOrder], message: str) -> list[ExplanationGroup]:
        return [
            self._build_failure(self.chunk_indices[rows], method_order, [message] * len(rows))
            for method_order in method_orders
        ]

    def _take_rows(self, rows: Ints) -> InputBatch:
        return self.inputs if len(rows) == len(self.inputs) else self.inputs.take_rows(rows)

    def _group_by_target(self, rows: Ints) -> list[tuple[Ints, Sequence[int]]]:
        if self.planner.targets is not None:
            return [(rows, self.planner.targets)]
        inputs = self._take_rows(rows)
        predicted = self.planner.model.predict_columns(inputs.to_model_inputs(inputs.rows))
        return [(rows[predicted == target], (target,)) for target in np.unique(predicted).tolist()]

    def _convert_estimate(
        self, rows: Ints, method_order: MethodOrder, targets: Sequence[int], engine: str, estimate: InteractionEstimate
    ) -> Iterator[ExplanationGroup]:
        residual = estimate.prediction - estimate.baseline_prediction - estimate.values.sum(axis=-1)
        is_valid = np.logical_and.reduce(np.isfinite(residual + estimate.errors.sum(axis=-1)), axis=1)
        is_valid &= ~np.isnan(np.broadcast_to(estimate.max_omitted, residual.shape)).any(axis=1)
        is_valid[list(estimate.failures)] = False
        if self.planner.spec.total and np.any(np.broadcast_to(estimate.max_omitted, residual.shape)[is_valid]):
            raise RowError(f"`total` needs every subset's value, and the {engine} engine omits some. Leave it out.")
        if not is_valid.all():
            failed_rows = np.flatnonzero(~is_valid).tolist()
            messages = [estimate.failures.get(row) or self._describe_non_finite(rows[row]) for row in failed_rows]
            yield self._build_failure(self.chunk_indices[rows[failed_rows]], method_order, messages)
        if is_valid.any():
            valid_rows: Bools | slice = slice(None) if is_valid.all() else is_valid
            arrays = {
                "prediction": estimate.prediction,
                "baseline_prediction": estimate.baseline_prediction,
                "residual": residual - estimate.omitted_sum,
                "model_calls": estimate.calls[:, None],
                **estimate.details,
            }
            columns: dict[str, Any] = {
                name: _broadcast_array(array, residual.shape)[valid_rows].ravel() for name, array in arrays.items()
            }
            is_converged = estimate.is_converged[valid_rows].repeat(len(targets))
            status = "ok" if is_converged.all() else pl.Series(["unconverged", "ok"]).gather(is_converged.astype(int))
            columns |= {"engine": engine, "status": status}
            if estimate.hints:
                hints = [estimate.hints.get(row) for row in np.flatnonzero(is_valid).tolist()]
                columns["message"] = np.array(hints, object).repeat(len(targets))
            computed = estimate.flatten_rows(valid_rows)
            yield self._build_result(self.chunk_indices[rows[is_valid]], method_order, targets, columns, computed)

    def _build_failure(self, chunk_indices: Ints, method_order: MethodOrder, messages: list[str]) -> ExplanationGroup:
        targets = self.planner.targets or (None,)
        columns = {"status": "failed", "message": np.array(messages, object).repeat(len(targets))}
        return self._build_result(chunk_indices, method_order, targets, columns, None)

    def _build_result(
        self,
        chunk_indices: Ints,
        method_order: MethodOrder,
        targets: Sequence[int | None],
        columns: Mapping[str, Any],
        computed: SetValues | None,
    ) -> ExplanationGroup:
        """`computed` is None for failed rows."""
        row_indices, feature_count = chunk_indices.repeat(len(targets)), self.inputs.feature_count
        if computed is None:
            order, computed = 0, SetValues(*np.empty((2, len(row_indices), 0)))
            written, totals = computed, computed.values if self.planner.spec.total else None
        else:
            order = min(method_order.order, feature_count)
            filled_count = self.planner.count_filled_sets(self.inputs, method_order)
            written = select_written_sets(computed, self.selection, feature_count, order, filled_count)
            totals = compute_totals(computed, written, feature_count, order) if self.planner.spec.total else None
            columns = {**columns, **self._describe_omitted_sets(computed, written, order)}
        target_indices = np.tile(np.arange(len(targets)), len(chunk_indices))
        model, keys = self.planner.model, self.keys.take_rows(row_indices)
        labels = [None if target is None else model.columns[target] for target in targets]
        columns = dict.fromkeys(METADATA_SCHEMA) | {
            "source": keys.sources[0] if keys.sources[0] == keys.sources[-1] else keys.sources,
            "row": pl.Series(keys.positions).replace(FILE_ERROR_POSITION, None)
            if FILE_ERROR_POSITION in keys.positions
            else keys.positions,
            "id": keys.ids if len(keys) > 1 or keys.ids[0] is not None else None,
            "method": method_order.method.name,
            "order": method_order.order,
            "target": labels[0] if len(labels) == 1 else pl.Series(labels, dtype=pl.String).gather(target_indices),
            "scale": model.scale,
            **self.inputs.metadata,
            **columns,
        }
        metadata = _build_metadata(columns, len(keys))
        method_ranks = row_indices * len(self.method_orders) + self.method_orders.index(method_order)
        return ExplanationGroup(
            metadata, method_ranks * len(targets) + target_indices, order, computed, written, totals
        )

    def _describe_omitted_sets(self, computed: SetValues, written: SetValues, order: int) -> dict[str, Array]:
        """Return the details on selected sets that are not written, unless `top` dropped them for being smaller."""
        if computed.members is None or written.members is None:
            return {}
        counts, bounds = count_slots(written), np.asarray(computed.max_omitted)
        is_ranked = counts == (self.selection.top or MAX_SET_COUNT)
        is_ranked &= bounds <= abs(written.values).min(axis=1, initial=np.inf) + computed.errors.max(axis=1, initial=0)
        is_omitting = ~is_ranked & (counts < self.selection.count_sets(self.inputs.feature_count, order))
        is_bounded = is_omitting & (bounds > 0) & (bounds < np.inf)
        kinds = np.select([is_bounded, bounds == 0], ["bounded", "zero"], "unknown").astype(object)
        kinds[~is_omitting] = None
        details = {"omitted_sets": kinds} if is_omitting.any() else {}
        return details | ({"max_omitted": np.where(is_bounded, bounds, np.nan)} if is_bounded.any() else {})

    def _describe_non_finite(self, row: int) -> str:
        missing: list[str] = []
        for name, feature_index in self.inputs.feature_index.items():
            values = flatten_rows(self.inputs.rows[name])[row]
            if values.dtype.kind == "f":
                is_missing = ~np.isfinite(values) & (feature_index != FIXED)
                missing += [self.inputs.features[feature] for feature in feature_index[is_missing]]
        if missing:
            names = format_names(dict.fromkeys(missing))
            return f"The model gives NaN or infinity, and {names} is missing or infinite. Fill it in."
        if self.planner.model.transform:
            return (
                f"`scale: {self.planner.model.scale}` is not finite on this row, or between it and the "
                "baseline, as the output reaches the end of its range. Set `scale` to output."
            )
        return (
            "The model gives NaN or infinity on this row, or between it and the baseline. "
            "Check the row, or choose a nearer baseline."
        )


def _broadcast_array(array: Array, shape: tuple[int, ...]) -> Array:
    return array if np.shape(array) == shape else np.broadcast_to(array, shape)


def _build_metadata(columns: Mapping[str, Any], count: int) -> pl.DataFrame:
    if count > 1:
        return pl.DataFrame([_build_series(name, value, count) for name, value in columns.items()])
    # Constructing a Series or a frame takes as long as a tenth of a small explanation.
    is_varying = [isinstance(value, np.ndarray | pl.Series) for value in columns.values()]
    constants = tuple(
        (name, None if varies else columns[name]) for name, varies in zip(columns, is_varying, strict=True)
    )
    metadata = _build_constant_row(constants).clone()
    for index, name in compress(enumerate(columns), is_varying):
        metadata.replace_column(index, _build_series(name, columns[name], 1))
    return metadata


@lru_cache(maxsize=64)
def _build_constant_row(columns: tuple[tuple[str, str | int | None], ...]) -> pl.DataFrame:
    return pl.DataFrame([_build_series(name, value, 1) for name, value in columns])


def _build_series(name: str, value: Array | pl.Series | str | int | None, count: int) -> pl.Series:
    dtype = METADATA_SCHEMA.get(name)
    if isinstance(value, np.ndarray):
        as_list = value.dtype.kind in "OU"
        return pl.Series(name, value.tolist() if as_list else value, dtype, nan_to_null=True)
    if isinstance(value, pl.Series):
        return value.alias(name)
    return pl.Series(name, [value], dtype).new_from_index(0, count)

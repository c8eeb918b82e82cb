"""The parts of one model, and the sum of their values and errors."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, split_range
from synergy_cli.core.errors import FEWER_FEATURES_HINT
from synergy_cli.core.estimate import EngineFallback, InteractionEstimate
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.core.members import count_members, deduplicate_sets, join_members
from synergy_cli.core.parallel import parallel_map
from synergy_cli.core.selection import Selection
from synergy_cli.core.set_values import (
    EMPTY_SLOT,
    SetValues,
    join_set_values,
    sum_contributions,
    sum_shared_contributions,
)
from synergy_cli.engines import budgets
from synergy_cli.engines.base import CostEstimate, EngineContext
from synergy_cli.engines.terms.delegation import DelegatedPart
from synergy_cli.engines.terms.parts import Part, PartResult, PartSettings, Request
from synergy_cli.engines.terms.planning import PartPlanner
from synergy_cli.engines.terms.validation import VALIDATION_CALLS, count_elements, validate_terms
from synergy_cli.methods.base import MethodOrder
from synergy_cli.methods.coalition_weights import compute_error_amplification
from synergy_cli.model.structure.terms import Structure

REFINEMENT_TOLERANCE, STATUS_TOLERANCE = 0.01, 0.2
"""Where the user sets no `tolerance`: the error to refine to, and the error above which values are noise."""
ERROR_EXPONENT = 1.5
"""A series with a sampled tail has an error that falls as this power of its work."""
MIN_WORK_STEP, MAX_WORK_STEP, MIN_PROGRESS = 2, 16, 0.8
ROUNDING_MARGIN = 3
"""An error within this multiple of the model's rounding error counts as exact."""
MAX_ROUNDING_PLAYERS = 32
BLOCK_VALUES = 2**21
FLOPS_PER_SUMMED_VALUE, FLOPS_PER_CHECKED_ELEMENT = 500, 100
WORKING_MEMORY_BYTES, BYTES_PER_VALUE = 2**27, 100


@dataclass(frozen=True)
class _BlockResult:
    estimates: list[SetValues]
    """For each method."""
    error_ratios: Floats
    """[method, row]: the largest error over the error allowed."""
    calls: Array
    hints: list[str]
    """[row]"""
    is_rejected: Bools


class TermPlan:
    def __init__(
        self,
        context: EngineContext,
        structure: Structure,
        settings: PartSettings,
        feature_count: int,
        targets: list[int],
    ) -> None:
        self.spec, self.model, self.structure, self.settings = context.spec, context.model, structure, settings
        self.parts = PartPlanner(context, settings, feature_count).plan_parts(structure, targets)
        self.delegated_parts = [part for part in self.parts if isinstance(part, DelegatedPart)]
        self.is_refinable = any(part.is_refinable for part in self.parts)

    def count_values(self, inputs: InputBatch, method_order: MethodOrder) -> int:
        count = sum(part.count_values(inputs, method_order) for part in self.parts)
        return min(count, Selection().count_sets(inputs.feature_count, method_order.order))

    def find_exact_rows(self, inputs: InputBatch) -> Bools:
        """Return [row]: whether its errors are expected to be the model's rounding alone."""
        is_exact = np.full(len(inputs), all(part.is_exact for part in self.parts))
        for part in self.delegated_parts:
            is_exact &= part.find_exact_rows(inputs)
        return is_exact

    def estimate_cost(self, inputs: InputBatch) -> CostEstimate:
        value_count = self.settings.target_count * sum(
            self.count_values(inputs, item) for item in self.settings.method_orders
        )
        point_flops = 2 * self.model.cost.flops + FLOPS_PER_CHECKED_ELEMENT * self._element_count
        calls = np.full(len(inputs), float(VALIDATION_CALLS))
        flops = calls * point_flops + FLOPS_PER_SUMMED_VALUE * value_count
        for part in self.parts:
            part_calls, part_flops = part.estimate_cost(inputs)
            calls, flops = calls + part_calls, flops + part_flops
        return CostEstimate(calls, flops, WORKING_MEMORY_BYTES + BYTES_PER_VALUE * value_count)

    def describe_parts(self, inputs: InputBatch) -> list[dict[str, Any]]:
        """Return the number of terms, and the most features in one, for each kind of term and algorithm."""
        sizes: dict[tuple[str, str], list[int]] = {}
        for part in self.parts:
            for terms in part.groups:
                sizes.setdefault((terms.kind, part.get_algorithm(inputs)), []).extend(map(len, terms.features))
        return [
            {"kind": kind, "count": len(counts), "max_features": max(counts), "engine": algorithm}
            for (kind, algorithm), counts in sizes.items()
        ]

    def estimate(self, inputs: InputBatch, targets: Sequence[int], needs_exact: Bools) -> list[InteractionEstimate]:
        """Rows that `needs_exact` fall back to another engine unless their errors are the model's rounding."""
        method_orders, blocks, validations = self.settings.method_orders, [], []
        value_count = len(targets) * sum(self.count_values(inputs, item) for item in method_orders)
        for rows in split_range(len(inputs), len(inputs) if _shares_fixed_elements(inputs) else 1):
            batch = inputs if rows.stop - rows.start == len(inputs) else inputs.take_rows(rows)
            pair_indices = np.arange(len(inputs.weights))
            baselines = batch.to_model_inputs({name: batch.get_endpoints(name, pair_indices)[0] for name in batch.rows})
            validations.append(validation := validate_terms(self.structure, self.model, batch, baselines, targets))
            rounding_errors = [
                validation.sigma[..., None] * _list_amplifications(item, inputs.feature_count) for item in method_orders
            ]
            request = Request(batch, baselines, targets, rounding_errors)
            block_size = 1 if self.is_refinable else BLOCK_VALUES // (value_count + 1)
            blocks += [request.take_rows(block) for block in split_range(len(batch), block_size)]
        is_rejected = np.concatenate([validation.is_rejected for validation in validations])
        _reject_rows(is_rejected, "The sum of the terms and onnxruntime give different scores on this row.")
        starts = np.cumsum([0, *(len(block.inputs) for block in blocks)]).tolist()
        results = parallel_map(
            lambda index: self._explain_block(blocks[index], needs_exact[starts[index] : starts[index + 1]]),
            range(len(blocks)),
        )
        _reject_rows(
            np.concatenate([result.is_rejected for result in results]), "The terms give no usable values on this row."
        )
        ratios = np.hstack([result.error_ratios for result in results])
        hints = [hint for result in results for hint in result.hints]
        algorithms = ", ".join(dict.fromkeys(part.get_algorithm(inputs) for part in self.parts))
        return [
            InteractionEstimate(
                **vars(_join_rows([result.estimates[index] for result in results])),
                prediction=np.concatenate([validation.prediction for validation in validations]),
                baseline_prediction=np.concatenate([validation.baseline_prediction for validation in validations]),
                calls=np.concatenate([result.calls for result in results]),
                is_converged=ratios[index] <= 1,
                details={"term_engines": np.array(algorithms)},
                hints={row: hints[row] for row in np.flatnonzero(ratios[index] > 1).tolist()},
            )
            for index in range(len(method_orders))
        ]

    def _explain_block(self, request: Request, needs_exact: Bools) -> _BlockResult:
        row_count = len(request.inputs)
        try:
            results = {part: part.explain_rows(request) for part in self.parts}
        except EngineFallback as fallback:
            return _BlockResult([], np.empty(0), np.empty(0), [], fallback.is_rejected)
        totals = self._sum_parts(request, list(results.values()))
        is_rejected = np.zeros(row_count, bool)
        if self.is_refinable:
            totals = self._refine_parts(request, results, totals)
            if self.spec.engine == "auto":
                is_rejected |= (
                    self._compute_series_ratio(request, results, totals, 0 if needs_exact[0] else STATUS_TOLERANCE) > 1
                )
        ratios, estimates = np.zeros((len(totals), row_count)), []
        is_exact = not self.is_refinable and self.find_exact_rows(request.inputs).all()
        for index, (method_order, total) in enumerate(zip(self.settings.method_orders, totals, strict=True)):
            rounding = request.rounding_errors[index]
            if not is_exact:
                ratios[index] = _compute_error_ratios(total, total, rounding, self.spec.tolerance or STATUS_TOLERANCE)
            estimate = _add_rounding_errors(total, rounding, request.inputs.is_active.any(axis=1))
            is_rejected |= ~np.isfinite(estimate.values.sum(axis=(1, 2)) + estimate.errors.sum(axis=(1, 2)))
            estimates.append(
                estimate.select_sets(self.settings.selection, request.inputs.feature_count, method_order.order)
            )
        part_hints = {row: hint for result in results.values() for row, hint in result.hints.items()}
        default_hint = (
            f"Raise `tolerance`, lower `order`, or {FEWER_FEATURES_HINT}." if self.is_refinable else "Raise `budget`."
        )
        calls = np.full(row_count, VALIDATION_CALLS) + sum(result.calls for result in results.values())
        return _BlockResult(
            estimates, ratios, calls, [part_hints.get(row, default_hint) for row in range(row_count)], is_rejected
        )

    def _refine_parts(
        self, request: Request, results: dict[Part, PartResult], totals: list[SetValues]
    ) -> list[SetValues]:
        """Rerun the series of one row with more games, while that is needed, affordable and effective."""
        parts = [part for part in self.parts if part.is_refinable]
        tolerance, previous_ratio = self.spec.tolerance or REFINEMENT_TOLERANCE, np.inf
        while (
            1
            < (ratio := self._compute_series_ratio(request, results, totals, tolerance))
            < MIN_PROGRESS * previous_ratio
        ):
            flops = sum(float(np.sum(part.estimate_cost(request.inputs)[1])) for part in parts)
            max_work_factor = (budgets.TOLERANCE_FLOPS if self.spec.tolerance else budgets.EXACT_FLOPS) / flops
            step = np.clip(1.3 * ratio ** (1 / ERROR_EXPONENT), MIN_WORK_STEP, MAX_WORK_STEP)
            if MIN_WORK_STEP * request.work_factor > max_work_factor:
                break
            request, previous_ratio = (
                replace(request, work_factor=min(request.work_factor * step, max_work_factor)),
                ratio,
            )
            results |= {part: part.explain_rows(request) for part in parts}
            totals = self._sum_parts(request, list(results.values()))
        return totals

    def _compute_series_ratio(
        self, request: Request, results: dict[Part, PartResult], totals: list[SetValues], tolerance: float
    ) -> float:
        """Return the error ratio of one row, counting only the errors of its series."""
        series = [result for part, result in results.items() if part.is_refinable]
        series_totals = totals if len(series) == len(results) else self._sum_parts(request, series)
        by_method = zip(series_totals, totals, request.rounding_errors, strict=True)
        return max(float(_compute_error_ratios(*arguments, tolerance)[0]) for arguments in by_method)

    def _sum_parts(self, request: Request, results: Sequence[PartResult]) -> list[SetValues]:
        shape = len(request.inputs), len(request.targets)
        indices = range(len(self.settings.method_orders))
        return [_sum_set_values(shape, [result.estimates[index] for result in results]) for index in indices]

    @cached_property
    def _element_count(self) -> int:
        return count_elements(self.structure)


def _reject_rows(is_rejected: Bools, reason: str) -> None:
    if is_rejected.any():
        raise EngineFallback(reason, is_rejected)


def _shares_fixed_elements(inputs: InputBatch) -> bool:
    for name, feature_index in inputs.feature_index.items():
        fixed = inputs.rows[name].reshape(len(inputs), -1)[:, feature_index == FIXED]
        if not np.array_equal(fixed[1:], fixed[:-1], equal_nan=fixed.dtype.kind == "f"):
            return False
    return True


def _list_amplifications(method_order: MethodOrder, feature_count: int) -> Floats:
    """Return [size − 1]: a value's error per standard deviation of the model's rounding."""
    player_count = min(feature_count, MAX_ROUNDING_PLAYERS)
    sizes = range(1, min(method_order.order, feature_count) + 1)
    return np.array([compute_error_amplification(method_order, size, max(size, player_count)) for size in sizes])


def _sum_set_values(shape: tuple[int, int], parts: Sequence[SetValues]) -> SetValues:
    if len(parts) == 1:
        return parts[0]
    tables = [part.members for part in parts if part.members is not None]
    members = join_members([np.empty((0, 1), np.int32), *tables])
    if all(part.set_indices is None for part in parts):
        empty = np.empty((*shape, 0))
        values = np.concatenate([empty, *(part.values for part in parts)], axis=-1)
        total = sum_shared_contributions(
            members, values, np.concatenate([empty, *(part.errors for part in parts)], axis=-1)
        )
    else:
        members, inverse = deduplicate_sets(members)
        columns = []
        for part, start in zip(parts, np.cumsum([0, *map(len, tables)]), strict=False):
            is_occupied = (set_indices := part.get_set_indices()) != EMPTY_SLOT
            explanations = np.flatnonzero(is_occupied) // max(is_occupied.shape[-1], 1)
            columns.append(
                (
                    explanations,
                    inverse[start + set_indices[is_occupied]],
                    part.values[is_occupied],
                    part.errors[is_occupied],
                )
            )
        explanations, *contributions = map(np.concatenate, zip(*columns, strict=True))
        total = sum_contributions(shape, explanations, members, *contributions)
    return replace(total, omitted_sum=sum(part.omitted_sum for part in parts))


def _get_slot_sizes(estimate: SetValues) -> Array:
    """Return [slot] or [row, target, slot]: the size of each slot's set, which is 0 for an empty slot."""
    assert estimate.members is not None
    sizes = count_members(estimate.members)
    return sizes if estimate.set_indices is None else np.pad(sizes, (0, 1))[estimate.set_indices]


def _compute_error_ratios(part: SetValues, total: SetValues, rounding: Floats, tolerance: float) -> Floats:
    """Return [row]: the largest error of `part`, over `tolerance` times the largest value of its size in `total`."""
    ratios, part_sizes, total_sizes = np.zeros(len(rounding)), _get_slot_sizes(part), _get_slot_sizes(total)
    for index in range(rounding.shape[-1]):
        largest = abs(total.values).max(axis=-1, where=total_sizes == index + 1, initial=0)
        atol = np.maximum(tolerance * largest, ROUNDING_MARGIN * rounding[..., index]).clip(np.finfo(float).tiny)
        ratios = np.maximum(
            ratios, (part.errors.max(axis=-1, where=part_sizes == index + 1, initial=0) / atol).max(axis=1)
        )
    return ratios


def _add_rounding_errors(estimate: SetValues, rounding: Floats, is_active: Bools) -> SetValues:
    """Add `rounding` [row, target, size − 1]. A set is exactly 0 unless all of it `is_active` [row, feature]."""
    assert estimate.members is not None
    sizes = _get_slot_sizes(estimate)
    is_nonzero: Array = sizes > 0
    if not is_active.all():
        padded, rows = (
            np.pad(is_active, [(0, 0), (0, 1)], constant_values=True),
            np.arange(len(is_active))[:, None, None],
        )
        for features in estimate.members.T:
            is_nonzero = (
                is_nonzero & padded[rows, features if estimate.set_indices is None else features[estimate.set_indices]]
            )
    errors = estimate.errors + (
        rounding[..., sizes - 1] if sizes.ndim == 1 else np.take_along_axis(rounding, sizes - 1, -1)
    )
    return SetValues(
        np.where(is_nonzero, estimate.values, 0),
        np.where(is_nonzero, errors, 0),
        members=estimate.members,
        set_indices=estimate.set_indices,
        omitted_sum=estimate.omitted_sum,
    )


def _join_rows(blocks: list[SetValues]) -> SetValues:
    """Blocks with equal sets share one table of them."""
    first = blocks[0].members

    def share_members(block: SetValues) -> SetValues:
        is_equal = first is not None and block.members is not None and np.array_equal(block.members, first)
        return replace(block, members=first) if is_equal else block

    return join_set_values([share_members(block) for block in blocks])

"""Compares an engine's values with those that an axiom requires, and aggregates the comparisons."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np

from synergy_cli.audit.audit_case import AuditCase
from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats
from synergy_cli.methods.base import Axiom, MethodOrder

ERROR_MULTIPLIER = 4
"""An error is 2.5 standard deviations, so among many values a few exceed it, but none by this factor."""
ARITHMETIC_RTOL = 1e-10
"""Relative to the largest number. Errors cover the model's rounding, and this covers our float64 sums."""
MAX_RELATIVE_RESIDUAL = 0.25
"""Relative to the largest value. A larger residual is inconclusive even if it is within the tolerance."""

Status = Literal["holds", "fails", "lacks", "not shown", "undecided", "skipped"]


@dataclass(frozen=True)
class AxiomComparison:
    """The value with the largest error ratio for one test, case and method."""

    method: str
    engine: str
    is_guaranteed: bool
    residual: float
    tolerance: float
    max_magnitude: float
    counterexample: str
    note: str = ""

    @property
    def error_ratio(self) -> float:
        return self.residual / self.tolerance


@dataclass(frozen=True)
class AxiomResult:
    scope: str
    """Either "probes" or "model"."""
    method: str
    test: str
    status: Status
    residual: float | None = None
    tolerance: float | None = None
    engines: Sequence[str] = ()
    detail: str = ""

    def to_json(self) -> dict[str, Any]:
        """Return one of the `findings` of `audit --format json`."""
        return {
            "on": self.scope,
            "method": self.method,
            "test": self.test,
            "status": self.status,
            "residual": self.residual,
            "allowed": self.tolerance,
            "engines": self.engines,
            "detail": self.detail,
        }


def compare_values(
    case: AuditCase,
    method_order: MethodOrder,
    actual: Floats,
    expected: Floats,
    errors: Floats,
    axiom: Axiom | None = None,
) -> AxiomComparison:
    """The arrays are [target, set] for the first sets, or [target] for a sum.

    `axiom` is None for a property that every method guarantees.
    """
    estimate, method, order = case.estimates[method_order], method_order.method, method_order.order
    max_magnitude = float(abs(estimate.values).max())
    atol = max(ARITHMETIC_RTOL * max(max_magnitude, float(abs(case.endpoint_values).max())), 1e-300)
    tolerances, residuals = ERROR_MULTIPLIER * errors + atol, abs(actual - expected)
    worst = np.unravel_index((residuals / tolerances).argmax(), actual.shape)
    prefix = "the values add up to" if actual.ndim == 1 else f"{_format_set(case, int(worst[1]))} gets"
    target = f", target {case.model.columns[case.targets[int(worst[0])]]}" if len(case.model.columns) > 1 else ""
    actual_text, expected_text = (_format_value(values[worst], tolerances[worst]) for values in (actual, expected))
    return AxiomComparison(
        method=method.name,
        engine=estimate.engine,
        is_guaranteed=axiom is None or method.satisfies_axiom(axiom, order, case.feature_count),
        residual=float(residuals[worst]),
        tolerance=float(tolerances[worst]),
        max_magnitude=max_magnitude,
        counterexample=f"{case.name}{target}, order {order}: {prefix} {actual_text}, not {expected_text}",
    )


def pool_errors(errors: Floats, feature_count: int, order: int) -> Floats:
    """[target, set]. Errors are estimates themselves, so raise each to the root mean square for its set size."""
    sizes = range(1, min(order, feature_count) + 1)
    strata = [errors[:, subsets.get_size_slice(feature_count, size)] for size in sizes]
    return np.hstack([np.maximum(stratum, np.sqrt((stratum**2).mean(axis=1, keepdims=True))) for stratum in strata])


def aggregate_comparisons(scope: str, test: str, comparisons: Sequence[AxiomComparison]) -> AxiomResult:
    """Decide one method's status. The first counterexample is reported, so simple cases should come first."""
    guaranteed = [item for item in comparisons if item.is_guaranteed]
    reported = max(guaranteed or comparisons, key=lambda item: item.error_ratio)
    violations = [item for item in comparisons if item.error_ratio > 1]
    inconclusive = [item for item in guaranteed if item.residual > MAX_RELATIVE_RESIDUAL * item.max_magnitude > 0]
    status: Status
    if guaranteed and reported.error_ratio > 1:
        status, detail = "fails", reported.counterexample
    elif violations:
        reported = violations[0]
        status, detail = "lacks", reported.counterexample
    elif len(guaranteed) < len(comparisons):
        status, detail = "not shown", "The method doesn't promise it, but no counter-example showed."
    elif len(inconclusive) == len(comparisons):
        status, detail = "undecided", "The errors are too wide to tell. Raise `budget`, or set `tolerance`."
    else:
        status, detail = "holds", reported.note
    engines = sorted({item.engine for item in comparisons})
    return AxiomResult(scope, reported.method, test, status, reported.residual, reported.tolerance, engines, detail)


def _format_set(case: AuditCase, rank: int) -> str:
    feature_count = case.feature_count
    size = next(size for size in range(1, feature_count + 1) if rank < subsets.count_subsets(feature_count, size))
    members = subsets.list_subsets(feature_count, size)[rank - subsets.count_subsets(feature_count, size - 1)]
    return " × ".join(case.batch.features[member] for member in members)


def _format_value(value: float, tolerance: float) -> str:
    """Use just the significant digits that show a difference of `tolerance`."""
    if abs(value) <= tolerance / ERROR_MULTIPLIER:
        return "0"
    return f"{value:.{int(np.clip(np.log10(abs(value) / tolerance) + 2, 2, 6))}g}"

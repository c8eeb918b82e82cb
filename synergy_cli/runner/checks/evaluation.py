"""The spec's `checks`. Each explanation gives a measure with bounds, and `over` combines them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypedDict

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Bools, Floats, Ints
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.core.formatting import format_count, format_row_label
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.members import count_members
from synergy_cli.data.dataset import Chunk
from synergy_cli.engines.planner import Planner
from synergy_cli.methods.registry import SYNERGY
from synergy_cli.results.block import ExplanationGroup, to_set_names
from synergy_cli.runner.checks.any_order import sum_synergies
from synergy_cli.runner.checks.recomputation import get_complete_groups, is_complete
from synergy_cli.runner.checks.verdicts import build_verdict, describe_check
from synergy_cli.runner.job import Job, validate_feature
from synergy_cli.spec.schema import Check

MAX_REPORTED_ROWS = 5
ANY_ORDER_GROUP = "any order"


class CheckStatistics(TypedDict):
    """The statistics of one check over some rows, for one method and target. The journal stores them as JSON."""

    check_index: int
    group: str
    row_count: int
    measures: list[list[float]]
    """(measure, lower bound, upper bound): the maxima, the sums, or for p95 those of every row."""
    violations: list[tuple[float, str]]
    """(measure, description) of the rows whose upper bound exceeds the limit."""
    active_features: list[str]
    """The check's features that differed from a baseline, together with enough others to form a set."""
    has_active_set: bool
    """Whether any row differed from a baseline in as many features as the check's sets have."""
    non_finite_count: int
    incomplete_count: int
    """The rows for which some set that the check reads has neither a value nor a bound."""


@dataclass(frozen=True)
class _Terms:
    """The values that a check reads. All arrays are [explanation, term]; `is_selected` may be [term]."""

    values: Floats
    errors: Floats
    is_selected: Bools
    format_name: Callable[[int, int], str]
    """Takes the indices of the explanation and the term."""
    max_omitted: Floats | float = 0.0
    """[explanation]: a bound on each of the check's sets that is no term."""

    def append_selected(self, values: Floats, errors: Floats, names: list[str]) -> _Terms:
        count = self.values.shape[1]
        return _Terms(
            np.hstack([self.values, values]),
            np.hstack([self.errors, errors]),
            np.append(self.is_selected, np.ones((*self.is_selected.shape[:-1], len(names)), bool), axis=-1),
            lambda index, term: self.format_name(index, term) if term < count else names[term - count],
        )


def _get_min_set_size(check: Check) -> int:
    return len(set(check.features)) if check.features else check.size or (2 if check.involving else 1)


def validate_checks(job: Job) -> None:
    """Raise SynergyError for a check that is malformed or would pass vacuously."""
    features, order = job.dataset.features, job.result_schema.order
    for check in job.spec.checks:
        if check.any_order and (not check.involving or check.size or check.max_abs is None):
            raise SynergyError(
                "`checks`: `any_order` needs `involving` and `max_abs`, and excludes `features`, `size` and "
                "`max_share`. Write it as {involving: NAME, any_order: true, max_abs: LIMIT}."
            )
        for name in check.features or check.involving or check.never_interacts or ():
            if features is None:
                raise SynergyError("`checks`: each row has its own features, so select sets by `size`.")
            validate_feature("checks", name, features, job.dataset.fixed)
        if _get_min_set_size(check) > order and not check.any_order:
            has_fixed_order = all(method.fixed_order for method in job.planner.methods)
            hint = "Use a `method` such as shapley-taylor" if has_fixed_order else "Raise `order`"
            raise SynergyError(
                f"The check '{describe_check(check)}' is about sets of {_get_min_set_size(check)}, but the largest "
                f"here have {order}. {hint}, or change the check."
            )


def collect_statistics(planner: Planner, chunk: Chunk, groups: Sequence[ExplanationGroup]) -> list[CheckStatistics]:
    """Evaluate every check on one chunk's `groups`. If they lack sets that a check reads, the engine computes those."""
    get_groups = cache(partial(get_complete_groups, planner, chunk, groups))
    statistics: list[CheckStatistics] = []
    for check_index, check in enumerate(planner.spec.checks):
        if check.never_interacts:
            continue
        check_groups, has_check_sets = (groups, True) if check.any_order else get_groups(**_get_selection_keys(check))
        for group in check_groups:
            if group.order > 0 and (terms := _collect_terms(planner, chunk, check, group, has_check_sets)):
                statistics += _evaluate_check(planner, chunk, check_index, group.metadata, terms)
    return statistics


def _get_selection_keys(check: Check) -> dict[str, Any]:
    """Return hashable values of the spec's keys that select all the sets which `check` reads."""
    if check.max_share is not None:
        return {}
    if check.features:
        return {"sets": (tuple(dict.fromkeys(check.features)),)}
    return {"involving": tuple(check.involving or ()), "min_size": _get_min_set_size(check)}


def _collect_terms(
    planner: Planner, chunk: Chunk, check: Check, group: ExplanationGroup, has_check_sets: bool
) -> _Terms | None:
    """Return None if the check doesn't apply to the method of `group`."""
    features, method, computed = chunk.inputs.features, group.metadata["method"][0], group.computed
    is_named = np.isin(features, check.features or check.involving or [])
    named = np.flatnonzero(is_named)
    if check.any_order:
        if method != planner.spec.method[0]:  # every method would give the same terms
            return None
        sums, errors = sum_synergies(planner, chunk, group.metadata, named)
        return _Terms(sums, errors, np.ones(len(named), bool), lambda _, j: f"all synergies with {features[named[j]]}")
    if group.order < _get_min_set_size(check):
        return None
    members = computed.get_members(len(features), group.order)
    is_selected = computed.match_slots(_select_sets(check, is_named, members))
    max_omitted = computed.max_omitted if has_check_sets or is_complete(planner, group) else np.inf
    if check.features and check.max_share is None:
        max_omitted = np.where(is_selected.any(axis=-1), 0, max_omitted)
    terms = _Terms(
        computed.values,
        computed.errors,
        is_selected,
        lambda index, term: " × ".join(to_set_names(features, members[computed.get_set_indices()[index, [term]]])[0]),
        max_omitted,
    )
    if method != SYNERGY.name or group.order == len(features) or check.features or check.size or np.any(max_omitted):
        return terms
    # Other methods distribute the synergies above `order`. Here their sum counts as one more set.
    dropped = f"synergies above order {group.order}"
    if not check.involving:
        residuals, errors = group.metadata.select("residual").to_numpy(), computed.errors.sum(axis=1, keepdims=True)
        return terms.append_selected(residuals, errors, [dropped])
    sums, errors = sum_synergies(planner, chunk, group.metadata, named)
    for column, feature in enumerate(named):
        is_included = computed.match_slots(_select_sets(check, np.arange(len(features)) == feature, members))
        sums[:, column] -= _mask_terms(computed.values, is_included).sum(axis=1)
        errors[:, column] += _mask_terms(computed.errors, is_included).sum(axis=1)
    return terms.append_selected(sums, errors, [f"{dropped} with {features[feature]}" for feature in named])


def _mask_terms(array: Floats, is_included: Bools) -> Floats:
    """Drop the other terms of `array` [explanation, term], or set them to 0 if `is_included` varies by explanation."""
    return array[:, is_included] if is_included.ndim == 1 else np.where(is_included, array, 0)


def _evaluate_check(
    planner: Planner, chunk: Chunk, check_index: int, metadata: pl.DataFrame, terms: _Terms
) -> Iterator[CheckStatistics]:
    check, features = planner.spec.checks[check_index], chunk.inputs.features
    measures = _compute_measures(check, terms, (metadata["status"] == "ok").to_numpy())
    is_finite = np.isfinite(measures).all(axis=1)
    measures[~is_finite] = 0
    max_omitted = np.broadcast_to(terms.max_omitted, len(measures))
    is_incomplete = max_omitted == np.inf if check.max_share is None else max_omitted > 0
    if check.max_share is None:
        measures[:, 2] = np.maximum(measures[:, 2], np.where(is_incomplete, 0, max_omitted))
    else:
        measures[is_incomplete, 1] = 0
    # A set has a value only where all its features differ from one baseline at once.
    is_named = np.isin(features, check.features or check.involving or [])
    is_in_active_set = np.zeros(len(features), bool)
    for rows in chunk.inputs.list_row_blocks():
        is_active = chunk.inputs.take_rows(rows).is_active & (is_named if check.features else True)
        is_in_active_set |= is_active[is_active.sum(axis=-1) >= _get_min_set_size(check)].any(axis=0)

    def describe_violation(index: int) -> str:
        label = format_row_label(*metadata.select("row", "id", "source").row(index)).replace("Row", "row", 1)
        selected = np.flatnonzero(np.broadcast_to(terms.is_selected, terms.values.shape)[index])
        if not len(selected) or (check.max_share is None and measures[index, 2] == max_omitted[index]):
            return f"{label}: sets that the engine omits may reach {max_omitted[index]:.4g}"
        term = int(selected[abs(terms.values[index, selected]).argmax()])
        value = f"{terms.format_name(index, term)} = {terms.values[index, term]:.4g} ± {terms.errors[index, term]:.2g}"
        share = "" if check.max_share is None else f"share {measures[index, 0]:.3g}, the largest being "
        return f"{label}: {share}{value}"

    group = ANY_ORDER_GROUP if check.any_order else metadata["method"][0]
    targets = metadata["target"].to_numpy() if planner.spec.target == "all" else np.full(len(measures), "")
    for target in dict.fromkeys(targets):
        indices = np.flatnonzero(targets == target)
        violating = indices[measures[indices, 2] > check.limit]
        reported = violating[np.argsort(-measures[violating, 0], kind="stable")[:MAX_REPORTED_ROWS]].tolist()
        yield CheckStatistics(
            check_index=check_index,
            group=f"{group}, target {target}" if target else group,
            row_count=len(indices),
            measures=_reduce_measures(check, measures[indices]).tolist(),
            violations=[(float(measures[index, 0]), describe_violation(index)) for index in reported],
            active_features=[features[feature] for feature in np.flatnonzero(is_named & is_in_active_set)],
            has_active_set=bool(is_in_active_set.any()),
            non_finite_count=int(np.count_nonzero(~is_finite[indices])),
            incomplete_count=int(np.count_nonzero(is_incomplete[indices])),
        )


def _select_sets(check: Check, is_named: Bools, members: Ints) -> Bools:
    min_size, sizes = _get_min_set_size(check), count_members(members)
    named_counts = np.append(is_named, False)[members].sum(axis=1)
    is_selected: Bools = sizes == min_size if check.features or check.size else sizes >= min_size
    if check.features or check.involving:
        is_selected &= named_counts == sizes if check.features else named_counts > 0
    return is_selected


def _compute_measures(check: Check, terms: _Terms, is_converged: Bools) -> Floats:
    """Return [explanation, 3]: the measure, and its lower and upper bound."""

    def compute_bounds(is_included: Bools) -> Floats:
        magnitudes, errors = abs(_mask_terms(terms.values, is_included)), _mask_terms(terms.errors, is_included)
        return np.stack([magnitudes, np.maximum(magnitudes - errors, 0), magnitudes + errors], axis=1)

    if check.max_share is None:
        largest: Floats = compute_bounds(terms.is_selected).max(axis=-1, initial=0)
        return largest
    selected, unselected = (compute_bounds(mask).sum(axis=-1) for mask in (terms.is_selected, ~terms.is_selected))
    total = selected + unselected[:, [0, 2, 1]]
    # A converged row of zeros has share 0. In an unconverged one, the errors allow any share.
    is_zero = (total == 0) | ((total[:, 0] == 0) & is_converged)[:, None]
    with np.errstate(invalid="ignore"):
        share: Floats = np.divide(selected, total, out=np.zeros_like(selected), where=~is_zero)
    return share


def _reduce_measures(check: Check, measures: Floats) -> Floats:
    return {"max": measures.max(axis=0)[None], "mean": measures.sum(axis=0)[None], "p95": measures}[check.over]


class CheckAggregator:
    """Merges the statistics of a run's chunks, and decides each check."""

    def __init__(self, job: Job) -> None:
        self.checks = job.spec.checks
        self._independence_checks: dict[int, IndependenceCheck] = {}
        for index, check in enumerate(self.checks):
            if check.never_interacts:
                from synergy_cli.runner.checks.never_interacts import IndependenceCheck

                self._independence_checks[index] = IndependenceCheck(job, check)
        self._statistics: dict[tuple[int, str], CheckStatistics] = {}
        self._measures: dict[tuple[int, str], list[Floats]] = {}
        """Stored apart from the other statistics, as arrays, since p95 needs those of every row."""

    def add_statistics(self, chunk_statistics: list[CheckStatistics]) -> None:
        for item in chunk_statistics:
            key, check = (item["check_index"], item["group"]), self.checks[item["check_index"]]
            if (merged := self._statistics.setdefault(key, item)) is not item:
                merged["row_count"] += item["row_count"]
                merged["non_finite_count"] += item["non_finite_count"]
                merged["incomplete_count"] += item["incomplete_count"]
                merged["has_active_set"] |= item["has_active_set"]
                merged["active_features"] = sorted({*merged["active_features"], *item["active_features"]})
                violations = sorted(merged["violations"] + item["violations"], key=lambda violation: -violation[0])
                merged["violations"] = violations[:MAX_REPORTED_ROWS]
            measures = self._measures.setdefault(key, [])
            measures.append(np.array(item["measures"]))
            if check.over != "p95":
                measures[:] = [_reduce_measures(check, np.concatenate(measures))]

    def observe_rows(self, inputs: InputBatch) -> None:
        for check in self._independence_checks.values():
            check.observe_rows(inputs)

    def get_verdicts(self, failed_row_count: int) -> list[dict[str, Any]]:
        """Return `passed`, `failed`, `undecided` or `error`, with a message, for each check, method and target."""
        verdicts = []
        for check_index, check in enumerate(self.checks):
            if independence_check := self._independence_checks.get(check_index):
                verdicts.append(independence_check.get_verdict())
                continue
            keys = [key for key in self._statistics if key[0] == check_index]
            for key in keys:
                statistics, measures = self._statistics[key], np.concatenate(self._measures[key])
                combined = np.percentile(measures, 95, axis=0) if check.over == "p95" else measures[0]
                bounds = (combined / (statistics["row_count"] if check.over == "mean" else 1)).tolist()
                status, message = _decide_check(check, statistics, bounds, failed_row_count)
                verdicts.append(build_verdict(check, statistics["group"], status, bounds[0], message))
            if not keys:
                verdicts.append(build_verdict(check, "", "undecided", None, "No row has values for it."))
        return verdicts


def _decide_check(
    check: Check, statistics: CheckStatistics, bounds: list[float], failed_row_count: int
) -> tuple[str, str]:
    """Return the status and the message. `bounds` is the combined measure, with its lower and upper bound."""
    min_size, (measure, lower, upper) = _get_min_set_size(check), bounds
    inactive = [name for name in check.features or check.involving or () if name not in statistics["active_features"]]
    if inactive or not statistics["has_active_set"]:
        features = format_names(inactive) if inactive else f"{min_size} or more features"
        if inactive and check.involving and min_size > 1:
            features += f" as one of {min_size} or more features"
        elif check.features and len(inactive) > 1:
            features += " all at once"
        return "error", f"No row differs from the baseline in {features}, so the check tests nothing. Use rows that do."
    summary = f"It is {measure:.4g} over {format_count(statistics['row_count'], 'row')}"
    violations = "".join(f"\n{description}" for _, description in statistics["violations"])
    if lower > check.limit:
        return "failed", f"{summary}, past {check.limit:g}.{violations}"
    if statistics["incomplete_count"]:
        return "undecided", (
            f"{summary}, but on {statistics['incomplete_count']:,} of them the engine could not compute every set "
            "that the check reads. Check sets by name with `features`, or use `any_order`."
        )
    if upper > check.limit:
        return "undecided", (
            f"{summary}, but the errors allow {lower:.4g} to {upper:.4g}. "
            f"Lower `tolerance`, raise `budget`, or allow for rounding in the limit.{violations}"
        )
    if statistics["non_finite_count"]:
        return "undecided", (
            f"The model fails, or gives NaN or infinity, between the baseline and {statistics['non_finite_count']:,} "
            f"of the {statistics['row_count']:,} rows. Choose a nearer baseline."
        )
    if failed_row_count:
        return "undecided", f"{summary}, but {failed_row_count:,} more failed. Correct them."
    return "passed", f"{summary}."

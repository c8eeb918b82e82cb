"""The audit on a user's model and rows, within a FLOP budget."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice

import numpy as np

from synergy_cli.audit.audit_case import AuditCase, add_auxiliary_input, create_audit_planner
from synergy_cli.audit.audit_log import ALL_TESTS, AuditLog
from synergy_cli.audit.axiom_tests import AXIOM_TESTS, MAX_FREE_FEATURES, TAYLOR_TEST, run_with_retries
from synergy_cli.audit.synthetic_functions import restrict_spec
from synergy_cli.core import subsets
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.core.inputs import InputBatch
from synergy_cli.engines.planner import Planner
from synergy_cli.methods.base import Axiom, GradientMethod, Method
from synergy_cli.runner.job import Job

DEFAULT_ROW_COUNT = 5
DEFAULT_FLOP_BUDGET = 2.0**38
"""For the binary methods together, and for each gradient method: about 15 seconds of one core."""
RUNS_PER_ROW = 5
"""The row, its sum with a polynomial, its permutation, and twice the cost with a null feature."""


def audit_rows(job: Job, row_count: int | None) -> AuditLog:
    """Audit the first `row_count` rows that differ from the baseline; if None, those that fit the budget."""
    log = AuditLog("model", job.planner.methods)
    rows = dict(islice(_iter_active_rows(job), row_count or DEFAULT_ROW_COUNT))
    if not rows:
        raise SynergyError(
            "No readable row of `inputs` differs from the baseline, so there is nothing to audit. "
            "Check the inputs with `synergy run --dry-run`, or choose another `baseline`."
        )
    order = max(batch.feature_count for batch in rows.values()) if job.spec.order == "all" else job.spec.order
    for methods in log.group_methods():
        spec = restrict_spec(methods, job.spec).model_copy(update={"order": order})
        planner = create_audit_planner(replace(job.planner.context, spec=spec))
        _audit_group(log, methods, planner, rows, has_budget=row_count is None)
    return log


def _iter_active_rows(job: Job) -> Iterator[tuple[str, InputBatch]]:
    for chunk in job.dataset.iter_chunks():
        keys = chunk.keys.take_rows(chunk.keys.is_valid)
        for index in np.flatnonzero(chunk.inputs.is_active.any(axis=(1, 2))):
            source = f" of {keys.sources[index]}" if len(job.dataset.sources) > 1 else ""
            batch = add_auxiliary_input(chunk.inputs.take_rows(slice(index, index + 1)))
            yield f"row {keys.positions[index]}{source}", batch


def _audit_group(
    log: AuditLog, methods: Sequence[Method], planner: Planner, rows: dict[str, InputBatch], has_budget: bool
) -> None:
    group_name = methods[0].name if len(methods) == 1 else "the binary methods"
    remaining_flops = DEFAULT_FLOP_BUDGET if has_budget else math.inf
    audited_names: list[str] = []
    stop_reason = ""
    for name, batch in rows.items():
        try:
            flops = _estimate_flops(planner, batch)
            if audited_names and flops > remaining_flops:
                stop_reason = ", as more would cost too much"
                break
            case = _create_case(name, planner, batch, methods)
            is_sampled = any(estimate.is_sampled for estimate in case.estimates.values())
            if {estimate.engine for estimate in case.estimates.values()} == {"terms"}:
                # Under `auto`, the tests that free only a few features would run the exact engine instead.
                spec = planner.spec.model_copy(update={"engine": "terms"})
                case = replace(case, planner=Planner(replace(planner.context, spec=spec)))
        except SynergyError as error:
            log.skip_test(methods, ALL_TESTS, f"On {name}: {error}")
            continue
        limited_case = case.limit_features(max(MAX_FREE_FEATURES, case.order + 1)) if flops > remaining_flops else case
        if limited_case is not case:
            log.notes.append(
                f"For {group_name}, only completeness was tested on the whole of {name}. To bound the cost, the other "
                f"tests freed just its {limited_case.feature_count} strongest features. --count 1 tests it whole."
            )
        for test_name, test in AXIOM_TESTS.items():
            test_case = case if test_name == Axiom.COMPLETENESS else limited_case
            log.run_test(methods, test_name, name, run_with_retries(test, test_case))
        # Fitting a surrogate can cost several times its estimate, so one sampled row exhausts the budget.
        remaining_flops = 0 if has_budget and is_sampled else remaining_flops - flops
        audited_names.append(name)
    if audited_names:
        hint = " --count N takes more." if has_budget else ""
        log.notes.append(f"Audited {group_name} on {format_names(audited_names)}{stop_reason}.{hint}")
        if isinstance(methods[0], GradientMethod):
            log.skip_test(methods, TAYLOR_TEST, "It needs the function's Taylor series, so only the probes test it.")


def _estimate_flops(planner: Planner, batch: InputBatch) -> float:
    """Estimate the cost of all tests on one row."""
    order = max(method_order.order for method_order in planner.list_method_orders(batch.feature_count))
    synergy_calls = subsets.count_subsets(batch.feature_count, order - 1) * len(batch.weights)
    return RUNS_PER_ROW * float(planner.estimate_cost(batch)[1][0]) + synergy_calls * planner.model.cost.flops


def _create_case(name: str, planner: Planner, batch: InputBatch, methods: Sequence[Method]) -> AuditCase:
    model, targets = planner.model, planner.targets
    if targets is None:
        targets = (int(model.predict_columns(batch.to_model_inputs(batch.rows))[0]),)
    if planner.spec.smooth and isinstance(methods[0], GradientMethod):
        from synergy_cli.model.autodiff.derivative_graphs import build_smoothed_model

        model = build_smoothed_model(model, planner.context.probes, planner.spec.smooth)[0]
    return AuditCase(name, planner, model, batch, targets)

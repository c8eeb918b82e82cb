"""The audit on synthetic functions ("probes"), whose synergies are known."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from math import exp, factorial
from typing import Any

import numpy as np

from synergy_cli.audit.audit_case import AuditCase, add_auxiliary_input, create_audit_planner
from synergy_cli.audit.audit_log import AuditLog
from synergy_cli.audit.axiom_tests import AXIOM_TESTS, SHARE_RULE_TEST, TAYLOR_TEST, run_with_retries
from synergy_cli.audit.comparison import ERROR_MULTIPLIER, AxiomComparison, compare_values, pool_errors
from synergy_cli.audit.polynomial import Polynomial
from synergy_cli.core.arrays import Floats
from synergy_cli.core.inputs import InputBatch
from synergy_cli.engines.base import EngineContext
from synergy_cli.methods.base import Axiom, GradientMethod, Method
from synergy_cli.methods.monomials import format_monomial
from synergy_cli.model.function import FUNCTION_INPUT, wrap_function
from synergy_cli.spec.schema import Spec

DEFAULT_ORDERS, MAX_ORDER = (2, 3), 4
"""Some wrong distribution weights are detectable only from order 3."""
SAMPLED_FEATURE_COUNT, SAMPLED_BUDGET = 12, 2**10
TAYLOR_DEGREES = (2, 4, 8, 16)


def audit_synthetic_functions(
    methods: Sequence[Method], orders: Sequence[int], engine_options: Mapping[str, Any]
) -> AuditLog:
    """Audit `methods` at `orders`. `engine_options` are the spec keys that configure the engines."""
    log = AuditLog("probes", methods)
    keys: dict[str, Any] = {"model": None, "inputs": None, "baseline": None, **engine_options}
    if max(orders) > MAX_ORDER:
        log.notes.append(f"The probes stop at order {MAX_ORDER}, to bound their cost.")
    for group in log.group_methods():
        max_order = max(method.fixed_order or MAX_ORDER for method in group)
        for order in sorted({min(order, max_order) for order in orders}):
            _audit_group(log, group, restrict_spec(group, Spec(**keys, order=order)))
    return log


def restrict_spec(methods: Sequence[Method], spec: Spec) -> Spec:
    """Restrict `spec` to `methods`. As in a run, an explicit engine applies only to the methods that it computes."""
    engine = spec.engine if (spec.engine == "path") == isinstance(methods[0], GradientMethod) else "auto"
    return spec.model_copy(update={"method": [method.name for method in methods], "engine": engine})


def _audit_group(log: AuditLog, methods: Sequence[Method], spec: Spec) -> None:
    order, rng = int(spec.order), np.random.default_rng(spec.seed)
    # Pure synergies give the simplest counterexamples.
    for size in (order, order + 1):
        powers = (2, *[1] * (size - 1))
        name = format_monomial({f"x{index}": power for index, power in enumerate(powers, 1)})
        case = _create_case(name, Polynomial({powers: 1}), np.zeros(size), np.ones(size), spec)
        for axiom in Axiom:
            log.run_test(methods, axiom, name, AXIOM_TESTS[axiom](case))

    size = order + 2
    if spec.engine == "sampled":  # it samples only if the coalitions exceed the budget
        size, spec = SAMPLED_FEATURE_COUNT, spec.model_copy(update={"budget": spec.budget or SAMPLED_BUDGET})
    polynomial = _create_random_polynomial(size, rng)
    baseline, step = rng.uniform(-1, 1, size), rng.uniform(0.7, 1.3, size) * rng.choice([-1, 1], size)
    case = _create_case("a random polynomial", polynomial, baseline, step, spec)
    for test_name, test in (AXIOM_TESTS | {SHARE_RULE_TEST: partial(_check_share_rule, polynomial, step)}).items():
        log.run_test(methods, test_name, case.name, run_with_retries(test, case))
    if isinstance(methods[0], GradientMethod):
        comparisons = _check_taylor_approximation(rng.uniform(0.3, 0.7, order + 1), spec)
        log.run_test(methods, TAYLOR_TEST, "an exponential", comparisons)


def _create_case(
    name: str, function: Callable[[Floats], Floats], baseline: Floats, step: Floats, spec: Spec
) -> AuditCase:
    """Create the case of the model `function(x − baseline)` at the row `baseline + step`."""
    key, points = FUNCTION_INPUT.name, np.stack([baseline, baseline + step])
    model = wrap_function(lambda x: function(x - baseline), spec, {key: points})
    features, feature_index = tuple(f"x{index + 1}" for index in range(len(step))), {key: np.arange(len(step))}
    batch = InputBatch(features, feature_index, {key: points[1:]}, np.arange(1), {key: points[:1]}, np.ones(1))
    planner = create_audit_planner(EngineContext(spec, model, {key: points}))
    return AuditCase(name, planner, model, add_auxiliary_input(batch), (0,))


def _create_random_polynomial(variable_count: int, rng: np.random.Generator) -> Polynomial:
    """Create a polynomial with two terms of every synergy size."""
    terms = [
        rng.permutation(np.arange(variable_count) < size) * rng.integers(1, 4, variable_count)
        for size in 2 * [*range(variable_count + 1)]
    ]
    return Polynomial({tuple(powers.tolist()): rng.normal() for powers in terms})


def _check_share_rule(polynomial: Polynomial, step: Floats, case: AuditCase) -> Iterator[AxiomComparison]:
    """Compare the engine with the method's distribution weights, which are exact fractions."""
    feature_count = case.feature_count
    for method_order, estimate in case.estimates.items():
        expected = polynomial.compute_interactions(method_order, step.tolist(), np.arange(feature_count), feature_count)
        errors = pool_errors(estimate.errors, feature_count, method_order.order)
        yield compare_values(case, method_order, estimate.values, expected[None], errors)


def _check_taylor_approximation(coefficients: Floats, spec: Spec) -> Iterator[AxiomComparison]:
    """Compare the values of exp(a·x), for a = `coefficients`, with those of its Taylor polynomials."""
    baseline, step = np.zeros_like(coefficients), np.ones_like(coefficients)

    def evaluate_series(degree: int, x: Floats) -> Floats:
        return np.asarray(np.polyval([1 / factorial(power) for power in range(degree, -1, -1)], x @ coefficients))

    case = _create_case("exp(a·x)", lambda x: np.exp(x @ coefficients), baseline, step, spec)
    [(method_order, expected)] = case.estimates.items()
    differences = []
    for degree in TAYLOR_DEGREES:
        actual = _create_case("", partial(evaluate_series, degree), baseline, step, spec).estimates[method_order]
        differences.append(f"{abs(actual.values - expected.values).max():.0e}")
    # No distribution weight exceeds 1, so the Lagrange remainder bounds the truncation error.
    max_exponent = float(coefficients.sum())
    remainder = exp(max_exponent) * max_exponent ** (degree + 1) / factorial(degree + 1)
    errors = pool_errors(np.hypot(actual.errors, expected.errors), len(step), method_order.order)
    errors += remainder / ERROR_MULTIPLIER
    note = f"{case.name}, degrees {', '.join(map(str, TAYLOR_DEGREES))}: off by {', '.join(differences)}"
    yield replace(compare_values(case, method_order, actual.values, expected.values, errors), note=note)

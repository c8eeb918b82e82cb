"""The axiom tests that apply to any function. Each yields one comparison per method of the case's planner."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from synergy_cli.audit.audit_case import AUXILIARY_INPUT, AUXILIARY_WIDTH, AuditCase
from synergy_cli.audit.comparison import AxiomComparison, compare_values, pool_errors
from synergy_cli.audit.polynomial import Polynomial
from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats, Ints, Tensors
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.game import RoundingNoise
from synergy_cli.engines.base import EngineContext
from synergy_cli.engines.exact import enumeration
from synergy_cli.engines.planner import Planner
from synergy_cli.methods.base import Axiom, MethodOrder
from synergy_cli.methods.registry import SYNERGY
from synergy_cli.model.links import Readout
from synergy_cli.model.model import Model
from synergy_cli.model.structure.degree import find_degree

AxiomTest = Callable[[AuditCase], Iterator[AxiomComparison]]

MAX_FREE_FEATURES, MAX_FREE_PATH_FEATURES = 8, 4
"""The number of features left unfixed where a test on all of them would be too expensive."""
LINEARITY_FACTOR = -2.0
MAX_RETRIES = 2


def run_with_retries(test: AxiomTest, case: AuditCase) -> Iterator[AxiomComparison]:
    """Sampling errors have heavy tails, so a violation counts only if it recurs with new seeds."""
    best = {comparison.method: comparison for comparison in test(case)}
    for attempt in range(1, MAX_RETRIES + 1):
        if any(comparison.is_guaranteed and comparison.error_ratio > 1 for comparison in best.values()):
            for comparison in test(case.with_new_seed(attempt)):
                best[comparison.method] = min(best[comparison.method], comparison, key=lambda item: item.error_ratio)
    yield from best.values()


def check_completeness(case: AuditCase) -> Iterator[AxiomComparison]:
    baseline_value, row_value = case.endpoint_values.T
    rounding_error = case.model.noise.compute_sigma(abs(case.endpoint_values)).sum(axis=1)
    for method_order, estimate in case.estimates.items():
        errors = np.linalg.norm(estimate.errors, axis=1) + rounding_error
        total = estimate.values.sum(axis=1)
        yield compare_values(case, method_order, total, row_value - baseline_value, errors, Axiom.COMPLETENESS)


def check_linearity(case: AuditCase) -> Iterator[AxiomComparison]:
    """Compare the values of −2F + P with those of the model F and of P, a polynomial of F's top features.

    The sum has no graph, so the engines that read a graph are checked against plain model calls.
    """
    engines = {estimate.engine for estimate in case.estimates.values()}
    if find_degree(case.model, case.batch) or not engines <= {"exact", "sampled"}:
        max_count = MAX_FREE_PATH_FEATURES if "path" in engines else MAX_FREE_FEATURES
        case = case.limit_features(max(max_count, case.order + 1))
    features = case.select_top_features(min(case.order + 1, AUXILIARY_WIDTH))
    scale = float(max(abs(estimate.values).max() for estimate in case.estimates.values())) or 1.0
    other_count = len(features) - 1
    polynomial = Polynomial({(2, *[1] * other_count): scale, (*[0] * other_count, 1): -scale / 2})
    sum_case = _create_sum_case(case, polynomial, engines == {"sampled"}).bind_auxiliary_input(features)
    try:
        sum_estimates = sum_case.estimates
    except SynergyError as error:
        cause = str(error).split(". ")[0]  # the hint that follows applies only to a run
        raise SynergyError(f"The test explains a sum of functions, which has no graph. {cause}.") from None
    for method_order, estimate in case.estimates.items():
        added = polynomial.compute_interactions(method_order, [1] * len(features), features, case.feature_count)
        actual = sum_estimates[method_order]
        errors = np.hypot(actual.errors, LINEARITY_FACTOR * estimate.errors)
        errors = pool_errors(errors, case.feature_count, method_order.order)
        yield compare_values(case, method_order, actual.values, LINEARITY_FACTOR * estimate.values + added, errors)


def _create_sum_case(case: AuditCase, polynomial: Polynomial, is_sampled: bool) -> AuditCase:
    model, targets = case.model, case.targets

    def run(tensors: Tensors) -> Floats:
        return LINEARITY_FACTOR * model.compute_scores(tensors, targets) + polynomial(tensors[AUXILIARY_INPUT])[:, None]

    # The terms may cancel, but the rounding error of each follows its magnitude.
    max_sigma = float(model.noise.compute_sigma(abs(case.endpoint_values)).max())
    sum_model = Model(
        output_name=model.output_name,
        has_classes=False,
        scale=model.scale,
        columns=tuple(model.columns[target] for target in targets),
        run=run,
        readout=Readout.create_identity(len(targets)),
        cost=replace(model.cost, tree_count=0),
        noise=RoundingNoise(model.noise.relative, abs(LINEARITY_FACTOR) * max_sigma),
    )
    overrides = {"target": "all", "smooth": None, "derivatives": "auto", "tolerance": None}
    overrides |= {"engine": "sampled"} if is_sampled else {"engine": "auto", "budget": None}
    context = EngineContext(case.planner.spec.model_copy(update=overrides), sum_model, case.planner.context.probes)
    return AuditCase(case.name, Planner(context), sum_model, case.batch, range(len(targets)))


def _list_subsets_by_size(feature_count: int, order: int) -> list[Ints]:
    return [subsets.list_subsets(feature_count, size) for size in range(1, min(order, feature_count) + 1)]


def check_null_feature(case: AuditCase) -> Iterator[AxiomComparison]:
    null_index, case = case.feature_count, case.add_null_feature()
    for method_order, estimate in case.estimates.items():
        sets_by_size = _list_subsets_by_size(case.feature_count, method_order.order)
        has_null = np.concatenate([sets[:, -1] == null_index for sets in sets_by_size])
        errors = pool_errors(estimate.errors, case.feature_count, method_order.order)
        yield compare_values(case, method_order, estimate.values * has_null, np.zeros_like(errors), errors * has_null)


def check_symmetry(case: AuditCase) -> Iterator[AxiomComparison]:
    """After a permutation of the features, each set must keep its value."""
    feature_count = case.feature_count
    # A single cycle, so that the permutation has no fixed point.
    cycle = np.random.default_rng(case.planner.spec.seed).permutation(feature_count)
    new_index = np.empty(feature_count, int)
    new_index[cycle] = np.roll(cycle, 1)
    permuted_case = case.select_features(np.argsort(new_index))
    for method_order, expected in case.estimates.items():
        sets_by_size = _list_subsets_by_size(feature_count, method_order.order)
        ranks = np.concatenate([subsets.rank_subsets(np.sort(new_index[sets]), feature_count) for sets in sets_by_size])
        actual = permuted_case.estimates[method_order]
        errors = pool_errors(np.hypot(actual.errors[:, ranks], expected.errors), feature_count, method_order.order)
        yield compare_values(case, method_order, actual.values[:, ranks], expected.values, errors)


def check_baseline_test(case: AuditCase) -> Iterator[AxiomComparison]:
    """At order k, a function of k features has synergies only up to size k. None may go to a smaller set."""
    # The null feature keeps the order below the feature count, where an engine would return the synergies directly.
    yield from _compare_with_synergies(case.limit_features(case.order).add_null_feature(), Axiom.BASELINE_TEST)


def check_interaction_distribution(case: AuditCase) -> Iterator[AxiomComparison]:
    """At order k, a set of fewer than k features must get nothing from the synergies of larger sets."""
    yield from _compare_with_synergies(case, Axiom.INTERACTION_DISTRIBUTION)


def _compare_with_synergies(case: AuditCase, axiom: Axiom) -> Iterator[AxiomComparison]:
    if not (max_size := case.order - 1):
        return
    game = case.model.create_game(case.batch, case.targets)
    [synergies] = enumeration.compute_interactions(game, [MethodOrder(SYNERGY, max_size)])
    expected = synergies.values[0]
    set_count = expected.shape[1]
    for method_order, estimate in case.estimates.items():
        if method_order.order > 1:
            errors = np.hypot(estimate.errors[:, :set_count], synergies.errors[0])
            errors = pool_errors(errors, case.feature_count, max_size)
            yield compare_values(case, method_order, estimate.values[:, :set_count], expected, errors, axiom)


AXIOM_TESTS: dict[str, AxiomTest] = {
    Axiom.COMPLETENESS: check_completeness,
    "linearity": check_linearity,
    "null feature": check_null_feature,
    "symmetry": check_symmetry,
    Axiom.BASELINE_TEST: check_baseline_test,
    Axiom.INTERACTION_DISTRIBUTION: check_interaction_distribution,
}
SHARE_RULE_TEST, TAYLOR_TEST = "share rule", "Taylor approximation"
"""These need a function whose formula is known."""

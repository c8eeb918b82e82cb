"""Default budgets of the exact and sampled engines, from the graph's size and the spec alone.

Work is counted as `ModelCost.flops` counts it: one core does about 2³⁴ a second.
"""

from collections.abc import Sequence
from functools import lru_cache

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Ints
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.selection import Selection
from synergy_cli.methods.base import MethodOrder
from synergy_cli.model.analysis.model_cost import ModelCost

EXACT_FLOPS = 2**36
TOLERANCE_FLOPS = 2**40
"""The most that the terms engine spends on one row to reach a `tolerance`."""
MAX_EXACT_CALLS = 2**24
FLOPS_PER_COALITION = 600
"""To build one coalition and transform its value."""

SMALL_NETWORK_FLOPS, SMALL_NETWORK_CALLS = 2**15, 2**18
BUDGET_COST_EXPONENT = 0.55
"""The default budget scales as flops_per_call ** -BUDGET_COST_EXPONENT, so its time still grows."""
MIN_SAMPLED_CALLS = 1024
MAX_SAMPLED_FEATURES = 4096
MAX_SEARCHED_FEATURES, MAX_SEARCHED_ORDER = 10_000, 4
MIN_SEARCH_CALLS = 2048
"""With half as many, ResNet-18 on 49 regions had as few as 4 of its 10 pairs confirmed."""
SEARCH_FIT_FLOPS = 2.0**35
MAX_SCREENED_BASELINES = 4
"""The search's default budget grows with the background up to this size."""
MIN_FIT_FLOPS, FULL_FIT_FLOPS = 2.0**31, 2.0**35.5
FIT_FRACTION = 1 / 20
"""Of the model's work, which fitting may always take."""
SMALL_SAMPLE_COALITIONS = 2**13
"""Up to this many, only a full fit gives useful errors."""


def count_active_features(inputs: InputBatch) -> Ints:
    """Return [row]: the number of features that differ from at least one baseline."""
    counts: Ints = inputs.is_active.any(axis=1).sum(axis=-1)
    return counts


def compute_exact_budget(model_cost: ModelCost) -> int:
    """Return the number of calls for a row up to which enumeration is preferred to sampling."""
    return min(int(EXACT_FLOPS / (model_cost.flops + FLOPS_PER_COALITION)), MAX_EXACT_CALLS)


def estimate_sampling_flops(method_orders: Sequence[MethodOrder], feature_count: int, target_count: int) -> float:
    """Return the sampled engine's own FLOPs for each coalition."""
    moment_count = sum(
        feature_count * (1 + subsets.count_subsets(feature_count, method_order.order - 1))
        for method_order in method_orders
    )
    return 150.0 * feature_count + target_count * (
        2000 * len(method_orders) + moment_count + feature_count * min(feature_count, 400)
    )


@lru_cache(maxsize=1024)
def compute_sampled_budget(
    model_cost: ModelCost, method_order: MethodOrder, feature_count: int, baseline_count: int
) -> int:
    """Return the default budget for a row, which is never below the engine's minimum."""
    from synergy_cli.engines.sampled import compute_min_budget

    feature_count = min(feature_count, MAX_SAMPLED_FEATURES)
    flops_per_call = model_cost.flops + estimate_sampling_flops([method_order], feature_count, 1) / baseline_count
    calls = _count_default_calls(flops_per_call)
    return max(calls, MIN_SAMPLED_CALLS, 3 * compute_min_budget([method_order], feature_count, baseline_count) // 2)


def is_searchable(selection: Selection, order: int) -> bool:
    """Return whether the sampled engine may spend its calls on the selected sets alone."""
    is_narrowed = bool(selection.top) or selection.sets is not None or selection.involving is not None
    return is_narrowed and order <= MAX_SEARCHED_ORDER


def estimate_search_flops(feature_count: int) -> float:
    """Return the search's own FLOPs for each call, fitting aside."""
    return 50_000 + 100.0 * feature_count


def count_min_search_calls(feature_count: int, order: int) -> int:
    """Return the calls that confirm the strongest sets of a deep network, for one method and target."""
    calls = max(MIN_SEARCH_CALLS, min(20 * feature_count, 2 * (MIN_SEARCH_CALLS + feature_count)))
    return calls << max(order - 2, 0)


def compute_search_budget(model_cost: ModelCost, feature_count: int, order: int, baseline_count: int) -> int:
    """Return the default budget of a search, for one method and target."""
    min_calls = count_min_search_calls(feature_count, order) * min(baseline_count, MAX_SCREENED_BASELINES)
    calls = _count_default_calls(model_cost.flops + estimate_search_flops(feature_count))
    return max(calls, min_calls + 2 * (baseline_count - 1))


def _count_default_calls(flops_per_call: float) -> int:
    return int(SMALL_NETWORK_CALLS * (SMALL_NETWORK_FLOPS / flops_per_call) ** BUDGET_COST_EXPONENT)


def compute_full_fit_flops(model_cost: ModelCost, calls: int) -> float:
    """Return the multiply-adds for the best fit of `calls` calls. They never fall as `calls` grows."""
    return max(calls * model_cost.flops * FIT_FRACTION, FULL_FIT_FLOPS)


def compute_fast_fit_flops(model_cost: ModelCost, calls: int, coalition_count: int) -> float:
    """Return the multiply-adds for a fit that takes little time. They fall as `coalitions` grows."""
    full_fit_flops: float = FULL_FIT_FLOPS * min(1, SMALL_SAMPLE_COALITIONS / coalition_count) ** 2.5
    return max(calls * model_cost.flops * FIT_FRACTION, full_fit_flops, MIN_FIT_FLOPS)

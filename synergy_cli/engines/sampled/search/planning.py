"""What a search costs at least, from the request alone."""

from dataclasses import replace

from synergy_cli.core.selection import Selection
from synergy_cli.engines.sampled.search.confirmation import MIN_REPLICATES
from synergy_cli.engines.sampled.search.contexts import build_context_strata
from synergy_cli.engines.sampled.sparse import Term
from synergy_cli.methods.base import MethodOrder

MIN_SCREENING_CALLS = 160
MAX_ANCHORS = 3
"""Up to this many features of `involving` are screened one by one."""


def count_reported_sets(selection: Selection, n: int, order: int) -> int:
    count = selection.count_sets(n, order)
    return min(count, selection.top or count)


def needs_screening(selection: Selection, n: int, order: int) -> bool:
    """Return False if every selected set is measured directly."""
    is_listed = selection.sets is not None or (order == 1 and selection.involving is not None)
    return not is_listed and count_reported_sets(selection, n, order) < selection.count_sets(n, order)


def list_anchors(selection: Selection) -> list[Term]:
    named = selection.involving or ()
    return [(player,) for player in named] if 0 < len(named) <= MAX_ANCHORS else [()]


def count_confirmation_calls(selection: Selection, method_order: MethodOrder, n: int) -> int:
    """Return a bound on the calls for MIN_REPLICATES of the reported sets, whichever those turn out to be."""
    sizes = range(selection.min_size, min(method_order.order, n) + 1)
    set_count = count_reported_sets(selection, n, method_order.order)
    counts = {size: len(build_context_strata(method_order, size, n)) for size in sizes}
    calls_per_set = {size: (2**size - 1) * count for size, count in counts.items()}
    calls = set_count * max(calls_per_set.values(), default=0) + sum(counts.values())
    # Sets share the calls for their common subsets, so measuring all that match the filter may take fewer.
    subset_counts = {size: _count_subsets(selection, n, size) for size in sizes}
    return MIN_REPLICATES * min(calls, sum(counts[size] * subset_counts[size] for size in sizes))


def _count_subsets(selection: Selection, n: int, size: int) -> int:
    """Return a bound on the distinct subsets of the selected sets of `size`."""
    if selection.sets is not None:
        return 1 + ((1 << size) - 1) * sum(len(members) == size for members in selection.sets)
    return 1 + Selection().count_sets(n, size - 1) + replace(selection, min_size=size).count_sets(n, size)


def compute_min_calls(selection: Selection, method_order: MethodOrder, n: int) -> int:
    """Return the fewest calls for one method and target."""
    calls, order = count_confirmation_calls(selection, method_order, n), method_order.order
    if needs_screening(selection, n, order):
        anchors = list_anchors(selection)
        return calls + MIN_SCREENING_CALLS * len(anchors)
    if count_reported_sets(selection, n, order) < selection.count_sets(n, order):
        calls += 2 * count_confirmation_calls(replace(selection, top=None), method_order, n)
    return calls

"""From the values that an engine holds to those that are written: the selection, zeros and totals."""

from dataclasses import replace

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.core.members import (
    count_members,
    deduplicate_sets,
    find_sets,
    join_members,
    rank_members,
)
from synergy_cli.core.selection import Selection
from synergy_cli.core.set_values import EMPTY_SLOT, SetValues, sum_contributions


def select_written_sets(
    computed: SetValues, selection: Selection, feature_count: int, order: int, filled_count: int
) -> SetValues:
    """Apply `selection` to `computed` [explanation, slot]. Add omitted zeros, up to `filled_count` sets."""
    if filled_count and selection == Selection() and not np.any(computed.max_omitted):
        return computed.to_dense(feature_count, order)
    selected = computed.sort_sets().select_sets(selection, feature_count, order)
    is_short = (count_slots(selected) < filled_count) & (selected.max_omitted == 0)
    if is_short.any():
        filled = _add_zeros(selected, np.flatnonzero(is_short), selection.list_sets(feature_count, order, filled_count))
        selected = filled.select_sets(Selection(top=selection.top), feature_count, order)
    return selected.sort_sets()


def count_slots(computed: SetValues) -> Ints:
    """Return [explanation]: the number of sets that each holds."""
    if computed.set_indices is None:
        return np.full(len(computed.values), computed.values.shape[1])
    return np.count_nonzero(computed.set_indices != EMPTY_SLOT, axis=1)


def compute_totals(computed: SetValues, written: SetValues, feature_count: int, order: int) -> Floats:
    """Return [explanation, slot of `written`]: `computed` summed over each set's subsets, omitted ones as 0."""
    if written.members is None:
        return subsets.sum_over_subsets(written.values, feature_count, order)
    if computed.members is None:
        ranks = rank_members(written.members, feature_count)[written.get_set_indices()]
        return np.take_along_axis(subsets.sum_over_subsets(computed.values, feature_count, order), ranks, 1)
    requested = _tag_members(written)
    closure = _close_under_subsets(requested)
    sums = np.append(computed.values[computed.get_set_indices() != EMPTY_SLOT], 0)[
        find_sets(closure, _tag_members(computed))
    ]
    sizes = count_members(closure)
    for column in range(1, closure.shape[1]):  # as in `sum_over_subsets`
        has_subset = sizes > max(column, 2)
        sums[has_subset] += sums[find_sets(np.delete(closure[has_subset], column, axis=1), closure)]
    totals = np.zeros(written.values.shape)
    totals[written.get_set_indices() != EMPTY_SLOT] = sums[find_sets(requested, closure)]
    return totals


def _tag_members(computed: SetValues) -> Ints:
    """Return [entry, 1 + width]: the explanation's index and the members, which makes each entry a distinct set."""
    assert computed.members is not None
    explanations, slots = np.nonzero(computed.get_set_indices() != EMPTY_SLOT)
    return np.column_stack(
        [explanations.astype(np.int32), computed.members[computed.get_set_indices()[explanations, slots]]]
    )


def _close_under_subsets(tagged: Ints) -> Ints:
    """Return the sets of `tagged` and their subsets that have the tag and at least one member."""
    sizes, levels = count_members(tagged), [tagged[:0]]
    for size in range(sizes.max(initial=0), 1, -1):
        smaller = [np.delete(levels[-1], column, axis=1) for column in range(1, size + 1) if len(levels[-1])]
        levels.append(deduplicate_sets(join_members([tagged[sizes == size, :size], *smaller]))[0])
    return join_members(levels)


def _add_zeros(computed: SetValues, explanation_indices: Ints, zero_members: Ints) -> SetValues:
    """Add each of `zero_members` to those of the explanations that lack it."""
    assert computed.members is not None
    members, inverse = deduplicate_sets(join_members([zero_members, computed.members]))
    zero_indices, computed_indices = np.split(inverse, [len(zero_members)])
    is_occupied, zeros = (
        computed.get_set_indices() != EMPTY_SLOT,
        np.zeros(len(explanation_indices) * len(zero_members)),
    )
    filled = sum_contributions(
        computed.values.shape[:1],
        np.append(np.nonzero(is_occupied)[0], explanation_indices.repeat(len(zero_members))),
        members,
        np.append(
            computed_indices[computed.get_set_indices()[is_occupied]], np.tile(zero_indices, len(explanation_indices))
        ),
        np.append(computed.values[is_occupied], zeros),
        np.append(computed.errors[is_occupied], zeros),
    )
    return replace(filled, omitted_sum=computed.omitted_sum, max_omitted=computed.max_omitted)

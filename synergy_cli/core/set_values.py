"""Values of all sets or of only some, and how to add up, select and join them."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass, replace
from typing import Self

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints
from synergy_cli.core.members import deduplicate_sets, join_members, list_members, rank_members
from synergy_cli.core.selection import Selection
from synergy_cli.core.subsets import count_subsets
from synergy_cli.core.top_sets import select_top_sets

EMPTY_SLOT = -1


@dataclass
class SetValues:
    """The leading axes, such as [row, target], index explanations. An explanation holds a set at most once."""

    values: Floats
    """[..., slot]"""
    errors: Floats
    """[..., slot]: a ± that holds the true value at least 95% of the time."""
    _: KW_ONLY
    members: Ints | None = None
    """[set, width], in any order; see `core.members`. None stands for the whole set axis of `core.subsets`."""
    set_indices: Ints | None = None
    """[..., slot]: each slot's index in `members`, or EMPTY_SLOT with value and error 0. None: slot i holds set i."""
    omitted_sum: Floats | float = 0.0
    """[...]: the sum of the values of all sets that have no slot. NaN if it is unknown."""
    max_omitted: Floats | float = 0.0
    """[...]: a bound on the magnitude of each set that matches the selection's filter and has no slot.
    0 if those are exactly zero, and infinity if there is no bound. It says nothing about other sets."""

    def get_members(self, feature_count: int, order: int) -> Ints:
        return list_members(feature_count, order) if self.members is None else self.members

    def get_set_indices(self) -> Ints:
        if self.set_indices is not None:
            return self.set_indices
        return np.broadcast_to(np.arange(self.values.shape[-1], dtype=np.int32), self.values.shape)

    def match_slots(self, is_match: Bools) -> Bools:
        """Convert `is_match` [set] to [..., slot], or to [slot] if all explanations hold the same sets."""
        return is_match if self.set_indices is None else np.append(is_match, False)[self.set_indices]

    def select_sets(self, selection: Selection, feature_count: int, order: int) -> Self:
        """Keep the sets of `selection`, in their order, and update `omitted_sum` and `max_omitted`."""
        if not selection.has_filter and not selection.top:
            return self
        members = self.get_members(feature_count, order)
        selected = replace(self, members=members)
        if selection.has_filter and not (is_match := selection.match_sets(members)).all():
            if self.set_indices is None:
                values, errors = self.values[..., is_match], self.errors[..., is_match]
                selected = replace(self, values=values, errors=errors, members=members[is_match])
            else:
                is_selected = self.match_slots(is_match)
                slots = np.argsort(~is_selected, kind="stable")[..., : is_selected.sum(axis=-1).max(initial=0)]
                selected = selected.take_slots(slots, np.take_along_axis(is_selected, slots, -1))
        if selection.top and selection.top < selected.values.shape[-1]:
            slots = np.sort(select_top_sets(selected.values, selection.top))
            bounds = abs(selected.values)
            bounds += selected.errors
            np.put_along_axis(bounds, slots, 0, -1)
            selected = replace(selected.take_slots(slots), max_omitted=np.maximum(self.max_omitted, bounds.max(-1)))
        return replace(selected, omitted_sum=self.omitted_sum + (self.values.sum(-1) - selected.values.sum(-1)))

    def to_dense(self, feature_count: int, order: int) -> SetValues:
        """Return the values on the whole set axis, with 0 for the omitted sets."""
        if self.members is None:
            return self
        has_all_sets = self.set_indices is None and len(self.members) == count_subsets(feature_count, order)
        if has_all_sets and np.array_equal(self.members, list_members(feature_count, order)):
            return SetValues(self.values, self.errors)
        ranks: Ints = np.append(rank_members(self.members, feature_count), EMPTY_SLOT)  # empty slots get a last column
        ranks = np.broadcast_to(ranks[:-1], self.values.shape) if self.set_indices is None else ranks[self.set_indices]
        dense = np.zeros((2, *self.values.shape[:-1], count_subsets(feature_count, order) + 1))
        for target, source in zip(dense, (self.values, self.errors), strict=True):
            np.put_along_axis(target, ranks, source, -1)
        return SetValues(*dense[..., :EMPTY_SLOT])

    def flatten_rows(self, rows: Bools | slice) -> SetValues:
        """Return `rows` of [row, target, slot] as [explanation, slot]."""
        explanation_count = self.values[rows, :, :0].shape[0] * self.values.shape[1]

        def flatten_slots(array: Array) -> Array:
            return array[rows].reshape(explanation_count, array.shape[-1])

        return SetValues(
            flatten_slots(self.values),
            flatten_slots(self.errors),
            members=self.members,
            set_indices=None if self.set_indices is None else flatten_slots(self.set_indices),
            omitted_sum=np.broadcast_to(self.omitted_sum, self.values.shape[:2])[rows].ravel(),
            max_omitted=np.broadcast_to(self.max_omitted, self.values.shape[:2])[rows].ravel(),
        )

    def take_slots(self, slots: Ints, is_selected: Bools | bool = True) -> Self:
        """Gather `slots` [..., new slot]. Those that are not `is_selected` become empty."""

        def gather_slots(array: Array, fill_value: int) -> Array:
            return np.where(is_selected, np.take_along_axis(array, slots, -1), fill_value)

        values, errors = gather_slots(self.values, 0), gather_slots(self.errors, 0)
        return replace(self, values=values, errors=errors, set_indices=gather_slots(self.get_set_indices(), EMPTY_SLOT))

    def sort_sets(self) -> Self:
        """Put `members` and each explanation's slots in set axis order, empty slots last. Drop unused `members`."""
        if self.members is None:
            return self
        if self.set_indices is None:
            members, inverse = deduplicate_sets(self.members)
            if members is self.members:
                return self
            slots = np.argsort(inverse)
            return replace(self, values=self.values[..., slots], errors=self.errors[..., slots], members=members)
        is_used = np.zeros(len(self.members) + 1, bool)
        is_used[self.set_indices] = True
        members, inverse = deduplicate_sets(self.members[is_used[:-1]])
        new_indices = np.full(len(is_used), EMPTY_SLOT, np.int32)
        new_indices[np.flatnonzero(is_used[:-1])] = inverse
        set_indices = new_indices[self.set_indices]
        slots = np.argsort(set_indices.view(np.uint32), kind="stable")  # unsigned, so EMPTY_SLOT is the largest
        return replace(self, members=members, set_indices=set_indices).take_slots(slots)


def sum_shared_contributions(members: Ints, values: Floats, errors: Floats) -> SetValues:
    """Add up `values` and `errors` [..., contribution] by their sets, `members` [contribution, width]."""
    members, inverse = deduplicate_sets(members)
    order = np.argsort(inverse, kind="stable")
    starts = np.flatnonzero(np.diff(inverse[order], prepend=-1))
    values, errors = (np.add.reduceat(array[..., order], starts, axis=-1) for array in (values, errors))
    return SetValues(values, errors, members=members)


def sum_contributions(
    shape: tuple[int, ...], explanation_indices: Ints, members: Ints, set_indices: Ints, values: Floats, errors: Floats
) -> SetValues:
    """Add up `values` and `errors` [contribution] by explanation and set.

    `explanation_indices` [contribution] index the flattened `shape`, such as (row count, target count).
    `set_indices` [contribution] index `members` [set, width], whose sets are distinct; see `deduplicate_sets`.
    """
    keys, inverse = np.unique(explanation_indices.astype(np.int64) * len(members) + set_indices, return_inverse=True)
    explanation_indices, set_indices = np.divmod(keys, max(len(members), 1))
    counts = np.bincount(explanation_indices, minlength=int(np.prod(shape)))
    is_occupied = (np.arange(counts.max(initial=0)) < counts[:, None]).reshape(*shape, counts.max(initial=0))

    def scatter_slots(array: Array, fill_value: float) -> Array:
        slots = np.full(is_occupied.shape, fill_value)
        slots[is_occupied] = array
        return slots

    values, errors = (scatter_slots(np.bincount(inverse, array, len(keys)), 0.0) for array in (values, errors))
    return SetValues(values, errors, members=members, set_indices=scatter_slots(set_indices, EMPTY_SLOT))


def join_set_values(parts: Sequence[SetValues], axis: int = 0) -> SetValues:
    """Concatenate `parts`, which have `members`, along the leading `axis`: such as blocks of rows, or targets."""
    tables = {id(part.members): part.members for part in parts if part.members is not None}
    offsets = dict(zip(tables, np.cumsum([0, *map(len, tables.values())]).tolist(), strict=False))
    slot_count = max(part.values.shape[-1] for part in parts)

    def join_slots(arrays: list[Array], fill_value: int) -> Array:
        padded = [
            np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, slot_count - array.shape[-1])], constant_values=fill_value)
            for array in arrays
        ]
        return np.concatenate(padded, axis)

    def shift_indices(part: SetValues) -> Ints:
        set_indices = part.get_set_indices()
        shifted: Ints = np.where(set_indices == EMPTY_SLOT, EMPTY_SLOT, set_indices + offsets[id(part.members)])
        return shifted

    is_shared = len(tables) == 1 and all(part.set_indices is None for part in parts)
    return SetValues(
        join_slots([part.values for part in parts], 0),
        join_slots([part.errors for part in parts], 0),
        members=parts[0].members if len(tables) == 1 else join_members(list(tables.values())),
        set_indices=None if is_shared else join_slots(list(map(shift_indices, parts)), EMPTY_SLOT),
        omitted_sum=np.concatenate([np.broadcast_to(part.omitted_sum, part.values.shape[:-1]) for part in parts], axis),
        max_omitted=np.concatenate([np.broadcast_to(part.max_omitted, part.values.shape[:-1]) for part in parts], axis),
    )

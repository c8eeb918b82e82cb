"""Which sets a run asks for."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations, islice
from math import comb

import numpy as np

from synergy_cli.core.arrays import Bools, Ints
from synergy_cli.core.members import (
    count_members,
    deduplicate_sets,
    find_sets,
    join_members,
    list_members,
    to_members,
)

MAX_SET_COUNT = 2**62
"""Counts saturate here, which keeps them fast at any order."""


@dataclass(frozen=True)
class Selection:
    """The spec's keys, with feature indices. `top` ranks among the sets that match the others, the filter."""

    top: int | None = None
    involving: tuple[int, ...] | None = None
    """Empty, unlike None, matches no set: a text may lack the named words. The same holds for `sets`."""
    min_size: int = 1
    sets: tuple[tuple[int, ...], ...] | None = None
    columns: tuple[int, ...] | None = None
    """For `across`: each feature's text column. A set matches if it has features of several."""

    @classmethod
    def from_names(
        cls,
        features: Sequence[str],
        top: int | None = None,
        involving: Sequence[str] = (),
        min_size: int = 1,
        sets: Sequence[Sequence[str]] = (),
    ) -> Selection:
        """A name that `features` lacks matches no set."""
        indices = {name: index for index, name in enumerate(features)} if involving or sets else {}
        named = tuple(sorted({indices[name] for name in involving if name in indices}))
        members = (tuple(sorted(indices[name] for name in names)) for names in sets if indices.keys() >= set(names))
        return cls(top, named if involving else None, min_size, tuple(dict.fromkeys(members)) if sets else None)

    @property
    def has_filter(self) -> bool:
        return self.involving is not None or self.min_size > 1 or self.sets is not None or self.columns is not None

    def match_sets(self, members: Ints) -> Bools:
        """Return [set]: whether each of `members` [set, width] matches the filter."""
        is_match: Bools = count_members(members) >= self.min_size
        if self.involving is not None:
            is_match &= np.isin(members, self.involving).any(axis=-1)
        if self.columns is not None:
            unpadded: Ints = np.where(members < 0, members[:, :1], members)
            columns = np.array(self.columns)[unpadded]
            is_match &= (columns != columns[:, :1]).any(axis=-1)
        if self.sets is not None:
            is_match[is_match] = find_sets(members[is_match], to_members(self.sets)) >= 0
        return is_match

    def count_sets(self, feature_count: int, order: int) -> int:
        """Return how many sets of up to `order` features match the filter, at most MAX_SET_COUNT."""
        if self.sets is not None:
            return len(self.list_sets(feature_count, order))
        column_sizes = Counter(self.columns or ())
        named_counts = Counter(self.columns[feature] for feature in self.involving or ()) if self.columns else Counter()

        def count_within(total: int, named_count: int, size: int) -> int:
            return comb(total, size) - (0 if self.involving is None else comb(total - named_count, size))

        count = 0
        for size in range(self.min_size, min(order, feature_count) + 1):
            count += count_within(feature_count, len(self.involving or ()), size)
            count -= sum(count_within(total, named_counts[column], size) for column, total in column_sizes.items())
            if count >= MAX_SET_COUNT:
                return MAX_SET_COUNT
        return count

    def list_sets(self, feature_count: int, order: int, limit: int | None = None) -> Ints:
        """Return [set, width]: the sets of up to `order` features that match the filter, in set axis order.

        With `limit`, only the first that many, in a time that doesn't depend on the others.
        """
        if self.sets is not None:
            members = to_members(self.sets)
            members = members[self.match_sets(members) & (count_members(members) <= order), :order]
            return deduplicate_sets(members)[0][:limit]
        if self.columns is not None:
            # Each such set has a feature outside the largest column.
            [(largest, _)] = Counter(self.columns).most_common(1)
            outside = tuple(feature for feature, column in enumerate(self.columns) if column != largest)
            members = Selection(involving=outside, min_size=2).list_sets(feature_count, order)
            return members[self.match_sets(members)][:limit]
        if limit is None and not self.has_filter:
            return list_members(feature_count, order)
        tables: list[Ints] = [np.empty((0, 1), np.int32)]
        for size in range(self.min_size, min(order, feature_count) + 1):
            if limit is not None and sum(map(len, tables)) >= limit:
                break
            # Each set is listed with the first of its members that `involving` names.
            others = list(range(feature_count))
            for named in [[]] if self.involving is None else [[feature] for feature in self.involving]:
                others = [feature for feature in others if feature not in named]
                rows = [[*named, *rest] for rest in islice(combinations(others, size - len(named)), limit)]
                tables.append(np.sort(np.array(rows, np.int32).reshape(-1, size)))
        return deduplicate_sets(join_members(tables))[0][:limit]

    def add_subsets(self) -> Selection:
        """Return a selection that also has every subset of these sets, as totals need."""
        if self.sets is None:
            return Selection()
        subsets = (subset for item in self.sets for size in range(len(item)) for subset in combinations(item, size + 1))
        return Selection(sets=tuple(dict.fromkeys(subsets)))

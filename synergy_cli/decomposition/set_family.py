"""The sets of features whose components are computed."""

from collections.abc import Iterable, Iterator
from itertools import accumulate, combinations, islice, pairwise

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints
from synergy_cli.core.subsets import to_masks

MAX_COUNTED_SETS = 2**16

type FeatureSet = tuple[int, ...]


class InteractionGraph:
    """The sets that may have a synergy: the cliques of `is_adjacent` [feature, feature], up to `max_order`."""

    def __init__(self, is_adjacent: Bools, max_order: int) -> None:
        self._is_later_partner, self._max_order = np.triu(is_adjacent, 1), max_order

    def can_interact(self, members: FeatureSet) -> bool:
        return len(members) <= self._max_order and all(
            self._is_later_partner[pair] for pair in combinations(members, 2)
        )

    def list_sets(self, size: int) -> Iterator[FeatureSet]:
        def extend_set(members: FeatureSet, candidates: Bools) -> Iterator[FeatureSet]:
            for feature in np.flatnonzero(candidates).tolist():
                if len(members) + 1 == size:
                    yield *members, feature
                else:
                    yield from extend_set((*members, feature), candidates & self._is_later_partner[feature])

        return extend_set((), np.full(len(self._is_later_partner), size <= self._max_order))

    def count_sets(self, size: int) -> int:
        """Return the number of sets of `size`, or MAX_COUNTED_SETS if there are more."""
        return sum(1 for _ in islice(self.list_sets(size), MAX_COUNTED_SETS))


class SetFamily:
    """The empty set, every single feature, `sets` and their subsets: by size, then in feature order."""

    def __init__(self, feature_count: int, sets: Iterable[FeatureSet] = ()) -> None:
        closure = {
            subset for members in sets for size in range(len(members)) for subset in combinations(members, size + 1)
        }
        closure |= {(), *((feature,) for feature in range(feature_count))}
        self.feature_count = feature_count
        self.sets = sorted(closure, key=lambda members: (len(members), members))
        self.indices = {members: index for index, members in enumerate(self.sets)}
        self.order = len(self.sets[-1])
        counts = np.bincount([len(members) for members in self.sets]).tolist()
        self.slices = [slice(*span) for span in pairwise(accumulate(counts, initial=0))]
        """[size]: the range of its sets."""
        self.members = [np.array(self.sets[span], np.int64) for span in self.slices]
        """For each size, [set, member]."""
        self._subset_indices = [self._index_subsets(span) for span in self.slices]

    def __len__(self) -> int:
        return len(self.sets)

    def _index_subsets(self, span: slice) -> Ints:
        """Return [set, member]: the index of the set without that member."""
        sets = self.sets[span]
        return np.array([[self.indices[item[:i] + item[i + 1 :]] for i in range(len(item))] for item in sets], np.int64)

    def build_masks(self) -> Bools:
        """Return [set, feature]."""
        return np.concatenate([to_masks(members, self.feature_count) for members in self.members])

    def sum_over_subsets(self, values: Floats, sign: int = 1) -> None:
        """Replace `values` [set, ...] by Σ sign^(|S|−|W|) · values[W] over W ⊆ S. Sign −1 is the Möbius transform."""
        for member in range(self.order):
            # Larger sets first, so that each reads its subsets before this round changes them.
            for size in range(self.order, member, -1):
                values[self.slices[size]] += sign * values[self._subset_indices[size][:, member]]

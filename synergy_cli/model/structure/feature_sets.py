"""Sets of features, interned so that an array of integers holds one set for each element of a tensor."""

from collections.abc import Iterable

import numpy as np

from synergy_cli.core.arrays import Ints
from synergy_cli.core.inputs import FIXED

EMPTY = FIXED


class FeatureSets:
    """The id of an empty set is EMPTY, that of one feature is its index, and larger sets follow."""

    def __init__(self, feature_count: int) -> None:
        self.feature_count = feature_count
        self._members: list[Ints] = []
        self._ids: dict[bytes, int] = {}
        self._unions: dict[frozenset[int], int] = {}

    def get_members(self, set_id: int) -> Ints:
        if set_id >= self.feature_count:
            return self._members[set_id - self.feature_count]
        return np.array([] if set_id == EMPTY else [set_id], int)

    def get_sizes(self, set_ids: Ints) -> Ints:
        sizes = (set_ids != EMPTY).astype(int)
        if (is_large := set_ids >= self.feature_count).any():
            distinct, inverse = np.unique(set_ids[is_large], return_inverse=True)
            sizes[is_large] = np.array([len(self.get_members(item)) for item in distinct.tolist()])[inverse]
        return sizes

    def merge_all(self, set_ids: Ints | Iterable[int]) -> int:
        """Return the union of all `set_ids`."""
        key = frozenset(set_ids.tolist() if isinstance(set_ids, np.ndarray) else set_ids) - {EMPTY}
        if len(key) < 2:
            return max(key, default=EMPTY)
        if key not in self._unions:
            members = np.array(sorted(item for item in key if item < self.feature_count), int)
            if large_sets := [self.get_members(item) for item in key if item >= self.feature_count]:
                members = np.unique(np.concatenate([members, *large_sets]))
            self._unions[key] = self._intern_members(members)
        return self._unions[key]

    def merge_segments(self, set_ids: Ints, starts: Ints) -> Ints:
        """Return [segment]: the union of set_ids[starts[segment] : starts[segment + 1]]."""
        unions = np.full(len(starts) - 1, EMPTY)
        if len(segments := np.flatnonzero(np.diff(starts))):
            unions[segments] = np.maximum.reduceat(set_ids, starts[segments])
            lowest = np.minimum.reduceat(np.where(set_ids == EMPTY, set_ids.max(), set_ids), starts[segments])
            for segment in segments[lowest < unions[segments]].tolist():
                start, stop = starts[segment], starts[segment + 1]
                unions[segment] = self.merge_all(set_ids[start:stop])
        return unions

    def merge_last_axis(self, set_ids: Ints) -> Ints:
        """[..., set] → [...]"""
        starts = np.arange(np.prod(set_ids.shape[:-1], dtype=int) + 1) * set_ids.shape[-1]
        return self.merge_segments(set_ids.ravel(), starts).reshape(set_ids.shape[:-1])

    def merge_elementwise(self, *set_ids: Ints | int) -> Ints:
        """Return the unions of arrays that broadcast together."""
        return self.merge_last_axis(np.stack(np.broadcast_arrays(*set_ids), axis=-1))

    def _intern_members(self, members: Ints) -> int:
        if (key := members.tobytes()) not in self._ids:
            self._ids[key] = self.feature_count + len(self._members)
            self._members.append(members)
        return self._ids[key]

"""A hash table from sets of features to their indices.

A set's *key* is the sum of one random 64-bit number for each member (Zobrist hashing). So members need no sorting, and
a set's key is one addition away from that of a subset.
"""

from functools import lru_cache
from itertools import count

import numpy as np

from synergy_cli.core.arrays import Array, Ints

COLLISION = -1
MAX_PERFECT_KEYS = 1024
"""Up to this many keys, the table is large enough that some seed gives no collision."""
BUCKETS_PER_KEY = 32
MAX_BUCKET_BITS = 23
REHASH_FACTOR = np.uint64(0x9E3779B97F4A7C15)


class SetIndex:
    def __init__(self, members: Ints, feature_count: int) -> None:
        """`members` is [set, width], distinct."""
        self.members = members
        for seed in count():
            self.feature_keys = _draw_feature_keys(feature_count, seed)
            keys = np.zeros(len(members), np.uint64)
            for column in members.T:
                keys += np.where(column >= 0, self.feature_keys[column], 0)
            if np.diff(np.sort(keys)).all():
                self._table = _HashTable(keys, np.arange(len(keys), dtype=np.int32), len(keys))
                if self._table.overflow is None or len(keys) > MAX_PERFECT_KEYS:
                    break
        self._keys = np.append(keys, np.uint64(0))
        self.singleton_indices = self.find_sets(self.feature_keys)
        """[feature]"""

    def find_sets(self, keys: Array, may_be_absent: bool = True) -> Ints:
        """Return the index of each key, or len(members) for a set that is absent."""
        indices = self._table.find_values(keys)
        if may_be_absent:
            indices[self._keys.take(indices) != keys] = len(self.members)
        return indices


class _HashTable:
    """Keys that share a bucket go to a smaller table, so that a lookup is a few vectorized passes."""

    def __init__(self, keys: Array, values: Ints, default: int) -> None:
        bucket_count = len(keys) * (len(keys) // 4 if len(keys) <= MAX_PERFECT_KEYS else BUCKETS_PER_KEY)
        bucket_bits = min(max(bucket_count.bit_length(), 8), MAX_BUCKET_BITS)
        self._shift = np.uint64(64 - bucket_bits)
        buckets = (keys >> self._shift).view(np.int64)
        self._values = np.full(2**bucket_bits, default, np.int32)
        self._values[buckets] = values
        self._values[buckets[self._values[buckets] != values]] = COLLISION
        collides = self._values[buckets] == COLLISION
        self.overflow = None
        if collides.any():
            self.overflow = _HashTable(keys[collides] * REHASH_FACTOR, values[collides], default)

    def find_values(self, keys: Array) -> Ints:
        values: Ints = self._values.take((keys >> self._shift).view(np.int64))
        if self.overflow and len(collisions := np.flatnonzero(values == COLLISION)):
            values.put(collisions, self.overflow.find_values(keys.take(collisions) * REHASH_FACTOR))
        return values


@lru_cache(maxsize=16)
def _draw_feature_keys(feature_count: int, seed: int) -> Array:
    """Return [feature + 2]. The last two are for the negative indices FIXED and UNUSED, which no set contains."""
    return np.random.default_rng(seed).integers(2**64, size=feature_count + 2, dtype=np.uint64)

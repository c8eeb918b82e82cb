"""Sums of products over each of many sets of one size, as matrix products."""

from functools import cached_property, lru_cache
from itertools import combinations

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Array, Floats, Ints, split_range

BLOCK_PREFIXES = 128


class SetTable:
    """Distinct sets of one size. Sets that differ only in their last member share the product of the others."""

    def __init__(self, sets: Ints) -> None:
        self.sets = sets
        """[set, size]: ascending players."""
        self.size: int = sets.shape[1]

    def __len__(self) -> int:
        return len(self.sets)

    def sum_products(self, factors: Array, weights: Array) -> Floats:
        """Return [target, set]: the real part of Σ_j weights[target, j] · Π_{i ∈ set} factors[i, j]."""
        if self.size == 1:
            return np.asarray((weights @ factors.T).real[:, self.sets[:, 0]], float)
        sums = np.empty((len(weights), len(self)))
        # Re(a·b) is the dot product of a and conj(b) as real vectors, in half the work of a complex product.
        conjugates = factors.conj().view(factors.real.dtype)
        for prefixes, last_players, flat_indices, set_indices in self._blocks:
            for target_sums, target_weights in zip(sums, weights, strict=True):
                products = factors[prefixes[:, 0]]
                products *= target_weights  # first, as large factors come with small weights
                for players in prefixes.T[1:]:
                    products *= factors[players]
                target_sums[set_indices] = (products.view(conjugates.dtype) @ conjugates[last_players].T).take(
                    flat_indices
                )
        return sums

    @cached_property
    def subset_tables(self) -> list[tuple[Ints, Ints]]:
        """For each size from 0: the distinct subsets [subset, size], and their indices as [choice, set]."""
        tables: list[tuple[Ints, Ints]] = [(np.empty((1, 0), np.int32), np.zeros((1, len(self)), np.int32))]
        for size in range(1, self.size):
            choices = self.sets[:, list(combinations(range(self.size), size))].swapaxes(0, 1)
            distinct, inverse = _find_distinct_rows(choices.reshape(-1, size))
            tables.append((distinct, inverse.reshape(-1, len(self))))
        return [*tables, (self.sets, np.arange(len(self))[None])]

    @cached_property
    def _blocks(self) -> list[tuple[Ints, slice, Ints, Ints]]:
        """Prefixes [prefix, size − 1], their last members' range, and the flat index and number of each set."""
        # With the most frequent members first, sets that all contain one player have few prefixes.
        frequency_order = np.argsort(-np.bincount(self.sets.ravel())[self.sets], axis=1, kind="stable")
        sets = np.take_along_axis(self.sets, frequency_order, axis=1)
        prefixes, prefix_indices = _find_distinct_rows(sets[:, :-1])
        set_order = np.argsort(prefix_indices, kind="stable")
        starts = np.searchsorted(prefix_indices[set_order], np.arange(len(prefixes) + 1))
        blocks: list[tuple[Ints, slice, Ints, Ints]] = []
        for block in split_range(len(prefixes), BLOCK_PREFIXES):
            set_indices = set_order[starts[block.start] : starts[block.stop]]
            last_players = sets[set_indices, -1]
            start, stop = int(last_players.min()), int(last_players.max()) + 1
            flat_indices = (prefix_indices[set_indices] - block.start) * (stop - start) + last_players - start
            blocks.append((prefixes[block], slice(start, stop), flat_indices, set_indices))
        return blocks


@lru_cache(maxsize=32)
def get_complete_table(player_count: int, size: int) -> SetTable:
    return SetTable(subsets.list_subsets(player_count, size))


def _find_distinct_rows(rows: Ints) -> tuple[Ints, Ints]:
    """Return the distinct `rows`, sorted by their last column first, and each row's index among them."""
    order = np.lexsort(rows.T)
    is_first = np.append(True, (rows[order[1:]] != rows[order[:-1]]).any(axis=1))
    inverse = np.empty(len(rows), np.intp)
    inverse[order] = np.cumsum(is_first) - 1
    return rows[order[is_first]], inverse

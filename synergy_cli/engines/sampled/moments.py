"""Sums over a sample for every set at once, as matrix products."""

from functools import lru_cache

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Array, Bools, Floats, Ints, split_range
from synergy_cli.core.parallel import parallel_map, report_progress

BLOCK_ELEMENTS = 2**17
MIN_BLOCK_ROWS = 512
PREFIX_PRODUCT_ELEMENTS = 2**21
PARTITION_COUNT = 4
"""Parallel partial sums. It is fixed, so that the rounding doesn't depend on the thread count."""


def split_blocks(count: int, width: int) -> list[slice]:
    """Split an array [count, width] into row blocks that fit in the cache and still suit a matrix product."""
    return split_range(count, max(BLOCK_ELEMENTS // width, MIN_BLOCK_ROWS))


def compute_moments(factors: Array, weights: Floats, size: int) -> Floats:
    """Return [column, set T of `size`]: Σ_j weights[column, j] · Π_{i∈T} factors[j, i], in the dtype of `weights`."""
    count, n = factors.shape
    if size == 0:
        return np.asarray(weights.sum(axis=1, keepdims=True, dtype=np.float64))
    prefixes, flat_indices = subsets.list_subsets(n, size - 1), _index_by_last_member(n, size)
    blocks = split_blocks(count, n)

    def sum_partition(partition: slice) -> Floats:
        total = np.zeros((len(weights), len(prefixes), n), np.promote_types(weights.dtype, np.float64))
        for rows in blocks[partition]:
            report_progress()
            block = factors[rows].astype(weights.dtype)
            if size == 1:
                total[:, 0] += weights[:, rows] @ block
                continue
            columns = block.T if size == 2 else np.ascontiguousarray(block.T)
            for prefix_slice in split_range(len(prefixes), PREFIX_PRODUCT_ELEMENTS // len(block)):
                product = columns[prefix_slice] if size == 2 else columns[prefixes[prefix_slice, 0]]
                for member in prefixes[prefix_slice].T[1:]:
                    product *= columns[member]
                for column, weight in enumerate(weights[:, rows]):
                    total[column, prefix_slice] += product @ (block * weight[:, None])
        return total.reshape(len(weights), -1)[:, flat_indices]

    partitions = split_range(len(blocks), -(-len(blocks) // PARTITION_COUNT))
    summed: Floats = np.sum(parallel_map(sum_partition, partitions), axis=0)
    return summed


def sum_by_overlap(masks: Bools, table: Floats) -> Floats:
    """Return [column, set T]: Σ_j table[column, |S_j ∩ T|, j], where S_j is `masks[j]` and |T| = table.shape[1] − 1."""
    size = table.shape[1] - 1
    # Newton's series: f(|S ∩ T|) = Σ_{W ⊆ S∩T} Δ^|W| f(0). High differences cancel too much for float32.
    dtype = np.float32 if size <= 3 else np.float64
    by_degree = []
    for degree in range(size + 1):
        by_degree.append(compute_moments(masks, table[:, 0].astype(dtype), degree))
        table = np.diff(table, axis=1)
    return sum_subset_terms(by_degree, masks.shape[1], size)


def sum_subset_terms(by_degree: list[Floats], n: int, size: int) -> Floats:
    """Return [..., set T of `size`]: Σ_{W⊆T} by_degree[|W|][..., W]. Missing degrees are 0."""
    total = by_degree[0]
    for degree in range(1, size + 1):
        # Summing over the facets of each set reaches W along (size − |W|)! paths.
        total = sum(total[..., facet] for facet in _index_facets(n, degree)) / (size - degree + 1)  # type: ignore[assignment]
        if degree < len(by_degree):
            total = total + by_degree[degree]
    return total


@lru_cache(maxsize=64)
def _index_facets(n: int, size: int) -> Ints:
    """Return [member, set]: the index of each set without that member among the sets of `size` − 1."""
    if size == 1:
        return np.zeros((1, n), np.int32)
    ranks = [subsets.rank_subsets(np.delete(subsets.list_subsets(n, size), index, axis=1), n) for index in range(size)]
    facets: Ints = np.array(ranks, np.int32) - subsets.count_subsets(n, size - 2)
    return facets


@lru_cache(maxsize=64)
def _index_by_last_member(n: int, size: int) -> Ints:
    """Return [set]: its index in a flattened array [set of `size` − 1, last member]."""
    indices: Ints = _index_facets(n, size)[-1].astype(np.intp) * n + subsets.list_subsets(n, size)[:, -1]
    return indices

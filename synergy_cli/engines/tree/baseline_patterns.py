"""A background, reduced to the distinct failure codes of its baselines on each term's path."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints, split_range
from synergy_cli.engines.tree.tree_paths import Terms, TreePaths

MAX_BLOCK_CODES = 2**24
SORT_BLOCK_CODES = 2**17
MAX_PATTERNS = 2**22


@dataclass(frozen=True)
class BaselinePatterns:
    """Arrays are [pattern], by ascending term."""

    term: Ints
    code: Array
    """The set A: the slots that these baselines fail."""
    value: Floats
    """The term's value, times the weight of these baselines."""

    def select_entries(self, indices: Array | slice) -> BaselinePatterns:
        return BaselinePatterns(self.term[indices], self.code[indices], self.value[indices])


def iter_baseline_patterns(
    paths: TreePaths, terms: Terms, fixed_slots: Array, baselines: Floats, weights: Floats
) -> Iterator[BaselinePatterns]:
    """Yield the patterns of `baselines` [split feature, baseline], in parts only if they exceed MAX_PATTERNS.

    `fixed_slots` is [term]. A fixed column has the row's value in every coalition, so no baseline fails its slot.
    """
    patterns = None
    for block in split_range(len(weights), MAX_BLOCK_CODES // len(paths.end_node)):
        codes = paths.compute_codes(baselines[:, block]).take(terms.path, axis=0)
        codes &= ~fixed_slots[:, None]
        parts = [
            _deduplicate_codes(codes[rows], rows.start, terms.value[rows], weights[block])
            for rows in split_range(len(codes), SORT_BLOCK_CODES // codes.shape[1])
        ]
        if patterns is not None and len(patterns.term) > MAX_PATTERNS:
            yield patterns
            patterns = None
        patterns = _concatenate_patterns(parts) if patterns is None else _merge_patterns([patterns, *parts])
    assert patterns is not None
    yield patterns


def _deduplicate_codes(codes: Array, first_term: int, values: Floats, weights: Floats) -> BaselinePatterns:
    """`codes` is [term, baseline]."""
    index_bits = (len(weights) - 1).bit_length()
    if index_bits + int(codes.max()).bit_length() <= 32:  # sorting packed keys is 3 times faster than argsort
        packed = np.left_shift(codes, index_bits, dtype=np.uint32) | np.arange(len(weights), dtype=np.uint32)
        packed.sort(axis=1)
        ordered: Array = packed >> index_bits
        order: Array = packed & (1 << index_bits) - 1
    else:
        order = codes.argsort(axis=1)
        ordered = np.take_along_axis(codes, order, axis=1)
    is_first = np.ones(codes.shape, bool)
    np.not_equal(ordered[:, 1:], ordered[:, :-1], out=is_first[:, 1:])
    starts = np.flatnonzero(is_first)
    term = starts // len(weights)
    if (weights == weights[0]).all():
        weight = np.diff(starts, append=codes.size) * weights[0]
    else:
        weight = np.add.reduceat(weights.take(order).ravel(), starts)
    code = ordered.take(starts).astype(codes.dtype)
    return BaselinePatterns((first_term + term).astype(np.int32), code, values.take(term) * weight)


def _concatenate_patterns(parts: list[BaselinePatterns]) -> BaselinePatterns:
    return BaselinePatterns(*map(np.concatenate, zip(*(vars(part).values() for part in parts), strict=True)))


def _merge_patterns(parts: list[BaselinePatterns]) -> BaselinePatterns:
    patterns = _concatenate_patterns(parts)
    patterns = patterns.select_entries(np.lexsort([patterns.code, patterns.term]))
    starts = np.flatnonzero(np.append(True, (np.diff(patterns.term) != 0) | (np.diff(patterns.code) != 0)))
    return BaselinePatterns(patterns.term[starts], patterns.code[starts], np.add.reduceat(patterns.value, starts))

"""The weight of a leaf in the value of each set of features, as in interventional TreeSHAP.

For one row and one baseline, a coalition reaches a leaf if it contains all of the features A, on which only the row
satisfies the path, and none of the features B, on which only the baseline does. All other features are null, so the
leaf's weight for T ⊆ A ∪ B depends only on |A|, |B|, |T| and |T ∩ B|.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import cache
from math import comb
from typing import NamedTuple

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints
from synergy_cli.core.selection import Selection
from synergy_cli.engines.tree.set_index import SetIndex
from synergy_cli.methods.base import BinaryMethod, MethodOrder
from synergy_cli.methods.coalition_weights import compute_coalition_weights

DISCARDED, GAIN, TOTAL = -3, -2, -1
"""The last outputs: any set that is not selected, v(N) − v(∅), and the sum of the values of all sets."""


class Segment(NamedTuple):
    """The sets of one size. A segment of size 0 is the single output `scalar_index`."""

    method_order: MethodOrder
    size: int
    scalar_index: int = 0


@dataclass(frozen=True, eq=False)
class OutputLayout:
    """The accumulator is [output, row]: the sets of `index`, then DISCARDED, GAIN and TOTAL."""

    index: SetIndex
    segments: tuple[Segment, ...]
    """By ascending size."""
    selection: Selection
    is_listed: bool = True
    """False if the paths hold too many sets. Then `index` is empty, and each row finds its own sets."""

    @property
    def output_count(self) -> int:
        return len(self.index.members) + 3

    def find_outputs(self, segment: Segment, keys: Array) -> Ints:
        if segment.size:
            return self.index.find_sets(keys)
        return np.full(keys.shape, self.output_count + segment.scalar_index)

    def count_leaf_outputs(self, max_players: int) -> Floats:
        """Return [player count]: the number of outputs that a leaf can contribute to."""
        return _count_subsets(tuple(segment.size for segment in self.segments), max_players)


@cache
def _count_subsets(sizes: tuple[int, ...], max_players: int) -> Floats:
    return np.array([sum(comb(m, size) for size in sizes) for m in range(max_players + 1)], float)


@cache
def build_scalar_segment(method_order: MethodOrder, scalar_index: int) -> Segment:
    """Return the segment of GAIN or TOTAL. Each takes a share of every synergy, like a method at size 0."""
    method = method_order.method
    assert isinstance(method, BinaryMethod)

    def compute_share(s: int, _: int, k: int) -> Fraction:
        if scalar_index == GAIN:
            return Fraction(s > 0)
        return sum((comb(s, t) * method.share(s, t, k) for t in range(1, min(s, k) + 1)), Fraction(0))

    return Segment(MethodOrder(replace(method, share=compute_share), method_order.order), 0, scalar_index)


@cache
def compute_leaf_weights(segment: Segment, player_count: int) -> Floats:
    """Return [|T ∩ B|, |B|]: the value of a set T of `segment` for a unit leaf with |A| + |B| = `player_count`.

    Δ_T v(U) is ±1 at U = A∖T and 0 elsewhere, so this is one coalition weight. Those are computed in exact fractions,
    as their alternating sums would cancel catastrophically in deep trees.
    """
    leaf_weights = np.zeros((segment.size + 1, player_count + 1))
    if segment.size <= player_count:
        weights = np.array(compute_coalition_weights(segment.method_order, segment.size, player_count), float)[::-1]
        for absent_count in range(segment.size + 1):
            leaf_weights[absent_count, absent_count : absent_count + len(weights)] = (-1) ** absent_count * weights
    return leaf_weights


@cache
def stack_leaf_weights(segment: Segment, max_players: int) -> Floats:
    """Return `compute_leaf_weights` as [|T ∩ B|, player count, |B|], with zeros where no such set T exists."""
    stacked = np.zeros((segment.size + 1, max_players + 1, max_players + 1))
    for player_count in range(segment.size, max_players + 1):
        stacked[:, player_count, : player_count + 1] = compute_leaf_weights(segment, player_count)
    return stacked


@cache
def split_colex_subsets(n: int, size: int) -> tuple[Ints, Ints]:
    """Return two arrays [set] for the subsets of range(`n`) with `size` members, in colexicographic order.

    They are the index of the set without its largest member, among the sets of its size, and that member.
    """
    counts = [comb(last, size - 1) for last in range(n)]
    return np.concatenate([np.arange(count) for count in counts]), np.arange(n).repeat(counts)


def sum_over_members(member_values: Array, max_size: int) -> Iterator[Array]:
    """Yield [set, ...] for each size from 0: the sum of `member_values` [member, ...] over each colexicographic set."""
    yield np.zeros((1, *member_values.shape[1:]), member_values.dtype)
    sums = member_values
    for size in range(1, min(max_size, len(member_values)) + 1):
        if size > 1:
            prefix, last = split_colex_subsets(len(member_values), size)
            sums = sums.take(prefix, axis=0)
            sums += member_values.take(last, axis=0)
        yield sums

"""Adaptive group testing: bisect two groups of players that interact, down to one pair.

The test is a second difference, so main effects cancel in it, and a set is found even if its subsets have no effect.
Groups are split in feature order, so text narrows from passages to words, and a grid from bands to cells.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints
from synergy_cli.engines.sampled.sparse import Term

Evaluate = Callable[[Bools], Floats]
"""Masks [coalition, player] → values [coalition]."""

ROOT_COUNT = 2
"""Random splits to test. The one with the largest difference is bisected."""
GROUP_PROBABILITIES = 0.42, 0.42, 0.16
"""Of the two groups, and of the players that stay fixed. Without those, an odd game would cancel."""


class DetectedSet(NamedTuple):
    members: Term
    context: Bools
    difference: float
    """Δ_members in `context`."""


def count_test_calls(n: int, size: int) -> int:
    """Return a bound on the calls of `find_pair` if `size` is 2, or else of `extend_set` to that size."""
    return 4 * (ROOT_COUNT + n.bit_length()) if size == 2 else 2 ** (size - 1) * (1 + ROOT_COUNT + n.bit_length())


def find_pair(evaluate: Evaluate, n: int, atol: float, rng: np.random.Generator) -> DetectedSet | None:
    """Return a pair that interacts, or None if no difference exceeds `atol`."""
    roots: list[tuple[float, Bools, list[Ints]]] = []
    for density in (0.5, rng.choice([0, 0, 1])):  # a game may be flat at ½, and most methods weigh small contexts most
        labels, context = rng.choice(3, n, p=GROUP_PROBABILITIES), rng.random(n) < density
        groups: list[Ints] = [np.flatnonzero(labels == label) for label in (0, 1)]
        roots.append((_compute_difference(evaluate, context, groups), context, groups))
    return _bisect_groups(evaluate, *max(roots, key=lambda root: abs(root[0])), atol)


def extend_set(evaluate: Evaluate, detected: DetectedSet, atol: float, rng: np.random.Generator) -> DetectedSet | None:
    """Return the set `detected` with one more player, on which its interaction depends."""
    members, context, _ = detected
    others = np.delete(np.arange(len(context)), members)
    splits = [[*np.array(members)[:, None], others[rng.random(len(others)) < 0.5]] for _ in range(ROOT_COUNT)]
    roots = [(_compute_difference(evaluate, context, groups), context, groups) for groups in splits]
    return _bisect_groups(evaluate, *max(roots, key=lambda root: abs(root[0])), atol)


def _bisect_groups(
    evaluate: Evaluate, difference: float, context: Bools, groups: list[Ints], atol: float
) -> DetectedSet | None:
    """The halves' differences add up to `difference`, so one is measured, and half of its corners are cached."""
    while abs(difference) > atol:
        index = max(range(len(groups)), key=lambda index: len(groups[index]))
        if len(groups[index]) == 1:
            members = sorted(int(group[0]) for group in groups)
            return DetectedSet(tuple(members), context, difference * np.where(context[members], 1, -1).prod())
        groups[index], second_half = np.array_split(groups[index], 2)
        first = _compute_difference(evaluate, context, groups)
        if abs(first) >= abs(difference - first):
            difference = first
        else:
            difference, context = difference - first, _flip_players(context, groups[index])
            groups[index] = second_half
    return None


def _compute_difference(evaluate: Evaluate, context: Bools, groups: Sequence[Ints]) -> float:
    corners, signs = [context], [1]
    for group in groups:
        corners += [_flip_players(corner, group) for corner in corners]
        signs += [-sign for sign in signs]
    return float(evaluate(np.array(corners)) @ signs)


def _flip_players(context: Bools, players: Ints) -> Bools:
    flipped = context.copy()
    flipped[players] ^= True
    return flipped

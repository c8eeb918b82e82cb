"""Exact values of binary methods, by enumerating every coalition that they depend on.

Throughout, n is the number of features, and m that of players: the features that are active in a pair.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Bools, Floats, Ints, split_range
from synergy_cli.core.estimate import EngineFallback, InteractionEstimate
from synergy_cli.core.game import Game
from synergy_cli.core.parallel import parallel_map
from synergy_cli.engines.exact import low_degree, moebius
from synergy_cli.methods.base import MethodOrder
from synergy_cli.methods.coalition_weights import compute_error_amplification

TABLE_ENTRIES = 2**16
"""Small tables are transformed together, up to this size, which stays in the cache."""
MASK_ELEMENTS = 2**22
MIN_SAVING_FACTOR = 8
RESIDUAL_SIGMAS = 8


def _get_max_coalition_size(method_orders: Sequence[MethodOrder], m: int, degree: int | None) -> int:
    """The size of the largest coalitions of m players that the methods depend on."""
    needs_table = any(_needs_table(method_order, m) for method_order in method_orders)
    max_size = m if needs_table else max(method_order.order for method_order in method_orders)
    # The full table rounds less, so it is given up only for a real saving.
    if (
        degree
        and degree < max_size
        and subsets.count_subsets(m, degree) * MIN_SAVING_FACTOR < _count_coalitions(m, max_size)
    ):
        return degree
    return max_size


def _count_coalitions(m: int, max_size: int) -> int:
    return 1 << m if max_size == m else subsets.count_subsets(m, max_size) + 2


@cache
def _needs_table(method_order: MethodOrder, m: int) -> bool:
    sizes = range(1, method_order.order + 1)
    return method_order.order >= m or not all(method_order.is_synergy_at(size, m) for size in sizes)


def count_calls(method_orders: Sequence[MethodOrder], m: int, degree: int | None = None) -> int:
    """The model evaluations for one (row, baseline) pair with m players."""
    return _count_coalitions(m, _get_max_coalition_size(method_orders, m, degree))


def compute_interactions(
    game: Game, method_orders: Sequence[MethodOrder], degree: int | None = None
) -> list[InteractionEstimate]:
    """`degree` is the size of the game's largest synergy, if that is known."""
    row_count, baseline_count, n = game.is_active.shape
    is_active = game.is_active.reshape(-1, n)
    counts = is_active.sum(axis=1)
    prediction, baseline_prediction = np.zeros((2, row_count, game.target_count))
    calls, exceeds_degree = np.zeros(row_count, np.int64), np.zeros(row_count, bool)
    totals = [
        np.zeros((2, row_count, game.target_count, subsets.count_subsets(n, method_order.order)))
        for method_order in method_orders
    ]

    # Null features are dropped, so pairs with equally many active ones are games of one size.
    for m in np.unique(counts).tolist():
        pairs_of_size = np.flatnonzero(counts == m)
        max_size = _get_max_coalition_size(method_orders, m, degree)
        entries = max(
            _count_coalitions(m, max_size),
            *(subsets.count_subsets(m, method_order.order) for method_order in method_orders),
        )
        for block in split_range(len(pairs_of_size), TABLE_ENTRIES // (entries * game.target_count)):
            pair_indices = pairs_of_size[block]
            row, baseline = np.divmod(pair_indices, baseline_count)
            players = np.nonzero(is_active[pair_indices])[1].reshape(len(pair_indices), m)
            if max_size == m:
                result = _solve_from_table(game, pair_indices, players, method_orders)
            else:
                result = _solve_from_small_coalitions(game, pair_indices, players, method_orders, max_size)
                if max_size == degree:
                    exceeds_degree[row[_exceeds_rounding(game, result, m, max_size)]] = True
            weight = game.weights[baseline, None]
            np.add.at(calls, row, _count_coalitions(m, max_size))
            np.add.at(prediction, row, weight * result.full)
            np.add.at(baseline_prediction, row, weight * result.empty)
            sigma = weight * game.noise.compute_sigma(result.magnitude)
            for method_order, values, (value_total, error_total) in zip(
                method_orders, result.values, totals, strict=True
            ):
                indices = _get_flat_indices(row, players, method_order.order, value_total.shape, n)
                np.add.at(value_total.reshape(-1), indices, (weight[..., None] * values).ravel())
                np.add.at(
                    error_total.reshape(-1),
                    indices,
                    (sigma[..., None] * _list_error_amplifications(method_order, m, max_size)).ravel(),
                )

    if exceeds_degree.any():
        raise EngineFallback(f"The row has a synergy of more than {degree} features.", exceeds_degree)
    is_converged = np.ones(row_count, bool)
    return [
        InteractionEstimate(values, errors, prediction, baseline_prediction, calls, is_converged)
        for values, errors in totals
    ]


@dataclass
class _ExactResult:
    """Games of m players each. All but `values` are [pair, target]."""

    values: list[Floats]
    """For each method, [pair, target, set of players]."""
    empty: Floats
    full: Floats
    magnitude: Floats
    residual: Floats | float = 0.0
    """What the synergies that were computed leave of full − empty."""


def _exceeds_rounding(game: Game, result: _ExactResult, m: int, max_size: int) -> Bools:
    """[pair]: whether the residual is more than all the summed synergies could have been rounded by."""
    sigma = game.noise.compute_sigma(np.maximum(result.magnitude, abs(result.full)))
    bound = RESIDUAL_SIGMAS * 2**max_size * (subsets.count_subsets(m, max_size) + 1) * sigma
    exceeds_bound: Bools = (np.abs(result.residual) > bound).any(axis=1)
    return exceeds_bound


def _solve_from_table(
    game: Game, pair_indices: Ints, players: Ints, method_orders: Sequence[MethodOrder]
) -> _ExactResult:
    table = game.evaluate_all_coalitions(pair_indices, players)
    result = _ExactResult([], table[..., 0].copy(), table[..., -1].copy(), _compute_magnitude(table))
    phi = moebius.compute_moebius_transform(table.reshape(-1, table.shape[-1]))
    del table
    result.values = [
        moebius.distribute_synergies(phi, method_order).reshape(*result.full.shape, -1)
        for method_order in method_orders
    ]
    return result


def _solve_from_small_coalitions(
    game: Game, pair_indices: Ints, players: Ints, method_orders: Sequence[MethodOrder], max_size: int
) -> _ExactResult:
    m, n = players.shape[1], game.is_active.shape[-1]
    endpoint_values = game.evaluate_coalitions(pair_indices, np.repeat([[[False], [True]]], n, axis=2))
    coalition_values = evaluate_small_coalitions(game, pair_indices, players, max_size)
    phi = subsets.sum_over_subsets(coalition_values - endpoint_values[..., :1], m, max_size, sign=-1)
    residual = endpoint_values[..., 1] - endpoint_values[..., 0] - phi.sum(axis=-1)
    values = [
        low_degree.distribute_synergies(phi, residual, m, max_size, method_order) for method_order in method_orders
    ]
    magnitude = np.maximum(_compute_magnitude(coalition_values), abs(endpoint_values[..., 0]))
    return _ExactResult(values, endpoint_values[..., 0], endpoint_values[..., 1], magnitude, residual)


def evaluate_small_coalitions(game: Game, pair_indices: Ints, players: Ints, order: int) -> Floats:
    """[pair, target, set of players]: v(S) for each S of 1 to `order` of `players` [pair, m]."""
    n = game.is_active.shape[-1]
    groups = [subsets.list_subsets(players.shape[1], size) for size in range(1, order + 1)]
    blocks = [
        group[part] for group in groups for part in split_range(len(group), MASK_ELEMENTS // (n * len(pair_indices)))
    ]

    def evaluate_block(block: Ints) -> Floats:
        masks: Bools = subsets.to_masks(players[:, block], n)
        return game.evaluate_coalitions(pair_indices, masks)

    return np.concatenate(parallel_map(evaluate_block, blocks), axis=-1)


def _compute_magnitude(coalition_values: Floats) -> Floats:
    largest: Floats = np.maximum(coalition_values.max(axis=-1), -coalition_values.min(axis=-1))
    return largest


def _get_flat_indices(row: Ints, players: Ints, order: int, shape: tuple[int, ...], n: int) -> Ints:
    """Return the index of each [pair, target, set of players] in a flattened [row, target, set of features]."""
    _, target_count, count = shape
    ranks = np.arange(count)[None] if players.shape[1] == n else subsets.rank_player_subsets(players, order, n)
    indices: Ints = (
        (row[:, None] * target_count + np.arange(target_count))[..., None] * count + ranks[:, None]
    ).ravel()
    return indices


def _list_error_amplifications(method_order: MethodOrder, m: int, max_size: int) -> Floats:
    """[set of players]"""
    sizes = range(1, min(method_order.order, m) + 1)
    amplifications = np.array([compute_error_amplification(method_order, size, m) for size in sizes])
    if max_size < m:
        amplifications = np.maximum(
            amplifications, [low_degree.compute_error_amplification(method_order, size, m, max_size) for size in sizes]
        )
    return amplifications[subsets.list_sizes(m, len(sizes)) - 1] if m else amplifications

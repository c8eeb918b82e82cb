"""One row's game, averaged over a background that shares the budget.

A background that is too large is subsampled with probabilities proportional to each baseline's influence,
and weighted by Hájek's estimator. The variance of that comes from the method of random groups.
"""

from collections.abc import Sequence

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Bools, Floats, Ints, split_range
from synergy_cli.core.game import Game
from synergy_cli.engines.exact import enumeration
from synergy_cli.engines.sampled.sampler import count_min_pairs
from synergy_cli.methods.base import MethodOrder

GROUP_COUNT = 16
"""The random groups of sampled baselines. Each costs one fit of the polynomial surrogate."""
POOLED_VARIANCE_FRACTION = 0.15
"""A sample can miss the few baselines that move a value, so each gets this much of the mean variance."""
MAX_PILOT_PAIRS = 6
"""A random split separates two given players half of the time, so 6 miss an interaction once in 64."""
MIN_PILOT_GAIN = 2.5
"""Pilot pairs stop once ideal importance sampling would divide a signal's variance by less than this.
A normal signal gives π/2."""
ORDER_JITTER = 0.5
"""The log-normal noise on the order of systematic sampling: it mixes neighbors, and keeps the strata."""
BLOCK_ELEMENTS = 2**22


class NonFiniteValueError(Exception):
    """A coalition's value is infinite or NaN."""


def compute_min_calls(method_orders: Sequence[MethodOrder], n: int, baseline_count: int) -> int:
    calls_per_baseline = 2 * count_min_pairs(method_orders, n)
    return min(calls_per_baseline * baseline_count, calls_per_baseline * GROUP_COUNT + baseline_count + 1)


def can_use_all_baselines(budget: int, method_orders: Sequence[MethodOrder], n: int, baseline_count: int) -> bool:
    """Return whether `budget` leaves enough coalitions when each is evaluated on every baseline."""
    min_coalitions = 2 * count_min_pairs(method_orders, n)
    if baseline_count > 2 * GROUP_COUNT:
        min_coalitions = max(min_coalitions, _compute_coalition_target(budget, method_orders, n) // 2)
    return budget // baseline_count >= min(min_coalitions, enumeration.count_calls(method_orders, n))


def choose_sample_size(
    budget: int, method_orders: Sequence[MethodOrder], n: int, weights: Floats, influences: Floats
) -> int:
    """Return how many baselines to sample with `budget` calls.

    Where the baselines that are certain to be sampled carry most of the influence, more coalitions on
    those reduce the error more than further baselines do.
    """
    max_count = budget // _compute_coalition_target(budget, method_orders, n)

    def compute_relative_variance(count: int) -> float:
        is_random = compute_inclusion_probabilities(weights, influences, count) < 1
        random_fraction = (weights[is_random] @ influences[is_random]).max() if influences.any() else 1
        return float(random_fraction**2 * max_count / count + count / max_count)

    counts = [min(max(GROUP_COUNT, max_count // divisor), int(np.count_nonzero(weights))) for divisor in (1, 2, 4)]
    return min(counts, key=compute_relative_variance)


def _compute_coalition_target(budget: int, method_orders: Sequence[MethodOrder], n: int) -> int:
    """Return the coalition count past which more baselines help more: two for each set of up to two players."""
    value_count = subsets.count_subsets(n, min(2, max(method_order.order for method_order in method_orders)))
    target = max(2 * count_min_pairs(method_orders, n), min(2 * value_count, int(4 * budget**0.5)))
    return min(target, enumeration.count_calls(method_orders, n))


def compute_inclusion_probabilities(weights: Floats, influences: Floats, count: int) -> Floats:
    """Return [baseline], summing to `count`, from `weights` [baseline] and `influences` [baseline, signal].

    Each signal gets an equal fraction of the sample, and so does the weight alone. That defensive mixture bounds
    the weight of a baseline whose influence all signals miss.
    """
    sizes = _scale_to_count(weights, count)
    for influence in influences.T:
        sizes += _scale_to_count(weights * influence, count)
    probabilities: Floats = np.minimum(_scale_to_count(sizes, count), 1)
    return probabilities


def _scale_to_count(sizes: Floats, count: int) -> Floats:
    """Scale `sizes` so that they sum to `count` once capped at 1, or cap all that aren't 0."""
    count = min(count, len(np.flatnonzero(sizes)))
    if not count:
        return sizes
    sizes = sizes / sizes.max()
    tail_sums = np.cumsum(np.sort(sizes))[::-1][:count]
    # Entry i is the factor that results if the i largest are capped. The largest entry is the consistent one.
    scaled: Floats = sizes * ((count - np.arange(count)) / tail_sums).max()
    return scaled


def _compute_squared_deviations(values: Floats) -> Floats:
    """Return the squared distance of `values` [baseline, ...] from their median over the baselines."""
    squares: Floats = (values - np.median(values, axis=0)) ** 2
    return squares


class BackgroundAveragedGame(Game):
    """A game with one row-baseline pair, whose players are the features that are active for any baseline.

    Its targets are [replicate, target]. Replicate 0 is the mean over the baselines. Once they are
    subsampled, each further replicate is one random group's contribution to the error of that mean.
    """

    def __init__(self, game: Game, row: int) -> None:
        self.base_game = game
        self.players = np.flatnonzero(game.is_active[row].any(axis=0))
        self.is_active, self.weights = np.ones((1, 1, len(self.players)), bool), np.ones(1)
        self.target_count, self.noise = game.target_count, game.noise
        self.pair_indices: Ints = row * len(game.weights) + np.arange(len(game.weights))
        self.coefficients = game.weights[None]
        """[replicate, baseline]"""
        self.call_count = 0
        self._magnitudes = np.zeros((len(self.pair_indices), game.target_count))

    @property
    def is_subsampled(self) -> bool:
        return len(self.coefficients) > 1

    @property
    def rounding_std(self) -> Floats:
        """[target]: the standard deviation of rounding in the mean over the baselines."""
        rounding: Floats = self.coefficients[0] @ self.noise.compute_sigma(self._magnitudes)
        return rounding

    def measure_influence(self, remaining_calls: int, rng: np.random.Generator) -> tuple[Floats, Floats]:
        """Evaluate every baseline, alone and on pilot pairs of coalitions within `remaining_calls`.

        Returns the values of the empty and the grand coalition [2, target], and influences [baseline, signal].
        """
        n, weights = len(self.players), self.base_game.weights
        full = self._evaluate_baselines(slice(1), np.ones((1, n), bool))[..., 0]
        empty = self._evaluate_baselines(slice(None), np.zeros((1, n), bool))[..., 0]
        squares = np.stack([_compute_squared_deviations(empty), np.zeros_like(empty)])
        for _ in range(min(remaining_calls // (2 * len(self.pair_indices)), MAX_PILOT_PAIRS)):
            mask = rng.permutation(n) < n // 2
            values = self._evaluate_baselines(slice(None), np.stack([mask, ~mask]))
            squares[0] += _compute_squared_deviations(values).sum(axis=-1)
            # Main effects cancel in the second signal, so that they can't hide a baseline's interactions.
            squares[1] += _compute_squared_deviations(values.sum(axis=-1) - empty - full)
            if (weights @ squares <= MIN_PILOT_GAIN * (weights @ np.sqrt(squares)) ** 2).all():
                break
        deviations = np.sqrt(squares)
        influences = (deviations / (weights @ deviations).clip(1e-300)[:, None]).mean(axis=-1).T
        return np.stack([weights @ empty, full[0]]), influences

    def subsample_baselines(self, count: int, influences: Floats, rng: np.random.Generator) -> None:
        """Keep `count` baselines, by systematic sampling roughly in the order of their probabilities."""
        weights = self.base_game.weights
        probabilities = compute_inclusion_probabilities(weights, influences, count)
        # In a fixed order, the starting point alone would decide the sample.
        order = np.argsort(probabilities * rng.lognormal(0, ORDER_JITTER, len(weights)))
        probabilities = probabilities[order]
        positions = np.searchsorted(np.cumsum(probabilities)[:-1], rng.random() + np.arange(count))
        selected, probabilities = order[positions], probabilities[positions]
        mean = weights[selected] / probabilities
        is_random = probabilities < 1
        self.pair_indices, self._magnitudes = self.pair_indices[selected], self._magnitudes[selected]
        self.coefficients = mean[None]
        if not is_random.any():
            return
        fractions = mean * is_random / mean[is_random].sum()
        mean[is_random] = fractions[is_random] * (1 - mean[~is_random].sum())
        group_count = min(GROUP_COUNT, int(is_random.sum()))
        groups = np.zeros((group_count, count))
        groups[rng.permutation(is_random.sum()) % group_count, np.flatnonzero(is_random)] = 1
        groups *= mean * np.sqrt((1 - probabilities) * group_count / max(group_count - 1, 1))
        self.coefficients = np.vstack([mean, groups - np.outer(groups.sum(axis=1), fractions)])
        self.target_count = len(self.coefficients) * self.base_game.target_count

    def evaluate_pairs(self, masks: Bools) -> Floats:
        """Return [side, target, pair]: the values of the coalitions `masks`, and of their complements."""
        return np.stack([self.evaluate_coalitions(self.pair_indices[:1], side[None])[0] for side in (masks, ~masks)])

    def evaluate_coalitions(self, pair_indices: Ints, masks: Bools) -> Floats:
        values = np.empty((len(self.coefficients), self.base_game.target_count, masks.shape[1]))
        width = max(self.base_game.is_active.shape[-1], len(self.pair_indices) * self.base_game.target_count)
        for block in split_range(masks.shape[1], BLOCK_ELEMENTS // width):
            by_baseline = self._evaluate_baselines(slice(None), masks[0, block])
            values[..., block] = np.tensordot(self.coefficients, by_baseline, 1)
        return values.reshape(1, self.target_count, -1)

    def evaluate_all_coalitions(self, pair_indices: Ints, players: Ints) -> Floats:
        table = np.zeros((len(self.coefficients), self.base_game.target_count, 2 ** len(self.players)))
        for block in split_range(len(self.pair_indices), BLOCK_ELEMENTS // table[0].size):
            selected = self.pair_indices[block]
            values = self.base_game.evaluate_all_coalitions(selected, np.tile(self.players, (len(selected), 1)))
            table += np.tensordot(self.coefficients[:, block], self._record_values(block, values), 1)
        return table.reshape(1, self.target_count, -1)

    def _evaluate_baselines(self, block: slice, masks: Bools) -> Floats:
        """Return [baseline in `block`, target, mask] for `masks` [mask, player]."""
        n = self.base_game.is_active.shape[-1]
        feature_masks = masks
        if len(self.players) < n:
            feature_masks = np.zeros((len(masks), n), bool)
            feature_masks[:, self.players] = masks
        values = self.base_game.evaluate_coalitions(self.pair_indices[block], feature_masks[None])
        return self._record_values(block, values)

    def _record_values(self, block: slice, values: Floats) -> Floats:
        """Count and validate the `values` [baseline in `block`, target, mask], and return them."""
        self.call_count += len(values) * values.shape[-1]
        magnitudes = abs(values).max(axis=2)
        if not np.isfinite(magnitudes).all():
            raise NonFiniteValueError
        self._magnitudes[block] = np.maximum(self._magnitudes[block], magnitudes)
        return values


def compute_subsampling_variances(deviations: Floats, size_slices: Sequence[slice]) -> Floats:
    """Return [target, set], from the values of the random groups' replicates [group, target, set]."""
    variances: Floats = (deviations**2).sum(axis=0)
    for size_slice in size_slices:
        variances[:, size_slice] += POOLED_VARIANCE_FRACTION * variances[:, size_slice].mean(axis=1, keepdims=True)
    return variances

"""Values of Σ_u weights[target, u] · g(base[u] + Σ_i steps[i, u] · z_i), such as a hidden layer.

Each frequency of g's Fourier series makes a unit a product game. The strongest are summed. If g is smooth, the rest
is bounded. A kink leaves a long tail, which is sampled in proportion to its coefficients, without bias.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints, split_range
from synergy_cli.core.estimate import COVERAGE_SIGMAS
from synergy_cli.core.parallel import parallel_map, report_progress
from synergy_cli.engines.terms.fourier_series import Activation, FourierSeries
from synergy_cli.engines.terms.product_games import ProductGameSum
from synergy_cli.engines.terms.quadrature import compute_endpoint_weights
from synergy_cli.engines.terms.set_table import SetTable
from synergy_cli.methods.base import MethodOrder
from synergy_cli.methods.coalition_weights import compute_error_amplification

REPLICATE_COUNT, MIN_REPLICATE_GAMES = 24, 16
TAIL_SIGMAS = 6.0
"""Student's t with REPLICATE_COUNT − 1 degrees of freedom exceeds this once in 250,000 values."""
QUADRATURE_FRACTION = 0.01
"""Of the magnitude of one sampled game: the error allowed to the quadrature of all games."""
MIN_REACH = 2.0**-10
BLOCK_ELEMENTS, GAME_BLOCK_ELEMENTS = 2**15, 2**18
BISECTION_STEPS = 12


@dataclass
class ApproximateValues:
    values: Floats
    """[target, set]"""
    bound: float = 0.0
    """On the deterministic part of each value's error."""
    variances: Floats | float = 0.0

    def __add__(self, other: ApproximateValues) -> ApproximateValues:
        return ApproximateValues(self.values + other.values, self.bound + other.bound, self.variances + other.variances)

    @property
    def errors(self) -> Floats:
        return np.broadcast_to(self.bound + TAIL_SIGMAS * np.sqrt(self.variances), self.values.shape)


@dataclass(frozen=True)
class AffineGameSum:
    activation: Activation
    weights: Floats
    base: Floats
    steps: Floats

    def compute_interactions(
        self, method_order: MethodOrder, table: SetTable, atol: float, game_count: int = 2**62, seed: Sequence[int] = ()
    ) -> ApproximateValues:
        """Reach `atol` if `game_count` product games allow it, and otherwise sample with that many."""
        player_count, size = len(self.steps), table.size
        if method_order.is_synergy_at(size, player_count):
            return ApproximateValues(self.compute_differences(table, is_full=False))
        # An error of at most 1 in v changes a value by at most this.
        gain = compute_error_amplification(method_order, size, player_count) / COVERAGE_SIGMAS * 2 ** (size / 2)
        expansion = self._expansion
        atol = max(atol, gain * expansion.error / 4)
        head_lengths = expansion.count_tails_above(atol / (2 * gain or 1))
        is_sampled = head_lengths.sum() > game_count
        values, endpoint_weights, threshold = np.zeros((len(self.weights), len(table))), (0.0, 0.0), 0.0
        if is_sampled:
            threshold = expansion.find_threshold(game_count)
            head_lengths, atol = (
                expansion.count_coefficients_above(threshold),
                max(atol, QUADRATURE_FRACTION * threshold),
            )
            # Between these two coalitions, high frequencies mostly cancel. At them, g itself is evaluated.
            endpoint_weights = compute_endpoint_weights(method_order, size, player_count)
            for is_full, weight in enumerate(endpoint_weights):
                values += weight * self.compute_differences(table, bool(is_full)) if weight else 0
        if size == 1:
            linear_weight = float(method_order.list_weights(1, 1)[1]) - sum(endpoint_weights)
            values += linear_weight * (self.weights * expansion.slopes) @ self.steps[table.sets[:, 0]].T

        def sum_games(units: Ints, indices: Ints, multipliers: Floats) -> ApproximateValues:
            total = ApproximateValues(np.zeros_like(values))
            for block in split_range(len(units), GAME_BLOCK_ELEMENTS // player_count):
                block_units = units[block]
                frequencies, coefficients = expansion.get_harmonics(block_units, indices[block])
                weights = self.weights[:, block_units] * (coefficients * multipliers[block])
                steps = self.steps.take(block_units, axis=1) * frequencies
                games = ProductGameSum.from_angles(weights, self.base[block_units] * frequencies, steps)
                block_atol = atol / 2 * len(block_units) / len(units)
                total += ApproximateValues(
                    *games.compute_interactions(method_order, table, block_atol, endpoint_weights)
                )
            return total

        units = np.repeat(np.arange(len(self.base)), head_lengths)
        indices = np.arange(len(units)) - (np.cumsum(head_lengths) - head_lengths)[units]
        total = ApproximateValues(values, gain * expansion.error) + sum_games(units, indices, np.ones(len(units)))
        tail_sum = float(expansion.get_tail_sums(head_lengths).sum())
        if not is_sampled or not tail_sum:
            total.bound += gain * tail_sum
            return total
        sample_count = max(int(tail_sum / threshold) // REPLICATE_COUNT, MIN_REPLICATE_GAMES)
        rng = np.random.default_rng(seed)
        mean, squares = np.zeros((2, *values.shape))
        for count in range(1, REPLICATE_COUNT + 1):  # Welford's algorithm
            replicate = sum_games(*expansion.sample_tails(head_lengths, sample_count, rng))
            deviation = replicate.values - mean
            mean += deviation / count
            squares += deviation * (replicate.values - mean)
            total.bound += replicate.bound / REPLICATE_COUNT
        return total + ApproximateValues(mean, variances=squares / (REPLICATE_COUNT * (REPLICATE_COUNT - 1)))

    def compute_differences(self, table: SetTable, is_full: bool) -> Floats:
        """Return [target, set]: Δ_T v(∅) of each set T, or Δ_T v(N∖T) if `is_full`, from g itself."""
        start, steps = (self.base + self.steps.sum(axis=0), -self.steps) if is_full else (self.base, self.steps)

        def evaluate_coalitions(coalitions: Ints) -> Floats:
            report_progress()
            arguments = np.tile(start, (len(coalitions), 1))
            for players in coalitions.T:
                arguments += steps[players]
            values: Floats = self.weights @ self.activation.function(arguments).T
            return values

        differences = np.zeros((len(self.weights), len(table)))
        for size, (coalitions, indices) in enumerate(table.subset_tables):
            blocks = [coalitions[block] for block in split_range(len(coalitions), BLOCK_ELEMENTS // len(start))]
            values = np.concatenate(parallel_map(evaluate_coalitions, blocks), axis=1)
            differences += (-1) ** (size if is_full else table.size - size) * values[:, indices].sum(axis=1)
        return differences

    @cached_property
    def _expansion(self) -> _Expansion:
        lower = self.base + np.minimum(self.steps, 0).sum(axis=0)
        upper = self.base + np.maximum(self.steps, 0).sum(axis=0)
        return _Expansion(self.activation, lower, upper, abs(self.weights).max(axis=0))


class _Expansion:
    """Each unit's series on its range of arguments [lower, upper]. Its magnitudes include the unit's weight."""

    def __init__(self, activation: Activation, lower: Floats, upper: Floats, magnitudes: Floats) -> None:
        is_curved = (lower < activation.radius) & (upper > -activation.radius) & (lower < upper) & (magnitudes > 0)
        at_lower, at_middle, at_upper = activation.function(np.stack([lower, (lower + upper) / 2, upper]))
        self.slopes = (at_upper - at_lower) / np.where(lower < upper, upper - lower, 1)
        errors = abs(at_lower + at_upper - 2 * at_middle)
        reaches = np.maximum(-lower, upper)
        # A function like ReLU has one series for all reaches, as g(s·x) − g(0) = s·(g(x) − g(0)).
        self.scales = np.ones(len(lower)) if activation.radius else reaches
        self.magnitudes = magnitudes * self.scales
        self.groups: list[tuple[FourierSeries, Ints]] = []
        self.group_indices = np.zeros(len(lower), int)
        curved = np.flatnonzero(is_curved)
        min_reach = activation.radius / 4 if activation.is_smooth and activation.radius < np.inf else MIN_REACH
        relative_reaches: Array = np.maximum(reaches[curved] / self.scales[curved], min_reach)
        levels = np.ceil(2 * np.log2(relative_reaches))
        for index, level in enumerate(np.unique(levels).tolist()):
            series, units = activation.get_series(2 ** (level / 2)), curved[levels == level]
            self.groups.append((series, units))
            self.group_indices[units], self.slopes[units] = index, series.slope
            errors[units] = series.error * self.scales[units]
        # At a kink, a series errs only within a few of its samples, where units seldom are at the same time.
        self.error = float(np.linalg.norm(errors * magnitudes, 1 if activation.is_smooth else 2))

    def count_tails_above(self, total: float) -> Ints:
        """Return [unit]: the head lengths whose tails add up to at most `total`."""
        lengths = np.zeros(len(self.scales), int)
        for series, units in self.groups:
            lengths[units] = series.count_tails_above(total / len(lengths) / self.magnitudes[units])
        return lengths

    def count_coefficients_above(self, threshold: float) -> Ints:
        lengths = np.zeros(len(self.scales), int)
        for series, units in self.groups:
            lengths[units] = series.count_coefficients_above(threshold / self.magnitudes[units])
        return lengths

    def get_tail_sums(self, head_lengths: Ints) -> Floats:
        sums = np.zeros(len(self.scales))
        for series, units in self.groups:
            lengths = head_lengths[units]
            tail_sums = self.magnitudes[units] * series.tail_sums[lengths]
            sums[units] = tail_sums
        return sums

    def find_threshold(self, game_count: int) -> float:
        """Return the magnitude of one sample at which the head and the tail's samples are `game_count` games."""
        upper = float(self.get_tail_sums(np.zeros(len(self.scales), int)).sum()) / game_count
        lower = upper * np.finfo(float).eps
        for _ in range(BISECTION_STEPS):
            middle = np.sqrt(lower) * np.sqrt(upper)
            lengths = self.count_coefficients_above(middle)
            is_affordable = lengths.sum() + self.get_tail_sums(lengths).sum() / middle <= game_count
            lower, upper = (lower, middle) if is_affordable else (middle, upper)
        return upper

    def sample_tails(self, head_lengths: Ints, count: int, rng: np.random.Generator) -> tuple[Ints, Ints, Floats]:
        """Return a stratified sample of the tails: units, coefficient indices, and inverse sampling frequencies."""
        tail_sums = self.get_tail_sums(head_lengths)
        cumulative = np.cumsum(tail_sums)
        stratum_width = cumulative[-1] / count
        positions = (np.arange(count) + rng.random(count)) * stratum_width
        units = np.searchsorted(cumulative, positions, "right").clip(max=np.flatnonzero(tail_sums)[-1])
        remainders = (cumulative[units] - positions).clip(0) / self.magnitudes[units]
        indices, multipliers = np.empty(count, int), np.empty(count)
        for index, (series, _) in enumerate(self.groups):
            is_member = self.group_indices[units] == index
            tail_counts: Array = series.count_tails_above(remainders[is_member])
            member_units = units[is_member]
            min_indices = head_lengths[member_units]
            member_indices: Ints = (tail_counts - 1).clip(min_indices)
            coefficients = series.coefficients[member_indices]
            indices[is_member], multipliers[is_member] = member_indices, stratum_width / abs(coefficients)
        return units, indices, multipliers / self.magnitudes[units]

    def get_harmonics(self, units: Ints, indices: Ints) -> tuple[Floats, Array]:
        """Return the frequency and the coefficient of each of `indices` in the series of its unit."""
        steps, coefficients = np.empty(len(units)), np.empty(len(units), complex)
        for index, (series, _) in enumerate(self.groups):
            is_member = self.group_indices[units] == index
            steps[is_member], coefficients[is_member] = series.step, series.coefficients[indices[is_member]]
        return (indices + 0.5) * steps / self.scales[units], coefficients * self.scales[units]

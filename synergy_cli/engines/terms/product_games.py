"""Values of every binary method for a sum of product games, at any player count."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints
from synergy_cli.core.parallel import parallel_map, report_progress
from synergy_cli.engines.terms.quadrature import QuadratureRule, build_rule
from synergy_cli.engines.terms.set_table import SetTable
from synergy_cli.methods.base import MethodOrder

MIN_FACTOR = 1e-30
"""Replaces a factor of 0, so that a set's own factors can be divided out of the product."""
BLOCK_ELEMENTS, MIN_BLOCK_COLUMNS = 2**15, 768
PARTITION_COUNT = 4
"""Parallel partial sums. It is fixed, so that the rounding doesn't depend on the thread count."""
ELLIPSE_EXPONENTS = np.geomspace(0.03, 10, 16)[:, None]
"""log ρ of the Bernstein ellipses on which the Chebyshev coefficients are bounded."""
MAX_INVERSE_FACTOR_BOUND = np.sqrt(2 * np.e)
"""The most that dropping one factor multiplies the bound on a product by."""
REFERENCE_COEFFICIENT_COUNT = 16


@dataclass(frozen=True)
class ProductGameSum:
    """The real part of Σ_j weights[target, j] · Π_i (absent[i, j] + differences[i, j] · z_i), for z_i in {0, 1}.

    The larger of a factor's two values has a magnitude near 1, so that no product overflows.
    """

    weights: Array
    absent: Array
    """[player, game], or [1, game] if all players have the same."""
    differences: Array

    @classmethod
    def from_exponents(cls, weights: Floats, base: Floats, steps: Floats) -> Self:
        """Σ_j weights[target, j] · exp(base[j] + Σ_i steps[i, j] · z_i)"""
        increments, gaps = np.maximum(steps, 0), np.expm1(-abs(steps))
        absent = np.maximum(np.exp(-increments), MIN_FACTOR)
        return cls(weights * np.exp(base + increments.sum(axis=0)), absent, np.copysign(gaps, steps))

    @classmethod
    def from_angles(cls, weights: Array, base: Floats, steps: Floats) -> Self:
        """The real part of Σ_j weights[target, j] · exp(i · (base[j] + Σ_i steps[i, j] · z_i))"""
        # exp(iθ) − 1 from tan(θ/2), which needs one transcendental function and doesn't cancel at small θ.
        tangents = np.tan(steps / 2)
        differences = np.empty(steps.shape, complex)
        differences.imag = sines = 2 * tangents / (1 + tangents**2)
        differences.real = -sines * tangents
        return cls(weights * np.exp(1j * base), np.ones((1, len(base))), differences)

    def compute_interactions(
        self, method_order: MethodOrder, table: SetTable, atol: float, endpoint_weights: tuple[float, float] = (0, 0)
    ) -> tuple[Floats, float]:
        """Return the values [target, set], and a bound on their error, which is near `atol`.

        `endpoint_weights` times Δ_T v(∅) and Δ_T v(N∖T) are subtracted from the value of each set T.
        """
        player_count, game_count = self.differences.shape
        exact_count = 1 if method_order.is_synergy_at(table.size, player_count) else player_count - table.size + 1
        reference_norm = build_rule(method_order, table.size, min(REFERENCE_COEFFICIENT_COUNT, exact_count)).norm
        scales = abs(self.weights).max(axis=0) * self._max_differences**table.size
        game_atol = atol / max(game_count, 1)
        counts: Floats = np.ones(game_count)
        if exact_count > 1:
            gain = (reference_norm + sum(map(abs, endpoint_weights))) * MAX_INVERSE_FACTOR_BOUND**table.size
            counts = self._count_coefficients(gain * scales, game_atol)
        games = np.argsort(-counts, kind="stable")[: np.count_nonzero(counts)]
        column_count = max(BLOCK_ELEMENTS // player_count, MIN_BLOCK_COLUMNS)
        blocks, start, truncation_error, rounding_error = [], 0, game_atol * (game_count - len(games)), 0.0
        while start < len(games):
            count = min(_round_count(int(counts[games[start]])), exact_count)
            rule = build_rule(method_order, table.size, count)
            block = games[start : start + column_count // max(len(rule.nodes), 1) + 1]
            if count < exact_count:
                truncation_error += game_atol * len(block) * max(1, rule.norm / (reference_norm or 1))
            # Rounding errors are independent between games, and grow as the root of a product's length.
            rounding = np.sqrt(player_count) * rule.norm * np.linalg.norm(scales[block])
            dtype = self.differences.dtype
            if dtype.kind == "c" and rounding * np.finfo(np.complex64).eps < atol * np.sqrt(len(block) / game_count):
                dtype = np.dtype(np.complex64)
            rounding_error = np.hypot(rounding_error, rounding * np.finfo(dtype).eps)
            blocks.append((block, _subtract_endpoints(rule, *endpoint_weights), dtype))
            start += len(block)

        def sum_partition(first_block: int) -> Floats:
            values = np.zeros((len(self.weights), len(table)))
            for block, rule, dtype in blocks[first_block::PARTITION_COUNT]:
                report_progress()
                values += self._integrate_games(block, rule, table, dtype)
            return values

        values = np.sum(parallel_map(sum_partition, range(min(PARTITION_COUNT, len(blocks) or 1))), axis=0)
        return values, float(truncation_error + rounding_error)

    def _integrate_games(self, games: Ints, rule: QuadratureRule, table: SetTable, dtype: np.dtype[Any]) -> Floats:
        """∂_T of a product is the product times Π_{i∈T} difference_i / factor_i."""
        differences = np.tile(self.differences.take(games, axis=1).astype(dtype, copy=False), len(rule.nodes))
        factors = differences * rule.nodes.astype(dtype).repeat(len(games))
        factors += np.tile(self.absent.take(games, axis=1).astype(dtype, copy=False), len(rule.nodes))
        if not (products := factors.prod(axis=0)).all():
            factors[factors == 0] = MIN_FACTOR
            products = factors.prod(axis=0)
        weights = (self.weights[:, None, games] * rule.weights[:, None]).reshape(len(self.weights), -1)
        scale = float(abs(weights).max(initial=0)) or 1.0
        ratios = np.divide(differences, factors, out=factors)
        return scale * table.sum_products(ratios, (weights / scale * products).astype(dtype))

    def _count_coefficients(self, scales: Floats, atol: float) -> Floats:
        """Return [game]: the number of Chebyshev coefficients after which the rest, times `scales`, is below `atol`.

        See Trefethen, Approximation Theory and Approximation Practice, theorems 8.1 and 19.3.
        """
        with np.errstate(divide="ignore"):
            log_ratios = np.log(8 * scales) - np.log(max(atol, np.finfo(float).tiny))
        log_tails = self._log_bounds + log_ratios - np.log(-np.expm1(-ELLIPSE_EXPONENTS))
        counts: Floats = np.ceil((log_tails / ELLIPSE_EXPONENTS).min(axis=0))
        return np.nan_to_num(counts, nan=1).clip(0, len(self.differences))

    @cached_property
    def _max_differences(self) -> Floats:
        return np.asarray(np.sqrt(self._squared_differences.max(axis=0)))

    @cached_property
    def _squared_differences(self) -> Floats:
        return np.asarray((self.differences * self.differences.conj()).real)

    @cached_property
    def _log_bounds(self) -> Floats:
        """[ellipse, game]: the logarithm of a bound on the product.

        With σ = 2z − 1, a factor μ + hσ and s = |μ|² + |h|², its square is s + 2 Re(σhμ̄) + (|σ|² − 1)|h|²,
        and s + x ≤ s · exp(x / s).
        """
        half_squares, cross = self._squared_differences / 4, self.differences * self.absent.conj()
        mean_squares = abs(self.absent) ** 2 + cross.real + 2 * half_squares
        variance = (half_squares / mean_squares).sum(axis=0)
        drift = (cross / mean_squares).sum(axis=0) / 2 + variance
        height = np.sinh(ELLIPSE_EXPONENTS)
        rotation = abs(drift.imag) * height
        sine = np.minimum(rotation / (variance + MIN_FACTOR), 1)
        growth = abs(drift.real) * np.cosh(ELLIPSE_EXPONENTS) + rotation * sine + variance * (height**2 - sine**2) / 2
        return np.asarray(np.log(mean_squares).sum(axis=0) / 2 + growth)


def _round_count(count: int) -> int:
    """Round up to an even number with four significant bits, so that few rules are built."""
    step = max(2, 1 << max(count.bit_length() - 4, 0))
    return -(-count // step) * step


def _subtract_endpoints(rule: QuadratureRule, at_empty: float, at_full: float) -> QuadratureRule:
    if not at_empty and not at_full:
        return rule
    return QuadratureRule(np.append(rule.nodes, [0, 1]), np.append(rule.weights, [-at_empty, -at_full]))

"""The cheapest surrogate: a quadratic in the players, whose coefficients vary with the coalition size.

It is fitted by ridge regression with preconditioned conjugate gradients, so the cost is linear in the sample size and
in the coefficient count.
"""

from dataclasses import dataclass

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats
from synergy_cli.engines.sampled import strata
from synergy_cli.engines.sampled.moments import compute_moments, sum_subset_terms
from synergy_cli.engines.sampled.sampler import CoalitionSample
from synergy_cli.engines.sampled.surrogate import SurrogateEnsemble
from synergy_cli.methods.base import MethodOrder

CURVE_COUNTS = (4, 3, 1)
"""For the constant, linear and quadratic coefficients: the number of basis functions of the coalition size."""
PAIRS_PER_COEFFICIENT = 30
"""More pairs than this hardly improve the fit."""
MIN_NOISE_FRACTION = 0.01
MIN_RELATIVE_GAIN = 0.04
MAX_ITERATIONS = 25


@dataclass(frozen=True)
class PolynomialSurrogate:
    """One parity component of a game. Each list is indexed by degree."""

    player_count: int
    parity: int
    curves: list[Floats]
    """[curve, stratum]"""
    coefficients: list[Floats]
    """[curve, set], harmonic."""

    @property
    def elements_per_pair(self) -> int:
        return self.player_count

    def predict(self, sample: CoalitionSample) -> Floats:
        presence = sample.masks.astype(np.float32)
        components = np.zeros((2, len(sample)))
        components[self.parity] = (self.coefficients[0].T @ self.curves[0])[0, sample.stratum]
        linear = self.coefficients[1].astype(np.float32) @ presence.T
        components[self.parity] += np.einsum("cp,cp->p", linear, self.curves[1].take(sample.stratum, axis=1))
        if len(self.curves) > 2:
            for curve, pair_coefficients in zip(self.curves[2], self.coefficients[2], strict=True):
                matrix = np.zeros((self.player_count, self.player_count), np.float32)
                matrix[*subsets.list_subsets(self.player_count, 2).T] = pair_coefficients
                components[self.parity] += curve[sample.stratum] * np.einsum("pi,pi->p", presence @ matrix, presence)
        return components

    def compute_interactions(self, method_order: MethodOrder, size: int) -> Floats:
        n = self.player_count
        by_degree = [
            curves
            @ strata.compute_harmonic_gain(method_order, size, n, degree)[self.parity]
            @ self.coefficients[degree]
            for degree, curves in enumerate(self.curves[: size + 1])
        ]
        return sum_subset_terms(by_degree, n, size)


def add_polynomials(ensemble: SurrogateEnsemble, degree: int) -> SurrogateEnsemble:
    n = ensemble.sample.player_count
    sample = ensemble.sample[: PAIRS_PER_COEFFICIENT * (subsets.count_subsets(n, degree) + CURVE_COUNTS[1] * n)]
    for parity in (0, 1):
        inflation = np.ones((2, len(sample)))
        polynomial, inflation[parity] = _fit_ridge(sample, ensemble.residual[parity, : len(sample)], parity, degree)
        ensemble = ensemble.add_surrogate(polynomial, inflation)
    return ensemble


def _fit_ridge(sample: CoalitionSample, target: Floats, parity: int, degree: int) -> tuple[PolynomialSurrogate, float]:
    """Return the surrogate, and the ratio of its leave-one-out residuals to its training residuals."""
    n, pair_count = sample.player_count, len(sample)
    curves = [_build_curves(sample, parity, d) for d in range(min(degree, n // 2) + 1)]
    shapes = [(len(curve), len(subsets.list_subsets(n, d))) for d, curve in enumerate(curves)]
    pair_curves = [curve.take(sample.stratum, axis=1) for curve in curves]

    def split_coefficients(flat: Floats) -> list[Floats]:
        blocks = np.split(flat, np.cumsum([rows * columns for rows, columns in shapes])[:-1])
        return [block.reshape(shape) for block, shape in zip(blocks, shapes, strict=True)]

    def build_surrogate(flat: Floats) -> PolynomialSurrogate:
        coefficients = [_project_harmonic(block, n, d) for d, block in enumerate(split_coefficients(flat))]
        return PolynomialSurrogate(n, parity, curves, coefficients)

    def compute_correlations(residual: Floats) -> Floats:
        weights = [(curve * residual).astype(np.float32) for curve in pair_curves]
        moments = [compute_moments(sample.masks, weight, d) for d, weight in enumerate(weights)]
        return np.concatenate([_project_harmonic(block, n, d).ravel() for d, block in enumerate(moments)])

    gradient = compute_correlations(target)
    variance = float(np.mean(target**2)) or 1.0
    stratum_squares = np.bincount(sample.stratum, target**2) + 1e-9 * variance
    noise_levels = [curve**2 @ (_compute_harmonic_norms(n, d) * stratum_squares) for d, curve in enumerate(curves)]
    priors = [_estimate_prior_variances(g, noise_levels[d], n, d) for d, g in enumerate(split_coefficients(gradient))]
    prior_variances = np.concatenate(priors, axis=None)
    # With few pairs per coefficient, the prior variances are too uncertain to exclude a high noise level.
    min_noise = variance * (MIN_NOISE_FRACTION + 0.3 * (len(gradient) / (len(gradient) + pair_count)) ** 2)
    prior_variances *= min(1, (variance - min_noise) * pair_count / prior_variances.sum())
    ridge = (variance - prior_variances.sum() / pair_count) / prior_variances
    # The columns are close to orthonormal, which gives the preconditioner, and the leverage in closed form.
    solution, direction, previous_gain = np.zeros_like(gradient), np.zeros_like(gradient), 1.0
    residual = target
    for _ in range(MAX_ITERATIONS):
        scaled = gradient / (1 + ridge)
        gain = float(gradient @ scaled)
        if gain <= MIN_RELATIVE_GAIN * max(float(residual @ residual), 1e-4 * variance * pair_count):
            break
        direction, previous_gain = scaled + gain / previous_gain * direction, gain
        change = build_surrogate(direction).predict(sample)[parity]
        curvature = compute_correlations(change) + ridge * direction
        step = gain / float(direction @ curvature)
        solution += step * direction
        gradient -= step * curvature
        residual = residual - step * change
    residual_fraction = 1.0  # 1 − the mean leverage of a pair
    for _ in range(30):
        residual_fraction = pair_count / (pair_count + float((1 / (residual_fraction + ridge)).sum()))
    max_inflation = max(1, np.sqrt(variance / (np.mean(residual**2) or 1)))
    return build_surrogate(solution), float(min(1 / residual_fraction, max_inflation))


def _build_curves(sample: CoalitionSample, parity: int, degree: int) -> Floats:
    """Return [curve, stratum]: polynomials in the size, with `parity`'s symmetry, that make the columns orthonormal."""
    n = sample.player_count
    s = np.arange(n // 2 + 1)
    monomials = (1 - 2 * s / n) ** (2 * np.arange(CURVE_COUNTS[degree]) + (parity + degree) % 2)[:, None]
    mass = sample.stratum_counts * _compute_harmonic_norms(n, degree)
    rank = min(len(monomials), np.count_nonzero(mass * monomials[0]))
    r_factor = np.linalg.qr((monomials[:rank] * np.sqrt(mass)).T)[1]
    curves: Floats = np.linalg.solve(r_factor.T, monomials[:rank])
    return curves


def _compute_harmonic_norms(n: int, degree: int) -> Floats:
    """Return [stratum]: the mean square of a harmonic polynomial whose coefficients have norm 1."""
    s = np.arange(n // 2 + 1)
    mean_squares: Floats = np.ones(len(s))
    for d in range(degree):
        mean_squares *= (s - d) * (n - s - d) / ((n - 2 * d) * (n - 2 * d - 1))
    return mean_squares


def _project_harmonic(coefficients: Floats, n: int, degree: int) -> Floats:
    """Return [curve, set], less the component that a lower degree spans within one stratum."""
    if degree == 0:
        return coefficients
    centered: Floats = coefficients - coefficients.mean(axis=1, keepdims=True)
    if degree == 2:
        for row in centered:
            row -= (_sum_by_player(row, n) / (n - 2))[subsets.list_subsets(n, 2)].sum(axis=1)
    return centered


def _sum_by_player(pair_coefficients: Floats, n: int) -> Floats:
    return np.asarray(np.bincount(subsets.list_subsets(n, 2).ravel(), pair_coefficients.repeat(2), n), np.float64)


def _estimate_prior_variances(correlations: Floats, noise_levels: Floats, n: int, degree: int) -> Floats:
    """Return [curve, set] by empirical Bayes: the excess of the squared `correlations` over `noise_levels`."""
    prior_variances = np.empty_like(correlations)
    for row, squares, noise_level in zip(prior_variances, correlations**2, noise_levels, strict=True):
        row[:] = max(squares.mean() - noise_level, noise_level * np.sqrt(2 / len(squares)))
        if degree == 2:
            excess = _sum_by_player(squares - noise_level, n) / (n - 1)
            activity = np.maximum(excess, 0) + noise_level * np.sqrt(0.5 / n)
            row *= (activity / activity.mean())[subsets.list_subsets(n, 2)].prod(axis=1)
    return prior_variances

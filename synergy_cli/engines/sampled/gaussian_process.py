"""A Gaussian process surrogate with the kernel Π_i (1 + ρ_i σ_i σ′_i).

Its even and odd components are independent, so a sample of pairs gives two linear systems of half the size. Each
player's ρ is fitted by maximizing the marginal likelihood (automatic relevance determination).
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from synergy_cli.core.arrays import Bools, Floats
from synergy_cli.core.parallel import parallel_map, report_progress
from synergy_cli.engines.sampled.linalg import invert_cholesky
from synergy_cli.engines.sampled.sampler import CoalitionSample
from synergy_cli.engines.sampled.surrogate import SurrogateEnsemble
from synergy_cli.engines.terms.product_games import ProductGameSum
from synergy_cli.engines.terms.set_table import get_complete_table
from synergy_cli.methods.base import MethodOrder

QUADRATURE_NODE_COUNT = 14
"""About what a set size takes, for cost estimates."""
QUADRATURE_RTOL = 1e-3
"""The bound on a value's error, relative to the fitted target. The error itself is far smaller."""
LEARNING_PAIRS = 512
LEARNING_STEPS = 6
MAX_RHO = 0.9
MAX_RHO_SUM = 8.0
"""Keeps the surrogate smooth along the diagonal, so that few quadrature nodes resolve it."""
RHO_PRIOR_PRECISION = 0.7
"""Of the normal prior that shrinks each log ρ towards their mean."""


@dataclass(frozen=True)
class GaussianProcessSurrogate:
    signs: Floats
    """[pair, player]: the training inputs."""
    rho: Floats
    weights: Floats
    """[parity, pair]: dual coefficients of the kernel without its constant and linear terms."""
    constant: float
    linear_coefficients: Floats
    """[player]"""
    atol: float

    @property
    def elements_per_pair(self) -> int:
        return len(self.signs)

    def predict(self, sample: CoalitionSample) -> Floats:
        signs = _to_signs(sample.masks)
        even, odd = _compute_kernels(signs, self.signs, self.rho)
        even, odd = even @ self.weights[0], odd @ self.weights[1]
        return np.stack([even + self.constant, odd + signs @ self.linear_coefficients])

    def compute_interactions(self, method_order: MethodOrder, size: int) -> Floats:
        table = get_complete_table(len(self.rho), size)
        values: Floats = self._product_games.compute_interactions(method_order, table, self.atol)[0][0]
        return values + 2 * self.linear_coefficients if size == 1 else values

    @cached_property
    def _product_games(self) -> ProductGameSum:
        even, odd = self.weights
        coefficients = self.rho[:, None] * np.hstack([self.signs.T, -self.signs.T])
        weights = np.concatenate([even + odd, even - odd]) / 2
        return ProductGameSum(weights[None], 1 - coefficients, 2 * coefficients)


def add_gaussian_process(ensemble: SurrogateEnsemble, pair_count: int) -> SurrogateEnsemble:
    signs, target = _to_signs(ensemble.sample.masks[:pair_count]), ensemble.residual[:, :pair_count]
    n = signs.shape[1]
    # Log ρ, then for each parity the log variances of its lowest-degree term and of white noise.
    hyperparameters = np.concatenate([np.full(n, np.log(min(2 / n, 0.5))), [0, -5, 0, -5]])
    stride = -(-len(signs) // LEARNING_PAIRS)
    for iteration in range(LEARNING_STEPS):
        pair_slice = slice(iteration % stride, None, stride)
        hyperparameters = _update_hyperparameters(hyperparameters, signs[pair_slice], target[:, pair_slice])
    even, odd = systems = _solve_systems(hyperparameters, signs, target)
    rho = np.exp(hyperparameters[:n])
    weights = np.stack([system.alpha / system.scale for system in systems])
    constant = even.basis_variance * even.alpha.sum() - weights[0].sum()
    linear_coefficients = (odd.basis_variance / rho.sum() - 1 / odd.scale) * rho * (odd.alpha @ signs)
    inflation = np.stack([1 / (system.noise_variance * (system.inverse_cholesky**2).sum(axis=0)) for system in systems])
    atol = QUADRATURE_RTOL * float(target.std(axis=1).max())
    surrogate = GaussianProcessSurrogate(signs, rho, weights, constant, linear_coefficients, atol)
    return ensemble.add_surrogate(surrogate, inflation)


@dataclass(frozen=True)
class _KernelSystem:
    """One parity's covariance: (kernel − B) / scale + basis_variance · B / B₀₀ + noise_variance · I."""

    kernel: Floats
    basis: Floats
    """[pair, column]: the kernel's lowest-degree term is B = basis · basisᵀ."""
    scale: float
    basis_variance: float
    noise_variance: float
    inverse_cholesky: Floats
    alpha: Floats


def _solve_systems(hyperparameters: Floats, signs: Floats, target: Floats) -> list[_KernelSystem]:
    rho, variances = np.exp(hyperparameters[:-4]), np.exp(hyperparameters[-4:]).reshape(2, 2).tolist()
    kernels = _compute_kernels(signs, signs, rho)
    bases = (np.ones((len(signs), 1)), signs * np.sqrt(rho))

    def solve_system(parity: int) -> _KernelSystem:
        report_progress()
        kernel, basis, (basis_variance, noise_variance) = kernels[parity], bases[parity], variances[parity]
        norm = basis[0] @ basis[0]
        scale = kernel[0, 0] - norm
        matrix = (basis * (basis_variance / norm - 1 / scale)) @ basis.T
        matrix += kernel / scale
        matrix.flat[:: len(matrix) + 1] += noise_variance
        inverse_cholesky = invert_cholesky(matrix)
        alpha = inverse_cholesky.T @ (inverse_cholesky @ target[parity])
        return _KernelSystem(kernel, basis, scale, basis_variance, noise_variance, inverse_cholesky, alpha)

    return parallel_map(solve_system, (0, 1))


def _update_hyperparameters(hyperparameters: Floats, signs: Floats, target: Floats) -> Floats:
    """Take one Newton step on the marginal likelihood, with the average information matrix as the Hessian."""
    pair_count, n = signs.shape
    rho = np.exp(hyperparameters[:n])
    systems = _solve_systems(hyperparameters, signs, target)
    gradient, information = np.zeros(n + 4), 0.3 * np.eye(n + 4)
    for parity, (system, other) in enumerate(zip(systems, systems[::-1], strict=True)):
        alpha, basis, kernel = system.alpha, system.basis, system.kernel
        if (quadratic_form := alpha @ target[parity]) <= 0:
            continue
        inverse = system.inverse_cholesky.T @ system.inverse_cholesky
        # products[:, s] = (∂K/∂s) α and traces[s] = tr(K⁻¹ ∂K/∂s), for each hyperparameter s.
        products, traces = np.zeros((pair_count, n + 4)), np.zeros(n + 4)
        gain = rho / (1 - rho**2) / system.scale
        products[:, :n] = gain * (signs * (other.kernel @ (signs * alpha[:, None])) - np.outer(kernel @ alpha, rho))
        traces[:n] = gain * ((signs * ((inverse * other.kernel) @ signs)).sum(axis=0) - rho * np.vdot(inverse, kernel))
        basis_products, basis_traces = basis * (alpha @ basis), (basis * (inverse @ basis)).sum(axis=0)
        basis_variance = system.basis_variance / (basis[0] @ basis[0])
        if parity == 1:
            products[:, :n] += (basis_variance - 1 / system.scale) * basis_products
            traces[:n] += (basis_variance - 1 / system.scale) * basis_traces
        index = n + 2 * parity
        products[:, index] = basis_variance * basis_products.sum(axis=1)
        products[:, index + 1] = system.noise_variance * alpha
        traces[index : index + 2] = basis_variance * basis_traces.sum(), system.noise_variance * np.trace(inverse)
        # Chain rule: both normalizing constants depend on ρ.
        odd_rho = rho if parity == 1 else 0
        scale_gradient = gain * (other.kernel[0, 0] - rho * kernel[0, 0]) - odd_rho / system.scale
        norm_gradient = odd_rho / rho.sum()
        products[:, :n] -= np.outer(target[parity] - products[:, index] - products[:, index + 1], scale_gradient)
        products[:, :n] -= np.outer(products[:, index], norm_gradient)
        traces[:n] -= (pair_count - traces[index] - traces[index + 1]) * scale_gradient + traces[index] * norm_gradient
        # The overall variance is profiled out.
        projections = alpha @ products
        gradient += (pair_count * projections / quadratic_form - traces) / 2
        curvature = products.T @ inverse @ products - np.outer(projections, projections) / quadratic_form
        information += pair_count / quadratic_form / 2 * curvature
    gradient[:n] -= RHO_PRIOR_PRECISION * (hyperparameters[:n] - hyperparameters[:n].mean())
    information[:n, :n] += RHO_PRIOR_PRECISION * (np.eye(n) - 1 / n)
    hyperparameters = hyperparameters + np.linalg.solve(information, gradient).clip(-1.5, 1.5)
    rho = np.exp(hyperparameters[:n]).clip(None, MAX_RHO)
    rho *= np.clip(rho.sum(), 0.05, MAX_RHO_SUM) / rho.sum()
    return np.concatenate([np.log(rho), hyperparameters[n:].clip(-13, 8)])


def _to_signs(masks: Bools) -> Floats:
    return np.where(masks, 1.0, -1.0)


def _compute_kernels(left: Floats, right: Floats, rho: Floats) -> tuple[Floats, Floats]:
    """Return the even and the odd kernel. As σσ′ = ±1, the product is the exponential of a matrix product."""
    factor = np.sqrt(1 - rho**2).prod() / 2
    positive = (left * np.arctanh(rho)) @ right.T
    np.exp(positive, out=positive)
    negative = factor / positive
    positive *= factor
    return positive + negative, np.subtract(positive, negative, out=positive)

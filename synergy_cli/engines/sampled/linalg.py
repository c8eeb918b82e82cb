"""Linear algebra that numpy lacks."""

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints

COLLINEARITY_THRESHOLD = 0.05
"""A binary column whose squared distance from the span of the others is below this is linearly dependent."""


def invert_cholesky(matrix: Floats) -> Floats:
    """Return L⁻¹ for `matrix` = L Lᵀ, by blocks: numpy has no triangular solver, and `inv` is four times slower."""
    if len(matrix) <= 64:
        return np.linalg.inv(np.linalg.cholesky(matrix))
    half = len(matrix) // 2
    inverse = np.zeros_like(matrix)
    top_left = inverse[:half, :half] = invert_cholesky(matrix[:half, :half])
    bottom_left = matrix[half:, :half] @ top_left.T
    bottom_right = inverse[half:, half:] = invert_cholesky(matrix[half:, half:] - bottom_left @ bottom_left.T)
    inverse[half:, :half] = -bottom_right @ (bottom_left @ top_left)
    return inverse


def select_forward(gram: Floats, correlations: Floats, threshold: Floats | float, max_count: int) -> Ints:
    """Return the columns that forward selection adds, by pivoted Cholesky factorization. Ties go to the first."""
    correlations, norms = correlations.astype(np.float64), gram.diagonal().copy()
    factors = np.empty_like(gram)
    tie_breaker = 1 - 1e-5 * np.arange(len(gram))
    selected: list[int] = []
    for step in range(min(max_count, len(gram))):
        gain = tie_breaker * correlations**2 / np.where(norms > COLLINEARITY_THRESHOLD, norms, np.inf) - threshold
        if gain[best := int(gain.argmax())] <= 0:
            break
        pivot = np.sqrt(norms[best])
        factors[step] = (gram[best] - factors[:step, best] @ factors[:step]) / pivot
        correlations -= factors[step] * (correlations[best] / pivot)
        norms -= factors[step] ** 2
        selected.append(best)
    return np.array(selected, np.intp)


def eliminate_backward(
    inverse: Floats, weights: Floats, threshold: Floats | float, fixed_count: int
) -> tuple[Bools, Floats]:
    """Run backward elimination past the first `fixed_count` columns. Return the retained mask and its inverse Gram."""
    diagonal, factors = inverse.diagonal().copy(), np.empty_like(inverse)
    is_retained = np.ones(len(inverse), bool)
    for step in range(len(inverse) - fixed_count):
        loss_increase = np.where(is_retained, weights**2 / np.maximum(diagonal, 1e-12) - threshold, np.inf)
        if loss_increase[worst := fixed_count + int(loss_increase[fixed_count:].argmin())] >= 0:
            break
        row = inverse[worst] - factors[:step, worst] @ factors[:step]
        weights = weights - row * (weights[worst] / row[worst])
        factors[step] = row / np.sqrt(row[worst])
        diagonal -= factors[step] ** 2
        is_retained[worst] = False
    removed_factors = factors[: len(is_retained) - is_retained.sum(), is_retained]
    return is_retained, inverse[np.ix_(is_retained, is_retained)] - removed_factors.T @ removed_factors

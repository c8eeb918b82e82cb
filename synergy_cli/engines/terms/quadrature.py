"""A binary method as a quadrature rule on the diagonal of a game's multilinear extension f.

Where each player is present with probability z, a synergy with c more players than T has ∂_T f = zᶜ. So the value of
T is a linear functional of the polynomial ∂_T f(z), whose moments are the method's distribution weights.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import comb, lcm

import numpy as np
from numpy.polynomial import chebyshev

from synergy_cli.core.arrays import Floats
from synergy_cli.methods.base import MethodOrder

MOMENT_RTOL = 1e-12


@dataclass(frozen=True)
class QuadratureRule:
    nodes: Floats
    """In [0, 1]."""
    weights: Floats

    @property
    def norm(self) -> float:
        return float(abs(self.weights).sum())


@lru_cache(maxsize=1024)
def build_rule(method_order: MethodOrder, size: int, coefficient_count: int) -> QuadratureRule:
    """Return a rule for sets of `size` that is exact below the degree `coefficient_count`.

    A functional of one sign has a Gauss rule, with half the nodes of interpolation, or one for each atom.
    """
    moments = _compute_chebyshev_moments(method_order, size, coefficient_count + coefficient_count % 2)
    for nodes in (_find_gauss_nodes(moments), chebyshev.chebpts1(coefficient_count)):
        vandermonde = chebyshev.chebvander(nodes, coefficient_count - 1).T
        weights = np.linalg.lstsq(vandermonde, moments[:coefficient_count])[0]
        if abs(vandermonde @ weights - moments[:coefficient_count]).max() <= MOMENT_RTOL * abs(moments).max():
            break
    return QuadratureRule((nodes + 1) / 2, weights)


@lru_cache(maxsize=256)
def compute_endpoint_weights(method_order: MethodOrder, size: int, player_count: int) -> tuple[float, float]:
    """Return the weights of Δ_T v(∅) and of Δ_T v(N∖T) in the value of a set T of `size`, for `size` < |N|."""
    weights = method_order.list_weights(size, player_count)[size:]
    at_empty = sum((-1) ** count * comb(player_count - size, count) * weight for count, weight in enumerate(weights))
    return float(at_empty), float(weights[-1])


def _compute_chebyshev_moments(method_order: MethodOrder, size: int, count: int) -> Floats:
    """Return [degree]: the functional of each Chebyshev polynomial in 2z − 1. Integers avoid cancellation."""
    weights = method_order.list_weights(size, size + count - 1)[size:]
    denominator = lcm(*(weight.denominator for weight in weights))
    # current[c] is the functional of zᶜ times the polynomial.
    current = np.array([int(weight * denominator) for weight in weights], object)
    previous, moments = np.zeros_like(current), np.empty(count)
    for degree in range(count):
        moments[degree] = current[0] / denominator
        shifted = 2 * current[1:] - current[:-1]
        previous, current = current, (2 if degree else 1) * shifted - previous[: len(shifted)]
    return moments


def _find_gauss_nodes(moments: Floats) -> Floats:
    """Return the eigenvalues in [−1, 1] of multiplication by 2z − 1, under the functional's inner product."""
    row, column = np.ogrid[: len(moments) // 2, : len(moments) // 2 + 1]
    gram = np.sign(moments[0]) * (moments[row + column] + moments[abs(row - column)]) / 2
    shifted = (gram[:, 1:] + gram[:, abs(column[0, :-1] - 1)]) / 2
    eigenvalues, vectors = np.linalg.eigh(gram[:, :-1])
    is_positive = eigenvalues > MOMENT_RTOL * abs(moments).max()
    basis = vectors[:, is_positive] / np.sqrt(eigenvalues[is_positive])
    nodes = np.linalg.eigvalsh(basis.T @ shifted @ basis)
    return np.where(abs(nodes) > 1 - MOMENT_RTOL, np.sign(nodes), nodes)

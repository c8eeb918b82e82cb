"""Quadrature rules: Gauss nodes (Golub-Welsch) combined with finite-difference stencils.

The k nested integrals of Integrated Hessian collapse into one. With θ_W = Σ_{i∈W} u_i ∂/∂u_i,

    g(W) = ∫₀¹ (−ln t)^{k−1}/(k−1)! · (θ_Wᵏ G)(t·1) dt/t,

and IH is the Möbius transform of g. On the diagonal θ_W differentiates along one line, on which the
members of W move together while the other features stay at t. So each Gauss node has one stencil for each W.
"""

from dataclasses import dataclass
from functools import lru_cache
from math import comb, factorial

import numpy as np

from synergy_cli.core.arrays import Floats
from synergy_cli.core.derivatives import Smoothness
from synergy_cli.engines.path.integrand import PathIntegrand

NODE_COUNTS = (8, 12, 16, 24, 32, 48, *(count << shift for shift in range(10) for count in (64, 80, 96, 112)))
"""The node count of each level."""
PANEL_NODES = 16
MAX_SINGLE_PANEL_NODES = 32
GRADING_EXPONENT = 1.5
"""Panels are narrower near the baseline, where normalization layers and the weight −ln t are steep."""

VALUE, FINE_GAP, COARSE_GAP = range(3)
MIDDLE, TAIL = slice(3, 6), slice(6, 9)
"""A rule's functionals: the integral; how much it changes with each of two narrower stencils; and the
integrand's Legendre coefficients of middle and of top degree."""


@dataclass(frozen=True)
class DifferenceScheme:
    """The finite-difference stencil for one order and one kind of integrand."""

    order: int
    analytic_order: int
    smoothness: Smoothness
    has_fixed_activations: bool = False
    is_float64: bool = False

    @classmethod
    def from_integrand(cls, integrand: PathIntegrand, order: int) -> DifferenceScheme:
        has_fixed_activations, is_float64 = integrand.has_fixed_activations, integrand.is_float64
        return cls(order, integrand.analytic_order, integrand.smoothness, has_fixed_activations, is_float64)

    @property
    def has_spikes(self) -> bool:
        """Whether a kink shows as a spike, as wide as the stencil, and not just as a step."""
        return self.smoothness != Smoothness.SMOOTH and self.order > 1 and not self.has_fixed_activations

    @property
    def difference_order(self) -> int:
        """The order of the derivatives that finite differences take."""
        return self.order - self.analytic_order

    @property
    def stencil_radius(self) -> int:
        """The stencil's points on each side of its center. Across kinks, more points add no accuracy."""
        extra = 1 if self.smoothness == Smoothness.KINKED else 2
        return (self.difference_order + 1) // 2 + extra if self.difference_order else 0

    @property
    def has_constant_step(self) -> bool:
        """Whether stencils keep their width, and shift off-center to stay between the baseline and the row.

        That suits smooth paths only. By default they shrink towards both endpoints, which amplifies rounding.
        """
        is_smooth = self.smoothness != Smoothness.KINKED or self.has_fixed_activations
        return self.analytic_order == 0 and self.order > 1 and is_smooth and not self.is_float64

    @property
    def stencil_size(self) -> int:
        """The samples for one direction at one node. A central first difference doesn't need the center."""
        return 2 * self.stencil_radius + (self.difference_order != 1)

    def compute_step(self, step_exponent: float) -> float:
        """The step at t = ½: the widest that fits, times 2 ** -step_exponent."""
        return float(2.0**-step_exponent / ((2.5 if self.has_constant_step else 4) * max(self.stencil_radius, 1)))


@dataclass(frozen=True)
class QuadratureRule:
    t: Floats
    """[panel, node]"""
    stencil_points: Floats
    """[panel, node, sample]: the position of the members of W."""
    functionals: Floats
    """[panel, functional, node · sample]"""
    noise_gains: Floats
    """[functional]: its standard deviation, over that of the samples' rounding."""


@lru_cache(maxsize=64)
def build_rule(scheme: DifferenceScheme, level: int, step_exponent: int) -> QuadratureRule:
    t, spectrum = compute_gauss_rule(scheme.order, NODE_COUNTS[level])
    return _assemble_rule(scheme, t, spectrum, *_compute_stencils(scheme, t, scheme.compute_step(step_exponent)))


def build_composite_rule(scheme: DifferenceScheme, level: int, step_exponent: int, edges: Floats) -> QuadratureRule:
    """Apply the level's nodes and the step to each interval between `edges`. Stencils stay inside it."""
    node_count, panel_count = _split_nodes(NODE_COUNTS[level])
    starts, widths = edges[:-1, None], np.diff(edges)[:, None]
    panel_edges = np.append(starts + widths * np.arange(panel_count) / panel_count, 1.0)
    if scheme.order == 1:  # the weight is constant, so each panel has the same rule
        t, spectrum = compute_gauss_rule(1, node_count)
        panel_widths = np.diff(panel_edges)[:, None]
        t, spectrum = panel_edges[:-1, None] + panel_widths * t, panel_widths[..., None] * spectrum
    else:
        t, spectrum = _compute_gauss_panels(scheme.order, node_count, panel_edges)
    starts, widths = (part.repeat(panel_count, axis=0)[..., None] for part in (starts, widths))
    stencil_points, stencils = _compute_stencils(scheme, t, scheme.compute_step(step_exponent), starts, widths)
    return _assemble_rule(scheme, t, spectrum, stencil_points, stencils)


def _assemble_rule(
    scheme: DifferenceScheme, t: Floats, spectrum: Floats, stencil_points: Floats, stencils: Floats
) -> QuadratureRule:
    nodes = t.shape[1]
    degrees = [*range(nodes // 2 - 2, nodes // 2 + 1), *range(nodes - 3, nodes)]
    by_stencil = [spectrum[:, 0, :, None] * part for part in (stencils[0], *-np.diff(stencils, axis=0))]
    by_degree = [spectrum[:, degree, :, None] * stencils[0] for degree in degrees]
    functionals = np.stack(by_stencil + by_degree, axis=1)
    # With gradients, the function that is differenced is u_i ∂_i G, whose rounding shrinks with t.
    scaled = functionals * t[:, None, :, None] ** scheme.analytic_order
    noise_gains = np.sqrt((scaled**2).sum(axis=(0, 2, 3)))
    return QuadratureRule(t, stencil_points, functionals.reshape(*functionals.shape[:2], -1), noise_gains)


@lru_cache(maxsize=64)
def compute_gauss_rule(order: int, count: int) -> tuple[Floats, Floats]:
    """Gauss nodes [panel, node] for the weight (−ln t)^{k−1}/(k−1)!, and [panel, degree, node].

    The second takes samples to their coefficients in orthogonal polynomials. Degree 0 is the integral.
    """
    node_count, panel_count = _split_nodes(count)
    return _compute_gauss_panels(order, node_count, np.linspace(0, 1, panel_count + 1) ** GRADING_EXPONENT)


def _split_nodes(count: int) -> tuple[int, int]:
    """The nodes in each panel, and the number of panels."""
    return (count, 1) if count <= MAX_SINGLE_PANEL_NODES else (PANEL_NODES, count // PANEL_NODES)


def _compute_gauss_panels(order: int, nodes: int, edges: Floats) -> tuple[Floats, Floats]:
    edges = edges[:, None]
    widths = np.diff(edges, axis=0)
    # Stieltjes's recurrence on a fine rule, whose substitution removes the logarithm's singularity.
    s, ds = np.polynomial.legendre.leggauss(3 * nodes + 24)
    power = 1 if order == 1 else 5
    y, dy = ((s + 1) / 2) ** power, power * ((s + 1) / 2) ** (power - 1) * ds / 2
    weight = (-np.log(edges[:-1] + widths * y)) ** (order - 1) / factorial(order - 1) * widths * dy
    mass = weight.sum(axis=1, keepdims=True)
    jacobi = np.zeros((len(widths), nodes + 1, nodes + 1))
    previous, current = np.zeros_like(weight), np.sqrt(weight / mass)
    for degree in range(nodes):
        center = jacobi[:, degree, degree] = (y * current**2).sum(axis=1)
        following = (y - center[:, None]) * current - jacobi[:, degree, degree - 1, None] * previous
        norm = jacobi[:, degree + 1, degree] = np.sqrt((following**2).sum(axis=1))
        previous, current = current, following / norm[:, None]
    roots, vectors = np.linalg.eigh(jacobi[:, :nodes, :nodes])
    return edges[:-1] + widths * roots, mass[:, None] * vectors * vectors[:, :1]


def _compute_stencils(
    scheme: DifferenceScheme, t: Floats, step: float, start: Floats | float = 0.0, width: Floats | float = 1.0
) -> tuple[Floats, Floats]:
    """Points [panel, node, sample], and weights for θʳ/t on all of them and on two narrower stencils.

    The points stay in the interval of `width` from `start`, and `step` is relative to that width.
    """
    t, radius, r = t[..., None], scheme.stencil_radius, scheme.difference_order
    offsets = np.arange(-radius, radius + 1)
    y = (t - start) / width
    if scheme.has_constant_step:
        steps, positions = np.full_like(t, step), offsets + (y.clip(radius * step, 1 - radius * step) - y) / step
    else:
        steps, positions = 4 * step * y * (1 - y), offsets + np.zeros((1, 1, 1))
    steps = steps * width
    stencils = np.zeros((3, *t.shape[:2], len(offsets)))
    nearest = np.argsort(abs(positions), axis=-1)
    for trimmed, stencil in enumerate(stencils):
        degrees = np.arange(2 * max(radius - trimmed, (r + 1) // 2) + 1)
        inner = nearest[..., degrees]
        # θʳ takes ((u − t)/step)ᵈ to surjection_count(r, d) · (t/step)ᵈ.
        surjection_counts = [sum((-1) ** (d - j) * comb(d, j) * j**r for j in range(d + 1)) for d in degrees.tolist()]
        inverse = np.linalg.inv(np.take_along_axis(positions, inner, -1)[..., None, :] ** degrees[:, None])
        moments = surjection_counts * (t / steps) ** degrees / t
        np.put_along_axis(stencil, inner, (inverse @ moments[..., None])[..., 0], -1)
    is_used = (offsets != 0) | (r != 1)
    return (t + steps * positions).clip(0, 1)[..., is_used], stencils[..., is_used]

"""Integrated Hessian (Janizek et al., 2021) and its augmented form, for each pair, over the sets of all features."""

from dataclasses import replace
from math import comb

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats, Ints, split_range
from synergy_cli.core.derivatives import Smoothness
from synergy_cli.engines.path import adaptive_trapezoid, gradient_integrals, kinks
from synergy_cli.engines.path.adaptive_gauss import IntegrationResult, Tolerances, count_min_calls, integrate_adaptively
from synergy_cli.engines.path.integrand import PathBatch, PathIntegrand
from synergy_cli.engines.path.quadrature import DifferenceScheme

MAX_FACE_BLOCK_ELEMENTS = 2**22
ERROR_GROWTH_EXPONENT = 0.75
"""By `combine_errors`, the error of a sum of equal terms grows with this power of their number."""


def build_full_paths(integrand: PathIntegrand, pair_indices: Ints) -> PathBatch:
    is_active = integrand.game.is_active
    return PathBatch(pair_indices, is_active.reshape(-1, is_active.shape[-1])[pair_indices])


def integrate_hessian(
    integrand: PathIntegrand, paths: PathBatch, order: int, tolerances: Tolerances
) -> IntegrationResult:
    """Integrated Hessian, which at order 1 is Integrated Gradients."""
    if order == integrand.analytic_order:  # null features cost nothing here
        return _integrate_players(integrand, paths, order, tolerances)
    n, counts = paths.player_count, paths.is_active.sum(axis=1)
    result = IntegrationResult.for_paths(integrand, paths, order)
    for m in np.unique(counts[counts > 0]).tolist():
        indices = np.flatnonzero(counts == m)
        players = paths.take(indices).list_active_features()
        group = replace(paths.take(indices), players=players)
        partial = _integrate_players(integrand, group, order, tolerances.take(indices))
        result.put_sets(indices, subsets.rank_player_subsets(players, min(order, m), n), partial)
    return result


def integrate_remainder(
    integrand: PathIntegrand, paths: PathBatch, order: int, tolerances: Tolerances
) -> IntegrationResult:
    """Integrated Hessian of F − Σ_{|S|≤k} φ_S, which the augmented method adds to each set's synergy.

    That sum of synergies is a signed sum of F on the faces of up to k features, and each face has a path.
    """
    n, counts = paths.player_count, paths.is_active.sum(axis=1)
    result = IntegrationResult.for_paths(integrand, paths, order)
    scheme, targets = DifferenceScheme.from_integrand(integrand, order), np.arange(integrand.game.target_count)
    for m in np.unique(counts[counts > order]).tolist():
        indices = np.flatnonzero(counts == m)
        rtol, atol = tolerances.rtol[indices], tolerances.atol[indices]
        budget_factor = tolerances.budget[indices] / count_min_remainder_calls(scheme, m)
        full_tolerances = Tolerances(rtol / 2, atol / 2, budget_factor * count_min_calls(scheme, m))
        full = integrate_hessian(integrand, paths.take(indices), order, full_tolerances)
        face_atol = np.maximum(rtol * abs(full.values).max(axis=(1, 2)), atol)
        face_atol /= 2 * comb(m - 1, order - 1) ** ERROR_GROWTH_EXPONENT
        errors, squares = full.errors, full.errors**2
        members = paths.take(indices).list_active_features()
        for size in range(1, order + 1):
            multiplicity = sum((-1) ** extra * comb(m - size, extra) for extra in range(order - size + 1))
            players = members[:, subsets.list_subsets(m, size)].reshape(-1, size)
            for block in split_range(len(players), MAX_FACE_BLOCK_ELEMENTS // n):
                path_indices = np.arange(block.start, block.stop) // comb(m, size)
                pair_indices = paths.pair_indices[indices[path_indices]]
                faces = PathBatch(pair_indices, subsets.to_masks(players[block], n), players[block])
                budget = budget_factor[path_indices] * count_min_calls(scheme, size)
                face_tolerances = Tolerances(np.zeros(len(faces)), face_atol[path_indices], budget)
                partial = _integrate_players(integrand, faces, order, face_tolerances)
                set_indices = subsets.rank_player_subsets(players[block], size, n)
                entries = path_indices[:, None, None], targets[:, None], set_indices[:, None]
                np.add.at(full.values, entries, -multiplicity * partial.values)
                np.add.at(errors, entries, abs(multiplicity) * partial.errors)
                np.add.at(squares, entries, (multiplicity * partial.errors) ** 2)
                np.add.at(full.calls, path_indices, partial.calls)
                np.bitwise_or.at(full.exit_states, path_indices, partial.exit_states)
        result.put(indices, replace(full, errors=combine_errors(errors, squares)))
    return result


def count_min_remainder_calls(scheme: DifferenceScheme, m: int) -> int:
    if m <= scheme.order:
        return 0
    faces = sum(comb(m, size) * count_min_calls(scheme, size) for size in range(1, scheme.order + 1))
    return count_min_calls(scheme, m) + faces


def combine_errors(total: Floats, squares: Floats) -> Floats:
    """The error of a sum over partly correlated paths: the geometric mean of the linear and root-sum-square totals."""
    error: Floats = np.sqrt(total * np.sqrt(squares))
    return error


def _integrate_players(
    integrand: PathIntegrand, paths: PathBatch, order: int, tolerances: Tolerances
) -> IntegrationResult:
    is_kinked = integrand.smoothness == Smoothness.KINKED
    if order == 1 and is_kinked and gradient_integrals.has_pointwise_gradients(integrand):
        return adaptive_trapezoid.integrate_gradients(integrand, paths, tolerances)
    if order == 2 and integrand.activation_pattern and paths.player_count > 1:
        return kinks.integrate_second_order(integrand, paths, tolerances)
    return integrate_adaptively(integrand, paths, order, tolerances)

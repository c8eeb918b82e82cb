"""The largest sets of Sum of Powers, as a binary method on games whose coalition values are path integrals.

Feature i has the game W ↦ IG_i(x_W). A monomial with support S is a synergy of m_i/m_S in it, so each
T ∋ i of size k takes 1/C(s−1, k−1) of that game's synergies. One path to x_W serves the games of all its
features, so they are the targets of a single `Game`.
"""

from dataclasses import replace
from fractions import Fraction
from math import comb
from threading import Lock

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Bools, Floats, Ints, split_range
from synergy_cli.core.derivatives import Smoothness
from synergy_cli.core.game import Game, RoundingNoise
from synergy_cli.core.parallel import parallel_map
from synergy_cli.engines.exact import enumeration
from synergy_cli.engines.path.adaptive_gauss import IntegrationResult, Tolerances, count_min_calls
from synergy_cli.engines.path.exit_states import ExitState
from synergy_cli.engines.path.integrand import PathBatch, PathIntegrand
from synergy_cli.engines.path.integrated_hessians import combine_errors, integrate_hessian
from synergy_cli.engines.path.quadrature import DifferenceScheme
from synergy_cli.methods.base import BinaryMethod, MethodOrder

MAX_BLOCK_VALUES = 2**22
MAX_TABLE_ENTRIES = 2**25
MAX_BLOCK_PATHS = 2**12
PATH_CALL_FACTORS = {Smoothness.SMOOTH: 1.5, Smoothness.UNKNOWN: 4.0, Smoothness.KINKED: 8.0}
"""A path's budget, as a multiple of its minimum calls. If that is unaffordable, coalitions are sampled."""
EXACT_TOLERANCE_DIVISORS = {Smoothness.SMOOTH: 1, Smoothness.UNKNOWN: 1, Smoothness.KINKED: 64}
"""Across kinks each coalition has its own nodes, and errors that don't cancel look like interactions."""
SAMPLED_TOLERANCE_DIVISOR = 8
"""Keeps the integration error well below the sampling error."""


def _compute_distribution_weight(s: int, t: int, k: int) -> Fraction:
    return Fraction(1, comb(s - 1, k - 1)) if t == k else Fraction(s == t)


FEATURE_GAME_METHOD = BinaryMethod(
    name="power-share",
    summary="One feature's part of sum-of-powers.",
    citation="",
    axioms=frozenset(),
    share=_compute_distribution_weight,
)


def count_path_calls(scheme: DifferenceScheme, m: int) -> float:
    """The budget that one coalition's path needs for a useful value."""
    first_order = DifferenceScheme(1, scheme.analytic_order, scheme.smoothness)
    return PATH_CALL_FACTORS[scheme.smoothness] * count_min_calls(first_order, m)


def count_exact_calls(scheme: DifferenceScheme, m: int) -> float:
    """The minimum budget at which every coalition is evaluated."""
    return count_path_calls(scheme, m) * (2.0**m + 1) if m * 2**m <= MAX_TABLE_ENTRIES else np.inf


def count_min_top_order_calls(scheme: DifferenceScheme, m: int) -> float:
    if m < scheme.order:
        return 0
    from synergy_cli.engines import sampled

    min_coalitions = sampled.compute_min_budget([MethodOrder(FEATURE_GAME_METHOD, scheme.order)], m)
    return count_path_calls(scheme, m) * (min_coalitions + 1)


def integrate_top_order(
    integrand: PathIntegrand, paths: PathBatch, order: int, tolerances: Tolerances
) -> IntegrationResult:
    """Sum of Powers for the sets of size k. Smaller sets are left at 0."""
    n, target_count = paths.player_count, integrand.game.target_count
    scheme = DifferenceScheme.from_integrand(integrand, order)
    result = IntegrationResult.for_paths(integrand, paths, order)
    counts = paths.is_active.sum(axis=1)
    for m in np.unique(counts[counts >= order]).tolist():
        is_exact = tolerances.budget >= count_exact_calls(scheme, m)
        block_size = MAX_BLOCK_VALUES // (m * target_count * subsets.count_subsets(m, order))
        for is_group_exact in True, False:
            group = np.flatnonzero((counts == m) & (is_exact == is_group_exact))
            for indices in (group[block] for block in split_range(len(group), block_size)):
                block_paths = paths.take(indices)
                partial = _integrate_block(integrand, block_paths, scheme, tolerances.take(indices), is_group_exact)
                sets = block_paths.list_active_features()[:, subsets.list_subsets(m, order)]
                result.put_sets(indices, subsets.rank_subsets(sets, n), partial)
    return result


def _integrate_block(
    integrand: PathIntegrand, paths: PathBatch, scheme: DifferenceScheme, tolerances: Tolerances, is_exact: bool
) -> IntegrationResult:
    """Compute the values of the sets of exactly k active features. All paths must have the same number of them."""
    m, order = int(paths.is_active[0].sum()), scheme.order
    path_budget = tolerances.budget / (2.0**m + 1)
    if not is_exact:
        budget_fraction = np.minimum(tolerances.budget / count_min_top_order_calls(scheme, m), 1)
        path_budget = count_path_calls(scheme, m) * budget_fraction
    full = integrate_hessian(integrand, paths, 1, replace(tolerances, budget=path_budget))
    atol = np.maximum(tolerances.rtol * abs(full.values).max(axis=(1, 2)), tolerances.atol) / order
    atol /= EXACT_TOLERANCE_DIVISORS[integrand.smoothness] if is_exact else SAMPLED_TOLERANCE_DIVISOR
    game = _GradientGame(integrand, paths, Tolerances(np.zeros(len(paths)), atol, path_budget))
    method_orders = [MethodOrder(FEATURE_GAME_METHOD, order)]
    if is_exact:
        estimate = enumeration.compute_interactions(game, method_orders)[0]
    else:
        from synergy_cli.engines import sampled

        coalitions = np.minimum(tolerances.budget / path_budget - 1, MAX_TABLE_ENTRIES // game.target_count).round(6)
        rows, baselines = integrand.game.inputs.split_pair_indices(paths.pair_indices)
        seeds = np.column_stack([np.full(len(rows), integrand.seed), integrand.game.inputs.positions[rows], baselines])
        limits = [sampled.StoppingCriteria(int(count), fit_flop_budget=0) for count in coalitions]
        estimate = sampled.estimate_batch(game, method_orders, limits, seeds.tolist())[0]
        estimate.values[list(estimate.failures)] = np.nan
    members, size_slice = subsets.list_subsets(m, order), subsets.get_size_slice(m, order)
    entries = ..., members, np.arange(size_slice.start, size_slice.stop)[:, None]
    shape = len(paths), integrand.game.target_count, m, -1
    values, errors = estimate.values.reshape(shape)[entries], estimate.errors.reshape(shape)[entries]
    integration_error = np.linalg.norm(game.compute_rms_errors()[..., members], axis=-1) * 2 ** (order / 2 - 1)
    sampling_error = combine_errors(errors.sum(axis=-1), (errors**2).sum(axis=-1))
    # A larger budget gives a sample more coalitions, but not the calls to search each path for steps.
    exit_states = game.exit_states if is_exact else np.full(len(paths), ExitState.BUDGET)
    calls = full.calls + game.calls
    return IntegrationResult(values.sum(axis=-1), sampling_error + integration_error, calls, exit_states)


class _GradientGame(Game):
    """Its rows are some pairs of the integrand, its players their active features, and its targets [target, player]."""

    def __init__(self, integrand: PathIntegrand, paths: PathBatch, tolerances: Tolerances) -> None:
        self.integrand, self.paths, self.tolerances = integrand, paths, tolerances
        self._players = paths.list_active_features()
        m = self._players.shape[1]
        self.is_active = np.ones((len(paths), 1, m), bool)
        self.weights = np.ones(1)
        self.target_count = integrand.game.target_count * m
        self.noise = RoundingNoise(integrand.game.noise.relative)
        self.calls = np.zeros(len(paths), np.int64)
        self.exit_states = np.zeros(len(paths), np.int64)
        self._squares = np.zeros((len(paths), integrand.game.target_count, m))
        self._evaluation_counts = np.zeros((len(paths), 1, m))
        self._lock = Lock()

    def evaluate_coalitions(self, pair_indices: Ints, masks: Bools) -> Floats:
        is_present = np.broadcast_to(masks, (len(pair_indices), *masks.shape[1:])).reshape(-1, masks.shape[-1])
        path_indices = pair_indices.repeat(masks.shape[1])

        def integrate_block(block: slice) -> Floats:
            block_indices, members = path_indices[block], is_present[block, None]
            players = self._players[block_indices]
            is_active = np.zeros((len(players), self.paths.player_count), bool)
            np.put_along_axis(is_active, players, is_present[block], axis=1)
            faces = PathBatch(self.paths.pair_indices[block_indices], is_active)
            result = integrate_hessian(self.integrand, faces, 1, self.tolerances.take(block_indices))
            values = np.take_along_axis(result.values, players[:, None], -1)
            errors = np.take_along_axis(result.errors, players[:, None], -1)
            starts = np.flatnonzero(np.diff(block_indices, prepend=-1))
            with self._lock:
                np.add.at(self.calls, block_indices, result.calls)
                np.bitwise_or.at(self.exit_states, block_indices, result.exit_states)
                np.add.at(self._squares, block_indices[starts], np.add.reduceat(errors**2 * members, starts))
                np.add.at(self._evaluation_counts, block_indices[starts], np.add.reduceat(members, starts, dtype=float))
            return values

        block_size = min(MAX_BLOCK_PATHS, self.integrand.block_size // 8)
        values = np.concatenate(parallel_map(integrate_block, split_range(len(is_present), block_size)))
        return values.reshape(len(pair_indices), -1, self.target_count).swapaxes(1, 2)

    def compute_rms_errors(self) -> Floats:
        """[row, target, feature]. In float32, so that the result doesn't depend on the threads' summation order."""
        errors: Floats = np.sqrt(self._squares / np.maximum(self._evaluation_counts, 1)).astype(np.float32)
        return errors

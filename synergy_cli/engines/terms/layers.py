"""Many functions of forms over the same features: a kernel machine, or a hidden layer."""

from abc import abstractmethod
from collections.abc import Callable
from functools import cached_property, lru_cache, partial
from math import comb, sqrt

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Array, Floats, Ints, split_range
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.members import PADDING, count_members, list_members
from synergy_cli.core.parallel import parallel_map
from synergy_cli.core.set_values import SetValues, join_set_values
from synergy_cli.engines.terms.affine_games import AffineGameSum, ApproximateValues
from synergy_cli.engines.terms.fourier_series import Activation
from synergy_cli.engines.terms.parts import Part, PartResult, PartSettings, Request
from synergy_cli.engines.terms.product_games import ProductGameSum
from synergy_cli.engines.terms.set_table import SetTable, get_complete_table
from synergy_cli.engines.terms.small_terms import FLOPS_PER_ACTIVATION
from synergy_cli.engines.terms.summands import SummandIndex
from synergy_cli.methods.base import Axiom, MethodOrder
from synergy_cli.model.structure.terms import FormTerms

BLOCK_SUMMANDS = 2**18
MAX_UNSELECTED_SETS = 2**14
"""Up to this many, all sets are computed whatever the selection, which gives the residual."""
MAX_ACTIVE_FRACTION = 0.7
"""With more of its players active, a row keeps them all, and shares its sets with other rows."""
ROUNDING_FRACTION = 0.5
"""Of the model's rounding error: the error that an exact algorithm may add."""
SMOOTH_GAMES_PER_UNIT, KINKED_GAMES_PER_UNIT, MIN_GAME_COUNT = 48, 28, 1024
FLOPS_PER_CALL, FLOPS_PER_SUMMAND, FLOPS_PER_FACTOR, FLOPS_PER_SET = 6e6, 600, 200, 3

type Solver = Callable[[MethodOrder, SetTable, float], ApproximateValues]
"""(method, sets, atol) → the values."""


class _LayerPart(Part):
    def __init__(self, terms: FormTerms, settings: PartSettings) -> None:
        super().__init__([terms], settings)
        self.terms = terms
        self.features = np.unique(np.concatenate(terms.features)).astype(np.int32)
        selection, set_count = settings.selection, subsets.count_subsets(len(self.features), settings.order)
        is_narrowed = selection.sets is not None or selection.involving is not None
        self.has_all_sets = not is_narrowed or set_count <= MAX_UNSELECTED_SETS
        self._list_sets = lru_cache(8)(self._build_sets)

    def count_values(self, inputs: InputBatch, method_order: MethodOrder) -> int:
        if not self.has_all_sets:
            return self.settings.selection.count_sets(inputs.feature_count, method_order.order)
        return subsets.count_subsets(int(self._count_players(inputs).max()), method_order.order)

    def estimate_cost(self, inputs: InputBatch) -> tuple[float, Array]:
        counts, inverse = np.unique(self._count_players(inputs), return_inverse=True)
        set_count = (
            None if self.has_all_sets else self.settings.selection.count_sets(inputs.feature_count, self.settings.order)
        )
        flops = [
            self.estimate_flops(self.settings, count, len(self.terms), self.is_exact, set_count)
            for count in counts.tolist()
        ]
        return 0, np.array(flops)[inverse]

    @classmethod
    def estimate_flops(
        cls, settings: PartSettings, player_count: int, term_count: int, is_smooth: bool, max_sets: int | None = None
    ) -> float:
        unit_count = term_count * settings.baseline_count
        flops = float(FLOPS_PER_SUMMAND * unit_count * player_count)
        for method_order in settings.method_orders:
            for size in range(1, min(method_order.order, player_count) + 1):
                set_count = min(comb(player_count, size), max_sets or 2**62) * settings.target_count
                is_synergy = method_order.is_synergy_at(size, player_count)
                flops += FLOPS_PER_CALL + cls._estimate_size_flops(
                    unit_count, player_count, set_count, is_synergy, is_smooth
                )
        return flops

    @staticmethod
    @abstractmethod
    def _estimate_size_flops(
        unit_count: int, player_count: int, set_count: int, is_synergy: bool, is_smooth: bool
    ) -> float:
        """Return the FLOPs for the sets of one size."""

    @abstractmethod
    def _create_solver(self, request: Request, weights: Floats, base: Floats, steps: Floats, block: slice) -> Solver:
        """`weights` is [target, unit], `base` [unit] and `steps` [player, unit], for the baselines `block`."""

    def explain_rows(self, request: Request) -> PartResult:
        rows = parallel_map(self._explain_row, [request.take_rows(row) for row in split_range(len(request.inputs), 1)])
        return PartResult([join_set_values(estimates) for estimates in zip(*rows, strict=True)])

    def _explain_row(self, request: Request) -> list[SetValues]:
        players = np.arange(len(self.features))
        if self._count_players(request.inputs)[0] < len(players):
            players = np.flatnonzero(request.inputs.is_active[0].any(axis=0)[self.features])
        method_orders, target_count = self.settings.method_orders, len(request.targets)
        sets = [
            self._list_sets(request.inputs.feature_count, tuple(players.tolist()), item.order) for item in method_orders
        ]
        totals = [[ApproximateValues(np.zeros((target_count, len(table)))) for table in tables] for _, tables in sets]
        blocks = split_range(self.settings.baseline_count, BLOCK_SUMMANDS // self._summands.indices.size)
        row_forms, row_summands = self._summands.compute_summands(request.inputs.rows)
        term_weights, row_values = self.terms.weights[:, request.targets].T, self.terms.apply_activation(row_forms)
        # All targets share one error bound, so each is scaled to unit weights.
        scales, score_change = np.linalg.norm(term_weights, axis=1, keepdims=True), np.zeros(target_count)
        divisors = np.where(scales > 0, scales, 1)
        for block in blocks:
            baselines, baseline_weights = request.get_baselines(block)
            base, summands = self._summands.compute_summands(baselines)
            steps = (row_summands - summands)[:, players].swapaxes(0, 1).reshape(len(players), base.size)
            if not np.isfinite(base.sum() + steps.sum()):
                score_change[:] = np.nan
                break
            weights = (term_weights[:, None] * baseline_weights[:, None]).reshape(target_count, -1)
            score_change += weights @ (row_values - self.terms.apply_activation(base)).ravel()
            solve = self._create_solver(request, weights / divisors, base.ravel(), steps, block)
            for index, (_, tables) in enumerate(sets):
                atols = (
                    ROUNDING_FRACTION
                    * (request.rounding_errors[index][0] / divisors).min(axis=0, where=scales > 0, initial=1)
                    / len(blocks)
                )
                totals[index] = [
                    total + solve(method_orders[index], table, atols[table.size - 1])
                    for total, table in zip(totals[index], tables, strict=True)
                ]
        return [
            self._join_sizes(method_order, members, by_size, scales, score_change)
            for method_order, (members, _), by_size in zip(method_orders, sets, totals, strict=True)
        ]

    def _join_sizes(
        self,
        method_order: MethodOrder,
        members: Ints,
        by_size: list[ApproximateValues],
        scales: Floats,
        score_change: Floats,
    ) -> SetValues:
        """`score_change` [target] is the terms' sum at the row less that at the baselines. NaN makes all values NaN."""
        arrays = [np.broadcast_arrays(item.values, item.errors, np.sqrt(item.variances)) for item in by_size]
        values, errors, sigmas = scales * np.concatenate([np.empty((3, len(score_change), 0)), *arrays], axis=-1)
        values[np.isnan(score_change)] = np.nan
        is_complete = self.has_all_sets and method_order.method.satisfies_axiom(
            Axiom.COMPLETENESS, method_order.order, len(self.features)
        )
        if is_complete and sigmas.any():  # What sampling leaves of the total goes to the sets that it made uncertain.
            shares = sigmas / sigmas.sum(axis=1, keepdims=True).clip(np.finfo(float).tiny)
            corrections = shares * (score_change - values.sum(axis=1))[:, None]
            values, errors = values + corrections, errors + abs(corrections)
        return SetValues(values[None], errors[None], members=members, omitted_sum=0.0 if self.has_all_sets else np.nan)

    def _count_players(self, inputs: InputBatch) -> Ints:
        """Return [row]: the number of features that take part in its games."""
        counts = inputs.is_active.any(axis=1)[:, self.features].sum(axis=1)
        is_compact = self.has_all_sets & (counts <= MAX_ACTIVE_FRACTION * len(self.features))
        return np.where(is_compact, counts, len(self.features))

    def _build_sets(self, feature_count: int, players: tuple[int, ...], order: int) -> tuple[Ints, list[SetTable]]:
        """Return the sets to compute, as members, and as tables of indices in `players`."""
        features = self.features[list(players)]
        if self.has_all_sets:
            tables = [get_complete_table(len(players), size) for size in range(1, min(order, len(players)) + 1)]
            return np.append(features, np.int32(PADDING))[list_members(len(players), order)], tables
        members = self.settings.selection.list_sets(feature_count, order)
        members = members[np.isin(members, [*features, PADDING]).all(axis=1)]
        sizes = count_members(members)
        return members, [
            SetTable(np.searchsorted(features, members[sizes == size, :size])) for size in np.unique(sizes)
        ]

    @cached_property
    def _summands(self) -> SummandIndex:
        return SummandIndex(self.terms.forms, self.features[:, None])


class ProductLayerPart(_LayerPart):
    algorithm = "product"

    @staticmethod
    def _estimate_size_flops(
        unit_count: int, player_count: int, set_count: int, is_synergy: bool, is_smooth: bool
    ) -> float:
        node_count = 1 if is_synergy else 5
        return unit_count * node_count * (FLOPS_PER_FACTOR * player_count + FLOPS_PER_SET * set_count) / 2

    def _create_solver(self, request: Request, weights: Floats, base: Floats, steps: Floats, block: slice) -> Solver:
        games = ProductGameSum.from_exponents(weights, base, steps)
        return lambda method_order, table, atol: ApproximateValues(
            *games.compute_interactions(method_order, table, atol)
        )


class AffineLayerPart(_LayerPart):
    algorithm = "series"
    is_refinable = True

    def __init__(
        self, terms: FormTerms, settings: PartSettings, activation: Activation, is_exact: bool, seed: int
    ) -> None:
        super().__init__(terms, settings)
        self.activation, self.seed = activation, seed
        self.is_exact = is_exact or settings.find_max_coalition_size(len(self.features)) < len(self.features)

    @staticmethod
    def _estimate_size_flops(
        unit_count: int, player_count: int, set_count: int, is_synergy: bool, is_smooth: bool
    ) -> float:
        direct_flops = FLOPS_PER_ACTIVATION * unit_count * set_count
        if is_synergy:
            return direct_flops
        game_flops = (
            (1.2 if is_smooth else 2.6)
            * sqrt(player_count)
            * (FLOPS_PER_FACTOR * player_count + FLOPS_PER_SET * set_count)
        )
        game_count = KINKED_GAMES_PER_UNIT * unit_count
        return game_count * game_flops if is_smooth else max(game_count, MIN_GAME_COUNT) * game_flops + direct_flops

    def _create_solver(self, request: Request, weights: Floats, base: Floats, steps: Floats, block: slice) -> Solver:
        games = AffineGameSum(self.activation, weights, base, steps)
        games_per_unit = SMOOTH_GAMES_PER_UNIT if self.activation.is_smooth else KINKED_GAMES_PER_UNIT
        game_count = int(request.work_factor * max(games_per_unit * len(base), MIN_GAME_COUNT))
        seed = self.seed, int(request.inputs.positions[0]), block.start
        return partial(games.compute_interactions, game_count=game_count, seed=seed)

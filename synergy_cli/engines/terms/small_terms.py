"""Terms of few features, each enumerated over its own features, and all evaluated at once."""

from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats, Ints, Tensors, count_rows, split_range, take_rows
from synergy_cli.core.game import ModelGame
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.members import PADDING, join_members, list_members
from synergy_cli.core.parallel import parallel_map, report_progress
from synergy_cli.core.set_values import SetValues, sum_shared_contributions
from synergy_cli.engines.exact import moebius
from synergy_cli.engines.terms import orthogonal_arrays
from synergy_cli.engines.terms.parts import Part, PartResult, PartSettings, Request, group_by_features
from synergy_cli.engines.terms.summands import SummandIndex
from synergy_cli.methods.base import MethodOrder
from synergy_cli.model.model import Model
from synergy_cli.model.structure.terms import FormTerms, Terms

BLOCK_ELEMENTS, MAX_TABLE_ELEMENTS = 2**17, 2**22
FLOPS_PER_ACTIVATION, FLOPS_PER_TABLE_ENTRY, FLOPS_PER_ELEMENT = 150, 150, 30


class AdditivePart(Part):
    """A term of one feature needs only its values at the row and at the baselines."""

    algorithm = "additive"

    def __init__(self, terms: Terms, settings: PartSettings, term_model: Model) -> None:
        super().__init__([terms], settings)
        self.terms, self.cost = terms, term_model.cost
        term_features = np.concatenate(terms.features).astype(np.int32)
        self.term_order = np.argsort(term_features, kind="stable")
        features, self.feature_starts = np.unique(term_features[self.term_order], return_index=True)
        self.members = features[:, None]

    def count_values(self, inputs: InputBatch, method_order: MethodOrder) -> int:
        return len(self.members)

    def estimate_cost(self, inputs: InputBatch) -> tuple[float, float]:
        return 0, (2 + self.settings.baseline_count / len(inputs)) * self.cost.flops

    def explain_rows(self, request: Request) -> PartResult:
        blocks = map(request.get_baselines, split_range(self.settings.baseline_count, self.cost.batch_size))
        empty = sum(weights @ self.terms.compute_values(baselines) for baselines, weights in blocks)
        weights = self.terms.weights[self.term_order][:, request.targets].T

        def compute_synergies(rows: slice) -> Floats:
            differences = self.terms.compute_values(take_rows(request.inputs.rows, rows)) - empty
            return np.add.reduceat(differences[:, None, self.term_order] * weights, self.feature_starts, axis=-1)

        block_size = min(self.cost.batch_size, MAX_TABLE_ELEMENTS // weights.size)
        synergies = np.concatenate(parallel_map(compute_synergies, split_range(len(request.inputs), block_size)))
        shares = [float(method_order.list_weights(1, 1)[1]) for method_order in self.settings.method_orders]
        return PartResult(
            [SetValues(share * synergies, np.zeros_like(synergies), members=self.members) for share in shares]
        )


class _EnumeratedPart(Part):
    """Terms with the same features are a group, and have one table of coalition values."""

    algorithm = "enumeration"

    def __init__(self, terms: Terms, settings: PartSettings) -> None:
        super().__init__([terms], settings)
        self.terms = terms
        groups = sorted(group_by_features(terms).items(), key=lambda item: len(item[0]))
        self.term_order = np.concatenate([indices for _, indices in groups])
        self.group_starts = np.cumsum([0, *(len(indices) for _, indices in groups[:-1])])
        sizes = dict.fromkeys(len(features) for features, _ in groups)
        self.players = [np.array([group for group, _ in groups if len(group) == size], np.int32) for size in sizes]
        """For each group size, [group, player]."""

    def count_values(self, inputs: InputBatch, method_order: MethodOrder) -> int:
        return sum(
            len(players) * subsets.count_subsets(players.shape[1], method_order.order) for players in self.players
        )

    def _sum_groups(self, values: Floats, targets: Sequence[int]) -> Floats:
        """[..., term] → [..., target, group], with the terms' weights."""
        weights = self.terms.weights[:, targets].T
        if len(self.group_starts) == 1:
            sums: Floats = values @ weights.T
            return sums[..., None]
        weighted: Floats = (values[..., None, :] * weights).take(self.term_order, axis=-1)
        return (
            np.add.reduceat(weighted, self.group_starts, -1) if len(self.group_starts) < len(self.terms) else weighted
        )

    def _distribute_synergies(self, tables: Sequence[Floats]) -> Iterator[Floats]:
        """For each size, [row, target, group, 2ᵐ] → for each method, [row, target, set of each group]."""
        synergies = [moebius.compute_moebius_transform(table.reshape(-1, table.shape[-1])) for table in tables]
        for method_order in self.settings.method_orders:
            by_size = [moebius.distribute_synergies(phi, method_order) for phi in synergies]
            yield np.concatenate([values.reshape(*tables[0].shape[:2], -1) for values in by_size], axis=-1)

    def _join_blocks(self, blocks: Sequence[Sequence[Floats]], calls: int) -> PartResult:
        estimates: list[SetValues] = []
        for members, by_block in zip(self._members, zip(*blocks, strict=True), strict=True):
            values = np.concatenate(by_block)
            estimates.append(sum_shared_contributions(members, values, np.zeros_like(values)))
        return PartResult(estimates, calls)

    @cached_property
    def _members(self) -> list[Ints]:
        """For each method, the sets of each group."""

        def list_sets(players: Ints, order: int) -> Ints:
            local = list_members(players.shape[1], order)
            return np.pad(players, [(0, 0), (0, 1)], constant_values=PADDING)[:, local].reshape(-1, local.shape[1])

        orders = [method_order.order for method_order in self.settings.method_orders]
        return [join_members([list_sets(players, order) for players in self.players]) for order in orders]


class SmallOpaquePart(_EnumeratedPart):
    """Runs the terms' subgraph on the coalitions of an orthogonal array."""

    def __init__(self, terms: Terms, settings: PartSettings, term_model: Model, vectors: Ints) -> None:
        super().__init__(terms, settings)
        self.term_model, self.vectors = term_model, vectors
        self.coalition_count = orthogonal_arrays.count_coalitions(vectors)
        self.call_count = self.coalition_count * settings.baseline_count

    def estimate_cost(self, inputs: InputBatch) -> tuple[float, float]:
        calls = self.call_count
        element_count = inputs.feature_count + len(self.terms) * self.settings.target_count
        entry_count = sum(len(players) << players.shape[1] for players in self.players) * self.settings.target_count
        return calls, calls * (
            self.term_model.cost.flops + FLOPS_PER_ELEMENT * element_count
        ) + FLOPS_PER_TABLE_ENTRY * entry_count

    def explain_rows(self, request: Request) -> PartResult:
        def compute_group_values(tensors: Tensors) -> Floats:
            report_progress(count_rows(tensors))
            return self._sum_groups(self.terms.compute_values(tensors), request.targets)

        inputs, baseline_count, group_count = request.inputs, self.settings.baseline_count, len(self.group_starts)
        column_count = len(request.targets) * group_count
        game = ModelGame(
            inputs, compute_group_values, column_count, self.term_model.noise, self.term_model.cost.batch_size
        )
        pair_count = MAX_TABLE_ELEMENTS // (self.coalition_count * column_count)
        blocks = []
        for rows in split_range(len(inputs), pair_count // baseline_count):
            row_indices = np.arange(rows.start, rows.stop)
            means = np.zeros((len(row_indices), column_count, self.coalition_count))
            for coalitions in split_range(self.coalition_count, MAX_TABLE_ELEMENTS // inputs.feature_count):
                masks = orthogonal_arrays.build_masks(self.vectors, np.arange(coalitions.start, coalitions.stop))
                for baselines in split_range(baseline_count, pair_count):
                    pairs = row_indices[:, None] * baseline_count + np.arange(baselines.start, baselines.stop)
                    values = game.evaluate_coalitions(pairs.ravel(), masks[None]).reshape(*pairs.shape, -1)
                    means[..., coalitions] += (inputs.weights[baselines] @ values).reshape(len(pairs), column_count, -1)
            means = means.reshape(len(row_indices), len(request.targets), -1)
            blocks.append(
                list(self._distribute_synergies([means.take(indices, axis=-1) for indices in self._table_indices]))
            )
        return self._join_blocks(blocks, self.call_count)

    @cached_property
    def _table_indices(self) -> list[Ints]:
        """For each size, [group, 2ᵐ]: indices into a flattened array [group of any size, coalition]."""
        starts = np.cumsum([0, *map(len, self.players)])
        return [
            orthogonal_arrays.locate_states(self.vectors, players)
            + self.coalition_count * (start + np.arange(len(players)))[:, None]
            for start, players in zip(starts, self.players, strict=False)
        ]


class SmallFormPart(_EnumeratedPart):
    """Functions of a form, all with one number of features. A coalition's form is a sum of summands."""

    terms: FormTerms

    def __init__(self, terms: FormTerms, settings: PartSettings) -> None:
        super().__init__(terms, settings)
        self.summands = SummandIndex(terms.forms, np.array(terms.features).T)
        self.player_count = len(terms.features[0])
        self.max_size = settings.find_max_coalition_size(self.player_count)

    def estimate_cost(self, inputs: InputBatch) -> tuple[float, float]:
        return 0, estimate_enumeration_flops(self.settings, self.player_count, len(self.terms))

    def explain_rows(self, request: Request) -> PartResult:
        masks = self._masks
        pair_count = BLOCK_ELEMENTS // (len(masks) * len(self.terms))
        baseline_blocks = split_range(self.settings.baseline_count, pair_count)
        row_blocks = split_range(len(request.inputs), pair_count // self.settings.baseline_count)
        cache_size: int = MAX_TABLE_ELEMENTS // (max(pair_count, 1) * self.summands.indices.size)

        @lru_cache(cache_size)
        def get_baseline_summands(baselines: slice) -> tuple[Floats, Floats]:
            return self.summands.compute_summands(take_rows(request.baselines, baselines))

        def explain_block(rows: slice) -> list[Floats]:
            means = np.zeros((rows.stop - rows.start, len(masks) * len(self.terms)))
            _, row_summands = self.summands.compute_summands(take_rows(request.inputs.rows, rows))
            for baselines in baseline_blocks:
                report_progress()
                base, baseline_summands = get_baseline_summands(baselines)
                arguments = masks @ (row_summands[:, None] - baseline_summands)
                arguments += base[:, None]
                values = self.terms.apply_activation(arguments.reshape(-1, len(self.terms)))
                means += request.inputs.weights[baselines] @ values.reshape(*arguments.shape[:2], -1)
            table = np.moveaxis(self._sum_groups(means.reshape(len(means), len(masks), -1), request.targets), 1, -1)
            if self.max_size == self.player_count:
                return list(self._distribute_synergies([table]))
            phi = subsets.sum_over_subsets(table[..., 1:] - table[..., :1], self.player_count, self.max_size, sign=-1)
            counts = [subsets.count_subsets(self.player_count, item.order) for item in self.settings.method_orders]
            return [phi[..., :count].reshape(*phi.shape[:2], -1) for count in counts]

        return self._join_blocks(parallel_map(explain_block, row_blocks), 0)

    @cached_property
    def _masks(self) -> Floats:
        """[coalition, player]"""
        if self.max_size == self.player_count:
            return (np.arange(2**self.player_count)[:, None] >> np.arange(self.player_count) & 1).astype(float)
        by_size = [subsets.list_subsets(self.player_count, size) for size in range(self.max_size + 1)]
        return np.concatenate([subsets.to_masks(sets, self.player_count) for sets in by_size]).astype(float)


def count_form_coalitions(settings: PartSettings, player_count: int) -> int:
    max_size = settings.find_max_coalition_size(player_count)
    return 1 << player_count if max_size == player_count else 1 + subsets.count_subsets(player_count, max_size)


def estimate_enumeration_flops(settings: PartSettings, player_count: int, term_count: int) -> float:
    table_flops = FLOPS_PER_TABLE_ENTRY * settings.target_count * len(settings.method_orders)
    coalition_flops = (FLOPS_PER_ACTIVATION + player_count) * settings.baseline_count + table_flops
    return float(term_count * count_form_coalitions(settings, player_count) * coalition_flops)

"""One forest against one background. A cost model picks the algorithm for each group of trees and path length."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from math import ceil
from threading import RLock

import numpy as np

from synergy_cli.core.arrays import Floats, Ints, split_range
from synergy_cli.core.forest import Forest
from synergy_cli.core.inputs import FIXED
from synergy_cli.core.members import count_members
from synergy_cli.core.parallel import parallel_map
from synergy_cli.core.selection import Selection
from synergy_cli.core.set_values import EMPTY_SLOT, SetValues, join_set_values
from synergy_cli.engines.tree import path_sets, pattern_join, pattern_tables, row_sets, top_values
from synergy_cli.engines.tree.leaf_weights import GAIN, TOTAL, OutputLayout, Segment, build_scalar_segment
from synergy_cli.engines.tree.set_index import SetIndex
from synergy_cli.engines.tree.term_group import TermGroup
from synergy_cli.engines.tree.traversal import InterventionalTraversal
from synergy_cli.engines.tree.tree_paths import MAX_SLOTS, TreePaths, transpose_split_values
from synergy_cli.methods.base import Axiom, MethodOrder
from synergy_cli.methods.coalition_weights import compute_error_amplification

CACHE_BYTES = 2**26
MAX_BLOCK_ROWS = 4096
MAX_ACCUMULATOR_FLOATS = 3 * 2**22
MAX_BLOCK_CODES = 2**25
GROUP_NODES, FEW_ROWS_GROUP_NODES = 2**13, 2**16
FEW_ROWS = 32
"""Up to this many rows and baselines, numpy's call overhead matters more than the cache, so groups are larger."""
UNBUFFERED_ROWS = 512
"""numpy copies broadcast operands if their last axis is shorter than its buffer, which costs 10% of the time."""
MAX_STRIPES = 4
"""The groups of one block of rows are divided among this many accumulators, so that threads can share it."""
MIN_STRIPE_FLOPS = 2e8
MIN_TABLE_PAIRS = 64
"""With fewer row-baseline pairs, tables never repay their construction."""
ALWAYS_DENSE_SETS = 2**12
MAX_REPEATS_PER_SET = 4
"""If the paths hold each set this often on average, nearly all sets occur, and listing them saves nothing."""
SMALL_FOREST_NODES = 2**16
FLOPS_PER_VISIT, TRAVERSAL_CALL_FLOPS = 600, 2e7
FLOPS_PER_CODE, FLOPS_PER_BASELINE_CODE, FLOPS_PER_NODE, FLOPS_PER_OUTPUT = 16, 80, 4000, 30
"""All FLOPs of this package are measured times on the `trees` benchmark, at 17 for a nanosecond."""
TRANSPOSE_BLOCK_ELEMENTS = 2**14
"""Transposed at once, so that they stay in the cache."""
MAX_ROUNDING_PLAYERS = 32
UNLISTED_VALUE_COUNT, UNLISTED_COST_FACTOR = 2**15, 8


@dataclass(frozen=True)
class ForestValues:
    """The values of some rows, without the model's constant offset."""

    set_values: SetValues
    """[row, slot]. `errors` is per standard deviation of the model's rounding, which `max_omitted` leaves out."""
    baseline_prediction: Floats
    prediction: Floats
    max_amplification: float
    """The largest of `errors` over all sets."""

    def scale_errors(self, sigma: Floats) -> SetValues:
        """Return `set_values` for a rounding with the standard deviation `sigma` [row]."""
        bound = self.set_values.max_omitted
        bound = bound + (bound > 0) * sigma * self.max_amplification
        return replace(self.set_values, errors=sigma[:, None] * self.set_values.errors, max_omitted=bound)


class ForestExplainer:
    """Thread-safe. What depends only on the baselines is cached, which changes no value."""

    def __init__(
        self,
        forest: Forest,
        column_features: Ints,
        feature_count: int,
        baselines: Floats,
        weights: Floats,
        cache_bytes: float = CACHE_BYTES,
    ) -> None:
        """`column_features` gives each column's feature, or FIXED. `baselines` is [baseline, column]."""
        self.forest, self.feature_count, self.weights = forest, feature_count, weights
        self.traversal = InterventionalTraversal.from_forest(forest, column_features)
        self.baselines = forest.split_features(baselines)
        self._used_features = np.setdiff1d(self.traversal.feature_index, [FIXED])
        self._has_fixed_splits = FIXED in self.traversal.feature_index
        self._remaining_cache_bytes = cache_bytes
        self._layouts: dict[tuple[MethodOrder, Selection], tuple[OutputLayout, Floats]] = {}
        self._max_amplifications: dict[OutputLayout, float] = {}
        self._tree_groups: dict[int, list[Ints]] = {}
        self._term_groups: dict[tuple[OutputLayout, int, int], TermGroup] = {}
        self._lock = RLock()

    def count_values(self, method_order: MethodOrder, selection: Selection) -> int:
        """Return the values of one row: a bound, or an estimate if each row finds its own sets."""
        layout = self._get_layout(method_order, selection)[0]
        set_count = len(layout.index.members) if layout.is_listed else UNLISTED_VALUE_COUNT
        return min(set_count, top_values.MIN_SETS_PER_SELECTED * (selection.top or set_count))

    def count_block_rows(self, method_order: MethodOrder, selection: Selection) -> int:
        """Return how many rows are computed at once. Fewer cost more each."""
        layout = self._get_layout(method_order, selection)[0]
        if not layout.is_listed:
            return 1
        limits = MAX_ACCUMULATOR_FLOATS // layout.output_count, MAX_BLOCK_CODES // self._max_node_count
        return max(min(MAX_BLOCK_ROWS, self.forest.split_features.max_batch_size, *limits), 1)

    def estimate_traversal_flops(self, size_count: int = 0) -> float:
        """Return the FLOPs to traverse all trees for one row, with sets of `size_count` sizes."""
        return self._visit_count * len(self.weights) * FLOPS_PER_VISIT * max(1, 0.6 + 0.6 * size_count)

    def estimate_flops(self, method_order: MethodOrder, selection: Selection) -> float:
        """Return the approximate FLOPs for one row of a full block."""
        layout = self._get_layout(method_order, selection)[0]
        if not layout.is_listed:
            return UNLISTED_COST_FACTOR * self.estimate_traversal_flops(len(layout.segments))
        split_counts = self.traversal.split_counts
        slot_counts = np.minimum(np.arange(len(split_counts)) + 1, min(len(self._used_features) + 1, MAX_SLOTS))
        entry_flops = (
            pattern_tables.FLOPS_PER_LOOKUP * 2.0**slot_counts / self.count_block_rows(method_order, selection)
        )
        lookup_counts = split_counts * layout.count_leaf_outputs(MAX_SLOTS)[slot_counts] / 2
        table_flops = float(lookup_counts @ (pattern_tables.FLOPS_PER_LOOKUP + entry_flops))
        join_flops = self.estimate_traversal_flops(len(layout.segments))
        return min(table_flops, join_flops) + FLOPS_PER_CODE * self._node_count + FLOPS_PER_OUTPUT * layout.output_count

    def explain(self, columns: Floats, method_order: MethodOrder, selection: Selection) -> ForestValues:
        """Return the values of the rows `columns` [row, column]. A selected set without a slot is 0 or below `top`."""
        layout, amplifications = self._get_layout(method_order, selection)
        members = layout.index.members
        is_shared = layout.is_listed and self.count_values(method_order, selection) == len(members)
        values = np.empty((len(columns), len(members) if is_shared else 0))
        empty, full, total = np.empty((3, len(columns)))
        has_omitted = selection.has_filter or not is_shared

        def explain_rows(rows: slice) -> SetValues | None:
            split_values, part = self.forest.split_features(columns[rows]), None
            if layout.is_listed:
                sums = self._compute_sums(split_values, method_order, selection)
                set_sums = sums[: len(members)]
            else:
                sums = np.zeros((layout.output_count, 1))
                part, set_sums = self._explain_unlisted(sums, split_values, method_order, selection)
            if is_shared and not has_omitted and self._is_complete(method_order) and not self._has_fixed_splits:
                full[rows] = self._baseline_prediction + set_sums.sum(axis=0)
            else:
                full[rows] = self.forest.predict(split_values)
            empty[rows] = full[rows] - sums[GAIN] if self._has_fixed_splits else self._baseline_prediction
            if self._is_complete(method_order):
                total[rows] = full[rows] - empty[rows]
            elif has_omitted:
                total[rows] = sums[TOTAL] if selection.has_filter else set_sums.sum(axis=0)
            if is_shared:
                for block in split_range(len(members), max(TRANSPOSE_BLOCK_ELEMENTS // len(split_values), 16)):
                    values[rows, block] = set_sums[block].T
            elif layout.is_listed:
                top, set_indices, bound = top_values.select_top_values(set_sums, selection.top or 0)
                errors = np.where(set_indices == EMPTY_SLOT, 0, amplifications[set_indices])
                part = SetValues(top, errors, members=members, set_indices=set_indices, max_omitted=bound)
            return part

        block_count = ceil(len(columns) / self.count_block_rows(method_order, selection))
        block_count += block_count > 1 and block_count % 2  # an odd count would leave a thread idle
        parts = parallel_map(explain_rows, split_range(len(columns), ceil(len(columns) / block_count)))
        if is_shared:
            set_values = SetValues(values, np.broadcast_to(amplifications, values.shape), members=members)
        else:
            set_values = join_set_values([part for part in parts if part])
        if has_omitted:
            set_values.omitted_sum = total - set_values.values.sum(axis=1)
        return ForestValues(set_values, empty, full, self._max_amplifications[layout])

    def _explain_unlisted(
        self, sums: Floats, split_values: Floats, method_order: MethodOrder, selection: Selection
    ) -> tuple[SetValues, Floats]:
        """Return the selected sets of a single row, and [1, 1]: the sum of all that match the filter."""
        layout = self._get_layout(method_order, selection)[0]

        def iter_contributions() -> row_sets.Contributions:
            sums[:] = 0
            items = self.traversal.iter_contributions(sums, layout, split_values, self.baselines, self.weights)
            return (item[1:] for item in items)

        members, values, bound, total = row_sets.select_row_sets(
            iter_contributions, selection, layout.index.feature_keys
        )
        errors = self._list_size_amplifications(method_order, layout)[count_members(members)]
        return SetValues(values[None], errors[None], members=members, max_omitted=bound), np.full((1, 1), total)

    def _compute_sums(self, split_values: Floats, method_order: MethodOrder, selection: Selection) -> Floats:
        """Return [output, row]."""
        layout, row_count = self._get_layout(method_order, selection)[0], len(split_values)
        group_nodes = FEW_ROWS_GROUP_NODES if max(row_count, len(self.weights)) <= FEW_ROWS else GROUP_NODES
        groups = self._get_tree_groups(group_nodes) if layout.segments else []
        by_feature = transpose_split_values(split_values)
        is_traversed = bool(groups) and self._should_traverse(layout, group_nodes, by_feature)

        def sum_groups(group_indices: range) -> Floats:
            sums, traversed = np.zeros((layout.output_count, row_count)), []
            for index in group_indices:
                if not is_traversed and (group := self._get_term_group(layout, group_nodes, index)):
                    _add_pattern_values(sums, group, by_feature, row_count * len(self.weights) >= MIN_TABLE_PAIRS)
                else:
                    traversed.append(groups[index])
            if traversed:
                traversal = self.traversal.select_trees(np.concatenate(traversed))
                traversal.add_values(sums, layout, split_values, self.baselines, self.weights)
            return sums

        stripe_count = min(MAX_STRIPES, len(groups), MAX_ACCUMULATOR_FLOATS // (layout.output_count * row_count))
        if stripe_count < 2 or row_count * self.estimate_flops(method_order, selection) < MIN_STRIPE_FLOPS:
            stripe_count = 1
        sums, *others = parallel_map(sum_groups, [range(i, len(groups), stripe_count) for i in range(stripe_count)])
        for other in others:
            sums += other
        return sums

    def _should_traverse(self, layout: OutputLayout, group_nodes: int, rows: Floats) -> bool:
        """Compare the costs on the middle group of trees. `rows` is [split feature, row]."""
        row_count, baseline_count = rows.shape[1], len(self.weights)
        # A small forest's terms are cached, so they cost nothing from the second call on.
        node_flops = (
            FLOPS_PER_NODE + FLOPS_PER_BASELINE_CODE * baseline_count if self._node_count > SMALL_FOREST_NODES else 0
        )
        pattern_flops = self._node_count * (node_flops + FLOPS_PER_CODE * row_count)
        traversal_flops = TRAVERSAL_CALL_FLOPS + row_count * self.estimate_traversal_flops(len(layout.segments))
        if traversal_flops < pattern_flops or row_count * baseline_count < MIN_TABLE_PAIRS:
            return bool(traversal_flops < pattern_flops)
        groups = self._get_tree_groups(group_nodes)
        if not (group := self._get_term_group(layout, group_nodes, len(groups) // 2)):
            return True
        codes = group.paths.compute_codes(rows[:, :: row_count // pattern_join.SAMPLE_ROWS + 1])
        table_flops = pattern_tables.estimate_table_flops(group, row_count)
        scale = self._visit_count / self.traversal.visit_counts[groups[len(groups) // 2]].sum()
        for patterns in group.iter_patterns():
            join_flops = pattern_join.estimate_join_flops(group, patterns, codes, row_count)
            pattern_flops += scale * np.minimum(table_flops, join_flops).sum()
        return bool(traversal_flops < pattern_flops)

    def _get_layout(self, method_order: MethodOrder, selection: Selection) -> tuple[OutputLayout, Floats]:
        """Return the layout, and [set]: its error per standard deviation of rounding."""
        with self._lock:
            if (key := (method_order, selection)) not in self._layouts:
                layout = self._build_layout(method_order, replace(selection, top=None))
                self._max_amplifications[layout] = float(self._list_size_amplifications(method_order, layout).max())
                self._layouts[key] = layout, self._compute_amplifications(method_order, layout)
            return self._layouts[key]

    def _build_layout(self, method_order: MethodOrder, selection: Selection) -> OutputLayout:
        order, split_counts = method_order.order, self.traversal.split_counts.tolist()
        sizes: Sequence[int] = range(selection.min_size, min(order, len(split_counts), len(self._used_features)) + 1)
        if selection.sets is not None:
            sizes = sorted({len(members) for members in selection.sets}.intersection(sizes))
        max_dense_count = min(path_sets.count_path_sets(split_counts, sizes) // MAX_REPEATS_PER_SET, path_sets.MAX_SETS)
        if selection.sets is not None or selection.count_sets(self.feature_count, order) <= max(
            max_dense_count, ALWAYS_DENSE_SETS
        ):
            index, is_listed = path_sets.index_selected_sets(selection, self.feature_count, order), True
        else:
            groups = self._get_tree_groups(FEW_ROWS_GROUP_NODES)
            members = path_sets.list_path_sets(lambda: map(self._build_paths, groups), selection, sizes)
            is_listed = members is not None
            index = SetIndex(np.empty((0, 1), np.int32) if members is None else members, self.feature_count)
        scalar_indices = [GAIN] if self._has_fixed_splits else []
        if selection.has_filter and not self._is_complete(method_order):
            scalar_indices.append(TOTAL)
        scalars = (build_scalar_segment(method_order, index) for index in scalar_indices)
        return OutputLayout(index, (*scalars, *(Segment(method_order, size) for size in sizes)), selection, is_listed)

    def _is_complete(self, method_order: MethodOrder) -> bool:
        return method_order.method.satisfies_axiom(Axiom.COMPLETENESS, method_order.order, self.feature_count)

    def _list_size_amplifications(self, method_order: MethodOrder, layout: OutputLayout) -> Floats:
        """Return [set size]: the error per standard deviation of rounding."""
        player_count = min(len(self._used_features), MAX_ROUNDING_PLAYERS)
        max_size = min(
            max([layout.index.members.shape[1], *(item.size for item in layout.segments)]), method_order.order
        )
        sizes = range(1, max_size + 1)
        return np.array(
            [0, *(compute_error_amplification(method_order, size, max(size, player_count)) for size in sizes)]
        )

    def _compute_amplifications(self, method_order: MethodOrder, layout: OutputLayout) -> Floats:
        """Return [set]. A set with a feature that no tree uses has the error 0."""
        is_used = np.append(np.isin(np.arange(self.feature_count), self._used_features), True)
        amplifications: Floats = self._list_size_amplifications(method_order, layout)[
            count_members(layout.index.members)
        ]
        for column in layout.index.members.T:
            amplifications *= is_used[column]
        return amplifications

    def _get_tree_groups(self, group_nodes: int) -> list[Ints]:
        """Return the trees that have a split, in groups of about `group_nodes` nodes."""
        if group_nodes not in self._tree_groups:
            trees = np.flatnonzero(self.forest.roots < self.forest.split_count)
            starts = np.flatnonzero(np.diff(np.cumsum(self.traversal.node_counts[trees]) // group_nodes)) + 1
            self._tree_groups[group_nodes] = np.split(trees, starts) if len(trees) else []
        return self._tree_groups[group_nodes]

    def _build_paths(self, trees: Ints) -> TreePaths:
        return TreePaths(replace(self.forest, roots=self.forest.roots[trees]), self.traversal.feature_index)

    def _get_term_group(self, layout: OutputLayout, group_nodes: int, index: int) -> TermGroup | None:
        """Return None if a path has too many features for a failure code."""
        if group := self._term_groups.get(key := (layout, group_nodes, index)):
            return group
        paths = self._build_paths(self._get_tree_groups(group_nodes)[index])
        if paths.features.shape[1] > MAX_SLOTS:
            return None
        group = TermGroup(paths, layout, self._baselines_by_feature, self.weights)
        with self._lock:
            if is_cached := (size := group.estimate_bytes()) <= self._remaining_cache_bytes:
                self._remaining_cache_bytes -= size
        if is_cached:
            group.patterns = list(group.iter_patterns())
            self._term_groups[key] = group
        return group

    @cached_property
    def _baselines_by_feature(self) -> Floats:
        return transpose_split_values(self.baselines)

    @cached_property
    def _baseline_prediction(self) -> float:
        return float(self.weights @ self.forest.predict(self.baselines))

    @cached_property
    def _node_count(self) -> float:
        return float(self.traversal.node_counts.sum())

    @cached_property
    def _max_node_count(self) -> int:
        return int(self.traversal.node_counts.max(initial=1))

    @cached_property
    def _visit_count(self) -> float:
        return float(self.traversal.visit_counts.sum())


@np.errstate()  # restores the buffer size
def _add_pattern_values(sums: Floats, group: TermGroup, rows: Floats, may_use_tables: bool) -> None:
    """Tabulate the terms of each slot count or join them, whichever costs less. `rows` is [split feature, row]."""
    if not len(group.slot_count):
        return
    if rows.shape[1] >= UNBUFFERED_ROWS:
        np.setbufsize(UNBUFFERED_ROWS)
    codes = group.paths.compute_codes(rows)
    for patterns in group.iter_patterns():
        if may_use_tables:
            table_flops = pattern_tables.estimate_table_flops(group, rows.shape[1])
            is_tabulated = table_flops < pattern_join.estimate_join_flops(group, patterns, codes, rows.shape[1])
            for slot_count in np.flatnonzero(is_tabulated).tolist():
                pattern_tables.add_table_values(sums, group, patterns, codes, slot_count)
            if is_tabulated.any():
                patterns = patterns.select_entries(np.flatnonzero(~is_tabulated[group.slot_count].take(patterns.term)))
        pattern_join.add_joined_values(sums, group, patterns, codes)

"""Interventional TreeSHAP's traversal: descend with a row and a baseline at once, and fork where they diverge.

A *branch* is one such descent. Only the leaves that some coalition reaches are visited, so any depth is feasible.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from math import comb

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Array, Floats, Ints, split_range
from synergy_cli.core.forest import TRAVERSAL_BLOCK_SIZE, Forest
from synergy_cli.core.inputs import FIXED
from synergy_cli.core.parallel import report_progress
from synergy_cli.engines.tree.leaf_weights import OutputLayout, Segment, compute_leaf_weights
from synergy_cli.engines.tree.row_sets import validate_set_count

BRANCHING_FACTOR = 1.3
"""The growth in the branch count at each level, if three splits in ten fork."""
MAX_BLOCK_VISITS = 2**20
"""Node visits in one vectorized block."""
MAX_CHOICES = 2**23
MAX_BLOCK_PAIRS = 1024
"""Row-baseline pairs that traverse a few trees together, whose nodes then stay in the cache."""
ROW, BASELINE, UNDECIDED = 0, 1, 2


@dataclass(frozen=True)
class Frontier:
    """The branches with equal fork counts, each advanced to its leaf or its next fork.

    The next frontier has the branches that then follow the row, and after them those that follow the baseline.
    """

    pair_index: Ints
    """[branch]"""
    choices: Ints
    """[previous fork, branch]: 2 · feature + ROW or BASELINE, whichever it followed."""
    end_node: Ints
    """[branch]"""
    forks: Ints
    """The indices of the branches that end at a split."""


@dataclass(frozen=True)
class InterventionalTraversal:
    forest: Forest
    feature_index: Ints
    """[split], or FIXED."""
    node_counts: Floats
    """[tree]: a shared node counts once for each path to it."""
    visit_counts: Floats
    """[tree]: the approximate number of nodes that one row-baseline pair visits."""
    split_counts: Ints
    """[depth], in the whole forest."""

    @classmethod
    def from_forest(cls, forest: Forest, column_features: Ints) -> InterventionalTraversal:
        """`column_features` gives each column's feature, or FIXED."""
        counts = [np.bincount(trees, minlength=len(forest.roots)) for _, trees in forest.iter_levels()]
        depth_counts = np.reshape(counts, (len(counts), len(forest.roots))).astype(float)
        node_counts = depth_counts.sum(axis=0)
        path_lengths = 2 + np.arange(len(counts)) @ depth_counts / node_counts
        visit_counts = (BRANCHING_FACTOR ** path_lengths.clip(max=100) - 1) / (BRANCHING_FACTOR - 1)
        features = column_features[forest.split_features.source_columns].astype(np.int32)
        visit_counts, split_counts = (
            np.minimum(visit_counts, node_counts),
            depth_counts[1:].sum(axis=1).astype(int) // 2,
        )
        return cls(forest, features[forest.split_feature_index], node_counts, visit_counts, split_counts)

    def select_trees(self, trees: Array | slice) -> InterventionalTraversal:
        forest = replace(self.forest, roots=self.forest.roots[trees])
        return replace(self, forest=forest, node_counts=self.node_counts[trees], visit_counts=self.visit_counts[trees])

    def add_values(self, sums: Floats, layout: OutputLayout, rows: Floats, baselines: Floats, weights: Floats) -> None:
        """Add the trees' contributions to `sums` [output, row]. `rows` and `baselines` are split values."""
        for row, members, contributions in self.iter_contributions(sums, layout, rows, baselines, weights):
            keys = layout.index.feature_keys.take(members).sum(axis=0)
            output_index = layout.index.find_sets(keys, layout.selection.has_filter)
            np.add.at(sums.reshape(-1), (output_index * sums.shape[1] + row).ravel(), contributions.ravel())

    def iter_contributions(
        self, sums: Floats, layout: OutputLayout, rows: Floats, baselines: Floats, weights: Floats
    ) -> Iterator[tuple[Ints, Ints, Floats]]:
        """Yield rows [fork], members [size, set, fork] and contributions [set, fork]. Add size 0 to `sums`."""
        pair_count = len(rows) * len(baselines)
        for block in split_range(pair_count, min(MAX_BLOCK_PAIRS, self.forest.split_features.max_batch_size)):
            row, baseline = np.divmod(np.arange(block.start, block.stop), len(baselines))
            weight = weights[baseline]
            for frontiers in self.iter_frontiers(rows[row], baselines[baseline]):
                validate_set_count(sum(comb(len(frontiers) - 1, segment.size) for segment in layout.segments))
                leaf_values = [self.forest.values.take(f.end_node) * weight.take(f.pair_index) for f in frontiers]
                absent_counts = [(frontier.choices & BASELINE).sum(axis=0) for frontier in frontiers]
                for segment in layout.segments:
                    if segment.size:
                        for frontier, by_fork in _iter_fork_sums(frontiers, leaf_values, absent_counts, segment):
                            yield from self._expand_forks(row, frontier, by_fork, layout.selection.involving)
                        continue
                    for frontier, values, count in zip(frontiers, leaf_values, absent_counts, strict=True):
                        contributions = compute_leaf_weights(segment, len(frontier.choices))[0].take(count) * values
                        np.add.at(sums[segment.scalar_index], row.take(frontier.pair_index), contributions)

    def iter_frontiers(self, rows: Floats, baselines: Floats) -> Iterator[list[Frontier]]:
        """Yield the frontiers of the split values `rows` and `baselines` [pair, split feature], by trees."""
        # Packed as a complex number, both split values are fetched by one `take`.
        paired_values = np.stack([rows, baselines], axis=-1).view(complex)[..., 0]
        starts = np.flatnonzero(np.diff(np.cumsum(self.visit_counts) * len(rows) // MAX_BLOCK_VISITS)) + 1
        groups = np.split(self.forest.roots, starts) if len(self.visit_counts) else []
        pending = [(roots.repeat(len(rows)), np.tile(np.arange(len(rows)), len(roots))) for roots in groups]
        while pending:
            report_progress()
            node, pair_index = pending.pop()
            if frontiers := self._expand_frontiers(paired_values, node, pair_index):
                yield frontiers
            else:
                pending += zip(np.array_split(node, 2), np.array_split(pair_index, 2), strict=True)

    def _expand_frontiers(self, paired_values: Array, node: Ints, pair_index: Ints) -> list[Frontier] | None:
        """Return None if the frontiers exceed MAX_CHOICES, so that the caller halves the block."""
        forest, frontiers = self.forest, list[Frontier]()
        choices: Ints = np.empty((0, len(node)), np.int32)
        capacity = MAX_CHOICES if len(node) > 1 else np.inf
        while len(node):
            if (capacity := capacity - choices.size - 4 * len(node)) < 0:
                return None
            offset = pair_index * paired_values.shape[1]
            end_node = self._descend_to_fork(paired_values, node, offset, choices)
            forks = np.flatnonzero(end_node < forest.split_count)
            frontiers.append(Frontier(pair_index, choices, end_node, forks))
            split = end_node.take(forks)
            split_values = paired_values.take(offset.take(forks) + forest.split_feature_index.take(split)).real
            row_side = 2 * split + (split_values > forest.threshold.take(split))
            node = forest.children.take(np.concatenate([row_side, row_side ^ 1]))
            choice = 2 * self.feature_index.take(split) + np.array([[ROW], [BASELINE]], np.int32)
            choices = np.concatenate([np.tile(choices.take(forks, axis=1), 2), choice.reshape(1, -1)])
            pair_index = np.tile(pair_index.take(forks), 2)
        return frontiers

    def _descend_to_fork(self, paired_values: Array, node: Ints, offset: Ints, choices: Ints) -> Ints:
        """Return [branch]: its leaf, or the first diverging split whose feature is not in `choices`."""
        forest, end_node = self.forest, node.copy()
        active = (node < forest.split_count).nonzero()[0]
        node, offset = node.take(active), offset.take(active)
        while len(active):
            split_values = paired_values.take(forest.split_feature_index.take(node) + offset)
            threshold = forest.threshold.take(node)
            side = split_values.real > threshold
            diverging = (side != (split_values.imag > threshold)).nonzero()[0]
            split = node.take(diverging)
            feature_index = self.feature_index.take(split)
            choice = (choices.take(active.take(diverging), axis=1) ^ 2 * feature_index).min(axis=0, initial=UNDECIDED)
            choice[feature_index == FIXED] = ROW
            side[diverging.compress(choice == BASELINE)] ^= True
            node += node
            node = forest.children.take(node + side)
            is_active = node < forest.split_count
            is_new = choice == UNDECIDED
            forks = diverging.compress(is_new)
            node[forks], is_active[forks] = split.compress(is_new), False
            end_node[active] = node
            unfinished = is_active.nonzero()[0]
            node, offset, active = node.take(unfinished), offset.take(unfinished), active.take(unfinished)
        return end_node

    def _expand_forks(
        self, row: Ints, frontier: Frontier, by_fork: Floats, involving: tuple[int, ...] | None
    ) -> Iterator[tuple[Ints, Ints, Floats]]:
        """Yield each set of a fork's feature and a subset of the features of earlier forks, with its contribution."""
        feature_index = self.feature_index.take(frontier.end_node.take(frontier.forks))
        row = row.take(frontier.pair_index.take(frontier.forks))
        choices = frontier.choices.take(frontier.forks, axis=1)
        if involving is not None:
            is_involved = np.isin(feature_index, involving) | np.isin(choices >> 1, involving).any(axis=0)
            row, feature_index, choices = (array[..., is_involved] for array in (row, feature_index, choices))
            by_fork = by_fork[..., is_involved]
        if not (count := len(row)):
            return
        other_members = subsets.list_subsets(len(choices), len(by_fork) - 1)
        for block in split_range(len(other_members), 2 * TRAVERSAL_BLOCK_SIZE // count):
            subset_choices = choices[other_members[block].T]
            members = np.empty((len(by_fork), *subset_choices.shape[1:]), np.int32)
            members[:-1], members[-1] = subset_choices >> 1, feature_index
            yield row, members, by_fork.take((subset_choices & BASELINE).sum(axis=0) * count + np.arange(count))


def _iter_fork_sums(
    frontiers: list[Frontier], leaf_values: list[Floats], absent_counts: list[Ints], segment: Segment
) -> Iterator[tuple[Frontier, Floats]]:
    """Yield each frontier with [j, fork]: the sum over the fork's leaves for a set with j other members in B.

    The fork's feature is the set's last on the path. Summing bottom-up updates each set once, not once per leaf.
    """
    size = segment.size
    subtree_sums: Floats = np.empty((size + 1, 0))
    for player_count in range(len(frontiers) - 1, size - 2, -1):
        frontier = frontiers[player_count]
        row_side, baseline_side = np.split(subtree_sums, 2, axis=1)
        if len(frontier.forks):
            yield frontier, row_side[:-1] + baseline_side[1:]
        if player_count >= size:
            leaf_weights = compute_leaf_weights(segment, player_count)
            subtree_sums = leaf_weights.take(absent_counts[player_count], axis=1) * leaf_values[player_count]
            for sums, merged in zip(subtree_sums, row_side + baseline_side, strict=True):
                sums[frontier.forks] = merged

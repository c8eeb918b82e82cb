"""Exact components of a sum of trees, in time linear in the rows plus the baselines.

A tree is a constant plus, for each split, a step times the product of the conditions on the path to its second
child. Under a coalition, a condition reads the row or the baseline. So the mean over the background factorizes
into a conjunction on the row and a count of baselines, and both are operations on bitsets.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, product
from math import comb
from threading import Lock

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, Tensors, count_rows, split_range, take_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.forest import Forest
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.core.parallel import parallel_map, report_progress
from synergy_cli.decomposition.bitset_sums import SPAN_WORDS, ConjunctionSums, intersect_bitsets
from synergy_cli.decomposition.components import GROUP_COUNT, Components, Design, Evaluator, shuffle_indices
from synergy_cli.decomposition.path_conditions import ALWAYS_TRUE, UNUSED, WORD_BITS, PathConditions
from synergy_cli.decomposition.set_family import SetFamily
from synergy_cli.engines.base import EngineContext
from synergy_cli.engines.tree.engine import TreeEngine
from synergy_cli.model.model import MISMATCH_SIGMAS
from synergy_cli.model.structure.element_features import MIXED

MAX_INCIDENCES = 2**22
"""The (path, set on it) pairs of all targets. Deeper forests are cheaper to call on drawn baselines."""
MAX_SLOTS = 38
"""A path's index and a mask of its slots share an int64."""
BLOCK_TERMS = 2**17
MAX_BACKGROUND_WORDS = 96
BOUND_BASELINES = 1024
VALIDATION_ROWS = 4096
FLOPS_PER_TERM = 10


@dataclass(frozen=True)
class _Incidences:
    """Sets of one size, each on a path that has all its features."""

    paths: Ints
    slots: Ints
    """[incidence, member], ascending."""
    sets: Ints

    def select_items(self, indices: Array | slice) -> _Incidences:
        return _Incidences(self.paths[indices], self.slots[indices], self.sets[indices])


class _Paths:
    """A forest's paths that have a step. A *key* is a path's index and the mask of the slots that read the row."""

    def __init__(self, forest: Forest, column_features: Ints) -> None:
        split_features = column_features[forest.split_features.source_columns[forest.split_feature_index]]
        self.forest = forest
        self.conditions = paths = PathConditions(forest, split_features)
        values = forest.values[paths.node]
        for parents in reversed(paths.levels):
            values[parents] = values[paths.first_child[parents]]
        self.constant = values[: len(forest.roots)].sum()
        children = paths.first_child[paths.split_paths] + 1
        children = children[values[children] != values[children - 1]]
        self.steps = values[children] - values[children - 1]
        features, bitsets = paths.features[children], paths.bitset_index[children]
        is_fixed = features == FIXED
        self.fixed_bitsets = np.where(is_fixed, bitsets, ALWAYS_TRUE).max(axis=1)
        features[is_fixed], bitsets[is_fixed] = UNUSED, ALWAYS_TRUE
        self.slot_counts = (features != UNUSED).sum(axis=1)
        self.width = int(self.slot_counts.max(initial=1))
        order = features.argsort(axis=1)[:, : self.width]
        self.features, self.bitsets = (np.take_along_axis(array, order, axis=1) for array in (features, bitsets))

    def count_incidences(self, order: int) -> int:
        histogram = enumerate(np.bincount(self.slot_counts).tolist())
        return sum(count * comb(slots, size) for slots, count in histogram for size in range(1, order + 1))

    def list_roots(self) -> _Incidences:
        """Return the empty set on every path."""
        count = len(self.steps)
        return _Incidences(np.arange(count), np.empty((count, 0), np.int64), np.zeros(count, np.int64))

    def extend_sets(self, incidences: _Incidences, feature_count: int) -> _Incidences:
        """Add each later slot. The new `sets` are codes: the old set · `feature_count` + the added feature."""
        last = incidences.slots.max(axis=1, initial=-1)[:, None]
        slots = np.arange(self.width)
        index, slot = np.nonzero((slots > last) & (slots < self.slot_counts[incidences.paths, None]))
        paths = incidences.paths[index]
        codes = incidences.sets[index] * feature_count + self.features[paths, slot]
        return _Incidences(paths, np.column_stack([incidences.slots[index], slot]), codes)

    def build_keys(self, paths: Ints, slots: Ints) -> Ints:
        keys: Ints = paths << self.width | (1 << slots).sum(axis=1)
        return keys

    def select_conditions(self, keys: Ints, reads_row: bool) -> Ints:
        """Return [key, slot]: the bitsets of the conditions that read the row, or of those that read the baseline."""
        paths, is_set = keys >> self.width, (keys[:, None] >> np.arange(self.width) & 1).astype(bool)
        conditions = np.where(is_set == reads_row, self.bitsets[paths], ALWAYS_TRUE)
        return np.column_stack([conditions, self.fixed_bitsets[paths]]) if reads_row else conditions

    def evaluate_conditions(self, columns: Floats) -> Array:
        """[row, column] → [bitset, word]"""
        return self.conditions.evaluate(self.forest.split_features(columns))

    def add_counts(self, counts: Array, keys: Ints, columns: Floats, groups: Ints) -> None:
        """Add to `counts` [key, group] the baselines that meet each key's conditions.

        `groups` is [word, bit]: the group of each row of `columns`, which is the same in a word, or −1 for padding.
        """
        bitsets = self.evaluate_conditions(columns)
        bitsets &= np.packbits(groups >= 0).view(np.uint64)
        group_range = slice(groups[0, 0], groups[-1, 0] + 1)
        is_in_group = (groups[:, :1] == np.arange(counts.shape[1])[group_range]).astype(np.float32)

        def count_block(block: slice) -> None:
            conditions, block_counts = self.select_conditions(keys[block], False), counts[block, group_range]
            for span in split_range(len(conditions), SPAN_WORDS // len(groups)):
                word_counts = np.bitwise_count(intersect_bitsets(bitsets, conditions[span])).astype(np.float32)
                block_counts[span] += (word_counts @ is_in_group).astype(counts.dtype)
            report_progress()

        parallel_map(count_block, split_range(len(keys), BLOCK_TERMS // 8))


class _TermBuilder:
    """Expands one forest's components into terms, block by block, so that memory stays bounded."""

    def __init__(self, paths: _Paths, design: Design) -> None:
        self.paths, self.design = paths, design
        family = design.family
        levels = list(_iter_incidences(paths, family))
        keys = [paths.build_keys(level.paths, level.slots) for level in levels]
        self.blocks = [block for level in levels for block in _split_by_set(level)]
        if design.has_any_order:
            # On a path with one feature the four terms cancel, so an additive feature gets exactly 0.
            singles = levels[1].select_items(paths.slot_counts[levels[1].paths] > 1)
            singles = replace(singles, sets=singles.sets - 1 + len(family))
            self.blocks += _split_by_set(singles)
            keys += [term_keys for term_keys, _ in self._list_terms(singles)]
        all_keys = np.sort(np.concatenate(keys))
        self.keys = all_keys[np.diff(all_keys, prepend=-1) != 0]
        self.counts = np.zeros((GROUP_COUNT, len(self.keys)), np.min_scalar_type(len(design.groups[0]))).T
        # Equal conjunctions are merged by a 64-bit hash: the wrapping sum of a random number for each condition.
        numbers = np.random.default_rng(0).integers(-(2**63), 2**63, paths.conditions.bitset_count)
        spans = split_range(len(self.keys), BLOCK_TERMS)
        self._hashes = np.concatenate(
            [numbers[paths.select_conditions(self.keys[span], True)].sum(axis=1) for span in spans] or [numbers[:0]]
        )
        self._cache: dict[int, ConjunctionSums] = {}

    def _list_terms(self, block: _Incidences) -> list[tuple[Ints, int]]:
        """Return the keys and the sign of each coalition in the components of `block`."""
        paths = self.paths
        terms = [
            (paths.build_keys(block.paths, block.slots[:, list(is_member)]), (-1) ** is_member.count(False))
            for is_member in product((False, True), repeat=block.slots.shape[1])
        ]
        if not len(block.sets) or block.sets[0] < len(self.design.family):
            return terms
        full_masks = (1 << paths.slot_counts[block.paths]) - 1
        return [(keys ^ masks, -sign) for keys, sign in terms for masks in (0, full_masks)]

    def add_block(self, block_index: int, components: Components, target: int, bitsets: Array) -> None:
        if components.deviations is not None or block_index not in self._cache:
            outputs, conditions, sums = self._merge_terms(self.blocks[block_index])
            weights = self.design.group_weights
            self._cache[block_index] = terms = ConjunctionSums.from_terms(outputs, conditions, weights[0] @ sums)
            if components.deviations is not None:
                terms.add_variants(
                    components.deviations[:, :, target], bitsets, (weights[1:] @ sums).astype(np.float32)
                )
        self._cache[block_index].add_values(components.values[:, target], bitsets)

    def _merge_terms(self, block: _Incidences) -> tuple[Ints, Ints, Floats]:
        """Return each distinct term's component, its conditions on the row, and its coefficient as [group, term]."""
        listed = self._list_terms(block)
        indices = np.searchsorted(self.keys, np.concatenate([keys for keys, _ in listed]))
        steps = np.concatenate([sign * self.paths.steps[block.paths] for _, sign in listed])
        outputs, conjunctions = (
            np.tile(block.sets, len(listed)),
            np.unique(self._hashes[indices], return_inverse=True)[1],
        )
        codes, terms = np.unique(outputs * len(indices) + conjunctions, return_inverse=True)
        sums = np.array([np.bincount(terms, counts.take(indices) * steps) for counts in self.counts.T])
        keys = np.empty_like(codes)
        keys[terms] = self.keys[indices]
        return codes // len(indices), self.paths.select_conditions(keys, True), sums


def _iter_incidences(paths: _Paths, family: SetFamily) -> Iterator[_Incidences]:
    """Yield the incidences of each size from 0, whose `sets` are indices in `family`."""
    yield (level := paths.list_roots())
    for span in family.slices[1:]:
        codes = np.array([family.indices[item[:-1]] * family.feature_count + item[-1] for item in family.sets[span]])
        level = paths.extend_sets(level, family.feature_count)
        indices = np.searchsorted(codes, level.sets).clip(max=len(codes) - 1)
        yield (level := replace(level, sets=span.start + indices).select_items(codes[indices] == level.sets))


def _split_by_set(incidences: _Incidences) -> list[_Incidences]:
    """Return blocks of about BLOCK_TERMS terms. No set is in two, so threads can fill them at once."""
    incidences = incidences.select_items(incidences.sets.argsort(kind="stable"))
    sets = incidences.sets
    starts = np.unique(np.searchsorted(sets, sets[:: BLOCK_TERMS >> max(incidences.slots.shape[1], 2)]))
    return [incidences.select_items(slice(*span)) for span in pairwise([*starts.tolist(), len(sets)])]


class TreeEvaluator(Evaluator):
    """The constructor raises a SynergyError that says why, if the model isn't a sum of trees within the limits."""

    name = "tree"

    def __init__(self, context: EngineContext, targets: Sequence[int], inputs: InputBatch, order: int) -> None:
        engine, self.model = TreeEngine(context), context.model
        if engine.link:
            raise SynergyError(f"On `scale: {self.model.scale}` the score is not a sum of trees. Remove `scale`.")
        self.ensemble, self.feature_count = engine.ensemble, inputs.feature_count
        column_features = self.ensemble.trace_column_features(inputs.feature_index)
        if MIXED in column_features[self.ensemble.used_columns]:
            raise SynergyError("The trees read a column computed from several features. `groups` can merge them.")
        readout = self.model.readout.build_seeds(targets).T
        forests = [self.ensemble.build_forest(weights) for weights in (self.ensemble.coefficients @ readout).T]
        self._paths = {t: _Paths(forest, column_features) for t, forest in enumerate(forests) if forest.split_count}
        self._offsets = self.ensemble.offset @ readout
        for target, forest in enumerate(forests):
            self._offsets[target] += self._paths[target].constant if forest.split_count else forest.values.sum()
        self.magnitudes = self.ensemble.magnitude @ abs(readout)
        count = sum(paths.count_incidences(order) for paths in self._paths.values())
        if count > MAX_INCIDENCES or any(paths.width > MAX_SLOTS for paths in self._paths.values()):
            raise SynergyError(
                f"The trees' paths hold {count:,} sets of up to {order} features, past the limit of "
                f"{MAX_INCIDENCES:,}, or one has over {MAX_SLOTS} features. Lower `order`, or set `engine` to auto."
            )
        self._score_terms = {
            target: ConjunctionSums.from_terms(
                np.zeros_like(paths.slot_counts), np.column_stack([paths.bitsets, paths.fixed_bitsets]), paths.steps
            )
            for target, paths in self._paths.items()
        }
        self._builders: tuple[object, dict[int, _TermBuilder]] = (None, {})
        self._lock = Lock()

    def find_mismatches(self, tensors: Tensors, expected: Floats) -> Bools:
        """Return [row]: whether the parsed trees differ from the model's scores `expected` [row, target]."""
        scores = np.tile(self._offsets, (count_rows(tensors), 1))
        for rows in split_range(len(scores), VALIDATION_ROWS):
            columns = self.ensemble.compute_columns(take_rows(tensors, rows))
            for target, terms in self._score_terms.items():
                terms.add_values(scores[None, rows, target], self._paths[target].evaluate_conditions(columns))
        sigma = self.model.noise.compute_sigma(abs(expected).clip(self.magnitudes))
        mismatches: Bools = (abs(scores - expected) > MISMATCH_SIGMAS * sigma).any(axis=1)
        return mismatches

    def iter_bounds(self, baselines: Tensors, order: int, max_count: int) -> Iterator[tuple[Ints, Floats]]:
        """For each size from 2, yield the sets [set, member] that share a path, and a bound on each one's variance.

        A path adds to a synergy at most its step times the fraction of baselines that meet its other conditions.
        That fraction is estimated on a sample, and only for a size with over `max_count` sets.
        """
        sample = shuffle_indices(count_rows(baselines), 0)[:BOUND_BASELINES]
        levels = [paths.list_roots() for paths in self._paths.values()]
        members = np.empty((1, 0), np.int64)
        for size in range(1, order + 1 if levels else 0):
            forests = list(self._paths.values())
            levels = [paths.extend_sets(item, self.feature_count) for paths, item in zip(forests, levels, strict=True)]
            codes = np.unique(np.concatenate([level.sets for level in levels]))
            levels = [replace(level, sets=np.searchsorted(codes, level.sets)) for level in levels]
            members = np.column_stack([members[codes // self.feature_count], codes % self.feature_count])
            bounds = np.zeros(len(codes))
            for paths, level in zip(forests, levels, strict=True) if size > 1 and len(codes) > max_count else ():
                counts = np.ones((len(level.paths), 1), np.int32)
                self._count_baselines(
                    {paths: (paths.build_keys(level.paths, level.slots), counts)}, baselines, [sample]
                )
                bounds += (
                    np.bincount(level.sets, abs(paths.steps[level.paths]) * counts[:, 0] / len(sample), len(codes)) ** 2
                )
            if size > 1:
                yield members, bounds

    def estimate_row_flops(self, design: Design) -> float:
        levels = (level for paths in self._paths.values() for level in _iter_incidences(paths, design.family))
        return FLOPS_PER_TERM * sum(len(level.paths) * max(level.slots.shape[1], 2) for level in levels)

    def add_components(self, components: Components, design: Design, inputs: InputBatch) -> None:
        columns = self.ensemble.compute_columns(inputs.rows)
        components.values[0] += self._offsets[:, None]
        builders = self._get_builders(design, inputs.baselines)
        bitsets = {target: builder.paths.evaluate_conditions(columns) for target, builder in builders.items()}

        def add_block(item: tuple[int, int]) -> None:
            target, block_index = item
            builders[target].add_block(block_index, components, target, bitsets[target])

        parallel_map(add_block, [(t, index) for t, builder in builders.items() for index in range(len(builder.blocks))])

    def _get_builders(self, design: Design, baselines: Tensors) -> dict[int, _TermBuilder]:
        with self._lock:
            if (key := (design.family.sets, design.background, design.seed, design.has_any_order)) != self._builders[0]:
                builders = {target: _TermBuilder(paths, design) for target, paths in self._paths.items()}
                tables = {builder.paths: (builder.keys, builder.counts) for builder in builders.values()}
                self._count_baselines(tables, baselines, design.groups)
                self._builders = key, builders
            return self._builders[1]

    def _count_baselines(
        self, tables: dict[_Paths, tuple[Ints, Array]], baselines: Tensors, groups: list[Ints]
    ) -> None:
        """Add to each table's counts [key, group]. Each group is padded to whole words."""
        padded = [np.pad(group, (0, -len(group) % WORD_BITS), constant_values=-1) for group in groups]
        indices = np.concatenate(padded).reshape(-1, WORD_BITS)
        word_groups = np.repeat(np.arange(len(groups)), [len(group) // WORD_BITS for group in padded])
        for words in split_range(len(indices), MAX_BACKGROUND_WORDS):
            is_baseline: Bools = indices[words] >= 0
            columns = self.ensemble.compute_columns(take_rows(baselines, indices[words].ravel()))
            for paths, (keys, counts) in tables.items():
                paths.add_counts(counts, keys, columns, np.where(is_baseline, word_groups[words, None], -1))

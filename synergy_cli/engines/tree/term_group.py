"""The terms of some trees against one background: all that the pattern algorithms need before they see a row."""

from collections.abc import Iterable
from functools import cached_property

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints
from synergy_cli.core.inputs import FIXED
from synergy_cli.engines.tree.baseline_patterns import BaselinePatterns, iter_baseline_patterns
from synergy_cli.engines.tree.leaf_weights import OutputLayout, stack_leaf_weights
from synergy_cli.engines.tree.tree_paths import TreePaths

MIN_DELTA_SLOTS = 5
"""With shorter paths, the tables of sibling leaves are faster than a join even for one baseline."""


class TermGroup:
    """Terms are ordered by their slot count, and then by path."""

    def __init__(self, paths: TreePaths, layout: OutputLayout, baselines: Floats, weights: Floats) -> None:
        """`baselines` is [split feature, baseline]."""
        self.paths, self.layout, self._baselines, self._weights = paths, layout, baselines, weights
        self.max_slots = paths.features.shape[1]
        uses_deltas = len(weights) == 1 and self.max_slots >= MIN_DELTA_SLOTS
        terms = paths.list_delta_terms(baselines[:, 0]) if uses_deltas else paths.list_leaf_terms()

        selection, min_size = layout.selection, layout.segments[0].size
        self.member_slots = None
        """[split]: the slots that a selected set can contain, or None for all."""
        if selection.sets is not None or selection.involving is not None:
            self.member_slots = paths.find_slots(np.unique(layout.index.members))
            if selection.involving is not None:
                self.member_slots *= paths.find_slots(selection.involving) != 0
            terms = terms.select_entries(np.bitwise_count(self.member_slots)[terms.path >> 1] >= min_size)

        slot_count = paths.slot_count[terms.path >> 1].astype(np.uint8)
        order = np.argsort(slot_count, kind="stable")
        self.terms, self.slot_count = terms.select_entries(order), slot_count[order]
        split = self.terms.path >> 1
        self.fixed_slots = paths.find_slots((FIXED,))[split]
        """[term]"""
        self.has_fixed_slots = bool(self.fixed_slots.any())
        is_fixed = self.fixed_slots & paths.slot_bit[split, 0] != 0
        self.unit_starts = np.flatnonzero(np.append((np.diff(split, prepend=-1) != 0) | is_fixed, True))
        """The first term of each split, and then the term count. The sides of a fixed split count separately."""
        self.patterns: list[BaselinePatterns] | None = None

    @cached_property
    def slot_keys(self) -> Array:
        """[split, slot]: the key of its feature."""
        return self.layout.index.feature_keys.take(self.paths.features)

    @cached_property
    def slot_outputs(self) -> Ints:
        """[split, slot]: the output of its feature alone."""
        return self.layout.index.singleton_indices.take(self.paths.features)

    def iter_patterns(self) -> Iterable[BaselinePatterns]:
        """Yield the patterns that have a weight in some output. A synergy, for one, needs |A| ≤ its size."""
        if self.patterns is not None or not len(self.slot_count):
            yield from self.patterns or ()
            return
        tables = [stack_leaf_weights(segment, self.max_slots) for segment in self.layout.segments]
        player_counts, b_sizes = np.nonzero(np.any([table.any(axis=0) for table in tables], axis=0))
        has_weight = np.bincount(player_counts - b_sizes, minlength=self.max_slots + 1) > 0
        for part in iter_baseline_patterns(self.paths, self.terms, self.fixed_slots, self._baselines, self._weights):
            yield (
                part
                if has_weight.all()
                else part.select_entries(np.flatnonzero(has_weight.take(np.bitwise_count(part.code))))
            )

    def estimate_bytes(self) -> float:
        """Return a bound on its memory once `patterns` is stored."""
        pattern_count = np.minimum(2.0**self.slot_count, len(self._weights)).sum()
        return float(
            (12 + self.paths.code_dtype.itemsize) * pattern_count + len(self.paths.node) * (16 * self.max_slots + 100)
        )

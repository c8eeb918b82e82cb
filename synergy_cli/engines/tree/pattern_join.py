"""Joins the rows' failure codes with the baselines' patterns. The cost follows the number of matches.

A row and a pattern *match* if no slot fails for both. The row's code is then the set B, and the pattern's is A.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby
from operator import itemgetter

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints, split_range
from synergy_cli.core.parallel import report_progress
from synergy_cli.engines.tree.baseline_patterns import BaselinePatterns
from synergy_cli.engines.tree.leaf_weights import split_colex_subsets, stack_leaf_weights, sum_over_members
from synergy_cli.engines.tree.term_group import TermGroup

BLOCK_COMPARISONS = 2**18
MIN_BLOCK_MATCHES = 2**17
BLOCK_CONTRIBUTIONS = 2**16
MAX_PADDED_CONTRIBUTIONS = 2**13
"""Matches with different player counts share a block up to this size, which saves numpy calls on a few rows."""
MAX_CODES_PER_MATCH = 3
"""With fewer possible codes than this, many matches repeat one."""
FLOPS_PER_COMPARISON, FLOPS_PER_MATCH, FLOPS_PER_CONTRIBUTION = 8, 1000, 140
REPEATED_COST_FRACTION, CACHE_MISS_FACTOR, CACHED_SUMS = 0.4, 1.4, 2**21
SAMPLE_PATTERNS, SAMPLE_ROWS = 2048, 16


def estimate_join_flops(group: TermGroup, patterns: BaselinePatterns, codes: Array, row_count: int) -> Floats:
    """Return [slot count]: the FLOPs for `row_count` rows, from a regular sample of `codes` [path, row]."""
    stride = len(patterns.term) // SAMPLE_PATTERNS + 1 | 1
    sample = patterns.select_entries(slice(None, None, stride))
    b = codes[group.terms.path[sample.term], :: codes.shape[1] // SAMPLE_ROWS + 1]
    miss_factor = CACHE_MISS_FACTOR if group.layout.output_count * row_count > CACHED_SUMS else 1
    match_flops = FLOPS_PER_MATCH + FLOPS_PER_CONTRIBUTION * miss_factor * group.layout.count_leaf_outputs(
        group.max_slots
    )
    is_match = b & sample.code[:, None] == 0
    flops = (match_flops.take(np.bitwise_count(b | sample.code[:, None])) * is_match).mean(axis=1)
    has_repeats = 2.0 ** group.slot_count[sample.term] <= MAX_CODES_PER_MATCH * row_count * is_match.mean(axis=1)
    flops = np.where(has_repeats, flops * REPEATED_COST_FRACTION, flops) + FLOPS_PER_COMPARISON
    return np.bincount(group.slot_count[sample.term], flops, group.max_slots + 1) * float(stride * row_count)


def add_joined_values(sums: Floats, group: TermGroup, patterns: BaselinePatterns, codes: Array) -> None:
    """Add to `sums` [output, row]. `codes` is [path, row]."""
    row_count, path = codes.shape[1], group.terms.path.take(patterns.term)
    masks = patterns.code | group.fixed_slots.take(patterns.term) if group.has_fixed_slots else patterns.code
    join, pending, pending_count = _Join(sums, group, patterns, path), [], 0
    for block in split_range(len(path), BLOCK_COMPARISONS // row_count):
        row_codes = codes.take(path[block], axis=0)
        matches = np.flatnonzero(row_codes & masks[block, None] == 0)
        pending.append((matches + block.start * row_count, row_codes.take(matches)))
        pending_count += len(matches)
        if pending_count >= MIN_BLOCK_MATCHES or (pending_count and block.stop == len(path)):
            report_progress()
            join.add_matches(*map(np.concatenate, zip(*pending, strict=True)))
            pending, pending_count = [], 0


@dataclass(frozen=True)
class _Join:
    sums: Floats
    group: TermGroup
    patterns: BaselinePatterns
    path: Ints
    """[pattern]"""

    def add_matches(self, matches: Ints, b: Array) -> None:
        """`matches` are ascending flat indices into [pattern, row], and `b` their rows' codes."""
        pattern = matches // self.sums.shape[1]
        row = matches - pattern * self.sums.shape[1]
        slot_count = int(self.group.slot_count[self.patterns.term[pattern[-1]]])
        if (int(pattern[-1] - pattern[0]) + 1) << slot_count <= MAX_CODES_PER_MATCH * len(matches):
            self._add_repeated_matches(pattern, row, b, slot_count)
            return
        members = self._find_members(pattern, b)
        for selected, count, is_padded in self._iter_blocks(np.bitwise_count(members), MAX_PADDED_CONTRIBUTIONS):
            selected_arrays = pattern.take(selected), b.take(selected), members.take(selected)
            selected_row = row.take(selected)
            for offsets, contributions in self._iter_contributions(*selected_arrays, count, is_padded):
                np.add.at(self.sums.reshape(-1), (offsets + selected_row).ravel(), contributions.ravel())

    def _add_repeated_matches(self, pattern: Ints, row: Ints, b: Array, slot_count: int) -> None:
        """Many rows have the same code on a short path, so the contributions are computed once for each code."""
        keys = (pattern - pattern[0]) << slot_count | b.astype(np.intp)
        is_present = np.zeros((pattern[-1] - pattern[0] + 1) << slot_count, bool)
        is_present[keys] = True
        distinct = np.flatnonzero(is_present)
        pattern, b = pattern[0] + (distinct >> slot_count), (distinct & (1 << slot_count) - 1).astype(b.dtype)
        members = self._find_members(pattern, b)
        member_counts, indices = np.empty(len(is_present), np.uint8), np.empty(len(is_present), np.intp)
        member_counts[distinct] = np.bitwise_count(members)
        for count, blocks in groupby(self._iter_blocks(member_counts.take(keys), 0), itemgetter(1)):
            shared = np.flatnonzero(np.bitwise_count(members) == count)
            indices[distinct[shared]] = np.arange(len(shared))
            parts = self._iter_contributions(pattern[shared], b[shared], members[shared], count, False)
            offsets, contributions = map(np.concatenate, zip(*parts, strict=True))
            for selected, _, _ in blocks:
                index = indices.take(keys.take(selected))
                flat_indices = offsets.take(index, axis=1) + row.take(selected)
                np.add.at(self.sums.reshape(-1), flat_indices.ravel(), contributions.take(index, axis=1).ravel())

    def _find_members(self, pattern: Ints, b: Array) -> Array:
        """Return [match]: the slots of A ∪ B that a selected set can contain."""
        members: Array = self.patterns.code.take(pattern) | b
        if self.group.member_slots is not None:
            members &= self.group.member_slots.take(self.path.take(pattern) >> 1)
        return members

    def _iter_blocks(self, member_counts: Ints, max_padded: int) -> Iterator[tuple[Ints, int, bool]]:
        """Yield the indices of some matches, their largest member count, and whether any has fewer members."""
        order, high, layout = np.argsort(member_counts, kind="stable"), self.group.max_slots, self.group.layout
        starts = np.searchsorted(member_counts.take(order), np.arange(high + 2, dtype=np.uint8)).tolist()
        output_counts, min_size = layout.count_leaf_outputs(high), layout.segments[0].size
        while high >= min_size:
            low, stop, output_count = high, starts[high + 1], int(output_counts[high])
            while starts[high] < stop and low > min_size and (stop - starts[low - 1]) * output_count <= max_padded:
                low -= 1
            for block in split_range(stop - starts[low], BLOCK_CONTRIBUTIONS // output_count):
                yield order[starts[low] : stop][block], high, starts[low] < starts[high]
            high = low - 1

    def _iter_contributions(
        self, pattern: Ints, b: Array, members: Array, member_count: int, is_padded: bool
    ) -> Iterator[tuple[Ints, Floats]]:
        """Yield two arrays [set, match] for each segment: the output's offset in `sums`, and the contribution."""
        group, layout, stride = self.group, self.group.layout, np.int32(self.group.max_slots + 1)
        value, bits = self.patterns.value.take(pattern), _split_bits(members, member_count)
        slots = (self.path.take(pattern) >> 1) * group.max_slots + np.bitwise_count(bits - 1)
        players = members if group.member_slots is None else self.patterns.code.take(pattern) | b
        weight_index = np.bitwise_count(players) * stride + np.bitwise_count(b)
        max_size = min(layout.segments[-1].size, member_count)
        keys = list(sum_over_members(group.slot_keys.take(slots, mode="clip"), max_size)) if max_size > 1 else []
        weight_steps = list(sum_over_members((bits & b != 0) * stride**2, max_size))
        for segment in layout.segments:
            if (size := segment.size) > max_size:
                break
            contributions = stack_leaf_weights(segment, group.max_slots).take(weight_steps[size] + weight_index)
            contributions *= value
            if is_padded and size:
                contributions *= (bits != 0).take(split_colex_subsets(member_count, size)[1], axis=0)
            if size > 1:
                outputs = layout.index.find_sets(keys[size], layout.selection.has_filter)
            elif size:
                outputs = group.slot_outputs.take(slots, mode="clip")
            else:
                outputs = np.full(contributions.shape, len(self.sums) + segment.scalar_index)
            yield outputs * self.sums.shape[1], contributions


def _split_bits(masks: Array, count: int) -> Array:
    """Return [count, mask]: the lowest `count` set bits of each, padded with 0."""
    remaining = np.empty((count + 1, len(masks)), masks.dtype)
    remaining[0] = masks
    for index in range(count):
        np.bitwise_and(remaining[index], remaining[index] - 1, out=remaining[index + 1])
    return remaining[:-1] ^ remaining[1:]

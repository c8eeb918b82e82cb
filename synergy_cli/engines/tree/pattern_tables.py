"""Tabulates a term for all 2ᵈ codes of its d slots, at a cost linear in rows plus baselines.

Let g(S) be the value of the patterns that fail only slots in S, and P the slots that a row satisfies. Then the term's
game is v(S) = g(S) for S ⊆ P, and else 0. With the coalition weights p of the size t, the value of a set T is

    Σ_{V ⊆ T} (−1)^|V| · Q_|V|(P∖V),   where   Q_v(P) = Σ_{S ⊆ P} g(S) · Σ_u C(v, u) · p(|S| − t + u).

So all sets of one size need only t + 1 tables, and each table is one zeta transform.

The two terms of a split are a *unit*, and share their tables. The split's own slot becomes the last, with three
*states*: the row satisfies it on neither side (or it is in V), on side 0, or on side 1.
"""

from functools import cache, lru_cache
from math import comb, factorial

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints, split_range
from synergy_cli.core.parallel import report_progress
from synergy_cli.engines.tree.baseline_patterns import BaselinePatterns
from synergy_cli.engines.tree.leaf_weights import DISCARDED, Segment, sum_over_members
from synergy_cli.engines.tree.term_group import TermGroup
from synergy_cli.methods.coalition_weights import compute_coalition_weights

STATE_COUNT = 3
PAGE_FLOATS = 2**20
"""The values of the splits whose outputs are summed together."""
MAX_SPLIT_FLOATS = 2**22
BLOCK_FLOATS = BLOCK_LOOKUPS = 2**17
"""Computed at once, so that they stay in the cache."""
ZETA_BITS = 3
"""One matrix product applies the zeta transform to about this many slots."""
MIN_ROWS_PER_CODE = 2
"""With more rows than this, the sets' values are computed for all codes, and the rows then look those up."""
FLOPS_PER_PASS, FLOPS_PER_ZETA_STEP, FLOPS_PER_RUN, FLOPS_PER_TERM, FLOPS_PER_LOOKUP = 6e6, 5.5, 1500, 16, 35


def estimate_table_flops(group: TermGroup, row_count: int) -> Floats:
    """Return [slot count]: the FLOPs for `row_count` rows, or infinity where the tables would be too large."""
    slot_count, set_count = np.arange(group.max_slots + 1), group.layout.count_leaf_outputs(group.max_slots)
    sizes = tuple(segment.size for segment in group.layout.segments)
    code_count = STATE_COUNT * 2.0 ** (slot_count - 1)
    entry_count = code_count * (1 + sum(sizes) + len(sizes))
    width = np.where(row_count > MIN_ROWS_PER_CODE * code_count, code_count, row_count)
    flops = entry_count * (slot_count + 4) * FLOPS_PER_ZETA_STEP
    flops += width * _count_formula_terms(sizes, group.max_slots) * FLOPS_PER_TERM
    flops += set_count * (FLOPS_PER_RUN + row_count * FLOPS_PER_LOOKUP * np.where(width < row_count, 1, 0.5))
    flops = FLOPS_PER_PASS + flops * np.bincount(group.slot_count[group.unit_starts[:-1]], minlength=len(flops))
    return np.where(np.maximum(entry_count, set_count * width) <= MAX_SPLIT_FLOATS, flops, np.inf)


@cache
def _count_formula_terms(sizes: tuple[int, ...], max_slots: int) -> Floats:
    """Return [slot count]: the operations of `_evaluate_sets` for one code."""
    counts = [sum(comb(d, v) * (v + 2) for size in sizes for v in range(size + 1)) for d in range(max_slots + 1)]
    return np.array(counts, float)


def add_table_values(sums: Floats, group: TermGroup, patterns: BaselinePatterns, codes: Array, slot_count: int) -> None:
    """Add the terms with `slot_count` slots to `sums` [output, row]. `codes` is [path, row]."""
    layout, last = group.layout, slot_count - 1
    segments = tuple(segment for segment in layout.segments if segment.size <= slot_count)
    start, stop = np.searchsorted(group.unit_starts, np.searchsorted(group.slot_count, [slot_count, slot_count + 1]))
    term_bounds = group.unit_starts[start : stop + 1]
    pattern_bounds = np.searchsorted(patterns.term, term_bounds.astype(patterns.term.dtype))
    code_count, set_count = STATE_COUNT << last, int(layout.count_leaf_outputs(slot_count)[-1])
    has_lookups = codes.shape[1] > MIN_ROWS_PER_CODE * code_count
    width = code_count if has_lookups else codes.shape[1]
    unit_floats = max(set_count * width, code_count * sum(segment.size + 1 for segment in segments))
    for page in split_range(int(stop - start), PAGE_FLOATS // unit_floats) if segments else ():
        report_progress()
        bounds = term_bounds[page.start : page.stop + 1]
        path = group.terms.path[bounds[:-1]]
        split, slot = path >> 1, group.paths.slot[path >> 1]
        page_patterns = patterns.select_entries(slice(pattern_bounds[page.start], pattern_bounds[page.stop]))
        covers = _scatter_patterns(group, page_patterns, bounds, slot_count)
        row_codes = _encode_rows(codes, split, slot, last)
        evaluated = np.broadcast_to(np.arange(width), (len(split), width)) if has_lookups else row_codes.astype(np.intp)
        required = _move_slot_last(group.fixed_slots[bounds[:-1]], slot, last).astype(np.intp)
        required += (required >> last & path & 1) << last
        values, blocks = np.empty((len(split) * set_count, width)), split_range(len(split), BLOCK_FLOATS // unit_floats)
        for block in blocks:
            block_values = values[block.start * set_count : block.stop * set_count].reshape(set_count, -1, width)
            _evaluate_sets(block_values, _build_tables(covers[block], segments), segments, evaluated[block])
            if required[block].any():  # no coalition reaches a leaf if the row fails a fixed slot
                block_values *= ~evaluated[block] & required[block, None] == 0
        slot_keys, is_last = group.slot_keys[split, :slot_count], np.arange(slot_count) == slot[:, None]
        slot_keys = np.vstack([slot_keys[~is_last].reshape(len(split), last).T, slot_keys[is_last]])
        keys = list(sum_over_members(slot_keys, segments[-1].size))
        outputs = np.concatenate([layout.find_outputs(segment, keys[segment.size]) for segment in segments])
        by_set = np.stack(np.broadcast_arrays(outputs, np.arange(len(split))))
        outputs, units = np.hstack([by_set[..., block].reshape(2, -1) for block in blocks])
        _accumulate_values(sums, values, outputs, units, row_codes if has_lookups else None)


def _move_slot_last(codes: Array, slot: Ints, last: int) -> Array:
    """Move bit `slot` to bit `last`, and the bits between them down by one."""
    if (slot == last).all():
        return codes
    slot = slot.astype(codes.dtype)
    below = (1 << slot) - 1
    moved: Array = codes & below | codes >> 1 & ~below | (codes >> slot & 1) << last
    return moved


def _encode_rows(codes: Array, split: Ints, slot: Ints, last: int) -> Ints:
    """Return [unit, row]: the other slots that the row satisfies, and above those bits its state."""
    first = _move_slot_last(codes.take(2 * split, axis=0), slot[:, None], last) ^ (2 << last) - 1
    is_second = codes.take(2 * split + 1, axis=0) & (1 << slot).astype(codes.dtype)[:, None] == 0
    encoded: Ints = first | is_second * np.min_scalar_type(2 << last).type(2 << last)
    return encoded


def _scatter_patterns(group: TermGroup, patterns: BaselinePatterns, bounds: Ints, slot_count: int) -> Floats:
    """Return [unit, state, A without the last slot]. State 0 sums both sides' patterns that satisfy the last slot."""
    path, index = group.terms.path[bounds[0] : bounds[-1]], patterns.term - bounds[0]
    code = _move_slot_last(patterns.code, group.paths.slot[path >> 1].astype(np.uint8).take(index), slot_count - 1)
    offsets = (2 * np.arange(len(bounds) - 1).repeat(np.diff(bounds)) + (path & 1)) << slot_count
    by_side = np.zeros((len(bounds) - 1, 2, 2, 2 ** (slot_count - 1)))
    by_side.put(offsets.take(index) + code.astype(np.intp), patterns.value)
    sums: list[Array] = [by_side[:, :1, 0] + by_side[:, 1:, 0], by_side[:, :, 0] + by_side[:, :, 1]]
    return np.concatenate(sums, axis=1)


def _build_tables(covers: Floats, segments: tuple[Segment, ...]) -> Floats:
    """Return [table, state, unit, P]: Q_0 to Q_t of each segment. The unit axis is padded to a power of two."""
    unit_count, _, code_count = covers.shape
    last = code_count.bit_length() - 1
    sums = covers.swapaxes(0, 1)
    for zeta in _list_zeta_factors(last):  # each product moves some slots from the last axis to the first
        sums = zeta.T @ sums.reshape(-1, len(zeta)).T
    sums = _build_table_weights(segments, last + 1, unit_count) * sums.ravel()
    for zeta in _list_zeta_factors(last):  # and back
        sums = sums.reshape(len(sums), len(zeta), -1).swapaxes(1, 2) @ zeta
    sums = sums.reshape(-1, STATE_COUNT, unit_count, code_count)
    tables = np.empty((len(sums), STATE_COUNT, 1 << (unit_count - 1).bit_length(), code_count))
    tables[:, 0, :unit_count] = sums[:, 0]
    np.add(sums[:, :1], sums[:, 1:], out=tables[:, 1:, :unit_count])
    return tables


@cache
def _list_zeta_factors(slot_count: int) -> list[Floats]:
    """Return matrices [S, P] of S ⊆ P, whose Kronecker product is the zeta transform of `slot_count` slots."""
    groups = np.array_split(np.arange(slot_count), max(round(slot_count / ZETA_BITS), 1))
    return [1.0 * (masks[:, None] & ~masks == 0) for masks in (np.arange(2 ** len(group)) for group in groups)]


@lru_cache(maxsize=4)
def _build_table_weights(segments: tuple[Segment, ...], slot_count: int, unit_count: int) -> Floats:
    """Return [table, S without the last slot × state × unit]. In states 1 and 2, S has the last slot too."""
    by_size: list[Floats] = []
    for segment in segments:
        size = segment.size
        weights = np.array(compute_coalition_weights(segment.method_order, size, slot_count), float)
        weights = np.pad(weights, size)
        for v in range(size + 1):
            divisor: int = (-1) ** v * factorial(size - v)
            by_size.append(weights[: slot_count + 1] / divisor)
            weights = weights[:-1] + weights[1:]
    codes: Array = np.arange(1 << slot_count - 1)
    sizes = np.bitwise_count(codes)[:, None] + [0, 1, 1]
    return np.array(by_size).take(sizes.ravel(), axis=1).repeat(unit_count, axis=1)


def _evaluate_sets(values: Floats, tables: Floats, segments: tuple[Segment, ...], codes: Ints) -> None:
    """Write `values` [set, unit, code] for `codes` [unit, code].

    The sum over V ⊆ T is built up one size at a time. That reaches V in (t − |V|)! ways, which Q is divided by.
    """
    last, unit_bits = tables.shape[3].bit_length() - 1, tables.shape[2].bit_length() - 1
    low_codes = codes & (1 << last) - 1
    flat_codes = (codes - low_codes) << unit_bits | low_codes | np.arange(len(codes))[:, None] << last
    indices = [flat_codes & masks for masks in _list_removal_masks(last, unit_bits, segments[-1].size)]
    by_table, start = iter(tables), 0
    for segment in segments:
        stop, sums = start + len(indices[segment.size]), values
        for size in range(segment.size + 1):
            output = values[start:stop] if size == segment.size else None
            smaller, sums = sums, next(by_table).take(indices[size], out=output, mode="wrap")
            for facet_indices in _list_facets(last + 1, size) if size else ():
                sums += smaller.take(facet_indices, axis=0) if size > 1 else smaller
        start = stop


@cache
def _list_removal_masks(last: int, unit_bits: int, max_size: int) -> list[Ints]:
    """Return [set, 1, 1] for each size: the bit mask that turns the table index of P into that of P∖V."""
    slot_masks = np.append(1 << np.arange(last), 3 << last + unit_bits)
    return [~masks[:, None, None] for masks in sum_over_members(slot_masks, max_size)]


@cache
def _list_facets(slot_count: int, size: int) -> list[Ints]:
    """Return [set] for each member: the index of the set without it, among the sets of the next smaller size."""
    *_, smaller, masks = sum_over_members(1 << np.arange(slot_count), size)
    facets: list[Ints] = []
    remaining = masks
    for _ in range(size):
        facets.append(np.searchsorted(smaller, masks ^ remaining & -remaining))
        remaining = remaining & remaining - 1
    return facets


def _accumulate_values(sums: Floats, values: Floats, outputs: Ints, units: Ints, codes: Ints | None) -> None:
    """Add `values` [table, code] to `outputs` [table], at the `codes` [unit, row] of `units` [table] if given."""
    order = np.argsort(outputs)
    ordered = outputs.take(order)
    starts = np.flatnonzero(np.diff(ordered, prepend=-1))
    unique, counts = ordered[starts], np.diff(starts, append=len(order))
    counts[unique == len(sums) + DISCARDED] = 0
    block_size = max(BLOCK_LOOKUPS // sums.shape[1], 1)
    ones, offsets = np.ones(block_size), (np.arange(block_size) * values.shape[1]).astype(np.uint16)[:, None]
    # The values of one output are summed before `sums` is touched, in runs whose lengths are powers of two.
    for length in (1 << np.arange(int(counts.max()).bit_length())).tolist():
        selected = np.flatnonzero(counts & length)
        runs = order[starts[selected] + counts[selected] % length + np.arange(length)[:, None]]
        run_outputs = unique[selected]
        for columns in split_range(len(selected), block_size // length):
            for rows in split_range(length, block_size):
                tables = runs[rows, columns]
                by_row = values.take(tables, axis=0)
                if codes is not None:  # the indices are below BLOCK_LOOKUPS / MIN_ROWS_PER_CODE
                    indices = codes.take(units.take(tables.ravel()), axis=0) + offsets[: tables.size]
                    by_row = by_row.take(indices, mode="wrap").reshape(*tables.shape, -1)
                total = ones[: len(by_row)] @ by_row.reshape(len(by_row), -1) if len(by_row) > 1 else by_row
                sums[run_outputs[columns]] += total.reshape(by_row.shape[1:])

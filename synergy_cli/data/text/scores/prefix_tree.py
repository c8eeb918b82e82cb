"""A radix tree of token sequences, so that a causal model computes each shared prefix once."""

from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Ints

MIN_SAVED_TOKENS = 6
"""A shared segment is a node of its own only if that saves this many tokens, as each node copies its prefix's cache."""


@dataclass(frozen=True, eq=False)
class Segment:
    """Tokens `start` to `end` of the sequence `row`. The segment `parent` ends at `start`."""

    row: int
    start: int
    end: int
    parent: Segment | None

    def list_path(self) -> list[Segment]:
        """Return the ancestors, which hold the tokens before `start`."""
        path, ancestor = [], self.parent
        while ancestor:
            path.append(ancestor)
            ancestor = ancestor.parent
        return path


@dataclass(frozen=True)
class PrefixTree:
    levels: list[list[Segment]]
    """The shared segments, by depth."""
    leaves: list[Segment]
    """The rest of each sequence."""

    @property
    def shared_token_count(self) -> int:
        return sum(segment.end - segment.start for level in self.levels for segment in level)


def build_prefix_trees(
    ids: Ints, lengths: Ints, max_starts: Ints, max_shared_tokens: int, min_saved_tokens: int = MIN_SAVED_TOKENS
) -> list[PrefixTree]:
    """Cover the sequences `ids` [row, token] with trees of at most `max_shared_tokens` shared tokens each.

    The leaf of a row starts at its `max_starts` or earlier.
    """
    rows = np.lexsort(ids.T[::-1])
    differs = np.column_stack([ids[rows[1:]] != ids[rows[:-1]], np.ones(len(rows) - 1, bool)])
    common_lengths: Ints = np.min([differs.argmax(axis=1), max_starts[rows[1:]], max_starts[rows[:-1]]], axis=0)

    def build_trees(first: int, last: int) -> list[PrefixTree]:
        tree, pending = PrefixTree([], []), list[tuple[int, int, Segment | None, int]]([(first, last, None, 0)])
        while pending:
            low, high, parent, depth = pending.pop()
            row, start = int(rows[low]), parent.end if parent else 0
            if low == high:
                tree.leaves.append(Segment(row, start, int(lengths[row]), parent))
                continue
            end = int(common_lengths[low:high].min())
            if (end - start) * (high - low) >= max(min_saved_tokens, 1):
                parent = Segment(row, start, end, parent)
                if depth == len(tree.levels):
                    tree.levels.append([])
                tree.levels[depth].append(parent)
                depth += 1
            cuts = (low + np.flatnonzero(common_lengths[low:high] == end)).tolist()
            pending += [(a + 1, b, parent, depth) for a, b in zip([low - 1, *cuts], [*cuts, high], strict=True)]
        if tree.shared_token_count <= max_shared_tokens:
            return [tree]
        middle = (first + last) // 2
        return build_trees(first, middle) + build_trees(middle + 1, last)

    return build_trees(0, len(rows) - 1)

"""All coalition values of a sum of trees behind a link function, with no model call."""

from collections.abc import Callable, Sequence

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints, split_range
from synergy_cli.core.forest import TRAVERSAL_BLOCK_SIZE
from synergy_cli.core.game import Game
from synergy_cli.core.parallel import parallel_map, report_progress
from synergy_cli.engines.exact import moebius
from synergy_cli.engines.tree.traversal import BASELINE, Frontier, InterventionalTraversal

MAX_BLOCK_TERMS = 2**20


class LinkedGame(Game):
    """Enumerates all coalitions from the trees. Individual coalitions are faster to evaluate with `model_game`."""

    def __init__(
        self,
        model_game: Game,
        traversals: Sequence[InterventionalTraversal],
        rows: Floats,
        baselines: Floats,
        link: Callable[[Floats], Floats],
    ) -> None:
        """`rows` and `baselines` are [input, column]. `link` maps [point, tree sum] to [point, target]."""
        self.is_active, self.weights = model_game.is_active, model_game.weights
        self.target_count, self.noise = model_game.target_count, model_game.noise
        self.model_game, self.traversals, self.link = model_game, traversals, link
        self.rows, self.baselines = rows, baselines
        self.call_counts = np.ones(len(rows), np.int64)
        """[row]: the model evaluations so far, starting with the one that checks the row."""

    def evaluate_coalitions(self, pair_indices: Ints, masks: Bools) -> Floats:
        np.add.at(self.call_counts, pair_indices // len(self.weights), masks.shape[1])
        return self.model_game.evaluate_coalitions(pair_indices, masks)

    def evaluate_all_coalitions(self, pair_indices: Ints, players: Ints) -> Floats:
        sums = [self._compute_signed_sums(traversal, pair_indices, players) for traversal in self.traversals]
        table = np.empty((len(pair_indices), self.target_count, 2 ** players.shape[1]))

        def fill_block(block: slice) -> None:
            report_progress()
            sign = np.where(np.bitwise_count(np.arange(block.start, block.stop)) & 1, -1.0, 1.0)[:, None]
            columns: list[Floats] = [sign * signed[block] for signed in sums]
            points = np.stack(columns, axis=-1)
            linked = self.link(points.reshape(-1, len(sums)))
            table[..., block] = linked.reshape(-1, len(pair_indices), self.target_count).transpose(1, 2, 0)

        parallel_map(fill_block, split_range(table.shape[-1], TRAVERSAL_BLOCK_SIZE // len(pair_indices)))
        return table

    def _compute_signed_sums(self, traversal: InterventionalTraversal, pair_indices: Ints, players: Ints) -> Floats:
        """Return [2ᵐ, pair] for m players: (−1)^|S| v(S), which is the Möbius transform of (−1)^|S| φ_S."""
        m = players.shape[1]
        bits = np.zeros((len(pair_indices), self.is_active.shape[-1]), np.int64)
        np.put_along_axis(bits, players, 1 << np.arange(m), axis=1)
        signed = np.zeros((len(pair_indices), 2**m))
        row, baseline = np.divmod(pair_indices, len(self.weights))
        rows, baselines = map(traversal.forest.split_features, (self.rows[row], self.baselines[baseline]))
        for frontiers in traversal.iter_frontiers(rows, baselines):
            for frontier in frontiers:
                _add_synergies(signed, frontier, traversal.forest.values, bits)
        return moebius.compute_moebius_transform(signed)


def _add_synergies(signed: Floats, frontier: Frontier, values: Floats, bits: Ints) -> None:
    """A leaf adds value · (−1)^|W| to the synergy of A ∪ W, for each W ⊆ B."""
    absent_counts = (frontier.choices & BASELINE).sum(axis=0)
    leaf_values = values.take(frontier.end_node) * (-1) ** (len(frontier.choices) - absent_counts)
    for count in np.unique(absent_counts[leaf_values != 0]).tolist():
        group = np.flatnonzero((absent_counts == count) & (leaf_values != 0))
        for block in split_range(len(group), MAX_BLOCK_TERMS >> count):
            leaves = group[block]
            pair_index, choices = frontier.pair_index[leaves], frontier.choices[:, leaves].T
            bit, is_in_b = bits[pair_index[:, None], choices >> 1], choices & BASELINE == 1
            flat_indices = (pair_index * signed.shape[1] + np.where(is_in_b, 0, bit).sum(axis=1))[None]
            for optional in bit[is_in_b].reshape(len(leaves), count).T:
                flat_indices = np.concatenate([flat_indices, flat_indices + optional])
            np.add.at(signed.reshape(-1), flat_indices.ravel(), np.tile(leaf_values[leaves], len(flat_indices)))

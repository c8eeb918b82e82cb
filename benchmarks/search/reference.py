"""python -m benchmarks.search.reference [GAME ...] measures the networks' strongest Shapley-Taylor pairs.

It shares no code with the engine. A value is the mean of Δ_ij v(U), where U holds each other player with a probability
x ~ Beta(1, 2). Three rounds narrow all pairs down, and each set keeps the value of its last round alone.
A game takes about 8,000 model calls.
"""

import sys
from itertools import combinations

import numpy as np

from benchmarks.search import games

FIRST_ROUND_CALLS = 2_400
LATER_ROUNDS = ((100, 12), (24, 80))
"""The pairs that each round keeps, and its contexts."""


def measure_pairs(evaluate, n, pairs, context_count, rng):
    """Return the mean and the standard error of each of `pairs` [pair, 2]."""
    players, members = np.unique(pairs, return_inverse=True)
    flips = np.zeros((1 + len(players) + len(pairs), n), bool)
    flips[1 + np.arange(len(players)), players] = True
    flips[1 + len(players) + np.arange(len(pairs))[:, None], pairs] = True
    densities = 1 - np.sqrt((np.arange(context_count) + rng.random(context_count)) / context_count)
    differences = []
    for block in np.array_split(densities, min(context_count, 1 + context_count * len(flips) // 8192)):
        contexts = rng.random((len(block), n)) < block[:, None]
        values = evaluate((contexts[:, None] ^ flips).reshape(-1, n)).reshape(len(block), -1)
        signs = np.where(contexts[:, pairs], -1, 1).prod(axis=-1)
        differences.append(signs * (values[:, -len(pairs) :] - values[:, 1 + members].sum(axis=-1) + values[:, :1]))
    differences = np.concatenate(differences)
    return differences.mean(axis=0), np.sqrt(np.mean(np.diff(differences, axis=0) ** 2, axis=0) / 2 / context_count)


def measure_reference(game):
    """Return [pair, (i, j, value, standard error)]."""
    evaluate, rng = game.build_function(), np.random.default_rng(0)
    pairs = np.array(list(combinations(range(game.n), 2)))
    table = np.column_stack([pairs, *measure_pairs(evaluate, game.n, pairs, FIRST_ROUND_CALLS // len(pairs), rng)])
    for pair_count, context_count in LATER_ROUNDS:
        table = table[np.argsort(-abs(table[:, 2]) - 2 * table[:, 3])]
        pairs = table[:pair_count, :2].astype(int)
        table[:pair_count, 2:] = np.transpose(measure_pairs(evaluate, game.n, pairs, context_count, rng))
    return table.astype(np.float16)


if __name__ == "__main__":
    tables = dict(np.load(games.REFERENCE_PATH)) if games.REFERENCE_PATH.exists() else {}
    for game in games.GAMES:
        if game.is_network and game.name in (sys.argv[1:] or [game.name]):
            tables[game.name] = measure_reference(game)
            np.savez_compressed(games.REFERENCE_PATH, **tables)

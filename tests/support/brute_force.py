"""Reference values straight from the definitions, sharing no code with the engines."""

from itertools import combinations

from synergy_cli.methods.registry import METHODS


def list_subsets(features, max_size=None):
    features = tuple(features)
    sizes = range(min(len(features), len(features) if max_size is None else max_size) + 1)
    return [subset for size in sizes for subset in combinations(features, size)]


def compute_synergies(game, n):
    """{set: φ} of the game worth(tuple of features)."""
    table = {coalition: game(coalition) for coalition in list_subsets(range(n))}
    return {s: sum((-1) ** (len(s) - len(w)) * table[w] for w in list_subsets(s)) for s in table}


def distribute_synergies(phi, method, order, n):
    """A binary method's values from {set: φ}, for the non-empty sets in result order."""
    rule = METHODS[method]
    order = rule.fixed_order or order
    return [
        sum(rule.share(len(s), len(t), order) * value for s, value in phi.items() if set(t) <= set(s))
        for t in list_subsets(range(n), order)[1:]
    ]

"""Train the accuracy suite's models on synthetic data, and save each one's game for one row."""

import json
import sys
import warnings
import zlib
from itertools import pairwise

import numpy as np
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import SVR
from xgboost import XGBRegressor

from benchmarks.accuracy import games

ACTIVATIONS = {"tanh": np.tanh, "relu": lambda x: np.maximum(x, 0)}


def draw_dataset(rng, n, rows=1500):
    """Correlated features of unequal weight, with products, ridges and noise in the label."""
    x = rng.normal(size=(rows, n)) + 0.6 * rng.normal(size=(rows, 3)) @ rng.normal(size=(3, n)) / 3**0.5
    weight = 1 / np.arange(1, n + 1) ** 0.7
    y = x @ (weight * rng.normal(size=n))
    for _ in range(n // 2):
        indices = rng.choice(n, rng.integers(2, 5), replace=False, p=weight / weight.sum())
        y += rng.normal(0, 0.6) * np.tanh(x[:, indices]).prod(axis=1) + 0.3 * np.sin(x[:, indices].sum(axis=1))
    return x, (y - y.mean()) / y.std() + rng.normal(0, 0.2, rows)


def tabulate_coalitions(predict, row, baseline):
    n = len(row)
    coalitions = np.array_split(np.arange(2**n), max(1, 2**n // 2**12))
    points = (np.where(indices[:, None] >> np.arange(n) & 1, row, baseline).astype("f4") for indices in coalitions)
    return np.arange(n), np.concatenate([predict(indices) for indices in points]).astype(float)


def draw_network_game(rng, n, activation):
    layers = [
        (rng.normal(0, 1.5 / a**0.5, (a, b)).astype("f4"), rng.normal(0, 0.3, b).astype("f4"))
        for a, b in pairwise([n, 48, 48, 1])
    ]

    def predict(x):
        for matrix, bias in layers[:-1]:
            x = ACTIVATIONS[activation](x @ matrix + bias)
        return x @ layers[-1][0][:, 0]

    return tabulate_coalitions(predict, rng.normal(size=n), np.zeros(n))


def build_network_game(rng, n, activation, variant):
    """The narrowest is untrained, the next trained, the widest a sum of networks on overlapping features."""
    if variant == 0:
        return [draw_network_game(rng, n, activation)]
    if variant == 2:
        return [
            (np.sort(rng.choice(n, 14, replace=False)), draw_network_game(rng, 14, activation)[1]) for _ in range(8)
        ]
    x, y = draw_dataset(rng, n)
    model = MLPRegressor(
        hidden_layer_sizes=(48, 48),
        activation=activation,
        max_iter=80,
        learning_rate_init=0.003,
        random_state=0,
    )
    return [tabulate_coalitions(model.fit(x.astype("f4"), y).predict, x[0], x.mean(axis=0))]


def build_saturated_game(rng, n, variant):
    x, y = draw_dataset(rng, n)
    model = MLPClassifier(hidden_layer_sizes=(32, 32), max_iter=40, learning_rate_init=0.004, random_state=0)
    model.fit(x.astype("f4"), y > 0)
    row, baseline = x[np.argsort(y)[[int(0.9 * len(y)), int((0.5, 0.3, 0.1)[variant] * len(y))]]]
    return [tabulate_coalitions(lambda points: model.predict_proba(points)[:, 1], row, baseline)]


def build_svm_game(rng, n, variant):
    x, y = draw_dataset(rng, n, 400)
    gamma = (1, 2, 4)[variant] / n
    model = SVR(gamma=gamma, C=3).fit(x, y)
    vectors = model.support_vectors_

    def predict(points):
        distances = (points**2).sum(axis=1)[:, None] - 2 * points @ vectors.T + (vectors**2).sum(axis=1)
        return np.exp(-gamma * distances) @ model.dual_coef_[0]

    return [tabulate_coalitions(predict, x[0] + rng.normal(0, 0.5, n), x.mean(axis=0))]


def build_conjunction(conditions, value):
    """The block that has `value` where each player is as `conditions` says."""
    players = sorted(conditions)
    table = np.zeros(2 ** len(players))
    table[sum(conditions[player] << bit for bit, player in enumerate(players))] = value
    return players, table


def build_tree_game(rng, n, variant):
    x, y = draw_dataset(rng, n, 3000)
    model = XGBRegressor(n_estimators=150, max_depth=(6, 5, 6)[variant], learning_rate=0.1, n_jobs=1).fit(x, y)

    def iter_leaves(node, conditions):
        if "leaf" in node:
            yield build_conjunction(conditions, node["leaf"])
            return
        feature = int(node["split"][1:])
        sides = [int(point[feature] >= node["split_condition"]) for point in (x[1], x[0])]
        if sides[0] == sides[1] or feature in conditions:
            yield from iter_leaves(node["children"][sides[conditions.get(feature, 0)]], conditions)
        else:
            for present in (0, 1):
                yield from iter_leaves(node["children"][sides[present]], conditions | {feature: present})

    dumps = model.get_booster().get_dump(dump_format="json")
    return [block for dump in dumps for block in iter_leaves(json.loads(dump), {})]


def build_planted_game(rng, n, variant):
    """Main effects, and synergies of up to 10 features whose sizes span two orders of magnitude."""
    sizes = [*rng.integers(2, 11, (60, 100, 150)[variant])]
    blocks = [build_conjunction({player: 1}, rng.normal()) for player in range(n)]
    for size in sizes:
        conditions = dict.fromkeys(rng.choice(n, size, replace=False).tolist(), 1)
        blocks.append(build_conjunction(conditions, rng.normal() * 10 ** rng.uniform(-1.5, 0.5)))
    return blocks


BUILDERS = {
    "smooth": lambda rng, n, variant: build_network_game(rng, n, "tanh", variant),
    "relu": lambda rng, n, variant: build_network_game(rng, n, "relu", variant),
    "saturated": build_saturated_game,
    "svm": build_svm_game,
    "trees": build_tree_game,
    "planted": build_planted_game,
}

warnings.simplefilter("ignore")
for family, widths in games.WIDTHS[sys.argv[1]].items():
    for variant, n in enumerate(widths):
        name = f"{sys.argv[1]}-{family}-{n}"
        if not (games.DIRECTORY / f"{name}.npz").exists():
            games.save_game(name, BUILDERS[family](np.random.default_rng(zlib.crc32(name.encode())), n, variant))

"""Wide games whose strongest Shapley-Taylor interactions are known."""

import json
import zlib
from collections import Counter
from dataclasses import dataclass
from itertools import combinations, product
from math import comb, prod
from pathlib import Path

import numpy as np

from benchmarks.harness import WORK_DIRECTORY

DIRECTORY = WORK_DIRECTORY / "search"
REFERENCE_PATH = Path(__file__).with_name("reference.npz")
PLANTED_COUNT = 20


@dataclass(frozen=True)
class BenchmarkGame:
    half: str
    family: str
    variant: str
    n: int
    order: int = 2

    @property
    def name(self):
        return f"{self.family}-{self.variant}-{self.n}"

    @property
    def is_network(self):
        return self.family in ("image", "text")

    def build_function(self):
        """Return the function from masks [coalition, player] to values."""
        if not self.is_network:
            return SynergyGame(self.load_synergies(), self.n)
        from benchmarks.search import networks

        return networks.NetworkGame(networks.create_spec(self.family, self.variant, self.n))

    def load_synergies(self):
        path = DIRECTORY / f"{self.name}.json"
        if not path.exists():
            build_synergies = train_trees if self.family == "trees" else plant_synergies
            synergies = build_synergies(self, np.random.default_rng(zlib.crc32(self.name.encode())))
            DIRECTORY.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps([item for item in synergies.items() if item[0] and abs(item[1]) > 1e-12]))
        return {tuple(term): value for term, value in json.loads(path.read_text())}

    def load_truth(self):
        """Map each set of two or more players to its value and that value's standard error."""
        if self.is_network:
            return {(int(i), int(j)): rest for i, j, *rest in np.load(REFERENCE_PATH)[self.name].tolist()}
        values = Counter()
        for term, value in self.load_synergies().items():
            size = min(len(term), self.order)
            for members in combinations(term, size) if size > 1 else ():
                values[members] += value / comb(len(term), size)
        return {members: (value, 0) for members, value in values.items()}


class SynergyGame:
    def __init__(self, synergies, n):
        self.main_effects = np.array([synergies.get((player,), 0) for player in range(n)], float)
        terms, width = [term for term in synergies if len(term) > 1], max(map(len, synergies))
        self.terms = np.array([term + term[:1] * (width - len(term)) for term in terms])
        self.values = np.array([synergies[term] for term in terms])

    def __call__(self, masks):
        blocks = np.array_split(np.asarray(masks, bool), 1 + len(masks) // 512)
        return np.concatenate(
            [block @ self.main_effects + self.values @ block.T[self.terms].all(1) for block in blocks]
        )


def plant_synergies(game, rng):
    """20 strong sets. `noisy` adds 200 weak ones, and `cancelling` has products such as (a − b)(c − d).

    In the family `subsets`, every player has a main effect, and so does one subset of each strong set.
    """

    def draw_term(size):
        return tuple(sorted(rng.choice(game.n, size, replace=False).tolist()))

    synergies = Counter()
    for index in range(PLANTED_COUNT):
        size, value = 2 + index % (game.order - 1), rng.choice([-1, 1]) * rng.uniform(0.5, 2)
        if game.variant == "cancelling" and index % 4 == 0:
            for factors in product(*(zip(draw_term(2), (1, -1), strict=True) for _ in range(size))):
                players, signs = zip(*factors, strict=True)
                synergies[tuple(sorted(players))] += value * prod(signs)
            continue
        synergies[term := draw_term(size)] += value
        if game.family == "subsets":
            synergies[term[1:]] += rng.normal(0, 0.5)
    for index in range(200 * (game.variant == "noisy")):
        synergies[draw_term(2 + index % 3)] += rng.normal(0, 0.04)
    for player in range(game.n * (game.family == "subsets")):
        synergies[player,] += rng.laplace(0, 0.1)
    return synergies


def train_trees(game, rng):
    """The synergies of 150 boosted trees, between two of their training rows."""
    from xgboost import XGBRegressor

    x = rng.normal(size=(3000, game.n)).astype(np.float32)
    columns = x[:, rng.choice(game.n, 60, replace=False)].T
    y = sum(np.tanh(column) * 0.95**rank for rank, column in enumerate(columns)) + rng.normal(0, 0.3, len(x))
    for rank in range(30):
        y += 2 * 0.95**rank * (columns[rng.choice(30, 2 + rank % 2, replace=False)] > 0).all(axis=0) * rng.normal()
    model = XGBRegressor(n_estimators=150, max_depth=int(game.variant[-1]), learning_rate=0.1, max_bin=16, n_jobs=1)

    def expand_tree(node):
        if "leaf" in node:
            return {(): node["leaf"]}
        feature = int(node["split"][1:])
        absent, present = (node["children"][int(row[feature] >= node["split_condition"])] for row in x[:2])
        synergies = Counter(expand_tree(absent))
        if absent is not present:
            differences = Counter(expand_tree(present))
            differences.subtract(synergies)
            for term, value in differences.items():
                synergies[tuple(sorted({*term, feature}))] += value
        return synergies

    synergies = Counter()
    for dump in model.fit(x, y).get_booster().get_dump(dump_format="json"):
        synergies.update(expand_tree(json.loads(dump)))
    return synergies


GAMES = [
    BenchmarkGame(half, *arguments)
    for half, rows in {
        "tune": [
            ("no subsets", "noisy", 300, 3),
            ("no subsets", "cancelling", 800, 2),
            ("no subsets", "exact", 3000, 4),
            ("subsets", "exact", 250, 2),
            ("subsets", "noisy", 1000, 3),
            ("subsets", "exact", 2500, 3),
            ("trees", "depth4", 300, 2),
            ("trees", "depth6", 800, 2),
            ("trees", "depth5", 400, 3),
        ],
        "report": [
            ("no subsets", "cancelling", 200, 3),
            ("no subsets", "exact", 1500, 3),
            ("no subsets", "noisy", 5000, 2),
            ("subsets", "noisy", 200, 4),
            ("subsets", "exact", 1500, 3),
            ("subsets", "exact", 5000, 2),
            ("trees", "depth6", 200, 2),
            ("trees", "depth4", 500, 3),
            ("trees", "depth5", 1500, 2),
            ("image", "cat", 49),
            ("text", "tea", 49),
        ],
    }.items()
    for arguments in rows
]

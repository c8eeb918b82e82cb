"""Games with known values, and the trials run on them. Needs only numpy, so the peer can import it.

A game is a sum of blocks, each a full table over a few players: one block for a small model,
one for each reachable leaf of a tree ensemble, one for each planted synergy.
"""

from dataclasses import dataclass
from itertools import count, cycle

import numpy as np

from benchmarks.harness import WORK_DIRECTORY

DIRECTORY = WORK_DIRECTORY / "accuracy"
WIDTHS = {
    "tune": {
        "smooth": (15, 18, 40),
        "relu": (14, 18, 40),
        "saturated": (14, 16, 18),
        "svm": (14, 16, 18),
        "trees": (18, 40, 100),
        "planted": (18, 40, 100),
    },
    "report": {
        "smooth": (14, 20, 30),
        "relu": (16, 19, 60),
        "saturated": (15, 17, 20),
        "svm": (15, 17, 19),
        "trees": (16, 30, 200),
        "planted": (20, 50, 200),
    },
}
MODEL_WIDTHS = {
    "tune": {
        "logistic": (16, 17, 18),
        "wide network": (260, 500, 1000),
        "wide rules": (260, 450, 800),
        "wide dense": (260, 450, 800),
        "heavy-tailed": (20, 32, 50),
        "skewed": (16, 26, 40),
    },
    "report": {
        "logistic": (18, 16, 17),
        "wide network": (250, 600, 2000),
        "wide rules": (300, 500, 1000),
        "wide dense": (250, 500, 1200),
        "heavy-tailed": (18, 30, 60),
        "skewed": (14, 28, 45),
    },
}
"""The families of `models`. They measure coverage only: shapiq isn't run on them."""
BACKGROUND_FAMILIES = ("heavy-tailed", "skewed")
SEEDS = {"tune": 1, "report": 2}
TASKS = {
    1: ("shapley", "banzhaf"),
    2: ("shapley-taylor", "k-sii", "faith-shap", "shapley-taylor", "faith-banzhaf"),
    3: ("shapley-taylor", "shapley-interaction", "faith-shap", "k-sii"),
}


@dataclass(frozen=True)
class Trial:
    half: str
    family: str
    n: int
    method: str
    order: int
    budget: int

    @property
    def game(self):
        return f"{self.half}-{self.family}-{self.n}"

    @property
    def name(self):
        return f"{self.game}-{self.method}-{self.order}-{self.budget}"


def iter_trials(half):
    """Each game at orders 1 to 3 and two budgets. The methods take turns."""
    counters = {order: count() for order in TASKS}
    for family, widths in WIDTHS[half].items():
        for n in widths:
            for order in (1, 2, 3) if n <= 30 else (1, 2):
                for budget in (500, 2000) if n <= 20 else (2000, 8000):
                    method = TASKS[order][next(counters[order]) * 2 // 3 % len(TASKS[order])]
                    yield Trial(half, family, n, method, order, budget)


def list_model_trials(half):
    """Return each model of MODEL_WIDTHS at orders 1 and 2 and two budgets, with the methods in rotation."""
    methods = {order: cycle(names) for order, names in TASKS.items()}
    return [
        Trial(half, family, n, next(methods[order]), order, budget)
        for family, widths in MODEL_WIDTHS[half].items()
        for n in widths
        for order in (1, 2)
        for budget in ((40_000, 250_000) if family in BACKGROUND_FAMILIES else (12 * n, 8 * n + 30_000))
    ]


def save_game(name, blocks):
    DIRECTORY.mkdir(parents=True, exist_ok=True)
    players, tables = zip(*blocks, strict=True)
    np.savez(
        DIRECTORY / f"{name}.npz",
        widths=[len(block_players) for block_players in players],
        players=np.concatenate(players).astype(int),
        tables=np.concatenate(tables),
    )


def load_game(name):
    """[(players, table)]. Bit j of a table's index stands for its player j."""
    with np.load(DIRECTORY / f"{name}.npz") as file:
        players = np.split(file["players"], np.cumsum(file["widths"])[:-1])
        return list(zip(players, np.split(file["tables"], np.cumsum(2 ** file["widths"])[:-1]), strict=True))


def evaluate_coalitions(blocks, masks):
    columns = np.ascontiguousarray(masks.T, np.float32)
    return sum(
        table[(2 ** np.arange(len(players), dtype=np.float32) @ columns[players]).astype(int)]
        for players, table in blocks
    )

"""shapiq's searching estimators, each at several settings."""

import json
import warnings

import numpy as np
from lightgbm import LGBMRegressor
from scipy.stats import binom
from shapiq import approximator as estimators
from xgboost import XGBRegressor

from benchmarks.search.games import DIRECTORY


def create_lightgbm():
    return LGBMRegressor(max_depth=5, n_estimators=500, min_child_samples=10, n_jobs=1, verbose=-1, force_col_wise=True)


def list_sizes(n):
    """ProxySPEX's default weights, which overflow a float past 1,029 players."""
    return binom.pmf(np.arange(n + 1), n, 0.5).clip(1e-300)


SETTINGS = {
    "ProxySPEX": lambda n: {"proxy_model": create_lightgbm(), "sampling_weights": list_sizes(n)},
    "ProxySHAP": lambda n: {"proxy_model": XGBRegressor(n_jobs=1)},
    "ProxySHAP, lightgbm": lambda n: {"proxy_model": create_lightgbm()},
}
NETWORK_SETTINGS = {
    "ProxySPEX, uniform sizes": lambda n: {
        "proxy_model": create_lightgbm(),
        "sampling_weights": np.ones(n + 1),
        "pairing_trick": True,
    },
}
SLOW_SETTINGS = {"SPEX": lambda n: {"degree_parameter": 3}, "ProxySPEX, grid search": lambda n: {}}
"""SPEX compiles for half a minute for each game, and a grid search takes 40 fits."""


def list_budgets(game):
    """A fit to 5,000 features takes a minute for each 1,000 calls."""
    return (2048,) if game.is_network else (1000,) if game.n > 2000 else (1000, 2000)


def list_peers(game, includes_slow):
    """The grid search keeps the default weights, which limit it to the narrower games."""
    names = SETTINGS | (NETWORK_SETTINGS if game.is_network else {}) | (SLOW_SETTINGS if includes_slow else {})
    return [name for name in names if "grid search" not in name or game.n <= 1000]


def find_top_sets(peer, game, evaluate, budget, seed, count):
    """Return the `count` strongest sets of two or more players, or none if `budget` is below the peer's minimum."""
    warnings.simplefilter("ignore")
    arguments = (SETTINGS | NETWORK_SETTINGS | SLOW_SETTINGS)[peer](game.n)
    estimator_class = getattr(estimators, peer.split(",")[0])
    estimator = estimator_class(n=game.n, max_order=game.order, index="STII", random_state=seed, **arguments)
    try:
        values = estimator.approximate(budget, evaluate).dict_values
    except ValueError as error:
        if "Insufficient budget" not in str(error):
            raise
        return []
    sets = [tuple(map(int, members)) for members in values if len(members) > 1]
    return sorted(sets, key=lambda members: -abs(values[members]))[:count]


def load_top_sets(peer, game, evaluate, budget, seed, count):
    """`find_top_sets`, saved in the work directory."""
    path = DIRECTORY / "peers" / f"{game.name} {peer} {budget} {seed}.json"
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(find_top_sets(peer, game, evaluate, budget, seed, count)))
    return list(map(tuple, json.loads(path.read_text())))

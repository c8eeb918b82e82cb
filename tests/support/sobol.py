"""Functions whose decomposition over a population is known."""

import numpy as np

from synergy_cli import decompose

MAIN_1, MAIN_2, PAIR = (1 + 0.1 * np.pi**4 / 5) ** 2 / 2, 49 / 8, 0.01 * np.pi**8 * 8 / 225
TOTAL = MAIN_1 + MAIN_2 + PAIR


def compute_ishigami(x):
    return np.sin(x[:, 0]) * (1 + 0.1 * np.square(x[:, 2] ** 2)) + 7 * np.sin(x[:, 1]) ** 2


def compute_products(x):
    return x[:, 0] + 0.5 * x[:, 2] + x[:, 0] * x[:, 1] * (1 + x[:, 2])


def estimate_known_values(name, seed, row_count, **keys):
    """Return [statistic, 3]: the estimate, its error and the true value, for `ishigami` or for Gaussian `products`."""
    rng = np.random.default_rng(seed)
    rows = rng.uniform(-np.pi, np.pi, (row_count, 3)) if name == "ishigami" else rng.normal(size=(row_count, 3))
    function = compute_ishigami if name == "ishigami" else compute_products
    result = decompose(function, rows, features=list("abc"), label=function(rows) + rng.normal(size=row_count), **keys)
    entries = {"": result, "loss": result.loss} | {entry["name"]: entry for entry in result.features}
    entries |= {"".join(entry["features"]): entry for entry in result.sets}
    pair, pair_variance, interactions, mains = (
        ("ac", PAIR, PAIR, (MAIN_1, MAIN_2, 0)) if name == "ishigami" else ("ab", 1, 2, (1, 0, 0.25))
    )
    total = interactions + sum(mains)
    expected = [
        ("", "h2_total", interactions / total),
        *((feature, "variance_share", variance / total) for feature, variance in zip("abc", mains, strict=True)),
        ("c", "h2", pair_variance / total),
        (pair, "variance_share", pair_variance / total),
        (pair, "h2", pair_variance / (pair_variance + mains[0])),
        (pair, "loss_increase", pair_variance),
        ("loss", "main_effects", 1 + interactions),
        ("", "covariance_share", 0),
    ]
    return np.array(
        [(entries[key][statistic], entries[key][f"{statistic}_error"], value) for key, statistic, value in expected]
    )

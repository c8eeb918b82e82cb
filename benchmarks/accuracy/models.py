"""Wide models and skewed backgrounds, generated from a seed, whose exact values are cheap."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass
from functools import lru_cache

import numpy as np

from benchmarks.accuracy import games
from synergy_cli.core import subsets
from synergy_cli.core.game import ModelGame, RoundingNoise
from synergy_cli.core.inputs import InputBatch
from synergy_cli.engines.exact import moebius
from synergy_cli.engines.terms.product_games import ProductGameSum
from synergy_cli.engines.terms.set_table import get_complete_table


def compute_block_values(blocks, n, method_order):
    """Return the exact values of a sum of (players, table) blocks, as [set]."""
    values = np.zeros(subsets.count_subsets(n, method_order.order))
    for players, table in blocks:
        if len(players):
            ranks = subsets.rank_player_subsets(players, method_order.order, n)
            values[ranks] += moebius.distribute_synergies(moebius.compute_moebius_transform(table[None]), method_order)[
                0
            ]
    return values


def build_model_game(predict, row, background):
    n = len(row)
    weights = np.full(len(background), 1 / len(background))
    names = tuple(map(str, range(n)))
    batch = InputBatch(names, {"x": np.arange(n)}, {"x": row[None]}, np.arange(1), {"x": background}, weights)
    return ModelGame(batch, lambda inputs: predict(inputs["x"])[:, None], 1, RoundingNoise(2.0**-50), 1024)


@dataclass
class SparseNetwork:
    """Σ_u outer[u] · activation(inner[u] ∘ x[features[u]]). Each unit is enumerated on its own."""

    features: np.ndarray
    inner: np.ndarray
    outer: np.ndarray
    activation: Callable
    row: np.ndarray
    background: np.ndarray

    def predict(self, x):
        return self.activation(x[:, self.features] * self.inner) @ self.outer

    def compute_values(self, method_order):
        width = self.features.shape[1]
        masks = np.arange(2**width)[:, None] >> np.arange(width) & 1
        blocks = []
        for features, inner, outer in zip(self.features, self.inner, self.outer, strict=True):
            inputs = np.where(masks, self.row[features], self.background[:, None, features])
            blocks.append((features, outer * self.activation(inputs * inner).mean(axis=0)))
        return compute_block_values(blocks, len(self.row), method_order)


@dataclass
class DenseNetwork:
    """Σ_u outer[u] · cos(inner[u] · x + phases[u]) against a zero baseline: a sum of product games."""

    inner: np.ndarray
    phases: np.ndarray
    outer: np.ndarray
    row: np.ndarray
    background: np.ndarray

    def predict(self, x):
        return np.cos(x @ self.inner.T + self.phases) @ self.outer

    def compute_values(self, method_order):
        games = ProductGameSum.from_angles(self.outer[None], self.phases, (self.inner * self.row).T)
        tables = [get_complete_table(len(self.row), size) for size in range(1, method_order.order + 1)]
        return np.concatenate([games.compute_interactions(method_order, table, 1e-12)[0][0] for table in tables])


def build_sparse_network(rng, background, unit_count, width, scale, activation):
    n = background.shape[1]
    features = np.sort([rng.choice(n, width, replace=False) for _ in range(unit_count)])
    inner, outer = rng.normal(0, scale, features.shape), rng.exponential(size=unit_count)
    return SparseNetwork(features, inner, outer, activation, rng.normal(size=n), background)


def build_wide_network(rng, n, variant):
    activation = (lambda z: np.maximum(z.sum(axis=-1) - 0.5, 0)) if variant == 1 else _compute_tanh
    return build_sparse_network(rng, np.zeros((1, n)), n // 5, 7, 0.6, activation)


def _compute_tanh(terms):
    return np.tanh(terms.sum(axis=-1))


def build_wide_rules(rng, n, variant):
    """Conjunctions of thresholds, as the leaves of a tree ensemble are."""
    return build_sparse_network(
        rng, np.zeros((1, n)), n, 3 + variant, 1.0, lambda z: (np.cos(5 * z) > 0.5).all(axis=-1).astype(float)
    )


def build_wide_dense(rng, n, variant):
    unit_count = (8, 64, 24)[variant]
    inner = rng.normal(0, 1.2 / n**0.5, (unit_count, n)) * rng.lognormal(-0.25, 0.5, n)
    phases, outer = rng.uniform(0, 2 * np.pi, unit_count), rng.normal(size=unit_count)
    return DenseNetwork(inner, phases, outer, rng.normal(size=n), np.zeros((1, n)))


def build_heavy_tailed(rng, n, variant):
    """Exponentials of Student's t: a few baselines dominate the mean."""
    background = rng.standard_t((4, 5, 3)[variant], (5000, n))
    return build_sparse_network(rng, background, n // 5, 6, 0.4, lambda z: np.exp(z.sum(axis=-1).clip(max=20)))


def build_skewed(rng, n, variant):
    """Log-normal or zero-inflated columns. A product may be small at a baseline and large in a coalition."""
    background = rng.lognormal(0, 1.2, (3000, n))
    if variant == 1:
        background *= 20 * (rng.random(background.shape) < 0.02)
    activation = (lambda z: np.maximum(z.sum(axis=-1), 0) ** 2) if variant == 0 else lambda z: z.prod(axis=-1)
    return build_sparse_network(rng, background, n, 3, 1.0, activation)


def build_logistic(rng, n, variant):
    """A probability. In variant 0 all weights are positive, so it is steep along the diagonal."""
    inner = rng.normal(0, (1.5, 1.2, 0.5)[variant], (1, n))
    inner = abs(inner) if variant == 0 else inner

    def compute_probability(terms):
        return 1 / (1 + np.exp(0.4 * inner.sum() - terms.sum(axis=-1)))

    return SparseNetwork(np.arange(n)[None], inner, np.ones(1), compute_probability, np.ones(n), np.zeros((1, n)))


BUILDERS = {
    "logistic": build_logistic,
    "wide network": build_wide_network,
    "wide rules": build_wide_rules,
    "wide dense": build_wide_dense,
    "heavy-tailed": build_heavy_tailed,
    "skewed": build_skewed,
}


@lru_cache(maxsize=1)
def build_model(half, family, n):
    rng = np.random.default_rng(zlib.crc32(f"{half}-{family}-{n}".encode()))
    return BUILDERS[family](rng, n, games.MODEL_WIDTHS[half][family].index(n))

"""A Gaussian process on main effects and pairs, for games that are not sparse.

Player i has an importance s_i. Its main effect has a prior variance in proportion to s_i, and the pair (i, j) one in
proportion to s_i · s_j and to the weight of its relation. All of these are learned by MacKay's fixed-point updates.
Each coefficient is a quadratic in ξ = 2 · density − 1, so that a method's value is a mean over its own context sizes.
"""

from collections.abc import Sequence

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints
from synergy_cli.engines.sampled.linalg import invert_cholesky
from synergy_cli.engines.sampled.search.paired_sample import PairedSample
from synergy_cli.engines.sampled.search.relations import Relation

STEP_COUNT = 8
PAIR_SLOPES = np.array([1.0, 1.0, 0.5])
"""The prior variance of a pair's coefficients of 1, ξ and ξ²."""
IMPORTANCE_PRIOR_WEIGHT, RELATION_PRIOR_WEIGHT = 2.0, 2.0
"""In well-determined coefficients."""
NEIGHBOR_SMOOTHING = 0.5
"""The weight of its relatives' mean importance in a player's prior importance."""


class PairProcess:
    def __init__(self, sample: PairedSample, relations: Sequence[Relation], importances: Floats) -> None:
        self.masks, self.relations = sample.centered_masks, [item for item in relations if len(item.pairs)]
        self.powers = (2 * sample.densities - 1) ** np.arange(3)[:, None]
        self.scale = float(sample.remove_trend(sample.components).std()) or 1.0
        self.target = sample.remove_trend(sample.components) / self.scale
        self.trend_kernels = np.stack([len(sample) * basis @ basis.T for basis in sample.trend_bases])
        self.products = [self.masks[:, item.pairs].prod(axis=-1) for item in self.relations]
        self.prior_importances = self.importances = importances / importances.mean()
        n, (even_variance, odd_variance) = len(importances), (self.target**2).mean(axis=1) + 1e-6
        self.noise_variances = np.array([even_variance, odd_variance]) / 3
        self.main_variances = np.array([odd_variance, even_variance, even_variance]) * 3 / n
        """[power of ξ]"""
        self.ratios = np.array([1, *(item.variance_ratio for item in self.relations)])
        counts = np.array([n * n / 2, *(len(item.pairs) for item in self.relations)])
        self.pair_variances = self.ratios * 8 * even_variance / (self.ratios @ counts)
        """Of any pair, and then what each relation adds."""
        for _ in range(STEP_COUNT):
            self._update_hyperparameters(*self._solve_duals())
        self._solve_duals()

    def compute_held_out_variances(self) -> Floats:
        """Return [parity]: the mean squared leave-one-out residual."""
        residuals = self.duals / self.inverses.diagonal(axis1=1, axis2=2)
        variances: Floats = (residuals**2).mean(axis=1) * self.scale**2
        return variances

    def compute_prior_variances(self) -> Floats:
        """Return [player, player], for the upper triangle."""
        variances = np.full((len(self.importances),) * 2, self.pair_variances[0])
        for relation, variance in zip(self.relations, self.pair_variances[1:], strict=True):
            variances[*relation.pairs.T] += variance
        return np.triu(variances * np.outer(self.importances, self.importances), 1)

    def predict_mains(self, moments: Floats) -> tuple[Floats, Floats]:
        """Return the mean and the variance [player], over contexts whose ξ has `moments` [power]."""
        return self._predict(self.masks, self.importances, self.main_variances, moments, 1)

    def predict_pairs(self, moments: Floats, count: int, is_selected: Bools) -> tuple[Ints, Floats, Floats]:
        """Return the best `count` pairs of `is_selected` [player, player], their means and their variances."""
        priors = self.compute_prior_variances() * is_selected
        duals = self._weigh_powers(PAIR_SLOPES * moments, 0) * self.duals
        means = priors * (self.masks.T * duals.sum(axis=0).astype("f4") @ self.masks)
        scores = abs(means) + 2 * np.sqrt(priors * (PAIR_SLOPES @ moments**2))
        best = np.argsort(-scores.ravel(), kind="stable")[: min(count, np.count_nonzero(priors))]
        pairs = np.column_stack(np.divmod(best, len(priors)))
        return pairs, *self._predict(self.masks[:, pairs].prod(axis=-1), priors[*pairs.T], PAIR_SLOPES, moments, 0)

    def _predict(
        self, columns: Floats, priors: Floats, slopes: Floats, moments: Floats, parity: int
    ) -> tuple[Floats, Floats]:
        covariances = self._weigh_powers(slopes * moments, parity)[..., None] * columns * priors
        means = np.einsum("kp,kpc->c", self.duals, covariances)
        explained = np.einsum("kpc,kpc->c", covariances, self.inverses @ covariances)
        return means * self.scale, (priors * (slopes @ moments**2) - explained).clip(0) * self.scale**2

    def _weigh_powers(self, weights: Floats, parity: int) -> Floats:
        """Return [parity, pair]: the parts of the polynomial in ξ with `weights`, as a factor of `parity`."""
        terms = weights[:, None] * self.powers
        return np.roll([terms[0] + terms[2], terms[1]], parity, axis=0)

    def _build_slope_kernels(self, variances: Floats, parity: int) -> Floats:
        """Return [parity, pair, pair]: the covariance of such a polynomial, whose coefficients have `variances`."""
        scaled = self.powers * np.sqrt(variances)[:, None]
        return np.roll([scaled[::2].T @ scaled[::2], scaled[1:2].T @ scaled[1:2]], parity, axis=0).astype("f4")

    def _get_pair_importances(self, relation: Relation) -> Floats:
        importances: Floats = self.importances[relation.pairs].prod(axis=1).astype("f4")
        return importances

    def _solve_duals(self) -> tuple[Floats, Floats, Floats]:
        linear = self.masks * self.importances.astype("f4") @ self.masks.T
        quadratic = linear**2 * np.float32(self.pair_variances[0] / 2)
        for relation, columns, variance in zip(self.relations, self.products, self.pair_variances[1:], strict=True):
            quadratic += columns * (self._get_pair_importances(relation) * np.float32(variance)) @ columns.T
        main_factors, pair_factors = (
            self._build_slope_kernels(self.main_variances, 1),
            self._build_slope_kernels(PAIR_SLOPES, 0),
        )
        kernels = self.trend_kernels + (main_factors * linear + pair_factors * quadratic)
        kernels += self.noise_variances[:, None, None] * np.eye(len(linear))
        self.inverses = np.stack([(factor := invert_cholesky(kernel)).T @ factor for kernel in kernels])
        self.duals = np.matvec(self.inverses, self.target)
        return linear, main_factors, pair_factors

    def _update_hyperparameters(self, linear: Floats, main_factors: Floats, pair_factors: Floats) -> None:
        """Multiply each variance by its coefficients' squared z-scores over their effective number.

        The axis `statistic` holds those two, which are the same linear function of ααᵀ and of K⁻¹.
        """
        outer_products: Floats = self.duals[:, :, None] * self.duals[:, None]
        statistics = np.array([outer_products, self.inverses], np.float32)
        """[statistic, parity, pair, pair]"""
        by_pair = (statistics * pair_factors).sum(axis=1)
        by_player = (statistics * main_factors).sum(axis=1) + by_pair * linear * np.float32(self.pair_variances[0])
        player_sums = (by_player @ self.masks * self.masks).sum(axis=1) * self.importances
        pair_sums = [(by_pair * linear**2).sum(axis=(1, 2)) * self.pair_variances[0] / 2]
        for relation, columns, variance in zip(self.relations, self.products, self.pair_variances[1:], strict=True):
            sums = (by_pair @ columns * columns).sum(axis=1) * self._get_pair_importances(relation) * variance
            pair_sums.append(sums.sum(axis=1))
            np.add.at(player_sums.T, relation.pairs, sums.T[:, None])
        for power, factors in enumerate(self.powers.astype("f4")):
            squares, count = (statistics[:, (power + 1) % 2] * linear) @ factors @ factors * self.main_variances[power]
            self.main_variances[power] *= (squares + 1) / (count + 1)
        squares, counts = statistics.trace(axis1=2, axis2=3)
        self.noise_variances = (self.noise_variances * squares / counts).clip(1e-4)
        squares, counts = np.transpose(pair_sums)
        priors = self.ratios * ((self.pair_variances / self.ratios) @ counts / counts.sum())
        self.pair_variances = (self.pair_variances * squares + RELATION_PRIOR_WEIGHT * priors) / (
            counts + RELATION_PRIOR_WEIGHT
        )
        (squares, counts), priors = player_sums, self._smooth_importances()
        importances = (self.importances * squares + IMPORTANCE_PRIOR_WEIGHT * priors) / (
            counts + IMPORTANCE_PRIOR_WEIGHT
        )
        self.importances = importances.clip(1e-3)

    def _smooth_importances(self) -> Floats:
        """Return [player]: the prior importance, raised where relatives turned out important."""
        totals, weights = np.zeros(len(self.importances)), np.zeros(len(self.importances))
        for relation in self.relations:
            np.add.at(totals, relation.pairs, relation.variance_ratio * self.importances[relation.pairs[:, ::-1]])
            np.add.at(weights, relation.pairs, relation.variance_ratio)
        smoothed: Floats = self.prior_importances * ((totals + 10) / (weights + 10)) ** NEIGHBOR_SMOOTHING
        return smoothed

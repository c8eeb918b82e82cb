"""Stepwise regression for a game's largest synergies. Candidate terms differ from current ones by one player."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Bools, Floats
from synergy_cli.core.parallel import report_progress
from synergy_cli.engines.sampled.linalg import eliminate_backward, invert_cholesky, select_forward
from synergy_cli.engines.sampled.sparse import DesignMatrix, SparseSurrogate, Term
from synergy_cli.engines.sampled.surrogate import SurrogateEnsemble

MAX_TERM_SIZE = 16
MAX_PARENTS = 300
CHILD_COUNT = 120
MAX_TERMS = 1000
MAX_ROUNDS = 60
MIN_T_SQUARED = 16.0
"""The squared t-statistic that retains a term. The maximum over thousands of null candidates is about 12."""
VALIDATION_STRIDE = 8
"""One pair in this many is held out for early stopping."""
EARLY_STOPPING_ROUNDS = 4
KNOT_COUNT = 12


def add_sparse_surrogate(
    ensemble: SurrogateEnsemble,
    pair_count: int,
    flop_budget: float,
    noise_std: float,
    rng: np.random.Generator,
    initial_terms: Sequence[Term] = (),
) -> SurrogateEnsemble:
    """Select terms on the first `pair_count` pairs until `flop_budget` is spent or the validation loss stalls.

    `initial_terms` come from a search on fewer pairs.
    """
    sample, target = ensemble.sample[:pair_count], ensemble.residual[:, :pair_count]
    is_held_out = np.arange(pair_count) % VALIDATION_STRIDE == 0
    is_held_out[: sample.player_count + 1] = False  # stratum 1 identifies the individual players
    regression = _StepwiseRegression(sample.masks[~is_held_out], target[:, ~is_held_out], noise_std)
    result = regression.fit(list(initial_terms) or [(player,) for player in range(sample.player_count)])
    best_loss, stalled_rounds = np.inf, 0
    best_terms = new_terms = result.surrogate.terms
    for _ in range(MAX_ROUNDS):
        report_progress()
        terms = result.surrogate.terms
        loss = float(np.mean((target[:, is_held_out] - result.surrogate.predict(sample[is_held_out])) ** 2))
        stalled_rounds = 0 if loss < 0.97 * best_loss else stalled_rounds + 1
        if loss < best_loss:
            best_loss, best_terms = loss, terms
        if stalled_rounds == EARLY_STOPPING_ROUNDS or regression.flops > flop_budget or result.loss <= noise_std**2:
            break
        result = regression.fit(terms, regression.propose_terms(result, new_terms, rng))
        new_terms = sorted(set(result.surrogate.terms).difference(terms))
    result = _StepwiseRegression(sample.masks, target, noise_std).fit(best_terms)
    leverage = (len(best_terms) + KNOT_COUNT) / target.size
    inflation = max(np.sqrt(best_loss / max(result.loss, noise_std**2)), 1 / (1 - leverage))
    return ensemble.add_surrogate(result.surrogate, np.full((2, pair_count), inflation))


@dataclass(frozen=True)
class _RegressionFit:
    surrogate: SparseSurrogate
    residual: Floats
    """[point]"""

    @property
    def loss(self) -> float:
        """The mean squared residual of a parity component."""
        return float(np.mean(self.residual**2)) / 2


class _StepwiseRegression:
    """Every fit includes a linear spline in the coalition size, which would otherwise take many terms.

    All columns are integers, so their Gram matrix is exact in float32.
    """

    def __init__(self, masks: Bools, components: Floats, noise_std: float) -> None:
        self.player_count = n = masks.shape[1]
        self.design_matrix = DesignMatrix(masks)
        self.target = np.concatenate([components[0] + components[1], components[0] - components[1]])
        self.noise_std = noise_std
        sizes, spacing = self.design_matrix.is_present.sum(axis=1), -(-n // KNOT_COUNT)
        self.spline_basis = np.maximum(spacing - abs(np.arange(0, n + spacing, spacing)[:, None] - np.arange(n + 1)), 0)
        """[knot, size]"""
        self.spline_columns = self.spline_basis[:, sizes].astype(np.float32)
        self.presence = self.design_matrix.is_present.astype(np.float32)
        self.size_fractions = self.presence.mean(axis=1, keepdims=True)
        self.flops = 0.0

    def propose_terms(self, result: _RegressionFit, new_terms: list[Term], rng: np.random.Generator) -> list[Term]:
        """Return candidates: facets of the current terms, and the best one-player extensions of terms and facets."""
        terms, n = result.surrogate.terms, self.player_count
        recent, others = (_shuffle_facets(group, rng) for group in (new_terms, terms))
        parents = list(dict.fromkeys([(), *recent[: MAX_PARENTS * 2 // 3], *others]))[:MAX_PARENTS]
        residual = result.residual.astype(np.float32)[:, None]
        # Centering removes each player's correlation with the coalition size.
        centered = (self.presence - self.size_fractions) * residual
        factors = np.hstack([centered, self.presence, residual, self.size_fractions, np.ones_like(residual)])
        sums = self.design_matrix.build_columns(parents).astype(np.float32) @ factors
        self.flops += len(parents) * (factors.size + 30 * len(factors))
        # The variance reduction from splitting each parent's coalitions by each player, as in a regression tree.
        products, counts, residual_sums, fraction_sums, totals = np.split(sums, [n, *range(2 * n, 2 * n + 3)], axis=1)
        totals = totals.clip(1)
        variances = counts * (1 - counts / totals)
        covariances = products - residual_sums * (counts - fraction_sums) / totals
        gain = np.where(variances > 0, covariances**2 / (variances + 1), 0)
        count = min(CHILD_COUNT + len(terms) // 3, gain.size - 1)
        candidates = recent[: CHILD_COUNT // 3] + others[: CHILD_COUNT // 3]
        for index in np.sort(np.argpartition(-gain.ravel(), count)[:count]).tolist():
            if gain.flat[index] and len(parent := parents[index // n]) < MAX_TERM_SIZE:
                candidates += [parent, tuple(sorted((*parent, index % n)))]
        existing = {(), *terms}
        return sorted((term for term in dict.fromkeys(candidates) if term not in existing), key=len)

    def fit(self, terms: list[Term], candidates: Sequence[Term] = ()) -> _RegressionFit:
        """Fit by least squares. With `candidates`, first run forward selection and then backward elimination."""
        all_terms, knot_count, point_count = [*terms, *candidates], len(self.spline_basis), len(self.target)
        columns = np.concatenate([self.spline_columns, self.design_matrix.build_columns(all_terms)], dtype=np.float32)
        gram = (columns @ columns.T).astype(np.float64)
        gram[range(knot_count), range(knot_count)] += 1e-3  # the size is also the sum of all players
        self.flops += len(gram) * (len(gram) / 2 + 100) * (point_count + 4 * len(terms))
        old, new = slice(knot_count + len(terms)), slice(knot_count + len(terms), None)
        inverse_cholesky = invert_cholesky(gram[old, old])
        weights, residual = self._solve_normal_equations(columns[old], inverse_cholesky.T @ inverse_cholesky)
        if candidates:
            variance = float(residual @ residual) / (point_count - 2 * len(terms))
            threshold = MIN_T_SQUARED * max(variance, self.noise_std**2)
            explained, correlations = inverse_cholesky @ gram[old, new], columns[new] @ residual.astype(np.float32)
            capacity = min(MAX_TERMS, point_count // 3) - len(terms)
            added = select_forward(gram[new, new] - explained.T @ explained, correlations, threshold / 2, capacity)
            selected = np.concatenate([np.arange(old.stop), old.stop + added])
            inverse_cholesky = invert_cholesky(gram[np.ix_(selected, selected)])
            inverse = inverse_cholesky.T @ inverse_cholesky
            extended_weights = np.pad(weights, (0, len(added))) + inverse[:, new] @ correlations[added]
            is_retained, reduced_inverse = eliminate_backward(inverse, extended_weights, threshold, knot_count)
            terms = [all_terms[index - knot_count] for index in selected[is_retained][knot_count:]]
            weights, residual = self._solve_normal_equations(columns[selected[is_retained]], reduced_inverse)
        size_effects = weights[:knot_count] @ self.spline_basis
        return _RegressionFit(SparseSurrogate(size_effects, terms, weights[knot_count:]), residual)

    def _solve_normal_equations(self, columns: Floats, inverse: Floats) -> tuple[Floats, Floats]:
        """Return the weights and the residual. One step of iterative refinement removes the float32 error."""
        weights, residual = np.zeros(len(columns)), self.target
        for _ in range(2):
            step = (inverse @ (columns @ residual.astype(np.float32))).astype(np.float32)
            weights += step
            residual = residual - step @ columns
        return weights, residual


def _shuffle_facets(terms: list[Term], rng: np.random.Generator) -> list[Term]:
    """Return `terms` and their facets, which each lack one player, in random order."""
    facets = list(dict.fromkeys(term[:index] + term[index + 1 :] for term in terms for index in range(len(term) + 1)))
    return [facets[index] for index in rng.permutation(len(facets)).tolist()]

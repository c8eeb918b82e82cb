"""Two estimates of each value from a surrogate: a shrunk one with lower squared error, and a debiased one.

The debiased estimate adds the method's values of the leave-one-out residuals to the surrogate's. It is
the jackknife form of a control variate, so its variance describes it whatever the true value is.
The shrunk estimate is better on average, but its bias is largest on the strongest values.
"""

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats
from synergy_cli.engines.sampled import strata
from synergy_cli.engines.sampled.moments import sum_by_overlap
from synergy_cli.engines.sampled.surrogate import SurrogateEnsemble
from synergy_cli.methods.base import MethodOrder

MIN_ACTIVITY = 0.3
"""The prior variance left to a player that shows no interaction, relative to the mean."""
HYPERPARAMETERS_PER_PLAYER = 3
"""Leave-one-out residuals still helped to choose the hyperparameters, so they are slightly too small."""


def estimate_values(ensemble: SurrogateEnsemble, method_order: MethodOrder, size: int) -> Floats:
    """Return [3, set of this size]: the shrunk values, the debiased values, and the latter's variances."""
    sample, n, stratum = ensemble.sample, ensemble.sample.player_count, ensemble.sample.stratum
    stratum_weights = strata.compute_weights(method_order, size, n) / sample.stratum_counts[:, None]
    weights = stratum_weights.swapaxes(1, 2).take(stratum, axis=2)
    terms, loo_terms = (np.einsum("amp,ap->mp", weights, array) for array in (ensemble.residual, ensemble.loo_residual))
    unsampled = 1 - sample.sampled_fractions[stratum]
    squares = loo_terms**2 * unsampled
    observed, correction, loo_correction, set_variances = sum_by_overlap(
        sample.masks, np.stack([terms * (1 - unsampled), terms * unsampled, loo_terms * unsampled, squares])
    )
    fitted = observed + ensemble.compute_interactions(method_order, size)

    overlaps = strata.compute_overlap_probabilities(size, n).T.take(stratum, axis=1)
    stratum_variances = np.bincount(stratum, np.einsum("mp,mp->p", squares, overlaps))
    if not stratum_variances.any():
        return np.stack([fitted, fitted, np.zeros(len(fitted))])
    activity = _compute_activity(fitted, n, size)
    # Few pairs may be informative about one set, so its own variance is averaged with the mean over all sets.
    variances = (set_variances.clip(0) + stratum_variances.sum()) / 2 * activity**0.15
    # The surrogate's squared error, if the entire residual were interactions of this size in every stratum.
    prior_variances = np.sqrt(stratum_variances * sample.stratum_counts).sum() ** 2 / len(fitted) * activity
    shrunk = fitted + correction * prior_variances / (prior_variances + 2 * variances)
    variances *= 1 + HYPERPARAMETERS_PER_PLAYER * n / len(sample)
    return np.stack([shrunk, fitted + loo_correction, variances])


def _compute_activity(values: Floats, n: int, size: int) -> Floats:
    """Return [set], with mean 1: errors concentrate in the sets whose members interact the most."""
    if size == 1 or not values.any():
        return np.ones(len(values))
    members = subsets.list_subsets(n, size)
    by_player = np.bincount(members.ravel(), (values**2).repeat(size))
    product = (MIN_ACTIVITY + (1 - MIN_ACTIVITY) * by_player / by_player.mean())[members].prod(axis=1)
    activity: Floats = product / product.mean()
    return activity

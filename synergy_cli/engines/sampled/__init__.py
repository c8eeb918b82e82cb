"""Estimates of binary methods from a sample of coalitions, each value with its error.

`row_estimator` evaluates the game from `background` on the coalitions from `sampler`. `model_selection` fits the
surrogates, `residual_correction` debiases their values, and `row_estimate` bounds the errors.

Throughout the package, `n` is the player count, a *pair* is a coalition with its complement, and σ = ±1 encodes whether
a player is present.
"""

from synergy_cli.engines.sampled.batch_estimator import compute_min_budget, estimate_batch
from synergy_cli.engines.sampled.row_estimator import StoppingCriteria

__all__ = ["StoppingCriteria", "compute_min_budget", "estimate_batch"]

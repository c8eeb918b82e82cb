"""From merged moments to shares of variance, with errors by the delete-a-group jackknife (Kott, 2001)."""

from typing import Any

import numpy as np

from synergy_cli.core.arrays import Bools, Floats
from synergy_cli.core.estimate import COVERAGE_SIGMAS
from synergy_cli.decomposition.components import GROUP_COUNT, Design
from synergy_cli.decomposition.moments import Moments, QuantityIndex

ERROR_SIGMAS = 3.0
"""An error is this many standard errors. Squares have heavy tails, and 2.5 covered as little as 90%."""
CANCELLATION_RTOL = 1e-13
"""Of a mean square: what remains of it in float64 after the squared mean is subtracted."""
MIN_SHARE = 1e-12
"""Rounding that a function hides inside a float64 output stays below this."""


def compute_errors(replicates: Floats) -> Floats:
    """[..., replicate] → [...]: a multiple of the standard error, plus the bias of a finite background."""
    deleted = replicates[..., 1:]
    bias = (GROUP_COUNT - 1) * (deleted.mean(axis=-1) - replicates[..., 0])
    errors: Floats = ERROR_SIGMAS * np.sqrt((GROUP_COUNT - 1) * deleted.var(axis=-1)) + abs(bias)
    return errors


def describe_statistic(
    name: str, replicates: Floats, is_share: bool = True, biases: Floats | float = 0.0
) -> list[dict[str, Any]]:
    """Return `name` and its error for each of `replicates` [item, replicate]. An unbiased share may be below 0."""
    values = np.maximum(replicates[:, 0], 0) if is_share else replicates[:, 0]
    pairs = zip(values.tolist(), (compute_errors(replicates) + biases).tolist(), strict=True)
    return [{name: value, f"{name}_error": error} for value, error in pairs]


def divide_or_zero(numerators: Floats, denominators: Floats) -> Floats:
    quotients: Floats = numerators / np.where(denominators > 0, denominators, np.inf)
    return quotients


class Variances:
    """The variances of one pass, summed over the targets. Arrays are [quantity, replicate]."""

    def __init__(self, moments: Moments, design: Design, rounding_variance: float, calls_model: bool) -> None:
        self.index = index = QuantityIndex(design)
        squared_means = (moments.get_mean("value") ** 2).sum(axis=1)
        variances = moments.get_mean("square") - squared_means
        self.total: Floats = variances[index.prediction]
        raw_squares = moments.get_mean("raw_square")[:, 0]
        raw_variances = raw_squares - squared_means[:, 0]
        # Each quantity is a signed sum of this many rounded scores.
        term_counts = np.full(len(variances), 4.0)
        term_counts[: len(design.family)] = [2 ** max(len(members), 1) for members in design.family.sets]
        term_counts[index.unexplained] += 2 * design.family.feature_count * calls_model
        floor = np.maximum(CANCELLATION_RTOL * raw_squares, MIN_SHARE * self.total[0])
        self.is_zero: Bools = raw_variances <= np.maximum(COVERAGE_SIGMAS**2 * rounding_variance * term_counts, floor)
        """[quantity]: whether it is no more than rounding."""
        if design.has_any_order:
            self.is_zero[index.unexplained] |= self.is_zero[index.any_order].all()
        self.shares = divide_or_zero(variances, self.total) * ~self.is_zero[:, None]
        self.raw_shares = divide_or_zero(raw_variances, self.total[:1]) * ~self.is_zero
        """[quantity]: with the variance between baselines, which every larger set that contains it adds to."""

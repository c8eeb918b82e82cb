"""Link functions, and the readout that turns raw scores into each target's margin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints

NO_COLUMN = -1


@dataclass(frozen=True)
class Readout:
    """Each target's score is weight · (raw[column] − raw[reference]). The arrays are [target]."""

    raw_width: int
    columns: Ints
    weights: Floats
    references: Ints
    """NO_COLUMN where nothing is subtracted."""

    @classmethod
    def create_identity(cls, width: int, weight: float = 1.0) -> Self:
        return cls(width, np.arange(width), np.full(width, weight), np.full(width, NO_COLUMN))

    @property
    def is_identity(self) -> bool:
        """Whether each target is the raw column of the same index, up to one common weight."""
        is_plain = (self.references == NO_COLUMN).all() and (self.weights == self.weights[0]).all()
        return bool(is_plain) and np.array_equal(self.columns, np.arange(self.raw_width))

    def read_scores(self, raw: Array, targets: Sequence[int]) -> Floats:
        """[..., raw column] → [..., target], in float64. An infinite column affects only the targets that read it."""
        indices = np.asarray(targets)
        scores: Floats = raw.T[self.columns[indices]].astype(np.float64, copy=False)
        references, weights = self.references[indices], self.weights[indices]
        if (has_reference := references != NO_COLUMN).any():
            scores[has_reference] -= raw.T[references[has_reference]]
        return scores.T if (weights == 1).all() else scores.T * weights

    def build_seeds(self, targets: Sequence[int]) -> Floats:
        """Return [target, raw column]: the gradient of each target's score."""
        indices, rows = np.asarray(targets), np.arange(len(targets))
        seeds = np.zeros((len(targets), self.raw_width + 1), np.float32)
        seeds[rows, self.references[indices]] = -self.weights[indices]
        seeds[rows, self.columns[indices]] = self.weights[indices]
        return seeds[:, :NO_COLUMN]


@dataclass(frozen=True)
class Link:
    """The inverse link: from margins [..., column] to outputs [..., column]."""

    function: Callable[[Floats], Floats]
    unit: str
    slope: float = 1.0
    """The margin is this multiple of the raw score."""

    @property
    def is_elementwise(self) -> bool:
        return not self.is_softmax and self.function not in NORMALIZATIONS

    @property
    def is_softmax(self) -> bool:
        return self.function in (compute_softmax, compute_log_softmax)

    def compute_output(self, raw: Floats) -> Floats:
        return self.function(self.slope * raw)


def compute_log_sigmoid(margins: Floats) -> Floats:
    log_probabilities: Floats = -np.logaddexp(0, -margins)
    return log_probabilities


def compute_sigmoid(margins: Floats) -> Floats:
    return np.exp(compute_log_sigmoid(margins))


def compute_log_softmax(margins: Floats) -> Floats:
    log_probabilities: Floats = margins - np.logaddexp.reduce(margins, axis=-1, keepdims=True)
    return log_probabilities


def compute_softmax(margins: Floats) -> Floats:
    return np.exp(compute_log_softmax(margins))


def compute_normalized_sigmoids(margins: Floats) -> Floats:
    """One-versus-rest probabilities."""
    return compute_softmax(compute_log_sigmoid(margins))


def compute_fractions(margins: Floats) -> Floats:
    """One-versus-rest probabilities from those of one forest for each class."""
    fractions: Floats = margins / margins.sum(axis=-1, keepdims=True)
    return fractions


def compute_l1_fractions(margins: Floats) -> Floats:
    """The same by LpNormalization, which keeps a row of zeros."""
    totals = abs(margins).sum(axis=-1, keepdims=True)
    fractions: Floats = margins / np.where(totals == 0, 1, totals)
    return fractions


def create_isolation_link(offset: float) -> Link:
    """Return an isolation forest's link, from the mean path length over its expected value to the score."""
    return Link(lambda lengths: offset - 2.0**-lengths, "relative path length", slope=-1)


LOG, LOG_ODDS, LOGIT = "log", "log-odds", "logit"
SCALE_UNITS = {"log": LOG, "logit": LOG_ODDS}
NORMALIZATIONS = (compute_normalized_sigmoids, compute_fractions, compute_l1_fractions)
UNNORMALIZED = "unnormalized probability"
LINKS = (
    Link(compute_softmax, LOGIT),
    Link(compute_log_softmax, LOGIT),
    Link(compute_normalized_sigmoids, LOGIT),
    Link(compute_normalized_sigmoids, LOGIT, slope=-1),
    Link(compute_sigmoid, LOG_ODDS),
    Link(compute_sigmoid, LOG_ODDS, slope=-1),
    Link(compute_sigmoid, LOG_ODDS, slope=2),  # (1 + tanh z) / 2
    Link(np.exp, LOG),
)

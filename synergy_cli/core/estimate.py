"""What every engine returns."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from synergy_cli.core.arrays import Array, Bools, Floats, Ints
from synergy_cli.core.errors import RowError
from synergy_cli.core.set_values import SetValues

COVERAGE_SIGMAS = 2.5
"""An error is this many standard deviations: more than 1.96, as the deviation is itself estimated."""


class EngineFallback(RowError):
    """Raised by an engine where a shortcut fails on some rows. Only those are explained without it."""

    def __init__(self, reason: str, is_rejected: Bools) -> None:
        super().__init__(reason)
        self.is_rejected = is_rejected


@dataclass
class InteractionEstimate(SetValues):
    """One method's values for a batch, averaged over the baselines, as [row, target, slot].

    A row with a value or a prediction that isn't finite counts as failed.
    """

    prediction: Floats
    """[row, target]"""
    baseline_prediction: Floats
    """[row, target]"""
    calls: Ints
    """[row]: model evaluations, shared with the other methods of the same engine."""
    is_converged: Bools
    """[row]"""
    failures: dict[int, str] = field(default_factory=dict)
    """Row → its error message, for a row without values."""
    details: dict[str, Array] = field(default_factory=dict)
    """Metadata to record for each explanation, as text or numbers that broadcast to [row, target]."""
    hints: Mapping[int, str] = field(default_factory=dict)
    """Row → what would reduce the error of an unconverged row."""

"""The reasons for which the refinement of a path ends above its tolerance."""

from enum import IntFlag, auto


class ExitState(IntFlag):
    """A row has the union of its paths' flags. With none, rounding limits its error."""

    BUDGET = auto()
    """The next refinement did not fit in the budget."""
    STALLED = auto()
    """More calls did not reduce the error."""
    STEP = auto()
    """A transition is narrower than the float type resolves."""
    UNCHECKED = auto()
    """The budget did not cover the search for steps, so the error is unknown."""

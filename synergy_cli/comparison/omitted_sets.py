"""What a stored result says about the sets that it doesn't list."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Ints
from synergy_cli.core.selection import Selection
from synergy_cli.results.result import Record


@dataclass(frozen=True)
class OmittedSets:
    """Read from a run record. All fields are at their defaults for a result that lists every set."""

    top: int | None = None
    has_filter: bool = False
    is_sparse: bool = False
    """Whether some explanations lack selected sets that `top` didn't drop."""
    max_magnitude: float = 0.0
    """A bound on those: 0, a number or infinity."""

    @classmethod
    def from_run(cls, run: Record | None) -> OmittedSets:
        if not run:
            return cls()
        spec, details = run["spec"], run.get("details", {})
        kinds = details.get("omitted_sets", ())
        has_filter = any(map(spec.get, ("involving", "sets", "across"))) or spec.get("min_size", 1) > 1
        max_magnitude = math.inf if "unknown" in kinds else max(details.get("max_omitted", [0.0]))
        return cls(spec.get("top"), has_filter, bool(kinds), max_magnitude)


def has_all_sets(set_counts: Ints, feature_counts: Ints, orders: Array) -> Bools:
    """Return [explanation]: whether it has as many sets as its features form."""
    count_sets = cache(Selection().count_sets)
    expected_counts = np.array(list(map(count_sets, feature_counts.tolist(), orders.tolist(), strict=True)))
    has_all: Bools = (set_counts == expected_counts) & (feature_counts > 0)
    return has_all

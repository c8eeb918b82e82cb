"""The inputs of the plots, apart from the summary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl

from synergy_cli.comparison.significance import compute_bonferroni_factor
from synergy_cli.core.top_sets import select_top_sets
from synergy_cli.report.labels import LabelShortener
from synergy_cli.results.input_values import FeatureDescriber, FeatureValue


@dataclass(frozen=True)
class PlotOptions:
    """Options shared by all plots of a report."""

    unit: str
    top: int
    """The maximum number of sets in a list plot."""
    labels: LabelShortener
    sequence: Sequence[str] = ()
    """The features of all rows, if they are the indices of an array."""
    has_feature_axis: bool = False
    max_dots: int = 500
    """For one set, in a beeswarm or a main-effect plot."""


@dataclass(frozen=True)
class RowView:
    """One explanation."""

    run: dict[str, Any] | None
    path: Path | None
    """The row's input file, or None if it is missing or has changed."""
    row: int
    label: str
    """The method and its order."""
    target: str
    unit: str
    prediction: float
    baseline_prediction: float
    status: str
    sets: pl.DataFrame
    """In the result's order: `set`, `features`, `size`, `value` and `error`."""
    describer: FeatureDescriber = field(default_factory=lambda: FeatureDescriber({}, {}, {}))
    inputs: Mapping[str, Any] = field(default_factory=dict)
    """The row's value of each column. Empty if they can't be read."""

    def describe_set(self, features: Sequence[str]) -> list[FeatureValue]:
        return [self.describer.describe_feature(name, self.inputs) for name in features]

    @cached_property
    def significant_sets(self) -> pl.DataFrame:
        """The sets whose magnitude exceeds the Bonferroni-corrected error, largest first."""
        factor = compute_bonferroni_factor(len(self.sets))
        significant = self.sets.filter(pl.col("value").abs() > factor * pl.col("error"))
        return significant[select_top_sets(significant["value"].to_numpy())]


@dataclass(frozen=True)
class SetView:
    """One set's value in a sample of rows."""

    features: list[str]
    values: pl.Series
    inputs: list[pl.DataFrame]
    """Each feature's columns in those rows. Empty if the inputs can't be read."""
    is_requested: bool
    """Whether --pair named it, which fixes the feature on the x axis."""
    is_truncated: bool
    """Whether `top` omitted it from some rows."""

    def thin_out(self, max_count: int) -> SetView:
        indices = np.linspace(0, len(self.values) - 1, min(max_count, len(self.values))).round().astype(int)
        return replace(self, values=self.values[indices], inputs=[frame[indices] for frame in self.inputs])

"""The levels of one feature on a surface: a grid of numbers, categories, or a group's value combinations."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints, Tensors, count_rows
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.surface.column_statistics import DataProfile, ValueCombinations, ValueCounter

MIN_PROFILE_ROWS = 20
"""Fewer rows determine neither a feature's range nor whether it is discrete."""
MIN_ROWS_PER_LEVEL = 10
"""A numeric feature is treated as discrete if its values occur this often on average."""
MIN_CATEGORY_LIMIT = 50
MISSING_LABEL = "(missing)"


@dataclass(frozen=True)
class Axis:
    name: str
    levels: ValueCombinations
    labels: Sequence[str]
    numbers: Floats | None = None
    """[level], with NaN last for a missing value. None for categories and groups."""
    sample_values: Floats | None = None
    """The feature's value in each row of the profile's sample."""
    baseline: float | None = None
    """The value at which the synergy is 0, if all baselines share one."""
    note: str = ""

    @property
    def short_labels(self) -> Sequence[str]:
        """The labels, with the fewest digits that keep them distinct."""
        if self.numbers is None:
            return self.labels
        for digits in range(4, 16):
            labels = [_format_value(float(f"{number:.{digits}g}")) for number in self.numbers]
            if len(set(labels)) == len(labels):
                return labels
        return self.labels


@dataclass(frozen=True)
class Feature:
    name: str
    columns: Sequence[str]
    is_categorical: bool
    counter: ValueCounter

    def create_axis(self, profile: DataProfile, baselines: Tensors, point_count: int, range_text: str) -> Axis:
        """`range_text` is LOW:HIGH, or empty for the range in the data."""
        sample, *other_columns = ValueCombinations.from_tensors(profile.sample, self.counter.elements).columns
        if not (self.is_categorical or other_columns or sample.dtype.kind in "Ob"):
            [baseline_values] = ValueCombinations.from_tensors(baselines, self.counter.elements).columns
            return self._create_numeric_axis(profile.row_count, sample, baseline_values, point_count, range_text)
        if range_text:
            raise SynergyError(f"'{self.name}' is a category or a group, so it has no range. Give it : in --range.")
        return self._create_categorical_axis(profile, baselines, point_count)

    def _create_numeric_axis(
        self, row_count: int, sample: Array, baselines: Array, point_count: int, range_text: str
    ) -> Axis:
        counter, finite_baselines = self.counter, baselines[np.isfinite(baselines)].tolist()
        low, high = float(counter.low), float(counter.high)
        has_data_range = row_count >= MIN_PROFILE_ROWS and low < high
        if not has_data_range:
            low, high = min([low, *finite_baselines]), max([high, *finite_baselines])
        finite_sample = sample[np.isfinite(sample)].astype(float)
        if range_text:
            low, high = _parse_range(self.name, range_text, low, high, finite_sample)
        uses_data_range = has_data_range and not range_text
        [values] = counter.get_counts()[0].columns
        baseline = float(baselines[0]) if finite_baselines and (baselines == baselines[0]).all() else None
        adds_baseline = baseline is not None and point_count > 2 and (low <= baseline <= high or not range_text)
        if low > high:
            grid = values[:0]
        elif (
            uses_data_range and counter.is_complete and len(values) <= min(point_count, row_count // MIN_ROWS_PER_LEVEL)
        ):
            grid = values[np.isfinite(values)]
        else:
            is_integer = sample.dtype.kind != "f" or (
                uses_data_range and (finite_sample == finite_sample.round()).all()
            )
            is_outside = adds_baseline and not low <= baselines[0] <= high
            grid = _create_uniform_grid(self.name, low, high, point_count - is_outside, is_integer, sample.dtype)
            if adds_baseline and len(grid) == point_count and baseline not in grid:
                grid = np.delete(grid, 1 + abs(grid[1:-1] - baselines[0]).argmin())
        if adds_baseline:
            grid = np.union1d(grid, baselines[:1] + 0)
        if counter.has_missing:
            grid = np.append(grid, np.full(1, np.nan, grid.dtype))
        if not len(grid):
            raise SynergyError(f"'{self.name}' has no finite value in the inputs. Set its bounds with --range.")
        labels = [_format_value(value) for value in grid]
        numbers = np.array([math.nan if label == MISSING_LABEL else float(label) for label in labels])
        levels = ValueCombinations(counter.elements, [grid])
        return Axis(self.name, levels, labels, numbers, sample.astype(float), baseline)

    def _create_categorical_axis(self, profile: DataProfile, baselines: Tensors, point_count: int) -> Axis:
        counter = self.counter
        if not counter.is_complete or profile.row_count < MIN_PROFILE_ROWS:
            counter = ValueCounter(counter.elements)
            counter.add(profile.sample)
        if profile.row_count < MIN_PROFILE_ROWS or count_rows(baselines) == 1:
            counter.add(baselines)
        levels, counts = counter.get_counts()
        is_discrete = 2 * len(levels) <= counts.sum() or len(self.columns) == 1
        max_levels, note = max(point_count, MIN_CATEGORY_LIMIT) if is_discrete else point_count, ""
        if len(levels) > max_levels:
            if is_discrete:
                selected: Ints = np.sort(np.argsort(-counts, kind="stable")[:max_levels])
                total = f"{len(levels):,}" if self.counter.is_complete else "many"
                note = f"{self.name}: only the {max_levels} commonest of its {total} values. --points N shows N."
            else:
                selected = np.linspace(0, len(levels) - 1, max_levels).round().astype(int)
                note = f"{self.name}: its values in {max_levels} rows, spread evenly by {self.columns[0]}."
            levels = levels.select_rows(selected)
        return Axis(self.name, levels, self._format_levels(levels), note=note)

    def _format_levels(self, levels: ValueCombinations) -> list[str]:
        rows = [[_format_value(value) for value in row] for row in zip(*levels.columns, strict=True)]
        if len(self.columns) == 1:
            return [row[0] for row in rows]
        if all(set(row) <= {"0", "1"} and row.count("1") <= 1 for row in rows):  # one-hot
            return [self.columns[row.index("1")] if "1" in row else "(none)" for row in rows]
        return [format_names(map("=".join, zip(self.columns, row, strict=True))) for row in rows]


def _format_value(value: object) -> str:
    """A number gets the fewest digits that round-trip in its dtype."""
    if isinstance(value, str):
        return value or MISSING_LABEL
    return MISSING_LABEL if value != value else str(value).removesuffix(".0")


def _create_uniform_grid(
    name: str, low: float, high: float, point_count: int, is_integer: bool, dtype: np.dtype[Any]
) -> Array:
    limits = np.finfo(dtype) if dtype.kind == "f" else np.iinfo(dtype)
    if low < float(limits.min) or high > float(limits.max) or not math.isfinite(high - low):
        raise SynergyError(
            f"The range {low:g}:{high:g} of '{name}' doesn't fit the model's {dtype} input. Narrow it with --range."
        )
    grid = np.linspace(low, high, point_count)
    if is_integer:
        grid = grid.round()
    elif high > low:  # so that 0.3 isn't 0.30000000000000004
        grid[1:-1] = [round(value, 6 - math.floor(math.log10(high - low))) for value in grid[1:-1].tolist()]
    return np.unique((grid + 0).astype(dtype))


def _parse_range(name: str, range_text: str, low: float, high: float, sample: Floats) -> tuple[float, float]:
    def parse_bound(text: str, default: float) -> float:
        if text.endswith("%"):
            return float(np.percentile(sample, float(text[:-1])))
        return float(text or default)

    try:
        start, stop = (text.strip() for text in range_text.split(":"))
        low, high = parse_bound(start, low), parse_bound(stop, high)
        if -math.inf < low <= high < math.inf:
            return low, high
    except ValueError, IndexError:
        pass
    raise SynergyError(
        f"--range '{range_text}' is not a range for {name}. Expected LOW:HIGH, as numbers or percentiles: "
        "0:10, 1%:99%, or 5: to end at the maximum."
    )

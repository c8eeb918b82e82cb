"""The rows to decompose, in memory, with their labels and segments."""

import logging
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints, Tensors, join_rows, take_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.formatting import format_row_label
from synergy_cli.data.tabular.dataset import MAX_BASELINE_ELEMENTS, TabularDataset
from synergy_cli.data.tabular.side_columns import convert_values, read_column

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Population:
    rows: Tensors
    locations: Ints
    """[row, 2]: the index of its source, and its position there."""
    total_count: int
    """The rows that `rows` stands for. It is a uniform sample of them if they exceed the memory limit."""
    predictions: Floats = field(default_factory=lambda: np.empty((0, 0)))
    """[target, row]. Empty until they are computed."""
    outcomes: Floats = field(default_factory=lambda: np.empty((0, 0)))
    """[3, row]: label, weight and exposure. Empty without labels."""

    def __len__(self) -> int:
        return len(self.locations)

    def take_rows(self, indices: Array) -> Population:
        predictions, outcomes = (
            array[:, indices] if len(array) else array for array in (self.predictions, self.outcomes)
        )
        locations = self.locations[indices]
        total_count = round(self.total_count * len(locations) / len(self))
        return Population(take_rows(self.rows, indices), locations, total_count, predictions, outcomes)


def read_population(dataset: TabularDataset, seed: int) -> tuple[Population, int]:
    """Return the readable rows, and the number of the others."""
    capacity, rng = max(MAX_BASELINE_ELEMENTS // len(dataset.layout.names), 2), np.random.default_rng(seed)
    source_indices = {name: index for index, name in enumerate(dataset.sources)}
    parts: list[Population] = []
    failed_count = row_count = 0
    keep_probability = 1.0
    for chunk in dataset.iter_chunks():
        keys, failed = chunk.keys.take_rows(chunk.keys.is_valid), chunk.keys.take_rows(~chunk.keys.is_valid)
        if len(failed) and not failed_count:
            label = format_row_label(failed.positions[0], failed.ids[0], failed.sources[0])
            log.warning(
                failed.error_messages[0] if failed.positions[0] < 0 else f"{label} failed. {failed.error_messages[0]}"
            )
        failed_count, row_count = failed_count + len(failed), row_count + len(keys)
        if len(keys):
            part = Population(
                chunk.inputs.rows, np.column_stack([[source_indices[name] for name in keys.sources], keys.positions]), 0
            )
            parts.append(part if keep_probability == 1 else part.take_rows(rng.random(len(part)) < keep_probability))
        if sum(map(len, parts)) > capacity:  # Bernoulli sampling, at a rate that halves whenever the memory is full
            parts, keep_probability = (
                [part.take_rows(rng.random(len(part)) < 0.5) for part in parts if len(part)],
                keep_probability / 2,
            )
    if not parts:
        raise SynergyError("No row of the inputs can be read. Correct them.")
    rows = join_rows([part.rows for part in parts])
    return Population(rows, np.concatenate([part.locations for part in parts]), row_count), failed_count


def read_side_column(dataset: TabularDataset, population: Population, key: str, column: Any, is_numeric: bool) -> Array:
    """Return [row]: the values of `column`, which is a column's name or the values of all rows of the inputs."""
    source_indices, positions = population.locations.T
    if not isinstance(column, str):
        values = convert_values(key, column, is_numeric)
        if len(dataset.sources) > 1:
            raise SynergyError(f"`{key}` holds values, but there are several input files. Give a column's name.")
        if len(values) != (row_count := sum(map(len, dataset.reader.iter_batches(reopen=True)))):
            raise SynergyError(
                f"`{key}` has {len(values):,} values, but the inputs have {row_count:,} rows. Give one for each."
            )
        selected: Array = values[positions]
        return selected
    values = np.empty(len(population), np.float64 if is_numeric else object)
    for index in np.unique(source_indices):
        source_values = read_column(dataset.reader.sources[index], dataset.reader.hints, key, column, is_numeric)
        values[source_indices == index] = source_values[positions[source_indices == index]]
    return values

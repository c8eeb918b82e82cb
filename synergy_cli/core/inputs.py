"""A batch of rows, their baselines, and the feature of each input element."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, Tensors, flatten_rows, split_range, take_rows

FIXED = -1
"""The feature index of an element that is no feature, and so keeps the row's value."""
MAX_PAIR_ELEMENTS = 2**24


@dataclass(frozen=True)
class TextLayout:
    """Where each feature of a text starts. All three are [feature], and count over the whole row."""

    columns: Ints
    sentences: Ints
    positions: Ints
    """The index of its first word."""


@dataclass(frozen=True)
class InputBatch:
    """Every row is paired with every baseline. A pair has the index row · baseline_count + baseline.

    Rows with features or baselines of their own, such as texts, come one to a batch.
    """

    features: tuple[str, ...]
    feature_index: Mapping[str, Ints]
    """For each model input, [element]: the index of its feature, or FIXED."""
    rows: Tensors
    positions: Ints
    """[row]: its position in its file. Seeds derive from it."""
    baselines: Tensors
    weights: Floats
    """[baseline], summing to 1."""
    input_transform: Callable[[Tensors], Tensors] | None = None
    """A transform applied before the model, such as closing the gaps that removed words leave."""
    is_unbatched: bool = False
    """Whether `input_transform` must get one point at a time, as its padding would change the scores."""
    text_layout: TextLayout | None = None
    metadata: Mapping[str, str | None] = field(default_factory=dict)
    """Columns of the result that the dataset decides, such as the `target` of a text's predicted answer."""

    def __len__(self) -> int:
        return len(self.positions)

    @property
    def feature_count(self) -> int:
        return len(self.features)

    def take_rows(self, row_indices: Array | slice) -> InputBatch:
        return replace(self, rows=take_rows(self.rows, row_indices), positions=self.positions[row_indices])

    def select_features(self, features: Ints) -> InputBatch:
        """Keep `features`, in that order. All others are fixed at the row's value."""
        new_index = np.full(self.feature_count + 1, FIXED)
        new_index[features] = np.arange(len(features))
        feature_index = {name: new_index[old_index] for name, old_index in self.feature_index.items()}
        names = tuple(self.features[feature] for feature in features)
        return replace(self, features=names, feature_index=feature_index, text_layout=None)

    def list_row_blocks(self) -> list[slice]:
        """Split the rows, so that an array [row, baseline, element] of one block has at most MAX_PAIR_ELEMENTS."""
        element_count = sum(map(len, self.feature_index.values()))
        return split_range(len(self), MAX_PAIR_ELEMENTS // max(element_count * len(self.weights), 1))

    def has_active_feature(self) -> bool:
        return any(self.take_rows(rows).is_active.any() for rows in [slice(1), *self.list_row_blocks()] if len(self))

    def split_pair_indices(self, pair_indices: Ints) -> tuple[Ints, Ints]:
        """Return the row index and the baseline index of each pair."""
        return np.divmod(pair_indices, len(self.weights))

    def get_endpoints(self, name: str, pair_indices: Ints) -> tuple[Array, Array]:
        """Return the model input `name` at the empty and at the grand coalition, each as [pair, element]."""
        row, baseline = self.split_pair_indices(pair_indices)
        full = flatten_rows(self.rows[name])[row]
        return np.where(self.feature_index[name] == FIXED, full, flatten_rows(self.baselines[name])[baseline]), full

    def to_model_inputs(self, flat: Tensors) -> Tensors:
        """Reshape arrays [..., element] to the shapes that the model takes."""
        shaped = {name: array.reshape(-1, *self.rows[name].shape[1:]) for name, array in flat.items()}
        return self.input_transform(shaped) if self.input_transform else shaped

    @cached_property
    def is_active(self) -> Bools:
        """[row, baseline, feature]: whether the row differs from the baseline there."""
        is_active = np.zeros((len(self), len(self.weights), self.feature_count), bool)
        for name, feature_index in self.feature_index.items():
            elements = np.flatnonzero(feature_index != FIXED)
            elements = elements[np.argsort(feature_index[elements], kind="stable")]
            features, starts = np.unique(feature_index[elements], return_index=True)
            row, baseline = (
                flatten_rows(self.rows[name])[:, None, elements],
                flatten_rows(self.baselines[name])[:, elements],
            )
            differs = (row != baseline) & ((row == row) | (baseline == baseline))  # NaN equals NaN here
            if len(features) < len(elements):
                differs = np.logical_or.reduceat(differs, starts, axis=-1)
            is_active[..., features] |= differs
        return is_active

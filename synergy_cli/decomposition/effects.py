"""Main-effect curves and pair surfaces: a component's mean in bins of its features, so only where there are rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints, Tensors, flatten_rows
from synergy_cli.decomposition.set_family import FeatureSet

MAX_LEVELS = 24
"""A feature with more distinct values is cut at quantiles, if it is one number."""
QUANTILE_COUNTS = {1: 20, 2: 8}
MISSING = "missing"


class EffectBinner:
    def __init__(self, rows: Tensors, feature_index: Mapping[str, Ints]) -> None:
        self._rows, self._feature_index = rows, feature_index

    def bin_effect(self, members: FeatureSet, values: Floats) -> dict[str, Any] | None:
        """Return each feature's `levels`, and the centered mean of `values` [row] in each bin, None if empty."""
        binned = [item for feature in members if (item := self._bin_feature(feature, QUANTILE_COUNTS[len(members)]))]
        if len(binned) < len(members):
            return None
        shape = tuple(len(levels) for levels, _ in binned)
        cells = np.ravel_multi_index([codes for _, codes in binned], shape)
        sums, counts = (np.bincount(cells, weights, int(np.prod(shape))) for weights in (values - values.mean(), None))
        means = [_round_number(total / count) if count else None for total, count in zip(sums, counts, strict=True)]
        return {
            "levels": [levels for levels, _ in binned],
            "values": np.reshape(np.array(means, object), shape).tolist(),
        }

    def _bin_feature(self, feature: int, quantile_count: int) -> tuple[list[Any], Ints] | None:
        """Return the levels, and [row]: the index of each row's level."""
        tensors = (flatten_rows(self._rows[name])[:, index == feature] for name, index in self._feature_index.items())
        columns: list[Array] = [column for tensor in tensors for column in tensor.T]
        if len(columns) > 1 or columns[0].dtype.hasobject:
            if len(columns) > MAX_LEVELS:
                return None
            texts = [
                ", ".join(value if isinstance(value, str) else f"{value:g}" for value in row)
                for row in zip(*columns, strict=True)
            ]
            levels, codes = np.unique(texts, return_inverse=True)
            return (levels.tolist(), codes) if len(levels) <= MAX_LEVELS else None
        is_finite = np.isfinite(columns[0])
        numbers = columns[0][is_finite].astype(np.float64)
        distinct, number_codes = np.unique(numbers, return_inverse=True)
        if len(distinct) > MAX_LEVELS:
            edges = np.quantile(numbers, np.arange(1, quantile_count) / quantile_count)
            number_codes = np.unique(np.searchsorted(edges, numbers), return_inverse=True)[1]
            distinct = np.bincount(number_codes, numbers) / np.bincount(number_codes)
        codes = np.full(len(is_finite), len(distinct))
        codes[is_finite] = number_codes
        return [*map(_round_number, distinct), *([] if is_finite.all() else [MISSING])], codes


def _round_number(number: float) -> float:
    return float(f"{number:.6g}")

"""The game v(S) = F(x_S), the interface between binary methods and a model."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, Tensors, split_range
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.core.parallel import parallel_map

STRIPE_BITS = 6
"""One thread fills 2⁶ blocks from one buffer; longer tables are shared among threads."""
BUFFER_ELEMENTS = 2**18
"""Narrow rows share a buffer of this size, as setting one up for each batch costs as much as the call."""


@dataclass(frozen=True)
class RoundingNoise:
    """The standard deviation of a model's float rounding."""

    relative: float
    floor: float = 0.0

    def compute_sigma(self, magnitude: Floats) -> Floats:
        sigma: Floats = np.hypot(self.relative * magnitude, self.floor)
        return sigma


class Game(ABC):
    """The games of one batch: one for each (row, baseline) pair and target."""

    is_active: Bools
    """[row, baseline, feature]"""
    weights: Floats
    """[baseline]"""
    target_count: int
    noise: RoundingNoise

    @abstractmethod
    def evaluate_coalitions(self, pair_indices: Ints, masks: Bools) -> Floats:
        """Return v(S) as [pair, target, mask], for `masks` [pair, mask, feature] or, shared, [1, mask, feature]."""

    def count_calls(self, coalition_counts: Ints) -> Ints:
        """Return [row]: the model calls so far, given the number of coalitions that were evaluated."""
        return coalition_counts

    def evaluate_all_coalitions(self, pair_indices: Ints, players: Ints) -> Floats:
        """Return v(S) as [pair, target, 2ᵐ] for all coalitions of `players` [pair, m]. Bit j stands for player j."""
        m = players.shape[1]
        is_present = (np.arange(2**m)[:, None] >> np.arange(m) & 1).astype(bool)
        masks = np.zeros((len(pair_indices), 2**m, self.is_active.shape[-1]), bool)
        np.put_along_axis(masks, players[:, None, :], is_present, axis=-1)
        return self.evaluate_coalitions(pair_indices, masks)


class ModelGame(Game):
    """Calls the model on points whose every element is *selected* from the row or the baseline.

    Interpolating instead would miss tree thresholds in float32, and spread NaN.
    """

    def __init__(
        self,
        inputs: InputBatch,
        score: Callable[[Tensors], Floats],
        target_count: int,
        noise: RoundingNoise,
        batch_size: int,
    ) -> None:
        self.inputs = inputs
        self.score = score
        """Model inputs → [point, target]."""
        self.is_active = inputs.is_active
        self.weights = inputs.weights
        self.target_count = target_count
        self.noise = noise
        self.batch_size = batch_size
        """The preferred number of points in one model call."""

    def evaluate_coalitions(self, pair_indices: Ints, masks: Bools) -> Floats:
        count = masks.shape[1]
        coalition_values = np.empty((len(pair_indices), self.target_count, count))

        def evaluate_block(block: tuple[slice, slice]) -> None:
            pairs, mask_slice = block
            block_masks = masks[pairs, mask_slice] if len(masks) > 1 else masks[:, mask_slice]
            points = {}
            for name, feature_index in self.inputs.feature_index.items():
                empty, full = self.inputs.get_endpoints(name, pair_indices[pairs])
                # A FIXED element reads the last feature's bit, which is harmless: its two endpoints are equal.
                points[name] = np.where(block_masks.take(feature_index, axis=-1), full[:, None], empty[:, None])
            coalition_values[pairs, :, mask_slice] = self._evaluate_points(points)

        groups = split_range(len(pair_indices), self.batch_size // max(count, 1))
        parallel_map(
            evaluate_block,
            [(pairs, mask_slice) for pairs in groups for mask_slice in split_range(count, self.batch_size)],
        )
        return coalition_values

    def evaluate_all_coalitions(self, pair_indices: Ints, players: Ints) -> Floats:
        m = players.shape[1]
        low_bits = min(m, self.batch_size.bit_length() - 1)
        high_bits = min(m, low_bits + STRIPE_BITS)
        table = np.empty((len(pair_indices), self.target_count, 2 ** (m - low_bits), 2**low_bits))

        def evaluate_block(stripe: tuple[slice, int]) -> None:
            pairs, top = stripe
            buffer = _CoalitionBuffer(self.inputs, pair_indices[pairs], players[pairs], low_bits)
            for player in range(high_bits, m):
                buffer.set_player(player, bool(top >> player - high_bits & 1))
            block = top << high_bits - low_bits
            for step in range(2 ** (high_bits - low_bits)):
                if step:  # Gray code: each block differs from the last in one player
                    bit = (step & -step).bit_length() - 1
                    block ^= 1 << bit
                    buffer.set_player(low_bits + bit, bool(block >> bit & 1))
                table[pairs, :, block] = self._evaluate_points(buffer.points)

        element_count = sum(map(len, self.inputs.feature_index.values()))
        groups = split_range(len(pair_indices), max(self.batch_size, BUFFER_ELEMENTS // element_count) >> low_bits)
        parallel_map(evaluate_block, [(pairs, top) for pairs in groups for top in range(2 ** (m - high_bits))])
        return table.reshape(len(pair_indices), self.target_count, -1)

    def _evaluate_points(self, points: Tensors) -> Floats:
        """[pair, point, element] for each input → [pair, target, point]."""
        count = len(next(iter(points.values())))
        return self.score(self.inputs.to_model_inputs(points)).reshape(count, -1, self.target_count).swapaxes(1, 2)


class _CoalitionBuffer:
    """A reused buffer that holds all coalitions of the first `low_bits` players, for a few pairs."""

    def __init__(self, inputs: InputBatch, pair_indices: Ints, players: Ints, low_bits: int) -> None:
        self.points: dict[str, Array] = {}
        self._player_elements: list[list[tuple[Array, Ints, Ints, Array]]] = [[] for _ in players.T]
        for name, feature_index in inputs.feature_index.items():
            endpoints = np.stack(inputs.get_endpoints(name, pair_indices))
            points = self.points[name] = np.empty((len(pair_indices), 2**low_bits, len(feature_index)), endpoints.dtype)
            points[:, 0] = endpoints[0]
            for player, features in enumerate(players.T if (feature_index != FIXED).any() else ()):
                pair, element = np.nonzero(feature_index == features[:, None])
                self._player_elements[player].append((points, pair, element, endpoints[:, pair, element, None]))
        for player in range(low_bits):
            upper = slice(2**player, 2 ** (player + 1))
            for points in self.points.values():
                points[:, upper] = points[:, : 2**player]
            self.set_player(player, True, upper)

    def set_player(self, player: int, is_present: bool, point_slice: slice = slice(None)) -> None:
        for points, pair, element, endpoints in self._player_elements[player]:
            points[pair, point_slice, element] = endpoints[int(is_present)]

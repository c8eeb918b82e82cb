"""One row's game on its active features, with a cache that lets stages, methods and targets share model calls."""

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints, split_range
from synergy_cli.core.game import Game
from synergy_cli.engines.sampled.background import BLOCK_ELEMENTS, NonFiniteValueError

MAX_CACHE_BYTES = 2**26
ENTRY_OVERHEAD_BYTES = 250


class CachedGame:
    def __init__(self, game: Game, row: int) -> None:
        self.base_game, self.weights = game, game.weights
        self.players = np.flatnonzero(game.is_active[row].any(axis=0))
        self.player_count, self.call_count = len(self.players), 0
        self.used_baselines: set[int] = set()
        self._first_pair_index = row * len(game.weights)
        self._magnitudes = np.zeros(game.target_count)
        self._cache: dict[tuple[int, bytes], Floats] = {}
        self._max_entries = MAX_CACHE_BYTES // (self.player_count // 8 + 8 * game.target_count + ENTRY_OVERHEAD_BYTES)

    @property
    def rounding_std(self) -> Floats:
        """[target]"""
        return self.base_game.noise.compute_sigma(self._magnitudes)

    def sample_baselines(self, count: int, rng: np.random.Generator) -> Ints:
        """Return `count` baselines, each drawn by its weight, without repeats as far as the weights allow."""
        order = rng.permutation(len(self.weights))
        quantiles = (rng.permutation(count) + rng.random()) / count
        return order[np.searchsorted(np.cumsum(self.weights[order])[:-1], quantiles)]

    def evaluate_coalitions(self, baselines: Ints, masks: Bools) -> Floats:
        """Return [group, mask, target] for `baselines` [group] and `masks` [group, mask, player].

        Raises NonFiniteValueError.
        """
        packed = np.packbits(masks, axis=-1)
        keys = [(baseline, mask.tobytes()) for baseline, group in zip(baselines.tolist(), packed) for mask in group]  # noqa: B905
        missing = {key: index for index, key in enumerate(keys) if key not in self._cache}
        groups, indices = np.divmod(np.fromiter(missing.values(), np.intp, len(missing)), masks.shape[1])
        new_values = dict(zip(missing, self._call_model(baselines[groups], masks[groups, indices]), strict=True))
        values = np.array([new_values[key] if key in new_values else self._cache[key] for key in keys])
        if len(self._cache) < self._max_entries:
            self._cache |= new_values
        return values.reshape(*masks.shape[:2], self.base_game.target_count)

    def evaluate_mean(self, baselines: Ints, weights: Floats, masks: Bools) -> Floats:
        """Return [mask, target]: the mean over `baselines` with `weights`, for `masks` [mask, player]."""
        values = np.zeros((len(masks), self.base_game.target_count))
        for block in split_range(len(baselines), BLOCK_ELEMENTS // max(masks.size, values.size, 1)):
            shared = np.broadcast_to(masks, (len(weights[block]), *masks.shape))
            values += np.tensordot(weights[block], self.evaluate_coalitions(baselines[block], shared), 1)
        return values

    def _call_model(self, baselines: Ints, masks: Bools) -> Floats:
        """Return [mask, target], for one baseline for each mask."""
        if not len(masks):
            return np.empty((0, self.base_game.target_count))
        feature_masks = masks
        if self.player_count < self.base_game.is_active.shape[-1]:
            feature_masks = np.zeros((len(masks), self.base_game.is_active.shape[-1]), bool)
            feature_masks[:, self.players] = masks
        pair_indices = self._first_pair_index + baselines
        if np.ptp(baselines):
            values = self.base_game.evaluate_coalitions(pair_indices, feature_masks[:, None])[..., 0]
        else:
            values = self.base_game.evaluate_coalitions(pair_indices[:1], feature_masks[None])[0].T
        self.call_count += len(masks)
        self.used_baselines.update(baselines[masks.any(axis=1)].tolist())
        if not np.isfinite(values).all():
            raise NonFiniteValueError
        self._magnitudes = np.maximum(self._magnitudes, abs(values).max(axis=0))
        return values

"""The integrand G(u) = F(x′ + u∘(x − x′)) on [0,1]ⁿ: the gradient methods' only interface to a model."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, Tensors, split_range
from synergy_cli.core.derivatives import ActivationPattern, ModelEvaluator, Preactivations, Smoothness
from synergy_cli.core.game import ModelGame
from synergy_cli.core.inputs import FIXED

MAX_FLOAT64_EPS, MAX_FLOAT32_EPS = 1e-10, 1e-5
"""A relative precision below each identifies that float type. They lie between the types' machine epsilons."""
TINY = 1e-300
"""Added to a divisor that may be 0."""
MAX_BLOCK_ELEMENTS = 2**21
"""The maximum number of input elements in one thread's block of points."""
MISMATCH_SIGMAS, MISMATCH_FRACTION = 256, 1e-4
"""An evaluator may differ from the model by this many sigmas, as another order of operations does, plus
this fraction of the path's change. Smaller differences enter the errors through completeness."""


class ArrayRecord:
    """A dataclass whose fields are arrays that share their first axis, or None."""

    def take(self, indices: Array | slice) -> Self:
        return type(self)(*[None if array is None else array[indices] for array in vars(self).values()])


@dataclass(frozen=True)
class PathBatch(ArrayRecord):
    """Straight paths, each from a pair's baseline to a corner where some features have the row's values."""

    pair_indices: Ints
    """[path]"""
    is_active: Bools
    """[path, feature]"""
    players: Ints | None = None
    """[path, player]: the features to differentiate by, ascending. None stands for all."""

    def __len__(self) -> int:
        return len(self.pair_indices)

    @property
    def player_count(self) -> int:
        return int((self.is_active if self.players is None else self.players).shape[1])

    def list_active_features(self) -> Ints:
        """[path, active feature], ascending. All paths must have the same number of them."""
        return np.nonzero(self.is_active)[1].reshape(len(self), -1)


@dataclass(frozen=True)
class PathIntegrand:
    """G for each pair and target of one chunk.

    Points are given as u [path, point, player]; the first and last axis may be shared, with length 1.
    """

    game: ModelGame
    smoothness: Smoothness
    evaluator: ModelEvaluator | None = None
    seed: int = 0
    preactivations: Preactivations | None = None
    """None if the model has an operator that isn't classified, or no graph."""
    has_fixed_activations: bool = False
    """Whether each stencil uses the activation masks of its center, which excludes the kinks' terms."""

    @property
    def analytic_order(self) -> int:
        """The order of the derivatives that `sample` returns: 1 with a gradient graph, else 0."""
        return int(self.evaluator is not None and self.evaluator.gradient is not None)

    @property
    def activation_pattern(self) -> ActivationPattern | None:
        return self.evaluator.activation_pattern if self.evaluator else None

    @property
    def eps(self) -> float:
        """The relative precision of `sample`."""
        return float(np.finfo(self.evaluator.dtype).eps) if self.evaluator else self.game.noise.relative

    @property
    def is_float64(self) -> bool:
        return self.eps < MAX_FLOAT64_EPS

    @property
    def mask_size(self) -> int:
        """The number of activation mask elements at one point."""
        return len(self.activation_pattern.units) if self.activation_pattern else 0

    @cached_property
    def block_size(self) -> int:
        """The number of points in one block."""
        element_count = sum(map(len, self.game.inputs.feature_index.values()))
        if self.has_fixed_activations:
            element_count += self.mask_size
        return max(1, min(32 * self.game.batch_size, MAX_BLOCK_ELEMENTS // (element_count * self.game.target_count)))

    def with_smoothness(self, smoothness: Smoothness) -> PathIntegrand:
        """Specialize for rows of `smoothness`. Only kinked rows keep the activation pattern."""
        if smoothness == self.smoothness:
            return self
        if self.evaluator and smoothness != Smoothness.KINKED:
            return replace(self, smoothness=smoothness, evaluator=replace(self.evaluator, activation_pattern=None))
        return replace(self, smoothness=smoothness)

    def sample(self, paths: PathBatch, u: Floats, masks: Floats | None = None) -> Floats:
        """[path, point, target, component]: the gradient by player if `analytic_order` is 1, else the score."""
        if self.evaluator is None:
            return self.compute_scores(paths, u)[..., None]
        points, displacements = self._interpolate_inputs(paths, u, self.evaluator.dtype)
        flat_masks = None if masks is None else masks.reshape(-1, masks.shape[-1])
        if self.evaluator.gradient:
            return self._apply_chain_rule(paths, self.evaluator.gradient(points, flat_masks), displacements)
        assert self.evaluator.score is not None
        return self.evaluator.score(points, flat_masks).reshape(len(paths), u.shape[1], -1, 1)

    def compute_activation_masks(self, paths: PathBatch, t: Floats) -> Floats:
        """[path, point, mask element], at t [path, point] on the diagonal."""
        assert self.evaluator is not None and self.activation_pattern is not None
        points, _ = self._interpolate_inputs(paths, t[..., None], self.evaluator.dtype)
        return self.activation_pattern.read_masks(points).reshape(len(paths), t.shape[1], -1)

    def read_preactivations(self, paths: PathBatch, t: Floats) -> list[Array]:
        """[path, point, unit] for each operator, at t [path, point] on the diagonal."""
        assert self.preactivations is not None
        points, _ = self._interpolate_inputs(paths, t[..., None])
        return [z.reshape(*t.shape, -1) for z in self.preactivations.read(points)]

    def compute_scores(self, paths: PathBatch, u: Floats) -> Floats:
        """[path, point, target], from the model itself."""
        return self.game.score(self._interpolate_inputs(paths, u)[0]).reshape(len(paths), u.shape[1], -1)

    def compute_endpoint_values(self, paths: PathBatch) -> tuple[Floats, Floats]:
        """[path, target] twice: the scores where the paths start and where they end."""
        pair_indices, is_active = paths.pair_indices, self.game.is_active.reshape(len(self._end_values), -1)
        ends = self._end_values[pair_indices]
        faces = np.flatnonzero((paths.is_active != is_active[pair_indices]).any(axis=1))
        ends[faces] = self.game.evaluate_coalitions(pair_indices[faces], paths.is_active[faces, None])[..., 0]
        return self._start_values[pair_indices], ends

    def compute_endpoint_noise(self, start: Floats, end: Floats) -> Floats:
        return self.game.noise.compute_sigma(np.maximum(abs(start), abs(end)))

    def find_mismatches(self) -> Bools:
        """[pair]: whether the evaluator's prediction differs from the model's at either end of the path."""
        if self.evaluator is None:
            return np.zeros(len(self._end_values), bool)
        batch, predict = self.game.inputs, self.evaluator.predict
        indices = self._start_pair_indices
        start_inputs = (
            {name: batch.get_endpoints(name, indices[block])[0] for name in batch.feature_index}
            for block in split_range(len(indices), self.block_size)
        )
        starts = np.concatenate([predict(batch.to_model_inputs(inputs)) for inputs in start_inputs])
        ends = predict(batch.to_model_inputs({name: batch.rows[name] for name in batch.feature_index}))
        starts = np.tile(starts, (len(self._end_values) // len(starts), 1))
        actual = np.stack([starts, ends.repeat(len(batch.weights), axis=0)])
        expected = np.stack([self._start_values, self._end_values])
        atol = MISMATCH_SIGMAS * self.game.noise.compute_sigma(abs(expected).max(axis=0))
        is_close = abs(actual - expected) <= atol + MISMATCH_FRACTION * abs(self._end_values - self._start_values)
        is_mismatch: Bools = np.logical_or.reduce(~is_close & np.isfinite(expected).all(axis=0), axis=(0, 2))
        return is_mismatch

    def _interpolate_inputs(
        self, paths: PathBatch, u: Floats, dtype: type[np.floating] | None = None
    ) -> tuple[Tensors, Tensors]:
        """Return the model's inputs at `u`, and each float input's displacement x − x′, [path, element]."""
        batch = self.game.inputs
        if u.shape[-1] > 1 and paths.players is not None and paths.player_count < batch.feature_count:
            by_player, u = u, np.zeros((len(paths), u.shape[1], batch.feature_count))
            np.put_along_axis(u, paths.players[:, None], by_player, axis=-1)
        points, displacements = {}, {}
        for name, feature_index in batch.feature_index.items():
            start, end = batch.get_endpoints(name, paths.pair_indices)
            if start.dtype.kind != "f":
                points[name] = np.repeat(start[:, None], u.shape[1], axis=1)
                continue
            compute_dtype = np.promote_types(dtype or start.dtype, np.float32)
            # Missing and infinite values can't be interpolated, so they are constant.
            is_moving = paths.is_active.take(feature_index, axis=-1) & np.isfinite(start)
            displacement = displacements[name] = np.zeros(start.shape, compute_dtype)
            np.subtract(end, start, displacement, where=is_moving, dtype=compute_dtype)
            fractions = u.astype(compute_dtype)
            if u.shape[-1] > 1:
                fractions = fractions.take(feature_index, axis=-1)
            point = fractions * displacement[:, None]
            point += start[:, None]
            points[name] = point.astype(dtype or start.dtype, copy=False)
        return batch.to_model_inputs(points), displacements

    def _apply_chain_rule(self, paths: PathBatch, element_gradients: Tensors, displacements: Tensors) -> Floats:
        """[path, point, target, player]: the gradient by u, from the gradient by input element."""
        n, total = self.game.inputs.feature_count, None
        for name, gradients in element_gradients.items():
            displacement = displacements[name][:, None, None]
            gradients = gradients.reshape(len(paths), -1, *gradients.shape[1:]) * displacement
            if not np.isfinite(gradients).all():  # a constant element may have no derivative
                gradients = np.where(displacement == 0, 0, gradients)
            if layout := self._feature_layouts[name]:
                elements, starts, features = layout
                sorted_gradients = gradients.take(elements, axis=-1)
                gradients = np.zeros((*gradients.shape[:-1], n), gradients.dtype)
                if len(elements):
                    gradients[..., features] = np.add.reduceat(sorted_gradients, starts, axis=-1)
            total = gradients if total is None else total + gradients
        assert total is not None
        if paths.players is None or paths.player_count == n:
            return total
        return np.take_along_axis(total, paths.players[:, None, None], axis=-1)

    @cached_property
    def _end_values(self) -> Floats:
        row_count, baseline_count, n = self.game.is_active.shape
        return self.game.evaluate_coalitions(np.arange(row_count * baseline_count), np.ones((1, 1, n), bool))[..., 0]

    @cached_property
    def _start_values(self) -> Floats:
        masks = np.zeros((1, 1, self.game.inputs.feature_count), bool)
        starts = self.game.evaluate_coalitions(self._start_pair_indices, masks)[..., 0]
        return np.tile(starts, (len(self._end_values) // len(starts), 1))

    @property
    def _start_pair_indices(self) -> Ints:
        """The pairs with distinct starts. Without fixed elements, all rows share those of the first."""
        row_count, baseline_count, _ = self.game.is_active.shape
        is_shared = all((feature_index != FIXED).all() for feature_index in self.game.inputs.feature_index.values())
        return np.arange(baseline_count if is_shared else row_count * baseline_count)

    @cached_property
    def _feature_layouts(self) -> dict[str, tuple[Ints, Ints, Ints] | None]:
        """For each input: its elements sorted by feature, the start of each feature's run, and the run's feature.

        None where element i is feature i.
        """
        layouts: dict[str, tuple[Ints, Ints, Ints] | None] = {}
        for name, feature_index in self.game.inputs.feature_index.items():
            elements = np.flatnonzero(feature_index != FIXED)
            elements = elements[np.argsort(feature_index[elements], kind="stable")]
            features, starts = np.unique(feature_index[elements], return_index=True)
            is_identity = np.array_equal(feature_index, np.arange(self.game.inputs.feature_count))
            layouts[name] = None if is_identity else (elements, starts, features)
        return layouts

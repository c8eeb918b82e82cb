"""Build a model's evaluators for gradient methods, and its smoothed variant."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from synergy_cli.core.arrays import Floats, Tensors, count_rows, take_rows
from synergy_cli.core.derivatives import ModelEvaluator, Preactivations
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.game import RoundingNoise
from synergy_cli.model.analysis import graph_smoothness
from synergy_cli.model.autodiff import activation_masks, lowering
from synergy_cli.model.autodiff.backward import SEED_INPUT, build_backward_graph
from synergy_cli.model.autodiff.compiled_graph import CompiledGraph, lower_model
from synergy_cli.model.autodiff.preactivations import find_preactivations
from synergy_cli.model.batching import outputs_match, run_unbatched
from synergy_cli.model.graph import graphs
from synergy_cli.model.model import Model, calibrate_noise

CHECK_SIZE, EXPENSIVE_CHECK_SIZE, EXPENSIVE_FLOPS = (5, 4), (3, 2), 2.0**26
"""The (segment count, Gauss node count) of the gradient check, and the cost above which the smaller size applies."""
RETRY_PANEL_COUNT = 128
"""A failed check is repeated on this many panels, as a steep model needs more nodes."""
BACKWARD_BATCH_DIVISOR = 4
"""The backward pass retains every layer's activations, so it exceeds the CPU cache at a smaller batch size."""


class ForwardGraph:
    """The model with its activation masks exposed, for finite differences."""

    def __init__(self, model: Model, validation_inputs: Tensors, prefer_float64: bool) -> None:
        self._model = model
        builder = lower_model(model, validation_inputs)
        masks = activation_masks.expose_activation_masks(builder)
        self.compiled_graph = CompiledGraph(model, builder, masks=masks, prefer_float64=prefer_float64)
        self.compiled_graph.run(builder.example)  # a missing kernel may raise only at run time

    def build_evaluator(self, targets: Sequence[int]) -> ModelEvaluator:
        evaluator = _build_evaluator(self._model, self.compiled_graph, targets)
        return replace(evaluator, score=partial(self._compute_scores, targets))

    def _compute_scores(self, targets: Sequence[int], tensors: Tensors, mask_values: Floats | None) -> Floats:
        scores = np.empty((count_rows(tensors), len(targets)))

        def compute_batch(rows: slice) -> None:
            masks = None if mask_values is None else mask_values[rows]
            raw_scores = self.compiled_graph.run(take_rows(tensors, rows), masks)[0]
            scores[rows] = self._model.readout.read_scores(raw_scores, targets)

        self.compiled_graph.map_batches(tensors, compute_batch)
        return scores


class GradientGraph:
    """The model's reverse-mode gradient. Construction raises SynergyError if an operator is unsupported."""

    def __init__(self, model: Model, validation_inputs: Tensors, prefer_float64: bool) -> None:
        self._model = model
        builder = lower_model(model, validation_inputs)
        self._gradient_names, self._masks, self._head_weights = build_backward_graph(builder)
        outputs = list(self._gradient_names.values())
        self.compiled_graph = CompiledGraph(model, builder, outputs, self._masks, prefer_float64)

    def build_evaluator(self, targets: Sequence[int]) -> ModelEvaluator:
        gradient = partial(self._compute_gradients, self._apply_head(self._model.readout.build_seeds(targets)))
        return replace(_build_evaluator(self._model, self.compiled_graph, targets), gradient=gradient)

    def _apply_head(self, seeds: Floats) -> Floats:
        """Convert `seeds` [target, raw column] to those of the tensor where the backward pass starts."""
        return seeds if self._head_weights is None else seeds @ self._head_weights

    def _compute_gradients(self, seeds: Floats, tensors: Tensors, mask_values: Floats | None = None) -> Tensors:
        """Return each input's gradients [point, target, element], for `seeds` from `_apply_head`."""
        if len(seeds) > seeds.shape[1]:  # A gradient is linear in its seed, so one pass for each unit suffices.
            basis = self._compute_gradients(np.eye(seeds.shape[1]), tensors, mask_values)
            return {name: seeds.astype(gradients.dtype) @ gradients for name, gradients in basis.items()}
        shape, dtype = (count_rows(tensors), len(seeds)), self.compiled_graph.dtype
        gradients = {name: np.empty((*shape, tensors[name][0].size), dtype) for name in self._gradient_names}

        def compute_batch(rows: slice) -> None:
            for target, seed in enumerate(seeds):
                feeds = {**take_rows(tensors, rows), SEED_INPUT: np.tile(seed, (rows.stop - rows.start, 1))}
                outputs = self.compiled_graph.run(feeds, None if mask_values is None else mask_values[rows])
                for buffer, gradient in zip(gradients.values(), outputs, strict=True):
                    buffer[rows, target] = gradient

        self.compiled_graph.map_batches(tensors, compute_batch, BACKWARD_BATCH_DIVISOR)
        return gradients

    def validate_gradient(self, validation_inputs: Tensors) -> None:
        """Raise SynergyError unless the gradient integrates to the model's output change on short random segments."""
        is_expensive = self._model.cost.flops > EXPENSIVE_FLOPS
        segment_count, node_count = EXPENSIVE_CHECK_SIZE if is_expensive else CHECK_SIZE
        for panel_count in (1,) if is_expensive else (1, RETRY_PANEL_COUNT):
            if self._integrates_to_change(validation_inputs, segment_count, node_count, panel_count):
                return
        raise SynergyError(
            f"its integrated gradient doesn't agree with its output change on {segment_count} test segments."
        )

    def _integrates_to_change(
        self, validation_inputs: Tensors, segment_count: int, node_count: int, panel_count: int
    ) -> bool:
        rng, point_count = np.random.default_rng(0), node_count * panel_count
        nodes, weights = np.polynomial.legendre.leggauss(node_count)
        nodes = ((2 * np.arange(panel_count)[:, None] + 1 + nodes) / panel_count - 1).ravel()
        weights = np.tile(weights / panel_count, panel_count)
        # A segment must be long enough to exceed rounding noise, and short enough to cross few kinks.
        has_kinks = bool(self._masks)
        half_length = min((node_count / 4 if has_kinks else 16) * np.sqrt(max(self._model.noise.relative, 1e-9)), 0.2)
        rows = take_rows(validation_inputs, -1 - np.arange(segment_count) % max(count_rows(validation_inputs) - 1, 1))
        points = {name: tensor.repeat(point_count + 2, axis=0) for name, tensor in rows.items()}
        directions = {}
        for name in self._gradient_names:
            span = np.nan_to_num(rows[name].astype(float) - validation_inputs[name][0], posinf=0, neginf=0)
            center = rows[name] - span * rng.uniform(0.3, 0.7, span.shape)
            direction = span * half_length * rng.random(span.shape)
            segment_points = center + np.multiply.outer([-1, 1, *nodes], direction)
            points[name] = segment_points.swapaxes(0, 1).reshape(points[name].shape)
            directions[name] = direction.reshape(segment_count, -1)
        is_endpoint = np.arange(segment_count * (point_count + 2)) % (point_count + 2) < 2
        seed = rng.normal(size=self._model.readout.raw_width)
        endpoints = {name: tensor[is_endpoint].astype(validation_inputs[name].dtype) for name, tensor in points.items()}
        raw_scores = self._model.run(endpoints).astype(float)
        change = np.diff((raw_scores @ seed).reshape(segment_count, 2))[:, 0]
        gradients = self._compute_gradients(self._apply_head(seed[None]), take_rows(points, ~is_endpoint))
        integral = sum(
            np.nansum(gradients[name].reshape(segment_count, point_count, -1) * direction[:, None], axis=-1) @ weights
            for name, direction in directions.items()
        )
        if not (is_finite := np.isfinite(change)).any():
            raise SynergyError("the model is not finite between the baseline and the first rows.")
        rounding = 8 * np.linalg.norm(self._model.noise.compute_sigma(np.nanmax(abs(raw_scores), axis=0)) * seed)
        rtol = 0.2 / node_count if has_kinks else 0.003
        tolerance = rtol * np.sqrt(np.mean(change[is_finite] ** 2)) + rounding
        # One segment may cross a discontinuity, which is detected separately for each row.
        max_failures = 1 if is_finite.sum() > 2 else 0
        return bool(np.count_nonzero(~(abs(integral - change)[is_finite] <= tolerance)) <= max_failures)


def _build_evaluator(model: Model, graph: CompiledGraph, targets: Sequence[int]) -> ModelEvaluator:
    predict = partial(replace(model, run=graph.compute_raw_scores).compute_scores, targets=targets)
    return ModelEvaluator(graph.dtype, graph.activation_pattern, predict)


def build_lowered_evaluator(model: Model, validation_inputs: Tensors) -> Callable[[Sequence[int]], ModelEvaluator]:
    """Return a function from targets to a prediction-only evaluator of the lowered, unsmoothed graph."""
    return partial(_build_evaluator, model, CompiledGraph(model, lower_model(model, validation_inputs)))


def build_preactivations(model: Model, validation_inputs: Tensors) -> tuple[Preactivations, bool]:
    """Return the model's preactivations, and whether they require the shape of `validation_inputs`.

    Raise SynergyError if the graph has an operator whose transitions are unknown.
    """
    builder = lower_model(model, validation_inputs)
    if not (preactivations := find_preactivations(builder)):
        return Preactivations(lambda tensors: [], (), 0), False
    names, scales = zip(*preactivations, strict=True)
    graph = CompiledGraph(model, builder, names, is_hot=False)
    unit_count = sum(z.shape[1] for z in graph.run(builder.example))
    return Preactivations(graph.run, scales, unit_count), graph.is_static


def build_smoothed_model(model: Model, validation_inputs: Tensors, beta: float) -> tuple[Model, bool]:
    """Return the model with softplus and smooth max, and whether it requires the shape of `validation_inputs`."""
    _validate_lowering(model, validation_inputs)
    builder = lower_model(model, validation_inputs)
    dependent_names, _ = graph_smoothness.find_input_dependent_nodes(builder.proto)
    builder.rewrite_nodes(lowering.create_smooth_lowerings(beta), dependent_names)
    proto = graphs.extract_subgraph(builder.proto, [builder.proto.graph.output[0].name])
    builder.needs_softplus_tail = graph_smoothness.needs_softplus_tail(proto)
    graph = CompiledGraph(model, builder)
    noise = RoundingNoise(model.noise.relative)
    smoothed_model = replace(model, run=graph.compute_raw_scores, noise=noise, proto=proto)
    return calibrate_noise(smoothed_model, validation_inputs), graph.is_static


def _validate_lowering(model: Model, validation_inputs: Tensors) -> None:
    assert model.session is not None
    graph = CompiledGraph(model, lower_model(model, validation_inputs))
    inputs, _ = run_unbatched(model.session, validation_inputs)
    expected = model.run(inputs)
    rtol = model.noise.relative + model.noise.floor / (1e-30 + np.nanmax(abs(expected)))
    if not outputs_match(expected, graph.run(inputs)[0], rtol):
        raise SynergyError("its lowered graph gives different scores from the original.")

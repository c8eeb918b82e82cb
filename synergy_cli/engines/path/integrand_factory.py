"""Builds a run's integrands from its model: with or without smoothing, and with or without a gradient graph."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from threading import Lock
from typing import NamedTuple

import numpy as np

from synergy_cli.core.arrays import Bools, Tensors, count_rows, join_rows, take_rows
from synergy_cli.core.derivatives import Preactivations, Smoothness
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.inputs import InputBatch
from synergy_cli.engines.base import EngineContext
from synergy_cli.engines.path import discontinuities, integrated_hessians
from synergy_cli.engines.path.integrand import MAX_FLOAT32_EPS, MAX_FLOAT64_EPS, PathIntegrand
from synergy_cli.engines.path.messages import Messages
from synergy_cli.methods.base import GradientMethod, PathIntegral
from synergy_cli.methods.registry import METHODS
from synergy_cli.model.analysis import graph_smoothness
from synergy_cli.model.autodiff import derivative_graphs
from synergy_cli.model.autodiff.derivative_graphs import ForwardGraph, GradientGraph
from synergy_cli.model.model import Model

MAX_DERIVATIVE_ORDER = 6
"""Rounding dominates higher finite differences, even in float64."""
FLOAT32_TOLERANCES = (1e-5, 1e-4)
"""The smallest tolerance that float32 reaches, without differences and with one round."""
MAX_FLOAT64_FLOPS = 2.0**28
MAX_CACHED_SHAPES = 4


class DerivativeMode(NamedTuple):
    """How derivatives are computed."""

    analytic_order: int
    """1 for the gradient graph, 0 for finite differences."""
    is_float64: bool
    """Whether to compute in float64, if the graph can."""
    is_rewritten: bool = True


ORIGINAL_MODEL = DerivativeMode(analytic_order=0, is_float64=False, is_rewritten=False)


class IntegrandFactory:
    """Raises SynergyError on construction if the model has no useful gradient."""

    def __init__(self, context: EngineContext, messages: Messages) -> None:
        spec, model, validation_inputs = context.spec, context.model, context.probes
        methods = _select_gradient_methods(spec.method) or _select_gradient_methods(["integrated-gradients"])
        hint = f"Use {messages.format_counterparts(methods)}."
        if model.proto and (kind := graph_smoothness.describe_piecewise_constant(model.proto)):
            raise SynergyError(f"The model is {kind}, so it has no useful gradient. {hint}")
        if not any(tensor.dtype.kind == "f" for tensor in validation_inputs.values()):
            raise SynergyError(f"The model takes only integers or text, which have no gradient. {hint}")

        self.smoothness = graph_smoothness.classify_smoothness(model.proto) if model.proto else Smoothness.UNKNOWN
        self.has_kinks = model.proto is not None and graph_smoothness.has_kinks(model.proto)
        # Where the graph may jump, it may also have kinks without an activation mask.
        may_jump = model.proto is None or graph_smoothness.may_be_discontinuous(model.proto)
        self._has_activation_masks = not may_jump and not spec.smooth
        self._models = _ShapeCache(lambda inputs: (model, False), validation_inputs)
        if beta := spec.smooth:
            self._models = _ShapeCache(lambda inputs: _smooth_model(model, inputs, beta), validation_inputs)
            assert model.proto is not None
            self.smoothness, self.has_kinks = graph_smoothness.classify_smoothness(model.proto, is_smoothed=True), False
        if self.smoothness == Smoothness.UNKNOWN and not spec.fixed:
            self._screen_validation_inputs(validation_inputs, messages.format_discontinuity(methods))

        integrals = {method.integral for method in methods if not method.fixed_order}
        order = 1 if integrals <= {PathIntegral.COALITION_GRADIENTS} else spec.order
        self._order = MAX_DERIVATIVE_ORDER if order == "all" else order
        self._has_faces = self._order > 1 and PathIntegral.HESSIAN_REMAINDER in integrals
        self._spec, self._unsupported_reason = spec, ""
        self._model, self._validation_inputs = model, validation_inputs
        self._graphs = cache(lambda mode: _ShapeCache(partial(self._build_graph, mode), validation_inputs))
        self._preactivations = cache(lambda: _ShapeCache(self._build_preactivations, validation_inputs))
        build_lowered = partial(derivative_graphs.build_lowered_evaluator, model)
        self._lowered = cache(lambda: _ShapeCache(lambda inputs: (build_lowered(inputs), True), validation_inputs))
        self._gradient_graph = self._graphs(self._get_default_mode(analytic_order=1)).initial
        if self._gradient_graph is None and spec.derivatives == "graph":
            raise SynergyError(f"The model has no gradient graph: {self._unsupported_reason} Leave out `derivatives`.")

    @property
    def description(self) -> str:
        if self._gradient_graph:
            return f"with the model's gradient graph in {np.dtype(self._gradient_graph.compiled_graph.dtype).name}"
        if reason := self._unsupported_reason.rstrip("."):
            return f"with finite differences, as the model has no gradient graph: {reason}"
        return "with finite differences"

    def get_analytic_order(self, batch: InputBatch) -> int:
        return int(self._gradient_graph is not None and batch.input_transform is None)

    def list_modes(self, batch: InputBatch) -> list[DerivativeMode]:
        """List the default mode, then those that single rows may fall back to."""
        analytic_orders = [1] if self.get_analytic_order(batch) else []
        if not analytic_orders or self._spec.derivatives == "auto":
            analytic_orders.append(0)
        modes = []
        for default in map(self._get_default_mode, analytic_orders):
            modes.append(default)
            if self._model.noise.relative > MAX_FLOAT64_EPS and self._model.cost.flops < MAX_FLOAT64_FLOPS:
                modes.append(default._replace(is_float64=not default.is_float64))
        return [*modes, ORIGINAL_MODEL] if 0 in analytic_orders else modes

    def build_integrand(self, batch: InputBatch, targets: Sequence[int], mode: DerivativeMode) -> PathIntegrand:
        """The integrand has no evaluator if the graph of `mode` can't be built."""
        validation_inputs = _take_first_pair(batch)
        graph = None if mode == ORIGINAL_MODEL else self._graphs(mode).get_or_build(validation_inputs)
        evaluator = graph.build_evaluator(targets) if graph else None
        if evaluator and not self._has_activation_masks:
            evaluator = replace(evaluator, activation_pattern=None)
        # Pre-activations come from a rewritten graph, which the last fallback must not depend on.
        preactivations = None if mode == ORIGINAL_MODEL else self._preactivations().get_or_build(validation_inputs)
        game = self._models.get_or_build(validation_inputs).create_game(batch, targets)
        return PathIntegrand(game, self.smoothness, evaluator, self._spec.seed, preactivations)

    def find_smoothing_mismatches(self, batch: InputBatch, targets: Sequence[int]) -> Bools:
        """[row]: whether the graph that is smoothed differs from the model even before smoothing."""
        evaluator = self._lowered().get_or_build(_take_first_pair(batch))(targets)
        integrand = PathIntegrand(self._model.create_game(batch, targets), self.smoothness, evaluator)
        is_mismatch: Bools = np.logical_or.reduce(integrand.find_mismatches().reshape(len(batch), -1), axis=1)
        return is_mismatch

    def _get_default_mode(self, analytic_order: int) -> DerivativeMode:
        """Float64 is slower, and float32 suffices for one round of differences on one smooth path."""
        difference_order = self._order - analytic_order + (self.smoothness == Smoothness.KINKED or self._has_faces)
        is_tight = (self._spec.tolerance or 1) < FLOAT32_TOLERANCES[difference_order > 0]
        is_affordable = self._models.initial.cost.flops < MAX_FLOAT64_FLOPS
        return DerivativeMode(analytic_order, (difference_order > 1 or is_tight) and is_affordable)

    def _build_graph(self, mode: DerivativeMode, inputs: Tensors) -> tuple[GradientGraph | ForwardGraph | None, bool]:
        model = self._models.get_or_build(inputs)
        if mode.analytic_order:
            graph = self._build_gradient_graph(model, inputs, mode)
            return graph, graph is not None and graph.compiled_graph.is_static
        is_float16 = model.noise.relative > MAX_FLOAT32_EPS
        if model.proto and (mode.is_float64 or self.smoothness == Smoothness.KINKED or is_float16):
            with suppress(SynergyError):
                forward = ForwardGraph(model, inputs, mode.is_float64)
                return forward, forward.compiled_graph.is_static
        return None, False

    def _build_gradient_graph(self, model: Model, inputs: Tensors, mode: DerivativeMode) -> GradientGraph | None:
        if self._spec.derivatives == "finite-difference":
            return None
        # Only the run's validation inputs may decide for other rows. Each row is compared with the model in any case.
        is_first_shape = inputs is self._validation_inputs
        try:
            if model.proto is None:
                raise SynergyError("it is a Python function.")
            graph = GradientGraph(model, inputs, mode.is_float64)
            if is_first_shape:
                graph.validate_gradient(inputs)
        except SynergyError as error:
            if is_first_shape and mode == self._get_default_mode(analytic_order=1):
                self._unsupported_reason = str(error)
            return None
        return graph

    def _build_preactivations(self, validation_inputs: Tensors) -> tuple[Preactivations | None, bool]:
        model = self._models.get_or_build(validation_inputs)
        if model.proto and not graph_smoothness.may_be_discontinuous(model.proto):
            with suppress(SynergyError):
                return derivative_graphs.build_preactivations(model, validation_inputs)
        return None, False

    def _screen_validation_inputs(self, validation_inputs: Tensors, jump_message: str) -> None:
        """Attribute jumps or kinks to the model, not to single rows, if most of the validation paths have them."""
        rows = take_rows(validation_inputs, slice(1, None))
        if not count_rows(rows) or any(tensor.dtype.kind != "f" for tensor in validation_inputs.values()):
            return
        feature_index = {name: np.zeros(tensor[0].size, int) for name, tensor in validation_inputs.items()}
        model, baseline = self._models.initial, take_rows(validation_inputs, slice(1))
        batch = InputBatch(("all",), feature_index, rows, np.arange(count_rows(rows)), baseline, np.ones(1))
        integrand = PathIntegrand(model.create_game(batch, [len(model.columns) - 1]), self.smoothness)
        paths = integrated_hessians.build_full_paths(integrand, batch.positions)
        with np.errstate(all="ignore"):
            start, end = integrand.compute_endpoint_values(paths)
            changing_count = int((abs(end - start) > 0).sum())
            classes = discontinuities.classify_paths(integrand, paths)
        if 2 * (classes == discontinuities.PathSmoothness.JUMP).sum() > changing_count:
            raise SynergyError(jump_message)
        self.has_kinks |= bool(2 * (classes == discontinuities.PathSmoothness.KINK).sum() > changing_count)


def _select_gradient_methods(names: Sequence[str]) -> list[GradientMethod]:
    return [method for name in names if isinstance(method := METHODS[name], GradientMethod)]


def _take_first_pair(batch: InputBatch) -> Tensors:
    return join_rows([take_rows(batch.baselines, slice(1)), take_rows(batch.rows, slice(1))])


def _smooth_model(model: Model, validation_inputs: Tensors, beta: float) -> tuple[Model, bool]:
    try:
        return derivative_graphs.build_smoothed_model(model, validation_inputs, beta)
    except SynergyError as error:
        raise SynergyError(f"The model can't be smoothed: {error} Leave out `smooth`.") from None


class _ShapeCache[T]:
    """Caches a value by input shape. `build` returns the value, and whether it is valid for that shape only."""

    def __init__(self, build: Callable[[Tensors], tuple[T, bool]], validation_inputs: Tensors) -> None:
        self._build = build
        self.initial, self._is_static = build(validation_inputs)
        self._entries = {self._get_key(validation_inputs): self.initial}
        self._lock = Lock()

    def get_or_build(self, validation_inputs: Tensors) -> T:
        if not self._is_static:
            return self.initial
        with self._lock:
            if (key := self._get_key(validation_inputs)) not in self._entries:
                if len(self._entries) > MAX_CACHED_SHAPES:
                    del self._entries[next(iter(self._entries))]
                self._entries[key] = self._build(validation_inputs)[0]
            return self._entries[key]

    @staticmethod
    def _get_key(validation_inputs: Tensors) -> tuple[tuple[int, ...], ...]:
        return tuple(validation_inputs[name].shape[1:] for name in sorted(validation_inputs))

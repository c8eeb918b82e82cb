"""Error messages and hints for rows and models on which a gradient method has no accurate value."""

from collections.abc import Iterable

from synergy_cli.engines.path.exit_states import ExitState
from synergy_cli.methods.base import GradientMethod, Method

MAX_SUGGESTED_TOLERANCE = 1.0
"""A larger tolerance allows errors above the values."""


class Messages:
    """One run's messages. They suggest only options that the run accepts."""

    def __init__(self, has_graph: bool, is_engine_set: bool) -> None:
        self._engine_hint = ", and leave out `engine`" if is_engine_set else ""
        binary_hint = f"use a binary method{self._engine_hint}."
        kink_hint = "Use `method: sum-of-powers`."
        if has_graph:
            kink_hint = "Set `smooth`, such as 10, to replace ReLU with softplus, or use `method: sum-of-powers`."
        self.non_finite = (
            "The model's output or its gradient is not finite somewhere between the baseline and the row. "
            f"Use another `baseline`, or {binary_hint}"
        )
        self.missing_endpoint = (
            "A value is missing or infinite in only one of the row and the baseline, so it can't be interpolated. "
            f"Fill it in, put its column in `fixed`, or {binary_hint}"
        )
        self.graph_mismatch = (
            "The graph that gives the derivatives differs from the model at the baseline or at this row. "
            f"Leave out `derivatives` and `smooth`, raise `budget`, or {binary_hint}"
        )
        self.crosses_kinks = (
            f"The model has kinks, such as ReLU's, across which values above order 2 can't be computed. {kink_hint}"
        )
        self.tangent_kink = (
            "The path from the baseline to this row runs along a kink, as it does in relu(a − b) when a equals b. "
            f"There the interactions have no finite value. {kink_hint}"
        )

    def format_counterparts(self, methods: Iterable[Method]) -> str:
        """Return the object of "use …" that replaces the gradient methods among `methods`."""
        twins = {
            method.name: method.binary_counterpart.name for method in methods if isinstance(method, GradientMethod)
        }
        noun = "twin" if len(twins) == 1 else "twins"
        return f"`method: {','.join(twins.values())}`, the binary {noun} of {' and '.join(twins)}{self._engine_hint}"

    def format_discontinuity(self, methods: Iterable[Method]) -> str:
        return (
            "The model's output jumps between the baseline and the row, as with trees and nearest neighbors, "
            f"so it has no useful gradient. Use {self.format_counterparts(methods)}, "
            "or put a table's discontinuous columns in `fixed`."
        )

    def format_hint(self, exit_state: int, relative_error: float, method: Method, is_float64: bool) -> str:
        """Return the advice for an unconverged row. `relative_error` is the tolerance that it reached."""
        assert isinstance(method, GradientMethod)
        if exit_state & (ExitState.BUDGET | ExitState.UNCHECKED):
            return "Raise `budget`."
        counterpart = f"`method: {method.binary_counterpart.name}`{self._engine_hint}"
        if exit_state & ExitState.STEP:
            return f"More model calls won't help: the output has a step too narrow to integrate. Use {counterpart}."
        cause = "the error stopped decreasing" if exit_state & ExitState.STALLED else "rounding limits the error"
        tolerance = 2 * relative_error
        options = [f"set `tolerance` to {tolerance:.1g}"] if tolerance < MAX_SUGGESTED_TOLERANCE else []
        if not is_float64:
            options.append("export the model in float64")
        return f"More model calls won't help: {cause}. Instead, {', or '.join([*options, f'use {counterpart}'])}."

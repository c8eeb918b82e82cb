"""An elementwise function that nodes of a graph compute, such as an exported GELU, in float64."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, reduce
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints
from synergy_cli.model.graph.protos import get_attributes, pb
from synergy_cli.model.links import compute_sigmoid
from synergy_cli.model.structure.tracing import Trace

MAX_JUMP = 1e-7
"""Below the rounding of float32. PyTorch's softplus jumps by 2e-9 where it switches to the identity."""

compute_erf = np.vectorize(math.erf, [float])


def _compute_gelu(x: Floats, approximate: str = "none") -> Array:
    is_exact = approximate == "none"
    curve = compute_erf(x / math.sqrt(2)) if is_exact else np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))
    return np.asarray(x * (1 + curve) / 2)


def _compute_elu(x: Floats, alpha: float = 1.0) -> Floats:
    return np.maximum(x, 0) + alpha * np.expm1(np.minimum(x, 0))


# Attributes are passed by their ONNX names. onnxruntime lacks float64 kernels for many of these.
CONTINUOUS_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs, "Add": np.add, "Asinh": np.arcsinh, "Atan": np.arctan, "Cos": np.cos, "Cosh": np.cosh,
    "Div": np.divide, "Elu": _compute_elu, "Erf": compute_erf, "Exp": np.exp, "Gelu": _compute_gelu,
    "Identity": np.asarray, "Log": np.log, "Mul": np.multiply, "Neg": np.negative, "Pow": np.power,
    "Reciprocal": np.reciprocal, "Sigmoid": compute_sigmoid, "Sin": np.sin, "Sinh": np.sinh, "Sqrt": np.sqrt,
    "Sub": np.subtract, "Tanh": np.tanh, "Where": np.where,
    "Cast": lambda x, **_: x,
    "Celu": lambda x, alpha=1.0: alpha * _compute_elu(x / alpha),
    "Clip": lambda x, min=None, max=None: np.clip(x, min, max),
    "HardSigmoid": lambda x, alpha=0.2, beta=0.5: np.clip(alpha * x + beta, 0, 1),
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "LeakyRelu": lambda x, alpha=0.01: np.where(x < 0, alpha * x, x),
    "Max": lambda *operands: reduce(np.maximum, operands),
    "Min": lambda *operands: reduce(np.minimum, operands),
    "Mish": lambda x: x * np.tanh(np.logaddexp(0, x)),
    "PRelu": lambda x, slope: np.where(x < 0, slope * x, x),
    "Relu": lambda x: np.maximum(x, 0),
    "Selu": lambda x, alpha=1.6732631921768188, gamma=1.0507010221481323: gamma * _compute_elu(x, alpha),
    "Softplus": lambda x: np.logaddexp(0, x),
    "Softsign": lambda x: x / (1 + abs(x)),
    "Sum": lambda *operands: sum(operands),
    "Swish": lambda x, alpha=1.0: x * compute_sigmoid(alpha * x),
}  # fmt: skip
COMPARISONS = {"Greater": np.greater, "GreaterOrEqual": np.greater_equal, "Less": np.less, "LessOrEqual": np.less_equal}
FUNCTIONS: dict[str, Callable[..., Any]] = CONTINUOUS_FUNCTIONS | COMPARISONS


@dataclass(frozen=True)
class SubgraphActivation:
    trace: Trace
    root: str
    """The only varying tensor that `nodes` read. A unit is one of its elements."""
    nodes: Sequence[pb.NodeProto]

    def __call__(self, arguments: Floats, units: Ints) -> Floats:
        """[point, unit] → [point, unit]"""
        values = {name: value[units] if value.ndim else value for name, value in self._constants.items()}
        values[self.root] = arguments
        with np.errstate(all="ignore"):
            for node, attributes in zip(self.nodes, self._attributes, strict=True):
                values[node.output[0]] = FUNCTIONS[node.op_type](*map(values.get, node.input), **attributes)
        return values[self.nodes[-1].output[0]]

    def is_continuous(self) -> bool:
        """Return whether it can be called, and has no jump. At a jump, float64 and the graph may round differently."""
        for node in self.nodes:
            if node.op_type not in FUNCTIONS or node.domain not in ("", "ai.onnx"):
                return False
            if node.op_type not in COMPARISONS and self.trace.get_value(node.output[0]).dtype.kind != "f":
                return False
        is_float = all(self.trace.get_value(name).dtype.kind == "f" for name in (self.root, self.nodes[-1].output[0]))
        return is_float and not any(self._has_jump(node) for node in self.nodes if node.op_type in COMPARISONS)

    def propagates_nan(self) -> bool:
        """Return whether onnxruntime gives NaN for NaN."""
        output, example = self.nodes[-1].output[0], self.trace.get_value(self.root)
        if not example.dtype.kind == self.trace.get_value(output).dtype.kind == "f":
            return False
        feeds = {name: self.trace.get_value(name) for name in self._constant_names}
        feeds[self.root] = np.full_like(example, np.nan)
        return bool(np.isnan(self.trace.open_nodes(self.nodes, feeds, [output]).run_feeds(feeds)[0]).all())

    def _has_jump(self, comparison: pb.NodeProto) -> bool:
        if comparison.input[0] != self.root or comparison.input[1] not in self._constants:
            return True
        units = np.arange(self.trace.get_value(self.root).size)
        thresholds = np.broadcast_to(self._constants[comparison.input[1]], (3, len(units)))
        directions: Array = thresholds + np.arange(-1, 2)[:, None]
        neighbors: Array = np.nextafter(thresholds, directions)
        values = self(neighbors, units).astype(float)
        return not (np.ptp(values, axis=0) <= MAX_JUMP * abs(values[1]) + 1e-100).all()

    @cached_property
    def _constant_names(self) -> set[str]:
        return {name for node in self.nodes for name in node.input if name and name not in self.trace.varying}

    @cached_property
    def _constants(self) -> dict[str, Array]:
        """Each is a scalar, or [unit]."""
        shape = self.trace.get_value(self.root).shape
        values = {name: self.trace.get_value(name).astype(float) for name in self._constant_names}
        return {
            name: value.reshape(()) if value.size == 1 else np.broadcast_to(value, shape).ravel()
            for name, value in values.items()
        }

    @cached_property
    def _attributes(self) -> list[dict[str, Any]]:
        return [get_attributes(node) for node in self.nodes]

"""VJP rules of elementwise operators."""

from collections.abc import Callable
from math import pi, sqrt

from synergy_cli.model.autodiff.vjp_context import VjpContext, VjpRule
from synergy_cli.model.graph.builder import GraphBuilder

GELU_CUBIC = 0.044715


def _build_one_minus_square(b: GraphBuilder, x: str) -> str:
    return b("Sub", 1.0, b("Mul", x, x))


def _build_gaussian(b: GraphBuilder, x: str, exponent: float) -> str:
    return b("Exp", b.multiply_all(x, x, exponent))


def _build_sigmoid(b: GraphBuilder, x: str) -> str:
    """onnxruntime's float32 Sigmoid has an absolute error, and is 0 below −18."""
    if b.needs_softplus_tail:
        return b("Reciprocal", b("Add", b("Exp", b("Neg", x)), 1.0))
    return b("Sigmoid", x)


DERIVATIVES: dict[str, Callable[[GraphBuilder, str, str], str]] = {
    "Exp": lambda b, x, y: y,
    "Log": lambda b, x, y: b("Reciprocal", x),
    "Sqrt": lambda b, x, y: b("Div", 0.5, y),
    "Reciprocal": lambda b, x, y: b("Neg", b("Mul", y, y)),
    "Sin": lambda b, x, y: b("Cos", x),
    "Cos": lambda b, x, y: b("Neg", b("Sin", x)),
    "Tan": lambda b, x, y: b("Add", b("Mul", y, y), 1.0),
    "Atan": lambda b, x, y: b("Reciprocal", b("Add", b("Mul", x, x), 1.0)),
    "Asin": lambda b, x, y: b("Pow", _build_one_minus_square(b, x), -0.5),
    "Acos": lambda b, x, y: b("Neg", b("Pow", _build_one_minus_square(b, x), -0.5)),
    "Sinh": lambda b, x, y: b("Cosh", x),
    "Cosh": lambda b, x, y: b("Sinh", x),
    "Tanh": lambda b, x, y: _build_one_minus_square(b, y),
    # Not y·(1 − y), which suffers catastrophic cancellation as y → 1.
    "Sigmoid": lambda b, x, y: b("Mul", y, b("Sigmoid", b("Neg", x))),
    "Softplus": lambda b, x, y: _build_sigmoid(b, x),
    "Erf": lambda b, x, y: b("Mul", _build_gaussian(b, x, -1.0), 2 / sqrt(pi)),
}
"""(builder, x, y) → dy/dx"""


def _unary_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    return b("Mul", ctx.g, DERIVATIVES[ctx.node.op_type](b, ctx.x, ctx.y))


def _gelu_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    x = ctx.x
    if ctx.attributes.get("approximate") == "tanh":
        square = b("Mul", x, x)
        sigmoidal = b("Tanh", b.multiply_all(b("Add", b("Mul", square, GELU_CUBIC), 1.0), x, sqrt(2 / pi)))
        inner_derivative = b("Add", b("Mul", square, 3 * GELU_CUBIC), 1.0)
        density = b("Mul", _build_one_minus_square(b, sigmoidal), inner_derivative)
    else:
        sigmoidal, density = b("Erf", b("Mul", x, sqrt(0.5))), _build_gaussian(b, x, -0.5)
    return b.multiply_all(b("Add", b("Add", sigmoidal, 1.0), b.multiply_all(density, x, sqrt(2 / pi))), 0.5, ctx.g)


def _div_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    numerator_gradient = b("Div", ctx.g, ctx.node.input[1])
    return b("Neg", b("Mul", numerator_gradient, ctx.y)) if input_index else numerator_gradient


def _pow_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    if input_index:
        return b.multiply_all(ctx.g, ctx.y, b("Log", ctx.x))
    power = b.cast_to_float(ctx.node.input[1])
    # x⁰ has derivative 0 even at x = 0, where 0·x⁻¹ is NaN.
    decremented = b("Sub", power, b("Abs", b("Sign", power)))
    return b.multiply_all(ctx.g, power, b("Pow", ctx.x, decremented))


def _max_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    return b("Mul", ctx.g, b("Sub", 1.0, ctx.mask) if input_index else ctx.mask)


def _where_vjp(b: GraphBuilder, ctx: VjpContext, input_index: int) -> str:
    return b("Where", ctx.x, *((ctx.g, 0.0) if input_index == 1 else (0.0, ctx.g)))


def _with_broadcasting(rule: Callable[[GraphBuilder, VjpContext, int], str]) -> VjpRule:
    return lambda b, ctx, input_index: ctx.sum_to_input_shape(rule(b, ctx, input_index), input_index)


ELEMENTWISE_RULES: dict[str, VjpRule] = {
    **dict.fromkeys(DERIVATIVES, _unary_vjp),
    **dict.fromkeys(
        ("Identity", "Cast", "CastLike", "Dropout"), lambda b, ctx, input_index: None if input_index else ctx.g
    ),
    "Neg": lambda b, ctx, input_index: b("Neg", ctx.g),
    "Relu": lambda b, ctx, input_index: b("Mul", ctx.g, ctx.mask),
    "Gelu": _gelu_vjp,
    "Add": _with_broadcasting(lambda b, ctx, input_index: ctx.g),
    "Expand": _with_broadcasting(lambda b, ctx, input_index: ctx.g),
    "Sub": _with_broadcasting(lambda b, ctx, input_index: b("Neg", ctx.g) if input_index else ctx.g),
    "Mul": _with_broadcasting(lambda b, ctx, input_index: b("Mul", ctx.g, ctx.node.input[1 - input_index])),
    "Div": _with_broadcasting(_div_vjp),
    "Pow": _with_broadcasting(_pow_vjp),
    "Max": _with_broadcasting(_max_vjp),
    "Where": _with_broadcasting(_where_vjp),
}

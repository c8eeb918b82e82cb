"""Each VJP rule against finite differences of the model in onnxruntime."""

import numpy as np
import pytest

from synergy_cli.core.errors import SynergyError
from synergy_cli.model.autodiff import vjp_elementwise
from synergy_cli.model.autodiff.derivative_graphs import ForwardGraph, GradientGraph, build_smoothed_model
from synergy_cli.model.loader import load_model
from synergy_cli.model.preparation import prepare_model
from synergy_cli.spec.schema import Spec
from tests.support import models

RNG = np.random.default_rng(0)
FLAT, TOKENS, IMAGE = (4,), (3, 4), (2, 5, 6)
ML = {"domain": "ai.onnx.ml"}


def sample_weights(*shape):
    return RNG.normal(size=shape).astype(np.float32)


def to_int64(*values):
    return np.array(values, np.int64)


def create_case(op, shape, *extra_operands, opset=20, **attributes):
    """`extra_operands` are constants, or "t" for a second operand that varies."""
    return pytest.param(op, shape, extra_operands, opset, attributes, id=f"{op}-{opset}")


UNARY = "Neg Relu Abs Elu Celu Selu LeakyRelu Softsign HardSigmoid HardSwish Mish Gelu Softmax LogSoftmax"
REDUCTIONS = "Sum Mean Max Min Prod L1 L2 SumSquare LogSum LogSumExp"
CASES = [
    *(create_case(op, TOKENS) for op in [*vjp_elementwise.DERIVATIVES, *UNARY.split()]),
    *(create_case(op, TOKENS, "t") for op in ("Add", "Sub", "Mul", "Div", "Pow", "Max", "Min", "Sum", "Mean", "PRelu")),
    *(
        create_case(f"Reduce{kind}", TOKENS, to_int64(1), keepdims=index % 2)
        for index, kind in enumerate(REDUCTIONS.split())
    ),
    create_case("ReduceMean", TOKENS, opset=11, axes=[2]),
    create_case("Softmax", TOKENS, opset=11),
    create_case("Clip", FLAT, opset=9, min=0.3, max=0.6),
    create_case("Slice", TOKENS, opset=9, starts=[1], ends=[3], axes=[2]),
    create_case("Gelu", FLAT, approximate="tanh"),
    create_case("Mul", (3, 1), sample_weights(2, 1, 4)[0]),
    create_case("Gemm", FLAT, sample_weights(3, 4), sample_weights(3), transB=1, alpha=0.5),
    create_case("MatMul", TOKENS, sample_weights(4, 2)),
    create_case("MatMul", TOKENS, sample_weights(4)),
    create_case("MatMul", (4, 4), "t"),
    create_case("Einsum", TOKENS, "t", equation="bik,bjk->bij"),
    create_case("Conv", IMAGE, sample_weights(4, 1, 3, 2), group=2, pads=[1, 0, 0, 1], dilations=[1, 2]),
    create_case("Conv", IMAGE, sample_weights(3, 2, 3, 3), strides=[2, 2], pads=[1, 1, 1, 1]),
    create_case("Conv", IMAGE, sample_weights(3, 2, 2, 2), strides=[2, 3]),
    create_case("Conv", IMAGE, sample_weights(3, 2, 2, 3), strides=[2, 2], auto_pad="SAME_UPPER"),
    create_case("Conv", TOKENS, sample_weights(2, 3, 2)),
    create_case("ConvTranspose", IMAGE, sample_weights(2, 3, 3, 3), strides=[2, 2], pads=[1, 1, 1, 1]),
    create_case("MaxPool", IMAGE, kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]),
    create_case("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2], ceil_mode=1),
    create_case("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[1, 0, 1, 0]),
    create_case("AveragePool", IMAGE, kernel_shape=[3, 3], pads=[1, 1, 1, 1], count_include_pad=1),
    create_case("GlobalAveragePool", IMAGE),
    create_case("GlobalMaxPool", IMAGE),
    create_case(
        "BatchNormalization", IMAGE, sample_weights(2), sample_weights(2), sample_weights(2), abs(sample_weights(2))
    ),
    create_case("InstanceNormalization", IMAGE, sample_weights(2), sample_weights(2)),
    create_case("LayerNormalization", TOKENS, sample_weights(4), sample_weights(4)),
    create_case("Transpose", IMAGE, perm=[0, 2, 3, 1]),
    create_case("Concat", TOKENS, "t", axis=-1),
    create_case("Gather", TOKENS, to_int64(2, 0, 2), axis=1),
    create_case("Tile", FLAT, to_int64(1, 2)),
    create_case("Pad", TOKENS, to_int64(0, 1, 0, 0, 0, 2)),
    create_case("Pad", TOKENS, to_int64(0, 1, 0, 0, 0, 2), mode="reflect"),
    create_case("CumSum", TOKENS, np.array(1)),
    create_case("Scaler", FLAT, offset=[1.0, 2, 3, 4], scale=[2.0, 1, 3, 1], **ML),
    create_case("Normalizer", FLAT, norm="L2", **ML),
    create_case("LinearRegressor", FLAT, coefficients=sample_weights(8), intercepts=[1.0, 2.0], targets=2, **ML),
    create_case(
        "SVMRegressor",
        FLAT,
        coefficients=sample_weights(3),
        support_vectors=sample_weights(12),
        n_supports=3,
        rho=[1.0],
        kernel_type="RBF",
        kernel_params=[0.5, 0.0, 3.0],
        **ML,
    ),
]
SIGNED = {"Relu", "Abs", "Elu", "Celu", "Selu", "LeakyRelu", "PRelu", "Softsign", "ReduceL1", "Gelu"}


def prepare_operator_model(path, op, shape, extra_operands=(), opset=20, attributes=None):
    constants = {f"c{index}": operand for index, operand in enumerate(extra_operands) if not isinstance(operand, str)}
    operands = [operand if isinstance(operand, str) else f"c{index}" for index, operand in enumerate(extra_operands)]
    nodes = [
        models.node("Cos", ["x"], ["t"]),
        models.node(op, ["x", *operands], ["z"], **attributes or {}),
        models.node("Flatten", ["z"], ["y"]),
    ]
    graph = models.build_model(
        nodes,
        [models.make_tensor_info("x", [None, *shape])],
        [models.make_tensor_info("y", None)],
        constants,
        opset=opset,
    )
    file = models.save_model(graph, path / "m.onnx")
    low = -0.9 if op in SIGNED else 0.1
    validation_inputs = {"x": np.random.default_rng(1).uniform(low, 0.9, (4, *shape)).astype(np.float32)}
    spec = Spec(model=file, inputs="", baseline="zeros", scale="output")
    return prepare_model(load_model(path / "m.onnx"), spec, validation_inputs), validation_inputs


@pytest.mark.parametrize(("op", "shape", "extra_operands", "opset", "attributes"), CASES)
def test_gradient(tmp_path, op, shape, extra_operands, opset, attributes):
    model, validation_inputs = prepare_operator_model(tmp_path, op, shape, extra_operands, opset, attributes)
    targets, point, step = range(len(model.columns)), validation_inputs["x"][1:2], 5e-4
    actual = (
        GradientGraph(model, validation_inputs, prefer_float64=False)
        .build_evaluator(targets)
        .gradient({"x": point}, None)["x"][0]
    )
    offsets = step * np.eye(point.size, dtype=np.float32).reshape(-1, *shape)
    above, below = (model.compute_scores({"x": point + sign * offsets}, targets) for sign in (1, -1))
    np.testing.assert_allclose(actual, (above - below).T / (2 * step), atol=3e-3 * max(abs(actual).max(), 1))


def test_validation_detects_a_wrong_rule(tmp_path, monkeypatch):
    monkeypatch.setitem(
        vjp_elementwise.DERIVATIVES, "Sin", lambda builder, x, y: builder("Mul", builder("Cos", x), 1.05)
    )
    model, validation_inputs = prepare_operator_model(tmp_path, "Sin", FLAT)
    with pytest.raises(SynergyError, match="doesn't agree"):
        GradientGraph(model, validation_inputs, prefer_float64=False).validate_gradient(validation_inputs)


def test_ties_in_a_pool_share_the_gradient_equally(tmp_path):
    model, validation_inputs = prepare_operator_model(tmp_path, "MaxPool", (1, 3), attributes={"kernel_shape": [3]})
    actual = (
        GradientGraph(model, validation_inputs, prefer_float64=False)
        .build_evaluator([0])
        .gradient({"x": np.ones((1, 1, 3), "f4")}, None)
    )
    np.testing.assert_allclose(actual["x"], np.full((1, 1, 3), 1 / 3), rtol=1e-6)


def test_smooth_max_is_log_sum_exp(tmp_path):
    model, validation_inputs = prepare_operator_model(
        tmp_path, "MaxPool", (1, 3), attributes={"kernel_shape": [3], "pads": [0, 1]}
    )
    x = validation_inputs["x"][:, 0].astype(float)
    expected = np.column_stack([np.logaddexp.reduce(5 * part, axis=1) / 5 for part in (x, x[:, 1:])])
    np.testing.assert_allclose(
        build_smoothed_model(model, validation_inputs, 5)[0].compute_scores(validation_inputs, [0, 1]),
        expected,
        rtol=1e-5,
    )


@pytest.mark.parametrize(("op", "dtype"), [("Softplus", np.float64), ("Elu", np.float64), ("Erf", np.float32)])
def test_float64_is_used_only_where_all_kernels_support_it(tmp_path, op, dtype):
    assert (
        ForwardGraph(*prepare_operator_model(tmp_path, op, FLAT), prefer_float64=True).build_evaluator([0]).dtype
        is dtype
    )


def assert_correct_or_unsupported(model, validation_inputs):
    """Return whether the gradient graph was built. It isn't validated, so only the rules decide."""
    try:
        graph = GradientGraph(model, validation_inputs, prefer_float64=False)
    except SynergyError:
        return False
    targets, point, step = range(len(model.columns)), validation_inputs["x"][1:2], 2e-4
    evaluator = graph.build_evaluator(targets)
    offsets = step * np.eye(point.size, dtype=np.float32).reshape(-1, *point.shape[1:])
    above, below = (model.compute_scores({"x": point + sign * offsets}, targets) for sign in (1, -1))
    np.testing.assert_allclose(
        evaluator.predict(validation_inputs), model.compute_scores(validation_inputs, targets), atol=1e-5
    )
    np.testing.assert_allclose(
        evaluator.gradient({"x": point}, None)["x"][0], (above - below).T / (2 * step), atol=0.02
    )
    return True


@pytest.mark.parametrize("op", ["Conv", "ConvTranspose", "MaxPool", "AveragePool"])
def test_random_window_attributes(tmp_path, op):
    rng, built_count = np.random.default_rng(0), 0
    for _ in range(40):
        kernel = int(rng.integers(1, 4))
        attributes = {"kernel_shape": [kernel], "strides": [int(rng.integers(1, 5))]}
        attributes["auto_pad"] = str(rng.choice(["NOTSET", "NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]))
        if attributes["auto_pad"] == "NOTSET":
            attributes |= {"pads": rng.integers(0, kernel, 2).tolist(), "dilations": [int(rng.integers(1, 3))]}
        if op.endswith("Pool"):
            attributes["ceil_mode"] = int(rng.integers(2))
        if op == "AveragePool":
            attributes["count_include_pad"] = int(rng.integers(2))
        if op == "ConvTranspose":
            attributes["output_padding"] = [int(rng.integers(attributes["strides"][0]))]
        extra_operands = [sample_weights(2, 2, kernel)] if op.startswith("Conv") else []
        try:
            model, validation_inputs = prepare_operator_model(
                tmp_path, op, (2, int(rng.integers(6, 9))), extra_operands, attributes=attributes
            )
        except SynergyError:  # onnxruntime rejects some combinations
            continue
        built_count += assert_correct_or_unsupported(model, validation_inputs)
    assert built_count >= 15


@pytest.mark.parametrize(
    ("shape", "operand", "equation"),
    [((3, 1), sample_weights(3, 4), "bik,ik->bi"), ((1, 4), sample_weights(1, 3, 4), "...k,...k->...")],
)
def test_a_broadcasting_einsum_is_unsupported(tmp_path, shape, operand, equation):
    assert not assert_correct_or_unsupported(
        *prepare_operator_model(tmp_path, "Einsum", shape, [operand], attributes={"equation": equation})
    )

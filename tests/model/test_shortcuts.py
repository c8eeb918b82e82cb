"""The degree bound and kernel substitution reproduce the unmodified model's values."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import onnxruntime as ort
import pytest

from synergy_cli import explain
from synergy_cli.methods.base import BinaryMethod
from synergy_cli.methods.registry import METHODS
from synergy_cli.model.loader import load_model
from synergy_cli.model.preparation import prepare_model
from synergy_cli.model.session import Session
from synergy_cli.model.structure import degree
from synergy_cli.spec.schema import Spec
from tests.support import models, trees
from tests.support.graphs import enumerate_synergies, run_each_row, save_graph
from tests.support.models import make_tensor_info, node
from tests.support.structure import open_model

BINARY_METHODS = [name for name, method in METHODS.items() if isinstance(method, BinaryMethod)]
FEATURE_COUNT = 13
RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(3, FEATURE_COUNT))
WEIGHTS = {"a": RNG.normal(size=(FEATURE_COUNT, 1)), "b": RNG.normal(size=(FEATURE_COUNT, 1)), "three": np.array(3.0)}
U, V = node("MatMul", ["x", "a"], ["u"]), node("MatMul", ["x", "b"], ["v"])
GRAPHS = {
    "linear": (1, [node("MatMul", ["x", "a"], ["y"])]),
    "additive": (1, [node("Sin", ["x"], ["s"]), node("Relu", ["s"], ["r"]), node("MatMul", ["r", "a"], ["y"])]),
    "product": (2, [U, V, node("Mul", ["u", "v"], ["p"]), node("Add", ["p", "u"], ["y"])]),
    "cube": (3, [U, node("Pow", ["u", "three"], ["y"])]),
    "rectified sum": (None, [U, node("Relu", ["u"], ["y"])]),
    "quotient": (None, [U, node("Div", ["three", "u"], ["y"])]),
    "rounded sum": (None, [U, node("Cast", ["u"], ["i"], to=7), node("Cast", ["i"], ["y"], to=11)]),
}


def load_as_function(path, dtype):
    session = ort.InferenceSession(path)
    return lambda x: session.run(None, {"x": x.astype(dtype)})[0]


def save_model(tmp_path, nodes):
    graph = models.build_model(
        nodes,
        [make_tensor_info("x", [None, FEATURE_COUNT], np.float64)],
        [make_tensor_info("y", [None, 1], np.float64)],
        WEIGHTS,
    )
    return models.save_model(graph, tmp_path / "m.onnx")


@pytest.mark.parametrize("name", GRAPHS)
@pytest.mark.parametrize("order", [2, 4])
def test_small_coalitions_determine_a_graph_of_low_degree(tmp_path, name, order):
    expected_degree, nodes = GRAPHS[name]
    path = save_model(tmp_path, nodes)
    assert degree.find_degree(*open_model(path, ROWS, 0.1)) == expected_degree
    with_degree, enumerated = (
        explain(model, ROWS, 0.1, method=BINARY_METHODS, order=order, engine="exact")
        for model in (path, load_as_function(path, np.float64))
    )
    np.testing.assert_allclose(with_degree.values, enumerated.values, atol=1e-8)
    assert (with_degree[0].model_calls < 2**FEATURE_COUNT) == (expected_degree is not None)


def claim_additivity(monkeypatch):
    monkeypatch.setattr(degree, "analyze_structure", lambda model, inputs: SimpleNamespace(terms=()))


def test_a_wrong_degree_is_rejected_on_the_validation_inputs(tmp_path, monkeypatch):
    claim_additivity(monkeypatch)
    assert explain(save_model(tmp_path, GRAPHS["product"][1]), ROWS, "zeros")[0].model_calls == 2**FEATURE_COUNT


def test_a_wide_linear_model_is_exact_and_complete(tmp_path):
    [(matrix, bias)] = models.draw_layers([200, 1])
    rows = RNG.normal(size=(20, 200)).astype(np.float32)
    path = models.save_model(models.build_network([(matrix, bias + 250)], link="Sigmoid"), tmp_path / "m.onnx")
    result = explain(path, rows, "zeros", method=["shapley-taylor"])
    expected = np.zeros_like(result.values)
    expected[:, :200] = rows * matrix.T.astype(float)
    assert (result[0].engine, result[0].model_calls) == ("exact", 202)
    assert (abs(result.values - expected) <= result.errors).mean() > 0.99 and result.errors.max() < 1e-3
    assert abs(result.residuals).max() < 1e-9


@pytest.mark.parametrize("activation", ["Softplus", "Mish"])
def test_substituted_kernels_change_only_rounding(tmp_path, activation):
    path = models.save_model(
        models.build_network(models.draw_layers([FEATURE_COUNT, 32, 32, 1]), activation), tmp_path / "m.onnx"
    )
    substituted, original = (explain(model, 3 * ROWS, "zeros") for model in (path, load_as_function(path, np.float32)))
    assert (substituted.values != original.values).any()
    assert (abs(substituted.values - original.values) <= substituted.errors).mean() > 0.95


@pytest.mark.parametrize(("link", "width"), [("Sigmoid", 1), ("Softmax", 3)])
def test_mismatches_are_detected_in_one_pass_through_the_original_layers(tmp_path, link, width):
    path = models.save_model(
        models.build_network(models.draw_layers([3, 8, width]), "Softplus", link), tmp_path / "m.onnx"
    )
    inputs = {"x": np.float32(ROWS[:, :3])}
    model = prepare_model(load_model(tmp_path / "m.onnx"), Spec(model=str(path), inputs="-", baseline="zeros"), inputs)
    model = replace(model, run_original=lambda tensors: pytest.fail("The original graph ran a second time."))
    scores = model.compute_scores(inputs, [0])
    assert model.find_mismatches(inputs, [0], scores + np.c_[[0, 1e-3, 0]]).tolist() == [False, True, False]
    wrong_tail = Session(
        models.build_model(
            [node("Neg", ["z"], ["y"])], [make_tensor_info("z", None)], [make_tensor_info("y", None)], {}
        )
    )
    assert replace(model, original_tail=wrong_tail).find_mismatches(inputs, [0], scores).all()


def test_a_softplus_before_a_log_keeps_its_relative_precision(tmp_path):
    nodes = [node("MatMul", ["x", "w"], ["z"]), node("Softplus", ["z"], ["s"]), node("Log", ["s"], ["y"])]
    graph = models.build_model(
        nodes, [make_tensor_info("x", [None, 1])], [make_tensor_info("y", [None, 1])], {"w": np.float32([[1]])}
    )
    models.save_model(graph, tmp_path / "m.onnx")
    spec, validation_inputs = Spec(model="", inputs="-", baseline="zeros"), {"x": np.float32([[0], [1], [2]])}
    model = prepare_model(load_model(tmp_path / "m.onnx"), spec, validation_inputs)
    assert model.compute_scores({"x": np.float32([[-30]])}, [0]).item() == pytest.approx(-30)


@pytest.mark.parametrize("tail", ["y = Log(r)", "y = Reciprocal(r)", "s2 = Sqrt(r); y = Mul(s2, r)"])
def test_no_kernel_is_substituted_before_an_operator_that_amplifies_small_values(tmp_path, tail):
    constants = {"w": np.float32([[1], [1], [1]]), "v": np.float32([[0.5]])}
    path = save_graph(tmp_path, f"z = MatMul(x, w); s = Softplus(z); r = MatMul(s, v); {tail}", constants)
    rows = np.vstack([np.ones((70, 3)), [[-7, -6, -5]]])
    result = explain(path, rows, "zeros", method="synergy")
    expected = enumerate_synergies(lambda points: run_each_row(path, points)[:, 0], rows[-1:])
    np.testing.assert_allclose(result.values[-1:], expected, rtol=1e-6)


def test_only_the_row_on_which_a_substituted_kernel_differs_falls_back(tmp_path):
    constants = {"w": np.float32([[1], [1], [1]]), "v": np.float32([[1e3]])}
    path = save_graph(tmp_path, "z = MatMul(x, w); s = Softplus(z); y = MatMul(s, v)", constants)
    rows = np.vstack([RNG.uniform(5, 9, (70, 3)), [[-9, -9, -9]]])
    result = explain(path, rows, -10, method="synergy")
    expected = enumerate_synergies(lambda points: run_each_row(path, points)[:, 0], rows[-1:], -10)
    np.testing.assert_allclose(result.values[-1:], expected, rtol=1e-5)
    assert np.array_equal(result.values[:70], explain(path, rows[:70], -10, method="synergy").values)


@pytest.mark.parametrize(
    ("nodes", "expected_degree"),
    [
        ("i = Cast(x, to=7); s = ReduceSum(i, last); d = Div(s, integer); y = Cast(d, to=1)", None),
        ("i = Cast(x, to=7); m = ReduceMean(i, last); y = Cast(m, to=1)", None),
        ("s = ReduceSum(x, last); y = ms.Gelu(s)", None),
        ("r = Relu(x); y = ReduceMean(r, last)", 1),
        ("i = Cast(x, to=7); e = Gather(table, i); y = ReduceMean(e, last)", 1),
    ],
)
def test_the_degree_follows_types_and_domains(tmp_path, nodes, expected_degree):
    constants = {"last": np.array([-1]), "integer": np.array(1000), "table": np.float32([1, 5])}
    assert degree.find_degree(*open_model(save_graph(tmp_path, nodes, constants), np.eye(3))) == expected_degree


def test_a_feature_vectorizer_keeps_the_tree_engine(tmp_path):
    tree = ("BRANCH_LEQ", 0, [0.5], 0, 0.0, ("BRANCH_LEQ", 2, [0.5], 0, 1.0, 5.0))
    nodes = ["z = ml.FeatureVectorizer(a, b, inputdimensions=[2,1])", trees.make_ensemble_node([tree], source="z")]
    path = save_graph(tmp_path, nodes, inputs=[make_tensor_info("a", [None, 1]), make_tensor_info("b", [None, 1])])
    result = explain(path, [{"a": 1, "b": 1}], "zeros", engine="tree")
    assert result.values.tolist() == [[1, 0, 4]]


def test_only_the_row_that_exceeds_the_degree_falls_back(tmp_path, monkeypatch):
    claim_additivity(monkeypatch)
    constants = {"last": np.array([-1]), "cap": np.float32(100)}
    path = save_graph(
        tmp_path, "s = ReduceSum(x, last); y = Min(s, cap)", constants, [make_tensor_info("x", [None, 10])]
    )
    result = explain(path, np.vstack([np.ones((70, 10)), np.full((1, 10), 20)]), "zeros", method="shapley")
    assert result.heads["model_calls"].to_list() == [12] * 70 + [2**10]
    np.testing.assert_allclose(result.values[-1], 10)

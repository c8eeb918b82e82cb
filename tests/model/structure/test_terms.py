"""The terms of graphs that are spelled as their exporters spell them."""

from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

from synergy_cli import explain
from synergy_cli.model.structure import analysis
from synergy_cli.model.structure.analysis import analyze_structure
from synergy_cli.model.structure.proofs import prove_interactions
from tests.support.command import synergy
from tests.support.graphs import ML, parse_nodes, save_graph
from tests.support.models import build_network, draw_layers, make_tensor_info, node, save_model
from tests.support.structure import open_model

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(6, 3)).astype(np.float32)
CONSTANTS = {
    **{f"i{index}": np.array([index]) for index in range(3)},
    **{
        name: RNG.normal(size=shape).astype(np.float32) for name, shape in [("w", (3, 4)), ("v", (4, 1)), ("k", (4, 3))]
    },
    **{"zero": np.float32(0), "half": np.float32(0.5), "two": np.float32(2), "twenty": np.float32(20)},
    "slopes": np.float32([0.1, 0.2, 0.3, 0.4]),
    "last": np.array([-1]),
    "pair": np.array([0, 1]),
}
COLUMNS = "a = Gather(x, i0, axis=1); b = Gather(x, i1, axis=1); c = Gather(x, i2, axis=1)"
OTHER_ACTIVATIONS = ["Celu", "Elu", "HardSigmoid", "HardSwish", "Mish", "Selu", "Softsign"]
CONSTANTS |= {"cross": -2 * CONSTANTS["k"].T, "norms": (CONSTANTS["k"] ** 2).sum(axis=1)}
EXPANDED_DISTANCES = "q = Mul(x, x); s = ReduceSum(q, last); p = MatMul(x, cross); e2 = Sum(s, p, norms)"
KERNEL_SUM = "n = Neg(d); e = Exp(n); y = MatMul(e, v)"


def analyze_graph(path, rows=ROWS, **keys):
    """Return {kind: term count} and the interactions, after comparing the sum of the terms with the model."""
    model, inputs = open_model(path, rows, target="all", **keys)
    structure, targets = analyze_structure(model, inputs), range(len(model.columns))
    sums, _ = structure.compute_sums(inputs.rows, targets)
    np.testing.assert_allclose(sums, model.compute_scores(inputs.rows, targets), rtol=1e-4, atol=1e-5)
    return {terms.kind: len(terms) for terms in structure.terms}, prove_interactions(model, inputs, targets)


def make_distance_scan(op_type="Sub"):
    nodes = parse_nodes(f"state = Identity(rows); g = {op_type}(rows, center); s = ReduceSumSquare(g, i1, keepdims=0)")
    inputs, outputs = (
        [make_tensor_info(name, None) for name in names] for names in (["rows", "center"], ["state", "s"])
    )
    body = helper.make_graph(nodes, "body", inputs, outputs, [onnx.numpy_helper.from_array(np.array([1]), "i1")])
    return node("Scan", ["x", "k"], ["unused", "t"], body=body, num_scan_inputs=1)


@pytest.mark.parametrize(
    ("activation", "kind"),
    [
        ("h = Relu(z)", "affine"),
        ("h = PRelu(z, slopes)", "affine"),
        ("s = Sigmoid(z); h = Mul(z, s)", "affine"),
        ("s = Mul(z, half); e = Erf(z); t = Add(e, two); h = Mul(s, t)", "affine"),
        ("s = Softplus(z); g = Greater(z, twenty); h = Where(g, z, s)", "affine"),
        ("s = Mul(z, slopes); g = Greater(z, zero); h = Where(g, z, s)", "affine"),
        ("g = Greater(z, half); h = Where(g, z, zero)", "opaque"),
        ("h = Floor(z)", "opaque"),
        ("h = Exp(z)", "product"),
        *(
            (f"h = {op_type}(z)", "affine")
            for op_type in ["Celu", "Elu", "HardSigmoid", "HardSwish", "Mish", "Selu", "Softsign"]
        ),
    ],
)
def test_hidden_units_are_functions_of_affine_forms_unless_they_jump(tmp_path, activation, kind):
    path = save_graph(tmp_path, f"z = MatMul(x, w); {activation}; y = MatMul(h, v)", CONSTANTS)
    assert analyze_graph(path)[0] == {kind: 4}


@pytest.mark.parametrize(
    ("distances", "expected"),
    [
        (['d = ms.CDist(x, k, metric="sqeuclidean")'], {"product": 4}),
        ([make_distance_scan(), "d = Transpose(t)"], {"product": 4}),
        ([make_distance_scan("Mul"), "d = Transpose(t)"], {"opaque": 4}),
        (["u = Unsqueeze(x, i1); g = Sub(u, k); s = Pow(g, two); d = ReduceSum(s, last, keepdims=0)"], {"product": 4}),
        (["s = ReduceSumSquare(x, last); p = MatMul(x, w); d = Sub(s, p)"], {"product": 4}),
        (['r = ms.CDist(x, k, metric="euclidean"); s = Div(r, two); d = Mul(s, s)'], {"product": 4}),
        (["u = Unsqueeze(x, i1); g = Sub(u, k); r = ReduceL2(g, last, keepdims=0); d = Pow(r, two)"], {"product": 4}),
        ([EXPANDED_DISTANCES, "c = Clip(e2, zero); r = Sqrt(c); d = Pow(r, two)"], {"product": 4}),
        ([EXPANDED_DISTANCES, "shifted = Sub(e2, half); d = Relu(shifted)"], {"affine": 4}),
        (['t = Softmax(x); d = ms.CDist(t, k, metric="sqeuclidean")'], {"opaque": 4}),
    ],
)
def test_a_gaussian_kernel_is_a_product(tmp_path, distances, expected):
    assert analyze_graph(save_graph(tmp_path, [*distances, KERNEL_SUM], CONSTANTS))[0] == expected


@pytest.mark.parametrize("class_count", [2, 3])
@pytest.mark.parametrize(("kernel", "kind"), [("RBF", "product"), ("POLY", "affine"), ("LINEAR", "additive")])
def test_a_support_vector_classifier_is_a_sum_over_its_vectors(tmp_path, class_count, kernel, kind):
    svm = node(
        "SVMClassifier",
        ["x"],
        ["label", "y"],
        classlabels_ints=range(class_count),
        kernel_type=kernel,
        kernel_params=[0.3, 1.0, 2.0],
        support_vectors=RNG.normal(size=6 * class_count).tolist(),
        vectors_per_class=[2] * class_count,
        coefficients=RNG.normal(size=2 * class_count * (class_count - 1)).tolist(),
        rho=[0.1, 0.2, 0.3][: 2 * class_count - 3],
        **ML,
    )
    assert list(analyze_graph(save_graph(tmp_path, [svm]))[0]) == [kind]


@pytest.mark.parametrize(
    ("link", "width", "scale", "kind"),
    [
        ("Sigmoid", 1, "margin", "additive"),
        ("Sigmoid", 1, "output", "affine"),
        ("Sigmoid", 1, "log", "affine"),
        ("Exp", 1, "output", "product"),
        ("Softmax", 2, "output", "affine"),
        ("LogSoftmax", 2, "output", "affine"),
        ("Softmax", 3, "output", "opaque"),
    ],
)
def test_a_linear_model_follows_its_scale(tmp_path, link, width, scale, kind):
    [(matrix, bias)] = draw_layers([3, width])
    matrix[1] = 0
    path = save_model(build_network([(matrix, bias)], link=link), tmp_path / "m.onnx")
    kinds, interactions = analyze_graph(path, scale=scale)
    assert list(kinds) == [kind]
    assert interactions.is_used.tolist() == [True, False, True]


@pytest.mark.parametrize(
    ("nodes", "pairs", "max_order"),
    [
        ("s = Add(b, c); y = Mul(a, s)", [[0, 1], [0, 2]], 2),
        ("s = Add(b, c); t = Cosh(a); y = Div(s, t)", [[0, 1], [0, 2]], 2),
        ("g = Greater(a, zero); y = Where(g, b, c)", [[0, 1], [0, 2]], 2),
        ("s = Add(a, b); t = Sub(s, b); u = Tanh(t); y = Add(u, c)", [], 1),
        (
            'p = Gather(x, pair, axis=1); u = Einsum(p, p, equation="ij,ij->i"); s = Unsqueeze(u, i1); y = Add(s, c)',
            [[0, 1]],
            2,
        ),
        ("s = ReduceSum(x, last); y = Mul(s, s)", [[0, 1], [0, 2], [1, 2]], 2),
    ],
)
def test_products_interact_only_across_their_factors(tmp_path, nodes, pairs, max_order):
    interactions = analyze_graph(save_graph(tmp_path, f"{COLUMNS}; {nodes}", CONSTANTS))[1]
    assert (interactions.pairs.tolist(), interactions.max_order) == (pairs, max_order)


def test_a_branch_joins_only_what_it_reads(tmp_path):
    branches = {
        name: helper.make_graph(parse_nodes(f"{name} = {op_type}(b)"), name, [], [make_tensor_info(name, None)])
        for name, op_type in (("then_branch", "Sin"), ("else_branch", "Cos"))
    }
    nodes = [f"{COLUMNS}; g = Greater(a, zero)", node("If", ["g"], ["u"], **branches), "y = Add(u, c)"]
    path = save_graph(tmp_path, nodes, CONSTANTS, [make_tensor_info("x", [1, 3])])
    assert analyze_graph(path)[1].pairs.tolist() == [[0, 1]]


def test_a_shape_that_depends_on_values_is_no_constant(tmp_path):
    count = "p = Relu(a); z = NonZero(p); n = Size(z); f = Cast(n, to=1)"
    path = save_graph(tmp_path, f"{COLUMNS}; {count}; y = Mul(f, b)", CONSTANTS, [make_tensor_info("x", [1, 3])])
    assert analyze_graph(path)[1].pairs.tolist() == [[0, 1]]


def test_terms_that_do_not_add_up_prove_nothing(tmp_path, monkeypatch):
    model, inputs = open_model(save_graph(tmp_path, "y = ReduceSum(x, last)", CONSTANTS), ROWS)
    structure = analyze_structure(model, inputs)
    monkeypatch.setattr(
        "synergy_cli.model.structure.proofs.analyze_structure", lambda *_: replace(structure, offset=np.ones(1))
    )
    assert prove_interactions(model, inputs, [0]).max_order == 3


def test_a_boosting_machine_has_one_term_for_each_table(tmp_path):
    """ebm2onnx finds each feature's bin by an ArgMax, and looks up single bins and pairs of bins."""
    nodes = [COLUMNS]
    for name in "abc":
        nodes += [f"{name}1 = LessOrEqual(cuts, {name}); {name}2 = Cast({name}1, to=1); {name}3 = Mul({name}2, ranks)"]
        nodes += [f"{name}4 = ArgMax({name}3, axis=1); {name}5 = GatherND(v, {name}4)"]
    nodes += ["bins = Concat(a4, b4, axis=1); p = GatherND(table, bins); t = Concat(a5, b5, c5, p, axis=1)"]
    constants = {"cuts": np.float32([-np.inf, -1, 0, 1]), "ranks": np.float32(range(4))}
    constants["table"] = RNG.normal(size=(4, 4, 1)).astype(np.float32)
    kinds, interactions = analyze_graph(save_graph(tmp_path, [*nodes, "y = ReduceSum(t, i1)"], CONSTANTS | constants))
    assert (kinds, interactions.pairs.tolist()) == ({"additive": 3, "opaque": 1}, [[0, 1]])


def test_a_logistic_pipeline_with_a_string_imputer_is_additive(tmp_path):
    """skl2onnx imputes a string by a LabelEncoder that flags it, and a Where."""
    numbers, texts = [f"n{index}" for index in range(8)], [f"s{index}" for index in range(5)]
    nodes = [
        f"n = Concat({', '.join(numbers)}, axis=1); s = Concat({', '.join(texts)}, axis=1)",
        "i = ml.Imputer(n, imputed_value_floats=[0.0], replaced_value_float=NaN)",
        "scaled = ml.Scaler(i, offset=[0.5], scale=[2.0])",
    ]
    for index in range(5):
        nodes += [
            f"t{index} = ml.ArrayFeatureExtractor(s, i{index})",
            f'm{index} = ml.LabelEncoder(t{index}, keys_strings=[""], values_int64s=[1], default_int64=0)',
            f"b{index} = Cast(m{index}, to=9); f{index} = Where(b{index}, mode, t{index})",
            f'o{index} = ml.OneHotEncoder(f{index}, cats_strings=["a","b"])',
        ]
    weights = RNG.normal(size=18)
    classifier = {"coefficients": [*-weights, *weights], "intercepts": [0.0, 0.0], "post_transform": "LOGISTIC"}
    nodes += [
        "o = Concat(o0, o1, o2, o3, o4, axis=-1); codes = Flatten(o); z = Concat(scaled, codes, axis=1)",
        node("LinearClassifier", ["z"], ["label", "y"], classlabels_ints=[0, 1], **classifier, **ML),
    ]
    inputs = [make_tensor_info(name, [None, 1], object if name in texts else np.float32) for name in numbers + texts]
    constants = {f"i{index}": np.array([index]) for index in range(5)} | {"mode": np.array(["a"], object)}
    path = save_graph(tmp_path, nodes, constants, inputs)
    structure = synergy("inspect", path, format="json").json["structure"]
    assert (structure["additive"], structure["unused"], structure["max_order"]) == (numbers + texts, [], 1)
    row, baseline = (
        dict.fromkeys(numbers, 1) | dict.fromkeys(texts, "b"),
        dict.fromkeys(numbers, 0) | dict.fromkeys(texts, ""),
    )
    result = explain(path, [row], baseline)
    assert result[0].model_calls < 20
    np.testing.assert_allclose(result.values[0, :13], [*2 * weights[:8], *np.diff(weights[8:])[::2]], atol=1e-5)


def test_a_wide_deep_network_is_separated_from_its_side_input(tmp_path):
    layers = draw_layers([2, 300, 300, 1])
    nodes = (
        "p = Gather(x, pair, axis=1); z = MatMul(p, w0); h = Relu(z); t = MatMul(h, w1); u = Relu(t); n = MatMul(u, w2)"
    )
    constants = CONSTANTS | {f"w{index}": matrix for index, (matrix, _) in enumerate(layers)}
    path = save_graph(tmp_path, f"{COLUMNS}; {nodes}; y = Add(n, c)", constants)
    assert analyze_graph(path)[1].is_additive.tolist() == [False, False, True]


@pytest.mark.parametrize(
    "nodes",
    [
        "u = Unsqueeze(x, last); t = Transpose(u, perm=[0,2,1]); s = MatMul(u, t); p = Softmax(s); h = MatMul(p, u)",
        "u = Reshape(x, image); s = Conv(u, kernel); p = Relu(s); h = Conv(p, kernel)",
    ],
)
def test_transformers_and_image_networks_are_not_traced(tmp_path, monkeypatch, nodes):
    monkeypatch.setattr(analysis, "Trace", None)
    constants = CONSTANTS | {"image": np.array([-1, 1, 1, 3]), "kernel": np.ones((1, 1, 1, 1), np.float32)}
    path = save_graph(tmp_path, f"{nodes}; f = Flatten(h); y = ReduceSum(f, last)", constants)
    assert analyze_graph(path)[0] == {"opaque": 1}


def test_inspect_lists_what_the_graph_proves(tmp_path):
    nodes, inputs = f"{COLUMNS}; p = Mul(a, b); y = Add(p, c)", [make_tensor_info("x", [None, 4])]
    path = save_graph(tmp_path, nodes, CONSTANTS, inputs, names=["age", "income", "sex", "id"])
    structure = synergy("inspect", path, format="json").json["structure"]
    expected = {"unused": ["id"], "additive": ["sex"], "pairs": [["age", "income"]], "max_order": 2}
    assert {key: structure[key] for key in expected} == expected
    assert {"kind": "opaque", "count": 1, "feature_count": 2, "features": ["age", "income"]} in structure["terms"]
    assert "1 of 6: age × income" in synergy("inspect", path).out

"""Links are read from the graph in any of their forms, and `log` and `logit` apply to any model."""

import tracemalloc

import numpy as np
import pytest

from synergy_cli import SynergyError, explain
from synergy_cli.model.analysis import link_tail
from tests.support import trees
from tests.support.command import synergy
from tests.support.graphs import enumerate_synergies, run_each_row, save_graph
from tests.support.models import make_tensor_info

RNG = np.random.default_rng(0)
ROWS = RNG.normal(size=(6, 3)).astype(np.float32)
WEIGHTS = RNG.normal(size=(3, 3)).astype(np.float32)
CONSTANTS = {
    "w": WEIGHTS,
    **{f"w{index}": WEIGHTS[:, index : index + 1] for index in range(3)},
    **{name: np.float32(value) for name, value in {"one": 1, "half": 0.5, "three": 3, "low": 0.03}.items()},
    "high": np.float32(0.97),
    "last": np.array([-1]),
    "column": np.array([-1, 1]),
    "reorder": np.array([2, 1]),
}
STUMPS = [("BRANCH_LEQ", index % 3, [0.3 * index - 0.6], 0, 0.4 * index - 1, 0.5) for index in range(6)]


def compute_sigmoid(margins):
    return 1 / (1 + np.exp(-margins))


@pytest.mark.parametrize(
    ("nodes", "target", "unit", "coefficients"),
    [
        ("z = MatMul(x, w0); y = Exp(z)", None, "log", WEIGHTS[:, 0]),
        ("z = MatMul(x, w0); e = Exp(z); y = Mul(three, e)", None, "log", WEIGHTS[:, 0]),
        ("z = MatMul(x, w); e = Exp(z); y = Gather(e, reorder, axis=1)", "0", "log", WEIGHTS[:, 2]),
        ("z = MatMul(x, w0); t = Tanh(z); s = Add(t, one); y = Mul(s, half)", None, "log-odds", 2 * WEIGHTS[:, 0]),
        ("z = MatMul(x, w); s = ReduceLogSumExp(z, last); d = Sub(z, s); y = Exp(d)", "1", "logit", WEIGHTS[:, 1]),
        ("z = MatMul(x, w); l = LogSoftmax(z); y = Exp(l)", "1", "logit", WEIGHTS[:, 1]),
        (
            "z = MatMul(x, w); m = ReduceMax(z, last); d = Sub(z, m); e = Exp(d); s = ReduceSum(e, last);"
            "r = Reciprocal(s); y = Mul(e, r)",
            "2",
            "logit",
            WEIGHTS[:, 2],
        ),
        (
            "z = MatMul(x, w); e = Exp(z); s = ReduceSum(e, last); l = Log(s); y = Sub(z, l)",
            "0",
            "logit",
            WEIGHTS[:, 0],
        ),
        (
            "a = MatMul(x, w0); b = MatMul(x, w1); c = MatMul(x, w2); p = Sigmoid(a); q = Sigmoid(b);"
            "r = Sigmoid(c); all = Concat(p, q, r, axis=1); y = LpNormalization(all, p=1)",
            "1",
            "logit",
            WEIGHTS[:, 1],
        ),
    ],
)
def test_a_linear_score_is_additive_for_every_form_of_a_link(tmp_path, nodes, target, unit, coefficients):
    result = explain(save_graph(tmp_path, nodes, CONSTANTS), ROWS, "zeros", target=target)
    assert (result[0].scale, result.run["unit"]) == ("margin", unit)
    np.testing.assert_allclose(result.values, np.pad(ROWS * coefficients, ((0, 0), (0, 3))), atol=1e-5)


@pytest.mark.parametrize("post_transform", [1, 2])
def test_an_integer_post_transform_has_a_margin(tmp_path, post_transform):
    operator = trees.make_opset5_ensemble_node(STUMPS, targets=3, post_transform=post_transform)
    result = explain(save_graph(tmp_path, [operator], ml_opset=5), ROWS, "zeros", target="1")
    margins = run_each_row(save_graph(tmp_path, [trees.make_opset5_ensemble_node(STUMPS, targets=3)], ml_opset=5), ROWS)
    assert (result[0].scale, result[0].engine) == ("margin", "tree")
    np.testing.assert_allclose(result.predictions, margins[:, 1], atol=1e-6)


@pytest.mark.parametrize(("scale", "function"), [(None, np.log), ("log", np.log), ("output", np.positive)])
def test_poisson_stumps_stay_on_the_tree_engine(tmp_path, scale, function):
    path = save_graph(tmp_path, [trees.make_ensemble_node(STUMPS, output="z"), "y = Exp(z)"])
    result = explain(path, ROWS, "zeros", scale=scale, method="synergy")
    assert set(result.heads["engine"]) == {"tree"}
    expected = enumerate_synergies(lambda points: function(run_each_row(path, points)[:, 0]), ROWS)
    np.testing.assert_allclose(result.values, expected, atol=1e-4)


def test_a_log_scale_value_is_also_shown_as_a_factor(tmp_path):
    path = save_graph(tmp_path, "z = MatMul(x, w); y = Exp(z)", {"w": np.float32([[np.log(2)], [0], [0]])})
    table = synergy("run", model=path, inputs=[[3, 0, 0]], baseline="zeros", format="table").out
    assert "×8.000" in table and "(1.000) at the baseline" in table


@pytest.mark.parametrize(
    "tail",
    [
        "y = Clip(p, low, high)",
        "y = Min(p, high)",
        "over = Greater(p, high); y = Where(over, high, p)",
        "y = Mul(p, high)",
    ],
)
def test_an_operator_that_changes_rare_probabilities_leaves_no_margin(tmp_path, tail):
    path = save_graph(
        tmp_path,
        [trees.make_ensemble_node(STUMPS, output="t"), f"z = Mul(t, three); p = Sigmoid(z); {tail}"],
        CONSTANTS,
    )
    rows = np.vstack([np.full((70, 3), 0.01), np.full((1, 3), 2.0)])
    result = explain(path, rows, "zeros", method="synergy")
    assert result[0].scale == "output"
    expected = enumerate_synergies(lambda points: run_each_row(path, points)[:, 0], rows[-1:])
    np.testing.assert_allclose(result.values[-1:], expected, atol=1e-6)


def test_a_row_on_which_the_link_fails_gets_no_margin_values(tmp_path, monkeypatch):
    monkeypatch.setattr(link_tail, "_is_tail_node", lambda node, producers: node.op_type != "MatMul")
    constants = {"w": np.float32([[1], [0], [0]]), "cap": np.float32(1e6)}
    path = save_graph(tmp_path, "z = MatMul(x, w); e = Exp(z); y = Min(e, cap)", constants)
    result = explain(path, np.vstack([np.ones((70, 3)), [[20, 1, 1]]]), "zeros")
    assert result.heads["status"].to_list() == ["ok"] * 70 + ["failed"]
    assert "Set `scale` to output" in result[70].message


MEAN_OF_SIGMOIDS = (
    "a = MatMul(x, w0); b = MatMul(x, w1); p = Sigmoid(a); q = Sigmoid(b); not_p = Sub(one, p);"
    "not_q = Sub(one, q); first = Concat(not_p, p, axis=1); second = Concat(not_q, q, axis=1);"
    "y = Mean(first, second)"
)


@pytest.mark.parametrize("magnitude", [1, 8])
def test_a_mean_of_sigmoids_defaults_to_the_logit_even_where_float32_saturates(tmp_path, magnitude):
    weights = np.float32([[1.0, 1.1], [0.5, 0.4], [1.0, 0.9]])
    constants = CONSTANTS | {"w0": weights[:, :1], "w1": weights[:, 1:]}
    rows = magnitude * np.float32([[1, 1, 1], [-1, -1, -1], [1, -1, 0.5]])
    result = explain(save_graph(tmp_path, MEAN_OF_SIGMOIDS, constants), rows, "zeros", method="synergy")

    def compute_logit(points):
        margins = points @ weights
        return np.log(compute_sigmoid(margins).sum(axis=1) / compute_sigmoid(-margins).sum(axis=1))

    assert (result[0].scale, result[0].target) == ("logit", "1")
    assert (abs(result.values - enumerate_synergies(compute_logit, rows)) <= result.errors).all()
    assert result.errors.max() < 1e-4


def test_a_weighted_sum_of_sigmoids_is_no_probability(tmp_path):
    path = save_graph(tmp_path, "z = MatMul(x, w); p = Sigmoid(z); y = ReduceSum(p, last)", CONSTANTS)
    assert explain(path, ROWS, "zeros")[0].scale == "output"


@pytest.mark.parametrize("method", ["synergy", "integrated-gradients"])
@pytest.mark.parametrize("as_function", [False, True])
def test_the_log_of_a_product_is_additive(tmp_path, method, as_function):
    path = save_graph(tmp_path, "y = ReduceProd(x, last)", CONSTANTS)
    model, rows = (lambda x: x.prod(axis=1)) if as_function else path, np.exp(ROWS)
    result = explain(model, rows, 1, scale="log", method=method)
    np.testing.assert_allclose(result.values[:, :3], ROWS, atol=2e-3)
    np.testing.assert_allclose(result.values[:, 3:], 0, atol=1e-5)


def test_the_logit_of_a_forest_fails_only_the_rows_with_probability_one(tmp_path):
    forest = [("BRANCH_LEQ", 0, [0.5], 0, 0.2, 0.5), ("BRANCH_LEQ", 1, [0.5], 0, 0.1, 0.5)]
    path = save_graph(tmp_path, [trees.make_ensemble_node(forest)])
    result = explain(path, [[1, 0, 0], [1, 1, 0]], "zeros", scale="logit")
    assert (result[0].engine, result[1].status) == ("tree", "failed")
    assert result[0].prediction == pytest.approx(np.log(0.6 / 0.4), abs=1e-6)
    assert "`scale: logit` is not finite" in result[1].message


@pytest.mark.parametrize("scale", ["log", "logit"])
def test_a_scale_is_rejected_outside_its_domain(tmp_path, scale):
    with pytest.raises(SynergyError, match=f"`scale: {scale}` needs an output that is"):
        explain(save_graph(tmp_path, "y = MatMul(x, w0)", CONSTANTS), ROWS, "zeros", scale=scale)


def test_memory_is_linear_in_the_width_of_a_softmax(tmp_path):
    weights = RNG.normal(size=(3, 50_000)).astype(np.float32)
    nodes = "z = MatMul(x, w); p = Softmax(z); y = Gather(p, index, axis=1)"
    path = save_graph(
        tmp_path, nodes, {"w": weights, "index": np.array([7])}, outputs=[make_tensor_info("y", [None, 1])]
    )
    tracemalloc.start()
    result = explain(path, ROWS, "zeros", order=1)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    np.testing.assert_allclose(result.values, ROWS * weights[:, 7], atol=1e-5)
    assert peak_bytes < 2**28

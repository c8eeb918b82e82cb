"""Isolation forests, AdaBoost and one-versus-rest forests, spelled as skl2onnx does, reach the tree engine."""

import numpy as np
import pytest

from synergy_cli import explain
from tests.support import trees
from tests.support.graphs import enumerate_synergies, run_each_row, save_graph
from tests.support.models import make_tensor_info

FEATURE_COUNT = 4
CONSTANTS = {
    **{"two": np.float32(2), "offset": np.float32(0.5), "scale": np.float32(-0.1), "against": np.float32(-0.5)},
    **{"classes": np.array([[0, 1, 2]]), "column": np.array([-1, 1]), "one": np.array([1])},
}


def draw_tree(rng, draw_leaf, depth=3):
    if depth == 0:
        return draw_leaf()
    mode, children = rng.choice(trees.MODES[:4]), [draw_tree(rng, draw_leaf, rng.integers(depth)) for _ in range(2)]
    return (mode, int(rng.integers(FEATURE_COUNT)), [rng.normal()], int(rng.integers(2)), *children)


def build_isolation_forest(rng):
    for index in range(3):
        yield trees.make_ensemble_node([draw_tree(rng, lambda: rng.integers(4))], output=f"l{index}")
        encoder = "keys_int64s=[0,1,2,3], values_floats=[1.0,7.0,3.0,20.0]"
        yield f"i{index} = Cast(l{index}, to=7); n{index} = ml.LabelEncoder(i{index}, {encoder})"
        yield f"r{index} = Reshape(n{index}, column); g{index} = Log(r{index}); d{index} = Add(g{index}, r{index})"
    yield "s = Sum(d0, d1, d2); z = Mul(s, scale); p = Pow(two, z); n = Neg(p); y = Add(n, offset)"


def build_adaboost(rng):
    for index in range(3):
        tree = trees.make_ensemble_node([draw_tree(rng, rng.random)], output=f"p{index}", labels=[0, 1, 2])
        tree.output[0] = f"label{index}"
        class_ids = next(item for item in tree.attribute if item.name == "class_ids")
        class_ids.ints[:] = rng.permutation(np.arange(len(class_ids.ints)) % 3)
        yield tree
        yield f"a{index} = ArgMax(p{index}, axis=1); e{index} = Equal(a{index}, classes)"
        yield f"v{index} = Where(e{index}, two, against)"
    yield "s = Sum(v0, v1, v2); y = Softmax(s)"


def build_one_versus_rest(rng, normalization="y = LpNormalization(s, axis=1, p=1)"):
    for index in range(3):
        forest = [draw_tree(rng, lambda: rng.random() / 2) for _ in range(2)]
        yield trees.make_ensemble_node(forest, output=f"p{index}")
    yield f"s = Concat(p0, p1, p2, axis=1); {normalization}"


def build_divided_one_versus_rest(rng):
    return build_one_versus_rest(rng, "total = ReduceSum(s, one); y = Div(s, total)")


def save_model(directory, build_nodes, seed, width=FEATURE_COUNT, **keys):
    nodes = list(build_nodes(np.random.default_rng(seed)))
    return save_graph(directory, nodes, CONSTANTS, [make_tensor_info("x", [None, width])], **keys)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "build_nodes", [build_isolation_forest, build_adaboost, build_one_versus_rest, build_divided_one_versus_rest]
)
def test_the_tree_engine_equals_onnxruntime_on_both_scales(tmp_path, build_nodes, seed):
    rows = np.random.default_rng(seed).normal(size=(8, FEATURE_COUNT)).astype(np.float32)
    rows[0, 0] = np.nan
    path, keys = save_model(tmp_path, build_nodes, seed), {"method": "synergy", "target": 0}
    results = {scale: explain(path, rows, "zeros", scale=scale, engine="tree", **keys) for scale in (None, "output")}
    expected = enumerate_synergies(lambda points: run_each_row(path, points)[:, 0], rows)
    np.testing.assert_allclose(results["output"].values, expected, atol=1e-5)

    path = save_model(tmp_path, build_nodes, seed, outputs=[make_tensor_info("s", None)])
    factor = -CONSTANTS["scale"] if build_nodes is build_isolation_forest else 1
    expected = enumerate_synergies(lambda points: factor * run_each_row(path, points)[:, 0], rows)
    assert results[None][0].scale == "margin" and expected.any()
    np.testing.assert_allclose(results[None].values, expected, atol=1e-5)

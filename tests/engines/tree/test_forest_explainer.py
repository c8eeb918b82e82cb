"""Each algorithm gives the values of brute-force enumeration, for any selection and any block sizes."""

from dataclasses import replace
from itertools import combinations

import numpy as np
import pytest

from synergy_cli.core.errors import RowError
from synergy_cli.core.forest import Forest, SplitFeatures
from synergy_cli.core.inputs import FIXED
from synergy_cli.core.members import find_sets, list_members
from synergy_cli.core.selection import Selection
from synergy_cli.engines.tree import (
    baseline_patterns,
    forest_explainer,
    path_sets,
    pattern_join,
    pattern_tables,
    row_sets,
)
from synergy_cli.engines.tree import traversal as traversal_module
from synergy_cli.engines.tree.forest_explainer import ForestExplainer
from synergy_cli.methods.base import MethodOrder
from synergy_cli.methods.registry import METHODS
from synergy_cli.model.trees.operators import read_node_table
from synergy_cli.model.trees.splits import convert_to_forest
from tests.support import trees
from tests.support.games import BINARY_METHODS

COLUMN_COUNT = 10
GROUPED = np.array([0, 1, FIXED, 2, 2, 3, 4, FIXED, 5, 6])


def build_forest(nested_trees):
    nodes = read_node_table(trees.make_ensemble_node(nested_trees))
    forest, node_index = convert_to_forest(nodes)
    return replace(forest, values=np.bincount(node_index[nodes.weight_leaf], nodes.weights, len(forest.values)))


def make_chain(rng, columns, threshold=-1.5):
    tree = rng.normal()
    for column in columns:
        tree = ("BRANCH_GT", column, [threshold], 1, tree, rng.normal())
    return tree


@pytest.fixture(scope="module")
def forest():
    """Balanced trees with repeated features, a tree without splits, and a path of all columns."""
    rng = np.random.default_rng(0)
    balanced = [trees.make_random_tree(rng, COLUMN_COUNT, 5, stop=0.1) for _ in range(6)]
    return build_forest([*balanced, 0.5, make_chain(rng, range(COLUMN_COUNT))])


@pytest.fixture(params=trees.ALGORITHMS)
def algorithm(request):
    with trees.force_algorithm(request.param):
        yield


def make_inputs(baseline_count, row_count=5):
    rng = np.random.default_rng(1)
    rows, baselines = (trees.make_random_rows(rng, count, COLUMN_COUNT, float) for count in (row_count, baseline_count))
    return rows, baselines, rng.dirichlet(np.ones(baseline_count))


def enumerate_values(forest, column_features, rows, baselines, weights, method_order):
    """Return v(∅) [row] and values [row, set], from the synergies of all 2ⁿ coalitions and the method's weights."""
    n = column_features.max() + 1
    masks = np.arange(2**n)
    is_present = (masks[:, None] >> column_features.clip(0) & 1 == 1) | (column_features == FIXED)
    points = np.where(is_present[:, None, None], rows[:, None], baselines).reshape(-1, rows.shape[1])
    synergies = forest.predict(forest.split_features(points)).reshape(2**n, len(rows), -1) @ weights
    for feature in range(n):
        halves = synergies.reshape(-1, 2, len(rows) << feature)
        halves[:, 1] -= halves[:, 0]
    values = []
    for size in range(1, method_order.order + 1):
        shares = np.array(method_order.list_weights(size, n), float)[np.bitwise_count(masks)]
        for members in combinations(1 << np.arange(n), size):
            values.append((shares * (masks & sum(members) == sum(members))) @ synergies)
    return synergies[0], np.array(values).T


def to_dense(set_values, feature_count, order):
    members = list_members(feature_count, order)
    dense = np.zeros((len(set_values.values), len(members) + 1))
    set_indices = np.append(find_sets(set_values.members, members), -1)[set_values.get_set_indices()]
    np.put_along_axis(dense, set_indices, set_values.values, axis=1)
    return dense[:, :-1]


@pytest.mark.usefixtures("algorithm")
@pytest.mark.parametrize("baseline_count", [1, 12])
@pytest.mark.parametrize("column_features", [np.arange(COLUMN_COUNT), GROUPED], ids=["plain", "grouped and fixed"])
def test_values_match_enumeration(forest, baseline_count, column_features):
    rows, baselines, weights = make_inputs(baseline_count, 3)
    n = column_features.max() + 1
    explainer = ForestExplainer(forest, column_features, n, baselines, weights)
    for index, name in enumerate(BINARY_METHODS):
        method_order = MethodOrder(METHODS[name], METHODS[name].fixed_order or 2 + index % 3)
        empty, expected = enumerate_values(forest, column_features, rows, baselines, weights, method_order)
        actual = explainer.explain(rows, method_order, Selection())
        np.testing.assert_allclose(to_dense(actual.set_values, n, method_order.order), expected, rtol=0, atol=1e-11)
        np.testing.assert_allclose(actual.baseline_prediction, empty, rtol=0, atol=1e-11)


@pytest.mark.parametrize("algorithm_name", [*trees.ALGORITHMS, "unlisted"])
@pytest.mark.parametrize("name", ["shapley-taylor", "synergy", "shapley-interaction"])
@pytest.mark.parametrize(
    "selection",
    [
        Selection(),
        Selection(top=3),
        Selection(top=2, min_size=3),
        Selection(involving=(1, 4)),
        Selection(involving=()),
        Selection(sets=((2,), (0, 5), (1, 3, 6))),
        Selection(min_size=4),
    ],
    ids=repr,
)
def test_selected_sets_and_omitted_values_match_enumeration(forest, monkeypatch, algorithm_name, name, selection):
    if algorithm_name == "unlisted":
        monkeypatch.setattr(path_sets, "MAX_LISTED_MEMBERS", 0)
        monkeypatch.setattr(row_sets, "MIN_PENDING_SETS", 50)
        monkeypatch.setattr(row_sets, "BUCKET_BITS", 8)
        monkeypatch.setattr(row_sets, "CANDIDATE_BUCKETS", 2 if name == "synergy" else 30)  # 2 can't prove the top
    monkeypatch.setattr(forest_explainer, "ALWAYS_DENSE_SETS", 0)
    monkeypatch.setattr(forest_explainer, "MAX_REPEATS_PER_SET", 10**6)
    column_features = np.array([0, 1, FIXED, 2, 3, 4, 5, 6, 7, 8])
    rows, baselines, weights = make_inputs(4)
    method_order = MethodOrder(METHODS[name], 3)
    explainer = ForestExplainer(forest, column_features, 9, baselines, weights)
    with trees.force_algorithm(algorithm_name):
        actual = explainer.explain(rows, method_order, selection).set_values
    _, all_values = enumerate_values(forest, column_features, rows, baselines, weights, method_order)
    expected, returned = all_values * selection.match_sets(list_members(9, 3)), to_dense(actual, 9, 3)
    np.testing.assert_allclose(returned, np.where(returned != 0, expected, 0), rtol=0, atol=1e-11)
    np.testing.assert_allclose(returned.sum(axis=1) + actual.omitted_sum, all_values.sum(axis=1), rtol=0, atol=1e-11)
    assert (abs(expected - returned).max(axis=1) <= actual.max_omitted + 1e-11).all()
    assert (actual.max_omitted <= np.sort(abs(expected))[:, -(selection.top or 0)] + 1e-11).all()


@pytest.mark.usefixtures("algorithm")
@pytest.mark.parametrize("baseline_count", [1, 20])
def test_values_do_not_depend_on_memory_limits(forest, monkeypatch, baseline_count):
    rows, baselines, weights = make_inputs(baseline_count, 70)

    def compute_values(cache_bytes):
        explainer = ForestExplainer(forest, np.arange(COLUMN_COUNT), COLUMN_COUNT, baselines, weights, cache_bytes)
        return explainer.explain(rows, MethodOrder(METHODS["faith-shap"], 2), Selection()).set_values.values

    expected = compute_values(2**30)
    np.testing.assert_array_equal(compute_values(0), expected)
    for module, limits in {
        baseline_patterns: {"MAX_BLOCK_CODES": 2**8, "SORT_BLOCK_CODES": 2**6, "MAX_PATTERNS": 2**7},
        forest_explainer: {"MAX_BLOCK_ROWS": 40, "GROUP_NODES": 2**6, "MIN_STRIPE_FLOPS": 0},
        pattern_join: {
            "BLOCK_COMPARISONS": 2**10,
            "MIN_BLOCK_MATCHES": 2**9,
            "MAX_CODES_PER_MATCH": 0,
            "BLOCK_CONTRIBUTIONS": 2**11,
            "MAX_PADDED_CONTRIBUTIONS": 0,
        },
        pattern_tables: {"PAGE_FLOATS": 2**10, "BLOCK_FLOATS": 2**8, "BLOCK_LOOKUPS": 2**7},
        traversal_module: {"MAX_CHOICES": 2**12},
    }.items():
        for name, limit in limits.items():
            monkeypatch.setattr(module, name, limit)
    np.testing.assert_allclose(compute_values(0), expected, rtol=0, atol=1e-11)


@pytest.mark.parametrize("length", [16, 33, 64, 65])
def test_long_paths_match_enumeration_of_the_differing_features(length):
    """Paths that fill each width of failure code, and one that exceeds the widest."""
    rng = np.random.default_rng(length)
    forest = build_forest([make_chain(rng, range(length), threshold=0.5)])
    differing = np.array([0, 1, length // 2, length - 2, length - 1])
    rows, baselines = np.ones((2, 40, length))
    rows[:, differing], baselines[:, differing] = rng.random((2, 40, 5)) < 0.7
    weights, method_order = np.full(40, 1 / 40), MethodOrder(METHODS["k-sii"], 2)
    column_features = np.full(length, FIXED)
    column_features[differing] = np.arange(5)
    _, expected = enumerate_values(forest, column_features, rows, baselines, weights, method_order)
    with trees.force_algorithm("join"):
        actual = ForestExplainer(forest, np.arange(length), length, baselines, weights).explain(
            rows, method_order, Selection()
        )
    members = np.append(differing, -1)[list_members(5, 2)]
    values = actual.set_values.values[:, find_sets(members, actual.set_values.members)]
    np.testing.assert_allclose(values, expected, rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("depth", "row_count", "baseline_count", "expected"),
    [(6, 1, 1, "join"), (6, 1000, 100, "tables"), (15, 2, 1, "traversal")],
)
def test_cost_model_picks_the_algorithm(monkeypatch, depth, row_count, baseline_count, expected):
    rng, split_count, used = np.random.default_rng(0), 4 * (2**depth - 1), set()
    nodes = np.arange(4, 2 * split_count + 4)  # four complete trees, numbered by level
    tests = rng.integers(20, size=split_count), rng.normal(0, 0.3, split_count)
    values = np.append(np.zeros(split_count), rng.normal(size=split_count + 4))
    forest = Forest(SplitFeatures(np.arange(20), np.ones(20)), *tests, nodes.reshape(-1, 2), np.arange(4), values)
    monkeypatch.setattr(pattern_join._Join, "add_matches", lambda *_: used.add("join"))
    monkeypatch.setattr(pattern_tables, "add_table_values", lambda *_: used.add("tables"))
    monkeypatch.setattr(traversal_module.InterventionalTraversal, "add_values", lambda *_: used.add("traversal"))
    rows, baselines = rng.normal(size=(row_count, 20)), rng.normal(size=(baseline_count, 20))
    explainer = ForestExplainer(forest, np.arange(20), 20, baselines, np.full(baseline_count, 1 / baseline_count))
    explainer.explain(rows, MethodOrder(METHODS["shapley-taylor"], 2), Selection())
    assert used - {"join"} == {expected} - {"join"}  # a few short paths are always joined
    assert used


def test_every_order_of_a_long_path_costs_what_the_row_reaches():
    """The path holds 2⁴⁰ sets. The first row differs from the baseline in 4 features, and the second in all."""
    forest = build_forest([make_chain(np.random.default_rng(0), range(40), threshold=0.5)])
    baselines, differing = np.ones((1, 40)), np.array([2, 9, 20, 33])
    rows = np.stack([~np.isin(np.arange(40), differing), np.zeros(40)])
    explainer = ForestExplainer(forest, np.arange(40), 40, baselines, np.ones(1))
    method_order, selection = MethodOrder(METHODS["synergy"], 40), Selection(involving=(9,))
    actual = explainer.explain(rows[:1], method_order, selection).set_values
    column_features = np.full(40, FIXED)
    column_features[differing] = np.arange(4)
    _, expected = enumerate_values(forest, column_features, rows[:1], baselines, [1], replace(method_order, order=4))
    members = np.append(differing, -1)[list_members(4, 4)]
    is_selected = selection.match_sets(members)
    np.testing.assert_array_equal(actual.members, members[is_selected])
    np.testing.assert_allclose(actual.values, expected[:, is_selected], rtol=0, atol=1e-12)
    with pytest.raises(RowError, match="the row reaches over 8,388,608 sets"):
        explainer.explain(rows[1:], method_order, selection)


def test_engine_is_reusable_across_chunks_and_baselines():
    rng = np.random.default_rng(0)
    node = trees.make_ensemble_node([trees.make_random_tree(rng, COLUMN_COUNT, 5, stop=0.1) for _ in range(8)])
    rows, baselines = (trees.make_random_rows(rng, count, COLUMN_COUNT) for count in (150, 20))
    planner, batch = trees.make_planner(trees.make_tree_model([node], COLUMN_COUNT), rows, baselines, method="shapley")
    (assignment,) = planner.assign_engines(batch)

    def compute_chunk_values(chunk):
        return assignment.engine.estimate(chunk, assignment.method_orders, [0])[0].values

    expected = compute_chunk_values(batch)
    np.testing.assert_allclose(compute_chunk_values(batch.take_rows(slice(3, 4))), expected[3:4], rtol=0, atol=1e-12)
    halves = [
        compute_chunk_values(replace(batch, baselines={"x": half}, weights=np.full(10, 0.1)))
        for half in np.split(baselines, 2)
    ]
    np.testing.assert_allclose(np.mean(halves, axis=0), expected, rtol=0, atol=1e-12)

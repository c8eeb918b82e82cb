"""Every evaluator against brute-force partial dependence."""

import numpy as np
import pytest

from synergy_cli import decompose
from tests.support import trees
from tests.support.graphs import save_graph
from tests.support.models import build_network, draw_layers, make_tensor_info, node, save_model
from tests.support.partial_dependence import BruteForce, load_predictor

NAMES = list("abcde")


def draw_dependent_rows(count, seed=0, feature_count=5):
    rows = np.random.default_rng(seed).normal(size=(count, feature_count))
    return (rows + 0.6 * rows[:, :1] + 0.3).astype(np.float32)


def save_forest(directory, seed=0, targets=1, feature_count=5, depth=5, tree_count=6):
    rng = np.random.default_rng(seed)
    forest = [trees.make_random_tree(rng, feature_count, depth, stop=0.1) for _ in range(tree_count)]
    proto = trees.make_tree_model([trees.make_ensemble_node(forest, targets=targets)], feature_count)
    return save_model(proto, directory / "forest.onnx")


def collect_errors(result):
    entries = [*result.features, *sorted(result.sets, key=lambda entry: entry["features"])]
    return [result.h2_total_error, *(entry[key] for entry in entries for key in ("variance_share_error", "h2_error"))]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("baseline_count", [None, 1, 7])
def test_trees_equal_brute_force_without_model_calls(tmp_path, seed, baseline_count):
    rng, targets = np.random.default_rng(seed), 1 + seed % 2
    path, rows = save_forest(tmp_path, seed, targets), trees.make_random_rows(rng, 70, 5)
    background = baseline_count and trees.make_random_rows(rng, baseline_count, 5)
    result = decompose(path, rows, background, target="all", order=4)
    BruteForce(load_predictor(path), rows, background).assert_matches(result)
    assert (result.sampling["engines"], result.sampling["model_calls"]) == (["tree"], 0)
    called = decompose(path, rows, background, target="all", order=4, engine="exact")
    np.testing.assert_allclose(collect_errors(result), collect_errors(called), rtol=1e-2, atol=1e-5)


@pytest.mark.parametrize("engine", ["tree", "exact"])
def test_groups_are_one_feature_and_fixed_columns_keep_the_row(tmp_path, engine):
    path, rows = save_forest(tmp_path), trees.make_random_rows(np.random.default_rng(0), 50, 5)
    result = decompose(path, rows, features=NAMES, groups={"ab": ["a", "b"]}, fixed="c", engine=engine)
    expected = BruteForce(load_predictor(path), rows, groups=[[0, 1], [3], [4]])
    expected.assert_matches(result)
    assert result.fixed_share == pytest.approx(expected.compute_share(expected.compute_dependence(())), abs=1e-6)


def test_many_rows_in_several_chunks_equal_brute_force(tmp_path):
    rng = np.random.default_rng(0)
    path, rows, background = save_forest(tmp_path), *(trees.make_random_rows(rng, count, 5) for count in (9000, 3))
    BruteForce(load_predictor(path), rows, background).assert_matches(decompose(path, rows, background))
    BruteForce(load_predictor(path), background, rows).assert_matches(decompose(path, background, rows))


def test_network_equals_brute_force(tmp_path):
    path, rows = save_model(build_network(draw_layers([5, 8, 8, 1])), tmp_path / "model.onnx"), draw_dependent_rows(80)
    result = decompose(path, rows)
    BruteForce(load_predictor(path), rows).assert_matches(result)
    assert result.sampling["baselines_per_row"] == 80


def save_kernel_machine(directory):
    rng = np.random.default_rng(0)
    vectors, coefficients = rng.normal(size=(9, 5)).ravel().tolist(), rng.normal(size=9).tolist()
    attributes = {"kernel_type": "RBF", "kernel_params": [0.2, 0.0, 3.0], "n_supports": 9, "rho": [0.5]}
    svm = node(
        "SVMRegressor",
        ["x"],
        ["y"],
        domain="ai.onnx.ml",
        support_vectors=vectors,
        coefficients=coefficients,
        **attributes,
    )
    return save_model(trees.make_tree_model([svm], 5), directory / "svm.onnx")


def save_blend(directory, hidden="h = Identity(x)"):
    rng = np.random.default_rng(0)
    forest = trees.make_ensemble_node([trees.make_random_tree(rng, 4, 4, stop=0) for _ in range(3)], output="t")
    weights = {"w": rng.normal(size=(5, 1)).astype(np.float32), "v": rng.normal(size=(5, 5)).astype(np.float32)}
    text = f"{hidden}; l = MatMul(h, w); s = Sin(x); a = MatMul(s, w); y = Sum(t, l, a)"
    return save_graph(directory, [forest, text], weights, [make_tensor_info("x", [None, 5])])


@pytest.mark.parametrize(
    ("save", "engines"),
    [
        (save_kernel_machine, {"products"}),
        (save_blend, {"tree", "additive"}),
        (lambda directory: save_blend(directory, "z = MatMul(x, v); h = Tanh(z)"), {"tree", "additive", "calls"}),
    ],
)
def test_terms_have_separate_evaluators(tmp_path, save, engines):
    path, rows = save(tmp_path), draw_dependent_rows(70)
    result = decompose(path, rows)
    BruteForce(load_predictor(path), rows).assert_matches(result, 1e-5)
    assert set(result.sampling["engines"]) == engines
    assert (result.sampling["model_calls"] > 0) == ("calls" in engines)
    assert result.h2_total_error == pytest.approx(decompose(path, rows, engine="exact").h2_total_error, rel=1e-3)


@pytest.mark.parametrize("keys", [{}, {"budget": 150}])
def test_rounding_is_not_an_interaction(keys):
    def predict(x):
        return (250 + 3 * x[:, 0] + np.sin(x[:, 1]) + 0.01 * x[:, 2] * x[:, 3]).astype(np.float32)

    result = decompose(predict, draw_dependent_rows(200), features=NAMES, **keys)
    assert (result.additive, result.unused) == (["a", "b"], ["e"])
    assert [entry["features"] for entry in result.sets] == [["c", "d"]]
    additive = decompose(lambda x: (250 + x.sum(axis=1)).astype(np.float32), draw_dependent_rows(200), **keys)
    assert (additive.h2_total, additive.h2_total_error, additive.sets) == (0, 0, [])


def test_dependent_features_are_reported():
    independent = np.random.default_rng(0).normal(size=(300, 2))
    assert decompose(lambda x: x.sum(axis=1), independent).shares_add_up
    result = decompose(lambda x: x.sum(axis=1), independent @ [[1, 1], [0, 0.1]])
    assert not result.shares_add_up
    assert result.covariance_share == pytest.approx(0.5, abs=0.02)
    assert "dependent" in repr(result)


def test_screening_finds_planted_sets_among_many_features():
    def predict(x):
        call_counts.append(len(x))
        return (
            x.sum(axis=1)
            + 2 * x[:, 3] * x[:, 41]
            + x[:, 7] * x[:, 8]
            + 1.5 * x[:, 10] * x[:, 20] * x[:, 30]
            + 0.1 * (x[:, :-1] * x[:, 1:]).sum(axis=1)
        )

    call_counts, rows = [], np.random.default_rng(0).normal(size=(1000, 50))
    result = decompose(predict, rows, features=[f"x{index}" for index in range(50)], budget=2000)
    assert sorted(entry["features"] for entry in result.sets[:3]) == [
        ["x10", "x20", "x30"],
        ["x3", "x41"],
        ["x7", "x8"],
    ]
    assert result.sampling["model_calls"] <= 2000 * len(rows)
    assert 0 <= sum(call_counts) - result.sampling["model_calls"] < 2 * len(rows)


def test_wide_trees_keep_the_strongest_sets_and_bound_the_others(tmp_path, monkeypatch):
    path = save_forest(tmp_path, feature_count=12, depth=4, tree_count=20)
    rows = trees.make_random_rows(np.random.default_rng(0), 100, 12)
    complete = decompose(path, rows)
    monkeypatch.setattr("synergy_cli.decomposition.analysis.MAX_SETS", 1)
    monkeypatch.setattr("synergy_cli.decomposition.analysis.MIN_TREE_SETS", 20)
    result = decompose(path, rows)
    selected = [entry["features"] for entry in result.sets]
    assert selected[:3] == [entry["features"] for entry in complete.sets[:3]]
    omitted = [entry for entry in complete.sets if entry["features"] not in selected]
    assert omitted
    assert all(
        item["variance_share"] <= result.orders[len(item["features"]) - 1]["max_omitted_share"] for item in omitted
    )


def compute_log_loss(margins, labels):
    return np.logaddexp(0, margins[:, 0]) - labels * margins[:, 0]


def compute_poisson_deviance(margins, counts):
    means = np.exp(margins[:, 0])
    return 2 * (counts * np.log(np.maximum(counts, 1) / means) - counts + means)


def compute_cross_entropy(margins, labels):
    return np.logaddexp.reduce(margins, axis=1) - margins[np.arange(len(labels)), labels]


@pytest.mark.parametrize(
    ("link", "width", "name", "compute_loss"),
    [
        (None, 1, "squared", lambda scores, labels: (scores[:, 0] - labels) ** 2),
        ("Sigmoid", 1, "log", compute_log_loss),
        ("Exp", 1, "poisson", compute_poisson_deviance),
        ("Softmax", 3, "log", compute_cross_entropy),
    ],
)
def test_losses_follow_the_model_and_equal_brute_force(tmp_path, link, width, name, compute_loss):
    rng, rows, layers = np.random.default_rng(0), draw_dependent_rows(60, feature_count=4), draw_layers([4, 8, width])
    labels, weights, exposures = rng.integers(0, 2 if link == "Sigmoid" else 3, 60), *rng.uniform(0.5, 2, (2, 60))
    path = save_model(build_network(layers, link=link), tmp_path / "model.onnx")
    result = decompose(path, rows, label=labels, weight=weights, exposure=exposures if link == "Exp" else None)
    expected = BruteForce(load_predictor(save_model(build_network(layers), tmp_path / "margin.onnx")), rows)
    margins = expected.scores + (np.log(exposures)[:, None] if link == "Exp" else 0)

    def compute_mean_loss(removed):
        return np.average(compute_loss(margins - removed, labels), weights=weights)

    assert result.loss["name"] == name
    for key, removed in (
        ("full", 0),
        ("main_effects", expected.compute_unexplained(1)),
        ("pairs", expected.compute_unexplained(2)),
    ):
        assert result.loss[key] == pytest.approx(compute_mean_loss(removed), abs=1e-5)
    names = [entry["name"] for entry in result.features]
    for entry in (*result.features, *result.sets):
        component = expected.compute_component(tuple(map(names.index, entry.get("features") or [entry["name"]])))
        assert entry["loss_increase"] == pytest.approx(compute_mean_loss(component) - compute_mean_loss(0), abs=1e-5)


@pytest.mark.parametrize(("link", "width"), [("Sigmoid", 1), ("Softmax", 3)])
def test_the_log_loss_of_bare_logits_is_that_of_the_linked_model(tmp_path, link, width):
    rows, labels, layers = draw_dependent_rows(40), np.arange(40) % max(width, 2), draw_layers([5, 8, width])
    linked, bare = (save_model(build_network(layers, link=name), tmp_path / f"{name}.onnx") for name in (link, None))
    expected = decompose(linked, rows, label=labels).loss
    assert decompose(bare, rows, label=labels, loss="log", target="all").loss == pytest.approx(expected)


def test_drawn_baselines_agree_with_exact_means(tmp_path):
    path = save_model(build_network(draw_layers([8, 16, 16, 1]), "Relu", "Sigmoid"), tmp_path / "model.onnx")
    rows = draw_dependent_rows(300, feature_count=8)
    exact, drawn = (decompose(path, rows, label=rows[:, 0] > 0, budget=budget) for budget in (None, 1500))
    assert drawn.sampling["baselines_per_row"] < drawn.sampling["feature_baselines_per_row"] < 300
    sets = {tuple(entry["features"]): entry for entry in exact.sets}
    entries = [
        *zip(drawn.features, exact.features, strict=True),
        *((item, sets[*item["features"]]) for item in drawn.sets[:10]),
    ]
    comparisons = [(*pair, key) for pair in entries for key in ("variance_share", "h2", "loss_increase")]
    comparisons += [
        (drawn, exact, "h2_total"),
        (drawn.loss, exact.loss, "main_effects"),
        (drawn.loss, exact.loss, "pairs"),
    ]
    assert all(abs(entry[key] - expected[key]) <= entry[f"{key}_error"] for entry, expected, key in comparisons)

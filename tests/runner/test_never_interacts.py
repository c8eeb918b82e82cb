"""The check `never_interacts`. Each counterexample is confirmed with plain onnxruntime."""

import numpy as np
import onnxruntime as ort
import pytest

from synergy_cli import explain
from tests.support import trees
from tests.support.command import QUADRATIC, synergy
from tests.support.graphs import save_graph
from tests.support.models import build_network, draw_layers, make_tensor_info, node, save_model

ROWS = [[0.1, 0.2, 0.3], [0.3, 0.1, 0.2]]
CONSTANTS = {"last": np.array([-1]), "i0": np.array([0]), "i1": np.array([1]), "i2": np.array([2])}
COLUMNS = "a = Gather(x, i0, axis=1); b = Gather(x, i1, axis=1); c = Gather(x, i2, axis=1)"


def split_on(column, threshold, if_below, if_above, nan_is_below=0):
    return ("BRANCH_LEQ", column, [threshold], nan_is_below, if_below, if_above)


def run_check(path, names, rows=ROWS, baseline="zeros", **keys):
    [verdict] = explain(path, rows, baseline, checks=[{"never_interacts": names}], **keys).checks
    return verdict


def assert_confirmed(path, verdict, target=0):
    """The points differ only in the pair, whose mixed difference is the reported synergy."""
    assert verdict["status"] == "failed", verdict["message"]
    example = verdict["counterexample"]
    row, baseline = (np.array(list(example[key].values()), np.float32) for key in ("row", "baseline"))
    first, second = (np.isin(list(example["row"]), name) for name in example["features"])
    np.testing.assert_array_equal(row[~(first | second)], baseline[~(first | second)])
    points = np.array([row, baseline, np.where(first, row, baseline), np.where(second, row, baseline)])
    synergy = ort.InferenceSession(path).run(None, {"x": points})[-1][:, target] @ [1, 1, -1, -1]
    assert synergy == pytest.approx(example["synergy"], rel=1e-4)
    return example


def test_the_command_passes_on_a_proof_and_fails_on_a_counterexample(tmp_path):
    def run_command(names, **flags):
        checks = [{"never_interacts": names}]
        return synergy("run", model=QUADRATIC, inputs=[[2, 0, 3]], baseline="zeros", checks=checks, **flags)

    assert run_command("x2").code == run_command(["x1", "x2"]).code == 0
    completed = run_command("x1", method="shapley", junit=tmp_path / "r.xml", format="json")
    assert completed.code == 1
    assert "x1 × x3 has the synergy 6 ±" in completed.err and "row: x1 = 2.0, x3 = 3.0" in completed.err
    assert completed.json["checks"][0]["counterexample"]["baseline"] == {"x1": 0, "x2": 0, "x3": 0}
    assert "<failure" in (tmp_path / "r.xml").read_text()


@pytest.mark.parametrize(
    ("check", "phrase"),
    [
        ({"never_interacts": "x9"}, "Unknown feature 'x9'"),
        ({"never_interacts": []}, "one feature, or two"),
        ({"never_interacts": ["x1", "x1"]}, "one feature, or two"),
        ({"never_interacts": ["x1", "x2", "x3"]}, "one feature, or two"),
        ({"never_interacts": "x1", "max_abs": 0}, "no other key"),
    ],
)
def test_a_malformed_check_is_a_usage_error(check, phrase):
    assert synergy("run", model=QUADRATIC, inputs=ROWS, baseline="zeros", checks=[check]).assert_usage_error(phrase)


def test_trees_are_judged_by_their_paths(tmp_path):
    tree = split_on(0, 5.0, split_on(1, 7.0, 0.0, 1.0), split_on(2, 9.0, 0.0, 2.0))
    path = save_graph(tmp_path, [trees.make_ensemble_node([tree])])
    assert run_check(path, ["x[1]", "x[2]"])["status"] == "passed"
    assert_confirmed(path, run_check(path, ["x[2]", "x[0]"]))


@pytest.mark.parametrize(
    "preprocessing", ["z = Identity(x)", "z = ml.Scaler(x, offset=[3.0], scale=[-0.001])", "z = Sinh(x)"]
)
def test_a_narrow_interval_far_from_the_rows_is_reached(tmp_path, preprocessing):
    inner = split_on(2, -700.0, split_on(0, 40.0, 0.0, 1.0), 0.0)
    tree = split_on(1, 1234.0, 0.0, split_on(1, 1234.5, inner, 0.0))
    path = save_graph(tmp_path, [preprocessing, trees.make_ensemble_node([tree], source="z")])
    assert_confirmed(path, run_check(path, ["x[0]", "x[2]"]))


def test_a_leaf_that_only_nan_reaches_is_a_counterexample(tmp_path):
    tree = split_on(0, 0.0, split_on(0, 5.0, 0.0, split_on(1, 0.0, 0.0, 1.0)), 0.0, nan_is_below=1)
    path = save_graph(tmp_path, [trees.make_ensemble_node([tree])])
    example = assert_confirmed(path, run_check(path, "x[1]"))
    assert None in (example["row"]["x[0]"], example["baseline"]["x[0]"])


def test_a_zero_weight_is_no_proof_where_nan_becomes_a_number(tmp_path):
    imputed = "s = MatMul(x, w); y = ml.Imputer(s, imputed_value_floats=[9.0], replaced_value_float=NaN)"
    constants = {"w": np.float32([[1], [0], [0]])}
    path = save_graph(tmp_path, imputed, constants)
    assert_confirmed(path, run_check(path, "x[1]"))
    assert run_check(save_graph(tmp_path, "s = MatMul(x, w); y = Tanh(s)", constants), "x[1]")["status"] == "passed"


@pytest.mark.parametrize("seed", range(20))
def test_a_random_forest_is_refuted_wherever_enumeration_refutes_it(tmp_path, seed):
    rng = np.random.default_rng(seed)
    path = save_graph(tmp_path, [trees.make_ensemble_node([trees.make_random_tree(rng, 3, 3) for _ in range(2)])])
    values = np.float32([*trees.GRID[1:-1], -2, -0.5, -0.05, 0.05, 0.5, 1.5, 2.5, 4, np.nan, np.inf, -np.inf])
    grid = np.stack(np.meshgrid(values, values, values, indexing="ij"), axis=-1)
    scores = ort.InferenceSession(path).run(None, {"x": grid.reshape(-1, 3)})[0].reshape(grid.shape[:3])
    verdict = run_check(path, ["x[0]", "x[1]"], [[1, 0, 1]])
    if abs(np.diff(np.diff(scores, axis=0), axis=1)).max() > 1e-4:
        assert_confirmed(path, verdict)
    else:
        assert verdict["status"] != "failed"


def test_cancelling_branches_are_undecided(tmp_path):
    tree = split_on(0, 0.0, split_on(1, 0.0, 0.0, 1.0), split_on(1, 0.0, 2.0, 3.0))
    path = save_graph(tmp_path, [trees.make_ensemble_node([tree])])
    assert synergy("run", model=path, inputs=ROWS, baseline="zeros", checks=[{"never_interacts": "x[0]"}]).code == 3


def test_rounding_is_no_counterexample(tmp_path):
    hidden_sum = f"{COLUMNS}; s = Add(a, b); p = Relu(s); n = Neg(s); m = Relu(n); t = Sub(p, m); y = Sub(t, b)"
    assert run_check(save_graph(tmp_path, hidden_sum, CONSTANTS), "x[0]")["status"] == "undecided"


def test_the_claim_is_about_the_scale(tmp_path):
    path = save_model(build_network(draw_layers([3, 1]), link="Sigmoid"), tmp_path / "m.onnx")
    assert run_check(path, "x[0]")["status"] == "passed"
    assert_confirmed(path, run_check(path, "x[0]", scale="output"))


def test_the_claim_is_about_the_targets(tmp_path):
    forest = [split_on(0, 0.0, 9.0, 8.0), split_on(1, 0.0, 0.0, 1.0), split_on(0, 1.0, 0.0, split_on(1, 1.0, 0.0, 1.0))]
    path = save_graph(tmp_path, [trees.make_ensemble_node(forest, targets=3)])
    assert run_check(path, "x[0]", target=0)["status"] == "passed"
    for target in ("all", "predicted"):
        assert assert_confirmed(path, run_check(path, "x[0]", target=target), target=2)["target"] == "2"


def test_groups_and_fixed_columns_are_respected(tmp_path):
    path = save_graph(tmp_path, f"{COLUMNS}; p = Mul(a, b); y = Add(p, c)", CONSTANTS)
    assert run_check(path, "pair", groups={"pair": ["x[0]", "x[1]"]})["status"] == "passed"
    assert run_check(path, "x[0]", fixed=["x[1]"])["status"] == "passed"


def test_a_one_hot_group_takes_only_valid_values(tmp_path):
    inputs, keys = [make_tensor_info("x", [None, 4])], {"groups": {"color": ["x[0]", "x[1]", "x[2]"]}}
    rows, interaction = [[1, 0, 0, 0.5], [0, 1, 0, 0.2]], split_on(3, 8.0, 0.0, 1.0)
    path = save_graph(tmp_path, [trees.make_ensemble_node([split_on(2, 0.5, 0.0, interaction)])], inputs=inputs)
    example = run_check(path, "color", rows, rows[0], **keys)["counterexample"]
    assert sorted(list(example[key].values())[:3] for key in ("row", "baseline")) in (
        [[0, 0, 1], other[:3]] for other in rows
    )
    unreachable = split_on(1, 0.5, 0.0, split_on(2, 0.5, 0.0, interaction))
    path = save_graph(tmp_path, [trees.make_ensemble_node([unreachable])], inputs=inputs)
    assert run_check(path, "color", rows, rows[0], **keys)["status"] == "undecided"


def test_a_category_that_no_row_has_is_tried(tmp_path):
    encoder = node("OneHotEncoder", ["city"], ["codes"], domain="ai.onnx.ml", cats_strings=["Oslo", "Rome", "Lima"])
    tree = trees.make_ensemble_node([split_on(2, 0.5, 0.0, split_on(3, 60.0, 0.0, 1.0))], source="z")
    inputs = [make_tensor_info("city", [None, 1], object), make_tensor_info("age", [None, 1])]
    path = save_graph(tmp_path, [encoder, "f = Flatten(codes); z = Concat(f, age, axis=1)", tree], inputs=inputs)
    example = run_check(path, "city", [{"city": "Rome", "age": 30}], {"city": "Oslo", "age": 40})["counterexample"]
    assert "Lima" in (example["row"]["city"], example["baseline"]["city"])
    assert abs(example["synergy"]) == 1


def test_an_input_that_the_output_never_reads_passes(tmp_path):
    inputs = [make_tensor_info(name, [None, 1]) for name in ("a", "b", "sex")]
    path = save_graph(tmp_path, "y = Mul(a, b)", inputs=inputs)
    assert run_check(path, "sex", [{"a": 1, "b": 2, "sex": 1}])["status"] == "passed"


def test_a_function_is_never_proved_and_all_its_rows_are_searched():
    rows = np.random.default_rng(0).random((70_000, 3))
    assert run_check(lambda x: x.sum(axis=1), "input[0]", rows[:9])["status"] == "undecided"
    rows[-1] = 5
    verdict = run_check(lambda x: 1.0 * (x[:, 0] > 2) * (x[:, 2] > 2), "input[0]", rows)
    assert verdict["counterexample"]["features"] == ["input[0]", "input[2]"]


def test_a_counterexample_holds_no_value_of_a_background():
    background = np.random.default_rng(0).uniform(10, 20, (5, 3))
    example = run_check(QUADRATIC, "x1", baseline=background)["counterexample"]
    assert {*example["row"].values(), *example["baseline"].values()} <= {0.1, 0.2, 0.3}

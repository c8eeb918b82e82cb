"""Gradient methods through embedding tables, against the closed form of a matrix factorization."""

import numpy as np
import pytest

from synergy_cli import SynergyError, explain
from tests.support.graphs import save_graph
from tests.support.models import make_tensor_info

RNG = np.random.default_rng(0)
USERS, ITEMS, BIASES = (RNG.normal(size=shape).astype(np.float32) for shape in ((5, 3), (7, 3), (5, 1)))
CONSTANTS = {"users": USERS, "items": ITEMS, "biases": BIASES, "both": np.vstack([USERS, ITEMS])}
CONSTANTS |= {"zero": np.array(0), "one": np.array(1), "axes": np.array([1]), "offsets": np.array([0, len(USERS)])}
CONSTANTS |= {"batch_shape": np.array([2])}
IDS = np.array([[1, 2], [4, 6], [0, 3]])
SCORE = "p = Mul(u, v); dot = ReduceSum(p, axes); bias = Gather(biases, user); y = Add(dot, bias)"
LOOKUPS = "u = Gather(users, user); v = Gather(items, item)"
COLUMNS = "user = Gather(x, zero, axis=1); item = Gather(x, one, axis=1)"
SHARED_TABLE = "ids = Add(x, offsets); e = Gather(both, ids); u = Gather(e, zero, axis=1); v = Gather(e, one, axis=1)"
EXPORTS = {
    "an input for each id": (LOOKUPS, [make_tensor_info(name, [None], np.int64) for name in ("user", "item")]),
    "one integer input": (f"{COLUMNS}; {LOOKUPS}", [make_tensor_info("x", [None, 2], np.int32)]),
    "float ids": (f"x = Cast(f, to=7); {COLUMNS}; {LOOKUPS}", [make_tensor_info("f", [None, 2])]),
    "a shared table": (f"{COLUMNS}; {SHARED_TABLE}", [make_tensor_info("x", [None, 2], np.int64)]),
    "a vector beside a fixed batch": (
        f"item = Reshape(x, batch_shape); {LOOKUPS}",
        [make_tensor_info("user", [2], np.int64), make_tensor_info("x", [2, 1], np.int64)],
    ),
    "a fixed batch size": (f"{COLUMNS}; {LOOKUPS}", [make_tensor_info("x", [2, 2], np.int64)]),
}


def compute_synergies(baseline):
    """[row, set]: user, item and their pair."""
    user, item = USERS[IDS[:, 0]] - USERS[baseline[0]], ITEMS[IDS[:, 1]] - ITEMS[baseline[1]]
    bias = (BIASES[IDS[:, 0]] - BIASES[baseline[0]])[:, 0]
    return np.column_stack([user @ ITEMS[baseline[1]] + bias, item @ USERS[baseline[0]], (user * item).sum(axis=1)])


@pytest.mark.parametrize("export", EXPORTS)
def test_the_pair_of_a_user_and_an_item(tmp_path, export):
    nodes, inputs = EXPORTS[export]
    path, background = save_graph(tmp_path, [nodes, SCORE], CONSTANTS, inputs), np.array([[0, 0], [2, 3]])
    synergies = np.mean([compute_synergies(baseline) for baseline in background], axis=0)
    result = explain(path, IDS, background, method="integrated-hessian")
    # Integrated Hessian gives a product of two features half to the pair, and a quarter to each.
    expected = synergies @ np.array([[1, 0, 0], [0, 1, 0], [0.25, 0.25, 0.5]])
    np.testing.assert_allclose(result.values, expected, atol=1e-4)
    assert (result.heads["status"] == "ok").all()


def test_a_fixed_id_keeps_the_rows_embedding(tmp_path):
    nodes, inputs = EXPORTS["an input for each id"]
    path = save_graph(tmp_path, [nodes, SCORE], CONSTANTS, inputs)
    result = explain(path, IDS, "zeros", method="integrated-gradients", fixed="user")
    np.testing.assert_allclose(result.values[:, 0], compute_synergies([0, 0])[:, 1:].sum(axis=1), atol=1e-5)


def test_an_id_that_is_also_compared_is_refused(tmp_path):
    nodes, inputs = EXPORTS["an input for each id"]
    mask = "known = Greater(item, zero); mask = Cast(known, to=1); column = Unsqueeze(mask, axes); z = Mul(y, column)"
    path = save_graph(tmp_path, [nodes, SCORE, mask], CONSTANTS, inputs, [make_tensor_info("z", None)])
    with pytest.raises(SynergyError, match=r"have no gradient: item\."):
        explain(path, IDS, "zeros", method="integrated-gradients")


def test_an_id_outside_its_table_fails_only_its_row(tmp_path):
    nodes, inputs = EXPORTS["an input for each id"]
    path = save_graph(tmp_path, [nodes, SCORE], CONSTANTS, inputs)
    result = explain(path, [[1, len(ITEMS)], *IDS.tolist()], "zeros", method="integrated-gradients")
    assert result.heads["status"].to_list() == ["failed", "ok", "ok", "ok"]

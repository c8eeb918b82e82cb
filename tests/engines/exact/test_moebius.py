import numpy as np
import pytest

from synergy_cli.engines.exact import moebius
from tests.support.brute_force import list_subsets
from tests.support.games import BINARY_METHODS, make_method_order


def build_inclusion_matrix(n):
    """[S, W]: whether W ⊆ S, for sets as bits."""
    bits = np.arange(2**n)
    return bits[:, None] & bits == bits


# The transforms take four bits at a time, so these leave every remainder.
@pytest.mark.parametrize("n", [0, 1, 2, 3, 4, 5, 8, 9, 10])
@pytest.mark.parametrize("games", [1, 3])
def test_synergies_add_up_to_the_table(n, games):
    tables = np.random.default_rng(n).normal(size=(games, 2**n))
    assert np.allclose(
        build_inclusion_matrix(n) @ moebius.compute_moebius_transform(tables.copy()), tables.T, rtol=0, atol=1e-10
    )


@pytest.mark.parametrize("n", [1, 2, 4, 5, 7, 9])
@pytest.mark.parametrize("games", [1, 3])
def test_distribution_is_the_weighted_sum_over_supersets(n, games):
    phi = np.random.default_rng(n).normal(size=(2**n, games))
    original, sizes, inclusion = phi.copy(), np.bitwise_count(np.arange(2**n)), build_inclusion_matrix(n)
    for method_order in {make_method_order(name, order) for name in BINARY_METHODS for order in (1, 2, 3, 5, n)}:
        weights = np.zeros((n + 1, n + 1))
        for s in range(1, n + 1):
            for t in range(1, min(s, method_order.order) + 1):
                weights[s, t] = method_order.method.share(s, t, method_order.order)
        bitmasks = [
            sum(1 << feature for feature in members) for members in list_subsets(range(n), method_order.order)[1:]
        ]
        matrix = weights[sizes][:, sizes[bitmasks]] * inclusion[:, bitmasks]
        assert np.allclose(moebius.distribute_synergies(phi, method_order), original.T @ matrix, rtol=0, atol=1e-10), (
            method_order
        )
    assert np.array_equal(phi, original), "methods share the table, so none may change it"

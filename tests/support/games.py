"""Games defined by their synergies, for testing methods and engines without a model."""

import numpy as np

from synergy_cli.core.game import Game, RoundingNoise
from synergy_cli.engines.exact import enumeration
from synergy_cli.methods.base import BinaryMethod, MethodOrder
from synergy_cli.methods.registry import METHODS
from tests.support.brute_force import list_subsets

BINARY_METHODS = [name for name, method in METHODS.items() if isinstance(method, BinaryMethod)]
POLYNOMIAL = {(1, 0, 0, 0): 2, (0, 2, 0, 0): -3, (1, 0, 3, 0): 1, (2, 1, 1, 0): 5, (1, 3, 2, 1): -7}
"""The powers and coefficients of the function in expected/polynomial.csv."""


def make_method_order(name, order):
    return MethodOrder(METHODS[name], METHODS[name].fixed_order or order)


class SynergyGame(Game):
    """One row, baseline and target, with the synergies {set: φ}. No feature is known to be null."""

    def __init__(self, synergies, feature_count):
        self.synergies = synergies
        self.is_active, self.weights = np.ones((1, 1, feature_count), bool), np.ones(1)
        self.target_count, self.noise = 1, RoundingNoise(0)

    def evaluate_coalitions(self, pair_indices, masks):
        return sum(value * masks[..., list(members)].all(axis=-1) for members, value in self.synergies.items())[:, None]


def compute_exact_values(synergies, feature_count, name, order):
    """Return {set: value} from the exact engine."""
    method_order = make_method_order(name, order)
    [result] = enumeration.compute_interactions(SynergyGame(synergies, feature_count), [method_order])
    return dict(zip(list_subsets(range(feature_count), method_order.order)[1:], result.values[0, 0], strict=True))

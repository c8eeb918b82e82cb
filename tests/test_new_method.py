"""A new binary method is one record, as docs/architecture.md says."""

from fractions import Fraction
from math import comb

import numpy as np
import pytest

from synergy_cli import explain
from synergy_cli.methods.base import Axiom, BinaryMethod
from synergy_cli.methods.registry import METHODS
from tests.support.command import ROOT

EQUAL_SPLIT = BinaryMethod(
    name="equal-split",
    summary="Splits each synergy equally among all its sets of up to k features.",
    citation="...",
    axioms=frozenset({Axiom.COMPLETENESS}),
    share=lambda s, t, k: Fraction(1, sum(comb(s, size) for size in range(1, k + 1))),
)


@pytest.fixture(autouse=True)
def registered_method(monkeypatch):
    monkeypatch.setitem(METHODS, EQUAL_SPLIT.name, EQUAL_SPLIT)


def test_its_value():
    result = explain(lambda x: x.prod(axis=1), [1, 2, 3], "zeros", method="equal-split")
    np.testing.assert_allclose(result.values, 1)


@pytest.mark.parametrize("keys", [{"engine": "tree"}, {"engine": "sampled", "budget": 100}], ids=str)
def test_every_engine_computes_it(keys):
    job = {"spec": ROOT / "configs/bike.yaml", "method": "equal-split", "rows": "0:5"}
    exact, other = explain(**job, engine="exact"), explain(**job, **keys)
    assert np.mean(abs(other.values - exact.values) <= other.errors + exact.errors) > 0.9

"""On random graphs, the analysis agrees with onnxruntime and claims nothing that enumeration refutes."""

from collections import Counter

import numpy as np
import onnxruntime as ort
import pytest

from synergy_cli import SynergyError, explain
from synergy_cli.model.structure.analysis import analyze_structure
from tests.support.models import save_model
from tests.support.random_graphs import FEATURE_COUNT, RandomGraph
from tests.support.structure import open_model

SEEDS = range(64)
MASKS = (np.arange(2**FEATURE_COUNT)[:, None] >> np.arange(FEATURE_COUNT) & 1).astype(bool)
SUBSET_SIGNS = (MASKS[:, None] >= MASKS).all(axis=-1) * (-1.0) ** (MASKS.sum(1)[:, None] - MASKS.sum(1))
"""[set, subset]: the Möbius transform."""


def draw_rows(seed, count=24):
    return np.random.default_rng(seed).normal(size=(count, FEATURE_COUNT)).astype(np.float32)


def find_synergies(function, rows):
    """[set, column]: whether a pair of `rows` shows a synergy. Those that involve a non-finite score don't count."""
    points = np.where(MASKS[:, None], rows[::2], rows[1::2]).reshape(-1, FEATURE_COUNT)
    values = function(points).astype(float).reshape(len(MASKS), len(rows) // 2, -1)
    is_finite = abs(values) < 1e6
    values = np.where(is_finite, values, 0)
    synergies, magnitudes, non_finite_counts = (
        np.tensordot(signs, array, 1)
        for signs, array in (
            (SUBSET_SIGNS, values),
            (abs(SUBSET_SIGNS), 1 + abs(values)),
            (abs(SUBSET_SIGNS), ~is_finite),
        )
    )
    return ((abs(synergies) > 3e-5 * magnitudes) & (non_finite_counts == 0)).any(axis=1)


def analyze_graph(directory, seed, scale="output"):
    path = save_model(RandomGraph(seed).build_proto(), directory / f"{seed}.onnx")
    try:
        model, inputs = open_model(path, draw_rows(seed), 0.3, target="all", scale=scale)
    except SynergyError as error:  # A graph may overflow at the baseline.
        pytest.skip(str(error))
    return path, model, analyze_structure(model, inputs)


@pytest.mark.parametrize("seed", SEEDS)
def test_enumeration_refutes_no_claim(tmp_path, seed):
    path, _, structure = analyze_graph(tmp_path, seed)
    session, rows = ort.InferenceSession(path), draw_rows(seed + 1, 96)
    rows[48:][np.random.default_rng(seed).random((48, FEATURE_COUNT)) < 0.15] = np.nan
    has_synergy = find_synergies(lambda points: session.run(None, {"x": points})[0], rows)
    for target in range(2):
        interactions, sets = structure.find_interactions([target]), MASKS[has_synergy[:, target]]
        assert not sets[:, ~interactions.is_used].any()
        assert not sets[sets.sum(axis=1) > 1][:, interactions.is_additive].any()
        assert sets.sum(axis=1).max(initial=0) <= interactions.max_order
        pairs = np.argwhere(np.triu(sets.T @ sets, 1))
        assert set(map(tuple, pairs)) <= set(map(tuple, interactions.pairs))


@pytest.mark.parametrize("seed", SEEDS[::2])
def test_the_terms_add_up_and_stay_within_their_features(tmp_path, seed):
    path, _, structure = analyze_graph(tmp_path, seed)
    rows = draw_rows(seed + 1)
    expected = ort.InferenceSession(path).run(None, {"x": rows})[0]
    is_moderate = (abs(expected) < 1e4).all(axis=1)
    with np.errstate(all="ignore"):
        actual, _ = structure.compute_sums({"x": rows}, [0, 1])
    np.testing.assert_allclose(actual[is_moderate], expected[is_moderate], rtol=1e-3, atol=1e-4)
    for terms in structure.terms:
        has_synergy = find_synergies(lambda points, terms=terms: terms.compute_values({"x": points}), rows)
        for features, order, column in zip(terms.features, terms.orders, has_synergy.T, strict=True):
            assert set(np.flatnonzero(MASKS[column].any(axis=0))) <= set(features)
            assert MASKS[column].sum(axis=1).max(initial=0) <= order


@pytest.mark.parametrize("seed", SEEDS[::4])
def test_the_default_engine_equals_enumeration_within_the_errors(tmp_path, seed):
    path, *_ = analyze_graph(tmp_path, seed)
    keys = {"inputs": draw_rows(seed, 3), "baseline": 0.3, "target": "all", "scale": "output"}
    actual, expected = explain(path, **keys), explain(path, engine="exact", **keys)
    assert not (abs(actual.values - expected.values) > actual.errors + expected.errors).any()


def test_the_graphs_exercise_every_kind_of_term_and_claim(tmp_path):
    counts = Counter()
    for seed in SEEDS[:40]:
        structure = analyze_graph(tmp_path, seed, scale=None)[2]
        interactions = structure.find_interactions([0])
        counts.update({terms.kind for terms in structure.terms})
        counts.update(unused=int(not interactions.is_used.all()), proved=int(interactions.is_additive.any()))
    assert all(counts[key] for key in ("additive", "affine", "opaque", "product", "trees", "unused", "proved")), counts

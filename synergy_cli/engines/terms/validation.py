"""The check of a sum of terms against the model, which also measures the model's rounding."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Tensors, split_range, take_rows
from synergy_cli.core.inputs import InputBatch
from synergy_cli.model.model import MISMATCH_SIGMAS, Model
from synergy_cli.model.structure.terms import FormTerms, Structure

VALIDATION_CALLS = 3
"""For each row: itself, a coalition and that coalition's complement."""
BLOCK_ELEMENTS = 2**20


@dataclass(frozen=True)
class Validation:
    prediction: Floats
    """[row, target], as are the next two."""
    baseline_prediction: Floats
    sigma: Floats
    """The standard deviation of the model's rounding."""
    is_rejected: Bools
    """[row]"""


def validate_terms(
    structure: Structure, model: Model, inputs: InputBatch, baselines: Tensors, targets: Sequence[int]
) -> Validation:
    """Compare at every baseline, and for each row at the points of VALIDATION_CALLS."""
    row_count, baseline_count = len(inputs), len(inputs.weights)
    is_present = np.random.default_rng(0).random(inputs.feature_count) < 0.5
    pair_indices = np.arange(row_count) * baseline_count + inputs.positions % baseline_count
    points = {}
    for name, feature_index in inputs.feature_index.items():
        (empty, full), mask = inputs.get_endpoints(name, pair_indices), is_present[feature_index]
        blocks = full, np.where(mask, full, empty), np.where(mask, empty, full), baselines[name]
        points[name] = np.concatenate([block.reshape(len(block), -1) for block in blocks])
    tensors = inputs.to_model_inputs(points)
    scores = model.compute_scores(tensors, targets)
    point_blocks = split_range(
        len(scores), min(model.cost.batch_size, BLOCK_ELEMENTS // (count_elements(structure) + 1))
    )
    sums, magnitudes = np.hstack([structure.compute_sums(take_rows(tensors, block), targets) for block in point_blocks])
    gaps, sigmas = abs(sums - scores), model.noise.compute_sigma(np.maximum(abs(scores), magnitudes))
    is_mismatch = ~(gaps <= MISMATCH_SIGMAS * sigmas).all(axis=1)
    sigmas, split = np.maximum(sigmas, gaps), VALIDATION_CALLS * row_count
    return Validation(
        scores[:row_count],
        np.tile(inputs.weights @ scores[split:], (row_count, 1)),
        np.maximum(
            sigmas[:split].reshape(VALIDATION_CALLS, row_count, -1).max(axis=0), inputs.weights @ sigmas[split:]
        ),
        is_mismatch[:split].reshape(VALIDATION_CALLS, row_count).any(axis=0) | is_mismatch[split:].any(),
    )


def count_elements(structure: Structure) -> int:
    """Return the number of array elements that evaluating all terms takes for one point."""
    return sum(
        len(terms.forms.summand_terms) if isinstance(terms, FormTerms) else len(terms) for terms in structure.terms
    )

"""The interactions that a graph allows, after checking its terms against the running model."""

from collections.abc import Sequence
from contextlib import suppress

import numpy as np

from synergy_cli.core.errors import RowError
from synergy_cli.core.inputs import InputBatch
from synergy_cli.model.model import MISMATCH_SIGMAS, Model
from synergy_cli.model.structure.analysis import analyze_structure, get_example_rows
from synergy_cli.model.structure.interactions import Interactions
from synergy_cli.model.structure.terms import ModelTerms


def prove_interactions(model: Model, inputs: InputBatch, targets: Sequence[int]) -> Interactions:
    """Return what holds for all of `targets`. Nothing does if the terms don't add up to the model's scores."""
    structure, rows = analyze_structure(model, inputs), get_example_rows(model, inputs)
    if any(isinstance(terms, ModelTerms) for terms in structure.terms):  # Those are the model's own scores.
        return structure.find_interactions(targets)
    with suppress(RowError), np.errstate(all="ignore"):
        scores = model.get_reference_model().compute_scores(rows, targets)
        sums, magnitudes = structure.compute_sums(rows, targets)
        tolerances = MISMATCH_SIGMAS * model.noise.compute_sigma(np.maximum(abs(scores), magnitudes))
        if (abs(sums - scores) <= tolerances)[np.isfinite(scores)].all():
            return structure.find_interactions(targets)
    return Interactions.from_groups(inputs.feature_count, [np.arange(inputs.feature_count)])

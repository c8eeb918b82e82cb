"""A small bound on the size of a model's synergies. Coalitions up to that size then determine all of them."""

from contextlib import suppress

import numpy as np

from synergy_cli.core.arrays import count_rows, flatten_rows
from synergy_cli.core.errors import RowError
from synergy_cli.core.inputs import InputBatch
from synergy_cli.model.model import Model
from synergy_cli.model.structure.analysis import analyze_structure, cache_by_features, get_example_rows

MAX_DEGREE = 3
TRIAL_COUNT = 8
ROUNDING_SIGMAS = 16


@cache_by_features
def find_degree(model: Model, inputs: InputBatch) -> int | None:
    """Return None above MAX_DEGREE, and for trees: enumeration is the independent check of their parser."""
    if model.cost.tree_count or model.is_opaque:
        return None
    degree = max((int(terms.orders.max(initial=1)) for terms in analyze_structure(model, inputs).terms), default=1)
    is_useful = degree <= MAX_DEGREE and degree < inputs.feature_count
    return degree if is_useful and _verify_degree(degree, model, inputs) else None


def _verify_degree(degree: int, model: Model, inputs: InputBatch) -> bool:
    """Return whether the running model has no synergy among `degree` + 1 random groups of features."""
    tensors, coalitions = get_example_rows(model, inputs), np.arange(2 ** (degree + 1))
    groups = np.random.default_rng(0).integers(degree + 1, size=(TRIAL_COUNT, 1, inputs.feature_count))
    rows, points = -1 - np.arange(TRIAL_COUNT) % count_rows(tensors), {}
    for name, tensor in tensors.items():
        # A FIXED element must not change, so it is in no group.
        index, flat_rows = inputs.feature_index[name], flatten_rows(tensor)
        is_present = (coalitions[:, None] >> groups[..., index] & 1 == 1) | (index < 0)
        points[name] = np.where(is_present, flat_rows[rows, None], flat_rows[0]).reshape(-1, *tensor.shape[1:])
    with suppress(RowError), np.errstate(all="ignore"):
        values = model.compute_scores(points, range(len(model.columns))).reshape(TRIAL_COUNT, len(coalitions), -1)
        synergy = (values * np.where(np.bitwise_count(coalitions) % 2, -1, 1)[:, None]).sum(axis=1)
        tolerance = ROUNDING_SIGMAS * len(coalitions) * model.noise.compute_sigma(abs(values).max(axis=1))
        return not (abs(synergy) > tolerance).any()
    return False

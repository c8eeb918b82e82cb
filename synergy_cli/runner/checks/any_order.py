"""The sum of all synergies that contain a feature, from two model calls for each feature and baseline."""

from contextlib import suppress

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Floats, Ints, split_range
from synergy_cli.core.errors import RowError
from synergy_cli.core.estimate import COVERAGE_SIGMAS
from synergy_cli.core.inputs import InputBatch
from synergy_cli.data.dataset import Chunk
from synergy_cli.engines.planner import Planner
from synergy_cli.model.model import Model

MAX_COALITION_VALUES = 2**20


def sum_synergies(planner: Planner, chunk: Chunk, metadata: pl.DataFrame, features: Ints) -> tuple[Floats, Floats]:
    """Return v(N) − v(N∖j) − v({j}) + v(∅) and its error, as [explanation, j], for each j of `features`.

    That is the sum of all synergies of two or more features that contain j. It is NaN where a call fails.
    """
    keys = chunk.keys.take_rows(chunk.keys.is_valid)
    indices = {key: index for index, key in enumerate(zip(keys.sources, keys.positions.tolist(), strict=True))}
    rows = np.array([indices[key] for key in metadata.select("source", "row").iter_rows()])
    sums, errors = np.full((2, len(metadata), len(features)), np.nan)
    # No row-by-row validation covers these coalitions, so the reference model evaluates them.
    model = planner.resize_for_inputs(chunk.inputs).model.get_reference_model()
    batch_size = MAX_COALITION_VALUES // (len(chunk.inputs.weights) * (2 * len(features) + 2))
    for (label,), group in metadata.with_row_index("index").partition_by("target", as_dict=True).items():
        for batch in split_range(len(group), batch_size):
            selected, target = group["index"].to_numpy()[batch], model.columns.index(label)
            with suppress(RowError), np.errstate(all="ignore"):
                inputs = chunk.inputs.take_rows(rows[selected])
                sums[selected], errors[selected] = _evaluate_sums(model, inputs, target, features)
    return sums, errors


def _evaluate_sums(model: Model, inputs: InputBatch, target: int, features: Ints) -> tuple[Floats, Floats]:
    """Return the sums and their errors as [row, j], averaged over the baselines."""
    singletons = np.arange(inputs.feature_count) == np.append(-1, features)[:, None]  # the first is the empty coalition
    game, baseline_count = model.create_game(inputs, [target]), len(inputs.weights)
    coalitions = np.concatenate([singletons, ~singletons])[None]
    values = game.evaluate_coalitions(np.arange(len(inputs) * baseline_count), coalitions)
    values = values.reshape(len(inputs), baseline_count, 2, len(singletons))
    pair_sums = values.sum(axis=2)
    sums = inputs.weights @ (pair_sums[..., :1] - pair_sums[..., 1:])
    # Four values round independently.
    errors = 2 * COVERAGE_SIGMAS * game.noise.compute_sigma(abs(values).max(axis=(2, 3))) @ inputs.weights
    return sums, np.broadcast_to(errors[:, None], sums.shape)

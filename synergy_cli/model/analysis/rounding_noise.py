"""Estimation of the floating-point rounding noise in a model's scores."""

from collections.abc import Callable
from contextlib import suppress

import numpy as np

from synergy_cli.core.arrays import Floats, Tensors
from synergy_cli.core.errors import RowError
from synergy_cli.core.game import RoundingNoise
from synergy_cli.model.analysis.model_cost import ModelCost
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.protos import DTYPES, get_attributes, pb
from synergy_cli.model.signature import get_graph_inputs

LINE_COUNT, POINTS_PER_LINE = 7, 8
"""Noise is estimated from third differences along short lines, as in Moré and Wild's ECnoise."""
EXPENSIVE_MODEL_FLOPS, EXPENSIVE_MODEL_POINTS = 2**26, 5
"""A model above this FLOP count is measured on one line of this many points."""
FLOAT32_OPS = ("Scaler", "Linear", "SVM", "Normalizer", "TreeEnsembleR", "TreeEnsembleC")


def find_machine_epsilon(proto: pb.ModelProto) -> float:
    """Return the machine epsilon of the least precise float type that the graph computes in."""
    nodes = list(graphs.iter_nodes(proto))
    dtypes = [item.dtype for item in get_graph_inputs(proto)]
    dtypes += [DTYPES.get(tensor.data_type) for tensor in proto.graph.initializer]  # type: ignore[misc]
    dtypes += [DTYPES.get(get_attributes(node)["to"]) for node in nodes if node.op_type == "Cast"]  # type: ignore[misc]
    dtypes += [np.dtype(np.float32) for node in nodes if node.op_type.startswith(FLOAT32_OPS)]
    float_dtypes = [dtype for dtype in dtypes if dtype is not None and dtype.kind == "f"]
    return max(float(np.finfo(dtype).eps) for dtype in float_dtypes or [np.dtype(np.float32)])


def measure_noise(
    compute_scores: Callable[[Tensors], Floats], baseline: Tensors, eps: float, cost: ModelCost
) -> RoundingNoise:
    """Estimate the noise, which is relative to the score, with a floor from cancellation inside the model."""
    if cost.tree_count:  # Piecewise constant, so differences measure nothing. Each tree adds one rounding.
        return RoundingNoise(eps * max(1.0, np.sqrt(cost.tree_count / 12)))
    if not any(tensor.dtype.kind == "f" for tensor in baseline.values()):
        return RoundingNoise(eps)
    shape = (1, EXPENSIVE_MODEL_POINTS) if cost.flops > EXPENSIVE_MODEL_FLOPS else (LINE_COUNT, POINTS_PER_LINE)
    floor = 0.0
    with suppress(RowError), np.errstate(all="ignore"):
        points = {name: _sample_line_points(tensor[0], eps, *shape) for name, tensor in baseline.items()}
        scores = compute_scores(points).reshape(*shape, -1)
        third_differences = np.diff(scores, n=3, axis=1)
        # The median ignores a line that crosses a jump.
        floor = float(np.median(np.sqrt((third_differences**2).mean(axis=1) / 20), axis=0).max())
        if not floor and scores.all() and cost.flops <= EXPENSIVE_MODEL_FLOPS:
            # A sum of table lookups is constant along short lines, and still cancels where its score is near 0.
            floor = eps * float(np.median(abs(compute_scores(baseline)))) / 2
    return RoundingNoise(eps, floor if np.isfinite(floor) else 0.0)


def _sample_line_points(start: Floats, eps: float, line_count: int, point_count: int) -> Floats:
    """Return [line · point, ...]: evenly spaced points near `start`, exactly representable in its dtype."""
    points = np.broadcast_to(start, (line_count, point_count, *np.shape(start)))
    if points.dtype.kind == "f":
        max_step_ulps = 1 if eps > 1e-4 else 64
        ulp = np.spacing(np.where(start == 0, 1, abs(start)).astype(points.dtype)) * (eps / np.finfo(points.dtype).eps)
        step_shape = (line_count, 1, *np.shape(start))
        step = np.random.default_rng(0).integers(-max_step_ulps, max_step_ulps + 1, step_shape) * ulp
        step_counts = np.arange(1, point_count + 1).reshape(point_count, *[1] * np.ndim(start))
        points = (points + step_counts * step).astype(points.dtype)
    return points.reshape(line_count * point_count, *np.shape(start))

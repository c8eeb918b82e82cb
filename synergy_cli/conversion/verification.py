"""Comparison of a converted graph with its library, on the user's rows and on the points between them."""

from collections.abc import Callable, Sequence

import numpy as np

from synergy_cli.conversion.columns import MISSING_TEXT, TableSchema
from synergy_cli.conversion.graph_assembly import MARGIN_TENSOR
from synergy_cli.conversion.source_model import ConversionError
from synergy_cli.core.arrays import Array, Tensors, count_rows, join_rows, take_rows
from synergy_cli.data.tabular.rows import list_columns
from synergy_cli.model.analysis.classes import extract_scores
from synergy_cli.model.graph.graphs import get_producers
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.links import LINKS, Link, compute_log_softmax
from synergy_cli.model.outputs import choose_output
from synergy_cli.model.session import Session

RELATIVE_TOLERANCE = 5e-5
"""Of the largest score. A float32 sum of 1,000 trees rounds by about 1e-5 of it."""
MIN_MIXTURE_COUNT = 256
MISSING_FRACTION = 0.2


def mix_rows(rows: Tensors, baselines: Tensors, min_count: int = MIN_MIXTURE_COUNT) -> Tensors:
    """Return at least one point for each row, whose elements each come from that row or from one baseline."""
    rng, count = np.random.default_rng(0), max(count_rows(rows), min_count)
    first = take_rows(rows, np.arange(count) % count_rows(rows))
    second = take_rows(baselines, rng.integers(count_rows(baselines), size=count))
    fractions = rng.random((count, 1))
    return {name: np.where(rng.random(item.shape) < fractions, item, second[name]) for name, item in first.items()}


def build_probes(schema: TableSchema, rows: Tensors, baselines: Tensors, adds_missing_values: bool) -> Tensors:
    """Return `baselines`, and mixtures with `rows`: plain ones, some with every category, and some with NaN."""
    rng = np.random.default_rng(0)
    category_lists = [column.categories or () for column in schema.columns]
    count = max(MIN_MIXTURE_COUNT, *map(len, category_lists), 0)
    plain, categorical, incomplete = (mix_rows(take_rows(rows, slice(count)), baselines, count) for _ in range(3))
    for values, categories in zip(list_columns(categorical), category_lists, strict=False):
        if categories:
            repeated = np.resize(np.array(list(map(str, categories)) if values.dtype.hasobject else categories), count)
            values[:] = rng.permutation(repeated).tolist()
    for values in list_columns(incomplete):
        values[rng.random(count) < MISSING_FRACTION] = MISSING_TEXT if values.dtype.hasobject else np.nan
    return join_rows([baselines, plain, categorical, *([incomplete] if adds_missing_values else [])])


def identify_link(margins: Array, outputs: Array) -> Link | None:
    """Return the link from `margins` to `outputs`, both [point, column], or None if there is no known one."""
    links = (link for link in LINKS if link.slope == 1 and link.function is not compute_log_softmax)
    for link in links if margins.shape == outputs.shape else ():
        with np.errstate(all="ignore"):
            if (link.is_elementwise or margins.shape[1] > 1) and np.allclose(
                link.compute_output(margins.astype(float)), outputs, rtol=1e-4, atol=1e-6
            ):
                return link
    return None


class GraphVerifier:
    """Compares a graph's output with the library's, and its margin too if it was assembled from trees."""

    def __init__(self, proto: pb.ModelProto) -> None:
        scores = extract_scores(proto, choose_output(proto, None))
        if MARGIN_TENSOR in get_producers(scores):
            scores.graph.output.add(name=MARGIN_TENSOR)
        self._session = Session(scores)
        self._magnitudes = [0.0] * len(scores.graph.output)
        self.point_count = 0
        self.max_difference = 0.0

    def verify_points(self, tensors: Tensors, predictors: Sequence[Callable[[Tensors], Array]], label: str) -> None:
        """Raise ConversionError on a mismatch. `predictors` compute the library's output and margin."""
        for index, (actual, predict) in enumerate(zip(self._session.run(tensors), predictors, strict=False)):
            expected = predict(tensors)[:, -actual.shape[1] :] if index else predict(tensors)
            if actual.shape != expected.shape:
                raise ConversionError(f"The graph has {actual.shape[1]} outputs, and the library {expected.shape[1]}.")
            self._magnitudes[index] = np.abs(expected).max(initial=self._magnitudes[index], where=np.isfinite(expected))
            is_close = np.isclose(actual, expected, 0, RELATIVE_TOLERANCE * self._magnitudes[index], equal_nan=True)
            if not is_close.all():
                point, column = np.argwhere(~is_close)[0]
                raise ConversionError(
                    f"The graph differs from the library on {np.count_nonzero(~is_close.all(axis=1)):,} of "
                    f"{len(actual):,} {label}: its {'margin' if index else 'output'} is {actual[point, column]:.6g} "
                    f"where the library gives {expected[point, column]:.6g}."
                )
            if not index:
                differences = np.abs(np.nan_to_num(actual) - np.nan_to_num(expected))
                self.max_difference = max(self.max_difference, float(differences.max()))
        self.point_count += count_rows(tensors)

"""scikit-learn's histogram gradient boosting. skl2onnx drops its categories and rounds its thresholds to float32."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from synergy_cli.conversion.booster import Booster, Trees
from synergy_cli.conversion.columns import Column

NODE_ATTRIBUTES = (
    "nodeids",
    "modes",
    "featureids",
    "values",
    "truenodeids",
    "falsenodeids",
    "missing_value_tracks_true",
)


class HistogramModel(Booster):
    feature_count: int
    input_dtype = np.float64

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self.feature_count, self.classes = estimator.n_features_in_, getattr(estimator, "classes_", None)
        self.feature_names = list(getattr(estimator, "feature_names_in_", ())) or None
        is_categorical = estimator.is_categorical_
        self._is_categorical = np.zeros(self.feature_count, bool) if is_categorical is None else is_categorical

    def resolve_columns(self, columns: Sequence[Column]) -> list[Column]:
        resolved = list(columns)
        for position, index in enumerate(np.flatnonzero(self._is_categorical).tolist()):
            categories = self.estimator._preprocessor.named_transformers_["encoder"].categories_[position].tolist()
            resolved[index] = columns[index].with_encoding(
                item for item in categories if item == item and item is not None
            )
        return resolved

    def predict_output(self, table: Any) -> Any:
        return getattr(self.estimator, "predict_proba", self.estimator.predict)(table)

    def predict_margin(self, table: Any) -> Any:
        return self.estimator._raw_predict(table)

    def export_trees(self) -> Trees:
        columns = np.argsort(~self._is_categorical, kind="stable")  # The trees see the categorical columns first.
        predictors = [predictor for iteration in self.estimator._predictors for predictor in iteration]
        base_values = self.estimator._baseline_prediction.ravel()
        nodes = [(tree, *node) for tree, predictor in enumerate(predictors) for node in _iter_nodes(predictor, columns)]
        leaves = [
            (tree, node, tree % len(base_values), predictor.nodes["value"][node])
            for tree, predictor in enumerate(predictors)
            for node in np.flatnonzero(predictor.nodes["is_leaf"])
        ]
        names = [f"nodes_{name}" for name in ("treeids", *NODE_ATTRIBUTES)]
        names += [f"target_{name}" for name in ("treeids", "nodeids", "ids", "weights")]
        values = (*zip(*nodes, strict=True), *zip(*leaves, strict=True))
        return Trees(dict(zip(names, map(np.array, values), strict=True)), base_values)


def _iter_nodes(predictor: Any, columns: Any) -> Iterator[tuple[Any, ...]]:
    """Yield the NODE_ATTRIBUTES of each node. A set of categories becomes a chain of equality tests."""
    next_id = len(predictor.nodes)
    for node_id, node in enumerate(predictor.nodes):
        column, left, right = columns[node["feature_idx"]], int(node["left"]), int(node["right"])
        if node["is_leaf"] or not node["is_categorical"]:
            mode = "LEAF" if node["is_leaf"] else "BRANCH_LEQ"
            yield node_id, mode, column, node["num_threshold"], left, right, int(node["missing_go_to_left"])
            continue
        bits = np.unpackbits(predictor.raw_left_cat_bitsets[node["bitset_idx"]].view(np.uint8), bitorder="little")
        codes = np.flatnonzero(bits).tolist() or [-1]
        chain = [node_id, *range(next_id, next_id := next_id + len(codes) - 1), right]
        for position, code in enumerate(codes):
            yield chain[position], "BRANCH_EQ", column, code, left, chain[position + 1], int(node["missing_go_to_left"])

"""XGBoost's Booster and its scikit-learn estimators."""

import json
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xgboost

from synergy_cli.conversion.booster import Booster, Trees, run_onnxmltools
from synergy_cli.conversion.columns import Column
from synergy_cli.conversion.source_model import ConversionError
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.links import compute_softmax


class XGBoostModel(Booster):
    feature_count: int

    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        self._is_native = isinstance(estimator, xgboost.Booster)
        self._booster = booster = estimator if self._is_native else estimator.get_booster()
        self.feature_names, self.feature_count = booster.feature_names, booster.num_features()
        self._document = json.loads(booster.save_raw("json"))
        learner = self._document["learner"]
        self._objective = learner["objective"]["name"]
        self._trees = learner["gradient_booster"].get("gbtree", learner["gradient_booster"])["model"]
        self.missing_value = getattr(estimator, "missing", np.nan)
        parameters = learner["learner_model_param"]
        is_classifier = hasattr(estimator, "predict_proba") or self._objective.startswith(("binary:logistic", "multi:"))
        if is_classifier and parameters.get("num_target", "1") == "1":
            self.classes = np.arange(max(int(parameters["num_class"]), 2))

    def resolve_columns(self, columns: Sequence[Column]) -> list[Column]:
        encodings = self._trees.get("cats", {}).get("enc")
        resolved = list(columns)
        for index in (index for index, kind in enumerate(self._booster.feature_types or ()) if kind == "c"):
            column = columns[index]
            if encodings and (categories := _decode_categories(encodings[index])):
                resolved[index] = column.with_encoding(categories)
            elif hasattr(column.dtype, "ordered"):  # XGBoost then takes the data frame's own codes
                resolved[index] = column.with_encoding(column.values)
            elif column.is_text:
                raise SynergyError(
                    f"The column '{column.name}' is text, but the model stores no category names, as XGBoost does "
                    "from version 3.1. Give the integer codes of the training data, or a pandas category column."
                )
            else:
                resolved[index] = replace(column, categories=())
        return resolved

    def predict_output(self, table: Any) -> Any:
        if not self._is_native:
            return getattr(self.estimator, "predict_proba", self.estimator.predict)(table)
        if self._objective == "multi:softmax":  # `predict` returns only the label
            return compute_softmax(self.predict_margin(table))
        return self._booster.predict(self._create_matrix(table))

    def predict_margin(self, table: Any) -> Any:
        return self.estimator.predict(self._create_matrix(table) if self._is_native else table, output_margin=True)

    def _create_matrix(self, table: Any) -> Any:
        names, types = self._booster.feature_names, self._booster.feature_types
        return xgboost.DMatrix(table, feature_names=names, feature_types=types, enable_categorical=True)

    def export_trees(self) -> Trees:
        learner, model = self._document["learner"], self._trees
        if not model.get("trees") or int(model["trees"][0]["tree_param"]["size_leaf_vector"]) > 1:
            raise ConversionError("onnxmltools converts neither a linear booster nor trees with vector leaves.")
        tree_count = len(model["trees"])
        if not self._is_native and (best_iteration := self._booster.attr("best_iteration")):
            tree_count = model["iteration_indptr"][int(best_iteration) + 1]
        regressor = self._load_trees(
            tree_count,
            objective={"name": "reg:squarederror", "reg_loss_param": {"scale_pos_weight": "1"}},
            learner_model_param=learner["learner_model_param"]
            | {"base_score": "0", "num_class": "0", "num_target": "1"},
        )
        attributes = run_onnxmltools("xgboost", regressor, self.feature_count)
        trees = attributes["target_treeids"]
        attributes["target_ids"] = np.array(model["tree_info"])[trees]
        if dropout_weights := learner["gradient_booster"].get("weight_drop") or model.get("weight_drop"):
            attributes["target_weights"] *= np.array(dropout_weights, np.float32)[trees]
        # A booster without trees gives its base score as a margin only if it has no intercept left to fit.
        intercept = self._load_trees(
            0, learner_model_param=learner["learner_model_param"] | {"boost_from_average": "0"}
        )
        empty_row = xgboost.DMatrix(np.full((1, self.feature_count), np.nan))
        return Trees(attributes, intercept.predict(empty_row, output_margin=True).ravel())

    def _load_trees(self, tree_count: int, **learner_entries: Any) -> Any:
        """Return a booster without names that sums the first `tree_count` trees into its first output."""
        model = {
            "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(tree_count)},
            "iteration_indptr": list(range(tree_count + 1)),
            "tree_info": [0] * tree_count,
            "trees": self._trees["trees"][:tree_count],
        }
        # The converter reads a dump, which rounds the thresholds of integer columns and omits those of booleans.
        types = [kind if kind == "c" else "float" for kind in self._booster.feature_types or ()]
        entries = {
            "attributes": {},
            "feature_names": [],
            "feature_types": types,
            "gradient_booster": {"name": "gbtree", "model": model},
        }
        document = self._document | {"learner": self._document["learner"] | entries | learner_entries}
        return xgboost.Booster(model_file=bytearray(json.dumps(document).encode()))


def _decode_categories(encoding: dict[str, Any]) -> list[Any]:
    """Integers are stored as they are. Strings are UTF-8 bytes with offsets: signed `values` before XGBoost 3.5."""
    if "offsets" not in encoding:
        return list(encoding["values"])
    content = np.array(encoding.get("utf8_bytes", encoding.get("values"))).astype(np.uint8).tobytes()
    return [content[start:stop].decode(errors="replace") for start, stop in pairwise(encoding["offsets"])]


def load_file(path: Path) -> Any:
    """Return the estimator that saved the file, as only an estimator stops at `best_iteration`."""
    content = bytearray(path.read_bytes())  # By path, XGBoost takes the format from the extension.
    booster = xgboost.Booster(model_file=content)
    if (metadata := booster.attr("scikit_learn")) is None:
        return booster
    estimator_types = {"classifier": xgboost.XGBClassifier, "regressor": xgboost.XGBRegressor}
    estimator = estimator_types.get(json.loads(metadata).get("_estimator_type"), xgboost.XGBRanker)()
    estimator.load_model(content)
    return estimator

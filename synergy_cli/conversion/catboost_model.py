"""CatBoost's models."""

import json
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import catboost
import numpy as np

from synergy_cli.conversion.booster import Booster, Trees, read_tree_attributes
from synergy_cli.conversion.columns import Column
from synergy_cli.conversion.source_model import ConversionError
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.graph.protos import pb

CLASS_LOSSES = ("Logloss", "CrossEntropy", "Focal", "MultiClass", "MultiClassOneVsAll")
LABEL_LOSSES = ("MultiLogloss", "MultiCrossEntropy")
PREDICTION_TYPES = {"Poisson": "Exponent", "Tweedie": "Exponent", "RMSEWithUncertainty": "RMSEWithUncertainty"}
"""The defaults of `CatBoostRegressor.predict`, other than the raw score."""


class CatBoostModel(Booster):
    def __init__(self, estimator: Any) -> None:
        super().__init__(estimator)
        if not estimator.is_fitted():
            raise SynergyError(f"The {type(estimator).__name__} is not fitted. Call its `fit` first.")
        names = estimator.feature_names_
        self.feature_count = len(names)
        if names != [str(index) for index in range(len(names))]:
            self.feature_names = names
        parameters = json.loads(estimator.get_metadata().get("params", "{}"))
        loss = parameters.get("loss_function", {}).get("type")
        self._prediction_type = PREDICTION_TYPES.get(loss, "RawFormulaVal")
        if loss in (*CLASS_LOSSES, *LABEL_LOSSES):
            self._prediction_type = "Probability"
        if loss in CLASS_LOSSES:
            self.classes = np.asarray(estimator.classes_) if len(estimator.classes_) else np.arange(2)

    def resolve_columns(self, columns: Sequence[Column]) -> list[Column]:
        indices = {*self.estimator.get_cat_feature_indices(), *self.estimator.get_text_feature_indices()}
        # CatBoost hashes a category's text, and rejects a float. Only a data frame says that a column has integers.
        return [
            replace(column, is_text=column.is_text or column.dtype is None, categories=())
            if index in indices
            else column
            for index, column in enumerate(columns)
        ]

    def predict_output(self, table: Any) -> Any:
        return self.estimator.predict(table, prediction_type=self._prediction_type)

    def predict_margin(self, table: Any) -> Any:
        return self.estimator.predict(table, prediction_type="RawFormulaVal")

    def iter_graphs(self, *arguments: Any) -> Any:
        model = self.estimator
        if model.get_cat_feature_indices() or model.get_text_feature_indices() or model.get_embedding_feature_indices():
            raise ConversionError("CatBoost exports no model with categorical, text or embedding features to ONNX.")
        return super().iter_graphs(*arguments)

    def export_trees(self) -> Trees:
        scale, bias = self.estimator.get_scale_and_bias()
        regressor = self.estimator.copy()
        regressor.set_scale_and_bias(1.0, np.zeros_like(bias).tolist())
        metadata = regressor.get_metadata()
        for key in {"params", "class_params", "multiclass_params"}.intersection(metadata.keys()):
            del metadata[key]
        with tempfile.TemporaryDirectory(prefix="synergy-") as directory:
            regressor.save_model(path := f"{directory}/model.onnx", format="onnx")
            attributes = read_tree_attributes(pb.load(path))
        attributes["target_weights"] *= scale
        return Trees(attributes, np.broadcast_to(bias, attributes["target_ids"].max() + 1))


def load_file(path: Path) -> Any:
    with path.open("rb") as stream:
        is_binary = stream.read(4) == b"CBM1"
    return catboost.CatBoost().load_model(str(path), format="cbm" if is_binary else "json")

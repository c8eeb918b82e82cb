"""`synergy convert`, against the libraries' own predictions."""

import pickle
import sys

import lightgbm
import numpy as np
import onnx
import pandas as pd
import pytest
from catboost import CatBoostClassifier
from xgboost import XGBClassifier, XGBRegressor

from synergy_cli import explain
from synergy_cli.conversion.booster import Trees
from synergy_cli.conversion.lightgbm_model import LightGBMModel
from synergy_cli.conversion.xgboost_model import _decode_categories
from tests.support.command import synergy
from tests.support.estimators import CATBOOST, LIGHTGBM, XGBOOST, create_frame

FRAME, VALUE = create_frame()
NUMBERS = FRAME[["age", "net income"]]


def run_convert(directory, file_name, frame=FRAME, **flags):
    frame.to_csv(directory / "rows.csv", index=False)
    return synergy(
        "convert", directory / file_name, inputs=directory / "rows.csv", out=directory / "model.onnx", **flags
    )


def assert_converts(directory, file_name, frame, expected):
    output = run_convert(directory, file_name, frame.assign(label=VALUE).iloc[:, ::-1])
    assert output.code == 0, output.err
    onnx.checker.check_model(directory / "model.onnx", full_check=True)
    for inputs in (directory / "rows.csv", frame):
        result = explain(
            directory / "model.onnx", inputs, "median", scale="output", target="1" if expected.ndim > 1 else None
        )
        np.testing.assert_allclose(result.predictions, expected[:, 1] if expected.ndim > 1 else expected, atol=1e-5)
        assert result.features == tuple(frame.columns) and result.run["engines"]
    return result


@pytest.mark.parametrize("file_name", ["model.json", "model.ubj"])
def test_xgboost(tmp_path, file_name):
    model = XGBClassifier(**XGBOOST, early_stopping_rounds=2)
    model.fit(FRAME, VALUE > 0.5, eval_set=[(FRAME, VALUE < 0.5)], verbose=False).save_model(tmp_path / file_name)
    assert_converts(tmp_path, file_name, FRAME, model.predict_proba(FRAME))


@pytest.mark.parametrize("content", [{"values": [120, -61, -87]}, {"utf8_bytes": [120, 195, 169]}], ids=["3.4", "3.5"])
def test_xgboost_category_names_of_each_version(content):
    assert _decode_categories({"offsets": [0, 1, 3], **content}) == ["x", "é"]


def test_lightgbm_keeps_real_category_values(tmp_path):
    frame = FRAME.assign(level=pd.Categorical(np.digitize(VALUE, [0, 1]) * 7, ordered=True), zone=FRAME["age"] % 3)
    data = lightgbm.Dataset(frame, VALUE, categorical_feature=["job", "grade", "zone"])
    booster = lightgbm.train(LIGHTGBM, data)
    booster.save_model(tmp_path / "model.txt")
    result = assert_converts(tmp_path, "model.txt", frame, booster.predict(frame))
    assert result.run["baseline"]["data"][0][2:4] == [frame["job"].mode()[0], frame["grade"].mode()[0]]
    assert result.run["engines"] == {"shapley-taylor": ["tree"]}


@pytest.mark.parametrize("file_format", ["cbm", "json"])
def test_catboost(tmp_path, file_format):
    model = CatBoostClassifier(**CATBOOST).fit(NUMBERS, np.digitize(VALUE, [0, 1]))
    model.save_model(str(tmp_path / "model"), format=file_format)
    assert_converts(tmp_path, "model", NUMBERS, model.predict_proba(NUMBERS))


def test_unnamed_model_gets_the_names_of_the_inputs(tmp_path):
    XGBRegressor(**XGBOOST).fit(NUMBERS.to_numpy(), VALUE).save_model(tmp_path / "model.json")
    assert "taken in the order" in run_convert(tmp_path, "model.json", NUMBERS).err
    assert explain(tmp_path / "model.onnx", FRAME.iloc[:9, ::-1], "mean").features == tuple(NUMBERS.columns)


def test_codes_instead_of_categories_are_refused(tmp_path):
    codes = FRAME.assign(grade=FRAME["grade"].cat.codes)
    lightgbm.train(LIGHTGBM, lightgbm.Dataset(FRAME, VALUE)).save_model(tmp_path / "model.txt")
    run_convert(tmp_path, "model.txt", codes).assert_usage_error("35, 10, 20", "not their codes")
    XGBRegressor(**XGBOOST).fit(FRAME, VALUE).save_model(tmp_path / "model.json")
    run_convert(tmp_path, "model.json", codes).assert_usage_error("'grade'", "unknown categories")


def test_mismatch_only_on_missing_values_writes_nothing(tmp_path, monkeypatch):
    export_trees = LightGBMModel.export_trees

    def export_without_missing_values(self):
        trees = export_trees(self)
        flags = np.zeros_like(trees.attributes["nodes_nodeids"])
        return Trees(trees.attributes | {"nodes_missing_value_tracks_true": flags}, trees.base_values)

    monkeypatch.setattr(LightGBMModel, "export_trees", export_without_missing_values)
    lightgbm.train(LIGHTGBM, lightgbm.Dataset(NUMBERS, VALUE)).save_model(tmp_path / "model.txt")
    run_convert(tmp_path, "model.txt", NUMBERS.dropna()).assert_usage_error("differs from the library")
    assert not (tmp_path / "model.onnx").exists()


def test_unconvertible_files(tmp_path):
    frame = FRAME[["age", "grade"]]
    CatBoostClassifier(**CATBOOST, cat_features=["grade"]).fit(frame, VALUE > 0).save_model(str(tmp_path / "model.cbm"))
    run_convert(tmp_path, "model.cbm").assert_usage_error("categorical", "explain()")
    (tmp_path / "model.pkl").write_bytes(pickle.dumps(XGBRegressor(**XGBOOST).fit(NUMBERS, VALUE)))
    run_convert(tmp_path, "model.pkl").assert_usage_error("A pickle is never loaded")
    (tmp_path / "model.json").write_text('{"learner": {"attributes"')
    run_convert(tmp_path, "model.json").assert_usage_error("xgboost can't load")
    run_convert(tmp_path, "absent.json").assert_usage_error("doesn't exist")


def test_without_the_extra(tmp_path, monkeypatch):
    model = XGBRegressor(**XGBOOST).fit(NUMBERS, VALUE)
    model.save_model(tmp_path / "model.json")
    monkeypatch.setitem(sys.modules, "onnxmltools", None)
    run_convert(tmp_path, "model.json").assert_usage_error('pip install ".[convert]"')
    result = explain(model, NUMBERS[:5], "median")
    assert 'pip install ".[convert]"' in result.run["conversion"]["reason"]
    np.testing.assert_allclose(result.predictions, model.predict(NUMBERS[:5]))

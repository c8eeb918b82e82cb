"""Fitted estimators as `model`, against their own libraries."""

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
import xgboost
from catboost import CatBoostClassifier, CatBoostRegressor
from lightgbm import LGBMClassifier, LGBMRegressor
from sklearn.compose import make_column_transformer
from sklearn.ensemble import HistGradientBoostingClassifier, RandomForestClassifier, RandomForestRegressor
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, OneHotEncoder, OrdinalEncoder, StandardScaler
from sklearn.svm import SVC, LinearSVC
from xgboost import XGBClassifier, XGBRegressor

from synergy_cli import Explainer, SynergyError, decompose, explain
from tests.support.estimators import CATBOOST, LIGHTGBM, XGBOOST, compute_synergies, create_frame

FRAME, VALUE = create_frame()
TEXT_FRAME = FRAME.astype({"job": "str", "grade": int})
NUMBERS = TEXT_FRAME.drop(columns="job")
COMPLETE = NUMBERS.fillna(0)
LABELS = {
    "value": VALUE,
    "count": np.round(np.exp(VALUE / 2)),
    "binary": VALUE > 0.5,
    "multi": np.digitize(VALUE, [0, 1]),
}
LABELS |= {"names": np.array(["no", "maybe", "yes"])[LABELS["multi"]], "fraction": 1 / (1 + np.exp(-VALUE))}


def create_pipeline(final, encoder=None, **options):
    numeric = make_pipeline(SimpleImputer(strategy="median"), StandardScaler())
    encoder = encoder or make_pipeline(SimpleImputer(strategy="most_frequent"), OneHotEncoder(handle_unknown="ignore"))
    branches = (numeric, ["age", "net income"]), (encoder, ["job"]), (OneHotEncoder(), ["grade"])
    return make_pipeline(make_column_transformer(*branches, **options), final)


def assert_equals_library(model, frame, is_converted, scale="margin", predict=None):
    """Compare all predictions, and every synergy of one row, on the output scale. `scale` is the default one."""
    predict = predict or getattr(model, "predict_proba", None) or model.predict
    target = str(model.classes_[-1]) if hasattr(model, "classes_") and len(model.classes_) else None

    def predict_target(table):
        return np.reshape(predict(table), (len(table), -1))[:, -1]

    result = explain(model, frame[:60], frame[70:71], method="synergy", order="all", scale="output", target=target)
    assert result.run["conversion"]["converted"] == is_converted, result.run["conversion"]["reason"]
    np.testing.assert_allclose(result.predictions, predict_target(frame[:60]), atol=2e-5)
    for names, expected in compute_synergies(predict_target, frame[3:4], frame[70:71]).items():
        assert result[3][names] == pytest.approx(expected, abs=5e-5)
    default = explain(model, frame[:20], "median")
    assert default[0].scale == scale and set(default.heads["status"]) == {"ok"}
    return default


@pytest.mark.parametrize(
    ("model", "label", "scale"),
    [
        (XGBRegressor(**XGBOOST), "value", "output"),
        (XGBRegressor(**XGBOOST, objective="reg:logistic"), "fraction", "margin"),
        (XGBRegressor(**XGBOOST, objective="count:poisson", rate_drop=0.5), "count", "margin"),
        (XGBClassifier(**XGBOOST, missing=30), "binary", "margin"),
        (XGBClassifier(**XGBOOST, objective="multi:softmax"), "multi", "margin"),
        (XGBClassifier(**XGBOOST, num_parallel_tree=2), "multi", "margin"),
        (LGBMRegressor(**LIGHTGBM, objective="mape"), "value", "output"),
        (LGBMRegressor(**LIGHTGBM, objective="tweedie"), "count", "margin"),
        (LGBMClassifier(**LIGHTGBM, sigmoid=0.7), "binary", "margin"),
        (LGBMClassifier(**LIGHTGBM, boosting_type="rf", subsample=0.7, subsample_freq=1), "binary", "margin"),
        (LGBMClassifier(**LIGHTGBM), "names", "margin"),
        (HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=5), "names", "margin"),
        (LGBMClassifier(**LIGHTGBM, objective="multiclassova"), "multi", "margin"),
    ],
    ids=lambda value: value if isinstance(value, str) else type(value).__name__,
)
def test_booster_with_native_categories(model, label, scale):
    result = assert_equals_library(model.fit(FRAME, LABELS[label]), FRAME, True, scale)
    assert result.features == tuple(FRAME.columns)


@pytest.mark.parametrize(
    ("model", "label", "is_converted", "scale"),
    [
        (CatBoostRegressor(**CATBOOST), "value", True, "output"),
        (CatBoostRegressor(**CATBOOST, loss_function="Poisson", nan_mode="Max"), "count", True, "margin"),
        (CatBoostClassifier(**CATBOOST), "binary", True, "margin"),
        (CatBoostClassifier(**CATBOOST), "names", True, "margin"),
        (CatBoostClassifier(**CATBOOST, grow_policy="Depthwise"), "binary", False, "margin"),
        (XGBClassifier(booster="gblinear", n_estimators=5, n_jobs=1), "binary", False, "margin"),
        (LGBMRegressor(**LIGHTGBM, zero_as_missing=True), "value", True, "output"),
        (LGBMRegressor(**LIGHTGBM, linear_tree=True), "value", False, "output"),
        (RandomForestRegressor(5, max_depth=4, random_state=0), "value", True, "output"),
        (HistGradientBoostingClassifier(max_iter=5), "binary", True, "margin"),
    ],
    ids=lambda value: value if isinstance(value, str | bool) else type(value).__name__,
)
def test_numbers_with_missing_values(model, label, is_converted, scale):
    assert_equals_library(model.fit(NUMBERS, LABELS[label]), NUMBERS, is_converted, scale)


@pytest.mark.parametrize(
    ("model", "label", "is_converted", "scale"),
    [
        (create_pipeline(LogisticRegression()), "names", True, "margin"),
        (create_pipeline(RandomForestClassifier(5, max_depth=5), OneHotEncoder()), "binary", True, "output"),
        (create_pipeline(XGBClassifier(**XGBOOST)), "binary", True, "margin"),
        (create_pipeline(XGBRegressor(**XGBOOST), sparse_threshold=1), "value", True, "output"),
        (create_pipeline(LGBMRegressor(**LIGHTGBM), OrdinalEncoder()), "value", True, "output"),
        (GridSearchCV(create_pipeline(LinearRegression()), {}, cv=2), "value", True, "output"),
        (create_pipeline(make_pipeline(FunctionTransformer(np.tanh), LogisticRegression())), "binary", False, "margin"),
        (create_pipeline(KNeighborsClassifier(weights="distance")), "names", False, "output"),
    ],
)
@pytest.mark.filterwarnings("ignore:X does not have valid feature names")
def test_pipeline_with_text_and_missing_values(model, label, is_converted, scale):
    result = assert_equals_library(model.fit(TEXT_FRAME, LABELS[label]), TEXT_FRAME, is_converted, scale)
    assert result.run["baseline"]["data"][0][3] in (10, 20, 35)


def test_catboost_categories_are_called_with_their_dtypes():
    frame = TEXT_FRAME.fillna({"job": " padded "}).astype({"job": "category"})
    model = CatBoostClassifier(**CATBOOST, cat_features=["job", "grade"]).fit(frame, LABELS["binary"])
    result = assert_equals_library(model, frame, False)
    assert result.run["unit"] == "log-odds" and result[0].target == "True"
    assert "categorical" in result.run["conversion"]["reason"]
    np.testing.assert_allclose(result.predictions, model.predict(frame[:20], prediction_type="RawFormulaVal"))


@pytest.mark.parametrize("classifier", [SVC(), LinearSVC()])
def test_classifier_without_probabilities_is_explained_on_its_decision_function(classifier):
    model = make_pipeline(StandardScaler(), classifier).fit(COMPLETE, LABELS["binary"])
    assert_equals_library(model, COMPLETE, True, "output", model.decision_function)


def test_thresholds_keep_their_float64_precision():
    times = 1.7e9 + np.arange(200.0)[:, None] * [1, -1]
    model = LGBMRegressor(**LIGHTGBM).fit(times, np.sin(np.arange(200) / 9))
    result = explain(model, times, "median")
    assert result.run["engines"] == {"shapley-taylor": ["tree"]}
    np.testing.assert_allclose(result.predictions, model.booster_.predict(times), atol=1e-6)


def test_xgboost_integer_and_boolean_columns_keep_their_thresholds():
    frame = pd.DataFrame({"age": FRAME["age"], "is_senior": FRAME["grade"] == 20})
    model = XGBRegressor(**XGBOOST, tree_method="exact").set_params(enable_categorical=False).fit(frame, VALUE)
    explainer, fractional = Explainer(model, frame[:9]), frame.assign(age=frame["age"] + 0.7)
    assert explainer.explain(frame).run["conversion"]["converted"]
    np.testing.assert_allclose(explainer.explain(fractional).predictions, model.predict(fractional), atol=1e-5)


def test_decompose_takes_an_unnamed_estimator_and_a_label_column():
    model = LinearRegression().fit(COMPLETE.to_numpy(), VALUE)
    assert decompose(model, COMPLETE.assign(y=VALUE), label="y").h2_total == pytest.approx(0, abs=1e-6)


def test_early_stopping_applies_to_the_estimator_and_not_to_its_booster():
    model = XGBRegressor(**XGBOOST, early_stopping_rounds=2)
    model.fit(FRAME, VALUE, eval_set=[(FRAME, -VALUE)], verbose=False)
    assert_equals_library(model, FRAME, True, "output")
    booster = model.get_booster()
    assert_equals_library(
        booster, FRAME, True, "output", lambda x: booster.predict(xgboost.DMatrix(x, enable_categorical=True))
    )


def test_columns_match_by_name_and_categories_by_value():
    model = LGBMRegressor(**LIGHTGBM).fit(FRAME, VALUE)
    reordered = FRAME.iloc[:, ::-1].assign(grade=FRAME["grade"].cat.reorder_categories([10, 20, 35]), key=1)
    polars_frame = pl.DataFrame(
        {name: column.to_numpy(object, na_value=None).tolist() for name, column in FRAME.items()}
    )
    for inputs in (reordered, TEXT_FRAME, polars_frame):
        np.testing.assert_allclose(explain(model, inputs, "mean").predictions, model.predict(FRAME), atol=1e-6)


def test_dropped_columns_are_no_features():
    frame = TEXT_FRAME.assign(name=[f"person {index}" for index in range(len(FRAME))])
    result = explain(create_pipeline(LinearRegression()).fit(frame, VALUE), frame[:5], "median", id="name")
    assert result.features == tuple(FRAME.columns) and result[4].id == "person 4"


def test_function_gets_the_frame_with_its_dtypes():
    frame = FRAME.assign(
        day=pd.date_range("2020", periods=len(FRAME)), note=pd.Series([" a", None, "NA"] * 100, dtype=object)
    )

    def predict(table):
        assert table.dtypes.equals(frame.dtypes)
        is_noted = (
            (table["note"] == " a") + 2 * table["note"].map(lambda value: value is None) + 4 * (table["note"] == "NA")
        )
        return table["day"].dt.day * table["grade"].cat.codes + is_noted * table["age"]

    result = explain(predict, frame[:9], frame[9:10])
    np.testing.assert_allclose(result.predictions, predict(frame[:9]))
    assert "conversion" not in result.run


def test_function_gets_a_polars_frame():
    frame = pl.DataFrame({"count": [1, 2, 3], "kind": pl.Series(["a", None, "b"], dtype=pl.Categorical)})

    def predict(table):
        assert table.schema == frame.schema
        return table["count"] * table["kind"].is_null()

    assert explain(predict, frame, frame[:1])[1]["count", "kind"] == 1


def test_model_proto_is_not_modified():
    path, inputs = "sample_models/wine/model.onnx", "sample_models/wine/inputs.csv"
    proto = onnx.load(path)
    result, expected = (explain(model, inputs, "median", rows="0:2") for model in (proto, path))
    assert np.array_equal(result.values, expected.values) and proto == onnx.load(path)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (LinearRegression(), "not fitted"),
        (XGBRegressor(), "not fitted"),
        (LGBMRegressor(), "not fitted"),
        (CatBoostRegressor(), "not fitted"),
        (LinearRegression, "Give a fitted instance"),
        (StandardScaler(), "has no `predict`"),
        (LinearRegression().fit(COMPLETE.assign(extra=1), VALUE), "has no column extra"),
        (LinearRegression().fit(COMPLETE, VALUE), "can't predict: Input X contains NaN"),
    ],
)
def test_bad_model(model, message):
    with pytest.raises(SynergyError, match=message):
        explain(model, NUMBERS, "median")

"""Rebuilds every sample model and its rows. `make sample-models` installs what this needs and runs it."""

import json
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import onnx
import onnx.parser
import pandas as pd
from onnxmltools import convert_xgboost
from onnxmltools.convert.common.data_types import FloatTensorType
from skl2onnx import to_onnx
from sklearn.datasets import load_breast_cancer, load_wine
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import PolynomialFeatures, StandardScaler
from xgboost import XGBRegressor

HERE = Path(__file__).parent

QUADRATIC = """
quadratic (double[N, 3] x) => (double[N, 1] y) <double a = {2}, double b = {-3}, double c = {-15}> {
    x1, x2, x3 = Split <axis = 1, num_outputs = 3> (x)
    first = Mul(a, x1)
    second = Mul(b, x2)
    pair = Mul(x1, x3)
    y = Sum(first, second, pair, c)
}"""
SINE = """
sine (double[N, 2] x) => (double[N, 1] y) <double a = {1}, double b = {2}, double c = {3}, double d = {4}> {
    x1, x2 = Split <axis = 1, num_outputs = 2> (x)
    bx1 = Mul(b, x1)
    first = Mul(bx1, x1)
    sine = Sin(x2)
    second = Mul(c, sine)
    dx1 = Mul(d, x1)
    square = Mul(x2, x2)
    pair = Mul(dx1, square)
    y = Sum(a, first, second, pair)
}"""


def save_model(model, names, path):
    onnx.helper.set_model_props(model, {"feature_names": json.dumps(list(names))})
    path.parent.mkdir(exist_ok=True)
    onnx.save(model, path)


def build_function(name, text, names):
    model = onnx.parser.parse_model('<ir_version: 9, opset_import: ["" : 18]>' + text)
    save_model(model, names, HERE / f"{name}.onnx")


def build_bike():
    hours = pd.read_csv(Path(find_spec("ISLP").origin).parent / "data/Bikeshare.csv")
    weather = ["clear", "cloudy/misty", "light rain/snow", "heavy rain/snow"]
    features = pd.DataFrame(
        {
            "month": pd.to_datetime(hours["day"].astype(str), format="%j").dt.month,
            "hour": hours["hr"],
            "weekday": hours["weekday"],
            "workingday": hours["workingday"],
            "weather": hours["weathersit"].map(weather.index),
            "temperature": (47 * hours["temp"] - 8).round(1),
            "humidity": (100 * hours["hum"]).round().astype(int),
            "wind": (67 * hours["windspeed"]).round().astype(int),
        }
    )
    train, test, rentals, held_out = train_test_split(features, hours["bikers"], test_size=500, random_state=0)
    model = XGBRegressor(n_estimators=80, max_depth=5, learning_rate=0.15).fit(train.to_numpy(), rentals)
    print(f"bike: R² {model.score(test.to_numpy(), held_out):.2f}")
    exported = convert_xgboost(model, "bike", initial_types=[("input", FloatTensorType([None, train.shape[1]]))])
    exported.graph.output[0].name = exported.graph.node[-1].output[0] = "rentals"
    save_model(exported, features.columns, HERE / "bike/model.onnx")
    test.sort_index().to_csv(HERE / "bike/inputs.csv", index=False)
    features.assign(rentals=hours["bikers"]).drop(test.index).to_csv(HERE / "bike/training.csv", index=False)


def build_classifier(name, data, labels, *steps):
    classes = np.array(labels)[data.target]
    train, test, known, held_out = train_test_split(data.data, classes, test_size=50, random_state=0)
    model = make_pipeline(*steps).fit(train.to_numpy(), known)
    print(f"{name}: accuracy {model.score(test.to_numpy(), held_out):.2f}")
    save_model(to_onnx(model, train.to_numpy(np.float32)[:1], name), train.columns, HERE / name / "model.onnx")
    test.to_csv(HERE / name / "inputs.csv", index=False)


if __name__ == "__main__":
    build_function("quadratic", QUADRATIC, ["x1", "x2", "x3"])
    build_function("sine", SINE, ["x1", "x2"])
    build_bike()
    build_classifier(
        "wine",
        load_wine(as_frame=True),
        ["cultivar 1", "cultivar 2", "cultivar 3"],
        StandardScaler(),
        PolynomialFeatures(interaction_only=True, include_bias=False),
        LogisticRegression(),
    )
    build_classifier(
        "tumour",
        load_breast_cancer(as_frame=True),
        ["malignant", "benign"],
        StandardScaler(),
        MLPClassifier((32, 32), activation="tanh", max_iter=1000, random_state=0),
    )

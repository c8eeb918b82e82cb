"""DIRECTORY: prints what shap and shapiq make of the models there, and loads and plots our shapiq files."""

import json
import sys
from itertools import combinations
from pathlib import Path

import matplotlib
import numpy as np
import onnxruntime as ort
import shap
import shapiq
from matplotlib import pyplot
from xgboost import XGBClassifier, XGBRegressor

KERNEL_OPTIONS = {"l1_reg": False, "silent": True}
matplotlib.use("agg")
directory = Path(sys.argv[1])
rows, baseline, background = (np.load(directory / f"{name}.npy") for name in ("rows", "baseline", "background"))
n = rows.shape[1]
session = ort.InferenceSession(directory / "network.onnx")
trees, grid_trees = XGBClassifier(), XGBRegressor()
trees.load_model(directory / "trees.json")
grid_trees.load_model(directory / "grid-trees.json")


def predict_probability(points):
    return session.run(None, {session.get_inputs()[0].name: points.astype(np.float32)})[0][:, 1].astype(float)


def predict_tree_probability(points):
    return trees.predict_proba(points)[:, 1].astype(float)


def list_by_set(values, order):
    return [values[members] for size in range(1, order + 1) for members in combinations(range(n), size)]


def run_shap():
    exact = shap.explainers.Exact(predict_probability, shap.maskers.Independent(background, len(background)))
    return {
        "Exact": exact(rows).values,
        "base_values": exact(rows).base_values,
        "Exact, interactions": exact(rows, interactions=True).values,
        "KernelExplainer": shap.KernelExplainer(predict_probability, background).shap_values(rows, **KERNEL_OPTIONS),
        "KernelExplainer, logit": shap.KernelExplainer(predict_tree_probability, baseline, link="logit").shap_values(
            rows, **KERNEL_OPTIONS
        ),
        "KernelExplainer, logit, background": shap.KernelExplainer(
            predict_tree_probability, background, link="logit"
        ).shap_values(rows, **KERNEL_OPTIONS),
        "TreeExplainer": shap.TreeExplainer(trees, background).shap_values(rows),
        "TreeExplainer, interactions": shap.TreeExplainer(grid_trees).shap_interaction_values(rows),
        "TreeExplainer, probability": shap.TreeExplainer(trees, background, model_output="probability").shap_values(
            rows
        ),
        "TreeExplainer, no data": shap.TreeExplainer(trees).shap_values(rows),
    }


def run_shapiq():
    def build_game(row):
        return lambda masks: predict_probability(np.where(masks, row, baseline))

    results = {}
    for index in ("SV", "Moebius", "STII", "FSII", "SII", "k-SII", "BII", "FBII"):
        order = 1 if index == "SV" else 3
        values = [shapiq.ExactComputer(build_game(row), n_players=n)(index, order) for row in rows]
        results[index] = [list_by_set(one, order) for one in values]
        results[f"{index}, empty set"] = [one[()] for one in values]
    for imputer, data in (("baseline", baseline), ("marginal", background)):
        explainer = shapiq.TabularExplainer(predict_probability, data, imputer=imputer, index="k-SII", max_order=2)
        results[f"TabularExplainer, {imputer}"] = [list_by_set(explainer.explain(row, budget=2**n), 2) for row in rows]
    return results


def load_and_plot(path):
    values, names = shapiq.InteractionValues.load(path), json.loads(path.read_text())["features"]
    plots = [values.plot_force, values.plot_waterfall, values.plot_stacked_bar]
    if values.max_order > 1:
        plots += [values.plot_network, values.plot_upset]
    for plot in plots:
        plot(feature_names=names, show=False)
        pyplot.gcf().canvas.draw()
        pyplot.close("all")
    return [values[()], *list_by_set(values, values.max_order)]


results = (
    run_shap() | run_shapiq() | {"loaded": [load_and_plot(path) for path in sorted(directory.glob("shapiq/*.json"))]}
)
print(json.dumps({name: np.concatenate([np.ravel(one) for one in rows]).tolist() for name, rows in results.items()}))

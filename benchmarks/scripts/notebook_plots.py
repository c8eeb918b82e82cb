"""Draws converted results with shap and shapiq, and prints how far `to_shap` is from shap's own values."""

import json
import tempfile

import matplotlib
import numpy as np
import pandas as pd
import shap
import shapiq
from lightgbm import LGBMClassifier
from matplotlib import pyplot

from synergy_cli import explain, read_result

matplotlib.use("agg")
rng = np.random.default_rng(0)
numbers = pd.DataFrame(rng.normal(size=(300, 4)), columns=["age", "income", "debt", "tenure"])
mixed = numbers.assign(
    job=pd.Categorical(rng.choice(["clerk", "nurse", None], 300)), debt=numbers["debt"].clip(-1).replace(-1, np.nan)
)
label = (numbers["age"] * numbers["income"] + (mixed["job"] == "nurse") + numbers["debt"] > 0.5).to_numpy()


def draw_plot(name, plot, *arguments, **keys):
    plot(*arguments, **keys, show=False)
    pyplot.savefig(f"notebook-{name}.png", bbox_inches="tight")
    pyplot.close("all")


def draw_plots(result):
    explanation, values = result.to_shap(), result.to_shapiq()
    assert np.allclose(explanation.base_values + explanation.values.sum(axis=1), result.predictions, atol=1e-5)
    assert isinstance(values[0], shapiq.InteractionValues) and values[3][0, 1] == result[3]["age", "income"]
    draw_plot("waterfall", shap.plots.waterfall, explanation[0])
    draw_plot("waterfall", shap.plots.waterfall, result.to_shap(row=3))
    draw_plot("beeswarm", shap.plots.beeswarm, explanation)
    draw_plot("bar", shap.plots.bar, explanation)
    draw_plot("scatter", shap.plots.scatter, explanation[:, "age"])
    draw_plot("scatter", shap.plots.scatter, explanation[:, result.features[-1]], color=explanation)
    draw_plot("network", shapiq.network_plot, result.to_shapiq(row=3), feature_names=list(result.features))


with tempfile.TemporaryDirectory() as directory:
    for frame in (numbers, mixed):
        model = LGBMClassifier(n_estimators=30, verbose=-1, n_jobs=1).fit(frame, label)
        frame.to_csv(f"{directory}/rows.csv", index=False)
        explain(model, f"{directory}/rows.csv", frame[:20], out=f"{directory}/result.parquet")
        draw_plots(read_result(f"{directory}/result.parquet"))
        draw_plots(explain(model, frame, frame[:20]))

model = LGBMClassifier(n_estimators=30, verbose=-1, n_jobs=1).fit(numbers, label)
expected = shap.TreeExplainer(model, numbers[:20])(numbers).values
actual = explain(model, numbers, numbers[:20]).to_shap().values
print(json.dumps({"difference": abs(actual - expected).max() / abs(expected).max()}))

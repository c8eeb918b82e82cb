"""Stored results of small polynomials, whose synergies are their monomials."""

import numpy as np
import polars as pl

from synergy_cli import explain
from tests.support import models
from tests.support.command import synergy

TERMS = {(1, 0, 0): 2.0, (0, 1, 0): -3.0, (1, 0, 1): 1.5}
"""2·x1 − 3·x2 + 1.5·x1·x3"""


def run_as_json(*arguments):
    completed = synergy(*arguments, format="json")
    assert completed.code != 2, completed.err
    return completed.json


def index_by_set(entry, key):
    return {" ".join(sorted(item["features"])): item[key] for item in entry["sets"]}


def make_table(rows=40, columns=3, seed=0):
    values = np.random.default_rng(seed).normal(0.5, 1, (columns, rows)).round(3)
    return pl.DataFrame({"key": [f"k{row}" for row in range(rows)]} | {f"x{i + 1}": v for i, v in enumerate(values)})


def store_result(out, model=TERMS, inputs="rows.csv", baseline="zeros", **keys):
    """Explain into `out`, in the working directory. `model` is a polynomial's terms, a graph or a function."""
    if isinstance(model, dict):
        model = models.build_polynomial(model)
    if not callable(model):
        model = models.save_model(model, f"{out.replace('/', '-')}.onnx")
    return explain(model, inputs, baseline, out=out, **{"id": "key", "jobs": 1} | keys)


def make_classifier(seed=0):
    return models.build_network(models.draw_layers([3, 8, 3], seed), link="Softmax", names=["x1", "x2", "x3"])

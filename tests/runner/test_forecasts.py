"""A dry run's "at most" holds for the run that follows."""

import numpy as np
import pytest

from tests.support import models
from tests.support.command import synergy


@pytest.mark.parametrize("activation", ["Tanh", "Relu"])
@pytest.mark.parametrize(
    "keys",
    [
        {"method": "integrated-gradients", "tolerance": 1e-6},
        {"method": "integrated-hessian"},
        {"method": "integrated-hessian", "budget": 900},
        {"method": "sum-of-powers", "budget": 3000},
        {"method": "shapley-taylor"},
        {"engine": "sampled", "budget": 100},
    ],
)
def test_no_row_exceeds_the_call_limit(tmp_path, activation, keys):
    model = models.save_model(models.build_network(models.draw_layers([8, 12, 12, 1]), activation), tmp_path / "m.onnx")
    rows = 6 * np.random.default_rng(0).normal(size=(3, 8))
    keys = {"model": model, "inputs": rows.tolist(), "baseline": "zeros", "format": "json", **keys}
    [stage] = synergy("run", dry_run=True, **keys).json["stages"]
    calls = [explanation["model_calls"] for explanation in synergy("run", **keys).json["explanations"]]
    assert 0 < max(calls) <= stage["most_calls_per_row"]

"""Gradients for many classes: their values, and how many backward passes they take."""

import numpy as np
import pytest

from synergy_cli import explain
from synergy_cli.model.autodiff.compiled_graph import CompiledGraph
from tests.support import models

HEADS = {
    "gemm": [models.node("Gemm", ["h", "w", "b"], ["y"])],
    "scaled and transposed": [models.node("Gemm", ["h", "half_transposed", "b"], ["y"], transB=1, alpha=2.0)],
    "matmul": [models.node("MatMul", ["h", "w"], ["z"]), models.node("Add", ["b", "z"], ["y"])],
}


@pytest.mark.parametrize("head", HEADS)
def test_the_passes_do_not_grow_with_the_classes(head, tmp_path, monkeypatch):
    run, calls, call_counts = CompiledGraph.run, [], []
    monkeypatch.setattr(CompiledGraph, "run", lambda *arguments: calls.append(1) or run(*arguments))
    row = np.array([1.0, -2, 0.5])
    for class_count in (40, 400):
        [(w, b)] = models.draw_layers([3, class_count], dtype=np.float64)
        tensors = [
            [models.make_tensor_info(name, [None, width], np.float64)] for name, width in (("x", 3), ("y", class_count))
        ]
        nodes, weights = (
            [models.node("Mul", ["x", "x"], ["h"]), *HEADS[head]],
            {"w": w, "b": b, "half_transposed": w.T / 2},
        )
        model = models.save_model(models.build_model(nodes, *tensors, weights), tmp_path / f"{class_count}.onnx")
        result = explain(model, [row], "zeros", method="integrated-gradients", target="all", jobs=1)
        assert result[0].details["derivatives"].startswith("graph")
        np.testing.assert_allclose(result.values, row**2 * w.T, rtol=1e-9)
        call_counts.append(len(calls) - sum(call_counts))
    assert call_counts[1] == call_counts[0]

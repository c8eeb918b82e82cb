"""A new engine is one class and one registry line, as docs/architecture.md says."""

import numpy as np

from synergy_cli import explain
from synergy_cli.core import subsets
from synergy_cli.core.estimate import InteractionEstimate
from synergy_cli.engines.base import CostEstimate, Engine
from synergy_cli.engines.registry import ENGINES
from synergy_cli.methods.base import BinaryMethod
from tests.support.command import QUADRATIC, synergy


class MainEffectEngine(Engine):
    """Computes `synergy` at order 1, from n + 2 coalitions."""

    name = "main-effects"
    reason = "main effects need only single features"

    def supports_rows(self, inputs, method_order):
        return np.full(len(inputs), (method_order.method.name, method_order.order) == ("synergy", 1))

    def get_unsupported_reason(self, row, method_order):
        return "It computes only `method: synergy` at order 1."

    def estimate_cost(self, inputs, method_orders):
        calls = np.full(len(inputs), inputs.feature_count + 2.0)
        return CostEstimate(calls, calls * self.model.cost.flops, 0)

    def estimate(self, inputs, method_orders, targets):
        row_count, count = len(inputs), inputs.feature_count
        singletons = subsets.to_masks(subsets.list_subsets(count, 1), count)
        masks = np.vstack([singletons, np.zeros(count, bool), np.ones(count, bool)])[None]
        scores = self.model.create_game(inputs, targets).evaluate_coalitions(np.arange(row_count), masks)
        values = scores[..., :-2] - scores[..., -2:-1]
        calls, is_converged = np.full(row_count, count + 2), np.ones(row_count, bool)
        return [InteractionEstimate(values, 0 * values, scores[..., -1], scores[..., -2], calls, is_converged)]


def test_a_registered_engine_runs_and_reports_its_limits(monkeypatch):
    monkeypatch.setitem(ENGINES, "main-effects", (BinaryMethod, f"{__name__}:MainEffectEngine"))
    result = explain(QUADRATIC, [[1, 1, 1]], "zeros", method="synergy", order=1, engine="main-effects")
    assert (result[0].engine, result.values.tolist(), result[0].residual) == ("main-effects", [[2, -3, 0]], 1)
    command = synergy("run", model=QUADRATIC, inputs="1,1,1", baseline="zeros", engine="main-effects")
    assert command.assert_usage_error("only `method: synergy` at order 1")

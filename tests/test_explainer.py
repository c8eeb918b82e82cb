"""An Explainer gives what `explain()` does, without loading or planning again."""

import copy

import numpy as np
import pandas as pd
import pytest
from lightgbm import LGBMRegressor
from sklearn.base import BaseEstimator
from sklearn.ensemble import GradientBoostingRegressor

from synergy_cli import Explainer, SynergyError, explain, read_result
from synergy_cli.runner import job
from synergy_cli.runner.runner import Runner
from tests.support.command import ROOT
from tests.support.estimators import LIGHTGBM, create_frame
from tests.support.media import save_text_model, save_tokenizer

MODEL, INPUTS = ROOT / "sample_models/wine/model.onnx", ROOT / "sample_models/wine/inputs.csv"
WINES = pd.read_csv(INPUTS)
FRAME, VALUE = create_frame()


@pytest.mark.parametrize(
    "baseline", [WINES[:1], WINES[:3], WINES.median(), "zeros"], ids=["row", "rows", "series", "zeros"]
)
def test_calls_equal_explain_and_plan_nothing(baseline, monkeypatch):
    expected = explain(MODEL, WINES[5:9], baseline)
    explainer = Explainer(MODEL, baseline)
    first = explainer.explain(WINES[5:9])
    assert first.run == expected.run and first.to_frame().equals(expected.to_frame())
    for name in ("load_model", "create_planner"):
        monkeypatch.setattr(job, name, None)
    for inputs, keys in ((WINES[7:8], {}), (WINES.iloc[7], {}), (WINES.to_numpy()[7], {}), (INPUTS, {"rows": 7})):
        result = explainer.explain(inputs, **keys)
        assert result.features == expected.features
        np.testing.assert_allclose(result.values, expected.values[2:3], atol=1e-5)
    assert first.run["inputs"] == expected.run["inputs"] != result.run["inputs"]


def test_statistic_comes_from_the_constructor(tmp_path):
    model = LGBMRegressor(**LIGHTGBM).fit(FRAME, VALUE)
    explainer, expected = Explainer(model, "median", inputs=FRAME), explain(model, FRAME, "median")
    np.testing.assert_allclose(
        explainer.explain(FRAME[9:10], out=tmp_path / "a.json").values, expected.values[9:10], atol=1e-12
    )
    assert np.array_equal(explainer.explain().values, expected.values)
    assert np.array_equal(explainer.explain().values, expected.values)
    assert len(read_result(tmp_path / "a.json")) == 1
    with pytest.raises(SynergyError, match="as `inputs`"):
        Explainer(model, "median")


def test_single_row_of_trees_equals_the_general_path(monkeypatch):
    numbers = FRAME[["age", "net income"]].to_numpy()
    model, keys = LGBMRegressor(**LIGHTGBM).fit(numbers, VALUE), {"checks": [{"max_abs": 1e-9}], "total": True}
    expected, explainer = explain(model, numbers[3:4], numbers[:2], **keys), Explainer(model, numbers[:2], **keys)
    monkeypatch.setattr(Runner, "open_batches", None)
    result = explainer.explain(buffer := numbers[3:4].copy())
    buffer[:] = 0
    frame = pd.DataFrame(numbers[3:4])
    from_frame, digest = explainer.explain(frame), explainer.explain(frame).run["inputs"]
    frame.iloc[0, 0] = 0
    assert from_frame.run["inputs"] == digest
    for actual in (copy.deepcopy(result), result):
        assert (actual.run, actual.checks) == (expected.run, expected.checks) and actual.checks[0]["status"] == "failed"
        assert actual.heads.equals(expected.heads) and actual.to_frame().equals(expected.to_frame())


def test_row_at_the_baseline_has_zero_values():
    assert not Explainer(MODEL, WINES[:1]).explain(WINES[:1]).values.any()


def test_new_rows_that_the_graph_gets_wrong_switch_to_the_estimator():
    class CappedSearch(BaseEstimator):
        def fit(self):
            self.best_estimator_ = GradientBoostingRegressor(n_estimators=5).fit(FRAME[["age"]], VALUE)
            return self

        def predict(self, table):
            return np.where(table["age"] > 100, -1, self.best_estimator_.predict(table))

    explainer = Explainer(CappedSearch().fit(), FRAME[["age"]][:5], order=1)
    before = explainer.explain(FRAME[5:9])
    after = explainer.explain(FRAME[5:9].assign(age=120))
    assert before.run["conversion"]["converted"] and not after.run["conversion"]["converted"]
    assert after.predictions.tolist() == [-1] * 4


def test_texts(tmp_path):
    tokenizer = save_tokenizer(tmp_path / "tokenizer.json")
    keys = {"model": save_text_model(tmp_path / "model.onnx"), "tokenizer": tokenizer, "baseline": "mask", "target": 1}
    explainer = Explainer(**keys)
    for text in ("not good", "the film was bad"):
        assert np.array_equal(explainer.explain(text=text)[0].values, explain(**keys, text=text)[0].values)


def test_errors():
    with pytest.raises(SynergyError, match="only 13 features"):
        Explainer(MODEL, WINES[:1], order=99)
    with pytest.raises(SynergyError, match="doesn't exist"):
        Explainer("absent.onnx", "zeros")
    explainer = Explainer(MODEL, "zeros")
    for inputs, keys, message in (
        (None, {}, "No inputs"),
        (WINES, {"order": 1}, "one call"),
        (WINES, {"rows": "x"}, "rows"),
    ):
        with pytest.raises(SynergyError, match=message):
            explainer.explain(inputs, **keys)
    explainer.explain(WINES[:1])
    with pytest.raises(SynergyError, match="no column alcohol"):
        explainer.explain(WINES[:1].drop(columns="alcohol"))

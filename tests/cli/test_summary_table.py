"""The layout of `synergy summary` on a narrow terminal."""

import re

from synergy_cli import explain
from synergy_cli.cli import display
from tests.support.command import synergy

METHODS = ["shapley-taylor", "augmented-recursive-shapley", "recursive-shapley", "faith-shap", "shapley-interaction"]


def test_one_row_keeps_signs_and_method_names(tmp_path, monkeypatch):
    monkeypatch.setattr(display, "REDIRECTED_WIDTH", 60)
    path = tmp_path / "result.csv"
    explain(lambda x: x[:, 0] - x[:, 0] * x[:, 1], [[2, 3]], "zeros", features=["a", "b"], method=METHODS, out=path)
    table = synergy("summary", path).out.split("\n\n", 1)[1]
    assert max(map(len, table.splitlines()[:-1])) <= 60
    assert [word for word in table.split() if word in METHODS] == METHODS
    assert " ".join(re.findall(r"a × b +(.*)", table)).split() == ["-6.000", "-6.000", "-3.000", "-6.000", "-6.000"]

"""A new input kind is one package and one registry line, as docs/architecture.md says."""

import sys
from types import SimpleNamespace

from synergy_cli import explain
from synergy_cli.data import registry
from synergy_cli.data.tabular.dataset import open_dataset
from tests.support.command import QUADRATIC


def open_digits(spec, file):
    """Each digit of `inputs`, such as "digits:123", is a feature."""
    return open_dataset(spec.model_copy(update={"inputs": [list(map(int, spec.inputs[-3:]))]}), file)


def test_a_registered_input_kind_opens_its_inputs(monkeypatch):
    monkeypatch.setitem(sys.modules, "digits.dataset", SimpleNamespace(open_dataset=open_digits))
    kind = registry.InputKind("digits", "digits", lambda spec: "digits:" in str(spec.inputs), (), "Use digits:")
    monkeypatch.setattr(registry, "INPUT_KINDS", [kind, *registry.INPUT_KINDS])
    assert explain(QUADRATIC, "digits:123", "zeros")[0]["x1", "x3"] == 3

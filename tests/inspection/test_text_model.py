import json

import pytest

from tests.support.command import synergy
from tests.support.language import save_transformer
from tests.support.media import save_text_model, save_tokenizer

KINDS = [
    ("generation", "language model", "answer"),
    ("embedding", "embedding model", "cosine"),
    ("tagging", "tagger", "token"),
    ("answering", "question answering model", "token"),
]


@pytest.mark.parametrize(("task", "kind", "score"), KINDS)
def test_inspect_proposes_the_score(tmp_path, task, kind, score):
    model = save_transformer(tmp_path, task, has_cache=task == "generation")
    summary = synergy("inspect", model, format="json").json
    assert (summary["kind"], summary["score"], summary["text"]["batched"]) == (kind, score, True)
    assert summary["text"].get("reuses_prefixes") == (True if task == "generation" else None)
    assert not any("targets" in output for output in summary["outputs"])
    assert f"--score {score}" in synergy("inspect", model).out


@pytest.mark.parametrize(("task", "kind", "score"), KINDS)
def test_init_writes_a_spec_that_runs(tmp_path, task, kind, score):
    model = save_transformer(tmp_path / "model", task)
    assert synergy("init", model, out=tmp_path / "spec.yaml").code == 0
    result = synergy("run", tmp_path / "spec.yaml", format="json", method="synergy")
    assert (result.code, result.json["run"]["spec"]["score"]) == (0, score)


def test_init_keeps_the_inputs_and_the_template(tmp_path):
    (tmp_path / "rows.csv").write_text("id,doc,reply\n1,the film, good\n")
    flags = {"inputs": tmp_path / "rows.csv", "id": "id", "answer_column": "reply", "template": "Q: {doc} A:"}
    model = save_transformer(tmp_path / "model", "generation")
    assert synergy("init", model, **flags, out=tmp_path / "spec.yaml").code == 0
    direct = synergy("run", model=model, **flags, baseline="remove")
    assert (direct.code, direct.out) == (0, synergy("run", tmp_path / "spec.yaml").out)


def test_a_classifiers_directory_names_its_classes(tmp_path):
    save_text_model(tmp_path / "model.onnx")
    save_tokenizer(tmp_path / "tokenizer.json")
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "no", "1": "yes"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    summary = synergy("inspect", tmp_path, format="json").json
    assert (summary["kind"], summary["score"], summary["outputs"][0]["targets"]) == ("classifier", None, ["no", "yes"])
    assert {"target: yes", "baseline: mask"} <= set(synergy("init", tmp_path).out.splitlines())

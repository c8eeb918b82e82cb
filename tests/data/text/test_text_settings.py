"""Model inputs against the tokenizers library's own padding and truncation."""

import json

import numpy as np
import pytest
from tokenizers import Tokenizer, models, processors

from synergy_cli import explain
from synergy_cli.core.errors import SynergyError
from tests.support import brute_force
from tests.support.command import synergy
from tests.support.media import (
    MASK,
    PAD,
    POSITION_EMBEDDINGS,
    READOUT,
    TYPE_EMBEDDINGS,
    UNK,
    WORD_EMBEDDINGS,
    save_text_model,
    save_tokenizer,
)
from tests.support.models import build_model, make_tensor_info, node, save_model

TEXT = "the film was bad"


def create_model(path, length, names=("attention_mask", "token_type_ids", "position_ids")):
    """Reads each input at every token, padding included, and weights each token by its index."""
    tables = {
        "input_ids": WORD_EMBEDDINGS,
        "attention_mask": -TYPE_EMBEDDINGS,
        "token_type_ids": TYPE_EMBEDDINGS,
        "position_ids": POSITION_EMBEDDINGS,
    }
    names = ("input_ids", *names)
    nodes = [
        *(node("Gather", [f"{name}_table", name], [f"{name}_vectors"]) for name in names),
        node("Sum", [f"{name}_vectors" for name in names], ["embedded"]),
        node("CumSum", ["embedded", "axis"], ["prefix_sums"]),
        node("Sin", ["prefix_sums"], ["active"]),
        node("ReduceSum", ["active", "axes"], ["pooled"], keepdims=0),
        node("MatMul", ["pooled", "readout"], ["score"]),
    ]
    weights = {f"{name}_table": tables[name].astype(np.float32) for name in names}
    weights |= {"axis": 1, "axes": [1], "readout": READOUT[:, :1].astype(np.float32)}
    inputs = [make_tensor_info(name, [None, length], np.int64) for name in names]
    save_model(build_model(nodes, inputs, [make_tensor_info("score", [None, 1])], weights), path)

    def compute_score(encoding, positions=None):
        columns = (encoding.ids, encoding.attention_mask, encoding.type_ids, positions)
        vectors = [table[ids] for (name, table), ids in zip(tables.items(), columns, strict=True) if name in names]
        return np.sin(sum(vectors).cumsum(axis=0)).sum(axis=0) @ READOUT[:, 0]

    return compute_score


@pytest.fixture
def library(tmp_path):
    return Tokenizer.from_file(save_tokenizer(tmp_path / "tokenizer.json"))


def explain_text(directory, library=None, files=None, **options):
    if library:
        library.save(str(directory / "tokenizer.json"))
    for name, content in (files or {}).items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    options = {"text": TEXT, "baseline": "mask"} | options
    [explanation] = explain(directory / "model.onnx", tokenizer=directory, **options)
    return explanation


@pytest.mark.parametrize("baseline", ["mask", "remove"])
@pytest.mark.parametrize("length", [None, 8])
def test_left_padding_against_brute_force(tmp_path, library, length, baseline):
    compute_score = create_model(tmp_path / "model.onnx", length)
    library.add_special_tokens(["[MASK]"])
    library.enable_padding(direction="left", length=7, pad_to_multiple_of=4, pad_id=UNK, pad_type_id=1)

    def evaluate_coalition(present):
        replacement = "[MASK]" if baseline == "mask" else ""
        words = [word if index in present else replacement for index, word in enumerate(TEXT.split())]
        encoding = library.encode(" ".join(words))
        return compute_score(encoding, np.maximum(np.cumsum(encoding.attention_mask) - 1, 0))

    expected = brute_force.distribute_synergies(
        brute_force.compute_synergies(evaluate_coalition, 4), "shapley-taylor", 2, 4
    )
    assert explain_text(tmp_path, library, baseline=baseline).values == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    ("files", "saved_side", "expected"),
    [
        ({"tokenizer_config": {"padding_side": "left"}}, "right", {"direction": "left"}),
        ({"tokenizer_config": {"padding_side": "right"}}, "left", {}),
        ({"tokenizer_config": {"tokenizer_class": "LlamaTokenizerFast"}}, None, {"direction": "left"}),
        ({"tokenizer_config": {"tokenizer_class": "LlamaTokenizer"}}, "right", {}),
        ({"config": {"model_type": "gemma"}}, None, {"direction": "left"}),
        ({"config": {"pad_token_id": UNK}}, None, {"pad_id": UNK}),
        ({"special_tokens_map": {"pad_token": {"content": "[MASK]"}}}, "right", {"pad_id": MASK}),
    ],
)
def test_precedence_of_padding_settings(tmp_path, library, files, saved_side, expected):
    compute_score = create_model(tmp_path / "model.onnx", 9, names=())
    if saved_side:
        library.enable_padding(direction=saved_side)
    actual = explain_text(tmp_path, library, files).prediction
    library.enable_padding(length=9, **expected)
    assert actual == pytest.approx(compute_score(library.encode(TEXT)), abs=1e-4)


def test_a_model_without_a_mask_gets_the_tokenizers_fixed_padding(tmp_path, library):
    compute_score = create_model(tmp_path / "model.onnx", None, names=())
    library.enable_padding(length=10)
    expected = compute_score(library.encode(TEXT))
    assert explain_text(tmp_path, library).prediction == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "files",
    [{"config": {"model_type": "xlm-roberta"}}, {"tokenizer_config": {"tokenizer_class": "MPNetTokenizer"}}],
)
def test_roberta_positions_start_after_the_pad_id(tmp_path, library, files):
    compute_score = create_model(tmp_path / "model.onnx", 8)
    library.enable_padding(length=8, pad_id=1)
    expected = compute_score(library.encode(TEXT), [2, 3, 4, 5, 6, 7, 1, 1])
    assert explain_text(tmp_path, library, files).prediction == pytest.approx(expected, abs=1e-4)


def test_offset_positions_shorten_the_limit(tmp_path, library):
    create_model(tmp_path / "model.onnx", None)
    library.post_processor = processors.RobertaProcessing(("[SEP]", 3), ("[CLS]", 2))
    explanation = explain_text(tmp_path, library, text="bad " * 22)
    assert f"limit of {len(POSITION_EMBEDDINGS) - PAD - 1} tokens" in explanation.message


@pytest.mark.parametrize("in_config", [False, True])
def test_left_truncation_keeps_the_end(tmp_path, library, in_config, caplog):
    compute_score = create_model(tmp_path / "model.onnx", None, names=())
    library.enable_truncation(4, direction="right" if in_config else "left")
    files = {"tokenizer_config": {"truncation_side": "left"} if in_config else {}}
    explanation = explain_text(tmp_path, library, files, text="good " * 500 + TEXT, truncate=True)
    assert explanation.features == ("was", "bad")
    assert explanation.prediction == pytest.approx(compute_score(library.encode("was bad")), abs=1e-4)
    assert "its last 4 tokens" in caplog.text


def test_a_pair_is_truncated_by_the_saved_strategy(tmp_path, library):
    create_model(tmp_path / "model.onnx", None)
    library.enable_truncation(8, strategy="only_second")
    options = {"text": None, "text_column": ["a", "b"], "truncate": True}
    explanation = explain_text(tmp_path, library, inputs=[{"a": TEXT, "b": "not good"}], **options)
    assert explanation.features == (*TEXT.split(), "not")
    assert "only_second" in explain_text(tmp_path, inputs=[{"a": "bad " * 9, "b": "good"}], **options).message


def test_the_class_overrides_the_normalizer(tmp_path, library):
    compute_score = create_model(tmp_path / "model.onnx", None, names=())
    files = {"tokenizer_config": {"tokenizer_class": "BertTokenizer", "do_lower_case": False}}
    actual = explain_text(tmp_path, library, files, text="BAD film").prediction
    assert actual == pytest.approx(compute_score(library.encode("unknown film")), abs=1e-4)


def test_removal_pads_on_the_side_that_changes_nothing(tmp_path, library):
    save_text_model(tmp_path / "model.onnx")  # its positions are indices, so left padding would shift them
    right = explain_text(tmp_path, baseline="remove", target=1)
    left = explain_text(tmp_path, None, {"tokenizer_config": {"padding_side": "left"}}, baseline="remove", target=1)
    assert left.values == pytest.approx(right.values)


def test_unsupported_settings_are_rejected_by_name(tmp_path, library):
    create_model(tmp_path / "model.onnx", None, names=("position_ids",))
    library.enable_padding(pad_to_multiple_of=8)
    fairseq = Tokenizer(models.WordLevel({"<s>": 0, "<pad>": 1, "<mask>": 2}, "<mask>"))
    for invalid_tokenizer, files, message in [
        (library, {}, "pad_to_multiple_of is 8"),
        (Tokenizer(models.BPE({"a": 0}, [], dropout=0.1)), {}, "dropout"),
        (fairseq, {}, "model_type"),
        (library, {"tokenizer_config": {"padding_side": "both"}}, "padding_side is 'both'"),
    ]:
        with pytest.raises(SynergyError, match=message):
            explain_text(tmp_path, invalid_tokenizer, files)


def test_an_error_suggests_only_baselines_that_the_tokenizer_has(tmp_path):
    save_text_model(tmp_path / "model.onnx", length=8)
    only_unknown = Tokenizer(models.WordLevel({"<unk>": 0, "bad": 1}, "<unk>"))
    options = {"text": "bad", "method": "integrated-gradients", "target": 1}
    with pytest.raises(SynergyError, match=r"set `baseline` to unk\.$"):
        explain_text(tmp_path, only_unknown, baseline="remove", **options)
    with pytest.raises(SynergyError, match=r"one of: unk\.$"):
        explain_text(tmp_path, baseline="mask", **options)
    assert explain_text(tmp_path, baseline="unk", **options).status == "ok"


@pytest.mark.parametrize("length", [None, 16])
def test_inspect_offers_gradient_methods_for_texts(tmp_path, length):
    model = save_text_model(tmp_path / "model.onnx", length)
    [output] = synergy("inspect", model, format="json").json["outputs"]
    assert output["takes_text"]
    assert output["methods"]["shapley-taylor"] == "exact"
    assert output["methods"]["integrated-hessian"] == output["methods"]["sum-of-powers"] == "path"
    assert "no gradient" not in synergy("inspect", model).out

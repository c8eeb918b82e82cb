import json

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from synergy_cli import explain
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.core.inputs import FIXED
from synergy_cli.data.text.encoder import TextEncoder
from synergy_cli.data.text.tokenizer import TextTokenizer
from synergy_cli.spec.schema import Spec
from tests.support.language import TOKENIZER
from tests.support.media import (
    CLS,
    SEP,
    VOCABULARY,
    WORD_EMBEDDINGS,
    compute_text_scores,
    save_text_model,
    save_tokenizer,
)


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    TOKENIZER.save(str(path := tmp_path_factory.mktemp("tokenizer") / "tokenizer.json"))
    return TextTokenizer(path)


def list_feature_texts(tokenizer, *texts, **keys):
    """Return feature → the text of its tokens, with None for the fixed tokens."""
    row = TextEncoder(Spec(model="", baseline="", **keys), tokenizer, 200).encode_row(texts)
    names = dict(enumerate(row.features)) | {FIXED: None}
    return {name: TOKENIZER.decode(row.ids[row.feature_index == index].tolist()) for index, name in names.items()}


@pytest.mark.parametrize(
    ("text", "keys", "expected"),
    [
        (
            "Dr. Lee paid 3.5 dollars. Bad!\n\nBad!",
            {"split": "sentences"},
            {"Dr. Lee paid 3.5 dollars.": "Dr. Lee paid 3.5 dollars.", "Bad!": " Bad!\n\n", "Bad!#2": "Bad!", None: ""},
        ),
        ("\na b\r\n\n c. d\n", {"split": "lines"}, {"a b": "\na b\r\n\n", "c. d": " c. d\n", None: ""}),
        ("not bad", {"template": "Q: {} A:"}, {"not": " not", "bad": " bad", None: "Q: A:"}),
        ("no", {"template": "{text}, {text}"}, {"no": "no no", None: ","}),
        (
            "New York is new, New  York",
            {"groups": {"is": ["New York"]}, "fixed": [","]},
            {"is": "New York New  York", "is#2": " is", "new": " new", None: ","},
        ),
        (
            "a cat a catalog",
            {"groups": {"g": ["a#2", "CAT"]}},
            {"a": "a", "g": " cat a", "catalog": " catalog", None: ""},
        ),
        (
            "It was Paris. Yes.",
            {"split": "sentences", "groups": {"city": ["Paris"]}},
            {"It was Paris.": "It was.", "city": " Paris", "Yes.": " Yes.", None: ""},
        ),
    ],
)
def test_features(tokenizer, text, keys, expected):
    assert list(list_feature_texts(tokenizer, text, **keys).items()) == list(expected.items())


def test_a_column_may_be_fixed_or_one_feature(tokenizer):
    keys = {"text_column": ["a", "b", "c"], "template": "{a} {b} {c}", "fixed": "a", "groups": {"all": "c"}}
    texts = list_feature_texts(tokenizer, "the film", "the plot", "not bad", **keys)
    assert texts == {"the": " the", "plot": " plot", "all": " not bad", None: "the film"}


@settings(max_examples=50, deadline=None, derandomize=True)
@given(st.text("ab. \n!é好", max_size=30), st.sampled_from(["words", "tokens", "sentences", "lines"]))
def test_features_and_the_template_partition_the_tokens(tokenizer, text, split):
    texts = list_feature_texts(tokenizer, text, split=split, template="Q\t{}\tA")
    assert "".join(texts.pop(None).split()) == "QA"
    if split != "tokens":
        assert "".join("".join(texts.values()).split()) == "".join(text.split())


def test_removal_keeps_the_templates_part_of_a_shared_token(tmp_path):
    vocabulary = {token: index for index, token in enumerate(["a", ".", "\n", ".\n"])}
    tokenizer = Tokenizer(models.BPE(vocabulary, [(".", "\n")]))
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    seen = set()

    def record_ids(ids):
        seen.update(map(tuple, ids.tolist()))
        return np.zeros(len(ids))

    keys = {"text": "a.", "template": "{}\na", "split": "sentences", "baseline": "remove"}
    explain(record_ids, tokenizer=tmp_path, **keys)
    assert {(0, 3, 0), (2, 0, 0)} <= seen


def test_removal_without_special_tokens_leaves_a_start_token(tmp_path):
    vocabulary = {word: index for index, word in enumerate(VOCABULARY)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    (tmp_path / "tokenizer_config.json").write_text(json.dumps({"bos_token": "[CLS]"}))
    save_text_model(tmp_path / "model.onnx")
    [explanation] = explain(tmp_path, baseline="remove", text="not bad", target="1")
    assert explanation.baseline_prediction == pytest.approx(compute_text_scores(WORD_EMBEDDINGS[[CLS]])[1], abs=1e-6)
    expected = compute_text_scores(WORD_EMBEDDINGS[[vocabulary["not"], vocabulary["bad"]]])[1]
    assert explanation.prediction == pytest.approx(expected, abs=1e-6)


def test_a_directory_supplies_the_tokenizer_and_the_labels(tmp_path):
    save_text_model(tmp_path / "model.onnx")
    save_tokenizer(tmp_path / "tokenizer.json")
    config = {"architectures": ["BertForSequenceClassification"], "id2label": {"0": "no", "1": "yes"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    [explanation] = explain(tmp_path, baseline="mask", text=["not", "bad"], text_column=["a", "b"], fixed="a")
    ids = [CLS, VOCABULARY.index("not"), SEP, VOCABULARY.index("bad"), SEP]
    assert (explanation.features, explanation.target) == (("bad",), "yes")
    assert explanation.prediction == pytest.approx(compute_text_scores(WORD_EMBEDDINGS[ids], [0, 0, 0, 1, 1])[1])


def test_overlapping_groups_fail_their_row(tokenizer):
    with pytest.raises(RowError, match="'g' and 'h' overlap"):
        list_feature_texts(tokenizer, "the film", groups={"g": ["the film"], "h": ["film"]})


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"template": "no placeholder"}, "no placeholder for the text"),
        ({"template": '{"a": {text}'}, "unmatched brace"),
        ({"template": "{text:>9}"}, "literal braces"),
        ({"template": "{txet}", "text_column": "text"}, "Did you mean 'text'"),
        ({"template": "{a}", "text_column": ["a", "b"]}, "lacks {b}"),
        ({"text_column": ["a", "b", "c"], "text": ["a", "b", "c"]}, "one `template`"),
        ({"fixed": "text"}, "Every text column is fixed"),
        ({"groups": {"g": ["flim"]}}, "no text has 'flim'"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, keys, message):
    save_text_model(tmp_path / "model.onnx")
    save_tokenizer(tmp_path / "tokenizer.json")
    with pytest.raises(SynergyError, match=message):
        explain(tmp_path, baseline="mask", target="1", **{"text": ["the film", "bad"]} | keys)

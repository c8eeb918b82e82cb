import numpy as np
import pytest

from synergy_cli import explain
from synergy_cli.core.errors import SynergyError
from tests.support.language import (
    TAGS,
    TOKENIZER,
    WEIGHTS,
    compute_hidden_states,
    encode_text,
    enumerate_values,
    save_transformer,
)

TEXT = "the film was not bad"
IDS = encode_text(TEXT)
TAG_LOGITS = compute_hidden_states(IDS) @ WEIGHTS["tag_head"]
BEST_ENTITY = np.unravel_index(TAG_LOGITS[:, 1:].argmax(), (len(IDS), 2))


def enumerate_masked(ids, head, position, label):
    def compute_score(present):
        masked = [token if index in present else 0 for index, token in enumerate(ids)]
        return (compute_hidden_states(masked) @ WEIGHTS[head])[position, label]

    return pytest.approx(enumerate_values(compute_score, len(ids)), abs=1e-5)


@pytest.mark.parametrize(("output", "column"), [(None, 0), ("end_logits", 1)])
def test_the_predicted_position_of_an_answer(tmp_path, output, column):
    rows = [{"context": "not bad", "question": "the film"}]
    model, ids = save_transformer(tmp_path, "answering"), encode_text("the film") + encode_text("not bad")
    [explanation] = explain(model, rows, "unk", score="token", model_output=output, split="tokens")
    position = (compute_hidden_states(ids) @ WEIGHTS["span_head"])[:, column].argmax()
    assert explanation.target == str(position)
    assert explanation.values == enumerate_masked(ids, "span_head", position, column)


@pytest.mark.parametrize(
    ("target", "position", "label"),
    [
        (None, BEST_ENTITY[0], BEST_ENTITY[1] + 1),
        ("was", 2, TAG_LOGITS[2].argmax()),
        ("3", 3, TAG_LOGITS[3].argmax()),
        ("B-LOC", TAG_LOGITS[:, 2].argmax(), 2),
        ("film:B-PER", 1, 1),
        ("4:0", 4, 0),
    ],
)
def test_the_target_of_a_tagger(tmp_path, target, position, label):
    model = save_transformer(tmp_path, "tagging")
    [explanation] = explain(model, baseline="unk", text=TEXT, score="token", target=target)
    assert explanation.target == f"{position}:{TAGS[label]}"
    assert explanation.details["token"] == TEXT.split()[position]
    assert explanation.values == enumerate_masked(IDS, "tag_head", position, label)


@pytest.mark.parametrize("length", [None, 9])
def test_removal_keeps_the_scored_word_and_follows_its_position(tmp_path, length):
    def compute_score(present):
        indices = sorted([2, *([0, 1, 3, 4][feature] for feature in present)])
        return (compute_hidden_states([IDS[index] for index in indices]) @ WEIGHTS["tag_head"])[indices.index(2), 1]

    model = save_transformer(tmp_path, "tagging", length=length)
    [explanation] = explain(model, baseline="remove", text=TEXT, score="token", target="was:B-PER")
    assert explanation.features == ("the", "film", "not", "bad")
    assert explanation.values == pytest.approx(enumerate_values(compute_score, 4), abs=1e-5)


def test_a_masked_language_model_scores_its_mask(tmp_path):
    files = {"config.json": {"architectures": ["BertForMaskedLM"]}, "tokenizer_config.json": {"mask_token": "!"}}
    model, ids = save_transformer(tmp_path, "fill-mask", files=files), encode_text("the film! was")
    [explanation] = explain(model, baseline="remove", text="the film! was", score="token")
    logits = (compute_hidden_states(ids) @ WEIGHTS["vocabulary_head"])[2, : TOKENIZER.get_vocab_size()]
    assert explanation.prediction >= logits.max() - 1e-5
    assert explanation.target.startswith("2:")


def test_a_missing_word_fails_only_its_row(tmp_path):
    model = save_transformer(tmp_path, "tagging")
    first, second = explain(model, baseline="unk", text=["the plot", TEXT], score="token", target="film")
    assert (first.status, second.status) == ("failed", "ok")
    assert "Unknown word 'film'" in first.message


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("answering", {"score": None}, "question answering model.*Set `score` to token"),
        ("tagging", {"score": None}, "tagger.*Set `score` to token"),
        ("tagging", {"target": "film:B-LOK"}, "Did you mean 'B-LOC'"),
        ("tagging", {"target": "all"}, "one position"),
        ("tagging", {"labels": ["a", "b"]}, "has 2 names"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, task, changes, message):
    with pytest.raises(SynergyError, match=message):
        explain(save_transformer(tmp_path, task), baseline="unk", text=TEXT, **{"score": "token"} | changes)

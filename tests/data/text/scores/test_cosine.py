import numpy as np
import onnxruntime as ort
import pytest

from synergy_cli import explain
from synergy_cli.core.errors import SynergyError
from tests.support.command import synergy
from tests.support.language import WEIGHTS, compute_hidden_states, encode_text, enumerate_values, save_transformer
from tests.support.media import compute_integrated_gradients

QUERY, PASSAGE = ("the", " film"), ("not", " badly", " slow")
TEXTS = ["".join(QUERY), "".join(PASSAGE)]
POOLINGS = {
    "mean": lambda states: states.mean(axis=0),
    "cls": lambda states: states[0],
    "max": lambda states: states.max(axis=0),
    "lasttoken": lambda states: states[-1],
    "weightedmean": lambda states: np.arange(1, len(states) + 1) @ states,
}
OPTIONS = {"baseline": "remove", "score": "cosine", "text": TEXTS}


def compute_cosine(first, second):
    return first @ second / np.sqrt(first @ first * (second @ second))


def create_game(pooling="mean", compute_states=compute_hidden_states, prompts=("", "")):
    def compute_score(present):
        texts = [
            prompt + "".join(word for index, word in enumerate(words, start) if index in present)
            for prompt, words, start in zip(prompts, (QUERY, PASSAGE), (0, len(QUERY)), strict=True)
        ]
        return compute_cosine(*(POOLINGS[pooling](compute_states(encode_text(text) or [0])) for text in texts))

    return compute_score


@pytest.mark.parametrize("length", [None, 12])
@pytest.mark.parametrize("pooling", POOLINGS)
def test_values_against_brute_force(tmp_path, pooling, length):
    files = {"1_Pooling/config.json": {"pooling_mode": pooling}}
    result = explain(save_transformer(tmp_path, "embedding", length=length, files=files), **OPTIONS, order=3)
    assert result.run["spec"]["pooling"] == pooling
    assert result[0].values == pytest.approx(enumerate_values(create_game(pooling), 5, order=3), abs=1e-5)
    assert result[0].model_calls == 2**2 + 2**3 - 1  # The empty text serves both sides.


@pytest.mark.parametrize(
    ("files", "pooling"),
    [
        ({}, "mean"),
        ({"1_Pooling/config.json": {"pooling_mode_cls_token": True, "pooling_mode_mean_tokens": False}}, "cls"),
        ({"README.md": "await extractor(texts, { pooling: 'cls', normalize: true });"}, "cls"),
        ({"config.json": {"architectures": ["Qwen3ForCausalLM"]}}, "lasttoken"),
    ],
)
def test_pooling_is_read_from_the_directory(tmp_path, files, pooling):
    [explanation] = explain(save_transformer(tmp_path, "embedding", files=files) / "onnx/model.onnx", **OPTIONS)
    assert explanation.prediction == pytest.approx(create_game(pooling)(range(5)), abs=1e-6)


def test_the_models_prompts_are_the_default_template(tmp_path):
    files = {"config_sentence_transformers.json": {"prompts": {"query": "Q:\n", "document": "{A}:\n"}}}
    [explanation] = explain(save_transformer(tmp_path, "embedding", files=files), **OPTIONS)
    assert explanation.values == pytest.approx(enumerate_values(create_game(prompts=("Q:\n", "{A}:\n")), 5), abs=1e-5)


def test_a_quantized_model_runs_unbatched(tmp_path):
    model = save_transformer(tmp_path, "embedding", has_positions=False, is_quantized=True)
    session = ort.InferenceSession(model / "onnx/model.onnx")

    def compute_states(ids):
        return session.run(None, {"input_ids": np.array([ids]), "attention_mask": np.ones((1, len(ids)), int)})[0][0]

    [explanation] = explain(model, **OPTIONS)
    assert explanation.values == pytest.approx(enumerate_values(create_game("mean", compute_states), 5), abs=1e-5)


@pytest.mark.parametrize("baseline", ["remove", "unk"])
def test_pairs_across_the_texts_encode_each_word_once(tmp_path, baseline):
    model, keys = save_transformer(tmp_path, "embedding"), OPTIONS | {"method": "synergy", "baseline": baseline}
    [everything], [across] = explain(model, **keys), explain(model, **keys, across=True)
    pairs = [(first.strip(), second.strip()) for first in QUERY for second in PASSAGE]
    assert across.values == pytest.approx([everything[pair] for pair in pairs], abs=1e-6)
    # Each word alone, each side's baseline, and each full text for the prediction. `remove` has one baseline text.
    assert across.model_calls == len(QUERY) + len(PASSAGE) + 2 + 2 - (baseline == "remove")
    assert across.prediction == pytest.approx(everything.prediction)


def test_enumeration_is_planned_by_encoder_calls(tmp_path):
    texts = ["the film was not bad . is it", "the plot was slow ! yes , very"]  # They share two words.
    [explanation] = explain(save_transformer(tmp_path, "embedding"), **OPTIONS | {"text": texts}, budget=512)
    assert (explanation.engine, len(explanation.features), explanation.model_calls) == ("exact", 16, 2 * 2**8 - 2**2)
    assert explanation.residual == pytest.approx(0, abs=1e-9)


def test_a_dry_run_counts_encoder_calls(tmp_path):
    (tmp_path / "rows.csv").write_text(f"a,b\n{QUERY[0]},{' '.join('abcdefghijk')}\n")
    flags = {"inputs": tmp_path / "rows.csv", "score": "cosine", "baseline": "unk", "dry_run": True}
    assert "2,050" in synergy("run", model=save_transformer(tmp_path, "embedding"), **flags).out


def test_a_group_may_span_both_texts(tmp_path):
    def compute_score(present):
        return create_game()([word for feature in present for word in ([0], [1, 4], [2], [3])[feature]])

    [explanation] = explain(save_transformer(tmp_path, "embedding"), **OPTIONS, groups={"both": ["film", "slow"]})
    assert explanation.features == ("the", "both", "not", "badly")
    assert explanation.values == pytest.approx(enumerate_values(compute_score, 4), abs=1e-5)


def test_gradient_methods(tmp_path):
    def compute_score(embeddings):
        return compute_cosine(*(compute_hidden_states(part, False, part).mean(0) for part in np.split(embeddings, [2])))

    keys = OPTIONS | {"baseline": "unk", "method": "integrated-gradients", "split": "tokens"}
    [explanation] = explain(save_transformer(tmp_path, "embedding"), **keys)
    end = WEIGHTS["words"][[token for text in TEXTS for token in encode_text(text)]]
    masks = np.eye(len(end))[..., None]
    expected = compute_integrated_gradients(compute_score, WEIGHTS["words"][[0] * len(end)], end, masks)
    assert explanation.values == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize(
    ("files", "changes", "message"),
    [
        ({}, {"score": None}, "hidden states, not class scores. Set `score` to cosine"),
        ({}, {"score": None, "target": "predicted"}, "Set `score` to cosine"),
        ({}, {"text": "the film"}, "2 texts"),
        ({}, {"template": "{a} {b}"}, "compares two texts"),
        ({"modules.json": [{"type": "sentence_transformers.models.Dense"}]}, {}, "Dense module"),
        ({"1_Pooling/config.json": {"pooling_mode": ["cls", "mean"]}}, {}, r"pooling \(cls, mean\)"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, files, changes, message):
    with pytest.raises(SynergyError, match=message):
        explain(save_transformer(tmp_path, "embedding", files=files), **OPTIONS | changes)

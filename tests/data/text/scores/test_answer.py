import pickle

import numpy as np
import onnx
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from synergy_cli import Explainer, explain, read_result
from synergy_cli.core.errors import SynergyError
from synergy_cli.data.text.scores import answer
from synergy_cli.data.text.scores.prefix_tree import build_prefix_trees
from synergy_cli.model.graph.score_heads import LABELS
from synergy_cli.model.session import Session
from synergy_cli.runner.chunking import iter_planned_chunks
from synergy_cli.runner.job import create_planner, open_job
from synergy_cli.runner.task import process_chunk
from synergy_cli.spec.loader import load_spec
from tests.support.command import synergy
from tests.support.language import (
    TOKENIZER,
    WEIGHTS,
    compute_hidden_states,
    compute_log_probability,
    encode_text,
    enumerate_values,
    save_transformer,
)
from tests.support.media import compute_integrated_gradients
from tests.support.models import build_model, make_tensor_info, node

WORDS = ("the", " film", " was", " not", " badly", " slow")
PROMPT, ANSWER = "".join(WORDS), " yes, good"
LAYOUTS = [{}, {"has_cache": True}, {"has_cache": True, "has_positions": False}, {"length": 20}]


@pytest.fixture
def options(tmp_path):
    return {"model": save_transformer(tmp_path, "generation", has_cache=True), "baseline": "remove", "score": "answer"}


def enumerate_prompt(parts, answer_ids, prefix="", suffix="", absent_id=None):
    def compute_score(present):
        pieces = [encode_text(part) for part in parts]
        retained = [
            ids if i in present else [absent_id] * len(ids) * (absent_id is not None) for i, ids in enumerate(pieces)
        ]
        prompt_ids = [token for ids in (encode_text(prefix), *retained, encode_text(suffix)) for token in ids]
        return compute_log_probability(prompt_ids, answer_ids)

    return pytest.approx(enumerate_values(compute_score, len(parts)), abs=1e-4)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(("baseline", "absent_id"), [("remove", None), ("unk", 0)])
def test_values_against_brute_force(tmp_path, layout, baseline, absent_id):
    model = save_transformer(tmp_path, "generation", **layout)
    [explanation] = explain(model, baseline=baseline, text=PROMPT, answer=ANSWER)
    assert (explanation.target, explanation.model_calls) == (ANSWER, 64)
    assert explanation.prediction == pytest.approx(compute_log_probability(encode_text(PROMPT), encode_text(ANSWER)))
    assert explanation.values == enumerate_prompt(WORDS, encode_text(ANSWER), absent_id=absent_id)


def test_a_merged_decoder_switches_its_branch(tmp_path):
    cached, plain = (
        onnx.load(save_transformer(tmp_path, "generation", has_cache) / "onnx/model.onnx")
        for has_cache in (True, False)
    )
    (tmp_path / "config.json").write_text('{"architectures": ["GPT2LMHeadModel"]}')
    outputs, branches = list(cached.graph.output), {}
    for key, graph in (("then_branch", cached.graph), ("else_branch", plain.graph)):
        branch = onnx.helper.make_graph(graph.node, key, [], outputs)
        branches[key] = onnx.compose.add_prefix_graph(branch, key)
    inputs = [*cached.graph.input, make_tensor_info("use_cache_branch", [1], bool)]
    merged = build_model(
        [node("If", ["use_cache_branch"], [item.name for item in outputs], **branches)], inputs, outputs
    )
    merged.graph.initializer.extend(cached.graph.initializer)
    onnx.save(merged, tmp_path / "onnx/model.onnx")
    assert synergy("inspect", tmp_path, format="json").json["text"]["reuses_prefixes"]
    [explanation] = explain(tmp_path, baseline="remove", text=PROMPT, answer=ANSWER)
    assert explanation.values == enumerate_prompt(WORDS, encode_text(ANSWER))


def test_the_default_answer_is_each_rows_greedy_token(options):
    for parts, explanation in zip([WORDS, WORDS[:3]], explain(**options, text=[PROMPT, "the film was"]), strict=True):
        logits = compute_hidden_states(encode_text("".join(parts)), is_causal=True)[-1] @ WEIGHTS["vocabulary_head"]
        assert explanation.target == TOKENIZER.decode([logits.argmax()], skip_special_tokens=False)
        assert explanation.values == enumerate_prompt(parts, [logits.argmax()])


@pytest.mark.parametrize("tree_bytes", [2**27, 1])
def test_sentences_in_a_template(options, monkeypatch, tree_bytes):
    monkeypatch.setattr(answer, "MAX_TREE_BYTES", tree_bytes)
    sentences = (" The film was bad.", " Dr. Jones was slow!", " Is it good?", " Yes.")
    rows = [{"context": "".join(sentences).strip(), "question": "good?", "reply": ANSWER}]
    keys = {"template": "{{the}} {context}\nQ: {question} A:", "fixed": "question", "answer_column": "reply"}
    [explanation] = explain(**options, inputs=rows, split="sentences", **keys)
    assert explanation.features == tuple(map(str.strip, sentences))
    assert explanation.values == enumerate_prompt(sentences, encode_text(ANSWER), "{the}", "\nQ: good? A:")


def test_a_cache_saves_the_shared_tokens_and_logits_are_computed_only_for_the_answer(tmp_path, monkeypatch):
    def count_tokens(has_cache):
        counts, run_feeds = np.zeros(2, int), Session.run_feeds

        def record_call(session, feeds):
            outputs = run_feeds(session, feeds)
            if LABELS in feeds:
                counts[:] += feeds["input_ids"].size, outputs[1][..., 0].size
            return outputs

        model = save_transformer(tmp_path / str(has_cache), "generation", has_cache)
        with monkeypatch.context() as patch:
            patch.setattr(Session, "run_feeds", record_call)
            explain(model, baseline="remove", text=PROMPT, template="the plot was slow! " * 5 + "{}", answer=" good")
        return counts

    (plain_tokens, plain_logits), (cached_tokens, cached_logits) = count_tokens(False), count_tokens(True)
    assert cached_tokens < plain_tokens / 3
    assert max(plain_logits, cached_logits) < 2 * 64


@pytest.mark.parametrize(("prompt", "continuation"), [("it was", " good"), ("it was ", "good")])
def test_the_answer_is_tokenized_with_its_prompt(options, prompt, continuation):
    [explanation] = explain(**options, text=prompt, answer=continuation)
    assert explanation.prediction == pytest.approx(compute_log_probability(encode_text("it was"), encode_text(" good")))


def test_an_answer_without_its_space_is_scored_literally(options, caplog):
    [explanation] = explain(**options, text="it was", answer="good")
    assert explanation.prediction == pytest.approx(compute_log_probability(encode_text("it was"), encode_text("good")))
    assert "without a space" in caplog.text


def test_truncation_keeps_the_template_and_the_answer(options):
    keys = {"text": PROMPT, "template": "Q: {} A:", "answer": " yes", "max_tokens": 8}
    assert "limit of 8 tokens" in explain(**options, **keys)[0].message
    [explanation] = explain(**options, **keys, truncate=True)
    expected = compute_log_probability(encode_text("Q: the film was A:"), encode_text(" yes"))
    assert explanation.prediction == pytest.approx(expected)


@pytest.mark.parametrize("layout", LAYOUTS[:2])
def test_gradient_methods(tmp_path, layout):
    model, answer_ids = save_transformer(tmp_path, "generation", **layout), encode_text(ANSWER)
    [explanation] = explain(model, baseline="unk", text="the film", answer=ANSWER, method="integrated-gradients")
    prompt_ids = encode_text("the film")
    start, end = (WEIGHTS["words"][[*ids, *answer_ids]] for ids in ([0, 0], prompt_ids))
    masks = [(np.arange(len(end)) == token)[:, None] for token in range(2)]
    expected = compute_integrated_gradients(
        lambda embeddings: compute_log_probability(prompt_ids, answer_ids, embeddings), start, end, masks
    )
    assert explanation.target == ANSWER
    assert explanation.values == pytest.approx(expected, abs=5e-3)


@pytest.mark.parametrize("suffix", ["csv", "json", "parquet"])
def test_answers_are_read_from_a_column_and_stored_as_targets(tmp_path, options, suffix):
    (tmp_path / "rows.csv").write_text("reply,prompt\n good,it was\n,the film\n=1,the plot\n")
    out = tmp_path / f"out.{suffix}"
    assert synergy("run", **options, inputs=tmp_path / "rows.csv", answer_column="reply", out=out).code == 3
    first, second, third = read_result(out)
    assert (first.target, second.status, third.target) == (" good", "failed", "=1")
    assert first.prediction == pytest.approx(compute_log_probability(encode_text("it was"), encode_text(" good")))


def test_an_explainer_keeps_its_session(options, monkeypatch):
    explainer = Explainer(**options, text=PROMPT)
    expected = explain(**options, text="the plot")[0].values
    monkeypatch.setattr("synergy_cli.data.text.scores.base.Session", None)
    assert (explainer.explain(text="the plot")[0].values == expected).all()


def test_a_worker_rebuilds_the_score(options):
    job = open_job(load_spec(None, options | {"text": PROMPT}))
    [chunk] = iter_planned_chunks(job)
    *arguments, unpickled_chunk = pickle.loads(pickle.dumps((job.spec, job.file, job.dataset.probes, chunk)))
    remote, local = process_chunk(create_planner(*arguments), unpickled_chunk), process_chunk(job.planner, chunk)
    assert (remote.batch.entries["value"] == local.batch.entries["value"]).all()


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("generation", {"score": None}, "language model.*Set `score` to answer"),
        ("generation", {"score": None, "target": "predicted"}, "Set `score` to answer"),
        ("generation", {"score": "cosine"}, "Set `score` to answer"),
        ("generation", {"target": "good"}, "Give the continuation as `answer`"),
        ("generation", {"scale": "logit"}, "its own scale"),
        ("generation", {"answer": "a", "answer_column": "b"}, "mutually exclusive"),
        ("generation", {"answer": " \udcff"}, "invalid in the locale"),
        ("generation", {"answer": ""}, "`answer` is empty"),
        ("generation", {"answer_column": "b"}, "`answer_column`"),
        ("generation", {"pooling": "cls"}, "is for `score: cosine`"),
        ("fill-mask", {}, "depend on later tokens"),
        ("tagging", {}, "logits for all"),
        ("embedding", {}, "hidden states.*Set `score` to cosine"),
    ],
)
def test_invalid_options_are_rejected(tmp_path, task, changes, message):
    with pytest.raises(SynergyError, match=message):
        explain(save_transformer(tmp_path, task), baseline="remove", text=PROMPT, **{"score": "answer"} | changes)


@settings(max_examples=60, deadline=None, derandomize=True)
@given(st.lists(st.lists(st.integers(0, 2), min_size=1, max_size=7), min_size=1, max_size=12), st.integers(7, 20))
def test_prefix_trees_reconstruct_each_sequence_within_their_limit(sequences, max_shared_tokens):
    lengths = np.array(list(map(len, sequences)))
    ids = np.array([sequence + [0] * (7 - len(sequence)) for sequence in sequences])
    trees = build_prefix_trees(ids, lengths, lengths - 1, max_shared_tokens, min_saved_tokens=2)
    assert sorted(leaf.row for tree in trees for leaf in tree.leaves) == list(range(len(sequences)))
    for tree in trees:
        assert tree.shared_token_count <= max_shared_tokens
        for leaf in tree.leaves:
            path = [*reversed(leaf.list_path()), leaf]
            assert [token for item in path for token in ids[item.row, item.start : item.end]] == sequences[leaf.row]
            assert leaf.start < leaf.end

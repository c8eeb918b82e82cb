import gzip
import pickle

import numpy as np
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from synergy_cli import explain, read_result
from synergy_cli.core.errors import SynergyError
from synergy_cli.data.text.reader import find_text_sources, read_texts
from synergy_cli.data.text.words import deduplicate_names, group_words
from synergy_cli.runner.chunking import iter_planned_chunks
from synergy_cli.runner.job import create_planner, open_job
from synergy_cli.runner.task import process_chunk
from synergy_cli.spec.loader import load_spec
from tests.support import brute_force
from tests.support.command import synergy
from tests.support.media import (
    CLS,
    MASK,
    PAD,
    SEP,
    UNK,
    VOCABULARY,
    WORD_EMBEDDINGS,
    compute_integrated_gradients,
    compute_text_scores,
    save_text_model,
    save_tokenizer,
)

TEXT = "The film, the unlikely film"
NAMES = ("The", "film", ",", "the", "unlikely", "film#2")
IDS = np.array([CLS, *map(VOCABULARY.index, ["the", "film", ",", "the", "un", "##like", "##ly", "film"]), SEP])
FEATURE_INDEX = np.array([-1, 0, 1, 2, 3, 4, 4, 4, 5, -1])


def compute_score(*tokens, types=0):
    return compute_text_scores(WORD_EMBEDDINGS[[CLS, *map(VOCABULARY.index, tokens), SEP]], types)[1]


@pytest.fixture
def options(tmp_path):
    return {
        "model": save_text_model(tmp_path / "model.onnx"),
        "tokenizer": save_tokenizer(tmp_path / "tokenizer.json"),
        "labels": ["no", "yes"],
        "baseline": "mask",
    }


@pytest.mark.parametrize("length", [None, 16])
@pytest.mark.parametrize(("baseline", "replacement_id"), [("mask", MASK), ("pad", PAD), ("unk", UNK), ("remove", None)])
def test_words_against_brute_force(tmp_path, options, baseline, replacement_id, length):
    def evaluate_coalition(present):
        is_present = np.isin(FEATURE_INDEX, [-1, *present])
        return compute_text_scores(
            WORD_EMBEDDINGS[IDS[is_present] if replacement_id is None else np.where(is_present, IDS, replacement_id)]
        )[1]

    model = save_text_model(tmp_path / "m.onnx", length)
    [explanation] = explain(**options | {"model": model, "baseline": baseline}, text=TEXT, order=3)
    assert (explanation.features, explanation.target) == (NAMES, "yes")
    assert explanation.values == pytest.approx(
        brute_force.distribute_synergies(brute_force.compute_synergies(evaluate_coalition, 6), "shapley-taylor", 3, 6),
        abs=1e-5,
    )


def test_tokens_as_features(options):
    [explanation] = explain(**options, text="unlikely", split="tokens", method="synergy")
    assert explanation.features == ("un", "##like", "##ly")
    assert explanation["##like"] == pytest.approx(
        compute_score("[MASK]", "##like", "[MASK]") - compute_score(*["[MASK]"] * 3), abs=1e-6
    )


@pytest.mark.parametrize("length", [None, 16])
def test_gradient_methods_interpolate_the_embeddings(tmp_path, options, length):
    options["model"] = save_text_model(tmp_path / "m.onnx", length)
    methods = [
        "integrated-gradients",
        "integrated-hessian",
        "augmented-integrated-hessian",
        "sum-of-powers",
        "shapley",
    ]
    result = explain(**options, text=["not bad", TEXT], method=methods)
    start, words = (
        WORD_EMBEDDINGS[np.where(FEATURE_INDEX < 0, IDS, MASK)],
        [(word == FEATURE_INDEX)[:, None] for word in range(6)],
    )
    expected = compute_integrated_gradients(
        lambda embeddings: compute_text_scores(embeddings)[1], start, WORD_EMBEDDINGS[IDS], words
    )
    assert result[5].details["derivatives"].startswith("graph")
    assert result[5].values == pytest.approx(expected, abs=1e-4)
    assert abs(result.residuals).max() < 2e-3
    assert result[9].values == pytest.approx(explain(**options, text=TEXT, method="shapley")[0].values, abs=1e-6)


def test_an_embedding_split_that_changes_the_scores_is_rejected(tmp_path, options):
    options["model"] = save_text_model(tmp_path / "m.onnx", reads_ids=True)
    with pytest.raises(SynergyError, match="other scores from embeddings"):
        explain(**options, text=TEXT, method="integrated-gradients")


def test_removal_pads_nothing_for_a_model_that_padding_changes(tmp_path, options):
    def evaluate_coalition(present):
        return compute_text_scores(WORD_EMBEDDINGS[IDS[np.isin(FEATURE_INDEX, [-1, *present])]])[1]

    options |= {"model": save_text_model(tmp_path / "m.onnx", masked=False), "baseline": "remove"}
    synergies = brute_force.compute_synergies(evaluate_coalition, 6)
    for method in ("shapley-taylor", "synergy"):
        expected = brute_force.distribute_synergies(synergies, method, 2, 6)
        assert explain(**options, text=TEXT, method=method)[0].values == pytest.approx(expected, abs=1e-5)


def test_a_pair_has_type_ids(options):
    rows = [{"first": "not bad", "second": "not good"}]
    [explanation] = explain(
        **options | {"baseline": "remove"}, inputs=rows, text_column=["first", "second"], method="synergy"
    )
    assert explanation.features == ("not", "bad", "not#2", "good")
    assert explanation.prediction == pytest.approx(
        compute_score("not", "bad", "[SEP]", "not", "good", types=[0] * 4 + [1] * 3), abs=1e-6
    )
    main_effect = compute_score("[SEP]", "good", types=[0, 0, 1, 1]) - compute_score("[SEP]", types=[0, 0, 1])
    assert explanation["good"] == pytest.approx(main_effect, abs=1e-6)


def test_each_line_is_one_text_regardless_of_content(tmp_path, options):
    (tmp_path / "t.txt").write_bytes(b'\xef\xbb\xbfbad, "bad\r\n\r\nnot\nfilm\n\x07\n')
    result = explain(**options, inputs=tmp_path / "t.txt")
    assert [(explanation.row, explanation.features) for explanation in result] == [
        (0, ("bad", ",", '"', "bad#2")),
        (2, ("not",)),
        (3, ("film",)),
        (4, ()),
    ]
    assert "empty" in result[3].message
    assert [
        explanation.row for explanation in explain(**options, inputs=tmp_path / "t.txt", rows="2:", shard="2/2")
    ] == [3]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("name", ["t.txt", "t.txt.gz", "t.csv"])
def test_text_files_are_decoded_as_tables_are(tmp_path, options, name, encoding):
    content = ("text\r\n" if name == "t.csv" else "") + "naïve café\r\nit’s 5 €\r\n"
    data = content.encode(encoding)
    (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
    result = explain(**options, inputs=tmp_path / name)
    assert [explanation.features for explanation in result] == [("naïve", "café"), ("it’s", "5", "€")]


def test_encoding_overrides_the_detection(tmp_path, options):
    (tmp_path / "t.txt").write_text("żółć", "cp1250")
    [source] = find_text_sources(load_spec(None, options | {"inputs": tmp_path / "t.txt", "encoding": "cp1250"}))
    assert [text.segments for text in read_texts(source, None, None, raise_errors=True)] == [("żółć",)]


@pytest.mark.parametrize("name", ["t.csv", "t.tsv", "t.parquet", "t.jsonl", "t.xlsx"])
@pytest.mark.parametrize("columns", [["review"], ["name", "review"], ["name", "text", "stars"]])
def test_text_columns(tmp_path, options, name, columns):
    texts = ["good, not bad; good", 'the "film"; \nbad', "not good, not bad; bad"]
    data = {"review": texts, "text": texts, "name": ["a", "b", "c"], "stars": [5, 1, 2]}
    frame, path = pl.DataFrame(data).select(columns), tmp_path / name
    writers = {".parquet": frame.write_parquet, ".jsonl": frame.write_ndjson, ".xlsx": frame.write_excel}
    writers.get(path.suffix, lambda path: frame.write_csv(path, separator=",\t"[name == "t.tsv"]))(path)
    result = explain(**options, inputs=path, id="name" if "name" in columns else None, order=1)
    assert [len(explanation.features) for explanation in result] == [6, 6, 7]
    assert result[2].id == ("c" if "name" in columns else None)
    if "name" in columns:
        assert [explanation.row for explanation in explain(**options, inputs=path, id="name", ids="b")] == [1]


@pytest.mark.parametrize("suffix", ["csv", "json", "jsonl", "parquet"])
def test_a_repeated_word_stays_distinguishable(tmp_path, options, suffix):
    explain(**options, text=["bad bad = bad", " ", "good"], out=tmp_path / f"out.{suffix}")
    table = read_result(tmp_path / f"out.{suffix}").table.collect()
    assert table.filter(size=1)["feature_1"].to_list() == ["bad", "bad#2", "=", "bad#3", "good"]
    assert table.filter(row=0, size=2).select("feature_1", "feature_2").n_unique() == 6


def test_a_text_flag_is_one_text(options):
    command_result = synergy("run", **options | {"labels": "no,yes"}, text="good, not bad", format="json")
    assert command_result.json["explanations"][0]["features"] == ["good", ",", "not", "bad"]


def test_long_texts_are_never_truncated_silently(tmp_path, options, caplog):
    texts = ["bad " * 23, "bad " * 22]
    assert [explanation.status for explanation in explain(**options, text=texts, method="synergy")] == ["failed", "ok"]
    options["tokenizer"] = save_tokenizer(tmp_path / "short.json", truncation=5)
    long, short = explain(**options, text=["the film was not bad", "bad"])
    assert "limit of 5 tokens" in long.message
    assert short.prediction == pytest.approx(compute_score("bad"), abs=1e-6)
    [truncated] = explain(**options, text="the film was not bad", truncate=True)
    assert truncated.prediction == pytest.approx(compute_score("the", "film", "was"), abs=1e-6)
    assert "cut to its first 5 tokens" in caplog.text
    assert explain(**options, text="the film was not bad", max_tokens=7)[0].status == "ok"


def test_a_text_over_the_budget_fails_only_its_row(options):
    result = explain(**options, text=["not bad", "bad " * 12, "good"], engine="exact", budget=64)
    assert [explanation.status for explanation in result] == ["ok", "failed", "ok"]
    assert "4,096 model calls" in result[1].message


@pytest.mark.parametrize("changes", [{"baseline": "remove"}, {"method": "integrated-gradients"}])
def test_a_pickled_chunk_gives_the_same_result(options, changes):
    job = open_job(load_spec(None, options | {"text": TEXT} | changes))
    [chunk] = iter_planned_chunks(job)
    *planner_arguments, unpickled_chunk = pickle.loads(pickle.dumps((job.spec, job.file, job.dataset.probes, chunk)))
    remote = process_chunk(create_planner(*planner_arguments), unpickled_chunk).batch
    local = process_chunk(job.planner, chunk).batch
    assert remote.metadata.equals(local.metadata)
    assert (remote.entries["value"] == local.entries["value"]).all()


def test_a_function_takes_ids(options):
    def predict_scores(ids):
        return np.array([compute_text_scores(WORD_EMBEDDINGS[row])[1] for row in ids])

    result = explain(**options | {"model": predict_scores, "labels": None}, text="not bad")
    assert result.predictions == pytest.approx([compute_score("not", "bad")])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"order": "all"}, "must be a number"),
        ({"baseline": "zeros"}, "mask, pad, unk, remove"),
        ({"baseline": "remove", "method": "integrated-gradients"}, "can't remove words"),
        ({"tokenizer": None, "model": np.sum, "labels": None}, "Set `tokenizer`"),
        ({"tokenizer": __file__}, "not a tokenizer.json"),
        ({"regions": "2x2"}, "inputs are texts"),
        ({"fixed": "bad"}, "no text has 'bad'"),
        ({"inputs": "t.txt"}, "Remove one"),
        ({"text": None, "inputs": "the film was bad."}, "Give a text itself as `text`"),
        ({"text": None, "inputs": [{"a": "bad", "b": "good"}]}, "Choose one with `text_column`"),
        ({"text": "bad \udcff"}, "invalid in the locale"),
        ({"rows": 3}, "inputs have 1"),
    ],
)
def test_invalid_options_are_rejected(options, changes, message):
    with pytest.raises(SynergyError, match=message):
        explain(**options | {"text": TEXT} | changes)


BYTES = Tokenizer(
    models.BPE({symbol: index for index, symbol in enumerate(sorted(pre_tokenizers.ByteLevel.alphabet()))}, [])
)
BYTES.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)


@pytest.mark.parametrize(
    "words",
    [
        "don't|be|well-made|!",
        "3.5|stars|,|1,000|times|.",
        "好|电|影",
        "हिन्दी|फ़िल्म",
        "좋은|영화",
        "naïve|👍|'|so|'",
    ],
)
def test_word_boundaries_do_not_depend_on_the_tokenizer(words):
    text = words.replace("|", " ").replace(" ,", ",").replace(" 电 ", "电").replace(" .", ".")
    assert group_words(text, BYTES.encode(text).offsets)[1] == words.split("|")


@given(st.text(max_size=30))
def test_words_cover_the_text_in_order_under_distinct_names(text):
    word_index, words = group_words(text, BYTES.encode(text).offsets)
    assert "".join("".join(words).split()) == "".join(text.split())
    assert word_index == sorted(word_index)
    assert len(set(deduplicate_names([*words, "a", "a#2", "a"]))) == len(words) + 3

import json
from pathlib import Path

import numpy as np
import polars as pl
import pytest

from synergy_cli import explain
from synergy_cli.comparison import scan
from tests.support import media, models
from tests.support.command import synergy
from tests.support.stored import TERMS, index_by_set, make_classifier, make_table, run_as_json, store_result

ROWS = make_table()
X1, X2, X3 = (ROWS[name].to_numpy() for name in ("x1", "x2", "x3"))
EXPECTED = {"x1": 2 * X1, "x2": -3 * X2, "x1 x3": 1.5 * X1 * X3} | dict.fromkeys(["x3", "x1 x2", "x2 x3"], 0 * X1)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.write_csv("rows.csv")


def assert_matches_monomials(entry, rows=slice(None)):
    for key, statistic in (("mean", np.mean), ("mean_abs", lambda v: abs(v).mean()), ("spread", np.std)):
        expected = {name: statistic(values[rows]) for name, values in EXPECTED.items()}
        assert index_by_set(entry, key) == pytest.approx(expected, abs=1e-9)
    total = sum(abs(values[rows]).sum() for values in EXPECTED.values())
    assert entry["shares"][1]["share"] == pytest.approx(abs(EXPECTED["x1 x3"][rows]).sum() / total)


def get_usage_error(*results):
    process = synergy("summary", *results)
    assert process.code == 2, process.err
    return process.err


@pytest.mark.parametrize("out", ["r.csv", "r.parquet", "r.json", "r.jsonl"])
def test_every_format_gives_the_monomials(out):
    store_result(out)
    [entry] = run_as_json("summary", out)["summaries"]
    assert_matches_monomials(entry)
    assert [name for name, is_significant in index_by_set(entry, "clear").items() if is_significant] == [
        "x2",
        "x1",
        "x1 x3",
    ]


def test_small_batches_change_nothing(monkeypatch):
    monkeypatch.setattr(scan, "BATCH_SIZE", 5)
    store_result("r.csv")
    assert_matches_monomials(run_as_json("summary", "r.csv")["summaries"][0])


def test_a_small_std_is_accurate_with_a_large_mean(monkeypatch):
    monkeypatch.setattr(scan, "BATCH_SIZE", 64)
    store_result("r.csv", lambda x: x[:, 0], ROWS.with_columns(pl.col("x1") + 1e9))
    assert index_by_set(run_as_json("summary", "r.csv")["summaries"][0], "spread")["x1"] == pytest.approx(
        X1.std(), 1e-5
    )


def test_shards_are_merged_and_a_missing_one_is_named():
    for shard, extension in enumerate(["csv", "json", "jsonl"], 1):
        store_result(f"parts/{shard}.{extension}", shard=f"{shard}/3")
    assert_matches_monomials(run_as_json("summary", "parts/*")["summaries"][0])
    assert "Missing: 2/3" in synergy("summary", "parts/1.csv", "parts/3.jsonl").out


def test_per_file_outputs_are_merged_and_overlap_a_combined_output():
    ROWS[:25].write_csv("a.csv")
    ROWS[25:].write_csv("b.csv")
    store_result("each/{stem}.csv", inputs=["a.csv", "b.csv"])
    assert_matches_monomials(run_as_json("summary", "each/*.csv")["summaries"][0])
    store_result("whole.csv", inputs=["a.csv", str(Path("b.csv").resolve())])
    assert "both contain row 0 (k25) of b.csv" in get_usage_error("each/b.csv", "whole.csv")


def test_a_duplicate_row_is_a_usage_error():
    store_result("a.csv", rows="0:11")
    store_result("b.json", rows="10:")
    assert "a.csv and b.json both contain row 10 (k10)" in get_usage_error("a.csv", "b.json")
    assert "twice" in get_usage_error("a.csv", "a.csv")
    Path("a.run.json").unlink()
    assert "both contain row 10" in get_usage_error("a.csv", "b.json")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"baseline": "mean"}, "the baseline"),
        ({"scale": "output"}, "the scale"),
        ({"model": make_classifier(1)}, "the model"),
        ({"involving": "x1"}, "`involving`"),
    ],
)
def test_a_config_mismatch_is_a_usage_error(change, message):
    store_result("a.csv", make_classifier(), rows="0:20")
    store_result("b.csv", **{"model": make_classifier(), "rows": "20:"} | change)
    assert message in get_usage_error("a.csv", "b.csv")


def test_different_baselines_are_detected_without_records():
    store_result("a.csv", rows="0:20")
    store_result("b.csv", baseline="mean", rows="20:")
    Path("b.run.json").unlink()
    assert "prediction at the baseline" in get_usage_error("a.csv", "b.csv")


@pytest.mark.parametrize("has_record", [True, False])
def test_top_gives_a_range_that_contains_the_true_value(has_record):
    store_result("r.csv", top=2)
    if not has_record:
        Path("r.run.json").unlink()
    [entry] = run_as_json("summary", "r.csv")["summaries"]
    assert entry["shares"] is None
    for name, (low, high) in index_by_set(entry, "mean_abs_range").items():
        assert low < abs(EXPECTED[name]).mean() < high
    assert set(index_by_set(entry, "mean").values()) == {None}
    assert " to " in synergy("summary", "r.csv").out


def test_a_top_that_omits_no_set_gives_a_complete_summary():
    store_result("r.csv", top=6)
    assert_matches_monomials(run_as_json("summary", "r.csv")["summaries"][0])


def test_a_top_that_omits_only_zeros_has_no_truncation_error():
    def evaluate_hinge(x):
        return np.maximum(x[:, 0], 0) + np.maximum(-x[:, 1], 0)

    store_result("r.csv", evaluate_hinge, top=3)
    means = index_by_set(run_as_json("summary", "r.csv")["summaries"][0], "mean_abs_range")
    assert means["x2"] == pytest.approx([np.maximum(-X2, 0).mean()] * 2, abs=1e-9)


def test_texts_are_summarized_and_compared():
    keys = {"tokenizer": media.save_tokenizer(Path("t.json")), "baseline": "mask", "target": 1}
    texts = ["the film was not bad", "not good", "bad film"]
    result = explain(media.save_text_model(Path("m.onnx")), text=texts, out="r.parquet", **keys)
    [entry] = run_as_json("summary", "r.parquet")["summaries"]
    assert index_by_set(entry, "mean")["bad film"] == pytest.approx(
        sum(result[index]["bad", "film"] for index in (0, 2)) / 3
    )
    assert sum(share["share"] for share in entry["shares"]) == pytest.approx(1)
    assert synergy("diff", "r.parquet", "r.parquet", by_row=True).code == 0


def test_involving_keeps_means_but_not_shares():
    store_result("r.csv", involving="x3")
    [entry] = run_as_json("summary", "r.csv")["summaries"]
    assert index_by_set(entry, "mean") == pytest.approx(
        {name: EXPECTED[name].mean() for name in ("x3", "x1 x3", "x2 x3")}
    )
    assert entry["shares"] is None


@pytest.mark.parametrize("out", ["r.csv", "r.json", "r.jsonl"])
def test_failed_rows_are_excluded_and_counted(out):
    store_result(out, inputs=ROWS.with_columns(x2=pl.when(pl.int_range(40) > 1).then("x2")))
    output = run_as_json("summary", out)
    assert (output["rows"], output["failed_rows"]) == (40, 2)
    assert_matches_monomials(output["summaries"][0], slice(2, None))


def test_each_predicted_class_has_a_separate_summary():
    result = store_result("r.csv", make_classifier(), method=["shapley-taylor", "shapley"])
    entries = run_as_json("summary", "r.csv")["summaries"]
    assert len({entry["target"] for entry in entries}) > 1
    for entry in entries:
        values = [
            explanation["x1"]
            for explanation in result
            if (explanation.method, explanation.target) == (entry["method"], entry["target"])
        ]
        assert (entry["rows"], index_by_set(entry, "mean")["x1"]) == (len(values), pytest.approx(np.mean(values)))


def test_methods_from_separate_runs_share_one_table():
    store_result("a.csv")
    store_result("b.csv", method="shapley")
    [line] = [line for line in synergy("summary", "a.csv", "b.csv").out.split("\n") if "  x1  " in line]
    shapley = abs(EXPECTED["x1"] + EXPECTED["x1 x3"] / 2).mean()
    assert [float(cell) for cell in line.split()[1::3]] == pytest.approx([abs(EXPECTED["x1"]).mean(), shapley], 1e-3)


def test_rounding_noise_is_not_significant():
    store_result("r.csv", models.build_network(models.draw_layers([3, 16, 1]), "Identity"), baseline="mean")
    text = synergy("summary", "r.csv").out
    assert "×" not in text
    assert "3 sets at 0 within the error" in text


def test_values_that_exceed_their_errors_by_chance_are_not_significant():
    frame = store_result("r.json", lambda x: x[:, 0], make_table(1, 60)).to_frame()
    noise = np.random.default_rng(0).normal(0, 0.01, len(frame))
    assert (abs(noise) > 0.025).sum() > 10
    frame.with_columns(pl.col("value") + noise, error=0.025).write_csv("noisy.csv")
    is_significant = index_by_set(run_as_json("summary", "noisy.csv")["summaries"][0], "clear")
    assert [name for name in is_significant if is_significant[name]] == ["x1"]


@pytest.mark.parametrize("out", ["r.csv", "r.jsonl", "r.json"])
def test_a_pipe_is_read(out):
    store_result(out)
    process = synergy("summary", "-", "--format", "json", stdin=Path(out).read_bytes())
    assert_matches_monomials(json.loads(process.out)["summaries"][0])


def test_per_row_features_count_absent_sets_as_zero():
    def format_explanation(row, values):
        lines = [{"features": name.split(), "value": value, "error": 0.0} for name, value in values.items()]
        metadata = {"row": row, "method": "shapley-taylor", "order": 2, "target": "y", "scale": "output"}
        return json.dumps(metadata | {"prediction": 1, "baseline_prediction": 0, "status": "ok", "interactions": lines})

    rows = [{"not": 1, "bad": -2, "not bad": 4}, {"good": 3}, {"bad": -4, "not": 1, "bad not": 2}]
    Path("r.jsonl").write_text("\n".join(format_explanation(*row) for row in enumerate(rows)))
    [entry] = run_as_json("summary", "r.jsonl")["summaries"]
    assert index_by_set(entry, "mean") == pytest.approx({"not": 2 / 3, "bad": -2, "good": 1, "bad not": 2})
    assert index_by_set(entry, "spread")["bad"] == pytest.approx(np.std([-2, 0, -4]))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda lines: lines[:-2], "cut short"),
        (lambda lines: [lines[0], *lines[:0:-1]], "sorted or filtered"),
        (lambda lines: [*lines, "1,2\n"], "sorted or filtered"),
        (lambda lines: [*lines[:9], lines[9].replace(",ok", "x,ok"), *lines[10:]], "damaged"),
        (lambda lines: lines[:1], "No row"),
        (lambda lines: [line.replace("x3", "x9") for line in lines], "another run"),
    ],
)
def test_an_edited_result_is_a_usage_error(edit, message):
    store_result("r.csv", TERMS)
    Path("r.csv").write_text("".join(edit(Path("r.csv").read_text().splitlines(True))))
    assert message in get_usage_error("r.csv")


def test_other_files_are_usage_errors():
    Path("empty").touch()
    assert all("not a result" in get_usage_error(name) for name in ("rows.csv", "empty"))
    assert "There is no result" in get_usage_error("none*.csv")
    assert "directory" in get_usage_error(".")

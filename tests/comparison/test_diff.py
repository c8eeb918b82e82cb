from pathlib import Path

import numpy as np
import polars as pl
import pytest

from synergy_cli.comparison import row_diff, scan
from synergy_cli.engines import budgets
from tests.support import models
from tests.support.command import synergy
from tests.support.stored import TERMS, index_by_set, make_classifier, make_table, run_as_json, store_result

ROWS = make_table()
X1, X2, X3 = (ROWS[name].to_numpy() for name in ("x1", "x2", "x3"))
CHANGED_TERMS = TERMS | {(1, 0, 1): 2.0}
CHANGE = 0.5 * abs(X1 * X3).mean()


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    ROWS.write_csv("rows.csv")


def get_exit_code(*flags):
    return synergy("diff", "old.csv", "new.csv", *flags).code


def get_usage_error(*flags):
    process = synergy("diff", "old.csv", "new.csv", *flags)
    assert process.code == 2, process.err
    return process.err


def test_max_change_determines_the_exit_code():
    store_result("old.csv")
    store_result("new.csv", CHANGED_TERMS)
    [entry] = run_as_json("diff", "old.csv", "new.csv")["comparisons"]
    assert entry["limit"] == pytest.approx(0.05 * abs(3 * X2).mean())
    assert entry["sets"][0]["features"] == ["x1", "x3"]
    assert entry["sets"][0]["change"] == pytest.approx(CHANGE)
    limits = (CHANGE * 0.99, CHANGE * 1.01, "1%", "50%")
    assert [get_exit_code("--max-change", limit) for limit in limits] == [1, 0, 1, 0]
    assert "not a valid limit" in get_usage_error("--max-change", "nan")


@pytest.mark.parametrize("flags", [[], ["--by-row"]])
def test_shards_equal_the_unsharded_result(flags):
    store_result("old.parquet")
    for shard in (1, 2):
        store_result(f"new/{shard}.csv", shard=f"{shard}/2")
    assert synergy("diff", "old.parquet", "new/*", "--max-change", "1e-9", *flags).code == 0
    assert "20 of 40 rows are only in OLD" in synergy("diff", "old.parquet", "new/1.csv", *flags).err


def test_a_result_equals_itself_at_a_limit_of_zero():
    store_result("old.csv")
    assert synergy("diff", "old.csv", "old.csv", "--max-change", "0").code == 0


def test_a_negated_model_fails_although_every_mean_is_unchanged():
    values = ROWS.drop("key")
    pl.concat([values, values.select(-pl.all())]).write_csv("rows.csv")
    store_result("old.csv", {(1, 0, 0): 2.0, (0, 1, 0): -3.0}, id=None)
    store_result("new.csv", {(1, 0, 0): -2.0, (0, 1, 0): 3.0}, id=None)
    assert (get_exit_code(), get_exit_code("--by-row")) == (1, 1)
    [entry] = run_as_json("diff", "old.csv", "new.csv")["comparisons"]
    assert index_by_set(entry, "change")["x2"] == pytest.approx(0)
    assert index_by_set(entry, "mean_abs_change")["x2"] == pytest.approx(6 * abs(X2).mean())


@pytest.mark.parametrize("flags", [[], ["--by-row"]])
def test_a_new_synergy_above_the_order_fails(flags):
    store_result("old.csv", method="synergy")
    store_result("new.csv", TERMS | {(1, 1, 1): 5.0}, method="synergy")
    first, *others = run_as_json("diff", "old.csv", "new.csv", *flags)["comparisons"][0]["sets"]
    expected = abs(5 * X1 * X2 * X3)
    assert (first["is_residual"], first["verdict"]) == (True, "failed")
    assert abs(first["change"]) == pytest.approx(expected.max() if flags else expected.mean())
    assert {record["verdict"] for record in others} == {"passed"}
    assert "(residual)" in synergy("diff", "old.csv", "new.csv", *flags).out
    assert synergy("diff", "old.csv", "old.csv", "--max-change", "0", *flags).code == 0
    store_result("new.csv", method="synergy", top=5)
    assert "above order 2 aren't compared" in synergy("diff", "old.csv", "new.csv", *flags).out


@pytest.mark.parametrize("flags", [[], ["--by-row"]])
def test_equal_unconverged_estimates_of_two_models_do_not_pass(flags):
    for name, terms in (("old.csv", TERMS), ("new.csv", CHANGED_TERMS)):
        store_result(name, terms)
        values = pl.read_csv(name)
        values.with_columns(value=0.0, error=1.0, status=pl.lit("unconverged")).write_csv(name)
    assert get_exit_code("--max-change", "0.1", *flags) == 3


def test_by_row_joins_on_id_across_partitions(monkeypatch):
    monkeypatch.setattr(row_diff, "JOIN_BLOCK_SIZE", 50)
    monkeypatch.setattr(scan, "BATCH_SIZE", 64)
    ROWS.sample(fraction=1, shuffle=True, seed=0).write_parquet("shuffled.parquet")
    store_result("old.csv")
    store_result("new.csv", CHANGED_TERMS, "shuffled.parquet")
    first, *others = run_as_json("diff", "old.csv", "new.csv", "--by-row", "--max-change", "0.3")["comparisons"][0][
        "sets"
    ]
    changes = 0.5 * X1 * X3
    worst = abs(changes).argmax()
    assert (first["id"], first["change"]) == (f"k{worst}", pytest.approx(changes[worst]))
    assert first["rows_failed"] == (abs(changes) > 0.3).sum()
    assert {record["verdict"] for record in others} == {"passed"}


def test_an_added_column_is_listed_and_counts_from_zero():
    wider = ROWS.with_columns(x4=pl.col("x1") * 2)
    wider.write_csv("wider.csv")
    store_result("old.csv", baseline="mean")
    store_result(
        "new.csv",
        {(*powers, 0): coefficient for powers, coefficient in TERMS.items()} | {(0, 0, 0, 1): 1.0},
        "wider.csv",
        "mean",
    )
    output = run_as_json("diff", "old.csv", "new.csv")
    assert (output["added_features"], output["verdict"]) == (["x4"], "failed")
    changes = index_by_set(output["comparisons"][0], "change")
    assert changes == pytest.approx(dict.fromkeys(changes, 0) | {"x4": 2 * abs(X1 - X1.mean()).mean()}, abs=1e-9)
    assert run_as_json("diff", "new.csv", "old.csv", "--by-row")["removed_features"] == ["x4"]


def test_reordered_features_are_the_same_sets():
    store_result("old.csv", lambda x: x[:, 0] * x[:, 2] + x[:, 1], features=["x1", "x2", "x3"])
    store_result("new.csv", lambda x: x[:, 0] * x[:, 1] + x[:, 2], features=["x3", "x1", "x2"])
    assert get_exit_code("--max-change", "1e-9", "--by-row") == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"baseline": "mean"}, "the baseline"),
        ({"scale": "output"}, "the scale"),
        ({"target": "2"}, "the target (1 and 2)"),
        ({"target": "predicted"}, "the target (1 and predicted)"),
        ({"target": "all"}, "the target"),
        ({"order": 3}, "the method or order"),
        ({"method": "banzhaf"}, "the method or order"),
        ({"rows": "0:39"}, "such as row 39 (k39)"),
        ({"fixed": "x1"}, "`fixed`"),
        ({"inputs": "edited.csv"}, "the inputs (1 of 40 rows, such as row 7 (k7))"),
    ],
)
def test_a_config_mismatch_is_a_usage_error(change, message):
    ROWS.with_columns(pl.col("x2") + (pl.col("key") == "k7")).write_csv("edited.csv")
    store_result("old.csv", make_classifier(), target="1")
    store_result("new.csv", make_classifier(), **{"target": "1"} | change)
    assert message in get_usage_error()


def test_missing_input_files_require_trust_inputs():
    ROWS.write_parquet("rows.parquet")
    store_result("old.csv")
    store_result("new.csv", inputs="rows.parquet")
    assert get_exit_code() == 0
    Path("rows.csv").unlink()
    assert "rows.csv can't be found" in get_usage_error()
    assert get_exit_code("--trust-inputs") == 0


def test_results_without_records_are_compared():
    store_result("old.csv")
    store_result("new.csv", CHANGED_TERMS)
    Path("new.run.json").unlink()
    assert (get_exit_code(), get_exit_code("--by-row"), get_exit_code("--max-change", "50%")) == (1, 1, 0)


@pytest.mark.parametrize("flags", [[], ["--by-row"]])
def test_a_failed_row_is_skipped_in_both_results_and_prevents_a_pass(flags):
    store_result("old.csv", lambda x: x[:, 0])
    store_result("new.csv", lambda x: np.where(x[:, 0] == X1.max(), np.nan, x[:, 0]))
    output = run_as_json("diff", "old.csv", "new.csv", "--max-change", "1e-9", *flags)
    assert (output["verdict"], output["rows_left_out"], output["comparisons"][0]["rows"]) == ("undecided", 1, 39)
    assert set(index_by_set(output["comparisons"][0], "verdict").values()) == {"passed"}
    assert get_exit_code(*flags) == 3


def test_rows_whose_class_changed_are_not_compared():
    old, new = store_result("old.csv", make_classifier()), store_result("new.csv", make_classifier(2))
    changed = int((old.heads["target"] != new.heads["target"]).sum())
    output = run_as_json("diff", "old.csv", "new.csv", "--max-change", "1000")
    assert 0 < changed == output["rows_left_out"] == 40 - sum(entry["rows"] for entry in output["comparisons"])
    assert output["verdict"] == "undecided"


@pytest.mark.parametrize("flags", [[], ["--by-row"]])
def test_top_is_undecided_within_the_truncation_error(flags):
    store_result("old.csv", top=2)
    store_result("new.csv")
    assert [get_exit_code("--max-change", limit, *flags) for limit in (0, 100)] == [3, 0]
    store_result("new.csv", TERMS | {(0, 1, 1): 50.0}, top=2)
    assert get_exit_code(*flags) == 1


def test_two_seeds_never_fail_but_a_new_interaction_does(monkeypatch):
    monkeypatch.setattr(budgets, "compute_full_fit_flops", lambda *_: 0)
    make_table(6, 40).write_csv("rows.csv")
    layers = models.draw_layers([40, 16, 1])
    keys = {"engine": "sampled", "budget": 10_000}
    old = store_result("old.csv", models.build_network(layers), **keys)
    new = store_result("new.csv", models.build_network(layers), seed=1, **keys)
    assert old.values.size > 3000
    assert abs(old.values - new.values).max() > 1e-3
    assert get_exit_code("--max-change", "0") == get_exit_code("--max-change", "0", "--by-row") == 3
    assert get_exit_code("--max-change", "10%") == 0
    layers[0][0][:2] *= 3
    store_result("new.csv", models.build_network(layers), seed=1, **keys)
    assert get_exit_code() == get_exit_code("--by-row") == 1

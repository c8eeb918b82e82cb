"""`summary --by` and `diff --unpaired`."""

import numpy as np
import polars as pl
import pytest

from synergy_cli import decompose, explain
from synergy_cli.comparison.diff import ChangeThreshold
from synergy_cli.comparison.result_set import open_result_set
from synergy_cli.comparison.unpaired import compare_populations
from synergy_cli.decomposition.diff import compare_decompositions
from tests.support.command import QUADRATIC, synergy

NAMES = ["x1", "x2", "x3"]
SEED_COUNT = 25
"""The benchmark suite `decomposition` runs 200."""


def draw_rows(seed, count=300):
    """Return skewed rows, on which a test that assumes normal values raises false alarms."""
    return np.random.default_rng(seed).gamma(2, size=(count, 3)) - 2


def explain_rows(rows, path, baseline="zeros"):
    explain(QUADRATIC, rows, baseline, out=path)
    return str(path)


def test_summary_by_equals_the_summaries_of_the_segments(tmp_path):
    rows = pl.DataFrame(draw_rows(0, 40), NAMES).with_columns(region=pl.Series(["north", "10", None, "9"] * 10))
    rows.write_csv(inputs := tmp_path / "rows.csv")
    result = explain_rows(inputs, tmp_path / "result.parquet")
    summaries = synergy("summary", result, by="region", format="json").json["summaries"]
    assert [(item["segment"], item["rows"]) for item in summaries] == [
        ("9", 10),
        ("10", 10),
        ("(missing)", 10),
        ("north", 10),
    ]
    [pair] = [entry for entry in summaries[3]["sets"] if entry["features"] == ["x1", "x3"]]
    assert pair["mean"] == pytest.approx(rows.filter(region="north").select(pl.col("x1") * pl.col("x3")).mean().item())
    assert "where region = north" in synergy("summary", result, by="region").out
    synergy("summary", result, by="regoin").assert_usage_error("Did you mean 'region'")
    inputs.rename(moved := tmp_path / "moved.csv")
    synergy("summary", result, by="region").assert_usage_error("--inputs")
    assert synergy("summary", result, by="region", inputs=moved).code == 0


def test_the_headline_says_what_its_shares_are_of(tmp_path):
    assert "summed |values|, not of variance" in synergy("summary", explain_rows(draw_rows(0), tmp_path / "a.csv")).out


def test_random_halves_never_fail(tmp_path):
    threshold, rows = ChangeThreshold.parse("0"), draw_rows(0)
    for seed in range(SEED_COUNT):
        parts = np.split(np.random.default_rng(seed).permutation(rows), [150 if seed % 2 else 280])
        paths = [explain_rows(part, tmp_path / f"{index}.parquet") for index, part in enumerate(parts)]
        with open_result_set(paths[:1]) as old, open_result_set(paths[1:]) as new:
            assert compare_populations(old, new, threshold).verdict != "failed"
        assert compare_decompositions(*(decompose(QUADRATIC, part) for part in parts), threshold).verdict != "failed"


def test_a_planted_shift_fails(tmp_path):
    old = explain_rows(draw_rows(0), tmp_path / "old.csv")
    new = explain_rows(draw_rows(1) * [1, 1, 4], tmp_path / "new.csv")
    result = synergy("diff", old, new, unpaired=True, format="json")
    failed = [
        (item["features"], item["statistic"])
        for item in result.json["comparisons"][0]["sets"]
        if item["verdict"] == "failed"
    ]
    assert (result.code, failed) == (1, [(["x1", "x3"], "mean_abs")])
    assert "x1 × x3" in synergy("diff", old, new, unpaired=True).out
    assert synergy("diff", old, new, unpaired=True, max_change=100).code == 0
    assert synergy("diff", old, old, unpaired=True).code == 0


def test_a_change_of_sign_fails(tmp_path):
    old, new = (explain_rows(abs(draw_rows(0)) * [1, sign, 1], tmp_path / f"{sign}.csv") for sign in (1, -1))
    worst = synergy("diff", old, new, unpaired=True, format="json").json["comparisons"][0]["sets"][0]
    assert (worst["features"], worst["statistic"], worst["verdict"]) == (["x2"], "mean", "failed")


def test_decompositions_are_compared(tmp_path):
    paths = [tmp_path / name for name in ("old.json", "new.json")]
    for seed, (path, scale) in enumerate(zip(paths, (0.3, 4), strict=True)):
        decompose(QUADRATIC, draw_rows(seed, 1000) * [1, 1, scale], out=path)
    result = synergy("diff", *paths, unpaired=True, format="json")
    failed = [
        (item["features"], item["statistic"])
        for item in result.json["comparisons"][0]["sets"]
        if item["verdict"] == "failed"
    ]
    assert result.code == 1
    assert ([], "h2_total") in failed and (["x1", "x3"], "variance_share") in failed
    assert "(the model)" in synergy("diff", *paths).out
    assert synergy("diff", paths[0], paths[0]).code == 0
    synergy("diff", paths[0], explain_rows(draw_rows(0), tmp_path / "a.csv")).assert_usage_error("not a decomposition")


def test_each_population_needs_the_same_baseline(tmp_path):
    old, new = (explain_rows(draw_rows(seed), tmp_path / f"{seed}.csv", "median") for seed in range(2))
    synergy("diff", old, new, unpaired=True).assert_usage_error("baseline", "`synergy baseline`")

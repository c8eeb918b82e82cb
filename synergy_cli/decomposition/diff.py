"""Comparing two decompositions, as samples of two populations."""

import math
from typing import Any

import polars as pl

from synergy_cli.comparison.diff import ChangeThreshold
from synergy_cli.comparison.unpaired import Comparison, UnpairedDiff, classify_estimates, combine_variances
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.core.formatting import format_count
from synergy_cli.decomposition.components import GROUP_COUNT
from synergy_cli.decomposition.estimates import ERROR_SIGMAS
from synergy_cli.decomposition.presentation import Document

SCHEMA: dict[str, Any] = {"features": pl.List(pl.String), "statistic": pl.String}
SCHEMA |= dict.fromkeys(("old", "error", "bound", "new", "error_new", "bound_new"), pl.Float64)

type Key = tuple[tuple[str, ...], str]
"""The sorted features, and the statistic. A variance_share without features stands for the sets that both omit."""


def compare_decompositions(old: Document, new: Document, threshold: ChangeThreshold) -> UnpairedDiff:
    runs = old["run"], new["run"]
    if runs[0]["unit"] != runs[1]["unit"]:
        raise SynergyError(f"OLD is in {runs[0]['unit']} and NEW in {runs[1]['unit']}. Decompose both on one `scale`.")
    notes = [
        f"OLD and NEW differ in `{key}`."
        for key in ("target", "order", "baseline")
        if runs[0]["spec"][key] != runs[1]["spec"][key]
    ]
    sides = [_index_populations(document, old.get("by") == new.get("by")) for document in (old, new)]
    names = [name for name in sides[0] if all(name in side and "skipped" not in side[name] for side in sides)]
    if skipped := [name for name in sides[0] | sides[1] if name not in names]:
        notes.append(f"Segments that OLD or NEW lacks aren't compared: {format_names(skipped)}.")
    if failed_count := sum(run["failed_row_count"] for run in runs):
        notes.append(f"Failed rows are left out: {failed_count:,}.")
    estimates = {name: _join_statistics(sides[0][name], sides[1][name]) for name in names}
    samples = [([source["sha256"] for source in run["inputs"]], run["spec"]["rows"]) for run in runs]
    comparisons = []
    for name, frame in estimates.items():
        shares = frame.filter(statistic="variance_share")["old"]
        limit = threshold.amount * (max(shares) if threshold.is_relative else 1)
        counts = [side[name]["sampling"]["row_count"] for side in sides]
        label = "All rows" if name is None else f"{old['by']} = {name}"
        title = f"{label}: {counts[0]:,} and {format_count(counts[1], 'row')}"
        changes = classify_estimates(frame, limit, sum(map(len, estimates.values())), samples[0] == samples[1])
        comparisons.append(
            Comparison(title, {"segment": name, "rows": counts[0], "rows_new": counts[1]}, limit, changes)
        )
    features = [[entry["name"] for entry in document["features"]] for document in (old, new)]
    added, removed = ([name for name in first if name not in second] for first, second in (features[::-1], features))
    return UnpairedDiff("share of variance", added, removed, comparisons, notes, bool(skipped or failed_count))


def _index_populations(document: Document, has_segments: bool) -> dict[str | None, Document]:
    return {None: document} | {item["segment"]: item for item in document.get("segments", ()) if has_segments}


def _index_statistics(document: Document) -> dict[Key, Document]:
    statistics: dict[Key, Document] = {((), "h2_total"): document}
    statistics |= {((item["name"],), name): item for item in document["features"] for name in ("h2", "variance_share")}
    return statistics | {(tuple(sorted(item["features"])), "variance_share"): item for item in document["sets"]}


def _join_statistics(old: Document, new: Document) -> pl.DataFrame:
    order, sides = min(len(old["orders"]), len(new["orders"])), [_index_statistics(old), _index_statistics(new)]
    bounds = [
        [math.inf if (bound := item["max_omitted_share"]) is None else bound for item in document["orders"][:order]]
        for document in (old, new)
    ]

    def get_estimate(side: int, key: Key) -> tuple[float, float, float]:
        """Return the value, its error, and a bound on it if it is not listed."""
        if entry := sides[side].get(key):
            return entry[key[1]], entry[f"{key[1]}_error"], 0.0
        if not all(((name,), "h2") in sides[side] for name in key[0]):
            return 0.0, 0.0, 0.0
        return 0.0, 0.0, bounds[side][len(key[0]) - 1] if key[0] else max(bounds[side])

    entries = {key: entry for key, entry in (sides[1] | sides[0]).items() if len(key[0]) <= order}
    # With `sets`, the user chose what to compare.
    entries |= {((), "variance_share"): {}} if 0 < max(bounds[0] + bounds[1]) < math.inf else {}
    rows = [
        (entry["features"] if key[0][1:] else list(key[0]), key[1], *get_estimate(0, key), *get_estimate(1, key))
        for key, entry in entries.items()
    ]
    variances = [(pl.col(name) / ERROR_SIGMAS) ** 2 for name in ("error", "error_new")]
    frame = pl.DataFrame(rows, SCHEMA, orient="row")
    return frame.with_columns(
        bound=pl.col("bound") + pl.col("bound_new"), **combine_variances(variances, [GROUP_COUNT - 1] * 2)
    )

"""The plots of one decomposition, or of several side by side. `documents` maps each one's name to it."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from synergy_cli.core.errors import escape_control_characters
from synergy_cli.decomposition.effects import MISSING
from synergy_cli.decomposition.presentation import Document, list_parts
from synergy_cli.report.labels import LabelShortener, deduplicate_labels
from synergy_cli.report.marks import build_layer, encode_quantitative, format_value
from synergy_cli.report.style import (
    CATEGORY_COLORS,
    MUTED_COLOR,
    TEXT_COLOR,
    Chart,
    Figure,
    build_diverging_scale,
    format_set_name,
    shorten_name,
)

CURVE_COUNT, SURFACE_COUNT = 12, 4
BAR_WIDTH, CURVE_WIDTH, SURFACE_SIZE = 330, 290, 240

type Documents = Mapping[str, Document]
type Estimates = dict[tuple[str, ...], tuple[Document, str]]
"""The words of a label → the entry, and the key of its statistic."""


def _encode_color(names: Sequence[str]) -> Chart:
    legend = {"title": None, "labelLimit": 260} if len(names) > 1 else None
    return {"field": "name", "scale": {"domain": list(names), "range": CATEGORY_COLORS}, "legend": legend}


def _plot_bars(
    documents: Documents, select: Callable[[Document], Estimates], axis: Chart, top: int | None
) -> Chart | None:
    """Without `top`, the bars keep their order."""
    estimates = {name: select(document) for name, document in documents.items()}
    strengths: dict[tuple[str, ...], float] = {}
    for by_key in estimates.values():
        strengths |= {key: max(abs(entry[name]), strengths.get(key, 0)) for key, (entry, name) in by_key.items()}
    keys = sorted(filter(strengths.get, strengths), key=lambda key: -strengths[key])[:top] if top else list(strengths)
    shortener = LabelShortener(entry["name"] for document in documents.values() for entry in document["features"])
    labels = deduplicate_labels(" × ".join(shortener[word] for word in key) for key in keys)
    records = []
    for label, key in zip(labels, keys, strict=True):
        for name, (entry, statistic) in ((name, by_key[key]) for name, by_key in estimates.items() if key in by_key):
            value, error = entry[statistic], entry[f"{statistic}_error"]
            low = value - error if statistic in ("covariance_share", "loss_increase") else max(value - error, 0)
            records.append({"label": label, "name": name, "value": value, "low": low, "high": value + error})
    encoding = {
        "y": {
            "field": "label",
            "sort": None,
            "title": None,
            "axis": {"labelLimit": 260, "labelFontSize": 12, "ticks": False, "labelPadding": 6},
        },
        "yOffset": {"field": "name", "sort": list(documents)},
    }
    bars = {"x": encode_quantitative("value", axis={"tickCount": 5} | axis), "color": _encode_color(list(documents))}
    whiskers = {"x": encode_quantitative("low"), "x2": {"field": "high"}}
    layers = [{"mark": "bar", "encoding": bars}, {"mark": {"type": "rule", "color": TEXT_COLOR}, "encoding": whiskers}]
    size = {"width": BAR_WIDTH, "height": len(keys) * (12 + 10 * len(documents))}
    return {"data": {"values": records}, **size, "encoding": encoding, "layer": layers} if records else None


def build_ranking_figures(documents: Documents, top: int) -> list[Figure]:
    def plot_statistic(
        title: str,
        caption: str,
        select: Callable[[Document], Estimates],
        count: int | None = top,
        is_share: bool = True,
    ) -> Figure:
        axis = {"title": "share of variance", "format": "~%"} if is_share else {"title": "increase in the loss"}
        chart = _plot_bars(documents, select, axis, count)
        return Figure("", title, caption if chart else "There are none.", chart)

    def select_features(statistic: str) -> Callable[[Document], Estimates]:
        return lambda document: {(entry["name"],): (entry, statistic) for entry in document["features"]}

    def select_sets(statistic: str) -> Callable[[Document], Estimates]:
        return lambda document: {
            tuple(sorted(entry["features"])): (entry, statistic) for entry in document["sets"] if statistic in entry
        }

    def select_parts(document: Document) -> Estimates:
        return {(name,): (entry, key) for name, entry, key in list_parts(document)}

    def select_segments(document: Document) -> Estimates:
        return {
            (item["segment"],): (item, "h2_total") for item in document.get("segments", ()) if "skipped" not in item
        }

    figures = [
        plot_statistic(
            "Variance by order",
            "Whiskers are the errors. Covariances come from dependent features.",
            select_parts,
            None,
        ),
        plot_statistic(
            "Strongest interactions", "The variance of each set's own component.", select_sets("variance_share")
        ),
        plot_statistic(
            "Features by interaction strength",
            "H²: all of a feature's interactions, at any order.",
            select_features("h2"),
        ),
        plot_statistic(
            "Features by main effect",
            "The variance of each feature's partial dependence.",
            select_features("variance_share"),
        ),
    ]
    if any("loss" in document for document in documents.values()):
        caption = "The loss without the set, less that with it. Below 0, the set harms the model on these rows."
        figures.append(plot_statistic("Which interactions help", caption, select_sets("loss_increase"), is_share=False))
    if any("segments" in document for document in documents.values()):
        figures.append(
            plot_statistic("Non-additive share by segment", "Each segment is decomposed alone.", select_segments, None)
        )
    return figures


def _format_levels(levels: Sequence[Any]) -> list[str]:
    texts = (
        shorten_name(level or MISSING)
        if isinstance(level, str)
        else f"{level:g}"
        if level % 1 == 0
        else format_value(level)
        for level in levels
    )
    return deduplicate_labels(texts)


def build_curve_figures(documents: Documents) -> list[Figure]:
    entries = [
        (name, entry) for name, document in documents.items() for entry in document["features"] if entry["curve"]
    ]
    entries.sort(key=lambda item: -item[1]["variance_share"])
    values = [value for _, entry in entries for value in entry["curve"]["values"]]
    y = encode_quantitative(
        "value", title=None, scale={"domain": [min(values, default=0), max(values, default=0)], "nice": True}
    )
    figures = []
    for feature in list(dict.fromkeys(entry["name"] for _, entry in entries))[:CURVE_COUNT]:
        curves = {name: entry["curve"] for name, entry in entries if entry["name"] == feature}
        is_numeric = all(not isinstance(curve["levels"][0][0], str) for curve in curves.values())
        records = [
            {"name": name, "level": level, "value": value}
            for name, curve in curves.items()
            for level, value in zip(
                curve["levels"][0] if is_numeric else _format_levels(curve["levels"][0]), curve["values"], strict=True
            )
        ]
        missing = [
            format_value(record["value"], "+") for record in records if is_numeric and record["level"] == MISSING
        ]
        records = [record for record in records if not (is_numeric and record["level"] == MISSING)]
        x = encode_quantitative("level", scale={"zero": False}) if is_numeric else {"field": "level", "type": "nominal"}
        mark = (
            {"type": "line", "point": {"size": 16}} if is_numeric else {"type": "point", "filled": True, "opacity": 1}
        )
        layers = [
            {"mark": {"type": "rule", "color": MUTED_COLOR}, "encoding": {"y": {"datum": 0}}},
            build_layer(records, mark, {"x": x | {"title": None}, "y": y, "color": _encode_color(list(documents))}),
        ]
        chart = {"data": {"values": [{}]}, "width": CURVE_WIDTH, "height": 150, "layer": layers}
        figures.append(
            Figure(
                "",
                escape_control_characters(feature),
                f"Where missing: {', '.join(missing)}." if missing else "",
                chart,
            )
        )
    return figures


def build_surface_figures(documents: Documents) -> list[Figure]:
    entries = [
        (name, entry) for name, document in documents.items() for entry in document["sets"] if entry.get("surface")
    ]
    pairs = dict.fromkeys(
        frozenset(entry["features"]) for _, entry in sorted(entries, key=lambda item: -item[1]["variance_share"])
    )
    figures = []
    for pair in list(pairs)[:SURFACE_COUNT]:
        matching = {name: entry for name, entry in entries if set(entry["features"]) == pair}
        limit = max(
            abs(value or 0) for entry in matching.values() for row in entry["surface"]["values"] for value in row
        )
        panels = [
            _plot_surface(entry, limit) | ({"title": {"text": name, "fontSize": 12}} if len(documents) > 1 else {})
            for name, entry in matching.items()
        ]
        others = [name for name in documents if name not in matching]
        caption = f"It is not among the strongest pairs of {', '.join(others)}." if others else ""
        figures.append(
            Figure("", format_set_name(next(iter(matching.values()))["features"]), caption, {"hconcat": panels})
        )
    return figures


def _plot_surface(entry: Document, limit: float) -> Chart:
    labels = [_format_levels(levels) for levels in entry["surface"]["levels"]]
    records = [
        {"0": first, "1": second, "value": value}
        for first, row in zip(labels[0], entry["surface"]["values"], strict=True)
        for second, value in zip(labels[1], row, strict=True)
        if value is not None
    ]
    x, y = sorted(range(2), key=lambda axis: -len(labels[axis]))
    encoding = {
        channel: {
            "field": str(axis),
            "type": "ordinal",
            "title": shorten_name(entry["features"][axis]),
            "scale": {"domain": domain},
            "axis": {"labelOverlap": "parity", "labelSeparation": 3} | angle,
        }
        for channel, axis, domain, angle in (
            ("x", x, labels[x], {"labelAngle": -90 * (max(map(len, labels[x])) > 6)}),
            ("y", y, labels[y][::-1], {}),
        )
    }
    encoding["color"] = encode_quantitative("value", title=None, scale=build_diverging_scale(limit))
    size = {"width": SURFACE_SIZE * 1.5, "height": min(SURFACE_SIZE, 40 * len(labels[y]))}
    return build_layer(records, {"type": "rect"}, encoding) | size | {"view": {"fill": "#d0d5dd"}}

"""Plots of pairs: heatmap, network, and the dependence of one pair's value on its features' values."""

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from synergy_cli.core.formatting import format_count
from synergy_cli.report.labels import deduplicate_labels
from synergy_cli.report.marks import (
    LINE_HEIGHT,
    TEXT_MARK,
    TOOLTIP,
    build_layer,
    build_value_axis,
    encode_quantitative,
    format_tooltip,
    format_value,
)
from synergy_cli.report.style import (
    CATEGORY_COLORS,
    MUTED_COLOR,
    SEQUENTIAL_COLORS,
    Figure,
    build_diverging_scale,
    format_set_name,
    shorten_name,
)
from synergy_cli.report.views import PlotOptions, SetView

MAX_HEATMAP_FEATURES, MAX_NETWORK_FEATURES, MAX_NETWORK_PAIRS = 15, 12, 20
MAX_SEQUENCE_FEATURES, MAX_SEQUENCE_PAIRS = 256, 1_000
LABEL_MARGIN = 104
MAX_AXIS_LEVELS, MAX_DISCRETE_VALUES = 16, 4
NO_PAIRS_CAPTION = "No pair stands out from its error."
GRADIENT_LEGEND = {"gradientLength": 140, "tickCount": 3}


def _select_top_features(pairs: pl.DataFrame, max_count: int) -> tuple[list[str], list[dict[str, Any]]]:
    """Return up to `max_count` features of the largest pairs, and all pairs among them."""
    names: dict[str, None] = {}
    for features in pairs.head(max_count**2)["features"].to_list():
        if len(extended := names | dict.fromkeys(features)) > max_count:
            break
        names = extended
    is_selected = pl.col("features").list.eval(pl.element().is_in(list(names))).list.all()
    return list(names), pairs.filter(is_selected).to_dicts()


def plot_heatmap(
    significant: pl.DataFrame, value_title: str, is_signed: bool, options: PlotOptions, sequence: Sequence[str] = ()
) -> Figure:
    """`significant` has `features`, `size`, `value` and `error`, and is sorted by descending magnitude.

    `sequence` lists all features if they have an order of their own, which the axes then keep.
    """
    title, pairs = "Heat map of pairs", significant.filter(size=2)
    if pairs.is_empty():
        return Figure("heatmap", title, NO_PAIRS_CAPTION)
    names, shown = _select_top_features(pairs, MAX_HEATMAP_FEATURES)
    selection = f"The {len(names)} features of the strongest pairs."
    if options.has_feature_axis and len(sequence) <= MAX_SEQUENCE_FEATURES:
        names, shown = list(sequence), pairs.head(MAX_SEQUENCE_PAIRS).to_dicts()
        selection = f"The {len(shown):,} strongest pairs."
    elif set(names) <= set(sequence):
        names.sort(key=sequence.index)
    is_crowded = len(names) > 2 * MAX_HEATMAP_FEATURES
    labels = dict(zip(names, deduplicate_labels(options.labels[name] for name in names), strict=True))
    cells = [
        {"x": labels[x], "y": labels[y], "value": pair["value"], "tip": _format_tooltip(pair, is_signed)}
        for pair in shown
        for x, y in (pair["features"], pair["features"][::-1])
    ]
    max_magnitude = abs(shown[0]["value"])
    square = [0, {"expr": "min(width, height)"}]
    domain = {"domain": list(labels.values())}
    channel = {"type": "nominal", "title": None, "scale": domain}
    axis = {"ticks": False, "labelPadding": 6, "labelLimit": 170, "labelOverlap": len(names) > MAX_HEATMAP_FEATURES}
    sequential_scale = {"domain": [0, max_magnitude], "range": SEQUENTIAL_COLORS}
    scale = build_diverging_scale(max_magnitude) if is_signed else sequential_scale
    chart = {
        "data": {"values": cells},
        "height": min(max(21 * min(len(names), MAX_HEATMAP_FEATURES), 260), 50 * len(names)),
        "mark": {"type": "rect", "stroke": None if is_crowded else "white"},
        "encoding": {
            "x": channel | {"field": "x", "axis": axis | {"labelAngle": -90}, "scale": domain | {"range": square}},
            "y": channel | {"field": "y", "axis": axis},
            "color": encode_quantitative("value", scale=scale, title=value_title, legend=GRADIENT_LEGEND),
            **TOOLTIP,
        },
    }
    caption = "Blank pairs are 0 within their error, or not in the result."
    if len(shown) < len(pairs):
        caption = f"{selection} {caption}"
    return Figure("heatmap", title, caption, chart)


def _format_tooltip(pair: dict[str, Any], is_signed: bool) -> str:
    return format_tooltip(pair["features"], pair["value"], pair["error"], is_signed)


def plot_network(significant: pl.DataFrame, options: PlotOptions) -> Figure:
    title, pairs = "Network of pairs", significant.filter(size=2)
    if pairs.is_empty():
        return Figure("network", title, NO_PAIRS_CAPTION)
    names, shown = _select_top_features(pairs.head(MAX_NETWORK_PAIRS), MAX_NETWORK_FEATURES)
    main_effects = {features[0]: value for features, value in significant.filter(size=1)["features", "value"].rows()}
    nodes: dict[str, dict[str, Any]] = {}
    slot_count = len(names) + len(names) % 2  # even, so that no label lies on the vertical axis
    for index, name in enumerate(_order_nodes(names, shown)):
        angle = 2 * math.pi * (index + 0.5) / slot_count
        lines = options.labels.wrap_label(name)
        y_offset = (1 - len(lines)) * LINE_HEIGHT / 2 - math.cos(angle) ** 3 * 8 * len(lines)
        nodes[name] = {"x": math.sin(angle), "y": math.cos(angle), "value": main_effects.get(name, 0)}
        value_text = f": {format_value(main_effects[name])}" if name in main_effects else ""
        nodes[name] |= {"label": "\n".join(lines), "lift": y_offset, "tip": format_set_name([name]) + value_text}
    edges = [
        {"x": source["x"], "y": source["y"], "x2": target["x"], "y2": target["y"], "tip": _format_tooltip(pair, False)}
        | {"strength": pair["value"] / shown[0]["value"]}
        for pair in reversed(shown)
        for source, target in [map(nodes.__getitem__, pair["features"])]
    ]
    radius = f"min(width / 2 - {LABEL_MARGIN}, 170)"
    ranges = {"x": [f"width / 2 - {radius}", f"width / 2 + {radius}"], "y": ["height - 28", "28"]}
    scales = {name: {"domain": [-1, 1], "range": [{"expr": end} for end in ends]} for name, ends in ranges.items()}
    position = {name: encode_quantitative(name, axis=None, scale=scale) for name, scale in scales.items()} | TOOLTIP
    label = TEXT_MARK | {"align": {"expr": "datum.x < 0 ? 'right' : 'left'"}, "dx": {"expr": "datum.x < 0 ? -15 : 15"}}
    edge_width = encode_quantitative("strength", scale={"domain": [0, 1], "range": [0.7, 10]}, legend=None)
    edge_color = encode_quantitative("strength", scale={"domain": [-0.3, 1], "range": SEQUENTIAL_COLORS}, legend=None)
    edge_encoding = {"x2": {"field": "x2"}, "y2": {"field": "y2"}, "strokeWidth": edge_width, "color": edge_color}
    layers = [
        build_layer(edges, {"type": "rule", "strokeCap": "round"}, edge_encoding),
        {
            "mark": {"type": "circle", "color": "#b4bac6", "stroke": "white", "opacity": 1},
            "encoding": {"size": encode_quantitative("value", scale={"range": [70, 600], "zero": True}, legend=None)},
        },
        {"mark": label | {"dy": {"expr": "datum.lift"}}, "encoding": {"text": {"field": "label"}}},
    ]
    height = {2: 70, 3: 240, 4: 240}.get(len(names), 350)
    chart = {"data": {"values": list(nodes.values())}, "height": height, "encoding": position, "layer": layers}
    caption = f"The strongest {len(shown)} of {len(pairs):,} pairs. " if len(shown) < len(pairs) else ""
    caption += f"A line's width shows the pair's mean absolute value, up to {format_value(shown[0]['value'])}, "
    caption += "and a dot's size that of the feature alone."
    return Figure("network", title, caption, chart)


def _order_nodes(names: list[str], pairs: list[dict[str, Any]]) -> list[str]:
    """Order the nodes greedily, so that each is followed by its remaining neighbor of largest weight."""
    weights = {frozenset(pair["features"]): pair["value"] for pair in pairs}
    order, remaining = names[:1], names[1:]
    while remaining:
        order.append(max(remaining, key=lambda name: weights.get(frozenset((name, order[-1])), 0)))
        remaining.remove(order[-1])
    return order


def plot_dependence(pair: SetView, row_count: int, options: PlotOptions) -> Figure:
    title = options.labels.format_set(pair.features).replace("\n", " ") + ", by the values of both"
    x_values, color_values = (
        select_column(name, columns, pair.values) for name, columns in zip(pair.features, pair.inputs, strict=True)
    )
    if not pair.is_requested and color_values.n_unique() > x_values.n_unique():
        x_values, color_values = color_values, x_values
    points = pl.DataFrame({"x": x_values, "shade": color_values, "y": pair.values}).drop_nulls()
    if points.is_empty():
        return Figure("pair", title, "In every sampled row, one of the two features is missing.")
    x_title = options.labels[x_values.name]
    x = encode_quantitative("x", scale={"zero": False, "padding": 8, "nice": False}, axis=build_value_axis(x_title))
    if not x_values.dtype.is_numeric():
        points, levels = convert_to_levels(points, "x", MAX_AXIS_LEVELS)
        x = {"field": "x", "type": "nominal", "scale": {"domain": levels}, "axis": {"labelAngle": -45}}
    viridis = {"scheme": {"name": "viridis", "extent": [0, 0.9]}}
    color = encode_quantitative("shade", scale=viridis, legend=GRADIENT_LEGEND)
    max_discrete_count = max(min(MAX_DISCRETE_VALUES, len(color_values) // 2), 1)
    if not color_values.dtype.is_numeric() or color_values.n_unique() <= max_discrete_count:
        points, levels = convert_to_levels(points, "shade", len(CATEGORY_COLORS))
        legend = {"columns": 2 if max(map(len, levels)) > 6 else 4, "symbolOpacity": 1, "labelLimit": 120}
        color = {"field": "shade", "type": "nominal", "scale": {"domain": levels}, "legend": legend}
    y = encode_quantitative("y", axis=build_value_axis(f"value of the pair ({options.unit})", tickCount=6))
    scatter = build_layer(
        points.with_columns(pl.col(pl.Float64).round_sig_figs(7)).to_dicts(),
        {"type": "circle", "size": 26 if len(points) > 200 else 60, "opacity": 0.65},
        {"x": x | {"title": x_title}, "y": y, "color": color | {"title": options.labels[color_values.name]}},
    )
    zero_line = build_layer([{}], {"type": "rule", "color": MUTED_COLOR}, {"y": {"datum": 0}})
    caption = "What the two features add together, beyond what each adds alone. Each dot is a row"
    caption += f", {len(pair.values):,} of {row_count:,}." if len(pair.values) < row_count else "."
    if pair.is_truncated:
        caption += " Rows where `top` dropped the pair, as too weak, are missing."
    if missing_count := len(pair.values) - len(points):
        caption += f" Left out for a missing value: {format_count(missing_count, 'row')}."
    return Figure("pair", title, caption, {"height": 320, "layer": [zero_line, scatter]})


def select_column(feature: str, columns: pl.DataFrame, values: pl.Series) -> pl.Series:
    """Reduce a group to one column: the active level if it is one-hot, or else the best correlated with |`values`|."""
    columns = columns.with_columns(pl.when(pl.col(pl.Float64).is_finite()).then(pl.col(pl.Float64)))
    numeric = columns.select(pl.col(pl.Float64))
    if columns.width == 1 or not numeric.width:
        return columns.to_series()
    matrix = np.nan_to_num(numeric.to_numpy())
    if np.isin(matrix, (0, 1)).all() and matrix.sum(axis=1).max() <= 1:
        active_indices = np.where(matrix.any(axis=1), matrix.argmax(axis=1), -1)
        return pl.Series(feature, [*numeric.columns, "none"]).gather(active_indices)
    centered = matrix - matrix.mean(axis=0)
    scores = abs(abs(values.to_numpy()) @ centered) / np.maximum(np.linalg.norm(centered, axis=0), 1e-300)
    return numeric.to_series(int(scores.argmax()))


def convert_to_levels(points: pl.DataFrame, name: str, max_count: int) -> tuple[pl.DataFrame, list[str]]:
    """Convert the column `name` to at most `max_count` labels, merging the rarest."""
    counts = Counter(points[name].to_list())
    levels = sorted(level for level, _ in counts.most_common(max_count if len(counts) <= max_count else max_count - 1))
    texts = [shorten_name(level) or "(empty)" if isinstance(level, str) else f"{level:.7g}" for level in levels]
    *labels, other = deduplicate_labels([*texts, f"{len(counts) - len(levels)} others"])
    relabeled = pl.col(name).replace_strict(levels, labels, default=other, return_dtype=pl.String)
    return points.with_columns(relabeled), [*labels, other] if len(levels) < len(counts) else labels

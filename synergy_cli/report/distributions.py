"""Plots of each row's value of a set: the beeswarm, and a feature's main-effect curve."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import polars as pl

from synergy_cli.core.arrays import Floats
from synergy_cli.core.formatting import format_count
from synergy_cli.report.marks import build_layer, build_list_chart, build_value_axis, encode_quantitative, format_value
from synergy_cli.report.pairs import MAX_AXIS_LEVELS, convert_to_levels, select_column
from synergy_cli.report.style import MUTED_COLOR, SEQUENTIAL_COLORS, Figure, format_set_name
from synergy_cli.report.views import PlotOptions, SetView

SWARM_BIN_COUNT, SWARM_HALF_HEIGHT, MAX_DOT_SPACING = 80, 11.0, 2.5
SWARM_ROW_HEIGHT = 30
MAX_DISTINCT_POINTS, MAX_CURVE_POINTS = 100, 40
"""The curve has a point for each distinct value up to the first count, and else so many quantile bins."""
DOT_COLOR, CURVE_COLOR = "#98a2b3", SEQUENTIAL_COLORS[2]
VALUE_SCHEME = {"name": "viridis", "extent": [0, 0.9]}


def plot_beeswarm(views: Sequence[SetView], row_count: int, options: PlotOptions) -> Figure:
    title = "Each row's values"
    if not views:
        return Figure("beeswarm", title, "No set stands out from its error.")
    span: float = max(view.values.max() for view in views) - min(view.values.min() for view in views)  # type: ignore[assignment,operator,type-var]
    records, dots = [], []
    for index, view in enumerate(view.thin_out(options.max_dots) for view in views):
        records.append({"label": options.labels.format_set(view.features), "tip": format_set_name(view.features)})
        offsets = _compute_offsets(view.values.to_numpy(), (span or 1) / SWARM_BIN_COUNT)
        columns = {"x": view.values.round_sig_figs(4), "offset": offsets.round(1), "rank": _rank_inputs(view)}
        dots += pl.DataFrame(columns).with_columns(place=index).to_dicts()
    legend = {"gradientLength": 140, "values": [0, 1], "labelExpr": "datum.value ? 'high' : 'low'"}
    scale = {"scheme": VALUE_SCHEME, "domain": [0, 1]}
    color = encode_quantitative("rank", scale=scale, legend=legend, title="the feature's value")
    x = {"x": encode_quantitative("x", axis=build_value_axis(options.unit), scale={"padding": 6, "nice": False})}
    mark = {"type": "circle", "size": 14, "opacity": 0.8, "yOffset": {"expr": "datum.offset"}, "tooltip": None}
    unranked, ranked = ([dot for dot in dots if (dot["rank"] is None) == is_none] for is_none in (True, False))
    layers = [
        build_layer([{}], {"type": "rule", "color": MUTED_COLOR}, {"x": {"datum": 0}, "y": None}),
        *([build_layer(unranked, mark | {"color": DOT_COLOR}, x)] if unranked else []),
        *([build_layer(ranked, mark, x | {"color": color})] if ranked else []),
    ]
    chart = build_list_chart(records, *layers)
    chart["height"] = max(chart["height"], SWARM_ROW_HEIGHT * len(records))
    caption = f"Each dot is a row{_format_sample(min(len(views[0].values), options.max_dots), row_count)}."
    if ranked and unranked:
        caption += " Grey dots are pairs, categories and missing values."
    if any(view.is_truncated for view in views):
        caption += " A row that doesn't list a set has no dot there."
    return Figure("beeswarm", title, caption, chart)


def _compute_offsets(values: Floats, bin_width: float) -> Floats:
    """Return each dot's vertical offset in pixels. The dots of a bin alternate around the center line."""
    bins = pl.Series(np.round(values / bin_width)).to_frame("bin")
    ranks, counts = bins.select(pl.int_range(pl.len()).over("bin"), pl.len().over("bin").alias("count")).to_numpy().T
    levels = (ranks + 1) // 2 * np.where(ranks % 2, 1, -1)
    # A bin's height grows as the root of its count, so that a peak at 0 doesn't flatten the others.
    offsets: Floats = levels * np.minimum(2 * SWARM_HALF_HEIGHT / np.sqrt(counts * counts.max()), MAX_DOT_SPACING)
    return offsets


def _rank_inputs(view: SetView) -> pl.Series:
    """Return each row's rank from 0 to 1 by the value of a numeric feature, and else null."""
    if (
        len(view.inputs) == 1
        and (inputs := select_column(view.features[0], view.inputs[0], view.values)).dtype.is_numeric()
    ):
        ranks = inputs.rank().to_frame("rank").select((pl.all() - pl.all().min()) / (pl.all().max() - pl.all().min()))
        return ranks.to_series().fill_nan(0.5).round(2)
    return pl.Series([None] * len(view.values), dtype=pl.Float64)


def plot_main_effect(view: SetView, row_count: int, options: PlotOptions) -> Figure:
    inputs = select_column(view.features[0], view.inputs[0], view.values)
    title = f"{options.labels[view.features[0]]}, by its value"
    all_points = pl.DataFrame({"x": inputs, "y": view.values})
    if (points := all_points.drop_nulls()).is_empty():
        return Figure("effect", title, "The feature is missing in every sampled row.")
    x_title, is_numeric = options.labels[inputs.name], inputs.dtype.is_numeric()
    x: dict[str, Any] = encode_quantitative(
        "x", scale={"zero": False, "padding": 8, "nice": False}, axis=build_value_axis(x_title, format="~r")
    )
    if is_numeric:
        bins = (
            pl.col("x").rank("dense")
            if inputs.n_unique() <= MAX_DISTINCT_POINTS
            else pl.col("x").rank("min") * MAX_CURVE_POINTS // (len(points) + 1)
        )
        curve = points.group_by(bin=bins).agg(pl.col("x", "y").mean()).sort("x").drop("bin")
        curve_mark: dict[str, Any] = {"type": "line", "strokeWidth": 2}
    else:
        points, levels = convert_to_levels(points, "x", MAX_AXIS_LEVELS)
        x = {
            "field": "x",
            "type": "nominal",
            "title": x_title,
            "scale": {"domain": levels},
            "axis": {"labelAngle": -45},
        }
        curve = points.group_by("x", maintain_order=True).mean()
        curve_mark = {"type": "tick", "thickness": 3, "size": 24, "orient": "horizontal"}
    encoding = {"x": x, "y": encode_quantitative("y", axis=build_value_axis(options.unit, tickCount=5))}
    dots = points.gather_every(-(-len(points) // options.max_dots)).unique(maintain_order=True)
    layers = [
        build_layer([{}], {"type": "rule", "color": MUTED_COLOR}, {"y": {"datum": 0}}),
        build_layer(_to_records(dots), {"type": "circle", "size": 20, "opacity": 0.5, "color": DOT_COLOR}, encoding),
        build_layer(_to_records(curve), curve_mark | {"color": CURVE_COLOR}, encoding),
    ]
    caption = f"The feature's own value in each row{_format_sample(len(all_points), row_count)}, and its mean."
    if len(missing := all_points.filter(pl.col("x").is_null())["y"]):
        mean = format_value(missing.to_numpy().mean(), "+")
        caption += f" It is missing in {format_count(len(missing), 'row')}, where the mean is {mean}."
    if view.is_truncated:
        caption += " Rows that don't list it are left out."
    return Figure("effect", title, caption, {"height": 220, "layer": layers})


def _to_records(points: pl.DataFrame) -> list[dict[str, Any]]:
    return points.with_columns(pl.col(pl.Float64).round_sig_figs(7)).to_dicts()


def _format_sample(sample_size: int, row_count: int) -> str:
    return f" ({sample_size:,} of {row_count:,})" if sample_size < row_count else ""

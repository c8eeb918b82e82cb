"""Plots with one row or column per set: top sets, size shares, method disagreement, waterfall and UpSet."""

import math
from collections.abc import Mapping
from typing import Any

import polars as pl

from synergy_cli.comparison.significance import compute_bonferroni_factor
from synergy_cli.comparison.summary import GroupSummary
from synergy_cli.core.formatting import format_count, format_percentage, format_set_size, format_share, is_imprecise
from synergy_cli.report.marks import (
    COLOR_BY_SIGN,
    TOOLTIP,
    build_error_bars,
    build_layer,
    build_list_chart,
    build_value_axis,
    encode_quantitative,
    format_tooltip,
    format_value,
    format_with_error,
)
from synergy_cli.report.style import GRID_COLOR, SEQUENTIAL_COLORS, TEXT_COLOR, Figure, format_set_name, shorten_name
from synergy_cli.report.views import PlotOptions, RowView
from synergy_cli.results.input_values import FeatureValue, format_input

BAR_MARK = {"type": "bar", "height": 15}
SINGLETON_COLOR, INTERACTION_COLOR = "#b4bac6", SEQUENTIAL_COLORS[2]
COLOR_BY_SIZE = {"condition": {"test": "datum.size > 1", "value": INTERACTION_COLOR}, "value": SINGLETON_COLOR}
MAX_UPSET_SETS, UPSET_BARS_HEIGHT, UPSET_ROW_HEIGHT = 10, 130, 19
MAX_LABEL_LENGTH, MIN_VALUE_LENGTH, MAX_BASELINE_LABEL_LENGTH = 30, 12, 48
NO_SETS_CAPTION = "No set stands out from its error."


def select_displayed_sets(significant: pl.DataFrame, count: int) -> pl.DataFrame:
    """Select the first `count` sets, reserving half for interactions even if singletons are larger."""
    is_interaction = pl.col("size") > 1
    is_reserved = is_interaction & (is_interaction.cum_sum() <= count // 2)
    return significant.filter(is_reserved | ((~is_reserved).cum_sum() <= count - is_reserved.sum()))


def plot_top_sets(group: GroupSummary, options: PlotOptions) -> Figure:
    title, significant = "Strongest sets", group.significant_sets
    if significant.is_empty():
        return Figure("strongest", title, NO_SETS_CAPTION)
    records = []
    for record in select_displayed_sets(significant, options.top).to_dicts():
        value, error, truncation_error = record["mean_abs"], record["error"], record["truncation_error"]
        mean, std = format_value(record["mean"], "+"), format_value(record["std"])
        details = f"{format_with_error(value, error)}; mean {mean}; spread {std}"
        low, high = format_value(value), format_value(value + truncation_error)
        if truncation_error:
            details = f"{low} to {high}"
        if truncation_error == math.inf:
            details, truncation_error = f"at least {low}", 0
        text = low if low == high else f"≥ {low}"
        records.append(
            {"label": options.labels.format_set(record["features"]), "text": text}
            | {"value": value, "size": record["size"], "low": value - error, "high": value + error + truncation_error}
            | {"tip": f"{format_set_name(record['features'])}: {details}"}
        )
    x = encode_quantitative("value", axis=build_value_axis("mean absolute value"))
    caption = f"Over {format_count(group.rows, 'row')} ({options.unit})."
    caption += " Interactions are purple, and whiskers are errors."
    if len(significant) > len(records):
        caption += f" Not shown: {format_count(len(significant) - len(records), 'other set')}."
    if insignificant_count := len(group.sets) - len(significant):
        caption += f" At 0 within the error: {format_count(insignificant_count, 'set')}."
    bars = {"mark": BAR_MARK, "encoding": {"x": x, "color": COLOR_BY_SIZE}}
    return Figure("strongest", title, caption, build_list_chart(records, bars, build_error_bars()))


def plot_size_shares(group: GroupSummary) -> Figure:
    title = "Summed |values| by size"
    if group.shares is None:
        return Figure("shares", title, "It is unknown, since the result keeps only some sets.")
    if group.significant_sets.is_empty():
        return Figure("shares", title, NO_SETS_CAPTION)
    records = [
        record
        | {"label": format_set_size(record["size"]), "text": format_percentage(record), "tip": format_share(record)}
        | ({"share": record["low"]} if is_imprecise(record) else {})
        for record in group.shares.to_dicts()
    ]
    x = encode_quantitative("share", scale={"domain": [0, 1]}, axis=build_value_axis("share", format="%"))
    bars = {"mark": BAR_MARK, "encoding": {"x": x, "color": COLOR_BY_SIZE}}
    caption = "Summed over sets and rows; these are not shares of variance. Whiskers span what the errors allow."
    return Figure("shares", title, caption, build_list_chart(records, bars, build_error_bars()))


def plot_method_disagreement(
    sets_by_method: Mapping[str, pl.DataFrame], value_title: str, options: PlotOptions
) -> Figure:
    """Plot the sets whose error intervals are furthest apart. Each frame has `set`, `features`, `value` and `error`."""
    title, value, error = "Where the methods disagree", pl.col("value"), pl.col("error")
    error *= compute_bonferroni_factor(max(map(len, sets_by_method.values())))
    all_sets = pl.concat(
        sets.select("set", "features", "value", "error", method=pl.lit(name)) for name, sets in sets_by_method.items()
    )
    all_sets = all_sets.filter(pl.col("error").is_finite())
    gaps = all_sets.with_columns(gap=((value - error).max() - (value + error).min()).over("set"))
    disagreeing = gaps.filter(pl.col("gap") > 0).sort("gap", descending=True, maintain_order=True)
    if disagreeing.is_empty():
        return Figure("methods", title, "Nowhere: on the sets that they share, they agree within their errors.")
    top_sets = disagreeing["set"].unique(maintain_order=True)[: options.top]
    shown = disagreeing.filter(pl.col("set").is_in(top_sets.implode()))
    records, points = [], []
    for index, sets in enumerate(shown.partition_by("set")):
        features, values = sets["features"][0].to_list(), sets["value"].to_list()
        label = options.labels.format_set(features)
        records.append({"label": label, "low": min(values), "high": max(values), "tip": format_set_name(features)})
        points += [
            {"place": index, "method": method, "value": value, "tip": f"{method}: {format_with_error(value, error)}"}
            for method, value, error in sets.select("method", "value", "error").rows()
        ]
    method = {"field": "method", "type": "nominal", "title": None, "scale": {"domain": list(sets_by_method)}}
    x = encode_quantitative("value", axis=build_value_axis(value_title), scale={"padding": 8})
    color = method | {"legend": {"direction": "vertical", "labelLimit": 190}}
    point = {"type": "point", "size": 70, "strokeWidth": 2, "opacity": 0.9}
    point_layer = build_layer(points, point, {"x": x, "color": color, "shape": method})
    span_layer = build_error_bars() | {"mark": {"type": "rule", "color": GRID_COLOR, "strokeWidth": 5}}
    caption = f"The sets with the widest gap between methods, beyond their errors ({options.unit})."
    return Figure("methods", title, caption, build_list_chart(records, span_layer, point_layer))


def plot_waterfall(row: RowView, options: PlotOptions) -> Figure:
    significant = row.significant_sets
    shown = select_displayed_sets(significant, options.top)
    sets = list(map(row.describe_set, shown["features"].to_list()))
    steps: list[tuple[dict[str, Any], float, str]] = [
        (
            {"label": _format_values_label(features, options), "value": value},
            error,
            format_tooltip([item.format_label() for item in features], value, error),
        )
        for features, value, error in zip(sets, shown["value"], shown["error"], strict=True)
    ]
    shown_sum, significant_sum, total_sum = (float(sets["value"].sum()) for sets in (shown, significant, row.sets))
    remainders = {
        format_count(len(significant) - len(shown), "other set"): significant_sum - shown_sum,
        f"{format_count(len(row.sets) - len(significant), 'set')} within the error": total_sum - significant_sum,
        "not in the result's sets": row.prediction - row.baseline_prediction - total_sum,
    }
    min_visible = max(abs(value) for value in (*shown["value"], *remainders.values())) / 2000
    steps += [
        ({"label": label, "value": value, "rest": True}, 0.0, f"{label}: {format_value(value, '+')}")
        for label, value in remainders.items()
        if abs(value) > min_visible
    ]
    position, records = row.baseline_prediction, [_build_endpoint("baseline", row.baseline_prediction)]
    for step, error, tooltip in steps:
        start, position = position, position + step["value"]
        bounds = {"start": start, "end": position, "low": position - error, "high": position + error}
        records.append(step | bounds | {"text": format_value(step["value"], "+"), "tip": tooltip})
    records.append(_build_endpoint("prediction", row.prediction))
    x = encode_quantitative("start", scale={"zero": False, "padding": 6}, axis=build_value_axis(options.unit))
    remainder_color = {"test": "datum.rest", "value": SINGLETON_COLOR}
    color = COLOR_BY_SIGN | {"condition": [remainder_color, COLOR_BY_SIGN["condition"]]}
    bars = {"mark": BAR_MARK, "encoding": {"x": x, "x2": {"field": "end"}, "color": color}}
    diamond = {"type": "point", "shape": "diamond", "fill": TEXT_COLOR, "stroke": None, "size": 90, "opacity": 1}
    markers = {"transform": [{"filter": "datum.bold"}], "mark": diamond, "encoding": {"x": encode_quantitative("end")}}
    chart = build_list_chart(records, bars, markers, build_error_bars())
    caption = "Orange sets raise the prediction, and blue ones lower it. Whiskers are errors."
    if baseline := row.describer.format_baseline([item for features in sets for item in features]):
        caption += f" Baseline: {', '.join(shorten_name(label, MAX_BASELINE_LABEL_LENGTH) for label in baseline)}."
    if row.status == "unconverged":
        caption += " This row didn't reach its tolerance."
    return Figure("waterfall", "From baseline to prediction", caption, chart)


def _format_values_label(features: list[FeatureValue], options: PlotOptions) -> str:
    values = (
        shorten_name(format_input(item.values["value"]), max(MAX_LABEL_LENGTH - len(item.name), MIN_VALUE_LENGTH))
        if item.values
        else ""
        for item in features
    )
    return options.labels.format_set([item.name for item in features], [value and f" = {value}" for value in values])


def _build_endpoint(label: str, value: float) -> dict[str, Any]:
    texts = {"label": label, "text": format_value(value), "tip": f"{value:.6g}"}
    return texts | {"bold": True, "start": value, "end": value}


def plot_upset(significant: pl.DataFrame, value_title: str, is_signed: bool, options: PlotOptions) -> Figure:
    """Draw an UpSet plot (Lex et al., 2014). `significant` is as for `pairs.plot_heatmap`."""
    title, higher_order = "Sets of three or more", significant.filter(pl.col("size") > 2)
    if higher_order.is_empty():
        return Figure("upset", title, "None stands out from its error.")
    sets = higher_order.head(MAX_UPSET_SETS).select("features", "value", "error").rows()
    names = list(dict.fromkeys(name for features, _, _ in sets for name in features))
    y_by_feature = {name: UPSET_BARS_HEIGHT + UPSET_ROW_HEIGHT * (index + 1) for index, name in enumerate(names)}
    columns, points = [], []
    for index, (features, value, error) in enumerate(sets):
        fields = {"place": index, "tip": format_tooltip(features, value, error, is_signed)}
        member_ys = [y_by_feature[name] for name in features]
        bounds = {"top": min(member_ys), "bottom": max(member_ys)}
        columns.append(fields | bounds | {"value": value, "low": value - error, "high": value + error})
        points += [fields | {"depth": y_by_feature[name], "member": name in features} for name in names]
    x = {"x": {"field": "place", "type": "ordinal", "axis": None}, **TOOLTIP}
    axis = build_value_axis(value_title, tickCount=3, titleY=UPSET_BARS_HEIGHT / 2)
    y = encode_quantitative("value", scale={"range": [UPSET_BARS_HEIGHT, 0]}, axis=axis)
    y_position = {"y": {"expr": "datum.depth"}}
    dot_color = {"condition": {"test": "datum.member", "value": TEXT_COLOR}, "value": GRID_COLOR}
    layers = [
        {
            "mark": {"type": "bar", "width": {"expr": f"min(0.7 * width / {len(sets)}, 36)"}},
            "encoding": x | {"y": y, "color": COLOR_BY_SIGN if is_signed else {"value": INTERACTION_COLOR}},
        },
        build_error_bars("y") | {"encoding": x | build_error_bars("y")["encoding"]},
        build_layer(points, {"type": "circle", "size": 80, "opacity": 1, **y_position}, x | {"color": dot_color}),
        {
            "mark": {"type": "rule", "color": TEXT_COLOR, "strokeWidth": 2},
            "encoding": x | {"y": {"value": {"expr": "datum.top"}}, "y2": {"value": {"expr": "datum.bottom"}}},
        },
        {
            "data": {"values": [{"label": options.labels[name], "depth": y_by_feature[name]} for name in names]},
            "mark": {"type": "text", "align": "right", "baseline": "middle", "x": -8, **y_position},
            "encoding": {"text": {"field": "label"}},
        },
    ]
    chart = {"data": {"values": columns}, "height": max(y_by_feature.values()) + 8, "layer": layers}
    caption = "Each bar is the set of the features marked below it."
    if len(sets) < len(higher_order):
        caption += f" The strongest {len(sets)} of {len(higher_order):,}."
    return Figure("upset", title, caption, chart)

"""Plotting a surface: a curve or bars for one feature, and curves or a heatmap for two."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Floats
from synergy_cli.core.errors import SynergyError, escape_control_characters
from synergy_cli.report.marks import COLOR_BY_SIGN, build_layer, encode_quantitative
from synergy_cli.report.style import (
    CATEGORY_COLORS,
    MUTED_COLOR,
    TEXT_COLOR,
    WIDTH,
    Chart,
    build_diverging_scale,
    format_set_name,
    shorten_name,
)
from synergy_cli.surface.axes import Axis
from synergy_cli.surface.surface import Surface

MAX_MARKS = 2**16
MAX_DATA_POINTS = 600
HEIGHT, BAND_HEIGHT, FACET_COLUMNS = 380, 20, 3
MAX_TITLE_LENGTH, MAX_LABEL_WIDTH = 70, 260
POSITION_CHANNELS = ("x", "y")


def draw_surface(surface: Surface) -> Chart:
    if surface.values.size > MAX_MARKS:
        raise SynergyError(
            f"The surface has {surface.values.size:,} values, and a plot takes up to {MAX_MARKS:,}. "
            "Lower --points, or write a table."
        )
    # The x axis gets a numeric feature, or else the one with fewer categories, so that labels stay horizontal.
    axis_order = sorted(range(len(surface.axes)), key=lambda index: _count_categories(surface.axes[index]))
    axes = [surface.axes[index] for index in axis_order]
    values = surface.significant_values.transpose(0, *(index + 1 for index in axis_order))
    value_encoding = encode_quantitative("value", title=f"synergy ({surface.unit})")
    is_numeric = [axis.numbers is not None for axis in axes]
    is_heatmap = len(axes) == 2 and (is_numeric != [True, False] or len(axes[1].labels) > len(CATEGORY_COLORS))
    scale = 1 if len(surface.targets) == 1 else 0.55
    size = {"width": WIDTH * scale, "height": HEIGHT * scale}
    if is_heatmap:
        color = {"scale": build_diverging_scale(float(np.nanmax(abs(values)))), "legend": {"gradientLength": 260}}
        layers = [_build_heatmap(axes, value_encoding | color)]
    elif is_numeric[0]:
        layers = [_build_curves(axes, value_encoding)]
    else:
        encoding = {"y": _encode_axis(axes[0], "x"), "x": value_encoding, "color": COLOR_BY_SIGN}
        layers = [{"mark": "bar", "encoding": encoding}]
    if not is_numeric[-1] and (is_heatmap or len(axes) == 1):
        min_height = BAND_HEIGHT * len(axes[-1].labels)
        size["height"] = max(min_height, min(2 * min_height, size["height"]))
    guides, captions = _build_guides(axes, is_heatmap)
    panel = {**size, "layer": layers + guides}
    records = _build_records(surface.targets, axes, values)
    chart = {"title": _build_title(surface, captions), "data": {"values": records}}
    if len(surface.targets) == 1:
        return chart | panel
    by_target = {"field": "target", "sort": None, "title": None, "header": {"labelFontSize": 13}}
    return chart | {"facet": by_target, "columns": FACET_COLUMNS, "spec": panel}


def _count_categories(axis: Axis) -> int:
    return len(axis.labels) if axis.numbers is None else 0


def _build_title(surface: Surface, captions: list[str]) -> Chart:
    if any(axis.numbers is not None and np.isnan(axis.numbers).any() for axis in surface.axes):
        captions.append("Missing values are in the table, but not drawn.")
    if not np.nan_to_num(surface.significant_values).any():
        captions.append("It is 0 everywhere, within the error.")
    description = "What it adds alone" if len(surface.axes) == 1 else "What they add together, beyond each alone,"
    target = f" for {shorten_name(surface.targets[0])}" if len(surface.targets) == 1 else ""
    lines = [f"{description} to the {surface.unit}{target}.", " ".join(captions), *surface.notes]
    name = format_set_name([shorten_name(axis.name, MAX_TITLE_LENGTH // 2) for axis in surface.axes])
    subtitle = [escape_control_characters(line) for line in lines if line]
    return {"text": f"Synergy of {name}", "subtitle": subtitle, "offset": 12}


def _build_records(targets: Sequence[str], axes: Sequence[Axis], values: Floats) -> list[dict[str, Any]]:
    levels = [_build_levels(axis, position) for axis, position in zip(axes, POSITION_CHANNELS, strict=False)]
    records = []
    for (target, *indices), value in np.ndenumerate(values):
        level_fields = [level[index] for level, index in zip(levels, indices, strict=True)]
        if all(level_fields):
            record = {
                "target": escape_control_characters(targets[target]),
                "value": None if np.isnan(value) else float(value),
            }
            records.append(record | {key: item for fields in level_fields for key, item in fields.items()})
    return records


def _build_levels(axis: Axis, position: str) -> list[dict[str, Any]]:
    """Return the record fields of each level. A missing numeric level has no position, so its dict is empty."""
    if axis.numbers is None:
        return [{position: escape_control_characters(label)} for label in axis.labels]
    numbers = axis.numbers[~np.isnan(axis.numbers)]
    midpoints = (numbers[1:] + numbers[:-1]) / 2
    if len(numbers) > 1:
        edges = np.concatenate([2 * numbers[:1] - midpoints[:1], midpoints, 2 * numbers[-1:] - midpoints[-1:]])
    else:
        edges = np.concatenate([numbers - 0.5, numbers + 0.5])
    fields = (position, f"{position}_from", f"{position}_to")
    levels = [
        dict(zip(fields, map(float, level), strict=True)) for level in zip(numbers, edges, edges[1:], strict=False)
    ]
    return levels + [{}] * (len(axis.numbers) - len(numbers))


def _encode_axis(axis: Axis, field: str) -> Chart:
    channel = {"field": field, "title": shorten_name(axis.name, MAX_TITLE_LENGTH)}
    if axis.numbers is None:
        return channel | {"type": "nominal", "sort": None, "axis": {"labelLimit": MAX_LABEL_WIDTH}}
    return channel | {"type": "quantitative", "scale": {"zero": False, "nice": False}, "axis": {"tickCount": 8}}


def _build_heatmap(axes: Sequence[Axis], value_encoding: Chart) -> Chart:
    encoding = {"color": value_encoding}
    for axis, position in zip(axes, POSITION_CHANNELS, strict=True):
        channel = encoding[position] = _encode_axis(axis, position if axis.numbers is None else f"{position}_from")
        channel["axis"]["grid"] = False
        if axis.numbers is None:
            channel["scale"] = {"round": True}
            channel["axis"]["labelAngle"] = -35 if position == "x" else 0
        else:
            encoding[f"{position}2"] = {"field": f"{position}_to"}
    # Cells overlap slightly or are pixel-aligned, to avoid antialiasing seams.
    overlap = {"x2Offset": 0.6, "y2Offset": -0.6}
    mark = {key: offset for key, offset in overlap.items() if key[:2] in encoding}
    return {"mark": {"type": "rect", **mark}, "encoding": encoding}


def _build_curves(axes: Sequence[Axis], value_encoding: Chart) -> Chart:
    encoding = {"x": _encode_axis(axes[0], "x"), "y": value_encoding}
    if len(axes) == 2:
        legend = {"labelLimit": MAX_LABEL_WIDTH, "orient": "right"}
        by_category = {"field": "y", "sort": None, "title": shorten_name(axes[1].name), "legend": legend}
        encoding |= {"color": by_category, "strokeDash": by_category}  # dashes show curves that coincide
    point = len(axes) == 1 and len(axes[0].labels) <= 31 and {"color": TEXT_COLOR}
    return {"mark": {"type": "line", "color": TEXT_COLOR, "point": point}, "encoding": encoding}


def _build_guides(axes: Sequence[Axis], is_heatmap: bool) -> tuple[list[Chart], list[str]]:
    """Mark the baseline and the data, since a model extrapolates far from its data."""
    layers, samples, is_in_range = [], {}, np.ones(1, bool)
    for axis, position in zip(axes, POSITION_CHANNELS, strict=False):
        if axis.numbers is None or axis.sample_values is None or np.isnan(axis.numbers).all():
            continue
        low, high = np.nanmin(axis.numbers), np.nanmax(axis.numbers)
        samples[position] = axis.sample_values
        is_in_range = is_in_range & (low <= axis.sample_values) & (axis.sample_values <= high)
        if axis.baseline is not None and low <= axis.baseline <= high:
            rule = {"type": "rule", "color": MUTED_COLOR, "strokeDash": [4, 4]}
            layers.append(_build_guide_layer(rule, {position: np.array([axis.baseline])}))
    captions = ["Dashes mark the baseline."] if layers else []
    if len(samples) == 2 or (samples and not is_heatmap):
        rows = np.flatnonzero(is_in_range)[:: max(1, np.count_nonzero(is_in_range) // MAX_DATA_POINTS)]
        dots = {"type": "circle", "size": 7, "color": TEXT_COLOR, "opacity": 0.3}
        ticks = {"type": "rule", "color": TEXT_COLOR, "opacity": 0.25, "y": "height", "y2": {"expr": "height - 8"}}
        layers.append(
            _build_guide_layer(dots if is_heatmap else ticks, {key: column[rows] for key, column in samples.items()})
        )
        captions.append(f"{'Dots' if is_heatmap else 'Ticks'} are rows of the data.")
    return layers, captions


def _build_guide_layer(mark: Chart, columns: dict[str, Floats]) -> Chart:
    records = [dict(zip(columns, map(float, row), strict=True)) for row in zip(*columns.values(), strict=True)]
    return build_layer(records, mark, {position: encode_quantitative(position) for position in columns})

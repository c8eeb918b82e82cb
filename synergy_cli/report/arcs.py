"""Shared parts of the image and text overlays: arcs for the top pairs, and the color and position encodings."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Floats
from synergy_cli.report.marks import COLOR_BY_SIGN, TOOLTIP, build_layer, encode_quantitative, format_tooltip
from synergy_cli.report.style import Chart, build_diverging_scale, format_set_name, shorten_name
from synergy_cli.report.views import RowView

MAX_ARCS = 6
MIN_RELATIVE_MAGNITUDE = 0.05
"""Pairs below this fraction of the largest magnitude get no arc."""
MIN_STROKE_WIDTH, MAX_STROKE_WIDTH = 1.2, 6
BEZIER_STEPS = np.linspace(0, 1, 17)[:, None]
Pair = tuple[list[str], float, float]
"""The features, the value and the error."""


def select_top_pairs(row: RowView) -> list[Pair]:
    pairs = row.significant_sets.filter(size=2).head(MAX_ARCS).select("features", "value", "error").rows()
    return [
        (names, value, error) for names, value, error in pairs if abs(value / pairs[0][1]) >= MIN_RELATIVE_MAGNITUDE
    ]


def get_main_effects(row: RowView) -> dict[str, tuple[float, float]]:
    """Map each feature to its (value, error). A value within its error becomes 0."""
    singletons = row.sets.filter(size=1).select("features", "value", "error").rows()
    return {names[0]: (value if abs(value) > error else 0.0, error) for names, value, error in singletons}


def format_feature_tooltip(name: str, main_effects: Mapping[str, tuple[float, float]]) -> str:
    if name in main_effects:
        return format_tooltip([name], *main_effects[name])
    return f"{format_set_name([name])}: not in the result"


def encode_color(max_magnitude: float, row: RowView) -> Chart:
    legend = {"title": f"value of one feature ({shorten_name(row.unit, 30)})", "format": ".3~g"}
    return encode_quantitative("value", scale=build_diverging_scale(max_magnitude), legend=legend)


def encode_position(width: float, height: float) -> Chart:
    """Encode x and y with the origin at the top left."""
    return {
        "x": encode_quantitative("x", scale={"domain": [0, width], "nice": False}, axis=None),
        "y": encode_quantitative("y", scale={"domain": [0, height], "nice": False, "reverse": True}, axis=None),
    }


def build_arc_layers(
    row: RowView, anchors: Mapping[str, Floats], get_control_point: Callable[[Floats, Floats], Floats]
) -> list[Chart]:
    """Connect the (x, y) `anchors` of the top pairs with quadratic Bézier curves."""
    pairs = select_top_pairs(row)
    points: list[dict[str, Any]] = []
    for rank, (names, value, error) in enumerate(pairs):
        relative_magnitude = abs(value / pairs[0][1])
        if anchors.keys() >= set(names):
            start, end = (anchors[name] for name in names)
            t = BEZIER_STEPS
            curve = (1 - t) ** 2 * start + 2 * t * (1 - t) * get_control_point(start, end) + t**2 * end
            arc = {"link": -rank, "value": value, "tip": format_tooltip(names, value, error)}
            width = MIN_STROKE_WIDTH + (MAX_STROKE_WIDTH - MIN_STROKE_WIDTH) * relative_magnitude
            points += [
                arc | {"step": step, "x": x, "y": y, "width": width, "halo": width + 2.5}
                for step, (x, y) in enumerate(curve.round(2).tolist())
            ]

    if not points:
        return []
    mark = {"type": "line", "strokeCap": "round"}
    encoding = {"detail": {"field": "link"}, "order": {"field": "step"}, **TOOLTIP}
    return [
        build_layer(points, mark, encoding | {"strokeWidth": encode_quantitative(field, scale=None), "color": color})
        for field, color in (("halo", {"value": "white"}), ("width", COLOR_BY_SIGN))
    ]


def format_caption(feature_kind: str, has_arcs: bool) -> str:
    caption = f"Orange {feature_kind} raise the prediction, and blue ones lower it."
    if has_arcs:
        caption += " Curves join the strongest pairs, in the same colors, and thicker when stronger."
    return caption

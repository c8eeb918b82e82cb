"""Vega-Lite fragments and number formats shared by several plots."""

from collections.abc import Sequence
from typing import Any

from synergy_cli.report.style import MUTED_COLOR, NEGATIVE_COLOR, POSITIVE_COLOR, TEXT_COLOR, Chart, format_set_name

LINE_HEIGHT = 13
TEXT_MARK = {"type": "text", "baseline": "middle", "lineBreak": "\n", "lineHeight": LINE_HEIGHT}
TOOLTIP = {"tooltip": {"field": "tip"}}
COLOR_BY_SIGN = {"condition": {"test": "datum.value < 0", "value": NEGATIVE_COLOR}, "value": POSITIVE_COLOR}


def format_value(value: float, sign: str = "") -> str:
    """Format with three significant digits, or as an integer from 1,000 to 10 million."""
    text = f"{value:{sign}z,.0f}" if 1000 <= abs(value) < 1e7 else f"{value:{sign}z.3g}"
    return text.replace("-", "−")


def format_with_error(value: float, error: float, sign: str = "") -> str:
    return format_value(value, sign) + (f" ± {error:.2g}" if error > abs(value) / 1000 else "")


def format_tooltip(features: Sequence[str], value: float, error: float, is_signed: bool = True) -> str:
    return f"{format_set_name(features)}: {format_with_error(value, error, '+' if is_signed else '')}"


def encode_quantitative(field: str, **properties: Any) -> Chart:
    return {"field": field, "type": "quantitative", **properties}


def build_value_axis(title: str, **properties: Any) -> Chart:
    ticks = {"tickCount": {"expr": "max(3, floor(width / 80))"}, "labelOverlap": True, "labelSeparation": 4}
    return {"title": title, "labelFlush": False, **ticks, **properties}


def build_layer(records: list[dict[str, Any]], mark: Chart, encoding: Chart) -> Chart:
    return {"data": {"values": records}, "mark": mark, "encoding": encoding}


def build_list_chart(records: list[dict[str, Any]], *layers: Chart) -> Chart:
    """Build a chart with one row per record: its `label` on the left and its optional `text` on the right."""
    heights = [record["label"].count("\n") + 1 for record in records]
    values = [
        record | {"place": index, "lift": (1 - height) * LINE_HEIGHT / 2}
        for index, (record, height) in enumerate(zip(records, heights, strict=True))
    ]
    label = TEXT_MARK | {"align": "right", "x": -8, "dy": {"expr": "datum.lift"}}
    label |= {"fontWeight": {"expr": "datum.bold ? 'bold' : 'normal'"}}
    annotation = TEXT_MARK | {"align": "left", "x": "width", "dx": 8, "color": MUTED_COLOR, "fontSize": 11}
    all_layers = [*layers, {"mark": label, "encoding": {"text": {"field": "label"}}}]
    if "text" in records[0]:
        all_layers.append({"mark": annotation, "encoding": {"text": {"field": "text"}}})
    return {
        "data": {"values": values},
        "height": (max(heights) * LINE_HEIGHT + 9) * len(records),
        "encoding": {"y": {"field": "place", "type": "ordinal", "axis": None}, **TOOLTIP},
        "layer": all_layers,
    }


def build_error_bars(channel: str = "x") -> Chart:
    """Draw a rule from `low` to `high` for the records that have them."""
    return {
        "transform": [{"filter": "datum.high > datum.low"}],
        "mark": {"type": "rule", "color": TEXT_COLOR, "strokeWidth": 1.5},
        "encoding": {channel: encode_quantitative("low"), f"{channel}2": {"field": "high"}},
    }

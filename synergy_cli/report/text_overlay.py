"""Feature values overlaid on the words of a text."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import groupby
from operator import itemgetter
from textwrap import wrap
from typing import Any
from unicodedata import east_asian_width

import numpy as np

from synergy_cli.comparison.omitted_sets import OmittedSets
from synergy_cli.core.arrays import Floats
from synergy_cli.core.errors import SynergyError, escape_control_characters
from synergy_cli.report import arcs
from synergy_cli.report.marks import (
    COLOR_BY_SIGN,
    TOOLTIP,
    build_layer,
    encode_quantitative,
    format_tooltip,
    format_value,
)
from synergy_cli.report.style import MUTED_COLOR, TEXT_COLOR, Chart, shorten_name
from synergy_cli.report.text_features import recover_features
from synergy_cli.report.views import RowView

MAX_LINE_LENGTH, MIN_LINE_LENGTH = 46, 30
"""In characters, chosen to fit a phone screen."""
GAP, PADDING, MAX_LEGEND_NAME_LENGTH = 0.4, 1.2, 18
"""In characters."""
BOX_HEIGHT, LINE_PITCH, ARC_MARGIN, BADGE_SIZE, LEGEND_PITCH = 24, 42, 70, 15, 20
"""In pixels."""
DARK_THRESHOLD = 0.6
"""Words above this fraction of the largest magnitude get white text."""
Record = dict[str, Any]


def draw_overlay(row: RowView, run: dict[str, Any]) -> tuple[str, Chart]:
    """Pairs get arcs in a text of one line. An arc to a later line would cross others, so there they get numbers."""
    main_effects, pairs = arcs.get_main_effects(row), arcs.select_top_pairs(row)
    boxes, headings = _lay_out_text(list_features(row, run))
    if not boxes:
        raise SynergyError("The row has no features.")
    has_arcs = bool(pairs) and boxes[-1]["y"] == 0
    max_magnitude = max((abs(value) for value, _ in main_effects.values()), default=0.0)
    for box in boxes:
        value = main_effects.get(box["name"], (0.0,))[0]
        box |= {"value": value, "dark": abs(value) > DARK_THRESHOLD * max_magnitude}
        box |= {"tip": arcs.format_feature_tooltip(box["name"], main_effects)}
    for record in (*boxes, *headings):
        record["y"] += ARC_MARGIN if has_arcs else BADGE_SIZE
        record["y2"] = record["y"] + BOX_HEIGHT
    first_boxes, height = {box["name"]: box for box in reversed(boxes)}, boxes[-1]["y2"]
    corner = {name: {"field": name} for name in ("x2", "y2")}
    text_color = {"condition": {"test": "datum.dark", "value": "white"}, "value": TEXT_COLOR}
    layers = [
        {
            "mark": {"type": "rect", "cornerRadius": 4},
            "encoding": corner | {"fill": arcs.encode_color(max_magnitude, row), **TOOLTIP},
        },
        {
            "mark": {"type": "text", "dy": BOX_HEIGHT / 2, "fontSize": 13},
            "encoding": {"x": encode_quantitative("middle"), "text": {"field": "word"}, "color": text_color, **TOOLTIP},
        },
    ]
    if headings:
        mark = {"type": "text", "align": "left", "color": MUTED_COLOR, "fontWeight": "bold"}
        layers.append(build_layer(headings, mark, {"text": {"field": "word"}}))
    caption = arcs.format_caption(run["spec"]["split"] or "words", has_arcs)
    if has_arcs:
        anchors = {name: np.array([box["middle"], box["y"]]) for name, box in first_boxes.items()}
        layers[:0] = arcs.build_arc_layers(row, anchors, _get_control_point)
    elif pairs:
        layers += _build_badge_layers(pairs, first_boxes, height + LEGEND_PITCH)
        height += LEGEND_PITCH * (len(pairs) + 1)
        caption += " Equal numbers mark the strongest pairs, in the same colors."
    position = arcs.encode_position(max(MIN_LINE_LENGTH, *(box["x2"] for box in boxes)), height)
    return caption, {"data": {"values": boxes}, "height": height, "encoding": position, "layer": layers}


def list_features(row: RowView, run: dict[str, Any]) -> list[tuple[str, str]]:
    """Return each feature's name and text column. The inputs are read only if the result doesn't give them."""
    spec, omitted = run["spec"], OmittedSets.from_run(run)
    is_partial = omitted.top or omitted.has_filter
    if is_partial or len(spec["text_column"] or ()) > 1 or spec.get("score") == "cosine":
        try:
            return recover_features(row, run)
        except SynergyError:
            if is_partial:
                raise
    return [(name, "") for name in arcs.get_main_effects(row)]


def _lay_out_text(features: Sequence[tuple[str, str]]) -> tuple[list[Record], list[Record]]:
    """Return a box for each line of each feature, and a heading for each text column if there are several."""
    boxes: list[Record] = []
    headings: list[Record] = []
    has_headings, top = len({column for _, column in features}) > 1, 0
    for column, members in groupby(features, itemgetter(1)):
        if has_headings:
            headings.append({"x": 0, "y": top, "word": shorten_name(column)})
            top += BOX_HEIGHT
        left = 0.0
        for name, _ in members:
            for word in _wrap_feature(name):
                length = PADDING + _measure_width(word)
                if left and left + length > MAX_LINE_LENGTH:
                    left, top = 0.0, top + LINE_PITCH
                position = {"x": left, "x2": left + length, "middle": left + length / 2, "y": top}
                boxes.append(position | {"name": name, "word": word})
                left += length + GAP
        top += LINE_PITCH
    return boxes, headings


def _wrap_feature(name: str) -> list[str]:
    """Return the lines of a word or a sentence, without the suffix that numbers a repeated one."""
    text = escape_control_characters(re.sub(r"(?<=[^#])#\d+$", "", name))
    return wrap(text, int((MAX_LINE_LENGTH - PADDING) * len(text) / _measure_width(text))) or [text]


def _measure_width(text: str) -> int:
    return sum(2 if east_asian_width(character) in "WF" else 1 for character in text)


def _build_badge_layers(pairs: Sequence[arcs.Pair], boxes: dict[str, Record], legend_top: float) -> list[Chart]:
    badges = list(_iter_badges(pairs, boxes, legend_top))
    offset = {"xOffset": {"expr": f"datum.offset * {BADGE_SIZE}"}}
    circle = {"type": "circle", "size": BADGE_SIZE**2, "opacity": 1, "stroke": "white", "strokeWidth": 1} | offset
    number = {"type": "text", "color": "white", "fontSize": 10, "fontWeight": "bold"} | offset
    label = {"type": "text", "align": "left", "dx": 1.4 * BADGE_SIZE, "color": TEXT_COLOR}
    return [
        build_layer(badges, circle, {"color": COLOR_BY_SIGN, **TOOLTIP}),
        build_layer(badges, number, {"text": {"field": "number"}, **TOOLTIP}),
        build_layer([badge for badge in badges if "label" in badge], label, {"text": {"field": "label"}, **TOOLTIP}),
    ]


def _iter_badges(pairs: Sequence[arcs.Pair], boxes: dict[str, Record], legend_top: float) -> Iterator[Record]:
    """Yield each pair's number on the top edge of both its features, and in the legend."""
    counts, used_counts = Counter(name for names, *_ in pairs for name in names), Counter[str]()
    for index, (names, value, error) in enumerate(pairs):
        badge = {"number": index + 1, "value": value, "tip": format_tooltip(names, value, error)}
        for name in names:
            offset = used_counts[name] - (counts[name] - 1) / 2
            yield badge | {"x": boxes[name]["middle"], "y": boxes[name]["y"] - 4, "offset": offset}
            used_counts[name] += 1
        label = " × ".join(shorten_name(name, MAX_LEGEND_NAME_LENGTH) for name in names)
        position = {"x": 0, "y": legend_top + index * LEGEND_PITCH, "offset": 0.5}
        yield badge | position | {"label": f"{label}: {format_value(value, '+')}"}


def _get_control_point(start: Floats, end: Floats) -> Floats:
    """Raise the midpoint more for distant endpoints, so that arcs nest."""
    height = 2 * (ARC_MARGIN - 6) * np.sqrt(min(abs(end[0] - start[0]) / MIN_LINE_LENGTH, 1))
    return np.array([(start[0] + end[0]) / 2, min(start[1], end[1]) - height])

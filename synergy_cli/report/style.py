"""The palette, the Vega configuration, label truncation and saving a chart to a file."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synergy_cli.core.errors import SynergyError, escape_control_characters, import_optional
from synergy_cli.core.files import open_atomic

Chart = dict[str, Any]
"""A Vega-Lite specification. User text goes in its data and titles, never in a field name or expression."""

# Blue and orange are distinguishable under all common color vision deficiencies.
NEGATIVE_COLOR, POSITIVE_COLOR = "#2166ac", "#d9730d"
TEXT_COLOR, MUTED_COLOR, GRID_COLOR = "#1f2430", "#667085", "#e4e7ec"
DIVERGING_COLORS = ["#0b3c75", NEGATIVE_COLOR, "#92c0e0", "#f7f7f7", "#fdc58a", POSITIVE_COLOR, "#7f3b08"]
SEQUENTIAL_COLORS = ["#e6e1f2", "#9e94c8", "#5e4a9e", "#2d1160"]
"""For magnitudes."""
CATEGORY_COLORS = ["#0072b2", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#000000"]
"""The Okabe–Ito palette."""
IMAGE_EXTENSIONS = (".svg", ".png")
WIDTH = 640
MAX_NAME_LENGTH = 24

VEGA_CONFIG = {
    "font": "Helvetica, Arial, 'Liberation Sans', sans-serif",
    "background": "white",
    "view": {"stroke": None},
    "aria": False,  # its descriptions would put titles into expressions
    "title": {"anchor": "start", "frame": "bounds", "fontSize": 15, "color": TEXT_COLOR, "subtitleColor": MUTED_COLOR},
    "text": {"fontSize": 12, "color": TEXT_COLOR},
    "axis": {
        "labelFontSize": 11,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "labelColor": TEXT_COLOR,
        "titleColor": MUTED_COLOR,
        "gridColor": GRID_COLOR,
        "tickColor": GRID_COLOR,
        "domain": False,
    },
    "legend": {
        "orient": "bottom",
        "labelFontSize": 11,
        "titleFontSize": 12,
        "titleFontWeight": "normal",
        "titleColor": MUTED_COLOR,
        "titleLimit": 300,
        "gradientThickness": 10,
    },
    "range": {
        "category": CATEGORY_COLORS,
        "diverging": DIVERGING_COLORS,
        "ramp": SEQUENTIAL_COLORS,
        "heatmap": SEQUENTIAL_COLORS,
    },
}


@dataclass(frozen=True)
class Figure:
    """page.js reads these fields by name."""

    name: str
    """The value of `--plot` that selects it."""
    title: str
    caption: str
    chart: Chart | None = None
    """None if there is nothing to draw; `caption` then has the reason. Without a `width`, it fills its container."""


def build_diverging_scale(max_magnitude: float) -> Chart:
    """Return a color scale that is blue below 0, white at 0 and orange above."""
    limit = max_magnitude or 1.0
    return {"domain": [limit * step / 3 for step in range(-3, 4)], "range": DIVERGING_COLORS, "interpolate": "lab"}


def shorten_name(name: str, length: int = MAX_NAME_LENGTH) -> str:
    """Elide the middle, since long names tend to differ at their ends."""
    name = escape_control_characters(name)
    return name if len(name) <= length else f"{name[: length // 2]}…{name[1 - (length + 1) // 2 :]}"


def format_set_name(features: Sequence[str]) -> str:
    return " × ".join(map(escape_control_characters, features))


def validate_image_path(path: Path) -> None:
    """Raise the errors of `save_chart` early, before any computation."""
    if path.suffix.lower() not in IMAGE_EXTENSIONS:
        raise SynergyError(f"Cannot infer an image format from {path}. Expected {' or '.join(IMAGE_EXTENSIONS)}.")
    import_optional("vl_convert", "report")


def render_svg(chart: Chart) -> str:
    sized = {"width": WIDTH, "padding": 12, "config": VEGA_CONFIG} | chart
    svg: str = import_optional("vl_convert", "report").vegalite_to_svg(sized, allowed_base_urls=[])
    return svg


def save_chart(chart: Chart, path: Path) -> None:
    """Save as SVG or PNG, by the extension of `path`. Uses neither a browser nor the network."""
    validate_image_path(path)
    vl_convert, svg = import_optional("vl_convert", "report"), render_svg(chart)
    with open_atomic(path) as stream:
        stream.write(svg.encode() if path.suffix.lower() == ".svg" else vl_convert.svg_to_png(svg, scale=2))

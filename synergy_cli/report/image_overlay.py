"""Feature values overlaid on the preprocessed image."""

import base64
import io
import json
from functools import lru_cache
from typing import Any

import numpy as np
from PIL import Image, ImageColor

from synergy_cli.core.arrays import Array, Floats, Ints
from synergy_cli.core.errors import SynergyError
from synergy_cli.data.image.segmentation import Segmentation, Segmenter, create_segmenter
from synergy_cli.data.image.transforms import read_image
from synergy_cli.data.sidecar_files import describe_file
from synergy_cli.report import arcs
from synergy_cli.report.marks import TOOLTIP, build_layer
from synergy_cli.report.style import DIVERGING_COLORS, TEXT_COLOR, Chart
from synergy_cli.report.views import RowView
from synergy_cli.spec.schema import Preprocess

PLOT_SIZE = 340
"""The longer side in pixels, chosen to fit a phone screen."""
PIXEL_RATIO = 1.5
MAX_BORDERED_REGIONS = 256
"""With more regions, no borders or markers are drawn."""
MAX_NUMBERED_REGIONS, REGION_PREFIX = 128, "region["
"""A grid cell's name gives its position, but a superpixel's is only a number."""
SATURATED_FRACTION = 0.005
"""The fraction of pixels clipped by the color scale, so that outliers don't compress it."""


def draw_overlay(row: RowView, run: dict[str, Any]) -> tuple[str, Chart]:
    image, regions = _load_image(row, run)
    main_effects = arcs.get_main_effects(row)
    value_by_name = {name: main_effects.get(name, (0.0,))[0] for name in regions.names}
    values = np.array([value_by_name[name] for name in regions.names])
    has_borders = len(values) <= MAX_BORDERED_REGIONS
    max_magnitude = float(np.quantile(abs(values), 1 if has_borders else 1 - SATURATED_FRACTION)) or abs(values).max()
    width, height = image.size
    anchors = _find_anchors(regions) if has_borders or (row.sets["size"] > 1).any() else {}
    markers = [
        {"x": x, "y": y, "value": value_by_name[name], "tip": arcs.format_feature_tooltip(name, main_effects)}
        for name, (x, y) in anchors.items()
        if has_borders
    ]
    url = _encode_data_url(_tint_image(image, regions.feature_index, values / (max_magnitude or 1), has_borders))
    arc_layers = arcs.build_arc_layers(row, anchors, _get_control_point)
    extent = {"x": 0, "y": 0, "x2": width, "y2": height, "url": url}
    image_encoding = {name: {"field": name} for name in ("x2", "y2", "url")}
    marker = {"type": "point", "size": 90 if len(markers) <= 64 else 12, "stroke": TEXT_COLOR, "strokeWidth": 1}
    marker_encoding = {"fill": arcs.encode_color(max_magnitude, row), "opacity": {"value": 1}, **TOOLTIP}
    image_layer = build_layer([extent], {"type": "image", "aspect": False}, image_encoding)
    layers = [image_layer, *arc_layers, build_layer(markers, marker, marker_encoding)]
    if len(markers) <= MAX_NUMBERED_REGIONS and all(name.startswith(REGION_PREFIX) for name in regions.names):
        layers += _build_number_layers(anchors)
    zoom = PLOT_SIZE / max(image.size)
    chart = {"width": round(width * zoom), "height": round(height * zoom), "layer": layers}
    caption = arcs.format_caption("regions" if has_borders else "pixels", bool(arc_layers))
    return caption, chart | {"encoding": arcs.encode_position(width, height)}


def _build_number_layers(anchors: dict[str, Floats]) -> list[Chart]:
    """Write each region's number beside its marker, on a white outline."""
    records = [{"x": x, "y": y, "number": name[len(REGION_PREFIX) : -1]} for name, (x, y) in anchors.items()]
    mark = {"type": "text", "dy": -11, "fontSize": 11, "fontWeight": "bold", "color": TEXT_COLOR}
    halo = {"stroke": "white", "strokeWidth": 3, "strokeJoin": "round"}
    return [build_layer(records, mark | style, {"text": {"field": "number"}}) for style in (halo, {})]


def _load_image(row: RowView, run: dict[str, Any]) -> tuple[Image.Image, Segmentation]:
    if row.path is None:
        raise SynergyError("The image has moved or changed since the run. Pass its path with --inputs.")
    keys = [run["spec"][key] for key in ("regions", "groups", "fixed")]
    segmenter = _build_segmenter(json.dumps([run["preparation"]["image"], *keys]))
    for mask in segmenter.list_mask_paths([str(row.path)]):
        if describe_file(mask) not in run["preparation"]["masks"]:
            raise SynergyError(f"The mask {mask} has moved or changed since the run. Restore the file.")
    image, file_size = read_image(str(row.path), segmenter.preprocess)
    return image, segmenter.segment_image(str(row.path), image, file_size)


@lru_cache(maxsize=1)
def _build_segmenter(config_json: str) -> Segmenter:
    preprocess, regions, groups, fixed = json.loads(config_json)
    return create_segmenter(regions, Preprocess(**preprocess), groups, fixed)


def _find_anchors(regions: Segmentation) -> dict[str, Floats]:
    """Map each non-empty region to the (x, y) of its pixel nearest to its centroid."""
    y, x = np.nonzero(regions.feature_index >= 0)
    feature_index, positions = regions.feature_index[y, x], np.column_stack([x, y]) + 0.5
    position_sums = np.column_stack([np.bincount(feature_index, axis)[feature_index] for axis in positions.T])
    distances = np.linalg.norm(positions - position_sums / np.bincount(feature_index)[feature_index, None], axis=1)
    order = np.lexsort([distances, feature_index])
    present, firsts = np.unique(feature_index[order], return_index=True)
    return {regions.names[index]: anchor for index, anchor in zip(present, positions[order[firsts]], strict=True)}


def _get_control_point(start: Floats, end: Floats) -> Floats:
    """Offset the midpoint perpendicularly, so that an arc avoids the regions between its endpoints."""
    control_point: Floats = (start + end) / 2 + (end - start)[::-1] * [0.18, -0.18]
    return control_point


def _tint_image(image: Image.Image, feature_index: Ints, scaled_values: Floats, has_borders: bool) -> Array:
    """Multiply a lightened grayscale image by each region's color. `scaled_values` are clipped to [−1, 1]."""
    width, height = (max(round(side * PIXEL_RATIO * PLOT_SIZE / max(image.size)), 1) for side in image.size)
    gray = np.asarray(image.convert("L").resize((width, height))) / 255
    indices = feature_index[np.ix_(np.arange(height) * image.height // height, np.arange(width) * image.width // width)]
    stops = np.array([ImageColor.getrgb(color) for color in DIVERGING_COLORS])
    # FIXED (-1) indexes the appended value, 0.
    tints = np.column_stack(
        [np.interp([*scaled_values, 0], np.linspace(-1, 1, len(stops)), channel) for channel in stops.T]
    )
    tint_opacity, contrast = (0.6, 0.7) if has_borders else (1, 0.35)
    tint = 255 + tint_opacity * (tints[indices] - 255)
    tinted = tint * (1 - contrast + contrast * gray[..., None] / max(gray.max(), 0.1))
    if has_borders:
        tinted[np.diff(indices, axis=0, append=indices[-1:]) != 0] = 255
        tinted[np.diff(indices, axis=1, append=indices[:, -1:]) != 0] = 255
    pixels: Array = tinted.astype(np.uint8)
    return pixels


def _encode_data_url(pixels: Array) -> str:
    buffer = io.BytesIO()
    Image.fromarray(pixels).save(buffer, "JPEG", quality=80, subsampling=0)
    return "data:image/jpeg;base64," + base64.b64encode(buffer.getvalue()).decode()

"""Resolve the unset fields of `preprocess` from the model's input."""

import logging
from math import prod
from pathlib import Path
from typing import Any

from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.data.image.configs import IMAGENET, UncroppedPreprocess, read_config
from synergy_cli.model.directory import list_sidecar_directories
from synergy_cli.model.signature import InputSpec, Signature
from synergy_cli.spec.schema import Preprocess, Spec

MAX_PIXELS = 2**22
"""The size limit of the model's input."""
CONFIG_FILES = {
    "processor_config.json": b'"image_processor"',
    "preprocessor_config.json": b"",
    "config.json": b'"pretrained_cfg"',
}
"""In transformers' order of precedence, each with the key that it must contain."""

log = logging.getLogger(__name__)


def resolve_preprocess(spec: Spec, signature: Signature) -> tuple[Preprocess, Path | None]:
    """Return a Preprocess with `crop` (height, width), `channels` and `layout` set, and its source file, if any."""
    if len(signature.inputs) != 1 or signature.inputs[0].dtype.kind not in "fiu":
        raise SynergyError(
            f"The model takes {format_names(item.name for item in signature.inputs)}, but an image requires "
            "exactly one numeric input. Export it with one, or give all its inputs in an .npz file."
        )
    requested, path = spec.preprocess, None
    if requested is None and signature.inputs[0].dtype.kind == "f":
        path = _find_model_config_file(spec)
    elif isinstance(requested, str) and requested != "imagenet":
        path = (_find_config_file(Path(requested)) if Path(requested).is_dir() else None) or Path(requested)
    preprocess = read_config(path) if path else IMAGENET if isinstance(requested, str) else requested or Preprocess()
    return _fit_to_input(preprocess, signature), path


def _find_config_file(directory: Path) -> Path | None:
    paths = ((directory / name, marker) for name, marker in CONFIG_FILES.items())
    return next((path for path, marker in paths if path.is_file() and marker in path.read_bytes()), None)


def _find_model_config_file(spec: Spec) -> Path:
    """A wrong normalization gives plausible values, so there is no default."""
    directories = list_sidecar_directories(Path(spec.model)) if isinstance(spec.model, str | Path) else []
    if not (path := next(filter(None, map(_find_config_file, directories)), None)):
        raise SynergyError(
            "The model doesn't say how its images are normalised. Set `preprocess` to imagenet, to its "
            "preprocessor_config.json, or to the steps, such as {resize: 256, crop: 224, mean: 0.5, std: 0.5}. "
            "For plain values from 0 to 1, that is {white: 1}."
        )
    log.warning(f"Images are prepared as {path} says. Set `preprocess` to make this explicit.")
    return path


def _fit_to_input(preprocess: Preprocess, signature: Signature) -> Preprocess:
    [model_input] = signature.inputs
    layout = preprocess.layout or _infer_layout(model_input, signature)
    declared = dict(zip(layout, model_input.shape, strict=True)) if len(model_input.shape) == len(layout) else {}
    channels = preprocess.channels or ("grey" if "c" not in layout or declared.get("c") == 1 else "rgb")
    size: Any = preprocess.crop or (preprocess.resize if isinstance(preprocess.resize, tuple) else None)
    size = (size, size) if isinstance(size, int) else size or (declared.get("h"), declared.get("w"))
    if None in size:
        raise SynergyError(
            "Neither the model nor `preprocess` fixes the image size. Set `crop` or `resize: [height, width]` in it."
        )
    if prod(size) > MAX_PIXELS:
        raise SynergyError(f"{_format_shape(size)} is past the limit of {MAX_PIXELS:,} pixels. Reduce the size.")
    lengths = {"c": 1 if channels == "grey" else 3, "h": size[0], "w": size[1]}
    shape = tuple(lengths[axis] for axis in layout)
    matches_declared = declared and all(declared[axis] in (None, lengths[axis]) for axis in layout)
    is_accepted = matches_declared or model_input.accepts_any_rank or model_input.shape == (prod(shape),)
    if not is_accepted or prod(shape) != prod(lengths.values()):
        raise SynergyError(
            f"`preprocess` makes {channels} images of shape {_format_shape(shape)}, but the model's input "
            f"'{model_input.name}' has the shape {_format_shape(model_input.shape)}. "
            "Set the model's size, `channels` and `layout` in `preprocess`."
        )
    if {len(preprocess.mean), len(preprocess.std)} - {1, lengths["c"]}:
        raise SynergyError(f"`preprocess`: mean and std need one number, or one for each channel of {channels}.")
    updates = {"layout": layout, "channels": channels, "crop": size}
    if not (preprocess.resize or preprocess.crop or isinstance(preprocess, UncroppedPreprocess)):
        updates["resize"] = size
    if model_input.dtype.kind != "f":
        if preprocess.mean != [0] or preprocess.std != [1]:
            raise SynergyError(
                f"The model takes {model_input.dtype} pixels. Omit `preprocess`, or give steps without mean and std."
            )
        updates["white"] = preprocess.white if "white" in preprocess.model_fields_set else 255
    return preprocess.model_copy(update=updates)


def _infer_layout(model_input: InputSpec, signature: Signature) -> str:
    if len(model_input.shape) == 2:
        return "hw"
    if len(model_input.shape) == 3:
        is_channels_first, is_channels_last = (model_input.shape[axis] in (1, 3) for axis in (0, -1))
        if is_channels_first != is_channels_last:
            return "chw" if is_channels_first else "hwc"
        # Some exporters declare every axis dynamic. Conv requires channels first.
        nodes = signature.proto.graph.node if signature.proto else ()
        if next((node.op_type for node in nodes if node.op_type in ("Conv", "Transpose")), None) == "Conv":
            return "chw"
    raise SynergyError(
        f"The model's input '{model_input.name}' has the shape {_format_shape(model_input.shape)}, which is not an "
        "image with 1 or 3 channels. If it is one, set `layout` (chw, hwc or hw) and the size in `preprocess`."
    )


def _format_shape(lengths: tuple[int | None, ...]) -> str:
    return " × ".join(str(length or "any") for length in lengths)

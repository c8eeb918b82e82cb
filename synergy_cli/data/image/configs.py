"""Parse the preprocessing configurations that Hugging Face and timm save.

It follows transformers 5.27 and timm 1.1. A `null` replaces the default in transformers, so it disables a
step; in timm it selects the default.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import numpy as np
from pydantic import ValidationError

from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.data.sidecar_files import read_json
from synergy_cli.spec.schema import Preprocess, Resample

IMAGENET = Preprocess(resize=256, crop=224, mean=[0.485, 0.456, 0.406], std=[0.229, 0.224, 0.225])
HINT = "Specify the steps explicitly in `preprocess`."

_DEFAULTS: dict[str, Any] = {
    "do_resize": True,
    "size": 224,
    "default_to_square": True,
    "resample": 3,
    "do_rescale": True,
    "rescale_factor": 1 / 255,
    "do_normalize": True,
    "image_mean": 0.5,
    "image_std": 0.5,
}
_SHORTEST_EDGE = {"default_to_square": False}
_CROPPED = _SHORTEST_EDGE | {"do_center_crop": True, "crop_size": 224}
_IMAGENET = {"image_mean": IMAGENET.mean, "image_std": IMAGENET.std}
_CLIP = {
    "image_mean": [0.48145466, 0.4578275, 0.40821073],
    "image_std": [0.26862954, 0.26130258, 0.27577711],
}
PROCESSORS: dict[str, dict[str, Any]] = {
    "Beit": {"crop_size": 224},
    "Bit": _CROPPED | _CLIP,
    "Blip": _CLIP | {"size": 384},
    "ChineseCLIP": _CROPPED | _CLIP,
    "CLIP": _CROPPED | _CLIP,
    "ConvNext": _SHORTEST_EDGE | {"size": {"shortest_edge": 384}, "crop_pct": 224 / 256},
    "DeiT": {"size": 256, "do_center_crop": True, "crop_size": 224},
    "DINOv3ViT": _IMAGENET | {"resample": 2},
    "EfficientNet": {"size": 346, "crop_size": 289, "include_top": True},
    "Levit": _CROPPED | _IMAGENET,
    "MobileNetV1": _CROPPED | {"size": 256, "resample": 2},
    "MobileNetV2": _CROPPED | {"size": 256, "resample": 2},
    "MobileViT": _CROPPED | {"crop_size": 256, "do_flip_channel_order": True},
    "PoolFormer": _CROPPED | _IMAGENET | {"crop_pct": 0.9},
    "Pvt": _IMAGENET,
    "Segformer": _IMAGENET | {"size": 512, "resample": 2},
    "Siglip": _SHORTEST_EDGE | {"size": [224, 224]},
    "ViT": {"resample": 2},
}
"""Each image processor's defaults, where they differ from `_DEFAULTS`."""
MODEL_TYPES = {
    "Beit": ("data2vec-vision",),
    "Bit": ("dinov2", "focalnet", "hiera"),
    "ChineseCLIP": ("chinese_clip",),
    "ConvNext": ("convnextv2", "cvt", "regnet", "resnet"),
    "DINOv3ViT": ("dinov3_vit",),
    "MobileNetV1": ("mobilenet_v1",),
    "MobileNetV2": ("mobilenet_v2",),
    "MobileViT": ("mobilevitv2",),
    "Pvt": ("pvt_v2",),
    "ViT": ("dinat", "ijepa", "swiftformer", "swin", "swinv2", "vit_mae", "vit_msn"),
}
"""The values of `model_type` that use each processor, besides its own name in lower case."""
CONVNEXT_MIN_SQUARE_SIZE = 384
UNSUPPORTED_KEYS = ("do_pad", "auto_map")

type Size = int | tuple[int, int]
"""The shortest edge, or (height, width)."""


class UncroppedPreprocess(Preprocess):
    """A processor without a crop: the result of `resize` must already have the model's input size."""


@dataclass(frozen=True)
class _Config:
    path: Path
    values: Mapping[str, Any]

    def is_enabled(self, key: str) -> bool:
        return bool(self.values.get(key))

    def create_error(self, key: str, reason: str) -> SynergyError:
        value = "null or missing" if self.values.get(key) is None else f"{self.values[key]!s:.80}"
        return SynergyError(f"`preprocess`: {key} is {value} in {self.path}, {reason}. {HINT}")

    def get_numbers(self, key: str) -> Any:
        value = self.values.get(key)
        numbers = value if isinstance(value, list) else [value]
        if len(numbers) not in (1, 3) or not all(isinstance(number, int | float) for number in numbers):
            raise self.create_error(key, "where one number or three are expected")
        return np.array(numbers, float)

    def get_factor(self, key: str) -> float:
        value = self.values.get(key)
        if not (isinstance(value, int | float) and 2**-20 < value < 2**20):
            raise self.create_error(key, "where a positive number is expected")
        return value

    def get_size(self, key: str, is_square: bool) -> Size:
        value = self.values.get(key)
        if isinstance(value, dict):
            value = {name: length for name, length in value.items() if length is not None}
        match value:
            case int():
                return (value, value) if is_square else value
            case {"shortest_edge": int(length), **rest} if not rest and key == "size":
                return length
            case {"height": int(height), "width": int(width), **rest} if not rest:
                return height, width
            case [int(height), int(width)]:
                return height, width
        raise self.create_error(key, "and only shortest_edge alone, or height and width, is supported")


def read_config(path: Path) -> Preprocess:
    config = read_json("preprocess", path)
    for section in ("image_processor", "pretrained_cfg"):
        if isinstance(config, dict) and section in config:
            config = config[section]
    if not isinstance(config, dict) or "architectures" in config:
        raise SynergyError(
            f"`preprocess`: {path} contains no image settings. "
            "Give a preprocessor_config.json or timm's config.json, or explicit steps."
        )
    try:
        is_timm = "input_size" in config or "interpolation" in config
        return _read_timm(config, path) if is_timm else _read_transformers(config, path)
    except ValidationError as error:
        first_error = error.errors()[0]
        raise SynergyError(
            f"`preprocess`: {path} gives an invalid {''.join(map(str, first_error['loc'][:1])) or 'step'}: "
            f"{first_error['msg'].removeprefix('Value error, ').rstrip('.')}. {HINT}"
        ) from None


def _read_timm(values: dict[str, Any], path: Path) -> Preprocess:
    defaults = {"input_size": [3, 224, 224], "crop_pct": 0.875, "crop_mode": "center"}
    defaults |= {"interpolation": "bicubic", "mean": IMAGENET.mean, "std": IMAGENET.std}
    config = _Config(path, defaults | {key: value for key, value in values.items() if value})
    match config.values["input_size"]:
        case [1 | 3 as channel_count, int(height), int(width)]:
            crop_fraction, mode = config.get_factor("crop_pct"), config.values["crop_mode"]
        case _:
            raise config.create_error("input_size", "where [1 or 3, height, width] is expected")
    if mode != "squash" and (mode != "center" or height != width):
        raise config.create_error("crop_mode", "and only squash, or center for a square, is supported")
    resize = int(height / crop_fraction), int(width / crop_fraction)
    return Preprocess(
        resize=resize if mode == "squash" else resize[0],
        crop=(height, width),
        resample=config.values["interpolation"],
        mean=config.get_numbers("mean").tolist(),
        std=config.get_numbers("std").tolist(),
        channels="grey" if channel_count == 1 else "rgb",
    )


def _find_family(values: dict[str, Any], path: Path) -> str:
    """Follow AutoImageProcessor: use the type in `values`, else `model_type` in the adjacent config.json."""
    type_name = values.get("image_processor_type") or values.get("feature_extractor_type")
    if not type_name and (model_path := path.with_name("config.json")).is_file():
        model_config = read_json("preprocess", model_path)
        if isinstance(model_config, dict):
            type_name = model_config.get("image_processor_type") or model_config.get("model_type")
    name = str(type_name).partition("ImageProcessor")[0].removesuffix("FeatureExtractor")
    for family in PROCESSORS:
        if name in (family, family.lower(), *MODEL_TYPES.get(family, ())):
            return family
    problem = (
        f"is for {type_name}" if type_name else "has no image_processor_type, and no config.json beside it has one"
    )
    raise SynergyError(
        f"`preprocess`: {path} {problem}. Supported are: {format_names(PROCESSORS, len(PROCESSORS))}. {HINT}"
    )


def _read_transformers(values: dict[str, Any], path: Path) -> Preprocess:
    family = _find_family(values, path)
    defaults = _DEFAULTS | PROCESSORS[family]
    # The file's default_to_square does not apply to a default size.
    if isinstance(size := defaults["size"], int):
        defaults["size"] = [size, size] if defaults["default_to_square"] else {"shortest_edge": size}
    config = _Config(path, defaults | values)
    for key in filter(config.is_enabled, UNSUPPORTED_KEYS):
        raise config.create_error(key, "which is not supported")
    resize, crop = _find_geometry(config, family)
    white, mean, std = _find_normalization(config, family)
    is_uncropped = crop is None and not isinstance(resize, tuple)
    return (UncroppedPreprocess if is_uncropped else Preprocess)(
        resize=resize,
        crop=crop,
        resample=_find_resample_filter(config, family) if resize else "bilinear",
        centring="floor",
        white=white,
        mean=mean,
        std=std,
        channels="bgr" if family == "MobileViT" and config.is_enabled("do_flip_channel_order") else None,
    )


def _find_geometry(config: _Config, family: str) -> tuple[Size | None, Size | None]:
    """Return (`resize`, `crop`)."""
    is_cropped = config.is_enabled("do_center_crop") and family != "Segformer"
    crop = config.get_size("crop_size", is_square=True) if is_cropped else None
    if not config.is_enabled("do_resize"):
        return None, crop
    size = config.get_size("size", config.is_enabled("default_to_square"))
    match family, size:
        case "CLIP", _ if config.is_enabled("use_square_size"):
            return (224, 224), crop
        case "ConvNext", int(edge) if edge >= CONVNEXT_MIN_SQUARE_SIZE:
            return (edge, edge), crop
        case "ConvNext", int(edge):
            if crop not in (None, (edge, edge)):
                raise config.create_error("crop_size", "and a second crop after crop_pct is not supported")
            return int(edge / config.get_factor("crop_pct")), edge
        case "ConvNext", _:
            raise config.create_error("size", "where ConvNext requires shortest_edge")
        case "Levit", int(edge):
            return int(256 / 224 * edge), crop
        case "PoolFormer", _ if config.values["crop_pct"] is not None:
            height, width = size if isinstance(size, tuple) else (size, size)
            resize = int(height / config.get_factor("crop_pct")), int(width / config.get_factor("crop_pct"))
            return resize[0] if height == width else resize, crop
    return size, crop


def _find_resample_filter(config: _Config, family: str) -> Resample:
    filters: tuple[Resample, ...] = get_args(Resample)
    index = config.values["resample"]
    if not (isinstance(index, int) and 0 <= index < len(filters)):
        raise config.create_error("resample", f"where 0 to {len(filters) - 1} is expected")
    if family == "DINOv3ViT" and filters[index] in ("bicubic", "lanczos"):
        raise config.create_error("resample", "and its overshoot in floating point is not supported")
    return filters[index]


def _find_normalization(config: _Config, family: str) -> tuple[float, list[float], list[float]]:
    """Return (`white`, `mean`, `std`)."""
    is_rescaled = config.is_enabled("do_rescale")
    mean, std = np.zeros(1), np.ones(1)
    if config.is_enabled("do_normalize") and family != "MobileViT":
        mean, std = config.get_numbers("image_mean"), config.get_numbers("image_std")
    if family == "EfficientNet":
        if is_rescaled and config.is_enabled("rescale_offset"):
            mean = mean + 1
        if config.is_enabled("include_top"):
            std = std * config.get_numbers("image_std")
    return 255 * (config.get_factor("rescale_factor") if is_rescaled else 1), mean.tolist(), std.tolist()

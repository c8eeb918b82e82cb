"""Decode, resize, crop and normalize images."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from synergy_cli.core.arrays import Array
from synergy_cli.data.formats.raw_table import FileError
from synergy_cli.data.image.configs import UncroppedPreprocess
from synergy_cli.spec.schema import Preprocess

FORMATS = ("PNG", "JPEG", "WEBP", "BMP")
MAX_PIXELS = 2**27
"""The size limit of an image, before and after resizing."""


@contextmanager
def open_image(path: str) -> Iterator[Image.Image]:
    """Yield the image with its EXIF orientation applied. Raise FileError if it can't be decoded."""
    try:
        with warnings.catch_warnings(action="ignore"), Image.open(path, formats=FORMATS) as image:
            _validate_size(image.size)
            ImageOps.exif_transpose(image, in_place=True)
            yield image
    except FileError:
        raise
    except UnidentifiedImageError:
        raise FileError(f"{path} is not a PNG or JPEG image. Save it as one.") from None
    except (OSError, SyntaxError, ValueError, Image.DecompressionBombError) as error:
        raise FileError(f"{path} can't be read: {str(error).rstrip('.')}. Check it, or save it again.") from None


def _validate_size(size: tuple[int, int]) -> None:
    if size[0] * size[1] > MAX_PIXELS:
        raise ValueError(f"{size[0]:,} × {size[1]:,} pixels are past the limit of {MAX_PIXELS:,}")


def read_image(path: str, preprocess: Preprocess) -> tuple[Image.Image, tuple[int, int]]:
    """Return the image at the model's input size, and its original (width, height)."""
    with open_image(path) as image:
        opaque = _remove_transparency(_convert_to_8_bit(image), preprocess.transparent)
        converted = opaque.convert("L" if preprocess.channels == "grey" else "RGB")
        return resize_and_crop(converted, preprocess, Image.Resampling[preprocess.resample.upper()]), image.size


def _convert_to_8_bit(image: Image.Image) -> Image.Image:
    """Pillow would clip 16-bit grayscale values at 255."""
    if not image.mode.startswith("I"):
        return image
    return Image.fromarray((np.asarray(image) / 257).round().astype(np.uint8))


def _remove_transparency(image: Image.Image, background: str) -> Image.Image:
    if background == "ignore" or not image.has_transparency_data:
        return image
    return Image.alpha_composite(Image.new("RGBA", image.size, background), image.convert("RGBA"))


def resize_and_crop(image: Image.Image, preprocess: Preprocess, resample: Image.Resampling) -> Image.Image:
    """A crop larger than the image is padded with black."""
    if isinstance(preprocess.resize, tuple):
        image = image.resize(preprocess.resize[::-1], resample)
    elif preprocess.resize:
        width, height = (int(preprocess.resize * side / min(image.size)) for side in image.size)
        _validate_size((width, height))
        image = image.resize((width, height), resample)
    height, width = get_input_size(preprocess)
    if isinstance(preprocess, UncroppedPreprocess) and image.size != (width, height):
        raise ValueError(
            f"it is {image.height} × {image.width} after `preprocess`, which has do_center_crop off, "
            f"and the model takes {height} × {width}"
        )
    left, top = (
        round(margin / 2) if preprocess.centring == "round" and margin > 0 else int(margin / 2)
        for margin in (image.width - width, image.height - height)
    )
    return image.crop((left, top, left + width, top + height))


def get_input_size(preprocess: Preprocess) -> tuple[int, int]:
    assert isinstance(preprocess.crop, tuple)
    return preprocess.crop


def to_model_input(image: Image.Image | Array, preprocess: Preprocess, dtype: np.dtype[Any]) -> Array:
    """Normalize pixel values in [0, 255], and convert them to the model's layout and `dtype`."""
    pixels = np.atleast_3d(np.asarray(image, np.float64))[..., :: -1 if preprocess.channels == "bgr" else 1]
    values = (pixels * (preprocess.white / 255) - preprocess.mean) / preprocess.std
    return apply_layout(values if dtype.kind == "f" else values.round(), preprocess).astype(dtype, order="C")


def apply_layout(array: Array, preprocess: Preprocess) -> Array:
    """Convert `array` [height, width, channel] to `preprocess.layout`."""
    if preprocess.layout == "chw":
        return array.transpose(2, 0, 1)
    return array[..., 0] if preprocess.layout == "hw" else array

"""Image segmentation: assign each pixel to a feature."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from PIL import Image

from synergy_cli.core.arrays import Array, Ints
from synergy_cli.core.errors import SynergyError, import_optional
from synergy_cli.data.formats.raw_table import FileError
from synergy_cli.data.image.transforms import get_input_size, open_image, resize_and_crop
from synergy_cli.data.tabular.column_mapping import InputLayout
from synergy_cli.data.tabular.grouping import build_features
from synergy_cli.spec.schema import NAMED_REGIONS, Preprocess

DEFAULT_GRID = (4, 4)
DEFAULT_SUPERPIXELS = 16
MAX_MASK_REGIONS = 4096
STEM = "{stem}"

type Groups = Mapping[str, Sequence[str]]


@dataclass(frozen=True)
class Segmentation:
    names: tuple[str, ...]
    feature_index: Ints
    """[height, width]: each pixel's index in `names`, or FIXED."""


class Segmenter(ABC):
    names: tuple[str, ...] | None = None
    """Set if all images have the same features."""
    shared_segmentation: Segmentation | None = None
    """Set if these features also cover the same pixels."""

    def __init__(self, preprocess: Preprocess, groups: Groups, fixed: Sequence[str]) -> None:
        self.preprocess, self.groups, self.fixed = preprocess, groups, fixed

    @abstractmethod
    def segment_image(self, path: str, image: Image.Image, file_size: tuple[int, int]) -> Segmentation: ...

    def list_mask_paths(self, image_paths: Sequence[str]) -> list[Path]:
        return []

    def group_regions(self, names: Sequence[str], region_index: Ints) -> Segmentation:
        features, feature_index = build_features(InputLayout((), tuple(names)), self.groups, self.fixed)
        return Segmentation(features, feature_index[region_index])


def create_segmenter(regions: str | None, preprocess: Preprocess, groups: Groups, fixed: Sequence[str]) -> Segmenter:
    if regions and not NAMED_REGIONS.fullmatch(regions):
        return MaskSegmenter(regions, preprocess, groups, fixed)
    kind = (regions or "grid").lower()
    numbers = tuple(map(int, re.findall(r"\d+", kind)))
    if kind.startswith("superpixels"):
        return SuperpixelSegmenter(numbers[0] if numbers else DEFAULT_SUPERPIXELS, preprocess, groups, fixed)
    return GridSegmenter(None if kind == "pixels" else numbers or DEFAULT_GRID, preprocess, groups, fixed)


class GridSegmenter(Segmenter):
    shared_segmentation: Segmentation

    def __init__(
        self, shape: Sequence[int] | None, preprocess: Preprocess, groups: Groups, fixed: Sequence[str]
    ) -> None:
        """If `shape` is None, each pixel is a cell."""
        super().__init__(preprocess, groups, fixed)
        height, width = get_input_size(preprocess)
        row_count, column_count = shape or (height, width)
        if not (0 < row_count <= height and 0 < column_count <= width):
            raise SynergyError(
                f"`regions`: a {row_count} × {column_count} grid doesn't fit {height} × {width} pixels. Choose another."
            )
        prefix = "cell" if shape else "pixel"
        names = [f"{prefix}[{row},{column}]" for row in range(row_count) for column in range(column_count)]
        region_index = np.add.outer(
            np.arange(height) * row_count // height * column_count, np.arange(width) * column_count // width
        )
        self.shared_segmentation = self.group_regions(names, region_index)
        self.names = self.shared_segmentation.names

    def segment_image(self, path: str, image: Image.Image, file_size: tuple[int, int]) -> Segmentation:
        return self.shared_segmentation


class SuperpixelSegmenter(Segmenter):
    """SLIC-zero (Achanta et al., 2012). It adapts to each region's contrast, and so gives about `count` regions."""

    def __init__(self, count: int, preprocess: Preprocess, groups: Groups, fixed: Sequence[str]) -> None:
        super().__init__(preprocess, groups, fixed)
        if groups or fixed:
            raise SynergyError("Superpixels differ per image, so `groups` and `fixed` can't name them. Use a mask.")
        if not 0 < count <= MAX_MASK_REGIONS:
            raise SynergyError(f"`regions`: the count is {count:,}. Give 1 to {MAX_MASK_REGIONS:,} superpixels.")
        self.superpixel_count, self._slic = count, import_optional("skimage.segmentation", "image").slic

    def segment_image(self, path: str, image: Image.Image, file_size: tuple[int, int]) -> Segmentation:
        labels = self._slic(np.asarray(image.convert("RGB")), self.superpixel_count, slic_zero=True, sigma=1)
        unique_values, region_index = np.unique(labels, return_inverse=True)
        return Segmentation(tuple(f"region[{index}]" for index in range(len(unique_values))), region_index)


class MaskSegmenter(Segmenter):
    """Each distinct value or color of a mask file is one region."""

    def __init__(self, pattern: str, preprocess: Preprocess, groups: Groups, fixed: Sequence[str]) -> None:
        super().__init__(preprocess, groups, fixed)
        self.pattern = pattern
        if not Path(pattern).suffix:
            raise SynergyError(
                f"`regions`: '{Path(pattern).name}' is not known. "
                "Give a grid such as 4x4, pixels, superpixels, superpixels:20, or a PNG or .npy mask."
            )
        self._common_mask = None if STEM in pattern else self._read_mask(pattern)
        self.names = self._common_mask.names if self._common_mask else None

    def list_mask_paths(self, image_paths: Sequence[str]) -> list[Path]:
        return [Path(name) for name in dict.fromkeys(map(self._get_mask_path, image_paths))]

    def _get_mask_path(self, image_path: str) -> str:
        return self.pattern.replace(STEM, Path(image_path).stem)

    def segment_image(self, path: str, image: Image.Image, file_size: tuple[int, int]) -> Segmentation:
        mask = self._common_mask or self._read_mask(self._get_mask_path(path))
        size = mask.feature_index.shape[::-1]
        if size == image.size != file_size:
            return mask
        # Compare aspect ratios, allowing for one pixel of rounding in each side of a scaled mask.
        if abs(size[0] * file_size[1] - size[1] * file_size[0]) > max(file_size):
            raise FileError(
                f"The mask {self._get_mask_path(path)} is {size[0]} × {size[1]}. Give it the shape of {path}, "
                f"{file_size[0]} × {file_size[1]}, or of the model's input, {image.width} × {image.height}."
            )
        # Offset by 1, so that the zero padding of a crop becomes FIXED.
        labels = Image.fromarray((mask.feature_index + 1).astype(np.uint16)).resize(file_size, Image.Resampling.NEAREST)
        cropped = resize_and_crop(labels, self.preprocess, Image.Resampling.NEAREST)
        return Segmentation(mask.names, np.asarray(cropped, int) - 1)

    def _read_mask(self, path: str) -> Segmentation:
        values, is_color = _read_mask_values(path)
        unique_values, region_index = np.unique(values, return_inverse=True)
        if len(unique_values) > MAX_MASK_REGIONS:
            raise FileError(
                f"The mask {path} has {len(unique_values):,} values, past the limit of {MAX_MASK_REGIONS:,}. "
                "Give each region one color, without antialiasing."
            )
        labels = (f"#{value:08x}".removesuffix("ff") if is_color else value for value in unique_values.tolist())
        try:
            return self.group_regions([f"region[{value}]" for value in labels], region_index)
        except SynergyError as error:
            raise FileError(f"In the mask {path}: {error}") from None


def _read_mask_values(path: str) -> tuple[Array, bool]:
    """Return integers [height, width], and whether they encode RGBA colors."""
    if path.lower().endswith(".npy"):
        try:
            values = np.load(path, mmap_mode="r")
        except (OSError, EOFError, ValueError) as error:
            raise FileError(f"The mask {path} can't be read: {error}") from None
        if values.ndim != 2 or values.dtype.kind not in "iub" or not values.size:
            raise FileError(f"The mask {path} is {values.dtype} {values.shape}. Save it as integers, [height, width].")
        return values.astype(np.int64), False
    with open_image(path) as image:
        if image.format == "JPEG":
            raise FileError(f"The mask {path} is a JPEG, which blurs its regions into many. Save it as PNG.")
        if len(image.getbands()) == 1:
            return np.asarray(image).astype(np.int32), False
        return np.asarray(image.convert("RGBA")).view(">u4")[..., 0], True

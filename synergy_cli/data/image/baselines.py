"""Image baselines. All except `zeros` are defined in pixel space and normalized like the input."""

from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageFilter

from synergy_cli.core.arrays import Array
from synergy_cli.core.errors import SynergyError
from synergy_cli.data.image.transforms import get_input_size, read_image, to_model_input
from synergy_cli.data.sidecar_files import describe_file
from synergy_cli.spec.schema import IMAGE_BASELINE, Preprocess

DEFAULT_BLUR_FRACTION = 1 / 20
"""The default blur radius, as a fraction of the longer side."""
MAX_ELEMENTS = 2**26


class ImageBaseline:
    def __init__(self, baseline: Any, image_paths: list[str], preprocess: Preprocess, dtype: np.dtype[Any]) -> None:
        """`image_paths` lists the files that `baseline` names, if any."""
        self.preprocess, self.dtype = preprocess, dtype
        self.paths = [Path(name) for name in image_paths]
        is_named = isinstance(baseline, str) and IMAGE_BASELINE.fullmatch(baseline)
        if not (is_named or image_paths):
            raise SynergyError(
                "`baseline`: for images, give black, white, blur, blur:RADIUS, mean, zeros, or image files."
            )
        self.kind, _, radius = str(baseline if is_named else "images").lower().partition(":")
        longer_side = max(get_input_size(preprocess))
        self.radius = min(float(radius or DEFAULT_BLUR_FRACTION * longer_side), longer_side)
        self.shared_tensor = self._build_shared_tensor(image_paths)
        """[baseline, ...], or None if the baseline depends on the image."""

    def _build_shared_tensor(self, image_paths: list[str]) -> Array | None:
        preprocess, dtype = self.preprocess, self.dtype
        shape = (*get_input_size(preprocess), 1 if preprocess.channels == "grey" else 3)
        if self.kind in ("blur", "mean"):
            return None
        if self.kind != "images":
            uniform = to_model_input(np.full(shape, 255 if self.kind == "white" else 0), preprocess, dtype)[None]
            return np.zeros_like(uniform) if self.kind == "zeros" else uniform
        if len(image_paths) > (max_count := MAX_ELEMENTS // int(np.prod(shape))):
            raise SynergyError(
                f"The baseline has {len(image_paths):,} images, past the limit of {max_count:,}. Remove some."
            )
        return np.stack([to_model_input(read_image(name, preprocess)[0], preprocess, dtype) for name in image_paths])

    def build_tensor(self, image: Image.Image) -> Array:
        """Return the baselines of `image` as model inputs [baseline, ...]."""
        if self.shared_tensor is not None:
            return self.shared_tensor
        pixels = np.asarray(image)
        if self.kind == "blur":
            pixels = np.asarray(image.filter(ImageFilter.GaussianBlur(self.radius)))
        else:
            pixels = np.broadcast_to(pixels.mean(axis=(0, 1)), pixels.shape)
        return to_model_input(pixels, self.preprocess, self.dtype)[None]

    def to_record(self) -> dict[str, Any]:
        if self.kind == "images":
            return {"kind": self.kind, "images": list(map(describe_file, self.paths))}
        return {"kind": self.kind, "radius": self.radius} if self.kind == "blur" else {"kind": self.kind}

"""A dataset with one row per image file, indexed in the order of the file list."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from synergy_cli.core.arrays import Array, Ints, Tensors, split_range
from synergy_cli.core.inputs import InputBatch
from synergy_cli.data.dataset import Chunk, Dataset
from synergy_cli.data.formats.raw_table import FileError
from synergy_cli.data.formats.sources import FileSource
from synergy_cli.data.image.baselines import ImageBaseline
from synergy_cli.data.image.discovery import list_image_paths
from synergy_cli.data.image.preprocess_config import resolve_preprocess
from synergy_cli.data.image.segmentation import Segmentation, create_segmenter
from synergy_cli.data.image.transforms import apply_layout, get_input_size, read_image, to_model_input
from synergy_cli.data.sidecar_files import describe_file
from synergy_cli.data.tabular.rows import RowKeys, RowSelector
from synergy_cli.model.function import get_signature
from synergy_cli.model.loader import ModelFile
from synergy_cli.spec.schema import Spec

MAX_CHUNK_ELEMENTS = 2**18
"""The size limit of a chunk of images that share their segmentation and baselines."""
SYNTHETIC_GRID_SIZE = 12


class ImageDataset(Dataset):
    def __init__(self, spec: Spec, file: ModelFile | None) -> None:
        signature, baseline_paths = get_signature(file), list_image_paths(spec.baseline)
        self.spec, self.sources = spec, list_image_paths(spec.inputs)
        self.preprocess, config_path = resolve_preprocess(spec, signature)
        [self.input] = signature.inputs
        self.segmenter = create_segmenter(spec.regions, self.preprocess, spec.groups, spec.fixed)
        self.features, self.fixed = self.segmenter.names, tuple(spec.fixed)
        self.baseline = ImageBaseline(spec.baseline, baseline_paths, self.preprocess, self.input.dtype)
        mask_paths = self.segmenter.list_mask_paths(self.sources)
        self.paths = [*map(Path, self.sources), *mask_paths, *self.baseline.paths, *filter(None, [config_path])]
        mask_records = list(map(describe_file, mask_paths))
        self.preparation = {"image": self.preprocess.model_dump(mode="json"), "masks": mask_records}
        self._get_sha256 = cache(lambda source: FileSource(source).sha256)

        image = self._create_synthetic_image()
        baseline = self.baseline.build_tensor(image)
        row = to_model_input(image, self.preprocess, self.input.dtype)
        self.probes = self._to_tensors(np.stack([baseline[0], row]))
        self._empty_batch = self._create_empty_batch(self.segmenter.shared_segmentation, self._to_tensors(baseline))

    def _create_synthetic_image(self) -> Image.Image:
        """Return upsampled random colors plus Gaussian noise, so that model validation depends on no input file."""
        rng, (height, width) = np.random.default_rng(0), get_input_size(self.preprocess)
        coarse = rng.integers(0, 256, (SYNTHETIC_GRID_SIZE, SYNTHETIC_GRID_SIZE, 3), np.uint8)
        smooth = np.asarray(Image.fromarray(coarse).resize((width, height)))
        noisy = (smooth + rng.normal(0, 12, smooth.shape)).clip(0, 255).astype(np.uint8)
        return Image.fromarray(noisy).convert("L" if self.preprocess.channels == "grey" else "RGB")

    def _to_tensors(self, images: Array) -> Tensors:
        is_flat = len(self.input.shape) == 1 and not self.input.accepts_any_rank
        return {self.input.name: images.reshape(len(images), -1) if is_flat else images}

    def _create_empty_batch(self, segmentation: Segmentation | None, baselines: Tensors) -> InputBatch:
        [images] = baselines.values()
        pixel_index = segmentation.feature_index if segmentation else np.zeros(get_input_size(self.preprocess), int)
        channel_count = images[0].size // pixel_index.size
        feature_index = apply_layout(np.repeat(pixel_index[..., None], channel_count, axis=2), self.preprocess)
        return InputBatch(
            segmentation.names if segmentation else self.features or (),
            {self.input.name: feature_index.ravel()},
            {self.input.name: images[:0]},
            np.arange(0),
            baselines,
            np.full(len(images), 1 / len(images)),
        )

    def iter_chunks(self) -> Iterator[Chunk]:
        row_indices = self._select_rows()
        can_batch = self.segmenter.shared_segmentation is not None and self.baseline.shared_tensor is not None
        chunk_size = MAX_CHUNK_ELEMENTS // self._empty_batch.baselines[self.input.name].size if can_batch else 1
        return (self._read_chunk(row_indices[rows]) for rows in split_range(len(row_indices), chunk_size))

    def _read_chunk(self, row_indices: Ints) -> Chunk:
        keys, batch, images = RowKeys.from_positions("", row_indices), self._empty_batch, []
        keys.sources[:] = [self.sources[index] for index in row_indices]
        for row, path in enumerate(keys.sources):
            try:
                image, file_size = read_image(path, self.preprocess)
                if self.segmenter.shared_segmentation is None:
                    segmentation = self.segmenter.segment_image(path, image, file_size)
                    batch = self._create_empty_batch(segmentation, batch.baselines)
            except FileError as error:
                if len(self.sources) == 1:
                    raise
                keys.error_messages[row] = str(error)
                continue
            images.append(to_model_input(image, self.preprocess, self.input.dtype))
            if self.baseline.shared_tensor is None:
                batch = replace(batch, baselines=self._to_tensors(self.baseline.build_tensor(image)))
        if images:
            batch = replace(batch, rows=self._to_tensors(np.stack(images)), positions=row_indices[keys.is_valid])
        return Chunk(keys, batch)

    def _select_rows(self) -> Ints:
        selector = RowSelector(self.spec.rows, self.spec.shard)
        selector.validate_ranges(len(self.sources))
        return np.flatnonzero(selector.select_rows(np.arange(len(self.sources))))

    def count_rows(self) -> int:
        return len(self._select_rows())

    def get_sha256(self, source: str) -> str | None:
        return self._get_sha256(source)

    def build_baseline_record(self) -> Any:
        return self.baseline.to_record()


open_dataset = ImageDataset

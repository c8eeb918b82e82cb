"""The dataset of tables and arrays. All rows share the same baselines."""

import logging
from collections import Counter
from collections.abc import Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Any

import numpy as np

from synergy_cli.core.arrays import (
    Array,
    Floats,
    Ints,
    Tensors,
    count_rows,
    flatten_rows,
    join_rows,
    split_range,
    take_rows,
)
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.data.dataset import Chunk, Dataset
from synergy_cli.data.formats.number_parsing import parse_number
from synergy_cli.data.formats.raw_table import Dialect
from synergy_cli.data.formats.sources import DataSource, resolve_sources, spool_pipes
from synergy_cli.data.tabular.column_mapping import InputLayout
from synergy_cli.data.tabular.conversion import cast_numbers
from synergy_cli.data.tabular.expected_output import ExpectedOutputValidator
from synergy_cli.data.tabular.grouping import build_features, match_columns
from synergy_cli.data.tabular.one_hot import MIN_ROWS_WITHOUT_NAMES, find_one_hot_groups
from synergy_cli.data.tabular.reader import TableReader, get_features_file, read_features
from synergy_cli.data.tabular.rows import (
    RowBatch,
    RowSelector,
    coalesce_batches,
    concatenate_numbers,
    create_zero_tensors,
    list_columns,
)
from synergy_cli.data.tabular.side_columns import get_side_columns
from synergy_cli.data.tabular.slices import build_axis_groups, expand_slices
from synergy_cli.model.function import TableFunction, get_signature
from synergy_cli.model.loader import ModelFile
from synergy_cli.model.model import Model
from synergy_cli.model.signature import Signature
from synergy_cli.results.background import hash_columns
from synergy_cli.results.input_values import FeatureDescriber, map_feature_columns
from synergy_cli.spec.schema import BASELINE_NAMES, Spec

MAX_CHUNK_ELEMENTS = 2**24
"""Rows × baselines × elements in a chunk."""
MIN_BATCH_ELEMENTS = 2**16
MAX_BASELINE_ELEMENTS = 2**26
VALIDATION_ROWS = 16
VALIDATION_ELEMENTS = 2**19

log = logging.getLogger(__name__)


class TabularDataset(Dataset):
    features: tuple[str, ...]
    _expected_output: ExpectedOutputValidator | None = None

    def __init__(self, spec: Spec, signature: Signature, sources: list[DataSource] | None = None) -> None:
        self.spec, self.signature = spec, signature
        kind = spec.baseline.lower() if isinstance(spec.baseline, str) else None
        if kind == "-" and isinstance(spec.inputs, str) and spec.inputs == "-":
            raise SynergyError(
                "Standard input can't give both the inputs and the baseline. Set `inputs` or `baseline` to a file."
            )
        if isinstance(spec.baseline, dict) and spec.baseline.keys() == {"columns", "row_count", "sha256"}:
            raise SynergyError(
                "`baseline` is a run record that contains only the background's hash. Set `baseline` to the "
                "background's file, or record the run with `embed_background`."
            )
        dialect = Dialect.from_keys(vars(spec))
        sources = sources or resolve_sources("inputs", spec.inputs, spec.id, dialect)
        side_columns = get_side_columns(spec)
        if kind in ("mean", "median") or spec.baseline is None or side_columns:
            sources = spool_pipes(sources)
        self._set_sources(sources)
        features = read_features(spec.features, spec.id, spec.expected_output, side_columns.get("label"))
        self.reader = TableReader(sources, signature, features, spec.id, spec.expected_output, side_columns)
        self.layout = layout = self.reader.layout
        constant = 0.0 if kind == "zeros" else _parse_constant(spec.baseline)
        baseline_sources = []
        if kind not in BASELINE_NAMES and constant is None and spec.baseline is not None:
            baseline_sources = resolve_sources("baseline", spec.baseline, dialect=replace(dialect, is_binding=False))
        all_sources = (*sources, *baseline_sources, get_features_file(spec.features))
        self.paths = [source.path for source in all_sources if source and source.path]
        self.groups = {name: expand_slices(layout, patterns, "groups") for name, patterns in spec.groups.items()}
        fixed = [name for name in spec.fixed if name in spec.groups]
        fixed += expand_slices(layout, (name for name in spec.fixed if name not in spec.groups), "fixed")
        background = self._read_background(baseline_sources, fixed) if baseline_sources else None
        self.groups |= self._group_by_axis(fixed)
        self.groups |= self._detect_one_hot_groups(background, fixed)
        self.resolved_keys = {"groups": self.groups, "fixed": fixed}
        self.features, self.feature_index = build_features(layout, self.groups, fixed)
        self.fixed = (*spec.fixed, *(layout.names[element] for element in np.flatnonzero(self.feature_index == FIXED)))
        if background is not None:
            self.background = background
            if count_rows(background) > 1:  # the record's own hash is only as precise as float32
                self.preparation = {"background_sha256": [source.sha256 for source in baseline_sources]}
        elif spec.baseline is None:  # a decomposition's background is the inputs, and one row validates the model
            self.background = self._find_complete_row()
        elif constant is None:
            self.background = self.compute_baseline_statistic(kind or "")
        else:
            self.background = self.reader.encoders.fill_missing(_build_constant_row(layout, constant))
        baselines, weights = _deduplicate_rows(self.background)
        feature_index = {name: self.feature_index[span] for name, span in layout.spans.items()}
        no_rows = create_zero_tensors(layout, 0)
        self.empty_batch = InputBatch(self.features, feature_index, no_rows, np.arange(0), baselines, weights)
        first_rows = self.reader.first_batch.take_rows(slice(4 * VALIDATION_ROWS))
        self.probes = _build_validation_inputs(self.build_input_batch(first_rows))
        if signature.discrete_elements:
            mixtures = _build_validation_inputs(self.build_input_batch(first_rows), interpolates=False)
            self.probes = signature.restore_discrete(self.probes, mixtures)

    def _set_sources(self, sources: list[DataSource]) -> None:
        self._sources_by_name = {source.name: source for source in sources}
        self.sources = list(self._sources_by_name)
        self.is_single_pass = any(source.is_single_pass for source in sources)
        self.is_streaming = any(source.is_streaming for source in sources)

    def with_inputs(self, spec: Spec) -> TabularDataset:
        """Return the dataset of `spec.inputs`, with the features and baselines of this one."""
        dataset, sources = copy(self), resolve_sources("inputs", spec.inputs, spec.id, Dialect.from_keys(vars(spec)))
        dataset._set_sources(sources)
        dataset.describer = self.describer
        dataset.spec, dataset.reader = spec, self.reader.with_sources(sources)
        dataset.paths = [*self.paths, *(source.path for source in sources if source.path)]
        return dataset

    def _group_by_axis(self, fixed: list[str]) -> dict[str, list[str]]:
        if self.spec.feature_axis is None:
            if self.spec.window > 1:
                raise SynergyError("`window` joins adjacent indices of an axis. Set `feature_axis` to that axis.")
            return {}
        listed = match_columns(self.layout, chain(fixed, *self.groups.values()))
        groups = build_axis_groups(self.layout, self.spec.feature_axis, self.spec.window, listed)
        for name in sorted(groups.keys() & self.groups):
            raise SynergyError(f"The group '{name}' has the name of a feature of `feature_axis`. Rename the group.")
        return groups

    def _detect_one_hot_groups(self, background: Tensors | None, fixed: list[str]) -> dict[str, list[str]]:
        """Return the one-hot groups that have no column in another group or in `fixed`."""
        spec, layout = self.spec, self.layout
        if not spec.groups_one_hot:
            return {}
        # A few baseline rows may be synthetic, but a large background is evidence of the data's encoding.
        samples = [background] if background and count_rows(background) >= MIN_ROWS_WITHOUT_NAMES else []
        batches = chain(self.reader.iter_sample(), samples)
        listed = match_columns(layout, chain(fixed, *self.groups.values()))
        detected = {
            name: [layout.names[element] for element in members]
            for name, members in find_one_hot_groups(layout, batches).items()
            if listed.isdisjoint(members) and name not in self.groups
        }
        if detected:
            log.warning(f"Grouped one-hot columns as: {format_names(detected, 6)}. `groups: none` disables this.")
        return detected

    def _find_complete_row(self) -> Tensors:
        """Return the first readable row with the fewest missing values."""
        if not count_rows(rows := self.reader.first_batch.get_valid_tensors()):
            raise SynergyError(f"The first rows can't be read. {self.reader.first_batch.keys.error_messages[0]}")
        return take_rows(rows, (~np.isfinite(concatenate_numbers(rows, 0))).sum(axis=1).argmin(keepdims=True))

    def compute_baseline_statistic(self, kind: str) -> Tensors:
        from synergy_cli.data.tabular.statistics import compute_statistic_row
        from synergy_cli.model.analysis.categories import find_categorical_elements

        sizes = np.bincount(self.feature_index[self.feature_index != FIXED])
        groups = [np.flatnonzero(self.feature_index == feature) for feature in np.flatnonzero(sizes > 1)]
        rows = join_rows([self.reader.first_batch.get_valid_tensors(), create_zero_tensors(self.layout, 1)])
        is_categorical = find_categorical_elements(self.signature.proto, take_rows(rows, slice(1)))
        is_categorical[list(self.signature.categories)] = True
        return compute_statistic_row(kind, self.reader.iter_valid_tensors(), self.layout, is_categorical, groups)

    def _read_background(self, sources: list[DataSource], fixed: list[str]) -> Tensors:
        patterns = (pattern for name in fixed for pattern in self.groups.get(name, [name]))
        optional = match_columns(self.layout, patterns)
        batches: list[Tensors] = []
        max_row_count = max(1, MAX_BASELINE_ELEMENTS // len(self.layout.names))
        for source in sources:
            for batch in self.reader.read_baseline(source, optional):
                for row in np.flatnonzero(~batch.keys.is_valid)[:1]:
                    position, message = batch.keys.positions[row], batch.keys.error_messages[row]
                    raise SynergyError(f"Row {position} of {source.name} can't be used as a baseline. {message}")
                batches.append(batch.tensors)
                if sum(map(count_rows, batches)) > max_row_count:
                    raise SynergyError(
                        f"The baseline has over {max_row_count:,} rows, past the limit of {MAX_BASELINE_ELEMENTS:,} "
                        "elements. Draw a smaller background with `synergy baseline --kind sample`."
                    )
            source.verify_unchanged()
        return join_rows(batches)

    def validate_model(self, model: Model) -> None:
        if name := self.spec.expected_output:
            self._expected_output = ExpectedOutputValidator(name, model, self.spec.target, self.reader.first_batch)

    def build_input_batch(self, rows: RowBatch) -> InputBatch:
        positions = rows.keys.positions[rows.keys.is_valid]
        return replace(self.empty_batch, rows=rows.get_valid_tensors(), positions=positions)

    def iter_chunks(self) -> Iterator[Chunk]:
        width = len(self.feature_index)
        min_row_count = 1 if self.is_streaming else MIN_BATCH_ELEMENTS // width
        for rows in coalesce_batches(self._iter_selected_rows(reopen=False), min_row_count):
            if self._expected_output:
                rows = self._expected_output.validate_rows(rows)
            for span in split_range(len(rows), MAX_CHUNK_ELEMENTS // (width * len(self.empty_batch.weights))):
                yield Chunk(rows.keys.take_rows(span), self.build_input_batch(rows.take_rows(span)))

    def count_rows(self) -> int | None:
        return None if self.is_single_pass else sum(map(len, self._iter_selected_rows(reopen=True)))

    def iter_selected_tensors(self) -> Iterator[Tensors]:
        """Yield the valid rows that `iter_chunks` yields, in a separate pass."""
        return map(RowBatch.get_valid_tensors, self._iter_selected_rows(reopen=True))

    def _iter_selected_rows(self, reopen: bool) -> Iterator[RowBatch]:
        selector = RowSelector(self.spec.rows, self.spec.shard, self.spec.ids)
        max_row_count = 0
        for batch in self.reader.iter_batches(selector.end, reopen):
            max_row_count = max(max_row_count, int(batch.keys.positions[-1]) + 1)
            is_selected = selector.select_rows(batch.keys.positions, batch.keys.ids)
            if is_selected.any():
                yield batch if is_selected.all() else batch.take_rows(is_selected)
        selector.validate_ranges(max_row_count)

    @cached_property
    def describer(self) -> FeatureDescriber:
        names, has_one_baseline = self.layout.names, count_rows(self.background) == 1
        baseline = dict(zip(names, to_json_rows(self.background)[0], strict=True)) if has_one_baseline else {}
        return FeatureDescriber(
            map_feature_columns(names, self.features, self.feature_index), baseline, self.spec.display_names
        )

    def get_sha256(self, source: str) -> str | None:
        return self._sources_by_name[source].sha256

    def build_baseline_record(self) -> Any:
        record: dict[str, Any] = {"columns": list(self.layout.names)}
        row_count = count_rows(self.background)
        if row_count > 1:
            record |= {"row_count": row_count, "sha256": hash_columns(self.layout.names, list_columns(self.background))}
        if row_count == 1 or self.spec.embed_background:
            record["data"] = to_json_rows(self.background)
        return record


def to_json_rows(tensors: Tensors) -> list[list[Any]]:
    """Return [row][element] as JSON values, each float in its shortest round-trip representation."""

    def convert_values(tensor: Any) -> Any:
        if tensor.dtype.kind != "f":
            return tensor.astype(object)
        numbers = (tensor if tensor.dtype == np.float64 else tensor.astype(str).astype(np.float64)).astype(object)
        numbers[np.isinf(tensor)] = tensor[np.isinf(tensor)].astype(str)
        numbers[np.isnan(tensor)] = None
        return numbers

    rows: list[list[Any]] = np.hstack([convert_values(flatten_rows(tensor)) for tensor in tensors.values()]).tolist()
    return rows


def _parse_constant(baseline: Any) -> float | None:
    """Return the value of `baseline` if it is a single number, and else None."""
    if isinstance(baseline, str) and baseline[-1:].isdigit():
        return parse_number(baseline) if "," not in baseline else None
    return float(baseline) if isinstance(baseline, int | float) else None


def _build_constant_row(layout: InputLayout, value: float) -> Tensors:
    tensors = create_zero_tensors(layout, 1)
    for name, tensor in tensors.items():
        if not tensor.dtype.hasobject:
            number, errors = cast_numbers(np.array([[value]]), tensor.dtype)
            if errors:
                raise SynergyError(f"`baseline`, for '{name}': {errors[0][1]}.")
            tensor[:] = number.item()
    return tensors


def _deduplicate_rows(background: Tensors) -> tuple[Tensors, Floats]:
    """Return the unique rows and their relative frequencies."""
    rows = zip(*map(flatten_rows, background.values()), strict=True)
    keys = (tuple(tuple(values) if values.dtype.hasobject else values.tobytes() for values in row) for row in rows)
    first_indices: dict[tuple[Any, ...], int] = {}
    counts = Counter(first_indices.setdefault(key, index) for index, key in enumerate(keys))
    return take_rows(background, np.array(list(counts))), np.array(list(counts.values())) / counts.total()


def _build_validation_inputs(batch: InputBatch, interpolates: bool = True) -> Tensors:
    """Return a baseline, the first rows, random coalitions of both, and two interpolated points."""
    if not len(batch):
        return take_rows(batch.baselines, slice(1))
    count = int(np.clip(VALIDATION_ELEMENTS // sum(map(len, batch.feature_index.values())), 4, VALIDATION_ROWS))
    rng = np.random.default_rng(0)
    coalitions = rng.random((count, batch.feature_count + 1)) < 0.5
    coalitions[0], coalitions[1 : count // 3 + 1] = False, True
    pairs: Ints = np.append(0, np.arange(count - 1) % len(batch)) * len(batch.weights)
    points = {}
    for name, feature_index in batch.feature_index.items():
        baseline, row = batch.get_endpoints(name, pairs)
        points[name] = mixed = np.where(coalitions[:, feature_index], row, baseline)
        if interpolates and mixed.dtype.kind == "f":
            # Interpolation gives distinct points even with few rows and few features.
            is_finite = np.isfinite(row[-2:]) & np.isfinite(baseline[-2:])
            fraction = rng.random(is_finite.shape)
            with np.errstate(all="ignore"):
                row_share: Array = fraction * row[-2:]
                baseline_share: Array = (1 - fraction) * baseline[-2:]
                np.copyto(mixed[-2:], row_share + baseline_share, where=is_finite)
    return batch.to_model_inputs(points)


def open_dataset(spec: Spec, file: ModelFile | None) -> TabularDataset:
    dataset = TabularDataset(
        spec, spec.model.signature if isinstance(spec.model, TableFunction) else get_signature(file)
    )
    if file:
        dataset.reader.warn_column_order()
    return dataset

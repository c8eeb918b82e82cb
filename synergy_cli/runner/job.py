"""A job: a spec with its validated model, its opened dataset and its planner."""

from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from synergy_cli.core.arrays import Tensors, take_rows
from synergy_cli.core.errors import SynergyError, format_unknown_name
from synergy_cli.data import sidecar_files
from synergy_cli.data.dataset import Dataset
from synergy_cli.data.model_directory import resolve_model_directory
from synergy_cli.data.registry import open_dataset
from synergy_cli.engines.base import EngineContext
from synergy_cli.engines.planner import Planner
from synergy_cli.model.function import TableFunction, wrap_function
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.loader import ModelFile, load_model, load_proto
from synergy_cli.model.model import MAX_COLUMNS
from synergy_cli.model.outputs import drop_unread_inputs
from synergy_cli.model.preparation import prepare_model, resize_inputs
from synergy_cli.results.block import STATUSES, DisplayOptions, ResultSchema
from synergy_cli.spec.schema import Spec

MAX_TOTAL_SET_SIZE = 16
"""The total of a named set sums over all its subsets."""


@dataclass(frozen=True)
class Job:
    spec: Spec
    file: ModelFile | None
    """None for a Python function, or an estimator that is not converted."""
    dataset: Dataset
    planner: Planner

    @property
    def result_schema(self) -> ResultSchema:
        spec, features, model = self.spec, self.dataset.features, self.planner.model
        order = max(method_order.order for method_order in self.planner.list_method_orders(len(features or ())))
        key_columns = {"source": len(self.dataset.sources) > 1, "row": True, "id": self.spec.id is not None}
        targets = tuple(map(str, range(MAX_COLUMNS))) if model.has_variable_width else model.columns
        return ResultSchema(
            features=features,
            order=min(order, len(features)) if features else order,
            key_columns=tuple(name for name, is_used in key_columns.items() if is_used),
            has_totals=self.spec.total,
            categories={
                "source": self.dataset.sources,
                "method": self.spec.method,
                **({} if self.dataset.has_row_targets else {"target": targets}),
                "scale": [model.scale],
                "status": STATUSES,
            },
            unit=model.unit,
            display=DisplayOptions(spec.display_names, spec.adverse, spec.reasons, spec.max_reasons),
        )


def open_job(spec: Spec) -> Job:
    spec = resolve_model_directory(spec)
    if isinstance(spec.model, str | Path | pb.ModelProto):
        file = _load_model(spec)
        dataset = open_dataset(spec, file)
        dataset.model_file = file
        return plan_job(spec, dataset.adapt_model(file), dataset)
    from synergy_cli.conversion.estimator import adapt_model

    spec = spec.model_copy(update={"model": adapt_model(spec)})
    dataset = open_dataset(spec, None)
    return plan_job(
        spec, spec.model.convert_to_onnx(dataset) if isinstance(spec.model, TableFunction) else None, dataset
    )


def plan_job(spec: Spec, file: ModelFile | None, dataset: Dataset) -> Job:
    if spec.labels:
        file = _apply_labels(file, spec.labels, dataset)
    planner = create_planner(spec, file, dataset.probes)
    dataset.validate_model(planner.model)
    if dataset.features is not None:
        _validate_features(planner, dataset.features, dataset.fixed)
    elif spec.order == "all":
        raise SynergyError("Each row has its own number of features, so `order` must be a number, such as 2.")
    baseline = take_rows(planner.context.probes, slice(1))
    with np.errstate(all="ignore"):
        baseline_scores = planner.model.compute_scores(baseline, planner.targets or (0,))
    if not np.isfinite(baseline_scores).all() and not dataset.fixed:
        if planner.model.transform:
            raise SynergyError(
                f"`scale: {planner.model.scale}` is not finite at the baseline, so no row can be compared with "
                "it. Choose another `baseline`, or set `scale` to output."
            )
        raise SynergyError(
            "The model gives NaN or infinity at the baseline, so no row can be compared with it. "
            "Choose another `baseline`, without missing values."
        )
    job = Job(spec, file, dataset, planner)
    _validate_selection(job)
    return job


def _load_model(spec: Spec) -> ModelFile:
    grouped = [column for columns in spec.groups.values() for column in columns]
    checked = [name for check in spec.checks for name in check.never_interacts or ()]
    named_columns = [*(spec.features or ()), *checked, *spec.fixed, *spec.involving, *chain(*spec.sets), *grouped]
    file = load_proto(spec.model) if isinstance(spec.model, pb.ModelProto) else load_model(Path(spec.model))
    # A text dataset chooses the output, and so drops the inputs itself.
    return file if spec.tokenizer else drop_unread_inputs(file, spec.model_output, named_columns)


def _apply_labels(file: ModelFile | None, labels: list[str], dataset: Dataset) -> ModelFile:
    if file is None:
        raise SynergyError("`labels` names the classes of an ONNX model. Choose a function's by `target`.")
    if len(labels) == 1:
        path = Path(labels[0])
        dataset.paths.append(path)
        dataset.preparation = {**dataset.preparation, "labels": sidecar_files.describe_file(path)}
    return replace(file, labels=sidecar_files.resolve_labels(labels))


def create_planner(spec: Spec, file: ModelFile | None, probes: Tensors) -> Planner:
    with np.errstate(all="ignore"):
        model = prepare_model(file, spec, probes) if file else wrap_function(spec.model, spec, probes)
    target = int(spec.target) if spec.target and spec.target.isdecimal() else 0
    if model.has_variable_width and model.session and len(model.columns) <= target < MAX_COLUMNS:
        probes = resize_inputs(model.session, probes, (target + 1) / len(model.columns))
        model = model.resize_columns(probes)
    return Planner(EngineContext(spec, model, probes))


def _validate_features(planner: Planner, features: tuple[str, ...], fixed: tuple[str, ...]) -> None:
    spec, feature_count = planner.spec, len(features)
    max_order = max(feature_count, Spec.model_fields["order"].default)
    if any(method_order.order > max_order for method_order in planner.list_method_orders(feature_count)):
        raise SynergyError(f"`order` is {spec.order}, but there are only {feature_count} features. Lower it.")
    display_names = (name for name in spec.display_names if name not in fixed)
    for key, names in (("involving", spec.involving), ("sets", chain(*spec.sets)), ("display_names", display_names)):
        for name in dict.fromkeys(names):
            validate_feature(key, name, features, fixed)


def _validate_selection(job: Job) -> None:
    """Raise SynergyError for a named set that would not be written, or if no set would be."""
    spec, order = job.spec, job.result_schema.order
    hint = "raise `order`"
    if all(method.fixed_order for method in job.planner.methods):
        hint = "use a `method` such as shapley-taylor"
    if spec.min_size > order:
        hint = "" if order == len(job.dataset.features or ()) else f", or {hint}"
        raise SynergyError(f"`min_size` is {spec.min_size}, but the largest sets here have {order}. Lower it{hint}.")
    for names in spec.sets:
        label = f"`sets`: {' × '.join(names)}"
        if len(names) > order:
            raise SynergyError(
                f"{label} has {len(names)} features, but the largest sets here have {order}. Remove it, or {hint}."
            )
        if spec.total and len(names) > MAX_TOTAL_SET_SIZE:
            raise SynergyError(f"{label} has over {MAX_TOTAL_SET_SIZE} features, the limit with `total`. Remove it.")
    if spec.sets and not any(
        len(names) >= spec.min_size and not set(spec.involving or names).isdisjoint(names) for names in spec.sets
    ):
        raise SynergyError("None of `sets` matches `min_size` and `involving`. Leave those out.")


def validate_feature(key: str, name: str, features: tuple[str, ...], fixed: tuple[str, ...]) -> None:
    if name not in features:
        cause = f"'{name}' is fixed, so it is no feature. Remove it here or from `fixed`."
        raise SynergyError(f"`{key}`: {cause if name in fixed else format_unknown_name('feature', name, features)}")

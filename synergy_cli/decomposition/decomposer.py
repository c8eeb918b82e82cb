"""From a spec to a decomposition: open the job, read and validate the rows, and analyze each population."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Tensors, count_rows, split_range, take_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.formatting import format_count, format_row_label
from synergy_cli.core.inputs import FIXED
from synergy_cli.data.tabular.dataset import TabularDataset
from synergy_cli.data.tabular.side_columns import COLUMN_KEYS, encode_segments
from synergy_cli.decomposition import checks, losses
from synergy_cli.decomposition.analysis import MAX_CHUNK_ROWS, Analysis, Request, build_chunk
from synergy_cli.decomposition.document import build_document
from synergy_cli.decomposition.evaluators import Strategy
from synergy_cli.decomposition.population import Population, read_population, read_side_column
from synergy_cli.decomposition.result import FORMAT_HEADER, Decomposition
from synergy_cli.decomposition.set_family import FeatureSet
from synergy_cli.runner.chunk_runner import ChunkRunner
from synergy_cli.runner.chunking import CHUNK_FLOPS
from synergy_cli.runner.job import Job, open_job, validate_feature
from synergy_cli.runner.paths import PathAliases
from synergy_cli.runner.provenance import RunMetadata
from synergy_cli.spec.decomposition import DecompositionSpec
from synergy_cli.spec.schema import NO_SELECTION

MAX_ORDER = 5
MIN_SEGMENT_ROWS = 20
MIN_SEGMENT_BUDGET = 1 / 8
"""Of the default budget. A larger segment gets its fraction of the rows."""
MIN_VARIANCE_RATIO = 100
"""The predictions' variance must be this many times that of their rounding."""
PLANNING_KEYS = NO_SELECTION | {"method": ["synergy"], "order": 1, "engine": "auto", "checks": []}
"""The job's planner explains no row, so its limits on sets and engines don't apply."""

log = logging.getLogger(__name__)


def _open_job(spec: DecompositionSpec) -> Job:
    arrays = {key: None for key in COLUMN_KEYS if not isinstance(getattr(spec, key), str)}
    return open_job(spec.model_copy(update=PLANNING_KEYS | arrays))


class Decomposer(ChunkRunner):
    """The constructor validates all that it can without a pass over the rows."""

    def __init__(self, spec: DecompositionSpec, added_prefixes: Mapping[str, str]) -> None:
        super().__init__(job := _open_job(spec))
        if not isinstance(job.dataset, TabularDataset):
            raise SynergyError("A decomposition needs the same features in every row. Give a table or an array.")
        self.spec, self.dataset, self.model = spec, job.dataset, job.planner.model
        self._aliases = PathAliases(added_prefixes)
        # A variance needs one score for all rows, so the classes of a multiclass model are pooled.
        targets = job.planner.targets or tuple(range(len(self.model.columns)))
        targets = (1,) if targets == (0, 1) and self.model.has_classes else targets
        self.strategy = Strategy(targets, self._resolve_order(), spec.engine)
        self.request = self._resolve_request()
        if isinstance(spec.label, str) and spec.label in self.dataset.layout.names:
            raise SynergyError(f"`label` is '{spec.label}', which is an input of the model. Name the outcome's column.")
        self.loss: losses.Loss | None = None
        self.failed_row_count = 0

    def _resolve_order(self) -> int:
        spec, feature_count = self.spec, len(self.dataset.features)
        order = max(map(len, spec.sets), default=0) or min(
            feature_count if spec.order == "all" else spec.order, feature_count
        )
        if order > MAX_ORDER:
            raise SynergyError(
                f"Sets of {order} features are past the limit of {MAX_ORDER}. Lower `order`, or name smaller `sets`."
            )
        return order

    def _resolve_request(self) -> Request:
        spec, features = self.spec, self.dataset.features
        checks.validate_checks(self.job, spec.checks, self.strategy.order)
        for key, names in (("involving", spec.involving), ("sets", chain(*spec.sets))):
            for name in names:
                validate_feature(key, name, features, self.dataset.fixed)

        def resolve_names(names: list[str]) -> FeatureSet:
            return tuple(sorted({features.index(name) for name in names}))

        involving = [*spec.involving, *chain.from_iterable(check.involving or () for check in spec.checks)]
        checked_sets = [resolve_names(check.features) for check in spec.checks if check.features]
        return Request(
            list(map(resolve_names, spec.sets)), checked_sets, frozenset(resolve_names(involving)), spec.top or 0
        )

    def compute_decomposition(self) -> Decomposition:
        spec = self.spec
        population, self.failed_row_count = read_population(self.dataset, spec.seed)
        population = self._predict_population(population)
        if self.failed_row_count:
            log.warning(f"{format_count(self.failed_row_count, 'row')} failed. The decomposition is of the others.")
        if spec.label is not None and len(population):
            self.loss = losses.choose_loss(self.model, population.predictions, spec.loss, spec.exposure is not None)
            population = replace(population, outcomes=self._read_outcomes(population, self.loss))
        segment_names: list[str] = []
        segment_codes: Array = np.zeros(0)
        if spec.by is not None:
            texts = read_side_column(self.dataset, population, "by", spec.by, False)
            segment_names, segment_codes = encode_segments(self._name_column("by"), texts)
        if "skipped" in (document := self._analyze_population(population, "", 1)):
            raise SynergyError(f"{document['skipped']} Give rows that differ in the features that the model uses.")
        documents = {"all rows": document}
        for code, name in enumerate(segment_names):
            label = f"{self._name_column('by')} = {name}"
            is_member = segment_codes == code
            documents[label] = self._analyze_population(
                population.take_rows(is_member), label, max(is_member.mean(), MIN_SEGMENT_BUDGET)
            )
        verdicts = [
            checks.evaluate_check(check, item, label, self.failed_row_count)
            for check in spec.checks
            for label, item in documents.items()
        ]
        document, *segments = map(self._select_sets, documents.values())
        if spec.by is not None:
            named = [{"segment": name} | item for name, item in zip(segment_names, segments, strict=True)]
            document |= {"by": self._name_column("by"), "segments": named}
        document |= {"checks": verdicts} if verdicts else {}
        return Decomposition(FORMAT_HEADER | document | {"run": self._build_run_record()})

    def _name_column(self, key: str) -> str:
        column = getattr(self.spec, key)
        return column if isinstance(column, str) else str(getattr(column, "name", None) or key)

    def _predict_rows(self, rows: Tensors) -> Floats:
        """Return [target, row]. If a shortcut is wrong on any row, the strategy becomes one without shortcuts."""
        count, inputs = count_rows(rows), self.dataset.empty_batch
        spans = split_range(count, min(int(CHUNK_FLOPS / self.model.cost.flops), 2 * MAX_CHUNK_ROWS))
        task = self.strategy.predict_rows
        chunks = (build_chunk(inputs, take_rows(rows, span), np.arange(span.start, span.stop), task) for span in spans)
        scores, is_wrong = map(np.concatenate, zip(*self.run_tasks("Predicting", chunks, count), strict=True))
        if not is_wrong.any():
            return np.ascontiguousarray(scores.T)
        if not self.strategy.has_shortcuts or self.spec.engine == "tree":
            hint = "Set `scale` to output" if self.spec.engine != "tree" else "Set `engine` to auto"
            raise SynergyError(
                f"The score doesn't give the model's output on {format_count(is_wrong.sum(), 'row')}. {hint}."
            )
        self.strategy = replace(self.strategy, has_shortcuts=False)
        return self._predict_rows(rows)

    def _predict_population(self, population: Population) -> Population:
        """Return the rows with a finite score, and count the others as failed."""
        if self.spec.baseline is not None and not np.isfinite(self._predict_rows(self.dataset.background)).all():
            raise SynergyError("The model fails, or gives NaN or infinity, on a row of `baseline`. Remove that row.")
        population = replace(population, predictions=(predictions := self._predict_rows(population.rows)))
        if (is_valid := np.isfinite(predictions).all(axis=0)).all():
            return population
        source, position = population.locations[~is_valid][0]
        label = format_row_label(position, None, self.dataset.sources[source])
        log.warning(f"{label} failed. The model fails on it, or gives NaN or infinity.")
        self.failed_row_count += int((~is_valid).sum())
        return population.take_rows(is_valid)

    def _read_outcomes(self, population: Population, loss: losses.Loss) -> Floats:
        outcomes, has_classes = (
            np.ones((3, len(population))),
            losses.has_class_labels(self.model, len(self.strategy.targets)),
        )
        for index, key in enumerate(("label", "weight", "exposure")):
            if (column := getattr(self.spec, key)) is not None:
                is_text = key == "label" and has_classes
                values = read_side_column(self.dataset, population, key, column, not is_text)
                outcomes[index] = (
                    losses.encode_classes(self.model, self.strategy.targets, values) if is_text else values
                )
        is_missing = ~np.isfinite(outcomes).all(axis=0)
        outcomes[:, is_missing] = [[0], [0], [1]]
        losses.validate_outcomes(loss, outcomes, len(self.strategy.targets))
        if not outcomes[1].any():
            raise SynergyError("No row has both a number in `label` and a weight above 0. Check the columns.")
        if is_missing.any():
            log.warning(
                f"The loss leaves out {format_count(int(is_missing.sum()), 'row')} without a label, weight or exposure."
            )
        return outcomes

    def _analyze_population(self, population: Population, name: str, budget_fraction: float) -> dict[str, Any]:
        """Return the population's document, or the reason why it is `skipped`."""
        if len(population) < (min_count := MIN_SEGMENT_ROWS if name else 2):
            return {"skipped": f"It has {format_count(len(population), 'row')}, and a decomposition needs {min_count}."}
        baselines = population.rows if self.spec.baseline is None else self.dataset.background
        weights = np.full(count_rows(baselines), 1 / count_rows(baselines))
        inputs = replace(self.dataset.empty_batch, baselines=baselines, weights=weights)
        has_outcomes = population.outcomes[1:2].any()
        analysis = Analysis(
            self, self.strategy, population, inputs, self.loss if has_outcomes else None, name, budget_fraction
        )
        if analysis.total_variance <= MIN_VARIANCE_RATIO * analysis.rounding_variance:
            return {"skipped": "The predictions are equal up to rounding, so there is no variance to divide."}
        return build_document(analysis, self.request, [self.model.columns[target] for target in self.strategy.targets])

    def _select_sets(self, document: dict[str, Any]) -> dict[str, Any]:
        """Apply the keys that choose the sets to write, and raise `max_omitted_share` to cover the others."""
        if "skipped" in document:
            return document
        spec, named_sets, selected = self.spec, list(map(set, self.spec.sets)), []
        orders = {item["size"]: dict(item) for item in document["orders"]}
        counts = dict.fromkeys(orders, 0)
        for entry in document["sets"]:
            members = set(entry["features"])
            size = len(members)
            is_selected = (
                size >= spec.min_size
                and members & set(spec.involving or members)
                and members in (named_sets or [members])
            )
            if is_selected and counts[size] != spec.top:
                counts[size] += 1
                selected.append(entry)
            elif (bound := orders[size]["max_omitted_share"]) is not None:
                orders[size]["max_omitted_share"] = max(bound, entry["variance_share"] + entry["variance_share_error"])
        return document | {"orders": list(orders.values()), "sets": selected}

    def _build_run_record(self) -> dict[str, Any]:
        spec, layout = self.spec, self.dataset.layout
        metadata = RunMetadata(self.job, self._aliases)
        record = metadata.build_run_record(metadata.sources)
        keys = {key: getattr(spec, key) for key in NO_SELECTION} | {
            "order": self.strategy.order,
            "loss": self.loss and self.loss.name,
        }
        keys |= {key: self._name_column(key) for key in COLUMN_KEYS if getattr(spec, key) is not None}
        keys["target"] = "all" if len(self.strategy.targets) > 1 else self.model.columns[self.strategy.targets[0]]
        if spec.baseline is None:
            record["baseline"], keys["baseline"] = None, None
        columns: dict[str, list[int]] = {name: [] for name in self.dataset.features}
        for column, feature in enumerate(self.dataset.feature_index.tolist()):
            if feature != FIXED:
                columns[self.dataset.features[feature]].append(column)
        return record | {
            "spec": record["spec"] | keys,
            "columns": list(layout.names),
            "has_column_names": layout.has_names,
            "feature_columns": columns,
            "failed_row_count": self.failed_row_count,
        }

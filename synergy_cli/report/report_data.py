"""The data of a report. Only the summary covers every row; row and pair plots use a bounded selection."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, pairwise
from typing import Any

import polars as pl

from synergy_cli.comparison.result_set import ResultSet, RunRecord
from synergy_cli.comparison.scan import GROUP_COLUMNS, ROW_COLUMNS, hash_feature_sets, list_features
from synergy_cli.comparison.source_rows import InputReader, list_candidate_paths
from synergy_cli.comparison.summary import HAS_VALUES, GroupSummary, summarize_results
from synergy_cli.core.errors import SynergyError, format_unknown_name
from synergy_cli.report.bars import select_displayed_sets
from synergy_cli.report.labels import LabelShortener
from synergy_cli.report.views import PlotOptions, RowView, SetView
from synergy_cli.results.input_values import FeatureDescriber, InputRows

MAX_TARGETS = 10
MAX_ROWS, MAX_EXPLANATIONS, MAX_ROW_ENTRIES = 100, 300, 2**22
MAX_PAIRS, MAX_POINTS_PER_PAIR, MAX_POINTS = 8, 2_000, 100_000
MAX_FEATURES = 6
MAX_ROW_COLUMNS = 500
"""Of a wider table, only the columns of the plotted sets are read."""
ROW_KEY = ["source", "row"]
EXPLANATION_KEY = ["result_index", "source", "row", "group_key"]


@dataclass(frozen=True)
class ReportOptions:
    """The user's selection. An empty sequence selects the default."""

    rows: Sequence[str] = ()
    ids: Sequence[str] = ()
    methods: Sequence[str] = ()
    targets: Sequence[str] = ()
    pairs: Sequence[tuple[str, str]] = ()
    inputs: Any = None
    """File patterns, or rows in memory."""
    top: int = 14
    features: Sequence[str] = ()


class ReportData:
    def __init__(self, result_set: ResultSet, options: ReportOptions, input_rows: Sequence[InputRows] = ()) -> None:
        """`input_rows` are those of a computed result."""
        self.result_set, self.options = result_set, options
        self.input_reader = InputReader(result_set, options.inputs, input_rows)
        self.data_sources = self.input_reader.data_sources
        self.summary = summarize_results(result_set)
        self.notes = self.summary.list_notes()
        features, has_feature_axis = self.summary.features, result_set.spec.get("feature_axis") is not None
        sequence = features if has_feature_axis or all(name.endswith("]") for name in features) else ()
        labels = LabelShortener(features)
        self.plot_options = PlotOptions(self.summary.unit, options.top, labels, sequence, has_feature_axis)
        groups = _filter_groups(self.summary.groups, "method", options.methods)
        groups = _filter_groups(groups, "target", options.targets)
        targets = Counter({group.target: group.rows for group in groups})
        shown_targets = dict(targets.most_common(None if options.targets else MAX_TARGETS))
        self.groups = [group for target in shown_targets for group in groups if group.target == target]
        if len(shown_targets) < len(targets):
            self.notes.append(
                f"The plots over all rows show {len(shown_targets)} of {len(targets):,} targets. --target chooses."
            )
        metadata = self.summary.metadata.filter(HAS_VALUES)
        has_one_target_per_row = metadata.select(*ROW_COLUMNS, "method", "order").n_unique() == len(metadata)
        group_keys = [group.group_key for group in (groups if has_one_target_per_row else self.groups)]
        self.metadata = metadata.filter(pl.col("group_key").is_in(pl.Series(group_keys, dtype=pl.UInt64).implode()))
        """The explanations from which rows are selected."""
        for flag, names in (("--pair", chain(*options.pairs)), ("--feature", options.features)):
            for name in (name for name in names if name not in self.summary.features):
                raise SynergyError(f"{flag}: " + format_unknown_name("feature", name, self.summary.features))
        self.has_distributions = not result_set.has_per_row_features and self.summary.count_rows(HAS_VALUES) > 1
        max_dots = MAX_POINTS // (len(self.groups) * (options.top + MAX_FEATURES))
        self.plot_options = replace(self.plot_options, max_dots=min(self.plot_options.max_dots, max(max_dots, 20)))

    @cached_property
    def rows(self) -> pl.DataFrame:
        """The rows that get their own plots: those requested, or the largest interactions and a random sample."""
        rows = self.metadata.group_by(ROW_COLUMNS, maintain_order=True).agg(
            pl.col("interaction").max(), pl.col("set_count").sum(), count=pl.len()
        )
        if self.options.rows or self.options.ids:
            return pl.concat(self._iter_requested_rows(rows)).unique(ROW_COLUMNS, keep="first", maintain_order=True)
        max_sets, max_explanations = rows.select(pl.col("set_count", "count").max()).row(0)
        max_rows = max(min(MAX_ROWS, MAX_EXPLANATIONS // max_explanations, MAX_ROW_ENTRIES // max(max_sets, 1)), 1)
        ranked = rows.sort("interaction", descending=True, maintain_order=True)
        half = (max_rows + 1) // 2
        others = ranked[half:].sort(pl.struct(ROW_COLUMNS).hash()).head(max_rows - half)
        return pl.concat([ranked[:half], others.sort("interaction", descending=True, maintain_order=True)])

    def _iter_requested_rows(self, rows: pl.DataFrame) -> Iterator[pl.DataFrame]:
        conditions = {f"--id {name}": pl.col("id") == name for name in self.options.ids}
        for text in self.options.rows:
            name, _, position = text.rpartition(":")
            sources = [index for index, source in enumerate(self.result_set.sources) if name in ("", source.name)]
            conditions[f"--row {text}"] = (pl.col("row").cast(pl.String) == position) & pl.col("source").is_in(sources)
        for flag, condition in conditions.items():
            if (matches := rows.filter(condition)).is_empty():
                raise SynergyError(
                    f"{flag}: the result has no such row with values. Pass a zero-based index such as --row "
                    f"{rows['row'][0]}, FILE:POSITION where there are several files, or an --id."
                )
            yield matches

    def iter_row_views(self) -> Iterator[tuple[str, list[RowView]]]:
        """Yield each selected row's label and its explanations."""
        rows = self.rows.select(ROW_COLUMNS)
        metadata = rows.join(self.metadata, on=ROW_COLUMNS, nulls_equal=True, maintain_order="left_right")
        entries = self._read_explanations(metadata)
        labels = {group.group_key: group.label for group in self.summary.groups}
        for row_metadata in metadata.partition_by(ROW_COLUMNS):
            views = []
            for record in row_metadata.to_dicts():
                data_source = self.data_sources.get(record["source"])
                sets = entries[tuple(record[key] for key in EXPLANATION_KEY)]
                view = RowView(
                    run=self._relocate_files(self.result_set.results[record["result_index"]].run),
                    path=data_source.path if data_source else None,
                    label=labels[record["group_key"]],
                    unit=self.summary.unit,
                    sets=sets.select(hash_feature_sets(sets), list_features(sets.columns), "size", "value", "error"),
                    **self._describe_row(record),
                    **{key: record[key] for key in ("row", "target", "prediction", "baseline_prediction", "status")},
                )
                views.append(view)
            yield self.result_set.describe_row(row_metadata.row(0, named=True)), views

    def _relocate_files(self, run: RunRecord | None) -> RunRecord | None:
        """Return `run` with its tokenizer and mask paths resolved for the current working directory."""
        if run is None:
            return None
        preparation, spec = dict(run.get("preparation", {})), dict(run["spec"])
        for key in ("tokenizer", "masks"):
            if not (files := preparation.get(key)):
                continue
            paths = list_candidate_paths(self.result_set, files[0]["source"])
            index = next((index for index, path in enumerate(paths) if path.is_file()), 0)
            preparation[key] = [
                file | {"source": str(list_candidate_paths(self.result_set, file["source"])[index])} for file in files
            ]
            if key == "masks":
                spec["regions"] = str(list_candidate_paths(self.result_set, spec["regions"])[index])
        return run | {"preparation": preparation, "spec": spec}

    @cached_property
    def set_views(self) -> dict[int, dict[int, SetView]]:
        """Map each group key, and each set in `_plotted_sets`, to its values in the sampled rows."""
        views: dict[int, dict[int, SetView]] = {group.group_key: {} for group in self.groups}
        if (sets := self._plotted_sets).is_empty():
            return views
        entries = self._read_sets(self._sampled_metadata, sets).filter(pl.col("set").is_in(sets["set"].implode()))
        has_inputs = isinstance(self._inputs, pl.DataFrame)
        if isinstance(self._inputs, pl.DataFrame):
            entries = entries.join(self._inputs.select(*ROW_KEY, pl.int_range(pl.len()).alias("index")), on=ROW_KEY)
            inputs = self._inputs["inputs"].struct.unnest()
        entries_by_set = entries.sort(ROW_KEY).partition_by("group_key", "set", as_dict=True)
        for group_key, key, features, is_truncated in sets.rows():
            if (set_entries := entries_by_set.get((group_key, key))) is not None:
                columns = [self.input_reader.describer.columns[name] for name in features] if has_inputs else []
                frames = [pl.DataFrame(map(inputs.get_column, names))[set_entries["index"]] for names in columns]
                view = SetView(features, set_entries["value"], frames, bool(self.options.pairs), is_truncated)
                views[group_key][key] = view
        return views

    def get_set_views(self, group: GroupSummary, sets: pl.DataFrame) -> list[SetView]:
        """`sets` are from one of the `select_*` methods."""
        views = self.set_views[group.group_key]
        return [views[key] for key in sets["set"] if key in views]

    @property
    def inputs_error(self) -> str | None:
        """Why the plots have no input values."""
        return self._inputs if isinstance(self._inputs, str) else None

    def select_swarm_sets(self, group: GroupSummary) -> pl.DataFrame:
        sets = select_displayed_sets(group.significant_sets.filter(pl.col("size") <= 2), self.options.top)
        return sets if self.has_distributions else sets.clear()

    def select_features(self, group: GroupSummary) -> pl.DataFrame:
        requested = [(name,) for name in self.options.features]
        return self._select_sets(group, 1, requested, MAX_FEATURES if self.has_distributions else 0)

    def select_pairs(self, group: GroupSummary) -> pl.DataFrame:
        return self._select_sets(group, 2, self.options.pairs, MAX_PAIRS)

    def _select_sets(
        self, group: GroupSummary, size: int, requested: Sequence[Sequence[str]], count: int
    ) -> pl.DataFrame:
        if not requested:
            return group.significant_sets.filter(size=size).head(count)
        names = pl.DataFrame(
            list(requested), {f"feature_{index + 1}": pl.String for index in range(size)}, orient="row"
        )
        sets = names.select(hash_feature_sets(names), features=pl.concat_list(pl.all()))
        return sets.join(group.sets["set", "rows"], on="set", maintain_order="left")

    @cached_property
    def _plotted_sets(self) -> pl.DataFrame:
        """`group_key`, `set`, `features`, and whether some rows lack the set. A requested pair keeps its order."""
        frames = (
            select(group).select(
                pl.lit(group.group_key, pl.UInt64).alias("group_key"), "set", "features", pl.col("rows") < group.rows
            )
            for group in self.groups
            for select in (self.select_pairs, self.select_features, self.select_swarm_sets)
        )
        return pl.concat(frames).unique(["group_key", "set"], keep="first", maintain_order=True)

    @cached_property
    def _sampled_metadata(self) -> pl.DataFrame:
        pair_count = sum(len(self.select_pairs(group)) for group in self.groups)
        sample_size = min(MAX_POINTS_PER_PAIR, MAX_POINTS // max(pair_count, 1))
        rank = pl.struct(ROW_KEY).hash().rank("ordinal").over("group_key")
        return self.metadata.filter(
            pl.col("group_key").is_in(self._plotted_sets["group_key"].implode()), rank <= sample_size
        )

    @cached_property
    def _inputs(self) -> pl.DataFrame | str:
        """The values of the sampled and the selected rows, read in one pass, or why they can't be read."""
        keys = pl.concat(frame[ROW_KEY] for frame in (self._sampled_metadata, self.rows))
        try:
            columns = self.input_reader.describer.columns
            is_narrow = sum(map(len, columns.values())) <= MAX_ROW_COLUMNS
            features = list(columns if is_narrow else self._plotted_sets["features"].explode().drop_nulls())
            return self.input_reader.read_rows(keys, features or list(columns)[:1])
        except SynergyError as error:
            return str(error)

    def _describe_row(self, record: dict[str, Any]) -> dict[str, Any]:
        """Return the fields `describer` and `inputs` of a RowView."""
        if isinstance(self._inputs, str):
            return {"describer": FeatureDescriber({}, {}, self.result_set.spec.get("display_names", {}))}
        matches = self._inputs["inputs"].filter(
            (self._inputs["source"] == record["source"]) & (self._inputs["row"] == record["row"])
        )
        return {"describer": self.input_reader.describer, "inputs": matches[0]}

    def _read_explanations(self, metadata: pl.DataFrame) -> dict[tuple[int, ...], pl.DataFrame]:
        """Map each EXPLANATION_KEY of `metadata` to its lines of the long table, without the empty set."""
        explanations = {}
        for result_index, table in self._scan_results(metadata):
            entries = table.collect(engine="streaming")
            starts = (entries["size"] == 0).arg_true()
            keys = self._add_explanation_keys(entries[starts], result_index)[EXPLANATION_KEY].rows()
            for key, (start, stop) in zip(keys, pairwise([*starts, len(entries)]), strict=True):
                explanations[key] = entries[start + 1 : stop]
        return explanations

    def _read_sets(self, metadata: pl.DataFrame, sets: pl.DataFrame) -> pl.DataFrame:
        """Return EXPLANATION_KEY, `set` and `value` of at least the single features and pairs in `sets`."""
        frames, names = [], sets["features"].explode().implode()
        for result_index, table in self._scan_results(metadata):
            has_names = pl.all_horizontal(pl.col("^feature_[12]$").is_in(names).fill_null(True))
            entries = table.filter(pl.col("size").is_between(1, 2), has_names).collect(engine="streaming")
            entries = self._add_explanation_keys(entries, result_index)
            frames.append(entries.select(*EXPLANATION_KEY, hash_feature_sets(entries), "value"))
        return pl.concat(frames).join(metadata, on=EXPLANATION_KEY, how="semi")

    def _scan_results(self, metadata: pl.DataFrame) -> Iterator[tuple[int, pl.LazyFrame]]:
        """Yield each result's index and the lines that have a row, a method and a target of `metadata`."""
        for (result_index,), selected in metadata.partition_by("result_index", as_dict=True).items():
            table = self.result_set.results[result_index].compact_table.drop(
                "id", "scale", "prediction", "status", "total", strict=False
            )
            conditions = [pl.col(name).is_in(selected[name].unique().to_list()) for name in ("row", "method", "target")]
            table = table.filter(conditions)
            if "source" in table.collect_schema():
                source = pl.col("source").replace_strict(self.result_set.get_source_indices(result_index))
                keys = selected["source", "row"].lazy()
                table = table.with_columns(source.cast(pl.UInt32)).join(
                    keys, ["source", "row"], "semi", maintain_order="left"
                )
            else:
                table = table.with_columns(source=pl.lit(selected["source"][0], pl.UInt32))
            yield result_index, table

    def _add_explanation_keys(self, entries: pl.DataFrame, result_index: int) -> pl.DataFrame:
        return entries.with_columns(
            result_index=pl.lit(result_index, pl.UInt32), group_key=pl.struct(GROUP_COLUMNS).hash()
        )


def _filter_groups(groups: list[GroupSummary], key: str, requested: Sequence[str]) -> list[GroupSummary]:
    known = dict.fromkeys(getattr(group, key) for group in groups)
    for name in (name for name in requested if name not in known):
        raise SynergyError(f"--{key}: " + format_unknown_name(key, name, known))
    return [group for group in groups if not requested or getattr(group, key) in requested]

"""Selecting the figures of a group, a pair or a row, or a single plot."""

import logging
from collections.abc import Sequence
from textwrap import wrap

import polars as pl

from synergy_cli.comparison.summary import GroupSummary, get_midpoint
from synergy_cli.core.errors import SynergyError, escape_control_characters, format_unknown_name
from synergy_cli.report import bars, distributions, media, pairs
from synergy_cli.report.report_data import ReportData
from synergy_cli.report.style import Chart, Figure, format_set_name, shorten_name
from synergy_cli.report.views import PlotOptions, RowView

SUMMARY_PLOTS = ("strongest", "beeswarm", "effect", "shares", "heatmap", "network", "upset", "methods", "pair")
ROW_PLOTS = ("waterfall", "heatmap", "upset", "methods", *media.OVERLAY_PLOTS)
MEAN_ABS_TITLE = "mean absolute value"
CAPTION_LENGTH = 110

log = logging.getLogger(__name__)


def build_summary_figures(data: ReportData, group: GroupSummary) -> list[Figure]:
    options = data.plot_options
    significant = group.significant_sets.rename({"mean_abs": "value"})
    figures = [bars.plot_top_sets(group, options)]
    if group.order > 1:
        figures.append(pairs.plot_heatmap(significant, MEAN_ABS_TITLE, False, options, options.sequence))
        figures += [pairs.plot_network(significant, options), bars.plot_size_shares(group)]
    if group.order > 2:
        figures.append(bars.plot_upset(significant, MEAN_ABS_TITLE, False, options))
    if len(same_target := [other for other in data.groups if other.target == group.target]) > 1:
        midpoint = {"value": get_midpoint(), "error": pl.col("error") + pl.col("truncation_error") / 2}
        sets_by_method = {other.label: other.sets.with_columns(**midpoint) for other in same_target}
        figures.append(bars.plot_method_disagreement(sets_by_method, MEAN_ABS_TITLE, options))
    return figures


def build_beeswarm(data: ReportData, group: GroupSummary) -> list[Figure]:
    views = data.get_set_views(group, data.select_swarm_sets(group)) if data.has_distributions else None
    return [] if views is None else [distributions.plot_beeswarm(views, group.rows, data.plot_options)]


def build_effect_figures(data: ReportData, group: GroupSummary) -> list[Figure]:
    """Without the inputs, there is one placeholder figure with the reason."""
    if (features := data.select_features(group)).is_empty():
        return []
    if reason := _describe_missing_inputs(data):
        return [Figure("effect", "A feature by its value", reason)]
    return [
        distributions.plot_main_effect(view, group.rows, data.plot_options)
        for view in data.get_set_views(group, features)
    ]


def build_pair_figures(data: ReportData, group: GroupSummary) -> dict[str, Figure]:
    """Map each pair's name to its figure. A group without pairs gets one placeholder figure with the reason."""
    if group.order < 2:
        return {}
    selected = data.select_pairs(group)
    reason = "No chosen pair is in the result." if data.options.pairs else pairs.NO_PAIRS_CAPTION
    if selected.is_empty() or (reason := _describe_missing_inputs(data)):
        return {"": Figure("pair", "A pair by its features' values", reason)}
    views = data.get_set_views(group, selected)
    return {
        format_set_name(view.features): pairs.plot_dependence(view, group.rows, data.plot_options) for view in views
    }


def _describe_missing_inputs(data: ReportData) -> str:
    if data.inputs_error is None:
        return ""
    is_moved = data.result_set.run and len(data.data_sources) < len(data.result_set.sources)
    return f"It needs the inputs, but {data.inputs_error.rstrip('.')}." + (
        " --inputs says where they are." if is_moved else ""
    )


def build_row_figures(view: RowView, siblings: Sequence[RowView], options: PlotOptions) -> list[Figure]:
    """Build the figures of `view`. `siblings` are all explanations of the same row."""
    figures = [*media.build_overlay_figures(view), bars.plot_waterfall(view, options)]
    significant, max_size = view.significant_sets, max(view.sets["size"].unique(), default=0)
    if max_size > 1:
        sequence = options.sequence or media.list_text_features(view)
        figures.append(pairs.plot_heatmap(significant, "value", True, options, sequence))
    if max_size > 2:
        figures.append(bars.plot_upset(significant, "value", True, options))
    if len(sets_by_method := {other.label: other.sets for other in siblings if other.target == view.target}) > 1:
        figures.append(bars.plot_method_disagreement(sets_by_method, "value", options))
    return figures


def validate_plot_name(name: str) -> None:
    if name not in (*SUMMARY_PLOTS, *ROW_PLOTS):
        raise SynergyError("--plot: " + format_unknown_name("plot", name, dict.fromkeys((*SUMMARY_PLOTS, *ROW_PLOTS))))


def build_chart(data: ReportData, name: str | None, title: str | None) -> Chart:
    """Return the plot `name` for the first method and target, and for the first row if it is a row plot."""
    has_row = bool(data.options.rows or data.options.ids)
    name = name or _choose_plot(data)
    if has_row and name not in ROW_PLOTS:
        raise SynergyError(f"--plot {name} aggregates over all rows. Remove --row and --id, or choose a row plot.")
    if has_row or name not in SUMMARY_PLOTS or (name in ROW_PLOTS and data.summary.count_rows() == 1):
        row, views = next(data.iter_row_views())
        figures = build_row_figures(views[0], views, data.plot_options)
        context = [row, views[0].label, f"target {shorten_name(views[0].target)}"]
    else:
        group = data.groups[0]
        if name == "pair":
            figures = list(build_pair_figures(data, group).values())
        else:
            figures = {"beeswarm": build_beeswarm, "effect": build_effect_figures}.get(name, build_summary_figures)(
                data, group
            )
        context = [group.label, f"target {shorten_name(group.target)}"]
    figure = next((figure for figure in figures if figure.name == name), None)
    if figure is None or figure.chart is None:
        reason = (
            figure.caption if figure else "It requires a higher `order`, more rows or methods, or another input kind."
        )
        raise SynergyError(f"There is no plot '{name}' for {'; '.join(context)}. {reason}")
    subtitle = "; ".join(context[:-2] + context[-1:] if name == "methods" else context)
    title_lines = wrap(escape_control_characters(title or figure.title), 80)
    caption_lines = wrap(escape_control_characters(figure.caption), CAPTION_LENGTH)
    heading = {"text": title_lines, "subtitle": [escape_control_characters(subtitle), *caption_lines], "offset": 12}
    for note in data.summary.list_notes():
        log.warning(note)
    return figure.chart | ({} if title == "" else {"title": heading})


def _choose_plot(data: ReportData) -> str:
    options = data.options
    if options.rows or options.ids:
        return "waterfall"
    if options.pairs or options.features:
        return "pair" if options.pairs else "effect"
    return "waterfall" if data.summary.count_rows() == 1 else "strongest"

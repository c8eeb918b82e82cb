from pathlib import Path
from typing import Annotated

import typer

from synergy_cli.cli.options import ResultsArgument
from synergy_cli.core.errors import SynergyError, import_optional
from synergy_cli.core.parallel import tune_allocator

Out = Annotated[Path, typer.Option("--out", "-o", metavar="FILE", help="The page (.html), or one plot (.svg, .png).")]
Plot = Annotated[
    str | None,
    typer.Option(
        metavar="NAME",
        help="Which plot to save: strongest (the default), beeswarm, effect, shares, heatmap, network, pair, upset, "
        "methods, waterfall, image or text. With --row or --id, heatmap, upset and methods are that row's.",
    ),
]
Names = list[str] | None
Rows = Annotated[Names, typer.Option("--row", metavar="LIST", help="Rows to plot: indices from 0, or FILE:INDEX.")]
Ids = Annotated[Names, typer.Option("--id", metavar="LIST", help="Rows to plot, by their id.")]
Methods = Annotated[Names, typer.Option("--method", metavar="LIST", help="Show only these methods.")]
Targets = Annotated[Names, typer.Option("--target", metavar="LIST", help="Show only these targets.")]
Pairs = Annotated[
    Names, typer.Option("--pair", metavar="A,B", help="A pair to plot, with A on the x axis. Repeatable.")
]
Features = Annotated[Names, typer.Option("--feature", metavar="LIST", help="Features whose main effects to plot.")]
Inputs = Annotated[Names, typer.Option("--inputs", metavar="FILE", help="The explained files, if they have moved.")]
Top = Annotated[int, typer.Option(min=1, max=100, metavar="N", help="How many sets a plot lists.")]
Title = Annotated[str | None, typer.Option(metavar="TEXT", help="The heading. '' removes it from a single plot.")]


def run_command(
    results: ResultsArgument,
    out: Out,
    plot: Plot = None,
    rows: Rows = None,
    ids: Ids = None,
    methods: Methods = None,
    targets: Targets = None,
    pairs: Pairs = None,
    features: Features = None,
    inputs: Inputs = None,
    top: Top = 14,
    title: Title = None,
) -> None:
    """Write one page of plots that works offline, or one plot as SVG or PNG.

    Example: synergy report result.parquet --out report.html
    """
    is_page = out.suffix.lower() in (".html", ".htm")
    if out.suffix.lower() not in (".svg", ".png") and (plot or not is_page):
        raise SynergyError(f"--out is {out}. End it in .svg or .png for one --plot, or in .html for the whole page.")
    import_optional("vl_convert", "report")
    from synergy_cli.decomposition.result import is_decomposition

    if any(is_decomposition(Path(name)) for name in results):
        if not is_page or rows or ids or methods or targets or pairs or features or inputs:
            raise SynergyError("A decomposition has one page. End --out in .html, and give only --top and --title.")
        _write_decomposition_page(list(map(Path, results)), out, top, title)
        return
    from synergy_cli.cli.flags import split_list
    from synergy_cli.comparison.result_set import open_result_set
    from synergy_cli.core.files import validate_output_paths
    from synergy_cli.report import figures
    from synergy_cli.report.html_page import write_page
    from synergy_cli.report.report_data import ReportData, ReportOptions
    from synergy_cli.report.style import save_chart

    feature_pairs = []
    for text in pairs or ():
        if not len(names := split_list(text)) == len(set(names)) == 2:
            raise SynergyError(f"--pair takes two features, such as --pair hour,weekday, but got '{text}'.")
        feature_pairs.append((names[0], names[1]))
    rows, ids, methods, targets = (split_list(*texts or ()) for texts in (rows, ids, methods, targets))
    options = ReportOptions(
        rows, ids, methods, targets, feature_pairs, inputs or None, top, split_list(*features or ())
    )
    if plot:
        figures.validate_plot_name(plot)
    tune_allocator()
    with open_result_set(results, is_rescanned=True) as result_set:
        data = ReportData(result_set, options)
        recorded_paths = [Path(source.name) for source in result_set.sources if source.name]
        current_paths = [source.path for source in data.data_sources.values()]
        validate_output_paths([*(result.path for result in result_set.results), *recorded_paths, *current_paths], [out])
        if is_page:
            write_page(data, title, out)
        else:
            save_chart(figures.build_chart(data, plot, title), out)


def _write_decomposition_page(paths: list[Path], out: Path, top: int, title: str | None) -> None:
    from synergy_cli.core.files import validate_output_paths, write_text
    from synergy_cli.decomposition.result import read_decomposition
    from synergy_cli.report.decomposition_page import render_decomposition_page

    validate_output_paths(paths, [out])
    has_unique_stems = len({path.stem for path in paths}) == len(paths)
    documents = {path.stem if has_unique_stems else str(path): read_decomposition(path) for path in paths}
    write_text(out, render_decomposition_page(documents, top, title))

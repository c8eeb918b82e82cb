"""The report's plots, for a result in Python."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from synergy_cli.comparison.result_set import ResultSet
from synergy_cli.core.errors import SynergyError, import_optional
from synergy_cli.report import figures
from synergy_cli.report.html_page import write_page
from synergy_cli.report.report_data import ReportData, ReportOptions
from synergy_cli.report.style import Chart, render_svg, save_chart

if TYPE_CHECKING:
    from synergy_cli.notebook.result import Result

FLAG = re.compile(r"--(row|id|method|target|pair|feature|inputs|plot|top)\b")


@dataclass(frozen=True, repr=False)
class Plot:
    chart: Chart
    """The Vega-Lite specification."""

    def save(self, path: str | Path) -> None:
        """Write an .svg or a .png file."""
        save_chart(self.chart, Path(path))

    def _repr_svg_(self) -> str:
        return render_svg(self.chart)


def create_plot(result: Result, name: str | None, title: str | None, **selection: Any) -> Plot:
    import_optional("vl_convert", "report")
    with _translate_flags():
        if name:
            figures.validate_plot_name(name)
        return Plot(figures.build_chart(open_report_data(result, **selection), name, title))


def save_report(result: Result, path: Path, title: str | None, inputs: Any) -> None:
    import_optional("vl_convert", "report")
    if path.suffix.lower() not in (".html", ".htm"):
        raise SynergyError(f"`path` is {path}. End it in .html, or use `plot(...).save(path)` for one plot.")
    with _translate_flags():
        write_page(open_report_data(result, inputs=inputs), title, path)


def open_result_set(result: Result) -> ResultSet:
    return ResultSet([result], [str(result.path or "the result")])


def open_report_data(
    result: Result, top: int = 14, inputs: Any = None, pair: Sequence[str] | None = None, **keys: Any
) -> ReportData:
    """`keys` are `row`, `id`, `method`, `target` and `feature`, each one value or None."""
    if pair is not None and (isinstance(pair, str) or not len(pair) == len(set(pair)) == 2):
        raise SynergyError(f"`pair` takes two features, such as ('hour', 'weekday'), but got {pair!r}.")
    if top < 1:
        raise SynergyError(f"`top` is {top}, but must be at least 1.")
    selection: dict[str, Any] = {f"{key}s": [str(value)] for key, value in keys.items() if value is not None}
    options = ReportOptions(**selection, pairs=[(pair[0], pair[1])] if pair else (), inputs=inputs, top=top)
    return ReportData(open_result_set(result), options, result.list_input_rows())


@contextmanager
def _translate_flags() -> Iterator[None]:
    """Name the command's flags as keywords in error messages."""
    try:
        yield
    except SynergyError as error:
        raise SynergyError(FLAG.sub(r"`\1`", str(error)).replace("`plot`", "plot")) from None

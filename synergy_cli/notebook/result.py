"""The type that `explain()` and `read_result()` return. Each method imports what it needs only when called."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import polars as pl

from synergy_cli.results import result as base
from synergy_cli.results.input_values import InputRows

if TYPE_CHECKING:
    from synergy_cli.notebook.plot import Plot


class Result(base.Result):
    """Explanations in order of row, method and target. Index it for one, or access all as arrays.

    `row` is a position in the inputs, from 0. A stored result has no input values: its methods read them from the
    recorded files, or from `inputs`, which must be the data that was explained.
    """

    @classmethod
    def from_base(cls, result: base.Result) -> Self:
        extended = cls.__new__(cls)
        vars(extended).update(vars(result))
        return extended

    def list_input_rows(self) -> list[InputRows]:
        """Empty for a stored result, and for texts and images."""
        return [] if self.path else [batch.inputs for batch in self._batches if batch.inputs]

    def summary(self, top: int | None = None) -> pl.DataFrame:
        """Return each set's statistics over the rows, strongest first. `top` keeps so many of each size."""
        from synergy_cli.notebook.tables import build_summary_frame

        return build_summary_frame(self, top)

    def plot(
        self,
        name: str | None = None,
        row: int | str | None = None,
        *,
        id: Any = None,
        method: str | None = None,
        target: Any = None,
        feature: str | None = None,
        pair: Sequence[str] | None = None,
        top: int = 14,
        title: str | None = None,
        inputs: Any = None,
    ) -> Plot:
        """Draw one plot of `synergy report`. A notebook shows the return value, and its `save` writes a file."""
        from synergy_cli.notebook.plot import create_plot

        selection = {"row": row, "id": id, "method": method, "target": target, "feature": feature, "pair": pair}
        return create_plot(self, name, title, top=top, inputs=inputs, **selection)

    def save_report(self, path: str | Path, *, title: str | None = None, inputs: Any = None) -> None:
        """Write the HTML page of `synergy report`."""
        from synergy_cli.notebook.plot import save_report

        save_report(self, Path(path), title, inputs)

    def to_shap(
        self,
        row: int | None = None,
        *,
        method: str | None = None,
        target: Any = None,
        interactions: bool = False,
        inputs: Any = None,
    ) -> Any:
        """Return a `shap.Explanation` of all rows, or of `row`. Each set's value is split equally among its features.

        That gives Shapley values for the binary methods that are complete. With `interactions`, the values of order 2
        are a matrix [feature, feature] instead, with each pair halved across the diagonal.
        """
        from synergy_cli.notebook.exports import convert_to_shap

        return convert_to_shap(self, row, method, target, interactions, inputs)

    def to_shapiq(self, row: int | None = None, *, method: str | None = None, target: Any = None) -> Any:
        """Return a list with a `shapiq.InteractionValues` for each explanation, or the only one of `row`."""
        from synergy_cli.notebook.exports import convert_to_shapiq

        return convert_to_shapiq(self, row, method, target)

    def _repr_html_(self) -> str:
        from synergy_cli.notebook.tables import render_html

        return render_html(self)

from pathlib import Path
from typing import Annotated

import typer

from synergy_cli.cli.exit_codes import ExitCode
from synergy_cli.cli.flags import DIALECT_KEYS, Flags, add_spec_flags, read_spec
from synergy_cli.core.errors import escape_control_characters, format_names
from synergy_cli.core.formatting import format_count


@add_spec_flags(("features", "id", *DIALECT_KEYS))
def run_command(
    flags: Flags,
    model: Annotated[Path, typer.Argument(help="The file that the library's save_model wrote.")],
    inputs: Annotated[
        list[str], typer.Option("--inputs", "-i", help="Rows with their real values, on which the export is verified.")
    ],
    out: Annotated[Path, typer.Option("--out", "-o", help="The ONNX file to write.")],
) -> ExitCode:
    """Convert an XGBoost, LightGBM or CatBoost model file to ONNX, with its column names and categories.

    Nothing is written unless the export equals the library on the inputs, and on mixtures of them with every
    category and with missing values.

    Example: synergy convert model.ubj --inputs rows.csv --out model.onnx
    """
    spec = read_spec(None, {**flags, "model": model, "inputs": inputs, "baseline": "median", "groups": "none"})

    from synergy_cli.conversion.model_file import convert_file

    summary = convert_file(spec, out)
    categorical = f" (categorical: {format_names(summary.categorical_columns)})" if summary.categorical_columns else ""
    print(escape_control_characters(f"Wrote {out}, with {format_count(len(summary.columns), 'column')}{categorical}."))
    print(f"On {summary.point_count:,} points, it equals {summary.estimator} within {summary.max_difference:.1g}.")
    return ExitCode.INCOMPLETE if summary.skipped_row_count else ExitCode.SUCCESS

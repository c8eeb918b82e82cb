import math
import sys
from contextlib import nullcontext, redirect_stdout
from io import StringIO
from pathlib import Path
from typing import IO, TYPE_CHECKING, Annotated, Literal

import typer

from synergy_cli.cli.display import print_lines, print_stderr, print_table
from synergy_cli.cli.exit_codes import ExitCode
from synergy_cli.cli.flags import Flags, SpecFile, add_spec_flags, read_spec, split_list
from synergy_cli.cli.thread_pool import run_in_pool
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.core.files import open_atomic, validate_output_paths
from synergy_cli.spec.schema import NO_SELECTION

if TYPE_CHECKING:
    from synergy_cli.surface.surface import Surface

KEYS = (
    *("model", "inputs", "baseline", "rows", "id", "features", "groups", "fixed"),
    *("model_output", "labels", "target", "scale", "seed", "jobs", "providers"),
)
# The spec keys that configure explanations don't affect a surface, so they are overridden.
RUN_OVERRIDES = {"method": ["synergy"], "order": 1, "engine": "auto", "shard": None, "smooth": None} | NO_SELECTION
FORMATS = {".csv": "csv", ".json": "json", ".parquet": "parquet", ".txt": "table", ".png": "image", ".svg": "image"}
TABLE_POINTS, DEFAULT_POINTS, MAX_POINTS = 9, 51, 2**16

Of = Annotated[list[str], typer.Option(metavar="A[,B]", help="One or two features.")]
Points = Annotated[
    int | None,
    typer.Option(
        min=2, max=MAX_POINTS, help=f"Values per feature. Default: {DEFAULT_POINTS}; {TABLE_POINTS} on screen."
    ),
]
Ranges = Annotated[
    list[str] | None,
    typer.Option(
        "--range",
        metavar="LOW:HIGH[,LOW:HIGH]",
        help="For each feature, numbers or percentiles: 0:10,1%:99%. Default: its range in the inputs.",
    ),
]
Budget = Annotated[int | None, typer.Option(min=1, help="The limit on model calls. Default: from the model's size.")]
Out = Annotated[Path | None, typer.Option("--out", "-o", help=f"A file that ends in {format_names(FORMATS)}.")]
Format = Annotated[
    Literal["table", "csv", "json", "parquet"] | None,
    typer.Option(help="Default: by extension; without --out, a table on a terminal and CSV in a pipe."),
]


@add_spec_flags(KEYS)
def run_command(
    flags: Flags,
    of: Of,
    spec_file: SpecFile = None,
    points: Points = None,
    ranges: Ranges = None,
    budget: Budget = None,
    out: Out = None,
    format: Format = None,
) -> ExitCode:
    """Show the synergy of one or two features over their range, as a table or a plot.

    It is what they add to the baseline's prediction together, beyond what each adds alone.
    The range is taken over all the inputs, unless --rows is given here.

    Example: synergy surface spec.yaml --of hour,temperature --out surface.png
    """
    names, feature_ranges = _parse_features(of, ranges)
    out = None if str(out) == "-" else out
    output_format = format or _infer_format(out)
    if output_format == "parquet" and out is None and sys.stdout.isatty():
        raise SynergyError("Parquet can't be shown in a terminal. Give a file with --out.")
    spec = read_spec(spec_file, flags)
    spec = spec.model_copy(update=RUN_OVERRIDES | {"budget": budget, "rows": spec.rows if "rows" in flags else None})
    from synergy_cli.report import style
    from synergy_cli.report.surface import draw_surface
    from synergy_cli.runner.job import open_job
    from synergy_cli.surface.surface import compute_surface
    from synergy_cli.surface.writers import WRITERS

    if out and output_format == "image":
        style.validate_image_path(out)
    job = open_job(spec)
    validate_output_paths([spec_file, *job.dataset.paths, *(job.file.paths if job.file else ())], [out])
    max_points = points or (TABLE_POINTS if output_format == "table" else DEFAULT_POINTS)
    surface = run_in_pool(
        spec.jobs, lambda: compute_surface(job, names, feature_ranges, max_points, can_coarsen=points is None)
    )
    if out and output_format == "image":
        style.save_chart(draw_surface(surface), out)
    elif output_format == "table" and out is None:
        _print_surface(surface)
    else:
        with open_atomic(out) if out else nullcontext(sys.stdout.buffer) as stream:
            (WRITERS | {"table": _write_table})[output_format](surface, stream)
    for note in surface.notes:
        print_stderr(note)
    return ExitCode.SUCCESS if surface.is_complete else ExitCode.INCOMPLETE


def _parse_features(of: list[str], range_flags: list[str] | None) -> tuple[list[str], list[str]]:
    names = split_list(*of)
    ranges = [item for text in range_flags or () for item in text.split(",")] or [""] * len(names)
    if not 1 <= len(set(names)) == len(names) <= 2:
        raise SynergyError(
            f"--of takes one feature or two different ones, such as age,income, but got '{','.join(of)}'."
        )
    if len(ranges) != len(names):
        raise SynergyError(
            f"--range takes one range for each feature of --of: expected {len(names)}, got {len(ranges)}. "
            "Use : for a feature's default range."
        )
    return names, [text if text.strip(": ") else "" for text in ranges]


def _infer_format(path: Path | None) -> str:
    if path is None:
        return "table" if sys.stdout.isatty() else "csv"
    if path.suffix.lower() not in FORMATS:
        raise SynergyError(
            f"Cannot infer the format from the extension of --out {path}. Use {format_names(FORMATS)}, or set --format."
        )
    return FORMATS[path.suffix.lower()]


def _write_table(surface: Surface, stream: IO[bytes]) -> None:
    with redirect_stdout(StringIO()) as text:
        _print_surface(surface)
    stream.write(text.getvalue().encode())


def _print_surface(surface: Surface) -> None:
    """Print one matrix per target. The feature with more levels indexes the rows."""
    axes, values = list(surface.axes), surface.significant_values.reshape(*surface.values.shape[:2], -1)
    title = " × ".join(axis.name for axis in axes)
    if len(axes) == 2 and len(axes[1].labels) > len(axes[0].labels):
        axes, values = axes[::-1], values.swapaxes(1, 2)
    header = [" \\ ".join(axis.name for axis in axes), *(axes[1].short_labels if len(axes) == 2 else ["synergy"])]
    for target, matrix in zip(surface.targets, values, strict=True):
        print_lines(f"Synergy of {title}, in {surface.unit} for {target}")
        rows = [
            [label, *("" if math.isnan(value) else f"{value:.4g}" for value in row)]
            for label, row in zip(axes[0].short_labels, matrix.tolist(), strict=True)
        ]
        print_table(header, rows, right_aligned=header[1:])
        print()

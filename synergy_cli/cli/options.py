"""Arguments and options that several commands share."""

from typing import Annotated, Literal

import typer

DEFAULT_TOP = 10

ResultsArgument = Annotated[
    list[str],
    typer.Argument(
        metavar="RESULT...",
        help="Results of one model and baseline: files, globs, or - for standard input. Shards are merged.",
    ),
]
TopOption = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help=f"How many sets to show. Default: {DEFAULT_TOP} in a table, all in JSON."),
]
FormatOption = Annotated[Literal["table", "json"], typer.Option("--format", help="A table to read, or JSON.")]

"""The `synergy` command."""

import gc
import os
import sys
from importlib import import_module
from typing import Annotated

import typer

from synergy_cli.cli.exit_codes import handle_errors, install_signal_handlers
from synergy_cli.core.streams import configure_stdout
from synergy_cli.version import __version__

COMMANDS = (
    "run",
    "decompose",
    "inspect",
    "init",
    "convert",
    "baseline",
    "methods",
    "audit",
    "surface",
    "summary",
    "diff",
    "report",
    "schema",
)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"synergy {__version__}")
        raise typer.Exit


def _add_global_options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    """Which features of an ONNX model act together, and by how much.

    Example: synergy run --model model.onnx --inputs rows.csv --baseline median
    """


def create_app(arguments: list[str]) -> typer.Typer:
    """Create the app. If `arguments` names a command, import only that one, to shorten start-up."""
    app = typer.Typer(
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110},
    )
    app.callback()(_add_global_options)
    for name in [name for name in COMMANDS if name in arguments[:1]] or COMMANDS:
        app.command(name)(handle_errors(import_module(f"synergy_cli.cli.commands.{name}").run_command))
    return app


def main() -> None:
    # Our thread pool uses the cores. Set before numpy is imported, this stops OpenBLAS from starting threads.
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    gc.set_threshold(100_000)
    install_signal_handlers()
    configure_stdout()
    try:
        create_app(sys.argv[1:])(prog_name="synergy")
    finally:
        gc.freeze()  # skips the final collection, which takes longer than a small run

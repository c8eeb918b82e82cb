from pathlib import Path
from typing import Annotated

import typer

from synergy_cli.cli.flags import DATA_KEYS, DIALECT_KEYS, Flags, add_spec_flags, read_spec
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.files import write_text

TABLE_KEYS = ("id", "features", "groups", "fixed", "model_output", "expected_output")
TEXT_KEYS = ("tokenizer", "text", "text_column", "template", "split", "score", "answer", "answer_column", "pooling")


@add_spec_flags((*DATA_KEYS, *TABLE_KEYS, *DIALECT_KEYS, *TEXT_KEYS))
def run_command(
    flags: Flags,
    model: Annotated[Path, typer.Argument(help="The ONNX file, or its directory.")],
    out: Annotated[Path | None, typer.Option("--out", "-o", help="A new file to write, with relative paths.")] = None,
) -> None:
    """Print a commented spec that runs as it is, with one-hot columns grouped, or with a text model's score.

    Example: synergy init model.onnx --inputs rows.csv --out spec.yaml
    """
    from synergy_cli.inspection.spec_template import render_spec_template

    if out and out.exists():
        raise SynergyError(f"{out} exists already. Remove it, or choose a different --out.")
    # The template proposes a baseline, and for a text model an example text, so neither is required here.
    placeholders = {} if flags.keys() & {"inputs", "text"} else {"inputs": ""}
    placeholders |= {} if "baseline" in flags else {"baseline": ""}
    spec = read_spec(None, {**flags, **placeholders, "model": model}).model_copy(update=dict.fromkeys(placeholders))
    text = render_spec_template(spec, out.parent if out else None)
    if out:
        write_text(out, text)
    else:
        print(text, end="")

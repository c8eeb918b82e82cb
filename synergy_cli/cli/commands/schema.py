from typing import Annotated, Literal

import typer

from synergy_cli.cli.display import print_json


def run_command(
    of: Annotated[Literal["spec", "decompose", "result"], typer.Argument(help="Which schema to print.")] = "spec",
) -> None:
    """Print the JSON Schema of the spec, of the spec of `synergy decompose`, or of the JSON result.

    Example: synergy schema > synergy.schema.json
    """
    from synergy_cli.results.schema import SynergyResult
    from synergy_cli.spec.decomposition import DecompositionSpec
    from synergy_cli.spec.schema import Spec

    schema = (Spec if of == "spec" else DecompositionSpec if of == "decompose" else SynergyResult).model_json_schema()
    print_json({"$schema": "https://json-schema.org/draft/2020-12/schema", **schema})

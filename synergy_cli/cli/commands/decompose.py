import io
from contextlib import redirect_stdout
from typing import TYPE_CHECKING

from synergy_cli.cli.display import print_lines, print_table
from synergy_cli.cli.exit_codes import ExitCode, discard_stdout, report_verdicts
from synergy_cli.cli.flags import Flags, SpecFile, add_spec_flags, read_spec
from synergy_cli.cli.progress import ProgressReporter
from synergy_cli.core.parallel import tune_allocator
from synergy_cli.spec.decomposition import DecompositionSpec
from synergy_cli.spec.loader import find_added_prefixes

if TYPE_CHECKING:
    from synergy_cli.decomposition.result import Decomposition


@add_spec_flags(tuple(DecompositionSpec.model_fields), DecompositionSpec)
def run_command(flags: Flags, spec_file: SpecFile = None) -> ExitCode:
    """Divide the model's variance over the inputs among features and interactions.

    Example: synergy decompose --model model.onnx --inputs test.csv --label outcome
    """
    spec = read_spec(spec_file, flags, DecompositionSpec)
    from synergy_cli.decomposition.decomposer import Decomposer
    from synergy_cli.decomposition.output import DecompositionSink
    from synergy_cli.report.decomposition_page import render_single_page

    decomposer = Decomposer(spec, find_added_prefixes(spec_file, flags))
    sink = DecompositionSink(decomposer, spec_file, {"table": _render_table, "html": render_single_page})
    tune_allocator()
    with ProgressReporter(decomposer).show_progress():
        result = decomposer.compute_decomposition()
    try:
        sink.write(result)
    except BrokenPipeError:
        discard_stdout()
    return report_verdicts(result.get("checks", []), decomposer.failed_row_count > 0)


def _render_table(result: Decomposition, top: int) -> str:
    from synergy_cli.decomposition.presentation import list_sentences, list_tables

    with redirect_stdout(io.StringIO()) as text:
        print_lines(*list_sentences(result))
        for table in list_tables(result, top):
            print()
            print_table(table.header, table.rows, table.header[1:])
    return text.getvalue()

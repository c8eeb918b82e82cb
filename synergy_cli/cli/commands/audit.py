from collections import Counter
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from synergy_cli.cli.display import print_json, print_lines, print_table
from synergy_cli.cli.exit_codes import ExitCode
from synergy_cli.cli.flags import Flags, SpecFile, add_spec_flags, read_spec
from synergy_cli.cli.options import FormatOption
from synergy_cli.cli.thread_pool import run_in_pool
from synergy_cli.core.errors import SynergyError
from synergy_cli.methods.registry import METHODS
from synergy_cli.spec.schema import NO_EFFECT_ON_VALUES, NO_SELECTION, Spec

if TYPE_CHECKING:
    from synergy_cli.audit.audit_log import AuditLog
    from synergy_cli.audit.comparison import AxiomResult

ENGINE_KEYS = ("engine", "budget", "tolerance", "seed")
PROBE_KEYS = ("method", "order", *ENGINE_KEYS, "jobs")
OUTPUT_KEYS = ("shard", *NO_SELECTION, *NO_EFFECT_ON_VALUES)
MODEL_KEYS = tuple(key for key in Spec.model_fields if key not in (*PROBE_KEYS, *OUTPUT_KEYS))
STATUS_LABELS = {
    "holds": "hold",
    "lacks": "lacking by design",
    "not shown": "not promised, with no counter-example",
    "undecided": "undecided",
    "skipped": "skipped",
    "fails": "FAILED",
}

Count = Annotated[
    int | None,
    typer.Option(min=1, help="The number of rows to audit, at any cost. Default: up to 5, within a cost limit."),
]


@add_spec_flags((*MODEL_KEYS, *PROBE_KEYS))
def run_command(
    flags: Flags, spec_file: SpecFile = None, count: Count = None, format: FormatOption = "table"
) -> ExitCode:
    """Test the axioms by running the real engines, on probe functions and on your model's rows.

    With no model, all methods are tested on the probes, at orders 2 and 3. With one, the spec's methods are
    tested at its order; --method all takes every one. Exits with 1 only if a promised axiom fails.

    Example: synergy audit --model model.onnx --inputs rows.csv --baseline median --method all
    """
    has_model = spec_file is not None or any(key in flags for key in MODEL_KEYS)
    if flags.get("method", [] if has_model else ["all"]) == ["all"]:
        flags = {**flags, "method": list(METHODS)}
    logs = _audit_with_model(spec_file, flags, count) if has_model else [_audit_without_model(flags)]
    results = [result for log in logs for result in log.list_results()]
    notes = [note for log in logs for note in log.notes]
    has_failed = any(result.status == "fails" for result in results)
    if format == "json":
        print_json({"passed": not has_failed, "findings": [result.to_json() for result in results], "notes": notes})
    else:
        _print_results(results, notes)
    return ExitCode.FAILED if has_failed else ExitCode.SUCCESS


def _audit_without_model(flags: Flags) -> AuditLog:
    spec = read_spec(None, {**flags, "model": "", "inputs": "", "baseline": ""})
    if spec.engine in ("tree", "terms"):
        raise SynergyError(
            f"The probe functions have no trees and no graph. To audit --engine {spec.engine}, pass a model as --model."
        )
    from synergy_cli.audit.synthetic_functions import DEFAULT_ORDERS, MAX_ORDER, audit_synthetic_functions

    orders = (
        DEFAULT_ORDERS if "order" not in flags else range(1, MAX_ORDER + 1) if spec.order == "all" else [spec.order]
    )
    methods, engine_options = [METHODS[name] for name in spec.method], {key: getattr(spec, key) for key in ENGINE_KEYS}
    return run_in_pool(spec.jobs, lambda: audit_synthetic_functions(methods, orders, engine_options))


def _audit_with_model(spec_file: Path | None, flags: Flags, row_count: int | None) -> list[AuditLog]:
    spec = read_spec(spec_file, flags).model_copy(update={"shard": None} | NO_SELECTION)
    from synergy_cli.audit.model_rows import audit_rows
    from synergy_cli.audit.synthetic_functions import MAX_ORDER, audit_synthetic_functions
    from synergy_cli.runner.job import open_job

    job = open_job(spec)
    model_log = run_in_pool(spec.jobs, lambda: audit_rows(job, row_count))
    results = model_log.list_results()
    if all(result.status == "skipped" for result in results):
        raise SynergyError(f"No row could be audited. {results[0].detail}")
    methods, orders = job.planner.methods, [MAX_ORDER if spec.order == "all" else spec.order]
    return [run_in_pool(spec.jobs, lambda: audit_synthetic_functions(methods, orders, {"seed": spec.seed})), model_log]


def _print_results(results: list[AxiomResult], notes: list[str]) -> None:
    for (scope, method), group in groupby(results, lambda result: (result.scope, result.method)):
        method_results = list(group)
        engines = " and ".join(sorted({engine for result in method_results for engine in result.engines}))
        print(f"{method}, on the {scope}" + (f" ({engines} engine)" if engines else ""))
        rows = [
            [
                f"  {result.test:<24}",
                f"{result.status.replace('fails', 'FAILS'):<9}",
                *("" if number is None else f"{number:.1e}" for number in (result.residual, result.tolerance)),
                result.detail,
            ]
            for result in method_results
        ]
        print_table(["  test", "result", "residual", "allowed", ""], rows, right_aligned=["residual", "allowed"])
        print()
    print_lines(*notes)
    counts = Counter[str](result.status for result in results)
    summary = "; ".join(f"{counts[status]} {label}" for status, label in STATUS_LABELS.items() if counts[status])
    print(f"{'A promised axiom fails' if counts['fails'] else 'No promised axiom fails'}: {summary}.")

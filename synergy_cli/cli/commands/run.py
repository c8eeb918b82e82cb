import os
from functools import partial
from typing import TYPE_CHECKING, Annotated, Any

import typer

from synergy_cli.cli.display import format_duration, print_json, print_stderr, print_table
from synergy_cli.cli.exit_codes import ExitCode, discard_stdout, report_verdicts
from synergy_cli.cli.flags import Flags, SpecFile, add_spec_flags, read_spec
from synergy_cli.cli.progress import ProgressReporter
from synergy_cli.core.formatting import format_count
from synergy_cli.core.parallel import tune_allocator
from synergy_cli.spec.loader import find_added_prefixes

if TYPE_CHECKING:
    from synergy_cli.runner.job import Job
    from synergy_cli.runner.runner import Runner

DryRun = Annotated[bool, typer.Option("--dry-run", help="Check everything, and print the engine and the cost.")]


@add_spec_flags()
def run_command(flags: Flags, spec_file: SpecFile = None, dry_run: DryRun = False) -> ExitCode:
    """Explain rows, and write the table of interactions.

    Example: synergy run --model model.onnx --inputs rows.csv --baseline median --out result.csv
    """
    spec = read_spec(spec_file, flags)
    from synergy_cli.runner.job import open_job
    from synergy_cli.runner.runner import Runner
    from synergy_cli.runner.sink import OutputSink

    job = open_job(spec)
    runner = Runner(job, find_added_prefixes(spec_file, flags))
    is_displayed = spec.out is None or str(spec.out) == "-"  # A stored table gains no input values.
    sink = OutputSink(job, spec_file, partial(_write_table, show_all=spec.top is not None, shows_inputs=is_displayed))
    if dry_run:
        _print_dry_run(job)
        return ExitCode.SUCCESS
    tune_allocator()
    # Worker processes must not import a file of the current directory that is named like a standard module.
    os.environ["PYTHONSAFEPATH"] = "1"
    progress = ProgressReporter(runner)
    try:
        with runner.open_batches(sink) as batches, progress.show_progress():
            sink.write(
                batches if sink.path else progress.pause_during(batches), runner.run_metadata, runner.get_verdicts
            )
    except BrokenPipeError:
        discard_stdout()
        return ExitCode.INCOMPLETE if spec.checks else ExitCode.SUCCESS
    except KeyboardInterrupt, OSError:
        if runner.row_count and sink.journal_path and runner.is_resumable:
            print_stderr(f"The work on {format_count(runner.row_count, 'row')} is kept. Add --resume to continue.")
        raise
    return _report_outcome(runner)


def _write_table(*arguments: Any, **options: Any) -> None:
    from synergy_cli.cli.table import write_table

    write_table(*arguments, **options)


def _report_outcome(runner: Runner) -> ExitCode:
    misses_tolerance = runner.unconverged_count and runner.job.spec.tolerance is not None
    return report_verdicts(runner.get_verdicts(), bool(runner.failed_row_count or misses_tolerance))


def _print_dry_run(job: Job) -> None:
    from synergy_cli.runner.dry_run import build_dry_run_report
    from synergy_cli.runner.executors.local_executor import PROCESS_BYTES, count_processes, get_core_count

    report, core_count = build_dry_run_report(job), get_core_count(job)
    model, targets = job.planner.model, job.planner.targets
    target = "each row's predicted class"
    if targets is not None:
        target = ", ".join(model.columns[index] for index in targets[:12])
    process_count = 0 if job.spec.scheduler else count_processes(job, report.interpreter_flops)
    if job.spec.format == "json" and job.spec.out is None:
        header = {"target": target, "scale": model.scale, "cores": core_count, "worker_processes": process_count}
        print_json(header | report.to_json())
        return
    rows = [("inputs", f"{format_count(report.row_count, 'row')}, {format_count(report.feature_count, 'feature')}")]
    if report.error_messages:
        rows.append(
            ("unreadable", "\n".join([format_count(report.unreadable_row_count, "row"), *report.error_messages]))
        )
    rows.append(("target", f"{target}, scale {model.scale} ({model.unit})"))
    for usage in report.engine_usages:
        rows += [
            ("engine", f"{usage.engine}, for {', '.join(usage.methods)} on {format_count(usage.row_count, 'row')}"),
            ("  why", "\n".join([usage.reason, *usage.rejected_engines])),
            *([("  terms", "\n".join(map(_format_terms, usage.terms)))] if usage.terms else []),
            ("  model calls", f"{usage.model_calls:,.0f} expected, at most {usage.max_calls_per_row:,.0f} a row"),
            ("  values", f"at most {usage.max_values_per_row:,} a row are written"),
            ("  memory", f"{max(usage.memory_bytes / 2**20, 1):,.0f} MB a core, beyond the model"),
            *([("  warning", usage.warning)] if usage.warning else []),
        ]
    if process_count:
        rows.append(("processes", f"{process_count} more, at about {PROCESS_BYTES / 2**20:.0f} MB each"))
    duration = format_duration(report.core_seconds / core_count)
    rows.append(("time", f"{duration} on {format_count(core_count, 'core')}, by a short trial"))
    print_table(["", ""], rows)


def _format_terms(terms: dict[str, Any]) -> str:
    width = format_count(terms["max_features"], "feature")
    return f"{terms['count']:,} {terms['kind']}, of up to {width}: {terms['engine']}"

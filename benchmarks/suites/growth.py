"""Each engine, format and command beside itself on a tenth of the rows."""

from benchmarks import inputs
from benchmarks.harness import ROOT, ReportLine, run_synergy

BIKE = ROOT / "configs/bike.yaml"
BIKE_MODEL = ROOT / "sample_models/bike/model.onnx"


def measure_growth(work, count, arguments):
    tenth, full = (run_synergy(*arguments(rows)) for rows in (count // 10, count))
    note = f"{full.seconds / tenth.seconds:.1f}x the time, {full.peak_mb / tenth.peak_mb:.2f}x the memory"
    return ReportLine(f"{work}, {count:,} rows", full, note=note)


def run():
    for engine, (count, job) in inputs.build_engine_jobs().items():
        yield measure_growth(f"{engine} engine", count, lambda rows, job=job: ("run", *job(rows), "-o", "out.parquet"))

    small = ("run", "-m", inputs.save_network([6, 32, 1]), "-b", "zeros")
    for source, out, count in (
        *((name, name, 1_000_000) for name in ("csv", "parquet", "jsonl")),
        ("npy", "json", 1_000_000),
        ("json", "parquet", 200_000),
        ("xlsx", "parquet", 100_000),
    ):

        def build_arguments(rows, source=source, out=out):
            return *small, "-i", inputs.save_rows(rows, 6, source), "-o", f"out.{out}"

        yield measure_growth(f"{source} to {out}", count, build_arguments)

    def write_result(rows):
        run_synergy("run", BIKE, "-i", inputs.save_bike_rows(rows), "-o", f"result-{rows}.parquet")
        return f"result-{rows}.parquet"

    commands = {
        "run --dry-run": lambda rows: ("run", BIKE, "-i", inputs.save_bike_rows(rows), "--dry-run"),
        "init": lambda rows: ("init", BIKE_MODEL, "--inputs", inputs.save_bike_rows(rows)),
        "baseline": lambda rows: ("baseline", inputs.save_bike_rows(rows), "--model", BIKE_MODEL, "--out", "b.csv"),
        "audit": lambda rows: ("audit", BIKE, "-i", inputs.save_bike_rows(rows)),
        "surface": lambda rows: ("surface", BIKE, "-i", inputs.save_bike_rows(rows), "--of", "hour,day"),
        "summary": lambda rows: ("summary", write_result(rows)),
        "diff": lambda rows: ("diff", *[f"result-{rows}.parquet"] * 2),
        "report": lambda rows: ("report", f"result-{rows}.parquet", "-o", "report.html"),
    }
    for name, arguments in commands.items():
        yield measure_growth(f"`{name}`", 1_000_000, arguments)
    for arguments in (("inspect", BIKE_MODEL), ("methods",), ("schema",), ("--version",)):
        yield ReportLine(f"`{arguments[0]}`", run_synergy(*arguments, repeats=3))

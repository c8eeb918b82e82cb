"""Many files, and how time falls with the cores."""

from functools import partial

from benchmarks import inputs
from benchmarks.harness import WORK_DIRECTORY, ReportLine, measure_interleaved, run_synergy


def run():
    small = ("run", "-m", inputs.save_network([6, 32, 1]), "-b", "zeros")
    (WORK_DIRECTORY / "many").mkdir(exist_ok=True)
    header, *lines = inputs.save_rows(100_000, 6, "csv").read_text().splitlines(keepends=True)
    for file in range(2000):
        (WORK_DIRECTORY / f"many/{file}.csv").write_text("".join([header, *lines[5 * file : 5 * file + 5]]))
    for out in ("out.csv", "many-out/{stem}.csv"):
        yield ReportLine(f"2,000 files of 5 rows, to `{out}`", run_synergy(*small, "-i", "many/*.csv", "-o", out))

    for engine, (count, job) in inputs.build_engine_jobs().items():
        one, two = measure_interleaved(
            *(partial(run_synergy, "run", *job(count), "-j", jobs, "-o", f"{jobs}.parquet") for jobs in (1, 2)),
            rounds=2,
        )
        assert (WORK_DIRECTORY / "1.parquet").read_bytes() == (WORK_DIRECTORY / "2.parquet").read_bytes()
        yield ReportLine(f"{engine} engine, {count:,} rows, `jobs: 2`", two, "`jobs: 1`", one)

"""python -m benchmarks [SUITE ...] prints a Markdown table for each suite in `benchmarks/suites/`."""

import compileall
import pkgutil
import sys
from importlib import import_module

from benchmarks.harness import ROOT, WORK_DIRECTORY

COLUMNS = ("work", "ours", "peer", "peer's", "ours is faster by", "ours ÷ bare calls", "note")


def format_fields(line):
    def format_cost(run):
        return f"{run.seconds:.3g} s, {run.peak_mb:.0f} MB" if run else ""

    faster = f"{line.peer.seconds / line.product.seconds:.3g}x" if line.peer else ""
    over_bare = f"{line.product.seconds / line.bare_seconds:.2f}" if line.bare_seconds else ""
    return (
        line.description,
        format_cost(line.product),
        line.peer_name,
        format_cost(line.peer),
        faster,
        over_bare,
        line.note,
    )


WORK_DIRECTORY.mkdir(exist_ok=True)
compileall.compile_dir(ROOT / "synergy_cli", quiet=1)  # as pip does for an installed package, and for the peers
for suite in sys.argv[1:] or [module.name for module in pkgutil.iter_modules([ROOT / "benchmarks/suites"])]:
    print(f"\n## {suite}\n\n| {' | '.join(COLUMNS)} |\n{'|---' * len(COLUMNS)}|")
    for line in import_module(f"benchmarks.suites.{suite}").run():
        print(f"| {' | '.join(format_fields(line))} |", flush=True)

"""The time of the structure analysis, imports included, and of the rest of a run's start."""

import json
import sys
import time

import synergy_cli.cli.commands.run  # noqa: F401
from synergy_cli.runner.job import open_job
from synergy_cli.runner.runner import Runner
from synergy_cli.spec.loader import load_spec

model, inputs, baseline = sys.argv[1:]
job = open_job(load_spec(None, {"model": model, "inputs": inputs, "baseline": baseline, "target": "all"}))
Runner(job, {})
batch = next(job.dataset.iter_chunks()).inputs
assert "synergy_cli.model.structure.analysis" not in sys.modules
start = time.process_time()

from synergy_cli.model.structure import analysis, degree  # noqa: E402

analysis.analyze_structure(job.planner.model, batch)
degree.find_degree(job.planner.model, batch)
print(json.dumps({"seconds": time.process_time() - start, "start_seconds": start}))

"""What the structure analysis adds to the start of a run, in CPU time. It is forced even where no engine needs it."""

import os
from pathlib import Path

from benchmarks.harness import ROOT, ReportLine, run_script


def run():
    reference = os.environ.get("SYNERGY_REFERENCE")
    for model in sorted((Path(reference, "zoo") if reference else ROOT / "sample_models").glob("*/model.onnx")):
        if inputs := next(model.parent.glob("inputs.*"), None):
            baseline = next(model.parent.glob("baseline.*"), "median")
            analysis = run_script("ours", "structure_share", model, inputs, baseline, repeats=3)
            start_seconds = analysis.output["start_seconds"]
            note = f"{analysis.seconds / start_seconds:.1%} of a start of {start_seconds:.2f} s"
            yield ReportLine(model.parent.name, analysis, note=note)

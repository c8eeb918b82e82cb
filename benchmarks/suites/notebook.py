"""The Python interface: one row through an Explainer, a fitted booster beside its file, and the peers' plots."""

from dataclasses import replace

from benchmarks.harness import ReportLine, run_script

MODEL = "200 trees of depth 6, 16 features, order 2"


def run():
    latency = run_script("shap", "notebook_latency")
    runs = {name: replace(latency, seconds=seconds) for name, seconds in latency.output.items()}
    for kind, description in (("array", "a numpy array"), ("frame", "a pandas frame")):
        yield ReportLine(f"{MODEL}: one row of {description}", runs[kind], "shapiq", runs["shapiq"])
    note = f"converting and verifying took {runs['conversion'].seconds:.2g} s"
    yield ReportLine(
        f"{MODEL}: 10,000 rows, fitted", runs["fitted"], "ours, from its ONNX file", runs["file"], note=note
    )
    plots = run_script("shap", "notebook_plots")
    assert plots.output["difference"] < 1e-4
    note = f"`to_shap` is {plots.output['difference']:.0e} of the largest value from shap's TreeExplainer"
    yield ReportLine("shap's and shapiq's plots of computed and stored results", plots, note=note)

"""A prepared model with its first rows, as the structure analysis takes them."""

from synergy_cli.runner.job import open_job
from synergy_cli.spec.loader import load_spec


def open_model(path, rows, baseline="zeros", **keys):
    job = open_job(load_spec(None, {"model": path, "inputs": rows, "baseline": baseline, **keys}))
    return job.planner.model, next(job.dataset.iter_chunks()).inputs

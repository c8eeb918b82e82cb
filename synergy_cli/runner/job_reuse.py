"""A job on other inputs, without loading its model again."""

from dataclasses import replace

from synergy_cli.data.dataset import Dataset
from synergy_cli.data.registry import open_dataset
from synergy_cli.data.tabular.dataset import TabularDataset
from synergy_cli.model.function import TableFunction
from synergy_cli.runner.job import Job, plan_job
from synergy_cli.spec.schema import Spec


def _reopen_dataset(job: Job, spec: Spec) -> Dataset:
    dataset = open_dataset(spec, job.dataset.model_file)
    dataset.model_file = job.dataset.model_file
    return dataset


def replan_job(job: Job, spec: Spec) -> Job:
    """Return the job that `open_job(spec)` would. `spec` differs from that of `job` only in its inputs and outputs."""
    dataset = _reopen_dataset(job, spec)
    file = dataset.adapt_model(dataset.model_file) if dataset.model_file else job.file
    if isinstance(spec.model, TableFunction) and not spec.model.verify_new_rows(dataset):
        file = None
    return plan_job(spec, file, dataset)


def rebind_job(job: Job, spec: Spec) -> Job:
    """Like `replan_job`, but keep the planner, and the features and baseline of a table."""
    if not isinstance(job.dataset, TabularDataset):
        dataset = _reopen_dataset(job, spec)
        if dataset.features != job.dataset.features:
            return replan_job(job, spec)
        if dataset.model_file:
            dataset.adapt_model(dataset.model_file)
        dataset.validate_model(job.planner.model)
        dataset.preparation = {**job.dataset.preparation, **dataset.preparation}
        return replace(job, spec=spec, dataset=dataset)
    dataset = job.dataset.with_inputs(spec)
    if job.file and isinstance(spec.model, TableFunction) and not spec.model.verify_new_rows(dataset):
        return plan_job(spec, None, dataset)
    return replace(job, spec=spec, dataset=dataset)

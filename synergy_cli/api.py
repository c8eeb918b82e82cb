"""The library: what `synergy run` does, from Python."""

from copy import copy, deepcopy
from functools import partial
from itertools import tee
from pathlib import Path
from typing import Any

from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.data.image.discovery import list_image_paths
from synergy_cli.decomposition.result import Decomposition, read_decomposition
from synergy_cli.notebook.result import Result
from synergy_cli.results.formats import registry
from synergy_cli.runner.job import Job, open_job
from synergy_cli.runner.job_reuse import rebind_job, replan_job
from synergy_cli.runner.provenance import RunRecordBuilder
from synergy_cli.runner.runner import Runner
from synergy_cli.runner.single_row import is_one_row, plan_single_row
from synergy_cli.runner.sink import OutputSink
from synergy_cli.spec.loader import find_added_prefixes, is_keyword, load_spec, update_spec
from synergy_cli.spec.schema import Spec

__all__ = ["Decomposition", "Explainer", "Result", "decompose", "explain", "read_decomposition", "read_result"]

CALL_KEYS = ("text", "rows", "ids", "shard", "out", "format", "resume", "junit", "markdown")
"""The keys that may differ between the calls of one Explainer."""


class Explainer:
    """Loads, validates and plans once, for any number of calls of `explain`. The keywords are the spec's keys.

    `inputs` are rows like those to come, such as the training data. `baseline="mean"` and `"median"` need them.

    >>> explainer = Explainer(lambda x: x[:, 0] * x[:, 1], "zeros", features=["a", "b"])
    >>> explainer.explain([[2, 3]])[0]["a", "b"]
    6.0
    """

    def __init__(
        self,
        model: Any = None,
        baseline: Any = None,
        *,
        inputs: Any = None,
        spec: str | Path | None = None,
        **keys: Any,
    ) -> None:
        self._spec_file = Path(spec) if spec else None
        overrides = {"model": model, "inputs": inputs, "baseline": baseline, **keys}
        self._spec = load_spec(self._spec_file, overrides, requires_inputs=False)
        self._added_prefixes = find_added_prefixes(self._spec_file, overrides)
        self._has_inputs = self._is_planned = self._spec.inputs is not None or self._spec.text is not None
        self._job: Job | None = None
        self._unused_job = open_job(self._spec) if self._has_inputs else None
        """That of the constructor's inputs, which are open and may be a pipe."""
        if self._unused_job:
            self._keep_job(self._unused_job)
        elif isinstance(baseline := self._spec.baseline, str) and baseline.lower() in ("mean", "median"):
            if baseline.lower() == "median" or not (self._spec.preprocess or self._spec.regions):
                raise SynergyError(
                    f"`baseline` is the {baseline} of the inputs, and an Explainer must not take it from each call's "
                    "rows. Pass the rows to compute it from as `inputs`, such as the training data."
                )
        elif _can_stand_in_for_inputs(self._spec):
            self._keep_job(open_job(self._spec.model_copy(update={"inputs": baseline})))
        elif isinstance(self._spec.model, str | Path) and not Path(self._spec.model).exists():
            raise SynergyError(f"The model {self._spec.model} doesn't exist. Give an ONNX file or its directory.")

    def explain(self, inputs: Any = None, **keys: Any) -> Result:
        """Explain `inputs`, or else those of the constructor. The keywords select rows, or set `out` and `format`."""
        if fixed_keys := [key for key in keys if key not in CALL_KEYS]:
            raise SynergyError(
                f"`{fixed_keys[0]}` can't be set for one call, which takes: {format_names(CALL_KEYS)}. "
                "Pass it to Explainer()."
            )
        if inputs is None and "text" not in keys and not self._has_inputs:
            raise SynergyError("No inputs were given. Pass the rows to explain.")
        if inputs is None and not keys and (job := self._unused_job):
            self._unused_job = None
            return self._run_job(job)
        if is_one_row(inputs):  # Its record is built on first use, and the caller may modify the row before that.
            inputs = deepcopy(inputs) if isinstance(inputs, list | dict) else copy(inputs)
        data = {"inputs": inputs, "text": None} if inputs is not None else {"inputs": None} if "text" in keys else {}
        spec = update_spec(self._spec, data | keys)
        reuse_job = rebind_job if self._is_planned else replan_job
        job = reuse_job(self._job, spec) if self._job else open_job(spec)
        if self._job is None or job.planner is not self._job.planner:
            self._keep_job(job)
        self._is_planned = True
        job.dataset.allows_baseline_rows = True
        return self._run_job(job)

    def _keep_job(self, job: Job) -> None:
        """Also keep what opening it resolved, such as the adapter of an estimator, but not one call's keys."""
        defaults = {key: getattr(self._spec, key) for key in ("inputs", *CALL_KEYS)}
        self._job, self._spec = job, job.spec.model_copy(update=defaults)

    def _run_job(self, job: Job) -> Result:
        runner = Runner(job, self._added_prefixes)
        run_metadata, schema = runner.run_metadata, runner.run_metadata.result_schema
        if job.spec.format:
            registry.get_format(job.spec.format)  # validated even without `out`
        sink = OutputSink(job, self._spec_file) if job.spec.out else None
        builder = RunRecordBuilder(run_metadata, run_metadata.sources, schema.key_columns, runner.get_verdicts)
        if job.dataset.allows_baseline_rows and (chunk := plan_single_row(job)):
            result_batches = [runner.run_single_chunk(chunk)]
            return Result(schema, partial(builder.build_record, result_batches), result_batches.copy)
        with runner.open_batches(sink) as batches:
            batches_to_write, batches_to_return = tee(builder.observe_batches(batches))
            if sink:
                sink.write(batches_to_write, run_metadata, runner.get_verdicts)
            result_batches = list(batches_to_return)
        return Result(schema, builder.build_record(), result_batches.copy)


def read_result(path: Path | str) -> Result:
    """Open a CSV, Parquet, JSON or JSON Lines result lazily."""
    return Result.from_base(registry.read_result(path))


def _can_stand_in_for_inputs(spec: Spec) -> bool:
    """Return whether the baseline has all that the model needs of the inputs: their columns and their dtypes."""
    if spec.id or spec.fixed or spec.expected_output or spec.tokenizer or spec.features or spec.groups:
        return False
    if hasattr(spec.baseline, "columns"):
        return True
    is_file = isinstance(spec.baseline, str | Path) and not is_keyword("baseline", str(spec.baseline))
    return is_file and isinstance(spec.model, str | Path) and not list_image_paths(spec.baseline)


def explain(
    model: Any = None, inputs: Any = None, baseline: Any = None, *, spec: str | Path | None = None, **keys: Any
) -> Result:
    """Explain rows. The keywords are the spec's keys, and override those in the file `spec`.

    `model` may also be a fitted estimator, pipeline or booster, an onnx.ModelProto, or a function. `inputs` and
    `baseline` may also be numpy arrays, a dict of them, or pandas or polars frames. Bad input raises a SynergyError.

    >>> result = explain(lambda x: x[:, 0] * x[:, 1], inputs=[[2, 3]], baseline="zeros")
    >>> result[0]["input[0]", "input[1]"]
    6.0
    """
    if inputs is None:  # reports missing inputs before anything else
        load_spec(Path(spec) if spec else None, {"model": model, "baseline": baseline, **keys})
    return Explainer(model, baseline, inputs=inputs, spec=spec, **keys).explain()


def decompose(
    model: Any = None, inputs: Any = None, baseline: Any = None, *, spec: str | Path | None = None, **keys: Any
) -> Decomposition:
    """Divide the model's variance over `inputs` among features and interactions, as `synergy decompose` does.

    The arguments are those of `explain`. Without `baseline`, the inputs are the background. `label`, `weight`,
    `exposure` and `by` are column names, or arrays with a value for each row.

    >>> rows = [[-1, -1], [-1, 1], [1, -1], [1, 1]]
    >>> decompose(lambda x: x[:, 0] + x[:, 0] * x[:, 1], rows).h2_total
    0.5
    """
    from synergy_cli.decomposition.decomposer import Decomposer
    from synergy_cli.decomposition.output import DecompositionSink
    from synergy_cli.report.decomposition_page import render_single_page
    from synergy_cli.spec.decomposition import DecompositionSpec

    spec_file = Path(spec) if spec else None
    overrides = {"model": model, "inputs": inputs, "baseline": baseline, **keys}
    decomposer = Decomposer(
        load_spec(spec_file, overrides, DecompositionSpec), find_added_prefixes(spec_file, overrides)
    )
    sink = DecompositionSink(decomposer, spec_file, {"html": render_single_page})
    sink.write(result := decomposer.compute_decomposition())
    return result

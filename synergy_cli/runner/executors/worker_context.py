"""The state from which a worker process builds the same Planner as its parent."""

from dataclasses import dataclass, replace
from typing import Self

from threadpoolctl import threadpool_limits

from synergy_cli.core.arrays import Tensors
from synergy_cli.core.parallel import tune_allocator
from synergy_cli.engines.planner import Planner
from synergy_cli.model.loader import ModelFile
from synergy_cli.runner.chunking import PlannedChunk
from synergy_cli.runner.job import Job, create_planner
from synergy_cli.spec.schema import Spec
from synergy_cli.version import __version__


@dataclass(frozen=True)
class WorkerContext:
    spec: Spec
    file: ModelFile | None
    validation_inputs: Tensors
    baselines: Tensors
    version: str = __version__

    @classmethod
    def from_job(cls, job: Job, chunk: PlannedChunk) -> Self:
        spec = job.spec.model_copy(update={"inputs": None, "baseline": None, **({"model": None} if job.file else {})})
        return cls(spec, job.file, job.dataset.probes, chunk.inputs.baselines)

    def create_planner(self) -> Planner:
        """Also configure the process. Sums would round differently with more BLAS threads."""
        threadpool_limits(1, "blas")
        planner = create_planner(self.spec, self.file, self.validation_inputs)
        tune_allocator()
        return planner

    def strip_baselines(self, chunk: PlannedChunk) -> PlannedChunk:
        """Omit the baselines if the context has them, so that they are sent only once."""
        is_shared = chunk.inputs.baselines is self.baselines
        return replace(chunk, inputs=replace(chunk.inputs, baselines={})) if is_shared else chunk

    def restore_baselines(self, chunk: PlannedChunk) -> PlannedChunk:
        return replace(chunk, inputs=replace(chunk.inputs, baselines=chunk.inputs.baselines or self.baselines))

"""A model that wraps a Python function of an array [row, feature], or of a table."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Tensors, count_rows, flatten_rows, take_rows
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.core.game import RoundingNoise
from synergy_cli.methods.base import GradientMethod
from synergy_cli.methods.registry import METHODS
from synergy_cli.model.analysis.model_cost import MAX_BATCH_FLOATS, ModelCost
from synergy_cli.model.links import Readout
from synergy_cli.model.loader import ModelFile
from synergy_cli.model.model import Model, calibrate_noise, name_columns, validate_width
from synergy_cli.model.scales import Transform
from synergy_cli.model.signature import InputSpec, Signature
from synergy_cli.spec.schema import Spec

FUNCTION_INPUT = InputSpec("input", np.dtype(np.float64), (None,), accepts_any_rank=True)
ASSUMED_FLOPS = 20_000.0
"""A function is opaque, so it is assumed to cost as much as a small network."""


class TableFunction(ABC):
    """A Python model that declares its own inputs."""

    function: Any
    """The user's function or estimator."""
    signature: Signature
    labels: tuple[str, ...] | None = None
    margin_unit: str | None = None
    """Set if it has `compute_margin`."""
    conversion: dict[str, Any] | None = None
    """For the run record: whether `convert_to_onnx` succeeded, or why not."""

    @abstractmethod
    def compute_output(self, tensors: Tensors) -> Any: ...

    def compute_margin(self, tensors: Tensors) -> Any:
        raise NotImplementedError

    def convert_to_onnx(self, dataset: Any) -> ModelFile | None:
        """Return a graph that equals the function on `dataset`, if there is one."""
        return None

    def verify_new_rows(self, dataset: Any) -> bool:
        """Return whether the result of `convert_to_onnx` also holds on the rows of `dataset`."""
        return True


class _ArrayFunction(TableFunction):
    signature = Signature((FUNCTION_INPUT,))

    def __init__(self, function: Callable[[Array], Any]) -> None:
        self.function = function

    def compute_output(self, tensors: Tensors) -> Any:
        # Copy, as input buffers are reused and the function may modify its argument.
        return self.function(tensors[FUNCTION_INPUT.name].copy())


def get_signature(file: ModelFile | None) -> Signature:
    """Return the signature of `file`, or that of a Python function for None."""
    return file.signature if file else _ArrayFunction.signature


def wrap_function(function: Callable[[Array], Any] | TableFunction, spec: Spec, validation_inputs: Tensors) -> Model:
    source = function if isinstance(function, TableFunction) else _ArrayFunction(function)
    scale = spec.scale or ("margin" if source.margin_unit else "output")
    if (scale == "margin" and not source.margin_unit) or spec.model_output or spec.smooth:
        model_kind = "An estimator that is not converted" if source.conversion else "A Python function"
        raise SynergyError(
            f"{model_kind} has no graph, so `scale: margin`, `model_output` and `smooth` don't apply. "
            "Pass a function that returns the score to explain."
        )

    differentiated = [name for name in spec.method if isinstance(METHODS[name], GradientMethod)]
    if differentiated and source.signature.categories:
        names = source.signature.feature_names or []
        categorical = [names[index] if names else f"input[{index}]" for index in source.signature.categories]
        if free := [name for name in categorical if name not in spec.fixed]:
            raise SynergyError(
                f"{differentiated[0]} needs derivatives, and these columns are categorical: {format_names(free)}. "
                "List them in `fixed`, or use a `method` such as shapley-taylor."
            )

    def run_function(tensors: Tensors, compute: Callable[[Tensors], Any] = source.compute_output) -> Array:
        output = np.asarray(compute(tensors))
        if output.shape[:1] != (count_rows(tensors),) or output.dtype.kind not in "fiub":
            raise SynergyError(
                f"The function gave {output.dtype} of shape {output.shape} for {count_rows(tensors)} rows. "
                "Have it return one number, or one row of numbers, for each."
            )
        return flatten_rows(output)

    transform = Transform(spec.scale) if spec.scale in ("log", "logit") else None
    run_scores = partial(run_function, compute=source.compute_margin) if scale == "margin" else run_function
    sample_outputs = run_scores(validation_inputs)
    eps = float(np.finfo(sample_outputs.dtype if sample_outputs.dtype.kind == "f" else np.float64).eps)
    if transform:
        transform.validate_outputs(sample_outputs)
    width = validate_width(sample_outputs)
    element_count = sum(tensor[0].size for tensor in validation_inputs.values())
    batch_size = int(np.clip(MAX_BATCH_FLOATS // element_count, 1, 2**14))
    model = Model(
        output_name="output",
        columns=source.labels or name_columns("prediction" if source.conversion else "output", width),
        has_classes=source.labels is not None,
        scale=scale,
        run=(lambda tensors: transform.transform_output(run_function(tensors))) if transform else run_scores,
        readout=Readout.create_identity(width),
        cost=ModelCost(ASSUMED_FLOPS, batch_size),
        noise=transform.amplify_noise(eps, eps, sample_outputs) if transform else RoundingNoise(eps),
        run_original=run_function if transform else None,
        transform=transform,
    )
    if scale == "margin":
        model = replace(model, output_unit=str(source.margin_unit), run_original=run_function)
    baseline = take_rows(validation_inputs, slice(1))
    continuous = replace(model, run=lambda tensors: model.run(source.signature.restore_discrete(tensors, baseline)))
    return replace(model, noise=calibrate_noise(continuous, validation_inputs).noise)

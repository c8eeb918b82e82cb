"""Construction of a Model from an ONNX file: output, scale and validated shortcuts."""

from contextlib import suppress
from dataclasses import replace
from typing import cast

import numpy as np

from synergy_cli.core.arrays import Array, Tensors, take_rows
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.core.game import RoundingNoise
from synergy_cli.model.analysis import model_cost, rounding_noise
from synergy_cli.model.analysis.classes import describe_columns, extract_scores
from synergy_cli.model.analysis.margin import LinkAnalysis, analyze_link
from synergy_cli.model.batching import open_batched, open_unmodified, run_unbatched
from synergy_cli.model.graph import graphs
from synergy_cli.model.kernel_substitution import substitute_slow_kernels
from synergy_cli.model.links import SCALE_UNITS, Readout, compute_log_softmax
from synergy_cli.model.loader import ModelFile
from synergy_cli.model.model import Model, calibrate_noise, name_columns, validate_width
from synergy_cli.model.outputs import choose_output
from synergy_cli.model.scales import Transform
from synergy_cli.model.session import CPU_PROVIDERS, Session, open_subgraph
from synergy_cli.spec.schema import Spec

DEVICE_BATCH_FACTOR = 16
"""A GPU needs larger batches than fit a CPU's cache."""


def prepare_model(file: ModelFile, spec: Spec, validation_inputs: Tensors) -> Model:
    """Extract the score subgraph and check each rewrite on `validation_inputs`, whose first row is the baseline."""
    if file.prepare:
        return cast("Model", file.prepare(spec, validation_inputs))
    output = choose_output(file.proto, spec.model_output)
    proto = extract_scores(file.proto, output)
    if not proto.graph.input:
        raise SynergyError(f"The output '{output.name}' doesn't depend on the inputs. Choose another.")
    original = open_unmodified(proto, validation_inputs, spec.providers)
    valid_inputs, outputs = run_unbatched(original, validation_inputs)
    width = validate_width(outputs)
    has_variable_width = _has_variable_width(original, valid_inputs, width)
    link = analyze_link(original, valid_inputs, outputs)
    if has_variable_width and not (link.margin and link.margin.readout.is_identity):
        link = LinkAnalysis()
    metadata = describe_columns(file.proto, output, valid_inputs, outputs)
    if file.labels and (len(file.labels) != width or has_variable_width):
        column_count = "a varying number of" if has_variable_width else f"{width:,}"
        raise SynergyError(
            f"`labels` has {len(file.labels):,} names, but the output '{output.name}' has {column_count} "
            "columns. Give one name for each."
        )
    has_classes = metadata.are_classes or bool(link.margin and link.margin.has_classes) or link.sums_to_one
    model = replace(
        _open_on_scale(original, link, _choose_scale(spec, link, output.name), validation_inputs, outputs),
        output_name=output.name,
        columns=file.labels or metadata.names or name_columns(output.name, width),
        has_classes=(has_classes or bool(file.labels)) and not metadata.no_prediction_reason,
        column_metadata=metadata,
        has_variable_width=has_variable_width,
        validation_inputs=valid_inputs,
    )
    model = calibrate_noise(model, validation_inputs)
    if model.has_classes and model.scale == "output" and model.noise.floor < model.noise.relative / 4:
        # A small probability may be computed as 1 − p, and then rounds as 1 does.
        model = replace(model, noise=RoundingNoise(model.noise.relative, model.noise.relative / 4))
    return model


def _choose_scale(spec: Spec, link: LinkAnalysis, output_name: str) -> str:
    if spec.scale == "margin" and not link.margin:
        raise SynergyError(
            f"The output '{output_name}' has no margin: it doesn't end in a sigmoid, softmax or exponential "
            "of a score. Set `scale` to output, or to logit for a probability."
        )
    return spec.scale or ("margin" if link.margin else "logit" if link.tail else "output")


def _open_on_scale(
    original: Session, link: LinkAnalysis, scale: str, validation_inputs: Tensors, outputs: Array
) -> Model:
    """Return the model without names for its output and columns."""
    margin, transform, noise = link.margin, None, RoundingNoise(rounding_noise.find_machine_epsilon(original.proto))
    readout = Readout.create_identity(outputs.shape[1])
    if margin and (scale == "margin" or _equals_margin(link, scale)):
        session, reference, readout = margin.session, margin.reference, margin.readout
        noise = RoundingNoise(rounding_noise.find_machine_epsilon(session.proto))
    elif scale == "output":
        session, reference = open_batched(original, validation_inputs)
    else:
        transform = Transform(scale, link.sums_to_one)
        transform.validate_outputs(outputs)
        extended, is_precise = None, False
        with suppress(SynergyError):  # Some operators have no float64 kernel.
            if link.tail:
                extended = Session(transform.extend_graph(link.tail.promote_to_float64()), original.providers)
                is_precise = scale == "log" or link.sums_to_one or margin is not None
        extended = extended or Session(transform.extend_graph(original.proto), original.providers)
        session, reference = open_batched(extended, validation_inputs)
        output_eps = float(np.finfo(np.float64).eps) if is_precise else noise.relative
        noise = transform.amplify_noise(noise.relative, output_eps, outputs)
    cost = model_cost.estimate_cost(session.proto, validation_inputs, readout.raw_width)
    if session.providers != CPU_PROVIDERS:
        cost = replace(cost, batch_size=cost.batch_size * DEVICE_BATCH_FACTOR)
    fastest = substitute_slow_kernels(session, validation_inputs, noise.relative)
    if scale != "output":
        original.is_unbatched = session.is_unbatched
    has_substituted_margin = scale != "output" and not transform and fastest is not session
    original_tail = _open_original_tail(original, reference, validation_inputs) if has_substituted_margin else None
    return Model(
        output_name="",
        columns=(),
        has_classes=False,
        scale=scale,
        run=fastest.run_first,
        readout=readout,
        cost=cost,
        noise=noise,
        proto=session.proto,
        session=session,
        reference=None if fastest is reference else reference,
        original=original,
        original_tail=original_tail,
        run_original=None if scale == "output" else original.run_first,
        margin=margin,
        transform=transform,
    )


def _open_original_tail(original: Session, reference: Session, validation_inputs: Tensors) -> Session | None:
    """Return the subgraph of `original` that computes its output from only the output of `reference`, if any."""
    name = reference.proto.graph.output[0].name
    is_prefix = graphs.extract_subgraph(original.proto, [name]) == reference.proto
    if reference.is_unbatched or reference.fixed_batch_size or not is_prefix:
        return None
    with suppress(SynergyError):
        [raw] = reference.run_raw(validation_inputs)
        tail = open_subgraph(original.proto, new_inputs={name: raw.dtype})
        if len(tail.inputs) == 1 and raw.ndim == 2:
            return tail
    return None


def _equals_margin(link: LinkAnalysis, scale: str) -> bool:
    """Return whether `scale` undoes the link, so that the margin gives it without rounding."""
    margin = link.margin
    if margin is None or any(group.link.function is compute_log_softmax for group in margin.column_groups):
        return False
    return margin.unit == SCALE_UNITS.get(scale)


def _has_variable_width(session: Session, validation_inputs: Tensors, width: int) -> bool:
    if width == 1 or not any(None in item.shape and not item.accepts_any_rank for item in session.inputs):
        return False
    for factor in (0.5, 2):  # A text may be too short to halve, or too long to double.
        with suppress(RowError):
            resized = resize_inputs(session, take_rows(validation_inputs, slice(1)), factor)
            return session.run_first(resized).size != width
    return False


def resize_inputs(session: Session, tensors: Tensors, factor: float) -> Tensors:
    """Scale each dynamic axis of a row by `factor`, by truncating or by repeating its elements."""
    resized = dict(tensors)
    for item in session.inputs:
        for axis in (axis for axis, length in enumerate(item.shape, 1) if length is None):
            indices = np.arange(np.ceil(factor * tensors[item.name].shape[axis]), dtype=int)
            resized[item.name] = resized[item.name].take(indices, axis, mode="wrap")
    return resized

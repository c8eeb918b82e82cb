"""Selection of batched or unbatched execution for a graph."""

from collections.abc import Sequence
from contextlib import suppress
from copy import copy

import numpy as np

from synergy_cli.core.arrays import Array, Tensors, count_rows, take_rows
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.model.analysis.batch_axes import TRIAL_BATCH_SIZE, find_permuted_axis, move_output_axis_first
from synergy_cli.model.analysis.rounding_noise import find_machine_epsilon
from synergy_cli.model.analysis.row_independence import keeps_batch_axis_first, never_combines_rows
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import get_attributes, make_tensor, pb
from synergy_cli.model.session import Session
from synergy_cli.model.signature import get_graph_inputs

EVAL_MODE_HINT = "Export it in inference mode: in PyTorch, call model.eval() first."


def outputs_match(first: Array, second: Array, epsilon: float) -> bool:
    """Return whether two outputs are equal up to the rounding of a different operation order."""
    if first.shape != second.shape:
        return False
    scale = float(np.abs(first[np.isfinite(first)]).max(initial=0))
    atol = min(256 * epsilon, 0.01) * scale
    return bool(np.allclose(first, second, rtol=0, atol=atol, equal_nan=True))


def run_unbatched(session: Session, validation_inputs: Tensors) -> tuple[Tensors, Array]:
    """Run one row per call. Return the rows that the model accepts, and its first output on them."""
    outputs, errors = {}, []
    for row in range(count_rows(validation_inputs)):
        try:
            outputs[row] = session.run(take_rows(validation_inputs, slice(row, row + 1)))[0]
        except RowError as error:
            errors.append(error)
    if not outputs:
        raise SynergyError(f"On the baseline and the first rows, {errors[0]} Check their types and values.")
    if len({output.shape for output in outputs.values()}) > 1:
        raise SynergyError("The output size varies between rows. Choose another `model_output`.")
    return take_rows(validation_inputs, np.array(list(outputs))), np.concatenate(list(outputs.values()))


def open_unmodified(proto: pb.ModelProto, validation_inputs: Tensors, providers: Sequence[str]) -> Session:
    """Open `proto` unmodified, except that the batch axis of its output is moved to the front."""
    session = Session(proto, providers)
    batch_sizes = {item.batch_size for item in session.inputs}
    if batch_sizes & {0, 1} or keeps_batch_axis_first(proto):
        return session
    row_count = max(size or 0 for size in batch_sizes) or TRIAL_BATCH_SIZE
    rows = -1 - np.arange(row_count) % count_rows(validation_inputs)
    with suppress(RowError):
        output, rolled = (session.run_raw(take_rows(validation_inputs, np.roll(rows, shift)))[0] for shift in (0, 1))
        if axis := find_permuted_axis(output, rolled, row_count):
            return Session(move_output_axis_first(proto, axis, output.ndim), providers)
        if axis is None and None not in batch_sizes:
            _validate_determinism(session, validation_inputs, find_machine_epsilon(proto))
            raise SynergyError(
                f"The model has a fixed batch size of {row_count}, but permuting the input rows doesn't permute "
                "its output. Export it with a batch axis that is dynamic, or of length 1."
            )
    return session


def open_batched(unmodified: Session, validation_inputs: Tensors) -> tuple[Session, Session]:
    """Return the fastest session that matches unbatched execution, and the reference session to validate it with.

    They are the same session if no validation is needed.
    """
    for node in graphs.iter_nodes(unmodified.proto):
        if node.op_type == "BatchNormalization" and (get_attributes(node).get("training_mode") or any(node.output[1:])):
            raise SynergyError(f"The model's BatchNormalization uses the statistics of each batch. {EVAL_MODE_HINT}")
    reference, epsilon = copy(unmodified), find_machine_epsilon(unmodified.proto)
    reference.is_unbatched = True
    validation_inputs, expected = _validate_determinism(reference, validation_inputs, epsilon)

    for reshape_length in (0, -1) if any(item.batch_size for item in unmodified.inputs) else ():
        with suppress(SynergyError):
            session = Session(_make_batch_dynamic(unmodified.proto, reshape_length), unmodified.providers)
            if _matches_unbatched(session, validation_inputs, expected, epsilon) and (
                keeps_batch_axis_first(session.proto) or never_combines_rows(session.proto, validation_inputs)
            ):
                return session, reference
    if unmodified.is_row_by_row:
        return reference, reference
    if _matches_unbatched(unmodified, validation_inputs, expected, epsilon):
        if keeps_batch_axis_first(unmodified.proto):
            return unmodified, unmodified
        if never_combines_rows(unmodified.proto, validation_inputs):
            return unmodified, reference
    with suppress(RowError):
        if _has_distinct_rows(unmodified.run(validation_inputs)[0]) and not _has_distinct_rows(expected):
            raise SynergyError(f"The model's output has meaning only relative to its batch. {EVAL_MODE_HINT}")
    return reference, reference


def _validate_determinism(session: Session, validation_inputs: Tensors, epsilon: float) -> tuple[Tensors, Array]:
    """Return the result of `run_unbatched`, after checking that a second run reproduces it."""
    validation_inputs, outputs = run_unbatched(session, validation_inputs)
    if not outputs_match(outputs, run_unbatched(session, validation_inputs)[1], epsilon):
        raise SynergyError(f"The model is random: two runs on the same row give different outputs. {EVAL_MODE_HINT}")
    return validation_inputs, outputs


def _has_distinct_rows(outputs: Array) -> bool:
    return len(np.unique(np.nan_to_num(outputs), axis=0)) > 1


def _matches_unbatched(session: Session, validation_inputs: Tensors, expected: Array, epsilon: float) -> bool:
    # Use two batch sizes and row orders, as a wrong Reshape can match by chance for one.
    orders = (np.arange(len(expected)), np.arange(len(expected))[::-1].repeat(2)[: len(expected) // 2 + 1])
    try:
        batches = ((rows, session.run_first(take_rows(validation_inputs, rows))) for rows in orders)
        return all(outputs_match(expected[rows], outputs, epsilon) for rows, outputs in batches)
    except RowError:
        return False


def _make_batch_dynamic(proto: pb.ModelProto, reshape_length: int) -> pb.ModelProto:
    """Make the batch axis dynamic. Each Reshape gets `reshape_length` for it: 0 (copy) or −1 (infer)."""
    batch_size = max(item.batch_size or 0 for item in get_graph_inputs(proto))
    dynamic = graphs.extract_subgraph(proto)
    for value, item in zip(dynamic.graph.input, get_graph_inputs(dynamic), strict=True):
        if item.batch_size:
            value.type.tensor_type.shape.dim[0].dim_param = "batch"
    is_time_major = False
    for node in dynamic.graph.node:
        if Trait.RECURRENT in get_traits(node):
            is_time_major = True
            _omit_zero_states(proto, node)
        shape = graphs.get_constant(proto, node.input[1]) if node.op_type == "Reshape" else None
        if shape is not None and 0 not in shape and batch_size in (leading := shape[: 1 + is_time_major].tolist()):
            node.input[1], shape = f"{node.output[0]}/dynamic_shape", shape.copy()
            shape[leading.index(batch_size)] = 0 if -1 in shape else reshape_length
            dynamic.graph.initializer.append(make_tensor(node.input[1], shape))
            node.ClearField("attribute")  # allowzero
    return dynamic


def _omit_zero_states(proto: pb.ModelProto, node: pb.NodeProto) -> None:
    """An omitted initial state is 0 for any batch size."""
    for index in range(5, min(len(node.input), 7)):
        if (state := graphs.get_constant(proto, node.input[index])) is not None and not state.any():
            node.input[index] = ""

"""Execute a rewritten graph in the best supported float type, optionally with fixed activation masks."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from math import ceil

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Tensors, count_rows, split_range, take_rows
from synergy_cli.core.derivatives import ActivationPattern
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.parallel import parallel_map, report_progress
from synergy_cli.model.analysis import graph_smoothness, rounding_noise
from synergy_cli.model.autodiff import lowering, opsets
from synergy_cli.model.autodiff.activation_masks import ActivationMask, compute_unit_indices
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.builder import GraphBuilder, cast_inputs
from synergy_cli.model.graph.protos import make_value_info, pb
from synergy_cli.model.model import Model
from synergy_cli.model.session import Session

MAX_MASK_ELEMENTS = 2**12
"""With more, finding each kink costs more than averaging over them."""
MAX_OPTIMIZED_FLOPS = 2**26
"""In a larger model, optimizing a session and copying its weights costs more than a few calls gain."""


def lower_model(model: Model, validation_inputs: Tensors) -> GraphBuilder:
    """Copy the model's graph, and lower it to a small operator set, a recent opset and one float type."""
    assert model.proto is not None and model.session is not None
    dtype = np.float64 if model.noise.relative < 1e-10 else np.float32
    # Two rows distinguish the batch axis from a broadcast axis.
    row_count = max(
        item.batch_size or (1 if model.session.is_unbatched or item.batch_size == 0 else 2)
        for item in model.session.inputs
    )
    proto = graph_smoothness.remove_softplus_guards(model.proto)
    proto = graphs.extract_subgraph(proto, [model.proto.graph.output[0].name])
    builder = GraphBuilder(proto, dtype, take_rows(validation_inputs, np.zeros(row_count, int)))
    opsets.upgrade_opset(builder)
    opsets.convert_float_type(proto, dtype)
    lowering.lower_graph(builder)
    builder.is_piecewise_linear = graph_smoothness.is_piecewise_linear(proto)
    builder.needs_softplus_tail = graph_smoothness.needs_softplus_tail(proto)
    return builder


class CompiledGraph:
    """The sessions that compute `outputs` (default: the scores). It takes ownership of the builder's graph."""

    def __init__(
        self,
        model: Model,
        builder: GraphBuilder,
        outputs: Sequence[str] | None = None,
        masks: Sequence[ActivationMask] = (),
        prefer_float64: bool = False,
        is_hot: bool = True,
    ) -> None:
        """`is_hot` is False for a graph that runs only a few times per row."""
        self._score_name = builder.proto.graph.output[0].name
        outputs = [self._score_name] if outputs is None else outputs
        self._model, self._outputs, self._masks = model, outputs, masks
        self.dtype, self.is_static = builder.dtype, builder.is_static
        row_count = count_rows(builder.example)
        self._mask_size = sum(mask.size for mask in masks)
        self.activation_pattern = None
        if 0 < self._mask_size <= MAX_MASK_ELEMENTS and all(mask.shape[:1] == (row_count,) for mask in masks):
            unit_indices = compute_unit_indices(list(masks))
            self.activation_pattern = ActivationPattern(self._compute_masks, unit_indices, builder.is_piecewise_linear)

        kernels = lowering.PRECISE_KERNELS if builder.needs_softplus_tail else lowering.FAST_KERNELS
        if prefer_float64 or self.dtype is np.float64:
            kernels = kernels | lowering.FLOAT64_MASK_KERNELS
        builder.rewrite_nodes(kernels)
        proto = graphs.extract_subgraph(builder.proto, [*outputs, self._score_name])
        session = None
        if prefer_float64 and self.dtype is not np.float64:
            with suppress(SynergyError):
                proto, session = self._convert_to_float64(proto, builder.example)
                self.dtype = np.float64
        self._session = session or self._open_session(graphs.extract_subgraph(proto, outputs), is_hot)
        self._proto = proto

    def map_batches(self, tensors: Tensors, function: Callable[[slice], None], size_divisor: int = 1) -> None:
        """Call `function` on row slices of `tensors` in parallel, at the model's batch size over `size_divisor`."""

        def run_batch(rows: slice) -> None:
            report_progress(rows.stop - rows.start)
            function(rows)

        # An even number of equal batches keeps a second core busy in an expensive model's short rounds.
        batch_size = self._model.cost.scale_to_inputs(tensors).batch_size // size_divisor
        row_count = count_rows(tensors)
        batch_count = 2 * max(ceil(row_count / (2 * max(batch_size, 1))), 1)
        parallel_map(run_batch, split_range(row_count, max(ceil(row_count / batch_count), batch_size // 4)))

    def run(self, tensors: Tensors, mask_values: Floats | None = None) -> list[Array]:
        """Return each output [point, column] for one batch. `mask_values` [point, element] fixes the masks."""
        session, feeds, start = self._session, dict(tensors), 0
        if mask_values is not None:
            session = self._fixed_mask_session
            for mask in self._masks:
                feeds[mask.name] = mask_values[:, start : start + mask.size].reshape(-1, *mask.shape[1:])
                start += mask.size
        return session.run(cast_inputs(session, feeds))

    def compute_raw_scores(self, tensors: Tensors) -> Array:
        """Return the model's output [point, raw column] for one batch, as this graph computes it."""
        return self._score_session.run(cast_inputs(self._score_session, tensors))[0]

    @cached_property
    def _score_session(self) -> Session:
        if list(self._outputs) == [self._score_name]:
            return self._session
        return self._open_session(graphs.extract_subgraph(self._proto, [self._score_name]), is_hot=False)

    def _compute_masks(self, tensors: Tensors) -> Floats:
        mask_values = np.empty((count_rows(tensors), self._mask_size), np.float32)

        def compute_batch(rows: slice) -> None:
            masks = self._mask_session.run(cast_inputs(self._mask_session, take_rows(tensors, rows)))
            np.concatenate(masks, axis=1, out=mask_values[rows])

        self.map_batches(tensors, compute_batch)
        return mask_values

    @cached_property
    def _mask_session(self) -> Session:
        return self._open_session(graphs.extract_subgraph(self._proto, [mask.name for mask in self._masks]))

    @cached_property
    def _fixed_mask_session(self) -> Session:
        mask_inputs = [make_value_info(mask.name, np.dtype(self.dtype)) for mask in self._masks]
        return self._open_session(graphs.extract_subgraph(self._proto, self._outputs, mask_inputs))

    def _convert_to_float64(self, proto: pb.ModelProto, example: Tensors) -> tuple[pb.ModelProto, Session]:
        """Some operators have no float64 kernel, some fail only when run, and some still compute in float32."""
        copy = graphs.extract_subgraph(proto, [*self._outputs, self._score_name])
        opsets.convert_float_type(copy, np.float64)
        if rounding_noise.find_machine_epsilon(copy) > 1e-10:
            raise SynergyError("it computes in float32.")
        score_session = self._open_session(graphs.extract_subgraph(copy, [self._score_name]))
        score_session.run(cast_inputs(score_session, example))
        return copy, self._open_session(graphs.extract_subgraph(copy, self._outputs))

    def _open_session(self, proto: pb.ModelProto, is_hot: bool = True) -> Session:
        assert self._model.session is not None
        session = Session(proto, self._model.session.providers, is_hot or self._model.cost.flops < MAX_OPTIMIZED_FLOPS)
        session.is_unbatched = self._model.session.is_unbatched
        return session

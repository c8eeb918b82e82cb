"""Running a graph on onnxruntime, for any number of rows."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Tensors, count_rows, split_range, take_rows
from synergy_cli.core.errors import RowError, SynergyError, format_names
from synergy_cli.core.parallel import release_free_memory
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.protos import make_value_info, pb, to_array
from synergy_cli.model.signature import get_graph_inputs

# Official builds send telemetry unless it is disabled before the import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")

import onnxruntime as ort

CPU_PROVIDERS = ("CPUExecutionProvider",)
PROVIDER_OPTIONS = {"CUDAExecutionProvider": {"use_tf32": "0"}}
"""TF32 keeps only 10 mantissa bits, too few for differences of outputs."""
PROVIDER_HINT = "Check its device and driver, or leave out `providers`."
LOG_SEVERITY_FATAL = 4
MIN_TRIMMED_BYTES = 2**23
"""Loading a tree ensemble leaves about nine times its size in free heap pages."""
MAX_PREPACKED_BYTES = 2**30
"""Prepacking speeds up matrix products, but holds a second copy of their weights."""


class Session:
    """A single-threaded session that threads share, so results don't depend on the thread count."""

    def __init__(self, proto: pb.ModelProto, providers: Sequence[str] = CPU_PROVIDERS, optimize: bool = True) -> None:
        """With `optimize=False`, the session starts faster and runs more slowly."""
        self.proto = proto
        self.inputs = get_graph_inputs(proto)
        self.providers = tuple(providers)
        self.is_unbatched = False
        """Whether each row needs a separate call."""
        batch_sizes = {item.batch_size for item in self.inputs} - {None}
        self.fixed_batch_size = max((batch_size or 1 for batch_size in batch_sizes), default=None)
        external_tensors = (item for item in proto.graph.initializer if item.external_data)
        self._weights = {item.external_data[0].value: to_array(item) for item in external_tensors}
        self._session = _create_inference_session(proto, self._weights, self.providers, optimize)

    @property
    def is_row_by_row(self) -> bool:
        return self.is_unbatched or self.fixed_batch_size == 1

    def run(self, tensors: Tensors) -> list[Array]:
        """Return every output as [row, column]."""
        row_count = count_rows(tensors)
        if not self.is_unbatched and self.fixed_batch_size is None:
            return self._run_batch(tensors, row_count)
        batch_outputs, batch_size = [], self.fixed_batch_size or 1
        for row_slice in split_range(row_count, 1 if self.is_unbatched else batch_size):
            padded = np.minimum(np.arange(row_slice.start, row_slice.start + batch_size), row_slice.stop - 1)
            outputs = self._run_batch(take_rows(tensors, row_slice if batch_size == 1 else padded), batch_size)
            batch_outputs.append([output[: row_slice.stop - row_slice.start] for output in outputs])
        return [np.concatenate(outputs) for outputs in zip(*batch_outputs, strict=True)]

    def run_first(self, tensors: Tensors) -> Array:
        """Return the first output as [row, column]."""
        return self.run(tensors)[0]

    def run_raw(self, tensors: Tensors) -> list[Array]:
        """Return every output of one call, without reshaping."""
        feeds = {
            item.name: tensors[item.name][0, ...] if item.batch_size == 0 else tensors[item.name]
            for item in self.inputs
        }
        return self.run_feeds(feeds)

    def run_feeds(self, feeds: Tensors) -> list[Array]:
        """Like `run_raw`, but pass `feeds` to onnxruntime unchanged."""
        try:
            outputs: list[Array] = self._session.run(None, feeds)
        except Exception as error:  # onnxruntime's errors share no narrower base
            raise RowError(f"onnxruntime could not run the model: {_extract_error_reason(error)}") from None
        return outputs

    def _run_batch(self, tensors: Tensors, row_count: int) -> list[Array]:
        try:
            outputs = self.run_raw(tensors)
        except RowError:
            if row_count > 1 or self.fixed_batch_size:
                raise
            # A Squeeze without axes removes a batch of one, so such a graph needs two rows.
            return [output[:1] for output in self._run_batch(take_rows(tensors, np.zeros(2, int)), 2)]
        if any(output.size % row_count for output in outputs):
            raise RowError(f"the model returned {outputs[0].size} values for {row_count} rows")
        return [output.reshape(row_count, -1) for output in outputs]


def open_subgraph(
    proto: pb.ModelProto,
    outputs: Sequence[str] | None = None,
    new_inputs: Mapping[str, np.dtype[Any]] | None = None,
    optimize: bool = True,
    is_unbatched: bool = False,
) -> Session:
    """Open a CPU session on `graphs.extract_subgraph`. `new_inputs` maps each tensor to feed to its dtype."""
    value_infos = [make_value_info(name, dtype) for name, dtype in (new_inputs or {}).items()]
    session = Session(graphs.extract_subgraph(proto, outputs, value_infos), optimize=optimize)
    session.is_unbatched = is_unbatched
    return session


def _create_inference_session(
    proto: pb.ModelProto, weights: Tensors, providers: tuple[str, ...], optimize: bool
) -> Any:
    if missing := [name for name in providers if name not in ort.get_available_providers()]:
        raise SynergyError(
            f"The provider {missing[0]} is not available. Install an onnxruntime build that has it, "
            f"or choose from: {format_names(ort.get_available_providers())}."
        )
    options = ort.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    options.log_severity_level = LOG_SEVERITY_FATAL
    if buffers := [array.reshape(-1).view(np.uint8) for array in weights.values()]:
        options.add_external_initializers_from_files_in_memory(list(weights), buffers, list(map(len, buffers)))
        # Nothing is copied, so the weights must outlive the session.
        options.add_session_config_entry("session.use_external_initializer_file_buffers_directly", "1")
    if not optimize:
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    if not optimize or sum(map(len, buffers)) > MAX_PREPACKED_BYTES:
        options.add_session_config_entry("session.disable_prepacking", "1")
    provider_options = [(name, PROVIDER_OPTIONS.get(name, {})) for name in providers]
    try:
        content = proto.SerializeToString()
        if is_large := len(content) > MIN_TRIMMED_BYTES:
            release_free_memory()
        session = ort.InferenceSession(content, options, provider_options, enable_fallback=0)
    except Exception as error:
        reason = _extract_error_reason(error)
        if providers == CPU_PROVIDERS:
            raise SynergyError(
                f"onnxruntime can't load the model: {reason} Export it again, or upgrade onnxruntime."
            ) from None
        _create_inference_session(proto, weights, CPU_PROVIDERS, optimize=False)  # raises if the model is invalid
        raise SynergyError(f"The provider {providers[0]} failed to start: {reason} {PROVIDER_HINT}") from None
    if is_large:
        release_free_memory()
    if dropped := [name for name in providers if name not in session.get_providers()]:
        raise SynergyError(f"The provider {dropped[0]} failed to start. {PROVIDER_HINT}")
    return session


def _extract_error_reason(error: Exception) -> str:
    """Return onnxruntime's reason, without its status code, source location and C++ signature."""
    # Stop at the semicolon, as the host name follows it.
    if device_error := re.search(r"\w+ failure \d+: [^;]*", str(error)):
        return device_error[0].strip().rstrip(".") + "."
    message = re.sub(r"\[ONNXRuntimeError\] : \d+ : \w+ : ", "", " ".join(str(error).split()))
    node = re.search(r"while running (\w+) node", message)
    *context, reason = re.split(r"\S+\.(?:h|cc|cpp|cu):\d+ ", message.rpartition("Status Message: ")[2])
    if context:
        reason = _strip_signature(reason)
    # What follows a failed assertion is its explanation, if it has one.
    reason = reason.partition(" was false.")[2].strip() or reason
    return (f"its {node[1]} node failed: " if node else "") + reason[:400].rstrip(".") + "."


def _strip_signature(text: str) -> str:
    """Remove the leading C++ function, which is a full signature or a bare name."""
    signature = re.match(r"[^()]*::(?:operator\(\)|[^()])*\((?:[^()]|\([^()]*\))*\)(?: const)? ", text)
    if not signature:
        return text.partition(" ")[2]
    return re.sub(r"^\[with (?:[^][]|\[[^]]*\])*\] ", "", text[signature.end() :])

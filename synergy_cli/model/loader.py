"""Loading of an ONNX file with its external weights."""

import hashlib
import json
from collections.abc import Callable, Mapping
from contextlib import suppress
from copy import deepcopy
from dataclasses import dataclass, field, replace
from math import prod
from pathlib import Path
from typing import Any

import numpy as np
from google.protobuf.message import DecodeError, EncodeError

from synergy_cli.core.arrays import Array
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.analysis.batch_axes import move_batch_axes_first
from synergy_cli.model.directory import find_model_file
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.protos import DTYPES, EXTERNAL_INITIALIZERS, get_attributes, pb, to_array
from synergy_cli.model.signature import InputSpec, Signature, get_graph_inputs
from synergy_cli.model.trees.operators import TREE_OPS, validate_tree_attributes

MAX_BYTES = 2**31 - 2**24
"""The size limit of a protobuf message, with some headroom."""
MAX_EXTERNAL_BYTES = 2**36
"""The size limit of external weights, which are read into memory and never pass through protobuf."""
MIN_EXTERNAL_ELEMENTS = 2**17


@dataclass(frozen=True)
class ModelFile:
    name: str
    proto: pb.ModelProto
    sha256: str
    """The digest of the file followed by its external weights."""
    paths: tuple[Path, ...] = ()
    labels: tuple[str, ...] | None = None
    """The user's names for the classes."""
    weights: Mapping[str, Array] = field(default_factory=dict)
    """The large initializers. The graph only references them, so all its copies share them."""
    prepare: Callable[..., Any] | None = None
    """Replaces `prepare_model`, for a score that takes more than one run of the graph. It must be picklable."""

    @property
    def inputs(self) -> tuple[InputSpec, ...]:
        return get_graph_inputs(self.proto)

    @property
    def signature(self) -> Signature:
        return Signature(self.inputs, self.feature_names, self.vocabulary, self.proto)

    def __reduce__(self) -> tuple[Any, ...]:
        """Serialize the graph as ONNX bytes, for a worker process."""
        content = self.proto.SerializeToString()
        return _deserialize_model_file, (self.name, content, self.sha256, self.labels, self.weights, self.prepare)

    @property
    def feature_names(self) -> list[str] | None:
        """The names in the metadata entry `feature_names`: a JSON list, or separated by commas."""
        for entry in self.proto.metadata_props:
            if entry.key == "feature_names":
                with suppress(ValueError, TypeError):
                    return [str(name) for name in json.loads(entry.value)]
                return [name.strip() for name in entry.value.split(",")]
        return None

    @property
    def vocabulary(self) -> frozenset[str]:
        attribute_names = ("cats_strings", "keys_strings", "classes_strings")
        attributes = (get_attributes(node, *attribute_names) for node in self.proto.graph.node)
        return frozenset(text for by_name in attributes for texts in by_name.values() for text in texts)


def _deserialize_model_file(
    name: str, content: bytes, sha256: str, labels: tuple[str, ...] | None, weights: Mapping[str, Array], prepare: Any
) -> ModelFile:
    shared = {key: EXTERNAL_INITIALIZERS.setdefault(key, array) for key, array in weights.items()}
    return ModelFile(name, pb.ModelProto.FromString(content), sha256, (), labels, shared, prepare)


def load_model(path: Path) -> ModelFile:
    """Load an ONNX file, or that of a model directory."""
    path = find_model_file(path)
    if not path.is_file():
        raise SynergyError(f"The model {path} doesn't exist or is not a file. Give an ONNX file or its directory.")
    _validate_size(path, path.stat().st_size)
    return _parse_model(path.read_bytes(), path)


def load_proto(proto: pb.ModelProto, name: str = "<ModelProto>") -> ModelFile:
    """Load a copy of a model in memory."""
    if any(tensor.data_location == pb.TensorProto.EXTERNAL for tensor in graphs.iter_tensors(proto)):
        raise SynergyError("The ModelProto's weights are in external files. Give the path of its ONNX file instead.")
    try:
        content = proto.SerializeToString()
    except EncodeError:
        raise SynergyError("The ModelProto exceeds 2 GB. Save it with external data, and give its path.") from None
    return replace(_parse_model(content, Path(name)), paths=())


def _parse_model(content: bytes, path: Path) -> ModelFile:
    digest = hashlib.sha256(content)
    proto = pb.ModelProto()
    with suppress(DecodeError):
        proto.ParseFromString(content)
    if not (proto.graph.node and proto.graph.input and proto.graph.output):
        raise SynergyError(
            f"{path} is not an ONNX model, or is damaged. Export it again; docs/exporting.md shows how. "
            "`synergy convert` takes the model files of XGBoost, LightGBM and CatBoost."
        )
    graph_bytes = len(content)
    del content
    weights_paths, arrays = _read_external_weights(proto, path, graph_bytes, digest.update)
    _drop_unused_tree_attributes(proto)
    for node in (node for node in graphs.iter_nodes(proto) if node.op_type in TREE_OPS):
        validate_tree_attributes(node, str(path))
    external_initializers = _externalize_initializers(proto, digest.hexdigest(), arrays)
    move_batch_axes_first(proto)
    # Protobuf releases the memory of cleared fields only with their message, so keep a copy.
    return ModelFile(
        str(path), deepcopy(proto), digest.hexdigest(), (path, *weights_paths), weights=external_initializers
    )


def _drop_unused_tree_attributes(proto: pb.ModelProto) -> None:
    """Remove tree attributes that affect no output, as onnxruntime would keep several copies of them."""
    for node in proto.graph.node:
        for index, item in reversed(list(enumerate(node.attribute))):
            is_default = item.name == "nodes_missing_value_tracks_true" and not any(item.ints)
            if is_default or item.name.startswith("nodes_hitrates"):
                del node.attribute[index]


def _is_large(tensor: pb.TensorProto) -> bool:
    return prod(tensor.dims) >= MIN_EXTERNAL_ELEMENTS and tensor.data_type in DTYPES


def _externalize_initializers(proto: pb.ModelProto, sha256: str, arrays: Mapping[int, Array]) -> dict[str, Array]:
    """`arrays` holds the initializers that were read from external files, by their index."""
    external_initializers = {}
    for index, tensor in enumerate(proto.graph.initializer):
        if index in arrays or (_is_large(tensor) and tensor.HasField("raw_data")):
            key = f"{sha256}-{index}"
            with suppress(ValueError):  # onnxruntime will name a tensor that doesn't fit its shape
                array = arrays[index] if index in arrays else to_array(tensor)
                external_initializers[key] = EXTERNAL_INITIALIZERS.setdefault(key, array)
                tensor.ClearField("raw_data")
                tensor.data_location = pb.TensorProto.EXTERNAL
                tensor.external_data.add(key="location", value=key)
    return external_initializers


def _validate_size(path: Path, size: int) -> None:
    if size > MAX_BYTES:
        raise SynergyError(
            f"{path} exceeds the size limit of 2 GB for a graph. Export it with its weights as external data."
        )


def _read_external_weights(
    proto: pb.ModelProto, model_path: Path, graph_bytes: int, update_digest: Callable[[Any], None]
) -> tuple[list[Path], dict[int, Array]]:
    """Return the weights files, and the large initializers by their index. Other tensors are moved into `proto`."""
    initializers, tensors = list(proto.graph.initializer), list(graphs.iter_tensors(proto))
    large_indices = {id(tensor): index for index, tensor in enumerate(initializers) if _is_large(tensor)}
    external = [tensor for tensor in tensors if tensor.data_location == pb.TensorProto.EXTERNAL]
    ranges = [_locate_weights(tensor, model_path) for tensor in external]
    if sum(byte_count for *_, byte_count in ranges) > MAX_EXTERNAL_BYTES:
        raise SynergyError(f"The weights of {model_path} exceed the size limit of 64 GiB. Use a smaller model.")
    arrays = {}
    for tensor, (weights_path, offset, byte_count) in zip(external, ranges, strict=True):
        dtype = DTYPES[tensor.data_type] if id(tensor) in large_indices else None
        is_array = dtype is not None and not dtype.hasobject and byte_count == prod(tensor.dims) * dtype.itemsize
        graph_bytes += 0 if is_array else byte_count
        _validate_size(model_path, graph_bytes)
        weights = np.fromfile(weights_path, np.uint8, byte_count, offset=offset)
        update_digest(weights)
        if dtype is not None and is_array:
            arrays[large_indices[id(tensor)]] = weights.view(dtype).reshape(tensor.dims)
        else:
            tensor.raw_data = weights.tobytes()
        tensor.ClearField("data_location")
    for tensor in tensors:
        tensor.ClearField("external_data")
    return list(dict.fromkeys(path for path, *_ in ranges)), arrays


def _locate_weights(tensor: pb.TensorProto, model_path: Path) -> tuple[Path, int, int]:
    """Return the file, the offset and the byte count of an external tensor."""
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    weights_path = (model_path.parent / location).resolve()
    # A download cache symlinks both the model and its weights into another directory.
    if not any(map(weights_path.is_relative_to, (model_path.parent.resolve(), model_path.resolve().parent))):
        raise SynergyError(
            f"{model_path} takes weights from '{location}', outside its own directory. "
            "Export it again with its weights in the same directory."
        )
    if not weights_path.is_file():
        raise SynergyError(f"{model_path} needs its weights file '{location}'. Copy that into the same directory.")
    offset, length = entries.get("offset", "0"), entries.get("length", "")
    size = weights_path.stat().st_size
    if not (offset + length).isdecimal() or int(offset or 0) + int(length or 0) > size:
        raise SynergyError(
            f"The weights file {weights_path} is truncated or doesn't match {model_path}. Copy both again."
        )
    return weights_path, int(offset or 0), int(length or size - int(offset or 0))

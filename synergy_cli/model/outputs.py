"""Selection of the graph output that holds the scores."""

import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import prod

from synergy_cli.core.errors import SynergyError, format_names, format_unknown_name
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.protos import DTYPES, get_attributes, pb
from synergy_cli.model.loader import ModelFile

LABEL_ATTRIBUTES = ("classlabels_strings", "classlabels_int64s", "classlabels_ints")
HIDDEN_STATE_NAME = re.compile(r"hidden_state|(token|sentence)_embedding|_embeds$|^pooler_output$|^present[._]")
"""The names that transformers, optimum and sentence-transformers give to embeddings and to the attention cache."""


@dataclass(frozen=True)
class OutputSpec:
    name: str
    tensors: tuple[str, ...]
    """The tensors with its values: the input of a ZipMap, or each element of a sequence."""
    is_scores: bool
    labels: tuple[str, ...] | None = None
    """The keys of its ZipMap."""
    is_opaque_sequence: bool = False
    """Whether `tensors` names a sequence whose elements are not named tensors of the graph."""

    @property
    def is_hidden_state(self) -> bool:
        return bool(HIDDEN_STATE_NAME.search(self.name))


def list_outputs(proto: pb.ModelProto) -> list[OutputSpec]:
    producers = graphs.get_producers(proto)
    outputs = []
    for value in proto.graph.output:
        node = producers.get(value.name)
        while node is not None and node.op_type == "Identity":
            node = producers.get(node.input[0])
        is_sequence = value.type.HasField("sequence_type")
        tensor_type = (value.type.sequence_type.elem_type if is_sequence else value.type).tensor_type
        dtype = DTYPES.get(tensor_type.elem_type)
        is_scores = dtype is not None and dtype.kind == "f"
        if node is not None and node.op_type == "ZipMap":
            outputs.append(OutputSpec(value.name, tuple(node.input), True, get_class_labels(node)))
        elif node is not None and node.op_type == "SequenceConstruct":
            outputs.append(OutputSpec(value.name, tuple(node.input), is_scores or not tensor_type.elem_type))
        else:
            outputs.append(OutputSpec(value.name, (value.name,), is_scores, is_opaque_sequence=is_sequence))
    return outputs


def choose_output(proto: pb.ModelProto, name: str | None) -> OutputSpec:
    """Return the output `name`, or the only one with scores. probabilities[1] selects a sequence element."""
    outputs = list_outputs(proto)
    score_names = [output.name for output in outputs if output.is_scores]
    score_names = [name for name in score_names if not HIDDEN_STATE_NAME.search(name)] or score_names
    by_name = {item.name: item for output in outputs for item in (*_iter_elements(output), output)}
    if name is not None and name not in by_name:
        choices = [name for name, output in by_name.items() if output.is_scores]
        raise SynergyError(format_unknown_name("model_output", name, choices or by_name))
    if not score_names:
        raise SynergyError("The model gives only labels. Export it with its scores or probabilities.")
    if name is not None and not by_name[name].is_scores:
        raise SynergyError(f"The output '{name}' holds no scores. Set `model_output` to: {format_names(score_names)}.")
    if name is None and len(score_names) > 1:
        raise SynergyError(f"The model has several outputs. Set `model_output` to one of: {format_names(score_names)}.")
    return by_name[name or score_names[0]]


def _iter_elements(output: OutputSpec) -> Iterator[OutputSpec]:
    for index, tensor in enumerate(output.tensors if len(output.tensors) > 1 else ()):
        yield OutputSpec(f"{output.name}[{index}]", (tensor,), output.is_scores)


def get_class_labels(node: pb.NodeProto) -> tuple[str, ...] | None:
    label_lists = [labels for labels in get_attributes(node, *LABEL_ATTRIBUTES).values() if len(labels)]
    return tuple(str(label) for label in label_lists[0]) if label_lists else None


def drop_unread_inputs(file: ModelFile, output_name: str | None, named_columns: Collection[str]) -> ModelFile:
    """Return `file` without the inputs that the output never reads, except those in `named_columns`."""
    read_names = graphs.find_upstream_tensors(file.proto, choose_output(file.proto, output_name).tensors)
    unread_names = {item.name for item in file.inputs if item.name not in read_names}
    unread_names -= {name.partition("[")[0] for name in named_columns}
    if not unread_names or len(unread_names) == len(file.inputs):
        return file
    find_sources = partial(graphs.find_upstream_tensors, file.proto)
    outputs = [value for value in file.proto.graph.output if not unread_names & find_sources([value.name])]
    proto = graphs.extract_subgraph(file.proto, [value.name for value in outputs])
    proto.graph.ClearField("input")
    input_names = {item.name for item in file.inputs} - unread_names
    proto.graph.input.extend(value for value in file.proto.graph.input if value.name in input_names)
    proto.graph.ClearField("output")
    proto.graph.output.extend(outputs)
    sizes = {item.name: prod(length or 0 for length in item.shape) for item in file.inputs}
    element_inputs = [name for name, size in sizes.items() for _ in range(size)]
    names = file.feature_names or []
    if len(names) == len(element_inputs):
        names = [name for name, input_name in zip(names, element_inputs, strict=True) if input_name not in unread_names]
    if names:
        proto.metadata_props.add(key="feature_names", value=json.dumps(names))
    return replace(file, proto=proto)

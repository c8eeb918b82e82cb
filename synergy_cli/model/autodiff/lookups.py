"""A model after its embedding lookups, so that gradient methods can interpolate between the embeddings of two ids."""

from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from synergy_cli.core.arrays import Ints, Tensors, take_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.model.analysis.graph_smoothness import FLOATS
from synergy_cli.model.batching import outputs_match, run_unbatched
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.op_traits import LABEL_MAPPING_OPS, VALUE_PRESERVING_OPS, Trait, get_traits
from synergy_cli.model.graph.protos import get_attributes, make_value_info, pb
from synergy_cli.model.model import Model
from synergy_cli.model.session import Session, open_subgraph
from synergy_cli.model.structure.element_features import MIXED, trace_features

ID_OPS = VALUE_PRESERVING_OPS | LABEL_MAPPING_OPS | {"Add", "Sub", "Mod"}
"""The operators between an id and its lookup. A comparison would make the lookup a step function of a number."""


@dataclass(frozen=True)
class EmbeddedModel:
    model: Model
    """Takes the embeddings, and the inputs that it still reads."""
    lookups: Session
    """The original inputs → each embedding tensor."""
    source_elements: dict[str, Ints]
    """Embedding tensor → in the shape of one row, each element's id, as an index among all input elements, or −1."""
    value_input_names: frozenset[str]
    """The inputs whose values `model` reads."""
    validation_inputs: Tensors
    """Those of the original model whose ids are valid."""

    def embed_tensors(self, tensors: Tensors) -> Tensors:
        assert self.model.session is not None
        flat = zip(self.source_elements.items(), self.lookups.run(tensors), strict=True)
        tensors = {**tensors, **{name: values.reshape(-1, *elements.shape) for (name, elements), values in flat}}
        return {item.name: tensors[item.name] for item in self.model.session.inputs}

    def embed_batch(self, batch: InputBatch) -> InputBatch:
        """Return the batch for `model`, in which an embedding belongs to the feature of its id."""
        rows, baselines = self.embed_tensors(batch.rows), self.embed_tensors(batch.baselines)
        features = np.concatenate([*(batch.feature_index[name] for name in self.validation_inputs), [FIXED]])
        feature_index = {name: np.full(tensor[0].size, FIXED) for name, tensor in rows.items()}
        feature_index |= {
            name: batch.feature_index[name] for name in self.validation_inputs if name in self.value_input_names
        }
        feature_index |= {name: features[elements.ravel()] for name, elements in self.source_elements.items()}
        return replace(batch, feature_index=feature_index, rows=rows, baselines=baselines)


def split_at_lookups(model: Model, validation_inputs: Tensors) -> EmbeddedModel | None:
    """Return None if the model has no lookup by a single input element, or if the split changes its scores."""
    with suppress(SynergyError, ValueError):  # A time-major lookup can't be reshaped to rows.
        if model.proto and (nodes := _list_lookups(model.proto)):
            return _split_model(model, nodes, validation_inputs)
    return None


def _list_lookups(proto: pb.ModelProto) -> list[pb.NodeProto]:
    tables = {tensor.name for tensor in proto.graph.initializer if tensor.data_type in FLOATS}
    nodes = [node for node in proto.graph.node if node.op_type == "Gather" and node.input[0] in tables]
    producers = graphs.get_producers(proto) if nodes else {}

    def is_id(name: str) -> bool:
        upstream = graphs.find_upstream_tensors(proto, [name])
        return all(producers[tensor].op_type in ID_OPS for tensor in upstream if tensor in producers)

    return [node for node in nodes if not get_attributes(node).get("axis") and is_id(node.input[1])]


def _split_model(model: Model, nodes: list[pb.NodeProto], validation_inputs: Tensors) -> EmbeddedModel | None:
    proto, session, row = model.proto, model.session, take_rows(validation_inputs, slice(1))
    assert proto is not None and session is not None
    starts = np.cumsum([0, *(tensor.size for tensor in row.values())])
    row_count = session.fixed_batch_size or 1
    example = take_rows(row, np.zeros(row_count, int))
    elements = {name: np.tile(np.arange(*starts[index : index + 2]), row_count) for index, name in enumerate(row)}
    traced = trace_features(proto, [node.input[1] for node in nodes], example, elements)
    id_elements = {
        node.output[0]: ids[: len(ids) // row_count]
        for node, ids in zip(nodes, traced, strict=True)
        if MIXED not in ids and (ids >= 0).any()
    }
    if not id_elements:
        return None
    lookups = open_subgraph(proto, list(id_elements), is_unbatched=session.is_unbatched)
    new_inputs, source_elements = [], {}
    for (name, ids), embeddings in zip(id_elements.items(), lookups.run_raw(example), strict=True):
        shape = (session.fixed_batch_size, *embeddings.shape[1:])
        new_inputs.append(make_value_info(name, embeddings.dtype, shape))
        source_elements[name] = ids.repeat(embeddings[0].size // len(ids)).reshape(embeddings.shape[1:])
    downstream = Session(graphs.extract_subgraph(proto, new_inputs=new_inputs), session.providers)
    downstream.is_unbatched = session.is_unbatched
    shapes = [node.output[0] for node in proto.graph.node if Trait.SHAPE_ONLY in get_traits(node)]
    value_names = graphs.find_upstream_tensors(downstream.proto, [proto.graph.output[0].name], shapes)
    # The cost stays that of the whole model, whose input size is constant in a table.
    cost = replace(model.cost, element_count=None)
    split = replace(model, run=downstream.run_first, proto=downstream.proto, session=downstream, cost=cost)
    valid_inputs, expected = run_unbatched(session, validation_inputs)
    embedded = EmbeddedModel(split, lookups, source_elements, frozenset(value_names), valid_inputs)
    actual = split.run(embedded.embed_tensors(valid_inputs))
    return embedded if outputs_match(expected, actual, model.noise.relative) else None

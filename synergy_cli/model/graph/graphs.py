"""Traversal, extraction and extension of ONNX graphs. Only `append_node` modifies its argument."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array
from synergy_cli.model.graph.protos import DTYPES, get_attributes, make_node, make_tensor, pb, to_array


def list_subgraphs(node: pb.NodeProto) -> list[pb.GraphProto]:
    return [graph for item in node.attribute for graph in ([item.g] if item.HasField("g") else item.graphs)]


def iter_nodes(model: pb.ModelProto) -> Iterator[pb.NodeProto]:
    """Yield every node, including those in branches, loops and functions."""
    return _iter_nested_nodes([*model.graph.node, *(node for function in model.functions for node in function.node)])


def _iter_nested_nodes(nodes: Iterable[pb.NodeProto]) -> Iterator[pb.NodeProto]:
    for node in nodes:
        yield node
        for graph in list_subgraphs(node):
            yield from _iter_nested_nodes(graph.node)


def iter_tensors(model: pb.ModelProto) -> Iterator[pb.TensorProto]:
    graphs = [model.graph]
    for node in iter_nodes(model):
        graphs += list_subgraphs(node)
        for item in node.attribute:
            yield from [item.t] if item.HasField("t") else item.tensors
            for sparse in [item.sparse_tensor] if item.HasField("sparse_tensor") else item.sparse_tensors:
                yield from (sparse.values, sparse.indices)
    for graph in graphs:
        yield from graph.initializer
        for sparse in graph.sparse_initializer:
            yield from (sparse.values, sparse.indices)


def get_op_types(model: pb.ModelProto) -> set[str]:
    return {node.op_type for node in iter_nodes(model)}


def get_producers(model: pb.ModelProto) -> dict[str, pb.NodeProto]:
    return {name: node for node in model.graph.node for name in node.output if name}


def get_constant(model: pb.ModelProto, name: str) -> Array | None:
    """Return the value of `name` if it is an initializer or the output of a Constant."""
    for tensor in model.graph.initializer:
        if tensor.name == name and tensor.data_type in DTYPES:
            return to_array(tensor)
    for node in model.graph.node:
        if node.op_type == "Constant" and node.output[0] == name:
            value: Array | None = get_attributes(node).get("value")
            return value
    return None


def list_sources(node: pb.NodeProto) -> list[str]:
    """Return the names that `node` and its subgraphs read."""
    names = [name for name in node.input if name]
    for graph in list_subgraphs(node):
        names += [name for nested in graph.node for name in list_sources(nested)]
        names += [value.name for value in graph.output]
    return names


def append_node(model: pb.ModelProto, op_type: str, *operands: str | Array, **attributes: Any) -> str:
    """Append a node whose operands are tensor names or constants. Return the name of its output."""
    graph = model.graph
    # The node count is not unique after `extract_subgraph`, so the name includes a checksum of the operands.
    checksum = zlib.crc32(repr((operands, attributes)).encode())
    output = f"synergy/{op_type}/{len(graph.node)}/{checksum:08x}"
    inputs = [item if isinstance(item, str) else f"{output}/{index}" for index, item in enumerate(operands)]
    for name, item in zip(inputs, operands, strict=True):
        if not isinstance(item, str):
            graph.initializer.append(make_tensor(name, np.asarray(item)))
    graph.node.append(make_node(op_type, inputs, [output], **attributes))
    return output


def find_upstream_tensors(model: pb.ModelProto, outputs: Iterable[str], stop: Iterable[str] = ()) -> set[str]:
    """Return `outputs` and the tensors that they depend on. The search ends at the tensors in `stop`."""
    producers, stop_names = get_producers(model), set(stop)
    reached, pending = set[str](), list(outputs)
    while pending:
        name = pending.pop()
        if name not in reached and name not in stop_names and name in producers:
            pending += list_sources(producers[name])
        reached.add(name)
    return reached


def extract_subgraph(
    model: pb.ModelProto, outputs: Sequence[str] | None = None, new_inputs: Sequence[pb.ValueInfoProto] = ()
) -> pb.ModelProto:
    """Return a copy with only the dependencies of `outputs`, by default of all outputs.

    `new_inputs` are fed instead of computed. Declared shapes are dropped, as exporters and rewrites invalidate them.
    """
    outputs = [value.name for value in model.graph.output] if outputs is None else outputs
    fed_names = {value.name for value in new_inputs}
    required_names = find_upstream_tensors(model, outputs, fed_names) - fed_names
    source = model.graph
    weight_names = {tensor.name for tensor in source.initializer}
    # Before IR 4 every weight had to be declared as an input too.
    subgraph = pb.ModelProto(ir_version=max(model.ir_version, 4), functions=model.functions)
    for domain, version in get_opsets(model).items():
        subgraph.opset_import.add(domain=domain, version=version)
    graph = subgraph.graph
    graph.name = source.name or "graph"
    graph.node.extend(node for node in source.node if required_names.intersection(node.output))
    graph.initializer.extend(tensor for tensor in source.initializer if tensor.name in required_names)
    graph.sparse_initializer.extend(item for item in source.sparse_initializer if item.values.name in required_names)
    graph.input.extend(value for value in source.input if value.name in required_names - weight_names)
    graph.input.extend(new_inputs)
    graph.output.extend(pb.ValueInfoProto(name=name) for name in dict.fromkeys(outputs))
    return subgraph


def inline_functions(model: pb.ModelProto) -> pb.ModelProto:
    """Return `model` with the calls of its local functions replaced by their bodies."""
    if not model.functions:
        return model
    from onnx.inliner import inline_local_functions

    return inline_local_functions(model)


def get_opsets(model: pb.ModelProto) -> dict[str, int]:
    """Return domain → version. Exporters may import the default domain twice, or not at all."""
    return {"": 13} | {item.domain if item.domain != "ai.onnx" else "": item.version for item in model.opset_import}

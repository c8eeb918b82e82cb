"""Splitting a graph after its token lookup, so that gradient methods can interpolate embeddings."""

from dataclasses import dataclass
from math import prod

from synergy_cli.core.arrays import Array, Tensors
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.op_traits import ID_PRESERVING_OPS
from synergy_cli.model.graph.protos import DTYPES, get_attributes, make_value_info, pb, to_array
from synergy_cli.model.session import open_subgraph

POSITION_TABLE_NAMES = ("position", "wpe", "pos_emb")


@dataclass(frozen=True)
class EmbeddingSplit:
    proto: pb.ModelProto
    """The graph downstream of the lookup."""
    embedding_name: str
    """The input of `proto` that takes the embeddings, [row, token, dimension]."""
    table: Array
    """[token id, dimension]"""
    ids_name: str
    """The input of the original graph that takes the token ids."""

    def embed_tokens(self, rows: Tensors) -> Tensors:
        """Return the inputs of `proto`. Where it still reads token ids, every row gets those of the last row."""
        ids = rows[self.ids_name]
        tensors = {
            **rows,
            self.ids_name: ids[-1:].repeat(len(ids), axis=0),
            self.embedding_name: self.table[ids.astype(int)],
        }
        return {value.name: tensors[value.name] for value in self.proto.graph.input}


def split_at_embedding(proto: pb.ModelProto, ids_name: str) -> EmbeddingSplit:
    lookup = _find_embedding_lookup(proto, ids_name)
    if lookup is None:
        raise SynergyError(
            "Gradient methods interpolate embeddings, but the model has no float embedding table. "
            "Export it unquantized and unfused, or use a binary method such as shapley-taylor."
        )
    node, table = lookup
    [ids_input] = (value for value in proto.graph.input if value.name == ids_name)
    embeddings = make_value_info(node.output[0], DTYPES[table.data_type])
    embeddings.type.tensor_type.shape.dim.extend(ids_input.type.tensor_type.shape.dim)
    embeddings.type.tensor_type.shape.dim.add(dim_value=table.dims[1])
    downstream_graph = graphs.extract_subgraph(proto, new_inputs=[embeddings])
    for value, declared in zip(downstream_graph.graph.output, proto.graph.output, strict=True):
        value.CopyFrom(declared)
    return EmbeddingSplit(downstream_graph, embeddings.name, to_array(table), ids_name)


def find_table_shape(proto: pb.ModelProto, ids_name: str) -> tuple[int, ...] | None:
    """Return the vocabulary size and the width of the token embeddings."""
    lookup = _find_embedding_lookup(proto, ids_name)
    return tuple(lookup[1].dims) if lookup else None


def find_position_count(proto: pb.ModelProto) -> int | None:
    """Return the length of the learned position table, if the exporter preserved its name."""
    tables = {tensor.name: tensor.dims for tensor in proto.graph.initializer if len(tensor.dims) == 2}
    counts = [
        tables[name][0]
        for name in (node.input[0] for node in proto.graph.node if node.op_type == "Gather")
        if name in tables and tables[name][0] > 1 and any(word in name.lower() for word in POSITION_TABLE_NAMES)
    ]
    return counts[0] if len(counts) == 1 else None


def evaluate_tensor(proto: pb.ModelProto, tensor: str, inputs: Tensors) -> Array:
    """Return `tensor` as [row, element]. The session is not optimized, as it runs only once."""
    return open_subgraph(proto, [tensor], optimize=False, is_unbatched=True).run_first(inputs)


def _find_embedding_lookup(proto: pb.ModelProto, ids_name: str) -> tuple[pb.NodeProto, pb.TensorProto] | None:
    """Return the Gather node that indexes the largest float table by the token ids, and that table."""
    tables = {
        tensor.name: tensor
        for tensor in proto.graph.initializer
        if len(tensor.dims) == 2 and tensor.data_type in DTYPES and DTYPES[tensor.data_type].kind == "f"
    }
    id_tensors, lookups = {ids_name}, []
    for node in proto.graph.node:
        if node.op_type in ID_PRESERVING_OPS and node.input[0] in id_tensors:
            id_tensors.add(node.output[0])
        is_lookup = node.op_type == "Gather" and node.input[1] in id_tensors and node.input[0] in tables
        if is_lookup and get_attributes(node).get("axis", 0) == 0:
            lookups.append((node, tables[node.input[0]]))
    return max(lookups, key=lambda pair: prod(pair[1].dims), default=None)

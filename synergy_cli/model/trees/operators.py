"""Parsing of ONNX's three tree operators into one node table."""

from dataclasses import dataclass
from enum import IntEnum
from functools import partial
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.graph.protos import get_attributes, pb

TREE_OPS = ("TreeEnsembleRegressor", "TreeEnsembleClassifier", "TreeEnsemble")


class NodeMode(IntEnum):
    """Numbered as in TreeEnsemble."""

    BRANCH_LEQ = 0
    BRANCH_LT = 1
    BRANCH_GTE = 2
    BRANCH_GT = 3
    BRANCH_EQ = 4
    BRANCH_NEQ = 5
    BRANCH_MEMBER = 6
    LEAF = 7


@dataclass(frozen=True)
class NodeTable:
    """Trees whose leaves add weights to sums. Arrays are [node], except `roots` and the weight arrays, [weight]."""

    mode: Ints
    column: Ints
    threshold: Floats
    if_true: Ints
    if_false: Ints
    nan_is_true: Bools
    members: dict[int, Floats]
    """The values of each BRANCH_MEMBER node."""
    roots: Ints
    """[tree]"""
    weight_leaf: Ints
    weight_sum: Ints
    weights: Floats
    output_matrix: Floats
    """[sum, output column]: the coefficient of each sum in the operator's output."""


def validate_tree_attributes(node: pb.NodeProto, model_name: str) -> None:
    """Raise SynergyError unless the columns of each of the operator's tables are equally long."""
    for prefix in ("nodes_", "target_", "class_", "leaf_"):
        columns = (item for item in node.attribute if item.name.startswith(prefix))
        lengths = {len(item.ints) + len(item.floats) + len(item.strings) + sum(item.t.dims) for item in columns} - {0}
        if len(lengths) > 1:
            raise SynergyError(
                f"{model_name} is damaged: the `{prefix}*` attributes of its trees have {min(lengths):,} and "
                f"{max(lengths):,} entries. Export it again."
            )


def read_node_table(node: pb.NodeProto) -> NodeTable:
    # The older operators store one mode string per node, which is too slow to decode.
    names = [item.name for item in node.attribute if item.name != "nodes_modes" or item.HasField("t")]
    attributes = {name.removesuffix("_as_tensor"): value for name, value in get_attributes(node, *names).items()}
    if attributes.get("post_transform", 0) not in (0, "NONE"):
        raise SynergyError("The trees' sum goes through a `post_transform` that has no margin.")
    aggregate = attributes.get("aggregate_function", 1)
    if aggregate not in (0, 1, "AVERAGE", "SUM"):
        raise SynergyError("The model takes the minimum or maximum of its trees, not their sum.")
    nodes = _read_opset_5(attributes) if node.op_type == "TreeEnsemble" else _read_opset_3(node, attributes)
    if aggregate in (0, "AVERAGE"):
        nodes.output_matrix[:] /= len(nodes.roots)
    if not np.isfinite(nodes.weights).all():
        raise SynergyError("The trees have leaf weights that are not finite.")
    return nodes


def list_split_columns(node: pb.NodeProto) -> Ints:
    """Return the column of each split, for an operator that `read_node_table` may reject."""
    attributes = get_attributes(node, "nodes_featureids", "nodes_modes")
    columns: Ints = attributes["nodes_featureids"]
    return columns if node.op_type == "TreeEnsemble" else columns[np.array(attributes["nodes_modes"]) != "LEAF"]


def _read_opset_3(node: pb.NodeProto, attributes: dict[str, Any]) -> NodeTable:
    codes = {mode.name.encode(): mode.value for mode in NodeMode}
    names = next(item.strings for item in node.attribute if item.name == "nodes_modes")
    mode = np.frombuffer(bytes(map(codes.__getitem__, names)), np.uint8)
    tree = attributes["nodes_treeids"]
    keys = (tree << 32) + attributes["nodes_nodeids"]
    key_order = np.argsort(keys, kind="stable")
    keys = keys[key_order]

    def find_node_indices(trees: Ints, ids: Ints) -> Ints:
        indices: Ints = key_order.take(np.searchsorted(keys, (trees << 32) + ids), mode="clip")
        return indices

    prefix = "class" if node.op_type.endswith("Classifier") else "target"
    labels = attributes.get("classlabels_strings") or attributes.get("classlabels_int64s", ())
    used_columns, weight_sum = np.unique(attributes[f"{prefix}_ids"], return_inverse=True)
    if len(labels) == 2 and len(used_columns) == 1:  # the second class's score s; the first's is −s or 1 − s
        output_matrix = np.array([[-1.0, 1.0]])
    else:
        output_matrix = (used_columns[:, None] == np.arange(len(labels) or attributes["n_targets"])).astype(float)
    return NodeTable(
        mode=mode,
        column=attributes["nodes_featureids"],
        threshold=attributes["nodes_values"],
        if_true=find_node_indices(tree, attributes["nodes_truenodeids"]),
        if_false=find_node_indices(tree, attributes["nodes_falsenodeids"]),
        nan_is_true=_read_nan_flags(attributes, len(mode)),
        members={},
        roots=np.flatnonzero(np.diff(tree, prepend=tree[0] - 1)),
        weight_leaf=find_node_indices(attributes[f"{prefix}_treeids"], attributes[f"{prefix}_nodeids"]),
        weight_sum=weight_sum,
        weights=attributes[f"{prefix}_weights"].astype(float),
        output_matrix=output_matrix,
    )


def _read_opset_5(attributes: dict[str, Any]) -> NodeTable:
    """Parse TreeEnsemble, whose leaves are a separate table. They are appended after the splits."""
    split_count, leaf_count = len(attributes["nodes_modes"]), len(attributes["leaf_weights"])
    values = attributes.get("membership_values", np.empty(0))
    groups = (group[~np.isnan(group)] for group in np.split(values, np.flatnonzero(np.isnan(values))))
    membership_nodes = np.flatnonzero(attributes["nodes_modes"] == NodeMode.BRANCH_MEMBER).tolist()
    used_columns, weight_sum = np.unique(attributes["leaf_targetids"], return_inverse=True)
    pad_leaves = partial(np.pad, pad_width=(0, leaf_count))
    return NodeTable(
        mode=pad_leaves(attributes["nodes_modes"], constant_values=NodeMode.LEAF),
        column=pad_leaves(attributes["nodes_featureids"]),
        threshold=pad_leaves(attributes["nodes_splits"]),
        if_true=pad_leaves(attributes["nodes_truenodeids"] + split_count * attributes["nodes_trueleafs"]),
        if_false=pad_leaves(attributes["nodes_falsenodeids"] + split_count * attributes["nodes_falseleafs"]),
        nan_is_true=_read_nan_flags(attributes, split_count + leaf_count),
        members=dict(zip(membership_nodes, groups, strict=False)),
        roots=attributes["tree_roots"],
        weight_leaf=split_count + np.arange(leaf_count),
        weight_sum=weight_sum,
        weights=attributes["leaf_weights"].astype(float),
        output_matrix=(used_columns[:, None] == np.arange(attributes["n_targets"])).astype(float),
    )


def _read_nan_flags(attributes: dict[str, Any], node_count: int) -> Bools:
    flags = attributes.get("nodes_missing_value_tracks_true", np.empty(0))
    return np.pad(flags == 1, (0, node_count - len(flags)))


def concatenate_tables(tables: list[NodeTable], column_offsets: list[int]) -> NodeTable:
    """Merge the tables of several operators, concatenating their sums and their output columns."""
    if len(tables) == 1:
        return tables[0]
    node_offsets = np.cumsum([0, *(len(table.mode) for table in tables)])
    sum_offsets, output_offsets = np.cumsum([(0, 0), *(table.output_matrix.shape for table in tables)], axis=0).T
    output_matrix = np.zeros((sum_offsets[-1], output_offsets[-1]))
    for index, table in enumerate(tables):
        rows, columns = slice(*sum_offsets[index : index + 2]), slice(*output_offsets[index : index + 2])
        output_matrix[rows, columns] = table.output_matrix
    offsets = dict.fromkeys(("if_true", "if_false", "roots", "weight_leaf"), node_offsets)
    offsets |= {"column": np.array(column_offsets), "weight_sum": sum_offsets}
    arrays = {
        name: np.concatenate([getattr(table, name) + shifts[index] for index, table in enumerate(tables)])
        for name, shifts in offsets.items()
    }
    for name in ("mode", "threshold", "nan_is_true", "weights"):
        arrays[name] = np.concatenate([getattr(table, name) for table in tables])
    members = {
        int(node_offsets[i]) + node: values for i, table in enumerate(tables) for node, values in table.members.items()
    }
    return NodeTable(**arrays, members=members, output_matrix=output_matrix)

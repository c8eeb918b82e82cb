"""A function of one tree's output is a tree with other leaf values.

Exports of isolation forests map a leaf's id to its depth, and those of AdaBoost map its class to a vote.
"""

from collections.abc import Iterator
from contextlib import suppress
from math import prod

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.dependence import find_varying_tensors, list_value_sources
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import get_attributes, make_node, make_tensor, pb
from synergy_cli.model.session import open_subgraph
from synergy_cli.model.trees.affine_tail import is_affine
from synergy_cli.model.trees.operators import NodeMode, NodeTable, read_node_table

FOLDED_OPS = ("TreeEnsembleClassifier", "TreeEnsembleRegressor")


def fold_leaf_functions(proto: pb.ModelProto) -> pb.ModelProto:
    """Return `proto` with each nonlinear function of a single tree as a tree. Its rows must be independent."""
    if functions := _find_leaf_functions(proto):
        with suppress(SynergyError):
            return _replace_functions(proto, functions)
    return proto


def _find_leaf_functions(proto: pb.ModelProto) -> dict[str, pb.NodeProto]:
    """Return tensor → tree, for the last tensors that depend on only that tree, through a node that is not affine."""
    if not any(node.op_type in FOLDED_OPS for node in proto.graph.node):
        return {}
    varying, nodes = find_varying_tensors(proto)
    trees, nonlinear, exported = dict[str, pb.NodeProto](), set[str](), [item.name for item in proto.graph.output]
    for node in nodes:
        sources = [name for name in list_value_sources(node) if name in varying]
        tree, traits = trees.get(sources[0]), get_traits(node)
        if tree and traits and Trait.CONTROL_FLOW not in traits and all(trees.get(name) is tree for name in sources):
            trees |= dict.fromkeys(node.output, tree)
            if not is_affine(node, varying) or nonlinear.intersection(sources) or tree.output[:-1] == sources[:1]:
                nonlinear.update(node.output)
        else:
            exported += sources
            if node.op_type in FOLDED_OPS:
                trees |= dict.fromkeys(node.output, node)
    return {name: trees[name] for name in exported if name in nonlinear and _has_one_tree(trees[name])}


def _has_one_tree(node: pb.NodeProto) -> bool:
    return bool(np.ptp(get_attributes(node, "nodes_treeids")["nodes_treeids"]) == 0)


def _replace_functions(proto: pb.ModelProto, functions: dict[str, pb.NodeProto]) -> pb.ModelProto:
    tables = {tree.output[-1]: read_node_table(tree) for tree in functions.values()}
    paths = {name: _list_leaf_paths(table) for name, table in tables.items()}
    values = _compute_leaf_values(proto, functions, paths)
    folded = graphs.extract_subgraph(proto)
    folded.graph.ClearField("node")
    for node in proto.graph.node:
        folded.graph.node.append(node)
        folded.graph.node[-1].output[:] = [f"{name}/unfolded" if name in functions else name for name in node.output]
        for name in filter(functions.__contains__, node.output):
            leaves, _, _ = paths[functions[name].output[-1]]
            folded.graph.node.extend(_iter_tree_nodes(folded, functions[name], leaves, name, *values[name]))
    return graphs.extract_subgraph(folded)


def _list_leaf_paths(table: NodeTable) -> tuple[Ints, Floats, Ints]:
    """Return the leaves, [leaf, depth]: 1 where its path takes the false branch, and [node]: its depth."""
    depths, leaves, leaf_paths = np.full(len(table.mode), -1), [], []
    nodes, paths = table.roots, np.zeros((1, 0), np.float32)
    while len(nodes):
        if (depths[nodes] >= 0).any() or len(np.unique(nodes)) < len(nodes):
            raise SynergyError("The tree shares nodes.")
        depths[nodes], is_leaf = paths.shape[1], table.mode[nodes] == NodeMode.LEAF
        leaves.append(nodes[is_leaf])
        leaf_paths.append(paths[is_leaf])
        nodes, paths = nodes[~is_leaf], paths[~is_leaf]
        paths = np.column_stack([np.tile(paths, (2, 1)), np.arange(2, dtype=np.float32).repeat(len(nodes))])
        nodes = np.concatenate([table.if_true[nodes], table.if_false[nodes]])
    padded = np.zeros((sum(map(len, leaves)), len(leaves)), np.float32)
    for depth, stop in enumerate(np.cumsum(list(map(len, leaves)))):
        padded[stop - len(leaves[depth]) : stop, :depth] = leaf_paths[depth]
    return np.concatenate(leaves), padded, depths.clip(0)


def _compute_leaf_values(
    proto: pb.ModelProto, functions: dict[str, pb.NodeProto], paths: dict[str, tuple[Ints, Floats, Ints]]
) -> dict[str, tuple[Array, tuple[int, ...]]]:
    """Return tensor → its values [leaf, element], and its shape with −1 for the batch axis.

    Each split is made to read the input column of its depth, so that a path, as a row, leads to its leaf.
    """
    steered, feeds = graphs.extract_subgraph(proto, list(functions)), {}
    row_count = max(2, *(len(leaves) for leaves, _, _ in paths.values()))
    for node in steered.graph.node:
        if node.output[-1] in paths:
            _, rows, depths = paths[node.output[-1]]
            modes = [
                "LEAF" if mode == "LEAF" else "BRANCH_LEQ"
                for mode in get_attributes(node, "nodes_modes")["nodes_modes"]
            ]
            splits = {"nodes_featureids": depths.tolist(), "nodes_modes": modes, "nodes_values": [0.5] * len(modes)}
            others = [item for item in node.attribute if item.name.removesuffix("_as_tensor") not in splits]
            replacement = make_node(
                node.op_type, [f"{node.output[-1]}/path"], node.output, domain=node.domain, **splits
            )
            replacement.attribute.extend(others)
            node.CopyFrom(replacement)
            feeds[node.input[0]] = np.resize(rows, (row_count, rows.shape[1]))
    session = open_subgraph(steered, new_inputs={name: rows.dtype for name, rows in feeds.items()}, optimize=False)
    single_rows = session.run_feeds({name: rows[:1] for name, rows in feeds.items()})
    values = {}
    for name, single, batch in zip(functions, single_rows, session.run_feeds(feeds), strict=True):
        axis = int(np.argmax(np.not_equal(single.shape, batch.shape))) if 0 < single.ndim == batch.ndim else -1
        if axis < 0 or prod(single.shape[:axis]) != 1 or batch.size != row_count * single.size or batch.dtype.hasobject:
            raise SynergyError(f"The tensor '{name}' doesn't have one row of numbers for each input row.")
        values[name] = batch.reshape(row_count, -1), (*single.shape[:axis], -1, *single.shape[axis + 1 :])
    return values


def _iter_tree_nodes(
    proto: pb.ModelProto, tree: pb.NodeProto, leaves: Ints, output: str, values: Array, shape: tuple[int, ...]
) -> Iterator[pb.NodeProto]:
    """Yield the nodes that compute `output` by the splits of `tree`, with `values` [leaf, element] at its `leaves`."""
    weights, width = values[: len(leaves)].astype(np.float32), values.shape[1]
    if not np.array_equal(weights, values[: len(leaves)]) or not np.isfinite(weights).all():
        raise SynergyError(f"The tensor '{output}' has values that a leaf can't hold.")
    attributes = get_attributes(tree, "nodes_treeids", "nodes_nodeids")
    regressor = make_node(
        "TreeEnsembleRegressor",
        tree.input,
        [f"{output}/leaves"],
        domain=tree.domain,
        n_targets=width,
        target_treeids=attributes["nodes_treeids"][leaves].repeat(width).tolist(),
        target_nodeids=attributes["nodes_nodeids"][leaves].repeat(width).tolist(),
        target_ids=np.tile(np.arange(width), len(leaves)).tolist(),
        target_weights=weights.ravel().tolist(),
    )
    regressor.attribute.extend(item for item in tree.attribute if item.name.startswith("nodes_"))
    yield regressor
    proto.graph.initializer.append(make_tensor(f"{output}/shape", np.array(shape, np.int64)))
    yield make_node("Reshape", [f"{output}/leaves", f"{output}/shape"], [f"{output}/reshaped"])
    yield make_node("Cast", [f"{output}/reshaped"], [output], to=pb.helper.np_dtype_to_tensor_dtype(values.dtype))

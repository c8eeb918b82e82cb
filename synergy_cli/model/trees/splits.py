"""Conversion of every ONNX split mode to the threshold test of a Forest."""

from collections import defaultdict

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.forest import MAX_FLOAT, CategoricalSplits, Forest, SplitFeatures
from synergy_cli.model.trees.operators import NodeMode, NodeTable

MAX_PATHS_PER_NODE = 64
"""Shared nodes can give far more paths than nodes."""

SetTest = tuple[frozenset[float], bool]
"""The members of a set, and whether NaN is a member."""


def convert_to_forest(nodes: NodeTable) -> tuple[Forest, Ints]:
    """Return the forest with all leaf values 0, and [node]: its index in the forest."""
    is_split = nodes.mode != NodeMode.LEAF
    is_ordered = (nodes.mode < NodeMode.BRANCH_EQ) & ~np.isnan(nodes.threshold)
    tests, false_child = _collect_set_tests(nodes, np.flatnonzero(is_split & ~is_ordered))
    ordered = np.flatnonzero(is_ordered)
    node_groups = [test_nodes for by_test in tests.values() for test_nodes in by_test.values()]
    categorical = np.array([node for group in node_groups for node in group], int)
    order = np.concatenate([ordered, categorical, np.flatnonzero(~is_split)])
    node_index = np.zeros(len(is_split), np.intp)
    node_index[order] = np.arange(len(order))

    is_negated, threshold, true_is_above = _normalize_threshold_tests(nodes, ordered)
    signed_column = 2 * nodes.column[ordered] + is_negated
    is_read = np.bincount(signed_column) > 0
    column, sign = np.divmod(np.flatnonzero(is_read), 2)
    node_counts = [len(group) for group in node_groups]
    ordered_features = (np.cumsum(is_read) - 1)[signed_column]
    categorical_features = len(column) + np.arange(len(node_counts)).repeat(node_counts)
    categories = tuple(_build_categorical_splits(*item) for item in tests.items())

    splits = order[: len(ordered) + len(categorical)]
    true_is_above = np.concatenate([true_is_above, nodes.mode[categorical] != NodeMode.BRANCH_NEQ])
    children = node_index[np.column_stack([false_child[splits], nodes.if_true[splits]])]
    forest = Forest(
        split_features=SplitFeatures(column, 1.0 - 2 * sign, categories),
        split_feature_index=np.concatenate([ordered_features, categorical_features]),
        threshold=np.concatenate([threshold, np.full(len(categorical), 0.5)]),
        children=np.where(true_is_above[:, None], children, children[:, ::-1]),
        roots=node_index[nodes.roots],
        values=np.zeros(len(order)),
    )
    return forest, node_index


def list_levels(forest: Forest) -> list[tuple[Ints, Ints]]:
    """Return the nodes at each depth, once for each path to them, and their trees."""
    levels, remaining_paths = [], MAX_PATHS_PER_NODE * len(forest.values)
    for level in forest.iter_levels():
        levels.append(level)
        if (remaining_paths := remaining_paths - len(level[0])) < 0:
            raise SynergyError(f"The trees share nodes, and exceed the limit of {MAX_PATHS_PER_NODE} paths per node.")
    return levels


def _normalize_threshold_tests(nodes: NodeTable, indices: Ints) -> tuple[Bools, Floats, Bools]:
    """Return whether to negate the column, the threshold, and whether the true branch is above it."""
    mode = nodes.mode[indices]
    true_is_large = mode >= NodeMode.BRANCH_GTE
    is_negated = nodes.nan_is_true[indices] == true_is_large
    threshold = np.clip(nodes.threshold[indices].astype(float), -MAX_FLOAT, MAX_FLOAT)
    threshold = np.where(is_negated, -threshold, threshold)
    equal_is_above = ((mode == NodeMode.BRANCH_LT) | (mode == NodeMode.BRANCH_GTE)) != is_negated
    with np.errstate(all="ignore"):
        np.nextafter(threshold, -np.inf, out=threshold, where=equal_is_above)
    return is_negated, threshold, true_is_large != is_negated


def _collect_set_tests(nodes: NodeTable, indices: Ints) -> tuple[dict[int, dict[SetTest, list[int]]], Ints]:
    """Return column → test → the nodes with that test, and [node]: its false child.

    LightGBM encodes a set as a chain of equality tests that share their true child. A chain becomes one split.
    """
    next_node = nodes.if_false[indices]
    is_link = (nodes.mode[indices] == NodeMode.BRANCH_EQ) & (nodes.mode[next_node] == NodeMode.BRANCH_EQ)
    is_link &= (nodes.column[indices] == nodes.column[next_node]) & (nodes.if_true[indices] == nodes.if_true[next_node])
    chain = dict(zip(indices[is_link].tolist(), next_node[is_link].tolist(), strict=True))
    is_split = nodes.mode != NodeMode.LEAF
    is_reachable = np.zeros_like(is_split)
    is_reachable[nodes.roots] = is_reachable[nodes.if_true[is_split]] = True
    is_split[indices[is_link]] = False
    is_reachable[nodes.if_false[is_split]] = True

    tests: dict[int, dict[SetTest, list[int]]] = defaultdict(lambda: defaultdict(list))
    false_child = nodes.if_false.copy()
    for node in indices[is_reachable[indices]].tolist():
        links = [node]
        while links[-1] in chain:
            links.append(chain[links[-1]])
        false_child[node] = nodes.if_false[links[-1]]
        values = nodes.members.get(node, nodes.threshold[links])
        has_nan = bool(nodes.mode[node] != NodeMode.BRANCH_NEQ and nodes.nan_is_true[links].any())
        tests[int(nodes.column[node])][frozenset(values[~np.isnan(values)].tolist()), has_nan].append(node)
    return tests, false_child


def _build_categorical_splits(column: int, tests: dict[SetTest, list[int]]) -> CategoricalSplits:
    values = np.array(sorted(frozenset().union(*(members for members, _ in tests))))
    membership = np.zeros((len(values) + 2, len(tests)), bool)
    for index, (members, has_nan) in enumerate(tests):
        membership[np.searchsorted(values, list(members)), index] = True
        membership[-1, index] = has_nan
    return CategoricalSplits(column, values, membership)

"""The features that meet on a path of a tree operator. Only those can interact."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Bools, Floats, Ints
from synergy_cli.core.forest import Forest
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.structure.feature_sets import EMPTY, FeatureSets
from synergy_cli.model.structure.tensor_elements import TracedGraph
from synergy_cli.model.trees.operators import NodeTable, read_node_table
from synergy_cli.model.trees.splits import convert_to_forest, list_levels


@dataclass(frozen=True)
class TreePaths:
    graph: TracedGraph
    node: pb.NodeProto
    table: NodeTable
    forest: Forest
    weight_nodes: Ints
    """[weight of `table`]: its leaf in `forest`."""
    levels: list[tuple[Ints, Ints]]
    column_supports: Ints
    """[input column]: the set of features that it depends on."""

    @classmethod
    def from_node(cls, graph: TracedGraph, node: pb.NodeProto, column_supports: Ints) -> TreePaths:
        """Raise SynergyError unless the operator's output is the sum of its trees."""
        table = read_node_table(node)
        forest, node_index = convert_to_forest(table)
        return cls(graph, node, table, forest, node_index[table.weight_leaf], list_levels(forest), column_supports)

    @property
    def width(self) -> int:
        return int(self.table.output_matrix.shape[1])

    @property
    def split_columns(self) -> Ints:
        return self.forest.split_features.source_columns[self.forest.split_feature_index]

    def compute_leaf_values(self, column_weights: Floats) -> Floats:
        """Return [node]: its contribution to the operator's output @ `column_weights`."""
        weights = self.table.weights * (self.table.output_matrix @ column_weights)[self.table.weight_sum]
        return np.bincount(self.weight_nodes, weights, len(self.forest.values)).astype(float)

    def find_effective_splits(self, column: int) -> Bools:
        """Return [split]: whether the leaves below it differ in the output `column`."""
        # With two labels, onnxruntime may compute either column from the other.
        is_binary = self.width == 2 and self.node.op_type.endswith("Classifier")
        is_effective = np.zeros(self.forest.split_count, bool)
        for output in range(2) if is_binary else [column]:
            values = self.compute_leaf_values(np.eye(1, self.width, output)[0])
            for nodes, _ in reversed(self.levels):
                splits = nodes[nodes < self.forest.split_count]
                first, second = values[self.forest.children[splits]].T
                values[splits] = np.where(first == second, first, np.nan)
            is_effective |= np.isnan(values[: self.forest.split_count])
        return is_effective

    def find_support(self, column: int, sets: FeatureSets) -> int:
        return sets.merge_all(self.column_supports[np.unique(self.split_columns[self.find_effective_splits(column)])])

    def iter_paths(self, is_effective: Bools) -> Iterator[tuple[Ints, Ints]]:
        """Yield the effective splits at each depth, and [split, depth]: the feature sets from the root down to it.

        A set that occurs earlier on the path is EMPTY. A shared node appears once for each path to it.
        """
        is_effective = np.pad(is_effective, (0, len(self.forest.values) - len(is_effective)))
        supports = self.column_supports[self.split_columns]
        nodes, paths = self.forest.roots, np.empty((len(self.forest.roots), 0), np.int32)
        while (is_selected := is_effective[nodes]).any():
            nodes, paths = nodes[is_selected], paths[is_selected]
            is_repeated = (paths == supports[nodes, None]).any(axis=1)
            paths = np.column_stack([paths, np.where(is_repeated, EMPTY, supports[nodes]).astype(np.int32)])
            yield nodes, paths
            nodes, paths = self.forest.children[nodes].ravel(), paths.repeat(2, axis=0)

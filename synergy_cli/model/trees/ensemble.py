"""A graph decomposed into preprocessing, the trees that read its columns, and an affine tail."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, Tensors, flatten_rows, take_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.forest import Forest
from synergy_cli.model.analysis import rounding_noise
from synergy_cli.model.batching import run_unbatched
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.session import Session, open_subgraph
from synergy_cli.model.structure.element_features import trace_features
from synergy_cli.model.trees.affine_tail import find_summed_operators
from synergy_cli.model.trees.leaf_functions import fold_leaf_functions
from synergy_cli.model.trees.operators import NodeMode, NodeTable, concatenate_tables, read_node_table
from synergy_cli.model.trees.splits import convert_to_forest, list_levels

SLOPE_STEP = 2.0**40
"""The input that measures the tail's coefficients. It is large so that the tail's constants round to zero."""
THRESHOLD_INPUT_COUNT = 128
STAGE_COUNT = 32


class TreeEnsemble:
    """The trees of a graph with one output, validated against onnxruntime. Its raw scores are

    offset + leaf_sums @ coefficients.
    """

    def __init__(self, proto: pb.ModelProto, session: Session, validation_inputs: Tensors) -> None:
        self.proto, self.session = proto if session.is_unbatched else fold_leaf_functions(proto), session
        self.operators = find_summed_operators(self.proto, proto.graph.output[0].name)
        self.input_names = list(dict.fromkeys(node.input[0] for node in self.operators))
        tables = [read_node_table(node) for node in self.operators]
        self._example_row = take_rows(run_unbatched(session, take_rows(validation_inputs, slice(3)))[0], slice(1))
        self._preprocessing: Session | None = None
        if not set(self.input_names) <= {item.name for item in session.inputs}:
            self._preprocessing = open_subgraph(proto, self.input_names, is_unbatched=session.is_unbatched)
        self._example_inputs = self._compute_tree_inputs(self._example_row)
        column_offsets = np.cumsum([0, *(tensor.shape[1] for tensor in self._example_inputs.values())])
        input_indices = [self.input_names.index(node.input[0]) for node in self.operators]
        nodes = concatenate_tables(tables, column_offsets[input_indices].tolist())

        self._forest, node_index = convert_to_forest(nodes)
        self._node_trees = _find_node_trees(self._forest)
        leaves = node_index[nodes.weight_leaf]
        leaf_order = np.argsort(leaves, kind="stable")
        self._leaf_weights = leaves[leaf_order], nodes.weight_sum[leaf_order], nodes.weights[leaf_order]
        self._weight_offsets = np.cumsum(np.bincount(leaves + 1, minlength=len(self._forest.values) + 1))
        self._by_sum = np.argsort(self._leaf_weights[1], kind="stable")
        self._sum_offsets = np.cumsum(np.bincount(nodes.weight_sum + 1, minlength=len(nodes.output_matrix) + 1))
        self.coefficients = self._apply_tail(nodes.output_matrix, tables)
        """[sum, raw column]"""
        self.used_columns: Ints = np.unique(self._forest.split_features.source_columns)
        """The columns that some split reads."""
        self._rtol = rounding_noise.find_machine_epsilon(proto) * (8 + len(nodes.roots) / 2)
        self._calibrate_and_validate(nodes)

    def build_forest(self, sum_weights: Floats) -> Forest:
        """Return the forest that computes leaf_sums @ `sum_weights`, without the trees that contribute 0.

        Its time follows that forest's size, so the forests of all classes together take linear time.
        """
        ranges = (slice(*self._sum_offsets[index : index + 2]) for index in np.flatnonzero(sum_weights))
        entries = np.concatenate([self._by_sum[:0], *(self._by_sum[entry_range] for entry_range in ranges)])
        leaves, sum_indices, weights = self._leaf_weights
        leaf: Ints = leaves[entries]
        weight: Floats = weights[entries] * sum_weights[sum_indices[entries]] * (leaf >= self._forest.split_count)
        forest = self._forest
        if self._node_trees is not None:
            is_used = (weight != 0) & (self._node_trees[leaf] >= 0)
            leaf, weight = leaf[is_used], weight[is_used]
            if len(trees := np.unique(self._node_trees[leaf])) < len(forest.roots):
                forest, nodes = forest.select_trees(trees)
                leaf = np.searchsorted(nodes, leaf)
        return replace(forest, values=np.bincount(leaf, weight, len(forest.values)).astype(float))

    def compute_columns(self, tensors: Tensors) -> Floats:
        """Return [row, column]: the inputs of the trees for the model inputs `tensors`."""
        return _concatenate_columns(self._compute_tree_inputs(tensors))

    def trace_column_features(self, feature_index: Mapping[str, Ints]) -> Ints:
        """Return [column]: the feature that it is computed from, FIXED, or MIXED."""
        return np.concatenate(trace_features(self.proto, self.input_names, self._example_row, feature_index))

    def matches_runtime(self, columns: Floats, raw: Array) -> Bools:
        """Return [row]: whether the parsed trees give the scores `raw` on `columns`, up to rounding."""
        tree_scores = self._compute_running_sums(columns, 1)[:, -1] @ self.coefficients
        tolerance = self._rtol * (self.magnitude + abs(tree_scores))
        with np.errstate(invalid="ignore"):
            return np.asarray((abs(raw - self.offset - tree_scores) <= tolerance).all(axis=1))

    def _compute_running_sums(self, columns: Floats, stage_count: int) -> Floats:
        """Return [row, stage, sum]: the cumulative leaf sums after each of `stage_count` equal ranges of trees."""
        _, sum_index, weight = self._leaf_weights
        sums, tree_count = np.zeros((len(columns), stage_count, len(self.coefficients))), len(self._forest.roots)
        for rows, leaf_ids in self._forest.iter_leaf_ids(columns):
            start, stop = self._weight_offsets.take(leaf_ids.ravel()), self._weight_offsets.take(leaf_ids.ravel() + 1)
            leaf_index = np.arange(leaf_ids.size).repeat(stop - start)
            weight_index = np.arange(len(leaf_index)) + (stop - np.cumsum(stop - start))[leaf_index]
            flat_index = leaf_index * stage_count // tree_count * len(self.coefficients) + sum_index[weight_index]
            np.add.at(sums[rows].reshape(-1), flat_index, weight[weight_index])
        return sums.cumsum(axis=1)

    def _compute_tree_inputs(self, tensors: Tensors) -> Tensors:
        if self._preprocessing is None:
            return {name: flatten_rows(tensors[name]) for name in self.input_names}
        return dict(zip(self.input_names, self._preprocessing.run(tensors), strict=True))

    def _apply_tail(self, output_matrix: Floats, tables: list[NodeTable]) -> Floats:
        """Return `output_matrix` [sum, output column of the operators] times the tail's Jacobian."""
        widths = [table.output_matrix.shape[1] for table in tables]
        if self.proto.graph.output[0].name == self.operators[0].output[-1]:
            return output_matrix
        dtypes = {
            node.output[-1]: self._example_inputs[node.input[0]].dtype
            if node.op_type == "TreeEnsemble"
            else np.dtype("f4")
            for node in self.operators
        }
        tail = open_subgraph(self.proto, new_inputs=dtypes, is_unbatched=True)
        steps = np.split(SLOPE_STEP * np.eye(sum(widths) + 1, sum(widths)), np.cumsum(widths)[:-1], axis=1)
        outputs = tail.run({name: step.astype(dtypes[name]) for name, step in zip(dtypes, steps, strict=True)})[0]
        jacobian: Floats = (outputs[:-1].astype(float) - outputs[-1]) / SLOPE_STEP
        coefficients = np.zeros((len(output_matrix), jacobian.shape[1]))
        for sum_index, column in np.argwhere(output_matrix):  # a dense product would be cubic in the class count
            coefficients[sum_index] += output_matrix[sum_index, column] * jacobian[column]
        return coefficients

    def _calibrate_and_validate(self, nodes: NodeTable) -> None:
        """Measure `offset`, which exporters encode in many ways, and compare with onnxruntime near the thresholds."""
        inputs = _sample_threshold_inputs(nodes, self._example_inputs)
        session = self.session
        if self._preprocessing is not None or len(session.inputs) > len(self.input_names):
            dtypes = {name: tensor.dtype for name, tensor in inputs.items()}
            session = open_subgraph(session.proto, new_inputs=dtypes, is_unbatched=True)
        raw, columns = session.run(inputs)[0], _concatenate_columns(inputs)
        running_sums = self._compute_running_sums(columns, STAGE_COUNT)
        self.offset: Floats = (raw - running_sums[:, -1] @ self.coefficients).mean(axis=0)
        # Trees may cancel, so the partial sums that were rounded can be far larger than the final sum.
        peak_sums = np.sqrt((running_sums**2).max(axis=1).mean(axis=0))
        self.magnitude: Floats = abs(self.offset) + peak_sums @ abs(self.coefficients)
        """[raw column]: the typical magnitude of the values that the model rounds."""
        if mismatch_count := np.count_nonzero(~self.matches_runtime(columns, raw)):
            raise SynergyError(
                f"The parsed trees differ from onnxruntime near their thresholds ({mismatch_count} of {len(raw)} rows)."
            )


def _find_node_trees(forest: Forest) -> Ints | None:
    """Return [node]: its tree, or −1 if no path reaches it. Return None if trees share nodes with each other."""
    levels, node_trees = list_levels(forest), np.full(len(forest.values), -1, np.int32)
    for nodes, trees in levels:
        node_trees[nodes] = trees
    return node_trees if all((node_trees[nodes] == trees).all() for nodes, trees in levels) else None


def _concatenate_columns(tensors: Tensors) -> Floats:
    # onnxruntime compares integers as float32.
    converted = [tensor.astype(np.float32) if tensor.dtype.kind in "iu" else tensor for tensor in tensors.values()]
    return np.concatenate(converted, axis=1, dtype=float)


def _sample_threshold_inputs(nodes: NodeTable, example_inputs: Tensors) -> Tensors:
    """Sample rows that each follow a random path, with every column on it at or adjacent to the threshold."""
    rng = np.random.default_rng(0)
    columns = np.tile(_concatenate_columns(example_inputs), (THRESHOLD_INPUT_COUNT, 1))
    splits = np.flatnonzero(nodes.mode != NodeMode.LEAF)
    threshold = nodes.threshold.copy()
    for node, members in nodes.members.items():
        threshold[node] = rng.choice(members) if len(members) else 0
    if len(splits):
        random_splits = rng.choice(splits, (THRESHOLD_INPUT_COUNT, min(4 * columns.shape[1], 1024)))
        np.put_along_axis(columns, nodes.column[random_splits], threshold[random_splits], axis=1)
    row, current_node = np.arange(THRESHOLD_INPUT_COUNT), rng.choice(nodes.roots, THRESHOLD_INPUT_COUNT)
    while (is_split := nodes.mode[current_node] != NodeMode.LEAF).any():
        row, current_node = row[is_split], current_node[is_split]
        columns[row, nodes.column[current_node]] = threshold[current_node]
        is_true = rng.random(len(current_node)) < 0.5
        current_node = np.where(is_true, nodes.if_true[current_node], nodes.if_false[current_node])
    inputs = {}
    starts = np.cumsum([tensor.shape[1] for tensor in example_inputs.values()])[:-1]
    for (name, tensor), values in zip(example_inputs.items(), np.split(columns, starts, axis=1), strict=True):
        direction = rng.integers(-1, 2, values.shape)
        with np.errstate(all="ignore"):
            if tensor.dtype.kind == "f":
                values = values.astype(tensor.dtype)
                limit = (direction * np.inf).astype(values.dtype)
                np.nextafter(values, limit, out=values, where=(direction != 0) & np.isfinite(values))
                values[rng.random(values.shape) < 0.03] = np.nan
            else:
                values = np.nan_to_num(values).clip(-(2**30), 2**30).round() + direction
        inputs[name] = values.astype(tensor.dtype)
    return inputs

"""Pairs of inputs that lie on both sides of two splits of one tree path."""

from collections import defaultdict

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, Tensors
from synergy_cli.model.structure.candidates import CandidatePool, evaluate_valid_points
from synergy_cli.model.structure.element_features import trace_features
from synergy_cli.model.structure.tree_paths import TreePaths

BISECTION_STEPS = 64
MAX_MAGNITUDE = 1e30


class ThresholdSearch:
    """Inverts the preprocessing numerically, so thresholds on scaled, imputed or encoded columns are reached too."""

    def __init__(self, trees: TreePaths, pool: CandidatePool, rng: np.random.Generator) -> None:
        self.trees, self.pool, self.rng = trees, pool, rng
        row = pool.to_model_inputs(pool.build_points(np.zeros((1, len(pool.variables)), int)))
        [variables] = trace_features(trees.graph.proto, trees.node.input[:1], row, pool.split_elements(pool.variables))
        self.column_variables, self.split_variables = variables, variables[trees.split_columns]
        """Negative where the column is not computed from one variable."""

    def choose_points(self, feature: int, partners: Ints, count: int) -> tuple[Ints, Ints]:
        """Return the pool's choices for up to `count` rows, and for their baselines."""
        paths = self._sample_paths(feature, partners, count)
        splits = np.unique(np.concatenate([np.zeros(0, int), *(path for path, _ in paths)]))
        self._add_threshold_values(splits)
        sides = dict(
            zip(
                splits.tolist(),
                self._find_sides(self.pool.values, np.arange(len(self.pool)), splits[:, None]),
                strict=True,
            )
        )
        choices = np.zeros((2, len(paths), len(self.pool.variables)), int)
        for index, (path, first) in enumerate(paths):
            choices[:, index] = self._choose_values(path, first, sides)
        return choices[0], choices[1]

    def _sample_paths(self, feature: int, partners: Ints, count: int) -> list[tuple[Ints, int]]:
        """Return paths from a root whose last split and another one, of the returned depth, read the two features."""
        forest, features = self.trees.forest, self.pool.features[self.split_variables]
        roles = np.where(self.split_variables < 0, 0, (features == feature) + 2 * np.isin(features, partners))
        levels, paths = [], forest.roots[:, None]
        while len(paths := paths[paths[:, -1] < forest.split_count]):
            matches = paths[(roles[paths] + roles[paths[:, -1:]] == 3).any(axis=1)]
            levels += list(self.rng.permutation(matches)[:count])
            paths = np.column_stack([paths.repeat(2, axis=0), forest.children[paths[:, -1]].ravel()])
        sample = [levels[index] for index in self.rng.permutation(len(levels))[:count]]
        return [(path, int(self.rng.choice(np.flatnonzero(roles[path] + roles[path[-1]] == 3)))) for path in sample]

    def _choose_values(self, path: Ints, first: int, sides: dict[int, Bools]) -> Ints:
        """Return [2, element]: a row that follows `path`, and one that leaves it at `first` and at its last split."""
        choices, variables = np.zeros((2, len(self.pool.variables)), int), self.split_variables[path]
        is_above = np.append(self.trees.forest.children[path[:-1], 1] == path[1:], self.rng.random() < 0.5)
        is_followed = np.array([sides[split] for split in path.tolist()]) == is_above[:, None]
        # The earlier rows of the pool are preferred, but not always, as the synergy also depends on other splits.
        penalties = np.linspace(0.01, 0.99, len(self.pool)) * self.rng.random(len(self.pool)) ** self.rng.integers(2)
        for variable in np.unique(variables[variables >= 0]).tolist():
            choices[:, variable] = (is_followed[variables == variable].sum(axis=0) - penalties).argmax()
        for depth in (first, len(path) - 1):
            is_earlier = (variables == variables[depth]) & (np.arange(len(path)) < depth)
            choices[1, variables[depth]] = (
                is_followed[is_earlier].sum(axis=0) + ~is_followed[depth] - penalties
            ).argmax()
        return choices

    def _add_threshold_values(self, splits: Ints) -> None:
        """Add the inputs on both sides of each split, by bisection. All elements share each run of the graph."""
        pool, forest = self.pool, self.trees.forest
        splits = splits[(self.split_variables[splits] >= 0) & pool.is_numeric[self.split_variables[splits]]]
        by_element = defaultdict[int, list[int]](list)
        for index, element in enumerate(self.split_variables[splits].tolist()):
            by_element[element].append(index)
        slots = np.zeros(len(splits), int)
        for indices in by_element.values():
            slots[indices] = np.arange(len(indices))

        def find_sides(positions: Floats) -> Bools:
            rows = pool.build_rows({element: np.sinh(positions[indices]) for element, indices in by_element.items()})
            return self._find_sides(rows, slots, splits)

        low, high = np.outer([-1, 1], np.full(len(splits), np.arcsinh(MAX_MAGNITUDE)))
        low_sides = find_sides(low)
        is_bracketed = low_sides != find_sides(high)
        for _ in range(BISECTION_STEPS):
            middle = (low + high) / 2
            is_low = find_sides(middle) == low_sides
            low, high = np.where(is_low, middle, low), np.where(is_low, high, middle)
        ends = np.where(is_bracketed, np.sinh([low, high]), 0)
        values = {element: list(ends[:, indices].ravel()) for element, indices in by_element.items()}
        for categories in forest.split_features.categories:
            if (element := int(self.column_variables[categories.column])) in values:
                values[element] += [*categories.values, categories.values.max(initial=0) + 1]
        pool.add_values(values)

    def _find_sides(self, points: Tensors, indices: Ints, splits: Ints) -> Bools:
        """Return whether the `points` at `indices` go to the second child of `splits`. The two arrays broadcast."""
        forest, width = self.trees.forest, len(self.column_variables)

        def compute_columns(valid: Tensors) -> Array:
            return self.trees.graph.compute_tensors((self.trees.node.input[0],), self.pool.to_model_inputs(valid))[0][
                :, :width
            ]

        split_values = forest.split_features(evaluate_valid_points(compute_columns, points, width))
        return split_values[indices, forest.split_feature_index[splits]] > forest.threshold[splits]

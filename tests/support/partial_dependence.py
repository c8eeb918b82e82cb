"""The decomposition's definitions, applied by brute force."""

from functools import cache
from itertools import combinations

import numpy as np
import onnxruntime


def load_predictor(path):
    """Return the function [point, column] → [point, output column] of plain onnxruntime."""
    session = onnxruntime.InferenceSession(path)
    return lambda points: session.run(None, {"x": points})[-1].astype(float).reshape(len(points), -1)


class BruteForce:
    """`predict` gives [point] or [point, target]. `groups` lists each feature's columns."""

    def __init__(self, predict, rows, background=None, groups=None):
        self.predict, self.rows, self.background = predict, rows, rows if background is None else background
        self.groups = groups or [[column] for column in range(rows.shape[1])]
        self.features = tuple(range(len(self.groups)))
        self.scores = predict(rows).reshape(len(rows), -1)
        self.compute_dependence = cache(self.compute_dependence)

    def compute_dependence(self, features):
        """Return [row, target]: the centered partial dependence. A column in no group always keeps the row's value."""
        replaced = [column for feature in self.features if feature not in features for column in self.groups[feature]]
        points = np.repeat(self.rows[:, None], len(self.background), axis=1)
        points[..., replaced] = self.background[:, replaced]
        means = self.predict(points.reshape(-1, points.shape[-1])).reshape(*points.shape[:2], -1).mean(axis=1)
        return means - means.mean(axis=0)

    def compute_component(self, features):
        subsets = (subset for size in range(len(features) + 1) for subset in combinations(features, size))
        return sum((-1) ** (len(features) - len(subset)) * self.compute_dependence(subset) for subset in subsets)

    def compute_unexplained(self, order):
        """Return the centered scores less all components up to `order`."""
        subsets = (subset for size in range(order + 1) for subset in combinations(self.features, size))
        return self.scores - self.scores.mean(axis=0) - sum(map(self.compute_component, subsets))

    def compute_share(self, values):
        return values.var(axis=0).sum() / self.scores.var(axis=0).sum()

    def compute_feature_h2(self, feature):
        others = tuple(other for other in self.features if other != feature)
        dependences = [self.compute_dependence(features) for features in ((feature,), others, ())]
        return self.compute_share(self.scores - dependences[0] - dependences[1] + dependences[2])

    def assert_matches(self, result, atol=1e-6):
        names = [entry["name"] for entry in result["features"]]
        assert abs(result["h2_total"] - self.compute_share(self.compute_unexplained(1))) <= atol
        for feature, entry in enumerate(result["features"]):
            assert abs(entry["h2"] - self.compute_feature_h2(feature)) <= atol
            assert abs(entry["variance_share"] - self.compute_share(self.compute_component((feature,)))) <= atol
        entries = {tuple(map(names.index, entry["features"])): entry for entry in result["sets"]}
        for size in range(2, len(result["orders"]) + 1):
            for features in combinations(self.features, size):
                share = self.compute_share(self.compute_component(features))
                assert abs(entries.get(features, {}).get("variance_share", 0) - share) <= atol
                if share > 1e-4:
                    h2 = share / self.compute_share(self.compute_dependence(features) - self.compute_dependence(()))
                    assert abs(entries[features]["h2"] - h2) <= 100 * atol * max(h2, 1)

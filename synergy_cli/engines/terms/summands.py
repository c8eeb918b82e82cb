"""The summands of additive forms, as dense arrays."""

import numpy as np

from synergy_cli.core.arrays import Floats, Ints, Tensors
from synergy_cli.core.inputs import FIXED
from synergy_cli.model.structure.terms import AdditiveForms


class SummandIndex:
    def __init__(self, forms: AdditiveForms, features: Ints) -> None:
        """`features` broadcasts to [player, term], and includes all features of each term."""
        self.forms, term_count = forms, len(forms.bias)
        features = np.vstack([np.full(term_count, FIXED), np.broadcast_to(features, (len(features), term_count))])
        stride = int(features.max()) + 2
        keys = forms.summand_terms.astype(np.int64) * stride + forms.summand_features
        requested_keys = np.arange(term_count) * stride + features
        indices = np.searchsorted(keys, requested_keys)
        self.indices = np.where(keys.take(indices, mode="clip") == requested_keys, indices, len(keys))
        """[FIXED and each player, term]: its summand, or the summand count if the term has none."""

    def compute_summands(self, tensors: Tensors) -> tuple[Floats, Floats]:
        """Model inputs → the forms [row, term], and the players' summands [row, player, term]."""
        summands = self.forms.compute_summands(tensors)
        dense = np.hstack([summands, np.zeros((len(summands), 1))]).take(self.indices, axis=1)
        return self.forms.bias + dense.sum(axis=1), dense[:, 1:]

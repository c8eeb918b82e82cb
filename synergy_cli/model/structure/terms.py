"""The result of the analysis: score = offset + Σ weight · term.

Terms of one kind are stored together, as arrays with an axis [term]. A target is an index in `Model.columns`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from synergy_cli.core.arrays import Floats, Ints, Tensors, count_rows
from synergy_cli.model.structure.interactions import Interactions
from synergy_cli.model.structure.tensor_elements import TensorElements
from synergy_cli.model.structure.tree_paths import TreePaths


@dataclass(frozen=True)
class Terms(ABC):
    kind: ClassVar[str]
    features: tuple[Ints, ...]
    """[term]: the features that it depends on, ascending. It may also read FIXED elements."""
    orders: Ints
    """[term]: none of its synergies has more features."""
    weights: Floats
    """[term, target]"""

    def __len__(self) -> int:
        return len(self.weights)

    @abstractmethod
    def compute_values(self, tensors: Tensors) -> Floats:
        """Model inputs → [row, term], without the weights."""

    def compute_scores(self, tensors: Tensors, targets: Sequence[int]) -> Floats:
        """Model inputs → [row, target]: the weighted sum of the terms."""
        scores: Floats = self.compute_values(tensors) @ self.weights[:, targets]
        return scores

    def select_terms(self, terms: Ints) -> Self:
        """Return only the terms with the ascending indices `terms`."""
        features = tuple(self.features[term] for term in terms.tolist())
        return replace(self, features=features, orders=self.orders[terms], weights=self.weights[terms])


@dataclass(frozen=True)
class ElementTerms(Terms):
    """Each term is an element of a tensor of the graph. One run of the graph evaluates them all."""

    elements: TensorElements

    def compute_values(self, tensors: Tensors) -> Floats:
        return self.elements.compute_values(tensors)

    def select_terms(self, terms: Ints) -> Self:
        return replace(super().select_terms(terms), elements=self.elements.select_scalars(terms))


@dataclass(frozen=True)
class AdditiveTerms(ElementTerms):
    """Each depends on one feature, or on none. A feature may have many terms."""

    kind = "additive"


@dataclass(frozen=True)
class TreeTerms(ElementTerms):
    """Each is an output column of a tree operator, whose splits each read at most one feature."""

    kind = "trees"


@dataclass(frozen=True)
class OpaqueTerms(ElementTerms):
    kind = "opaque"


@dataclass(frozen=True)
class ModelTerms(Terms):
    """The whole model, as one term for each target. It stands for a graph that is not analyzed."""

    kind = "opaque"
    score: Callable[[Tensors, Sequence[int]], Floats]
    targets: Ints
    """[term]"""

    def compute_values(self, tensors: Tensors) -> Floats:
        return self.score(tensors, self.targets.tolist())

    def select_terms(self, terms: Ints) -> Self:
        return replace(super().select_terms(terms), targets=self.targets[terms])


@dataclass(frozen=True)
class AdditiveForms:
    """For each term, bias + Σ coefficient · column. Each column depends on at most one feature.

    The entries of that sum are sorted by term, then by feature. Those of one term and feature are a *summand*.
    """

    columns: TensorElements
    """[entry]"""
    bias: Floats
    """[term]"""
    entry_terms: Ints
    entry_features: Ints
    """FIXED for a column that depends on no feature."""
    coefficients: Floats

    @cached_property
    def summand_starts(self) -> Ints:
        """[summand]: its first entry."""
        return np.flatnonzero(np.diff(self.entry_terms, prepend=-1) | np.diff(self.entry_features, prepend=-1))

    @cached_property
    def summand_terms(self) -> Ints:
        return self.entry_terms[self.summand_starts]

    @cached_property
    def summand_features(self) -> Ints:
        return self.entry_features[self.summand_starts]

    def compute_summands(self, tensors: Tensors) -> Floats:
        """Model inputs → [row, summand]."""
        entries = self.columns.compute_values(tensors)
        entries *= self.coefficients
        if len(self.summand_starts) < len(self.coefficients):
            return np.add.reduceat(entries, self.summand_starts, axis=1)
        return entries

    def compute_values(self, tensors: Tensors) -> Floats:
        """Model inputs → [row, term]."""
        term_starts = np.searchsorted(self.summand_terms, np.arange(len(self.bias)))
        return self.bias + np.add.reduceat(self.compute_summands(tensors), term_starts, axis=1)

    def select_terms(self, terms: Ints) -> AdditiveForms:
        is_selected = np.isin(self.entry_terms, terms)
        columns, entry_terms = (
            self.columns.select_scalars(is_selected),
            np.searchsorted(terms, self.entry_terms[is_selected]),
        )
        features, coefficients = self.entry_features[is_selected], self.coefficients[is_selected]
        return AdditiveForms(columns, self.bias[terms], entry_terms, features, coefficients)


@dataclass(frozen=True)
class FormTerms(Terms):
    """Each term is a function of one additive form."""

    forms: AdditiveForms

    @abstractmethod
    def apply_activation(self, arguments: Floats) -> Floats:
        """The values of the forms [point, term] → those of the terms [point, term]."""

    def compute_values(self, tensors: Tensors) -> Floats:
        return self.apply_activation(self.forms.compute_values(tensors))

    def select_terms(self, terms: Ints) -> Self:
        return replace(super().select_terms(terms), forms=self.forms.select_terms(terms))


@dataclass(frozen=True)
class ProductTerms(FormTerms):
    """exp(form), which is a product with one factor for each feature: an RBF kernel, or a GLM's log link."""

    kind = "product"

    def apply_activation(self, arguments: Floats) -> Floats:
        return np.exp(arguments)


@dataclass(frozen=True)
class AffineTerms(FormTerms):
    """Any other function of one form: a hidden unit, or a logistic model's probability."""

    kind = "affine"
    activation: Callable[[Floats, Ints], Floats]
    """(arguments [point, term], `units`) → [point, term], in float64. Units may differ, as those of a PRelu do."""
    units: Ints
    """[term]"""
    is_smooth: bool
    """Whether the activation is analytic. Otherwise it may have kinks. It never has a jump."""

    def apply_activation(self, arguments: Floats) -> Floats:
        return self.activation(arguments, self.units)

    def select_terms(self, terms: Ints) -> Self:
        return replace(super().select_terms(terms), units=self.units[terms])


@dataclass(frozen=True)
class Structure:
    offset: Floats
    """[target]"""
    terms: tuple[Terms, ...]
    """A kind may occur several times, such as once for each hidden layer of a blend."""
    find_interactions: Callable[[Sequence[int]], Interactions]
    """Targets → what holds for all of them. Trees are judged by their paths, and products by their factors."""
    trees: tuple[TreePaths, ...] = ()
    """All tree operators that read several features, also those inside other terms."""

    def compute_sums(self, tensors: Tensors, targets: Sequence[int]) -> tuple[Floats, Floats]:
        """Return the scores [row, target], and the root of the sum of the terms' squares, as the model rounds each."""
        sums = np.tile(self.offset[list(targets)], (count_rows(tensors), 1))
        squares = sums**2
        for terms in self.terms:
            values, weights = terms.compute_values(tensors), terms.weights[:, targets]
            sums += values @ weights
            squares += values**2 @ weights**2
        return sums, np.sqrt(squares)

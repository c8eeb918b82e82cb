"""Classification of the atoms of the scores' forms into terms."""

from collections.abc import Iterator

import numpy as np

from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.model.structure.affine_forms import AffineForms
from synergy_cli.model.structure.atoms import Activation, AtomTable
from synergy_cli.model.structure.kernels import compute_exponential
from synergy_cli.model.structure.tensor_elements import TracedGraph
from synergy_cli.model.structure.terms import (
    AdditiveForms,
    AdditiveTerms,
    AffineTerms,
    ElementTerms,
    OpaqueTerms,
    ProductTerms,
    Terms,
    TreeTerms,
)

ELEMENT_KINDS: tuple[type[ElementTerms], ...] = (AdditiveTerms, TreeTerms, OpaqueTerms)
ADDITIVE, TREES, OPAQUE, FORM = range(4)


def extract_terms(table: AtomTable, scores: AffineForms, graph: TracedGraph) -> tuple[Floats, list[Terms]]:
    """Return the offset [target] and the terms of `scores`, which has one form for each target."""
    atoms, inverse = np.unique(scores.atoms, return_inverse=True)
    weights, offset = np.zeros((len(atoms), len(scores))), scores.constants.copy()
    weights[inverse, scores.entry_forms] = scores.coefficients
    kinds, terms = np.where(table.is_column(atoms), ADDITIVE, OPAQUE), list[Terms]()
    composites = np.flatnonzero(kinds == OPAQUE)
    for block, positions, units in table.iter_blocks(atoms[composites]):
        positions = composites[positions]
        if block.trees:
            if (block.trees.column_supports[block.trees.split_columns] < table.sets.feature_count).all():
                kinds[positions] = TREES
        elif activation := block.activation:
            arguments = activation.arguments.take_forms(units)
            # An atom has more features than its argument if it turns their NaN into a number.
            is_form = table.is_additive(arguments) & (
                table.find_supports(arguments) == table.supports[atoms[positions]]
            )
            kinds[positions[is_form]] = FORM
            if (is_constant := is_form & (arguments.lengths == 0)).any():
                values = activation.function(arguments.constants[None, is_constant], units[is_constant])
                offset += values[0] @ weights[positions[is_constant]]
            if len(selected := positions[is_form & ~is_constant]):
                form_units = units[is_form & ~is_constant]
                terms.append(
                    _create_form_terms(table, atoms[selected], weights[selected], activation, form_units, graph)
                )
    return offset, [*_iter_element_terms(table, atoms, weights, kinds, graph), *terms]


def _iter_element_terms(
    table: AtomTable, atoms: Ints, weights: Floats, kinds: Ints, graph: TracedGraph
) -> Iterator[ElementTerms]:
    for kind, terms_class in enumerate(ELEMENT_KINDS):
        if len(selected := atoms[kinds == kind]):
            elements = table.get_elements(selected, graph)
            yield terms_class(
                list_features(table, table.supports[selected]), table.orders[selected], weights[kinds == kind], elements
            )


def _create_form_terms(
    table: AtomTable, atoms: Ints, weights: Floats, activation: Activation, units: Ints, graph: TracedGraph
) -> Terms:
    arguments = activation.arguments.take_forms(units)
    entry_terms, features = arguments.entry_forms, table.supports[arguments.atoms]
    order = np.argsort(entry_terms * (table.sets.feature_count + 1) + features, kind="stable")
    columns = table.get_elements(arguments.atoms[order], graph)
    forms = AdditiveForms(columns, arguments.constants, entry_terms, features[order], arguments.coefficients[order])
    common = list_features(table, table.supports[atoms]), table.orders[atoms], weights, forms
    if activation.function is compute_exponential:
        return ProductTerms(*common)
    return AffineTerms(*common, activation.function, units, activation.is_smooth)


def list_features(table: AtomTable, supports: Ints) -> tuple[Ints, ...]:
    members = {support: table.sets.get_members(support) for support in set(supports.tolist())}
    return tuple(members[support] for support in supports.tolist())

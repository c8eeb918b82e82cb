"""Squared distances that an exporter clamps at 0, or takes the root of and squares again."""

import numpy as np

from synergy_cli.model.graph.protos import pb
from synergy_cli.model.structure.affine_forms import AffineForms
from synergy_cli.model.structure.atoms import AtomTable
from synergy_cli.model.structure.tracing import Trace

MAX_CLAMP = 1e-12
"""A lower limit up to this only keeps the gradient of a root finite."""
RTOL = 1e-6
"""A distance's constant, the squared norm of its center, is rounded."""


def is_square(node: pb.NodeProto, trace: Trace) -> bool:
    if node.op_type == "Pow":
        power = trace.get_constant(node, 1)
        return power is not None and bool((power == 2).all()) and _keeps_shape(node, trace)
    return node.op_type == "Mul" and node.input[0] == node.input[1]


def is_clamp_at_zero(node: pb.NodeProto, trace: Trace) -> bool:
    if node.op_type not in ("Clip", "Max") or any(node.input[2:]):
        return node.op_type == "Relu"
    limit = trace.get_constant(node, 1)
    return limit is not None and bool((limit <= MAX_CLAMP).all()) and _keeps_shape(node, trace)


def _keeps_shape(node: pb.NodeProto, trace: Trace) -> bool:
    return trace.get_value(node.input[0]).shape == trace.get_value(node.output[0]).shape


def is_nonnegative(forms: AffineForms, table: AtomTable) -> bool:
    """Return whether each form is a sum of parabolas, one in each of some atoms, whose minimum is not below 0."""
    if not any(block.squared for block in table.blocks):
        return False
    # Each entry is coefficient · (slope · variable + shift)^power.
    variables, slopes, shifts = forms.atoms.copy(), np.ones(len(forms.atoms)), np.zeros(len(forms.atoms))
    is_squared = np.zeros(len(forms.atoms), bool)
    for block, entries, units in table.iter_blocks(forms.atoms):
        if block.squared and (bases := block.squared.take_forms(units)).lengths.tolist() == [1] * len(units):
            variables[entries], slopes[entries], shifts[entries] = bases.atoms, bases.coefficients, bases.constants
            is_squared[entries] = True
    keys, parabolas = np.unique(forms.entry_forms << 32 | variables, return_inverse=True)
    quadratic = np.bincount(parabolas, forms.coefficients * slopes**2 * is_squared)
    linear = np.bincount(parabolas, forms.coefficients * np.where(is_squared, 2 * slopes * shifts, 1))
    if not (quadratic > 0).all():
        return False
    constants = forms.constants + np.bincount(forms.entry_forms, forms.coefficients * shifts**2, len(forms))
    depths = np.bincount(keys >> 32, linear**2 / (4 * quadratic), len(forms))
    return bool((depths <= constants + RTOL * abs(constants)).all())

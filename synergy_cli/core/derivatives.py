"""What a model offers to gradient methods: its smoothness, and graphs that give its derivatives."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints, Tensors


class Smoothness(IntEnum):
    """The smoothness class of a model along a path."""

    SMOOTH = 0
    UNKNOWN = 1
    KINKED = 2


@dataclass(frozen=True)
class ActivationPattern:
    """A model's piecewise units, such as ReLUs. Its gradient is smooth while their activation masks are constant."""

    read_masks: Callable[[Tensors], Floats]
    """Model inputs → [point, mask element]."""
    units: Ints
    """[mask element]: the unit that it belongs to. Earlier layers come first."""
    is_linear: bool
    """Whether the gradient is constant between kinks."""


@dataclass(frozen=True)
class Preactivations:
    """The arguments of all of a graph's operators that can make a smooth but steep transition."""

    read: Callable[[Tensors], list[Array]]
    """Model inputs → [point, unit] for each operator."""
    scales: tuple[float | None, ...]
    """[operator]: the half-width of its transition around 0, or None if it is singular at 0."""
    unit_count: int


@dataclass(frozen=True)
class ModelEvaluator:
    """The model in a form made for derivatives. It gives either scores or their exact gradient.

    Both take model inputs, and the activation masks [point, mask element] to use in place of their own, if any.
    """

    dtype: type[np.floating]
    """The float type of its computation."""
    activation_pattern: ActivationPattern | None
    predict: Callable[[Tensors], Floats]
    """Model inputs → [point, target], from the graph that gives the derivatives."""
    score: Callable[[Tensors, Floats | None], Floats] | None = None
    """→ [point, target]"""
    gradient: Callable[[Tensors, Floats | None], Tensors] | None = None
    """→ [point, target, element] for each input that holds floats."""

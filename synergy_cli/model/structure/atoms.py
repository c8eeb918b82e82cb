"""Atoms: the scalars that the analysis doesn't expand. Every element of a tensor is an affine form over them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints
from synergy_cli.model.structure.affine_forms import AffineForms
from synergy_cli.model.structure.feature_sets import FeatureSets
from synergy_cli.model.structure.tensor_elements import TensorElements, TracedGraph
from synergy_cli.model.structure.tree_paths import TreePaths


@dataclass(frozen=True)
class Activation:
    """Each atom of a block is a function of the form with the same index."""

    arguments: AffineForms
    function: Callable[[Floats, Ints], Floats]
    """(arguments [point, unit], [unit]: its index in the block) → [point, unit]"""
    is_smooth: bool = True


@dataclass(frozen=True)
class Factors:
    """Each atom of a block has only the interactions of its `operands`, and those of `left` with `right`."""

    operands: tuple[AffineForms, ...]
    left: Ints
    """[atom]: a feature set."""
    right: Ints


@dataclass(frozen=True)
class AtomBlock:
    """The atoms that one node creates."""

    tensor: str | None
    """Holds their values. None for atoms inside an operator, which have an `activation` with additive arguments."""
    indices: Ints | None = None
    """[atom]: its element of `tensor`. By default its index in the block."""
    centers: Floats | None = None
    """[atom], if it is (element − center)²."""
    squared: AffineForms | None = None
    """[atom], if it is the square of a form."""
    activation: Activation | None = None
    factors: Factors | None = None
    trees: TreePaths | None = None


class AtomTable:
    def __init__(self, feature_count: int) -> None:
        self.sets = FeatureSets(feature_count)
        self.blocks: list[AtomBlock] = []
        self.starts = [0]
        self._properties = np.empty((3, 1024), int)

    def __len__(self) -> int:
        return self.starts[-1]

    @property
    def supports(self) -> Ints:
        """[atom]: the set of features that it depends on."""
        return self._properties[0, : len(self)]

    @property
    def orders(self) -> Ints:
        """[atom]: none of its synergies has more features."""
        return self._properties[1, : len(self)]

    def add_block(self, block: AtomBlock, supports: Ints, orders: Array | int | None = None) -> AffineForms:
        """Add one atom for each of `supports`, and return their forms."""
        start, stop, sizes = len(self), len(self) + len(supports), self.sets.get_sizes(supports)
        if stop > self._properties.shape[1]:
            self._properties = np.pad(self._properties, [(0, 0), (0, stop)])
        is_composite = (sizes > 1) | (block.tensor is None)
        self._properties[:, start:stop] = supports, sizes if orders is None else np.minimum(orders, sizes), is_composite
        self.blocks.append(block)
        self.starts.append(stop)
        return AffineForms.from_atoms(np.arange(start, stop))

    def find_supports(self, forms: AffineForms) -> Ints:
        return self.sets.merge_segments(self.supports[forms.atoms], forms.starts)

    def is_column(self, atoms: Ints) -> Bools:
        """Return whether each is read from a tensor, and depends on at most one feature."""
        return self._properties[2, atoms] == 0

    def is_additive(self, forms: AffineForms) -> Bools:
        """Return [form]: whether all its atoms are columns."""
        is_additive: Bools = forms.find_maxima(self._properties[2]) == 0
        return is_additive

    def iter_blocks(self, atoms: Ints) -> Iterator[tuple[AtomBlock, Ints, Ints]]:
        """Yield each block that has some of `atoms`, their positions in `atoms`, and their indices in the block."""
        block_indices = np.searchsorted(self.starts, atoms, side="right") - 1
        order = np.argsort(block_indices, kind="stable")
        distinct, starts = np.unique(block_indices[order], return_index=True)
        for index, positions in zip(distinct.tolist(), np.split(order, starts[1:]), strict=False):
            yield self.blocks[index], positions, atoms[positions] - self.starts[index]

    def get_elements(self, atoms: Ints, graph: TracedGraph) -> TensorElements:
        names: dict[str, int] = {}
        tensor_indices, indices, centers = (
            np.empty(len(atoms), int),
            np.empty(len(atoms), int),
            np.full(len(atoms), np.nan),
        )
        for block, positions, units in self.iter_blocks(atoms):
            assert block.tensor is not None
            tensor_indices[positions] = names.setdefault(block.tensor, len(names))
            indices[positions] = units if block.indices is None else block.indices[units]
            if block.centers is not None:
                centers[positions] = block.centers[units]
        return TensorElements(graph, tuple(names), tensor_indices, indices, centers)

"""Abstract interpretation of a graph: each element of each tensor as an affine form over atoms.

It is conservative. An operator without a rule gives new atoms, which depend on all the features of its inputs.
"""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

import numpy as np

from synergy_cli.core.arrays import Array, Ints
from synergy_cli.core.errors import SynergyError
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.structure import dependencies, kernels, linear_maps, squares
from synergy_cli.model.structure.activations import SubgraphActivation
from synergy_cli.model.structure.affine_forms import MAX_ENTRIES, AffineForms, LinearMap
from synergy_cli.model.structure.atoms import Activation, AtomBlock, AtomTable, Factors
from synergy_cli.model.structure.feature_sets import EMPTY
from synergy_cli.model.structure.tracing import RESHAPING_OPS, Trace
from synergy_cli.model.structure.tree_paths import TreePaths
from synergy_cli.model.trees.operators import TREE_OPS, list_split_columns

MAX_TOTAL_ENTRIES = 2**25
MAX_ROOTS = 16
"""The longest chain of elementwise operators that counts as one activation."""

type Roots = dict[str, tuple[pb.NodeProto, ...]]


@dataclass
class Symbol:
    """What is known of a varying tensor."""

    support: int
    """The set of all features that any of its elements depends on, in any way."""
    forms: AffineForms | None = None
    """[element]. None if each is a new atom with the whole `support`; those are created on demand."""
    nan_supports: Ints | None = None
    """[element]: the features that were multiplied by zero. They make it NaN where they are not finite."""
    roots: Roots = field(default_factory=dict)
    """Each earlier tensor that it is an elementwise function of, the latest last, with the nodes of that function."""
    radicands: AffineForms | None = None
    """[element]: its square, where that is an affine form."""
    element_supports: Ints | None = None


class Propagation:
    """Raises SynergyError if the graph is too large."""

    def __init__(self, trace: Trace, feature_index: Mapping[str, Ints], feature_count: int) -> None:
        self.trace, self.atoms = trace, AtomTable(feature_count)
        self.sets = self.atoms.sets
        self.symbols: dict[str, Symbol] = {}
        self._entry_count = 0
        for name in sorted(trace.varying.intersection(feature_index)):
            self._add_atoms(name, np.tile(feature_index[name], trace.graph.copy_count))
        for node in trace.nodes:
            self._visit_node(node)

    def get_forms(self, name: str) -> AffineForms:
        if (symbol := self.symbols.get(name)) is None:
            return AffineForms.from_constants(self.trace.get_value(name))
        if symbol.forms is None:
            symbol.forms = self.atoms.add_block(
                AtomBlock(name), np.full(self.trace.get_value(name).size, symbol.support)
            )
        return symbol.forms

    def get_supports(self, name: str) -> Ints:
        """Return the feature set of each element, in the tensor's shape."""
        shape = self.trace.get_value(name).shape
        if (symbol := self.symbols.get(name)) is None:
            return np.full(shape, EMPTY)
        if symbol.element_supports is None:
            symbol.element_supports = self.atoms.find_supports(self.get_forms(name))
        return symbol.element_supports.reshape(shape)

    def get_full_supports(self, name: str) -> Ints:
        """Like `get_supports`, for an operator that may turn NaN into a number."""
        return self.sets.merge_elementwise(self.get_supports(name), self._get_nan_supports(name))

    def _visit_node(self, node: pb.NodeProto) -> None:
        sources = [name for name in self.trace.list_sources(node) if name in self.symbols]
        support = self._merge_supports(sources)
        is_static = self.trace.dynamic.isdisjoint([*sources, *node.output])
        if support >= self.sets.feature_count and is_static and get_traits(node) and all(node.output):
            self._apply_rule(node, sources)
        for name in filter(None, node.output):
            self.symbols.setdefault(name, Symbol(support))

    def _apply_rule(self, node: pb.NodeProto, sources: list[str]) -> None:
        if moved := self.trace.list_moved_inputs(node):
            self._move_elements(node, moved)
        elif operands := linear_maps.list_linear_operands(node, self.trace):
            self._apply_linear_operator(node, operands)
        elif node.op_type in TREE_OPS:
            self._apply_trees(node)
        elif expansion := kernels.find_expansion(node, self.trace):
            self._apply_expansion(node, expansion)
        elif (forms := self._simplify_distances(node)) is not None:
            self._set_forms(node.output[0], forms, None)
        elif Trait.ELEMENTWISE in get_traits(node):
            self._apply_elementwise(node, sources)
        elif Trait.BILINEAR in get_traits(node):
            self._join_with_order(node, sum(int(self._get_orders(name).max(initial=0)) for name in sources))
        elif read := dependencies.find_read_axes(node, self.trace):
            self._reduce_axes(node, *read)

    def _simplify_distances(self, node: pb.NodeProto) -> AffineForms | None:
        """Return the forms of the square of a root, or of a clamp that never applies."""
        if (symbol := self.symbols.get(node.input[0])) is None or symbol.nan_supports is not None:
            return None
        if squares.is_square(node, self.trace):
            return symbol.radicands
        is_identity = (
            symbol.forms
            and squares.is_clamp_at_zero(node, self.trace)
            and squares.is_nonnegative(symbol.forms, self.atoms)
        )
        return symbol.forms if is_identity else None

    def _move_elements(self, node: pb.NodeProto, names: Sequence[str]) -> None:
        if node.op_type in RESHAPING_OPS:
            roots = self._find_roots(node, names) if node.op_type == "Identity" else {}
            self._set_forms(node.output[0], self.get_forms(names[0]), self.symbols[names[0]].nan_supports, roots)
            return
        # The last form is the padding.
        forms = AffineForms.from_parts([*map(self.get_forms, names), AffineForms.from_constants(np.zeros(1))])
        nan_supports = np.concatenate([*(self._get_nan_supports(name).ravel() for name in names), [EMPTY]])
        for output in filter(None, node.output):
            origins = self.trace.get_origins(node, output) % len(forms)
            if forms.count_entries(origins) <= MAX_ENTRIES:
                self._set_forms(output, forms.take_forms(origins), nan_supports[origins])

    def _apply_linear_operator(self, node: pb.NodeProto, operands: Sequence[str]) -> None:
        linear_map = linear_maps.build_linear_map(node, operands, self.trace)
        forms = AffineForms.from_parts([self.get_forms(name) for name in operands])
        mapped, lossy_forms = _map_forms(forms, linear_map)
        if linear_map is None or mapped is None:
            if Trait.ELEMENTWISE in get_traits(node):
                self._apply_elementwise(node, [name for name in operands if name in self.symbols])
            else:
                self._join_with_order(node, forms.find_maxima(self.atoms.orders).max(initial=0))
            return
        sources, nan_supports = [name for name in operands if name in self.symbols], None
        if linear_map.omits_zeros:
            nan_supports = np.full(len(mapped), self._merge_supports(sources))
        elif len(lossy_forms) or self._has_nan_supports(sources):
            inherited, full = (
                np.concatenate([get_sets(name).ravel() for name in operands])[linear_map.inputs]
                for get_sets in (self._get_nan_supports, self.get_full_supports)
            )
            entries = np.where(np.isin(linear_map.outputs, lossy_forms), full, inherited)
            nan_supports = self.sets.merge_segments(
                entries, np.searchsorted(linear_map.outputs, np.arange(len(mapped) + 1))
            )
        self._set_forms(node.output[-1], mapped, nan_supports, self._find_roots(node, sources))
        if node.op_type in ("Div", "Mul") and (radicands := self.symbols[sources[0]].radicands):
            scaled, _ = _map_forms(radicands, replace(linear_map, weights=linear_map.weights**2))
            self.symbols[node.output[-1]].radicands = scaled

    def _join_with_order(self, node: pb.NodeProto, order: int) -> None:
        """Make the last output depend on all features of the inputs, as a polynomial in them of a known `order`."""
        sources = [name for name in node.input if name in self.symbols]
        if not self._has_nan_supports(sources):
            supports = np.full(self.trace.get_value(node.output[-1]).size, self._merge_supports(sources))
            self._add_atoms(node.output[-1], supports, order)

    def _apply_elementwise(self, node: pb.NodeProto, sources: list[str]) -> None:
        if len(node.output) > 1:
            return
        output, roots, nan_supports = node.output[0], self._find_roots(node, sources), None

        def merge_sources(get_sets: Callable[[str], Ints]) -> Ints:
            unions = self.sets.merge_elementwise(*map(get_sets, sources))
            return np.broadcast_to(unions, self.trace.graph.shapes[output]).ravel()

        supports = regular_supports = merge_sources(self.get_supports)
        if self._has_nan_supports(sources):
            root = next(reversed(roots), None)
            if root and SubgraphActivation(self.trace, root, roots[root]).propagates_nan():
                supports, nan_supports = self.get_supports(root).ravel(), self.symbols[root].nan_supports
            elif Trait.ANALYTIC in get_traits(node):
                nan_supports = merge_sources(self._get_nan_supports)
            else:
                supports = merge_sources(self.get_full_supports)
        orders, factors = self._find_factors(node, supports) if (supports == regular_supports).all() else (None, None)
        squared = self.get_forms(sources[0]) if squares.is_square(node, self.trace) else None
        block = AtomBlock(output, squared=squared, activation=self._find_activation(roots), factors=factors)
        self._add_atoms(output, supports, orders, block, nan_supports)
        self.symbols[output].roots = roots
        if node.op_type == "Sqrt" and not self._has_nan_supports(sources):
            forms = self.get_forms(sources[0])
            self.symbols[output].radicands = forms if squares.is_nonnegative(forms, self.atoms) else None

    def _find_factors(self, node: pb.NodeProto, supports: Ints) -> tuple[Ints | None, Factors | None]:
        """Return the orders of a product, a quotient, a selection or an integer power, and its factors."""
        result = self.trace.get_value(node.output[0])
        if result.dtype.kind != "f" or node.op_type not in ("Div", "Mul", "Pow", "Where"):
            return None, None
        indices = [np.broadcast_to(self.trace.get_indices(name), result.shape).ravel() for name in node.input]
        orders = [self._get_orders(name)[index] for name, index in zip(node.input, indices, strict=True)]
        if node.op_type == "Pow":
            power = self.trace.get_constant(node, 1)
            is_polynomial = power is not None and np.isin(power, range(16)).all()
            return orders[0] * int(np.max(power)) if power is not None and is_polynomial else None, None
        forms = [self.get_forms(name).take_forms(index) for name, index in zip(node.input, indices, strict=True)]
        sets = [self.get_supports(name).ravel()[index] for name, index in zip(node.input, indices, strict=True)]
        if node.op_type == "Mul":
            return orders[0] + orders[1], Factors(tuple(forms), *sets)
        position = 1 if node.op_type == "Div" else 0  # The result is affine in the other inputs.
        del forms[position], orders[position]
        return np.max(orders, 0) + self.sets.get_sizes(sets[position]), Factors(tuple(forms), sets[position], supports)

    def _find_roots(self, node: pb.NodeProto, sources: Sequence[str]) -> Roots:
        shapes = self.trace.graph.shapes
        if Trait.ELEMENTWISE not in get_traits(node) or any(shapes[name] != shapes[node.output[0]] for name in sources):
            return {}
        candidates = [self.symbols[name].roots | {name: ()} for name in sources]
        return {
            root: (*{id(item): item for roots in candidates for item in roots[root]}.values(), node)
            for root in list(candidates[0])[-MAX_ROOTS:]
            if all(root in roots for roots in candidates)
        }

    def _find_activation(self, roots: Roots) -> Activation | None:
        """Return the function of the latest root that has an additive form of several features."""
        for root, nodes in reversed(roots.items()):
            forms, function = self.get_forms(root), SubgraphActivation(self.trace, root, nodes)
            if (self.atoms.is_additive(forms) & (forms.lengths > 1)).any() and function.is_continuous():
                if [node.op_type for node in nodes] == ["Exp"]:
                    return Activation(forms, kernels.compute_exponential)
                return Activation(forms, function, all(Trait.ANALYTIC in get_traits(node) for node in nodes))
        return None

    def _reduce_axes(self, node: pb.NodeProto, name: str, axes: Sequence[int], shape: tuple[int, ...]) -> None:
        """Each output element depends on the elements of `name` along `axes`. `shape` aligns those groups with it."""
        groups = linear_maps.group_by_axes(self.get_full_supports(name), axes)
        supports, orders = self.sets.merge_last_axis(groups).reshape(shape), None
        if node.op_type == "ReduceProd" and not self._has_nan_supports([name]):
            orders = linear_maps.group_by_axes(self._get_orders(name).reshape(self.trace.graph.shapes[name]), axes).sum(
                1
            )
        for output in filter(None, node.output):
            self._add_atoms(output, np.broadcast_to(supports, self.trace.graph.shapes[output]).ravel(), orders)

    def _apply_trees(self, node: pb.NodeProto) -> None:
        supports = self.get_full_supports(node.input[0])
        columns = self.sets.merge_last_axis(supports.reshape(-1, supports.shape[-1]).T)
        with suppress(SynergyError):
            if supports.size == len(columns) * self.trace.graph.copy_count:
                trees = TreePaths.from_node(self.trace.graph, node, columns)
                if self.trace.get_value(node.output[-1]).size == trees.width * self.trace.graph.copy_count:
                    outputs = np.array([trees.find_support(column, self.sets) for column in range(trees.width)])
                    order = (len(trees.levels) - 1) * self.sets.get_sizes(columns).max()
                    block = AtomBlock(node.output[-1], trees=trees)
                    self._add_atoms(node.output[-1], np.tile(outputs, self.trace.graph.copy_count), order, block)
        for name in filter(None, node.output):
            if name not in self.symbols:
                self.symbols[name] = Symbol(self.sets.merge_all(columns[list_split_columns(node)]))

    def _apply_expansion(self, node: pb.NodeProto, expansion: kernels.KernelExpansion) -> None:
        name = node.input[0]
        forms, supports, orders = self.get_forms(name), self.get_supports(name).ravel(), self._get_orders(name)
        if (indices := expansion.squared_indices) is not None:
            bases = None
            if expansion.centers is not None and not expansion.function and (forms.lengths == 1).all():
                bases = replace(forms.take_forms(indices), constants=forms.constants[indices] - expansion.centers)
            block = AtomBlock(name, indices, expansion.centers, bases)
            forms = self.atoms.add_block(block, supports[indices], 2 * orders[indices])
        if expansion.function:
            arguments, _ = _map_forms(forms, expansion.inner_map)
            if arguments is None or not self.atoms.is_additive(arguments).all():
                return
            block = AtomBlock(None, activation=Activation(arguments, expansion.function))
            forms = self.atoms.add_block(block, self.atoms.find_supports(arguments), expansion.order)
        if not expansion.outer_map or (mapped := _map_forms(forms, expansion.outer_map)[0]) is None:
            return
        has_zeros, output = expansion.outer_map.omits_zeros or self._has_nan_supports([name]), node.output[-1]
        if not expansion.is_root:
            self._set_forms(output, mapped, np.full(len(mapped), self.symbols[name].support) if has_zeros else None)
        elif not has_zeros:
            self._add_atoms(output, self.atoms.find_supports(mapped))
            self.symbols[output].radicands = mapped

    def _get_orders(self, name: str) -> Ints:
        return self.get_forms(name).find_maxima(self.atoms.orders)

    def _merge_supports(self, names: Sequence[str]) -> int:
        return self.sets.merge_all({self.symbols[name].support for name in names})

    def _has_nan_supports(self, names: Sequence[str]) -> bool:
        return any(self.symbols[name].nan_supports is not None for name in names)

    def _get_nan_supports(self, name: str) -> Ints:
        shape, symbol = self.trace.get_value(name).shape, self.symbols.get(name)
        return (
            np.full(shape, EMPTY)
            if symbol is None or symbol.nan_supports is None
            else symbol.nan_supports.reshape(shape)
        )

    def _add_atoms(
        self,
        name: str,
        supports: Ints,
        orders: Array | int | None = None,
        block: AtomBlock | None = None,
        nan_supports: Ints | None = None,
    ) -> None:
        self._set_forms(name, self.atoms.add_block(block or AtomBlock(name), supports, orders), nan_supports)
        self.symbols[name].element_supports = supports

    def _set_forms(self, name: str, forms: AffineForms, nan_supports: Ints | None, roots: Roots | None = None) -> None:
        self._entry_count += len(forms.atoms)
        if self._entry_count > MAX_TOTAL_ENTRIES:
            raise SynergyError(f"The graph's tensors exceed the analysis's limit of {MAX_TOTAL_ENTRIES:,} entries.")
        supports = self.atoms.supports[forms.atoms]
        if nan_supports is not None and (nan_supports != EMPTY).any():
            supports = np.concatenate([supports, nan_supports])
        else:
            nan_supports = None
        self.symbols[name] = Symbol(self.sets.merge_all(np.unique(supports)), forms, nan_supports, roots or {})


def _map_forms(forms: AffineForms, linear_map: LinearMap | None) -> tuple[AffineForms | None, Ints]:
    """Like `AffineForms.apply_map`, with None for forms that are too large or not finite."""
    if linear_map is None or forms.count_entries(linear_map.inputs) > MAX_ENTRIES:
        return None, np.zeros(0, int)
    mapped, lossy_forms = forms.apply_map(linear_map)
    is_finite = np.isfinite(mapped.coefficients).all() and np.isfinite(mapped.constants).all()
    return mapped if is_finite else None, lossy_forms

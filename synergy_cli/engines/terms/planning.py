"""The choice of an algorithm for each term."""

from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from synergy_cli.core import subsets
from synergy_cli.core.arrays import Floats, Ints
from synergy_cli.engines import budgets
from synergy_cli.engines.base import EngineContext
from synergy_cli.engines.terms import orthogonal_arrays
from synergy_cli.engines.terms.delegation import DelegatedPart
from synergy_cli.engines.terms.fourier_series import Activation
from synergy_cli.engines.terms.layers import AffineLayerPart, ProductLayerPart
from synergy_cli.engines.terms.parts import Part, PartSettings, group_by_features
from synergy_cli.engines.terms.small_terms import (
    BLOCK_ELEMENTS,
    AdditivePart,
    SmallFormPart,
    SmallOpaquePart,
    count_form_coalitions,
    estimate_enumeration_flops,
)
from synergy_cli.engines.terms.validation import VALIDATION_CALLS
from synergy_cli.model.structure.term_models import create_term_model
from synergy_cli.model.structure.terms import AffineTerms, FormTerms, Structure, Terms, TreeTerms

MAX_FORM_COALITIONS, MAX_FORM_SETS = 2**18, 2**16
MAX_OPAQUE_TABLE_ENTRIES = 2**24
MIN_OPAQUE_BITS, MAX_PARTIAL_OPAQUE_BITS = 6, 12
"""The second applies where larger terms are sampled anyway."""
EXACTNESS_FACTOR = 8
"""How much more an enumeration may cost than a series with a sampled tail."""
MAX_ACTIVATION_COUNT = 8
"""Units with more distinct functions, as a PRelu may have, are opaque."""
PROBE_ARGUMENTS = np.sinh(np.linspace(-20, 20, 161) + 0.01)
MAX_SERIES_ERROR = 1e-3
FLOAT32_SERIES_RTOL, FLOAT64_SERIES_RTOL = 5e-8, 1e-12
SAMPLE_COUNT, FINE_SAMPLE_COUNT, FINE_TOLERANCE = 2**16, 2**20, 2e-3


class PartPlanner:
    def __init__(self, context: EngineContext, settings: PartSettings, feature_count: int) -> None:
        self.context, self.settings, self.feature_count = context, settings, feature_count
        self._opaque_terms: list[Terms] = []

    def plan_parts(self, structure: Structure, targets: list[int]) -> list[Part]:
        """Return the parts that cover the terms of `targets`."""
        parts: list[Part] = []
        for terms in structure.terms:
            sizes = np.array(list(map(len, terms.features))) * terms.weights[:, targets].any(axis=1)
            if isinstance(terms, TreeTerms) and sizes.any():
                parts.append(
                    DelegatedPart(
                        [terms.select_terms(np.flatnonzero(sizes))], self.settings, self.context, self.feature_count
                    )
                )
                continue
            if (sizes == 1).any():
                additive = terms.select_terms(np.flatnonzero(sizes == 1))
                parts.append(AdditivePart(additive, self.settings, create_term_model(self.context.model, additive)))
            if (sizes > 1).any():
                joint = terms.select_terms(np.flatnonzero(sizes > 1))
                parts += self._plan_forms(joint) if isinstance(joint, FormTerms) else self._plan_opaque(joint)
        if self._opaque_terms:
            parts.append(
                DelegatedPart(self._opaque_terms, self.settings, self._subtract_calls(parts), self.feature_count)
            )
        return parts

    def _subtract_calls(self, parts: list[Part]) -> EngineContext:
        """Return the context with what `parts` leave of `budget`. The tree engine makes one call."""
        if not (budget := self.context.spec.budget):
            return self.context
        budget -= VALIDATION_CALLS + sum(isinstance(part, DelegatedPart) for part in parts)
        budget -= sum(part.call_count for part in parts if isinstance(part, SmallOpaquePart))
        return replace(self.context, spec=self.context.spec.model_copy(update={"budget": max(budget, 1)}))

    def _plan_opaque(self, terms: Terms) -> Iterator[Part]:
        groups, model = group_by_features(terms), create_term_model(self.context.model, terms)
        max_calls = self.context.spec.budget or budgets.compute_exact_budget(model.cost)
        max_count = min(
            max_calls // self.settings.baseline_count,
            MAX_OPAQUE_TABLE_ENTRIES // (len(groups) * self.settings.target_count),
        )
        # The exact engine needs only the coalitions up to the size of the largest synergy, or of a set of `synergy`.
        player_count = len(set().union(*groups))
        max_size = min(self.settings.find_max_coalition_size(player_count), int(terms.orders.max()))
        if max_size < MAX_PARTIAL_OPAQUE_BITS:
            max_count = min(max_count, subsets.count_subsets(player_count, max_size) + 1)
        max_bits = max(max_count.bit_length() - 1, MIN_OPAQUE_BITS)
        is_small = np.zeros(len(terms), bool)
        for size in sorted(set(map(len, groups)), reverse=True) if len(groups) > 1 else ():
            small_groups = [group for group in groups if len(group) <= size]
            if (vectors := orthogonal_arrays.assign_vectors(small_groups, self.feature_count, max_bits)) is not None:
                is_small[np.concatenate([groups[group] for group in small_groups])] = True
                small = terms.select_terms(np.flatnonzero(is_small))
                yield SmallOpaquePart(small, self.settings, create_term_model(self.context.model, small), vectors)
                break
            max_bits = min(max_bits, MAX_PARTIAL_OPAQUE_BITS)
        if not is_small.all():
            self._opaque_terms.append(terms.select_terms(np.flatnonzero(~is_small)))

    def _plan_forms(self, terms: FormTerms) -> Iterator[Part]:
        is_smooth = not isinstance(terms, AffineTerms) or terms.is_smooth
        layer_class = AffineLayerPart if isinstance(terms, AffineTerms) else ProductLayerPart
        estimate_layer_flops = cache(partial(layer_class.estimate_flops, self.settings, is_smooth=is_smooth))

        @cache
        def is_small(player_count: int, term_count: int) -> bool:
            max_flops = estimate_layer_flops(player_count, term_count) * (1 if is_smooth else EXACTNESS_FACTOR)
            return (
                count_form_coalitions(self.settings, player_count) <= MAX_FORM_COALITIONS
                and subsets.count_subsets(player_count, self.settings.order) <= MAX_FORM_SETS
                and estimate_enumeration_flops(self.settings, player_count, term_count) <= max_flops
            )

        sizes, large_groups, separate_flops = np.zeros(len(terms), int), {}, 0.0
        for features, indices in group_by_features(terms).items():
            if is_small(len(features), len(indices)):
                sizes[indices] = len(features)
            else:
                large_groups[features] = indices
                separate_flops += estimate_layer_flops(len(features), len(indices))
        for size in np.unique(sizes[sizes > 0]).tolist():
            indices = np.flatnonzero(sizes == size)
            step = max(4 * BLOCK_ELEMENTS // count_form_coalitions(self.settings, size), 1)
            for start in range(0, len(indices), step):
                yield SmallFormPart(terms.select_terms(indices[start : start + step]), self.settings)
        if large_groups:
            large = np.flatnonzero(sizes == 0)
            is_joined = estimate_layer_flops(len(set().union(*large_groups)), len(large)) <= separate_flops
            yield from self._plan_layers(terms, [large] if is_joined else list(large_groups.values()))

    def _plan_layers(self, terms: FormTerms, layers: list[Ints]) -> Iterator[Part]:
        if not isinstance(terms, AffineTerms):
            yield from (ProductLayerPart(terms.select_terms(indices), self.settings) for indices in layers)
            return
        with np.errstate(all="ignore"):
            probes = terms.apply_activation(np.tile(PROBE_ARGUMENTS[:, None], len(terms)))
        _, examples, function_indices = np.unique(np.nan_to_num(probes), True, True, axis=1)
        is_float32 = self.context.model.noise.relative > FLOAT32_SERIES_RTOL
        rtol = FLOAT32_SERIES_RTOL if is_float32 else FLOAT64_SERIES_RTOL
        sample_count = FINE_SAMPLE_COUNT if (self.context.spec.tolerance or 1) < FINE_TOLERANCE else SAMPLE_COUNT
        is_opaque = np.isin(np.arange(len(terms)), np.concatenate(layers))
        for index, example in enumerate(examples.tolist() if len(examples) <= MAX_ACTIVATION_COUNT else ()):
            activation = Activation(partial(_activate_unit, terms, example), terms.is_smooth, rtol, sample_count)
            # A function with a pole or a restricted domain, such as a logarithm, has no series.
            for indices in layers if activation.get_series(1.0).error < MAX_SERIES_ERROR else ():
                if len(units := indices[function_indices[indices] == index]):
                    is_opaque[units] = False
                    is_exact = terms.is_smooth and is_float32
                    yield AffineLayerPart(
                        terms.select_terms(units), self.settings, activation, is_exact, self.context.spec.seed
                    )
        if is_opaque.any():
            self._opaque_terms.append(terms.select_terms(np.flatnonzero(is_opaque)))


def _activate_unit(terms: AffineTerms, term: int, arguments: Floats) -> Floats:
    return terms.activation(arguments.reshape(-1, 1), terms.units[[term]]).reshape(arguments.shape)

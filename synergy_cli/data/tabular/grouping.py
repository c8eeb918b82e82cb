"""Maps input elements to features, according to `groups` and `fixed`."""

import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np

from synergy_cli.core.arrays import Ints
from synergy_cli.core.errors import SynergyError, format_unknown_name
from synergy_cli.core.inputs import FIXED
from synergy_cli.data.tabular.column_mapping import InputLayout


def build_features(
    layout: InputLayout, groups: Mapping[str, Sequence[str]], fixed: Sequence[str]
) -> tuple[tuple[str, ...], Ints]:
    """Return the feature names, ordered by first element, and each element's feature index or FIXED."""
    if not groups and not fixed:
        return layout.names, np.arange(len(layout.names))
    indices = {name: element for element, name in enumerate(layout.names)}
    group_names: dict[int, str] = {}
    for group, patterns in groups.items():
        if not patterns:
            raise SynergyError(f"The group '{group}' is empty. List its columns, or remove it.")
        for element in chain.from_iterable(_match_pattern(layout, indices, pattern, "groups") for pattern in patterns):
            if group_names.setdefault(element, group) != group:
                raise SynergyError(
                    f"The column '{layout.names[element]}' is in the groups '{group_names[element]}' and '{group}'. "
                    "Keep it in one."
                )
    fixed_elements = {element for element, group in group_names.items() if group in fixed}
    for pattern in (name for name in fixed if name not in groups):
        for element in _match_pattern(layout, indices, pattern, "fixed"):
            if element in group_names and element not in fixed_elements:
                raise SynergyError(
                    f"The column '{layout.names[element]}' is both fixed and in the group '{group_names[element]}'. "
                    "Remove it from one."
                )
            fixed_elements.add(element)
    for group in groups:
        if group in indices and indices[group] not in group_names and indices[group] not in fixed_elements:
            raise SynergyError(f"The group '{group}' has the name of a column outside it. Rename the group.")
    features: dict[str, int] = {}
    feature_index = [
        FIXED if element in fixed_elements else features.setdefault(group_names.get(element, name), len(features))
        for element, name in enumerate(layout.names)
    ]
    if not features:
        raise SynergyError("Every column is fixed, so there is nothing to explain. Remove some from `fixed`.")
    return tuple(features), np.array(feature_index)


def match_columns(layout: InputLayout, patterns: Iterable[str]) -> frozenset[int]:
    """Return the elements that any pattern matches. `build_features` reports the patterns that match none."""
    indices = {name: element for element, name in enumerate(layout.names)}
    matched: set[int] = set()
    for pattern in patterns:
        with suppress(SynergyError):
            matched.update(_match_pattern(layout, indices, pattern, ""))
    return frozenset(matched)


def _match_pattern(layout: InputLayout, indices: Mapping[str, int], pattern: str, key: str) -> Sequence[int]:
    """Return the elements of a column, model input or glob. Only * and ? are wildcards: names contain brackets."""
    if pattern in indices:
        return [indices[pattern]]
    if pattern in layout.spans:
        return range(len(indices))[layout.spans[pattern]]
    parts = [re.escape(part).replace(r"\?", ".") for part in pattern.split("*")]
    # Atomic groups keep a pattern with many stars from backtracking.
    expression = parts[0] + "".join(f"(?>.*?{part})" for part in parts[1:-1]) + (f".*{parts[-1]}" if parts[1:] else "")
    for flags in (re.DOTALL, re.DOTALL | re.IGNORECASE):
        matcher = re.compile(expression, flags)
        if matches := [element for name, element in indices.items() if matcher.fullmatch(name)]:
            return matches
    raise SynergyError(f"`{key}`: " + format_unknown_name("column", pattern, layout.names))

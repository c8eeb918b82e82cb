"""Slices of a model input, such as x[0:24,*], and the features that `feature_axis` and `window` make of them."""

import re
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import cast

import numpy as np

from synergy_cli.core.arrays import Ints
from synergy_cli.core.errors import SynergyError, format_unknown_name
from synergy_cli.data.tabular.column_mapping import InputLayout

SLICE_PATTERN = re.compile(r"(.+)\[((?:-?\d{1,9}|[ *:,])+)\]", re.ASCII | re.DOTALL)
AXIS_PATTERN = re.compile(r"(?P<index>-?\d+)|(?P<start>-?\d+)?:(?P<stop>-?\d+)?|\*")
AXES_HINT = "Axes and indices count from 0 within one row, without the batch axis."


def expand_slices(layout: InputLayout, patterns: Iterable[str], key: str) -> list[str]:
    """Replace each slice among `patterns`, the value of the spec key `key`, by the names of its elements."""
    column_names, expanded = set(layout.names), []
    for pattern in patterns:
        match = None if pattern in column_names else SLICE_PATTERN.fullmatch(pattern)
        # Among generated names, a pattern without a range is a glob.
        if match and match[1] in layout.spans and (":" in match[2] or layout.has_names):
            elements = _get_elements(layout, match[1])
            slices = tuple(_iter_slices(match[2], elements.shape, f"`{key}`: '{pattern}'"))
            expanded += [layout.names[element] for element in elements[slices].flat]
        else:
            expanded.append(pattern)
    return expanded


def _iter_slices(text: str, shape: tuple[int, ...], context: str) -> Iterator[slice]:
    parts = text.replace(" ", "").split(",")
    error = SynergyError(f"{context} is not a non-empty slice of a row of shape {list(shape)}. {AXES_HINT}")
    if len(parts) > len(shape):
        raise error
    for part, length in zip(parts, shape, strict=False):
        if not (match := AXIS_PATTERN.fullmatch(part)):
            raise error
        bounds = int(match["index"] or match["start"] or 0), int(match["stop"] or length)
        start, stop = (bound + length if bound < 0 else bound for bound in bounds)
        stop = start + 1 if match["index"] else stop
        if not 0 <= start < stop <= length:
            raise error
        yield slice(start, stop)


def build_axis_groups(
    layout: InputLayout, feature_axis: int | Mapping[str, int], window: int, listed: Collection[int]
) -> dict[str, list[str]]:
    """Return a group for each `window` indices along `feature_axis`, without the `listed` elements."""
    groups = {}
    for name, axis in _resolve_axes(layout, feature_axis, listed).items():
        elements = _get_elements(layout, name)
        if not -elements.ndim <= axis < elements.ndim:
            raise SynergyError(
                f"`feature_axis` is {axis}, but a row of '{name}' has the shape {list(elements.shape)}. {AXES_HINT}"
            )
        for start in range(0, elements.shape[axis], window):
            stop, indices = min(start + window, elements.shape[axis]), ["*"] * elements.ndim
            indices[axis] = f"{start}:{stop}" if stop - start > 1 else str(start)
            members = elements.take(range(start, stop), axis).ravel().tolist()
            if columns := [layout.names[element] for element in members if element not in listed]:
                groups[columns[0] if len(members) == 1 else f"{name}[{','.join(indices)}]"] = columns
    return groups


def _resolve_axes(
    layout: InputLayout, feature_axis: int | Mapping[str, int], listed: Collection[int]
) -> Mapping[str, int]:
    """A number applies to the inputs with the most axes, so that static columns beside a sequence stay apart."""
    if not isinstance(feature_axis, int):
        for name in (name for name in feature_axis if name not in layout.spans):
            raise SynergyError("`feature_axis`: " + format_unknown_name("input", name, layout.spans))
        return feature_axis
    elements = {name: _get_elements(layout, name) for name in layout.spans}
    ranks = {
        name: (indices.ndim, indices.size > 1)
        for name, indices in elements.items()
        if any(element not in listed for element in indices.flat)
    }
    return {name: feature_axis for name, rank in ranks.items() if rank == max(ranks.values())}


def _get_elements(layout: InputLayout, name: str) -> Ints:
    """Return the element indices of the input `name`, in the shape of one row."""
    [shape] = (cast("tuple[int, ...]", item.shape) for item in layout.inputs if item.name == name)
    return np.arange(layout.spans[name].start, layout.spans[name].stop).reshape(shape or 1)

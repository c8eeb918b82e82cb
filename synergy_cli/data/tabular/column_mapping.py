"""Maps the columns of a table to the elements of the model's inputs."""

from collections import Counter, defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate, pairwise, product
from math import prod
from typing import Any

import numpy as np

from synergy_cli.core.errors import SynergyError, format_names, format_unknown_name
from synergy_cli.data.formats.raw_table import FileError, RawTable, Shape, normalize_name
from synergy_cli.model.signature import InputSpec

Inputs = Sequence[InputSpec]
ReservedColumns = Collection[int | None]
"""The indices of the columns that are not features, such as the `id` column."""


@dataclass(frozen=True)
class ColumnBinding:
    """A table column that fills `width` elements, starting at `first_element`."""

    column: int
    first_element: int
    width: int = 1


@dataclass(frozen=True)
class InputLayout:
    """The model's inputs as one flat sequence of named elements."""

    inputs: tuple[InputSpec, ...]
    """With all dynamic dimensions resolved."""
    names: tuple[str, ...]
    has_names: bool = True
    """False if `names` were generated from the element indices."""
    order_source: str | None = None
    """The file that determined the column order, if neither the model nor `features` did."""
    column_indices: tuple[int, ...] = ()
    """Each element's table column, if `features` selects by index."""

    @cached_property
    def spans(self) -> dict[str, slice]:
        """Input name → its range of elements."""
        bounds = pairwise(accumulate((_count_elements(item.shape) for item in self.inputs), initial=0))
        return {item.name: slice(*span) for item, span in zip(self.inputs, bounds, strict=True)}

    @cached_property
    def dtypes(self) -> list[np.dtype[Any]]:
        """One per element."""
        return [item.dtype for item in self.inputs for _ in range(_count_elements(item.shape))]

    def bind_columns(
        self, table: RawTable, reserved: ReservedColumns, optional: frozenset[int] = frozenset()
    ) -> list[ColumnBinding]:
        """Bind by input name, by element name or by position. The `optional` elements need no column."""
        columns = [column for column in table.data_columns if column not in reserved]
        elements = range(len(self.names))
        required = [item for item in self.inputs if not optional.issuperset(elements[self.spans[item.name]])]
        if _has_input_tensors(table, required):
            return self._bind_by_input_name(table)
        if len(columns) == 1 and columns[0] in table.shapes:
            _validate_shape(table, self.inputs, table.shapes[columns[0]])
            return [ColumnBinding(columns[0], 0, len(self.names))]
        matches = find_columns(table, self.names)
        if table.has_names and (self.has_names or None not in matches):
            if missing := [self.names[index] for index in elements if matches[index] is None and index not in optional]:
                raise FileError(
                    f"{table.name} has no column {format_names(missing)}. It has: {format_names(table.header)}. "
                    "Add or rename the columns, or list the model's columns in `features`."
                )
            present = [column for column in matches if column is not None]
            if self.order_source and present != sorted(present):
                raise SynergyError(
                    f"{table.name} and {self.order_source} have their columns in different orders, and the model "
                    "has no column names. Set `features` to the columns in the model's input order."
                )
            return [ColumnBinding(column, element) for element, column in enumerate(matches) if column is not None]
        if self.column_indices and max(self.column_indices) < len(table.data_columns):
            columns = [table.data_columns[index] for index in self.column_indices]
        _validate_column_count(table, columns, len(self.names))
        return [ColumnBinding(column, element) for element, column in enumerate(columns)]

    def _bind_by_input_name(self, table: RawTable) -> list[ColumnBinding]:
        bindings = []
        for item, column in zip(self.inputs, _find_input_columns(table, self.inputs), strict=True):
            if column is not None:
                _validate_shape(table, [item], table.shapes.get(column, ()))
                bindings.append(ColumnBinding(column, self.spans[item.name].start, _count_elements(item.shape)))
        return bindings


def find_columns(table: RawTable, names: Sequence[str]) -> list[int | None]:
    """Return each name's column: the exact match, or else the unique match after normalization, or None."""
    columns: list[int | None] = [None] * len(names)
    for normalize in (str, str.casefold, normalize_name):
        matched, candidates = set(columns), defaultdict(list)
        for column in table.data_columns:
            if column not in matched and table.header[column]:
                candidates[normalize(table.header[column])].append(column)
        if not candidates:
            break
        pending = {index: normalize(name) for index, name in enumerate(names) if columns[index] is None}
        counts = Counter(pending.values())
        for index, key in pending.items():
            if counts[key] == 1 and (matches := candidates.get(key)):
                if len(matches) > 1:
                    raise FileError(
                        f"{table.name} has {len(matches)} columns called '{names[index]}'. Rename all but one."
                    )
                columns[index] = matches[0]
    return columns


def _find_input_columns(table: RawTable, inputs: Inputs) -> list[int | None]:
    return find_columns(table, [item.name for item in inputs])


def find_key_column(table: RawTable, key: str, name: str | None) -> int | None:
    """Resolve `name`, the value of the spec key `key`, as a column name or else as a column index."""
    if name is None:
        return None
    [column] = find_columns(replace(table, skipped_columns=frozenset()), [name])
    if column is not None:
        return column
    if not table.shapes and (indices := _parse_indices([name], table)):
        return table.data_columns[indices[0]]
    if not table.has_names:
        hint = "Remove it" if table.shapes else f"Give a column index below {len(table.data_columns)}"
        raise FileError(f"There are no column names in {table.name}, so `{key}` ({name}) can't be found. {hint}.")
    raise FileError(f"In {table.name}: " + format_unknown_name(f"{key} column", name, filter(None, table.header)))


def _parse_indices(names: Sequence[str], table: RawTable) -> tuple[int, ...]:
    """Return () unless all `names` are indices of data columns."""
    indices = {str(index): index for index in range(len(table.data_columns))}
    return tuple(indices[name] for name in names) if all(name in indices for name in names) else ()


def get_model_column_names(inputs: Inputs, metadata_names: list[str] | None) -> list[str] | None:
    """Return the input names if the model has one scalar input per column, and else `metadata_names`."""
    if len(inputs) > 1 and all(item.shape in ((), (1,)) for item in inputs):
        return [item.name for item in inputs]
    return metadata_names


def resolve_layout(
    inputs: Inputs,
    model_names: list[str] | None,
    features: list[str] | None,
    table: RawTable,
    reserved: ReservedColumns,
) -> InputLayout:
    """Resolve the input shapes and the element names from the model, `features` and the first table."""
    if features and all(map(str.isdecimal, features)) and None in find_columns(table, features):
        column_count = sum(prod(table.shapes.get(column, ())) for column in table.data_columns)
        if table.has_names or features != [str(index) for index in range(column_count)]:
            return _resolve_layout_by_index(inputs, model_names, features, table)
    if features and model_names and features != model_names and sorted(features) == sorted(model_names):
        if model_names != [item.name for item in inputs]:
            raise SynergyError(
                f"The model takes its columns as {format_names(model_names)}, not as in `features`. Remove `features`."
            )
        features = model_names
    columns = [column for column in table.data_columns if column not in reserved]
    if names := features or model_names:
        names_origin = "`features`" if features else "The model's metadata `feature_names`"
        return _resolve_layout_by_name(inputs, names, names_origin, table, columns)
    return _resolve_layout_by_header(inputs, table, columns)


def _resolve_layout_by_index(
    inputs: Inputs, model_names: list[str] | None, features: list[str], table: RawTable
) -> InputLayout:
    if not (indices := _parse_indices(features, table)):
        content = "an array, whose columns can't be selected" if table.shapes else f"{len(table.data_columns)} columns"
        raise FileError(
            f"`features` gives the column indices {format_names(features)}, counted from 0, but {table.name} has "
            f"{content}. Correct `features`, or set `header` if these are column names."
        )
    if len(set(indices)) < len(indices):
        raise SynergyError(f"`features` ({format_names(features)}) has a column twice. Give each once.")
    inputs = _resolve_layout_by_name(inputs, features, "`features`", table, table.data_columns).inputs
    header = [table.header[table.data_columns[index]] for index in indices]
    names = next((names for names in (model_names, header) if names and len(set(names) - {""}) == len(indices)), None)
    return InputLayout(inputs, tuple(names or list_element_names(inputs)), bool(names), column_indices=indices)


def _resolve_layout_by_name(
    inputs: Inputs, names: list[str], names_origin: str, table: RawTable, columns: list[int]
) -> InputLayout:
    inputs = _resolve_input_shapes(inputs, table, columns, len(names))
    if len(names) != (element_count := sum(_count_elements(item.shape) for item in inputs)):
        raise SynergyError(
            f"{names_origin} has {len(names):,} names, but the model takes {element_count:,} values a row. "
            "Set `features` to exactly the model's columns."
        )
    if duplicates := [name for name, count in Counter(names).items() if count > 1]:
        raise SynergyError(f"{names_origin} has '{duplicates[0]}' twice. Give each column a unique name.")
    return InputLayout(inputs, tuple(names))


def _resolve_layout_by_header(inputs: Inputs, table: RawTable, columns: list[int]) -> InputLayout:
    inputs = _resolve_input_shapes(inputs, table, columns, None)
    generated_names = list_element_names(inputs)
    has_tensors = any(column in table.shapes for column in columns)
    if not table.has_names or has_tensors or None not in find_columns(table, generated_names):
        return InputLayout(inputs, generated_names, has_names=False)
    _validate_column_count(table, columns, len(generated_names))
    header = tuple(table.header[column] for column in columns)
    if duplicates := [name for name, count in Counter(header).items() if count > 1]:
        raise FileError(f"{table.name} has two columns called '{duplicates[0]}'. Rename one.")
    layout = InputLayout(inputs, header, order_source=table.name if len(header) > 1 else None)
    for item, column in zip(inputs, _find_input_columns(table, inputs), strict=True):
        if len(inputs) > 1 and column is not None and [column] != columns[layout.spans[item.name]]:
            raise SynergyError(
                f"The column '{item.name}' of {table.name} is not at the position of that model input. Set "
                f"`features` to the columns in the order of the inputs: {format_names(layout.spans)}."
            )
    return layout


def _has_input_tensors(table: RawTable, inputs: Inputs) -> bool:
    columns = _find_input_columns(table, inputs) if table.shapes else [None]
    return None not in columns and any(column in table.shapes for column in columns)


def _resolve_input_shapes(
    inputs: Inputs, table: RawTable, columns: list[int], element_count: int | None
) -> tuple[InputSpec, ...]:
    """Resolve dynamic dimensions from the table's tensor columns, and the last one from `element_count`."""
    input_columns = _find_input_columns(table, inputs)
    if len(inputs) == 1 and len(columns) == 1 and columns[0] in table.shapes:
        input_columns = [columns[0]]
    shapes = [item.shape for item in inputs]
    for index, column in enumerate(input_columns):
        if None in shapes[index] and column is not None and (column in table.shapes or len(inputs) > 1):
            actual = table.shapes.get(column, ())
            shapes[index] = actual if inputs[index].accepts_any_rank else _resolve_shape(shapes[index], actual)
    if len(dynamic := [index for index, shape in enumerate(shapes) if None in shape]) == 1:
        element_count = element_count or sum(prod(table.shapes.get(column, ())) for column in columns)
        remaining_count = element_count - sum(_count_elements(shape) for shape in shapes if None not in shape)
        shapes[dynamic[0]] = _resolve_shape(shapes[dynamic[0]], (remaining_count,))
    for item, shape in zip(inputs, shapes, strict=True):
        if None in shape or not _count_elements(shape):
            raise FileError(
                f"The model's input '{item.name}' has the shape {_format_shape(item.shape)}, which can't be resolved "
                f"from {table.name}. Give an array of that shape for each row, in a .npy or .npz file."
            )
    return tuple(replace(item, shape=shape) for item, shape in zip(inputs, shapes, strict=True))


def _resolve_shape(shape: tuple[int | None, ...], actual: Shape) -> tuple[int | None, ...]:
    if len(actual) == len(shape):
        return tuple(length or actual_length for length, actual_length in zip(shape, actual, strict=True))
    quotient, remainder = divmod(prod(actual), _count_elements(shape))
    is_resolvable = shape.count(None) == 1 and quotient > 0 and not remainder
    return tuple(length or quotient for length in shape) if is_resolvable else shape


def _validate_shape(table: RawTable, inputs: Inputs, actual: Shape) -> None:
    """Equal element counts are insufficient: channels-first and channels-last differ only in shape."""
    expected = inputs[0].shape if len(inputs) == 1 else (sum(_count_elements(item.shape) for item in inputs),)
    squeezed = [[length for length in shape if length != 1] for shape in (expected, actual)]
    if prod(actual) != _count_elements(expected) or (min(map(len, squeezed)) > 1 and squeezed[0] != squeezed[1]):
        raise FileError(
            f"A row of {table.name} has the shape {_format_shape(actual)}, but the model takes "
            f"{_format_shape(expected)}{f' as {inputs[0].name}' if len(inputs) == 1 else ''}. Give rows of that shape."
        )


def _validate_column_count(table: RawTable, columns: list[int], expected_count: int) -> None:
    if len(columns) != expected_count:
        names = f" ({format_names(table.header[column] for column in columns)})" if table.has_names else ""
        by_index = "" if table.has_names else " (indices from 0)"
        hint = f"Set `features` to the model's columns{by_index}, and `id` to a column that identifies the rows."
        raise FileError(
            f"{table.name} has {len(columns):,} columns{names}, but the model takes {expected_count:,}. "
            + (hint if len(columns) > expected_count else "Give exactly the model's columns, in order.")
        )


def list_element_names(inputs: Inputs) -> tuple[str, ...]:
    return tuple(
        item.name if size == 1 else f"{item.name}[{','.join(index)}]"
        for item, size in ((item, _count_elements(item.shape)) for item in inputs)
        for index in product(*(map(str, range(length or 0)) for length in item.shape))
    )


def _count_elements(shape: Sequence[int | None]) -> int:
    return prod(1 if length is None else length for length in shape)


def _format_shape(shape: Sequence[int | None]) -> str:
    return f"[{', '.join('any' if length is None else str(length) for length in shape)}]"

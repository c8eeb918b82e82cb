"""Validates categorical columns against the categories of the model's encoders."""

from collections.abc import Collection

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Tensors
from synergy_cli.core.errors import format_names
from synergy_cli.data.formats.raw_table import FileError
from synergy_cli.data.tabular.column_mapping import InputLayout
from synergy_cli.data.tabular.conversion import MISSING_CATEGORIES, CategoryNormalizer, VerbatimNormalizer
from synergy_cli.data.tabular.rows import create_zero_tensors, list_columns
from synergy_cli.model.analysis.categories import KnownValues, find_known_values
from synergy_cli.model.signature import Signature

MIN_UNKNOWN_COUNT = 2
"""One unknown value is a new category, and no evidence of a wrong coding."""
UNTESTED_CODE_MARGIN = 8
"""Trees needn't test the highest codes, so up to twice the highest tested code plus this is plausible."""


class CategoryEncoders:
    def __init__(self, signature: Signature, layout: InputLayout) -> None:
        self._layout = layout
        self._known = find_known_values(signature.proto, create_zero_tensors(layout, 1))
        if not signature.is_verbatim:
            self._known |= {
                element: KnownValues(set(values)) for element, values in signature.categories.items() if values
            }
        normalizer = VerbatimNormalizer() if signature.is_verbatim else CategoryNormalizer(signature.vocabulary)
        self.normalizers = [normalizer] * len(layout.names)
        """One per element. An element without a traced encoder has the categories of all encoders."""
        for element, known in self._known.items():
            if texts := [value for value in known.categories if isinstance(value, str)]:
                self.normalizers[element] = CategoryNormalizer(texts, has_one_column=True)

    def fill_missing(self, tensors: Tensors) -> Tensors:
        """Return `tensors` with each text element set to its missing category."""
        filled = dict(tensors)
        for name, span in self._layout.spans.items():
            if tensors[name].dtype.hasobject:
                missing = [normalizer.missing_category for normalizer in self.normalizers[span]]
                filled[name] = np.array(missing, object).reshape(tensors[name].shape)
        return filled

    def validate_categories(self, source_name: str, sample: Tensors, skipped_elements: Collection[int]) -> None:
        """Raise FileError if most values of a categorical column are unknown to the model."""
        columns = list_columns(sample) if self._known else []
        for element in sorted(self._known.keys() - set(skipped_elements)):
            known, column = self._known[element], columns[element]
            if column.dtype.hasobject:
                values = column[[value not in MISSING_CATEGORIES for value in column]]
                # An imputer's encoder has only the missing category.
                is_encoded = bool(known.categories - set(MISSING_CATEGORIES))
                is_unknown = np.array([is_encoded and value not in known.categories for value in values], bool)
            else:
                values = column[~np.isnan(column)]
                is_unknown = _find_unknown_codes(values, known)
            unknown_count = int(is_unknown.sum())
            if unknown_count >= MIN_UNKNOWN_COUNT and 2 * unknown_count > len(values):
                expected = sorted(known.categories or known.tested_codes, key=lambda value: (str(type(value)), value))
                raise FileError(
                    f"In column '{self._layout.names[element]}' of {source_name}, {unknown_count:,} of the "
                    f"first {len(values):,} values are unknown categories to the model, such as "
                    f"{format_names(_format_values(np.unique(values[is_unknown])), 3)}. It knows: "
                    f"{format_names(_format_values(expected), 8) or f'0 to {known.code_count - 1}'}. Encode the "
                    "column as in training. If the values are right, set `expected_output` to confirm that."
                )


def _find_unknown_codes(values: Array, known: KnownValues) -> Bools:
    is_integer = values == np.round(values)
    is_known = np.isin(values, list(known.categories | known.tested_codes))
    is_known |= is_integer & (-known.code_count <= values) & (values < known.code_count)
    if known.tested_codes:
        max_code = 2 * max(known.tested_codes) + UNTESTED_CODE_MARGIN
        if is_known.any():  # codes are dense, so many distinct values may be high ones
            max_code = max(max_code, 2 * len(np.unique(values)))
        is_known |= is_integer & (values <= max_code)
    return ~is_known


def _format_values(values: Collection[object]) -> list[str]:
    return [f"{value!r:.40}" if isinstance(value, str) else f"{value:.10g}" for value in values]

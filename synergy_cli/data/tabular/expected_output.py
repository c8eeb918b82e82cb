"""`expected_output`: compares the model's predictions with those that its source model wrote."""

import math
import re
from dataclasses import replace

import numpy as np

from synergy_cli.core.arrays import Tensors, count_rows, take_rows
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.data.formats.number_parsing import parse_number
from synergy_cli.data.tabular.rows import RowBatch
from synergy_cli.model.model import Model
from synergy_cli.model.targets import choose_targets

RTOL = 1e-4
"""Exports compute in float32, and their sources mostly in float64."""
ATOL_FRACTION = 1e-5
"""`atol` as a fraction of the column's mean absolute value (1 for probabilities), to allow for cancellation."""
MIN_ROUNDED_DECIMALS = 2


class ExpectedOutputValidator:
    """Whether the column has labels or numbers is inferred from `sample`, independently of `rows` and `shard`."""

    def __init__(self, name: str, model: Model, target: str | None, sample: RowBatch) -> None:
        self._name, self._model = name, model
        self._targets = choose_targets(model, target)
        texts = {text for text in sample.keys.expected_outputs[sample.keys.is_valid] if text}
        numbers = [number for number in map(_parse_or_nan, texts) if math.isfinite(number)]
        labels = {text for text in texts if find_class(self._model.columns, text) is not None}
        has_other_numbers = any(math.isfinite(_parse_or_nan(text)) for text in texts - labels)
        is_classifier = len(model.columns) > 1 and (model.has_classes or target == "predicted")
        self._has_labels = is_classifier and bool(labels) and not has_other_numbers
        if len(self._targets or ()) > 1 and not is_classifier:
            raise SynergyError(
                f"`expected_output` is one column, but `target` is all {len(model.columns)} columns of "
                f"'{model.output_name}'. Set `target` to the output that '{name}' contains."
            )
        magnitude = 1 if model.has_classes else math.fsum(map(abs, numbers)) / max(len(numbers), 1)
        self._atol = ATOL_FRACTION * magnitude + _get_rounding_error(texts)

    def validate_rows(self, rows: RowBatch) -> RowBatch:
        """Return `rows` with an error message on each row whose prediction differs."""
        messages, indices = rows.keys.error_messages.copy(), np.flatnonzero(rows.keys.is_valid)
        if len(indices):
            with np.errstate(all="ignore"):
                messages[indices] = self._compare_predictions(
                    rows.get_valid_tensors(), rows.keys.expected_outputs[indices].tolist()
                )
        return replace(rows, keys=replace(rows.keys, error_messages=messages))

    def _compare_predictions(self, tensors: Tensors, texts: list[str | None]) -> list[str | None]:
        try:
            outputs = self._model.predict_output(tensors)
            is_fixed = self._targets is not None and len(self._targets) <= 2 and not self._has_labels
            columns = (
                np.full(len(texts), max(self._targets or ())) if is_fixed else self._model.predict_columns(tensors)
            )
        except RowError as error:
            if (middle := count_rows(tensors) // 2) == 0:
                return [str(error)]
            halves = (slice(middle), slice(middle, None))
            return [
                message
                for half in halves
                for message in self._compare_predictions(take_rows(tensors, half), texts[half])
            ]
        values = outputs[np.arange(len(texts)), columns].tolist()
        return list(map(self._describe_mismatch, texts, columns.tolist(), values, strict=True))

    def _describe_mismatch(self, text: str | None, column: int, value: float) -> str | None:
        if not text:
            return f"The `expected_output` column '{self._name}' is empty. Fill in the prediction."
        label = self._model.columns[column]
        if self._has_labels:
            if find_class(self._model.columns, text) == column:
                return None
            prediction = f"class '{label}'"
        else:
            expected = _parse_or_nan(text)
            if math.isfinite(expected) and abs(value - expected) <= self._atol + RTOL * abs(expected):
                return None
            prediction = f"{value:.7g}" + (f" for '{label}'" if len(self._model.columns) > 1 else "")
        return (
            f"The model predicts {prediction}, but the `expected_output` column '{self._name}' has "
            f"{text:.60}. Check the export, the order of the columns, and `target`."
        )


def find_class(labels: tuple[str, ...], text: str) -> int | None:
    """Return the index of the class that `text` names, if any."""
    if text in labels:
        return labels.index(text)
    number = _parse_or_nan(text)
    for column, label in enumerate(labels):
        if label.casefold() == text.casefold() or _parse_or_nan(label) == number:
            return column
    # `labels` may have renamed the classes that the source model numbered.
    is_index = number in range(len(labels)) and all(math.isnan(_parse_or_nan(label)) for label in labels)
    return int(number) if is_index else None


def _parse_or_nan(text: str) -> float:
    number = parse_number(text)
    return math.nan if number is None else number


def _get_rounding_error(texts: set[str]) -> float:
    """Return half a unit in the last decimal of the most precise number in `texts`."""
    decimal_count = max((len(match[1]) for text in texts if (match := re.search(r"[.,](\d+)", text))), default=0)
    return 0.5 * 10.0**-decimal_count if decimal_count >= MIN_ROUNDED_DECIMALS else 0

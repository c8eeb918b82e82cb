"""Selection of the output columns to explain."""

from contextlib import suppress

from synergy_cli.core.errors import SynergyError, format_names, format_unknown_name
from synergy_cli.model.model import Model


def choose_targets(model: Model, target: str | None) -> tuple[int, ...] | None:
    """Return the column indices for `target`, or None for each row's predicted class."""
    columns = model.columns
    if target == "all" or (len(columns) == 1 and target in (None, "predicted", "0")):
        return tuple(range(len(columns)))
    if target in (None, "predicted") and (reason := model.column_metadata.no_prediction_reason):
        raise SynergyError(
            f"The output '{model.output_name}' has {len(columns)} columns that {reason}. "
            f"Or set `target` to all, or one of: {format_names(columns)}."
        )
    if target == "predicted":
        return None
    if target is None:
        if model.has_classes:
            return (1,) if len(columns) == 2 and not model.has_variable_width else None
        predicted = "the label output's" if model.column_metadata.label_source else "the largest"
        raise SynergyError(
            f"The output '{model.output_name}' has {len(columns)} columns that aren't known to be classes. "
            f"Set `target` to predicted ({predicted}), all, or one of: {format_names(columns)}."
        )
    candidates = [target, *(label for label in columns if label.casefold() == target.casefold())]
    with suppress(ValueError):
        candidates.append(f"{float(target):g}")
    for candidate in candidates:
        if candidate in columns:
            return (columns.index(candidate),)
    if target.isdecimal() and int(target) < len(columns) and not any(map(str.isdecimal, columns)):
        return (int(target),)
    raise SynergyError(format_unknown_name("target", target, ["predicted", "all", *columns]))

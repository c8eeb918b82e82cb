"""Errors in user input. Each message names the cause and the fix."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

FEWER_FEATURES_HINT = "use fewer features (`groups` in a table, fewer `regions`, or a shorter text)"


class SynergyError(ValueError):
    """The usage, spec, model or data is wrong, or the job can't be done right."""


class RowError(SynergyError):
    """A row of a chunk can't be explained. The chunk is split until only that row fails."""


def format_names(names: Iterable[object], limit: int = 12) -> str:
    """Join `names` for a message, truncated after `limit`."""
    texts = [str(name) for name in names]
    suffix = f" and {len(texts) - limit:,} more" if len(texts) > limit else ""
    return ", ".join(texts[:limit]) + suffix


def format_unknown_name(kind: str, name: str, choices: Iterable[str]) -> str:
    """Return the error message for a `name` that is not in `choices`."""
    valid = list(choices)
    nearest = get_close_matches(name, valid, n=1)
    suggestion = f" Did you mean '{nearest[0]}'?" if nearest else ""
    return f"Unknown {kind} '{name}'.{suggestion} Choose from: {format_names(valid, 40)}."


def import_optional(module: str, extra: str) -> ModuleType:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise SynergyError(
            f"This needs the '{extra}' extra, and {error.name} is not installed. "
            f'In your clone of synergy, run: pip install ".[{extra}]"'
        ) from error


def escape_control_characters(text: str) -> str:
    """Escape the control characters of `text`, so that a terminal doesn't interpret them."""
    return text if text.isprintable() else "".join(c if c.isprintable() else repr(c)[1:-1] for c in text)

"""Templates: fixed text around the columns of a row."""

from collections.abc import Sequence
from dataclasses import dataclass
from string import Formatter

from synergy_cli.core.errors import SynergyError, format_unknown_name

PLACEHOLDER_HINT = "Write {name} for a column, and {{ and }} for literal braces."


@dataclass(frozen=True)
class Slot:
    """The characters of a rendered template that hold a column."""

    column: int
    start: int
    end: int


@dataclass(frozen=True)
class Template:
    parts: tuple[str | int, ...]
    """Literal text, or the index of a column."""

    @property
    def is_single_column(self) -> bool:
        return len(self.parts) == 1

    def render_text(self, texts: Sequence[str]) -> tuple[str, list[Slot]]:
        rendered, slots = "", []
        for part in self.parts:
            if isinstance(part, int):
                slots.append(Slot(part, len(rendered), len(rendered) + len(texts[part])))
            rendered += texts[part] if isinstance(part, int) else part
        return rendered, slots


def list_placeholders(templates: Sequence[str]) -> list[str]:
    """Return the distinct names in `templates`, in order. Each {} is named by its index among them."""
    return list(dict.fromkeys(name for fields in _parse_fields(templates) for _, name in fields if name is not None))


def parse_templates(templates: Sequence[str], columns: Sequence[str] | None) -> list[Template]:
    """Without `columns`, there is one text, and the placeholder may have any name."""
    names = list_placeholders(templates)
    columns = columns or names[:1]
    indices = {str(index): index for index in range(len(columns))} | {name: i for i, name in enumerate(columns)}
    for name in (name for name in names if name not in indices):
        raise SynergyError("`template`: " + format_unknown_name("column", name, columns))
    for unused in sorted(set(range(len(columns))) - {indices[name] for name in names}):
        raise SynergyError(f"`template` lacks {{{columns[unused]}}}. Add it, or remove it from `text_column`.")
    if not names:
        raise SynergyError(f"`template` has no placeholder for the text. {PLACEHOLDER_HINT}")
    return [
        Template(tuple(part for text, name in fields for part in (text, name and indices[name]) if part or part == 0))
        for fields in _parse_fields(templates)
    ]


def escape_braces(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")


def _parse_fields(templates: Sequence[str]) -> list[list[tuple[str, str | None]]]:
    """Return, for each template, each literal with the placeholder that follows it."""
    parsed: list[list[tuple[str, str | None]]] = []
    unnamed_count = 0
    for template in templates:
        try:
            fields = list(Formatter().parse(template))
        except ValueError:
            raise SynergyError(f"`template` has an unmatched brace. {PLACEHOLDER_HINT}") from None
        parsed.append([])
        for literal, name, format_spec, conversion in fields:
            if format_spec or conversion:
                raise SynergyError(f"`template` has a format after the placeholder '{name}'. {PLACEHOLDER_HINT}")
            if name == "":
                name, unnamed_count = str(unnamed_count), unnamed_count + 1
            parsed[-1].append((literal, name))
    return parsed

"""Short, distinguishable labels for features and sets, so that a plot fits a phone screen."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import zip_longest

from synergy_cli.core.errors import escape_control_characters
from synergy_cli.report.style import MAX_NAME_LENGTH, shorten_name

MAX_LABEL_LINES = 3
WORD = re.compile(r"[^\W_]+[\W_]*|[\W_]+")


class LabelShortener:
    """Shortens a long name by first eliding the words that occur in the most feature names."""

    def __init__(self, features: Iterable[str]) -> None:
        self._word_counts = Counter(
            word for name in features for word in set(WORD.findall(escape_control_characters(name)))
        )

    def __getitem__(self, name: str) -> str:
        label = escape_control_characters(name)
        words = WORD.findall(label)
        for index in sorted(range(len(words)), key=lambda index: -self._word_counts[words[index]])[:-1]:
            if len(label) <= MAX_NAME_LENGTH or self._word_counts[words[index]] < 2:
                break
            words[index] = "…"
            label = re.sub("…+", "…", "".join(words))
        return shorten_name(label)

    def format_set(self, features: Sequence[str], suffixes: Sequence[str] = ()) -> str:
        """`suffixes` follow the shortened names, such as " = 19"."""
        first, *others = (self[name] + suffix for name, suffix in zip_longest(features, suffixes, fillvalue=""))
        lines = [first]
        for index, name in enumerate(others):
            if len(lines[-1]) + len(name) <= MAX_NAME_LENGTH:
                lines[-1] += f" × {name}"
            elif len(lines) < MAX_LABEL_LINES:
                lines.append(f"× {name}")
            else:
                lines[-1] += f" × {len(others) - index} more"
                break
        return "\n".join(lines)

    def wrap_label(self, name: str) -> list[str]:
        """Wrap a long label onto two lines, at a word boundary if one is near the middle."""
        label = self[name]
        line_length = MAX_NAME_LENGTH // 2 + 2
        if len(label) <= line_length:
            return [label]
        middle = len(label) // 2
        split = min((word.end() for word in WORD.finditer(label)), key=lambda end: abs(end - middle))
        split = split if abs(split - middle) <= line_length // 3 else middle
        return [label[:split].rstrip(), label[split:]]


def deduplicate_labels(labels: Iterable[str]) -> list[str]:
    """Append zero-width spaces to duplicate labels, which an axis would otherwise merge."""
    counts: Counter[str] = Counter()
    unique_labels = []
    for label in labels:
        unique_labels.append(label + "\u200b" * counts[label])
        counts[label] += 1
    return unique_labels

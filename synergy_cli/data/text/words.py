"""Group tokens into words, find sentences and lines, and name the features.

Word boundaries come from the text, since many tokenizers have no word-level pre-tokenizer.
"""

import re
import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise

from sentencex import get_sentence_boundaries

Span = tuple[int, int]

JOINERS = "'’-\u200c\u200d"
_WORD = re.compile(r"[ad][adm]*(?:(?:j|(?<=d)s(?=d))[ad][adm]*)*|[^ ]m*")
"""Matches character classes: don't, well-made and 3.5 are one word each, and so is any other symbol."""


def _classify_character(character: str) -> str:
    """Return a (letter), d (digit), m (mark), j (joiner), s (digit separator), x (other) or a space."""
    category = unicodedata.category(character)
    if character.isspace():
        return " "
    if category == "Lo" and unicodedata.east_asian_width(character) == "W":  # written without spaces
        return "a" if "HANGUL" in unicodedata.name(character, "") else "x"
    if character in JOINERS or character in ".,":
        return "j" if character in JOINERS else "s"
    return {"L": "a", "N": "d", "M": "m"}.get(category[0], "x")


def group_words(text: str, token_spans: Sequence[Span]) -> tuple[list[int], list[str]]:
    """Return each token's word index, and the words. A whitespace token belongs to the next word."""
    text = text[: max((end for _, end in token_spans), default=0)]
    word_ends = [match.end() for match in _WORD.finditer("".join(map(_classify_character, text)))]
    word_index: list[int] = []
    spans: list[Span] = []
    last_word = -1
    for start, end in token_spans:
        first_word = min(bisect_right(word_ends, start), len(word_ends) - 1)
        if first_word > last_word or not spans:
            spans.append((start, end))
        last_word = max(last_word, first_word, min(bisect_right(word_ends, end - 1), len(word_ends) - 1))
        spans[-1] = spans[-1][0], max(spans[-1][1], end)
        word_index.append(len(spans) - 1)
    return word_index, [text[start:end].strip() for start, end in spans]


def find_segment_starts(text: str, split: str) -> list[int]:
    """Return the offset of each sentence or line. Blank ones are part of the one before, or of the first."""
    segments = text.splitlines(keepends=True)
    starts = list(accumulate(map(len, segments), initial=0))
    if split == "sentences":
        starts = [boundary["start_index"] for boundary in get_sentence_boundaries("en", text)] + [len(text)]
    spans = [(start, end) for start, end in pairwise(starts) if text[start:end].strip()]
    # The spaces before a sentence belong to it, as in a token such as " The".
    return [0, *(previous + len(text[previous:start].rstrip(" ")) for (previous, _), (start, _) in pairwise(spans))]


def deduplicate_names(words: Iterable[str]) -> tuple[str, ...]:
    """Name the n-th occurrence of a word `word#n`, for n > 1."""
    names: dict[str, None] = {}
    repeat_counts: Counter[str] = Counter()
    for word in (word or "␣" for word in words):
        name = word
        while name in names:
            repeat_counts[word] += 1
            name = f"{word}#{repeat_counts[word] + 1}"
        names[name] = None
    return tuple(names)

"""The features of a row's texts, according to `split`, `groups` and `fixed`."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import chain

import numpy as np

from synergy_cli.core.arrays import Bools, Ints
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.core.inputs import FIXED, TextLayout
from synergy_cli.data.text.words import Span, deduplicate_names, find_segment_starts, group_words


@dataclass(frozen=True)
class Partition:
    """Named sets of tokens, such as the words of a row."""

    names: tuple[str, ...]
    indices: Ints
    """[token]: an index into `names`, or FIXED for a special token or one of the template."""

    def match_name(self, name: str) -> Bools:
        """Return [token]. `word#1` is the first occurrence of a word."""
        name = name if name in self.names else name.removesuffix("#1")
        is_match: Bools = self.indices == (self.names.index(name) if name in self.names else len(self.names))
        return is_match


@dataclass(frozen=True)
class TokenFeatures:
    features: tuple[str, ...]
    feature_index: Ints
    """[token]"""
    layout: TextLayout
    words: Partition
    matched_patterns: frozenset[str]
    """The entries of `groups` and `fixed` that occur in the row."""

    def fix_tokens(self, is_fixed: Bools) -> TokenFeatures:
        """Take tokens out of their features, and drop the features that have none left."""
        feature_index = np.where(is_fixed, FIXED, self.feature_index)
        retained = np.unique(feature_index[feature_index != FIXED])
        return replace(
            self,
            features=tuple(self.features[index] for index in retained),
            feature_index=np.where(feature_index == FIXED, FIXED, np.searchsorted(retained, feature_index)),
            layout=TextLayout(
                self.layout.columns[retained], self.layout.sentences[retained], self.layout.positions[retained]
            ),
        )


@dataclass(frozen=True)
class FeatureRules:
    split: str
    column_names: Sequence[str]
    groups: Mapping[str, Sequence[str]]
    fixed: Sequence[str]

    def __post_init__(self) -> None:
        for name in (name for name, patterns in self.groups.items() if not patterns):
            raise SynergyError(f"The group '{name}' is empty. List its phrases, or remove it.")
        if set(self.column_names) <= set(self.fixed):
            raise SynergyError("Every text column is fixed, so there is nothing to explain. Remove one from `fixed`.")

    def list_patterns(self) -> list[tuple[str, str]]:
        """Return each column name, phrase or feature name, with its spec key."""
        fixed = [("fixed", pattern) for pattern in self.fixed if pattern not in self.groups]
        return [*fixed, *(("groups", pattern) for pattern in chain(*self.groups.values()))]

    def assign_features(
        self, texts: Sequence[str], tokens: Sequence[str], columns: Ints, starts: Ints, ends: Ints
    ) -> TokenFeatures:
        """`columns`, `starts` and `ends` locate each of `tokens` in `texts`."""
        # Fixed columns come last, so that they don't renumber the repeated words of the others.
        column_order = sorted(range(len(texts)), key=lambda column: self.column_names[column] in self.fixed)
        row = _RowTokens(texts, tokens, columns, starts, ends, column_order)
        partitions = {split: row.split_tokens(split) for split in {"words", "sentences", self.split}}
        words, units = partitions["words"], partitions[self.split]
        matches = {pattern: self._match_pattern(pattern, row, words, units) for _, pattern in self.list_patterns()}
        group_names, indices = list(self.groups), units.indices.copy()
        for index, (name, patterns) in enumerate(self.groups.items(), len(units.names)):
            is_member = np.logical_or.reduce([matches[pattern] for pattern in patterns])
            if (other := indices[is_member].max(initial=0) - len(units.names)) >= 0 and is_member.any():
                raise RowError(f"The groups '{group_names[other]}' and '{name}' overlap. Keep each word in one.")
            indices[is_member] = FIXED if name in self.fixed else index
        for pattern in (pattern for pattern in self.fixed if pattern not in self.groups):
            indices[matches[pattern]] = FIXED
        distinct, first_tokens = np.unique(indices, return_index=True)
        first_tokens = np.sort(first_tokens[distinct != FIXED])
        retained = indices[first_tokens].tolist()
        # A word that has a group's name is renumbered, and no other feature is.
        names = [*units.names, *group_names]
        naming_order = sorted(retained, key=lambda index: index < len(units.names) and names[index] in self.groups)
        features = dict(zip(naming_order, deduplicate_names(names[index] for index in naming_order), strict=True))
        feature_indices = np.full(len(names) + 1, FIXED)
        feature_indices[retained] = np.arange(len(retained))
        return TokenFeatures(
            tuple(features[index] for index in retained),
            feature_indices[indices],
            TextLayout(*(array[first_tokens] for array in (columns, partitions["sentences"].indices, words.indices))),
            words,
            frozenset(pattern for pattern, is_match in matches.items() if is_match.any()),
        )

    def _match_pattern(self, pattern: str, row: _RowTokens, words: Partition, units: Partition) -> Bools:
        """Return [token] for a column, for every occurrence of a phrase, or for a name such as `the#2`."""
        if pattern in self.column_names:
            is_match: Bools = row.columns == self.column_names.index(pattern)
            return is_match
        for flags in (re.NOFLAG, re.IGNORECASE):
            if (is_match := row.match_phrase(pattern, flags, words)).any():
                return is_match
        return is_match if (is_match := units.match_name(pattern)).any() else words.match_name(pattern)


@dataclass(frozen=True)
class _RowTokens:
    texts: Sequence[str]
    tokens: Sequence[str]
    columns: Ints
    starts: Ints
    ends: Ints
    column_order: Sequence[int]

    def _iter_columns(self) -> Iterator[tuple[str, Ints]]:
        """Yield each text and its token indices by offset, as a template may hold a column twice."""
        for column in self.column_order:
            indices = np.flatnonzero(self.columns == column)
            yield self.texts[column], indices[np.argsort(self.starts[indices], kind="stable")]

    def split_tokens(self, split: str) -> Partition:
        partition, names = np.full(len(self.tokens), FIXED), list[str]()
        for text, indices in self._iter_columns():
            spans: list[Span] = list(zip(self.starts[indices].tolist(), self.ends[indices].tolist(), strict=True))
            if split == "tokens":
                local_index, local_names = list(range(len(indices))), [self.tokens[index] for index in indices]
            elif split == "words":
                local_index, local_names = group_words(text, spans)
            else:
                local_index, local_names = _group_segments(text, spans, split)
            partition[indices] = np.add(local_index, len(names))
            names += local_names
        return Partition(deduplicate_names(names), partition)

    def match_phrase(self, phrase: str, flags: re.RegexFlag, words: Partition) -> Bools:
        """Return [token]: the occurrences of `phrase` that consist of whole words."""
        is_match = np.zeros(len(self.tokens), bool)
        expression = re.compile(r"\s+".join(map(re.escape, phrase.split())), flags)
        for text, indices in self._iter_columns():
            starts, ends, word_indices = self.starts[indices], self.ends[indices], words.indices[indices]
            is_blank = np.array([not text[start:end].strip() for start, end in zip(starts, ends, strict=True)], bool)
            for match in expression.finditer(text, 0, int(ends.max(initial=0))):
                is_inside = (starts >= match.start()) & (ends <= match.end()) & ~is_blank
                is_in_words = np.isin(word_indices, word_indices[is_inside])
                if is_inside.any() and (is_inside | is_blank)[is_in_words].all():
                    is_match[indices[is_in_words]] = True
        return is_match


def _group_segments(text: str, token_spans: Sequence[Span], split: str) -> tuple[list[int], list[str]]:
    """Return each token's sentence or line, and their texts. A line break belongs to the segment before it."""
    text = text[: max((end for _, end in token_spans), default=0)]
    first_offset = min((start for start, _ in token_spans), default=0)
    boundaries = [*find_segment_starts(text, split), len(text)]
    segments = np.searchsorted(boundaries[1:-1], [start for start, _ in token_spans], side="right")
    distinct, indices = np.unique(segments, return_inverse=True)
    texts = (text[max(boundaries[segment], first_offset) : boundaries[segment + 1]] for segment in distinct.tolist())
    return indices.tolist(), [" ".join(segment.split()) for segment in texts]

"""Turn a row's texts into token sequences, and assign each token to a feature."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Ints, Tensors
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.core.inputs import FIXED, TextLayout
from synergy_cli.data.text.features import FeatureRules, TokenFeatures
from synergy_cli.data.text.template import Slot, Template, parse_templates
from synergy_cli.data.text.tokenizer import TextTokenizer
from synergy_cli.data.text.words import Span
from synergy_cli.spec.schema import Spec

NO_ID = -1
OUTSIDE_COLUMNS = NO_ID, FIXED, 0, 0
UNSPACED_JOINT = re.compile(r"[\w:.,?!]\w", re.ASCII)

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class EncodedRow:
    """The arrays are [token], over all sequences of the row: two for `score: cosine`, and else one."""

    ids: Ints
    type_ids: Ints
    sequence_index: Ints
    template_ids: Ints
    """For a token that joins a column's edge to the template, the id of the template's part. Else NO_ID."""
    token_features: TokenFeatures
    answer_ids: Ints
    is_truncated: bool
    head_inputs: Tensors = field(default_factory=dict)
    """The inputs of a score's head, without a row axis."""
    metadata: Mapping[str, str] = field(default_factory=dict)

    @property
    def features(self) -> tuple[str, ...]:
        return self.token_features.features

    @property
    def feature_index(self) -> Ints:
        return self.token_features.feature_index

    @property
    def layout(self) -> TextLayout:
        return self.token_features.layout

    def append_tokens(self, ids: Ints) -> EncodedRow:
        """Return the row followed by `ids`, which belong to no feature."""

        def extend_array(array: Ints, value: int) -> Ints:
            return np.append(array, np.full(len(ids), value))

        features = self.token_features
        return replace(
            self,
            ids=np.append(self.ids, ids),
            type_ids=extend_array(self.type_ids, self.type_ids[-1]),
            sequence_index=extend_array(self.sequence_index, 0),
            template_ids=extend_array(self.template_ids, NO_ID),
            token_features=replace(features, feature_index=extend_array(features.feature_index, FIXED)),
        )


class TextEncoder:
    def __init__(self, spec: Spec, tokenizer: TextTokenizer, max_tokens: int) -> None:
        """`spec` has its `score`, `text_column` and `template` resolved."""
        self.tokenizer, self.max_tokens = tokenizer, max_tokens
        self.column_names = spec.text_column or ["text"]
        self.read_columns = [*self.column_names, spec.answer_column] if spec.answer_column else spec.text_column
        """The columns that `encode_row` takes."""
        self._answer, self._has_warned = spec.answer, False
        self.rules = FeatureRules(spec.split or "words", self.column_names, spec.groups, spec.fixed)
        self._is_prompt, self._encodes_separately = spec.score == "answer", spec.score == "cosine"
        columns = range(len(self.column_names))
        if spec.template:
            self.templates = parse_templates(spec.template, spec.text_column)
        else:
            self.templates = [Template(tuple(columns))] if self._is_prompt else [Template((i,)) for i in columns]
        if spec.across and (len(set(self.column_names) - set(spec.fixed)) < 2 or spec.order == 1):
            raise SynergyError("`across` needs two text columns that are not fixed, and an `order` of 2 or more.")
        text_count = len(self.templates)
        if self._encodes_separately and text_count != 2:
            raise SynergyError(
                "`score: cosine` compares two texts. Name two columns in `text_column`, or give `text` twice, "
                "with one `template` for each or none."
            )
        if text_count > (1 if self._is_prompt else 2):
            raise SynergyError(
                f"The model takes {'one text' if self._is_prompt else 'one text or a pair'}, and {text_count} were "
                "given. Join the columns in one `template`, such as '{first} {second}'."
            )

    def encode_row(self, fields: Sequence[str]) -> EncodedRow:
        """Truncate each sequence to `max_tokens`, with its answer. Not thread-safe."""
        texts = fields[: len(self.column_names)]
        answer = fields[-1] if len(fields) > len(texts) else self._answer
        excerpts = [self.tokenizer.cut_excerpt(text, self.max_tokens) for text in texts]
        rendered = [template.render_text(excerpts) for template in self.templates]
        answer_ids = np.empty(0, int)
        if answer is not None:
            prompt, answer_ids = self.tokenizer.split_continuation(rendered[0][0], answer)
            if not self._has_warned and UNSPACED_JOINT.fullmatch(rendered[0][0][-1:] + answer[:1]):
                self._has_warned = True
                log.warning(f"The answer {answer!r:.40} follows the prompt without a space. A word usually needs one.")
            rendered = [(prompt, rendered[0][1])]
        max_tokens = self.max_tokens - (max(len(answer_ids), 1) if self._is_prompt else 0)
        sequences = [[item] for item in rendered] if self._encodes_separately else [rendered]
        tables, tokens, truncations = zip(*(self._tokenize_texts(item, max_tokens) for item in sequences), strict=True)
        ids, type_ids, template_ids, columns, starts, ends = np.concatenate(tables).T
        sequence_index = np.repeat(np.arange(len(tables)), list(map(len, tables)))
        features = self.rules.assign_features(excerpts, np.concatenate(tokens).tolist(), columns, starts, ends)
        is_truncated = any(truncations) or excerpts != list(texts)
        return EncodedRow(ids, type_ids, sequence_index, template_ids, features, answer_ids, is_truncated)

    def _tokenize_texts(self, rendered: Sequence[tuple[str, list[Slot]]], max_tokens: int) -> tuple[Ints, Array, bool]:
        """Return [token, (id, type id, template id, column, start, end)], the tokens, and whether some were cut."""
        has_literals = self._is_prompt or not all(template.is_single_column for template in self.templates)
        texts = [text for text, _ in rendered]
        encoding, is_truncated = self.tokenizer.encode_texts(texts, None if has_literals else max_tokens)
        locations = [
            OUTSIDE_COLUMNS if index is None else self._locate_token(*rendered[index], span)
            for index, span in zip(encoding.sequence_ids, encoding.offsets, strict=True)
        ]
        table = np.column_stack([encoding.ids, encoding.type_ids, np.reshape(locations, (-1, 4))]).astype(int)
        indices = self.tokenizer.find_prompt_tokens(encoding) if self._is_prompt else np.arange(len(table))
        if len(indices) > max_tokens:
            indices, is_truncated = indices[self._truncate_columns(table[indices, 3], len(indices) - max_tokens)], True
        return table[indices], np.array(encoding.tokens, object)[indices], is_truncated

    def _locate_token(self, text: str, slots: Sequence[Slot], span: Span) -> tuple[int, int, int, int]:
        """Return a token's template id, its column, and its span in that column without surrounding whitespace."""
        start, end = span
        if content := text[start:end].strip():
            start = text.index(content, start)
            end = start + len(content)
        elif text[start:end] == " " and any(slot.start == end < slot.end for slot in slots):
            start = end
        overlapping = [
            slot
            for slot in slots
            if max(start, slot.start) < min(end, slot.end) or slot.start <= start == end <= slot.end
        ]
        if not overlapping:
            return OUTSIDE_COLUMNS
        slot = overlapping[0]
        # The space before a word belongs to the word, wherever it comes from.
        literal = text[span[0] : slot.start].rstrip(" ") + text[overlapping[-1].end : span[1]]
        literal_ids = self.tokenizer.encode_plain(literal) if literal else []
        template_id = literal_ids[0] if len(literal_ids) == 1 else NO_ID
        return template_id, slot.column, max(start, slot.start) - slot.start, min(end, slot.end) - slot.start

    def _truncate_columns(self, columns: Ints, excess: int) -> Bools:
        """Return [token]: all but `excess` tokens, which are taken from the longest columns and not the template."""
        ranks = np.full(len(columns), -1)
        for column in np.unique(columns[columns != FIXED]):
            indices = np.flatnonzero(columns == column)
            ranks[indices[::-1] if self.tokenizer.truncation_side == "left" else indices] = np.arange(len(indices))
        if excess >= (ranks >= 0).sum():
            raise RowError(f"The template and the answer leave no room for text in {self.max_tokens:,} tokens.")
        is_retained = np.ones(len(columns), bool)
        is_retained[np.argsort(ranks, kind="stable")[-excess:]] = False
        return is_retained

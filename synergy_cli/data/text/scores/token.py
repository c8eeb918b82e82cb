"""`score: token`: the logit of one position, and for a tagger of one label there."""

from dataclasses import replace
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Floats, Ints, Tensors
from synergy_cli.core.errors import RowError, SynergyError, format_unknown_name
from synergy_cli.core.inputs import FIXED
from synergy_cli.data import sidecar_files
from synergy_cli.data.text.encoder import EncodedRow
from synergy_cli.data.text.model_inputs import TextInputBuilder
from synergy_cli.data.text.scores.positions import PositionScore
from synergy_cli.data.text.tokenizer import TextTokenizer
from synergy_cli.model.graph.score_heads import LABELS, POSITIONS, append_token_head
from synergy_cli.model.loader import ModelFile
from synergy_cli.spec.schema import Spec

OUTSIDE_LABEL = "O"
"""The tag of a token that belongs to no entity."""


class TokenScore(PositionScore):
    unit = "logit"

    def __init__(
        self, spec: Spec, file: ModelFile, output_name: str, builder: TextInputBuilder, tokenizer: TextTokenizer
    ) -> None:
        super().__init__(spec, file, output_name, builder, tokenizer)
        if spec.target == "all":
            raise SynergyError("`score: token` explains one position. Set `target` to predicted, a word or an index.")
        self.proto = append_token_head(file.proto, output_name, log_softmax=False)
        self.target = "" if spec.target in (None, "predicted") else str(spec.target)
        self.labels = sidecar_files.resolve_labels(spec.labels or [])
        self.removes_tokens = str(spec.baseline).lower() == "remove"

    def bind_probe(self, row: EncodedRow, tensors: Tensors, tokenizer: TextTokenizer) -> EncodedRow:
        label_count = self.compute_probe_logits(tensors, np.zeros(1, np.int64)).shape[1]
        if self.labels and len(self.labels) != label_count:
            raise SynergyError(
                f"`labels` has {len(self.labels):,} names, but the output '{self.output_name}' has {label_count:,} "
                "for each token. Give one name for each."
            )
        self.predicts_words = label_count >= tokenizer.vocabulary_size and not self.labels
        names = map(tokenizer.get_token if self.predicts_words else str, range(label_count))
        self.labels = self.labels or tuple(names)
        self.position_target, self.label_target = self._parse_target()
        return self._select_token(row, len(row.ids) - 1, 0)

    def describe_settings(self) -> dict[str, Any]:
        has_labels = len(self.labels) > 1 and not self.predicts_words
        return super().describe_settings() | ({"labels": self.labels} if has_labels else {})

    def _parse_target(self) -> tuple[str, int | None]:
        """Split POSITION:LABEL, of which either may be left out."""
        if len(self.labels) == 1:
            return self.target, 0
        position, separator, label = self.target.rpartition(":")
        if not separator and (label not in self.labels or label.isdecimal()):
            return self.target, None
        if label in self.labels:
            return position, self.labels.index(label)
        if label.isdecimal() and int(label) < len(self.labels):
            return position, int(label)
        if position and label:
            raise SynergyError("`target`: " + format_unknown_name("label", label, self.labels))
        return self.target, None

    def bind_row(self, row: EncodedRow, tensors: Tensors, tokenizer: TextTokenizer) -> EncodedRow:
        positions = self._list_candidates(row, tokenizer)
        position, label = positions[0], self.label_target
        if len(positions) > 1 or label is None:
            logits = self._mask_labels(self.compute_logits(tensors, positions), len(positions))
            index, label = divmod(int(logits.argmax()), logits.shape[1])
            position = positions[index]
        words = row.token_features.words
        word = words.names[words.indices[position]] if words.indices[position] != FIXED else None
        target = f"{position}:{self.labels[label]}" if len(self.labels) > 1 else str(position)
        token = word or tokenizer.get_token(row.ids[position])
        return replace(self._select_token(row, int(position), label), metadata={"target": target, "token": token})

    def _list_candidates(self, row: EncodedRow, tokenizer: TextTokenizer) -> Ints:
        """Return the position that `target` names, or those among which the largest logit decides."""
        target, words = self.position_target, row.token_features.words
        if target.isdecimal() and int(target) < len(row.ids):
            return np.array([int(target)])
        if target:
            if not (is_match := words.match_name(target)).any():
                message = format_unknown_name("word", target, words.names)
                raise RowError(f"`target`: {message} Or give a token index below {len(row.ids)}.")
            return np.flatnonzero(is_match)[:1]
        if self.predicts_words:
            mask_token, mask_id = tokenizer.find_special_token("mask") or ("mask token", -1)
            if mask_id not in row.ids:
                raise RowError(f"The text has no {mask_token}. Add one, or set `target` to a word.")
            return np.flatnonzero(row.ids == mask_id)[:1]
        # A question answering model points at its first special token if there is no answer.
        return np.flatnonzero((words.indices != FIXED) | (len(self.labels) == 1))

    def _mask_labels(self, logits: Floats, position_count: int) -> Floats:
        """Rule out the labels that `target` doesn't name. Among positions, an entity is sought."""
        if self.label_target is not None:
            return np.where(np.arange(logits.shape[1]) == self.label_target, logits, -np.inf)
        return np.where(np.array(self.labels) == OUTSIDE_LABEL, -np.inf, logits) if position_count > 1 else logits

    def _select_token(self, row: EncodedRow, position: int, label: int) -> EncodedRow:
        features = row.token_features
        if self.removes_tokens:  # A removed word would have no position to score.
            words = features.words.indices
            features = features.fix_tokens(words == words[position])
        head_inputs = {POSITIONS: np.array([position], np.int64), LABELS: np.array([label], np.int64)}
        return replace(row, token_features=features, head_inputs=head_inputs)

"""Tokenization by a tokenizer.json, with the overrides of its sidecar files."""

from collections.abc import Sequence
from math import ceil
from pathlib import Path

import numpy as np
from tokenizers import Encoding, Tokenizer, normalizers, pre_tokenizers, processors

from synergy_cli.core.arrays import Ints
from synergy_cli.core.errors import RowError, SynergyError
from synergy_cli.data import sidecar_files
from synergy_cli.data.text.model_inputs import Padding
from synergy_cli.data.text.settings import (
    LEFT_PADDED_FAMILIES,
    OFFSET_POSITION_FAMILIES,
    PAD_TYPE_IDS,
    TokenizerSettings,
)

OVERRIDES: dict[type, dict[str, str]] = {
    normalizers.BertNormalizer: {
        "do_lower_case": "lowercase",
        "strip_accents": "strip_accents",
        "tokenize_chinese_chars": "handle_chinese_chars",
    },
    pre_tokenizers.ByteLevel: {"add_prefix_space": "add_prefix_space"},
}
"""Component → key in tokenizer_config.json → the attribute that it sets."""
START_TOKENS = ("<|endoftext|>", "<s>", "<|begin_of_text|>", "</s>")
MAX_TOKENS = 2**13
"""The default limit, for a model that declares none."""
MAX_CHARACTERS_PER_TOKEN = 100
"""An upper bound, used to truncate a very long text before tokenizing it."""


class TextTokenizer:
    def __init__(self, path: Path, model_path: Path | None = None) -> None:
        path = path / "tokenizer.json" if path.is_dir() else path
        text = sidecar_files.read_text("tokenizer", path)
        try:
            self._tokenizer = Tokenizer.from_str(text)
        except Exception as error:  # the library raises nothing narrower
            raise SynergyError(
                f"`tokenizer`: {path} is not a tokenizer.json ({error}). "
                "In transformers, tokenizer.save_pretrained() writes one."
            ) from None
        if getattr(self._tokenizer.model, "dropout", None):
            raise SynergyError(f"`tokenizer`: dropout in {path} makes the tokens random. Set it to null.")
        self.settings = settings = TokenizerSettings(path, model_path)
        self.paths = [path, *settings.paths]
        self._padding, self._truncation = self._tokenizer.padding or {}, self._tokenizer.truncation or {}
        self.truncation_side = settings.get_side("truncation_side", self._truncation)
        declared = settings.values.get("model_max_length"), self._truncation.get("max_length")
        self.max_tokens = next((count for count in declared if isinstance(count, int) and 0 < count < 2**31), None)
        """The model's maximum sequence length, if these files declare it."""
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._apply_overrides()

    def apply_sentence_config(self) -> None:
        """Apply the settings with which sentence-transformers overrides an embedding model's tokenizer."""
        config = self.settings.read_file("sentence_bert_config.json")
        if isinstance(config.get("max_seq_length"), int):
            self.max_tokens = config["max_seq_length"]
        if config.get("do_lower_case"):
            steps = filter(None, [normalizers.Lowercase(), self._tokenizer.normalizer])
            self._tokenizer.normalizer = normalizers.Sequence(list(steps))

    def _apply_overrides(self) -> None:
        """Override tokenizer.json with the settings that transformers' tokenizer classes apply."""
        values = self.settings.values
        self._tokenizer.encode_special_tokens = bool(values.get("split_special_tokens"))
        if self.settings.tokenizer_family is None:
            return
        for component in (self._tokenizer.normalizer, self._tokenizer.pre_tokenizer):
            for key, attribute in OVERRIDES.get(type(component), {}).items():
                if isinstance(values.get(key), bool):
                    setattr(component, attribute, values[key])

    def find_padding(self, model_length: int | None, has_mask: bool) -> Padding:
        family = self.settings.tokenizer_family or ""
        default_side = "left" if family in LEFT_PADDED_FAMILIES else "right"
        side = self.settings.get_side("padding_side", self._padding, default_side)
        type_id = PAD_TYPE_IDS.get(family, self._padding.get("pad_type_id", 0))
        length = model_length
        # Right padding shifts no token, so it can be omitted if there is an attention mask.
        if length is None and not (has_mask and side == "right"):
            length, multiple = self._padding.get("length"), self._padding.get("pad_to_multiple_of") or 1
            if length:
                length = ceil(length / multiple) * multiple
            elif multiple > 1 and not has_mask:
                raise SynergyError(
                    f"`tokenizer`: pad_to_multiple_of is {multiple} in {self.paths[0]}, which is supported "
                    "only for a model with an attention mask or a fixed length. Export the model with either."
                )
        return Padding(self.find_pad_id(), type_id, side, length)

    def find_pad_id(self) -> int:
        token = self.settings.get_token("pad")
        candidates = (
            self._tokenizer.token_to_id(token) if isinstance(token, str) else None,
            self._padding.get("pad_id"),
            self.settings.model_config.get("pad_token_id"),
            (self.find_special_token("pad") or ("", 0))[1],
        )
        return next(token_id for token_id in candidates if isinstance(token_id, int) and token_id >= 0)

    def find_first_position(self, is_required: bool) -> int:
        """Return the position id of the first token. If `is_required`, raise SynergyError when it is ambiguous."""
        family = self.settings.model_family
        if family is None and isinstance(self._tokenizer.post_processor, processors.RobertaProcessing):
            family = "roberta"
        is_fairseq = [self._tokenizer.id_to_token(token_id) for token_id in (0, 1)] == ["<s>", "<pad>"]
        if family is None and is_fairseq and is_required:
            raise SynergyError(
                "The model takes position ids, which start at 0 or at 2 with this vocabulary, depending on "
                "model_type. Put the model's config.json beside it."
            )
        return self.find_pad_id() + 1 if family in OFFSET_POSITION_FAMILIES else 0

    @property
    def vocabulary_size(self) -> int:
        return int(self._tokenizer.get_vocab_size(with_added_tokens=False))

    def count_special_tokens(self, segment_count: int) -> int:
        return int(self._tokenizer.num_special_tokens_to_add(segment_count == 2))

    def find_special_token(self, role: str) -> tuple[str, int] | None:
        """Return the token for `role`, such as mask, pad or unk, and its id."""
        declared = self.settings.get_token(role), self._padding.get(f"{role}_token")
        for token in (*declared, f"[{role.upper()}]", f"<{role}>"):
            if isinstance(token, str) and (token_id := self._tokenizer.token_to_id(token)) is not None:
                return token, token_id
        return None

    def find_start_id(self) -> int:
        """Return the id that stands for a text without any token, as in transformers' `generate`."""
        for role in ("bos", "eos"):
            if isinstance(token_id := self.settings.model_config.get(f"{role}_token_id"), int):
                return token_id
            if token := self.find_special_token(role):
                return token[1]
        token_ids = map(self._tokenizer.token_to_id, START_TOKENS)
        return next((token_id for token_id in token_ids if token_id is not None), self.find_pad_id())

    def get_token(self, token_id: int) -> str:
        return self._tokenizer.id_to_token(int(token_id)) or f"<{token_id}>"

    def cut_excerpt(self, text: str, max_tokens: int) -> str:
        """Return the part of `text` that may survive truncation to `max_tokens`."""
        max_characters = max_tokens * MAX_CHARACTERS_PER_TOKEN
        return text[-max_characters:] if self.truncation_side == "left" else text[:max_characters]

    def encode_texts(self, texts: Sequence[str], max_tokens: int | None) -> tuple[Encoding, bool]:
        """Encode one text or a pair, and return whether it was truncated to `max_tokens`. Not thread-safe."""
        first, second = texts[0], texts[1] if len(texts) > 1 else None
        encoding = self._tokenizer.encode(first, second)
        if max_tokens is None or len(encoding) <= max_tokens:
            return encoding, False
        strategy = self._truncation["strategy"] if any(texts[1:]) and self._truncation else "longest_first"
        self._tokenizer.enable_truncation(max_tokens, strategy=strategy, direction=self.truncation_side)
        try:
            return self._tokenizer.encode(first, second), True
        except Exception:  # the library raises nothing narrower
            raise RowError(
                f"The tokenizer's truncation strategy {strategy} can't truncate the pair to {max_tokens:,} tokens. "
                "Shorten the other text."
            ) from None
        finally:
            self._tokenizer.no_truncation()

    def encode_plain(self, text: str) -> list[int]:
        """Return the ids of `text`, without added special tokens."""
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def find_prompt_tokens(self, encoding: Encoding) -> Ints:
        """Return the indices of all tokens but an added end token, and an added start token that the text has too."""
        text_indices = [index for index, text in enumerate(encoding.sequence_ids) if text is not None] or [0]
        first, ids = text_indices[0], encoding.ids
        return np.arange(first if first and ids[0] == ids[first] else 0, min(text_indices[-1] + 1, len(ids)))

    def split_continuation(self, prompt: str, answer: str) -> tuple[str, Ints]:
        """Return the prompt and the answer's ids, as in their joint encoding if that has a boundary between them."""
        joint_ids = self.encode_plain(prompt + answer)
        for candidate in (prompt, prompt.rstrip(" ")):  # A trailing space joins the answer's first token.
            prompt_ids = self.encode_plain(candidate)
            if len(prompt_ids) < len(joint_ids) and joint_ids[: len(prompt_ids)] == prompt_ids:
                return candidate, np.array(joint_ids[len(prompt_ids) :])
        if not (answer_ids := self.encode_plain(answer)):
            raise RowError("The answer is empty. Fill it in, or leave the row out.")
        return prompt, np.array(answer_ids)

    def decode_continuation(self, prompt_ids: Ints, answer_ids: Ints) -> str:
        """A decoder may drop the space before its first token, so the prompt is decoded too."""
        prompt, joint = (
            self._tokenizer.decode(ids.tolist(), skip_special_tokens=False)
            for ids in (prompt_ids, np.append(prompt_ids, answer_ids))
        )
        return str(joint[len(prompt) :])

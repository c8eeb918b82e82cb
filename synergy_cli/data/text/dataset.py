"""A dataset with one row per text. Features differ per row, and the baseline replaces each of their tokens."""

import logging
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pkgutil import resolve_name
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Ints, Tensors, join_rows, take_rows
from synergy_cli.core.errors import RowError, SynergyError, format_names
from synergy_cli.core.formatting import format_row_label
from synergy_cli.core.inputs import FIXED, InputBatch
from synergy_cli.data.dataset import Chunk, Dataset
from synergy_cli.data.formats.sources import DataSource
from synergy_cli.data.sidecar_files import describe_file
from synergy_cli.data.tabular.rows import RowKeys, RowSelector
from synergy_cli.data.text import model_kind, resolution
from synergy_cli.data.text.encoder import NO_ID, EncodedRow, TextEncoder
from synergy_cli.data.text.model_inputs import REMOVED_ID, Padding, TextInputBuilder, assign_roles
from synergy_cli.data.text.reader import TextRow, find_text_sources, read_texts
from synergy_cli.data.text.scores.base import TextScore, add_prefix
from synergy_cli.data.text.settings import TokenizerSettings
from synergy_cli.data.text.tokenizer import MAX_TOKENS, TextTokenizer
from synergy_cli.methods.base import GradientMethod
from synergy_cli.methods.registry import METHODS
from synergy_cli.model.analysis import embeddings
from synergy_cli.model.analysis.classes import extract_scores
from synergy_cli.model.batching import outputs_match
from synergy_cli.model.function import FUNCTION_INPUT
from synergy_cli.model.loader import ModelFile
from synergy_cli.model.model import Model
from synergy_cli.model.outputs import choose_output, drop_unread_inputs
from synergy_cli.spec.schema import TEXT_BASELINES, Spec

SCORES = {"answer": "answer:AnswerScore", "cosine": "cosine:CosineScore", "token": "token:TokenScore"}
"""The value of `score` → its module in `scores/`, and its class."""
VALIDATION_TEXTS = ("It was not good.", "The film was bad, not good.")
MAX_VALIDATION_TOKENS = 16
MAX_TRUNCATION_WARNINGS = 10

log = logging.getLogger(__name__)


class TextDataset(Dataset):
    features = None

    def __init__(self, spec: Spec, file: ModelFile | None) -> None:
        assert spec.tokenizer is not None
        self.tokenizer = TextTokenizer(spec.tokenizer, file.paths[0] if file and file.paths else None)
        self.model_kind, self.output_name = model_kind.recognize_model(file, spec, self.tokenizer.settings.model_config)
        self.spec = spec = self._resolve_keys(spec, file)
        self._original_model = file = file and (file if spec.score else drop_unread_inputs(file, self.output_name, ()))
        """Retained until `validate_model` has compared the adapted model with it."""
        self.input_builder = self._create_input_builder(file)
        self.max_tokens = self._find_max_tokens(file)
        self.encoder = TextEncoder(spec, self.tokenizer, self.max_tokens)
        self._validate_patterns()
        self.baseline_kind = spec.baseline.lower() if isinstance(spec.baseline, str) else ""
        self._removes_tokens = self.baseline_kind == "remove"
        self._uses_gradients = any(isinstance(METHODS[name], GradientMethod) for name in spec.method)
        self.replacement_token, self.replacement_token_id = self._find_replacement_token()
        self._validate_vocabulary(file)
        self._is_unbatched = False
        self.score: TextScore | None = None
        if spec.score:
            score_class = resolve_name(f"synergy_cli.data.text.scores.{SCORES[spec.score]}")
            self.score = score_class(spec, file, self.output_name, self.input_builder, self.tokenizer)
        self.has_row_targets = self.score is not None
        self._validation_row = self._encode_validation_row()
        self.embedding_split = self._find_embedding_split(file)
        self._validation_ids = self._create_validation_rows()
        self.probes = self._embed_rows(self._validation_ids)
        self._list_files(self.tokenizer.settings)

    def _resolve_keys(self, spec: Spec, file: ModelFile | None) -> Spec:
        """Return `spec` with the keys that the model's files and the inputs decide, and open the inputs."""
        if file is None and spec.score:
            raise SynergyError("`score` needs an ONNX model. Have the function return the score to explain.")
        keys: dict[str, Any] = {"score": resolution.resolve_score(spec, self.model_kind, self.output_name)}
        if keys["score"] == "cosine" and file:
            self.tokenizer.apply_sentence_config()
            has_token_axis = model_kind.has_token_axis(file, self.output_name, default=spec.pooling is not None)
            keys |= resolution.resolve_embedding_keys(spec, self.tokenizer.settings, has_token_axis)
        sources = [] if spec.text else find_text_sources(spec)
        first_source = next(iter(sources), None)
        keys["text_column"] = resolution.resolve_columns(spec.model_copy(update=keys), self.model_kind, first_source)
        spec = spec.model_copy(update=keys)
        self._sources_by_name = {source.name: source for source in sources or find_text_sources(spec)}
        self.sources = list(self._sources_by_name)
        self.resolved_keys = keys
        return spec

    def _list_files(self, settings: TokenizerSettings) -> None:
        source_paths = (source.path for source in self._sources_by_name.values() if source.path)
        self.paths = [*self.tokenizer.paths, *source_paths, *settings.model_paths.values()]
        records = {name: describe_file(path) for name, path in settings.model_paths.items()}
        self.preparation = {
            "tokenizer": list(map(describe_file, self.tokenizer.paths)),
            "max_tokens": self.max_tokens,
            **({"model_config": records.pop("config.json")} if "config.json" in records else {}),
            **({"embedding_config": list(records.values())} if records else {}),
        }

    def _create_input_builder(self, file: ModelFile | None) -> TextInputBuilder:
        by_role = assign_roles(file.inputs if file else (replace(FUNCTION_INPUT, dtype=np.dtype(np.int64)),))
        model_length, tokenizer = by_role["ids"].shape[0], self.tokenizer
        if self.spec.score:  # Each sequence runs at its own length, unless the model's is fixed.
            padding = Padding(tokenizer.find_pad_id(), length=model_length)
        else:
            padding = tokenizer.find_padding(model_length, has_mask="mask" in by_role)
        empty_id = None if padding.length and not self.spec.score else tokenizer.find_start_id()
        return TextInputBuilder(by_role, padding, tokenizer.find_first_position("positions" in by_role), empty_id)

    def _find_max_tokens(self, file: ModelFile | None) -> int:
        table_size = embeddings.find_position_count(file.proto) if file else None
        model_limit = self.input_builder.fixed_length or (table_size and table_size - self.input_builder.first_position)
        limit = min(filter(None, (model_limit, self.spec.max_tokens or self.tokenizer.max_tokens)), default=MAX_TOKENS)
        text_count = 1 if self.spec.score == "cosine" else len(self.spec.template or self.spec.text_column or [""])
        if limit <= (special_count := self.tokenizer.count_special_tokens(text_count)) + 1:
            hint = "Export the model for longer texts." if limit == model_limit else "Raise `max_tokens`."
            raise SynergyError(f"{limit} tokens leave no room for text, as {special_count} are special. {hint}")
        return limit

    def _validate_patterns(self) -> None:
        """Raise SynergyError for an entry of `groups` or `fixed` that no row has. Selecting rows changes nothing."""
        rules = self.encoder.rules
        unmatched = {pattern: key for key, pattern in rules.list_patterns() if pattern not in rules.column_names}
        for source in self._sources_by_name.values():
            for text in self._read_rows(source) if unmatched else ():
                try:
                    matched = self._encode_text(text).token_features.matched_patterns
                except RowError:  # It may be the row that has them, and its own message says more.
                    return
                unmatched = {pattern: key for pattern, key in unmatched.items() if pattern not in matched}
                if not unmatched:
                    return
        for pattern, key in unmatched.items():
            raise SynergyError(
                f"`{key}`: no text has '{pattern}'. Give whole words, a name such as the#2, "
                f"or a column: {format_names(rules.column_names)}."
            )

    def _find_replacement_token(self) -> tuple[str | None, int]:
        """Return the token that replaces those of absent features, and its id."""
        special_tokens = {role: self.tokenizer.find_special_token(role) for role in TEXT_BASELINES[:-1]}
        choices: dict[str, tuple[str | None, int]] = {role: token for role, token in special_tokens.items() if token}
        choices["remove"] = None, REMOVED_ID
        if self.baseline_kind not in choices:
            usable = [kind for kind in choices if kind != "remove" or not self._uses_gradients]
            raise SynergyError(
                f"`baseline`: with this tokenizer, give one of: {', '.join(usable)}."
                if usable
                else "The tokenizer has no mask, pad or unk token. Name one in its tokenizer_config.json."
            )
        return choices[self.baseline_kind]

    def _validate_vocabulary(self, file: ModelFile | None) -> None:
        table_shape = embeddings.find_table_shape(file.proto, self.input_builder.ids_name) if file else None
        if table_shape and table_shape[0] < self.tokenizer.vocabulary_size:
            raise SynergyError(
                f"The tokenizer has {self.tokenizer.vocabulary_size:,} tokens and the model {table_shape[0]:,}. "
                "Give the tokenizer that the model was trained with."
            )

    def _find_embedding_split(self, file: ModelFile | None) -> embeddings.EmbeddingSplit | None:
        if not self._uses_gradients:
            return None
        if file is None:
            raise SynergyError(
                "Gradient methods require embeddings, which a Python function of token ids doesn't expose. "
                "Give an ONNX model, or use a binary method such as shapley-taylor."
            )
        proto = self.score.inline_cache() if self.score else file.proto
        split = embeddings.split_at_embedding(proto, self.input_builder.ids_name)
        if self._removes_tokens:
            raise SynergyError(
                "Gradient methods interpolate between token embeddings, so they can't remove words. "
                f"Use a binary method such as shapley-taylor{self._suggest_baselines()}."
            )
        return split

    def _encode_validation_row(self) -> EncodedRow:
        texts = VALIDATION_TEXTS[: len(self.score.prefixes) if self.score else 1]
        spec = Spec(model="", baseline="", text_column=list(texts), score=self.spec.score)
        row = TextEncoder(spec, self.tokenizer, min(self.max_tokens, MAX_VALIDATION_TOKENS)).encode_row(texts)
        return self.score.bind_probe(row, self._create_rows(row, np.True_), self.tokenizer) if self.score else row

    def _create_validation_rows(self) -> Tensors:
        """Return the ids of the baseline, the odd features only, and the full text.

        For a score, two rows before the last share prefixes of different lengths with it.
        """
        features = self._validation_row.feature_index
        partial_masks = [features % 2 == 1, *([features != 1, features != 3] if self.score else [])]
        rows = self._create_rows(self._validation_row, features == FIXED, *partial_masks, np.True_)
        return self.input_builder.drop_removed_tokens(rows) if self._removes_tokens and not self.score else rows

    def _create_rows(self, row: EncodedRow, *token_masks: Bools | np.bool) -> Tensors:
        """Return one row for each mask [token], with the replacement token wherever the mask is False."""
        builder, rows = self.input_builder, []
        absent_ids = np.where(row.template_ids == NO_ID, self.replacement_token_id, row.template_ids)
        for is_present in token_masks:
            tensors = {name: array[None] for name, array in row.head_inputs.items()}
            for prefix, tokens in self._list_sequences(row):
                ids = np.where(is_present, row.ids, absent_ids)[tokens]
                sequence = builder.build_row(ids, row.type_ids[tokens])
                if self._removes_tokens or self.score:  # `drop_removed_tokens` restores the padding
                    sequence[builder.ids_name][0] = builder.pad_tokens(ids, REMOVED_ID)
                tensors |= add_prefix(prefix, sequence)
            rows.append(tensors)
        return join_rows(rows)

    def _list_sequences(self, row: EncodedRow) -> list[tuple[str, Bools]]:
        """Return the prefix of each sequence's input names, and its tokens."""
        prefixes = self.score.prefixes if self.score else ("",)
        return [(prefix, row.sequence_index == index) for index, prefix in enumerate(prefixes)]

    def _embed_rows(self, rows: Tensors) -> Tensors:
        if not self.embedding_split:
            return rows
        if not self.score:
            return self.embedding_split.embed_tokens(rows)
        embedded: dict[str, Array] = {}
        for prefix, sequence in zip(self.score.prefixes, self.score.split_sequences(rows), strict=True):
            embedded |= add_prefix(prefix, self.embedding_split.embed_tokens(self.score.create_feeds(sequence)))
        return embedded

    def adapt_model(self, file: ModelFile) -> ModelFile:
        file, split = self._original_model or file, self.embedding_split
        if not self.score:
            return replace(file, proto=split.proto) if split else file
        if not split:
            return replace(file, prepare=self.score.prepare_model)
        differentiable = replace(file, proto=self.score.join_sequences(split.proto))
        return replace(file, prepare=partial(self.score.prepare_differentiable_model, differentiable))

    def validate_model(self, model: Model) -> None:
        original, self._original_model = self._original_model, None
        if self.embedding_split and original:
            if self.score:
                expected = self.score.list_fallbacks()[-1].compute_scores(self._validation_ids)
            else:
                scores = extract_scores(original.proto, choose_output(original.proto, model.output_name))
                expected = embeddings.evaluate_tensor(scores, scores.graph.output[0].name, self._validation_ids)
            if not outputs_match(expected, model.predict_output(self.probes), model.noise.relative):
                raise SynergyError(
                    "The model gives other scores from embeddings than from ids, so it reads the ids in a "
                    "second way too. Use a binary method such as shapley-taylor."
                )
        if self._removes_tokens and not self.input_builder.fixed_length and not self.score:
            self._choose_neutral_padding(model)

    def _choose_neutral_padding(self, model: Model) -> None:
        """Select a padding side that doesn't change the scores. Without one, coalitions can't share a batch."""
        row, padding = self._validation_row, self.input_builder.padding
        is_present = row.feature_index % 2 == 1
        unpadded = model.run(self.input_builder.build_row(row.ids[is_present], row.type_ids[is_present]))
        for side in dict.fromkeys((padding.side, "right", "left")):
            self.input_builder = replace(self.input_builder, padding=replace(padding, side=side))
            if outputs_match(unpadded, model.run(self._create_validation_rows())[1:2], model.noise.relative):
                return
        self._is_unbatched = True

    def _suggest_baselines(self) -> str:
        roles = [role for role in TEXT_BASELINES[:-1] if self.tokenizer.find_special_token(role)]
        return f", or set `baseline` to {' or '.join(roles)}" if roles else ""

    def iter_chunks(self) -> Iterator[Chunk]:
        truncated_count = 0
        for source, text in self._iter_selected_rows():
            keys = RowKeys.from_positions(source, np.array([text.row_index]))
            keys.ids[0] = text.id
            try:
                row = self._encode_row(text)
            except RowError as error:
                keys.error_messages[0] = str(error)
                batch = self._create_batch(self._validation_row, keys.positions)
                metadata = {"target": None} if self.score else {}
                batch = replace(batch, features=(), feature_index={}, text_layout=None, metadata=metadata)
                yield Chunk(keys, batch.take_rows(slice(0)))
                continue
            truncated_count += row.is_truncated
            if row.is_truncated and truncated_count <= MAX_TRUNCATION_WARNINGS:
                retained_end = "last" if self.tokenizer.truncation_side == "left" else "first"
                label = format_row_label(text.row_index, source=source)
                log.warning(f"{label} is cut to its {retained_end} {self.max_tokens:,} tokens.")
            yield Chunk(keys, self._create_batch(row, keys.positions))
        if truncated_count > MAX_TRUNCATION_WARNINGS:
            log.warning(f"In all, {truncated_count:,} texts are cut.")

    def _encode_text(self, text: TextRow) -> EncodedRow:
        if text.error_message:
            raise RowError(text.error_message)
        return self.encoder.encode_row(text.segments)

    def _encode_row(self, text: TextRow) -> EncodedRow:
        """Raise RowError if `text` is unreadable, too long or empty."""
        row = self._encode_text(text)
        if row.is_truncated and not self.spec.truncate:
            raise RowError(
                f"The text is longer than the limit of {self.max_tokens:,} tokens. Shorten it, or set `truncate`."
            )
        if not row.token_features.words.names or not all(tokens.any() for _, tokens in self._list_sequences(row)):
            raise RowError("The text is empty. Fill it in, or leave the row out.")
        if self.score:
            row = self.score.bind_row(row, self._create_rows(row, np.True_), self.tokenizer)
        if not row.features:
            raise RowError("The row has no features, as its text is empty or fixed. Fill it in, or leave the row out.")
        return row

    def _create_batch(self, row: EncodedRow, row_indices: Ints) -> InputBatch:
        endpoints = self._embed_rows(self._create_rows(row, row.feature_index == FIXED, np.True_))
        feature_index: dict[str, Array] = {name: np.full(tensor[0].size, FIXED) for name, tensor in endpoints.items()}
        varying_input = self.embedding_split.embedding_name if self.embedding_split else self.input_builder.ids_name
        for prefix, tokens in self._list_sequences(row):
            token_features = self.input_builder.pad_tokens(row.feature_index[tokens], FIXED)
            name = prefix + varying_input
            feature_index[name] = token_features.repeat(len(feature_index[name]) // len(token_features))
        return InputBatch(
            row.features,
            feature_index,
            rows=take_rows(endpoints, slice(1, 2)),
            positions=row_indices,
            baselines=take_rows(endpoints, slice(1)),
            weights=np.ones(1),
            input_transform=self.input_builder.drop_removed_tokens if self._removes_tokens and not self.score else None,
            is_unbatched=self._is_unbatched,
            text_layout=row.layout,
            metadata=row.metadata,
        )

    def _read_rows(self, source: DataSource) -> Iterator[TextRow]:
        return read_texts(source, self.encoder.read_columns, self.spec.id, raise_errors=len(self.sources) == 1)

    def _iter_selected_rows(self) -> Iterator[tuple[str, TextRow]]:
        selector, row_count = RowSelector(self.spec.rows, self.spec.shard, self.spec.ids), 0
        for source_name, source in self._sources_by_name.items():
            for text in takewhile(lambda text: text.row_index < selector.end, self._read_rows(source)):
                row_count = max(row_count, text.row_index + 1)
                if selector.select_rows(np.array([text.row_index]), [text.id])[0]:
                    yield source_name, text
        selector.validate_ranges(row_count)

    def count_rows(self) -> int:
        return sum(1 for _ in self._iter_selected_rows())

    def get_sha256(self, source: str) -> str | None:
        return self._sources_by_name[source].sha256

    def build_baseline_record(self) -> Any:
        return {"kind": self.baseline_kind, "token": self.replacement_token}


open_dataset = TextDataset

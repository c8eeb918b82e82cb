"""`score: cosine`: the similarity of two texts under an embedding model.

The game is the dot product of two vector-valued games, so each side is encoded once for each of its own coalitions.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from threading import Lock
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Bools, Floats, Ints, Tensors, take_rows
from synergy_cli.core.game import ModelGame
from synergy_cli.core.inputs import InputBatch
from synergy_cli.core.parallel import parallel_map
from synergy_cli.data.text.encoder import EncodedRow
from synergy_cli.data.text.model_inputs import REMOVED_ID, TextInputBuilder
from synergy_cli.data.text.scores.base import TextScore, find_distinct_rows, list_sequence_keys
from synergy_cli.data.text.scores.pooling import compute_pooling_weights
from synergy_cli.data.text.tokenizer import TextTokenizer
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.graph.score_heads import POOLING_WEIGHTS, SECOND_TOWER_PREFIX, append_pooling, join_towers
from synergy_cli.model.loader import ModelFile
from synergy_cli.spec.schema import Spec

MIN_NORM = 1e-12
"""As in torch's `normalize`, so that a zero embedding has a cosine of 0."""
MAX_BLOCK_SIZE = 4096
"""Each coalition of a block holds two embeddings."""


class CosineScore(TextScore):
    unit = "cosine similarity"
    prefixes = ("", SECOND_TOWER_PREFIX)

    def __init__(
        self, spec: Spec, file: ModelFile, output_name: str, builder: TextInputBuilder, tokenizer: TextTokenizer
    ) -> None:
        super().__init__(spec, file, output_name, builder, tokenizer)
        self.pooling = spec.pooling
        self.proto = append_pooling(file.proto, output_name, self.pooling)

    def bind_row(self, row: EncodedRow, tensors: Tensors, tokenizer: TextTokenizer) -> EncodedRow:
        return replace(row, metadata={"target": "cosine"})

    def describe_settings(self) -> dict[str, Any]:
        return super().describe_settings() | {"pooling": self.pooling}

    def create_feeds(self, tensors: Tensors) -> Tensors:
        feeds = self.builder.drop_removed_tokens(tensors)
        lengths = np.maximum((tensors[self.builder.ids_name] != REMOVED_ID).sum(axis=1, keepdims=True), 1)
        mask = np.arange(feeds[self.builder.ids_name].shape[1]) < lengths
        return {**feeds, POOLING_WEIGHTS: compute_pooling_weights(self.pooling or "mean", mask)}

    def split_sequences(self, tensors: Tensors) -> list[Tensors]:
        names = [item.name for item in self.builder.inputs.values()]
        return [{name: tensors[prefix + name] for name in names} for prefix in self.prefixes]

    def join_sequences(self, proto: pb.ModelProto) -> pb.ModelProto:
        return join_towers(proto)

    def compute_scores(self, tensors: Tensors) -> Floats:
        return EmbeddingCache(self).compute_cosines(tensors)

    def list_towers(self, inputs: InputBatch) -> list[Bools]:
        feature_indices = (inputs.feature_index[prefix + self.builder.ids_name] for prefix in self.prefixes)
        return [np.isin(np.arange(inputs.feature_count), indices) for indices in feature_indices]

    def create_game(self, game: ModelGame) -> ModelGame:
        return CosineGame(game, self)


class _PendingBatch:
    """A batch that whichever thread needs it first encodes."""

    def __init__(self, encode_batch: Callable[[], Array]) -> None:
        self._encode_batch: Callable[[], Array] | None = encode_batch
        self._lock = Lock()

    def encode_once(self, blocking: bool) -> None:
        if self._lock.acquire(blocking):
            try:
                if self._encode_batch:
                    vectors = self._encode_batch().astype(np.float64)
                    self.vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), MIN_NORM)
                    self._encode_batch = None
            finally:
                self._lock.release()


class EmbeddingCache:
    """The unit embeddings of token sequences, of either side. Threads may share it."""

    def __init__(self, score: CosineScore) -> None:
        self.score = score
        self._entries: dict[bytes, tuple[_PendingBatch, int]] = {}
        self._lock = Lock()

    def __len__(self) -> int:
        return len(self._entries)

    def embed_sequences(self, tensors: Tensors) -> tuple[Floats, Ints]:
        """Return the embeddings [distinct sequence, dimension], and each row's index among them."""
        keys = list_sequence_keys(tensors[self.score.builder.ids_name])
        rows, inverse = find_distinct_rows(keys)
        with self._lock:
            new_rows = np.array([row for row in rows if keys[row] not in self._entries], int)
            for indices in self.score.iter_batches(take_rows(tensors, new_rows)):
                batch = _PendingBatch(partial(self.score.run_batch, take_rows(tensors, new_rows[indices])))
                self._entries |= {keys[row]: (batch, index) for index, row in enumerate(new_rows[indices])}
            entries = [self._entries[keys[row]] for row in rows]
        batches = list(dict.fromkeys(batch for batch, _ in entries))
        parallel_map(lambda batch: batch.encode_once(blocking=False), batches)
        for batch in batches:
            batch.encode_once(blocking=True)
        return np.array([batch.vectors[index] for batch, index in entries]), inverse

    def compute_cosines(self, tensors: Tensors) -> Floats:
        """Return [point, 1]."""
        (left, left_rows), (right, right_rows) = map(self.embed_sequences, self.score.split_sequences(tensors))
        cosines: Floats = np.vecdot(left[left_rows], right[right_rows])[:, None]
        return cosines


class CosineGame(ModelGame):
    def __init__(self, game: ModelGame, score: CosineScore) -> None:
        self.cache = EmbeddingCache(score)
        super().__init__(game.inputs, self.cache.compute_cosines, 1, game.noise, min(game.batch_size, MAX_BLOCK_SIZE))

    def count_calls(self, coalition_counts: Ints) -> Ints:
        return np.full_like(coalition_counts, len(self.cache))

    def evaluate_all_coalitions(self, pair_indices: Ints, players: Ints) -> Floats:
        """The table is the product of the two sides' tables of embeddings."""
        score, [pair_players] = self.cache.score, players
        sides = score.list_towers(self.inputs)
        bits = [np.flatnonzero(is_member[pair_players]) for is_member in sides]
        if not np.array_equal(np.concatenate(bits), np.arange(len(pair_players))):  # a feature is in both texts
            return super().evaluate_all_coalitions(pair_indices, players)
        tables = []
        for side, side_bits in enumerate(bits):
            masks = np.zeros((2 ** len(side_bits), self.inputs.feature_count), bool)
            masks[:, pair_players[side_bits]] = np.arange(len(masks))[:, None] >> np.arange(len(side_bits)) & 1
            points = {}
            for name, feature_index in self.inputs.feature_index.items():
                empty, full = self.inputs.get_endpoints(name, pair_indices)
                points[name] = np.where(masks[:, feature_index], full, empty)
            vectors, rows = self.cache.embed_sequences(score.split_sequences(points)[side])
            tables.append(vectors[rows])
        table: Floats = (tables[1] @ tables[0].T).reshape(1, 1, -1)
        return table

"""Verifying that the results hold each selected row exactly once, before an output is published."""

from collections import deque
from collections.abc import Iterable, Iterator

import numpy as np
import polars as pl

from synergy_cli.data.dataset import Chunk
from synergy_cli.data.tabular.rows import FILE_ERROR_POSITION, RowKeys


class RowMismatchError(RuntimeError):
    """The results skip or repeat a row. No input causes this, so it is reported as a bug."""


class RowVerifier:
    """Compares the results with the dataset's rows as they were read, before chunking and the journal."""

    def __init__(self, method_count: int, source_count: int) -> None:
        self._method_count, self._has_sources = method_count, source_count > 1
        self._pending: deque[RowKeys] = deque()

    def record_rows(self, chunks: Iterable[Chunk]) -> Iterator[Chunk]:
        for chunk in chunks:
            if len(chunk):
                self._pending.append(chunk.keys)
            yield chunk

    def verify_rows(self, metadata: pl.DataFrame) -> None:
        """Require `metadata` to explain the next pending rows, in order, once for each method and target."""
        if not self._pending:
            raise RowMismatchError(f"{len(metadata):,} explanations follow the last selected row.")
        keys, key_columns = self._pending.popleft(), ["source", "row"] if self._has_sources else ["row"]
        rows = metadata
        if len(metadata) > 1:
            rows = metadata.filter(pl.struct(key_columns).rle_id().diff().fill_null(1) > 0).select(key_columns)
        while len(keys) < len(rows) and self._pending:  # the dataset's chunks may have been merged
            keys = RowKeys.concatenate([keys, self._pending.popleft()])
        expected = keys.take_rows(slice(len(rows)))
        positions = rows["row"].fill_null(FILE_ERROR_POSITION) if rows["row"].has_nulls() else rows["row"]
        is_valid = np.array_equal(positions.to_numpy(), expected.positions)
        if self._has_sources:
            is_valid &= rows["source"].to_list() == expected.sources.tolist()
        if len(metadata) > len(rows) or self._method_count > 1:
            is_valid &= metadata.n_unique([*key_columns, "method"]) == len(rows) * self._method_count
            is_valid &= metadata.n_unique([*key_columns, "method", "target"]) == len(metadata)
        if not is_valid:
            raise RowMismatchError(f"The results from {_format_first_row(keys)} on skip or repeat a row.")
        if len(rows) < len(keys):
            self._pending.appendleft(keys.take_rows(slice(len(rows), None)))

    def verify_complete(self) -> None:
        if self._pending:
            raise RowMismatchError(f"The results end before {_format_first_row(self._pending[0])}.")


def _format_first_row(keys: RowKeys) -> str:
    return f"row {keys.positions[0]} of {keys.sources[0]}"

"""Paths as the user wrote them. A result is shared, so it must not reveal the spec file's directory."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import polars as pl

from synergy_cli.results.block import ResultBatch


class PathAliases:
    def __init__(self, prefixes: Mapping[str, str]) -> None:
        """`prefixes` maps each absolute prefix that loading the spec added to the text that it replaced."""
        self._prefixes = prefixes
        alternatives = "|".join(map(re.escape, sorted(prefixes, key=len, reverse=True)))
        self._pattern = re.compile(rf"(?<![^\s'\"(])(?:{alternatives})(?=\S)")

    def restore_paths(self, value: Any) -> Any:
        """Return JSON data with each path as written, also where it is part of a message."""
        if not self._prefixes:
            return value
        if isinstance(value, dict):
            return {key: self.restore_paths(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self.restore_paths(item) for item in value]
        if isinstance(value, str):
            return self._pattern.sub(lambda match: self._prefixes[match[0]], value)
        return value

    def restore_batch_paths(self, batch: ResultBatch) -> ResultBatch:
        if not self._prefixes:
            return batch
        metadata = batch.metadata
        for name in ("source", "message"):
            texts = metadata[name].drop_nulls().unique().to_list()
            metadata = metadata.with_columns(pl.col(name).replace(texts, self.restore_paths(texts)))
        return replace(batch, metadata=metadata)

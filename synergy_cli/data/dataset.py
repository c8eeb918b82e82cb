"""The Dataset interface, which tables, images and texts implement."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from synergy_cli.core.arrays import Tensors
from synergy_cli.core.inputs import InputBatch
from synergy_cli.data.tabular.rows import RowKeys
from synergy_cli.model.loader import ModelFile
from synergy_cli.model.model import Model


@dataclass(frozen=True)
class Chunk:
    keys: RowKeys
    inputs: InputBatch
    """The rows without an error."""

    def __len__(self) -> int:
        return len(self.keys)


class Dataset(ABC):
    features: tuple[str, ...] | None
    """None where each row has its own."""
    fixed: tuple[str, ...] = ()
    """The names of the columns and inputs that keep the row's value."""
    probes: Tensors
    """A few valid model inputs, the same whatever `rows` and `shard` are. The first is a baseline."""
    sources: list[str]
    """The possible values of `RowKeys.sources`."""
    paths: list[Path]
    """Every file that is read, so that none is overwritten."""
    preparation: Mapping[str, Any] = {}
    """For the record: how files become tensors, and the hashes of the other files that this takes."""
    resolved_keys: Mapping[str, Any] = {}
    """The spec's keys whose values depend on the data, such as the one-hot `groups`."""
    has_row_targets: bool = False
    """Whether `InputBatch.metadata` names each row's target, so that the names aren't known in advance."""
    model_file: ModelFile | None = None
    """The model that it was opened for, before `adapt_model`."""
    allows_baseline_rows: bool = False
    """Whether all rows may equal the baseline, as those of one call of an Explainer may."""
    is_single_pass: bool = False
    """Whether the rows come through a pipe, and so can't be read again."""
    is_streaming: bool = False
    """Whether each chunk must be answered before the next is awaited."""

    def adapt_model(self, file: ModelFile) -> ModelFile:
        """Return the model that takes this dataset's tensors."""
        return file

    def validate_model(self, model: Model) -> None:  # noqa: B027
        """Raise SynergyError if `model` doesn't interpret the tensors as this dataset builds them."""

    @abstractmethod
    def iter_chunks(self) -> Iterator[Chunk]:
        """Yield the selected rows in order, with the same chunk boundaries in every run."""

    @abstractmethod
    def count_rows(self) -> int | None:
        """Return the number of rows that `iter_chunks` yields, if it can be known. It may take a pass over the data."""

    @abstractmethod
    def get_sha256(self, source: str) -> str | None:
        """Return the hash of `source`. That of a pipe is known only once it has ended."""

    @abstractmethod
    def build_baseline_record(self) -> Any:
        """Return the resolved baseline, as JSON data."""

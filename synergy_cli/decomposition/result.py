"""A decomposition, computed or read from its JSON file."""

import json
from collections.abc import Iterator, Mapping
from itertools import chain, product
from pathlib import Path
from typing import Any

import polars as pl

from synergy_cli.core.errors import SynergyError, format_unknown_name
from synergy_cli.decomposition import presentation
from synergy_cli.results.formats.base import BOM
from synergy_cli.results.result import translate_read_errors

FORMAT_HEADER = {"format": "synergy-decomposition", "version": 1}
CONSTRAINT_FORMATS = ("xgboost", "lightgbm", "ebm")
STATISTICS = ("variance_share", "h2", "loss_increase")
HEADER_BYTES = 256


class Decomposition(Mapping[str, Any]):
    """The JSON document. Its keys are attributes too, as in `result.h2_total` and `result.sets`."""

    def __init__(self, document: dict[str, Any]) -> None:
        self._document = document

    def __getitem__(self, key: str) -> Any:
        return self._document[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._document)

    def __len__(self) -> int:
        return len(self._document)

    def __getattr__(self, name: str) -> Any:
        if name not in vars(self).get("_document", ()):
            raise AttributeError(name)
        return self._document[name]

    def __repr__(self) -> str:
        return "\n".join(presentation.list_sentences(self))

    def _repr_markdown_(self) -> str:
        return self.to_markdown()

    def to_dict(self) -> dict[str, Any]:
        return dict(self._document)

    def to_markdown(self, top: int = presentation.DEFAULT_TOP) -> str:
        return presentation.render_markdown(self, top)

    def to_frame(self) -> pl.DataFrame:
        """Return one row for the model (size 0, with h2_total as its h2), each feature and each set."""
        statistics = [name for name in STATISTICS if name != "loss_increase" or "loss" in self]
        names = [f"feature_{number}" for number in range(1, len(self["orders"]) + 1)]
        schema = {"segment": pl.String} if "segments" in self else {}
        schema |= {"size": pl.Int64, **dict.fromkeys(names, pl.String)}  # type: ignore[dict-item]
        schema |= {f"{name}{suffix}": pl.Float64 for name in statistics for suffix in ("", "_error")}  # type: ignore[misc]
        rows = []
        for part in (item for item in (self, *self.get("segments", ())) if "skipped" not in item):
            model = {"features": [], "h2": part["h2_total"], "h2_error": part["h2_total_error"]}
            for entry in (model, *(item | {"features": [item["name"]]} for item in part["features"]), *part["sets"]):
                row = entry | {"segment": part.get("segment"), "size": len(entry["features"])}
                row |= dict(zip(names, entry["features"], strict=False))
                rows.append([row.get(column) for column in schema])
        return pl.DataFrame(rows, schema, orient="row")

    def to_constraints(self, library: str, top: int = presentation.DEFAULT_TOP) -> list[list[Any]]:
        """Return the `top` strongest sets as `interaction_constraints`, or as an EBM's `interactions`.

        A set is included if its share exceeds its error, and if with labels it lowers the loss.
        """
        if library not in CONSTRAINT_FORMATS:
            raise SynergyError(format_unknown_name("library", library, CONSTRAINT_FORMATS))
        run = self["run"]
        strongest = [
            [run["feature_columns"][name] for name in entry["features"]]
            for entry in self["sets"]
            if entry["variance_share"] > entry["variance_share_error"] and entry.get("loss_increase", 1) > 0
        ][:top]
        if library == "ebm":  # its terms are of columns, so a group gives one term for each of its columns
            return [sorted(columns) for members in strongest for columns in product(*members)]
        # The boosters never split on a column that is in no list.
        singles = [[columns] for columns in run["feature_columns"].values()]
        singles += [[[column]] for column in range(len(run["columns"]))]
        constraints: list[list[int]] = []
        for members in strongest + singles:
            columns = sorted(chain(*members))
            if members in strongest or not any(set(columns) <= set(other) for other in constraints):
                constraints.append(columns)
        if library == "xgboost" and run["has_column_names"]:
            return [[run["columns"][column] for column in columns] for columns in constraints]
        return constraints


def is_decomposition(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        prefix = file.read(HEADER_BYTES).removeprefix(BOM)
    return prefix.lstrip().startswith(b"{") and f'"{FORMAT_HEADER["format"]}"'.encode() in prefix


def read_decomposition(path: Path | str) -> Decomposition:
    """Read a file that `synergy decompose --format json` wrote."""
    if not is_decomposition(path := Path(path)):
        raise SynergyError(f"{path} is not a decomposition. Give a JSON file that `synergy decompose --out` wrote.")
    with translate_read_errors(path):
        decomposition = Decomposition(json.loads(path.read_bytes()))
        if decomposition["version"] != FORMAT_HEADER["version"]:
            raise SynergyError(
                f"{path} is in decomposition format {decomposition['version']}, from a later synergy. Upgrade."
            )
        decomposition.to_frame(), decomposition.to_markdown()  # they read every key, so a damaged file fails here
    return decomposition

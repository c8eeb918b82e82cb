"""The JSON files that `shapiq.InteractionValues.load` reads, one for each explanation."""

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

from synergy_cli.methods.registry import METHODS
from synergy_cli.results.block import ResultBatch
from synergy_cli.results.formats.base import OutputFormat, dump_json

ESTIMATORS = frozenset({"sampled", "series", "path"})


def iter_documents(batch: ResultBatch) -> Iterator[tuple[dict[str, Any], str]]:
    rows = batch.metadata.iter_rows(named=True)
    for metadata, offset, count in zip(rows, batch.entry_offsets, batch.entry_counts, strict=True):
        if metadata["status"] == "failed":
            continue
        set_indices, values = (batch.entries[name][offset : offset + count] for name in ("set", "value"))
        members = batch.get_members(metadata["order"])[set_indices].tolist()
        keys = [",".join(str(member) for member in row if member >= 0) or "Empty" for row in members]
        header = build_header(metadata, len(batch.features), [metadata["engine"]])
        data = dict(zip(keys, values.tolist(), strict=True))
        yield metadata, dump_json({"metadata": header, "features": batch.features, "data": data}) + "\n"


def build_header(metadata: Mapping[str, Any], feature_count: int, engines: Iterable[str]) -> dict[str, Any]:
    """Return the keywords of `shapiq.InteractionValues`, other than its values."""
    return {
        "n_players": feature_count,
        "index": getattr(METHODS[metadata["method"]], "shapiq_index", None) or metadata["method"],
        "max_order": min(metadata["order"], feature_count),
        "min_order": 0,
        "estimated": bool(ESTIMATORS & {*engines, *(metadata.get("term_engines") or "").split(", ")}),
        "estimation_budget": metadata["model_calls"],
        "baseline_value": metadata["baseline_prediction"],
    }


FORMAT = OutputFormat(iter_documents=iter_documents)

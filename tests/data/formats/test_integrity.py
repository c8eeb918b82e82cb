"""An input that changes during a run is rejected."""

import hashlib
import os

import numpy as np
import polars as pl
import pytest

from synergy_cli import SynergyError, explain
from synergy_cli.data.formats import integrity
from synergy_cli.data.formats.raw_table import ParseHints
from synergy_cli.data.formats.sources import FileSource

ROWS = np.random.default_rng(0).integers(1, 9, (50, 2)).astype(float)
WRITERS = {
    "rows.csv": lambda path, rows: pl.DataFrame(rows, schema=["a", "b"]).write_csv(path),
    "rows.jsonl": lambda path, rows: pl.DataFrame(rows, schema=["a", "b"]).write_ndjson(path),
    "rows.parquet": lambda path, rows: pl.DataFrame(rows, schema=["a", "b"]).write_parquet(path),
    "rows.npy": np.save,
}


def explain_with_change(path, change, **keys):
    """Calls `change` at the first model call, which comes after the pass for the median."""
    pending = [change]

    def predict(rows):
        while pending:
            pending.pop()()
        return rows.prod(axis=1)

    return explain(predict, path, **{"baseline": "median"} | keys)


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("keys", [{}, {"rows": 0, "baseline": "zeros"}], ids=["all", "first row"])
@pytest.mark.parametrize("change", ["truncate", "rewrite", "append", "delete"])
def test_a_changed_input_is_rejected(tmp_path, name, keys, change):
    path, write = tmp_path / name, WRITERS[name]
    write(path, ROWS)
    changes = {
        "truncate": lambda: os.truncate(path, path.stat().st_size // 2),
        "rewrite": lambda: write(path, ROWS[::-1].copy()),
        "append": lambda: write(path, np.tile(ROWS, (2, 1))),
        "delete": path.unlink,
    }
    with pytest.raises(SynergyError, match=f"{name} changed"):
        explain_with_change(path, changes[change], **keys)


def test_a_touched_input_is_accepted(tmp_path):
    WRITERS["rows.csv"](path := tmp_path / "rows.csv", ROWS)
    result = explain_with_change(path, lambda: os.utime(path, (0, 0)))
    assert result.run["inputs"][0]["sha256"] == hashlib.sha256(path.read_bytes()).hexdigest()


def test_changed_bytes_are_detected_without_file_metadata(tmp_path, monkeypatch):
    monkeypatch.setattr(integrity, "_get_version", lambda status: ())
    monkeypatch.setattr(integrity, "HASH_BLOCK_BYTES", 64)
    WRITERS["rows.csv"](path := tmp_path / "rows.csv", ROWS)
    file, content = FileSource(str(path)), path.read_bytes()
    assert file.sha256 == hashlib.sha256(content).hexdigest()
    for changed in (content[:128], content[:-2] + b"5\n", content + b"1,1\n"):
        path.write_bytes(changed)
        with pytest.raises(SynergyError, match="changed"), file.open(ParseHints()):
            pass

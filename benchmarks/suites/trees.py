"""Tree ensembles, on cells drawn from a grid: CPU seconds on one core, after imports, loading the model included.

TREES_SEED chooses the draw, and TREES_CELLS, such as `0:4`, a part of it. Seed 0 was used for tuning.
"""

import os
from contextlib import suppress
from math import ceil
from typing import NamedTuple

import numpy as np

from benchmarks.harness import WORK_DIRECTORY, ReportLine, run_script
from synergy_cli.core.formatting import format_count

CELL_COUNT = 16
IMPORT_SECONDS, MAX_PEER_SECONDS = 6, 40
MAX_RELATIVE_ERROR = 1e-4


class Cell(NamedTuple):
    library: str
    depth: int
    """0 is unlimited."""
    feature_count: int
    baseline_count: int
    row_count: int
    order: int

    def format_description(self):
        return (
            f"{self.library}, depth {self.depth or 'unlimited'}, {self.feature_count:,} features, "
            f"{format_count(self.baseline_count, 'baseline')}, {self.row_count:,} rows, order {self.order}"
        )


GRID = Cell(
    ("xgboost", "lightgbm", "forest"), (3, 6, 10, 0), (16, 200, 2000), (1, 10, 100, 1000), (200, 20000), (1, 2, 3)
)


def draw_cells(seed):
    """A Latin hypercube sample: the levels of each factor occur equally often."""
    rng = np.random.default_rng(seed)
    factors = [rng.permutation(np.resize(rng.permutation(levels), CELL_COUNT)).tolist() for levels in GRID]
    return [Cell(*levels) for levels in zip(*factors, strict=True)]


def run():
    start, stop = map(int, os.environ.get("TREES_CELLS", f"0:{CELL_COUNT}").split(":"))
    for cell in draw_cells(int(os.environ.get("TREES_SEED", "1")))[start:stop]:
        yield compare_with_peers(cell)


def compare_with_peers(cell):
    product, peers = time_product(cell), time_peers(cell)
    notes = [f"ours timed on {product.output['sample']}"]
    if not peers:
        return ReportLine(
            cell.format_description(), product, note=f"{notes[0]}; every peer exceeds its time or memory limit"
        )
    name, best = min(peers.items(), key=lambda item: item[1].seconds)
    notes.append(f"{name} on {best.output['sample']}")
    notes += [f"{other} takes {run.seconds:.3g} s" for other, run in peers.items() if other != name]
    values = {tuple(members): value for members, value in product.output["first"]}
    differences = [
        abs(values.get(tuple(members), 0) - value) / max(map(abs, values.values()))
        for run in peers.values()
        for members, value in run.output["first"]
    ]
    if differences:
        assert max(differences) < MAX_RELATIVE_ERROR, (
            f"{cell.format_description()}: the values differ by {max(differences):.0e}"
        )
        notes.append(f"values differ by {max(differences):.0e}")
    return ReportLine(cell.format_description(), product, name, best, note="; ".join(notes))


def time_product(cell):
    return run_script("ours", "tree_explain", train_model(cell).with_suffix(".onnx"), *cell[3:])


def time_peers(cell):
    """A peer is stopped once its sample has taken twice the best peer's whole job, or MAX_PEER_SECONDS."""
    peers = {}
    for name in ["shap experimental", "shap", "shapiq", "WOODELF"][0 if cell.order == 1 else 2 :]:
        timeout = IMPORT_SECONDS + ceil(min([MAX_PEER_SECONDS, *(2 * run.seconds for run in peers.values())]))
        with suppress(RuntimeError):
            peers[name] = run_script("shap", "tree_peers", name, train_model(cell), *cell[3:], timeout)
    return peers


def train_model(cell):
    """Return the path of the cell's estimator, which is trained once."""
    path = WORK_DIRECTORY / "trees" / str(cell.feature_count) / f"{cell.library}-{cell.depth}.joblib"
    if not path.with_suffix(".onnx").exists():
        run_script("shap", "tree_models", *cell[:3])
    return path

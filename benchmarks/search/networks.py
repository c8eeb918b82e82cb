"""Games of two pretrained networks, from `make pretrained language-models`."""

import json
from pathlib import Path

import polars as pl

from benchmarks.harness import ROOT, WORK_DIRECTORY
from synergy_cli.runner.job import open_job
from synergy_cli.spec.loader import load_spec

TEXTS = json.loads(Path(__file__).with_name("texts.json").read_text())
RERANKER = ROOT / "sample_models/pretrained/reranker"


def create_spec(family, variant, n, **keys):
    """ResNet-18 on a grid of `n` regions against black, or a reranker on a query and a passage of `n` words in all."""
    if family == "image":
        side = round(n**0.5)
        return load_spec(ROOT / "configs/image.yaml", {"regions": f"{side}x{side}"} | keys)
    query, passage = (text.replace(",", " ,").replace(".", " .").split() for text in TEXTS[variant])
    path = WORK_DIRECTORY / f"{variant}-{n}.csv"
    pl.DataFrame({"query": " ".join(query), "passage": " ".join(passage[: n - len(query)])}).write_csv(path)
    files = {"model": RERANKER / "model.onnx", "tokenizer": RERANKER / "tokenizer.json", "inputs": path}
    return load_spec(None, files | {"text_column": ["query", "passage"], "baseline": "mask"} | keys)


class NetworkGame:
    def __init__(self, spec):
        job = open_job(spec)
        self.inputs, self.planner, model = next(job.dataset.iter_chunks()).inputs, job.planner, job.planner.model
        self.targets = job.planner.targets or model.predict_columns(self.inputs.rows).tolist()
        self.game = model.create_game(self.inputs, self.targets)

    def __call__(self, masks):
        return self.game.evaluate_coalitions(self.inputs.positions, masks[None].astype(bool))[0, 0]

"""TOOL FILE WIDTH: the time to read a table into the float32 arrays that a model takes."""

import json
import sys
import time

import numpy as np
import polars as pl

from synergy_cli.data.tabular.dataset import TabularDataset
from synergy_cli.model.signature import InputSpec, Signature
from synergy_cli.spec.schema import Spec

tool, path, width = sys.argv[1:]
start = time.perf_counter()
if tool == "ours":
    signature = Signature((InputSpec("x", np.dtype(np.float32), (int(width),)),))
    count = sum(map(len, TabularDataset(Spec(model="", inputs=path, baseline="zeros"), signature).iter_chunks()))
else:
    readers = {"csv": pl.read_csv, "parquet": pl.read_parquet, "jsonl": pl.read_ndjson}
    count = len(readers[path.rpartition(".")[2]](path).to_numpy(order="c").astype(np.float32))
print(json.dumps({"seconds": time.perf_counter() - start, "rows": count}))

"""The synergies of query words with passage words, by shapiq on the same ONNX file.

python -m benchmarks.scripts.language_shapiq JOB.json

shapiq has no estimator for low-order Möbius terms, so its ExactComputer runs on each pair's own two-player game. With
`shared`, a Game evaluates each of the distinct coalitions once instead, which is the least that a black box needs.
Imports and loading are not timed.
"""

import json
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import product
from pathlib import Path

import numpy as np
import onnxruntime as ort
import shapiq

BATCH_SIZE = 4


class CosineGame(shapiq.Game):
    def __init__(self, job):
        super().__init__(job["query_length"] + job["passage_length"], normalize=False)
        options = ort.SessionOptions()
        options.intra_op_num_threads = 1
        self.job, self.session = job, ort.InferenceSession(job["model"], options)
        self.pool = ThreadPoolExecutor(job["cores"])

    def embed_side(self, side, coalitions):
        is_present = np.pad(coalitions, ((0, 0), (0, 1)), constant_values=True)[:, side["feature_index"]]
        ids = np.where(is_present, side["ids"], self.job["mask_id"])
        feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": np.zeros_like(ids)}
        vectors = self.session.run(None, feeds)[0].mean(axis=1, dtype=np.float64)
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    def value_function(self, coalitions):
        def compute_cosines(batch):
            return np.vecdot(*(self.embed_side(side, batch) for side in self.job["sides"]))

        batches = np.array_split(coalitions, max(len(coalitions) // BATCH_SIZE, min(len(coalitions), 2)))
        return np.concatenate(list(self.pool.map(compute_cosines, batches)))


def compute_pair(game, pair):
    def evaluate_pair(coalitions):
        masks = np.zeros((len(coalitions), game.n_players), bool)
        masks[:, pair] = coalitions
        return game(masks)

    return shapiq.ExactComputer(game=evaluate_pair, n_players=2)("Moebius", 2)[0, 1]


if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    game = CosineGame(job)
    pairs = list(product(range(job["query_length"]), range(job["query_length"], game.n_players)))
    start = time.perf_counter()
    if sys.argv[2] == "shared":
        table = game([(), *((player,) for player in range(game.n_players)), *pairs])
        values = [table[-len(pairs) + k] - table[1 + i] - table[1 + j] + table[0] for k, (i, j) in enumerate(pairs)]
    else:  # The time is linear in the pairs, so a part of them is scaled up.
        values = [compute_pair(game, list(pair)) for pair in pairs[: int(sys.argv[2])]]
    seconds = (time.perf_counter() - start) * len(pairs) / len(values)
    print(json.dumps({"seconds": seconds, "values": list(map(float, values))}))

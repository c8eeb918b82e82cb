"""TOOL WEIGHTS ROWS COUNT [STEPS]: a peer's values for a softplus classifier's log-odds, saved as TOOL.npy.

Pairs are written as ours are: one unhalved value for each, after the single features.
"""

import importlib.util
import json
import sys
import time
from pathlib import Path

import numpy as np
import torch

tool, weights, rows, count, *steps = sys.argv[1:]
dtype = torch.float64 if tool.startswith("autograd") else torch.float32
layers = [torch.tensor(array, dtype=dtype) for array in np.load(weights).values()]
x = torch.tensor(np.load(rows)[: int(count)], dtype=dtype)


def compute_log_odds(x):
    for depth in range(0, len(layers), 2):
        x = torch.addmm(layers[depth + 1], torch.nn.functional.softplus(x) if depth else x, layers[depth])
    return x[:, 1:] - x[:, :1]


def flatten_by_set(matrix):
    first, second = np.triu_indices(matrix.shape[-1], 1)
    return torch.cat([matrix.diagonal(0, 1, 2), (matrix + matrix.mT)[:, first, second]], dim=1)


def build_captum():
    from captum.attr import IntegratedGradients

    def explain():
        # Blocks of points that stay in the cache.
        parts = x.split(4096 // int(steps[0]))
        return torch.cat(
            [IntegratedGradients(compute_log_odds).attribute(part, target=0, n_steps=int(steps[0])) for part in parts]
        )

    return explain


def build_path_explain(use_expectation=True):
    # The package itself imports TensorFlow.
    file = Path(importlib.util.find_spec("path_explain").origin).parent / "explainers/path_explainer_torch.py"
    spec = importlib.util.spec_from_file_location("path_explainer_torch", file)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))

    def compute_interactions(part):
        return module.PathExplainerTorch(compute_log_odds).interactions(
            part.clone().requires_grad_(),
            torch.zeros_like(x[:1]),
            use_expectation=use_expectation,
            verbose=False,
        )

    return lambda: flatten_by_set(torch.cat([compute_interactions(part) for part in x.split(100)]))


def build_autograd(order):
    s, ds = np.polynomial.legendre.leggauss(64)
    nodes, spans = ((s + 1) / 2) ** 3, 1.5 * ((s + 1) / 2) ** 2 * ds

    def evaluate_path(u, row):
        return compute_log_odds((u * row)[None])[0, 0]

    def compute_integrand(t):
        u = torch.full_like(x, t)
        gradients = torch.vmap(torch.func.grad(evaluate_path))(u, x)
        if order == 1:
            return gradients
        return -np.log(t) * flatten_by_set(
            torch.diag_embed(gradients) + t * torch.vmap(torch.func.hessian(evaluate_path))(u, x)
        )

    return lambda: sum(span * compute_integrand(t) for t, span in zip(nodes, spans, strict=True))


explain = {
    "captum": build_captum,
    "path_explain": build_path_explain,
    "path_explain-grid": lambda: build_path_explain(use_expectation=False),
    "autograd-1": lambda: build_autograd(1),
    "autograd-2": lambda: build_autograd(2),
}[tool]()
torch.manual_seed(0)
np.random.seed(0)
start = time.perf_counter()
values = explain().detach().numpy()
computing = time.perf_counter() - start
np.save(f"{tool}.npy", values)
print(json.dumps({"computing": computing}))

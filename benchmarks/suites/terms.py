"""The terms engine beside `engine: sampled` and shapiq, for the Shapley-Taylor pairs of one row."""

import json

import numpy as np
import onnx
from onnx import helper, numpy_helper

from benchmarks import inputs
from benchmarks.accuracy.models import build_sparse_network
from benchmarks.harness import WORK_DIRECTORY, ReportLine, run_script
from synergy_cli import explain
from synergy_cli.methods.base import MethodOrder
from synergy_cli.methods.registry import SHAPLEY_TAYLOR
from tests.support import models

COSINE_COUNT = 1024
EBM_KEYS = {"model_output": "prediction"}


def sum_product_pairs(weights, absent, differences):
    """The pairs' values of Σ weights · Π (absent + differences · z), by a Gauss-Legendre rule that is exact."""
    nodes, node_weights = np.polynomial.legendre.leggauss(differences.shape[1] // 2)
    matrix = 0
    for node, node_weight in zip((nodes + 1) / 2, node_weights, strict=True):
        factors = absent + differences * node
        ratios = differences / factors
        matrix += node_weight * (1 - node) * (ratios.T * weights * factors.prod(axis=1)) @ ratios
    return matrix.real[np.triu_indices(len(matrix), 1)]


def compute_kernel_pairs(path, row):
    [node] = (node for node in onnx.load(path).graph.node if node.op_type == "SVMRegressor")
    attributes = {item.name: helper.get_attribute_value(item) for item in node.attribute}
    vectors, gamma = np.reshape(attributes["support_vectors"], (-1, len(row))), attributes["kernel_params"][0]
    absent, present = (np.exp(-gamma * (vectors - point) ** 2) for point in (0, row))
    return sum_product_pairs(np.array(attributes["coefficients"]), absent, present - absent)


def compute_network_pairs(path, row, activation):
    """A cosine series over each unit's range, which shares no code with the engine."""
    arrays = {item.name: numpy_helper.to_array(item).astype(float) for item in onnx.load(path).graph.initializer}
    grid, pairs = (np.arange(16 * COSINE_COUNT) + 0.5) / (16 * COSINE_COUNT), 0
    frequencies = np.pi * np.arange(1, COSINE_COUNT + 1)
    cosines = np.cos(np.outer(frequencies, grid))
    units = zip(arrays["coefficient"].T * row, arrays["intercepts"][0], arrays["coefficient1"][:, 0], strict=True)
    for steps, bias, weight in units:
        lower, width = bias + steps.clip(max=0).sum() - 1, abs(steps).sum() + 2
        samples = activation(lower + width * grid)
        slopes = np.diff(samples)[[0, -1]] * len(grid)
        curvature = slopes[1] - slopes[0]
        coefficients = 2 * cosines @ (samples - slopes[0] * grid - curvature * grid**2 / 2) / len(grid)
        weights = weight * coefficients * np.exp(1j * frequencies * (bias - lower) / width)
        pairs += sum_product_pairs(weights, 1, np.expm1(1j * np.outer(frequencies, steps / width)))
        pairs += weight * curvature * np.outer(steps, steps)[np.triu_indices(len(row), 1)] / width**2
    return pairs


def save_sparse_network(row):
    """Return the file of an 850-256-1 ReLU network whose units read 7 features each, and its pairs on `row`."""
    network = build_sparse_network(
        np.random.default_rng(0), np.zeros((1, 850)), 256, 7, 0.6, lambda z: (z.sum(axis=-1) - 0.5).clip(0)
    )
    network.row, matrix = row, np.zeros((256, 850), np.float32)
    np.put_along_axis(matrix, network.features, network.inner, axis=1)
    layers = [(matrix.T, np.full(256, -0.5, "f4")), (network.outer[:, None].astype("f4"), np.zeros(1, "f4"))]
    models.save_model(models.build_network(layers, "Relu"), WORK_DIRECTORY / "terms-sparse.onnx")
    return network.compute_values(MethodOrder(SHAPLEY_TAYLOR, 2))[850:]


CASES = {
    "svr": ("RBF SVR, 60 features", 60, 100, {}, compute_kernel_pairs),
    "tanh": ("tanh 60-100-1", 60, 20, {}, lambda path, row: compute_network_pairs(path, row, np.tanh)),
    "relu": ("ReLU 60-100-1", 60, 20, {}, lambda path, row: compute_network_pairs(path, row, lambda z: z.clip(0))),
    "ebm": (
        "EBM, 100 features, 20 pairs",
        100,
        500,
        EBM_KEYS,
        lambda path, row: explain(path, row[None], "zeros", engine="exact", **EBM_KEYS)[0].values[100:],
    ),
    "sparse": (
        "sparse ReLU 850-256-1, `top: 20`",
        850,
        100,
        {"top": 20, "min_size": 2},
        lambda path, row: save_sparse_network(row),
    ),
}


def run():
    if not (WORK_DIRECTORY / "terms-ebm.onnx").exists():
        run_script("torch", "term_models")
    for name, (description, feature_count, row_count, keys, compute_pairs) in CASES.items():
        model, reference = WORK_DIRECTORY / f"terms-{name}.onnx", WORK_DIRECTORY / f"terms-{name}.npy"
        rows, first_rows = (inputs.save_rows(count, feature_count) for count in (row_count, 1))
        if not reference.exists():
            np.save(reference, np.append(np.zeros(feature_count), compute_pairs(model, np.load(rows)[0].astype(float))))
        product = run_script("ours", "term_runs", "auto", model, rows, reference, json.dumps(keys))
        sampled = run_script("ours", "term_runs", "sampled", model, first_rows, reference, json.dumps(keys))
        shapiq = run_script("shap", "term_runs", "shapiq", model, first_rows, reference, product.seconds)
        note = f"{product.output['name']}: error {product.output['error']:.0e}, stated {product.output['stated']:.0e}"
        for peer_name, peer in (("engine: sampled", sampled), (f"shapiq {shapiq.output['name']}", shapiq)):
            yield ReportLine(
                description, product, peer_name, peer, note=f"{note}; the peer's {peer.output['error']:.0e}"
            )

"""A GPU gives the CPU's values, within their errors. These skip without `onnxruntime-gpu`."""

import json

import numpy as np
import onnxruntime as ort
import pytest

from synergy_cli import explain
from synergy_cli.model.session import Session
from tests.support import media, models
from tests.support.command import ROOT

CUDA = "CUDAExecutionProvider"
pytestmark = pytest.mark.skipif(CUDA not in ort.get_available_providers(), reason="no CUDA provider")


def assert_cuda_matches_cpu(*arguments, **keys):
    cpu_result, gpu_result = (explain(*arguments, **keys, providers=name) for name in ("CPUExecutionProvider", CUDA))
    assert [(row.engine, row.status) for row in gpu_result] == [(row.engine, row.status) for row in cpu_result]
    (cpu, cpu_errors), (gpu, gpu_errors) = (
        np.hstack([(row.values, row.errors) for row in result]) for result in (cpu_result, gpu_result)
    )
    assert np.mean(abs(gpu - cpu) <= gpu_errors + cpu_errors) >= 0.99
    assert gpu_errors.max() <= 10 * cpu_errors.max()


@pytest.mark.parametrize(
    ("width", "activation", "batch", "keys"),
    [
        (12, "Relu", None, {}),
        (12, "Tanh", 1, {}),
        (30, "Tanh", None, {"budget": 20_000, "rows": 0}),
        (12, "Softplus", None, {"method": "integrated-gradients"}),
        (12, "Tanh", None, {"method": "integrated-hessian"}),
        (12, "Tanh", None, {"method": "integrated-hessian", "derivatives": "finite-difference"}),
        (12, "Relu", None, {"method": "integrated-hessian"}),
        (6, "Tanh", None, {"method": "sum-of-powers"}),
    ],
)
def test_networks_match_cpu(tmp_path, width, activation, batch, keys):
    network = models.build_network(models.draw_layers([width, 128, 128, 2]), activation, "Softmax", batch)
    rows = np.random.default_rng(0).normal(size=(4, width))
    assert_cuda_matches_cpu(models.save_model(network, tmp_path / "model.onnx"), rows, "zeros", **keys)


@pytest.mark.parametrize("name", ["bike", "quadratic", "tumour", "wine"])
def test_sample_models_match_cpu(name):
    assert_cuda_matches_cpu(spec=ROOT / f"configs/{name}.yaml", top=10_000)


@pytest.mark.parametrize("method", ["shapley-taylor", "integrated-gradients"])
def test_image_and_text_models_match_cpu(tmp_path, method):
    media.save_random_image(tmp_path / "photo.png")
    model = media.save_image_model(tmp_path / "image.onnx")
    assert_cuda_matches_cpu(
        model, tmp_path / "photo.png", "black", preprocess={"white": 1}, regions="2x3", method=method, target=0
    )
    model, tokenizer = media.save_text_model(tmp_path / "text.onnx"), media.save_tokenizer(tmp_path / "tokenizer.json")
    assert_cuda_matches_cpu(
        model, baseline="mask", text="the film was not bad", tokenizer=tokenizer, method=method, target=0
    )


@pytest.mark.parametrize("index", range(24))
def test_exported_models_match_cpu(reference, index):
    entry = json.loads((reference / "zoo/index.json").read_text())[index]
    directory = reference / "zoo" / entry["name"]
    files = {stem: next(directory.glob(f"{stem}.*")) for stem in ("inputs", "baseline")}
    fixed = [item["name"] for item in entry["inputs"] if item["name"] == "attention_mask"]
    assert_cuda_matches_cpu(directory / "model.onnx", **files, method="synergy", rows=3, fixed=fixed, target="all")


def test_matmul_keeps_float32_precision():
    [(matrix, bias)] = layers = models.draw_layers([256, 256])
    rows = np.random.default_rng(0).normal(size=(256, 256)).astype(np.float32)
    [actual] = Session(models.build_network(layers), [CUDA]).run({"x": rows})
    assert abs(actual - (rows.astype(float) @ matrix + bias)).max() < 2e-5

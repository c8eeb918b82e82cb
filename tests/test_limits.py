"""Each limit in docs/limits.md, just past its edge, in a process with little memory and time."""

import json
import resource
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx.external_data_helper import set_external_data
from PIL import Image

from tests.support import media, models
from tests.support.command import QUADRATIC, ROOT, CommandResult, start_process

MEMORY, CPU_SECONDS = 3 * 2**29, 30
ROW = {"model": QUADRATIC, "inputs": "1,1,1", "baseline": "zeros"}


def limit_resources():
    resource.setrlimit(resource.RLIMIT_DATA, (MEMORY, MEMORY))
    resource.setrlimit(resource.RLIMIT_CPU, (CPU_SECONDS, CPU_SECONDS))


def write_file(name, text):
    Path(name).write_text(text)
    return name


def create_sparse_file(name, size, start=b""):
    """A large file that takes no disk space."""
    with Path(name).open("wb") as file:
        file.write(start)
        file.truncate(size)
    return name


def create_external_model(byte_count):
    model = models.build_network(models.draw_layers((3, 1)))
    set_external_data(model.graph.initializer[0], create_sparse_file("weights.bin", byte_count))
    Path("external.onnx").write_bytes(model.SerializeToString())
    return "external.onnx"


def create_network_job(*widths, activation="Tanh"):
    model = models.save_model(models.build_network(models.draw_layers(widths), activation), "network.onnx")
    np.save("row.npy", np.ones((1, widths[0]), np.float32))
    return {"model": model, "inputs": "row.npy", "baseline": "zeros"}


def create_background_job(rows, width):
    np.lib.format.open_memmap("background.npy", "w+", np.float32, (rows, width))
    return create_network_job(width, 1) | {"baseline": "background.npy"}


def create_oversized_zip():
    with zipfile.ZipFile("rows.npz", "w") as archive:
        archive.writestr("x.npy", b"")
        archive.infolist()[0].file_size = 2**31 + 1
    return "rows.npz"


def create_image_job(size=media.SIZE, **keys):
    Image.new("1", size[::-1], 1).save("photo.png")
    model = media.save_image_model("image.onnx", shape=[3, None, None])
    steps = {"resize": list(media.SIZE)}
    return {
        "model": model,
        "inputs": "photo.png",
        "baseline": "black",
        "target": 0,
        "preprocess": steps,
    } | keys


def create_mask_job(regions):
    np.save("mask.npy", np.arange(regions)[None])
    return create_image_job(regions="mask.npy")


def create_text_job(**keys):
    model = onnx.load(media.save_text_model("text.onnx"))
    # Renamed, so that the graph states no limit.
    model = onnx.ModelProto.FromString(model.SerializeToString().replace(b"position_", b"location_"))
    tokenizer = media.save_tokenizer(Path("tokenizer.json"))
    return {
        "model": models.save_model(model, "text.onnx"),
        "tokenizer": tokenizer,
        "baseline": "mask",
        "target": 0,
    } | keys


HESSIAN = {"method": "integrated-hessian"}
RUNS = {
    "over 1 MiB": lambda: {"spec": write_file("spec.yaml", "#" * (2**20 + 1))},
    "32 levels": lambda: {"spec": write_file("spec.yaml", "a: " + "[" * 33 + "]" * 33)},
    "200,000 values": lambda: {"spec": write_file("spec.yaml", f"a: &a {[0] * 999}\nb: [{'*a, ' * 199}]")},
    "limit of 64 GiB": lambda: ROW | {"model": create_external_model(2**36 + 4)},
    "limit of 2 GB": lambda: ROW | {"model": create_sparse_file("model.onnx", 2**31)},
    "1 to 8,192": lambda: create_network_job(2, 8193),
    "64 MiB": lambda: ROW | {"inputs": write_file("rows.csv", "x1,x2,x3\n" + "1" * (2**26 + 1))},
    "over 2 GiB": lambda: ROW | {"inputs": create_sparse_file("rows.json", 2**31 + 1, b"[\n[1,\n1,\n1],\n")},
    "unpacks to over 2 GiB": lambda: ROW | {"inputs": create_oversized_zip()},
    "67,108,864": lambda: create_background_job(2**20 + 1, 64),
    "over 128 MiB": lambda: ROW | {"labels": create_sparse_file("labels.txt", 2**27 + 1)},
    "134,217,728": lambda: create_image_job((2**13 + 1, 2**14)),
    "4,194,304 pixels": lambda: create_image_job(preprocess={"resize": [2049, 2048]}),
    "4,097 values": lambda: create_mask_job(4097),
    "4,096 superpixels": lambda: create_image_job(regions="superpixels:4097"),
    "33,554,432": lambda: create_network_job(8192, 2, 1),
    "budget of 67,108,864": lambda: create_network_job(27, 2, 1) | {"engine": "exact"},
    "134,217,728 values in memory": lambda: create_network_job(28, 2, 1) | {"engine": "exact", "budget": 2**28},
    "sampling takes 4,096": lambda: create_network_job(4097, 2, 2, 1) | {"method": "shapley"},
    "`order` to 6": lambda: create_network_job(7, 2, 1) | HESSIAN | {"order": 7},
    "`smooth`": lambda: create_network_job(3, 2, 1, activation="Relu") | HESSIAN | {"order": 3},
    "budget of 134,217,728": lambda: create_network_job(3000, 2, 1) | HESSIAN | {"derivatives": "finite-difference"},
    "33,554,432 values at once": lambda: create_network_job(407, 2, 1) | {"method": "sum-of-powers"},
    "smooth: ": lambda: ROW | HESSIAN | {"smooth": 1.1e6},
}
OTHER_COMMANDS = {
    "4,194,304": ("surface", ROOT / "configs/sine.yaml", "--of", "x1,x2", "--points", 2049),
    "65,536": ("surface", ROOT / "configs/sine.yaml", "--of", "x1,x2", "--points", 257, "--out", "a.png"),
    "12": ("methods", "k-sii", "--order", 13),
    "1000": ("methods", "k-sii", "--size", 1001),
    "5,000": ("methods", "integrated-hessian", "--monomial", ",".join("1" * 100)),
}


def run_limited(*arguments, **flags):
    process = start_process(*arguments, options={"preexec_fn": limit_resources, "text": True}, **flags)
    out, err = process.communicate()
    return CommandResult(process.returncode, out, err)


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("message", RUNS)
def test_a_run_is_refused(message):
    flags = RUNS[message]()
    assert run_limited("run", *filter(None, [flags.pop("spec", None)]), jobs=1, **flags).assert_usage_error(message)


@pytest.mark.parametrize("message", OTHER_COMMANDS)
def test_another_command_is_refused(message):
    assert run_limited(*OTHER_COMMANDS[message]).assert_usage_error(message)


def test_a_long_text_fails_only_its_row():
    result = run_limited(
        "run", format="json", **create_text_job(inputs=write_file("texts.txt", "film\n" + "film " * 8191))
    )
    short, long = json.loads(result.out)["explanations"]
    assert (result.code, short["status"]) == (3, "ok")
    assert "8,192 tokens" in long["message"]

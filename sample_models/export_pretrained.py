"""Fetch two classifiers from the Hugging Face Hub, and export them to sample_models/pretrained/.

Needs torch, torchvision, timm, transformers and onnxscript. `make pretrained` installs them and runs this.
"""

import shutil
from pathlib import Path

import timm
import torch
from huggingface_hub import hf_hub_download
from timm.data import ImageNetInfo
from transformers import AutoModelForSequenceClassification, AutoTokenizer

DIRECTORY = Path(__file__).resolve().parent / "pretrained"
RESNET = "timm/resnet18.a1_in1k"
DISTILBERT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"


def export_model(model, example, free_axes, directory):
    directory.mkdir(parents=True, exist_ok=True)
    torch.onnx.export(
        model.eval(),
        kwargs=example,
        f=directory / "model.onnx",
        output_names=["logits"],
        dynamic_shapes=dict.fromkeys(example, free_axes),
        external_data=False,
        verbose=False,
    )


def export_resnet(directory):
    model = timm.create_model(f"hf-hub:{RESNET}", pretrained=True)
    export_model(model, {"x": torch.zeros(2, 3, 224, 224)}, {0: "batch"}, directory)
    shutil.copyfile(hf_hub_download(RESNET, "config.json"), directory / "config.json")
    names = [description.split(",")[0] for description in ImageNetInfo().label_descriptions()]
    (directory / "labels.txt").write_text("\n".join(names) + "\n")


def export_distilbert(directory):
    model = AutoModelForSequenceClassification.from_pretrained(DISTILBERT, attn_implementation="eager")
    tokenizer = AutoTokenizer.from_pretrained(DISTILBERT)
    tokenizer.save_pretrained(directory)
    model.config.save_pretrained(directory)
    example = tokenizer(["a short text", "and a somewhat longer one"], padding=True, return_tensors="pt")
    inputs = {name: example[name] for name in ("input_ids", "attention_mask")}
    export_model(model, inputs, {0: "batch", 1: "tokens"}, directory)


if __name__ == "__main__":
    export_resnet(DIRECTORY / "resnet18")
    export_distilbert(DIRECTORY / "distilbert")

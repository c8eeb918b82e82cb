"""Integrated Gradients by captum on a pretrained model, prepared by its own library.

python -m benchmarks.scripts.media_captum image|text INPUT STEPS OUT.npy
"""

import json
import sys
import time

import numpy as np
import torch
from captum.attr import IntegratedGradients, LayerIntegratedGradients


def load_resnet(path):
    """The logit, and a function from steps to each pixel's value against black."""
    import timm
    from PIL import Image

    model = timm.create_model("hf-hub:timm/resnet18.a1_in1k", pretrained=True).eval().requires_grad_(False)
    prepare = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    photo = Image.open(path).convert("RGB")
    model = model.to(memory_format=torch.channels_last)
    x, black = (prepare(image)[None] for image in (photo, Image.new("RGB", photo.size)))
    logit, target = model(x)[0].max(dim=0)

    def explain(steps):
        attributions = IntegratedGradients(model).attribute(x, black, target, n_steps=steps, internal_batch_size=4)
        return attributions[0].sum(dim=0).ravel()

    return logit, explain


def load_distilbert(text):
    """The logit of POSITIVE, and a function from steps to each token's value against [MASK]."""
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(name).eval().requires_grad_(False)
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    masked = ids.clone()
    masked[:, 1:-1] = tokenizer.mask_token_id
    method = LayerIntegratedGradients(lambda ids: model(ids).logits, model.get_input_embeddings())

    def explain(steps):
        return method.attribute(ids, masked, 1, n_steps=steps, internal_batch_size=32)[0, 1:-1].sum(dim=-1)

    return model(ids).logits[0, 1], explain


if __name__ == "__main__":
    kind, input_name, steps, out = sys.argv[1:]
    prediction, explain = {"image": load_resnet, "text": load_distilbert}[kind](input_name)
    start = time.perf_counter()
    np.save(out, explain(int(steps)).detach().numpy())
    print(json.dumps({"prediction": float(prediction), "explaining": time.perf_counter() - start}))

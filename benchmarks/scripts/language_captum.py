"""Exact Shapley values of a prompt's sentences, from the forward passes of captum's LLMAttribution.

python -m benchmarks.scripts.language_captum JOB.json

captum's ShapleyValues runs all 8! · 8 passes. Here each of the 256 distinct prompts runs once, with the answer in the
same pass, which is the least that any of its settings could take. Imports and loading are not timed.
"""

import json
import sys
import time
from math import comb
from pathlib import Path

import torch
from captum.attr import LLMAttribution, ShapleyValues, TextTemplateInput
from transformers import AutoModelForCausalLM, AutoTokenizer

NAME = "distilbert/distilgpt2"

if __name__ == "__main__":
    job = json.loads(Path(sys.argv[1]).read_text())
    n, tokenizer = len(job["sentences"]), AutoTokenizer.from_pretrained(NAME)
    torch.set_num_threads(job["cores"])
    attribution = LLMAttribution(ShapleyValues(AutoModelForCausalLM.from_pretrained(NAME).eval()), tokenizer)
    prompt = TextTemplateInput(job["template"].replace(" {}", "{}" * n), [" " + text for text in job["sentences"]])
    answer = torch.tensor(tokenizer(job["answer"]).input_ids)
    masks = (torch.arange(2**n)[:, None] >> torch.arange(n) & 1).float()
    start = time.perf_counter()
    with torch.inference_mode():
        table = [attribution._forward_func(mask[None], prompt, answer, forward_in_tokens=False)[0, 0] for mask in masks]
    seconds = time.perf_counter() - start
    values = [
        sum(float(table[s | 1 << i] - table[s]) / n / comb(n - 1, s.bit_count()) for s in range(2**n) if not s >> i & 1)
        for i in range(n)
    ]
    print(json.dumps({"seconds": seconds, "values": values}))

"""Language and embedding models as they ship: values against transformers, and speed beside captum and shapiq."""

import json

import numpy as np

from benchmarks import language_inputs as texts
from benchmarks.harness import ROOT, WORK_DIRECTORY, ReportLine, run_script, run_synergy
from synergy_cli.core.parallel import get_cpu_count
from synergy_cli.runner.job import open_job
from synergy_cli.spec.loader import load_spec
from tests.support import brute_force

MODELS = ROOT / "sample_models/pretrained"
SCALED_PAIR_COUNT = 100
REFERENCE_RUNS = [
    ("answer", "distilgpt2", {"text": texts.PROMPT, "answer": texts.ANSWER, "baseline": "remove"}),
    ("answer", "distilgpt2-no-cache", {"text": texts.PROMPT, "answer": texts.ANSWER, "baseline": "remove"}),
    ("cosine", "minilm", {"text": texts.PAIR, "score": "cosine", "baseline": "remove"}),
    ("reranker", "reranker", {"text": texts.PAIR, "text_column": ["query", "passage"], "baseline": "remove"}),
    ("token", "squad", {"text": texts.QUESTION, "score": "token", "baseline": "mask"}),
]


def write_json(name, content):
    WORK_DIRECTORY.mkdir(exist_ok=True)
    (WORK_DIRECTORY / name).write_text(json.dumps(content))
    return name


def run_product(model, repeats=2, **keys):
    spec = write_json("language-spec.json", {"model": str(MODELS / model), **keys})
    run = run_synergy("run", spec, "-o", "out.json", repeats=repeats)
    [explanation] = json.loads((WORK_DIRECTORY / "out.json").read_text())["explanations"]
    values, errors = np.array([(item["value"], item["error"]) for item in explanation["interactions"]]).T
    return run, explanation, values, errors


def describe_loaded_run(peer, seconds):
    return f"once loaded, as the peer is: {seconds:.3g} s, {peer.seconds / seconds:.3g}x"


def time_loaded_run():
    """The spec of the last `run_product`."""
    return run_script("ours", "explain_loaded", "language-spec.json").seconds


def compare_with_transformers():
    tables = run_script("language", "language_reference").output
    for name, model, keys in REFERENCE_RUNS:
        run, explanation, values, errors = run_product(model, repeats=1, **keys)
        table, n = tables[name], len(explanation["features"])
        synergies = brute_force.compute_synergies(lambda features, table=table: table[sum(1 << i for i in features)], n)
        deviations = abs(values - np.array(brute_force.distribute_synergies(synergies, "shapley-taylor", 2, n), float))
        note = (
            f"score off by {abs(explanation['prediction'] - table[-1]):.0e} and values by {deviations.max():.0e}; "
            f"{np.mean(deviations <= errors):.0%} are within their error"
        )
        yield ReportLine(f"{model}, {n} words, against transformers in float64", run, note=note)


def compare_with_captum():
    keys = {"template": texts.TEMPLATE, "answer": texts.SENTENCES_ANSWER}
    job = write_json("language-job.json", keys | {"sentences": texts.SENTENCES, "cores": get_cpu_count()})
    peer = run_script("language", "language_captum", job)
    keys |= {"text": " ".join(texts.SENTENCES), "split": "sentences", "baseline": "remove", "method": "shapley"}
    for model in ("distilgpt2", "distilgpt2-no-cache"):
        run, _, values, _ = run_product(model, repeats=1, **keys)
        note = f"values differ by {abs(values - peer.output['values']).max():.0e}; "
        note += describe_loaded_run(peer, time_loaded_run())
        yield ReportLine(f"{model}, Shapley values of 8 sentences", run, "captum, 256 passes", peer, note=note)


def compare_with_shapiq():
    keys = {"text": [texts.QUERY, texts.PASSAGE], "score": "cosine", "baseline": "mask", "method": "synergy"}
    job = open_job(load_spec(None, {"model": MODELS / "minilm", **keys}))
    batch = next(job.dataset.iter_chunks()).inputs
    query_length, passage_length = np.bincount(batch.text_layout.columns).tolist()
    sides = [
        {"ids": batch.rows[name][0].tolist(), "feature_index": batch.feature_index[name].tolist()}
        for name in ("input_ids", "second/input_ids")
    ]
    description = {"query_length": query_length, "passage_length": passage_length, "sides": sides}
    description |= {"model": job.file.name, "mask_id": job.dataset.replacement_token_id, "cores": get_cpu_count()}
    run, explanation, values, _ = run_product("minilm", repeats=3, across=True, **keys)
    loaded_seconds = time_loaded_run()
    for peer_name, argument in (
        ("shapiq ExactComputer", SCALED_PAIR_COUNT),
        ("shapiq Game, 1,111 coalitions", "shared"),
    ):
        peer = run_script("shap", "language_shapiq", write_json("language-job.json", description), argument)
        difference = abs(values[: len(peer.output["values"])] - peer.output["values"]).max()
        note = f"{explanation['model_calls']} encoder calls; values differ by {difference:.0e}; "
        note += describe_loaded_run(peer, loaded_seconds)
        yield ReportLine(f"minilm, {query_length} × {passage_length} word pairs", run, peer_name, peer, note=note)


def run():
    yield from compare_with_transformers()
    yield from compare_with_captum()
    yield from compare_with_shapiq()

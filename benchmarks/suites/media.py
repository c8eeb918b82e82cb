"""ResNet-18 on a photo and DistilBERT on a sentence, beside captum and shapiq at our default's error.

The true values take about half an hour, once.
"""

import json

import numpy as np

from benchmarks.harness import ROOT, WORK_DIRECTORY, ReportLine, run_script, run_synergy
from synergy_cli.core.parallel import get_cpu_count
from synergy_cli.runner.job import open_job
from synergy_cli.spec.loader import load_spec

PHOTO, SENTENCE = ROOT / "sample_models/cat.png", "the acting was not bad but the plot was far too slow"
CONVERGED_STEPS = {"image": 3000, "text": 1000}


def run_product(kind, **keys):
    flags = (f"--{key}={value}" for key, value in keys.items())
    run = run_synergy("run", ROOT / f"configs/{kind}.yaml", *flags, "-o", "out.json", repeats=2)
    [explanation] = json.loads((WORK_DIRECTORY / "out.json").read_text())["explanations"]
    values, errors = np.array([(item["value"], item["error"]) for item in explanation["interactions"]]).T
    return run, explanation, values, errors


def compare_gradients(kind, work, input_name, **keys):
    run, explanation, values, _ = run_product(kind, method="integrated-gradients", **keys)

    def run_captum(steps):
        timed = run_script("pretrained", "media_captum", kind, input_name, steps, f"captum-{kind}-{steps}.npy")
        return timed, np.load(WORK_DIRECTORY / f"captum-{kind}-{steps}.npy")

    if not (converged := WORK_DIRECTORY / f"captum-{kind}-{CONVERGED_STEPS[kind]}.npy").exists():
        run_captum(CONVERGED_STEPS[kind])
    truth = np.load(converged)

    def compute_error(values):
        return abs(values - truth).max() / abs(truth).max()

    # captum's errors fall about as 1 / steps, so each try tells where to look next.
    steps, (peer, peer_values) = 16, run_captum(16)
    while compute_error(peer_values) > 1.1 * compute_error(values):
        steps = int(steps * np.clip(compute_error(peer_values) / compute_error(values), 1.2, 4) ** 0.8)
        peer, peer_values = run_captum(steps)
    note = (
        f"errors: ours {compute_error(values):.1e} in {explanation['model_calls']} calls, "
        f"captum's {compute_error(peer_values):.1e}; "
        f"captum spends {peer.output['explaining']:.3g} s after loading; "
        f"predictions differ by {abs(explanation['prediction'] - peer.output['prediction']):.0e}"
    )
    return ReportLine(f"{work}, Integrated Gradients", run, f"captum, {steps} steps", peer, note=note)


def save_game(kind, **keys):
    """The model's inputs for the row and the baseline, for a peer to mix."""
    job = open_job(load_spec(ROOT / f"configs/{kind}.yaml", keys))
    batch, model = next(job.dataset.iter_chunks()).inputs, job.planner.model
    name = job.file.inputs[0].name
    np.savez(
        WORK_DIRECTORY / f"{kind}-game.npz",
        model=job.spec.model,
        row=batch.rows[name][0],
        baseline=batch.baselines[name][0],
        feature_index=batch.feature_index[name].reshape(batch.rows[name].shape[1:]),
        target=(job.planner.targets or [model.run(batch.rows).argmax()])[0],
        batch=model.cost.scale_to_inputs(batch.rows).batch_size,
        cores=get_cpu_count(),
    )


def compare_pairs(kind, work, **keys):
    def run_peer(command, *arguments):
        return run_script("shap", "media_shapiq", command, f"{kind}-game", *arguments)

    save_game(kind, **keys)
    truth = np.array(run_peer("table").output["pairs"])
    run, explanation, values, errors = run_product(kind, method="k-sii", **keys)
    deviations = values[-len(truth) :] - truth
    best = run_peer("search", np.mean(deviations**2)).output
    note = (
        f"{explanation['model_calls']:,} calls to {best['budget']:,}; our worst pair is off by "
        f"{abs(deviations).max() / abs(truth).max():.1%} of the largest, and "
        f"{np.mean(abs(deviations) <= errors[-len(truth) :]):.0%} are within their error"
    )
    timed, bare = run_peer("run", best["estimator"], best["budget"]), run_peer("bare", explanation["model_calls"])
    return ReportLine(f"{work}, k-SII pairs", run, f"shapiq {best['estimator']}", timed, bare.seconds, note)


def run():
    yield compare_gradients("text", "DistilBERT, 12 words", SENTENCE, text=SENTENCE)
    yield compare_gradients("image", "ResNet-18, 50,176 pixels", PHOTO, regions="pixels")
    yield compare_pairs("text", "DistilBERT, 12 words", text=SENTENCE)
    yield compare_pairs("image", "ResNet-18, 16 regions", regions="4x4")

"""Every estimator and objective that the converters export, with default settings, against its library.

`python -m benchmarks.suites.estimators [--export] [PATTERN ...]` checks the cached exports whose names match,
such as 'SVC.*' or '*poisson*', and lists each one that is not equal.
"""

import argparse
import json
import logging
import re
import shutil
import sys
import time
from collections import Counter, defaultdict
from enum import StrEnum
from fnmatch import fnmatchcase
from itertools import combinations

import numpy as np
import psutil

from benchmarks.harness import WORK_DIRECTORY, Measurement, ReportLine, run_script
from synergy_cli import SynergyError, explain

DIRECTORY = WORK_DIRECTORY / "estimators"
RTOL = 2e-3
"""Of a score's range over the coalitions. Exports compute in float32."""
ADDITIVE_RTOL = 1e-5
FLOAT32_RTOL = 1e-6
LIMITS = {
    "SGDClassifier.loss=modified_huber.*": ({"pairs"}, "a clip is no link, so the probability has pairs"),
    "XGBClassifier.binary-hinge*": ({"pairs"}, "a step is no link, so the 0 or 1 has pairs"),
    "DummyClassifier.*.no-zipmap": ({"labels", "scores"}, "the export holds no class names"),
}
"""Pattern → the kinds of mismatch that are expected, and their cause."""


class Verdict(StrEnum):
    EQUAL = "equal"
    EQUAL_AFTER_ADVICE = "equal with the option that a refusal advises"
    LIMITED = "equal within a documented limit"
    REFUSED = "refused"
    EXPORT_DIFFERS = "wrong in plain onnxruntime"
    NOT_EXPORTED = "rejected by the converter"
    NOT_FITTED = "rejected by the library"
    WRONG = "WRONG"


def run():
    shutil.rmtree(DIRECTORY, ignore_errors=True)
    run_script("torch", "estimator_exports", DIRECTORY)
    counts, seconds, wrong_names = defaultdict(Counter), Counter(), []
    for name, reference in read_references(["*"]):
        start = time.perf_counter()
        verdict, _ = check_case(name, reference)
        seconds[reference["library"]] += time.perf_counter() - start
        counts[reference["library"]][verdict] += 1
        if verdict is Verdict.WRONG:
            wrong_names.append(name)
    memory_mb = psutil.Process().memory_info().rss / 2**20
    for library, library_counts in counts.items():
        work = f"{library}, {library_counts.total()} cases"
        yield ReportLine(work, Measurement(seconds[library], memory_mb), note=format_counts(library_counts))
    assert not wrong_names, f"`python -m {__name__}` gives the causes of {wrong_names}"


def format_counts(counts):
    return "; ".join(f"{counts[verdict]} {verdict}" for verdict in Verdict if counts[verdict])


def read_references(patterns):
    for path in sorted(DIRECTORY.glob("*.json")):
        if any(fnmatchcase(path.stem, pattern) for pattern in patterns):
            yield path.stem, json.loads(path.read_text())


def check_case(name, reference):
    """The verdict and its cause."""
    if "fit_error" in reference:
        return Verdict.NOT_FITTED, reference["fit_error"]
    if "export_error" in reference:
        return Verdict.NOT_EXPORTED, reference["export_error"]
    export_differences = reference["export_differences"]
    try:
        mismatches, refusal = find_mismatches(name, reference)
    except SynergyError as error:
        if export_differences:
            return Verdict.EXPORT_DIFFERS, "; ".join([*export_differences.values(), "synergy refuses it"])
        return Verdict.REFUSED, str(error)
    except Exception as error:
        return Verdict.WRONG, f"crash: {error!r}"
    for pattern, (kinds, cause) in LIMITS.items():
        if fnmatchcase(name, pattern) and mismatches and mismatches.keys() <= kinds:
            return Verdict.LIMITED, cause
    for kind, mismatch in mismatches.items():
        if kind not in export_differences and "runtime" not in export_differences:
            return Verdict.WRONG, f"{kind}: {mismatch}"
    if export_differences:
        outcome = "the explanation differs too" if mismatches else "the explanation equals the library"
        return Verdict.EXPORT_DIFFERS, "; ".join([*export_differences.values(), outcome])
    return (Verdict.EQUAL_AFTER_ADVICE, refusal) if refusal else (Verdict.EQUAL, "")


def explain_rows(name, reference, **keys):
    rows, baseline = np.array(reference["rows"]), np.array([reference["baseline"]])
    result = explain(DIRECTORY / f"{name}.onnx", rows, baseline, jobs=1, **keys)
    for explanation in result:
        if explanation.status == "failed":
            raise SynergyError(f"A row fails: {explanation.message}")
    return result


def follow_advice(name, reference):
    """The result, the keys that refusals asked for, and the first refusal."""
    keys, first_refusal = {}, ""
    while True:
        try:
            return explain_rows(name, reference, **keys), keys, first_refusal
        except SynergyError as error:
            first_refusal = first_refusal or str(error)
            output = re.search(r"`model_output`[^:]*: (\w+)", str(error))
            if output and "model_output" not in keys:
                keys["model_output"] = output[1]
            elif "`target`" in str(error) and "target" not in keys:
                keys["target"] = "all"
            else:
                raise


def find_mismatches(name, reference):
    """Each kind of mismatch with its description, and the refusal whose advice was followed."""
    result, keys, refusal = follow_advice(name, reference)
    explanations, classes, mismatches = list(result), reference["classes"], {}
    if classes:
        expected = [classes[1]] * len(result) if len(classes) == 2 else reference["labels"]
        if "target" not in keys and [explanation.target for explanation in result] != expected:
            mismatches["labels"] = "the default target is not the library's class"
        predicted = explain_rows(name, reference, **keys | {"target": "predicted"})
        if [explanation.target for explanation in predicted] != reference["labels"]:
            mismatches["labels"] = "`target: predicted` is not the library's label"
        explanations += predicted
    scores = derive_scores(reference)
    if not any(all(matches_score(item, score, reference) for item in explanations) for score in scores):
        is_negated = any(all(matches_score(item, -s, reference) for item in explanations) for s in scores)
        cause = "the sign is reversed" if is_negated else "no score of the library matches"
        mismatches["scores"] = f"{cause} on scale {result[0].scale}"
    elif any(map(is_additive, scores)) and any(map(has_pairs, explanations)):
        kind = "scores" if "scores" in reference["export_differences"] else "pairs"
        mismatches[kind] = f"additive on its link, but has pairs on scale {result[0].scale}"
    return mismatches, refusal


def derive_scores(reference):
    """The library's scores [row, coalition, column], and its predictions on the log and logit scales."""
    scores = {name: np.array(score) for name, score in reference["scores"].items()}
    if reference["task"] == "multilabel":  # an export may have a column for each label's absence too
        for name, score in scores.items():
            scores[name] = np.dstack([score, 1 - score if name == "predict_proba" else -score])
    derived = list(scores.values())
    with np.errstate(all="ignore"):
        for output in (scores[name] for name in ("predict", "predict_proba") if name in scores):
            derived += [np.log(output), np.log(output) - np.log1p(-output)]
    if len(reference["classes"] or ()) == 2 and "decision_function" in scores:
        derived.append(scores["decision_function"] + [1, 0])  # one-vs-one: the two classes share one vote
    if reference["task"] == "clustering":
        derived.append(-scores["raw"])  # distances
    return [score for score in derived if np.isfinite(score).all()]


def compute_synergies(coalition_values):
    """The Möbius transform over the first axis, whose index is a coalition's bit mask."""
    synergies = coalition_values.copy()
    for bit in (1 << index for index in range(len(synergies).bit_length() - 1)):
        masks = np.flatnonzero(np.arange(len(synergies)) & bit)
        synergies[masks] -= synergies[masks - bit]
    return synergies


def compute_shapley_taylor(coalition_values):
    """At order 2: each feature, then each pair."""
    synergies = compute_synergies(coalition_values)
    bits = [1 << index for index in range(len(synergies).bit_length() - 1)]
    masks = np.arange(len(synergies))
    pair_counts = np.maximum(np.bitwise_count(masks) * (np.bitwise_count(masks) - 1.0) / 2, 1)
    pairs = [(synergies / pair_counts)[masks & (a | b) == a | b].sum() for a, b in combinations(bits, 2)]
    return [*synergies[bits], *pairs]


def matches_score(explanation, score, reference):
    """Whether both predictions and all values are those of the target's column."""
    columns = range(score.shape[2])
    if reference["classes"]:
        columns = [index for index, label in enumerate(reference["classes"]) if label == explanation.target]
    elif reference["task"] == "multioutput" and explanation.target.isdecimal():
        columns = [index for index in columns if index == int(explanation.target)]
    actual = [explanation.baseline_prediction, explanation.prediction, *explanation.values]
    for column in columns:
        values = score[explanation.row, :, column]
        tolerance = RTOL * np.ptp(score[..., column]) + FLOAT32_RTOL * abs(score).max()
        if np.allclose(actual, [values[0], values[-1], *compute_shapley_taylor(values)], 0, tolerance):
            return True
    return False


def is_additive(score):
    synergies = compute_synergies(score.swapaxes(0, 1))
    interactions = synergies[np.bitwise_count(np.arange(len(synergies))) > 1]
    return abs(interactions).max() <= ADDITIVE_RTOL * abs(score).max()


def has_pairs(explanation):
    """Whether the table would show one: it hides the values that are within their errors."""
    is_pair = np.array([len(features) == 2 for features in explanation.sets])
    return (abs(explanation.values) > explanation.errors)[is_pair].any()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("patterns", nargs="*", default=["*"])
    parser.add_argument("--export", action="store_true", help="fit and export them again")
    arguments = parser.parse_args()
    if arguments.export or not DIRECTORY.exists():
        run_script("torch", "estimator_exports", DIRECTORY, *(arguments.patterns if DIRECTORY.exists() else ()))
    names_by_outcome, counts = defaultdict(list), Counter()
    for name, reference in read_references(arguments.patterns):
        verdict, cause = check_case(name, reference)
        counts[verdict] += 1
        if verdict is not Verdict.EQUAL:
            names_by_outcome[verdict, cause].append(name)
    for (verdict, cause), names in sorted(names_by_outcome.items(), reverse=True):
        print(f"{verdict} ({len(names)}): {cause}\n    {' '.join(names)}")
    print(format_counts(counts) or "No name matches.")
    return 1 if counts[Verdict.WRONG] or not counts else 0


logging.getLogger("synergy_cli").setLevel(logging.ERROR)
if __name__ == "__main__":
    sys.exit(main())

"""python -m benchmarks.accuracy [tune | report]: the sampled engine's coverage, and its MSE beside shapiq's.

Games, shapiq's results and our scores are cached in benchmarks/work/accuracy/, so a stopped run resumes.
"""

import hashlib
import json
import os
import sys
from collections import defaultdict

import numpy as np

from benchmarks.accuracy import games, scoring
from benchmarks.harness import ROOT, run_script

MAX_GAIN = 100
"""A game recovered exactly would otherwise decide the mean by itself."""


def load_scores(trial):
    """Return `scoring.score_trial(trial)`, cached under a hash of the sources that it depends on."""
    patterns = (
        "synergy_cli/engines/sampled/*.py",
        "synergy_cli/engines/budgets.py",
        "benchmarks/accuracy/*.py",
    )
    sources = [source for pattern in patterns for source in sorted(ROOT.glob(pattern))]
    version = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]
    path = games.DIRECTORY / f"{trial.name}-{version}.json"
    if not path.exists():
        path.write_text(json.dumps(scoring.score_trial(trial)))
    return json.loads(path.read_text())


def format_line(name, scores):
    gains = np.minimum([score["gain"] for score in scores if "gain" in score], MAX_GAIN)
    comparison = f"{np.exp(np.log(gains).mean()):.1f} | {gains.min():.2f}" if len(gains) else "|"
    coverages = " | ".join(f"{value:.1%}" for value in np.mean([score["coverage"] for score in scores], axis=0))
    width = np.median([score["width"] for score in scores])
    return f"| {name} | {len(scores)} | {comparison} | {coverages} | {width:.2f} |"


def main(half):
    os.environ.update(OMP_NUM_THREADS="1", LOKY_MAX_CPU_COUNT="1")  # these fits are too small for threads
    run_script("shap", "accuracy_games", half)
    run_script("shap", "accuracy_peers", half)
    groups = defaultdict(list)
    for trial in (*games.iter_trials(half), *games.list_model_trials(half)):
        score = load_scores(trial)
        print(trial.name, score, file=sys.stderr)
        for group in ((0, trial.family), (1, f"order {trial.order}"), (2, "all")):
            groups[group].append(score)
    print(
        "| games | trials | shapiq's MSE ÷ ours | in the worst trial | coverage of all values "
        "| of the truly strongest | of the reported strongest | width ÷ ideal |"
    )
    print("|---" * 8 + "|")
    for (_, name), scores in sorted(groups.items(), key=lambda item: item[0][0]):
        print(format_line(name, scores))


if __name__ == "__main__":
    main(sys.argv[1] if len(sys.argv) > 1 else "report")

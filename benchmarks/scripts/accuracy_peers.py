"""Run shapiq on each trial of the accuracy suite that has no saved result yet."""

import sys
import time
import warnings
from functools import partial

import numpy as np

from benchmarks.accuracy import games
from benchmarks.scripts.shapiq_estimators import list_estimators, run_estimator

warnings.simplefilter("ignore")
for trial in games.iter_trials(sys.argv[1]):
    path = games.DIRECTORY / f"{trial.name}.npz"
    if path.exists():
        continue
    game = partial(games.evaluate_coalitions, games.load_game(trial.game))
    estimators = list_estimators(trial.method, trial.order, trial.n, trial.budget)
    if trial.family == "planted" and trial.n > 100:
        del estimators["ProxySPEX"]  # converting its deep coefficients takes too long
    results, seconds = {}, {}
    for name, arguments in estimators.items():
        start = time.process_time()
        results[name] = [
            run_estimator(name, arguments, game, trial.n, trial.order, trial.budget, seed)
            for seed in range(games.SEEDS[trial.half])
        ]
        seconds[name] = round(time.process_time() - start, 1)
    np.savez(path, **results)
    print(trial.name, seconds, file=sys.stderr, flush=True)

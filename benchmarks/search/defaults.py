"""python -m benchmarks.search.defaults runs the engine on the networks with `top: 10`, `min_size: 2` and no budget."""

import time
from unittest.mock import patch

import numpy as np

from benchmarks.search.games import REFERENCE_PATH, BenchmarkGame
from benchmarks.search.networks import NetworkGame, create_spec
from benchmarks.search.scoring import TOP
from synergy_cli.core.game import ModelGame

RUNS = [("image", "cat", 49, 0), ("image", "cat", 49, 1), ("image", "cat", 196, 0), ("text", "tea", 216, 0)]


def run_search(family, variant, n, seed):
    """Return the sets, their values and errors, the calls, and the seconds in all and in the model, on one core."""
    network = NetworkGame(create_spec(family, variant, n, top=TOP, min_size=2, seed=seed))
    [assignment], evaluate, durations = (
        network.planner.assign_engines(network.inputs),
        ModelGame.evaluate_coalitions,
        [],
    )

    def time_model(*arguments):
        start = time.perf_counter()
        values = evaluate(*arguments)
        durations.append(time.perf_counter() - start)
        return values

    with patch.object(ModelGame, "evaluate_coalitions", time_model):
        start = time.perf_counter()
        [estimate] = assignment.engine.estimate(network.inputs, assignment.method_orders, network.targets)
        seconds = time.perf_counter() - start
    sets = list(map(tuple, estimate.members[estimate.get_set_indices()[0, 0]].tolist()))
    return sets, estimate.values[0, 0], estimate.errors[0, 0], estimate.calls[0], seconds, sum(durations)


def format_run(game, sets, values, errors, calls, seconds, model_seconds):
    strength = ""
    if game.name in np.load(REFERENCE_PATH):
        magnitudes = {members: abs(value) for members, (value, _) in game.load_truth().items()}
        strength = f"{sum(map(magnitudes.get, sets)) / sum(sorted(magnitudes.values())[-TOP:]):.0%}"
    engine_fraction = seconds / model_seconds - 1
    return f"| {game.name} | {calls:,} | {(abs(values) > errors).sum()} | {strength} | {engine_fraction:.1%} |"


if __name__ == "__main__":
    print("| game | calls | confirmed | strength | own time ÷ the model's |\n|---|---|---|---|---|")
    for *arguments, seed in RUNS:
        print(format_run(BenchmarkGame("report", *arguments), *run_search(*arguments, seed)), flush=True)

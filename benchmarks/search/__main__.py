"""python -m benchmarks.search [tune] [slow] compares the search with shapiq's, in the calls for the same recall.

`tune` selects the other half of the games, and `slow` adds the slowest peers.
"""

import sys
from collections import defaultdict

import numpy as np

from benchmarks.search import peers
from benchmarks.search.games import GAMES
from benchmarks.search.scoring import TOP, compute_recall, iter_search_scores


def compare_game(game):
    """Return the ratios of the best peer's calls to ours, and our scores [budget, statistic]."""
    evaluate, truth = game.build_function(), game.load_truth()
    best = {}
    for budget in peers.list_budgets(game):
        recalls = {
            peer: compute_recall(peers.load_top_sets(peer, game, evaluate, budget, 0, TOP), truth)
            for peer in peers.list_peers(game, "slow" in sys.argv)
        }
        best[budget] = max(recalls.items(), key=lambda item: item[1])
    # A recall of 0 counts as one set, and a budget that doesn't raise the peer's recall is left out.
    goals = {}
    for budget, (_, recall) in best.items():
        if max(recall, 1 / TOP) > max(goals, default=0):
            goals[max(recall, 1 / TOP)] = budget
    scores = {}
    for budget, score in iter_search_scores(game, evaluate, truth):
        scores[budget] = score
        if score["recall"] >= max(goals) and budget >= 1000:
            break
    recalls = np.maximum.accumulate([score["recall"] for score in scores.values()]) + 1e-9 * np.arange(
        1, len(scores) + 1
    )
    ratios = [budget / np.exp(np.interp(goal, recalls, np.log(list(scores)))) for goal, budget in goals.items()]
    peer_recalls = "; ".join(f"{recall:.1f} at {budget:,} ({peer})" for budget, (peer, recall) in best.items())
    product_recalls = "; ".join(f"{score['recall']:.2f} at {budget:,}" for budget, score in scores.items())
    print(
        f"{game.name}, order {game.order}\n  best peer: {peer_recalls}\n  ours: {product_recalls}",
        file=sys.stderr,
        flush=True,
    )
    if recalls[-1] < max(goals):
        print("  the peer's recall was not reached, so the ratio is an upper bound", file=sys.stderr)
    return np.log(ratios).mean(), list(scores.values())


by_family = defaultdict(list)
for game in GAMES:
    if game.half == ("tune" if "tune" in sys.argv else "report"):
        by_family[game.family].append(compare_game(game))
by_family["all"] = [result for results in by_family.values() for result in results]
print("| games | count | best peer's calls ÷ ours | in the worst game | coverage | values |\n|---|---|---|---|---|---|")
for family, results in by_family.items():
    log_ratios, covered = (
        [ratio for ratio, _ in results],
        [x for _, scores in results for s in scores for x in s["is_covered"]],
    )
    ratios = f"{np.exp(np.mean(log_ratios)):.1f} | {np.exp(min(log_ratios)):.1f}"
    print(f"| {family} | {len(results)} | {ratios} | {np.mean(covered):.1%} | {len(covered)} |")

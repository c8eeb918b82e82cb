"""shapiq's estimators for an index, with pairing on."""

from itertools import combinations
from math import comb

import numpy as np
from shapiq import approximator as estimators

INDICES = {
    "shapley": "SV",
    "banzhaf": "BV",
    "shapley-taylor": "STII",
    "k-sii": "k-SII",
    "shapley-interaction": "SII",
    "faith-shap": "FSII",
    "faith-banzhaf": "FBII",
}
REGRESSIONS = {
    "SV": {"KernelSHAP": {}, "LeverageSHAP": {}, "RegressionMSR": {"index": "SV"}},
    "BV": {"RegressionFBII": {"max_order": 1}, "RegressionMSR": {"index": "BV"}},
    "FSII": {"RegressionFSII": {}},
    "FBII": {"RegressionFBII": {}},
    "SII": {"KernelSHAPIQ": {"index": "SII"}},
    "k-SII": {"KernelSHAPIQ": {"index": "k-SII"}},
}
SVARM_LIMIT = 100_000
"""Sets times calls. SVARM-IQ takes about 10 µs for each."""


def list_estimators(method, order, n, budget):
    """Name → keyword arguments. Those that need a pair for each value are left out where pairs are fewer."""
    index = INDICES[method]
    both = {"index": index, "max_order": order}
    estimators_by_name = {"ProxySHAP": both, "ProxySPEX": both | {"hpo": False}}
    if index != "FBII":
        estimators_by_name["ProxySHAP adjusted"] = both | {"adjustment": True}
    if 2 * comb(n, order) < budget:
        for name, arguments in REGRESSIONS.get(index, {}).items():
            estimators_by_name[name] = arguments | ({"max_order": order} if order > 1 else {})
        if index not in ("FSII", "FBII") and comb(n, order) * budget <= SVARM_LIMIT:
            estimators_by_name["SVARMIQ"] = both
    return estimators_by_name


def run_estimator(name, arguments, game, n, order, budget, seed):
    """The values of the non-empty sets, by size and then in feature order."""
    estimator = getattr(estimators, name.split()[0])(n=n, pairing_trick=True, random_state=seed, **arguments)
    values = estimator.approximate(budget, game).dict_values
    return np.array([values.get(s, 0) for size in range(1, order + 1) for s in combinations(range(n), size)])

"""What a model's graph proves about its features, for `inspect`."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from synergy_cli.core.inputs import InputBatch
from synergy_cli.model.model import Model
from synergy_cli.model.structure.analysis import analyze_structure
from synergy_cli.model.structure.proofs import prove_interactions

MAX_PAIRED_FEATURES, MAX_LISTED_PAIRS = 2**11, 2**16


def summarize_structure(model: Model, row: InputBatch, names: Sequence[str]) -> dict[str, Any]:
    """Return the claims that hold for all targets on the model's scale. `pairs` is None where there are too many."""
    interactions = prove_interactions(model, row, range(len(model.columns)))
    is_interacting = interactions.is_used & ~interactions.is_additive
    pairs = interactions.pairs if is_interacting.sum() <= MAX_PAIRED_FEATURES else None
    term_counts, features = Counter[str](), defaultdict[str, set[int]](set)
    for terms in analyze_structure(model, row).terms:
        term_counts[terms.kind] += len(terms)
        features[terms.kind].update(*{id(item): item for item in terms.features}.values())

    def list_names(indices: set[int]) -> list[str] | None:
        return [names[index] for index in sorted(indices)] if len(indices) <= MAX_PAIRED_FEATURES else None

    return {
        "output": model.output_name,
        "scale": model.scale,
        "unused": [names[feature] for feature in np.flatnonzero(~interactions.is_used).tolist()],
        "additive": [names[feature] for feature in np.flatnonzero(interactions.is_additive).tolist()],
        "max_order": interactions.max_order,
        "feature_count": len(names),
        "pair_count": None if pairs is None else len(pairs),
        "pairs": [[names[first], names[second]] for first, second in pairs]
        if pairs is not None and len(pairs) <= MAX_LISTED_PAIRS
        else None,
        "terms": [
            {"kind": kind, "count": count, "feature_count": len(features[kind]), "features": list_names(features[kind])}
            for kind, count in term_counts.items()
        ],
    }

"""The feature that each element of an intermediate tensor is computed from."""

from collections.abc import Mapping, Sequence

import numpy as np

from synergy_cli.core.arrays import Ints, Tensors
from synergy_cli.core.inputs import FIXED
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.protos import pb

MIXED = -3
"""The feature index of an element that is computed from several features."""


def trace_features(
    proto: pb.ModelProto, names: Sequence[str], row: Tensors, feature_index: Mapping[str, Ints]
) -> list[Ints]:
    """Return [element] for each of the tensors `names`: the only feature that it depends on, FIXED or MIXED."""
    if set(names) <= feature_index.keys():
        return [feature_index[name] for name in names]
    from synergy_cli.model.structure.propagation import Propagation
    from synergy_cli.model.structure.tracing import Trace

    # FIXED elements count as one more feature, so that an element which also reads one is MIXED.
    fixed = 1 + max(int(index.max(initial=FIXED)) for index in feature_index.values())
    trace = Trace(graphs.extract_subgraph(proto, names), row)
    indices = {name: np.where(index == FIXED, fixed, index) for name, index in feature_index.items()}
    propagation = Propagation(trace, indices, fixed + 1)
    supports = (propagation.get_full_supports(name) for name in names)
    row_supports = (item.ravel()[: item.size // trace.graph.copy_count] for item in supports)
    return [np.select([item < fixed, item == fixed], [item, FIXED], MIXED) for item in row_supports]

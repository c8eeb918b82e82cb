"""The entry points of the analysis."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial, wraps
from typing import cast

import numpy as np

from synergy_cli.core.arrays import Floats, Ints, Tensors, join_rows, take_rows
from synergy_cli.core.errors import SynergyError
from synergy_cli.core.inputs import InputBatch
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.op_traits import Trait, get_traits
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.links import compute_log_sigmoid, compute_log_softmax, compute_sigmoid
from synergy_cli.model.model import Model
from synergy_cli.model.structure.affine_forms import MAX_ENTRIES, AffineForms
from synergy_cli.model.structure.atoms import Activation, AtomBlock
from synergy_cli.model.structure.extraction import extract_terms, list_features
from synergy_cli.model.structure.interactions import Interactions, find_interactions
from synergy_cli.model.structure.kernels import compute_exponential
from synergy_cli.model.structure.linear_maps import build_matrix_map
from synergy_cli.model.structure.propagation import Propagation
from synergy_cli.model.structure.terms import ModelTerms, Structure
from synergy_cli.model.structure.tracing import Trace
from synergy_cli.model.trees.leaf_functions import fold_leaf_functions

MAX_FLOPS = 2**25
"""For one row. A larger network is not analyzed: tracing it costs as much as loading it."""
MAX_CACHE_SIZE = 16


def cache_by_features[T](function: Callable[[Model, InputBatch], T]) -> Callable[[Model, InputBatch], T]:
    """Cache the results on the model. They may depend on the shapes and features of the inputs, but not on rows."""

    @wraps(function)
    def get_result(model: Model, inputs: InputBatch) -> T:
        layout = ((inputs.rows[name].shape[1:], index.tobytes()) for name, index in inputs.feature_index.items())
        key = function, inputs.feature_count, inputs.input_transform is None, *layout
        if (entry := model.analysis_cache.get(key)) is None:
            if len(model.analysis_cache) >= MAX_CACHE_SIZE:  # Each text and image has its own features.
                model.analysis_cache.clear()
            entry = model.analysis_cache.setdefault(key, (function(model, inputs),))
        return cast(T, entry[0])

    return get_result


@cache_by_features
def analyze_structure(model: Model, inputs: InputBatch) -> Structure:
    """Return the scores of `model` as a sum of terms in the features of `inputs`."""
    structure = None if inputs.input_transform or model.is_opaque else _analyze_graph(model, inputs)
    return structure or _create_opaque_structure(model, inputs.feature_count)


def get_example_rows(model: Model, inputs: InputBatch) -> Tensors:
    """Return a baseline and some rows. The run's first ones are preferred, so that all chunks agree."""
    rows = model.validation_inputs
    if all(name in rows and tensor.shape[1:] == rows[name].shape[1:] for name, tensor in inputs.rows.items()):
        return rows
    baseline = {name: inputs.get_endpoints(name, np.zeros(1, int))[0] for name in inputs.feature_index}
    return join_rows([inputs.to_model_inputs(baseline), take_rows(inputs.rows, slice(1))])


def _analyze_graph(model: Model, inputs: InputBatch) -> Structure | None:
    has_link = model.margin is not None and (model.scale == "output" or model.transform is not None)
    session = model.margin.session if model.margin and has_link else model.session
    if session is None or _is_deep_network(session.proto, model.cost.flops):
        return None
    with suppress(SynergyError), np.errstate(all="ignore"):
        proto = graphs.inline_functions(session.proto)
        proto = proto if session.is_unbatched else fold_leaf_functions(proto)
        trace = Trace(proto, take_rows(get_example_rows(model, inputs), slice(1)), not session.is_unbatched)
        if (output := proto.graph.output[0].name) not in trace.graph.shapes:
            return None
        propagation = Propagation(trace, inputs.feature_index, inputs.feature_count)
        raw, readout = (
            propagation.get_forms(output),
            model.margin.readout if model.margin and has_link else model.readout,
        )
        if len(raw) != readout.raw_width * trace.graph.copy_count or len(model.columns) * len(raw) > MAX_ENTRIES:
            return None
        seeds = readout.build_seeds(range(len(model.columns)))
        if readout_map := build_matrix_map(np.arange(readout.raw_width)[None], seeds, 0.0):
            scores, _ = raw.apply_map(readout_map)
            structure = (
                _apply_link(model, propagation, raw, scores) if has_link else _create_structure(propagation, scores)
            )
            trees = tuple(block.trees for block in propagation.atoms.blocks if block.trees)
            return structure and replace(structure, trees=trees)
    return None


def _is_deep_network(proto: pb.ModelProto, flops: float) -> bool:
    """Return whether the graph is large, or mixes all its inputs as transformers and image networks do."""
    nodes, ranks = proto.graph.node, {tensor.name: len(tensor.dims) for tensor in proto.graph.initializer}
    if any(node.op_type.startswith(("SVM", "TreeEnsemble")) for node in nodes):
        return False
    if flops > MAX_FLOPS:
        return True
    producers = graphs.get_producers(proto)
    has_attention = any(
        "Attention" in node.op_type
        or Trait.RECURRENT in get_traits(node)
        or (
            node.op_type == "MatMul"
            and producers.get(node.input[0], node).op_type == "Softmax"
            and node.input[1] not in ranks
        )
        for node in nodes
    )
    convolution_count = sum(
        "Conv" in node.op_type and max(ranks.get(name, 0) for name in node.input) > 3 for node in nodes
    )
    return has_attention or convolution_count > 1


def _create_structure(propagation: Propagation, scores: AffineForms) -> Structure | None:
    table = propagation.atoms
    if len(np.unique(scores.atoms)) * len(scores) > MAX_ENTRIES:
        return None
    offset, terms = extract_terms(table, scores, propagation.trace.graph)
    return Structure(
        offset, tuple(terms), lambda targets: find_interactions(table, scores.take_forms(np.array(targets)).atoms)
    )


def _apply_link(model: Model, propagation: Propagation, raw: AffineForms, margins: AffineForms) -> Structure | None:
    table, function = propagation.atoms, _find_scalar_link(model)
    if function and table.is_additive(margins).all():
        activation = Activation(margins, function)
        scores = table.add_block(AtomBlock(None, activation=activation), table.find_supports(margins))
        return _create_structure(propagation, scores)
    supports = (
        table.find_supports(margins)
        if function
        else np.full(len(margins), table.sets.merge_all(table.find_supports(raw)))
    )
    return _create_opaque_structure(model, table.sets.feature_count, list_features(table, supports))


def _find_scalar_link(model: Model) -> Callable[[Floats, Ints], Floats] | None:
    """Return the function from each target's margin to its score, unless a score needs other targets' margins."""
    assert model.margin is not None
    [first, *others], link, transform = model.margin.column_groups, model.margin.elementwise_link, model.transform
    if link and link.function is np.exp and not transform:
        return compute_exponential
    if link:
        function = link.function
    elif first.is_two_class_softmax and not others:
        function = compute_log_sigmoid if first.link.function is compute_log_softmax else compute_sigmoid
    else:
        return None
    if not transform:
        return lambda margins, _: function(margins)
    return (
        (lambda margins, _: compute_log_sigmoid(margins))
        if function is compute_sigmoid and transform.scale == "log"
        else None
    )


def _create_opaque_structure(model: Model, feature_count: int, features: tuple[Ints, ...] = ()) -> Structure:
    """Return the whole model as one term for each target. `features` are those of each, by default all."""
    count = len(model.columns)
    features = features or (np.arange(feature_count),) * count
    # A strided view spares a dense identity matrix for thousands of classes.
    identity = np.lib.stride_tricks.sliding_window_view(np.eye(1, 2 * count - 1, count - 1)[0], count)[::-1]
    terms = ModelTerms(features, np.array(list(map(len, features))), identity, model.compute_scores, np.arange(count))
    interactions = partial(Interactions.from_groups, feature_count)
    return Structure(np.zeros(count), (terms,), lambda targets: interactions([features[target] for target in targets]))

"""Terms as a model of their own, which any engine can explain."""

from collections.abc import Sequence
from dataclasses import replace
from math import prod

import numpy as np

from synergy_cli.model.analysis import model_cost
from synergy_cli.model.graph import graphs
from synergy_cli.model.graph.protos import pb
from synergy_cli.model.links import Readout
from synergy_cli.model.model import Model
from synergy_cli.model.session import Session
from synergy_cli.model.structure.terms import ElementTerms, FormTerms, Terms, TreeTerms

FLOPS_PER_ENTRY = 20
"""numpy's time for one entry of a form, in multiply-adds of a matrix product."""


def create_term_model(model: Model, terms: Terms | Sequence[Terms]) -> Model:
    """Return the weighted sum of `terms`, with the columns of `model`. Only one TreeTerms alone gives a graph."""
    groups, targets = [terms] if isinstance(terms, Terms) else terms, range(len(model.columns))
    term_model = Model(
        output_name=model.output_name,
        columns=model.columns,
        has_classes=False,
        scale=model.scale,
        run=lambda tensors: np.sum([group.compute_scores(tensors, targets) for group in groups], axis=0),
        readout=Readout.create_identity(len(model.columns)),
        cost=replace(model.cost, tree_count=0),
        noise=model.noise,
        is_opaque=True,
    )
    if len(groups) == 1 and isinstance(trees := groups[0], TreeTerms):
        session = Session(_build_weighted_sum(trees))
        session.is_unbatched = not trees.elements.graph.is_batched
        cost = model_cost.estimate_cost(session.proto, model.validation_inputs)
        return replace(term_model, run=session.run_first, cost=cost, proto=session.proto, session=session)
    costs = [_estimate_cost(model, group) for group in groups]
    flops, batch_size = sum(cost.flops for cost in costs), min(cost.batch_size for cost in costs)
    return replace(term_model, cost=replace(term_model.cost, flops=flops, batch_size=batch_size))


def _estimate_cost(model: Model, terms: Terms) -> model_cost.ModelCost:
    if not isinstance(terms, ElementTerms | FormTerms):
        return model.cost
    elements = terms.elements if isinstance(terms, ElementTerms) else terms.forms.columns
    subgraph = graphs.extract_subgraph(elements.graph.proto, elements.names)
    cost = model_cost.estimate_cost(subgraph, model.validation_inputs, len(elements))
    return replace(cost, flops=cost.flops + FLOPS_PER_ENTRY * len(elements))


def _build_weighted_sum(terms: TreeTerms) -> pb.ModelProto:
    elements, graph = terms.elements, terms.elements.graph
    proto = graphs.extract_subgraph(graph.proto, elements.names)
    widths = np.array([prod(graph.shapes[name]) // graph.copy_count for name in elements.names])
    weights = np.zeros((widths.sum(), terms.weights.shape[1]))
    columns = (widths.cumsum() - widths)[elements.tensor_indices] + elements.indices % widths[elements.tensor_indices]
    np.add.at(weights, columns, terms.weights)
    outputs = [graphs.append_node(proto, "Cast", name, to=pb.TensorProto.DOUBLE) for name in elements.names]
    scores = graphs.append_node(proto, "MatMul", graphs.append_node(proto, "Concat", *outputs, axis=1), weights)
    return graphs.extract_subgraph(proto, [scores])

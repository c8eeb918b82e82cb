"""Support vector machines and squared distances, as sums of functions of additive forms."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array, Floats, Ints
from synergy_cli.model.graph.protos import get_attributes, pb
from synergy_cli.model.structure.affine_forms import MAX_ENTRIES, LinearMap
from synergy_cli.model.structure.linear_maps import build_matrix_map, build_row_sums, group_by_axes
from synergy_cli.model.structure.tracing import Trace, is_distance_scan


@dataclass(frozen=True)
class KernelExpansion:
    """A node's last output as outer_map(function(inner_map(squares(first input)))). The inner steps are optional."""

    outer_map: LinearMap | None
    squared_indices: Ints | None = None
    """[square]: the input element in (element − center)²."""
    centers: Floats | None = None
    inner_map: LinearMap | None = None
    function: Callable[[Floats, Ints], Floats] | None = None
    order: int | None = None
    is_root: bool = False
    """Whether the output is the square root of all that."""


def compute_exponential(arguments: Floats, units: Ints) -> Floats:
    return np.exp(arguments)


def find_expansion(node: pb.NodeProto, trace: Trace) -> KernelExpansion | None:
    if node.input[0] not in trace.varying or not trace.varying.isdisjoint(node.input[1:]):
        return None
    match node.op_type:
        case "ReduceL2" | "ReduceSumSquare" if trace.get_value(node.output[0]).dtype.kind == "f":
            groups = group_by_axes(trace.get_indices(node.input[0]), trace.get_axes(node))
            return _sum_squares(groups, np.zeros(1), is_root=node.op_type == "ReduceL2")
        case "CDist" if (metric := get_attributes(node).get("metric")) in ("euclidean", "sqeuclidean"):
            rows, centers = trace.get_indices(node.input[0])[:, None], trace.get_value(node.input[1])
            return _sum_squares(rows, centers, is_root=metric == "euclidean")
        case "Scan" if is_distance_scan(node) and all(trace.get_value(name).ndim == 2 for name in node.input):
            return _sum_squares(trace.get_indices(node.input[0]), trace.get_value(node.input[1])[:, None])
        case "SVMClassifier" | "SVMRegressor":
            return _expand_support_vectors(node, trace)
    return None


def _sum_squares(indices: Ints, centers: Array, is_root: bool = False) -> KernelExpansion | None:
    """Return Σ (element − center)² over the last axis of the two arrays, which broadcast together."""
    indices, centers = np.broadcast_arrays(indices, centers)
    if not 0 < indices.size <= MAX_ENTRIES or not np.isfinite(centers).all():
        return None
    sums = build_row_sums(np.arange(indices.size).reshape(-1, indices.shape[-1]))
    return KernelExpansion(sums, indices.ravel(), centers.ravel().astype(float), is_root=is_root)


def _expand_support_vectors(node: pb.NodeProto, trace: Trace) -> KernelExpansion | None:
    attributes, inputs = get_attributes(node), trace.get_indices(node.input[0])
    has_link = attributes.get("post_transform", "NONE") != "NONE" or len(attributes.get("prob_a", ()))
    if has_link or attributes.get("one_class"):
        return None
    inputs = inputs.reshape(-1, inputs.shape[-1])
    vectors = attributes.get("support_vectors", np.zeros(0)).reshape(-1, inputs.shape[1]).astype(float)
    if node.op_type == "SVMRegressor":
        weights, bias = attributes["coefficients"][None].astype(float), attributes["rho"][:1]
    elif len(vectors):
        weights, bias = _read_pairwise_weights(attributes)
    else:
        return None
    if len(inputs) * len(weights) != trace.get_value(node.output[-1]).size:
        return None
    kernel = attributes.get("kernel_type", "LINEAR")
    if kernel == "LINEAR" or not len(vectors):
        return KernelExpansion(build_matrix_map(inputs, weights @ vectors if len(vectors) else weights, bias))
    gamma, shift, degree = attributes.get("kernel_params", np.zeros(3)).tolist()
    outer_map = build_matrix_map(np.arange(len(inputs) * len(vectors)).reshape(len(inputs), -1), weights, bias)
    if kernel == "RBF":
        if not (distances := _sum_squares(inputs[:, None], vectors)) or not (sums := distances.outer_map):
            return None
        exponents = replace(sums, weights=-gamma * sums.weights)
        return replace(distances, outer_map=outer_map, inner_map=exponents, function=compute_exponential)
    if not (products := build_matrix_map(inputs, gamma * vectors, shift)) or not outer_map:
        return None
    expansion = KernelExpansion(replace(outer_map, omits_zeros=True), inner_map=products)
    if kernel == "SIGMOID":
        return replace(expansion, function=lambda arguments, _: np.tanh(arguments))
    order = int(degree) if degree >= 0 and degree % 1 == 0 else None
    return replace(expansion, function=lambda arguments, _: arguments**degree, order=order)


def _read_pairwise_weights(attributes: dict[str, Any]) -> tuple[Floats, Floats]:
    """Return [score, support vector] and [score], in libsvm's order of class pairs. Two classes give −s and s."""
    counts = attributes["vectors_per_class"]
    classes = np.arange(len(counts)).repeat(counts)
    coefficients = attributes["coefficients"].reshape(-1, len(classes)).astype(float)
    weights = np.array(
        [
            coefficients[second - 1] * (classes == first) + coefficients[first] * (classes == second)
            for first, second in combinations(range(len(counts)), 2)
        ]
    )
    signs = np.array([-1.0, 1.0] if len(counts) == 2 else [1.0])
    return signs[:, None] * weights, signs * attributes["rho"][: len(weights)]

"""Reference values of the gradient methods, sharing no code with the path engine.

Smooth functions are differentiated by Cauchy's integral formula, which loses no digits. ReLU networks are
solved piece by piece from their weights.
"""

from itertools import combinations, pairwise
from math import comb, factorial

import numpy as np

from synergy_cli.methods.registry import METHODS
from tests.support.brute_force import compute_synergies, list_subsets
from tests.support.models import draw_layers

STEEP_FAMILIES = ("sharp", "unscaled", "unscaled-softplus", "cancelling-steps", "cancelling-ramps")
ACTIVATIONS = {
    "Tanh": np.tanh,
    "Sigmoid": lambda z: 1 / (1 + np.exp(-z)),
    "Softplus": lambda z: np.where(z.real > 0, z, 0) + np.log1p(np.exp(np.where(z.real > 0, -z, z))),
    "Relu": lambda z: np.maximum(z, 0),
    "Identity": lambda z: z,
}


def build_network_function(layers, activation, link="Identity"):
    """The function [..., feature] → [...] of `models.network`'s last column."""

    def predict(x):
        for depth, (matrix, bias) in enumerate(layers):
            x = ACTIVATIONS[activation if depth < len(layers) - 1 else link](x @ matrix.astype(float) + bias)
        return x[..., -1]

    return predict


def attribute_polynomial(terms, method, order):
    """From 0 to 1, by the method's rule for monomials."""
    rule, n = METHODS[method], len(next(iter(terms)))
    order = rule.fixed_order or order
    values = dict.fromkeys(list_subsets(range(n), order)[1:], 0)
    for powers, coefficient in terms.items():
        support = [i for i in range(n) if powers[i]]
        for member_indices in list_subsets(range(len(support)), order)[1:]:
            weight = rule.share([powers[i] for i in support], member_indices, order)
            values[tuple(support[index] for index in member_indices)] += coefficient * weight
    return np.array(list(values.values()), float)


def attribute_smooth_function(function, row, baseline, method, order, nodes=64):
    """`function` must take complex numbers."""
    n, order = len(row), METHODS[method].fixed_order or order
    row, baseline = np.asarray(row, float), np.asarray(baseline, float)
    sets = list_subsets(range(n), order)[1:]

    def integrate_face(face, k):
        return _integrate_hessian(lambda u: function(baseline + u * (row - baseline)), face, n, k, nodes)

    if method in ("integrated-gradients", "integrated-hessian"):
        return np.array(list(integrate_face(range(n), order).values()))
    phi = compute_synergies(lambda face: function(np.where(np.isin(range(n), face), row, baseline)), n)
    if method == "augmented-integrated-hessian":
        values = {t: phi[t] + value for t, value in integrate_face(range(n), order).items()}
        faces = {face: integrate_face(face, order) for face in sets}
        for s in sets:
            for face in list_subsets(s)[1:]:
                for t, value in faces[face].items():
                    values[t] -= (-1) ** (len(s) - len(face)) * value
        return np.array(list(values.values()))
    faces = {face: integrate_face(face, 1) for face in list_subsets(range(n))}
    parts = [compute_synergies(lambda face, i=i: faces[face].get((i,), 0), n) for i in range(n)]

    def compute_top_order_value(t):
        supersets = [s for s in phi if set(t) <= set(s)]
        return sum(parts[i][s] / comb(len(s) - 1, order - 1) for i in t for s in supersets)

    return np.array([phi[t] if len(t) < order else compute_top_order_value(t) for t in sets])


def _integrate_hessian(integrand, face, n, k, nodes):
    s, ds = np.polynomial.legendre.leggauss(nodes)
    t, dt = ((s + 1) / 2) ** 4, 2 * ((s + 1) / 2) ** 3 * ds
    weights = (-np.log(t)) ** (k - 1) * dt * k
    circle, radii = np.exp(2j * np.pi * np.arange(16) / 16), np.minimum(0.008 / t, 0.3)
    g = {(): 0.0}
    for members in list_subsets(face, k)[1:]:
        u = t[:, None, None] * np.isin(range(n), face)
        u = u * np.exp(radii[:, None, None] * circle[:, None] * np.isin(range(n), members))
        taylor = (integrand(u) * circle**-k).mean(axis=1).real / radii**k
        g[members] = weights @ (taylor / t)
    return {t: sum((-1) ** (len(t) - len(w)) * g[w] for w in list_subsets(t)) for t in list(g)[1:]}


def _differentiate_activation(activation, z):
    """The value and the first two derivatives."""
    tanh, sigmoid = np.tanh(z), (1 + np.tanh(z / 2)) / 2
    sigmoid_slope = sigmoid * (1 - sigmoid)
    return {
        "Tanh": (tanh, 1 - tanh**2, -2 * tanh * (1 - tanh**2)),
        "Sigmoid": (sigmoid, sigmoid_slope, sigmoid_slope * (1 - 2 * sigmoid)),
        "Softplus": (np.logaddexp(0, z), sigmoid, sigmoid_slope),
    }[activation]


def integrate_steep_network(layers, activation, row, baseline, order):
    """Integrated Hessian of order 1 or 2, by forward-mode derivatives.

    Only the first layer may be steep. Its units are linear along the path, so the panels are graded around
    their known zeros.
    """
    layers = [(matrix.astype(float), bias.astype(float)) for matrix, bias in layers]
    baseline = np.asarray(baseline, float)
    displacements, starts = (row - baseline)[:, None] * layers[0][0], baseline @ layers[0][0] + layers[0][1]
    levels = np.array([-32, -16, -8, -4, -2, -1, 0, 1, 2, 4, 8, 16, 32])[:, None]
    crossings = ((levels - starts) / displacements.sum(axis=0)).clip(0, 1)
    edges = np.unique([*np.linspace(0, 1, 33), *0.5 ** np.arange(50), *crossings.ravel()])[:, None]
    s, ds = np.polynomial.legendre.leggauss(12)
    widths = np.diff(edges, axis=0)
    t, dt = (edges[:-1] + widths * (s + 1) / 2).ravel(), (widths * ds / 2).ravel()

    z, jacobian, passes = starts + t[:, None] * displacements.sum(axis=0), displacements[None], []
    for matrix, bias in layers[1:]:
        value, slope, curvature = _differentiate_activation(activation, z)
        passes.append((matrix, jacobian, slope, curvature))
        z, jacobian = value @ matrix + bias, (jacobian * slope[:, None]) @ matrix
    singles = (dt * (-np.log(t)) ** (order - 1)) @ jacobian[..., -1]
    if order == 1:
        return singles
    adjoint, hessian = np.eye(z.shape[1])[-1:], 0
    for matrix, jacobian, slope, curvature in reversed(passes):
        adjoint = adjoint @ matrix.T
        weighted = jacobian * (adjoint * curvature * (-t * np.log(t) * dt)[:, None])[:, None]
        hessian += (weighted @ jacobian.swapaxes(1, 2)).sum(axis=0)
        adjoint = adjoint * slope
    return np.concatenate([singles + hessian.diagonal(), 2 * hessian[np.triu_indices(len(displacements), 1)]])


def make_steep_family(name, feature_count, row_count, seed=0):
    """Return the layers, the activation, the rows and the baseline of one of STEEP_FAMILIES."""
    rng = np.random.default_rng(seed)
    (first, bias), *rest = draw_layers([feature_count, 12, 8, 1], seed=seed)
    points = rng.normal(size=(row_count + 1, feature_count))
    activation = {"unscaled": "Sigmoid", "unscaled-softplus": "Softplus"}.get(name, "Tanh")
    if name == "sharp":
        first = 30 * first
    elif name.startswith("unscaled"):  # columns from units to tens of thousands
        points = abs(points) * np.geomspace(1, 1e4, feature_count)
        points[0] *= -1 if name == "unscaled" else 0  # the transitions lie mid-path, or at its start
        if activation == "Softplus":  # it doesn't saturate, so the later layers would be steep too
            rest = [(rest[0][0][:, :1], rest[0][1][:1])]
    else:  # each pair of features has a step up and a step down, beside a smooth network
        points = np.vstack([0 * points[0], rng.uniform(0.7, 1, (row_count, 1)).repeat(feature_count, axis=1)])
        thresholds = rng.uniform(0.1, 0.6, feature_count // 2).repeat(2)
        heights = np.kron(rng.uniform(0.2, 1, feature_count // 2), [1, -1])[:, None]
        first, bias = np.hstack([first, 1000 * np.eye(feature_count)]), np.append(bias, -1000 * thresholds)
        rest = [(np.vstack([rest[0][0][:, :1], heights]), rest[0][1][:1])]
        if name == "cancelling-ramps":  # a ramp is the difference of two ReLUs
            activation, steep = "Relu", slice(-feature_count, None)
            first, bias = np.hstack([first, first[:, steep]]), np.append(bias, bias[steep] - 1)
            rest = [(np.vstack([rest[0][0], -heights]), rest[0][1])]
    layers = [(matrix.astype("f4"), offsets.astype("f4")) for matrix, offsets in [(first, bias), *rest]]
    return layers, activation, points[1:].astype("f4"), points[0].astype("f4")


def integrate_network(layers, activation, rows, baseline, order):
    """[row, set]: Integrated Hessian of order 1 or 2, for any of STEEP_FAMILIES."""
    if activation == "Relu":
        return np.array([integrate_relu_network(layers, row, baseline, order) for row in rows])
    return np.array([integrate_steep_network(layers, activation, row, baseline, order) for row in rows])


def integrate_relu_network(layers, row, baseline, order, sigmoid=False):
    """Integrated Hessian of order 1 or 2 on the last column, in the limit of smoothing."""
    layers = [(matrix.astype(float), bias.astype(float)) for matrix, bias in layers]
    baseline, displacement = np.asarray(baseline, float), np.asarray(row, float) - baseline

    def run_forward_pass(t):
        """Each layer's input to its activation, and that input's Jacobian by u."""
        x, jacobian, layer_states = baseline + t * displacement, np.diag(displacement), []
        for matrix, bias in layers:
            z, jacobian = x @ matrix + bias, jacobian @ matrix
            layer_states.append((z, jacobian))
            x, jacobian = np.maximum(z, 0), jacobian * (z > 0)
        return layer_states

    def differentiate_link(z):
        p = 1 / (1 + np.exp(-z))
        return (p * (1 - p), p * (1 - p) * (1 - 2 * p)) if sigmoid else (1.0, 0.0)

    knots, kinks = [0.0, 1.0], []
    for depth in range(len(layers) - 1):
        for a, b in pairwise(sorted(knots)):
            left, right = run_forward_pass(a)[depth][0], run_forward_pass(b)[depth][0]
            for unit in np.flatnonzero(left * right < 0):
                knots.append(a + (b - a) * left[unit] / (left[unit] - right[unit]))
                kinks.append((knots[-1], depth, unit))

    singles, matrix = np.zeros(len(displacement)), np.zeros((len(displacement), len(displacement)))
    s, ds = np.polynomial.legendre.leggauss(4)
    for a, b in pairwise(sorted({*knots, *0.5 ** np.arange(40), *np.linspace(0, 1, 33)})):
        z, jacobian = (part[..., -1] for part in run_forward_pass((a + b) / 2)[-1])
        t, dt = (a + b) / 2 + (b - a) / 2 * s, (b - a) / 2 * ds
        slope, curvature = differentiate_link(z + (t - (a + b) / 2) * jacobian.sum())
        singles += (dt * slope * (-np.log(t)) ** (order - 1) / factorial(order - 1)).sum() * jacobian
        matrix += (dt * curvature * -t * np.log(t)).sum() * np.outer(jacobian, jacobian)
    if order == 1:
        return singles
    for t, depth, unit in kinks:
        layer_states = run_forward_pass(t)
        adjoint = layers[-1][0][:, -1] * differentiate_link(layer_states[-1][0][-1])[0]
        for later in range(len(layers) - 2, depth, -1):
            adjoint = layers[later][0] @ (adjoint * (layer_states[later][0] > 0))
        normal = layer_states[depth][1][:, unit]
        matrix += -t * np.log(t) * adjoint[unit] * np.outer(normal, normal) / abs(normal.sum())
    return np.array(
        [*(singles + matrix.diagonal()), *(2 * matrix[pair] for pair in combinations(range(len(displacement)), 2))]
    )

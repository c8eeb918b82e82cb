"""A small tanh network as the surrogate for models that saturate along a few directions, as classifiers do.

It is trained by the Levenberg-Marquardt method, with MacKay's evidence approximation for the weight decay.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from synergy_cli.core.arrays import Floats
from synergy_cli.core.parallel import report_progress
from synergy_cli.engines.sampled import strata
from synergy_cli.engines.sampled.linalg import invert_cholesky
from synergy_cli.engines.sampled.sampler import CoalitionSample
from synergy_cli.engines.sampled.surrogate import SurrogateEnsemble
from synergy_cli.engines.terms.affine_games import AffineGameSum
from synergy_cli.engines.terms.fourier_series import Activation
from synergy_cli.engines.terms.set_table import get_complete_table
from synergy_cli.methods.base import MethodOrder

TRAINING_STEPS = 40
MAX_PREACTIVATION = 60.0
TRUNCATION_RATIO = 1e-3
"""The bound on a value's error, relative to the residual. No sample averages the residual down that far."""
TANH = Activation(np.tanh, is_smooth=True, rtol=1e-12, max_sample_count=2**12)


@dataclass(frozen=True)
class MLPSurrogate:
    """skip_weights · (σ, 1) + Σ_h output_weights[h] · tanh(hidden_weights[h] · (σ, 1))"""

    hidden_weights: Floats
    output_weights: Floats
    skip_weights: Floats
    atol: float = 0.0
    """The error allowed to its interaction values."""

    @property
    def elements_per_pair(self) -> int:
        return len(self.skip_weights)

    def __call__(self, inputs: Floats) -> Floats:
        outputs: Floats = self.output_weights @ np.tanh(self.hidden_weights @ inputs) + self.skip_weights @ inputs
        return outputs

    def predict(self, sample: CoalitionSample) -> Floats:
        return strata.to_parity_components(*self(_build_inputs(sample)).reshape(2, -1))

    def compute_interactions(self, method_order: MethodOrder, size: int) -> Floats:
        table = get_complete_table(len(self.skip_weights) - 1, size)
        values: Floats = self._layer.compute_interactions(method_order, table, self.atol).values[0]
        return values + 2 * self.skip_weights[:-1] if size == 1 else values

    @cached_property
    def _layer(self) -> AffineGameSum:
        weights, biases = self.hidden_weights[:, :-1].T, self.hidden_weights[:, -1]
        return AffineGameSum(TANH, self.output_weights[None], biases - weights.sum(axis=0), 2 * weights)


def _build_inputs(sample: CoalitionSample) -> Floats:
    """Return [player and a constant, point]: the coalitions, then their complements."""
    signs = 2.0 * sample.masks.T - 1
    return np.vstack([np.hstack([signs, -signs]), np.ones(2 * len(sample))])


def add_mlp(
    ensemble: SurrogateEnsemble, pair_count: int, initial_direction: Floats, unit_count: int, rng: np.random.Generator
) -> SurrogateEnsemble:
    """Fit the first `pair_count` pairs. Two units start along `initial_direction`, where a final sigmoid saturates."""
    even, odd = ensemble.residual[:, :pair_count]
    target, inputs = np.concatenate([even + odd, even - odd]), _build_inputs(ensemble.sample[:pair_count])
    target_std = float(target.std()) or 1.0
    target /= target_std
    input_count, hidden_size = len(inputs), unit_count * len(inputs)
    hidden_weights = rng.normal(0, 0.7 / np.sqrt(input_count), (unit_count, input_count))
    hidden_weights[:, -1] = rng.normal(0, 0.7, unit_count)
    hidden_weights[:2, :-1] = 1.2 * initial_direction / (np.linalg.norm(initial_direction) or 1)
    hidden_weights[:2, -1] = (0.7, -0.7)[:unit_count]
    weights = np.concatenate([hidden_weights.ravel(), np.zeros(unit_count + input_count)])
    # Weight decay groups: each unit's hidden weights, the output weights, and the skip weights.
    group = np.repeat(np.arange(unit_count + 2), [input_count] * unit_count + [unit_count, input_count])
    precision = np.concatenate([np.full(unit_count, input_count / 2), [1.0, 1.0]])

    def unpack_weights(weights: Floats, scale: float = 1) -> MLPSurrogate:
        hidden, output, skip = np.split(weights, [hidden_size, hidden_size + unit_count])
        return MLPSurrogate(hidden.reshape(unit_count, input_count), output * scale, skip * scale)

    inputs32 = inputs.astype(np.float32)
    jacobian = np.empty((len(weights), len(target)), np.float32)
    jacobian[-input_count:] = inputs32
    residual, variance, damping = target, 0.3, 1e-2
    for step in range(TRAINING_STEPS + 1):
        report_progress()
        current = unpack_weights(weights)
        hidden = jacobian[hidden_size:-input_count] = np.tanh(current.hidden_weights.astype(np.float32) @ inputs32)
        hidden_gradients = (current.output_weights[:, None] * (1 - hidden**2)).astype(np.float32)
        np.multiply(hidden_gradients[:, None], inputs32, out=jacobian[:hidden_size].reshape(*hidden_weights.shape, -1))
        curvature = (jacobian @ jacobian.T).astype(np.float64)
        jitter = 1e-5 * curvature.diagonal()
        if step % 5 == 0 and step:
            ridge = variance * precision[group] + jitter
            inverse_cholesky = invert_cholesky(curvature + np.diag(ridge))
            if step == TRAINING_STEPS:
                break
            effective_parameters = np.bincount(group, 1 - ridge * (inverse_cholesky**2).sum(axis=0))
            variance = float(residual @ residual) / max(len(target) - effective_parameters.sum(), 1)
            precision = (effective_parameters + 1) / (np.bincount(group, weights**2) + 1)
        decay = variance * precision[group]
        gradient = jacobian @ residual.astype(np.float32) - decay * weights
        loss = residual @ residual + decay @ weights**2
        for _ in range(6):
            trial = weights + np.linalg.solve(curvature + np.diag(decay + jitter + damping * len(target)), gradient)
            candidate = unpack_weights(trial)
            trial_residual = target - candidate(inputs)
            is_bounded = abs(candidate.hidden_weights).sum(axis=1).max() < MAX_PREACTIVATION
            if is_bounded and trial_residual @ trial_residual + decay @ trial**2 < loss:
                weights, residual, damping = trial, trial_residual, damping / 3
                break
            damping *= 4
    leverage = ((inverse_cholesky.astype(np.float32) @ jacobian) ** 2).sum(axis=0).reshape(2, -1)
    surrogate = replace(unpack_weights(weights, target_std), atol=TRUNCATION_RATIO * float(residual.std()) * target_std)
    return ensemble.add_surrogate(surrogate, np.tile(1 / (1 - leverage.mean(axis=0).clip(0, 0.9)) ** 1.3, (2, 1)))

"""The numbers of one population's decomposition, as JSON data."""

from typing import Any

import numpy as np

from synergy_cli.core.arrays import Floats, take_rows
from synergy_cli.core.inputs import FIXED
from synergy_cli.decomposition.analysis import Analysis, Request
from synergy_cli.decomposition.components import Design, shuffle_indices
from synergy_cli.decomposition.effects import EffectBinner
from synergy_cli.decomposition.estimates import describe_statistic, divide_or_zero
from synergy_cli.decomposition.moments import Moments, QuantityIndex
from synergy_cli.decomposition.set_family import SetFamily

MIN_COVARIANCE_SHARE = 0.01
"""Below this, the shares add up well enough to read them as parts of a whole."""
SURFACE_COUNT = 6
CURVATURE_FACTOR = 6
"""The bias that halves leave in a loss, over its second difference in the noise's variance: 1 for little noise, and
(2 − √2) / (2√2 − 1 − √3) for so much that the loss is linear."""


def _describe_one(name: str, replicates: Floats, is_share: bool = True, bias: float = 0.0) -> dict[str, Any]:
    return describe_statistic(name, replicates[None], is_share, bias)[0]


def build_document(analysis: Analysis, request: Request, target_names: list[str]) -> dict[str, Any]:
    names, population = analysis.inputs.features, analysis.population
    screened = analysis.choose_sets(request)
    family = SetFamily(len(names), screened.sets)
    design, row_count = analysis.plan_design(family)
    moments = analysis.measure_moments(design, row_count)
    variances = analysis.compute_variances(moments, design)
    index, shares, is_zero = variances.index, variances.shares, variances.is_zero

    entries = describe_statistic("variance_share", shares[: len(family)])
    set_h2 = divide_or_zero(shares[index.sets], shares[index.partial_dependences])
    for entry, h2 in zip(
        entries[1:], describe_statistic("h2", np.concatenate([shares[index.any_order], set_h2])), strict=True
    ):
        entry |= h2
    loss = _describe_losses(moments, design, is_zero, entries[1:]) if analysis.loss else {}
    features = [{"name": name} | entry for name, entry in zip(names, entries[index.singles], strict=True)]
    named_sets = {*request.sets, *request.required_sets}
    set_indices = [i for i in range(index.sets.start, len(family)) if not is_zero[i] or family.sets[i] in named_sets]
    set_indices.sort(key=lambda i: -entries[i]["variance_share"])
    sets = [{"features": [names[feature] for feature in family.sets[i]]} | entries[i] for i in set_indices]

    samples, target = np.concatenate(moments.samples, axis=-1), int(population.predictions.var(axis=1).argmax())
    sample_rows = take_rows(population.rows, shuffle_indices(len(population), design.seed)[: samples.shape[-1]])
    binner = EffectBinner(sample_rows, analysis.inputs.feature_index)
    for feature, entry in enumerate(features):
        entry["curve"] = None if is_zero[1 + feature] else binner.bin_effect((feature,), samples[1 + feature, target])
    for i, entry in [item for item in zip(set_indices, sets, strict=True) if len(item[1]["features"]) == 2][
        :SURFACE_COUNT
    ]:
        entry["surface"] = binner.bin_effect(family.sets[i], samples[i, target])

    by_size = [shares[span].sum(axis=0) for span in family.slices]
    by_size += [np.zeros_like(by_size[0])] * (analysis.strategy.order - family.order)
    has_fixed = any(FIXED in feature_index for feature_index in analysis.inputs.feature_index.values())
    # With drawn baselines, the noise of all sets would add up in the remainder's own variance.
    remainder = shares[index.unexplained][0] - sum(by_size[2:]) if design.draw_count else shares[index.unexplained][-1]
    covariance = _describe_one("covariance_share", 1 - sum(by_size[0 if has_fixed else 1 :]) - remainder, False)
    is_additive, has_no_main_effect = is_zero[index.any_order], is_zero[index.singles]
    return {
        **_describe_one("h2_total", shares[index.unexplained][0]),
        **_describe_one("variance", variances.total),
        "orders": [
            {"size": size}
            | _describe_one("variance_share", share)
            | {"max_omitted_share": bound if np.isfinite(bound := screened.omitted_shares.get(size, 0.0)) else None}
            for size, share in enumerate(by_size[1:], 1)
        ],
        **(_describe_one("fixed_share", by_size[0]) if has_fixed else {}),
        **_describe_one("remainder_share", remainder),
        **covariance,
        "shares_add_up": abs(covariance["covariance_share"])
        <= max(covariance["covariance_share_error"], MIN_COVARIANCE_SHARE),
        "additive": [names[feature] for feature in np.flatnonzero(is_additive & ~has_no_main_effect)],
        "unused": [names[feature] for feature in np.flatnonzero(is_additive & has_no_main_effect)],
        **({"loss": {"name": analysis.loss.name} | loss} if analysis.loss else {}),
        "features": features,
        "sets": sets,
        "plotted_target": target_names[target],
        "sampling": {
            "engines": [evaluator.name for evaluator in analysis.evaluators],
            "row_count": population.total_count,
            "rows_used": row_count,
            "baseline_count": design.baseline_count,
            "baselines_per_row": design.draw_count or design.baseline_count,
            "feature_baselines_per_row": design.feature_draw_count or design.draw_count or design.baseline_count,
            "model_calls": analysis.budget.spent if analysis.budget and analysis.calls_model else 0,
        },
    }


def _describe_losses(moments: Moments, design: Design, is_zero: Any, entries: list[dict[str, Any]]) -> dict[str, Any]:
    """Add `loss_increase` to the `entries` of the features and sets, and return the losses of the truncated models."""
    weights, removed = moments.get_mean("weight"), QuantityIndex(design).removed
    full = divide_or_zero(moments.get_mean("loss"), weights)
    increases = divide_or_zero(moments.get_mean("loss_increase"), weights) * ~is_zero[removed, None]
    biases = np.zeros(len(removed))
    if "loss_curvature" in moments.sums:
        biases = CURVATURE_FACTOR * abs(moments.get_mean("loss_curvature")[:, 0]) / weights[0] * ~is_zero[removed]
    for entry, increase in zip(entries, describe_statistic("loss_increase", increases, False, biases), strict=False):
        entry |= increase
    losses = _describe_one("full", full)
    for name, i in (("main_effects", len(entries)), ("pairs", min(len(entries) + 1, len(removed) - 1))):
        losses |= _describe_one(name, full + increases[i], True, biases[i])
        losses |= _describe_one(f"{name}_increase", increases[i], False, biases[i])
    return losses

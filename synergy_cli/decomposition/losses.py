"""The loss of scores against observed outcomes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from synergy_cli.core.arrays import Array, Floats
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.data.tabular.expected_output import find_class
from synergy_cli.model import links
from synergy_cli.model.model import Model

MIN_MEAN = 1e-7
"""Without a link, a mean less a component can leave its range. It is then clipped this far from the end."""
RANGE_ATOL = 1e-4
BOOLEANS = ("False", "True")


@dataclass(frozen=True)
class Loss:
    name: str
    inverse_link: Callable[[Floats], Floats] | None
    """Scores [..., target] → the predicted means. None if they are the scores."""

    @property
    def is_curved(self) -> bool:
        """Whether it is more than quadratic in the scores."""
        return self.name != "squared" or self.inverse_link is not None

    def compute_losses(self, scores: Floats, outcomes: Floats) -> Floats:
        """Return [..., row] for `scores` [..., target, row]. `outcomes` is [3, row]: label, weight and exposure.

        With several targets, the label is the index of the class.
        """
        labels, _, exposures = outcomes
        target_count = scores.shape[-2]
        if self.name == "log" and self.inverse_link is links.compute_sigmoid:
            margins: Array = scores[..., 0, :]
            log_losses: Floats = np.logaddexp(0, margins) - labels * margins
            return log_losses
        means = self.inverse_link(scores.swapaxes(-1, -2)).swapaxes(-1, -2) if self.inverse_link else scores
        observed = np.arange(target_count)[:, None] == labels if target_count > 1 else labels
        if self.name == "squared":
            losses = (observed - means * exposures) ** 2
        elif self.name == "poisson":
            means = np.maximum(means, 1e-300 if self.inverse_link else MIN_MEAN) * exposures
            losses = 2 * (observed * np.log(np.where(observed > 0, observed, 1) / means) - observed + means)
        elif target_count > 1:
            losses = -(observed * np.log(means.clip(1e-300 if self.inverse_link else MIN_MEAN, 1)))
        else:
            means = means.clip(MIN_MEAN, 1 - MIN_MEAN)
            losses = -(observed * np.log(means) + (1 - observed) * np.log1p(-means))
        total: Floats = losses.sum(axis=-2)
        return total


def choose_loss(model: Model, predictions: Floats, name: str | None, has_exposure: bool) -> Loss:
    """`predictions` is [target, row]. Where the graph has no link, they show whether they can be means."""
    is_pooled, unit = len(predictions) > 1, model.unit
    if is_pooled and not model.has_classes and name != "log":
        raise SynergyError(
            f"`label` is one column, but the model has {len(predictions)} outputs. Set `target` to one, "
            "or `loss` to log if they are classes."
        )
    if unit == links.LOGIT and not (is_pooled and model.margin):
        raise SynergyError("The loss of one class depends on the others' margins. Remove `target`, or `label`.")
    inverse_link: Callable[[Floats], Floats] | None = None
    if unit == links.LOGIT and model.margin:
        is_softmax = model.margin.column_groups[0].link.is_softmax
        inverse_link = links.compute_softmax if is_softmax else links.compute_normalized_sigmoids
    elif unit == links.LOG_ODDS:
        inverse_link = links.compute_normalized_sigmoids if is_pooled else links.compute_sigmoid
    elif unit == links.LOG:
        inverse_link = links.compute_softmax if is_pooled else np.exp
    is_probability = model.has_classes or unit == links.LOG_ODDS or name == "log"
    if is_probability and (has_exposure or name == "poisson"):
        raise SynergyError("`exposure` and `loss: poisson` are for a predicted rate, not a probability. Remove them.")
    is_negative = predictions.min() < -RANGE_ATOL
    if not inverse_link and is_probability and (is_negative or predictions.max() > 1 + RANGE_ATOL):
        if name != "log" or model.scale != "output":
            raise SynergyError(
                "The scores are neither probabilities nor known to be logits. If they are logits, set `loss` to log."
            )
        inverse_link = links.compute_softmax if is_pooled else links.compute_sigmoid
    name = name or (
        "poisson" if has_exposure else "squared" if not inverse_link else "log" if is_probability else "poisson"
    )
    if name == "poisson" and not inverse_link and is_negative:
        raise SynergyError(
            f"The Poisson loss needs rates, but the model predicts {predictions.min():g}. Set `loss` to squared."
        )
    return Loss(name, inverse_link)


def has_class_labels(model: Model, target_count: int) -> bool:
    """Whether `label` names classes, and so is read as text."""
    return model.has_classes or target_count > 1 or model.unit == links.LOG_ODDS


def encode_classes(model: Model, targets: Sequence[int], texts: Array) -> Floats:
    """Return [row]: the class's index, or for one target whether it is that class. NaN for a missing label."""
    has_classes = model.has_classes or len(targets) > 1
    classes = model.columns if has_classes else ("0", "1")
    codes = {"": np.nan}
    for text in sorted(set(texts.tolist()) - {""}):
        index = find_class(classes, text.strip())
        if index is None and classes == ("0", "1"):
            index = find_class(BOOLEANS, text.strip())
        if index is None:
            raise SynergyError(
                f"`label` has the value '{text:.60}', which is none of the model's classes: "
                f"{format_names(classes)}. Correct it, or name them in `labels`."
            )
        codes[text] = index == targets[0] if len(targets) == 1 and has_classes else index
    return np.array([codes[text] for text in texts.tolist()], np.float64)


def validate_outcomes(loss: Loss, outcomes: Floats, target_count: int) -> None:
    """Raise SynergyError for a label, weight or exposure outside its range. `outcomes` is [3, row], without NaN."""
    labels, weights, exposures = outcomes
    max_label = 1 if loss.name == "log" and target_count == 1 else np.inf
    label_range = "from 0 to 1" if max_label == 1 else "at least 0"
    for key, values, is_valid, expected in (
        ("label", labels, (loss.name == "squared") | ((labels >= 0) & (labels <= max_label)), label_range),
        ("weight", weights, weights >= 0, "at least 0"),
        ("exposure", exposures, exposures > 0, "above 0"),
    ):
        if not is_valid.all():
            raise SynergyError(
                f"`{key}` has the value {values[~is_valid][0]:g}, but for the {loss.name} loss it must be {expected}. "
                "Correct it, or choose another `loss`."
            )

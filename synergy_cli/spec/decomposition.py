"""The spec of `synergy decompose`: that of `synergy run`, with labels, segments and checks on the whole data set."""

import logging
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from synergy_cli.spec.schema import Check, Data, Names, Spec, SpecModel

LIMIT_KEYS = ("max_h2_total", "max_h2", "max_variance_share", "min_loss_increase")
UNSUPPORTED_KEYS = ("shard", "resume", "smooth")

Column = Annotated[
    Any, BeforeValidator(lambda value: str(value) if type(value) is int else value, json_schema_input_type=str)
]
"""A column's name or index. In Python also an array, with a value for each row of the inputs."""

log = logging.getLogger(__name__)


class DecompositionCheck(SpecModel):
    """An assertion about the decomposition."""

    name: str | None = Field(None, description="What to call the check in messages.")
    features: Names | None = Field(None, min_length=1, description="One set, or one feature.")
    involving: Names | None = Field(None, min_length=1, description="These features, or all sets with one of them.")
    size: int | None = Field(None, ge=2, description="Only the sets of this size.")
    max_h2_total: float | None = Field(None, ge=0, description="The largest non-additive share of variance allowed.")
    max_h2: float | None = Field(None, ge=0, description="The largest h2 allowed of features, or of one set.")
    max_variance_share: float | None = Field(None, ge=0, description="The largest variance_share allowed of a set.")
    min_loss_increase: float | None = Field(None, description="The smallest loss_increase allowed of one set.")

    @property
    def limit_key(self) -> str:
        return next(key for key in LIMIT_KEYS if getattr(self, key) is not None)

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        if sum(getattr(self, key) is not None for key in LIMIT_KEYS) != 1:
            raise ValueError(f"A check of a decomposition needs exactly one of {', '.join(LIMIT_KEYS)}.")
        if self.features and (self.involving or self.size):
            raise ValueError("features names one set, so leave out involving and size.")
        if self.max_h2_total is not None and (self.features or self.involving or self.size):
            raise ValueError("max_h2_total is about the whole model, so leave out features, involving and size.")
        if self.max_h2 is not None and self.size:
            raise ValueError(
                "h2 inflates weak sets, so size goes with max_variance_share. Or name one set in features."
            )
        if self.min_loss_increase is not None and not self.features:
            raise ValueError("min_loss_increase is about one set. Name it in features.")
        return self


def _drop_row_checks(checks: object) -> object:
    """The spec of a run can be decomposed as it is."""
    if not isinstance(checks, list):
        return checks
    row_keys = Check.model_fields.keys() - DecompositionCheck.model_fields.keys()
    selected = [
        check
        for check in checks
        if not isinstance(check, dict) or row_keys.isdisjoint(check) or check.keys() & LIMIT_KEYS
    ]
    if len(selected) < len(checks):
        log.warning(f"Skipped the checks on single rows ({len(checks) - len(selected)}). `synergy run` evaluates them.")
    return selected


class DecompositionSpec(Spec):
    """What to decompose, and how."""

    baseline: Data = Field(None, description="The background: a file, or rows inline. Default: the inputs.")
    order: Annotated[int, Field(ge=1)] | Literal["all"] = Field(3, description="The size of the largest sets, up to 5.")
    label: Column = Field(None, description="The column of observed outcomes, to see which sets lower the loss.")
    loss: Literal["squared", "log", "poisson"] | None = Field(
        None, description="squared, log or poisson. Default: log for log-odds, poisson for a log link, else squared."
    )
    weight: Column = Field(None, description="The column of each row's weight in the loss.")
    exposure: Column = Field(None, description="The column by which a predicted rate is multiplied to give the label.")
    by: Column = Field(None, description="The column whose values are segments, each also decomposed alone.")
    engine: Literal["auto", "tree", "exact", "sampled"] = Field(
        "auto", description="auto, tree, exact (calls on every row and baseline) or sampled (calls within budget)."
    )
    budget: int | None = Field(
        None, ge=1, description="The most model calls per input row. Default: from the model's size."
    )
    top: int | None = Field(None, ge=1, description="Keep the N strongest sets of each size.")
    out: Path | None = Field(None, description="The file to write. Default: standard output.")
    format: Literal["table", "json", "csv", "markdown", "html", "xgboost", "lightgbm", "ebm"] | None = Field(
        None,
        description="table, json, csv, markdown or html; or the strongest sets as xgboost, lightgbm or ebm takes them. "
        "Default: by extension; without out, a table.",
    )
    checks: Annotated[list[DecompositionCheck], BeforeValidator(_drop_row_checks)] = Field(  # type: ignore[assignment]
        [], description="Assertions about the shares; one that fails gives exit 1."
    )

    @model_validator(mode="after")
    def _validate_keys(self) -> Self:
        for key in (key for key in UNSUPPORTED_KEYS if getattr(self, key)):
            raise ValueError(f"`{key}` doesn't apply to a decomposition. Remove it.")
        uses_loss = any(check.min_loss_increase is not None for check in self.checks)
        for key in ("loss", "weight", "exposure", "min_loss_increase") if self.label is None else ():
            if getattr(self, key, uses_loss or None) is not None:
                raise ValueError(f"`{key}` is about the loss, which needs the observed outcomes. Set `label`.")
        return self

"""The JSON result, described for `synergy schema result`."""

from typing import Any, Literal

from pydantic import BaseModel, Field

from synergy_cli.results.block import ExplanationMetadata


class Interaction(BaseModel):
    features: list[str]
    value: float = Field(description="The set's marginal interaction.")
    error: float = Field(ge=0, description="A ± that holds the true value at least 95% of the time.")
    total: float | None = Field(None, description="The sum over the set's non-empty subsets.")


class Explanation(ExplanationMetadata, frozen=True):
    """One row, by one method, for one target. An engine may add keys that say how it worked."""

    features: list[str] | None = Field(None, description="Given where each row has its own.")
    interactions: list[Interaction]


class Run(BaseModel):
    spec: dict[str, Any] = Field(description="The keys that can change the values.")
    model_sha256: str | None = Field(description="Of the file and its external weights. null for a function.")
    inputs: list[dict[str, str | None]] = Field(description="Each source and its sha256.")
    baseline: Any = Field(description="The baseline as it was resolved; of a background, its row count and hash.")
    text_columns: list[str] | None = Field(None, description="With a background: the columns that are text.")
    preparation: dict[str, Any] | None = Field(
        None, description="The steps for images, and the hashes of labels, masks and tokenizer."
    )
    unit: str = Field(description="The scale in words.")
    engines: dict[str, list[str]] = Field(description="Method → the engines that computed it.")
    details: dict[str, list[Any]] = Field(description="The engines' own keys: each text, or least and most.")
    versions: dict[str, str]


class SynergyResult(BaseModel):
    format: Literal["synergy-result"]
    version: Literal[1]
    features: list[str] | None
    explanations: list[Explanation]
    run: Run
    checks: list[dict[str, Any]] | None = None

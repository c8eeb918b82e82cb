"""Resolve the text keys that a spec leaves to the model's files and to the inputs."""

from typing import Any

from synergy_cli.core.errors import SynergyError
from synergy_cli.data.formats.raw_table import normalize_name
from synergy_cli.data.formats.sources import DataSource
from synergy_cli.data.text import model_kind
from synergy_cli.data.text.model_kind import ModelKind
from synergy_cli.data.text.reader import DEFAULT_COLUMNS, list_columns
from synergy_cli.data.text.scores.pooling import find_pooling, find_prompts
from synergy_cli.data.text.settings import TokenizerSettings
from synergy_cli.data.text.template import escape_braces, list_placeholders
from synergy_cli.spec.schema import Spec

SCORE_HINTS = {
    "answer": "Set `score` to answer, for the log-probability of `answer` or of the model's own next token.",
    "cosine": "Set `score` to cosine, for the similarity of two text columns.",
    "token": "Set `score` to token, for the logit at one position.",
    None: "Remove `score`, to explain its class scores.",
}
PAIR_COLUMNS = {
    model_kind.EMBEDDING_MODEL: ("query", "passage"),
    model_kind.QUESTION_ANSWERING_MODEL: ("question", "context"),
}


def resolve_score(spec: Spec, kind: ModelKind, output_name: str) -> str | None:
    """Return `score`, which an answer implies. Raise SynergyError if it doesn't suit the model or the other keys."""
    has_answer = spec.answer is not None or spec.answer_column is not None
    score = spec.score or ("answer" if has_answer else None)
    for key, owner in (("answer", "answer"), ("answer_column", "answer"), ("pooling", "cosine")):
        if getattr(spec, key) is not None and score != owner:
            raise SynergyError(f"`{key}` is for `score: {owner}`. Remove it, or set `score` to that.")
    if spec.answer is not None and spec.answer_column is not None:
        raise SynergyError("`answer` and `answer_column` are mutually exclusive, and both were given. Remove one.")
    if spec.answer_column and spec.text:
        raise SynergyError("`answer_column` needs a table in `inputs`. With `text`, give the continuation as `answer`.")
    if spec.answer == "":
        raise SynergyError("`answer` is empty. Give a continuation, or leave it out for the model's own next token.")
    if not _is_compatible(spec, score, kind):
        holds = "hidden states" if kind is model_kind.EMBEDDING_MODEL else "scores for each token"
        holds = "class scores" if kind is model_kind.CLASSIFIER else f"{holds}, not class scores"
        raise SynergyError(
            f"This is {'an' if kind.name[0] == 'e' else 'a'} {kind.name}: its output '{output_name}' holds {holds}. "
            + SCORE_HINTS[kind.score]
        )
    if score and spec.scale not in (None, "output"):
        raise SynergyError(f"`score: {score}` has its own scale, so `scale: {spec.scale}` doesn't apply. Remove it.")
    if score in ("answer", "cosine") and spec.target not in (None, "predicted", "all"):
        hint = " Give the continuation as `answer`." if score == "answer" else ""
        raise SynergyError(f"`score: {score}` is one number, so `target` doesn't apply.{hint or ' Remove it.'}")
    return score


def _is_compatible(spec: Spec, score: str | None, kind: ModelKind) -> bool:
    if score == kind.score or kind is model_kind.UNKNOWN:
        return True
    if score:  # An output that the user chose may be used in any way. A padded vocabulary looks like tags.
        return spec.model_output is not None or (score, kind) == ("answer", model_kind.TAGGER)
    # Without `score`, the output's elements are numbered columns. Only for positions is the largest one meaningful.
    if kind in (model_kind.QUESTION_ANSWERING_MODEL, model_kind.TAGGER):
        return bool(spec.target or spec.model_output)
    return bool(spec.target and spec.target.isdecimal())


def resolve_columns(spec: Spec, kind: ModelKind, source: DataSource | None) -> list[str] | None:
    """Return `text_column`, from the template, or for a model of pairs. `source` is None for `text`."""
    placeholders = [name for name in list_placeholders(spec.template or []) if not name.isdecimal()]
    pair = PAIR_COLUMNS.get(kind) if spec.score else None
    count = len(list_placeholders(spec.template)) if spec.template else 2 if pair else 1
    if spec.text_column or (count == 1 and not placeholders and not spec.answer_column):
        return spec.text_column
    if len(placeholders) == count > 1:
        return placeholders
    if source is None:
        return placeholders or list(pair if pair and count == 2 else map(str, range(count)))
    header = list_columns(source, [spec.id, spec.answer_column], [*placeholders, *(pair or ())])
    by_name = {normalize_name(name): name for name in header}
    for names in (placeholders, pair or (), *([name] for name in DEFAULT_COLUMNS)):
        if len(names) == count and all(normalize_name(name) in by_name for name in names):
            return list(names)
    if len(header) == count and not placeholders:
        return header
    if count > 1 or spec.answer_column:
        raise SynergyError(
            f"Each row needs {'a prompt' if count == 1 else f'{count} texts'}, in a table. "
            "Name the columns in `text_column`."
        )
    return placeholders if header else None


def resolve_embedding_keys(spec: Spec, settings: TokenizerSettings, has_token_axis: bool) -> dict[str, Any]:
    """Return `pooling` and `template` for `score: cosine`."""
    if spec.pooling and not has_token_axis:
        raise SynergyError("The model's output is pooled already, so `pooling` doesn't apply. Remove it.")
    template = spec.template
    if not template and any(prompts := find_prompts(settings)):
        template = [escape_braces(prompt) + "{}" for prompt in prompts]
    pooling = spec.pooling or (find_pooling(settings, bool(template)) if has_token_axis else None)
    return {"pooling": pooling, "template": template}

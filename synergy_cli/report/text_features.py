"""The features of a text, recovered from the input files of a stored result."""

from pathlib import Path
from typing import Any

from synergy_cli.core.errors import SynergyError, import_optional
from synergy_cli.data.formats.raw_table import Dialect
from synergy_cli.data.sidecar_files import describe_file
from synergy_cli.report.views import RowView
from synergy_cli.spec.schema import Spec

ENCODER_KEYS = ("text", "text_column", "template", "split", "groups", "fixed", "score", "answer", "answer_column")


def recover_features(row: RowView, run: dict[str, Any]) -> list[tuple[str, str]]:
    """Return each feature's name and its text column, in reading order."""
    import_optional("tokenizers", "text")
    from synergy_cli.data.formats.sources import FileSource
    from synergy_cli.data.text.encoder import TextEncoder
    from synergy_cli.data.text.reader import find_text_sources, read_texts
    from synergy_cli.data.text.tokenizer import TextTokenizer

    spec, preparation = run["spec"], run["preparation"]
    tokenizer_file = preparation["tokenizer"][0]
    if not (spec["text"] or row.path) or describe_file(tokenizer_file["source"]) != tokenizer_file:
        raise SynergyError(
            f"The text or the tokenizer {tokenizer_file['source']} has moved or changed since the run. Restore it."
        )
    keys = {key: spec[key] for key in ENCODER_KEYS if spec.get(key)}
    text_spec, tokenizer = Spec(model="", baseline="", **keys), TextTokenizer(Path(tokenizer_file["source"]))
    if text_spec.score == "cosine":
        tokenizer.apply_sentence_config()
    encoder = TextEncoder(text_spec, tokenizer, preparation["max_tokens"])
    source = find_text_sources(text_spec)[0] if spec["text"] else FileSource(str(row.path), Dialect.from_keys(spec))
    texts = read_texts(source, encoder.read_columns, spec["id"], raise_errors=True)
    encoded = encoder.encode_row(next(text.segments for text in texts if text.row_index == row.row))
    return [(name, encoder.column_names[i]) for name, i in zip(encoded.features, encoded.layout.columns, strict=True)]

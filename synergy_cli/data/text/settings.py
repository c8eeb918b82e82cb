"""The settings in the files next to a tokenizer.json, with the precedence and the defaults of transformers 5.27."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from synergy_cli.core.errors import SynergyError
from synergy_cli.data.sidecar_files import read_json
from synergy_cli.model.directory import list_sidecar_directories

LEFT_PADDED_FAMILIES = frozenset({"codellama", "cohere", "cpmant", "ergo", "gemma", "llama", "siglip2", "xlnet"})
"""Tokenizer classes whose default `padding_side` is left."""
PAD_TYPE_IDS = {"xlnet": 3, "cpm": 3}
OFFSET_POSITION_FAMILIES = frozenset(
    {
        *("altcliptextmodel", "bridgetowertextmodel", "camembert", "clap", "claptextmodel", "data2vectext"),
        *("esm", "ibert", "layoutlmv3", "lilt", "longformer", "luke", "markuplm", "mpnet", "roberta"),
        *("robertaprelayernorm", "xlmroberta", "xlmrobertaxl", "xmod"),
    }
)
"""Models that count positions from the pad token's id + 1, as fairseq does."""


class TokenizerSettings:
    def __init__(self, tokenizer_path: Path, model_path: Path | None) -> None:
        candidates = map(tokenizer_path.with_name, ("special_tokens_map.json", "tokenizer_config.json"))
        self.paths = list(filter(Path.is_file, candidates))
        files = {path.stem: _read_mapping(path) for path in self.paths}
        self.values = files.get("tokenizer_config", {})
        if "added_tokens_decoder" not in self.values:
            self.values |= files.get("special_tokens_map", {})
        self._directories = [*(list_sidecar_directories(model_path) if model_path else ()), tokenizer_path.parent]
        self.model_paths: dict[str, Path] = {}
        """The files that `find_file` has found, by name."""
        self.model_config = self.read_file("config.json")
        self._model_type = _normalize_family(self.model_config.get("model_type") or "") or None

    def find_file(self, name: str) -> Path | None:
        """Return the file `name` beside the model or the tokenizer, and list it for the run record."""
        if path := next(filter(Path.is_file, (directory / name for directory in self._directories)), None):
            self.model_paths[name] = path
        return path

    def read_file(self, name: str) -> dict[str, Any]:
        """Return the mapping in a JSON file of the model, which is empty if there is no such file."""
        return _read_mapping(path) if (path := self.find_file(name)) else {}

    @property
    def tokenizer_family(self) -> str | None:
        """None for the generic class, which takes tokenizer.json as it is."""
        name = self.values.get("tokenizer_class") or self.model_config.get("tokenizer_class")
        if not name:
            return self._model_type
        family = _normalize_family(name).removesuffix("fast").removesuffix("tokenizer")
        return None if family in ("pretrained", "tokenizersbackend") else family

    @property
    def model_family(self) -> str | None:
        return self._model_type or self.tokenizer_family

    def get_side(self, key: str, section: Mapping[str, Any] | None, default: str = "right") -> str:
        """`padding_side` or `truncation_side`. `section` is tokenizer.json's `padding` or `truncation`."""
        side: str = self.values.get(key) or (section["direction"] if section else default)
        if side not in ("left", "right"):
            raise SynergyError(f"`tokenizer`: {key} is '{side}' in tokenizer_config.json. Set it to left or right.")
        return side

    def get_token(self, role: str) -> Any:
        token = self.values.get(f"{role}_token")
        return token.get("content") if isinstance(token, dict) else token


def _read_mapping(path: Path) -> dict[str, Any]:
    content = read_json("tokenizer", path)
    if not isinstance(content, dict):
        raise SynergyError(f"`tokenizer`: {path} contains no mapping of settings. Correct it or remove it.")
    return content


def _normalize_family(name: object) -> str:
    return "".join(filter(str.isalnum, str(name).lower()))

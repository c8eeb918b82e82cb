"""How an embedding model pools its tokens and prompts its texts, as sentence-transformers 6.4 reads it."""

import logging
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from synergy_cli.core.arrays import Array
from synergy_cli.core.errors import SynergyError, format_names
from synergy_cli.data import sidecar_files
from synergy_cli.data.text.model_kind import get_architecture
from synergy_cli.data.text.settings import TokenizerSettings

LEGACY_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
"""A cosine ignores an embedding's length, so dividing the sum by √length equals the mean."""
NEUTRAL_MODULES = ("Transformer", "Pooling", "Normalize", "Dropout")
MODEL_CARD_POOLING = re.compile(r"""pooling: ['"](mean|cls|last_token)['"]""")
"""An export for Transformers.js has no pooling configuration, but its model card's example names the pooling."""
EXPORT_HINT = "Export it with `optimum-cli export onnx --library-name sentence_transformers`, which includes that."

log = logging.getLogger(__name__)


def find_pooling(settings: TokenizerSettings, has_template: bool) -> str:
    """Return the pooling that the model's files specify, or else sentence-transformers' default."""
    config_name = "1_Pooling/config.json"
    modules = sidecar_files.read_json("model", path) if (path := settings.find_file("modules.json")) else []
    for module in modules if isinstance(modules, list) else ():
        name = str(module.get("type")).rpartition(".")[2] if isinstance(module, dict) else "unnamed"
        if name not in NEUTRAL_MODULES:
            raise SynergyError(f"{path} lists a {name} module, which the ONNX output lacks. {EXPORT_HINT}")
        if name == "Pooling":
            config_name = f"{Path(str(module.get('path'))).name}/config.json"
    if config := settings.read_file(config_name):
        return _parse_pooling_config(config, has_template)
    card = sidecar_files.read_text("model", path) if (path := settings.find_file("README.md")) else ""
    if match := MODEL_CARD_POOLING.search(card):
        return match[1].replace("_", "")
    is_causal = get_architecture(settings.model_config).endswith("ForCausalLM")
    mode = "lasttoken" if is_causal and settings.model_config.get("is_causal", True) else "mean"
    log.warning(f"No file specifies the pooling, so it is {mode}. Set `pooling` if the model has another.")
    return mode


def _parse_pooling_config(config: Mapping[str, Any], has_template: bool) -> str:
    modes = config.get("pooling_mode") or [mode for key, mode in LEGACY_KEYS.items() if config.get(key)] or "mean"
    names = [str(mode).removesuffix("_sqrt_len_tokens") for mode in (modes if isinstance(modes, list) else [modes])]
    if len(names) > 1 or names[0] not in LEGACY_KEYS.values():
        raise SynergyError(f"The model's pooling ({format_names(names)}) is not in the ONNX output. {EXPORT_HINT}")
    if has_template and config.get("include_prompt") is False and names != ["lasttoken"]:
        raise SynergyError(
            "The model's pooling has include_prompt: false, which is not supported. "
            "Set `pooling` to pool the template's tokens too."
        )
    return names[0]


def find_prompts(settings: TokenizerSettings) -> tuple[str, str]:
    """Return the text that the model expects before a query, and before a passage."""
    config = settings.read_file("config_sentence_transformers.json")
    prompts = config["prompts"] if isinstance(config.get("prompts"), dict) else {}
    default_name = str(config.get("default_prompt_name"))
    query, passage = (
        next((str(prompts[name]) for name in (*names, default_name) if prompts.get(name)), "")
        for names in (["query"], ["document", "passage", "corpus"])
    )
    return query, passage


def compute_pooling_weights(mode: str, mask: Array) -> Array:
    """Return [row, token] for right-padded rows. Their scale doesn't matter to a cosine."""
    positions, lengths = np.arange(1, mask.shape[1] + 1), mask.sum(axis=1, keepdims=True)
    by_mode = {"cls": positions == 1, "lasttoken": positions == lengths, "weightedmean": positions}
    weights: Array = (mask * by_mode.get(mode, 1)).astype(np.float32)
    return weights
